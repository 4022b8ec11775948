"""Trimming a history to a model's context window. The messages that come in are never edited."""

from __future__ import annotations

import json
from typing import Any

from .._values.files import PART_TYPES
from .._values.messages import Message

BYTES_PER_TOKEN = 3
"""Fewer than in most text. If the guess is still too low, the provider says so and the history is cut further."""
MEDIA_TOKENS = 1500
CUT = "\n[…]\n"
SHORTEST = 200
WORTH_FILLING = 0.25
"""A turn is shortened instead of dropped where this share of the room would go unused."""

INSTRUCTING = ("system", "developer")
_RESULTS = ("tool", "function")
_CARRYOVER = "\nContext: \n"


def estimate(value: Any) -> int:
    """Roughly the tokens of a message, a list of them or a list of tools."""
    if isinstance(value, str):
        return len(value.encode(errors="replace")) // BYTES_PER_TOKEN + 1
    if isinstance(value, dict):
        if value.get("type") in PART_TYPES:
            return MEDIA_TOKENS
        return len(value) + sum(map(estimate, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(estimate, value))
    return len(json.dumps(value, default=str)) // 4


def trimmed(messages: list[Message], room: int) -> list[Message]:
    """Give up, in this order: the oldest turns after the task, the oldest carryover, the middle of long texts."""
    messages = _without_the_surely_lost(messages, room)
    excess = estimate(messages) - room
    if excess <= 0:
        return messages
    turns = _turns(messages)
    task = next((place for place, turn in enumerate(turns) if turn[0].get("role") not in INSTRUCTING), 0)
    for place in range(task + 1, len(turns) - 1):
        turn = turns[place]
        if excess > 0 and turn[0].get("role") not in INSTRUCTING:
            excess -= estimate(turn)
            turns[place] = _shortened(turn, -excess) if -excess > room * WORTH_FILLING else []
    kept = [message for turn in turns for message in turn]
    if excess > 0 and kept:
        place = sum(map(len, turns[:task]))
        kept[place] = _with_less_carryover(kept[place], excess)
    return _with_texts_cut(kept, room)


def _without_the_surely_lost(messages: list[Message], room: int) -> list[Message]:
    """Once the latest turns overfill the room, the older ones go without being measured."""
    start = len(messages)
    while start and (room >= 0 or start == len(messages) or messages[start].get("role") in _RESULTS):
        start -= 1
        room -= estimate(messages[start])
    kept: list[Message] = []
    has_task, is_kept = False, True
    for message in messages[:start]:
        role = message.get("role")
        if role not in _RESULTS or not kept:
            is_kept = role in INSTRUCTING or not has_task
            has_task = has_task or role not in INSTRUCTING
        if is_kept:
            kept.append(message)
    return messages if len(kept) == start else kept + messages[start:]


def _shortened(turn: list[Message], room: int) -> list[Message]:
    cut = _with_texts_cut(turn, room)
    return cut if estimate(cut) <= room else []


def _turns(messages: list[Message]) -> list[list[Message]]:
    """A call and its results stay or go together."""
    turns: list[list[Message]] = []
    for message in messages:
        if turns and message.get("role") in _RESULTS:
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _with_less_carryover(message: Message, excess: int) -> Message:
    text = message.get("content")
    if not isinstance(text, str) or _CARRYOVER not in text:
        return message
    task, _, carried = text.partition(_CARRYOVER)
    data = carried.encode(errors="replace")
    keep = max(SHORTEST, len(data) - (excess + 1) * BYTES_PER_TOKEN - len(CUT.encode()))
    if keep + len(CUT.encode()) >= len(data):
        return message
    return message | {"content": task + _CARRYOVER + CUT.lstrip() + data[-keep:].decode(errors="ignore")}


def _with_texts_cut(messages: list[Message], room: int) -> list[Message]:
    """Cut the longest texts to one length, the greatest that fits. Instructions are never cut."""
    texts = {
        place: message["content"].encode(errors="replace")
        for place, message in enumerate(messages)
        if isinstance(message.get("content"), str) and message.get("role") not in INSTRUCTING
    }
    excess = estimate(messages) - room
    if excess <= 0 or not texts:
        return messages
    left = sum(map(len, texts.values())) - (excess + len(texts)) * BYTES_PER_TOKEN
    for done, size in enumerate(sorted(map(len, texts.values()))):
        longest = left // (len(texts) - done)
        if size > longest:
            break
        left -= size
    half = (max(longest, SHORTEST) - len(CUT.encode())) // 2
    cut = list(messages)
    for place, data in texts.items():
        if len(data) > max(longest, SHORTEST):
            ends = data[:half].decode(errors="ignore"), data[-half:].decode(errors="ignore")
            cut[place] = messages[place] | {"content": CUT.join(ends)}
    return cut
