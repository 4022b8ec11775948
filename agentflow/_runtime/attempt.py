"""One attempt at a stored run, in this process."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

import anyio

from .._queue.scheduler import Suspended
from .._replay.errors import described
from .._run.claim import give_up
from .._run.execute import Job, execute
from .._state.pacing import take_turn
from .._state.run import Host
from .._store import control
from .._store.runs import LOCAL, TAKEOVERS
from .._values.errors import AgentflowError, RunBusy, RunCancelled, StoreError
from .._values.events import BaseEvent
from .._values.records import RunLog, RunSpec
from .engine import Setup
from .live import Outcome

MOST_CRASHES = 5
"""In a row and with no progress. The run may be what kills its process."""

logger = logging.getLogger("agentflow")


class RunAttempt:
    def __init__(self, setup: Setup, spec: RunSpec) -> None:
        assert spec.flow is not None
        self.has_begun = False
        """The store shows it as at work."""
        self.has_news = False
        """An answer came, perhaps too late for this attempt, or its session's next turn waits for its end."""
        self.spec, self._setup = spec, setup
        self._channel = setup.channels.of(spec.run_id, spec.scope)
        self._source = setup.relay.source((spec.run_id, spec.scope), has_own_channel=True)
        self._host = Host(spec.flow, self._on_event, setup.question_timeout)
        self._scope = anyio.CancelScope()
        self._ending: BaseEvent | None = None

    def hold(self, log: RunLog) -> None:
        """The run was claimed as it was created, so its readers need not ask the store about it."""
        self._host.log, self._channel.is_live = log, True

    async def let_go(self) -> None:
        """Give up a claim that the attempt did not come to use."""
        log, self._host.log = self._host.log, None
        if log is not None:
            is_cancelled = self._scope.cancel_called and not self._host.leaving
            with self._channel.attempt(), suppress(AgentflowError):
                await log.release("cancelled" if is_cancelled else None)

    def cancel(self) -> None:
        self._scope.cancel()

    def drain(self) -> None:
        self._host.draining = True

    def leave(self) -> None:
        """Stop, and let another owner go on."""
        if not self._scope.cancel_called:
            self._host.leaving = True
            self._scope.cancel()

    async def make(self, job: Job | None) -> None:
        """Returns when the run has ended, waits, or is another's. Raises `StoreError` if it needs another attempt."""
        try:
            try:
                with self._scope:
                    await take_turn(is_starting=True)
                    await self._refuse_to_crash_again()
                    await self._execute(job or await self._setup.flows.load(self.spec))
            finally:
                await self.let_go()
        except (Suspended, RunCancelled):
            pass
        except BaseException as error:
            if self._ending is not None:
                logger.warning("Run %r ended with %s", self.spec.run_id, described(error))
            elif isinstance(error, StoreError | asyncio.CancelledError | GeneratorExit):
                raise
            elif not isinstance(error, RunBusy):
                await self.give_up(error)

    async def _refuse_to_crash_again(self) -> None:
        where = (self._setup.store, self.spec.run_id, self.spec.scope)
        if TAKEOVERS in self.spec.options and await control.crashes_in_a_row(*where) >= MOST_CRASHES:
            raise AgentflowError(
                f"The process that had run {self.spec.run_id!r} died {MOST_CRASHES} times in a row, and the run got "
                "no further. Find the cause, then resume it."
            )

    async def _execute(self, job: Job) -> None:
        with self._channel.attempt():
            try:
                results = await execute(replace(job, host=self._host))
            except Exception as error:
                self._keep(error)
                raise
            finally:
                self._source.close()
            self._keep(results)
        for chat_id, result in results.items():
            if result.error is not None:
                logger.warning("In run %r, chat %r failed with %s", self.spec.run_id, chat_id, described(result.error))

    def _keep(self, outcome: Outcome) -> None:
        if self._ending is not None and self.spec.mode != "batch":  # A batch keeps no ended row in memory.
            self._channel.outcome = (self._ending, outcome)

    async def give_up(self, error: BaseException) -> None:
        await give_up(self._setup.store, self.spec, error, LOCAL)

    def _on_event(self, event: BaseEvent) -> None:
        self.has_begun = True
        if event.type == "run_ended":
            self._ending = event
        self._channel.put(event)
        self._source.put(event)
