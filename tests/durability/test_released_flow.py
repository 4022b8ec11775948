"""A flow that a release stored resumes in every later one.

Write the fixture of a new format with: python -m tests.durability.test_released_flow FILE
"""

import asyncio
import shutil
import sys
from pathlib import Path

import pytest

import agentflow
from agentflow import Budget, ConversableAgent
from agentflow.testing import ScriptedModel

FIXTURES = Path(__file__).parents[1] / "fixtures"
CALLS = 8


def attempt(store, calls):
    """The flow's value, the questions that reached the model, and the steps that ran."""
    model, steps = ScriptedModel(default=lambda request: f"<{request['messages'][-1]['content']}>"), []
    bot = ConversableAgent("bot", "You answer.", llm_config=model.llm_config, human_input_mode="NEVER")
    user = ConversableAgent("user", llm_config=False, human_input_mode="NEVER")

    def look_up():
        steps.append("look up")
        return ["a", "b"]

    @agentflow.flow
    async def report(topic: str) -> list[str]:
        parts = await agentflow.step("look up", look_up)
        notes = await asyncio.gather(*(bot.a_ask(part) for part in parts), bot.a_ask(topic, chat_id="named"))
        bare = await bot.a_generate_reply([{"role": "user", "content": "bare"}])
        each = {"sender": user, "recipient": bot, "message": "{item}", "for_each": ["x", "y"], "max_turns": 1}
        [items] = (await agentflow.a_initiate_chats([each | {"silent": True}])).values()
        ending = [(await bot.a_ask(word)).summary for word in ("next", "last")]
        return [*(note.summary for note in notes), bare, items.summary, *ending]

    value = report.run({"topic": "tides"}, store=store, run_id="r", budget=Budget(calls=calls))
    return value, [request["messages"][-1]["content"] for request in model.requests], steps


@pytest.mark.parametrize("version", [2])
def test_it_resumes_and_pays_only_for_what_was_left(tmp_path, version):
    value, asked, steps = attempt(shutil.copy(FIXTURES / f"flow-v{version}.db", tmp_path), CALLS)
    assert value == ["<a>", "<b>", "<tides>", "<bare>", "<x>\n<y>", "<next>", "<last>"]
    assert (asked, steps) == (["last"], [])


if __name__ == "__main__":
    with pytest.raises(agentflow.BudgetExceeded):
        attempt(sys.argv[1], CALLS - 1)
