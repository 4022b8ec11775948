"""Telling a copy of a deleted turn from a later run's own words, which may be the same by chance.

Equal words alone prove nothing, so a copy is one of these:

- a whole message with its speaker's name, as a dict or in a dump;
- two messages of the turn in their order, with only labels and punctuation between them;
- a long text that a person or a model wrote, and that no code would come to by itself.

Whatever a remaining run is known to have said or got for itself is no copy. In doubt, the text stays.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import Any

from .._values.files import FILES
from .._values.messages import Message, text_of
from .._values.records import SHORTEST_QUOTE, SWARM_OUTCOME

DELETED = "[deleted]"
SHORTEST_PASSAGE = 8
"""Of two messages together. "yes" and "no" stand side by side in many places."""
SHORTEST_IN_A_VALUE = 64
"""A customer may have typed, or clicked on, a shorter sentence that is also in the program."""
WIDEST_GAP = 200

_NAMING_KEYS = frozenset({"role", "name", "type", "id", "tool_call_id"})
_LABELS = frozenset({"role", "name", "content", "text", "user", "assistant", "tool", "none", "null", "q", "a"})
_WORD = re.compile(r"[^\W\d_]+")
_DUMPS: tuple[Callable[[Any], str], ...] = (
    repr,
    json.dumps,
    partial(json.dumps, ensure_ascii=False),
    partial(json.dumps, ensure_ascii=False, separators=(",", ":")),
)


@dataclass(slots=True)
class Gone:
    """What was erased from one session. It is all JSON, since it may have to wait in the store."""

    version: int
    """The first that had any of it."""
    transcripts: list[list[Message]] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    """The texts that people and models gave, and code did not."""
    prompts: list[str] = field(default_factory=list)
    """Those that only nested chats sent. Code may send the same in every turn."""
    state: list[tuple[str, str]] = field(default_factory=list)
    """The texts that were said and then put in the state, each after its key."""


def texts_in(value: Any) -> Iterator[str]:
    return (text for _, text in keyed_texts(value))


def keyed_texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each with the nearest key above it. A tool call's arguments come both as one text and apart."""
    if isinstance(value, str):
        yield key, value
        if key == "arguments":
            with suppress(ValueError, RecursionError):
                yield from list(keyed_texts(json.loads(value)))
    elif isinstance(value, list):
        for item in value:
            yield from keyed_texts(item, key)
    elif isinstance(value, dict):
        is_named = "role" in value or "type" in value or key == "function"
        for name, item in value.items():
            if name != SWARM_OUTCOME and not (is_named and name in _NAMING_KEYS):
                yield from keyed_texts(item, name)


def _text(item: Any) -> str:
    if isinstance(item, dict):
        return text_of(item.get("content"))
    return item if isinstance(item, str) else ""


def _identity(message: Message) -> str | None:
    """None for a dict without a speaker, such as a program may write."""
    speaker = message.get("tool_call_id") or message.get("name")
    calls = message.get("tool_calls") or message.get("function_call")
    if "role" not in message or not (speaker or calls):
        return None
    return json.dumps([calls or speaker, message.get("content")])


def _spellings(text: str) -> list[str]:
    """As it is, and as it stands in each kind of dump."""
    return [text, *(dump(text)[1:-1] for dump in _DUMPS)]


