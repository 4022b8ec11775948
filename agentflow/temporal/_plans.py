"""A worker's own build of each run that it works on, and whether that is the run that was stored."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from .._queue.batch import Batch
from .._queue.flow import FlowFunction
from .._queue.plan import Plan
from .._replay.journal import digest
from .._run.chat_task import QueuePass
from .._run.claim import spec_for
from .._run.execute import Job, check
from .._run.past import Past
from .._runtime.engine import Setup
from .._store import control, shared
from .._values.errors import ConfigError, RunChanged
from .._values.records import RunSpec
from ._payloads import AttemptId

MOST_RUNS = 512
MOST_CHATS = 100_000
IDLE_SECONDS = 60.0


def with_version(spec: RunSpec, job: Job) -> RunSpec:
    """A plain queue's prompts are its version. A function's may hold the time, so only its graph is compared."""
    if not job.fills_inputs or isinstance(job.queue, FlowFunction | Batch):
        return spec
    prompts = [
        (
            keys.get("message") if isinstance(keys.get("message"), str) else None,
            keys.get("max_turns"),
            [agent.system_message for agent in _agents_of(keys)],
        )
        for keys in job.queue
    ]
    return replace(spec, options={**spec.options, "version": digest(prompts)})


def _agents_of(keys: Mapping[str, Any]) -> list[Any]:
    is_a_swarm = hasattr(keys.get("pattern"), "_as_entry")
    return list(keys["pattern"].agents) if is_a_swarm else [keys["sender"], keys["recipient"]]


class Planned:
    def __init__(self, stored: RunSpec, job: Job, plan: Plan) -> None:
        self.stored, self.job, self.plan = stored, job, plan
        self.past = Past(plan)
        self._reading = asyncio.Lock()
        self._known_seq = 0

    @cached_property
    def own(self) -> RunSpec:
        """The run as this worker would store it."""
        stored = self.stored
        spec = spec_for(stored.run_id, stored.scope, self.job.options, self.plan, flow=stored.flow)
        return with_version(spec, self.job)

    @cached_property
    def difference(self) -> str | None:
        if list(self.own.chats) != list(self.stored.chats):
            return "chats"
        version = self.stored.options.get("version")
        return "prompts" if version is not None and version != self.own.options.get("version") else None

    def changed(self) -> RunChanged:
        return RunChanged(
            f"A worker has another version of flow {self.stored.flow!r} than run {self.stored.run_id!r}: its "
            f"{self.difference} differ. Give the service and every worker the same code, then resume the run.",
            field="flow",
        )

    async def goes_on(self, attempt: shared.StoredAttempt) -> bool:
        seq = await attempt.goes_on(self._known_seq)
        self._known_seq = max(self._known_seq, seq or 0)
        return seq is not None

    async def read_ancestors(self, attempt: shared.StoredAttempt, chats: QueuePass, own: set[int]) -> None:
        if not self.past.missing_for(own):
            return
        async with self._reading:
            entries = {position: self.plan.entries[position] for position in self.past.missing_for(own)}
            records = await attempt.records([entry.chat_id for entry in entries.values()]) if entries else {}
            for position, entry in entries.items():
                await chats.take_up(position, records[entry.chat_id])


class _Kept:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.planned: Planned | None = None
        self.used_at = 0.0


class Plans:
    """By attempt, within which a chat's result never changes. The least recently used go first."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._kept: dict[str, _Kept] = {}

    async def of(self, attempt: AttemptId) -> Planned:
        self._kept[attempt.token] = kept = self._kept.pop(attempt.token, None) or _Kept()
        kept.used_at = time.monotonic()
        if kept.planned is None:
            async with kept.lock:
                if kept.planned is None:
                    kept.planned = await self._build(attempt)
                    self.trim()
        return kept.planned

    def forget(self, attempt: AttemptId) -> None:
        self._kept.pop(attempt.token, None)

    def trim(self) -> None:
        chats, oldest = 0, time.monotonic() - IDLE_SECONDS
        for newer, (token, kept) in enumerate(reversed(list(self._kept.items()))):
            chats += len(kept.planned.plan.entries) if kept.planned else 0
            if kept.used_at < oldest or newer >= MOST_RUNS or (newer and chats > MOST_CHATS):
                del self._kept[token]

    async def _build(self, attempt: AttemptId) -> Planned:
        store, flows = self._setup.store, self._setup.flows
        scope = await shared.scope_of(store, attempt.run_id, attempt.number)
        spec = await control.spec(store, attempt.run_id, scope)
        if spec.flow not in flows.names:
            raise ConfigError(
                f"A worker has no flow {spec.flow!r}; it has: {', '.join(flows.names) or 'none'}. "
                "Give every worker of the task queue all of its flows, then resume the run."
            )
        job = await flows.load(spec)
        plan = job.plan(spec.mode)
        await check(plan, job.options)
        return Planned(spec, job, plan)
