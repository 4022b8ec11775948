"""The open stores of this process. All who name one file or URL share its threads, until the last lets go."""

from __future__ import annotations

import asyncio
import os
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from typing import NamedTuple, TypeVar

import anyio

from .._values.errors import ConfigError, StoreError
from . import owners, runs
from .notices import Changes, Line, Notice, Notices
from .reader import Followers, Reader
from .transaction import Driver, Transaction, Work
from .worker import Job
from .writer import Writer

T = TypeVar("T")

_SERVER = re.compile(r"(?:(?:\[[^]]*+\]|[^:/,[]*+)(?::\d*+)?(?:,|(?=/)|$))*+(?:/[^:]*)?")
"""Hosts with their ports, and a database."""
_EVENTS = "events"
"""A notice on this topic has a run's number and its last `seq`. Only processes that follow runs listen."""
_CHANGES = "changes"


class Location(NamedTuple):
    address: str
    """An absolute path, or a URL that may hold a password."""
    is_server: bool

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        if not self.is_server:
            return self.address
        scheme, _, rest = self.address.partition("://")
        # A password may be in the query too, and one that was not escaped may hold any character.
        server = rest.rpartition("@")[2].partition("?")[0]
        is_clear = _SERVER.fullmatch(server) and not re.search(r"[?&]\w*password=.*@", rest)
        return f"{scheme}://{server if is_clear else '...'}"


def locate(where: object) -> Location:
    text = os.fspath(where) if isinstance(where, os.PathLike) else where
    if not isinstance(text, str):
        raise ConfigError(f"`store` must be a path, a URL or a Store, not a {type(where).__name__}.")
    if text.startswith(("postgresql://", "postgres://")):
        return Location(text, True)
    text = text.removeprefix("sqlite:///")
    if scheme := re.match(r"[A-Za-z][\w+.-]+://", text):
        raise ConfigError(f"A store's URL starts with postgresql:// or sqlite:///, not {scheme[0]}.")
    if re.search(r"(^|\s)(host|dbname|password)\s*=", text):
        raise ConfigError("Name a PostgreSQL store with a URL: postgresql://user:password@host/database.")
    if text in ("", ":memory:") or "\0" in text:
        raise ConfigError(f"`store` must name a file, not {text!r}. To store nothing, leave it out.")
    return Location(os.path.realpath(os.path.expanduser(text)), False)


def _driver(location: Location, create: bool) -> Driver:
    if not location.is_server:
        from .sqlite import SqliteDriver

        return SqliteDriver(location.address, create=create)
    try:
        from .postgres import PostgresDriver
    except ImportError as error:
        raise ConfigError(
            "A PostgreSQL store needs the extra `postgres`: install agentflow-chats[postgres]."
        ) from error
    return PostgresDriver(location.address, location.name, create=create)


class _LazyDriver:
    """Imports on the worker's thread, where that stalls no loop."""

    def __init__(self, location: Location, create: bool) -> None:
        self.name = location.name
        self._location, self._create = location, create
        self._driver: Driver | None = None

    def serve(self, work: Work) -> None:
        self._driver = self._driver or _driver(self._location, self._create)
        self._driver.serve(work)

    def line(self) -> AbstractContextManager[Line]:
        assert self._driver is not None
        return self._driver.line()


