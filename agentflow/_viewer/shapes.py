"""Stored values as the page wants them.

Whatever a user or a model wrote leaves here as a string, because a browser would round a long number.
A chat is named by its key, which keeps 1 and "1" apart.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import PurePath
from typing import Any

from .._chat.termination import ENTER_ENDS, ENTER_GOES_ON
from .._executors.fences import fenced_blocks
from .._store import CallInDoubt, OpenQuestion
from .._store.codec import chat_key
from .._values.approvals import approves
from .._values.events import AddedChat
from .._values.files import File, files_in, is_file_part
from .._values.records import RunSpec

Shape = dict[str, Any]

_IN_A_MARK = ("time", "status", "stop_reason", "seconds", "call_id", "ok", "question_id")
_FILE_DATA = re.compile(r"(data:[\w/+.-]+;base64,)?[A-Za-z0-9+/=]{256,}")


def plan(spec: RunSpec, graph: Sequence[AddedChat]) -> Shape:
    position = {chat.chat_id: index for index, chat in enumerate(graph)}
    chats = [
        {
            "key": chat_key(chat.chat_id),
            "name": str(chat.chat_id),
            "sender": chat.sender,
            "recipient": chat.recipient,
            "needs": [position[earlier] for earlier in chat.prerequisites],
            "item_of": None if chat.item_of is None else position[chat.item_of],
        }
        for chat in graph
    ]
    about = {"inputs": fields(spec.inputs or {}), "options": fields(spec.options), "is_flow": spec.mode == "flow"}
    flow = flow_name(spec.flow, spec.source, spec.function)
    return {"chats": chats, "is_batch": spec.mode == "batch", "flow": flow, **about}


def flow_name(flow: str | None, source: str | None, function: str | None) -> str | None:
    """A run has one of these names, by whether a Runtime, a command or a program started it."""
    return flow or PurePath(source or "").name or function


def mark(chat: str | None, kind: str, event: Shape) -> Shape:
    """An event without its texts."""
    shape = {"type": kind, "chat": chat} | {name: event[name] for name in _IN_A_MARK if name in event}
    if kind == "question":
        shape |= {"question_id": event["question"]["id"], "expires_at": event["question"].get("expires_at")}
    return shape


def entry(kind: str, event: Shape) -> Shape:
    """An event as a line of a transcript."""
    shape = event | {"type": kind}
    if kind == "message":
        shape["message"] = message(event["message"])
    elif kind == "question":
        shape["question"] = question(event["question"])
    elif kind == "answer":
        shape["fate"] = fate(event["answer"])
    elif kind == "tool_started":
        shape["arguments"] = arguments(event["arguments"])
    elif kind == "tool_ended":
        shape["result"] = _text(event["result"])
    elif kind == "variables":
        shape["values"] = fields(event["values"])
    return shape


def outcome(result: Shape) -> Shape:
    texts: Shape = {name: _text(result.get(name)) for name in ("summary", "output")}
    return texts | {"truncated": bool(result.get("truncated"))}


def fate(answer: str | None) -> Shape:
    if answer is None:
        return {"state": "expired"}
    return {"state": "answered", "answer": answer, "approves": approves(answer)}


def doubt(call: CallInDoubt) -> Shape:
    about = {"call_id": call.call_id, "chat_name": str(call.chat_id), "tool": call.tool}
    return about | {"arguments": arguments(call.arguments)}


def open_question(found: OpenQuestion) -> Shape:
    asked = found.question
    return question(dict(asked)) | {
        "run": found.run_id,
        "scope": found.scope,
        "flow": found.flow,
        "asked_at": found.asked_at,
        "chat": chat_key(asked.chat_id),
        "chat_name": str(asked.chat_id),
        "messages": [message(earlier) for earlier in asked.messages],
    }


def question(asked: Shape) -> Shape:
    """With the `calls` and the `code` that may run if its answer is empty."""
    shown = {name: asked.get(name) for name in ("id", "kind", "agent", "tool", "expires_at")}
    is_last = ENTER_ENDS in asked["prompt"]
    is_turn = is_last or ENTER_GOES_ON in asked["prompt"]
    pending = [] if is_last or shown["kind"] == "approval" else [message(sent) for sent in asked.get("messages", ())]
    unanswered = list(takewhile(lambda sent: sent["name"] != shown["agent"], reversed(pending)))
    return shown | {
        "arguments": arguments(asked.get("arguments")),
        # The page has buttons where a terminal has these keys.
        "prompt": asked["prompt"].replace(f" ({ENTER_ENDS})", "").replace(f" ({ENTER_GOES_ON})", ""),
        "is_turn": is_turn,
        "is_last": is_last,
        "calls": pending[-1]["calls"] if pending else [],
        "code": [code for sent in reversed(unanswered) for _, code in fenced_blocks(sent["text"])],
    }


def message(sent: Shape) -> Shape:
    """Users' hooks can leave anything in a message, so no key is trusted to have its usual type."""
    calls = [_dict(_dict(call).get("function")) for call in _list(sent.get("tool_calls"))]
    calls += [_dict(call) for call in _list(sent.get("function_call"))]
    results = [_content(_dict(response).get("content")) for response in _list(sent.get("tool_responses"))]
    text = _content(sent.get("content"))
    if not results and sent.get("role") in ("tool", "function"):
        results = [text]
    return {
        "name": _text(sent.get("name")),
        "text": "" if text == "\n\n".join(results) else text,
        "calls": [{"tool": _text(call.get("name")), "arguments": arguments(call.get("arguments"))} for call in calls],
        "results": results,
        "files": [_file(file) for file in files_of(sent)],
    }


