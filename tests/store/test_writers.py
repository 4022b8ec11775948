"""Several writers on one PostgreSQL. Each `Store` here has a URL of its own, and so the connections of a process."""

import asyncio
import random
import threading
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from urllib.parse import quote

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow import Budget, BudgetExceeded, ConfigError, RunBusy, Store, StoreError
from agentflow._store import claim_run, control, copy_store, copying, notices, runs
from agentflow._store import postgres as driver
from agentflow._store.postgres import locks
from agentflow._store.postgres.session import Session
from agentflow._store.writer import Writer
from tests.store.runs import line_from, sql
from tests.store.samples import ONE_DOLLAR, charge, finished, running, said, spec, texts

pytestmark = pytest.mark.anyio


@pytest.fixture
async def stores(postgres_url):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(Store(f"{postgres_url}?application_name={n}")) for n in "abcd"]


@asynccontextmanager
async def in_the_middle_of(store, work):
    began, may_end = threading.Event(), threading.Event()
    task = asyncio.create_task(store._write(lambda tx: (work(tx), tx.value("SELECT 1"), began.set(), may_end.wait(30))))
    await asyncio.to_thread(began.wait, 30)
    try:
        yield
    finally:
        may_end.set()
        await task


async def test_a_write_in_progress_holds_up_no_other_run_of_its_scope(stores, monkeypatch):
    monkeypatch.setattr(locks, "FROZEN_SECONDS", 60)
    long = said("the same long text " * 100)
    await finished(stores[0], "first", long.model_copy(), charge("a"))

    def write(tx):
        runs.append(tx, runs.create(tx, spec("slow"), "running"), long)

    async with in_the_middle_of(stores[0], write), asyncio.timeout(9):
        await finished(stores[1], "quick", long.model_copy(), charge("a"))
    assert [run.run_id for run in await stores[2].runs()] == ["quick", "slow", "first"]


async def test_writers_that_want_two_runs_in_opposite_orders_both_finish(stores):
    both_have_one = threading.Barrier(2)
    await finished(stores[0], "x")
    await finished(stores[0], "y")

    def write(first, second):
        tries = []

        def work(tx):
            tries.append(runs.append(tx, runs.get(tx, first, None), said(first)))
            if len(tries) == 1:
                both_have_one.wait(30)
            runs.append(tx, runs.get(tx, second, None), said(first))

        return work

    await asyncio.gather(stores[0]._write(write("x", "y")), stores[1]._write(write("y", "x")))
    assert sorted(await texts(stores[0], "x")) == sorted(await texts(stores[0], "y")) == ["x", "y"]


async def test_one_of_those_who_claim_a_new_run_gets_it(stores):
    tries = await asyncio.gather(*(claim_run(store, spec()) for store in stores), return_exceptions=True)
    [log] = [found for found in tries if not isinstance(found, RunBusy)]
    await log.release("done")


async def test_a_cap_for_the_day_holds_across_writers(stores):
    async def spend(number, store):
        async with running(store, f"r{number}", "acme") as log:
            with suppress(BudgetExceeded):
                for call in map(str, range(99)):
                    if await log.reserve(charge(call, "reserved"), Budget(scope_usd_per_day=10), ONE_DOLLAR):
                        log.post(charge(call))

    await asyncio.gather(*(spend(*pair) for pair in enumerate(stores)))
    assert sum(run.usd for run in await stores[0].runs()) == 10


async def test_the_limit_on_queued_runs_holds_across_writers(stores):
    starts = [control.create(stores[n % 4], replace(spec(), scope=f"s{n}"), most_queued=5) for n in range(16)]
    assert (await asyncio.gather(*starts, return_exceptions=True)).count(None) == 5


async def test_shared_texts_stay_whole_and_go_with_their_last_run(stores, postgres_url):
    lines = [f"Line {n} " * 40 for n in range(30)]

    async def churn(number, store):
        rng = random.Random(number)
        for _ in range(8):
            wanted = ["\n".join(lines[rng.randrange(3) * 5 :]) for _ in range(2)]
            await finished(store, f"r{number}", *map(said, wanted))
            assert await texts(store, f"r{number}") == wanted
            await store.delete(f"r{number}")

    await asyncio.gather(*(churn(*pair) for pair in enumerate(stores)))
    assert sql(postgres_url, "SELECT count(*) FROM texts") == [(0,)]


async def test_a_write_that_needs_many_locks_takes_the_whole_store(stores, monkeypatch):
    monkeypatch.setattr(locks, "MOST_LOCKS", 2)
    await asyncio.gather(*(finished(stores[n % 2], f"r{n}", said("hi")) for n in range(8)))
    assert sum(await asyncio.gather(*(store.prune(older_than=timedelta()) for store in stores))) == 8


async def test_runs_after_a_copy_get_new_numbers(stores):
    for run_id in "abcde":
        await finished(Store("source.db"), run_id)
    await copy_store("source.db", stores[0])
    await finished(stores[1], "new")
    assert [run.run_id for run in await stores[0].runs()] == ["new", *"edcba"]


