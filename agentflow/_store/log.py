"""The engine's side of a store: claiming a run, and the `RunLog` that it then writes."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import anyio

from .._values.budget import Budget, Grant, Quote
from .._values.errors import AgentflowError, StoreError
from .._values.events import BaseEvent, CallCost, ChatEnded, ChatStarted, Event, MessageSent, Question
from .._values.messages import is_flat
from .._values.records import (
    Answer,
    Charge,
    ChatRecord,
    Effect,
    Forget,
    Histories,
    Place,
    Reclaim,
    Record,
    RecordedChat,
    RunLog,
    RunSpec,
    Turn,
    Withdraw,
)
from .._values.results import ChatId, RunStatus
from . import chats, claims, code_folders, limits, posts, questions, rows, runs, sessions
from .accounts import entry_of
from .claims import WHOLE_RUN, Claim, Taken
from .codec import chat_key, event_data
from .database import Database, acquire
from .outbox import Outbox
from .runs import Run
from .store import Store
from .transaction import Transaction
from .worker import Job, as_ours
from .writer import Abandon

T = TypeVar("T")

SHORTEST_PAUSE, LONGEST_PAUSE = 0.01, 0.2
"""Seconds between the looks of a direct call that waits for its turn in a session."""

_UNCHANGING = frozenset({Charge, CallCost, ChatStarted, ChatEnded})
_WITHOUT_JSON = frozenset({Forget, Place, Reclaim, Withdraw})


async def claim_run(store: Store, spec: RunSpec, *, unattended: bool = False, engine: str = runs.LOCAL) -> RunLog:
    """Create the run, or take over an earlier one. Raises `RunBusy` while a living owner has it.

    A queued run that never started counts as new. With `unattended`, only a run that `control.claimable` would
    still list is taken, so that one that ended or was cancelled meanwhile stays so.
    """
    claim = Claim(engine=engine)
    return await _claim(store, claim, lambda tx, owner: claims.take_run(tx, owner, claim, spec, unattended))


async def claim_new_run(store: Store, spec: RunSpec) -> RunLog:
    """Create the run, claim it and read its session, in one commit. Raises `RunBusy` unless it can begin at once."""
    claim = Claim()
    return await _claim(store, claim, lambda tx, owner: claims.take_new_run(tx, owner, claim, spec))


async def claim_chats(
    store: Store, run_id: str, scope: str | None, chains: Sequence[Sequence[ChatId]], patience: float = math.inf
) -> Log:
    """Take those of these chains of chats that are wholly free. Raises `RunBusy` if there is none.

    An owner that has been silent for `patience` seconds loses its chats. The log's `begin`, `park` and `release`
    leave the run's status alone.
    """
    claim, keys = Claim(is_share=True), [list(map(chat_key, chain)) for chain in chains]
    return await _claim(
        store, claim, lambda tx, owner: claims.take_chats(tx, owner, claim, run_id, scope, keys, patience)
    )


async def _claim(store: Store, claim: Claim, take: Callable[[Transaction, str], Taken]) -> Log:
    database = await acquire(store._location, create=store._create)
    writer = database.writer

    def hold(taken: Taken) -> None:
        claim.run, claim.last_seq = taken.run, taken.last_seq
        writer.hold(claim)
        if taken.run.cancelling:
            claim.cancel()

    def unless_abandoned(tx: Transaction) -> Taken:
        if claim.failure is not None:
            raise claim.failure
        if not writer.claims:  # From then on, its polls look.
            writer.look_for_company(tx)
        return take(tx, writer.owner)

    job = Job(unless_abandoned, hold)
    job.is_news = claim.chat == WHOLE_RUN
    writer.submit(job)
    try:
        return Log(database, claim, await job.outcome())
    except BaseException as error:
        if isinstance(error, StoreError) or not isinstance(error, AgentflowError):  # it may have been taken
            writer.submit(Abandon(claim))
        await database.release()
        raise


class Log:
    def __init__(self, database: Database, claim: Claim, taken: Taken) -> None:
        self.earlier, self.earlier_status = taken.earlier, taken.earlier_status
        self._database, self._claim, self._run = database, claim, taken.run
        self._may_have_a_record = dict(taken.chats)
        """For each chat of a share."""
        self._outbox = Outbox(claim, database.writer)
        self._has_let_go = False
        self._failure_is_known = False
        self._said: dict[ChatId | None, set[str]] = {}
        """The stored texts of each unfinished chat, which its result need not repeat."""
        self._session: Histories | None
        self._session, self._session_rows = taken.session or (None, 0)
        self._is_behind = taken.is_behind

    @property
    def last_seq(self) -> int:
        return self._claim.last_seq

    @last_seq.setter
    def last_seq(self, seq: int) -> None:
        self._claim.last_seq = seq

    @property
    def on_commit(self) -> Callable[[Sequence[BaseEvent]], None] | None:
        return self._claim.on_commit

    @on_commit.setter
    def on_commit(self, callback: Callable[[Sequence[BaseEvent]], None] | None) -> None:
        self._claim.on_commit = callback

    def post(self, *records: Record) -> None:
        if records:
            self._outbox.add(
                [(record, None if type(record) in _UNCHANGING else self._json(record)) for record in records]
            )

    def _json(self, record: Any) -> str | None:
        """What users may still change is encoded at once. None leaves the work to the writer's thread."""
        kind = type(record)
        if kind is MessageSent:
            self._note(record)
            return None if is_flat(record.message) else event_data(record)
        if kind is Effect:
            return None if record.kind == "model" else chats.effect_data(record)
        if kind is ChatRecord:
            return chats.result_data(record, self._said.pop(record.result.chat_id, ()), self._session or {})
        if kind is Turn:
            return sessions.turn_data(record)
        return "" if kind in _WITHOUT_JSON else event_data(record)

    def _note(self, event: MessageSent) -> None:
        if text := chats.shareable_text(event.message):
            self._said.setdefault(event.chat_id, set()).add(text)

    async def flush(self) -> None:
        if not self._outbox.is_committed and self._claim.failure is None:
            await self._outbox.wait()
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._claim.failure is not None:
            self._failure_is_known = True
            raise as_ours(self._claim.failure, self._database.location.name)

    async def begin(self, spec: RunSpec) -> None:
        if self._claim.chat == WHOLE_RUN:
            await self._fenced(lambda tx, run: runs.restart(tx, run, spec, self._claim.engine))

    def holds(self, chat_id: ChatId) -> bool:
        return chat_key(chat_id) in self._may_have_a_record

    async def let_go(self, chat_ids: Collection[ChatId]) -> None:
        """Free these chats of a share, once all that was posted is durable."""
        sql = "DELETE FROM claimed_chats WHERE run = ? AND claim = ? AND chat IN ({})"
        keys = list(map(chat_key, chat_ids))
        await self.flush()
        await self._fenced(lambda tx, run: tx.execute_among(sql, keys, run.number, self._claim.token))

    async def recorded(self, chat_id: ChatId) -> RecordedChat:
        if not self._may_have_a_record.get(chat_key(chat_id), True):
            self._may_have_a_record[chat_key(chat_id)] = True
            return RecordedChat()
        await self.flush()
        chat = await self._database.read(lambda tx: chats.recorded(tx, self._run, chat_id))
        for event in chat.messages:
            self._note(event)
        return chat

    async def row_statuses(self) -> dict[str, str]:
        return await self._database.read(lambda tx: rows.statuses(tx, self._run))

    async def wait_for_turn(self) -> None:
        pause = SHORTEST_PAUSE
        while self._is_behind:
            with anyio.move_on_after(pause):
                await self.keep_alive()
            pause = min(2 * pause, LONGEST_PAUSE)
            if not await self._database.read(lambda tx: runs.is_behind(tx, self._run)):
                self._run = self._claim.run = await self._fenced(runs.pin_session)
                self._is_behind = False

    async def session(self) -> Histories:
        if self._session is None and self._run.session_version:
            self._session, self._session_rows = await self._database.read(lambda tx: sessions.read(tx, self._run))
        return {pair: sessions.present(messages) for pair, messages in (self._session or {}).items()}

    async def code_folder(self, holder: str | None = None) -> tuple[Path, str | None]:
        name, holder = await self._fenced(lambda tx, run: code_folders.find_or_add(tx, run, holder))
        return code_folders.path_of(self._database.location, name), holder

    async def turns(self) -> dict[ChatId, Histories]:
        await self.flush()
        return await self._database.read(lambda tx: sessions.turns_of(tx, self._run))

    async def reserve(self, charge: Charge, budget: Budget, quote: Quote) -> Grant | None:
        request = posts.Request(entry_of(charge), budget, quote)
        self._outbox.add([(request, "")])
        try:
            await self.flush()
        except asyncio.CancelledError:
            self._outbox.add([(posts.Unused(charge.id), "")])
            raise
        if isinstance(request.outcome, Exception):
            raise request.outcome
        return request.outcome

    @property
    def is_shared(self) -> bool:
        return self._claim.chat != WHOLE_RUN or self._database.writer.has_company

    async def take_turns(
        self, limit: str, wanted: Sequence[tuple[float, float]], correction: float
    ) -> tuple[list[float], float]:
        job = Job(lambda tx: limits.take_turns(tx, limit, wanted, correction))
        job.locks, job.is_news = limits.LIMITS, False
        self._database.writer.submit(job)
        return await job.outcome()

    async def ask(self, question: Question) -> Answer | None:
        self._claim.asking.add(question.chat_id)
        return await self._fenced(lambda tx, run: questions.ask(tx, run, question))

    async def answered(self, question_ids: Collection[str]) -> set[str]:
        wanted = list(question_ids)
        return await self._database.read(lambda tx: questions.settled(tx, self._run, wanted)) if wanted else set()

    async def keep_alive(self) -> None:
        """The writer's thread renews the lease, even while this loop is blocked. Here we only wait for bad news."""
        claim, future = self._claim, asyncio.get_running_loop().create_future()
        claim.listeners.append(future)
        try:
            while claim.interruption is None:
                await future
        finally:
            claim.listeners.remove(future)
        raise as_ours(claim.interruption, self._database.location.name)

    async def park(self, question_ids: Collection[str]) -> bool:
        wanted, claim = list(question_ids), self._claim

        def park(tx: Transaction, run: Run) -> bool:
            if questions.settled(tx, run, wanted):
                return False
            if claim.chat == WHOLE_RUN and not run.cancelling:
                questions.wait_for(tx, run, wanted)
            claims.give_up(tx, run, claim.token)
            self._tidy_session(tx, run)
            return True

        with anyio.CancelScope(shield=True):
            is_parked = await self._fenced(park, lets_go=bool)
            if is_parked and self._outbox.close():
                await self._database.release()
        return is_parked

    async def release(self, status: RunStatus | None, error: str | None = None) -> None:
        if not self._outbox.close():
            return
        claim = self._claim

        def release(tx: Transaction, run: Run) -> None:
            # A run that lost a write is not done, whatever its engine believes.
            keeps_status = claim.chat != WHOLE_RUN or (status == "done" and claim.failure is not None)
            claims.give_up(tx, run, claim.token, None if keeps_status else status, error)
            self._tidy_session(tx, run)

        with anyio.CancelScope(shield=True):
            try:
                await self._submit(release, lambda _: True)
            except Exception as failure:
                if not self._has_let_go:  # a `park` went through after its caller was cancelled
                    claim.failure = claim.failure or failure
                    self._database.writer.submit(Abandon(claim))
            finally:
                await self._database.release()
        # Any other status comes with an error or a cancellation of its own, which this must not hide.
        if status == "done" or (status is None and not self._failure_is_known):
            self._raise_if_failed()

    def _tidy_session(self, tx: Transaction, run: Run) -> None:
        if self._session_rows > sessions.MOST_ROWS_READ:
            sessions.take_snapshot(tx, run)

    async def _fenced(self, work: Callable[[Transaction, Run], T], lets_go: Callable[[T], bool] = lambda _: False) -> T:
        def unless_failed(tx: Transaction, run: Run) -> T:
            self._raise_if_failed()
            return work(tx, run)

        self._raise_if_failed()
        return await self._submit(unless_failed, lets_go)

    async def _submit(self, work: Callable[[Transaction, Run], T], lets_go: Callable[[T], bool]) -> T:
        claim, writer = self._claim, self._database.writer

        def while_held(tx: Transaction) -> tuple[T, list[Event]]:
            run = claims.held_run(tx, claim.token)
            if run is None:
                raise claim.lost()
            known = claim.last_seq if claim.chat == WHOLE_RUN else runs.last_seq(tx, run.number)
            return work(tx, run), runs.events_after(tx, run, known)

        def announce(outcome: tuple[T, list[Event]]) -> None:
            if lets_go(outcome[0]):
                self._has_let_go = True
                writer.claims.pop(claim.token, None)
            claim.deliver(outcome[1])

        job = Job(while_held, announce)
        job.locks, job.is_news = claim.run.locks, claim.chat == WHOLE_RUN
        writer.submit(job)
        return (await job.outcome())[0]
