"""Telling a PostgreSQL server that is frozen from one that is busy.

TCP cannot, since a stopped process's host still answers for it. A timeout on statements would cut off a long copy
or prune. So a connection that hears nothing asks the server, on a second one, whether its statement is at work.
"""

from __future__ import annotations

import selectors
import time
from collections.abc import Generator
from typing import Any, Self, TypeVar

import psycopg

from .transaction import Row

T = TypeVar("T")

SILENCE_SECONDS = 15.0
_ASKS_PER_SILENCE = 3
_Selector: type[selectors.BaseSelector] = getattr(selectors, "PollSelector", selectors.SelectSelector)
"""Neither needs a file descriptor of its own."""


class NoAnswer(psycopg.OperationalError):
    pass


class WatchedConnection(psycopg.Connection[Row]):
    """It closes, and raises `NoAnswer`, once its server has given no sign of life for `SILENCE_SECONDS`."""

    _settings: dict[str, Any] | None = None
    """For the second connection, which itself asks nobody."""

    @classmethod
    def open(cls, settings: dict[str, Any]) -> Self:
        connection = cls._plain(settings)
        info = connection.info
        # Of several hosts, only this one knows.
        server = {"host": info.host, "hostaddr": info.hostaddr, "port": info.port}
        connection._settings = {
            **settings,
            **server,
            "connect_timeout": round(SILENCE_SECONDS / _ASKS_PER_SILENCE) or 1,
        }
        return connection

    @classmethod
    def _plain(cls, settings: dict[str, Any]) -> Self:
        # Nothing is prepared or set beyond a transaction, so a pooler in between does no harm.
        return cls.connect(autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **settings)

    def wait(self, gen: Generator[Any, Any, T], *_: Any, **__: Any) -> T:
        """psycopg runs each statement through this. `gen` yields the socket events that it needs to go on."""
        try:
            events = next(gen)
            while True:
                events = gen.send(self._ready(events))
        except StopIteration as end:
            value: T = end.value
            return value

    def _ready(self, events: int) -> int:
        with _Selector() as selector:
            selector.register(self.fileno(), events)
            pause = SILENCE_SECONDS / _ASKS_PER_SILENCE
            heard_at = asked_at = time.monotonic()
            is_suspect = False
            while not (found := selector.select(asked_at + pause - time.monotonic())):
                asked_at = time.monotonic()
                # The clock alone proves nothing: it may be this process that was frozen.
                if is_suspect and asked_at - heard_at >= SILENCE_SECONDS:
                    self.close()
                    raise NoAnswer(f"the server has given no sign of life for {SILENCE_SECONDS:g} s")
                is_suspect = not self._is_at_work()
                if not is_suspect:
                    heard_at = time.monotonic()
        return found[0][1]

    def _is_at_work(self) -> bool:
        if self._settings is None:
            return False
        # A pooler hides the session's pid, and then any answer has to do.
        is_idle = "SELECT 1 FROM pg_stat_activity WHERE pid = $1 AND state LIKE 'idle%'"
        try:
            with self._plain(self._settings) as other:
                return other.execute(is_idle, [self.info.backend_pid]).fetchone() is None
        except (psycopg.errors.ConnectionTimeout, NoAnswer):
            return False
        except psycopg.Error:
            return True  # a refusal, as for too many connections, is an answer too