def files_of(sent: Shape) -> list[File]:
    return files_in(sent | {"tool_responses": _list(sent.get("tool_responses"))})


def _file(file: File) -> Shape:
    """A file on the web is only named: fetching it would tell its host what is being read."""
    data = file.data
    place = {"url": file.url} if data is None else {"size": len(data)}
    return {"media_type": file.media_type, "name": file.name or "", **place}


def arguments(given: Any) -> list[Shape]:
    """A call's arguments by name. What is not a JSON object is shown whole, without one."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
        if isinstance(value, dict):
            return fields(value)
    except (ValueError, RecursionError):
        pass
    return [{"name": "", "text": _text(given), "is_string": False}] if given else []


def fields(values: Shape) -> list[Shape]:
    return [field(name, value) for name, value in values.items()]


def field(name: str, value: Any) -> Shape:
    return {
        "name": name,
        "text": value if isinstance(value, str) else _json(value),
        "is_string": isinstance(value, str),
    }


def flattened(value: Any, path: str = "") -> Iterator[Shape]:
    """A request as paths and values, so that a prompt reads with its line breaks in any provider's format."""
    if isinstance(value, dict) and value:
        # Who speaks comes before what they say.
        for name in sorted(value, key=lambda name: (name != "role", name != "name")):
            yield from flattened(value[name], f"{path}.{name}" if path else name)
    elif isinstance(value, list) and any(isinstance(inner, dict) for inner in value):
        for index, inner in enumerate(value):
            yield from flattened(inner, f"{path}[{index}]")
    elif isinstance(value, str) and _FILE_DATA.fullmatch(value):
        yield field(path, value) | {"is_file": True}
    else:
        yield field(path, value)


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return _text(content)
    return "\n".join(_part(part) for part in content if not (is_file_part(part) and files_in({"content": [part]})))


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return _text(part)
    return _text(part["text"]) if "text" in part else f"[{_text(part.get('type')) or 'attachment'}]"


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= 60 else json.dumps(value, ensure_ascii=False, indent=2)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _dict(value: Any) -> Shape:
    return value if isinstance(value, dict) else {}
