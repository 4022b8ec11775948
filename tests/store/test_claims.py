import asyncio
import os
import signal
import time

import pytest

from agentflow import RunBusy, RunCancelled, RunNotFound, Store
from agentflow._store import claim_chats, claim_run, control, owners
from agentflow._store.writer import Writer
from tests.store.samples import (
    begin_on,
    charge,
    finished,
    line_from,
    output_of,
    question,
    running,
    said,
    spec,
    sql,
    texts,
    types,
    until_status,
)

pytestmark = pytest.mark.anyio

HOLD = """
    log = await claim_run(store, spec())
    log.post(said("first"), effect(state="started"), charge("c", "reserved"))
    await log.flush()
    print("holding")
    await asyncio.to_thread(input)
"""


async def test_of_many_callers_one_gets_the_run(store):
    outcomes = await asyncio.gather(*(claim_run(store, spec()) for _ in range(8)), return_exceptions=True)
    [log] = [outcome for outcome in outcomes if not isinstance(outcome, RunBusy)]
    await finished(store, "r", scope="acme")
    await log.release(None)
    async with running(store) as log:
        assert log.earlier_status == "crashed"


async def test_a_killed_owner_is_taken_over_at_once(store, where, program):
    child = program(where, HOLD, own_child=True)
    assert await line_from(child) == "holding"
    run = await store.load("r")
    assert (run.status, run.in_doubt, run.possibly_billed) == ("running", [], [])
    with pytest.raises(RunBusy, match="'r'"):
        await claim_run(store, spec())
    child.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # a zombie is dead too
    crashed = await store.load("r")
    assert (crashed.status, len(crashed.in_doubt), [call.usd for call in crashed.possibly_billed]) == (
        "crashed",
        1,
        [1],
    )
    async with running(store) as log:
        assert (log.earlier_status, await texts(store)) == ("crashed", ["first"])
    assert (await store.load("r")).possibly_billed == crashed.possibly_billed


async def test_a_frozen_owner_loses_its_lease_and_cannot_write(short_lease, store, where, program):
    late = """
    log.post(said("stale"))
    for attempt in (log.flush, log.keep_alive, lambda: log.ask(question()), lambda: log.release("done")):
        try:
            await attempt()
        except RunBusy:
            print("refused")
    """
    child = program(where, HOLD + late, own_child=True)
    assert await line_from(child) == "holding"

    def freeze(tx):  # inside our own write, so that the child holds no lock
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)

    await store._write(freeze)
    await until_status(store, "crashed")
    async with running(store) as log:
        child.send_signal(signal.SIGCONT)
        child.stdin.write("\n")
        assert (await output_of(child)).split() == ["refused"] * 4
        log.post(said("second"))
    assert await texts(store) == ["first", "second"]


async def test_the_lease_is_renewed_while_the_loop_is_blocked(short_lease, store, where):
    async with running(store, "a"), running(store, "b"):
        [(first,)] = sql(where, "SELECT expires_at FROM owners")
        deadline = time.monotonic() + 30
        while sql(where, "SELECT expires_at FROM owners") == [(first,)]:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert sql(where, "SELECT count(*) FROM claims") == [(0,)]


@pytest.mark.parametrize(
    ("host", "born", "status"), [("elsewhere", "1", "running"), (None, "1", "crashed"), (None, None, "running")]
)
async def test_a_pid_counts_only_on_its_host_and_with_its_birth(store, where, host, born, status):
    if not owners._birth(os.getpid()):
        pytest.skip("this system does not tell when a process was born")
    await finished(store, status=None)
    pid = os.getppid()
    host, born = host or owners._host(os.getpid()), born or owners._birth(pid)
    sql(where, f"INSERT INTO owners VALUES ('o', '{host}', {pid}, '{born}', {time.time() + 600})")
    sql(where, "INSERT INTO claims VALUES ('c', 1, '', 'o')")
    assert await control.status(store, "r", None) == status


@pytest.mark.parametrize("delay", [0, 0.0003, 0.001])
async def test_a_cancelled_claim_holds_nothing(store, delay):
    task = asyncio.create_task(claim_run(store, spec()))
    await asyncio.sleep(0)
    time.sleep(delay)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    await finished(store)


async def test_a_program_that_never_closes_its_store_still_exits(where, program):
    body = """
    await store.__aenter__()
    await claim_run(store, spec())
    await store.runs()
    """
    assert await output_of(program(where, body)) == ""
    assert (await Store(where).load("r")).status == "crashed"


async def test_a_forked_child_connects_afresh_or_is_refused(where, program):
    body = """
    import threading, warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    async def child():
        try:
            await finished(store, "child")
        except StoreError as error:
            print("forked" in str(error))

    async with store, running(store, "parent"):
        if (pid := os.fork()) == 0:
            thread = threading.Thread(target=asyncio.run, args=(child(),))
            thread.start()
            thread.join()
            os._exit(0)
        os.waitpid(pid, 0)
        print(*(run.status for run in await store.runs()))
    """
    expected = ["done", "running"] if where.startswith("postgres") else ["True", "running"]
    assert (await output_of(program(where, body))).split() == expected


