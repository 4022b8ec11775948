"""Reading a batch's rows. Each is kept among its run's results, where its `stop_reason` tells it from a chat."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .._values.rows import ROW, StoredRow, row_id
from . import texts
from .codec import chat_key, loads
from .runs import Run
from .transaction import Row, Transaction

_OF_A_RUN = "FROM results WHERE run = ? AND stop_reason = ? AND chat LIKE ?"
ROW_KEYS = '"/'
"""How the stored id of every row begins."""
_IDS = f"{ROW_KEYS}%"
_POSITION = re.compile(r'"output":\{"key":(?:-?\d+|"(?:[^"\\]|\\.)*"),"position":(\d+),')


def statuses(tx: Transaction, run: Run) -> dict[str, str]:
    return {loads(chat): status for chat, status in tx.rows(f"SELECT chat, status {_OF_A_RUN}", run.number, ROW, _IDS)}


def count(tx: Transaction, run: Run) -> Counter[str]:
    """By status."""
    return Counter(dict(tx.rows(f"SELECT status, count(*) {_OF_A_RUN} GROUP BY status", run.number, ROW, _IDS)))


def with_key(tx: Transaction, run: Run, key: str) -> list[StoredRow]:
    sql = f"SELECT status, data {_OF_A_RUN} AND chat = ?"
    return [_row_from(*row) for row in texts.select(tx, sql, run.number, ROW, _IDS, chat_key(row_id(key)))]


def page(tx: Transaction, run: Run, status: str | None, start: int, size: int) -> list[StoredRow]:
    """In the order of their positions. Of the other rows, only the position is picked out of the JSON."""
    sql = f"SELECT status, data {_OF_A_RUN} AND status LIKE ?"
    placed, cut = [], []
    for row in tx.rows(sql, run.number, ROW, _IDS, status or "%"):
        if found := _POSITION.search(row[1]):
            placed.append((int(found[1]), row))
        else:
            cut.append(row)  # A very long row is stored in parts.
    placed += [(_row_from(*whole).position, row) for row, whole in zip(cut, texts.unpacked(tx, cut), strict=True)]
    placed.sort()
    return [_row_from(*row) for row in texts.unpacked(tx, [row for _, row in placed[start : start + size]])]


def read(tx: Transaction, run: Run) -> list[StoredRow]:
    """In the order of their positions."""
    found = texts.select(tx, f"SELECT status, data {_OF_A_RUN}", run.number, ROW, _IDS)
    return sorted((_row_from(*row) for row in found), key=lambda row: row.position)


def read_again(tx: Transaction, run: Run, known: Mapping[Row, StoredRow]) -> dict[Row, StoredRow]:
    """Each row by its stored form. Only those that an earlier call did not give are parsed."""
    stored = [tuple(row) for row in tx.rows(f"SELECT status, data {_OF_A_RUN}", run.number, ROW, _IDS)]
    new = [row for row in stored if row not in known]
    parsed = {row: _row_from(*whole) for row, whole in zip(new, texts.unpacked(tx, new), strict=True)}
    return {row: known.get(row) or parsed[row] for row in stored}


def _row_from(status: Any, text: str) -> StoredRow:
    data = loads(text)
    about = {name: data["output"][name] for name in ("key", "position", "inputs", "value", "seconds", "chats")}
    costs = {name: data[name] for name in ("cost", "unpriced_calls")}
    return StoredRow(status=status, error=data.get("error"), **about, **costs)
