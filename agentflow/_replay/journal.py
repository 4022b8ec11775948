"""Matching what a chat does now with what was recorded of it.

An effect is known by its lane, a digest of its request, and how often that request came before in the lane.
Counters alone would hand answers to the wrong branches when timing changes.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import marshal
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from .._concurrency.bridge import line_of_work
from .._queue.options import OnChange
from .._values.errors import RunChanged
from .._values.events import BaseEvent, MessageSent
from .._values.messages import as_text
from .._values.records import Effect, RecordedChat
from .._values.results import ChatId, ChatResult
from .errors import RAISED, Failures
from .messages import LoggedMessages

HISTORY = "history"
"""The kind of a record that is found by its key alone, and that a chat need not come to again."""

_SHORT_HISTORY = 8
"""So few messages are hashed sooner than they are copied for a `RunningDigest`."""
_MOST_SETTINGS = 256
_TEXT = frozenset({str})

moments = itertools.count(1)


def _stable(value: object) -> object:
    """JSON for an object in a request. Its repr could hold an address, which changes between processes."""
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, type) and hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if isinstance(value, Enum):
        return value.value
    if (text := as_text(value)) is not None:
        return text
    return getattr(value, "__qualname__", type(value).__qualname__)


_encode = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), default=_stable, skipkeys=True, check_circular=False
).encode


def digest(value: object) -> str:
    """Stored runs depend on this function: any change to it makes them all look changed."""
    try:
        text = _encode(value)
    except TypeError:  # keys of several types cannot be sorted until they are text
        text = _encode(json.loads(json.dumps(value, default=_stable, skipkeys=True)))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


_setting_digests: dict[bytes, str] = {}


def _digest_of_setting(value: Any) -> str:
    """An agent's model, tools and parameters are the same in call after call, and marshal is quick to show that."""
    try:
        exact = marshal.dumps(value, 2)  # In later versions, the bytes depend on reference counts.
    except ValueError:
        return digest(value)
    found = _setting_digests.get(exact)
    if found is None:
        if len(_setting_digests) >= _MOST_SETTINGS:
            _setting_digests.clear()
        found = _setting_digests[exact] = digest(value)
    return found


class RunningDigest:
    """The `digest` of a list of messages that mostly grows at its end. Only the new messages are encoded.

    Without it, each call of a long chat would encode and hash the whole history again.
    """

    __slots__ = ("_latest",)

    def __init__(self) -> None:
        self._latest: tuple[list[Any], Any] = ([], None)
        """Copies of the messages so far, since callbacks may edit them, and their hash without the closing bracket."""

    def of(self, messages: list[Any]) -> str:
        known, hashed = self._latest
        try:
            if not known or known != messages[: len(known)]:
                known, hashed = [], hashlib.sha256()
            added = messages[len(known) :]
            text = _encode(added)[:-1]
        except (TypeError, ValueError):  # A message has keys of several types, or an array that cannot be compared.
            return digest(messages)
        hashed = hashed.copy()
        if not known:
            hashed.update(text.encode())
        elif added:
            hashed.update(f",{text[1:]}".encode())
        self._latest = (known + [_comparable(message) for message in added], hashed.copy())
        hashed.update(b"]")
        return str(hashed.hexdigest()[:16])


def _comparable(value: Any) -> Any:
    """A copy that equals a value only if both have the same JSON."""
    if type(value) is dict and _TEXT.issuperset(map(type, value)):
        return {key: item if type(item) is str else _comparable(item) for key, item in value.items()}
    if type(value) is list:
        return [_comparable(item) for item in value]
    if value is None or type(value) is str:
        return value
    return _Encoded(_encode(value))


@dataclass(slots=True, eq=False)
class _Encoded:
    """Stands for a value whose `==` is not enough: 1 equals True, and an object may have changed inside."""

    text: str

    def __eq__(self, other: object) -> bool:
        return _encode(other) == self.text


class Lane:
    """A stretch of a chat whose effects come one after another: a nested chat, or one tool call."""

    __slots__ = ("_count", "_histories", "_line", "_seen", "is_main", "latest", "made_at", "path")

    def __init__(self, path: str = "", *, is_main: bool = False) -> None:
        self.path, self.made_at = path, next(moments)
        self.is_main = is_main
        """It is that of the entry's own conversation, beside which no other runs."""
        self.latest: Slot | None = None
        """That of its latest effect, in a stored run."""
        self._line = line_of_work()
        self._count = 0
        self._seen: dict[str, int] = {}
        self._histories: dict[str, RunningDigest] = {}

    @property
    def in_order(self) -> bool:
        """False in a task that the user's code started, whose effects may come in any order."""
        return line_of_work() is self._line

    def next_position(self) -> int | None:
        if not self.in_order:
            return None
        self._count += 1
        return self._count

    def digests(self, kind: str, request: Mapping[str, Any]) -> dict[str, str]:
        """The digest of each part of a request."""
        fields = {}
        for name, part in request.items():
            if kind != "model":
                fields[name] = digest(part)
            elif name != "messages":
                fields[name] = _digest_of_setting(part)
            elif type(part) is not list or len(part) <= _SHORT_HISTORY:
                fields[name] = digest(part)
            elif running := self._histories.get(request["agent"]):
                fields[name] = running.of(part)
            else:  # A session's turn may make only this call, so copies for the next one wait until that comes.
                fields[name], self._histories[request["agent"]] = digest(part), RunningDigest()
        return fields

    def times_seen(self, label: str) -> int:
        return self._seen.get(label, 0)

    def occurrence(self, label: str) -> int:
        count = self._seen[label] = self._seen.get(label, 0) + 1
        return count

    def branch(self, label: str, detail: object) -> str:
        """The path of a new lane inside this one. Out of order, only `detail` can tell branches apart."""
        if not self.in_order:
            label += f"~{digest(detail)}"
        return f"{self.path}/{label}{self.occurrence(label)}"


