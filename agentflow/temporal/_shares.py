"""A share of a run's chats as an activity, which runs them on the local scheduler with one claim.

The store, not Temporal, says who may run a chat and when it must stop. So a share whose activity Temporal has given
up on, after a restart or a full history, goes on, and the activity that replaces it only collects the outcomes.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import ChainMap
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from temporalio import activity

from .._console import Console
from .._queue.graph import Graph, reason_to_skip
from .._queue.items import HasItems, item_id
from .._queue.scheduler import Scheduler, Suspended, outcome_of
from .._replay.errors import described, error_from
from .._run.execute import Execution, pass_for
from .._runtime.engine import Setup
from .._runtime.relay import Source
from .._state.history import Private
from .._state.limiter import Limiter
from .._state.run import Host, Run
from .._store import claim_chats, shared
from .._store.log import Log
from .._values.errors import CONTROL_ERRORS, AgentflowError, RunBusy, RunCancelled, RunNotFound, StoreError
from .._values.records import FLOW_ID
from .._values.results import ChatId, ChatResult, RunStatus
from .._values.rows import row_id
from . import _payloads as payloads
from ._engine import Temporal, TemporalUnavailable
from ._payloads import Chain, Ending, Report, Share
from ._plans import Planned, Plans
from ._slots import Slots
from ._steps import in_store, retried_in_silence

MOST_TRIES = 10
"""A chat that brings down its workers, or that the store keeps cutting off, may repeat a paid call each time."""
LEAST_SILENCE = 6.0
"""Seconds without a word to the store before a chat is taken from its worker. One that lives writes every three."""
POLL_SECONDS = 0.5
SHORTEST_LINGER, LONGEST_LINGER = 0.02, 0.25
"""Seconds for which an ending waits for others to share its report. Between these, it is a fifth of the share's age."""
SLOT_LINGER = 1.5
"""The longest for one that no other share waits for, and that only frees a slot."""

logger = logging.getLogger("agentflow")


class Shares:
    """The shares at work in one worker."""

    def __init__(self, setup: Setup, engine: Temporal, plans: Plans, slots: Slots) -> None:
        self.setup, self.engine, self.plans, self.slots = setup, engine, plans, slots
        self._at_work: set[_Work] = set()
        self._is_draining = False

    @activity.defn(name=payloads.SHARE)
    async def share(self, share: Share) -> Report:
        work = _Work(self, share)
        work.host.draining = self._is_draining
        self._at_work.add(work)
        task = asyncio.create_task(work.run(), name="agentflow-share")
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=self.engine._heartbeat_timeout / 5)
            if not task.done():
                activity.heartbeat()
        self._at_work.remove(work)
        work.free_slots(work.slots)
        with retried_in_silence(share.attempt):
            task.result()
        return work.report()

    def stop(self, key: shared.Key, error: str, as_of: int) -> None:
        for work in self._at_work:
            if work.key == key and work.share.attempt.since <= as_of:
                work.stop(error_from(error))

    def drain(self) -> None:
        """Start no more chats, and no tool that leaving could put in doubt."""
        self._is_draining = True
        self.slots.close()
        for work in self._at_work:
            work.host.draining = True

    def leave(self) -> None:
        """Stop every chat, and let other workers go on with them."""
        for work in self._at_work:
            work.host.leaving = not work.is_stopped
            work.scope.cancel()


