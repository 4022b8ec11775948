"""Messages are plain dicts in the Chat Completions shape, because users' callbacks edit them."""

from __future__ import annotations

from typing import Any, TypeVar, cast

Message = dict[str, Any]
T = TypeVar("T")


def copied(value: T) -> T:
    """A copy of nested dicts, lists and sets. Other objects, such as images or clients, are shared."""
    kind = type(value)
    if kind is dict:
        return cast(T, {k: v if type(v) is str else copied(v) for k, v in cast(Message, value).items()})
    if kind is list:
        return cast(T, [copied(item) for item in cast(list[Any], value)])
    if kind is set:
        return cast(T, set(cast(set[Any], value)))
    return value


def as_message(message: Any) -> Message:
    if isinstance(message, str):
        return {"content": message}
    return message if isinstance(message, dict) else dict(message)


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
