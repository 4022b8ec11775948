"""A history fitted to a provider's rules. The messages that come in are never edited."""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json, to_json

from .._values.calls import NATIVE
from .._values.errors import ConfigError
from .._values.files import FILES, PART_TYPES, named_type
from .._values.messages import Message, copied, text_of
from .quirks import Quirks

UNPARSED = "unparsed_arguments"
EMPTY = "(no text)"
GO_ON = "Continue."
NOTED = "(The tool results have arrived.)"
TOOL_FILES = "These are the files of the tool result."
NO_FILES = "(This model cannot be shown the files.)"
NOT_ALL_FILES = "(This model cannot be shown all of the files.)"
NO_RESULT = "This call was not run, so it has no result."
PROMPT_CACHE_SECONDS = 300.0
"""How long Anthropic keeps a prompt after its last use."""
UNSETTLED_TURNS = 3
"""The last turns may carry marks for the prompt cache, which move on with each call."""

_TURNS_KEYS = {"responses": "input", "gemini": "contents"}
_ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "function"})
_PLAIN_ROLES = frozenset({"system", "user", "assistant"})
_PLAIN_KEYS = frozenset({"role", "content", "name"})
_NOT_IN_NAMES = re.compile(r"[\s<|\\/>]")
_NOT_IN_WORDS = re.compile(r"[^a-zA-Z0-9_-]")
_IDS = {
    "any": re.compile(r".{1,40}"),
    "unique": re.compile(r"[\w-]{1,40}", re.A),
    "nine": re.compile(r"[^\W_]{9}", re.A),
}


