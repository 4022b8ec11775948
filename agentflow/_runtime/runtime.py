"""`Runtime`: named flows, run in the background of a service."""

from __future__ import annotations

import json
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self

from .._concurrency.loop_resources import loop_resources
from .._queue.options import OnChange, OnError, Options
from .._state.pacing import take_turn
from .._store import Store, control, open_store
from .._values.budget import Budget
from .._values.calls import Middleware
from .._values.errors import ConfigError, RunChanged
from .._values.private_files import DEFAULT_STORE, make_default_folder
from .._values.records import RunSpec
from .engine import Engine, Setup
from .flows import Deps, Flow, Flows
from .handle import RunHandle
from .live import Channels
from .local import LocalEngine
from .relay import Relay


class Runtime:
    """Starts runs of named flows, and takes over those that crashed. Use it with `async with`.

    A flow is an `@agentflow.flow`, a queue whose messages are filled from the inputs, or a plain or async function
    from the inputs to a queue.

    Any number of processes can each have a `Runtime` on one store. With no `store` and no
    `AGENTFLOW_STORE`, it uses `.agentflow/runs.db` in the current folder, as the command line does.

    `max_concurrency`, `on_error`, `on_change` and `budget` hold for every run that it works on, whoever started it,
    unless `start` or `resume` replaced them. A run keeps each cap of its own that is stricter.

    `deps` is a plain or async function of a run's scope. Tools get its value as `ToolContext.deps`. It is called
    whenever a process takes the run up, and its value is never stored.

    Past `max_active_runs` in this process, runs wait in the store, and past `max_queued_runs` there, `start` raises
    `RunBusy`, and sooner for a scope with many of them. A question expires after `question_timeout` seconds. Leaving
    gives runs `drain_timeout` seconds, and the rest stay resumable.

    A run fails, and can be resumed, if its process dies five times with nothing recorded in between, or if the store's
    failure cuts it off three times.
    """

    def __init__(
        self,
        flows: Mapping[str, Flow],
        store: str | os.PathLike[str] | Store | None = None,
        *,
        engine: Engine | None = None,
        max_concurrency: int | None = None,
        on_error: OnError = "raise",
        on_change: OnChange = "raise",
        budget: Budget | None = None,
        middleware: Sequence[Middleware] = (),
        deps: Deps | None = None,
        question_timeout: float | None = None,
        max_active_runs: int = 1000,
        max_queued_runs: int = 10_000,
        drain_timeout: float = 5.0,
    ) -> None:
        if engine is not None and not hasattr(engine, "_serving"):
            raise ConfigError(f"`engine` must be agentflow.temporal.Temporal(...) or None, not {engine!r:.80}.")
        store = os.environ.get("AGENTFLOW_STORE") or None if store is None else store
        self._has_default_store = store is None
        if store is None:
            if engine is not None:
                raise ConfigError("Workers find their runs in a store: pass `store=`, or set AGENTFLOW_STORE.")
            store = DEFAULT_STORE
        store = store if isinstance(store, Store) else Store(store)
        defaults = Options(
            max_concurrency=max_concurrency,
            on_error=on_error,
            on_change=on_change,
            budget=budget,
            middleware=middleware,
        )
        self._setup = Setup(
            Flows(flows, store, defaults, deps),
            store,
            Channels(),
            Relay(),
            None if question_timeout is None else check_seconds("question_timeout", question_timeout),
            _check_count("max_active_runs", max_active_runs, least=1),
            _check_count("max_queued_runs", max_queued_runs, least=0),
            check_seconds("drain_timeout", drain_timeout),
        )
        self._engine: Engine = engine or LocalEngine()
        self._exits: AsyncExitStack | None = None

    @property
    def store(self) -> Store:
        """The store that holds this runtime's runs."""
        return self._setup.store

    async def __aenter__(self) -> Self:
        if self._exits is not None:
            raise ConfigError("This Runtime is already open.")
        self._exits = exits = AsyncExitStack()
        try:
            if self._has_default_store:
                make_default_folder(str(self.store))
            await exits.enter_async_context(loop_resources())
            await exits.enter_async_context(open_store(self.store))
            await exits.enter_async_context(self._setup.relay.opened(self.store))
            exits.enter_context(self._setup.channels.opened())
            await exits.enter_async_context(self._engine._serving(self._setup))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._exits is not None
        try:
            await self._exits.aclose()
        finally:
            self._exits = None

    async def start(
        self,
        flow: str,
        *,
        run_id: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        rows: Sequence[Mapping[str, Any]] | None = None,
        key: str | None = None,
        scope: str | None = None,
        session: str | None = None,
        budget: Budget | None = None,
        max_concurrency: int | None = None,
        on_error: OnError | None = None,
        on_change: OnChange | None = None,
    ) -> RunHandle:
        """Check the run, store it and return while it goes on. An id that exists joins that run, as it is.

        With `rows`, the run is a batch that takes each row as the flow's inputs, and knows it by the column `key`.

        The runs of a session take turns, so a tool that starts a run in its own session must not wait for its result.
        """
        if rows is not None:
            if inputs is not None or session is not None:
                raise ConfigError("A batch takes no `inputs` or `session`: each row has its own inputs and history.")
            inputs, on_error = {"rows": rows, "key": key}, on_error or "continue"
        elif key is not None:
            raise ConfigError("`key` names a column of `rows`, so pass those too.")
        own: dict[str, Any] = {
            "budget": budget,
            "max_concurrency": max_concurrency,
            "on_error": on_error,
            "on_change": on_change,
        }
        return await self._start(
            flow, own, is_batch=rows is not None, run_id=run_id, inputs=inputs, scope=scope, session=session
        )

    async def _start(self, flow: str, own: Mapping[str, Any], run_id: str | None = None, **identity: Any) -> RunHandle:
        self._setup.channels.require_open_here()
        run_id = uuid.uuid4().hex[:16] if run_id is None else run_id
        await take_turn(is_starting=True)
        spec, job = await self._setup.flows.prepare(flow, own, run_id=run_id, **identity)
        self._setup.channels.require_open_here()
        run = RunHandle(self._setup, self._engine, run_id, spec.scope)
        if earlier := await self._engine._start(spec, job):
            _refuse_another(earlier, spec)
            run._was_joined = True
        else:
            run._new_turn_of = spec.session
        return run

    async def get(self, run_id: str, *, scope: str | None = None) -> RunHandle:
        """Any run of the store, whoever started it. Raises `RunNotFound` unless this scope has it."""
        await control.state(self.store, run_id, scope)
        return RunHandle(self._setup, self._engine, run_id, scope)


def _refuse_another(earlier: RunSpec, spec: RunSpec) -> None:
    for field, same in (
        ("flow", earlier.flow == spec.flow),
        # As text, since Python takes True for 1.
        ("inputs", json.dumps(earlier.inputs or {}, sort_keys=True) == json.dumps(spec.inputs, sort_keys=True)),
        ("session", earlier.session == spec.session),
    ):
        if not same:
            raise RunChanged(
                f"Run {spec.run_id!r} exists, and differs in its {field}. Use another run id.", field=field
            )


def check_seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ConfigError(f"`{name}` must be a number of seconds, not {value!r:.80}.")
    return value


def _check_count(name: str, value: int, *, least: int) -> int:
    if type(value) is not int or value < least:
        raise ConfigError(f"`{name}` must be a whole number of at least {least}, not {value!r:.80}.")
    return value