@dataclass(slots=True)
class Slot:
    """An effect's place in the journal."""

    key: str
    position: int | None = None
    fields: dict[str, str] | None = None
    recorded: Effect | None = None


class KeepRecorded(BaseException):
    """A finished chat has gone where its record does not, and `on_change` says to keep the record."""


class Journal:
    """The record of one entry, with its nested chats. With no `recorded`, the run is not stored."""

    def __init__(
        self,
        chat_id: ChatId,
        recorded: RecordedChat | None = None,
        on_change: OnChange = "raise",
        *,
        is_hosted: bool = False,
    ) -> None:
        self.chat_id = chat_id
        self.is_stored = recorded is not None
        self.earlier: ChatResult | None = recorded.result if recorded else None
        self.fresh_failure = recorded.fresh_failure if recorded else None
        self.histories = recorded.histories if recorded else None
        self.has_effects = bool(recorded and any(effect.kind != HISTORY for effect in recorded.effects))
        has_failed = self.earlier is not None and self.earlier.status == "failed"
        self.outlives_prompts = is_hosted and on_change == "raise" and not has_failed
        """A deploy may edit prompts while the chat waits. What it has said and heard so far then stands."""
        self.has_lost_history = bool(recorded and recorded.has_lost_history)
        """A turn was deleted from its session, so its requests can no longer be those of its record."""
        self._on_change = "keep" if self.has_lost_history and on_change == "raise" else on_change
        self._unused = {effect.key: effect for effect in recorded.effects} if recorded else {}
        self._by_position = {
            (e.lane, e.position): e for e in self._unused.values() if e.state != "retry" or e.kind == "human"
        }
        self._replayed: set[str] = set()
        self._has_said_more = False
        self.failures = Failures()
        self.readings = 0
        """How many texts the chat has met that the first release read in another way."""
        self.first_new_reading: int | None = None
        self.had_other_tools = False
        """The first release described the tools of the next model call in another way."""
        self._logged: LoggedMessages | None = None
        if recorded and recorded.messages:
            self._logged = LoggedMessages(recorded, _message_key, is_rerun=on_change == "rerun")

    @property
    def is_final(self) -> bool:
        """The chat was done before, and stays as it was."""
        return self.earlier is not None and self.earlier.status == "done" and self._on_change != "rerun"

    @property
    def has_ended(self) -> bool:
        """It is final, or its `when` has skipped it."""
        was_skipped = self.earlier is not None and self.earlier.stop_reason == "when"
        return self.is_final or (was_skipped and self._on_change != "rerun")

    def locate(self, lane: Lane, kind: str, request: Mapping[str, Any]) -> Slot:
        if not self.is_stored:
            return Slot(f"{next(_unstored):x}")
        fields = lane.digests(kind, request)
        label = kind + "".join(fields.values())
        slot = Slot(digest([self.chat_id, lane.path, label, lane.occurrence(label)]), lane.next_position(), fields)
        slot.recorded = self._unused.pop(slot.key, None) or self._after_a_change(lane, kind, slot, request)
        lane.latest = slot
        if slot.recorded is not None:
            slot.key = slot.recorded.key
            if self._on_change == "rerun" and RAISED in (slot.recorded.inner or ()):
                slot.recorded = replace(slot.recorded, state="retry")
            elif slot.recorded.state == "done":
                self._replayed.add(slot.key)
                if self._logged is not None:
                    self._logged.replay(slot.key)
            elif slot.recorded.state == "retry":
                self._forget_order_after(lane)
        return slot

    def has_next(self, lane: Lane, kind: str, request: Mapping[str, Any]) -> bool:
        """Whether `locate` would find this very request done or begun."""
        if not self._unused:
            return False
        label = kind + "".join(map(digest, request.values()))
        recorded = self.recorded(digest([self.chat_id, lane.path, label, lane.times_seen(label) + 1]))
        return recorded is not None and recorded.state != "retry"

    def _forget_order_after(self, lane: Lane) -> None:
        """What followed a failure was its handler's work, which the chat need not repeat once the call succeeds."""
        own = f"{lane.path}/"
        for path, position in list(self._by_position):
            if own.startswith(f"{path}/") or path.startswith(own):
                del self._by_position[path, position]

    def reject(self, error: Exception, lane: Lane, agent: str, calls: list[Slot | None]) -> None:
        """The answers to these model calls are of no use. If the error fails the chat, a resume asks again."""
        for slot in filter(None, calls):
            where = (self.chat_id, slot.key, lane.path, slot.position)
            self.failures.add(error, Effect(*where, "model", agent, slot.fields or {}, "retry"), None)

    def recorded(self, key: str) -> Effect | None:
        return self._unused.get(key)

    def _after_a_change(self, lane: Lane, kind: str, slot: Slot, request: Mapping[str, Any]) -> Effect | None:
        if self._on_change == "rerun":
            return None
        other = None if slot.position is None else self._by_position.get((lane.path, slot.position))
        if other is not None and other.key in self._unused:
            if self._on_change == "raise" and not self._is_edited_prompt(other, kind, slot):
                field = _differing_field(other, kind, slot.fields or {})
                if field != "tools" or not self.had_other_tools:
                    raise self.changed(field, self._hint(other.name) if field == "messages" else "")
            if other.kind == kind and not _is_about_approval(request):
                return self._unused.pop(other.key)
        if self.is_final:
            raise self.departure(f"number of {kind} calls")
        return None

    def _is_edited_prompt(self, recorded: Effect, kind: str, slot: Slot) -> bool:
        """The same agent's model is asked at the same point of the same conversation."""
        if not self.outlives_prompts or self._has_said_more or not kind == recorded.kind == "model":
            return False
        return recorded.fields.get("agent") == (slot.fields or {}).get("agent")

    def _hint(self, agent: str) -> str:
        """One digest covers all of a request's messages, but the chat's own can be ruled in or out."""
        if self._has_said_more:
            return "The chat has sent a message that is not in the record. "
        return (
            f"The chat has sent the same messages so far, so look at the system message of {agent!r}, its hooks and "
            "any prompt for a summary or a speaker. An earlier run in this process may have changed the agent. "
        )

    def announce(self, event: MessageSent, lane: Lane) -> list[BaseEvent] | None:
        """The events to post for a message that is sent. None if an earlier attempt has posted it."""
        logged = self._logged
        if logged is not None and logged.has(event, is_main=lane.is_main):
            return None
        self._has_said_more = True
        if self.is_final:
            return None
        if logged is None:
            return [event]
        logged.add(event)
        # The next call may show a change that is refused, and that must leave the log as it was.
        return [] if logged.is_changed and self._on_change == "raise" else logged.take_due()

    def runs_side_by_side(self, path: str) -> None:
        """The chats of the nested queue at this path do not wait for each other."""
        if self._logged is not None:
            self._logged.side_by_side.add(path)

    @property
    def holds_back_a_change(self) -> bool:
        return self._logged is not None and self._logged.is_changed

    def held_back(self) -> list[BaseEvent]:
        """The events to post before the chat does anything new."""
        return [] if self._logged is None or self.is_final else self._logged.take_due()

    def went_beyond_the_record(self, lane: Lane) -> list[BaseEvent]:
        """The events to store with a new effect."""
        if self._logged is not None and lane.in_order:
            self._logged.go_beyond(lane.path)
        return self.held_back()

    def ended(self, result: ChatResult) -> list[BaseEvent]:
        """The events to store with the chat's result. An unchanged chat that failed may yet come to the rest."""
        if self._logged is not None and (result.error is None or self._on_change == "rerun"):
            self._logged.end()
        return self.held_back()

    def unreached(self) -> list[Effect]:
        """Recorded effects that this attempt did not come to, other than those inside replayed ones."""
        return [e for e in self._unused.values() if e.kind != HISTORY and self._replayed.isdisjoint(e.lane.split("/"))]

    def has_more_to_replay(self) -> bool:
        return any(effect.state != "retry" or effect.kind == "human" for effect in self.unreached())

    def departure(self, field: str) -> BaseException:
        """What to raise when a chat that has ended would now go another way."""
        return KeepRecorded() if self._on_change == "keep" else self.changed(field)

    def changed(self, field: str, hint: str = "") -> RunChanged:
        return RunChanged(
            f"Chat {self.chat_id!r} differs from its record in its {field}. {hint}Use another run id, or pass "
            "on_change='rerun' to pay for what changed, or on_change='keep' to use the recorded answers. "
            "Wrap a callback's clock, random numbers or reads in agentflow.step.",
            chat_id=self.chat_id,
            field=field,
        )


_unstored = itertools.count(1)


def _is_about_approval(request: Mapping[str, Any]) -> bool:
    """What was decided for one call never stands for another, even if `on_change` keeps the record."""
    question = request.get("question")
    return "approval" in request or (isinstance(question, dict) and question.get("kind") == "approval")


def _message_key(event: MessageSent) -> str:
    message = event.message
    return digest([event.sender, event.recipient, event.depth, message.get("content"), message.get("tool_calls")])


def _differing_field(recorded: Effect, kind: str, fields: Mapping[str, str]) -> str:
    if recorded.kind != kind:
        return f"next step (a {kind} call, where a {recorded.kind} call was recorded)"
    names = [name for name in {**fields, **recorded.fields} if fields.get(name) != recorded.fields.get(name)]
    return " and ".join(names) or "order of calls"
