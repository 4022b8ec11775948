"""A few words on what a run or a chat is about, since its id may be only a hash."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from pydantic_core import from_json

from .._store import runs, texts
from .._store.transaction import Row, Transaction
from . import shapes

LONGEST = 120
CHARACTERS_READ = 1000
"""Of each stored row."""
_FIRST_EVENTS = 50
_SURROGATE = re.compile(r"(?<=\\u)d[89a-f][0-9a-f]{2}")


def of_runs(tx: Transaction, numbers: Collection[int]) -> dict[int, str]:
    """Each run's flow, and its inputs or else its first message."""
    flows: dict[int, str | None] = dict(tx.rows_among("SELECT run, flow FROM runs WHERE run IN ({})", numbers))
    specs = _beginnings(tx, tx.rows_among("SELECT run, spec FROM specs WHERE run IN ({})", numbers))
    sql = (
        "SELECT run, data FROM events WHERE (run, seq) IN "
        "(SELECT run, min(seq) FROM events WHERE seq <= ? AND type = 'message' AND run IN ({}) GROUP BY run)"
    )
    first_messages = _beginnings(tx, tx.rows_among(sql, numbers, _FIRST_EVENTS))
    captions = {}
    for number, spec in specs.items():
        flow = shapes.flow_name(flows[number], spec.get("source"), spec.get("function"))
        about = ""
        if spec.get("mode") != "batch":
            inputs = (spec.get("inputs") or {}).values()
            about = ", ".join(str(value) for value in inputs if isinstance(value, str | int | float))
            about = about or _text_of(first_messages.get(number, {}))
        captions[number] = _one_line(" · ".join(filter(None, [flow, about])))
    return captions


def of_chats(tx: Transaction, run: runs.Run, after: int, last: int) -> list[tuple[str, str]]:
    """The key and the first message of each chat that had it among these events."""
    rows = tx.rows(
        "SELECT chat, data FROM events e WHERE run = ? AND seq > ? AND seq <= ? AND type = 'message' AND seq = "
        "(SELECT min(f.seq) FROM events f WHERE f.run = e.run AND f.chat = e.chat AND f.type = 'message')",
        *(run.number, after, last),
    )
    return [(chat, _one_line(_text_of(event))) for chat, event in _beginnings(tx, rows).items()]


def _beginnings(tx: Transaction, rows: Sequence[Row]) -> dict[Any, shapes.Shape]:
    """By each row's first column, as much as the beginning of its JSON holds."""
    starts = texts.beginnings(tx, [data for _, data in rows], CHARACTERS_READ)
    return {key: _parsed(start) for (key, _), start in zip(rows, starts, strict=True)}


def _parsed(start: str) -> shapes.Shape:
    # This parser refuses a lone surrogate, which a model's text may hold, and very deep nesting.
    try:
        return dict(from_json(_SURROGATE.sub("fffd", start), allow_partial="trailing-strings"))
    except ValueError:
        return {}


def _text_of(event: shapes.Shape) -> str:
    content = event.get("message", {}).get("content")
    if isinstance(content, list):
        content = next((part["text"] for part in content if isinstance(part, dict) and "text" in part), None)
    return content if isinstance(content, str) else ""


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= LONGEST else f"{line[:LONGEST]}…"