@dataclass(slots=True)
class History:
    """One conversation as one model is sent it. Each call fits and encodes only the messages that are new."""

    quirks: Quirks
    origin: str
    """Only the messages that it made keep their reasoning."""
    has_tools: bool
    is_in_group: bool
    fitted: list[Message] = field(default_factory=list)
    """Chat Completions messages that obey `quirks`."""
    media: list[Message] = field(default_factory=list)
    """The content parts that are not text."""
    has_cache_marks: bool = False
    """The program has put `cache_control` on a part."""
    calls_in_a_row: int = 0
    """How many requests, each soon after the other, began with all of the one before."""
    _extended_at: float = 0.0
    _given: list[Message] = field(default_factory=list)
    _turns: int = 0
    _call_ids: set[str] = field(default_factory=set)
    _speakers: dict[str, set[str]] = field(default_factory=dict)
    _awaits_results: bool = False
    _converted: tuple[list[Message], list[Any]] | None = None
    _encoded: tuple[list[Any], bytes] | None = None

    @property
    def rules(self) -> tuple[Quirks, str, bool, bool]:
        return self.quirks, self.origin, self.has_tools, self.is_in_group

    def is_continued_by(self, messages: list[Message]) -> bool:
        """Whether they only add to it, from a turn of the model's on. Nothing that is fitted can change then."""
        known = len(self._given)
        if len(messages) > known:
            first = messages[known]
            if self._awaits_results or first.get("role") != "assistant" or first.get("tool_responses"):
                return False
        try:
            return messages[:known] == self._given
        except ValueError:  # A message holds something like an array, which cannot be compared.
            return False

    def extend(self, messages: list[Message]) -> None:
        # Copies show it if the program edits a message in place later.
        new = copied(messages[len(self._given) :])
        if self._given and not new:
            return
        self._given += new
        now = time.monotonic()
        self.calls_in_a_row = self.calls_in_a_row + 1 if now - self._extended_at < PROMPT_CACHE_SECONDS else 1
        self._extended_at = now

        quirks = self.quirks
        if all(map(_is_plain, new)):
            self._turns += len(new)
        else:
            new = self._tidied(new)
        new = list(_named(new, quirks.names, self.is_in_group, self._speakers))
        if quirks.strict_turns:
            last = self.fitted[-1:]
            new = _in_strict_turns(last + new, keeps_cache_marks=quirks.api == "messages")[len(last) :]
        if not quirks.user_after_tool:
            new = list(_with_results_noted(new))
        self.fitted = self.fitted + new

    def _tidied(self, messages: list[Message]) -> list[Message]:
        unfolded = _with_tool_files(_unfolded(messages), self.quirks)
        messages = list(_never_empty(self._paired([_tidied(each, self.quirks, self.origin) for each in unfolded])))
        if not (self.has_tools or self.quirks.undeclared_tools):
            messages = list(map(_as_prose, messages))
        parts = [part for message in messages if type(message["content"]) is list for part in message["content"]]
        for part in parts:
            if refusal := _refusal(part, self.quirks.api):
                raise ConfigError(refusal)
        self.media = self.media + [part for part in parts if part["type"] != "text"]
        self.has_cache_marks |= any("cache_control" in part for part in parts)
        return messages

    def _paired(self, messages: list[Message]) -> Iterator[Message]:
        """Each call is followed at once by one result, and a result that answers no call becomes prose."""
        turns: list[tuple[Message, list[Message | None]]] = []
        calls: list[Message] = []
        results: list[Message | None] = []
        for message in messages:
            if "tool_calls" in message:
                calls, results = message["tool_calls"], [None] * len(message["tool_calls"])
                turns.append((message, results))
            elif message["role"] != "tool":
                turns.append((message, []))
            elif (place := _answered(message, calls, results)) is not None:
                results[place] = message
            else:
                turns.append((_as_prose(message), []))

        self._awaits_results = None in results
        used, style = self._call_ids, self.quirks.call_ids
        for message, results in turns:
            number = self._turns
            self._turns += 1
            yield message
            if style == "any":
                used.clear()
            for place, (call, result) in enumerate(zip(message.get("tool_calls", ()), results, strict=True)):
                if not isinstance(call["id"], str) or call["id"] in used or not _IDS[style].fullmatch(call["id"]):
                    call["id"] = hashlib.sha256(ascii((number, place, call["id"])).encode()).hexdigest()[:9]
                used.add(call["id"])
                content = result["content"] if result else NO_RESULT
                yield {"role": "tool", "tool_call_id": call["id"], "content": content}

    def converted(self, messages: list[Message], convert: Callable[[list[Message]], list[Any]]) -> list[Any]:
        """Its fitted messages as an API's own turns. `convert` gets only the new ones, which begin with the model's."""
        known, turns = self._converted or ([], [])
        if messages[: len(known)] != known:
            known, turns = [], []
        turns = turns + convert(messages[len(known) :])
        self._converted = messages, turns
        return turns

    def encode(self, body: dict[str, Any]) -> bytes:
        """A request's body as JSON. Its older turns come from the bytes of the call before, if they are the same."""
        key = _TURNS_KEYS.get(self.quirks.api, "messages")
        turns = body[key]
        if type(turns) is not list or len(turns) <= 2 * UNSETTLED_TURNS:
            return _encoded(body)
        settled = turns[:-UNSETTLED_TURNS]
        known, start = self._encoded or ([], b"")
        if settled[: len(known)] != known:
            known, start = [], b""
        if len(settled) > len(known):
            start += _encoded({key: settled[len(known) :]})[len(key) + 5 : -2] + b","
            self._encoded = settled, start
        # The turns come first here, so that the older ones go right after the opening bracket.
        rest = _encoded({key: None} | body | {key: turns[-UNSETTLED_TURNS:]})
        return b"".join((rest[: len(key) + 5], start, rest[len(key) + 5 :]))


def _encoded(body: Any) -> bytes:
    try:
        return to_json(body)
    except ValueError:
        pass
    try:  # text may hold half of a surrogate pair, which providers refuse
        return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    except (TypeError, ValueError) as error:
        keys = [key for key, value in body.items() if not _is_json(value)]
        raise ConfigError(f"`{keys[0]}` cannot be sent to a model, because it is not JSON: {error}") from None


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def with_instruction(messages: list[Message], text: str) -> list[Message]:
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": _joined(messages[0]["content"], text)}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _is_plain(message: Message) -> bool:
    content = message.get("content")
    return (
        type(content) is str and content != "" and message.get("role") in _PLAIN_ROLES and message.keys() <= _PLAIN_KEYS
    )


def _unfolded(messages: Iterable[Message]) -> Iterator[Message]:
    """AutoGen keeps all the results of one turn in one message."""
    for message in messages:
        results = message.get("tool_responses")
        yield from ({**result, "role": "tool"} for result in results or ())
        if not (results and message.get("role") == "tool"):
            yield message


