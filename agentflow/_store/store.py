"""`Store`: the public way to read and tidy stored runs."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from typing import Any, Literal, Self, TypeVar, get_args

import anyio

from .._concurrency import bridge
from .._values.errors import ConfigError, RunNotFound, StoreError
from .._values.messages import Message
from .._values.results import ChatId, RunStatus
from .._values.rows import StoredRow
from . import chats, code_folders, copies, questions, removal, reports, requests, rows, runs, sessions
from .codec import is_name
from .comparison import Comparison, compare
from .database import Database, acquire, locate, using
from .reports import AnyScope, Filter
from .requests import StoredRequest
from .transaction import Transaction
from .views import LedgerLine, RunSummary, StoredRun

T = TypeVar("T")
Group = Literal["scope", "run", "chat", "agent", "model", "day"]

_PRUNED_AT_ONCE = 50
ERASING_PATIENCE = 10.0
PARKING_SECONDS = 1.0


class Store:
    """Runs in a SQLite file or a PostgreSQL database.

    `async with` keeps it open, and creates it unless `create` is False. Without that, each call opens it for
    itself, and only a run creates it. It can be shared between tasks, threads and event loops.

    Values are stored as JSON, and nothing is pickled. A pydantic model or a dataclass reads back as a dict, a tuple or
    a set as a list, a date as a str, and an object with no JSON form as its type's name. A read-only file can be
    listed, shown, exported and copied. A writer waits 10 seconds for SQLite's lock, and then raises `StoreError`.
    """

    def __init__(self, path_or_url: str | os.PathLike[str], /, *, create: bool = True) -> None:
        self._location = locate(path_or_url)
        self._create = create
        self._held: list[Database] = []

    def __str__(self) -> str:
        """Its absolute path, or its URL without the password."""
        return self._location.name

    def __repr__(self) -> str:
        return f"Store({str(self)!r})"

    async def __aenter__(self) -> Self:
        self._held.append(await acquire(self._location, create=self._create))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._held.pop().release()

    async def runs(
        self,
        *,
        status: RunStatus | None = None,
        scope: AnyScope = ...,
        flow: str | None = None,
        limit: int = 100,
        before: int | None = None,
    ) -> list[RunSummary]:
        """Newest first, from every scope unless one is given. For the next page, pass the last run's `cursor`."""
        _check_choices("status", [] if status is None else [status], get_args(RunStatus))
        check_count("limit", limit)
        where = Filter(scope).named("r.flow", flow)
        if before is not None:
            where.add("r.run < ?", check_count("before", before))
        return await self._read(lambda tx: reports.summaries(tx, where, status, limit))

    async def load(self, run_id: str, *, scope: str | None = None) -> StoredRun:
        """The run as it stands. Raises `RunNotFound`.

        It has the `results` of the chats that have ended, and every planned chat in `chats`, with its `status`,
        `messages`, `cost` and `error`. Messages that a rerun took back are in a chat's `replaced`. `in_doubt` lists the
        tool calls that were cut off, `possibly_billed` the model calls, and `spec` what the run was started with.
        """
        return await self._read(lambda tx: reports.load(tx, runs.get(tx, run_id, scope)))

    async def requests(
        self, run_id: str, *, chat_id: ChatId | None = None, scope: str | None = None
    ) -> list[StoredRequest]:
        """Each request that the run, or one chat of it, sent to a model, in order. Raises `RunNotFound`.

        A request has its `body`, `reply`, `status`, `chat_id`, `agent`, `model`, tokens, `usd` and `seconds`. The
        attempts of one call share a `call_id`. A cached or replayed reply has no request, nor has a call that a crash
        cut off.
        """
        return await self._read(lambda tx: requests.read(tx, runs.get(tx, run_id, scope), chat_id))

    async def rows(self, run_id: str, *, scope: str | None = None) -> list[StoredRow]:
        """The rows of a batch that have begun, in order, without their chats. Raises `RunNotFound`."""
        return await self._read(lambda tx: rows.read(tx, runs.get(tx, run_id, scope)))

    async def compare(self, before: str, after: str, *, scope: str | None = None) -> Comparison:
        """Which rows or chats differ between the runs with these ids, and what each run cost."""
        return await self._read(lambda tx: compare(tx, runs.get(tx, before, scope), runs.get(tx, after, scope)))

    async def resolve_tool(
        self, run_id: str, call_id: str, *, result: Any = ..., retry: bool = False, scope: str | None = None
    ) -> None:
        """Settle a call that raised `ToolInDoubt`: give its `result`, or let the resumed run `retry` it."""
        if (result is not ...) == bool(retry):
            raise ConfigError("Give either the call's `result` or retry=True.")
        await self._write(lambda tx: chats.resolve(tx, runs.get(tx, run_id, scope), call_id, result, retry))

    async def ledger(
        self,
        *,
        by: Group | Sequence[Group] = "run",
        scope: AnyScope = ...,
        run_id: str | None = None,
        since: datetime | None = None,
    ) -> list[LedgerLine]:
        """Totals for each group, with what was paid apart from what was cached or replayed."""
        groups: list[str] = [by] if isinstance(by, str) else list(by)
        _check_choices("by", groups, get_args(Group))
        if "run" in groups:
            groups.insert(0, "scope")  # a run id means something only in its scope
        where = Filter(scope).named("r.run_id", run_id)
        if since is not None:
            where.add("c.time >= ?", since.timestamp())
        return await self._read(lambda tx: reports.ledger(tx, where, list(dict.fromkeys(groups))))

    async def delete(self, run_id: str, *, scope: str | None = None) -> None:
        """Remove a run with its ledger rows, its code folder and its turns in its session.

        Raises `RunBusy` if it runs.
        """
        await self._let_runs_park(Filter(scope).named("r.run_id", run_id))
        async with using(self._location) as database:
            try:
                await database.write(lambda tx: removal.delete(tx, runs.get(tx, run_id, scope)))
            except RunNotFound:  # A crash may have cut off an earlier call, or a run that it had to wait for.
                await database.write(copies.finish_all)
                await code_folders.remove_given_up(database)
                raise
            await code_folders.remove_given_up(database)

    async def session_messages(self, session: str, *, scope: str | None = None) -> list[Message]:
        """All that was said in a session, oldest first, whatever was trimmed for a model. Empty if there is none."""
        key = _session_key(session, scope)
        return await self._read(lambda tx: sessions.conversation(tx, *key))

    async def delete_session(self, session: str, *, scope: str | None = None) -> int:
        """Erase a session with its runs and its code folder. Returns how many runs it had.

        Raises `RunBusy`, and deletes nothing, while one of them is at work.
        """
        key = _session_key(session, scope)
        async with using(self._location) as database:
            await self._let_runs_park(Filter(scope).named("r.session", session))
            count = await database.write(lambda tx: removal.delete_session(tx, *key))
            await code_folders.remove_given_up(database)
            await self._leave_no_trace(database, [])
        return count

    async def delete_scope(self, scope: str) -> int:
        """Erase all of a scope: its runs, sessions and ledger, and what its runs left in caches and folders.

        Returns how many runs it had. Raises `RunBusy`, and deletes nothing, while one of them is at work. If anything
        is left afterwards, a `StoreError` says what, and calling this again goes on with it.

        The store holds no password, so a Redis cache that has one must exist in this process, as must a cache in
        memory. Folders and disk caches are removed where this machine sees them.
        """
        _check_name("scope", scope)
        async with using(self._location) as database:
            await self._let_runs_park(Filter(scope))
            count = await database.write(lambda tx: removal.delete_scope(tx, scope))
            await code_folders.remove_given_up(database)
            places = await database.read(lambda tx: removal.places_of(tx, scope))
            failures = await bridge.in_thread(removal.clear, scope, places)
            cleared = [place for place in places if place not in failures]
            await database.write(lambda tx: removal.forget_places(tx, scope, cleared))
            await self._leave_no_trace(database, list(failures.values()))
        return count

    async def _let_runs_park(self, where: Filter) -> None:
        """A run shows as `waiting` a moment before its owner lets go of it, and only then can it be deleted."""
        deadline = anyio.current_time() + PARKING_SECONDS
        while await self._read(lambda tx: questions.idle_runs(tx, str(where), where.values)):
            if anyio.current_time() > deadline:
                break
            await anyio.sleep(0.02)

    async def _leave_no_trace(self, database: Database, left: list[str]) -> None:
        await database.write(lambda tx: tx.rebuild_afterwards())
        deadline = anyio.current_time() + ERASING_PATIENCE
        while reason := await database.write(lambda tx: tx.erased_text_left()):
            if anyio.current_time() > deadline:
                left = [*left, f"the store, because {reason}"]
                break
            await anyio.sleep(0.1)
        if left:
            raise StoreError(f"The runs are deleted, but data is left in {'; '.join(left)}. Mend that and call again.")

    async def prune(
        self, *, older_than: timedelta, status: RunStatus | Collection[RunStatus] = "done", scope: AnyScope = ...
    ) -> int:
        """Delete the runs of this status that have not changed for so long. Returns how many."""
        statuses: list[str] = [status] if isinstance(status, str) else list(status)
        _check_choices("status", statuses, [choice for choice in get_args(RunStatus) if choice != "running"])
        if not isinstance(older_than, timedelta) or older_than < timedelta():
            raise ConfigError(f"`older_than` must be a timedelta that is not negative, not {older_than!r:.80}.")
        where, age, total = Filter(scope), older_than.total_seconds(), 0
        async with using(self._location) as database:
            await database.write(copies.finish_all)
            # A few at a time, so that running chats get their turn to write.
            while statuses:
                count = await database.write(lambda tx: removal.prune(tx, where, age, statuses, _PRUNED_AT_ONCE))
                await code_folders.remove_given_up(database)
                if not count:
                    break
                total += count
        return total

    async def _read(self, work: Callable[[Transaction], T]) -> T:
        async with using(self._location) as database:
            return await database.read(work)

    async def _write(self, work: Callable[[Transaction], T], *, create: bool = False) -> T:
        async with using(self._location, create=create and self._create) as database:
            return await database.write(work)


@asynccontextmanager
async def open_store(spec: str | os.PathLike[str] | Store, *, create: bool = True) -> AsyncIterator[Store]:
    """Keep a store open. One that the user opened stays open afterwards."""
    store = spec if isinstance(spec, Store) else Store(spec, create=create)
    async with using(store._location, create=create and store._create):
        yield store


def check_count(name: str, value: int) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ConfigError(f"`{name}` must be a whole number that is not negative, not {value!r:.80}.")
    return value


def _check_name(label: str, name: str) -> str:
    if not is_name(name):
        raise ConfigError(f"`{label}` must be printable text, not {name!r:.80}.")
    return name


def _session_key(session: str, scope: str | None) -> tuple[str, str]:
    return "" if scope is None else _check_name("scope", scope), _check_name("session", session)


def _check_choices(name: str, values: Sequence[str], choices: Sequence[str]) -> None:
    for value in values:
        if value not in choices:
            raise ConfigError(f"`{name}` must be one of {', '.join(choices)}, not {value!r:.80}.")
