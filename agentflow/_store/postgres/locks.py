"""A transaction on PostgreSQL, and the locks that let writers of different runs work side by side.

Each writer holds advisory locks on what it writes. They cannot deadlock on those: a writer waits only for its first set
of locks, which it takes in order. If one that it needs later is taken, it starts again with all of them as its first
set. A clash over a row, such as a shared text, also starts it again, and after a few clashes it runs alone.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import psycopg
from psycopg import errors

from ..transaction import PAGE_ROWS, Clocks, Row, Transaction
from .session import Session, Statement

FROZEN_SECONDS = 5
"""A writer that stalls inside a transaction is cut off after this, since it holds up the others of its runs."""
MOST_LOCKS = 256
"""The server has room for a few thousand. A transaction that needs more than this locks the whole store."""
MOST_CLASHES = 3
MOST_UNSENT = 32

_CLASHES = (errors.UniqueViolation, errors.LockNotAvailable, errors.DeadlockDetected, errors.OutOfMemory)
_STORE_LOCK = int.from_bytes(b"AgFl")
_CLOCKS = "date_part('epoch', clock_timestamp()), date_part('epoch', pg_postmaster_start_time()), pg_backend_pid()"
_USE_SCHEMA = "set_config('search_path', 'agentflow', true)"
_BE_PATIENT = "set_config('lock_timeout', $1, true)"
_PREPARE_TO_WRITE = f"SELECT {_USE_SCHEMA}, {_BE_PATIENT}, set_config('idle_in_transaction_session_timeout', $2, true)"
# The other columns are worked out after the count, so once the locks are held.
_WAIT_FOR_LOCKS = (
    f"SELECT {_CLOCKS}, set_config('lock_timeout', '250ms', true), count(pg_advisory_xact_lock(key)) "
    "FROM unnest($1::bigint[]) key"
)
_PREPARE_TO_READ = f"SELECT {_CLOCKS}, {_USE_SCHEMA}"
_CUT_OFF_STALLED_WRITERS = (
    "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid) "
    f"WHERE locktype = 'advisory' AND (classid, objid, objsubid) = (0, {_STORE_LOCK}, 1) AND granted "
    "AND datname = current_database() AND wait_event = 'ClientRead' AND state_change < now() - $1::interval"
)


class StartAgain(Exception):
    """A lock is taken, and waiting for it now could deadlock."""


class Locks:
    """What a write has found that it needs, over all its attempts."""

    def __init__(self, connection: str) -> None:
        self.own = _key(f"connection {connection}")
        """With this, an attempt cannot look for its receipt while the commit of the one before is under way."""
        self.keys: set[int] = set()
        self.is_whole_store = False
        self._clashes = 0

    def count_clash(self, error: psycopg.Error) -> bool:
        """False if the error is no clash with another writer."""
        if self.is_whole_store or not isinstance(error, _CLASHES):
            return False
        self._clashes += 1
        self.is_whole_store = self._clashes >= MOST_CLASHES
        return True


def _patience() -> str:
    return f"{2 * FROZEN_SECONDS}s"


def _key(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()) >> 1


class LockingTransaction(Transaction):
    """Statements wait, in order, until the work needs an answer or commits. They then share one round trip."""

    def __init__(self, session: Session, locks: Locks | None) -> None:
        """A transaction without `locks` only reads."""
        super().__init__()
        self._session, self._locks = session, locks
        self._has_begun = False
        self._clocks: Clocks | None = None
        """None while it has yet to get the locks that it waits for."""
        self._unsent: list[Statement] = []
        self._deferred: list[Statement] = []
        if locks is not None and not locks.is_whole_store:
            self.keeping = " FOR KEY SHARE"

    @property
    def clocks(self) -> Clocks:
        if self._clocks is None:
            self._send()
        assert self._clocks is not None
        return self._clocks

    def _opening(self) -> list[Statement]:
        locks = self._locks
        if locks is None:
            return [("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", ()), (_PREPARE_TO_READ, ())]
        prepare, keys = _PREPARE_TO_WRITE, [_STORE_LOCK]
        if not locks.is_whole_store:
            prepare += f", pg_advisory_xact_lock_shared({_STORE_LOCK})"
            keys = [locks.own, *sorted(locks.keys)]
        begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
        return [(begin, ()), (prepare, [_patience(), f"{FROZEN_SECONDS}s"]), (_WAIT_FOR_LOCKS, [keys])]

    def _send(self) -> list[Row]:
        """Returns the rows of the last statement."""
        statements = self._unsent if self._has_begun else self._opening() + self._unsent
        self._has_begun, self._unsent = True, []
        rows: list[Row] = []
        try:
            for (sql, _), rows in zip(statements, self._session.exchange(statements), strict=True):
                if sql in (_WAIT_FOR_LOCKS, _PREPARE_TO_READ):
                    self._clocks = Clocks(*rows[0][:3])
        except errors.LockNotAvailable as error:
            if self._clocks is not None:
                raise
            self.roll_back()
            # The server ends an idle transaction by itself, but not one that stalled halfway through a sending.
            if self._session.rows(_CUT_OFF_STALLED_WRITERS, f"{FROZEN_SECONDS}s"):
                raise StartAgain from None
            raise psycopg.OperationalError(str(error)) from None  # After so long, it is no mere clash.
        return rows

    def commit(self) -> None:
        if self._locks is not None:
            self._unsent += [*self._deferred, ("COMMIT", ())]
            self._send()
        elif self._has_begun:
            self._session.send([("COMMIT", ())])

    def roll_back(self) -> None:
        if self._has_begun:
            self._has_begun = False
            with suppress(psycopg.Error):
                self._session.rows("ROLLBACK")

    def lock(self, *names: str) -> bool:
        locks = self._locks
        if locks is None or locks.is_whole_store:
            return False
        keys, is_first = sorted(set(map(_key, names)) - locks.keys), not locks.keys
        if not keys:
            return False
        locks.keys.update(keys)
        if len(locks.keys) > MOST_LOCKS:
            self.lock_store()
        if not self._has_begun:
            return False  # Its opening takes them.
        if is_first:
            if self._unsent:
                self._send()
            self._unsent, self._clocks = [(f"SELECT {_BE_PATIENT}", [_patience()]), (_WAIT_FOR_LOCKS, [keys])], None
        elif not self.value("SELECT bool_and(pg_try_advisory_xact_lock(key)) FROM unnest(?::bigint[]) key", keys):
            raise StartAgain
        return True

    def lock_store(self) -> None:
        if self._locks is not None and not self._locks.is_whole_store:
            self._locks.is_whole_store = True
            raise StartAgain

    def rows(self, sql: str, *values: Any) -> list[Row]:
        self._unsent.append((_numbered(sql), values))
        return self._send()

    def execute(self, sql: str, *values: Any) -> None:
        self._unsent.append((_numbered(sql), values))
        if len(self._unsent) >= MOST_UNSENT:
            self._send()

    def defer(self, sql: str, *values: Any) -> None:
        self._deferred.append((_numbered(sql), values))

    def run_deferred(self) -> None:
        self._unsent += self._deferred
        self._deferred = []

    def pages(self, sql: str) -> Iterator[list[Row]]:
        self.execute(f"DECLARE pages CURSOR FOR {sql}")
        while rows := self.rows(f"FETCH {PAGE_ROWS} FROM pages"):
            yield rows
        self.execute("CLOSE pages")

    def caseless(self, text: str) -> str:
        """In a locale other than C, ILIKE takes three times as long."""
        return f'lower({text} COLLATE "C")'

    def tail(self, column: str, size: int) -> str:
        """Counting its characters for `right` takes longer than matching all of it."""
        return column

    def new_run_number(self) -> int:
        return int(self.value("SELECT nextval('run_numbers')"))

    def skip_used_run_numbers(self) -> None:
        self.execute("SELECT setval('run_numbers', coalesce(max(run), 0) + 1, false) FROM runs")


@lru_cache(512)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
