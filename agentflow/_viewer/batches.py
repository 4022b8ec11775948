"""The rows of the batches that were last looked at.

A row is stored as JSON, which SQL can neither sort nor compare. So for that the rows are read once, and later only
those that have changed.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._store import reports, rows, runs
from .._store.comparison import Comparison, compare
from .._store.transaction import Row, Transaction
from .._store.views import RunSummary
from .._values.rows import StoredRow
from . import shapes
from .shapes import Shape

SECONDS_KEPT = 300
"""After the last request, so that a large or an erased batch does not stay in memory."""


@dataclass(frozen=True)
class Table:
    """A batch as of one summary, which changes with every write to its run."""

    summary: RunSummary
    stored: dict[Row, StoredRow]

    @cached_property
    def rows(self) -> list[StoredRow]:
        return sorted(self.stored.values(), key=lambda row: row.position)

    def holding(self, phrase: str) -> list[StoredRow]:
        if not phrase:
            return self.rows
        phrase = phrase.lower()
        return [row for row, text in zip(self.rows, self._texts, strict=True) if phrase in text]

    @cached_property
    def _texts(self) -> list[str]:
        cells = ((row.key, row.error, *row.inputs.values(), *outputs_of(row).values()) for row in self.rows)
        return ["\0".join(map(text_of, its)).lower() for its in cells]


class Batches:
    """Only the store's reading thread uses what is kept, apart from dropping it."""

    def __init__(self) -> None:
        self._tables: list[Table] = []
        """The last two, since a comparison has two sides."""
        self._compared: dict[tuple[RunSummary, ...], Comparison] = {}
        self._expiry: asyncio.TimerHandle | None = None

    def table(self, tx: Transaction, run: runs.Run) -> Table:
        now, kept = reports.summary(tx, run), self._tables
        table = self._kept_of(now)
        others = [other for other in kept if other is not table]
        if table is None or table.summary != now:
            table = Table(now, rows.read_again(tx, run, {} if table is None else table.stored))
        self._tables = [*others[-1:], table]
        return table

    def comparison(self, tx: Transaction, before: runs.Run, after: runs.Run) -> Comparison:
        sides = (reports.summary(tx, before), reports.summary(tx, after))
        found = self._compared.get(sides)
        if found is None:
            found = compare(tx, before, after, rows_of=lambda tx, run: self.table(tx, run).rows)
            # Other runs may be in a session, where erasing a turn changes them and not their summaries.
            if found.unit == "row":
                self._compared = {sides: found}
        return found

    def keep(self) -> None:
        """Call it on the event loop, with each request."""
        if self._expiry is not None:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(SECONDS_KEPT, self._drop)

    def _drop(self) -> None:
        self._tables, self._compared = [], {}

    def _kept_of(self, now: RunSummary) -> Table | None:
        """A new run may get the number of one that was deleted, but not its time."""
        for table in self._tables:
            if (table.summary.cursor, table.summary.created_at) == (now.cursor, now.created_at):
                return table
        return None


def outputs_of(row: StoredRow) -> Shape:
    if row.value is None:
        return {}
    return row.value if isinstance(row.value, dict) else {"value": row.value}


def text_of(value: Any) -> str:
    return "" if value is None else str(shapes.fields({"": value})[0]["text"])