@pytest.mark.parametrize("has_notices", [True, False])
async def test_events_and_cancels_come_by_notice_or_else_by_the_slow_poll(stores, monkeypatch, has_notices):
    monkeypatch.setattr(notices, "SLOW_POLL_SECONDS", 60 if has_notices else 0.2)
    if not has_notices:
        monkeypatch.setattr(notices.Notices, "deliver", lambda *_: None)
    async with running(stores[0], status="cancelled") as log, asyncio.timeout(20):
        assert not await control.wait_for_events(stores[1], "r", None, 0, 0.3)
        waiting = asyncio.create_task(control.wait_for_events(stores[1], "r", None, 0))
        await asyncio.sleep(0.1)
        log.post(said("news"))
        assert await waiting
        ending = await control.news(stores[1], "r", None, runs.THE_END)
        log.post(said("not the end"))
        assert await control.wait_for_events(stores[1], "r", None, 1) and not ending.done()
        await control.cancel(stores[1], "r", None)
        with pytest.raises(Exception, match="was cancelled"):
            await log.keep_alive()
    await asyncio.wait_for(ending, 20)


@pytest.mark.parametrize("arrives", [True, False])
async def test_a_commit_whose_reply_is_lost_counts_once(stores, monkeypatch, arrives):
    exchange, cuts = Session.exchange, []

    def cut_once(session, statements):
        if "INSERT INTO receipts" not in str(statements) or cuts:
            return exchange(session, statements)
        cuts.append(arrives and exchange(session, statements))
        session.close()
        raise psycopg.OperationalError("the connection was cut")

    async with running(stores[0]) as log:
        log.on_commit = (seen := []).extend
        monkeypatch.setattr(Session, "exchange", cut_once)
        log.post(said("once"), charge("a"))
        await log.flush()
        assert (len(cuts), [event.seq for event in seen]) == (1, [1])
    assert (await texts(stores[0]), (await stores[0].load("r")).calls) == (["once"], 1)


async def test_a_commit_takes_two_round_trips(stores, monkeypatch):
    exchange, trips = Session.exchange, []
    monkeypatch.setattr(Writer, "poll", lambda *_: None)
    async with running(stores[0]) as log:
        monkeypatch.setattr(Session, "exchange", lambda *sent: trips.append(sent) or exchange(*sent))
        log.post(said("one"), charge("a"), said("two"), charge("b"))
        await log.flush()
        assert sum(not session._listens for session, _ in trips) == 2


async def test_a_statement_that_was_to_be_prepared_after_a_failure_works_later(stores):
    def write(tx, table):
        tx.execute(f"INSERT INTO {table} VALUES (?, ?, ?)", "scope", "name", "ids")
        return tx.value("SELECT ? + 1", 1)

    with pytest.raises(StoreError, match="missing"):
        await stores[0]._write(lambda tx: write(tx, "missing"))
    assert [await stores[0]._write(lambda tx: write(tx, "holders")) for _ in range(2)] == [2, 2]


async def test_a_process_frozen_inside_a_transaction_is_cut_off(stores, postgres_url, program):
    body = """
    from agentflow._store import runs

    set_limits(None, FROZEN_SECONDS=0.3)
    await store._write(lambda tx: (runs.find(tx, "r", None), print("locked"), os.kill(os.getpid(), signal.SIGSTOP)))
    """
    assert await line_from(program(postgres_url, body)) == "locked"
    await finished(stores[0])
    assert await control.status(stores[0], "r", None) == "done"


async def test_a_writer_that_stalls_halfway_through_a_sending_is_cut_off_by_one_that_waits(stores, monkeypatch):
    has_stalled, may_go_on = threading.Event(), threading.Event()

    def stall(tx):
        if not has_stalled.is_set():
            runs.find(tx, "r", None)
            tx._session._wire.send_query_params(b"SELECT 1", None)
            tx._session._wire.send_flush_request()
            tx._session._wire.flush()
            has_stalled.set()
            may_go_on.wait(30)

    monkeypatch.setattr(locks, "FROZEN_SECONDS", 0.5)
    stalled = asyncio.create_task(stores[0]._write(stall))
    await asyncio.to_thread(has_stalled.wait, 30)
    try:
        await finished(stores[1])
    finally:
        may_go_on.set()
        await asyncio.wait([stalled])
    assert (await control.status(stores[1], "r", None), stalled.exception()) == ("done", None)


async def test_a_copy_waits_for_a_slow_source(stores, monkeypatch):
    pages = copying._pages

    def slow(tx):
        time.sleep(3)
        yield from pages(tx)

    await finished(Store("source.db"))
    monkeypatch.setattr(locks, "FROZEN_SECONDS", 2)
    monkeypatch.setattr(copying, "_pages", slow)
    assert await copy_store("source.db", stores[0]) == 1


@given(
    st.text("@/:?&=%#[], x", max_size=6),
    st.sampled_from(["u:{}@127.0.0.1:5/d", "u@127.0.0.1/d?password={}", "127.0.0.1?password={}", "u:{}/d"]),
)
def test_a_password_that_was_not_escaped_is_hidden_and_never_taken_for_an_address(middle, shape):
    url = "postgresql://" + shape.format(f"secret{middle}secret")
    name = str(Store(url))
    try:
        settings = driver._parsed(url, name)
    except ConfigError as error:
        settings = {"error": str(error)}
    settings.pop("password", None)
    assert "@" not in shape or "secret" not in f"{name} {settings}"
    assert "@" in middle or "secret" not in f"{name} {settings}"


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_escaped_password_is_accepted(password):
    url = f"postgresql://u:{quote(password, safe='')}@127.0.0.1:5,[::1]:6/d?sslmode=require"
    assert str(Store(url)) == "postgresql://127.0.0.1:5,[::1]:6/d"
    assert driver._parsed(url, str(Store(url)))["password"] == password
