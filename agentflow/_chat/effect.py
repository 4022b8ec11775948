"""The one door for model calls, tool calls, code runs, steps and human answers: replay, or else run and record."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import anyio

from .._replay.errors import OVER_BUDGET, RAISED, as_caught, as_retry, in_doubt, raise_again
from .._replay.journal import Lane, Slot, moments
from .._state.context import ChatContext, current
from .._state.threads import watch_threads
from .._values.errors import CONTROL_ERRORS, BudgetExceeded, RunChanged
from .._values.records import USERS_CODE, Charge, Effect, Record
from .._values.secrets import scrub_error
from .._values.usage import Tally, Usage
from .changes import UNSTORED, Traces, restore
from .state import StateWatch, check_state

_USAGE_FIELDS = [part.name for part in fields(Usage)]
_NOTHING = nullcontext()
_State = Literal["started", "retry", "done"]


@dataclass(slots=True)
class Step:
    """An effect that is being carried out."""

    key: str
    """The same in every attempt of the run."""
    failures: int = 0
    """How often it ended in an error in earlier attempts."""
    records: list[Record] = field(default_factory=list)
    """These commit together with its result."""
    keep_place: Callable[[], None] = lambda: None
    """Record the request before there is a result, so that a replay notices if it then asks something else."""
    has_acted: bool = False
    """The work itself is done, so an error from here on is no reason to do it again."""


async def perform(
    kind: str,
    name: str,
    request: Mapping[str, Any],
    work: Callable[[Step], Awaitable[Any]],
    *,
    repeatable: bool = True,
    arguments: str | None = None,
    can_unwind: bool = True,
) -> Any:
    """The JSON value of `work`: recorded, or new and durable.

    `request` holds, by name, all that decides the value. Work that is not `repeatable` commits its intent
    first, so that a resumed run knows when it was cut off.
    """
    context = current()
    run, journal = context.chat.run, context.chat.journal
    try:
        run.raise_if_halted()
        if run.is_winding_down and context.can_unwind:  # A tool at work may need calls of its own to finish.
            await run.wait_to_be_cancelled()
        check_state(context.chat)
        slot = journal.locate(context.lane, kind, request)
        recorded = slot.recorded
        if recorded is not None and recorded.state == "done" and not _must_run_again(context, recorded, repeatable):
            return await _replay(context, recorded)
        if recorded is not None and recorded.state == "started" and not repeatable:
            raise in_doubt(recorded)
        if not repeatable and run.host is not None and run.host.draining and context.can_unwind:
            await anyio.sleep_forever()
        if run.is_guarded and kind in USERS_CODE:
            watch_threads()
        if caught := journal.failures.going_on(context.lane.path, context.lane.made_at):
            run.post(*caught)
        if held_back := journal.held_back():
            run.post(*held_back)
        if recorded is None and run.reuse is not None and (reused := await _reused(context, slot, kind)):
            return await _replay(context, reused, "cached")
        recorder = _Recorder(context, slot, kind, name, arguments)
        commits_intent = journal.is_stored and not repeatable
        with run.tool_in_flight() if commits_intent else _NOTHING:
            if commits_intent:
                recorder.post("started")
                await run.flush()
            try:
                with recorder.inner_context(can_unwind), recorder.watching():
                    value = await work(recorder.step)
                recorder.check()
            except BaseException as error:
                recorder.failed(error)
                if commits_intent and isinstance(error, BudgetExceeded):
                    recorder.stopped_by_budget()
                raise
            recorder.done(value)
        await run.flush()
        if journal.is_stored:
            context.chat.turns_since_waiting = 0
    except CONTROL_ERRORS as error:
        run.halt(error)  # It then holds even if the user's code catches it.
        context.tally.add(Tally(halted=True))
        raise
    return value


async def _reused(context: ChatContext, slot: Slot, kind: str) -> Effect | None:
    """Another run's answer to the same request. It is copied, so that this run does not depend on that one."""
    run, journal = context.chat.run, context.chat.journal
    assert run.reuse is not None
    found = await run.reuse.take(slot.key, kind, slot.fields or {})
    inner = dict(found.inner or {}) if found else {}
    if found is None or RAISED in inner or UNSTORED in inner:
        return None
    inner["calls"] = [call | {"cached": True} for call in inner.get("calls", ())]
    where: dict[str, Any] = {"chat_id": journal.chat_id, "lane": context.lane.path, "position": slot.position}
    copy = replace(found, key=slot.key, inner=inner, **where)
    run.post(*journal.went_beyond_the_record(context.lane), copy)
    return copy


def _must_run_again(context: ChatContext, recorded: Effect, repeatable: bool) -> bool:
    """Without its change to the agents, the rest of the chat would silently go another way."""
    changed = (recorded.inner or {}).get(UNSTORED)
    run = context.chat.run
    if changed is None or run.is_closed or run.options.on_change == "keep":
        return False
    if repeatable:
        return True
    raise RunChanged(
        f"In chat {context.chat.id!r}, the {recorded.kind} {recorded.name!r} changed an agent's {changed}, "
        "which a store cannot hold. Make it idempotent, so that it runs again, or pass on_change='keep' to go on "
        "without the change.",
        chat_id=context.chat.id,
        field=changed,
    )


