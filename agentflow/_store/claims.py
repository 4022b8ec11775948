"""The right to write a run or some of its chats. Every write checks that its claim's row is still there."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .._values.errors import AgentflowError, RunBusy, RunCancelled
from .._values.events import BaseEvent
from .._values.records import Histories, RunSpec
from .._values.results import ChatId, RunStatus
from . import copies, owners, runs, sessions
from .accounts import Books
from .runs import Run
from .transaction import Row, Transaction, marks
from .worker import wake

WHOLE_RUN = ""

logger = logging.getLogger("agentflow")


class Claim:
    """What the holder of a claim and the writer's thread both know of it."""

    run: Run

    def __init__(self, *, is_share: bool = False, engine: str = runs.LOCAL) -> None:
        self.engine = engine
        self.token = os.urandom(8).hex()
        self.chat = self.token if is_share else WHOLE_RUN
        """Its name among the run's claims. The chats of a share are rows of `claimed_chats`."""
        self.last_seq = 0
        self.on_commit: Callable[[Sequence[BaseEvent]], None] | None = None
        self.asking: set[ChatId | None] = set()
        """The chats that have asked a question, which their end withdraws."""
        self.failure: BaseException | None = None
        """Why it can write no more."""
        self.interruption: AgentflowError | None = None
        """Why its holder should stop at once."""
        self.listeners: list[asyncio.Future[None]] = []

    def lost(self) -> RunBusy:
        return RunBusy(f"Run {self.run.run_id!r} was taken over by another owner, so this one may no longer write it.")

    def lose(self) -> None:
        self.failure = self.failure or self.lost()
        self.interrupt(self.lost())

    def interrupt(self, reason: AgentflowError) -> None:
        if self.interruption is None:
            self.interruption = reason
            wake(self.listeners.copy())

    def cancel(self) -> None:
        self.interrupt(RunCancelled(f"Run {self.run.run_id!r} was cancelled."))

    def deliver(self, events: Sequence[BaseEvent]) -> None:
        if news := [event for event in events if event.seq > self.last_seq]:
            self.last_seq = news[-1].seq
            try:
                if self.on_commit is not None:
                    self.on_commit(news)
            except Exception:
                logger.exception("A listener failed on the stored events of run %r.", self.run.run_id)


class Taken(NamedTuple):
    run: Run
    earlier: RunSpec | None = None
    earlier_status: RunStatus | None = None
    last_seq: int = 0
    chats: Mapping[str, bool] = {}
    """Those of a share, each with whether anything is recorded of it."""
    is_behind: bool = False
    session: tuple[Histories, int] | None = None
    """What `sessions.read` gives, if the claim has read it."""


def take_new_run(tx: Transaction, owner: str, claim: Claim, spec: RunSpec) -> Taken:
    if runs.find(tx, spec.run_id, spec.scope) or runs.is_session_busy(tx, spec):
        raise RunBusy(f"Run {spec.run_id!r} exists, or has to wait for its turn.")
    run = runs.create(tx, spec, "running")
    _hold(tx, owner, claim, run)
    return Taken(run, session=sessions.read(tx, run) if run.session_version else None)


def take_run(tx: Transaction, owner: str, claim: Claim, spec: RunSpec, unattended: bool) -> Taken:
    run = runs.find(tx, spec.run_id, spec.scope)
    if unattended and (run is None or not _can_go_on(tx, run)):
        raise RunBusy(f"Run {spec.run_id!r} no longer needs an owner.")
    taken = Taken(runs.create(tx, spec, "running")) if run is None else _take_over(tx, run, spec, claim.engine)
    _hold(tx, owner, claim, taken.run)
    if taken.earlier is not None and not taken.last_seq:
        taken = taken._replace(run=runs.pin_session(tx, taken.run))
    return taken._replace(is_behind=not unattended and runs.is_behind(tx, taken.run))


def _can_go_on(tx: Transaction, run: Run) -> bool:
    is_due = run.state == "waiting" and run.wake_at is not None and run.wake_at <= tx.now
    is_stopping = run.error is not None
    return (is_due or run.state in ("queued", "running")) and not is_stopping and not runs.is_behind(tx, run)


