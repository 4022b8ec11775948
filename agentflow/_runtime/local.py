"""The default engine: each run is a task of this process, for as long as it has work to do."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import anyio

from .._run.execute import Job
from .._state.context import leave_any_chat
from .._store import claim_new_run, control
from .._store.runs import LOCAL
from .._values.errors import RunBusy, StoreError
from .._values.records import RunSpec
from .attempt import RunAttempt
from .engine import Setup
from .live import Key

SCAN_SECONDS = 0.2
TAKEN_AT_ONCE = 32
MOST_SETBACKS = 3
"""A run fails once the store has cut off so many of its attempts, since each may repeat a paid call."""
PAUSE_SECONDS = 1.0
STOP_SECONDS = 5.0
"""How long leaving waits for runs that ignore their cancellation."""

logger = logging.getLogger("agentflow")


class LocalEngine:
    _mark = LOCAL
    _setup: Setup

    @asynccontextmanager
    async def _serving(self, setup: Setup) -> AsyncIterator[None]:
        self._setup = setup
        self._watch = await control.watch(setup.store)
        self._attempts: dict[Key, RunAttempt] = {}
        self._setbacks: dict[Key, tuple[int, StoreError]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_work = asyncio.Event()
        self._has_backlog = self._is_leaving = False
        self._has_work.set()
        scanning = asyncio.create_task(self._scan_for_ever(), name="agentflow-scan")
        try:
            yield
        finally:
            self._is_leaving = True
            await self._drain(scanning)

    async def _start(self, spec: RunSpec, job: Job) -> RunSpec | None:
        key = (spec.run_id, spec.scope)
        if key in self._attempts or not self._room:
            return await self._enqueue(spec)
        self._attempts[key] = attempt = RunAttempt(self._setup, spec)
        try:
            attempt.hold(await claim_new_run(self._setup.store, spec))
        except RunBusy:
            self._forget(key)
            return await self._enqueue(spec)
        except BaseException:
            self._forget(key)
            raise
        self._setbacks.pop(key, None)  # A deleted run may have had this id.
        if self._is_leaving:
            self._forget(key)
            await attempt.let_go()
        else:
            self._spawn(self._attend(key, attempt, job))
        return None

    async def _enqueue(self, spec: RunSpec) -> RunSpec | None:
        store, most = self._setup.store, self._setup.max_queued_runs
        starting = {key for key, attempt in self._attempts.items() if not attempt.has_begun}
        earlier = await control.create(store, spec, most_queued=most, has_room=self._room > 0, starting=starting)
        if earlier is None:
            self._setbacks.pop((spec.run_id, spec.scope), None)
            self._has_work.set()
            for attempt in self._attempts.values() if spec.session is not None else ():
                attempt.has_news |= (attempt.spec.scope, attempt.spec.session) == (spec.scope, spec.session)
        return earlier

    async def _wake(self, run_id: str, scope: str | None) -> None:
        if attempt := self._attempts.get((run_id, scope)):
            attempt.has_news = True
        else:
            self._has_work.set()

    async def _cancel(self, run_id: str, scope: str | None) -> None:
        attempt = self._attempts.get((run_id, scope))
        if attempt is not None and attempt.has_begun:
            attempt.cancel()  # at once, so that no call starts while the store is written
        await control.cancel(self._setup.store, run_id, scope)
        if attempt is not None:
            attempt.cancel()
        self._has_work.set()  # The next turn of its session may have waited for it.

    @property
    def _most_queued(self) -> int:
        return self._setup.max_queued_runs + self._room

    @property
    def _room(self) -> int:
        return 0 if self._is_leaving else self._setup.max_active_runs - len(self._attempts)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        # Not in a task group, where one run could cancel the host app.
        task = asyncio.create_task(work, name="agentflow-run")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _attend(self, key: Key, attempt: RunAttempt, job: Job | None = None) -> None:
        leave_any_chat()  # a tool may have started it
        count, cause = self._setbacks.get(key, (0, None))
        try:
            if cause is not None and count >= MOST_SETBACKS:
                await attempt.give_up(cause)
            else:
                await attempt.make(job)
            self._setbacks.pop(key, None)
        except StoreError as error:
            logger.warning("Run %r stopped, and goes on when the store works again: %s", key[0], error)
            if attempt.has_begun:
                self._setbacks[key] = (count + 1, StoreError(str(error)))
            await anyio.sleep(0 if self._is_leaving else PAUSE_SECONDS)
        finally:
            self._forget(key)

    def _forget(self, key: Key) -> None:
        attempt = self._attempts.pop(key)
        if attempt.has_news or self._has_backlog:
            self._has_work.set()

    async def _scan_for_ever(self) -> None:
        try:
            await self._keep_scanning()
        finally:
            self._leave_all()  # a closing loop cancels every task, which must not count as cancelling the runs

    async def _keep_scanning(self) -> None:
        seen: set[Key] = set()
        is_failing = False
        while True:
            with anyio.move_on_after(SCAN_SECONDS):
                await self._has_work.wait()
            is_urgent = self._has_work.is_set()
            self._has_work.clear()
            if not (self._watch.is_due() or is_urgent or seen or is_failing):
                continue
            try:
                seen, is_failing = await self._scan(seen, is_urgent), False
            except Exception as error:
                if not is_failing:
                    logger.warning("No run is taken up until the store works again: %s", error)
                is_failing = True
                await anyio.sleep(SCAN_SECONDS)

    async def _scan(self, seen: set[Key], is_urgent: bool) -> set[Key]:
        """Take up runs that have no owner. Returns those that it left for the next scan."""
        if not self._room:
            self._has_backlog = True
            return set()
        limit = min(self._room, TAKEN_AT_ONCE) + sum(not attempt.has_begun for attempt in self._attempts.values())
        specs = await control.claimable(self._setup.store, self._setup.flows.names, limit=limit)
        self._has_backlog = len(specs) == limit
        found = {key: spec for spec in specs if (key := (spec.run_id, spec.scope)) not in self._attempts}
        # The process that started or answered a run gets the first chance, since its readers want the tokens.
        for key in [key for key in found if is_urgent or key in seen][: self._room]:
            self._attempts[key] = attempt = RunAttempt(self._setup, found.pop(key))
            attempt.has_news = attempt.spec.session is not None  # Later turns may be queued behind it.
            self._spawn(self._attend(key, attempt))
        if self._has_backlog and not found and self._room:
            self._has_work.set()
        return set(found)

    def _leave_all(self) -> None:
        for attempt in self._attempts.values():
            attempt.leave()

    async def _drain(self, scanning: asyncio.Task[None]) -> None:
        for attempt in self._attempts.values():
            attempt.drain()
        try:
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=self._setup.drain_timeout)
        finally:
            self._leave_all()
            scanning.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait({scanning, *self._tasks}, timeout=STOP_SECONDS)
