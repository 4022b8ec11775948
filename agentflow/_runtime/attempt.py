"""One attempt at a stored run, in this process."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

import anyio

from .._engine.lifecycle import Job, execute
from .._engine.outcomes import described
from .._engine.pacing import take_turn
from .._engine.run import Host
from .._engine.scheduler import Suspended
from .._services.store import claim_run
from .._values.errors import RunBusy, RunCancelled, StoreError
from .._values.events import BaseEvent
from .._values.records import RunSpec
from .engine import Setup
from .live import Outcome

logger = logging.getLogger("agentflow")


class Attempt:
    def __init__(self, setup: Setup, spec: RunSpec) -> None:
        assert spec.flow is not None
        self.has_begun = False
        """The store shows it as at work."""
        self.has_news = False
        """An answer came, perhaps too late for this attempt."""
        self._setup, self._spec = setup, spec
        self._channel = setup.channels.of(spec.run_id, spec.scope)
        self._host = Host(spec.flow, self._on_event, setup.question_timeout)
        self._scope = anyio.CancelScope()
        self._end_seq: int | None = None

    def cancel(self) -> None:
        self._scope.cancel()

    def leave(self) -> None:
        """Stop, and let another owner go on."""
        if not self._scope.cancel_called:
            self._host.leaving = True
            self._scope.cancel()

    async def make(self, job: Job | None) -> None:
        """Returns when the run has ended, waits, or is another's. Raises `StoreError` if it needs another attempt."""
        try:
            with self._scope:
                await take_turn()
                await self._execute(job or await self._setup.flows.load(self._spec))
        except (Suspended, RunCancelled):
            pass
        except BaseException as error:
            if self._end_seq is not None:
                logger.warning("Run %r ended with %s", self._spec.run_id, described(error))
            elif isinstance(error, StoreError | asyncio.CancelledError | GeneratorExit):
                raise
            elif not isinstance(error, RunBusy):
                await self.give_up(error)

    async def _execute(self, job: Job) -> None:
        with self._channel.attempt():
            try:
                results = await execute(replace(job, host=self._host))
            except Exception as error:
                self._keep(error)
                raise
            self._keep(results)
        for chat_id, result in results.items():
            if result.error is not None:
                logger.warning("In run %r, chat %r failed with %s", self._spec.run_id, chat_id, described(result.error))

    def _keep(self, outcome: Outcome) -> None:
        if self._end_seq is not None:
            self._channel.outcome = (self._end_seq, outcome)

    async def give_up(self, error: BaseException) -> None:
        """End a run that cannot be taken up, which would otherwise be tried for ever. It can still be resumed."""
        with suppress(RunBusy), anyio.CancelScope(shield=True):
            log = await claim_run(self._setup.store, self._spec, unattended=True)
            await log.release("failed", described(error))
            logger.error("Run %r cannot go on.", self._spec.run_id, exc_info=error)

    def _on_event(self, event: BaseEvent) -> None:
        self.has_begun = True
        if event.type == "run_ended":
            self._end_seq = event.seq
        self._channel.put(event)
