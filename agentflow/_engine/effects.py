"""The one door for model calls, tool calls, code runs and human answers: replay, or else run and record."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from .._values.errors import CONTROL_ERRORS, ToolInDoubt
from .._values.records import Charge, Effect, Record
from .._values.usage import Usage
from .journal import Lane, Slot
from .place import Place, Tally, current

_USAGE_FIELDS = [part.name for part in fields(Usage)]


@dataclass(slots=True)
class Step:
    """An effect that is being carried out."""

    key: str
    """The same in every attempt of the run."""
    failures: int = 0
    """How often it ended in an error in earlier attempts."""
    records: list[Record] = field(default_factory=list)
    """These commit together with its result."""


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
    place = current()
    run, journal = place.chat.run, place.chat.journal
    run.raise_if_halted()
    try:
        slot = journal.locate(place.lane, kind, request)
        recorded = slot.recorded
        if recorded is not None and recorded.state == "done":
            return _replay(place, recorded)
        if recorded is not None and recorded.state == "started" and not repeatable:
            raise _in_doubt(recorded)
        writer = _Writer(place, slot, kind, name, arguments)
        if not repeatable:
            writer.post("started")
            await run.flush()
        value = await _carry_out(place, writer, work, can_unwind and place.lane.in_order)
        await run.flush()
    except CONTROL_ERRORS as error:
        run.halt(error)  # so that it holds even if the user's code catches it
        raise
    return value


async def _carry_out(place: Place, writer: _Writer, work: Callable[[Step], Awaitable[Any]], can_unwind: bool) -> Any:
    step, tally = writer.step, Tally(place.tally)
    try:
        with place.moved(lane=Lane(f"{place.lane.path}/{step.key}"), tally=tally, can_unwind=can_unwind):
            value = await work(step)
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, CONTROL_ERRORS):
            writer.post("retry", step.failures + 1)
        else:
            place.chat.run.post(*step.records)
        raise
    writer.post("done", value, tally)
    return value


class _Writer:
    def __init__(self, place: Place, slot: Slot, kind: str, name: str, arguments: str | None) -> None:
        failures = slot.recorded.value if slot.recorded is not None else 0
        self.step = Step(slot.key, failures if isinstance(failures, int) else 0)
        self._place, self._slot, self._kind, self._name, self._arguments = place, slot, kind, name, arguments

    def post(self, state: Literal["started", "retry", "done"], value: Any = None, tally: Tally | None = None) -> None:
        chat, slot, records = self._place.chat, self._slot, self.step.records
        if slot.fields is not None:
            where = (chat.id, slot.key, self._place.lane.path, slot.position)
            inner = _packed(tally) if tally else None
            records.append(Effect(*where, self._kind, self._name, slot.fields, state, self._arguments, value, inner))
        chat.run.post(*records)
        records.clear()


def _packed(tally: Tally) -> dict[str, Any] | None:
    calls = [
        {"agent": agent, **{name: value for name in _USAGE_FIELDS if (value := getattr(usage, name))}}
        for agent, usage in tally.calls
    ]
    parts = {"calls": calls, "answers": list(tally.answers), "truncated": tally.truncated}
    return {name: part for name, part in parts.items() if part} or None


def _replay(place: Place, recorded: Effect) -> Any:
    inner = recorded.inner or {}
    calls = [
        (call["agent"], Usage(**{"model": "", **{name: call[name] for name in _USAGE_FIELDS if name in call}}))
        for call in inner.get("calls", ())
    ]
    place.tally.add(Tally(None, calls, inner.get("answers", []), inner.get("truncated", False)))
    place.chat.run.post(*(Charge(recorded.key, place.chat.id, agent, "replayed", usage) for agent, usage in calls))
    return recorded.value


def _in_doubt(effect: Effect) -> ToolInDoubt:
    return ToolInDoubt(
        f"In chat {effect.chat_id!r}, the {effect.kind} call {effect.name!r} was cut off, and may or may not have "
        f"done its work. Its call id is {effect.key}: give its result or allow a retry with Store.resolve_tool "
        "or `agentflow resume`. A tool that is safe to repeat can be registered with idempotent=True.",
        call_id=effect.key,
        tool=effect.name,
        arguments=effect.arguments or "",
    )
