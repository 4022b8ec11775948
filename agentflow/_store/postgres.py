"""A store in the schema `agentflow` of a PostgreSQL database.

Writers of different runs work side by side, each under advisory locks on what it writes. They cannot deadlock on
those: a writer waits only for its first set of locks, which it takes in order. If one that it needs later is taken,
it starts again with all of them as its first set. A clash over a row, such as a shared text, also starts it again,
and after a few clashes it runs alone.
"""

from __future__ import annotations

import itertools
import os
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import lru_cache
from hashlib import blake2b
from typing import Any, TypeVar
from urllib.parse import unquote

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import SQL, Identifier, quote

from .._values.errors import ConfigError, StoreError
from . import schema
from .notices import SLOW_POLL_SECONDS, Notices
from .transaction import PAGE_ROWS, Row, Transaction, Work

T = TypeVar("T")

OUTAGE_PATIENCE = 30.0
FROZEN_SECONDS = 5
"""A writer that stalls inside a transaction is cut off after this, since it holds up the others of its runs."""
MOST_LOCKS = 256
"""The server has room for a few thousand. A transaction that needs more than this locks the whole store."""
MOST_CLASHES = 3
GATHER_SECONDS = 0.01
"""Between two sendings of notices."""

_STORE_LOCK = int.from_bytes(b"AgFl")
_WAIT_FOR_LOCKS = "SET LOCAL lock_timeout = '10s'"
_WAIT_FOR_ROWS = "SET LOCAL lock_timeout = '250ms'"
_CLASHES = (errors.UniqueViolation, errors.LockNotAvailable, errors.DeadlockDetected, errors.OutOfMemory)
_CLOCKS = (
    "SELECT date_part('epoch', clock_timestamp()), date_part('epoch', pg_postmaster_start_time()), pg_backend_pid()"
)
_DEFAULTS = {
    "application_name": "agentflow",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
_RECEIPTS = "CREATE TABLE receipts (connection TEXT PRIMARY KEY, number BIGINT NOT NULL, time TIMESTAMPTZ NOT NULL)"
_SECOND_FORMAT = (
    "CREATE SEQUENCE run_numbers",
    # Any role of the database may listen on a channel whose name it knows, so only readers of this table know ours.
    "CREATE TABLE channel AS SELECT md5(gen_random_uuid()::text) AS name",
)
_BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL search_path = agentflow; {_CLOCKS}"
_BEGIN_WRITE = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL search_path = agentflow; "
    "SET LOCAL idle_in_transaction_session_timeout = '{}s'"
)

SILENCE_SECONDS = 9.0
_ASKS_PER_SILENCE = 3
UNANSWERED_SECONDS = 13.0
"""A server that has neither answered nor refused for so long is frozen or out of reach, and is not waited for."""
_REST_SECONDS = 3.0
"""For so long after such a server has failed one caller, it fails the next ones at once."""