class Database:
    def __init__(self, location: Location, create: bool) -> None:
        self.location = location
        self.may_create = create
        self.is_ready = False
        self._users = 0
        self._pid = os.getpid()
        self._driver = _LazyDriver(location, create)
        self._followers = Followers()
        self._reader: Reader | None = None
        self.changes = Changes(are_announced=location.is_server)
        self.notices = Notices(self._driver.line)
        """On SQLite they only carry tokens, since asking a file for other news costs little."""
        self.writer = Writer(self._driver, self.changes, self._committed)

    def _committed(self, last_seqs: dict[int, int], changes_runs: bool) -> None:
        self._followers.tell(last_seqs)
        self.changes.count += changes_runs
        if self.location.is_server:
            self.listen_for_changes()
            for number, last_seq in last_seqs.items():
                self.notices.send(_EVENTS, [number, last_seq], is_urgent=changes_runs)
            if changes_runs:
                self.notices.send(_CHANGES, [])

    def listen_for_changes(self) -> None:
        if self.location.is_server:
            self.notices.listen(_CHANGES, self._hear_changes)

    def _hear_changes(self, _: list[Notice]) -> None:
        self.changes.count += 1

    def _hear_events(self, notices: list[Notice]) -> None:
        self._followers.tell({notice[0]: notice[1] for notice in notices})
        if not notices and self._reader is not None:
            self._reader.look_at = 0.0

    async def write(self, work: Callable[[Transaction], T]) -> T:
        """Work that raises one of our errors must do so before it writes."""
        job = Job(work)
        self.writer.submit(job)
        return await job.outcome()

    async def read(self, work: Callable[[Transaction], T]) -> T:
        job = Job(work)
        self._reading().submit(job)
        return await job.outcome()

    def barrier(self) -> Awaitable[None]:
        """Wait until the writer has dealt with all that it was given."""
        job: Job[None] = Job()
        job.value = None
        self.writer.submit(job)
        return job.outcome()

    async def news(self, run_id: str, scope: str | None, after: int) -> asyncio.Future[None]:
        """A future that is done once the run has an event after this one. Cancel it if it is no longer needed."""
        if self.location.is_server:
            self.notices.listen(_EVENTS, self._hear_events)
        reader, future = self._reading(), asyncio.get_running_loop().create_future()
        number = (await self.read(lambda tx: runs.get(tx, run_id, scope))).number

        def has_passed(tx: Transaction) -> bool:
            reader.start_following(tx)
            run = runs.get(tx, run_id, scope)
            if after == runs.THE_END:
                return run.state in runs.ENDED
            return runs.last_seq(tx, run.number) > after

        self._followers.add(number, after, future)
        future.add_done_callback(lambda _: self._followers.remove(number, future))
        try:
            if await self.read(has_passed) and not future.done():
                future.set_result(None)
        except BaseException:
            future.cancel()
            raise
        return future

    def _reading(self) -> Reader:
        with _lock:
            if self._users == 0:
                raise StoreError(f"The store {self.location.name} is closed.")
            if self._reader is None or self._reader.failure is not None:
                self._reader = Reader(self._driver, self._followers, self.location.is_server)
            return self._reader

    async def release(self) -> None:
        with _lock:
            self._users -= 1
            if self._users or self._pid != os.getpid():
                return
            if _open.get(self.location) is self:
                del _open[self.location]
        try:
            with anyio.CancelScope(shield=True):
                # In turn: if two connections close at once, each leaves SQLite's log for the other to fold in.
                try:
                    if self._reader is not None:
                        self._reader.stop()
                        await self._reader.stopped()
                finally:
                    self.writer.stop()
                await self.writer.stopped()
                await self.notices.close()
        finally:
            owners.open_here.discard(self.writer.owner)


_lock = threading.Lock()
_open: dict[Location, Database] = {}
_inherited: dict[Location, Database] = {}
"""A forked child must neither use nor close its parent's connections."""


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _inherited.update(_open)
    _open.clear()
    owners.open_here.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


async def acquire(location: Location, *, create: bool) -> Database:
    if location in _inherited and not location.is_server:
        # SQLite would believe that it holds the parent's locks, and lose writes once the parent closes the file.
        raise StoreError(
            f"The store {location.name} was open when this process was forked, so SQLite cannot use it here safely. "
            "Open it after the fork, or start processes with 'spawn'."
        )
    with _lock:
        database = _open.get(location)
        if database is None or database.writer.failure or (create and not (database.is_ready or database.may_create)):
            database = _open[location] = Database(location, create)
        database._users += 1
    if not database.is_ready:
        try:
            await database.barrier()
        except BaseException:
            await database.release()
            raise
        database.is_ready = True
    return database


@asynccontextmanager
async def using(location: Location, *, create: bool = False) -> AsyncIterator[Database]:
    database = await acquire(location, create=create)
    try:
        yield database
    finally:
        await database.release()
