"""Taking a run in a store, on either engine: as a new one, or where an earlier attempt left it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import anyio

from .._console import Console
from .._queue.graph import Mode
from .._queue.options import Options
from .._queue.plan import Plan
from .._replay.errors import described
from .._state.budget import Account
from .._state.history import Private
from .._state.run import Host, Run
from .._state.user_values import fingerprint
from .._values.budget import Budget
from .._values.errors import AgentflowError, ConfigError, RunBusy, RunCancelled, RunChanged
from .._values.events import BaseEvent, RunResumed, RunStarted
from .._values.records import BATCHES_ID, PlannedChat, RecordedChat, RunLog, RunSpec

if TYPE_CHECKING:
    from .._store import Store

READER_PATIENCE = 10.0
_KINDS = {"chain": "a queue", "graph": "a queue", "flow": "a flow", "batch": "a batch"}

logger = logging.getLogger("agentflow")


async def claim(
    stack: AsyncExitStack, where: Any, run: Run, plan: Plan, replan: Callable[[Mode], Plan], source: str | None
) -> Plan:
    """Attach the run to its log, and return the plan in the mode that the run is stored with."""
    from .._store import open_store
    from .._store.reuse import Reuse

    store = await stack.enter_async_context(open_store(where))
    if run.options.reuse is not None:
        run.reuse = await Reuse.open(store, run.options.reuse, run.id, run.scope)
    spec = spec_of(run, plan, source)
    if spec.inputs is not None and run.host is None:  # A Runtime's run always gets its stored inputs.
        run.inputs_fingerprint = fingerprint(spec.inputs)
    log = (run.host and run.host.log) or await _claimed(store, spec, unattended=run.host is not None)
    return await _begin(run, log, plan, spec, replan, run.post)


async def hand_over(store: Store, options: Options, plan: Plan, spec: RunSpec, engine: str) -> None:
    """Begin an attempt, and leave its chats for that engine's workers to claim. Raises `RunBusy` if none is due."""
    from .._store import claim_run

    run = Run(options, Console(), Host(spec.flow or "", lambda _: None))
    log = await claim_run(store, spec, unattended=True, engine=engine)
    # Tracers are not told of the start, since the run may end in another process.
    await _begin(run, log, plan, spec, lambda _: plan, log.post)
    await log.release(None)


async def give_up(store: Store, spec: RunSpec, error: BaseException, engine: str) -> None:
    """End a run that cannot be taken up, which would otherwise be tried for ever. It can still be resumed."""
    from .._store import claim_run

    with suppress(RunBusy), anyio.CancelScope(shield=True):
        log = await claim_run(store, spec, unattended=True, engine=engine)
        await log.release("failed", described(error))
        logger.error("Run %r cannot go on.", spec.run_id, exc_info=error)


async def _begin(
    run: Run, log: RunLog, plan: Plan, spec: RunSpec, replan: Callable[[Mode], Plan], post: Callable[[BaseEvent], None]
) -> Plan:
    run.attach(log)
    try:
        # A turn that a tool of this very session starts would wait for ever.
        if (run.scope, run.options.session) not in run.outer_sessions:
            await log.wait_for_turn()
        if log.earlier is not None:
            if run.host is None:  # A Runtime has worked out the run's caps already.
                _refuse_to_lose_middleware(run, log, log.earlier)
                _keep_stored_caps(run, log.earlier)
                await _keep_batch_api(run, log, log.earlier)
                spec = replace(spec, options=run.options.stored())
            was = _KINDS[log.earlier.mode]
            if was != _KINDS[plan.graph.mode]:
                raise RunChanged(f"Run {run.id!r} is a run of {was}. Use another run id.", field="flow")
            if log.earlier.mode != plan.graph.mode:
                plan = replan(log.earlier.mode)
                spec = spec_of(run, plan, spec.source)
            await _take_up(run, log, log.earlier, spec)
        if run.options.session is not None:
            run.beginning = Private(await log.session())
        if not run.is_closed:
            started = RunStarted(run_id=run.id, chats=len(plan.entries))
            if log.last_seq and run.feed is not None:
                run.feed.put(started)  # this caller has not heard the first attempt's
            post(RunResumed() if log.last_seq else started)
    except BaseException as error:
        is_cancelled = not isinstance(error, Exception) and run.is_new and run.host is None
        is_cancelled |= isinstance(error, RunCancelled)
        with anyio.CancelScope(shield=True), suppress(AgentflowError):
            await log.release("cancelled" if is_cancelled else None)
        raise
    return plan