class PostgresDriver:
    def __init__(self, url: str, name: str, *, create: bool) -> None:
        self.name = name
        self._create = create
        self._is_checked = False
        self._settings = {**_DEFAULTS, **_parsed(url, name), "client_encoding": "UTF8"}
        self._silence = _Silence()

    def serve(self, work: Work) -> None:
        with closing(_Connection(self._settings, self.name, self._silence)) as connection:
            if not self._is_checked:
                self._check(connection)
                self._is_checked = True
            while work.wait():
                work.drain(connection)

    def carry(self, notices: Notices) -> None:
        bell, clapper = socket.socketpair()
        clapper.setblocking(False)

        def ring() -> None:
            with suppress(OSError):  # It is ringing already, or closed.
                clapper.send(b"!")

        notices.ring = ring
        with bell, clapper:
            while notices.has_unsent or not notices.is_closing:
                try:
                    with closing(_Session(self._settings)) as session:
                        session.carry(notices, bell)
                except (psycopg.Error, OSError):
                    notices.take()  # The slow poll makes up for these.
                    bell.settimeout(SLOW_POLL_SECONDS)
                    with suppress(TimeoutError):
                        if not notices.is_closing:
                            bell.recv(4096)
                            time.sleep(0.1)

    def _check(self, connection: _Connection) -> None:
        # Not patient: a wrong address or password should be told at once.
        version = connection.transact(self._version, write=False, patient=False)
        if version == 0 and not self._create:
            raise StoreError(f"There is no store in {self.name}.")
        if version < len(schema.MIGRATIONS):
            connection.transact(self._migrate, write=True)

    def _version(self, tx: Transaction) -> int:
        if (encoding := tx.value("SHOW server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"The store {self.name} needs a database in UTF8, not {encoding}.")
        tables = {name for (name,) in tx.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'agentflow'")}
        if tables and not tables >= {"migrations", "receipts"}:
            raise StoreError(f"The schema `agentflow` in {self.name} is another program's, not an agentflow store.")
        return schema.applied(tx, self.name) if tables else 0

    def _migrate(self, tx: Transaction) -> None:
        tx.lock_store()
        version = self._version(tx)
        schema.refuse_if_in_use(tx, version, self.name)
        if version == 0:
            # An administrator may have made it, for a role that cannot.
            if not tx.row("SELECT 1 FROM pg_namespace WHERE nspname = 'agentflow'"):
                tx.execute("CREATE SCHEMA agentflow")
            tx.execute(_RECEIPTS)
        # A view that is replaced, not dropped, keeps its grants and the views that users have built on it.
        schema.migrate(
            tx, version, key="BIGINT PRIMARY KEY", real="DOUBLE PRECISION", renew_view="CREATE OR REPLACE VIEW"
        )
        if version < 2:
            for statement in _SECOND_FORMAT:
                tx.execute(statement)
            tx.skip_used_run_numbers()


def _parsed(url: str, name: str) -> dict[str, Any]:
    """libpq's errors quote the URL, and would quote a password that it took for a host, a port or a database."""
    address, _, query = url.partition("://")[2].partition("?")
    has_stray_at = address.count("@") > 1 or "@" in address.partition("/")[2] or "@" in query
    with suppress(psycopg.Error, ValueError):
        if not has_stray_at and not name.endswith("://...") and "\0" not in unquote(url):
            return conninfo_to_dict(url)
    raise ConfigError(
        f"The URL of the store {name} is malformed. Check its parameters, and percent-encode any of @ / ? % "
        "in its user and password."
    )


class _Silence:
    """How long the server has left this process's connections without an answer."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.problem = ""
        self.fails_until = 0.0

    def note(self, since: float, problem: str) -> None:
        self.since, self.problem = min(since, self.since or since), problem
        if time.monotonic() - self.since >= UNANSWERED_SECONDS:
            self.fails_until = time.monotonic() + _REST_SECONDS

    def end(self) -> None:
        self.since, self.fails_until = None, 0.0


class _NoSignOfLife(psycopg.OperationalError):
    pass


class _StartAgain(Exception):
    """A lock is taken, and waiting for it now could deadlock."""


class _Locks:
    """What a write has found that it needs, over all its attempts."""

    def __init__(self, connection: str) -> None:
        self.own = _key(f"connection {connection}")
        """With this, an attempt cannot look for its receipt while the commit of the one before is under way."""
        self.keys: set[int] = set()
        self.is_whole_store = False
        self.clashes = 0


def _key(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()) >> 1


class _Connection:
    def __init__(self, settings: dict[str, Any], name: str, silence: _Silence) -> None:
        self._settings, self._name, self._silence = settings, name, silence
        self._raw: _Session | None = None
        self._id = os.urandom(8).hex()
        self._writes = 0

    def transact(self, work: Callable[[Transaction], T], *, write: bool, patient: bool = True) -> T:
        deadline = time.monotonic() + (OUTAGE_PATIENCE if patient else 0)
        self._writes += write
        locks = _Locks(self._id) if write else None
        unsure: list[T] = []
        while (began := time.monotonic()) >= self._silence.fails_until:
            try:
                value = self._attempt(work, locks, unsure)
                self._silence.end()
                return value
            except _StartAgain:
                continue
            except psycopg.Error as error:
                if isinstance(error, _CLASHES) and locks is not None and not locks.is_whole_store:
                    locks.clashes += 1
                    locks.is_whole_store = locks.clashes >= MOST_CLASHES
                    continue
                if isinstance(error, psycopg.DataError | psycopg.IntegrityError):
                    raise  # the fault of one piece of work, not of the server
                problem = self._described(error)
                if isinstance(error, _NoSignOfLife):
                    self._silence.note(time.monotonic() - SILENCE_SECONDS, problem)
                elif isinstance(error, errors.ConnectionTimeout):
                    self._silence.note(began, problem)
                else:
                    self._silence.end()
                is_cut_off = self._raw is None or self._raw.closed
            if is_cut_off:
                self._disconnect()
            if not is_cut_off or time.monotonic() >= deadline:
                raise StoreError(f"The store {self._name} cannot be used: {problem}")
            time.sleep(0.1)
        self._disconnect()
        raise StoreError(f"The store {self._name} does not answer: {self._silence.problem}")

    def _attempt(self, work: Callable[[Transaction], T], locks: _Locks | None, unsure: list[T]) -> T:
        """`unsure` keeps the value of an attempt whose commit was sent, in case its reply is lost."""
        if self._raw is None:
            self._raw = _Session(self._settings)
        try:
            tx = _Transaction(self._raw, locks)
            if not (unsure and tx.value("SELECT number FROM receipts WHERE connection = ?", self._id) == self._writes):
                unsure.clear()
                value = work(tx)
                if locks is not None:
                    unsure.append(value)
            else:
                value = unsure[0]
            self._raw.execute("COMMIT" if locks is None else "; ".join([*tx.deferred, self._receipt(), "COMMIT"]))
        except BaseException:
            with suppress(psycopg.Error):
                self._raw.execute("ROLLBACK")
            raise
        return value

    def _receipt(self) -> str:
        return (
            f"INSERT INTO receipts VALUES ('{self._id}', {self._writes}, now()) "
            "ON CONFLICT (connection) DO UPDATE SET number = excluded.number, time = excluded.time"
        )

    def _described(self, error: psycopg.Error) -> str:
        text = " ".join(str(error).split())
        for secret in filter(None, map(self._settings.get, ("password", "sslpassword"))):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text

    def _disconnect(self) -> None:
        if self._raw is not None:
            self._raw.close()
            self._raw = None

    def close(self) -> None:
        if self._raw is not None and self._writes:
            with suppress(psycopg.Error):
                stale = "connection = $1 OR time < now() - interval '1 day'"
                self._raw.execute(f"DELETE FROM agentflow.receipts WHERE {stale}", [self._id])
        self._disconnect()


class _Transaction(Transaction):
    like = "ILIKE"

    def __init__(self, raw: _Session, locks: _Locks | None) -> None:
        """A transaction without `locks` only reads."""
        super().__init__(0.0)
        self.deferred: list[str] = []
        self._raw, self._locks = raw, locks
        begin = _BEGIN_WRITE.format(FROZEN_SECONDS)
        if locks is None:
            self._read_clocks(_BEGIN_READ)
        elif locks.is_whole_store:
            self._read_clocks(f"{begin}; {_WAIT_FOR_LOCKS}; SELECT pg_advisory_xact_lock({_STORE_LOCK}); {_CLOCKS}")
        else:
            self.keeping = " FOR KEY SHARE"
            begin += f"; {_WAIT_FOR_LOCKS}; SELECT pg_advisory_xact_lock_shared({_STORE_LOCK})"
            self._wait_for([locks.own, *sorted(locks.keys)], begin)

    def _read_clocks(self, sql: str) -> None:
        results = self._raw.execute(sql)
        while results.nextset():
            pass
        [(self.now, self.up_since, self.writer)] = results.fetchall()

    def _wait_for(self, keys: list[int], before: str) -> None:
        locking = f"SELECT count(pg_advisory_xact_lock(key)) FROM unnest(ARRAY{keys}::bigint[]) key"
        try:
            self._read_clocks(f"{before}; {locking}; {_WAIT_FOR_ROWS}; {_CLOCKS}")
        except errors.LockNotAvailable as error:
            raise psycopg.OperationalError(str(error)) from None  # After so long, it is no mere clash.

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
        elif is_first:
            self._wait_for(keys, _WAIT_FOR_LOCKS)
        elif not self.value("SELECT bool_and(pg_try_advisory_xact_lock(key)) FROM unnest(?::bigint[]) key", keys):
            raise _StartAgain
        return True

    def lock_store(self) -> None:
        if self._locks is not None and not self._locks.is_whole_store:
            self._locks.is_whole_store = True
            raise _StartAgain

    def defer(self, sql: str, *values: Any) -> None:
        self.deferred.append(sql.replace("?", "{}").format(*map(quote, values)))

    def run_deferred(self) -> None:
        if self.deferred:
            self._raw.execute("; ".join(self.deferred))
            self.deferred.clear()

    def tail(self, column: str, size: int) -> str:
        return f"right({column}, {size})"

    def new_run_number(self) -> int:
        return int(self.value("SELECT nextval('run_numbers')"))

    def skip_used_run_numbers(self) -> None:
        self.execute("SELECT setval('run_numbers', coalesce(max(run), 0) + 1, false) FROM runs")

    def rows(self, sql: str, *values: Any) -> list[Row]:
        return self._raw.execute(_numbered(sql), values or None).fetchall()

    def execute(self, sql: str, *values: Any) -> None:
        self._raw.execute(_numbered(sql), values or None)

    def pages(self, sql: str) -> Iterator[list[Row]]:
        self.execute(f"DECLARE pages CURSOR FOR {sql}")
        while rows := self.rows(f"FETCH {PAGE_ROWS} FROM pages"):
            yield rows
        self.execute("CLOSE pages")


@lru_cache(512)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


class _Session:
    """One connection, which fails once its server has given no sign of life for `SILENCE_SECONDS`.

    TCP cannot tell a frozen server from a busy one, since a stopped process's host still answers for it. A timeout on
    statements would cut off a long copy or prune. So while a statement has no answer, a thread asks the server, on a
    second connection, whether it is at work.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._raw = _connect(settings)
        info = self._raw.info
        # Of several hosts, only this one knows the session.
        self._settings = {**settings, "host": info.host, "hostaddr": info.hostaddr, "port": info.port}
        self._pid = info.backend_pid
        self._socket = _socket_of(self._raw)
        # Behind a pooler, any connection may get notices, which psycopg would keep if it had no handler.
        self._raw.add_notify_handler(lambda _: None)
        self._sent_at: float | None = None
        """When the statement that is being waited for was sent."""
        self._gave_up = False
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="agentflow-store-watch", daemon=True)
        self._watcher.start()

    @property
    def closed(self) -> bool:
        return self._raw.closed

    def execute(self, sql: str, values: Any = None) -> psycopg.Cursor[Row]:
        self._sent_at = time.monotonic()
        try:
            return self._raw.execute(sql, values)
        except psycopg.OperationalError:
            if not self._gave_up:
                raise
            self._raw.close()
            raise _NoSignOfLife(f"the server has given no sign of life for {SILENCE_SECONDS:g} s") from None
        finally:
            self._sent_at = None

    def carry(self, notices: Notices, bell: socket.socket) -> None:
        """Notices go in transactions of their own, because those that notify commit one at a time."""
        [(secret,)] = self.execute("SELECT name FROM agentflow.channel").fetchall()

        def hear(channel: str, payload: str) -> None:
            notices.deliver(channel.removeprefix(secret), payload)

        self._raw.add_notify_handler(lambda notice: hear(notice.channel, notice.payload))
        topics: set[str] = set()
        send_at = 0.0
        with selectors.DefaultSelector() as selector:
            selector.register(bell, selectors.EVENT_READ)
            selector.register(self._socket, selectors.EVENT_READ)
            while notices.has_unsent or not notices.is_closing:
                before, topics = topics, set(notices.hearers)
                for topic in topics ^ before:
                    verb = SQL("LISTEN {}") if topic in topics else SQL("UNLISTEN {}")
                    self.execute(verb.format(Identifier(secret + topic)).as_string())
                    notices.deliver(topic, "[]")
                if notices.has_unsent and (notices.is_closing or time.monotonic() >= send_at):
                    channels, payloads = zip(*notices.take(), strict=True)
                    sql = "SELECT count(pg_notify($1 || c, p)) FROM unnest($2::text[], $3::text[]) AS sent (c, p)"
                    self.execute(sql, [secret, list(channels), list(payloads)])
                    send_at = time.monotonic() + GATHER_SECONDS
                    continue
                for ready, _ in selector.select(send_at - time.monotonic() if notices.has_unsent else None):
                    if ready.fileobj is bell:
                        bell.recv(4096)
                        continue
                    self._raw.pgconn.consume_input()
                    while notice := self._raw.pgconn.notifies():
                        hear(notice.relname.decode(), notice.extra.decode())

    def close(self) -> None:
        self._closing.set()
        self._raw.close()
        self._watcher.join()
        self._socket.close()

    def _watch(self) -> None:
        pause = SILENCE_SECONDS / _ASKS_PER_SILENCE
        heard_at = 0.0
        while not self._closing.wait(pause / 2):
            sent_at = self._sent_at
            if sent_at is None or time.monotonic() - max(sent_at, heard_at) < pause:
                continue
            # The clock alone proves nothing, since it may be this process that was frozen.
            if self._is_at_work(pause):
                heard_at = time.monotonic()
            elif self._sent_at == sent_at and time.monotonic() - max(sent_at, heard_at) >= SILENCE_SECONDS:
                self._gave_up = True
                _cut(self._socket)
                return

    def _is_at_work(self, seconds: float) -> bool:
        # A pooler hides the session's pid, and then any answer has to do.
        is_idle = "SELECT 1 FROM pg_stat_activity WHERE pid = $1 AND state LIKE 'idle%'"
        try:
            other = _connect({**self._settings, "connect_timeout": max(round(seconds), 1)})
        except psycopg.errors.ConnectionTimeout:
            return False
        except psycopg.Error:
            return True  # A refusal, as for too many connections, is an answer too.
        with suppress(psycopg.Error), other, _socket_of(other) as line:
            timer = threading.Timer(seconds, _cut, [line])
            timer.start()
            try:
                return other.execute(is_idle, [self._pid]).fetchone() is None
            finally:
                timer.cancel()
                timer.join()
        return False


def _connect(settings: dict[str, Any]) -> psycopg.Connection[Row]:
    # Nothing is prepared or set beyond a transaction, so a pooler in between does no harm.
    return psycopg.connect(autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **settings)


def _socket_of(connection: psycopg.Connection[Row]) -> socket.socket:
    """A second handle on the connection's socket, which another thread may use."""
    handle = socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)
    handle.setblocking(False)  # The two handles share this mode, and libpq needs it.
    return handle


def _cut(line: socket.socket) -> None:
    """Make the statement that waits on this socket fail."""
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