class _Recorder:
    """Writes the records of one effect that is being carried out."""

    def __init__(self, context: ChatContext, slot: Slot, kind: str, name: str, arguments: str | None) -> None:
        failures = 0
        if slot.recorded is not None and isinstance(slot.recorded.value, int):
            failures = slot.recorded.value
        self.step = Step(slot.key, failures)
        if kind == "human":
            self.step.keep_place = lambda: self.post("retry", failures)
        self._context, self._slot = context, slot
        self._kind, self._name, self._arguments = kind, name, arguments
        self._tally = Tally(context.tally)
        self._in_order = context.lane.in_order
        self._began = time.monotonic()
        self._is_stored = slot.fields is not None
        self._traces: Traces | None = None
        self._state: StateWatch | None = None
        # Beside a task of the user's the chat itself may go on, and its messages are not that task's doing.
        if self._is_stored and kind in USERS_CODE and self._in_order:
            self._traces = Traces(context.chat)
        if self._is_stored and (kind in USERS_CODE or self._in_order):
            self._state = StateWatch(context.chat)

    def inner_context(self, can_unwind: bool) -> ChatContext:
        """The effects inside this one get a lane of their own, so a replay can pass over them all."""
        lane = Lane(f"{self._context.lane.path}/{self.step.key}")
        return self._context.moved(lane=lane, tally=self._tally, can_unwind=can_unwind and self._in_order)

    def watching(self) -> AbstractContextManager[None]:
        return _NOTHING if self._traces is None else self._traces.watching()

    def check(self) -> None:
        """Raise if the work has returned, but its result must not stand."""
        if self._tally.halted:  # A tool has swallowed a control error.
            self._context.chat.run.raise_if_halted()
        self.step.has_acted = True
        check_state(self._context.chat)

    def done(self, value: Any) -> None:
        self.step.records += self._context.chat.journal.went_beyond_the_record(self._context.lane)
        self.post("done", value)

    def post(self, state: _State, value: Any = None) -> None:
        records = self.step.records
        if self._is_stored:
            inner = self._inner() if state == "done" else None
            records.append(self._effect(state, value, inner))
        self._context.chat.run.post(*records)
        records.clear()

    def failed(self, error: BaseException) -> None:
        scrub_error(error)  # Whoever catches it then reads the same text as in a replay.
        chat = self._context.chat
        is_cancelled = isinstance(error, asyncio.CancelledError)
        is_error = isinstance(error, Exception) and not isinstance(error, CONTROL_ERRORS) and not self._tally.halted
        if is_error and not self.step.has_acted:
            self.post("retry", self.step.failures + 1)
        else:
            chat.run.post(*self.step.records)
        if self._is_stored and (is_error or is_cancelled):
            retry = self._effect("retry", self.step.failures + 1, None)
            caught = as_caught(retry, error, self._inner(), time.monotonic() - self._began)
            uncaught = as_retry(retry, may_have_acted=is_cancelled or self.step.has_acted)
            chat.journal.failures.add(error, uncaught, caught, next(moments))

    def stopped_by_budget(self) -> None:
        """It stays in doubt, since a retry would repeat whatever it did first. The resumed run can say why."""
        self._context.chat.run.post(self._effect("started", None, {OVER_BUDGET: True}))

    def _effect(self, state: _State, value: Any, inner: dict[str, Any] | None) -> Effect:
        slot = self._slot
        where = (self._context.chat.id, slot.key, self._context.lane.path, slot.position)
        return Effect(*where, self._kind, self._name, slot.fields or {}, state, self._arguments, value, inner)

    def _inner(self) -> dict[str, Any] | None:
        """What happened inside the effect, for a replay that does not run it."""
        tally = self._tally
        calls = [
            {"agent": agent, **{name: value for name in _USAGE_FIELDS if (value := getattr(usage, name))}}
            for agent, usage in tally.calls
        ]
        parts: dict[str, Any] = {"calls": calls, "answers": list(tally.answers), "truncated": tally.truncated}
        if self._traces is not None:
            parts |= self._traces.left()
        if self._state is not None:
            parts["state"] = self._state.change()
        return {name: part for name, part in parts.items() if part} or None


async def _replay(
    context: ChatContext, recorded: Effect, charged_as: Literal["replayed", "cached"] = "replayed"
) -> Any:
    inner = recorded.inner or {}
    calls = [
        (call["agent"], Usage(**{"model": "", **{name: call[name] for name in _USAGE_FIELDS if name in call}}))
        for call in inner.get("calls", ())
    ]
    context.tally.add(Tally(None, calls, inner.get("answers", []), inner.get("truncated", False)))
    run = context.chat.run
    if run.host is None:  # A Runtime replays a chat for every answer, and the ledger would grow with their square.
        run.post(*(Charge(recorded.key, context.chat.id, agent, charged_as, usage) for agent, usage in calls))
    restore(context.chat, inner)
    if RAISED in inner:
        await raise_again(recorded, context.chat.journal.failures)
    return recorded.value