async def test_a_kill_loses_no_flushed_record_and_tears_no_post(where, program):
    body = """
    log = await claim_run(store, spec())
    for number in range(log.last_seq, 10**6):
        log.post(said(str(number)), effect(str(number)), charge(str(number)))
        if number % 3 == 0:
            await log.flush()
            print(number)
    """
    for lines in (1, 7, 20):
        child = program(where, body)
        flushed = [int(await line_from(child)) for _ in range(lines)][-1]
        child.kill()
        child.wait()
        async with Store(where) as store, running(store, status=None) as log:
            count = len((await log.recorded(1)).effects)
            assert await texts(store) == [str(number) for number in range(count)]
            assert (await store.load("r")).calls == count > flushed


async def test_several_processes_create_and_share_one_store(where, program):
    body = """
    print("ready")
    input()
    async with store:
        for number in range(10):
            await finished(store, f"{os.getpid()} {number}", said("hi"), charge("c"))
    """
    children = [program(where, body) for _ in range(4)]
    for child in children:
        assert await line_from(child) == "ready"
    for child in children:
        print(file=child.stdin, flush=True)
    await asyncio.gather(*map(output_of, children))
    assert [(run.status, run.last_seq) for run in await Store(where).runs()] == [("done", 2)] * 40
    assert sql(where, "SELECT sum(usd) FROM days") == [(40,)]
    assert sql(where, "SELECT * FROM owners") == []


async def test_chats_are_claimed_one_by_one_and_share_the_numbering(store):
    await control.create(store, spec(chats=(1, "1")), engine="temporal")
    await begin_on(store, "temporal", spec(chats=(1, "1")))
    one, other = await claim_chats(store, "r", None, [[1]]), await claim_chats(store, "r", None, [["1"]])
    for attempt in (lambda: claim_chats(store, "r", None, [[1]]), lambda: claim_run(store, spec())):
        with pytest.raises(RunBusy):
            await attempt()
    one.on_commit = (seen := []).extend
    for log, text in ((one, "a"), (other, "b"), (one, "c")):
        log.post(said(text))
        await log.flush()
    await one.release("failed")
    await other.release(None)
    assert [event.seq for event in seen] == [2, 4]
    assert (await control.state(store, "r", None))[:2] == ("running", 4)


async def test_a_share_takes_the_chains_that_are_free_and_lets_chats_go_one_by_one(store):
    await control.create(store, spec(chats=(1, 2, 3, 4)), engine="temporal")
    first = await claim_chats(store, "r", None, [[1], [2]])
    second = await claim_chats(store, "r", None, [[3, 2], [4]])
    assert [second.holds(chat) for chat in (2, 3, 4)] == [False, False, True]
    first.post(said("kept"))
    await first.let_go([1])
    third = await claim_chats(store, "r", None, [[1, 3], [2]])
    assert [third.holds(chat) for chat in (1, 2, 3)] == [True, False, True]
    assert [len((await third.recorded(chat)).messages) for chat in (1, 3)] == [1, 0]
    for log in (first, second, third):
        await log.release(None)


async def test_force_fences_a_chats_living_owner_but_not_a_runs(store):
    await control.create(store, spec(), engine="temporal")
    old = await claim_chats(store, "r", None, [[1]])
    old.post(charge("c", "reserved"))
    await old.flush()
    new = await claim_chats(store, "r", None, [[1]], patience=-1)
    with pytest.raises(RunBusy):
        await old.keep_alive()
    old.post(said("stale"))
    with pytest.raises(RunBusy):
        await old.release(None)
    await new.release(None)
    assert (await texts(store), len((await store.load("r")).possibly_billed)) == ([], 1)
    async with running(store, "local"):
        with pytest.raises(RunBusy):
            await claim_chats(store, "local", None, [[1]], patience=-1)


async def test_a_shared_run_is_cancelled_when_its_last_chat_lets_go(store):
    await control.create(store, spec(chats=(1, 2, 3)), engine="temporal")
    logs = [await claim_chats(store, "r", None, [[chat]]) for chat in (1, 2)]
    await control.cancel(store, "r", None)
    for log in logs:
        with pytest.raises(RunCancelled):
            await log.keep_alive()
        log.post(said("last words"))
        await log.release(None)
        with pytest.raises(RunCancelled):
            await claim_chats(store, "r", None, [[3]], patience=-1)
    assert await types(store) == ["message", "message", "run_ended"]


async def test_a_chat_of_a_missing_or_ended_run_cannot_be_claimed(store):
    await finished(store, status="failed")
    with pytest.raises(RunBusy, match="has ended"):
        await claim_chats(store, "r", None, [[1]])
    with pytest.raises(RunNotFound):
        await claim_chats(store, "r", "acme", [[1]])


async def test_the_write_itself_is_fenced_before_the_old_owner_hears_of_it(store, monkeypatch):
    monkeypatch.setattr(Writer, "poll", lambda *_: None)
    await control.create(store, spec(), engine="temporal")
    poster, asker, owner = [await claim_chats(store, "r", None, [[1]], patience=-1) for _ in range(3)]
    poster.post(said("stale"), charge("c"))
    for attempt in (poster.flush, lambda: asker.ask(question())):
        with pytest.raises(RunBusy):
            await attempt()
    for log in (poster, asker, owner):
        await log.release("failed")
    assert (await types(store), await store.ledger()) == ([], [])
