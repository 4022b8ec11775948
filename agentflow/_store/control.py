"""Starting, following, answering and cancelling runs from any process, without owning them.

Keep the store open around these calls. Each raises `RunNotFound` for a run that its scope does not have.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import anyio

from .._values.approvals import HOW_TO_ANSWER, UnclearAnswer, clear_answer
from .._values.errors import ConfigError, RunBusy
from .._values.events import Event, Question, QuestionAsked
from .._values.records import RecordedChat, RunSpec
from .._values.results import ChatId, ChatStatus, RunStatus
from . import chats, claims, reports, runs
from . import questions as asked
from .codec import loads
from .database import using
from .notices import Notices, Watch
from .reports import AnyScope, Filter
from .runs import LOCAL
from .store import PARKING_SECONDS, Store, check_count
from .transaction import Transaction, marks
from .views import OpenQuestion, RunSummary, StoredRun


class QueueFull(RunBusy):
    """As many runs are queued as the caller allows."""


class State(NamedTuple):
    status: RunStatus
    """A queued run is `running`, and so is a waiting one that has its answer."""
    last_seq: int
    error: str | None
    flow: str | None
    engine: str
    is_queued: bool


async def create(
    store: Store,
    spec: RunSpec,
    *,
    engine: str = LOCAL,
    most_queued: int | None = None,
    has_room: bool = False,
    starting: Collection[tuple[str, str | None]] = (),
) -> RunSpec | None:
    """Queue a run without claiming it. If its id is taken, nothing changes and that run's spec is returned.

    The runs that the caller is `starting`, by id and scope, do not count against `most_queued`. If the caller
    `has_room`, only a run whose session is busy is held to that number.
    """

    def create(tx: Transaction) -> RunSpec | None:
        if run := runs.find(tx, spec.run_id, spec.scope):
            return runs.spec_of(tx, run)
        must_wait = not has_room or runs.is_session_busy(tx, spec)
        if most_queued is not None and must_wait:
            _refuse_if_full(tx, spec.scope, most_queued, starting)
        runs.create(tx, spec, "queued", engine)
        return None

    return await store._write(create, create=True)


def _refuse_if_full(
    tx: Transaction, scope: str | None, most: int, starting: Collection[tuple[str, str | None]]
) -> None:
    """A scope is refused once it has as many queued runs as there are free places, so it locks no others out."""
    tx.lock("queue")
    if tx.value("SELECT count(*) FROM runs WHERE state = 'queued'") < most / 2:
        return
    sql = "SELECT run_id, scope FROM runs WHERE state = 'queued' AND run_id IN ({})"
    found = tx.rows_among(sql, {run_id for run_id, _ in starting})
    counts = tx.rows("SELECT scope, count(*) FROM runs WHERE state = 'queued' GROUP BY scope")
    by_scope = Counter({name or None: count for name, count in counts})
    by_scope -= Counter(name or None for run_id, name in found if (run_id, name or None) in starting)
    if most - by_scope.total() <= (0 if scope is None else by_scope[scope]):
        raise QueueFull(f"Too many runs are already queued, of {most} at most. Try again later.")


async def state(store: Store, run_id: str, scope: str | None) -> State:
    def state(tx: Transaction) -> State:
        run = runs.get(tx, run_id, scope)
        status, last_seq = runs.status_of(tx, run), runs.last_seq(tx, run.number)
        return State(status, last_seq, run.error, run.flow, run.engine, run.state == "queued")

    return await store._read(state)


async def status(store: Store, run_id: str, scope: str | None) -> RunStatus:
    """A run that only has questions left is `waiting`. It gets a moment to be parked, so that a crash leaves it so."""

    def look(tx: Transaction) -> tuple[RunStatus, int, float]:
        run = runs.get(tx, run_id, scope)
        if run.state != "running" or not asked.idle_runs(tx, "r.run = ?", [run.number]):
            return runs.status_of(tx, run), 0, 0.0
        seq, updated_at = tx.rows("SELECT last_seq, updated_at FROM progress WHERE run = ?", run.number)[0]
        return "waiting", seq, updated_at + PARKING_SECONDS - tx.now

    deadline = anyio.current_time() + PARKING_SECONDS
    while True:
        found, seq, patience = await store._read(look)
        patience = min(patience, deadline - anyio.current_time())
        if patience <= 0 or not await wait_for_events(store, run_id, scope, seq, patience):
            return found


async def crashes_in_a_row(store: Store, run_id: str, scope: str | None) -> int:
    return await store._read(lambda tx: claims.crashes_in_a_row(tx, runs.get(tx, run_id, scope)))


async def with_questions(store: Store, run_id: str, scope: str | None) -> tuple[StoredRun, list[Question]]:
    """The run and its open questions, as of one moment."""

    def read(tx: Transaction) -> tuple[StoredRun, list[Question]]:
        run = runs.get(tx, run_id, scope)
        return reports.load(tx, run), [
            entry.question for entry in asked.still_open(tx, "q.run = ?", [run.number], 2**62)
        ]

    return await store._read(read)


async def summary(store: Store, run_id: str, scope: str | None) -> RunSummary:
    return await store._read(lambda tx: reports.summary(tx, runs.get(tx, run_id, scope)))


async def spec(store: Store, run_id: str, scope: str | None) -> RunSpec:
    return await store._read(lambda tx: runs.spec_of(tx, runs.get(tx, run_id, scope)))


async def recorded(store: Store, run_id: str, scope: str | None, chat_id: ChatId) -> RecordedChat:
    return await store._read(lambda tx: chats.recorded(tx, runs.get(tx, run_id, scope), chat_id))


async def outcomes(store: Store, run_id: str, scope: str | None) -> dict[ChatId, tuple[ChatStatus, str | None]]:
    """The status and stop reason of each chat that has a result."""
    sql = "SELECT chat, status, stop_reason FROM results WHERE run = ?"
    rows = await store._read(lambda tx: tx.rows(sql, runs.get(tx, run_id, scope).number))
    return {loads(chat): (status, reason) for chat, status, reason in rows}


async def claimable(store: Store, flows: Collection[str], *, limit: int = 100) -> list[RunSpec]:
    """Runs of these flows, oldest first, that are crashed, queued, or waiting with an answered or expired question.

    Claim one with `claim_run(..., unattended=True)`. Another engine's runs are never among them, and nor are
    those that wait for their turn in a session.
    """
    names = list(flows)

    def claimable(tx: Transaction) -> list[RunSpec]:
        owned, living = runs.owned_sql(tx)
        select = f"SELECT {runs.COLUMNS} FROM runs r WHERE r.engine = ? AND r.flow IN ({marks(names)}) AND NOT {owned}"
        values = [LOCAL, *names, *living]
        behind, holders = runs.behind_sql(tx)
        rows = tx.rows(
            f"{select} AND r.state IN ('queued', 'running') AND NOT {behind} "
            f"UNION ALL {select} AND r.state = 'waiting' AND r.wake_at <= ? ORDER BY 1 LIMIT ?",
            *values,
            *holders,
            *values,
            tx.now,
            limit,
        )
        return [runs.spec_of(tx, runs.Run(*row)) for row in rows]

    return await store._read(claimable) if names else []


async def events(store: Store, run_id: str, scope: str | None, after: int = 0, limit: int = 500) -> list[Event]:
    check_count("after", after)
    check_count("limit", limit)
    return await store._read(lambda tx: runs.events_after(tx, runs.get(tx, run_id, scope), after, limit))


async def wait_for_events(
    store: Store, run_id: str, scope: str | None, after: int, timeout: float | None = None
) -> bool:
    """Wait until the run has an event past `after`, or is deleted. False if the time ran out first."""
    with anyio.move_on_after(timeout):
        async with using(store._location) as database:
            await (await database.news(run_id, scope, after))
        return True
    return False


async def news(store: Store, run_id: str, scope: str | None, after: int) -> asyncio.Future[None]:
    """The same wait as a future, for a caller that has other things to wait for. Cancel it when done with it."""
    async with using(store._location) as database:
        return await database.news(run_id, scope, after)


async def watch(store: Store) -> Watch:
    """For a loop that looks for runs to take up or to stop."""
    async with using(store._location) as database:
        database.listen_for_changes()
        return Watch(database.changes)


async def notices(store: Store) -> Notices:
    async with using(store._location) as database:
        return database.notices


async def questions(store: Store, run_id: str, scope: str | None) -> list[Question]:
    """The run's open questions, oldest first."""
    found = await store._read(lambda tx: asked.still_open(tx, "q.run = ?", [runs.get(tx, run_id, scope).number], 2**62))
    return [entry.question for entry in found]


