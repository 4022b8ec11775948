"""Orders of writes, failures in the middle of one, and settings of a connection, which no program can reach."""

import asyncio
import os
import sqlite3
import threading
from contextlib import closing

import pytest

from agentflow import AlreadyAnswered, ChatResult, RunBusy, RunCancelled, Runtime, Store, StoreError
from agentflow._runtime import local
from agentflow._store import claim_run, control, copy_store, copying, sqlite
from agentflow._values.records import ChatRecord, Effect
from tests.runtime.test_behaviour import single
from tests.store.runs import output_of
from tests.store.samples import finished, question, running, said, spec, texts, types

pytestmark = pytest.mark.anyio


async def test_an_unattended_claim_leaves_a_run_that_was_cancelled_meanwhile(store):
    await control.create(store, spec(flow="f"))
    [found] = await control.claimable(store, ["f"])
    assert await control.cancel(store, "r", None)
    with pytest.raises(RunBusy):
        await claim_run(store, found, unattended=True)
    assert not await control.cancel(store, "r", None)
    assert (await types(store), await control.status(store, "r", None)) == (["run_started", "run_ended"], "cancelled")


async def test_a_question_closes_with_its_chat_and_opens_if_asked_again(store):
    async with running(store, status="cancelled") as log:
        await log.ask(question())
        log.post(ChatRecord(ChatResult(1, status="failed")))
        await log.flush()
        assert await control.inbox(store) == []
        await log.ask(question())
        assert len(await control.inbox(store)) == 1
    assert await control.inbox(store) == []
    with pytest.raises(AlreadyAnswered, match="no longer open"):
        await control.answer(store, "r", None, "q", "yes")


async def test_a_cancel_holds_if_the_owner_parks_or_leaves_before_noticing(store):
    for run_id, leave in (("parks", lambda log: log.park([])), ("leaves", lambda log: log.release(None))):
        async with running(store, run_id) as log:
            await control.cancel(store, run_id, None)
            await leave(log)
        assert (await types(store, run_id), await control.status(store, run_id, None)) == (
            ["run_started", "run_ended"],
            "cancelled",
        )


async def test_a_cancel_holds_if_the_owner_dies_before_noticing(store, where, program):
    body = """
    from agentflow._store import claim_run, control
    from tests.store.samples import spec
    await claim_run(store, spec())
    await control.cancel(store, "r", None)
    """
    await output_of(program(where, body))
    async with running(store, status="cancelled") as log:
        with pytest.raises(RunCancelled):
            await log.keep_alive()


async def parked(store, run_id="r", scope=None, **more):
    async with running(store, run_id, scope, flow="f") as log:
        assert await log.ask(question(**more)) is None
        assert await log.park(["q"])


async def test_followers_wake_for_another_processs_events_and_no_sooner(store, where, program):
    await parked(store)
    await parked(store, "still")
    assert await control.wait_for_events(store, "r", None, 1)
    assert not await control.wait_for_events(store, "r", None, 2, timeout=0.15)
    still = asyncio.create_task(control.wait_for_events(store, "still", None, 2))
    child = program(where, 'async with handle(store) as waiting: await waiting.answer("q", "yes")')
    assert await asyncio.gather(*(control.wait_for_events(store, "r", None, 2, 30) for _ in range(3))) == [True] * 3
    await output_of(child)
    assert not still.done()
    await store.delete("still")
    assert await still


async def test_a_copy_that_is_cancelled_midway_copies_nothing(store, monkeypatch):
    source, loop = Store("source.db"), asyncio.get_running_loop()
    await finished(source)

    def cancelled(tx):
        loop.call_soon_threadsafe(task.cancel)
        while True:
            yield "runs", []

    monkeypatch.setattr(copying, "_pages", cancelled)
    task = asyncio.create_task(copy_store(source, store))
    await asyncio.wait([task])
    assert task.cancelled() and await store.runs() == []


async def test_a_failing_listener_does_not_stop_the_run(store, caplog):
    async with running(store) as log:
        log.on_commit = lambda events: 1 / 0
        log.post(said("hi"))
    assert await texts(store) == ["hi"] and "ZeroDivisionError" in caplog.text


