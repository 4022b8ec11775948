"""Tools that the provider runs itself, and replies that come in several parts."""

import json

import pytest

import agentflow
from agentflow import Budget, ConfigError, ModelError
from tests.models.calling import ADD, HI, Watcher, ask, ask_twice, reserved
from tests.models.vendors import Raw, Said, Vendor
from tests.models.vendors.common import as_events
from tests.support.lab import entry

pytestmark = pytest.mark.anyio

FOUND = {"type": "web_search_result", "url": "https://example.invalid", "title": "t", "encrypted_content": "FOUND"}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [FOUND]}
OPENAIS = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"type": "search", "query": "FOUND"}}
GOOGLES = {"toolCall": {"id": "s", "toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["FOUND"]}}}


def searching(vendor):
    def answer(seen):
        body = vendor.raw(seen, Said(calls=[("add", {"a": 1, "b": 2})])).body
        if vendor.name == "anthropic":
            body["content"][1:1] = [SEARCH, RESULT]
            body["usage"]["server_tool_use"] = {"web_search_requests": 1}
        elif vendor.name == "responses":
            body["output"].insert(1, OPENAIS)
        else:
            body["candidates"][0]["content"]["parts"].insert(0, GOOGLES)
        return Raw(body)

    return answer


@pytest.mark.parametrize(("name", "fee"), [("responses", 0.01), ("anthropic", 0.01), ("google", 0.014)])
async def test_a_search_beside_a_function_goes_back_to_the_model_and_is_paid_for(name, fee):
    with Vendor(name) as vendor:
        vendor.script.append(searching(vendor))
        config = vendor.config(built_in_tools=["web_search", "code_execution"], price=None)
        first, second = await ask_twice(config, tools=[ADD])
    assert len(vendor.seen[0].body["tools"]) == 3 and "FOUND" in vendor.seen[1].text
    assert first.usage.cost - second.usage.cost == pytest.approx(fee)


async def test_a_budget_reserves_for_searches():
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 2}
    config = Vendor("anthropic").config(price=None, max_tokens=10)
    long = [{"role": "user", "content": "hi" + "x" * 1000}]
    plain, searches, longer = [
        (
            await reserved(config | {"tools": tools}, messages),
            await reserved(config | {"tools": tools}, messages, "usd"),
        )
        for tools, messages in (([], HI), ([search], HI), ([], long))
    ]
    tokens, usd_per_token = searches[0] - plain[0], (longer[1] - plain[1]) / 1000
    assert tokens > 20_000
    assert searches[1] - plain[1] - tokens * usd_per_token == pytest.approx(0.02, abs=1e-5)


@pytest.mark.parametrize(("name", "tool"), [("responses", {"type": "web_search"}), ("google", {"googleSearch": {}})])
async def test_a_function_is_registered_beside_a_tool_with_no_name(name, tool):
    def save(note: str) -> str:
        return "saved"

    with Vendor(name) as vendor:
        bot = agentflow.ConversableAgent("bot", llm_config=vendor.config(tools=[tool]), human_input_mode="NEVER")
        bot.register_for_llm(description="Save")(save)
        await bot.a_generate_reply(HI)
    assert len(vendor.seen[0].body["tools"]) == 2 and tool in vendor.seen[0].body["tools"]


@pytest.mark.parametrize(("name", "tools"), [("groq", ["web_search"]), ("responses", ["shell"]), ("responses", "x")])
async def test_a_built_in_tool_that_is_not_there_is_an_error(name, tools):
    with Vendor(name) as vendor, pytest.raises(ConfigError, match="built_in_tools"):
        await ask(vendor.config(built_in_tools=tools))


def claude(blocks, stop):
    """As a stream, in which a server tool's input comes in pieces."""
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 10}}}]
    for index, block in enumerate(blocks):
        start = block | {"input": {}} if "input" in block else block
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        if "input" in block:
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}})
    return Raw(as_events([*events, {"type": "message_stop"}]), kind="text/event-stream")


