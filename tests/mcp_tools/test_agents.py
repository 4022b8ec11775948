import json
from pathlib import Path

import pytest

import agentflow
from agentflow import ConfigError
from agentflow.mcp import connect
from agentflow.testing import ScriptedModel, http_error, tool_call
from tests.models.vendors import NATIVE_APIS, Said, Vendor
from tests.runtime.test_behaviour import parked
from tests.support.lab import contents, entry, eventually, tool_calls

pytestmark = pytest.mark.anyio


def offered(agent):
    return [tool["function"]["name"] for tool in agent.llm_config.get("tools") or ()]


def results(chat):
    return [response["content"] for message in chat.chat_history for response in message.get("tool_responses", ())]


async def test_a_model_is_offered_the_tools_and_gets_their_results_and_errors(lab, address):
    calls = tool_calls(("add", {"a": 1, "b": 2}), ("shop_refuse", {}), ("add", {"a": "one"}))
    user, bot = lab.plain("user"), lab.bot("bot", calls, "done")
    async with connect(address) as server:
        server.register(caller=bot, executor=user)
        chat = (await agentflow.a_initiate_chats([entry(user, bot, max_turns=2)]))[0]
    added, refused, invalid = results(chat)
    assert (added, contents(chat)[-1]) == ("3", "done")
    assert refused.startswith("Error: ") and "out of stock" in refused
    assert invalid.startswith("Error: ") and "valid integer" in invalid
    shown = lab.requests["bot"][0]["tools"][0]["function"]
    assert (shown["name"], shown["description"]) == ("add", "Add two numbers.")
    assert shown["parameters"]["required"] == ["a", "b"]


def test_sync_runs_share_a_server_and_a_resumed_run_does_not_call_it_again(lab, command):
    add = tool_calls(("add", {"a": 1, "b": 2}))
    user, bot = lab.plain("user"), lab.bot("bot", add, 400, "done", add, "again")
    queue = [entry(user, bot, max_turns=2)]
    with connect(command) as server:
        server.register(caller=bot, executor=user)
        with pytest.raises(agentflow.ModelError):
            agentflow.initiate_chats(queue, store="runs.db", run_id="first")
        [resumed] = agentflow.initiate_chats(queue, store="runs.db", run_id="first")
        assert (results(resumed), resumed.summary, Path("added").read_text()) == (["3"], "done", "1 2\n")
        assert results(agentflow.initiate_chats(queue)[0]) == ["3"]
    assert Path("added").read_text() == "1 2\n1 2\n"


async def test_a_tool_that_needs_approval_waits_for_it(lab, command):
    add = tool_calls(("add", {"a": 1, "b": 2}))
    user, bot = lab.plain("user"), lab.bot("bot", add, "done", add, "done")
    async with connect(command) as server:
        server.register(caller=bot, executor=user)
        server.register(caller=bot, executor=user, tools=["add"], needs_approval=True)
        for answer, added in [("no", False), ("yes", True)]:

            async def human(question, answer=answer):
                return answer

            await agentflow.a_initiate_chats([entry(user, bot, max_turns=2)], human=human)
            assert Path("added").exists() is added


