import asyncio
import os
import signal
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from agentflow import Agent, RunBusy, Store, step
from tests.store.runs import (
    Gate,
    Meter,
    at_work,
    crashed,
    finished,
    line_from,
    output_of,
    paid,
    plain,
    run,
    sql,
    texts,
    until_status,
)
from tests.support.lab import entry, eventually

pytestmark = pytest.mark.anyio


def step_and_call(work):
    """Two chats, in which `work` is a step and a model call."""

    async def reply(*_, **__):
        return True, await step("work", work)

    worker = plain("worker")
    worker.register_reply(Agent, reply)
    return entry(plain("user"), worker, chat_id=1), Meter(work).chat(chat_id=2)


def freezes_between_writes(child, where):
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    if where.startswith("postgres"):
        is_idle = not sql(
            where, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'agentflow' AND state <> 'idle'"
        )
    else:
        is_idle = False
        with closing(sqlite3.connect(where, timeout=0)) as other, suppress(sqlite3.OperationalError):
            is_idle = bool(other.execute("BEGIN IMMEDIATE"))
    if not is_idle:
        child.send_signal(signal.SIGCONT)
    return is_idle


async def test_of_many_callers_one_gets_the_run(store):
    gate = Gate()
    callers = [asyncio.create_task(run(store, Meter(gate).chat())) for _ in range(8)]
    await eventually(lambda: sum(caller.done() for caller in callers) == 7)
    await finished(store, "r", scope="acme")
    gate.open.set()
    outcomes = await asyncio.gather(*callers, return_exceptions=True)
    assert [outcome[0].summary for outcome in outcomes if not isinstance(outcome, RunBusy)] == ["ok"]


async def test_a_killed_owner_is_taken_over_at_once(store, where, program):
    body = """
    from tests.store.test_claims import step_and_call

    async def hold(*_):
        if await both.wait():
            print("holding")
        await asyncio.Event().wait()

    both = asyncio.Barrier(2)
    await run(store, *step_and_call(hold))
    """
    child = program(where, body, own_child=True)
    assert await line_from(child) == "holding"
    live = await store.load("r")
    assert (live.status, live.in_doubt, live.possibly_billed) == ("running", [], [])
    with pytest.raises(RunBusy, match="'r'"):
        await finished(store)
    child.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # a zombie is dead too
    dead = await store.load("r")
    assert (dead.status, len(dead.in_doubt), [call.usd for call in dead.possibly_billed]) == ("crashed", 1, [1])
    await store.resolve_tool("r", dead.in_doubt[0].call_id, result="done")
    await run(store, *step_and_call(lambda *_: asyncio.sleep(0, "ok")))
    assert await texts(store) == ["hi", "done", "hi", "ok"]
    assert (await store.load("r")).possibly_billed == dead.possibly_billed


async def test_a_frozen_owner_loses_its_lease_and_cannot_write(short_lease, store, where, program):
    body = """
    async def stale(request):
        print("holding")
        await asyncio.to_thread(input)
        return "stale"

    set_limits(None, LEASE_SECONDS=0.6)
    try:
        await run(store, Meter(stale).chat())
    except RunBusy:
        print("refused")
    """
    child = program(where, body, own_child=True)
    assert await line_from(child) == "holding"
    await eventually(lambda: freezes_between_writes(child, where))
    await until_status(store, "crashed")
    async with at_work(store):
        child.send_signal(signal.SIGCONT)
        child.stdin.write("\n")
        assert await output_of(child) == "refused"
        assert (await store.load("r")).status == "running"
    assert (await texts(store), (await store.load("r")).calls) == (["hi", "ok"], 1)


async def test_the_lease_is_renewed_while_the_loop_is_blocked(short_lease, store, where):
    async with at_work(store, "a"), at_work(store, "b"):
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
    pid = os.getppid()
    if not Path(f"/proc/{pid}/stat").exists():
        pytest.skip("this system does not tell when a process was born")
    await crashed(store)
    async with at_work(store, "other"):
        [(own_host,)] = sql(where, "SELECT host FROM owners")
    born = born or Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    sql(where, f"INSERT INTO owners VALUES ('o', '{host or own_host}', {pid}, '{born}', {time.time() + 600})")
    sql(where, "INSERT INTO claims VALUES ('c', 1, '', 'o')")
    assert (await store.load("r")).status == status


@pytest.mark.parametrize("delay", [0, 0.0003, 0.001])
async def test_a_cancelled_claim_holds_nothing(store, delay):
    for passes in range(1, 6):
        task = asyncio.create_task(run(store, Meter(Gate()).chat(), run_id=f"r{passes}"))
        for _ in range(passes):
            await asyncio.sleep(0)
        time.sleep(delay)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        await paid(store, f"r{passes}")


async def test_a_program_that_never_closes_its_store_still_exits(where, program):
    body = """
    gate = Gate()
    await store.__aenter__()
    runtime = await Runtime({"f": [Meter(gate).chat()]}, store).__aenter__()
    await runtime.start("f", run_id="r")
    await gate.reached.wait()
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

    async with store, at_work(store, "parent"):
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
    async def count(request):
        print(number := len(request.messages) // 2 - 1)
        return str(number)

    await run(store, Meter(then=count).chat(max_turns=90))
    """
    for lines in (1, 7, 20):
        child = program(where, body)
        answered = [int(await line_from(child)) for _ in range(lines)][-1]
        child.kill()
        child.wait()
        said = (await texts(Store(where)))[1::2]
        assert said == [str(number) for number in range(len(said))] and len(said) >= answered
        assert [((await Store(where).load("r")).calls,)] == sql(where, "SELECT count(*) FROM effects")


async def test_several_processes_create_and_share_one_store(where, program):
    body = """
    print("ready")
    input()
    async with store:
        for number in range(10):
            await paid(store, f"{os.getpid()} {number}")
    """
    children = [program(where, body) for _ in range(4)]
    for child in children:
        assert await line_from(child) == "ready"
    for child in children:
        print(file=child.stdin, flush=True)
    await asyncio.gather(*map(output_of, children))
    assert [(found.status, found.last_seq) for found in await Store(where).runs()] == [("done", 7)] * 40
    assert sql(where, "SELECT sum(usd) FROM days") == [(40,)]
    assert sql(where, "SELECT * FROM owners") == []
