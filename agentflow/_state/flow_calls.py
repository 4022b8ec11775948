"""The calls that a flow's own code makes, and their rows in its journal."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._replay.journal import HISTORY
from .._values.records import Effect, Record
from .._values.results import ChatId
from .lines import Kind, Position

if TYPE_CHECKING:
    from .run import Run

ROW_NAME = "flow calls"
MOST_UNSAVED = 500


@dataclass(slots=True, eq=False)
class Call:
    """A chat, a step or a bare call such as `generate_reply`."""

    id: ChatId
    request: str
    """A digest of all that it asks."""
    text: str
    """The request for a person to read."""
    is_chat: bool
    shape: str
    """What an edit of its prompt leaves the same."""
    given: list[str] | None = None
    """For a step, digests of the texts and numbers that its function captured, and of those inside other values."""
    wording: str | None = None
    """Under a `Runtime`, that of the flow's code when it was first asked."""
    made_by: Kind = "other"
    position: Position = ()
    """Where its task was. This tells apart tasks that ask the very same thing."""
    asked: int = 0
    ended: int | None = None
    """These two are its moments in the order of all that the flow asked and got."""
    pause: float = 0.0
    """The seconds that the flow's own code took before it asked."""
    cancelled_after: float = 0.0
    """If the flow cancelled it and went on, for how many seconds the flow had run by then."""
    answer: str | None = None
    """A digest of its value."""
    error: dict[str, Any] | None = None
    is_optional: bool = False
    """It followed a cancellation, or a failure that is now tried again, so the flow may no longer come to it."""
    is_stale: bool = False
    """It is a step, and a rerun has changed an answer that came before it, or it cleaned up after an error."""


def calls_in(effects: Iterable[Effect]) -> dict[ChatId, Call]:
    """The calls that a flow's journal holds, in the order of asking."""
    calls: dict[ChatId, Call] = {}
    for row in sorted((row for row in effects if _is_row(row)), key=lambda row: int(row.key)):
        for call_id, change in row.value:
            if change is None:
                del calls[call_id]
            elif isinstance(change, list):
                calls[call_id] = call = Call(call_id, *change)
                call.position = tuple(call.position)
            else:
                for name, value in change.items():
                    setattr(calls[call_id], name, value)
    return {call.id: call for call in sorted(calls.values(), key=lambda call: call.asked)}


def _is_row(effect: Effect) -> bool:
    return effect.kind == HISTORY and effect.name == ROW_NAME and effect.key.isdigit()


class CallLog:
    """Each row lists changes: a new call's fields, new values for some fields, or None for a call that is dropped.

    A change waits for the row of the next new call, since nothing that is stored can depend on it before then.
    """

    def __init__(self, run: Run, chat_id: ChatId, effects: list[Effect]) -> None:
        self.calls = calls_in(effects)
        self._run, self._chat_id = run, chat_id
        self._is_stored = run.log is not None and not run.is_closed
        self._rows = sum(map(_is_row, effects))
        self._clock = max((max(call.asked, call.ended or 0) for call in self.calls.values()), default=0)
        self._unsaved: list[tuple[ChatId, Any]] = []

    def next_moment(self) -> int:
        self._clock += 1
        return self._clock

    def add(self, call: Call, *records: Record) -> None:
        """It commits together with these records."""
        self._clock = call.asked = self._clock + 1
        self.calls[call.id] = call
        about = [call.request, call.text, call.is_chat, call.shape, call.given, call.wording]
        self._unsaved.append((call.id, [*about, call.made_by, call.position, call.asked, None, call.pause]))
        self.save(*records)

    def change(self, call: Call, **values: Any) -> None:
        for name, value in values.items():
            setattr(call, name, value)
        self._unsaved.append((call.id, values))

    def drop(self, call: Call) -> None:
        del self.calls[call.id]
        self._unsaved.append((call.id, None))

    def save(self, *records: Record, only_if_many: bool = False) -> None:
        if only_if_many and len(self._unsaved) < MOST_UNSAVED:
            return
        changes, self._unsaved = self._unsaved, []
        if changes and self._is_stored:
            self._rows += 1
            row = Effect(self._chat_id, str(self._rows), "", None, HISTORY, ROW_NAME, {}, "done", None, changes)
            records = (row, *records)
        self._run.post(*records)


class Outline:
    """Which chats each new chat of a flow follows. It is only for drawing the run's graph."""

    def __init__(self, calls: dict[ChatId, Call]) -> None:
        self._calls = calls
        self._latest: dict[ChatId | None, None] = {}
        """The ended chats that no other has followed yet."""
        self._follows: dict[ChatId, list[Any]] = {}
        self._main_chat: ChatId | None = None

    def chats_before(self, call: Call, beside: Call | None) -> list[ChatId]:
        """The flow's function has most likely waited for all its tasks. A queue's chat starts `beside` its first."""
        position = (beside or call).position
        earlier = self._calls.get(position[0]) if len(position) == 1 else None
        found: list[Any] = []
        if call.made_by == "main" and self._latest:
            found = list(self._latest)
        elif earlier is not None and earlier.is_chat:
            found = [earlier.id]
        elif self._main_chat is not None:
            found = [self._main_chat]
        self._follows[call.id] = found
        return found

    def ended(self, call: Call) -> None:
        if call.made_by == "main":
            self._main_chat, self._latest = call.id, {}
        for earlier in self._follows.pop(call.id, [self._main_chat, call.position[0]]):
            self._latest.pop(earlier, None)
        self._latest[call.id] = None
