"""Reads, on a connection of their own so that a long one holds up no run; and waiting for a run's next event."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Collection
from typing import Any

from .._values.errors import StoreError
from . import notices
from .runs import ENDED, THE_END
from .transaction import Connection, Driver, Row, Transaction
from .worker import Job, Worker, as_ours, wake

_PROGRESS = "SELECT run, last_seq, state, updated_at FROM progress JOIN runs USING (run)"


class Followers:
    """Tasks that wait for runs to pass a `seq`. Commits and notices wake them, and one poll finds the rest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_run: dict[int, dict[asyncio.Future[None], int]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_run)

    def runs(self) -> list[int]:
        with self._lock:
            return list(self._by_run)

    def add(self, run: int, after: int, future: asyncio.Future[None]) -> None:
        with self._lock:
            self._by_run.setdefault(run, {})[future] = after

    def remove(self, run: int, future: asyncio.Future[None]) -> None:
        with self._lock:
            del self._by_run[run][future]
            if not self._by_run[run]:
                del self._by_run[run]

    def tell(self, last_seqs: dict[int, int], ended: Collection[int] = ()) -> None:
        with self._lock:
            due = [
                future
                for run, last_seq in last_seqs.items()
                for future, after in self._by_run.get(run, {}).items()
                if last_seq > after or (after == THE_END and run in ended)
            ]
        wake(due)


class Reader(Worker):
    def __init__(self, driver: Driver, followers: Followers, has_notices: bool) -> None:
        self._has_notices = has_notices
        self.look_at = 0.0
        """When the next slow poll is due."""
        self._followers = followers
        self._seen_until: float | None = None
        super().__init__(driver)

    def handle(self, connection: Connection, items: list[Job[Any]]) -> None:
        for index, job in enumerate(items):
            assert job.work is not None
            if job.future.cancelled():
                continue
            try:
                job.value = connection.transact(job.work, write=False)
            except Exception as error:
                job.error = as_ours(error, self.name)
                if type(error) is StoreError:  # each of the rest would wait as long again
                    self.fail(items[index + 1 :], error)
                    wake([job.future])
                    return
            wake([job.future])

    @property
    def wants_polling(self) -> bool:
        return bool(self._followers)

    def poll(self, connection: Connection) -> None:
        if not self._has_notices:
            self._tell(connection.transact(self._changes, write=False, patient=False))
        elif time.monotonic() >= self.look_at:
            self.look_at = time.monotonic() + notices.SLOW_POLL_SECONDS
            self._tell(connection.transact(self._last_seqs, write=False, patient=False))

    def _tell(self, rows: list[Row]) -> None:
        ended = {run for run, _, state, _ in rows if state in ENDED}
        self._followers.tell({run: last_seq for run, last_seq, _, _ in rows}, ended)

    def _last_seqs(self, tx: Transaction) -> list[Row]:
        followed = self._followers.runs()
        found = tx.rows_among(_PROGRESS + " WHERE run IN ({})", followed)
        deleted = set(followed).difference(row[0] for row in found)
        return found + [(run, THE_END + 1, None, None) for run in deleted]

    def start_following(self, tx: Transaction) -> None:
        """Changes from this transaction on will be found."""
        if self._seen_until is None and not self._has_notices:
            self._seen_until = tx.value("SELECT max(updated_at) FROM progress")

    def _changes(self, tx: Transaction) -> list[Row]:
        # SQLite's writers take turns, so a later commit has a later time, unless the clock was set back.
        seen_until = self._seen_until or 0.0
        since = seen_until if seen_until <= tx.now else tx.now - 1
        rows = tx.rows(f"{_PROGRESS} WHERE updated_at >= ?", since)
        self._seen_until = max((updated_at for *_, updated_at in rows), default=self._seen_until)
        return rows