class _Work:
    """A share from its arrival to its last report."""

    def __init__(self, shares: Shares, share: Share) -> None:
        self.shares, self.share = shares, share
        self.chains = payloads.unpack_chains(share.chains)
        self.slots = shares.slots.take(len(self.chains))
        self.key: shared.Key | None = None
        """It is known once the store has been asked, as is `attempt`."""
        self.host = Host("", lambda event: self._source.put(event), shares.setup.question_timeout)
        self.scope = anyio.CancelScope()
        self.unreported: list[Ending] = []
        self.is_stopped = False
        """The store says that the run is to end."""
        self._source: Source
        self._run: Run | None = None
        self._winding_down: asyncio.Task[None] | None = None

    def report(self) -> Report:
        return Report(self.share.id, payloads.pack(self.unreported), self.is_stopped)

    def free_slots(self, count: int) -> None:
        self.slots -= count
        self.shares.slots.free(count)

    def stop(self, error: Exception) -> None:
        """After a control error, calls in flight may finish, since they are paid for already."""
        self.is_stopped = True
        if self._run is None:
            self.scope.cancel()
        elif isinstance(error, CONTROL_ERRORS):
            self._run.halt(error)
        elif self._winding_down is None:
            self._winding_down = asyncio.create_task(self._run.wind_down())
            self._winding_down.add_done_callback(lambda _: self.scope.cancel())

    async def stop_the_run(self, error: BaseException) -> None:
        run_id, scope = self.attempt.run_id, self.attempt.scope
        with anyio.CancelScope(shield=True):
            is_first = await self.attempt.stop(described(error))
        self.is_stopped = True
        if is_first:
            logger.warning("Run %r stops with %s", run_id, described(error))
            self.shares.stop((run_id, scope), described(error), self.attempt.since)

    async def run(self) -> None:
        with self.scope:
            await self._find_the_run()
            planned = await self._planned()
            if planned is None:
                return
            log = await self._claim(planned)
            if log is None:
                return
            self.host.flow = planned.stored.flow or ""
            self._source = self.shares.setup.relay.source(
                (self.attempt.run_id, self.attempt.scope), has_own_channel=False
            )
            self._run = run = Run(planned.job.options, Console(), self.host)
            try:
                await _ShareExecution(self, run, planned, log).make()
            except asyncio.CancelledError:
                raise
            except BaseException:
                if not self.is_stopped:
                    raise
            finally:
                run.ended = True
                self._source.close()

    async def _find_the_run(self) -> None:
        while self.key is None:
            try:
                self.attempt = await in_store(self.shares.setup.store, self.share.attempt)
                self.key = (self.attempt.run_id, self.attempt.scope)
            except StoreError:
                await anyio.sleep(POLL_SECONDS)

    async def _planned(self) -> Planned | None:
        while True:
            try:
                planned = await self.shares.plans.of(self.share.attempt)
                if planned.difference == "chats" or (planned.difference and planned.job.options.on_change == "raise"):
                    raise planned.changed()
                return planned
            except StoreError:
                await anyio.sleep(POLL_SECONDS)
            except Exception as error:
                await self.stop_the_run(error)
                return None

    async def _claim(self, planned: Planned) -> Log | None:
        """Takes the chains that no other worker has. It waits while there is none, or while the store is down."""
        attempt, patience = self.attempt, max(LEAST_SILENCE, self.shares.engine._heartbeat_timeout)
        wanted = [[_chat_id(planned, chain, chat) for chat in chain.chats] for chain in self.chains[: self.slots]]
        while wanted and not (self.is_stopped or self.host.draining or activity.is_cancelled()):
            with suppress(StoreError):
                with suppress(RunBusy, RunCancelled, RunNotFound):
                    return await claim_chats(attempt.store, attempt.run_id, attempt.scope, wanted, patience)
                if not await planned.goes_on(attempt):
                    self.is_stopped = True
                    break
            await anyio.sleep(POLL_SECONDS)
        return None