class Quotes:
    """Replaces the copies of what is `gone`, except in the remaining runs' `own` texts."""

    def __init__(self, gone: Gone, own: set[str]) -> None:
        self._own, self._all_own = own | {"", DELETED}, "\0".join(own)
        self._state = {(key, text) for key, text in gone.state}
        messages = [message for transcript in gone.transcripts for message in transcript]
        messages += [result for message in messages for result in message.get("tool_responses") or ()]
        self._identities = set(map(_identity, messages)) - {None}
        self._labels = _LABELS.union(*(_WORD.findall(str(message.get("name")).lower()) for message in messages))
        self._dumps = {
            dump(message): dump(emptied)
            for message in messages
            if _identity(message) and (emptied := self._emptied(message)) != message
            for dump in _DUMPS
        }
        self._passages: set[tuple[str, str]] = set()
        for transcript in gone.transcripts:
            said = [text for text, _ in groupby(filter(None, map(_text, transcript)))]
            # A retelling may leave out the tool calls between the question and the answer.
            for pair in [*pairwise(said), *zip(said[:1], said[-1:], strict=True)]:
                if len("".join(pair)) >= SHORTEST_PASSAGE and pair[0] != pair[1] and not self._own.issuperset(pair):
                    self._passages.update(zip(*map(_spellings, pair), strict=True))
        self._own.update(each for text in own & set(map(_text, messages)) for each in _spellings(text))
        long = [text for text in set(gone.written) if len(text) >= SHORTEST_QUOTE and not self._is_own(text)]
        self._written = [(len(text), set(_spellings(text))) for text in sorted(long, key=len, reverse=True)]

    def _is_own(self, text: str) -> bool:
        return text in self._own or (len(text) >= SHORTEST_QUOTE and text in self._all_own)

    def without(self, value: Any, shortest: float) -> Any:
        """The value without its copies. A text on its own counts from the length `shortest`."""
        if isinstance(value, str):
            return self._text_without(value, shortest)
        if isinstance(value, list):
            return [self.without(item, shortest) for item in self.without_retold(value)]
        if not isinstance(value, dict):
            return value
        value = self.without_message(value)
        naming = _NAMING_KEYS if "role" in value or "type" in value else ()
        return {key: item if key in naming else self.without(item, shortest) for key, item in value.items()}

    def without_message(self, message: Message) -> Message:
        return self._emptied(message) if _identity(message) in self._identities else message

    def without_retold(self, items: list[Any]) -> list[Any]:
        """Empty those of a list's texts or messages that follow each other as they did in a deleted turn."""
        said = [(place, text) for place, text in enumerate(map(_text, items)) if text]
        stretches = [(text, [place for place, _ in same]) for text, same in groupby(said, lambda each: each[1])]
        items = list(items)
        for (first, places), (second, more) in pairwise(stretches):
            if (first, second) in self._passages:
                for place in places + more:
                    items[place] = self._emptied(items[place])
        return items

    def without_state(self, value: Any, key: str = "") -> Any:
        """A later turn's state begins with what the deleted turn left in it."""
        if isinstance(value, list):
            return [self.without_state(item, key) for item in value]
        if isinstance(value, dict):
            return {name: self.without_state(item, name) for name, item in value.items()}
        if key == SWARM_OUTCOME and isinstance(value, str) and value.startswith("[{"):
            variables, *rest = json.loads(value)
            return json.dumps([self.without(self.without_state(variables), SHORTEST_IN_A_VALUE), *rest])
        return self._emptied(value) if (key, value) in self._state else value

    def _emptied(self, value: Any, key: str = "") -> Any:
        """A message keeps its shape, so that a provider still takes the history that it is in."""
        if isinstance(value, str):
            if self._is_own(value):
                return value
            return "{}" if key == "arguments" else DELETED
        if isinstance(value, list):
            if key == "content" and not all(map(self._is_own, texts_in(value))):
                return DELETED
            return [self._emptied(item) for item in value] if key != "content" else value
        if not isinstance(value, dict):
            return value
        if FILES in value and not all(map(self._is_own, texts_in(value[FILES]))):
            value = {name: item for name, item in value.items() if name != FILES}
        said = ("content", "refusal", "tool_calls", "tool_responses", "function", "function_call", "arguments")
        return {name: self._emptied(item, name) if name in said else item for name, item in value.items()}

    def _text_without(self, text: str, shortest: float) -> str:
        if text in self._own:
            return text
        if "role" in text:
            for dump, emptied in self._dumps.items():
                if dump in text and dump not in self._all_own:
                    text = text.replace(dump, emptied)
        spans = sorted({span for pair in self._passages if pair[0] in text for span in self._spans(text, *pair)})
        pieces, done = [], 0
        for start, end in spans:
            if start >= done:
                pieces += [text[done:start], DELETED]
            done = max(done, end)
        text = "".join([*pieces, text[done:]])
        for length, spellings in self._written:
            for spelling in spellings if length >= shortest else ():
                text = text.replace(spelling, DELETED)
        return text

    def _spans(self, text: str, first: str, second: str) -> Iterator[tuple[int, int]]:
        """Where the two messages stand as a passage."""
        start = -1
        while (start := text.find(first, start + 1)) >= 0:
            gap = start + len(first)
            following = text.find(second, gap + 1, gap + WIDEST_GAP + len(second))
            end = following + len(second)
            if following < 0 or text[start:end] in self._all_own:
                continue
            before = text[max(start - 2, 0) : start].replace("\\n", "\n")[-1:]
            between = text[gap:following].replace("\\n", "\n")
            is_apart = not any(map(str.isalnum, (before, between[0], between[-1], text[end : end + 1])))
            if is_apart and self._labels.issuperset(_WORD.findall(between.lower())):
                yield from (span for span in ((start, gap), (following, end)) if not self._is_own(text[slice(*span)]))
