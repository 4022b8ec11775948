import asyncio
import copy
import json
from functools import cache

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentflow import a_initiate_chats
from tests.models.calling import ADD, HI, pair, reasoning_of, refuse, request_for
from tests.models.vendors import ALL, Vendor
from tests.support.lab import entry

texts = st.sampled_from(["", " ", "\n", "hello", "名前"]) | st.text(max_size=8)
image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
parts = st.lists(st.just(image) | texts | texts.map(lambda text: {"type": "text", "text": text}), max_size=3)
contents = st.none() | texts | parts | st.sampled_from([7, {"a": 1}])
ids = st.sampled_from(["call_0", "call_1", "abcdefghi", "a.b:c", "x" * 70, "", None])
names = st.sampled_from(["ann", "front desk", "研究员", "a/b", "n" * 70, "", None])
functions = st.fixed_dictionaries({"name": names, "arguments": st.sampled_from(["{}", '{"a":', "[1]", "", {"a": 1}])})
results = st.fixed_dictionaries({"tool_call_id": ids, "role": st.just("tool"), "content": contents})
said = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "assistant", "system", "developer", "tool", "function", "odd"])},
    optional={
        "content": contents,
        "name": names,
        "tool_calls": st.lists(st.fixed_dictionaries({"id": ids, "function": functions}), max_size=3),
        "function_call": st.none() | functions,
        "tool_responses": st.lists(results, max_size=2),
        "context": st.just({"a": 1}),
    },
)
foreign = st.sampled_from(["anthropic", "deepseek"]).map(cache(lambda name: asyncio.run(reasoning_of(name))))
messages = results | st.builds(dict.__or__, said, st.just({}) | foreign)


async def read_by(name, history, tools):
    """The request, as the vendor's stand-in reads it. That raises if a rule is broken."""
    vendor = Vendor(name)
    request = await request_for(vendor.config(), history, tools=tools)
    return vendor.api.read(vendor, request.url.raw_path.decode(), request.headers, json.loads(request.content))


def sent(name, history, tools=()):
    return asyncio.run(read_by(name, history, tools))


@given(st.lists(messages, max_size=8), st.booleans())
def test_any_history_becomes_a_valid_request_for_every_provider(history, has_tools):
    before = copy.deepcopy(history)

    async def check():
        for name in ALL:
            assert "FOREIGN" not in (await read_by(name, history, [ADD] * has_tools)).text

    asyncio.run(check())
    assert history == before


@given(st.lists(messages, max_size=6), st.booleans())
def test_nothing_that_was_said_is_lost(history, has_tools):
    history = [message | {"content": f"<{n}>", "tool_responses": None} for n, message in enumerate(history)]
    for name in ("openai", "responses", "anthropic", "google", "mistral"):
        text = sent(name, history, [ADD] * has_tools).text
        assert [text.count(f"<{n}>") for n in range(len(history))] == [1] * len(history)


turns = st.lists(messages, max_size=3).map(lambda rest: [{"role": "assistant", "content": "so"}, *rest, *HI])


@settings(max_examples=40)
@given(st.lists(turns | st.lists(messages, max_size=2), max_size=7), st.booleans())
def test_a_history_that_grows_is_sent_as_it_would_be_at_once(additions, has_tools):
    async def check(config):
        async def grow(call, proceed):
            call.messages = []
            for added in additions:
                call.messages = call.messages + added
                with pytest.raises(LookupError) as caught:
                    await proceed(call)
                grown.append((call.messages, caught.value.args[0]))
            return "done"

        grown = []
        await a_initiate_chats([entry(*pair(config))], middleware=[grow])
        assert len(grown) == len(additions)
        for history, request in grown:
            at_once = await request_for(config, history)
            assert json.loads(request.content) == json.loads(at_once.content)

    for name in ("openai", "responses", "anthropic", "google", "mistral"):
        own = {"quirks": {"prompt_cache": False}, "tools": [ADD] * has_tools}
        asyncio.run(check(Vendor(name).config(http_client=httpx.MockTransport(refuse), **own)))


def test_an_ordinary_history_reaches_openai_as_it_is():
    call = {"id": "call_0", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "content": None, "tool_calls": [call], "name": "bot"},
        {"role": "tool", "tool_call_id": "call_0", "content": "3"},
    ]
    history = [{"role": "system", "content": "Be brief."}, HI[0] | {"name": "研究员"}, *turn, *turn, HI[0], HI[0]]
    assert sent("openai", history, [ADD]).body == {
        "model": "gpt-4o",
        "stream": False,
        "messages": history,
        "tools": [ADD],
    }


def test_speakers_stay_apart_and_earlier_turns_stay_as_they_were_sent():
    history = [{"role": "user", "name": name, "content": name.upper()} for name in ("ann", "bob", "ann")]
    history.insert(1, {"role": "assistant", "name": "me", "content": "OK"})
    short, long = (sent("groq", part).body["messages"] for part in (history[:2], history))
    assert [message["content"] for message in long] == ["ANN", "OK", "bob: BOB", "ann: ANN"]
    assert long[:2] == short


@pytest.mark.parametrize("name", ALL)
def test_a_result_that_came_late_still_answers_its_call(name):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "add", "arguments": "{}"}}]}
    history = [*HI, call, {"role": "user", "content": "WAIT"}, {"role": "tool", "tool_call_id": "a", "content": "SUM"}]
    text = sent(name, history, [ADD]).text
    assert text.index("SUM") < text.index("WAIT") and "was not run" not in text


def test_a_system_messages_cache_mark_reaches_anthropic():
    marked = {"type": "text", "text": "Long rules.", "cache_control": {"type": "ephemeral"}}
    history = [{"role": "system", "content": [marked]}, {"role": "system", "content": "More."}, *HI]
    assert sent("anthropic", history).body["system"] == [marked, {"type": "text", "text": "More."}]
    assert "cache_control" not in json.dumps(sent("google", history).body)
