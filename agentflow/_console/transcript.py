"""How a message reads."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from .._values.calls import TRUNCATED
from .._values.messages import Message, text_of
from .._values.results import ChatId
from .text import YELLOW, one_line, painted, shown

RULE = "-" * 80
_LABEL_STYLES = ("36", "35", "34", "32", "96", "95", "94", "92")


def heading(sender: str, recipient: str, *, colour: bool = False) -> str:
    return f"{painted(one_line(sender), YELLOW if colour else None)} (to {one_line(recipient)}):"


def block(head: str, text: str) -> str:
    return f"{head}\n\n{text}\n\n{RULE}"


def streamed_block(head: str, message: Message) -> str:
    """`block` for a message whose text has been shown already, as it streamed."""
    return "\n\n".join([f"{head} (streamed above)", *_calls(message), *_notes(message), RULE])


def next_speaker(name: str) -> str:
    return f"\nNext speaker: {one_line(name)}\n"


def body(message: Message) -> str:
    """Its text and its calls, or else the results that it carries."""
    if responses := _items(message.get("tool_responses")):
        return "\n\n".join(_result(response) for response in responses)
    if message.get("role") in ("tool", "function"):
        return _result(message)
    parts = [shown(_text(message.get("content"))), *_calls(message), *_notes(message)]
    return "\n\n".join(part for part in parts if part)


def _calls(message: Message) -> list[str]:
    made = [(call.get("function"), call.get("id")) for call in _items(message.get("tool_calls"))]
    lines = []
    for function, call_id in (*made, (message.get("function_call"), None)):
        if isinstance(function, Mapping):
            name = f"{function.get('name')} ({call_id})" if call_id else function.get("name")
            lines.append(f"Calls {one_line(name)} with {shown(function.get('arguments') or '{}')}")
    return lines


def _notes(message: Message) -> list[str]:
    return ["(This reply was cut off at its output limit.)"] if message.get(TRUNCATED) else []


def labelled(chat_id: ChatId | None, text: str, *, colour: bool = False) -> str:
    """With the chat's id before each line."""
    label = f"[{one_line(chat_id)}]"
    if colour:
        label = painted(label, _LABEL_STYLES[zlib.crc32(label.encode()) % len(_LABEL_STYLES)])
    return "\n".join(f"{label} {line}" if line else label for line in text.split("\n"))


def _result(response: Mapping[str, Any]) -> str:
    source = response.get("tool_call_id") or response.get("name") or "the tool"
    return f"Result of {one_line(source)}:\n{shown(_text(response.get('content')))}"


def _text(content: Any) -> str:
    """An image is named, and its data left out."""
    return "\n".join(text_of([part]) for part in content) if isinstance(content, list) else text_of(content)


def _items(value: Any) -> list[Mapping[str, Any]]:
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list | tuple) else []
