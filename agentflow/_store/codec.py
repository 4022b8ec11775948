"""Turning any value into text that both databases accept, and back."""

from __future__ import annotations

import dataclasses
import enum
import json
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import from_json, to_json

from .._values.events import BaseEvent, Event
from .._values.messages import as_text, is_flat
from .._values.results import ChatId

DEEPEST = 100
_IN_COLUMNS = ("type", "seq", "run_id", "chat_id")
_FLAT_EVENTS = ("cost", "chat_started", "chat_ended", "graph_changed")


def _stand_in(value: Any) -> Any:
    """What is stored for an object that JSON lacks. Never its repr, which could hold a key."""
    if isinstance(value, BaseModel):
        try:
            return value.model_dump(mode="json", by_alias=True)
        except Exception:
            return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return as_text(value) or _mark(value)


def _mark(value: object) -> str:
    return f"<{type(value).__name__}>"


_readable = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_stand_in).encode
loads = json.loads


def dumps(value: Any) -> str:
    """JSON for any value at all."""
    try:
        text = _readable(value)
    except Exception:
        text = _readable(_tamed(value, (), {}))
    return text if text.isascii() else plain(text)


def dumps_plain(value: Any) -> str:
    """Several times as fast, for JSON's own types alone: for others, pydantic would not keep to `_stand_in`."""
    try:
        return to_json(value).decode()
    except ValueError:  # half of a surrogate pair
        return dumps(value)


def loads_long(text: str) -> Any:
    """Twice as fast on a long text."""
    try:
        return from_json(text)
    except ValueError:  # half of a surrogate pair
        return loads(text)


def _tamed(value: Any, parents: tuple[Any, ...], cyclic: dict[int, Any]) -> Any:
    """A copy without cycles, great depth, odd keys or objects that fail."""
    for depth, parent in enumerate(parents):
        if parent is value:
            # Each is copied once, or a dense web would be walked along every path.
            cyclic.update((id(member), member) for member in parents[depth:])
    if id(value) in cyclic or len(parents) > DEEPEST:
        return _mark(value)
    inner = partial(_tamed, parents=(*parents, value), cyclic=cyclic)
    try:
        if value is None or isinstance(value, str | int | float):
            _readable(value)
            return value
        if isinstance(value, dict):
            return {key if isinstance(key, str) else str(key): inner(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [inner(item) for item in value]
        return inner(_stand_in(value))
    except Exception:
        return _mark(value)


def plain(text: str) -> str:
    """Text with NUL and lone surrogates spelled out, in the way that JSON reads back."""
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    return text.replace("\0", "\\u0000")


def is_name(value: object) -> bool:
    """It can be a key as it is. Spelling one out could make it another's."""
    return isinstance(value, str) and value != "" and plain(value) == value


def chat_key(chat_id: ChatId | None) -> str:
    """JSON, so that 1 and "1" stay two chats."""
    return str(chat_id) if type(chat_id) is int else dumps(chat_id)


def event_data(event: BaseEvent) -> str:
    data = event.__dict__.copy()
    for name in _IN_COLUMNS:
        del data[name]
    if "question" in data:
        data["question"] = data["question"].__dict__
    if "added" in data:
        data["added"] = [chat.__dict__ for chat in data["added"]]
    is_plain = event.type in _FLAT_EVENTS or (event.type == "message" and is_flat(data["message"]))
    return dumps_plain(data) if is_plain else dumps(data)


def event_from(run_id: str, seq: int, chat: str, kind: str, data: str) -> Event:
    return _events().validate_python(
        {**loads(data), "type": kind, "seq": seq, "run_id": run_id, "chat_id": loads(chat)}
    )


@cache
def _events() -> TypeAdapter[Event]:
    return TypeAdapter(Event)