def test_registration_never_replaces_a_tool_and_ends_with_the_block(lab, command):
    user, bot, other = lab.plain("user"), lab.bot("bot"), lab.bot("other")

    def add(a: int) -> int:
        return a

    agentflow.register_function(add, caller=bot, executor=user, description="Mine.")
    with connect(command) as server:
        for options, cause in [
            ({"caller": bot}, "'bot' has a tool named 'add'.*prefix"),
            ({"caller": other}, "'user' has a tool named 'add'"),
            ({"caller": bot, "tools": ["ad"]}, "no tool 'ad'. It has .'add'"),
            ({"caller": user}, "'user' has no llm_config"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                server.register(executor=user, **options)
        assert (offered(bot), offered(other), list(user.function_map)) == (["add"], [], ["add"])
        for caller in (bot, other):
            server.register(caller=caller, executor=user, tools=["add"], prefix="shop_")
        assert offered(bot) == list(user.function_map) == ["add", "shop_add"]
    assert (offered(bot), offered(other), list(user.function_map)) == (["add"], [], ["add"])
    with pytest.raises(ConfigError, match="not connected"):
        server.register(caller=bot, executor=user)


async def test_a_model_sees_images_after_the_results_and_reads_resources(lab, command):
    reads = [("read_resource", {"uri": uri}) for uri in ("shop://prices/ink", "shop://nothing")]
    user, bot = (
        lab.plain("user"),
        lab.bot("bot", tool_calls(("picture", {}), ("list_resources", {}), *reads), 400, "ok"),
    )
    async with connect(command) as server:
        server.register(caller=bot, executor=user, resources=True)
        with pytest.raises(agentflow.ModelError):
            await agentflow.a_initiate_chats([entry(user, bot, max_turns=2)], store="runs.db", run_id="r")
        chat = (await agentflow.a_initiate_chats([entry(user, bot, max_turns=2)], store="runs.db", run_id="r"))[0]
    picture, listed, price, missing = results(chat)
    assert (picture, price, missing[:6]) == ("[image 1]", "ink costs 3", "Error:")
    assert [item["name"] for item in json.loads(listed)] == ["hours", "price"]
    first, replayed = (request["messages"] for request in lab.requests["bot"][1:])
    assert [message["role"] for message in first[3:]] == ["tool"] * 4 + ["user"]
    assert first[-1]["content"][1] == {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64,bm90IHJlYWxseQ=="},
    }
    assert replayed == first


async def test_a_model_that_takes_no_images_gets_a_note(lab, command):
    model = ScriptedModel(tool_call("picture"), http_error(400, "This model does not support image input."), "ok")
    user, bot = lab.plain("user"), agentflow.AssistantAgent("bot", llm_config=model.llm_config)
    async with connect(command) as server:
        server.register(caller=bot, executor=user)
        assert (await agentflow.a_initiate_chats([entry(user, bot, max_turns=2)]))[0].summary == "ok"
    assert model.requests[-1]["messages"][-1]["content"] == "[image 1]\n(This model cannot be shown the files.)"


async def test_a_chat_follows_a_change_of_tools_and_a_parked_run_goes_on(lab, address):
    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("restock", {})), tool_calls(("count", {})), "done")
    picky = lab.bot("picky")
    async with connect(address) as server, agentflow.Runtime({"f": [entry(user, bot, max_turns=3)]}) as runtime:
        server.register(caller=bot, executor=user, needs_approval=True)
        server.register(caller=picky, executor=user, tools=["restock", "die"])
        run = await runtime.start("f")
        [question] = await eventually(run.questions)
        await parked(run)
        await run.answer(question.id, "yes")
        assert (question.tool, results((await run.result())[0])) == ("count", ["restocked", "42 left"])
        assert offered(picky) == ["restock"]
    before, after, _ = ({tool["function"]["name"] for tool in request["tools"]} for request in lab.requests["bot"])
    assert (after - before, before - after) == ({"count"}, {"die"})
    assert (offered(bot), list(user.function_map), bot.hook_lists["update_agent_state"]) == ([], [], [])


async def test_a_change_that_another_client_caused_is_noticed(lab, http_server):
    user, bot = lab.plain("user"), lab.bot("bot")
    async with connect(http_server.url) as watching, connect(http_server.url) as other:
        other.register(caller=bot, executor=user)
        await user.function_map["restock"]()
        await eventually(lambda: "count" in watching.tools)


async def test_a_key_in_a_servers_error_does_not_reach_the_model(lab, command):
    calls = tool_calls(("shop_refuse", {"why": "https://h.test/?key=wk-0123456789abcdef"}))
    user, bot = lab.plain("user"), lab.bot("bot", calls, "done")
    async with connect(command) as server:
        server.register(caller=bot, executor=user)
        [error] = results((await agentflow.a_initiate_chats([entry(user, bot, max_turns=2)]))[0])
    assert "key=[hidden]" in error and "wk-0123" not in error


@pytest.mark.parametrize("name", NATIVE_APIS)
async def test_a_servers_files_reach_each_api_as_files(lab, command, name):
    with Vendor(name, Said("", [("picture", {}), ("picture", {"is_leaflet": True})])) as vendor:
        user, bot = lab.plain("user"), lab.plain("bot", llm_config=vendor.config())
        async with connect(command) as server:
            server.register(caller=bot, executor=user)
            await agentflow.a_initiate_chats([entry(user, bot, max_turns=2)])
    text, takes_sound = vendor.seen[1].text, name in ("openai", "google")
    assert "[image 1]" in text and "[file 1]\\n[sound 2]" in text
    assert ("cannot be shown all" not in text) == takes_sound
    counts = [text.count(data) for data in ("bm90IHJlYWxseQ==", "JVBERi0xLjQ=", "YSBqaW5nbGU=")]
    assert counts == [1, 1, takes_sound]
