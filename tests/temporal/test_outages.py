"""Workers as processes, which are killed, frozen or stopped; and servers that restart."""

import asyncio
import signal
import subprocess
import time
from contextlib import ExitStack

import psycopg
import pytest

from agentflow import StoreError
from agentflow._store.postgres.connection import Connection
from tests.runtime.test_behaviour import stored_events
from tests.support.lab import contents, eventually
from tests.temporal.servers import Gate, Server, agentflow_command
from tests.temporal.service import flows

pytestmark = pytest.mark.anyio

WHOLE = [["begin", "one", "more", "two", "more", "three"], ["end\nContext: \nthree", "four"]]


@pytest.fixture
def start_worker(lab, temporal, task_queue, store):
    async def start_worker(drain=5):
        environment = {"LAB_URL": lab.url, "TEMPORAL_ADDRESS": temporal.address, "TASK_QUEUE": task_queue}
        environment |= {"AGENTFLOW_STORE": str(store), "DRAIN": str(drain)}
        arguments = ("worker", "tests.temporal.service:runtime")
        worker = stack.enter_context(agentflow_command(*arguments, environment=environment, stdout=subprocess.PIPE))
        stack.callback(worker.kill)
        assert (await asyncio.to_thread(worker.stdout.readline)).startswith("Working on f ")
        return worker

    with ExitStack() as stack:
        yield start_worker


async def transcripts(run):
    return [contents(result) for result in (await run.result()).values()]


async def test_a_killed_workers_chat_is_taken_over_within_15_seconds_and_repeats_one_call(
    lab, make_service, start_worker
):
    lab.config("bot", "one", lab.hang, "two", "three", "four")
    async with make_service(flows(lab.url)) as service:
        first = await start_worker()
        run = await service.start("f")
        await eventually(lambda: lab.calls == 2)
        await start_worker()
        first.kill()
        await eventually(lambda: lab.calls > 2, seconds=15)
        assert await transcripts(run) == WHOLE
        events = await stored_events(run)
    assert lab.calls == 5
    assert [event.message["content"] for event in events if event.type == "message"] == [*WHOLE[0], *WHOLE[1]]
    assert [event.seq for event in events] == list(range(1, len(events) + 1))


async def test_a_frozen_worker_that_wakes_cannot_write(lab, make_service, start_worker):
    stale, fresh = Gate("stale"), Gate("two")
    lab.config("bot", "one", stale, fresh, "three", "four")
    async with make_service(flows(lab.url)) as service:
        frozen = await start_worker()
        run = await service.start("f")
        await eventually(lambda: lab.calls == 2)
        frozen.send_signal(signal.SIGSTOP)
        stale.set()
        await start_worker()
        await eventually(lambda: lab.calls == 3, seconds=60)
        frozen.send_signal(signal.SIGCONT)
        frozen.terminate()
        assert await asyncio.to_thread(frozen.wait) == 0  # so it has done all that it would
        fresh.set()
        assert await transcripts(run) == WHOLE
        assert "stale" not in str(await stored_events(run))
    assert lab.calls == 5


async def test_sigterm_lets_a_chat_finish_and_takes_no_other(lab, make_service, start_worker):
    slow = Gate("two")
    lab.config("bot", "one", slow, "three", "four")
    async with make_service(flows(lab.url)) as service:
        worker = await start_worker(drain=60)
        run = await service.start("f")
        await eventually(lambda: lab.calls == 2)
        worker.terminate()
        assert await asyncio.to_thread(worker.stdout.readline) == "Draining\n"
        slow.set()
        assert await asyncio.to_thread(worker.wait) == 0
        assert (list((await service.store.load(run.id)).results), lab.calls) == ([0], 3)
        await start_worker()
        assert await transcripts(run) == WHOLE
    assert lab.calls == 4


async def test_a_run_survives_a_restart_of_postgresql(lab, make_runtime, postgres, monkeypatch):
    slow, attempt, refused = Gate("two"), Connection._attempt, []

    def noting_refusals(connection, work, *arguments):
        try:
            return attempt(connection, work, *arguments)
        except psycopg.OperationalError:
            refused.append(getattr(work, "func", work).__name__)
            raise

    monkeypatch.setattr(Connection, "_attempt", noting_refusals)
    lab.config("bot", "one", slow, "three", "four")
    async with make_runtime(flows(lab.url)) as runtime:
        run = await runtime.start("f")
        await eventually(lambda: lab.calls == 2)
        await asyncio.to_thread(postgres.stop)
        slow.set()
        await eventually(lambda: "_apply" in refused)  # a write, and not only a poll
        await asyncio.to_thread(postgres.start)
        assert await transcripts(run) == WHOLE
    assert lab.calls == 4


class TestRestartsOfTemporal:
    @pytest.fixture
    def temporal(self, tmp_path):
        with Server(tmp_path) as server:
            yield server

    async def test_no_call_is_repeated_and_a_run_that_was_started_meanwhile_is_kept(self, lab, make_runtime, temporal):
        slow = Gate("two")
        lab.config("bot", "one", slow, "three", "four")
        other = [{**flows(lab.url)["f"][1], "recipient": lab.bot("other")}]
        async with make_runtime(flows(lab.url) | {"other": other}) as runtime:
            run = await runtime.start("f")
            await eventually(lambda: lab.calls == 2)
            temporal.kill()
            killed_at = time.monotonic()
            with pytest.raises(StoreError, match=f"Temporal at {temporal.address} cannot be reached.*'late' is stored"):
                await runtime.start("other", run_id="late")
            await asyncio.sleep(killed_at + 6 - time.monotonic())  # past the heartbeat timeout
            await asyncio.to_thread(temporal.start)
            assert (await (await runtime.get("late")).result())[0].summary == "other(end)"
            slow.set()
            assert await transcripts(run) == WHOLE
        assert len(lab.requests["bot"]) == 4

    async def test_a_run_goes_on_even_if_temporal_has_lost_its_data(self, lab, make_runtime, temporal, monkeypatch):
        monkeypatch.setattr("agentflow.temporal._worker.IDLE_SECONDS", 1)
        slow = Gate("two")
        lab.config("bot", "one", slow, "three", "four")
        async with make_runtime(flows(lab.url)) as runtime:
            run = await runtime.start("f")
            await eventually(lambda: lab.calls == 2)
            temporal.kill()
            await asyncio.to_thread(temporal.start, "empty.db")
            slow.set()
            assert await transcripts(run) == WHOLE
        assert lab.calls == 4
