"""`Temporal`: the engine of a `Runtime` that only starts and follows its runs."""

from __future__ import annotations

import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import anyio
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode, TLSConfig

from .._replay.journal import digest
from .._run.execute import Job
from .._runtime.engine import Setup
from .._runtime.runtime import check_seconds
from .._store import control, shared
from .._values.errors import ConfigError, StoreError
from .._values.records import RunSpec
from . import _payloads as payloads
from ._plans import with_version

PATIENCE_SECONDS = 5.0
TASK_TIMEOUT = timedelta(seconds=5)
"""How long a dead worker can hold up a workflow's next decision."""

_ADDRESS = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):(\d{1,5})", re.ASCII)

logger = logging.getLogger("agentflow")


class TemporalUnavailable(StoreError, ConnectionError):
    """Like a store's outage, it loses nothing, and the caller tries again later."""


class Temporal:
    """Pass it as a `Runtime`'s `engine`, and `agentflow worker MODULE:NAME` processes run the chats.

    `tls` is True, False or a `temporalio.service.TLSConfig`; by default it is on if there is an `api_key`.
    A chat goes to another worker once its own has been silent for `heartbeat_timeout` seconds.
    """

    def __init__(
        self,
        address: str,
        *,
        namespace: str = "default",
        task_queue: str = "agentflow",
        tls: bool | TLSConfig | None = None,
        api_key: str | None = None,
        heartbeat_timeout: float = 5.0,
    ) -> None:
        # Neither of these two is quoted, since a misplaced key could be in it.
        if not (isinstance(address, str) and (match := _ADDRESS.fullmatch(address)) and 0 < int(match[1]) < 65536):
            raise ConfigError("Temporal's `address` must be a host and a port, such as '127.0.0.1:7233'.")
        if api_key is not None and not (isinstance(api_key, str) and re.fullmatch(r"[!-~]+", api_key)):
            raise ConfigError("Temporal's `api_key` must be ASCII text, without spaces or line breaks.")
        for label, name in (("namespace", namespace), ("task_queue", task_queue)):
            if not (isinstance(name, str) and name.isprintable() and name.strip() == name and 0 < len(name) <= 200):
                raise ConfigError(f"`{label}` must be printable text of 1 to 200 characters, not {name!r:.80}.")
        if not isinstance(tls, bool | TLSConfig | None):
            raise ConfigError(f"`tls` must be True, False or a temporalio TLSConfig, not a {type(tls).__name__}.")
        if not 1 <= check_seconds("heartbeat_timeout", heartbeat_timeout) <= 3600:
            raise ConfigError(f"`heartbeat_timeout` must be from 1 to 3600 seconds, not {heartbeat_timeout!r}.")
        self._address, self._namespace, self._task_queue = address, namespace, task_queue
        self._tls, self._api_key = api_key is not None if tls is None else tls, api_key
        self._heartbeat_timeout = float(heartbeat_timeout)
        self._is_serving = False

    def __repr__(self) -> str:
        return f"Temporal({self._address!r}, namespace={self._namespace!r}, task_queue={self._task_queue!r})"

    @property
    def _mark(self) -> str:
        return f"temporal:{self._namespace}/{self._task_queue}"

    @property
    def _most_queued(self) -> int:
        return self._setup.max_active_runs + self._setup.max_queued_runs

    @asynccontextmanager
    async def _serving(self, setup: Setup) -> AsyncIterator[None]:
        if self._is_serving:
            raise ConfigError("Another open Runtime has this Temporal(...). Give each its own.")
        self._is_serving = True
        try:
            self._setup, self._client = setup, await self._connect()
            yield
        finally:
            self._is_serving = False

    async def _connect(self) -> Client:
        async with self._reaching("Check its address, `tls` and `api_key`."):
            client = await Client.connect(
                self._address, namespace=self._namespace, tls=self._tls, api_key=self._api_key
            )
            try:
                await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=self._namespace))
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                raise ConfigError(f"Temporal at {self._address} has no namespace {self._namespace!r}.") from None
        return client

    async def _start(self, spec: RunSpec, job: Job) -> RunSpec | None:
        payloads.pack_graph(spec)  # refuses one that is too large
        store, most = self._setup.store, self._most_queued
        earlier = await control.create(store, with_version(spec, job), engine=self._mark, most_queued=most)
        if earlier is None:
            async with self._reaching(f"Run {spec.run_id!r} is stored, and starts by itself once Temporal is back."):
                await self._ensure_workflow(spec.run_id, spec.scope, wake=False)
        return earlier

    async def _wake(self, run_id: str, scope: str | None) -> None:
        try:
            await self._nudge(run_id, scope, wake=True)
        except StoreError as error:
            logger.warning("%s", error)

    async def _cancel(self, run_id: str, scope: str | None) -> None:
        await control.cancel(self._setup.store, run_id, scope)

    async def _nudge(self, run_id: str, scope: str | None, *, wake: bool) -> None:
        async with self._reaching(f"Run {run_id!r} goes on by itself once Temporal is back."):
            await self._ensure_workflow(run_id, scope, wake=wake)

    async def _ensure_workflow(self, run_id: str, scope: str | None, *, wake: bool) -> None:
        """A run has one workflow at most, and one that finds nothing to do ends at once."""
        number = await shared.number_of(self._setup.store, run_id, scope)
        if number is None:
            return
        await self._client.start_workflow(
            payloads.WORKFLOW,
            payloads.Start(run_id, number, self._heartbeat_timeout),
            id=self._workflow_id(run_id, scope),
            task_queue=self._task_queue,
            task_timeout=TASK_TIMEOUT,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            start_signal=payloads.WAKE if wake else None,
        )

    def _workflow_id(self, run_id: str, scope: str | None) -> str:
        return f"agentflow-{run_id[:64]}-{digest([self._task_queue, scope, run_id])}"

    async def _report(self, attempt: shared.StoredAttempt, report: payloads.Report) -> None:
        async with self._reaching("The report is sent again."):
            workflow = self._client.get_workflow_handle(self._workflow_id(attempt.run_id, attempt.scope))
            await workflow.signal(payloads.REPORT, report)

    async def _end_earlier_workflows(self) -> None:
        """Those of an earlier release cannot be replayed. Their runs go on from the store, in new workflows."""
        query = f"WorkflowType = '{payloads.EARLIER_WORKFLOW}' AND ExecutionStatus = 'Running'"
        # A server may refuse to list workflows and still start them. What is missed now, the next look finds.
        with suppress(RPCError), anyio.move_on_after(PATIENCE_SECONDS):
            async for found in self._client.list_workflows(query):
                if found.task_queue == self._task_queue:
                    with suppress(RPCError):  # Another worker was quicker.
                        await self._client.get_workflow_handle(found.id, run_id=found.run_id).terminate()

    @asynccontextmanager
    async def _reaching(self, advice: str) -> AsyncIterator[None]:
        try:
            with anyio.fail_after(PATIENCE_SECONDS):
                yield
        except ConfigError:
            raise
        except (RPCError, RuntimeError, TimeoutError, ValueError) as error:
            cause = " ".join(str(error).split())[:400] or f"no answer in {PATIENCE_SECONDS:g} s"
            cause = cause.replace(self._api_key, "***") if self._api_key else cause
            raise TemporalUnavailable(f"Temporal at {self._address} cannot be reached ({cause}). {advice}") from None
