"""Writing what many runs have posted, with the same few statements however much there is."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._values.budget import Budget, Grant, Quote, Spend, admit
from .._values.events import BaseEvent, GraphChanged
from .._values.records import Charge, ChatRecord, Effect, Forget, Place, Reclaim, Record, Turn, Withdraw
from . import claims, questions, runs, sessions, texts
from .accounts import Books, Entry, entry_of
from .claims import WHOLE_RUN, Claim
from .codec import chat_key, dumps, plain
from .transaction import Row, Transaction

_REPLACE_EFFECT = "ON CONFLICT (run, chat, key) DO UPDATE SET state = excluded.state, data = excluded.data"
_REPLACE_RESULT = (
    "ON CONFLICT (run, chat) DO UPDATE SET status = excluded.status, stop_reason = excluded.stop_reason, "
    "data = excluded.data"
)


class Unused(NamedTuple):
    """A reservation whose caller was cancelled before it could make the call."""

    charge_id: str


@dataclass(slots=True)
class Request:
    """A call that asks the budget for room, and then the answer."""

    entry: Entry
    budget: Budget
    quote: Quote
    outcome: Grant | Exception | None = None


Item = tuple[Record | Request | Unused, str | None]
"""A record and the text of its row, which is None until it is encoded."""


@dataclass(slots=True)
class Post:
    """All that one claim has posted since the writer last looked."""

    claim: Claim
    number: int
    items: list[Item]
    waiters: list[asyncio.Future[None]]
    packers: list[texts.Packer] = field(default_factory=list)
    """They have the new texts that the items refer to."""


@dataclass(slots=True)
class Written:
    events: dict[Claim, list[BaseEvent]] = field(default_factory=lambda: defaultdict(list))
    refused: set[Claim] = field(default_factory=set)
    """These were taken over."""


def write(tx: Transaction, posts: Sequence[Post]) -> Written:
    batch = _Batch(tx)
    if posts:
        batch.open({post.claim for post in posts})
        accepted = [post for post in posts if post.claim not in batch.written.refused]
        texts.save(tx, [packer for post in accepted for packer in post.packers if packer.new])
        for post in accepted:
            for record, data in post.items:
                batch.add(post.claim, record, data or "")
        batch.save()
    return batch.written


class _Batch:
    def __init__(self, tx: Transaction) -> None:
        self.written = Written()
        self._tx = tx
        self._books = Books(tx)
        self._events: list[Row] = []
        self._growth: dict[int, int] = defaultdict(int)
        self._effects: dict[Row, Row] = {}
        self._results: dict[Row, Row] = {}
        self._places: set[Row] = set()
        self._requests: list[tuple[Claim, Request]] = []

    def open(self, writers: set[Claim]) -> None:
        tokens = [claim.token for claim in writers]
        sql = "SELECT c.claim, p.* FROM claims c JOIN progress p ON p.run = c.run WHERE c.claim IN ({})"
        held = {row[0]: row[1:] for row in self._tx.rows_among(sql, tokens)}
        self._books.take(held.values())
        self.written.refused = {claim for claim in writers if claim.token not in held}
        for claim in writers - self.written.refused:
            if claim.chat == WHOLE_RUN and self._books.progress(claim.run.number).last_seq > claim.last_seq:
                self.written.events[claim] += runs.events_after(self._tx, claim.run, claim.last_seq)  # answers

    def add(self, claim: Claim, record: Record | Request | Unused, data: str) -> None:
        run = claim.run
        match record:
            case Charge():
                self._books.enter(claim.token, run, entry_of(record, data))
            case Effect():
                where = (run.number, chat_key(record.chat_id), record.key)
                self._effects[where] = (*where, record.state, data)
            case BaseEvent():
                self._add_event(claim, record, data)
            case Reclaim(charge_id):
                self._books.reclaim(run, charge_id)
            case ChatRecord(result):
                chat, reason = chat_key(result.chat_id), result.stop_reason and plain(result.stop_reason)
                self._results[run.number, chat] = (run.number, chat, result.status, reason, data)
                if result.chat_id in claim.asking:
                    questions.withdraw(self._tx, run, chat)
            case Withdraw(chat_id):
                questions.withdraw(self._tx, run, chat_key(chat_id))
            case Request():
                self._requests.append((claim, record))
            case Unused(charge_id):
                self._decide()
                self._books.withdraw(claim.token, charge_id)
            case Forget(chat_id, keys):
                chat = chat_key(chat_id)
                for key in keys:
                    self._effects.pop((run.number, chat, key), None)
                sql = "DELETE FROM effects WHERE run = ? AND chat = ? AND key IN ({})"
                self._tx.execute_among(sql, keys, run.number, chat)
            case Place(kind, address, key):
                self._places.add((run.scope, kind, dumps(address), dumps(key)))
            case Turn():
                sessions.save(self._tx, run, data)

    def _add_event(self, claim: Claim, event: BaseEvent, data: str) -> None:
        number = claim.run.number
        progress = self._books.progress(number)
        progress.last_seq += 1
        self._tx.moved[number] = progress.last_seq
        event.__dict__["seq"] = progress.last_seq  # This avoids pydantic's slow `__setattr__`.
        self._events.append((number, progress.last_seq, chat_key(event.chat_id), event.type, data))
        self.written.events[claim].append(event)
        if type(event) is GraphChanged:
            self._growth[number] += len(event.added) - len(event.removed)

    def save(self) -> None:
        self._tx.insert("events", self._events)
        self._tx.insert("places", list(self._places), "ON CONFLICT DO NOTHING")
        self._tx.insert("effects", list(self._effects.values()), _REPLACE_EFFECT)
        self._tx.insert("results", list(self._results.values()), _REPLACE_RESULT)
        for number, count in self._growth.items():
            self._tx.execute("UPDATE runs SET chats = chats + ? WHERE run = ?", count, number)
        held_up = self._decide()
        self._books.save()
        for scope in held_up:
            claims.evict_dead_spenders(self._tx, scope)

    def _decide(self) -> set[str]:
        """Answer the requests. Returns the scopes in which one has to wait."""
        requests, self._requests = self._requests, []
        if not requests:
            return set()
        self._books.save_charges()
        # Figures are read before any grant, so that a run with no day cap counts against one that has.
        in_flight = {run: self._books.in_flight(run) for run in {claim.run for claim, _ in requests}}
        capped = {claim.run.scope for claim, request in requests if request.budget.scope_usd_per_day is not None}
        days = {scope: self._books.day(scope) for scope in capped}
        for claim, request in requests:
            run = claim.run
            day_spent, day_in_flight = days.get(run.scope, (0.0, 0.0))
            spent = replace(self._books.spent(run), scope_usd_per_day=day_spent)
            if wanted := self._admit(claim, request, spent, replace(in_flight[run], scope_usd_per_day=day_in_flight)):
                in_flight[run] += wanted
                days[run.scope] = (day_spent, day_in_flight + wanted.usd)
        return {claim.run.scope for claim, request in requests if request.outcome is None}

    def _admit(self, claim: Claim, request: Request, spent: Spend, in_flight: Spend) -> Spend | None:
        try:
            request.outcome = grant = admit(request.budget, request.quote, spent, in_flight)
        except Exception as error:
            request.outcome = error
            return None
        if grant is None:
            return None
        prompt, wanted = request.quote.input_tokens, grant.reserved
        amounts = {"prompt_tokens": prompt, "completion_tokens": wanted.tokens - prompt, "usd": wanted.usd}
        self._books.enter(claim.token, claim.run, request.entry._replace(kind="reserved", **amounts))  # type: ignore[arg-type]
        return wanted
