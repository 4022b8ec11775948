"""Messages are plain dicts in the Chat Completions shape, because users' callbacks edit them."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from itertools import compress, count
from typing import Any, TypeVar

from .answers import without_thoughts

Message = dict[str, Any]
SCALARS = (str, int, float, bool, type(None))
DEEPEST = 60
"""A value with more levels than this does not count as data, which also ends the walk of a cycle."""
T = TypeVar("T")

_TEXT = frozenset({str})
_DICTS = frozenset({dict})
_LONG_LIST = 8


def is_flat(message: Mapping[str, Any]) -> bool:
    """Whether all its values are text, as those of most messages are."""
    return _TEXT.issuperset(map(type, message.values()))


def copied(value: T) -> T:
    """A copy of nested dicts, lists and sets. Other objects, such as images or clients, are shared."""
    made: Any = value
    if type(value) is dict:
        if _TEXT.issuperset(map(type, made.values())):
            made = made.copy()
        else:
            made = {key: copied(item) for key, item in made.items()}
    elif type(value) is list:
        is_history = len(made) > _LONG_LIST and _DICTS.issuperset(map(type, made))
        made = _copied_dicts(made) if is_history else list(map(copied, made))
    elif type(value) is set:
        made = set(made)
    return made  # type: ignore[no-any-return]


def _copied_dicts(dicts: list[Message]) -> list[Message]:
    """A turn copies its whole history, so a message that is only text costs no call of a Python function."""
    made = list(map(dict.copy, dicts))
    # The garbage collector tracks every dict that holds a container, which makes this the quickest way to find them.
    for place in compress(count(), map(gc.is_tracked, made)):
        made[place] = copied(made[place])
    return made


def has_substance(message: Message) -> bool:
    """Whether it says or calls anything, beyond its thoughts."""
    said = without_thoughts(text_of(message.get("content")))
    return bool(said.strip() or message.get("tool_calls") or message.get("function_call"))


def text_of(content: Any) -> str:
    """The text of a message's content, with a mark in place of each part that is not text."""
    if content is None:
        return ""
    if isinstance(content, list):
        return "".join(map(_text_of_part, content))
    return str(content)


def _text_of_part(part: Any) -> str:
    if not isinstance(part, dict):
        return str(part)
    kind = part.get("type", "text")
    return str(part.get("text", "")) if kind == "text" else f"<{str(kind).removesuffix('_url')}>"


def as_text(value: Any) -> str | None:
    """The text that a date, a path, a UUID or an exact number is stored and compared as. None for anything else."""
    if type(value).__module__.partition(".")[0] in ("datetime", "decimal", "fractions", "pathlib", "uuid"):
        return value.isoformat() if hasattr(value, "isoformat") else str(value)
    return None


def is_data(value: Any, depth: int = 0) -> bool:
    """Whether JSON gives the value back as it is, with the same types."""
    if depth > DEEPEST:
        return False
    if type(value) is list:
        return all(is_data(item, depth + 1) for item in value)
    if type(value) is dict:
        return all(type(key) is str and is_data(item, depth + 1) for key, item in value.items())
    return type(value) in SCALARS