def _with_tool_files(messages: Iterable[Message], quirks: Quirks) -> Iterator[Message]:
    """Only a user's message may hold files everywhere. `_paired` then puts all of a turn's results before it."""
    for message in messages:
        files = message.get(FILES) if message.get("role") in ("tool", "function") else None
        if not files:
            yield message
            continue
        # The tool has run, so a file that cannot be sent does not fail the chat. The model is told instead.
        shown = [part for part in files if quirks.tool_files and not _refusal(part, quirks.api)]
        text = text_of(message.get("content"))
        if len(shown) < len(files):
            message = message | {"content": f"{text}\n{NO_FILES if not shown else NOT_ALL_FILES}"}
        yield message
        if shown:
            label = {"type": "text", "text": f"{TOOL_FILES} It begins: {text[:80]}"}
            yield {"role": "user", "content": [label, *shown]}


def _refusal(part: Message, api: str) -> str | None:
    """Why this API cannot be sent the content part, if it cannot."""
    if part["type"] not in PART_TYPES or api == "gemini":
        return None
    details = part.get(part["type"])
    if not isinstance(details, dict):
        details = {"url": details}
    is_sound = part["type"] == "input_audio" or str(named_type(str(details.get("filename")))).startswith("audio/")
    is_at_a_url = "file_url" in details or str(details.get("url")).startswith("http")
    if is_sound and api in ("messages", "responses"):
        return f"The {api.title()} API takes no sound. Use a model that does, such as Gemini or gpt-audio."
    if is_at_a_url and api == "converse":
        return "Bedrock does not fetch an image or a file from a URL. Give it as a path, as bytes or as a data URL."
    if "file_url" in details and api == "chat":
        return "The Chat Completions API takes a PDF or sound only as data. Give a path or bytes, and not a URL."
    return None


def _tidied(message: Message, quirks: Quirks, origin: str) -> Message:
    role = message.get("role") if message.get("role") in _ROLES else "user"
    tidy = {"role": role, "content": _content(message.get("content"), role)}
    if message.get("name") and role != "tool":
        tidy["name"] = message["name"]
    if role == "tool":
        return tidy | {"tool_call_id": message.get("tool_call_id")}
    if role == "function":
        if quirks.functions and "name" in tidy:
            return tidy | {"name": _word(tidy["name"])}
        return {"role": "tool", "content": tidy["content"], "tool_call_id": None}
    calls = [_call(call) for call in message.get("tool_calls") or ()]
    if (function := message.get("function_call")) and not calls:
        if quirks.functions:
            tidy["function_call"] = _function(function)
        else:
            calls = [_call({"function": function})]
    if calls:
        tidy["tool_calls"] = calls
    if calls or function:
        has_text = text_of(tidy["content"]).strip()
        tidy |= {"role": "assistant", "content": text_of(tidy["content"]) if has_text else None}
    if tidy["role"] == "assistant" and (native := message.get(NATIVE)) and native.get("origin") == origin:
        tidy[NATIVE] = native
    return tidy


def _content(content: Any, role: str | None) -> str | list[Any]:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        return json.dumps(content, ensure_ascii=False, default=str)
    parts = [part if isinstance(part, dict) else {"type": "text", "text": str(part)} for part in content]
    parts = [part for part in parts if part.get("type", "text") != "text" or str(part.get("text") or "").strip()]
    # Only a user's message may hold more than text.
    if role != "user" and (role == "function" or any(part.get("type") != "text" for part in parts)):
        return text_of(parts)
    return [part if "type" in part else {"type": "text", **part} for part in parts] or ""


def _call(call: Message) -> Message:
    return {"id": call.get("id"), "type": "function", "function": _function(call.get("function") or {})}


def _function(function: Message) -> Message:
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
    return {"name": _word(function.get("name") or "unnamed"), "arguments": _as_an_object(text)}


def _as_an_object(arguments: str) -> str:
    """Many servers parse the arguments in a history, and refuse the request if a model once wrote broken ones."""
    try:
        if isinstance(from_json(arguments, allow_inf_nan=False), dict):
            return arguments
    except (ValueError, TypeError):
        pass
    return json.dumps({UNPARSED: arguments}, ensure_ascii=False)


