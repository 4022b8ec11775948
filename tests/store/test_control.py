"""Queueing, answering, cancelling and resuming runs from a process that does not own them."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from agentflow import AlreadyAnswered, Budget, ConfigError, RunBusy, RunChanged, RunNotFound, Runtime
from tests.store.runs import (
    Gate,
    Meter,
    asking,
    crashed,
    events,
    finished,
    handle,
    line_from,
    output_of,
    refusal,
    sql,
    types,
    until_status,
)

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def busy(store, **options):
    """A runtime with no room, which leaves the runs that it starts in the queue."""
    gate = Gate()
    flows = {"busy": [Meter(gate).chat()], "f": [Meter().chat()]}
    async with Runtime(flows, store, max_active_runs=1, drain_timeout=0, **options) as runtime:
        await runtime.start("busy", run_id="busy")
        await gate.reached.wait()
        yield runtime


async def parked(store, run_id="r", scope=None, **options):
    async with Runtime({"ask": [asking()]}, store, **options) as runtime:
        started = await runtime.start("ask", run_id=run_id, scope=scope)
        async for event in started.events():
            if event.type == "run_waiting":
                break
        return (await started.questions())[0]


async def statuses(store):
    return {found.run_id: found.status for found in await store.runs()}


async def test_one_of_many_creates_a_run_and_the_rest_get_its_spec(store):
    async with busy(store) as runtime:
        starts = [runtime.start("f", run_id="r", inputs={"n": n}) for n in range(5)]
        outcomes = await asyncio.gather(*starts, return_exceptions=True)
    [winner] = [n for n, outcome in enumerate(outcomes) if not isinstance(outcome, RunChanged)]
    stored = await store.load("r")
    assert (stored.status, stored.last_seq, stored.spec.inputs) == ("running", 0, {"n": winner})


async def test_a_full_queue_refuses_only_new_runs(store):
    async with busy(store, max_queued_runs=1) as runtime:
        for _ in range(2):
            await runtime.start("f", run_id="r")
        with pytest.raises(RunBusy, match="queued"):
            await runtime.start("f", run_id="other")


async def test_a_full_queue_refuses_to_resume_a_run(store):
    async with busy(store, max_queued_runs=1) as runtime:
        first = await runtime.start("f")
        await first.cancel()
        second = await runtime.start("f")
        with pytest.raises(RunBusy, match="queued"):
            await first.resume()
        await second.cancel()
        await first.resume()
        assert await first.status() == "running"


async def test_a_scope_that_fills_the_queue_leaves_others_their_share(store):
    async def room_for(scope):
        for count in range(10):
            try:
                await runtime.start("f", scope=scope)
            except RunBusy:
                return count
        return None

    async with busy(store, max_queued_runs=4) as runtime:
        assert [await room_for(scope) for scope in ("a", "b", None, "d")] == [2, 1, 1, 0]


async def test_a_runtime_takes_up_the_crashed_queued_and_answered_runs_of_its_flows_oldest_first(store, where):
    await parked(store, "waiting", question_timeout=600)
    question = await parked(store, "answered")
    async with handle(store, "answered") as waiting:
        await waiting.answer(question.id, "yes")
    async with Runtime({"f": [Meter(refusal()).chat()]}, store) as runtime:
        await runtime.start("f", run_id="failed")
        await until_status(store, "failed", "failed")
    await crashed(store, "crashed")
    async with busy(store) as runtime:
        for run_id in ("remote", "queued"):
            await runtime.start("f", run_id=run_id)
    sql(where, "UPDATE runs SET engine = 'temporal' WHERE run_id = 'remote'")
    before = await statuses(store)
    async with Runtime({"f": [Meter().chat()], "ask": [asking()]}, store, max_active_runs=1):
        await until_status(store, "done", "queued")
    taken = ["answered", "crashed", "queued"]
    assert await statuses(store) == before | dict.fromkeys(taken, "done")
    assert [found.run_id for found in sorted(await store.runs(status="done"), key=lambda r: r.updated_at)] == taken


async def test_a_question_waits_and_its_first_answer_wins(store):
    question = await parked(store)
    async with handle(store) as waiting:
        assert (await waiting.status(), await waiting.questions()) == ("waiting", [question])
        answers = [waiting.answer(question.id, text) for text in ("yes", "no")]
        outcomes = await asyncio.gather(*answers, return_exceptions=True)
        assert (await waiting.status(), await waiting.questions()) == ("running", [])
    assert isinstance(outcomes[1 - outcomes.index(None)], AlreadyAnswered)
    async with Runtime({"ask": [asking()]}, store) as runtime:
        assert (await (await runtime.get("r")).result())[0].summary == ("yes", "no")[outcomes.index(None)]
    kinds = [kind for kind in await types(store) if kind in ("question", "run_waiting", "answer", "run_ended")]
    assert kinds == ["question", "run_waiting", "answer", "run_ended"]


async def test_an_answer_before_parking_keeps_the_run_going_and_reaches_its_listener(store):
    gate, seen = Gate(), []
    async with Runtime({"f": [asking(chat_id="a"), asking(chat_id="b"), Meter(gate).chat(chat_id="c")]}, store) as own:
        async for event in (await own.start("f", run_id="r")).events():
            seen.append(event.type)
            if event.type == "question":
                async with handle(store) as elsewhere:
                    await elsewhere.answer(event.question.id, "yes")
            if seen.count("chat_ended") == 2:
                gate.open.set()
    assert [seen.count(kind) for kind in ("question", "answer", "run_waiting")] == [2, 2, 0]


async def test_an_expired_question_wakes_its_run_and_takes_no_answer(store, where):
    question = await parked(store, question_timeout=600)
    sql(where, "UPDATE questions SET expires_at = expires_at - 700")
    sql(where, "UPDATE runs SET wake_at = wake_at - 700")
    async with handle(store) as waiting:
        assert await waiting.questions() == []
        with pytest.raises(AlreadyAnswered, match="expired"):
            await waiting.answer(question.id, "yes")
    async with Runtime({"ask": [asking()]}, store):
        await until_status(store, "failed")
    assert [event.answer for event in await events(store) if event.type == "answer"] == [None]


async def test_questions_exist_only_in_their_scope(store):
    question = await parked(store, scope="acme")
    await finished(store, scope="globex")
    for scope, question_id in ((None, question.id), ("globex", question.id), ("acme", "other"), ("acme", "\0")):
        with pytest.raises(RunNotFound):
            async with handle(store, scope=scope) as other:
                await other.answer(question_id, "yes")
    async with handle(store, scope="acme") as waiting:
        with pytest.raises(ConfigError, match="str"):
            await waiting.answer(question.id, None)


async def test_an_owner_in_another_process_notices_a_cancel_of_that_run_alone(store, where, program):
    body = """
    async def hold(request):
        print("running")
        await asyncio.Event().wait()

    async with store, at_work(store, "spared"):
        try:
            await run(store, Meter(hold).chat())
        except RunCancelled:
            print("cancelled")
    """
    child = program(where, body)
    assert await line_from(child) == "running"
    async with handle(store) as running:
        await running.cancel()
    assert await output_of(child) == "cancelled"
    assert await statuses(store) == {"r": "cancelled", "spared": "done"}


async def test_resuming_queues_a_stopped_run_with_new_options(store):
    gate = Gate()
    async with Runtime({"f": [Meter(gate).chat()], "ask": [asking()]}, store) as runtime:
        stopped = await runtime.start("f", run_id="r", budget=Budget(usd=0.5, calls=7), max_concurrency=3)
        await until_status(store, "over_budget")
        await stopped.resume(budget=Budget(usd=2))
        await gate.reached.wait()
        options = (await store.load("r")).spec.options
        assert (options["budget"]["usd"], options["budget"]["calls"], options["max_concurrency"]) == (2, 7, 3)
        with pytest.raises(RunBusy):
            await stopped.resume()
        gate.open.set()
        await stopped.result()
        await parked(store, "waiting")
        for run_id in ("r", "waiting"):
            await (await runtime.get(run_id)).resume()
        assert await statuses(store) == {"r": "done", "waiting": "waiting"}


async def test_events_go_on_from_any_cursor_however_many_there_are(store):
    await finished(store, "r", *map(str, range(600)))
    async with handle(store) as ended:
        assert [(event.run_id, event.seq) async for event in ended.events(2)] == [("r", n) for n in range(3, 605)]
        assert [event async for event in ended.events(2**63 - 1)] == []
        with pytest.raises(ConfigError, match="after"):
            ended.events(-1)
