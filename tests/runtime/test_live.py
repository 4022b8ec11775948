"""Tokens among stored events."""

import asyncio
import json
import threading

import httpx
import pytest

from agentflow import a_initiate_chats
from tests.runtime.test_behaviour import single, stored_events
from tests.support.lab import entry, eventually
from tests.support.limits import limit, set_limits

pytestmark = pytest.mark.anyio


def assert_tokens_are_in_place(events):
    """Each chat's tokens lie between its prompt and its reply, and spell that reply."""
    seq, spoken = 0, {}
    for event in events:
        assert event.seq == seq + (event.type != "token")
        seq = event.seq
        if event.type == "token":
            spoken[event.chat_id] += event.text
        elif event.type == "message" and event.sender == "user":
            spoken[event.chat_id] = ""
        elif event.type == "message":
            assert spoken.pop(event.chat_id) == event.message["content"]
    assert (events[-1].type, spoken) == ("run_ended", {})


def parallel(lab):
    user, bot = lab.plain("user"), lab.bot("bot")
    return [entry(user, bot, f"chat {n} " * 20, chat_id=n) for n in range(12)]


async def test_every_reader_gets_every_token_in_its_place(lab, make_runtime):
    async def read(runtime):
        run = await runtime.start("f")
        return await asyncio.gather(collect(run), collect(run))

    async def collect(run):
        return [event async for event in run.events()]

    async with make_runtime({"f": parallel(lab)}) as runtime:
        for first, second in await asyncio.gather(*(read(runtime) for _ in range(5))):
            assert_tokens_are_in_place(first)
            assert first == second


async def test_on_event_with_a_store_has_the_same_order(lab):
    events = []
    await a_initiate_chats(parallel(lab), store="runs.db", on_event=events.append)
    assert_tokens_are_in_place(events)


async def test_a_burst_longer_than_the_buffer_reaches_a_quick_reader(lab, make_runtime):
    caught_up, events = threading.Event(), []
    flows = single(lab, lambda _: caught_up.wait(60) and "word" * (limit("MOST_UNREAD") + 500))
    async with make_runtime(flows) as runtime:
        async for event in (await runtime.start("one")).events():
            events.append(event)
            if event.type == "message":  # until now it may have been waiting for the store
                caught_up.set()
    assert_tokens_are_in_place(events)


async def test_a_stalled_reader_holds_up_nothing_and_loses_only_tokens(lab, make_runtime, monkeypatch):
    set_limits(monkeypatch, MOST_UNREAD=2)
    gate = threading.Event()
    async with make_runtime(single(lab, lambda _: gate.wait(30) and "word" * 500)) as runtime:
        run = await runtime.start("one")
        reader = run.events()
        first = await anext(reader)
        await eventually(lambda: lab.calls)
        gate.set()
        await run.result()
        assert [first, *[event async for event in reader]] == await stored_events(run)


async def test_a_retry_comes_between_the_tokens_to_drop_and_those_to_keep(lab, make_runtime):
    def stream(text, end):
        chunk = {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": end}]}
        return httpx.Response(200, headers={"Content-Type": "text/event-stream"}, text=f"data: {json.dumps(chunk)}\n\n")

    replies = [stream("cut o", None), stream("whole", "stop")]
    config = lab.config("bot") | {"http_client": httpx.MockTransport(lambda _: replies.pop(0))}
    async with make_runtime({"f": [entry(lab.plain("user"), lab.plain("bot", llm_config=config))]}) as runtime:
        events = [event async for event in (await runtime.start("f")).events() if event.type in ("token", "retry")]
    assert [getattr(event, "text", "retry") for event in events] == ["cut o", "retry", "whole"]
    assert len({event.call_id for event in events}) == 1


async def test_pieces_that_come_in_one_read_are_still_an_event_each(lab, make_runtime):
    chunks = [{"choices": [{"index": 0, "delta": {"content": text}}]} for text in ("a", "b", "c")]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    body += 'data: {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'
    model = httpx.MockTransport(lambda _: httpx.Response(200, headers={"Content-Type": "text/event-stream"}, text=body))
    queue = [entry(lab.plain("user"), lab.plain("bot", llm_config=lab.config("bot") | {"http_client": model}))]
    heard = []
    await a_initiate_chats(queue, on_event=heard.append)
    async with make_runtime({"f": queue}) as runtime:
        heard += [event async for event in (await runtime.start("f")).events()]
    assert [event.text for event in heard if event.type == "token"] == [*"abcabc"]
