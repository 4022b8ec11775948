"""Committing each piece of work exactly once, through clashes, lost replies and restarts of the server."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psycopg

from ..._values.errors import StoreError
from ..transaction import Transaction
from . import session
from .locks import LockingTransaction, Locks, StartAgain
from .session import NoSignOfLife, Session

T = TypeVar("T")

OUTAGE_PATIENCE = 30.0
UNANSWERED_SECONDS = 13.0
"""A server that has neither answered nor refused for so long is frozen or out of reach, and is not waited for."""
REST_SECONDS = 3.0
"""For so long after such a server has failed one caller, it fails the next ones at once."""

_RECEIPT = (
    "INSERT INTO receipts VALUES (?, ?, now()) "
    "ON CONFLICT (connection) DO UPDATE SET number = excluded.number, time = excluded.time"
)


class Silence:
    """How long the server has left this process's connections without an answer."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.problem = ""
        self.fails_until = 0.0

    def note(self, since: float, problem: str) -> None:
        self.since, self.problem = min(since, self.since or since), problem
        if time.monotonic() - self.since >= UNANSWERED_SECONDS:
            self.fails_until = time.monotonic() + REST_SECONDS

    def end(self) -> None:
        self.since, self.fails_until = None, 0.0


class Connection:
    def __init__(self, settings: dict[str, Any], name: str, silence: Silence) -> None:
        self._settings, self._name, self._silence = settings, name, silence
        self._session: Session | None = None
        self._id = os.urandom(8).hex()
        self._writes = 0

    def transact(self, work: Callable[[Transaction], T], *, write: bool, patient: bool = True) -> T:
        deadline = time.monotonic() + (OUTAGE_PATIENCE if patient else 0)
        self._writes += write
        locks = Locks(self._id) if write else None
        unsure: list[T] = []
        while (began := time.monotonic()) >= self._silence.fails_until:
            try:
                value = self._attempt(work, locks, unsure)
                self._silence.end()
                return value
            except StartAgain:
                continue
            except psycopg.Error as error:
                if locks is not None and locks.count_clash(error):
                    continue
                if isinstance(error, psycopg.DataError | psycopg.IntegrityError):
                    raise  # It is the fault of one piece of work, not of the server.
                problem = self._described(error)
                if isinstance(error, NoSignOfLife):
                    self._silence.note(time.monotonic() - session.SILENCE_SECONDS, problem)
                elif isinstance(error, psycopg.errors.ConnectionTimeout):
                    self._silence.note(began, problem)
                else:
                    self._silence.end()
            is_cut_off = self._session is None or self._session.closed
            if is_cut_off:
                self._disconnect()
            if not is_cut_off or time.monotonic() >= deadline:
                raise StoreError(f"The store {self._name} cannot be used: {problem}")
            time.sleep(0.1)
        self._disconnect()
        raise StoreError(f"The store {self._name} does not answer: {self._silence.problem}")

    def _attempt(self, work: Callable[[Transaction], T], locks: Locks | None, unsure: list[T]) -> T:
        """`unsure` keeps the value of an attempt whose commit was sent, in case its reply is lost."""
        if self._session is None:
            self._session = Session(self._settings)
            self._session.prepare_statements()
        tx = LockingTransaction(self._session, locks)
        try:
            if not unsure or tx.value("SELECT number FROM receipts WHERE connection = ?", self._id) != self._writes:
                unsure.clear()
                value = work(tx)
            else:
                value = unsure[0]
            if locks is not None:
                unsure[:] = [value]
                tx.defer(_RECEIPT, self._id, self._writes)
            tx.commit()
        except BaseException:
            tx.roll_back()
            raise
        return value

    def _described(self, error: psycopg.Error) -> str:
        text = " ".join(str(error).split())
        for secret in filter(None, map(self._settings.get, ("password", "sslpassword"))):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text

    def _disconnect(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session = None

    def close(self) -> None:
        if self._session is not None and self._writes:
            with suppress(psycopg.Error):
                stale = "connection = $1 OR time < now() - interval '1 day'"
                self._session.rows(f"DELETE FROM agentflow.receipts WHERE {stale}", self._id)
        self._disconnect()
