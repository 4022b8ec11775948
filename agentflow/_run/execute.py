"""A run from start to end: plan, claim, schedule, release, publish."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

import anyio

from .._concurrency.loop_resources import loop_resources
from .._executors.workspaces import run_workspace
from .._queue.batch import Batch
from .._queue.flow import FlowFunction
from .._queue.graph import Graph, Mode
from .._queue.options import Options
from .._queue.plan import Plan, Queue, check_models, make_plan
from .._queue.scheduler import Scheduler, Suspended
from .._replay.errors import described
from .._state.budget import refuse_unpriced
from .._state.context import leave_any_chat, new_run
from .._state.event_bus import Feed
from .._state.history import publish
from .._state.pacing import take_turn
from .._state.questions import WaitingRoom
from .._state.run import Host, Run
from .._values.errors import AgentflowError, BudgetExceeded, ConfigError, RunCancelled, StoreError
from .._values.events import RunEnded, RunStarted, RunWaiting
from .._values.records import FLOW_ID, RunLog
from .._values.results import ChatId, ChatResult, RunStatus
from .batch import BatchPass, template_of
from .chat_task import QueuePass
from .claim import claim
from .flow import FlowPass
from .past import Past

LAST_EVENTS_SECONDS = 1.0
"""How long a cancelled run waits for `on_event` to hear of it."""


@dataclass(frozen=True, slots=True)
class Job:
    queue: Queue | FlowFunction | Batch
    options: Options
    is_async: bool = True
    fills_inputs: bool = True
    """False for a queue that a function built from the inputs."""
    lone: bool = False
    host: Host | None = None
    source: str | None = None

    def plan(self, mode: Mode | None = None) -> Plan:
        if isinstance(self.queue, Batch):
            return Plan([], Graph("batch", [FLOW_ID], [()]), batch=self.queue)
        if isinstance(self.queue, FlowFunction):
            return Plan.of_flow(self.queue, self.options.inputs)
        inputs = self.options.inputs if self.fills_inputs else None
        return make_plan(self.queue, is_async=self.is_async, inputs=inputs, mode=mode, lone=self.lone)


async def execute(job: Job) -> dict[ChatId, ChatResult]:
    """Run the job, or resume it. Under a `Host`, raises `Suspended` if it is left waiting for answers."""
    plan, options = job.plan(), job.options
    await check(plan, options)
    store = options.store if options.store is not None else os.environ.get("AGENTFLOW_STORE") or None
    if store is None:
        _refuse_what_needs_a_store(options)
    run = new_run(options, job.host)
    attempt = None
    try:
        async with loop_resources(), AsyncExitStack() as stack:
            if store is not None:
                plan = await claim(stack, store, run, plan, job.plan, job.source)
            attempt = Execution(run, plan, job.is_async)
            await attempt.make()
    finally:
        run.ended = True
        if attempt is not None:
            attempt.leave_on_agents()
    return plan.by_id(attempt.scheduler.results)


async def check(plan: Plan, options: Options) -> None:
    """Refuse what would fail later, before anything is paid for."""
    if plan.batch is not None:
        plan = template_of(plan.batch) or plan
    check_models(plan)
    if options.batch_api:
        work = plan.flow if plan.batch is None else plan.batch.work
        agents = work.agents() if isinstance(work, FlowFunction) else [agent for _, agent in plan.agents()]
        for agent in agents:
            if (client := agent._seen_settings.client) is not None:
                client._models.check_batch_api()
    if options.budget is not None:
        for _, agent in plan.agents():
            if (client := agent._seen_settings.client) is not None:
                for model in await client._models.unpriced():
                    refuse_unpriced(options.budget, model)


def _refuse_what_needs_a_store(options: Options) -> None:
    if options.reuse is not None:
        raise ConfigError("`reuse` names a stored run: pass its `store=` too.")
    if options.session is not None:
        raise ConfigError("A `session` is kept in a store: pass `store=` too.")
    if options.budget is not None and options.budget.scope_usd_per_day is not None:
        raise ConfigError("Budget(scope_usd_per_day=) is counted in a store: pass `store=` too.")


def pass_for(run: Run, plan: Plan, *, is_async: bool, past: Past | None = None) -> QueuePass:
    if plan.batch is not None:
        return BatchPass(run, plan, is_async=is_async)
    kind = QueuePass if plan.flow is None else FlowPass
    return kind(run, plan, is_async=is_async, past=past)


class Execution:
    """One attempt at a claimed run. A Temporal worker overrides `_new_pass`, `_schedule` and `_release`."""

    def __init__(self, run: Run, plan: Plan, is_async: bool) -> None:
        self._run, self._plan, self._is_async = run, plan, is_async
        self._error: BaseException | None = None
        self._is_done = self._was_cut_off = False
        self._new_pass()

    def _new_pass(self) -> None:
        run, options = self._run, self._run.options
        self.chats = pass_for(run, self._plan, is_async=self._is_async)
        self.scheduler = Scheduler(
            self._plan.graph,
            self.chats.run_chat,
            limit=options.chat_limit,
            on_error=options.on_error,
            wind_down=run.wind_down,
            commit=None if run.log is None else run.log.flush,
        )

    def leave_on_agents(self) -> None:
        run, past = self._run, self.chats.past
        if not run.has_private_history:
            publish(past.transcripts.latest, run_id=run.options.run_id, is_run=True, is_old=run.is_closed)
        # A stored run that is resumed in this process must find the settings that it began with.
        if run.log is None or (self._is_done and not run.is_closed):
            run.hand_back(list(past.settings.in_order()))

    async def make(self) -> None:
        """Errors are held until the task groups have closed, which would wrap them in a group."""
        feed, feeding = self._run.feed, anyio.CancelScope(shield=True)
        async with run_workspace(self._run.scope, self._run.log), anyio.create_task_group() as group:
            if feed is not None:
                group.start_soon(self._deliver_events, feed, feeding)
            try:
                await self._run_and_release()
                if feed is not None:
                    feed.close()
                    await feed.drained.wait()
            finally:
                if feed is not None:
                    feed.close()
                    feeding.deadline = anyio.current_time() + LAST_EVENTS_SECONDS
        if self._error is not None:
            self._plan.attach_results(self._error, self.scheduler.results)
            raise self._error

    async def _deliver_events(self, feed: Feed, scope: anyio.CancelScope) -> None:
        """The callback is in no chat, but what it does with agents is as private as the run."""
        aside = new_run(Options(), outer=self._run)
        aside.ended = True
        leave_any_chat(aside if aside.has_private_history else None)
        with scope:
            await feed.deliver()

    async def _run_and_release(self) -> None:
        run = self._run
        run.console.begin(
            self._plan.outline, parallel=self._plan.is_parallel, quiet=self._plan.is_silent or bool(run.host)
        )
        try:
            self._begin()
            await self._open_waves()
            async with anyio.create_task_group() as group:
                if run.log is not None:
                    group.start_soon(self._holding_errors, run.log.keep_alive, group.cancel_scope)
                if run.waves is not None:
                    group.start_soon(self._holding_errors, run.waves.serve, group.cancel_scope)
                    await anyio.lowlevel.checkpoint()
                await self._holding_errors(self._schedule, group.cancel_scope)
            if self._was_cut_off and self._error is None:
                # A task group has swallowed a cancellation that was not its own, and the run would pass for done.
                await anyio.lowlevel.checkpoint_if_cancelled()
                raise anyio.get_cancelled_exc_class()
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(AgentflowError):
                await self._release(None if run.host and run.host.leaving else "cancelled")
            raise
        else:
            with anyio.CancelScope(shield=True):
                await self._finish()
        finally:
            run.console.end()

    async def _holding_errors(self, work: Callable[[], Awaitable[Any]], others: anyio.CancelScope) -> None:
        try:
            await work()
        except anyio.get_cancelled_exc_class():
            self._was_cut_off |= not others.cancel_called
            raise
        except BaseException as error:
            self._error = self._error or error
        others.cancel()

    def _begin(self) -> None:
        started = RunStarted(chats=len(self._plan.entries))
        if self._run.is_closed:
            self._run.announce(started)
        elif self._run.log is None:
            self._run.post(started)

    async def _open_waves(self) -> None:
        run = self._run
        if not run.options.batch_api:
            return
        from .._chat.batched_call import RunOwner
        from .._models.batch.waves import Waves

        run.waves = Waves(RunOwner(run))
        if not (run.is_new or run.is_closed):
            try:
                await run.waves.load()
            except AgentflowError as error:
                run.halt(error)

    async def _schedule(self) -> None:
        run = self._run
        if run.host is None or run.log is None:
            await self.scheduler.run()
        else:
            if self._plan.flow is None:  # A flow has no plan whose making could have used up its turn.
                await take_turn(is_starting=run.is_starting)
            while questions := await self._pass_with_questions(run.log):
                if await run.log.park(questions):
                    self._error = Suspended(questions)
                    run.observe(RunWaiting())
                    return
                run.start_over()  # an answer came as the chats unwound
                self._new_pass()
        run.raise_if_halted()

    async def _pass_with_questions(self, log: RunLog) -> set[str]:
        run = self._run
        if self._plan.flow is not None:  # It has a waiting room of its own.
            await self.scheduler.run()
            return self.scheduler.open_questions
        run.room = WaitingRoom(log, self.scheduler, lambda: run.stays_in_memory or run.has_tools_in_flight)
        async with anyio.create_task_group() as group:
            group.start_soon(self._holding_errors, run.room.watch, group.cancel_scope)
            await self._holding_errors(self.scheduler.run, group.cancel_scope)
        return set() if self._error else self.scheduler.open_questions

    async def _finish(self) -> None:
        if isinstance(self._error, Suspended):
            return
        results = self.scheduler.results
        cause = self._error or next((result.error for result in results.values() if result.error), None)
        self._is_done = cause is None
        # A host takes the run up again once the store works.
        is_left = self._run.host is not None and isinstance(self._error, StoreError)
        try:
            await self._release(None if is_left else status_after(cause), None if cause is None else described(cause))
        except AgentflowError as error:
            if self._error is not None and isinstance(error, StoreError) and error is not self._error:
                self._error.add_note(f"The run's end could not be stored: {error}")
            self._error = self._error or error

    async def _release(self, status: RunStatus | None, error: str | None = None) -> None:
        run = self._run
        if run.waves is not None:
            await run.waves.close(cancels=run.log is None or status in ("cancelled", "done"))
        ended = RunEnded(status=status or "crashed", error=error)
        if run.log is None:
            run.post(ended)
        elif run.is_closed:
            await run.log.release(None)
            run.announce(ended)
        else:
            run.observe(ended)
            await run.log.release(status, error)


def status_after(error: BaseException | None) -> RunStatus:
    if error is None:
        return "done"
    if isinstance(error, BudgetExceeded):
        return "over_budget"
    return "cancelled" if isinstance(error, RunCancelled) or not isinstance(error, Exception) else "failed"
