"""What a `Runtime` asks of whatever executes its runs."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from .._run.execute import Job
from .._store import Store
from .._values.records import RunSpec
from .flows import Flows
from .live import Channels
from .relay import Relay


@dataclass(frozen=True, slots=True)
class Setup:
    """All that a `Runtime` was given, for its engine and for workers."""

    flows: Flows
    store: Store
    channels: Channels
    relay: Relay
    question_timeout: float | None
    max_active_runs: int
    max_queued_runs: int
    drain_timeout: float


class Engine(Protocol):
    """The store holds the truth, so an engine also finds there the runs that it was not told of."""

    @property
    def _mark(self) -> str:
        """Its runs have this in the store, and other engines leave them alone."""

    @property
    def _most_queued(self) -> int:
        """How many runs the store may have queued now, with those that the engine is about to take up."""

    def _serving(self, setup: Setup) -> AbstractAsyncContextManager[None]:
        """Spans the `Runtime`'s `async with`, while the store is open. It may be left in another task."""

    async def _start(self, spec: RunSpec, job: Job) -> RunSpec | None:
        """Store a checked run with `control.create`, get it going, and return what `create` did."""

    async def _wake(self, run_id: str, scope: str | None) -> None:
        """The store has a new answer for this run, or has it queued again."""

    async def _cancel(self, run_id: str, scope: str | None) -> None:
        """Cancel the run with `control.cancel`, and stop its work. It may have ended."""
