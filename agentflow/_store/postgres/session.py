"""One connection to PostgreSQL. It sends many statements in a round trip, and notices a server that has gone silent."""

from __future__ import annotations

import itertools
import selectors
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import psycopg
from psycopg import errors, pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq.abc import PGresult

from ..transaction import Row

SILENCE_SECONDS = 9.0
"""A statement fails once the server has given no sign of life for so long."""
_ASKS_PER_SILENCE = 3
MOST_PREPARED, LONGEST_PREPARED = 200, 1000
"""Statements for each connection, and characters for each statement. The server keeps them all in memory."""

Statement = tuple[str, Sequence[Any]]
"""SQL with $1, $2 and so on, and their values."""
_Signature = tuple[bytes, tuple[int, ...]]
"""SQL, and the types of its values."""


class NoSignOfLife(psycopg.OperationalError):
    pass


class Session:
    """Through a pooler, nothing is prepared or set beyond a transaction, so the pooler does no harm.

    It uses libpq's pipeline directly. psycopg's own writes to the socket after each statement, which costs as much CPU
    as a round trip.
    """

    def __init__(self, settings: dict[str, Any], *, listens: bool = False) -> None:
        self._listens = listens
        self._raw = psycopg.connect(autocommit=True, **settings)
        info = self._raw.info
        # Of several hosts, only this one knows the session.
        self._settings = {**settings, "host": info.host, "hostaddr": info.hostaddr, "port": info.port}
        self._wire, self._adapter = self._raw.pgconn, Transformer(self._raw)
        self._wire.enter_pipeline_mode()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.fileno(), selectors.EVENT_READ)
        self._unanswered = 0
        self._prepared: dict[_Signature, bytes] = {}
        self._numbers = itertools.count()
        self._awaited: deque[_Signature | None] = deque()
        """For each result to come, what it has prepared. None for that of a statement."""
        self._may_prepare = False

    def prepare_statements(self) -> None:
        """From now on, unless a pooler is in between. Parsing would be half of the server's work for a small commit."""
        self._may_prepare = self.rows("SELECT pg_backend_pid()") == [(self._wire.backend_pid,)]

    @property
    def closed(self) -> bool:
        return self._raw.closed

    def fileno(self) -> int:
        return self._wire.socket

    def close(self) -> None:
        self._selector.close()
        self._raw.close()

    def rows(self, sql: str, *values: Any) -> list[Row]:
        [rows] = self.exchange([(sql, values)])
        return rows

    def exchange(self, statements: Sequence[Statement]) -> Iterator[list[Row]]:
        """Gives the rows of each statement in turn, and raises in place of the first that has failed."""
        self.send(statements)
        results: list[PGresult] = []
        try:
            while self._unanswered:
                results = self._receive()
        except BaseException:
            self.close()
            raise
        while not self._listens and self._wire.notifies():
            pass  # Behind a pooler, any connection may get notices.
        return map(self._rows_of, results)

    def send(self, statements: Sequence[Statement]) -> None:
        """Do not wait for the answer. The next exchange drops it."""
        adapter, wire, commands = self._adapter, self._wire, []
        for sql, values in statements:
            dumped = adapter.dump_sequence(values, [PyFormat.AUTO] * len(values))
            commands.append((sql.encode(), dumped, tuple(adapter.types or ()), adapter.formats))
        try:
            for command in commands:
                self._queue(*command)
            wire.pipeline_sync()
            self._unanswered += 1
            while wire.flush():
                self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)
        except BaseException:
            self.close()
            raise

    def _queue(self, sql: bytes, values: Any, types: tuple[int, ...], formats: Any) -> None:
        wire, name = self._wire, self._prepared.get((sql, types))
        if name is None and self._may_prepare and len(self._prepared) < MOST_PREPARED and _is_worth_preparing(sql):
            name = self._prepared[sql, types] = b"agentflow%d" % next(self._numbers)
            wire.send_prepare(name, sql, types)
            self._awaited.append((sql, types))
        if name is None:
            wire.send_query_params(sql, values, types, formats)
        else:
            wire.send_query_prepared(name, values, formats)
        self._awaited.append(None)

    def notifications(self) -> Iterator[tuple[str, str]]:
        """Those that have arrived, each as its channel and payload."""
        self._wire.consume_input()
        while found := self._wire.notifies():
            yield found.relname.decode(), found.extra.decode()

    def _receive(self) -> list[PGresult]:
        wire = self._wire
        results: list[PGresult] = []
        while True:
            while wire.is_busy():
                self._wait(selectors.EVENT_READ)
            result = wire.get_result()
            if result is not None and result.status == pq.ExecStatus.PIPELINE_SYNC:
                self._unanswered -= 1
                return results
            if result is not None:
                signature = self._awaited.popleft() if self._awaited else None
                if signature is None:
                    results.append(result)
                elif result.status != pq.ExecStatus.COMMAND_OK:
                    del self._prepared[signature]
                    results.append(result)
            if self.closed:
                raise psycopg.OperationalError(wire.get_error_message())

    def _rows_of(self, result: PGresult) -> list[Row]:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(result)
        if not result.ntuples:
            return []
        self._adapter.set_pgresult(result)
        rows = self._adapter.load_rows(0, result.ntuples, tuple)
        self._adapter.set_pgresult(None)
        return rows

    def _wait(self, events: int) -> None:
        """Wait for the socket, for as long as the server is at work.

        TCP cannot tell a frozen server from a busy one, since a stopped process's host still answers for it. A timeout
        on statements would cut off a long copy or prune. So in a silence, a second connection asks the server.
        """
        self._selector.modify(self.fileno(), events)
        pause = SILENCE_SECONDS / _ASKS_PER_SILENCE
        heard_at = asked_at = time.monotonic()
        while not self._selector.select(asked_at + pause - time.monotonic()):
            asked_at = time.monotonic()
            if self._is_at_work(pause):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at >= SILENCE_SECONDS and not self._selector.select(0):
                raise NoSignOfLife(f"the server has given no sign of life for {SILENCE_SECONDS:g} s")
        self._wire.consume_input()

    def _is_at_work(self, seconds: float) -> bool:
        try:
            other = _Probe({**self._settings, "connect_timeout": max(round(seconds), 1)})
        except errors.ConnectionTimeout:
            return False
        except psycopg.Error:
            return True  # A refusal, as for too many connections, is an answer too.
        # A pooler hides the session's pid, and then any answer has to do.
        is_idle = "SELECT 1 FROM pg_stat_activity WHERE pid = $1 AND state LIKE 'idle%'"
        try:
            with closing(other):
                return not other.rows(is_idle, self._wire.backend_pid)
        except psycopg.Error:
            return False


def _is_worth_preparing(sql: bytes) -> bool:
    """Not a search, whose plan for a table that was small would be kept when it has grown."""
    return len(sql) <= LONGEST_PREPARED and sql.startswith((b"INSERT", b"SELECT")) and b"WHERE" not in sql


class _Probe(Session):
    """The second connection, which asks no third."""

    def _is_at_work(self, seconds: float) -> bool:
        raise NoSignOfLife
