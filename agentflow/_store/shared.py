"""A run whose chats are claimed in shares, by any number of processes, while an engine elsewhere keeps the order.

Such a run is stopping once it has an `error`, and has news for its engine once `wake_at` has passed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, cast

from .._values.events import ChatEnded, MessageSent, RunWaiting
from .._values.records import ChatRecord
from .._values.results import ChatId, RunStatus
from . import chats, claims, copies, rows, runs, sessions, texts
from .codec import chat_key, event_from, loads, plain
from .runs import Run
from .store import Store
from .transaction import Row, Transaction, marks

Key = tuple[str, str | None]


class Cursor(NamedTuple):
    """Answers up to this event, and expiries up to this time, are known."""

    seq: int
    time: float


class Scan(NamedTuple):
    due: list[Key]
    """Queued, or with an answered or expired question."""
    stopping: dict[Key, tuple[str, int]]
    """Each with its error and its last `seq`, which tells a later attempt that the error is not its own."""


async def scan(store: Store, engine: str, limit: int) -> Scan:
    select = "SELECT run_id, scope, error, last_seq FROM runs r JOIN progress USING (run) WHERE engine = ? AND"
    is_due = "(state = 'queued' OR (state IN ('running', 'waiting') AND wake_at <= ?))"

    def scan(tx: Transaction) -> Scan:
        behind, holders = runs.behind_sql(tx)
        due = tx.rows(f"{select} {is_due} AND NOT {behind} ORDER BY run LIMIT ?", engine, tx.now, *holders, limit)
        stopping = tx.rows(f"{select} state = 'running' AND error IS NOT NULL", engine)
        return Scan(
            [(run_id, scope or None) for run_id, scope, _, _ in due],
            {(run_id, scope or None): (error, seq) for run_id, scope, error, seq in stopping},
        )

    return await store._read(scan)


async def adopt(store: Store, engine: str, flows: Collection[str]) -> None:
    """Take on the unfinished runs of these flows that the local engine has left, as when a service changes engines."""
    names = list(flows)

    def left(tx: Transaction) -> list[Row]:
        owned, living = runs.owned_sql(tx)
        sql = (
            f"SELECT {runs.COLUMNS} FROM runs r WHERE r.engine = ? AND r.flow IN ({marks(names)}) "
            f"AND r.state IN ('queued', 'running', 'waiting') AND NOT {owned}"
        )
        return tx.rows(sql, runs.LOCAL, *names, *living)

    def adopt(tx: Transaction) -> None:
        for run in runs.select(tx, lambda: left(tx)):
            claims.evict_all(tx, run)
            state = "waiting" if run.state == "waiting" else "queued"
            tx.execute("UPDATE runs SET engine = ?, state = ? WHERE run = ?", engine, state, run.number)

    if names:
        await store._write(adopt)


async def idle(store: Store, engine: str, seconds: float) -> list[Key]:
    """Running runs with no chat at work and no event for so long. Their engine may have lost them."""

    def idle(tx: Transaction) -> list[Key]:
        owned, living = runs.owned_sql(tx)
        sql = (
            "SELECT r.run_id, r.scope FROM runs r JOIN progress p ON p.run = r.run "
            f"WHERE r.state = 'running' AND r.engine = ? AND p.updated_at < ? AND NOT {owned}"
        )
        return [(run_id, scope or None) for run_id, scope in tx.rows(sql, engine, tx.now - seconds, *living)]

    return await store._read(idle)


async def number_of(store: Store, run_id: str, scope: str | None) -> int | None:
    run = await store._read(lambda tx: runs.find(tx, run_id, scope))
    return None if run is None else run.number


async def scope_of(store: Store, run_id: str, number: int) -> str | None:
    """If the run has been deleted, this is no name, and so the scope of no run."""
    sql = "SELECT scope FROM runs WHERE run = ? AND run_id = ?"
    scope: str | None = await store._read(lambda tx: tx.value(sql, number, run_id))
    return "\0" if scope is None else scope or None


async def cursor(store: Store, run_id: str, scope: str | None, engine: str) -> Cursor | None:
    """Where the run stands. None unless it has begun on this engine, and neither waits nor has ended."""

    def cursor(tx: Transaction) -> Cursor | None:
        run = runs.get(tx, run_id, scope)
        seq = runs.last_seq(tx, run.number)
        return Cursor(seq, tx.now) if seq and (run.state, run.engine) == ("running", engine) else None

    return await store._read(cursor)


@dataclass(frozen=True, slots=True)
class StoredAttempt:
    """One attempt at a run. It writes nothing once the run has ended after the event `since`, even if resumed."""

    store: Store
    run_id: str
    scope: str | None
    since: int

    async def goes_on(self, known_seq: int) -> int | None:
        """The run's last `seq`; None if the attempt is over or stopping. It was going on at `known_seq`."""

        def goes_on(tx: Transaction) -> int | None:
            run = self._running(tx, known_seq)
            return None if run is None or run.cancelling or run.error else runs.last_seq(tx, run.number)

        return await self.store._read(goes_on)

    async def stop(self, error: str) -> bool:
        """Give the reason why the run is to end. False if it has one, or is being cancelled."""

        def stop(tx: Transaction) -> bool:
            run = runs.find(tx, self.run_id, self.scope)
            if run is None or run.error is not None or run.cancelling or not self._running(tx):
                return False
            tx.execute("UPDATE runs SET error = ? WHERE run = ?", plain(error), run.number)
            return True

        return await self.store._write(stop)

    async def news(self, known: Cursor, *, park: bool) -> tuple[list[ChatId], Cursor] | None:
        """The chats with a new answer or expiry; None if the attempt is over. With `park` and no news, it waits."""

        def news(tx: Transaction) -> tuple[list[ChatId], Cursor] | None:
            run = self._running(tx, known.seq)
            if run is None or run.cancelling or run.error:
                return None
            sql = "SELECT chat FROM events WHERE run = ? AND seq > ? AND type = 'answer'"
            answers = tx.rows(sql, run.number, known.seq)
            expiring = "FROM questions WHERE run = ? AND state = 'open' AND expires_at > ?"
            expired = tx.rows(f"SELECT chat {expiring} AND expires_at <= ?", run.number, known.time, tx.now)
            next_expiry = tx.value(f"SELECT min(expires_at) {expiring}", run.number, tx.now)
            waits = park and not answers and not expired
            state = "waiting" if waits else "running"
            tx.execute("UPDATE runs SET state = ?, wake_at = ? WHERE run = ?", state, next_expiry, run.number)
            if waits:
                runs.append(tx, run, RunWaiting())
                copies.finish(tx, run.scope, run.session)
                return None
            found = [loads(chat) for (chat,) in {*answers, *expired}]
            return found, Cursor(runs.last_seq(tx, run.number), tx.now)

        return await self.store._write(news)

    async def finish(self, status_after: Callable[[str], RunStatus], *, is_complete: bool) -> None:
        """End the run, if it was cancelled or stopped or every chat has its result."""

        def finish(tx: Transaction) -> None:
            run = self._running(tx)
            if run is None or not (is_complete or run.cancelling or run.error):
                return
            claims.evict_all(tx, run)
            if run.error is None and run.cancelling:
                runs.end(tx, run, "cancelled")
                copies.finish(tx, run.scope, run.session)
                return
            error, mode = run.error, runs.spec_of(tx, run).mode
            if error is None and mode == "batch":
                error = next((row.error for row in rows.read(tx, run) if row.status == "failed"), None)
            elif error is None and mode != "flow":  # A flow may go on after a chat has failed.
                error = _first_failure(tx, run)
            runs.end(tx, run, "done" if error is None else status_after(error), error)
            copies.finish(tx, run.scope, run.session)

        await self.store._write(finish)

    async def records(self, chat_ids: Collection[ChatId]) -> dict[ChatId, ChatRecord]:
        """The results and transcripts of those of these chats that have ended."""
        keys = [chat_key(chat_id) for chat_id in chat_ids]

        def records(tx: Transaction) -> dict[ChatId, ChatRecord]:
            run, said = self._run(tx), defaultdict(list)
            sql = "SELECT seq, chat, type, data FROM events WHERE run = ? AND type = 'message' AND chat IN ({})"
            for row in texts.unpacked(tx, tx.rows_among(sql, keys, run.number)):
                said[row[1]].append(cast(MessageSent, event_from(run.run_id, *row)))
            sql = "SELECT chat, status, stop_reason, data FROM results WHERE run = ? AND chat IN ({})"
            session, found = sessions.pinned(tx, run), texts.unpacked(tx, tx.rows_among(sql, keys, run.number))
            return {loads(row[0]): chats.result_from(run, row, said[row[0]], session) for row in found}

        return await self.store._read(records)

    def _run(self, tx: Transaction) -> Run:
        return runs.get(tx, self.run_id, self.scope)

    def _running(self, tx: Transaction, known_seq: int = 0) -> Run | None:
        run = runs.find(tx, self.run_id, self.scope)
        if run is None or run.state != "running":
            return None
        sql = "SELECT 1 FROM events WHERE run = ? AND seq > ? AND type = 'run_ended' LIMIT 1"
        return None if tx.row(sql, run.number, max(self.since, known_seq)) else run


def _first_failure(tx: Transaction, run: Run) -> str | None:
    failed = {chat for (chat,) in tx.rows("SELECT chat FROM results WHERE run = ? AND status = 'failed'", run.number)}
    if not failed:
        return None
    sql = "SELECT seq, chat, type, data FROM events WHERE run = ? AND type = 'chat_ended' ORDER BY seq"
    latest = {row[1]: row for row in texts.select(tx, sql, run.number) if row[1] in failed}
    return cast(ChatEnded, event_from(run.run_id, *min(latest.values()))).error