async def question(store: Store, run_id: str, scope: str | None, question_id: str) -> Question:
    """The question as it was asked, whether or not it is still open."""

    def question(tx: Transaction) -> Question:
        run = runs.get(tx, run_id, scope)
        (seq,) = asked.columns_of(tx, run, question_id, "seq")
        [event] = runs.events_after(tx, run, seq - 1, 1)
        assert isinstance(event, QuestionAsked)
        return event.question

    return await store._read(question)


async def inbox(store: Store, *, scope: AnyScope = ..., limit: int = 200) -> list[OpenQuestion]:
    """The open questions of all runs, oldest first."""
    where = Filter(scope)
    return await store._read(lambda tx: asked.still_open(tx, str(where), where.values, check_count("limit", limit)))


async def answer(store: Store, run_id: str, scope: str | None, question_id: str, text: str) -> None:
    """The first answer wins. Raises `AlreadyAnswered` for a later one, and if the question or its chat has ended."""
    if not isinstance(text, str):
        raise ConfigError(f"An answer must be a str, not a {type(text).__name__}.")
    if (await question(store, run_id, scope, question_id)).kind == "approval":
        clear = clear_answer(text)
        if clear is None:
            raise UnclearAnswer(f"{text!r:.80} is neither a yes nor a no, so it was not taken. {HOW_TO_ANSWER}")
        text = clear
    await store._write(lambda tx: asked.answer(tx, runs.get(tx, run_id, scope), question_id, text))


