"""A store in one SQLite file, through aiosqlite."""

from __future__ import annotations

import asyncio
import os
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite

from .._concurrency import bridge
from .._values import private_files
from .._values.errors import StoreError
from . import loopback, schema
from .notices import Line
from .transaction import PAGE_ROWS, Clocks, Row, Transaction, Work

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"AgFl")
LOCK_PATIENCE = 10.0
UNCHECKED_SECONDS = 0.1
LOG_BYTES = 4 * 2**20
"""A write-ahead log that grows past this size is folded into the file."""
_SMALLEST_DATABASE = 512
_ADVICE = {
    sqlite3.SQLITE_BUSY: "Another program has kept it locked.",
    sqlite3.SQLITE_FULL: "Free some space, then resume.",
    sqlite3.SQLITE_IOERR: "The disk may be full or failing.",
    sqlite3.SQLITE_READONLY: "The file and its folder must be writable.",
    sqlite3.SQLITE_CANTOPEN: "It must be a file, in a folder that exists and is writable.",
}


class SqliteDriver:
    def __init__(self, path: str, *, create: bool) -> None:
        self.name = path
        self._create = create

    def serve(self, work: Work) -> None:
        if bridge.loop_of_system_thread() is not None:
            # Under gevent this thread is a greenlet, and asyncio allows it no second loop for aiosqlite.
            with closing(self._connect()) as connection:
                connection.work = work
                connection.commit()
            return
        # A loop of our own, since any of the callers' may be blocked or closed. aiosqlite's thread is a daemon
        # like the one that starts it, so it never holds up exit.
        asyncio.run(self._serve(work), debug=False)

    def line(self) -> AbstractContextManager[Line]:
        return loopback.line(self.name)

    async def _serve(self, work: Work) -> None:
        threads: list[threading.Thread] = []

        def connect() -> sqlite3.Connection:
            threads.append(threading.current_thread())
            connection = self._connect()
            connection.work = work
            return connection

        try:
            async with aiosqlite.Connection(connect, iter_chunk_size=64) as database:
                await database.commit()
        finally:
            # After a failed connect, aiosqlite's thread still reports to the loop, which must not close before then.
            for thread in threads:
                thread.join()

    def _connect(self) -> _Connection:
        path = self.name
        if not os.path.exists(path):
            self._make_the_file()
        elif os.path.isfile(path) and 0 < os.path.getsize(path) < _SMALLEST_DATABASE:
            raise StoreError(f"The store {path} cannot be used: file is not a database.")
        elif os.path.isfile(path) and not (os.access(path, os.W_OK) and os.access(os.path.dirname(path), os.W_OK)):
            return _open_read_only(path)
        elif os.path.exists(f"{path}-wal"):
            # Closing a writable connection would fold a stranger's log into their file.
            with closing(_open(path, "mode=ro")) as connection:
                connection.version()
        connection = _open_writable(path, path, create=self._create)
        self._create = False
        return connection

    def _make_the_file(self) -> None:
        """SQLite would let everyone read it. It gives the -wal and -shm files the mode of this one."""
        if not self._create:
            raise StoreError(f"There is no store at {self.name}.")
        try:
            with suppress(FileExistsError):
                open(self.name, "xb", opener=private_files.opener).close()
        except OSError as error:
            advice = _ADVICE[sqlite3.SQLITE_CANTOPEN]
            raise StoreError(f"The store {self.name} cannot be made: {error.strerror}. {advice}") from None


def _open(path: str, options: str, name: str | None = None) -> _Connection:
    """`name` is the store's path, if `path` is that of a copy."""
    uri = f"{Path(path).as_uri()}?{options}"
    # A short timeout, tried often: SQLite's own back-off would starve us beside a busy process.
    settings: dict[str, Any] = {"isolation_level": None, "timeout": 0.01, "cached_statements": 256}
    connection = _patiently(name or path, lambda: _Connection(uri, uri=True, **settings))
    connection.watch(path, name or path)
    return connection


def _open_writable(path: str, name: str, *, create: bool) -> _Connection:
    connection = _open(path, "mode=rw", name)
    try:
        _patiently(name, lambda: connection.prepare(create))
    except BaseException:
        connection.close()
        raise
    return connection