def _refuse_to_lose_middleware(run: Run, log: RunLog, earlier: RunSpec) -> None:
    """A store cannot hold it, and it may be what keeps private text out of the requests."""
    is_lost = earlier.options.get("has_middleware") and not run.options.middleware
    has_work_left = log.earlier_status != "done" or earlier.mode == "batch"
    if is_lost and has_work_left and run.options.on_change == "raise":
        raise RunChanged(
            f"Run {run.id!r} began with `middleware`. Pass it again, or pass on_change='keep' to go on without it.",
            field="middleware",
        )


def _keep_stored_caps(run: Run, earlier: RunSpec) -> None:
    """A call that resumes a run changes only the caps that its budget names."""
    stored = earlier.options.get("budget")
    if not stored:
        return
    given = run.options.stored()["budget"] or {}
    budget = Budget(**stored | {name: cap for name, cap in given.items() if cap is not None})
    run.options = replace(run.options, budget=budget)
    run.account = Account(budget)
    run.is_guarded = True


async def _keep_batch_api(run: Run, log: RunLog, earlier: RunSpec) -> None:
    """Direct calls would pay again for the requests that are in a batch."""
    if not earlier.options.get("batch_api") or run.options.batch_api:
        return
    if run.options.batch_api is None:
        run.options = replace(run.options, batch_api=True)
    elif log.earlier_status != "done" and (await log.recorded(BATCHES_ID)).effects:
        raise ConfigError(f"Run {run.id!r} has requests in a batch, so resume it with batch_api=True to collect them.")


async def _claimed(store: Store, spec: RunSpec, *, unattended: bool) -> RunLog:
    """Callers who only read a done run back take turns."""
    from .._store import claim_run, control

    deadline = anyio.current_time() + READER_PATIENCE
    while True:
        try:
            with anyio.CancelScope(shield=True):
                return await claim_run(store, spec, unattended=unattended)
        except RunBusy:
            is_late = anyio.current_time() > deadline
            if unattended or is_late or await control.status(store, spec.run_id, spec.scope) != "done":
                raise
        await anyio.sleep(0.02)


def spec_of(run: Run, plan: Plan, source: str | None = None) -> RunSpec:
    return spec_for(run.id, run.scope, run.options, plan, flow=run.host.flow if run.host else None, source=source)


def spec_for(
    run_id: str, scope: str | None, options: Options, plan: Plan, *, flow: str | None, source: str | None = None
) -> RunSpec:
    inputs = None if options.inputs is None else dict(options.inputs)
    function = None if flow or source else plan.function_name
    mode, stored = plan.graph.mode, options.stored()
    return RunSpec(run_id, scope, mode, plan.outline(), inputs, options.session, flow, source, stored, function)


async def _take_up(run: Run, log: RunLog, earlier: RunSpec, spec: RunSpec) -> None:
    if earlier.session != spec.session:
        raise RunChanged(f"Run {run.id!r} belongs to another session. Use another run id.", field="session")
    planned = {chat.chat_id: chat for chat in spec.chats}
    on_change = run.options.on_change
    for chat in earlier.chats if on_change == "raise" else ():
        now = planned.get(chat.chat_id)
        if (field := _differing_field(chat, now)) and await log.recorded(chat.chat_id) != RecordedChat():
            what = "which is not in this queue" if now is None else f"with another {field}"
            raise RunChanged(
                f"Run {run.id!r} has a chat {chat.chat_id!r}, {what}. "
                "Use another run id, or pass on_change='rerun' or 'keep'.",
                chat_id=chat.chat_id,
                field=field,
            )
    adds_chats = bool(planned.keys() - {chat.chat_id for chat in earlier.chats})
    adds_chats |= spec.mode == "batch"  # Each row finds out for itself whether it was done.
    run.is_closed = log.earlier_status == "done" and on_change != "rerun" and not adds_chats
    if not run.is_closed:
        spec = replace(spec, flow=spec.flow or earlier.flow, source=spec.source or earlier.source)
        if on_change != "rerun":
            if spec.mode == "flow" and run.host is None:
                run.resumed_spec = spec
            spec = replace(spec, inputs=earlier.inputs)
        await log.begin(spec)


def _differing_field(stored: PlannedChat, now: PlannedChat | None) -> str | None:
    if now is None:
        return "chat_id"
    return next((side for side in ("sender", "recipient") if getattr(stored, side) != getattr(now, side)), None)
