"""Taking a run in a store: as a new one, or where an earlier attempt left it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

import anyio

from .._values.errors import AgentflowError, RunChanged
from .._values.events import RunResumed, RunStarted
from .._values.records import RunLog, RunSpec
from .graph import Mode
from .memory import Private
from .options import Options
from .plan import Plan
from .run import Run


async def claim(
    stack: AsyncExitStack, where: Any, run: Run, plan: Plan, replan: Callable[[Mode], Plan], source: str | None
) -> Plan:
    """Attach the run to its log, and return the plan in the mode that the run is stored with."""
    from .._services.store import claim_run, open_store

    store = await stack.enter_async_context(open_store(where))
    spec = spec_of(run, plan, source)
    with anyio.CancelScope(shield=True):
        log = await claim_run(store, spec, unattended=run.host is not None)
    run.attach(log)
    try:
        if log.earlier is not None:
            if log.earlier.mode != plan.graph.mode:
                plan = replan(log.earlier.mode)
            await _take_up(run, log, log.earlier, spec_of(run, plan, source))
        if run.options.session is not None:
            run.beginning = Private(await log.session())
        if not run.is_closed:
            run.post(RunResumed() if log.last_seq else RunStarted(chats=len(plan.entries)))
    except BaseException:
        with anyio.CancelScope(shield=True), suppress(AgentflowError):
            await log.release(None)
        raise
    return plan


def spec_of(run: Run, plan: Plan, source: str | None = None) -> RunSpec:
    return spec_for(run.id, run.scope, run.options, plan, flow=run.host.flow if run.host else None, source=source)


def spec_for(
    run_id: str, scope: str | None, options: Options, plan: Plan, *, flow: str | None, source: str | None = None
) -> RunSpec:
    inputs = None if options.inputs is None else dict(options.inputs)
    return RunSpec(
        run_id, scope, plan.graph.mode, plan.outline(), inputs, options.session, flow, source, options.stored()
    )


async def _take_up(run: Run, log: RunLog, earlier: RunSpec, spec: RunSpec) -> None:
    if earlier.session != spec.session:
        raise RunChanged(f"Run {run.id!r} belongs to another session. Use another run id.", field="session")
    planned = {chat.chat_id for chat in spec.chats}
    missing = [chat.chat_id for chat in earlier.chats if chat.chat_id not in planned]
    on_change = run.options.on_change
    if missing and on_change == "raise":
        raise RunChanged(
            f"Run {run.id!r} has a chat {missing[0]!r}, which is not in this queue. "
            "Use another run id, or pass on_change='rerun' or 'keep'.",
            chat_id=missing[0],
            field="chat_id",
        )
    adds_chats = len(planned) > len(earlier.chats) - len(missing)
    run.is_closed = log.earlier_status == "done" and on_change != "rerun" and not adds_chats
    if not run.is_closed:
        inputs = spec.inputs if on_change == "rerun" else earlier.inputs
        await log.begin(
            replace(spec, inputs=inputs, flow=spec.flow or earlier.flow, source=spec.source or earlier.source)
        )
