"""The user's own objects in a stored run. A store holds JSON, so it keeps a hash to know any other value again."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from .._replay.journal import HISTORY, Journal, digest
from .._values.errors import ConfigError
from .._values.messages import DEEPEST, SCALARS, as_text, is_data
from .._values.records import Effect
from .run import Run


def noted(journal: Journal, name: str) -> Any:
    earlier = earlier_note(journal, name)
    return None if earlier is None else earlier.value


def earlier_note(journal: Journal, name: str, *about: str) -> Effect | None:
    return journal.recorded(digest([journal.chat_id, HISTORY, name, *about]))


def note(journal: Journal, name: str, value: Any, *about: str) -> Effect:
    """The record of a fact about a chat, for its later attempts. `about` tells facts of one name apart."""
    key = digest([journal.chat_id, HISTORY, name, *about])
    return Effect(journal.chat_id, key, "", None, HISTORY, name, {}, "done", None, value)


def pin(run: Run, journal: Journal, name: str, value: Any) -> Any:
    """The value that was given under this name in the chat's first attempt."""
    if (earlier := noted(journal, name)) is not None:
        return earlier
    run.post(note(journal, name, value))
    return value


def fingerprint(value: Any) -> str:
    """A hash of the value's class and contents that is the same in every process."""
    return digest(_Reader().state(value, 0))


def changed_inputs(run: Run, journal: Journal) -> dict[str, str]:
    """What to add to the request of a tool or step that may read the inputs.

    It is empty while they are those that the chat began with, so that store format 1 has the same requests.
    """
    now = run.inputs_fingerprint
    if now is None or pin(run, journal, "inputs", now) == now:
        return {}
    return {"inputs": now}


def summary_as_data(summary: Any) -> Any:
    """The summary as the store gives it back, which is all that a Runtime's other processes and later chats get."""
    from .._store.codec import dumps, loads

    if is_data(summary):
        return summary
    try:
        to_jsonable_python(summary)
    except ValueError:
        raise ConfigError(
            f"Under a Runtime a summary must be JSON data, a pydantic model or a dataclass of such data, "
            f"and this {type(summary).__name__} is not."
        ) from None
    return loads(dumps(summary))


class _Reader:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}
        """Each object is read once. It is kept, so that no other gets its id."""

    def state(self, value: Any, depth: int) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) not in self._seen:
            kind = type(value).__qualname__
            self._seen[id(value)] = (value, kind)
            try:
                contents = self._contents(value, depth + 1) if depth < DEEPEST else None
            except Exception:  # A connection or a lock has no contents to read.
                contents = None
            self._seen[id(value)] = (value, digest([kind, contents]))
        return [self._seen[id(value)][1]]

    def _contents(self, value: Any, depth: int) -> Any:
        if type(value) in (list, tuple):
            return [self.state(item, depth) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(digest(self.state(item, depth)) for item in value)
        if isinstance(value, Mapping):
            return sorted(digest([self.state(key, depth), self.state(item, depth)]) for key, item in value.items())
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, BaseModel):
            return self.state([dict(value), value.__pydantic_private__], depth)
        if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
            return value.__name__
        if hasattr(value, "_home"):  # An agent's memory is not a part of the value.
            return value._home.name
        if isinstance(value, Iterator):
            return None
        return as_text(value) or self._as_pickled(value, depth)

    def _as_pickled(self, value: Any, depth: int) -> Any:
        """What `pickle` would save. Its own bytes will not do, since they differ from one process to the next."""
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        return [self.state(list(part) if isinstance(part, Iterator) else part, depth) for part in reduced[1:5]]
