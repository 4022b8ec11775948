"""The local engine: limits, leaving, taking over, and a store that fails."""

import asyncio
import gc
import threading
import weakref

import anyio
import pytest

import agentflow
from agentflow import Runtime
from agentflow.temporal import Temporal
from tests.runtime.test_behaviour import approval, chain, parked, single, stored_events
from tests.store.runs import sql
from tests.support.lab import entry, eventually
from tests.support.limits import limit, set_limits
from tests.support.postgres import postgres, postgres_url  # noqa: F401

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"store": None, "engine": Temporal("127.0.0.1:1")}, "AGENTFLOW_STORE"),
        ({"flows": []}, "`flows` must be a dict"),
        ({"flows": {"f": {"sender": 1}}}, "Flow 'f' must be a queue"),
        ({"flows": {1: []}}, "name"),
        ({"engine": "temporal"}, "`engine`"),
        ({"on_error": "ignore"}, "`on_error`"),
        ({"max_active_runs": 0}, "`max_active_runs`"),
        ({"drain_timeout": float("inf")}, "`drain_timeout`"),
        ({"question_timeout": "1h"}, "`question_timeout`"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(agentflow.ConfigError, match=words):
        Runtime(**{"flows": {}, "store": "runs.db"} | options)


async def test_it_works_only_while_open_and_opens_again(lab, monkeypatch, tmp_path):
    monkeypatch.setenv("AGENTFLOW_STORE", "from-env.db")
    runtime, threads = Runtime(single(lab), drain_timeout=60), set(threading.enumerate())
    for _ in range(2):
        with pytest.raises(agentflow.ConfigError, match="not open"):
            await runtime.start("one")
        with pytest.raises(ZeroDivisionError):
            async with runtime:
                run = await runtime.start("one")
                raise ZeroDivisionError
        assert (await run.result())["c"].summary == "bot(hi)"
    assert (tmp_path / "from-env.db").exists()
    assert [t.name for t in set(threading.enumerate()) - threads if t.name.startswith("agentflow")] == []


async def test_without_a_store_it_uses_that_of_the_command_line(lab, tmp_path):
    async with Runtime(approval(lab)) as runtime:
        await parked(await runtime.start("report", run_id="r"))
    async with Runtime(approval(lab)) as runtime:
        run = await runtime.get("r")
        await run.answer((await run.questions())[0].id, "yes")
        assert (await run.result())["print"].status == "done"
    folder = tmp_path / ".agentflow"
    assert (await agentflow.Store(folder / "runs.db").load("r")).status == "done"
    assert (folder.stat().st_mode & 0o777, (folder / ".gitignore").read_text()) == (0o700, "*\n")


@pytest.mark.parametrize("option", ["needs_approval", "idempotent"])
def test_an_option_for_the_executor_is_refused_on_the_caller(lab, option):
    with pytest.raises(TypeError, match=f"`{option}` to register_for_execution"):
        lab.bot("bot").register_for_llm(description="Pay.", **{option: True})


async def test_past_the_limits_runs_queue_and_then_are_refused(lab, make_runtime):
    gate = threading.Event()
    flows = single(lab, lambda _: str(gate.wait(30)))
    async with make_runtime(flows, max_active_runs=2, max_queued_runs=3) as runtime:
        tries = await asyncio.gather(*(runtime.start("one") for _ in range(8)), return_exceptions=True)
        runs = [run for run in tries if not isinstance(run, agentflow.RunBusy)]
        assert len(runs) == len(await runtime.store.runs()) == 5
        await runtime.start("one", run_id=runs[-1].id)  # joining takes no room
        await runs.pop().cancel()
        await eventually(lambda: lab.calls == 2)
        await asyncio.sleep(2 * limit("SCAN_SECONDS"))
        assert lab.calls == 2
        gate.set()
        assert [(await run.result())["c"].summary for run in runs] == ["True"] * 4
    assert lab.calls == 4


async def test_waiting_runs_hold_no_slot_task_or_object(lab, make_runtime):
    agents = weakref.WeakSet()

    def flow(inputs):
        queue = [entry(lab.plain("lead"), lab.plain("boss", human_input_mode="ALWAYS"))]
        agents.add(queue[0]["sender"])
        return queue

    async def none_is_left():
        for _ in range(1000):  # so many cancelled timers make asyncio drop them all, with their contexts
            asyncio.get_running_loop().call_later(60, print).cancel()
        await asyncio.sleep(0.01)
        gc.collect()
        return len(agents) == 0

    async with make_runtime({"f": flow}, max_active_runs=2) as runtime:
        tasks = len(asyncio.all_tasks())
        runs = [await runtime.start("f") for _ in range(6)]
        for run in runs:
            await parked(run)
        await eventually(lambda: len(asyncio.all_tasks()) == tasks)
        await eventually(none_is_left)  # the store's thread lets go of its last job a moment after it has answered


async def test_leaving_ends_the_waits_on_a_run(lab, make_runtime):
    async with make_runtime(approval(lab)) as runtime:
        run = await runtime.start("report")
        result, events = asyncio.create_task(run.result()), asyncio.create_task(stored_events(run))
        await parked(run)
    with pytest.raises(agentflow.RunBusy, match="has not ended"):
        await result
    assert (await events)[-1].type == "run_waiting"


async def test_another_loop_may_answer_but_not_start(lab, make_runtime):
    async with make_runtime(approval(lab)) as runtime:
        with pytest.raises(agentflow.ConfigError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, runtime.start("report"))
        run = await runtime.start("report")
        [question] = await eventually(run.questions)
        await asyncio.to_thread(asyncio.run, run.answer(question.id, "yes"))
        assert (await asyncio.to_thread(asyncio.run, run.result()))["print"].status == "done"


def test_a_loop_that_closes_under_the_runtime_leaves_its_runs_to_be_taken_over(lab, make_runtime):
    runtime = make_runtime(single(lab, lab.hang))

    async def serve():
        async with runtime:
            await runtime.start("one", run_id="r")
            await asyncio.Event().wait()

    async def main():
        serving = asyncio.create_task(serve())
        await eventually(lambda: lab.calls)
        assert not serving.done()

    asyncio.run(main())
    assert asyncio.run(runtime.store.load("r")).status == "crashed"


async def test_a_cancelled_host_leaves_without_draining(lab, make_runtime):
    with anyio.CancelScope() as host:
        async with make_runtime(single(lab, lab.hang), drain_timeout=600) as runtime:
            run = await runtime.start("one")
            await eventually(lambda: lab.calls)
            host.cancel()
    assert await run.status() == "crashed"


def raising(inputs):
    raise OSError("no such template")


@pytest.mark.parametrize(
    ("broken", "kind"), [(raising, OSError), ([{"message": "x"}], agentflow.ConfigError), ([], agentflow.RunChanged)]
)
async def test_a_run_that_cannot_be_taken_over_fails_and_can_be_resumed(lab, make_runtime, broken, kind):
    flows = single(lab, lab.hang, "mended")
    async with make_runtime(flows, drain_timeout=0) as runtime:
        run = await runtime.start("one", run_id="r")
        await eventually(lambda: lab.calls)
    assert await run.status() == "crashed"
    async with make_runtime({"one": broken}) as runtime:
        run = await runtime.get("r")
        with pytest.raises(kind):
            await run.result()
        assert await run.status() == "failed"
    async with make_runtime(flows) as runtime:
        run = await runtime.get("r")
        await run.resume()
        assert (await run.result())["c"].summary == "mended"


class Odd(Exception):
    pass


@pytest.mark.parametrize("error", [Odd("odd"), SystemExit(3), asyncio.CancelledError()])
async def test_whatever_a_callback_raises_ends_only_its_run(lab, make_runtime, error):
    async def message(sender, recipient, context):
        raise error

    async with make_runtime({"bad": single(lab, message=message)["one"], **single(lab)}) as runtime:
        run = await runtime.start("bad")
        with pytest.raises(Odd if isinstance(error, Odd) else agentflow.RunCancelled):
            await run.result()
        assert (await (await runtime.start("one")).result())["c"].status == "done"


async def test_a_run_started_by_a_callback_is_no_part_of_that_run(lab, make_runtime):
    async def message(sender, recipient, context):
        return (await (await runtime.start("one", run_id="inner")).result())["c"].summary

    flows = {"outer": [entry(lab.plain("a"), lab.bot("b"), message)], **single(lab)}
    async with make_runtime(flows) as runtime:
        assert (await (await runtime.start("outer", scope="acme")).result())[0].summary == "b(bot(hi))"


async def test_a_write_that_always_fails_is_not_paid_for_for_ever(lab, make_runtime, where, monkeypatch):
    set_limits(monkeypatch, PAUSE_SECONDS=0.01)
    async with make_runtime(single(lab)) as runtime:
        if where.startswith("postgres"):
            sql(where, "ALTER TABLE effects ADD CONSTRAINT too_big CHECK (data NOT LIKE '%bot(hi)%')")
        else:
            abort = "BEGIN SELECT RAISE(ABORT, 'too_big'); END"
            sql(where, f"CREATE TRIGGER refuse BEFORE INSERT ON effects WHEN new.data LIKE '%bot(hi)%' {abort}")
        with pytest.raises(agentflow.StoreError, match="too_big"):
            await (await runtime.start("one")).result()
    assert lab.calls == limit("MOST_SETBACKS")


async def test_a_new_run_does_not_inherit_the_setbacks_of_a_deleted_one(lab, caplog, monkeypatch):
    set_limits(monkeypatch, PAUSE_SECONDS=0.5, MOST_SETBACKS=1)
    async with Runtime(single(lab), "runs.db") as runtime:
        abort = "BEGIN SELECT RAISE(ABORT, 'too_big'); END"
        sql("runs.db", f"CREATE TRIGGER refuse BEFORE INSERT ON effects WHEN new.data LIKE '%bot(hi)%' {abort}")
        run = await runtime.start("one", run_id="r")
        await eventually(lambda: "goes on when the store works again" in caplog.text)
        await run.cancel()
        await runtime.store.delete("r")
        sql("runs.db", "DROP TRIGGER refuse")
        assert (await (await runtime.start("one", run_id="r")).result())["c"].status == "done"


async def test_runs_and_readers_outlast_an_outage(lab, postgres, postgres_url, caplog, monkeypatch):  # noqa: F811
    gate = threading.Event()
    async with Runtime(chain(lab, 2, "first", lambda _: str(gate.wait(60))), store=postgres_url) as runtime:
        run = await runtime.start("chain")
        events = asyncio.create_task(stored_events(run))
        await eventually(lambda: lab.calls == 2)
        with monkeypatch.context() as outage:
            set_limits(outage, OUTAGE_PATIENCE=0.1)
            await asyncio.to_thread(postgres.stop)
            gate.set()
            await eventually(lambda: "goes on when the store works again" in caplog.text)
        await asyncio.to_thread(postgres.start)
        assert [result.summary for result in (await run.result()).values()] == ["first", "True"]
        assert await events == await stored_events(run)
        assert len(await (await runtime.start("chain")).result()) == 2
