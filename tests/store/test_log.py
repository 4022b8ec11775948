"""What a run writes, and how it reads back."""

import asyncio
import threading
from contextlib import AsyncExitStack

import pytest

from agentflow import Agent, AgentflowError, ConfigError, ModelError, RunChanged, Runtime, Store, step
from tests.store.runs import (
    Gate,
    Meter,
    asking,
    at_work,
    events,
    finished,
    plain,
    refusal,
    run,
    saying,
    sql,
    texts,
    until_status,
)
from tests.support.lab import contents, entry, eventually, tool_calls

pytestmark = pytest.mark.anyio
LONG = "a text that is long enough to be worth sharing"


async def test_a_runs_plan_options_and_error_read_back(store):
    queue = [Meter(refusal()).chat(chat_id=1), saying(chat_id="one", prerequisites=[1])]
    async with Runtime({"f": queue}, store) as runtime:
        await runtime.start("f", run_id="r", inputs={"a": [1]}, session="s", max_concurrency=2)
        await until_status(store, "failed")
    stored = await store.load("r")
    spec = stored.spec
    assert (spec.flow, spec.inputs, spec.session, spec.options["max_concurrency"]) == ("f", {"a": [1]}, "s", 2)
    assert [(chat.chat_id, chat.prerequisites, chat.recipient) for chat in spec.chats] == [
        (1, (), "bot"),
        ("one", (1,), "bot"),
    ]
    assert "Refused." in stored.error
    error = stored.results[1].error
    assert isinstance(error, AgentflowError) and "Refused." in str(error)


async def test_the_status_and_plan_change_only_once_a_new_attempt_is_accepted(store):
    gate = Gate()
    with pytest.raises(ModelError):
        await run(store, Meter(refusal()).chat(chat_id=1))
    with pytest.raises(RunChanged):
        await run(store, saying(chat_id=2))
    stored = await store.load("r")
    assert (stored.status, list(stored.chats)) == ("failed", [1])
    again = asyncio.create_task(run(store, Meter(gate).chat(chat_id=1), saying(chat_id=2)))
    await gate.reached.wait()
    stored = await store.load("r")
    gate.open.set()
    await again
    assert (stored.status, list(stored.chats), stored.chat_count) == ("running", [1, 2], 2)


async def test_a_listener_gets_the_stored_events_in_their_order(store):
    seen = []
    await run(store, *(Meter().chat(chat_id=n, max_turns=2) for n in range(70)), on_event=seen.append)
    stored = [event for event in seen if event.type != "token"]
    assert [event.seq for event in stored] == list(range(1, 2 + 70 * 8 + 1))
    assert stored == await events(store) and stored[-1].type == "run_ended"


async def test_a_message_is_stored_though_nothing_waits_for_that(store):
    async def look(*_, **__):
        return True, f"saw {await eventually(lambda: texts(store))}"

    bot = plain("bot")
    bot.register_reply(Agent, look)
    assert (await run(store, entry(plain("user"), bot)))[0].summary == "saw ['hi']"


async def test_a_rerun_replaces_and_forgets_calls_only_within_its_chat(store, where):
    meter = Meter()
    other = meter.chat(chat_id="other", max_turns=3)
    await run(store, meter.chat(chat_id=1, max_turns=3), other)
    for _ in range(2):
        await run(store, meter.chat("changed", chat_id=1), other, on_change="rerun")
    assert (len(meter.requests), sql(where, "SELECT count(*) FROM effects")) == (7, [(4,)])


async def test_a_result_reads_back_whole(store):
    user = plain("user", human_input_mode="ALWAYS")
    bot = Meter(tool_calls(("none", {})), '{"n": 1}').agent()
    chat = entry(user, bot, LONG, max_turns=2, output_type=dict[str, int], summary_method=lambda *_: "gist")
    [result] = (await run(store, chat, human=lambda question: "")).values()
    assert (result.output, result.human_input, result.stop_reason) == ({"n": 1}, [""], "max_turns")
    assert (await store.load("r")).results == {0: result}


async def test_a_result_does_not_repeat_the_text_of_any_attempt(store, where):
    chat = Meter(f"first {LONG}", refusal(), f"second {LONG}").chat(max_turns=2, summary_method=None)
    with pytest.raises(ModelError):
        await run(store, chat)
    [result] = (await run(store, chat)).values()
    assert LONG not in sql(where, "SELECT data FROM results")[0][0]
    assert (await store.load("r")).results[0].chat_history == result.chat_history


