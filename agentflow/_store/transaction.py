"""What the store's logic needs of a database.

SQLite's writers take turns. PostgreSQL's work side by side, so a write locks what it reads in order to decide. Finding
a run with `runs.find`, `runs.get` or `runs.select` locks that run and its session.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar

from .notices import Line

T = TypeVar("T")
Row = tuple[Any, ...]

PAGE_ROWS = 512
_CHUNKS = (256, 64, 16)


class Clocks(NamedTuple):
    now: float
    up_since: float = 0.0
    """When the database's server started."""
    writer: int = 0
    """No other transaction has this number at the same time."""


class Transaction(ABC):
    """SQL has `?` for each value. Work on a transaction may run again, so it changes nothing else."""

    keeping = ""
    """At the end of a SELECT, this keeps others from deleting its rows."""

    def __init__(self) -> None:
        self.moved: dict[int, int] = {}
        """The last `seq` of each run that gained events."""
        self.has_erased = False
        """Whether it deleted text, which must then leave the database's log too."""

    @property
    @abstractmethod
    def clocks(self) -> Clocks: ...

    @property
    def now(self) -> float:
        """By the database's clock."""
        return self.clocks.now

    def rebuild_afterwards(self) -> None:  # noqa: B027
        """Have the database write its file anew, so that no stale copy of a deleted row stays in it."""

    def erased_text_left(self) -> str | None:
        """Why text that was deleted is still in the database's files, if it is known to be."""
        return None

    @abstractmethod
    def rows(self, sql: str, *values: Any) -> list[Row]: ...

    @abstractmethod
    def execute(self, sql: str, *values: Any) -> None:
        """It may wait for the next query or the commit, and then fail there."""

    @abstractmethod
    def pages(self, sql: str) -> Iterator[list[Row]]:
        """Rows that may not fit in memory."""

    def lock(self, *names: str) -> bool:
        """Keep out the other writers that lock one of these names. True if what was read before may be stale."""
        return False

    def lock_store(self) -> None:  # noqa: B027
        """Keep out all other writers."""

    def defer(self, sql: str, *values: Any) -> None:
        """Execute this by the commit, so that others who write the same rows hardly wait."""
        self.execute(sql, *values)

    def run_deferred(self) -> None:  # noqa: B027
        """For work that has to read what was deferred."""

    def caseless(self, text: str) -> str:
        """SQL for a text that a LIKE pattern in small letters matches in any case of its ASCII letters."""
        return text

    def tail(self, column: str, size: int) -> str:
        """SQL for the end of a text, with at least its last `size` bytes. SQLite is slow to count characters."""
        return f"CAST(substr(CAST({column} AS BLOB), -{size}) AS TEXT)"

    def new_run_number(self) -> int:
        return int(self.value("SELECT coalesce(max(run), 0) + 1 FROM runs"))

    def skip_used_run_numbers(self) -> None:  # noqa: B027
        """After runs were inserted with numbers of their own."""

    def row(self, sql: str, *values: Any) -> Row | None:
        return next(iter(self.rows(sql, *values)), None)

    def value(self, sql: str, *values: Any) -> Any:
        row = self.row(sql, *values)
        return None if row is None else row[0]

    def insert(self, table: str, rows: Sequence[Row], conflict: str = "") -> None:
        """Many rows a statement: each statement gives up the GIL, which a busy loop is slow to hand back."""
        for chunk in chunks(rows):
            self.execute(_insertion(table, len(chunk[0]), len(chunk), conflict), *chain.from_iterable(chunk))

    def rows_among(self, sql: str, keys: Collection[Any], *values: Any) -> list[Row]:
        """`sql` has `{}` for the list of keys, after its other values."""
        return [row for part in chunks(list(keys)) for row in self.rows(sql.format(marks(part)), *values, *part)]

    def execute_among(self, sql: str, keys: Collection[Any], *values: Any) -> None:
        for part in chunks(list(keys)):
            self.execute(sql.format(marks(part)), *values, *part)


class Connection(Protocol):
    def transact(self, work: Callable[[Transaction], T], *, write: bool, patient: bool = True) -> T:
        """Commit `work` once. Raises `StoreError` if the database is at fault; if `patient`, only after retries."""


class Work(Protocol):
    def wait(self) -> bool:
        """Block until there is something to do. False when it is time to close."""

    def drain(self, connection: Connection) -> None: ...


class Driver(Protocol):
    name: str
    """For errors. It holds no password."""

    def serve(self, work: Work) -> None:
        """Connect, check and migrate the format, do the work until it is over, and close."""

    def line(self) -> AbstractContextManager[Line]:
        """Open a line for notices to the store's other processes."""


def marks(values: Collection[Any]) -> str:
    return ",".join("?" * len(values))


def chunks(items: Sequence[T]) -> list[Sequence[T]]:
    """Of few sizes, so that prepared statements are used again."""
    if len(items) <= _CHUNKS[-1]:
        return [items] if items else []
    found, start = [], 0
    for size in _CHUNKS:
        while len(items) - start >= size:
            found.append(items[start : start + size])
            start += size
    return found + chunks(items[start:])


@lru_cache(256)
def _insertion(table: str, width: int, count: int, conflict: str) -> str:
    row = f"({marks(range(width))})"
    return f"INSERT INTO {table} VALUES {','.join([row] * count)} {conflict}"
