"""Tokens for a reader whose Runtime does not make the call."""

import asyncio
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow import Runtime
from agentflow._runtime import live, relay
from agentflow._store import database
from agentflow._store.notices import Notices
from agentflow._values.events import ChatStarted, RunResumed, Token
from tests.runtime.test_live import assert_tokens_are_in_place
from tests.support.lab import entry, eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
async def elsewhere(where, monkeypatch):
    """A Runtime that makes no call, and so gets tokens as one in another process does."""
    monkeypatch.setattr(relay, "LATE_SECONDS", 20)
    async with Runtime({}, store=f"{where}?application_name=elsewhere" if "://" in where else where) as runtime:
        yield runtime


async def events_of(runtime, scope=None):
    return [event async for event in (await runtime.get("r", scope=scope)).events()]


async def test_each_scope_gets_all_its_own_tokens_in_place(lab, where, elsewhere):
    gate = threading.Event()

    def flow(inputs):
        bot = lab.bot("bot", lambda request: gate.wait(30) and request["messages"][-1]["content"] * 300)
        return [entry(lab.plain("user"), bot, f"{inputs['who']} {n}", chat_id=n, max_turns=1) for n in (1, 2)]

    async with Runtime({"f": flow}, store=where) as runtime:
        for scope in ("acme", "zenith"):
            await runtime.start("f", run_id="r", scope=scope, inputs={"who": scope})
        readers = asyncio.gather(events_of(elsewhere, "acme"), events_of(elsewhere, "zenith"))
        await eventually(lambda: len(runtime._setup.relay.wanted) == 2 and lab.calls == 4)
        await eventually(lambda: is_following(elsewhere, 2))
        gate.set()
        for events in await readers:
            assert_tokens_are_in_place(events)


def is_following(runtime, count):
    return len(database._open[runtime.store._location]._followers.runs()) == count


async def test_a_reader_that_comes_mid_reply_gets_its_start(lab, where, elsewhere):
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    class Model:
        async def complete(self, request):
            yield "\N{WATER WAVE}" * 3000
            has_begun.set()
            await may_end.wait()
            yield " and the end"

    bot = lab.plain("bot", llm_config={"model": "own", "model_client": Model(), "price": [0, 0]})
    async with Runtime({"f": [entry(lab.plain("user"), bot, max_turns=1)]}, store=where) as runtime:
        await runtime.start("f", run_id="r")
        await has_begun.wait()
        events = []
        async for event in (await elsewhere.get("r")).events():
            events.append(event)
            if event.type == "token":
                may_end.set()
    assert_tokens_are_in_place(events)


@given(st.lists(st.one_of(st.text(min_size=1), st.sampled_from(["\0\ud800\U0001f30a" * 500, 0, 1])), max_size=20))
async def test_notices_fit_and_a_lost_or_repeated_one_leaves_no_hole_and_no_echo(steps):
    sender, said, got, is_whole = relay.Relay(), "", "", True
    sender.notices = Notices(None)
    sender.notices._wake = lambda: None
    source = sender.source(("r", None), has_own_channel=False)
    sender.wanted[source.name] = {"reader": float("inf")}
    inbox = relay.Inbox("r", live.Channel(), live.Listener(0), 0)
    inbox.among([ChatStarted(seq=1, chat_id=1, sender="a", recipient="b")], 0)
    for step in steps:
        if step == 1:
            source.repeat("reader")
            is_whole = True
        else:
            said += step or "lost"
            source.put(Token(seq=1, chat_id=1, call_id="c", agent="\U0001f30a" * 600, text=step or "lost"))
        for _, payload in sender.notices.take():
            assert len(payload.encode()) < 8000
            for _, *fields in json.loads(payload) if step else ():
                inbox.put(fields)
        is_whole = is_whole and step != 0
        got += "".join(token.text for token in inbox.among([], 1))
        assert got == said if is_whole else said.startswith(got)


@given(st.lists(st.sampled_from(["stored", "unseen", "token", "read"]), max_size=60))
async def test_any_interleaving_reads_back_without_gaps_or_repeats(steps):
    channel, seq, after, got = live.Channel(), 0, 0, []
    with channel.attempt(), channel.listening(0) as listener:
        for step in [*steps, "stored", "read"]:
            seq += step in ("stored", "unseen")
            if step == "stored":
                channel.put(RunResumed(seq=seq))
            elif step == "token":
                channel.put(Token(seq=seq, call_id="c", agent="bot", text="t"))
            while step == "read" and listener.unread:
                batch, missed = channel.take(listener, after)
                got += batch or [RunResumed(seq=after + n + 1) for n in range(missed)]
                after = got[-1].seq if got else 0
    expected = [step == "token" for step in [*steps, "stored"] if step != "read"]
    assert [event.type == "token" for event in got] == expected
    assert [event.seq for event in got if event.type != "token"] == list(range(1, seq + 1))


async def test_a_reader_that_comes_mid_reply_gets_its_start_unless_it_may_have_it():
    channel = live.Channel()
    with channel.attempt():
        channel.put(RunResumed(seq=1))
        for text in "ab":
            channel.put(Token(seq=1, call_id="c", agent="bot", text=text))
        with channel.listening(0) as new, channel.listening(1) as reconnected:
            channel.put(Token(seq=1, call_id="c", agent="bot", text="c"))
            assert channel.take(new, 0) == ([], 1)
            assert [token.text for token in channel.take(new, 1)[0]] == ["ab", "c"]
            assert [token.text for token in channel.take(reconnected, 1)[0]] == ["c"]


async def test_a_reply_that_was_cut_off_is_not_sent_to_a_later_reader():
    sender = relay.Relay()
    sender.notices = Notices(None)
    sender.notices._wake = lambda: None
    source = sender.source(("r", None), has_own_channel=False)
    source.put(Token(seq=1, chat_id=1, call_id="c", agent="bot", text="half a"))
    source.repeat("early")
    source.close()
    source.repeat("late")
    assert [address for address, _ in sender.notices.take()] == ["early"]