async def cancel(store: Store, run_id: str, scope: str | None) -> bool:
    """End a run that has no owner, or make its owners' `keep_alive` raise `RunCancelled`. False if it had ended."""
    return await store._write(lambda tx: claims.cancel(tx, runs.get(tx, run_id, scope)))


async def reopen(
    store: Store,
    run_id: str,
    scope: str | None,
    options: dict[str, Any] | None = None,
    *,
    engine: str | None = None,
    most_queued: int | None = None,
) -> bool:
    """Queue a failed, cancelled, over-budget or crashed run again, with these options laid over its own.

    A waiting run takes the options and goes on waiting. Returns whether the run is now queued; False too if it
    is done. Raises `RunBusy` if it is being run, unless a takeover has already done what is asked.
    """

    def reopen(tx: Transaction) -> bool:
        run = runs.get(tx, run_id, scope)
        if run.state == "done":
            return False
        stored = runs.options_of(tx, run)
        was_taken_over = stored.pop(runs.TAKEOVERS, None) is not None
        if runs.is_owned(tx, run) or (run.engine != LOCAL and run.state == "running"):
            if was_taken_over and not options:
                return False
            raise RunBusy(f"Run {run_id!r} is running, so there is nothing to resume.")
        if most_queued is not None and run.state in runs.ENDED:
            _refuse_if_full(tx, scope, most_queued, ())
        claims.evict_all(tx, run)
        if options:
            stored = _laid_over(stored, options) | {runs.OVERRIDES: _laid_over(stored.get(runs.OVERRIDES, {}), options)}
        runs.set_options(tx, run, stored)
        if run.state == "waiting":
            return False
        sql = "UPDATE runs SET state = 'queued', engine = ?, error = NULL, cancelling = 0 WHERE run = ?"
        tx.execute(sql, engine or run.engine, run.number)
        return True

    return await store._write(reopen)


def _laid_over(stored: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """A budget changes only the caps that it names."""
    caps = {name: cap for name, cap in options.get("budget", {}).items() if cap is not None}
    return stored | options | {"budget": (stored.get("budget") or {}) | caps or None}
