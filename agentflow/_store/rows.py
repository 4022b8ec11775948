"""Reading a batch's rows. Each is kept among its run's results, where its `stop_reason` tells it from a chat."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._values.rows import ROW, StoredRow
from . import texts
from .codec import loads
from .runs import Run
from .transaction import Row, Transaction

_OF_A_RUN = "FROM results WHERE run = ? AND stop_reason = ? AND chat LIKE ?"
ROW_KEYS = '"/'
"""How the stored id of every row begins."""
_IDS = f"{ROW_KEYS}%"


def statuses(tx: Transaction, run: Run) -> dict[str, str]:
    return {loads(chat): status for chat, status in tx.rows(f"SELECT chat, status {_OF_A_RUN}", run.number, ROW, _IDS)}


def count_failed(tx: Transaction, run: Run) -> int:
    return int(tx.value(f"SELECT count(*) {_OF_A_RUN} AND status = 'failed'", run.number, ROW, _IDS))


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