def _take_over(tx: Transaction, run: Run, spec: RunSpec, engine: str) -> Taken:
    if run.engine != engine and run.state not in runs.ENDED:
        raise RunBusy(f"Run {run.run_id!r} belongs to the {run.engine} engine.")
    if runs.is_owned(tx, run):
        raise RunBusy(f"Run {run.run_id!r} is being run by another caller. Wait for it to end, or use another run id.")
    status, last_seq = runs.status_of(tx, run), runs.last_seq(tx, run.number)
    if run.state == "running" and run.flow is not None and engine == runs.LOCAL:
        takeovers = {"after_crashes": crashes_in_a_row(tx, run), "progress": _progress(tx, run)}
        runs.set_options(tx, run, runs.options_of(tx, run) | {runs.TAKEOVERS: takeovers})
    evict_all(tx, run)
    copies.finish(tx, run.scope, run.session)
    owners.forget_the_dead(tx)
    if run.state == "queued" and last_seq == 0 and (run.flow, run.session) == (spec.flow, spec.session):
        runs.restart(tx, run, spec, engine)
        return Taken(runs.pin_session(tx, run))
    return Taken(run, runs.spec_of(tx, run), status, last_seq)


def crashes_in_a_row(tx: Transaction, run: Run) -> int:
    """Of a run without an owner: how many have died since it last got further. One that left has no claim."""
    if not tx.row("SELECT 1 FROM claims WHERE run = ?", run.number):
        return 0
    earlier = runs.options_of(tx, run).get(runs.TAKEOVERS)
    return 1 + (earlier["after_crashes"] if earlier and earlier["progress"] == _progress(tx, run) else 0)


def _progress(tx: Transaction, run: Run) -> int:
    effects = tx.value("SELECT count(*) FROM effects WHERE run = ? AND state = 'done'", run.number)
    return int(effects + tx.value("SELECT count(*) FROM results WHERE run = ?", run.number))


def take_chats(
    tx: Transaction, owner: str, claim: Claim, run_id: str, scope: str | None, chains: list[list[str]], patience: float
) -> Taken:
    run = runs.get(tx, run_id, scope)
    if run.cancelling or run.state == "cancelled":
        raise RunCancelled(f"Run {run_id!r} was cancelled.")
    if run.state in runs.ENDED:
        raise RunBusy(f"Run {run_id!r} has ended, so its chats cannot be claimed until it is resumed.")
    sql = "SELECT chat, claim FROM claimed_chats WHERE run = ? AND chat IN ({})"
    holders: dict[str, str] = dict(tx.rows_among(sql, [chat for chain in chains for chat in chain], run.number))
    lapsed = _lapsed_claims(tx, run, set(holders.values()), patience)
    held = {chat for chat, token in holders.items() if token not in lapsed}
    free = [chat for chain in chains if held.isdisjoint(chain) for chat in chain]
    if not free:
        raise RunBusy(f"Chat {chains[0][0]} of run {run_id!r} is being run by another owner.")
    for token in lapsed:
        evict(tx, run, token)
    if lapsed:
        owners.forget_the_dead(tx)
    taken = Taken(run, last_seq=runs.last_seq(tx, run.number))
    _hold(tx, owner, claim, run)
    tx.insert("claimed_chats", [(run.number, chat, claim.token) for chat in free])
    recorded = _recorded_among(tx, run, free)
    return taken._replace(chats={chat: chat in recorded for chat in free})


def _lapsed_claims(tx: Transaction, run: Run, rivals: set[str], patience: float) -> set[str]:
    """Those of dead owners, and those among the rivals whose owners have been silent for so many seconds."""
    living, lapsed = owners.living(tx), set()
    sql = "SELECT claim, chat, owner, expires_at FROM claims LEFT JOIN owners USING (owner) WHERE run = ?"
    for token, chat, owner, expires_at in tx.rows(sql, run.number):
        if owner not in living:
            lapsed.add(token)
        elif chat == WHOLE_RUN:
            raise RunBusy(f"Run {run.run_id!r} is being run by another owner.")
        elif token in rivals and tx.now - max(expires_at - owners.LEASE_SECONDS, tx.clocks.up_since) > patience:
            lapsed.add(token)
    return lapsed