def _open_read_only(path: str) -> _Connection:
    """Open a store that may not be changed, such as a backup, and make no file beside it."""
    has_log = os.path.exists(f"{path}-wal")
    if not has_log or os.path.exists(f"{path}-shm"):
        with ExitStack() as stack:
            connection = stack.enter_context(closing(_open(path, "mode=ro" if has_log else "mode=ro&immutable=1")))
            if connection.version() == len(schema.MIGRATIONS):
                connection.is_read_only = True
                connection.is_unlocked = not has_log
                stack.pop_all()
                return connection
    return _open_a_copy(path)


def _open_a_copy(path: str) -> _Connection:
    """SQLite has to write in order to migrate a store, or to index a log that has no -shm file."""
    with ExitStack() as stack:
        try:
            copy = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="agentflow-")), "store.db")
            before = _state(path)
            shutil.copyfile(path, copy)
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path}-wal", f"{copy}-wal")
        except OSError as error:
            raise StoreError(f"The read-only store {path} cannot be copied to a temporary folder: {error}") from None
        if _state(path) != before:
            raise _changed(path)
        connection = _open_writable(copy, path, create=False)
        connection.is_read_only = True
        connection.on_close = stack.pop_all().close
        return connection


class _Connection(sqlite3.Connection):
    """aiosqlite calls its `commit` and `close`, on the thread that aiosqlite keeps for it."""

    work: Work
    is_read_only = False
    is_unlocked = False
    """SQLite takes the file to be unchanging, so we have to notice if it is not."""
    on_close: Callable[[], None] | None = None

    def watch(self, path: str, name: str) -> None:
        self._path, self._name = path, name
        self._first_state, self._checked_at = _state(path), time.monotonic()
        self._log_has_erased_text = False
        self._rebuild_failure: str | None = None

    def commit(self) -> None:
        """Commit all the work that is handed in, until the store closes.

        A call to aiosqlite for each statement would change threads twice, and wait for the GIL each time.
        """
        while self.work.wait():
            self.work.drain(self)

    def close(self) -> None:
        super().close()
        if self.on_close is not None:
            self.on_close()

    def version(self) -> int:
        return self.transact(self._version, write=False)

    def _version(self, tx: Transaction) -> int:
        application = tx.value("PRAGMA application_id")
        if application == APPLICATION_ID:
            return schema.applied(tx, self._name)
        if application or tx.value("PRAGMA user_version") or tx.value("SELECT count(*) FROM sqlite_master"):
            raise StoreError(f"{self._name} is another program's database, not an agentflow store.")
        return 0

    def prepare(self, create: bool) -> None:
        version = self.version()
        if version == 0 and not create:
            raise StoreError(f"There is no store at {self._name}: the file is empty.")
        self.execute("PRAGMA synchronous = FULL")
        self.execute("PRAGMA secure_delete = ON")
        self.execute("PRAGMA wal_autocheckpoint = 0")  # See `_checkpoint`.
        self.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}")
        if self.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
            raise StoreError(f"The store {self._name} needs a file system on which SQLite's WAL mode works.")
        if version < len(schema.MIGRATIONS):
            self.transact(self._migrate, write=True)

    def _migrate(self, tx: Transaction) -> None:
        version = self._version(tx)
        if self._path == self._name:  # Nobody else uses a private copy.
            schema.refuse_if_in_use(tx, version, self._name)
        renew_view = "DROP VIEW ledger; CREATE VIEW"
        schema.migrate(tx, version, key="INTEGER PRIMARY KEY", real="REAL", renew_view=renew_view)
        tx.execute(f"PRAGMA application_id = {APPLICATION_ID}")

    def transact(self, work: Callable[[Transaction], T], *, write: bool, patient: bool = True) -> T:
        if write and self.is_read_only:
            raise StoreError(f"The store {self._name} is read-only. {_ADVICE[sqlite3.SQLITE_READONLY]}")
        if write and time.monotonic() - self._checked_at >= UNCHECKED_SECONDS:
            self._check_the_files(patient)
        try:
            return _patiently(self._name, lambda: self._attempt(work, write), patient)
        finally:
            if self.is_unlocked and (_state(self._path) != self._first_state or _size(f"{self._path}-wal")):
                raise _changed(self._name)

    def _attempt(self, work: Callable[[Transaction], T], write: bool) -> T:
        try:
            self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            tx = _Transaction(self)
            value = work(tx)
            self.execute("COMMIT")
        except BaseException:
            with suppress(sqlite3.Error):
                self.rollback()
            raise
        if tx.needs_rebuilding:
            self._rebuild()
        if tx.has_erased:
            self._log_has_erased_text = True
            self._empty_the_log()
        return value

    def _rebuild(self) -> None:
        """`secure_delete` clears a row where it lies, but not the copies left behind when SQLite moved it."""
        try:
            _patiently(self._name, lambda: self.execute("VACUUM"))
            self._rebuild_failure = None
        except StoreError as error:
            self._rebuild_failure = f"its file could not be written anew ({error})"

    def erased_text_left(self) -> str | None:
        if self._log_has_erased_text:
            return "a reader keeps its write-ahead log from being emptied"
        return self._rebuild_failure

    def _check_the_files(self, patient: bool) -> None:
        # SQLite would go on writing to a file that has no name, and lose it all on closing.
        if _state(self._path)[:1] != self._first_state[:1]:
            raise StoreError(f"The store {self._name} was deleted, moved or replaced while it was open.")
        if self._log_has_erased_text:
            self._empty_the_log()
        elif _size(f"{self._path}-wal") > LOG_BYTES:
            _patiently(self._name, self._checkpoint, patient)
        self._checked_at = time.monotonic()

    def _checkpoint(self) -> None:
        """Fold the log into the file, while no process can write.

        In SQLite before 3.51.3, a checkpoint that starts while another connection commits can make a later one skip
        part of the log (https://sqlite.org/wal.html#walresetbug). Its automatic checkpoints take no write lock, and
        the FULL and TRUNCATE kinds go on without the lock if it is busy. So one connection holds that lock while a
        second does the work. The checkpoint that SQLite makes on closing is safe, since it locks the whole file.
        """
        self.execute("BEGIN IMMEDIATE")
        try:
            with closing(_open(self._path, "mode=rw", self._name)) as other:
                other.execute("PRAGMA synchronous = FULL")
                other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            self.rollback()

    def _empty_the_log(self) -> None:
        """The log has old versions of pages. If a reader or a writer is in the way, a later write tries again."""
        with suppress(sqlite3.Error, StoreError):
            self._checkpoint()
            # The first commit after a whole checkpoint starts the log anew, and cuts it to this limit.
            self.execute("PRAGMA journal_size_limit = 0")
            try:
                self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            finally:
                self.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}")
            [(page_size,)] = self.execute("PRAGMA page_size")
            self._log_has_erased_text = _size(f"{self._path}-wal") >= 2 * page_size