async def test_one_runs_bad_record_spares_the_others_in_its_commit(store):
    async with running(store, "good") as good, running(store, "bad", status="failed") as bad:
        good.post(said("kept"))
        bad.post(said("lost"), Effect(1, None, "", 1, "tool", "t", {}, "done"))
        await good.flush()
        for _ in range(2):
            with pytest.raises(StoreError):
                await bad.flush()
            bad.post(said("later"))
    assert (await texts(store, "good"), await types(store, "bad")) == (["kept"], ["run_started", "run_ended"])


async def test_a_run_that_lost_a_write_is_not_done(store):
    log = await claim_run(store, spec())
    log.post(Effect(1, None, "", 1, "tool", "t", {}, "done"))
    with pytest.raises(StoreError):
        await log.release("done")
    assert await control.status(store, "r", None) == "crashed"


async def test_nothing_is_written_after_release(store):
    async with running(store) as log:
        await log.release("cancelled")
        await log.flush()
        log.post(said("late"))
        with pytest.raises(RunBusy):
            await log.flush()
    assert (await types(store), await control.status(store, "r", None)) == (["run_started", "run_ended"], "cancelled")


async def test_a_log_works_from_another_loop_while_its_own_is_blocked(store):
    async def elsewhere(log):
        log.post(said("from afar"))
        await log.flush()
        seen.extend(await texts(store))

    seen = []
    async with running(store) as log:
        thread = threading.Thread(target=asyncio.run, args=(elsewhere(log),))
        thread.start()
        thread.join()
    assert seen == ["from afar"]


async def test_commits_are_synced_to_a_write_ahead_log():
    async with Store("runs.db") as store:
        settings = await store._write(
            lambda tx: [tx.value(f"PRAGMA {name}") for name in ("journal_mode", "synchronous")]
        )
    assert settings == ["wal", 2]


async def test_a_full_database_fails_the_write_and_the_run_resumes():
    async with Store("runs.db") as store:
        async with running(store, status="failed") as log:
            await store._write(lambda tx: tx.value("PRAGMA max_page_count = 1"))
            log.post(said("x" * 100_000))
            with pytest.raises(StoreError, match=r"runs\.db.*full"):
                await log.flush()
        assert await control.status(store, "r", None) == "failed"
        await store._write(lambda tx: tx.value("PRAGMA max_page_count = 100000"))
        await finished(store, "r", said("x" * 100_000))
        assert len(await texts(store)) == 1


async def test_the_log_is_folded_in_only_while_nobody_can_write(monkeypatch):
    opened, refusals = sqlite._open, []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect("runs.db", timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                    refusals.append(None)
                except sqlite3.OperationalError as error:
                    refusals.append(str(error))

    def traced(*args):
        connection = opened(*args)
        connection.set_trace_callback(try_to_write)
        return connection

    monkeypatch.setattr(sqlite, "_open", traced)
    monkeypatch.setattr(sqlite, "LOG_BYTES", 200_000)
    monkeypatch.setattr(sqlite, "UNCHECKED_SECONDS", 0)
    async with Store("runs.db") as store, running(store) as log:
        assert await store._write(lambda tx: tx.value("PRAGMA wal_autocheckpoint")) == 0
        for number in range(30):
            log.post(said(f"{number}" * 30_000))
            await log.flush()
            assert os.path.getsize("runs.db-wal") < 400_000
    assert set(refusals) == {"database is locked"}


async def test_a_run_that_is_slow_to_begin_takes_no_place_in_the_queue(lab, store, monkeypatch):
    may_begin, make = asyncio.Event(), local.RunAttempt.make

    async def slow_to_begin(attempt, job):
        await may_begin.wait()
        await make(attempt, job)

    monkeypatch.setattr(local.RunAttempt, "make", slow_to_begin)
    async with Runtime(single(lab), store, max_active_runs=1, max_queued_runs=1) as runtime:
        runs = [await runtime.start("one", run_id="r", scope=scope) for scope in (None, "acme")]
        with pytest.raises(RunBusy, match="already queued"):
            await runtime.start("one")
        may_begin.set()
        assert [(await run.result())["c"].status for run in runs] == ["done"] * 2