def _recorded_among(tx: Transaction, run: Run, chats: list[str]) -> set[str]:
    found: set[str] = set()
    for rows in ("effects WHERE", "results WHERE", "events WHERE type = 'message' AND"):
        sql = f"SELECT DISTINCT chat FROM {rows} run = ? AND chat IN ({{}})"
        found.update(chat for (chat,) in tx.rows_among(sql, chats, run.number))
    return found


def _hold(tx: Transaction, owner: str, claim: Claim, run: Run) -> None:
    owners.renew(tx, owner)
    tx.insert("claims", [(claim.token, run.number, claim.chat, owner)])


def held_run(tx: Transaction, token: str) -> Run | None:
    sql = f"SELECT {runs.COLUMNS} FROM claims c JOIN runs r ON r.run = c.run WHERE c.claim = ?"
    return next(iter(runs.select(tx, lambda: tx.rows(sql, token))), None)


def evict(tx: Transaction, run: Run, token: str) -> None:
    books = Books(tx)
    books.write_off(run, token)
    books.save()
    tx.execute("DELETE FROM claims WHERE claim = ?", token)
    if run.engine != runs.LOCAL:
        tx.execute("DELETE FROM claimed_chats WHERE run = ? AND claim = ?", run.number, token)


def evict_all(tx: Transaction, run: Run) -> None:
    # A copied store has calls in flight whose claims stayed behind.
    sql = "SELECT claim FROM claims WHERE run = ? UNION SELECT claim FROM reservations WHERE scope = ? AND run = ?"
    for (token,) in tx.rows(sql, run.number, run.scope, run.number):
        evict(tx, run, token)


def evict_dead_spenders(tx: Transaction, scope: str) -> None:
    """Their calls would otherwise stay in flight, and hold up the scope's other runs, until someone resumed them."""

    def dead_spenders(columns: str) -> list[Row]:
        living = owners.living(tx) or [""]
        sql = (
            f"SELECT DISTINCT {columns} FROM reservations v JOIN runs r ON r.run = v.run WHERE v.scope = ? AND NOT "
            f"EXISTS (SELECT 1 FROM claims c WHERE c.claim = v.claim AND c.owner IN ({marks(living)}))"
        )
        return tx.rows(sql, scope, *living)

    locked = {run.number: run for run in runs.select(tx, lambda: dead_spenders(runs.COLUMNS))}
    for number, token in dead_spenders("v.run, v.claim") if locked else ():
        if number in locked:
            evict(tx, locked[number], token)


def give_up(tx: Transaction, run: Run, token: str, status: RunStatus | None = None, error: str | None = None) -> None:
    evict(tx, run, token)
    if status is not None:
        runs.end(tx, run, status, error)
    elif run.cancelling and not runs.is_owned(tx, run):
        runs.end(tx, run, "cancelled")
    copies.finish(tx, run.scope, run.session)


def abandon(tx: Transaction, token: str) -> None:
    if (run := held_run(tx, token)) is not None:
        give_up(tx, run, token)


def cancel(tx: Transaction, run: Run) -> bool:
    """False if it had ended. A run with a living owner ends when that owner lets go."""
    if run.state in runs.ENDED:
        return False
    if runs.is_owned(tx, run):
        tx.execute("UPDATE runs SET cancelling = 1 WHERE run = ?", run.number)
    else:
        evict_all(tx, run)
        runs.end(tx, run, "cancelled")
        copies.finish(tx, run.scope, run.session)
    return True


def disturbed(tx: Transaction, owner: str, expected: int) -> dict[str, int] | None:
    """Whether each of the owner's claims is to be cancelled; or None, at little cost, if all is as expected."""
    source = "FROM claims c JOIN runs r ON r.run = c.run WHERE c.owner = ?"
    if tx.row(f"SELECT count(*), coalesce(max(r.cancelling), 0) {source}", owner) == (expected, 0):
        return None
    return dict(tx.rows(f"SELECT c.claim, r.cancelling {source}", owner))