class _Transaction(Transaction):
    def __init__(self, raw: _Connection) -> None:
        super().__init__()
        self._clocks = Clocks(time.time())
        self._raw = raw
        self.needs_rebuilding = False

    @property
    def clocks(self) -> Clocks:
        return self._clocks

    def rebuild_afterwards(self) -> None:
        self.has_erased = self.needs_rebuilding = True

    def erased_text_left(self) -> str | None:
        return self._raw.erased_text_left()

    def rows(self, sql: str, *values: Any) -> list[Row]:
        return self._raw.execute(sql, values).fetchall()

    def execute(self, sql: str, *values: Any) -> None:
        self._raw.execute(sql, values)

    def pages(self, sql: str) -> Iterator[list[Row]]:
        with closing(self._raw.execute(sql)) as cursor:
            while rows := cursor.fetchmany(PAGE_ROWS):
                yield rows


def _state(path: str) -> tuple[int, ...]:
    """The file's identity, size and time of change. Empty if there is no such file."""
    try:
        found = os.stat(path)
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns


def _size(path: str) -> int:
    state = _state(path)
    return state[1] if state else 0


def _changed(name: str) -> StoreError:
    return StoreError(f"The read-only store {name} was changed while it was being read. Open it again.")


def _patiently(name: str, attempt: Callable[[], T], patient: bool = True) -> T:
    deadline = time.monotonic() + (LOCK_PATIENCE if patient else LOCK_PATIENCE / 10)
    while True:
        try:
            return attempt()
        except (sqlite3.DataError, sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise  # the fault of one piece of work, not of the file
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise StoreError(f"The store {name} cannot be used: {error}. {_ADVICE.get(code, '')}".strip()) from None
            time.sleep(0.001)