async def test_a_paused_turn_goes_on():
    begun = [{"type": "text", "text": "Looking. "}, SEARCH]
    script = claude(begun, "pause_turn"), claude([RESULT, {"type": "text", "text": "Found."}], "end_turn")
    watcher = Watcher()
    with Vendor("anthropic", *script) as vendor:
        reply = await ask(vendor.config(built_in_tools=["web_search"]), on_event=watcher)
    assert vendor.seen[1].body["messages"][-1] == {"role": "assistant", "content": begun}
    assert reply.message["content"] == "".join(watcher.tokens) == "Looking. Found."
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("stop", 10)


async def test_a_turn_that_pauses_for_ever_is_an_error():
    with Vendor("anthropic") as vendor, pytest.raises(ModelError, match="20 pauses"):
        vendor.otherwise = claude([SEARCH], "pause_turn")
        await ask(vendor.config())


def gemini(text, finish, **more):
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": finish, **more}
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5}}


@pytest.mark.parametrize("stream", [False, True])
async def test_gemini_is_asked_for_the_rest_and_each_part_counts(stream):
    bodies = [gemini("One.", "CONTINUATION", continuationToken="dG9r"), gemini(" Two.", "STOP")]
    script = [Raw(as_events([body]), kind="text/event-stream") if stream else Raw(body) for body in bodies]
    with Vendor("google", *script, *script) as vendor:
        user = agentflow.ConversableAgent("user", llm_config=False, human_input_mode="NEVER")
        bot = agentflow.ConversableAgent("bot", llm_config=vendor.config(stream=stream), human_input_mode="NEVER")
        result = (await agentflow.a_initiate_chats([entry(user, bot)]))[0]
        with pytest.raises(agentflow.BudgetExceeded):
            await agentflow.a_initiate_chats([entry(user, bot)], budget=Budget(calls=1))
    assert (result.summary, vendor.seen[1].body["continuationToken"]) == ("One. Two.", "dG9r")
    assert result.cost["usage_excluding_cached_inference"][vendor.model]["total_tokens"] == 30


@pytest.mark.parametrize("name", ["responses", "anthropic", "google"])
async def test_the_results_are_kept_in_the_history_and_sent_back_once(name):
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    with Vendor(name) as vendor:
        vendor.script.append(searching(vendor))
        config = vendor.config(built_in_tools=["web_search"])
        bot = agentflow.ConversableAgent("bot", llm_config=config, human_input_mode="NEVER")
        user = agentflow.ConversableAgent("user", human_input_mode="NEVER")
        agentflow.register_function(add, caller=bot, executor=user)
        result = await user.a_initiate_chat(bot, message="hi", max_turns=2, silent=True)
    assert ["FOUND" in str(message.get("built_in_tool_calls")) for message in result.chat_history] == [0, 1, 0, 0]
    assert vendor.seen[1].text.count("FOUND") == 1


async def test_a_text_reply_keeps_its_search_in_the_history():
    with Vendor("anthropic", claude([SEARCH, RESULT, {"type": "text", "text": "Found."}], "end_turn")) as vendor:
        config = vendor.config(built_in_tools=["web_search"], stream=True)
        bot = agentflow.ConversableAgent("bot", llm_config=config, human_input_mode="NEVER")
        user = agentflow.ConversableAgent("user", human_input_mode="NEVER")
        result = await user.a_initiate_chat(bot, message="hi", max_turns=1, silent=True)
    assert (result.summary, result.chat_history[1]["built_in_tool_calls"]) == ("Found.", [SEARCH, RESULT])


@pytest.mark.parametrize(("name", "limit"), [("responses", "max_tool_calls"), ("anthropic", "max_uses")])
@pytest.mark.parametrize("budget", [None, Budget(usd=500)])
async def test_a_cap_tells_the_provider_how_many_uses_it_pays_for(name, limit, budget):
    with Vendor(name) as vendor:
        config = vendor.config(built_in_tools=["web_search"])
        bot = agentflow.ConversableAgent("bot", llm_config=config, human_input_mode="NEVER")
        user = agentflow.ConversableAgent("user", human_input_mode="NEVER")
        chat = {"sender": user, "recipient": bot, "message": "hi", "max_turns": 1, "silent": True, "chat_id": 0}
        await agentflow.a_initiate_chats([chat], budget=budget)
    body = vendor.seen[0].body
    assert (body | body["tools"][0]).get(limit) == (5 if budget else None)