async def test_odd_text_survives_everywhere(store):
    async def fail(*_, **__):
        raise ValueError(await step("odd", lambda: odd))

    odd = f"nul \0, lone \ud800, quote ', mark ?, {{}} %s $1 \U0001f600 {LONG}"
    failing = plain("failing")
    failing.register_reply(Agent, fail)
    queue = [
        asking(lambda *_: {"content": odd, "context": {odd: 1}}, chat_id=odd),
        entry(plain("user"), failing, chat_id=2, prerequisites=[odd]),
    ]
    async with Runtime({"f": lambda inputs: queue}, store) as runtime:
        started = await runtime.start("f", run_id="r", inputs={odd: odd})
        [question] = await eventually(started.questions)
        assert (question.chat_id, question.messages[-1]["content"]) == (odd, odd)
        await started.answer(question.id, odd)
        with pytest.raises(ValueError) as first:
            await started.result()
        await started.resume()
        with pytest.raises(ValueError) as replayed:
            await started.result()
    assert first.value.args == replayed.value.args == (odd,)
    stored = await store.load("r")
    result = stored.results[odd]
    assert (result.summary, result.chat_history[0]["context"], stored.spec.inputs) == (odd, {odd: 1}, {odd: odd})
    assert (await texts(store))[:2] == [odd, odd] and "nul \\u0000, lone \\ud800" in stored.error


async def test_objects_that_are_not_json_do_not_break_a_run(store):
    loop = []
    loop.append(loop)
    message = {"content": "hi", "context": {"object": object(), "keys": {(1, 2): {3}}}}
    await run(store, saying(message, summary_method=lambda *_: loop))
    stored = (await store.load("r")).results[0]
    assert stored.chat_history[0]["context"] == {"object": "<object>", "keys": {"(1, 2)": [3]}}
    assert stored.summary == ["<list>"]


@pytest.mark.parametrize("names", [{"run_id": "a\0"}, {"scope": ""}, {"session": "\ud800"}])
async def test_a_name_that_cannot_be_a_key_is_refused(store, names):
    with pytest.raises(ConfigError, match=next(iter(names))):
        await finished(store, **names)
    assert await store.runs() == []


async def test_the_last_user_closes_the_store_and_leaves_no_thread(where):
    def of_the_store(threads):
        return {thread.name for thread in threads if "store" in thread.name}

    before, store = set(threading.enumerate()), Store(where)
    async with AsyncExitStack() as last:
        async with store:
            async with store, Store(where):
                shared = set(threading.enumerate())
            await last.enter_async_context(at_work(Store(where)))
            # On PostgreSQL, the first run starts this one.
            assert of_the_store(set(threading.enumerate()) - shared) <= {"agentflow-store-notices"}
        assert of_the_store(set(threading.enumerate()) - before)
    assert await texts(store) == ["hi", "ok"]
    assert not of_the_store(set(threading.enumerate()) - before)


def turn(text, *script):
    return Meter(*script).chat(text, clear_history=False)


async def test_a_turn_sees_the_earlier_turns_of_its_own_session_and_scope(store):
    await run(store, turn("a"), run_id="one", session="s")
    with pytest.raises(ModelError):
        await run(store, turn("b", refusal()), run_id="two", session="s")
    assert contents((await run(store, turn("b"), run_id="two", session="s"))[0]) == ["a", "ok", "b", "ok"]
    assert contents((await run(store, turn("c"), run_id="three", session="s"))[0])[::2] == ["a", "b", "c"]
    for other in ({"session": "t"}, {"session": "s", "scope": "acme"}, {}):
        assert contents((await run(store, turn("d"), run_id=str(other), **other))[0]) == ["d", "ok"]


async def test_a_queued_run_gets_its_session_as_it_is_when_it_starts(store):
    gate = Gate()
    async with Runtime({"first": [turn("a", gate)], "later": [turn("b")]}, store) as runtime:
        await runtime.start("first", session="s")
        later = await runtime.start("later", session="s")
        gate.open.set()
        assert contents((await later.result())[0]) == ["a", "ok", "b", "ok"]


async def test_a_sessions_text_is_not_stored_again_by_its_later_runs(store, where):
    for number in range(4):
        await run(store, turn(f"turn {number}"), run_id=f"r{number}", session="s")
    stored = str(sql(where, "SELECT data FROM results UNION ALL SELECT messages FROM sessions"))
    assert len({stored.count(f"turn {number}") for number in range(4)}) == 1
    assert contents((await store.load("r3")).results[0])[::2] == [f"turn {number}" for number in range(4)]
