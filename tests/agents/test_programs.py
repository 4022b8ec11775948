"""Programs in the styles of AutoGen's and AG2's users, with nothing changed but the import."""

import asyncio
import json
from typing import Annotated

import pytest

import agentflow as autogen
from agentflow.coding import LocalCommandLineCodeExecutor
from tests.support.lab import contents, eventually, tool_calls


def weather(city: Annotated[str, "The city"]) -> str:
    """Today's weather."""
    return f"rain in {city}"


def test_a_coder_mends_its_program(lab, tmp_path):
    replies = ["```python\nprint(1 / 0)\n```", "```python\nprint(6 * 7)\n```", "It is 42. TERMINATE"]
    (tmp_path / "OAI_CONFIG_LIST").write_text(json.dumps([lab.config("other"), lab.config("coder", *replies)]))
    config_list = autogen.config_list_from_json("OAI_CONFIG_LIST", filter_dict={"model": ["coder"]})
    assistant = autogen.AssistantAgent("assistant", llm_config={"cache_seed": 41, "config_list": config_list})
    user = autogen.UserProxyAgent(
        "user_proxy",
        human_input_mode="NEVER",
        is_termination_msg=lambda x: x.get("content", "").rstrip().endswith("TERMINATE"),
        code_execution_config={"executor": LocalCommandLineCodeExecutor(work_dir="coding")},
    )
    result = user.initiate_chat(assistant, message="What is six times seven?")
    assert contents(result)[2].startswith("exitcode: 1 (execution failed)")
    assert contents(result)[4] == "exitcode: 0 (execution succeeded)\nCode output: 42\n"
    assert result.summary == "It is 42. "


def test_a_planner_is_consulted_through_a_function(lab):
    planner = autogen.AssistantAgent("planner", llm_config=lab.config("planner", "step one"))
    asker = autogen.UserProxyAgent("asker", max_consecutive_auto_reply=0, human_input_mode="NEVER")

    def ask_planner(message):
        asker.initiate_chat(planner, message=message)
        return asker.last_message()["content"]

    config = lab.config("worker", tool_calls(("ask_planner", {"message": "how?"})), "TERMINATE")
    user = autogen.UserProxyAgent("user", human_input_mode="NEVER", function_map={"ask_planner": ask_planner})
    result = user.initiate_chat(autogen.AssistantAgent("worker", llm_config=config), message="build it")
    assert contents(result) == ["build it", None, "step one", "TERMINATE"]


def test_onboarding_then_a_reviewed_letter(lab):
    lab.keyboard("Ada", "exit")
    customer = autogen.ConversableAgent("customer", llm_config=False, human_input_mode="ALWAYS")
    clerk, writer, critic = lab.bot("clerk", "Thanks.", "name: Ada"), lab.bot("writer", "v1", "v2"), lab.plain("critic")
    review = {"message": lambda recipient, m, sender, c: recipient.chat_messages_for_summary(sender)[-1]["content"]}
    critic.register_nested_chats([review | {"recipient": lab.bot("legal"), "max_turns": 1}], trigger=writer)
    results = autogen.initiate_chats(
        [
            {"sender": clerk, "recipient": customer, "message": "Name?", "summary_method": "reflection_with_llm"},
            {"sender": critic, "recipient": writer, "message": "Write a welcome.", "max_turns": 2},
        ]
    )
    assert results[0].human_input == ["Ada", "exit"]
    assert contents(results[1]) == ["Write a welcome.\nContext: \nname: Ada", "v1", "legal(v1)", "v2"]


def test_a_state_machine_with_a_web_page_watching(lab):
    def transition(last_speaker, groupchat):
        if last_speaker is tester:
            return coder if "fails" in groupchat.messages[-1]["content"] else None
        return coder if last_speaker is user else tester

    def show(recipient, messages, sender, config):
        page.append((sender.last_speaker.name, messages[-1]["content"]))
        return False, None

    user, coder, tester = lab.plain("user"), lab.bot("coder", "v1", "v2"), lab.bot("tester", "fails", "passes")
    page = []
    for agent in (coder, tester):
        agent.register_reply([autogen.Agent, None], reply_func=show, config={"callback": None})
    group = autogen.GroupChat(agents=[user, coder, tester], messages=[], speaker_selection_method=transition)
    assert user.initiate_chat(autogen.GroupChatManager(groupchat=group), message="go").summary == "passes"
    assert page == [("user", "go"), ("coder", "v1"), ("tester", "fails"), ("coder", "v2")]


def test_ag2_runs_one_agent_with_its_functions(lab):
    config = lab.config("bot", tool_calls(("weather", {"city": "Oslo"})))
    with autogen.LLMConfig(config_list=[config, lab.config("other")]).where(model="bot"):
        bot = autogen.ConversableAgent("bot", functions=[weather], human_input_mode="NEVER")
    response = bot.run(message="Umbrella?", max_turns=2)
    response.process()
    assert (response.summary, response.last_speaker, len(response.messages)) == ("bot(rain in Oslo)", "bot", 4)
    assert (lab.calls, lab.requests["bot"][0]["tools"][0]["function"]["description"]) == (2, "Today's weather.")


@pytest.mark.anyio
async def test_ag2_offers_tools_for_one_run(lab):
    bot = lab.bot("bot", tool_calls(("weather", {"city": "Oslo"})))
    response = await bot.a_run(message="Umbrella?", tools=weather, max_turns=2)
    running = asyncio.create_task(response.process())
    await eventually(lambda: lab.calls)
    assert lab.plain("user").run(bot, message="meanwhile", max_turns=1).summary == "bot(meanwhile)"
    await running
    assert await response.summary == "bot(rain in Oslo)"
    offered = {request["messages"][-1]["content"]: "tools" in request for request in lab.requests["bot"]}
    assert offered == {"Umbrella?": True, "rain in Oslo": True, "meanwhile": False}
