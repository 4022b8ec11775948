"""A worker: it runs workflows and chats, and tells Temporal of what others wrote only to the store."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta

import anyio
from temporalio.worker import (
    FixedSizeSlotSupplier,
    PollerBehaviorSimpleMaximum,
    UnsandboxedWorkflowRunner,
    Worker,
    WorkerTuner,
)

from .._queue.options import Options
from .._runtime.runtime import Runtime
from .._store import control, shared
from .._store.notices import Watch
from .._values.errors import ConfigError
from ._engine import Temporal
from ._plans import Plans
from ._shares import Shares
from ._slots import Slots
from ._steps import Steps
from ._workflow import RunWorkflow

SCAN_SECONDS = 0.1
NUDGE_SECONDS = 1.0
"""Between two calls for one run that stays due."""
NUDGED_AT_ONCE = 200
IDLE_SECONDS = 10.0
OTHER_TASKS_AT_ONCE = 100
"""Of workflows' decisions, and of their steps in the store."""
STOP_SECONDS = 5.0
"""How long leaving waits for chats that ignore their cancellation, and for a server that is down."""

logger = logging.getLogger("agentflow")


def engine_of(runtime: Runtime) -> Temporal:
    if not isinstance(runtime._engine, Temporal):
        raise ConfigError("A worker needs a Runtime with engine=agentflow.temporal.Temporal('host:port').")
    return runtime._engine


@asynccontextmanager
async def working(runtime: Runtime, max_chats: int | None = None) -> AsyncIterator[asyncio.Task[None]]:
    """Work for an open runtime, and drain on leaving. The task ends early only if the worker has failed."""
    engine, setup = engine_of(runtime), runtime._setup
    await shared.adopt(setup.store, engine._mark, setup.flows.names)
    await engine._end_earlier_workflows()
    plans, watch = Plans(setup), await control.watch(setup.store)
    slots, others = Slots(max_chats or Options().chat_limit), FixedSizeSlotSupplier(OTHER_TASKS_AT_ONCE)
    shares, steps = Shares(setup, engine, plans, slots), Steps(setup.store, plans, engine._mark)
    worker = Worker(
        engine._client,
        task_queue=engine._task_queue,
        workflows=[RunWorkflow],
        activities=[shares.share, steps.begin, steps.news, steps.finish],
        workflow_runner=UnsandboxedWorkflowRunner(),
        tuner=WorkerTuner.create_composite(
            activity_supplier=slots, workflow_supplier=others, local_activity_supplier=others, nexus_supplier=others
        ),
        # A frozen worker's open polls still take tasks, and each then has to time out. These are the fewest allowed.
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        max_heartbeat_throttle_interval=timedelta(seconds=engine._heartbeat_timeout / 4),
        graceful_shutdown_timeout=timedelta(seconds=setup.drain_timeout),
    )
    polling = asyncio.create_task(worker.run(), name="agentflow-worker")
    scanning = asyncio.create_task(_Scanner(engine, shares, watch).run(), name="agentflow-scan")
    try:
        await asyncio.sleep(0)  # a worker that has not begun cannot be shut down
        yield polling
    finally:
        shares.drain()
        stopping = asyncio.create_task(worker.shutdown())
        try:
            await asyncio.wait([polling], timeout=setup.drain_timeout)
        finally:
            shares.leave()
            scanning.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([polling, scanning], timeout=STOP_SECONDS)
            stopping.cancel()


class _Scanner:
    def __init__(self, engine: Temporal, shares: Shares, watch: Watch) -> None:
        self._watch = watch
        self._engine, self._shares, self._store = engine, shares, shares.setup.store
        self._nudge_at: dict[shared.Key, float] = {}

    async def run(self) -> None:
        """Apart, so that a stop reaches its chats while Temporal is down."""
        async with anyio.create_task_group() as group:
            group.start_soon(_repeat, self._scan, SCAN_SECONDS)
            group.start_soon(_repeat, self._nudge_due, SCAN_SECONDS)
            group.start_soon(_repeat, self._revive_idle, IDLE_SECONDS)

    async def _scan(self) -> None:
        if not self._watch.is_due():
            return
        found = await shared.scan(self._store, self._engine._mark, NUDGED_AT_ONCE)
        for key, (error, last_seq) in found.stopping.items():
            self._shares.stop(key, error, last_seq)
        # Whoever started or answered a run has most likely told Temporal already, so it gets a moment.
        first_at = time.monotonic() + 2 * SCAN_SECONDS
        self._nudge_at = {key: self._nudge_at.get(key, first_at) for key in found.due}

    async def _nudge_due(self) -> None:
        for key in list(self._nudge_at):
            if self._nudge_at.get(key, float("inf")) <= time.monotonic():
                self._nudge_at[key] = time.monotonic() + NUDGE_SECONDS
                await self._engine._nudge(*key, wake=True)

    async def _revive_idle(self) -> None:
        self._shares.plans.trim()
        await shared.adopt(self._store, self._engine._mark, self._shares.setup.flows.names)
        idle = await shared.idle(self._store, self._engine._mark, IDLE_SECONDS)
        if idle or self._nudge_at:
            await self._engine._end_earlier_workflows()
        for key in idle:
            await self._engine._nudge(*key, wake=False)


async def _repeat(work: Callable[[], Awaitable[None]], seconds: float) -> None:
    is_failing = False
    while True:
        await anyio.sleep(seconds)
        try:
            await work()
            is_failing = False
        except Exception as error:
            if not is_failing:
                logger.warning("The worker waits for a server: %s", error)
            is_failing = True