class _ShareExecution(Execution):
    """The life of a run, for a part of it. It leaves the run's status to the workflow's last step."""

    def __init__(self, work: _Work, run: Run, planned: Planned, log: Log) -> None:
        self._work, self._planned, self._log = work, planned, log
        self._results = ChainMap[int, ChatResult]({}, planned.past.results)
        self._ended: list[Ending] = []
        """These may not be durable yet."""
        self._has_ended, self._is_awaited = asyncio.Event(), asyncio.Event()
        self._links: list[tuple[int, int]] = []
        """For each position in the share's own graph, the number of the chain and the position in the run's."""
        self._held = 0
        for number, chain in enumerate(work.chains):
            if log.holds(_chat_id(planned, chain, chain.chats[0])):
                self._links += [(number, chat) for chat in chain.chats]
                self._held += 1
            else:
                work.unreported.append(Ending(number, chain.chats[0], "returned"))
        work.free_slots(work.slots - self._held)
        if run.options.max_concurrency and planned.plan.flow is None:
            # The other places are with other workers, so nested chats make do with those of the share.
            run.limiter = Limiter(self._held)
        run.attach(log)
        run.is_new = False
        super().__init__(run, planned.plan, is_async=True)

    def _new_pass(self) -> None:
        run, links = self._run, self._links
        self.chats = pass_for(run, self._plan, is_async=True, past=self._planned.past)
        chains = self._work.chains
        self.chats.hands_out_items = {chat for number, chat in links if not chains[number].collects(chat)}
        before = [() if chat == chains[number].chats[0] else (at - 1,) for at, (number, chat) in enumerate(links)]
        self.scheduler = Scheduler(
            Graph("graph", range(len(links)), before),
            self._run_link,
            limit=self._held,
            on_error=run.options.on_error,
            wind_down=run.wind_down,
        )

    async def _schedule(self) -> None:
        work, planned = self._work, self._planned
        if not await planned.goes_on(work.attempt):
            work.is_stopped = True
            return
        self._run.beginning = Private(await self._log.session())
        await planned.read_ancestors(work.attempt, self.chats, {chat for _, chat in self._links})
        async with anyio.create_task_group() as group:
            group.start_soon(self._holding_errors, self._keep_reporting, group.cancel_scope)
            await self._holding_errors(self.scheduler.run, group.cancel_scope)
        self._run.raise_if_halted()

    async def _run_link(self, at: int, *_: object) -> ChatResult:
        work, (number, chat) = self._work, self._links[at]
        chain = work.chains[number]
        try:
            if work.is_stopped or work.host.draining:
                await self._end(Ending(number, chat, "returned"), is_last=True)
                raise Suspended(())
            result = await self._run_chat(number, chain, chat)
        except (Suspended, asyncio.CancelledError):
            raise
        except BaseException as error:
            await self._stop_the_run(error)
            raise
        if result.error is not None:
            failed = (work.attempt.run_id, result.chat_id, described(result.error))
            logger.warning("In run %r, chat %r failed with %s", *failed)
            if self._run.options.on_error == "raise":
                await self._stop_the_run(result.error)
                return result
        if chain.item is None:
            self._results[chat] = result
        await self._end(Ending(number, chat, outcome_of(result)), is_last=chat == chain.chats[-1])
        return result

    async def _run_chat(self, number: int, chain: Chain, chat: int) -> ChatResult:
        if chain.cut_offs >= MOST_TRIES:
            raise AgentflowError(
                f"Chat {_chat_id(self._planned, chain, chat)!r} was cut off {MOST_TRIES} times. "
                "See the workers' logs, then resume the run."
            )
        graph, results = self._plan.graph, self._results
        try:
            if chain.item is not None:
                return await self.chats.run_item(chat, chain.item, results)
            if self._plan.batch is not None and chain.has_items:
                return ChatResult(FLOW_ID)  # The store has the rows, so there is nothing to collect.
            before = {outcome_of(results[earlier]) for earlier in graph.prerequisites[chat]}
            return await self.chats.run_chat(chat, reason_to_skip(graph, before), results)
        except Suspended:
            await self._end(Ending(number, chat, "waiting"), is_last=True)
            raise
        except HasItems as entry:
            await self._end(Ending(number, chat, "has_items", entry.count), is_last=True)
            raise Suspended(()) from None

    async def _end(self, ending: Ending, *, is_last: bool) -> None:
        if is_last:
            if self._run.options.max_concurrency:
                # The report hands this place on, so no nested chat may keep it.
                await self._run.limiter.acquire(ending)
            self._work.free_slots(1)
        self._ended.append(ending)
        self._has_ended.set()
        followers = 0 if is_last else 1
        if not ending.is_outcome or len(self._plan.graph.dependants[ending.chat]) > followers:
            self._is_awaited.set()

    async def _keep_reporting(self) -> None:
        """So that a slow chat holds back neither the dependants of the others, nor their slots."""
        work, began = self._work, time.monotonic()
        while True:
            if not work.unreported:
                await self._has_ended.wait()
            linger = max((time.monotonic() - began) / 5, SHORTEST_LINGER)
            await anyio.sleep(min(linger, LONGEST_LINGER))
            if not work.unreported:
                with anyio.move_on_after(min(linger, SLOT_LINGER) - LONGEST_LINGER):
                    await self._is_awaited.wait()
            self._has_ended.clear()
            self._is_awaited.clear()
            if self._ended:
                await self._confirm(self._let_go)
            with suppress(TemporalUnavailable):
                await work.shares.engine._report(work.attempt, work.report())
                work.unreported = []

    async def _let_go(self) -> None:
        """Another share may get a chat that has not ended, with the rest of its chain."""
        chat_ids = []
        for ending in self._ended:
            chain = self._work.chains[ending.chain]
            chats = [ending.chat] if ending.is_outcome else chain.chats[chain.chats.index(ending.chat) :]
            chat_ids += [_chat_id(self._planned, chain, chat) for chat in chats]
        await self._log.let_go(chat_ids)

    async def _confirm(self, commit: Callable[[], Awaitable[None]]) -> None:
        """Only what the store has taken may reach the workflow, and this worker's other shares."""
        ended = self._ended.copy()
        await commit()
        del self._ended[: len(ended)]
        self._work.unreported += ended
        for ending in ended:
            if ending.chat in self._results and self._plan.graph.dependants[ending.chat]:
                self._planned.past.results[ending.chat] = self._results[ending.chat]

    async def _stop_the_run(self, error: BaseException) -> None:
        if not isinstance(error, StoreError) and not self._work.is_stopped:
            await self._log.flush()  # This raises if the worker has lost its claim, and with it any say in the run.
            await self._work.stop_the_run(error)

    async def _release(self, status: RunStatus | None, error: str | None = None) -> None:
        try:
            await self._confirm(self._log.flush)
            if self._error is not None:
                await self._stop_the_run(self._error)
        finally:
            await self._log.release(None)


def _chat_id(planned: Planned, chain: Chain, chat: int) -> ChatId:
    plan = planned.plan
    if chain.item is None:
        return plan.graph.ids[chat]
    if plan.batch is not None:
        return row_id(plan.batch.keys[chain.item])
    return item_id(plan.graph.ids[chat], chain.item)
