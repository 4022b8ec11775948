"""Details that programs for AG2 Classic count on. The expected values are those of its version 0.14.1."""

import pytest
from pydantic import BaseModel

import agentflow
from agentflow import ConfigError, LLMConfig
from tests.support.lab import CALL_COST, entry, tool_calls


def weather_tool():
    def weather(city: str) -> str:
        """Today's weather."""
        return f"sun in {city}"

    return weather


def texts(messages):
    return [message["content"] for message in messages]


def test_a_run_can_go_on_from_the_one_before(lab):
    bot = lab.bot("bot")
    bot.run(message="one", max_turns=1).process()
    assert texts(bot.run(message="two", max_turns=1, clear_history=False).messages)[::2] == ["one", "two"]
    assert texts(lab.requests["bot"][-1]["messages"]) == ["You are bot.", "one", "bot(one)", "two"]
    assert texts(bot.run(message="three", max_turns=1).messages) == ["three", "bot(three)"]
    assert bot.last_message()["content"] == "bot(three)"


def test_a_runs_cost_has_attributes(lab):
    cost = lab.bot("bot").run(message="hi", max_turns=1).cost
    paid = cost.usage_excluding_cached_inference
    assert (paid.total_cost, paid.models["bot"].prompt_tokens) == (pytest.approx(CALL_COST), 100)
    assert cost["usage_excluding_cached_inference"]["total_cost"] == paid.total_cost


def test_an_agents_tools_can_be_lent_to_a_run(lab):
    bot = lab.bot("bot", tool_calls(("sky", {"city": "Oslo"})))
    bot.register_for_llm(name="sky", description="Look up.")(weather_tool())
    assert [(tool.name, tool.description, tool("Rome")) for tool in bot.tools] == [("sky", "Look up.", "sun in Rome")]
    assert texts(bot.run(message="hi", tools=bot.tools, max_turns=2).messages)[2] == "sun in Oslo"
    assert [tool["function"]["description"] for tool in lab.requests["bot"][0]["tools"]] == ["Look up."]
    bot.update_tool_signature("sky", is_remove=True)
    assert bot.tools == []


def test_functions_are_described_by_their_docstrings(lab):
    weather = lab.bot("other").register_for_llm(description="Something else.")(weather_tool())
    assert [tool.description for tool in lab.bot("bot", functions=[weather]).tools] == ["Today's weather."]


def test_an_agent_keeps_its_own_copy_of_an_llm_config(lab):
    given = LLMConfig(lab.config("bot"), temperature=0.5)
    bot = lab.plain("bot", llm_config=given)
    assert (bot.llm_config.temperature, bot.llm_config.config_list[0].model) == (0.5, "bot")

    def opening(sender, recipient, context):
        recipient.register_for_llm()(weather_tool())
        return "hi"

    agentflow.initiate_chats([entry(lab.plain("user"), bot, opening)], scope="tenant")
    assert len(lab.requests["bot"][0]["tools"]) == 1
    assert bot.llm_config.tools == given.tools == bot.tools == []


def test_a_response_format_is_named_after_its_class(lab):
    class Answer(BaseModel):
        n: int

    bot = lab.plain("bot", llm_config=lab.config("bot", '{"n": 1}') | {"response_format": Answer})
    bot.generate_reply([{"role": "user", "content": "hi"}])
    assert lab.requests["bot"][0]["response_format"]["json_schema"]["name"] == "Answer"


def nested_opening(lab, message, config):
    user, front, inner = lab.plain("user", default_auto_reply="on"), lab.plain("front"), lab.bot("inner")
    keys = {"message": message, "carryover_config": config, "summary_method": lambda *_: "done"}
    front.register_nested_chats([{"recipient": inner, "max_turns": 1} | keys], trigger=user)
    user.initiate_chat(front, message="hi", max_turns=3)
    return lab.requests["inner"][-1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("message", "method", "opening"),
    [
        ("Go", "all", "Go\nContext:\nhi\ndone\non"),
        (None, "all", "Context:\nhi\ndone\non"),
        (lambda *_: "Go", "last_msg", "Go\nContext:\non"),
        ("Go", lambda agent, messages, arguments: f"{agent.name} {len(messages)}", "Go\nContext:\nfront 3"),
        ("Go", "reflection_with_llm", "Go\nContext:\ninner(Sum up)"),
    ],
)
def test_carryover_config_tells_a_nested_chat_of_the_outer_one(lab, message, method, opening):
    config = {"summary_method": method, "summary_args": {"summary_prompt": "Sum up"}}
    assert nested_opening(lab, message, config) == opening


@pytest.mark.parametrize("config", [{}, {"summary_method": "most"}, "all"])
def test_a_bad_carryover_config_is_refused(lab, config):
    with pytest.raises(ConfigError, match="needs a `summary_method`"):
        nested_opening(lab, "Go", config)