def _word(name: Any) -> str:
    return _NOT_IN_WORDS.sub("_", str(name))[:64]


def _answered(result: Message, calls: list[Message], results: list[Message | None]) -> int | None:
    wanted = result["tool_call_id"]
    waiting = (place for place, call in enumerate(calls) if results[place] is None and wanted in (call["id"], None))
    return next(waiting, None)


def _never_empty(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message["content"] != "":
            yield message
        elif message["role"] not in ("system", "developer"):
            yield message | {"content": EMPTY}


def _as_prose(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"Tool result: {text_of(message['content'])}"}
    if "tool_calls" not in message:
        return message
    lines = [
        f"Tool call: {call['function']['name']}({call['function']['arguments']})" for call in message["tool_calls"]
    ]
    spoken = {key: message[key] for key in ("role", "name") if key in message}
    return spoken | {"content": "\n".join(filter(None, [message["content"], *lines]))}


def _named(messages: list[Message], style: str, is_in_group: bool, speakers: dict[str, set[str]]) -> Iterator[Message]:
    """Names go in the text from a group's first message, and elsewhere from when a role has a second speaker.

    Earlier messages stay as they were sent, because prompt caches and signatures depend on that.
    """
    for message in messages:
        if "name" not in message or message["role"] == "function":
            yield message
            continue
        name = str(message["name"] or "")
        if spelled := _name_field(name, style):
            yield message if spelled == message["name"] else message | {"name": spelled}
            continue
        message = {key: value for key, value in message.items() if key != "name"}
        heard = speakers.setdefault(message["role"], set())
        if name:
            heard.add(name)
            is_needed = len(heard) > 1 or style != "text" or (is_in_group and message["role"] == "user")
            if is_needed and message["content"] and NATIVE not in message:
                message["content"] = _joined(f"{name}:", message["content"], " ")
        yield message


def _name_field(name: str, style: str) -> str | None:
    if style == "text" or len(name) > 64:
        return None
    if style == "ascii":
        return _word(name) if name.isascii() else None
    return _NOT_IN_NAMES.sub("_", name)


def _in_strict_turns(messages: list[Message], *, keeps_cache_marks: bool) -> list[Message]:
    system: list[Any] = []
    turns: list[Message] = []
    for message in messages:
        is_blank = not text_of(message["content"]).strip()
        if message["role"] in ("system", "developer"):
            if is_blank or not turns:
                system += [] if is_blank else [message["content"]]
                continue
            message = {"role": "user", "content": message["content"]}
        elif is_blank and not ("tool_calls" in message or "function_call" in message):
            message = message | {"content": EMPTY}
        previous = turns[-1]["role"] if turns else "assistant"
        if message["role"] == previous == "user":
            turns[-1] = {"role": "user", "content": _joined(turns[-1]["content"], message["content"])}
            continue
        if message["role"] == previous == "assistant":
            # Joining them would move the reasoning that must open a turn.
            turns.append({"role": "user", "content": GO_ON})
        turns.append(message)
    if not turns or turns[-1]["role"] == "assistant":
        turns.append({"role": "user", "content": GO_ON})
    return [{"role": "system", "content": _as_one(system, keeps_cache_marks)}, *turns] if system else turns


def _as_one(contents: list[Any], keeps_cache_marks: bool) -> str | list[Message]:
    if keeps_cache_marks:
        parts = [part for content in contents for part in as_parts(content)]
        if any("cache_control" in part for part in parts):
            return parts
    return "\n\n".join(map(text_of, contents))


def _with_results_noted(messages: list[Message]) -> Iterator[Message]:
    previous = None
    for message in messages:
        if previous == "tool" and message["role"] == "user":
            yield {"role": "assistant", "content": NOTED}
        previous = message["role"]
        yield message


def _joined(first: Any, second: Any, gap: str = "\n\n") -> Any:
    if isinstance(first, str) and isinstance(second, str):
        return first + gap + second
    return [*as_parts(first), *as_parts(second)]


def as_parts(content: Any) -> list[Message]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []
