"""Model requests as they were sent. Each is kept in its charge's row, as its difference from an earlier one.

A row holds one line of facts, and then the bytes between the start and the end that the two bodies share. Those bytes
are cut at quotation marks, so a long text or a file among them is the one that `texts` already has.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._values.messages import Message
from .._values.records import Charge, Sent
from .._values.results import ChatId
from . import texts
from .codec import chat_key, loads
from .runs import Run
from .transaction import Transaction

_NO_BASE = "-"
_NOTHING = (_NO_BASE, b"")
_COLUMNS = "id, chat, agent, model, kind, prompt_tokens, completion_tokens, usd, unpriced, request"


@dataclass(frozen=True, slots=True)
class StoredRequest:
    """One request to a model. Each retry is another."""

    chat_id: ChatId
    agent: str
    model: str
    status: Literal["paid", "failed", "possibly_billed"]
    prompt_tokens: int
    completion_tokens: int
    usd: float
    unpriced: bool
    call_id: str
    """The attempts of one call share it, as do its events."""
    started_at: float
    seconds: float
    reply: Message | None
    """The answer that the chat went on with. None if this attempt did not give it."""
    id: str
    _bodies: _Bodies = field(repr=False, compare=False)

    @property
    def body(self) -> dict[str, Any]:
        """The JSON that was sent. It is put together on each use, since a long chat's bodies may not fit in memory."""
        body: dict[str, Any] = json.loads(self._bodies.whole(self.id))
        return body


class Differences:
    """Makes the rows of one claim's requests, which must commit in this order."""

    def __init__(self) -> None:
        self._latest: dict[ChatId | None, dict[str, tuple[str, bytes]]] = {}
        self._first: dict[str, tuple[str, bytes]] = {}
        """An agent's first request has the instructions and the tools that its other chats begin with."""

    def row(self, charge: Charge, sent: Sent) -> str:
        body, latest = sent.body, self._latest.setdefault(charge.chat_id, {})
        base, earlier = latest.get(charge.agent) or self._first.get(charge.agent, _NOTHING)
        latest[charge.agent] = (charge.id, body)
        if not earlier:
            self._first[charge.agent] = (charge.id, body)
        start, end = _shared_ends(earlier, body)
        middle = body[start : len(body) - end].decode()
        return f"{base} {start} {end} {sent.call_id} {sent.started_at:.6f} {sent.seconds:.3f}\n{middle}"

    def chat_ended(self, chat_id: ChatId | None) -> None:
        self._latest.pop(chat_id, None)


def _shared_ends(earlier: bytes, body: bytes) -> tuple[int, int]:
    """How many bytes they share at the start and at the end. Each search by halves compares a byte about once."""
    view, size, most = memoryview(earlier), len(body), min(len(earlier), len(body))
    start, high = 0, most
    while start < high:
        middle = (start + high + 1) // 2
        if body.startswith(view[start:middle], start):
            start = middle
        else:
            high = middle - 1
    start = max(body.rfind(b'"', 0, start), 0)
    end, high, last = 0, most - start, len(earlier)
    while end < high:
        middle = (end + high + 1) // 2
        if body.endswith(view[last - middle : last - end], 0, size - end):
            end = middle
        else:
            high = middle - 1
    quote = body.find(b'"', size - end)
    return start, 0 if quote < 0 else size - quote


class _Row(NamedTuple):
    base: str
    start: int
    end: int
    call_id: str
    started_at: float
    seconds: float
    middle: bytes


def _parsed(text: str) -> _Row:
    facts, _, middle = text.partition("\n")
    base, start, end, call_id, started_at, seconds = facts.split(" ")
    return _Row(base, int(start), int(end), call_id, float(started_at), float(seconds), middle.encode())


class _Bodies:
    def __init__(self, rows: dict[str, _Row]) -> None:
        self._rows = rows
        self._latest = _NOTHING
        """The next body that is asked for usually continues this one."""

    def whole(self, request_id: str) -> bytes:
        (known, body), chain, wanted = self._latest, [], request_id
        while wanted not in (known, _NO_BASE):
            chain.append(self._rows[wanted])
            wanted = chain[-1].base
        for row in reversed(chain):
            body = b"".join((body[: row.start], row.middle, body[len(body) - row.end :]))
        self._latest = (request_id, body)
        return body


def read(tx: Transaction, run: Run, chat_id: ChatId | None = None) -> list[StoredRequest]:
    """The run's requests, or one chat's, in the order in which they were sent."""
    where, values = "run = ?", list[Any]([run.number])
    if chat_id is not None:
        where, values = "run = ? AND chat = ?", [run.number, chat_key(chat_id)]
    charges = list(texts.select(tx, f"SELECT {_COLUMNS} FROM charges WHERE {where} AND request <> ''", *values))
    rows = {charge[0]: _parsed(charge[-1]) for charge in charges}
    in_other_chats = {row.base for row in rows.values()} - rows.keys() - {_NO_BASE}
    sql = "SELECT id, request FROM charges WHERE run = ? AND request <> '' AND id IN ({})"
    for request_id, text in texts.unpacked(tx, tx.rows_among(sql, in_other_chats, run.number)):
        rows[request_id] = _parsed(text)
    _drop_orphans(rows)
    charges = sorted((charge for charge in charges if charge[0] in rows), key=lambda charge: rows[charge[0]].started_at)

    answered = {(charge[1], rows[charge[0]].call_id): charge[0] for charge in charges if charge[4] == "paid"}
    effects = tx.rows(f"SELECT chat, key, data FROM effects WHERE {where} AND state = 'done'", *values)
    replies = {
        answered[chat, key]: loads(data)[6].get("message")
        for chat, key, data in texts.unpacked(tx, [effect for effect in effects if effect[:2] in answered])
    }
    bodies, found = _Bodies(rows), []
    for request_id, chat, agent, model, status, prompt_tokens, completion_tokens, usd, unpriced, _ in charges:
        row = rows[request_id]
        usage = (prompt_tokens, completion_tokens, usd, bool(unpriced))
        outcome = (row.call_id, row.started_at, row.seconds, replies.get(request_id))
        found.append(StoredRequest(loads(chat), agent, model, status, *usage, *outcome, request_id, bodies))
    return found


def _drop_orphans(rows: dict[str, _Row]) -> None:
    """A run that was at work when its requests were erased goes on from bodies that are gone."""
    while orphans := [key for key, row in rows.items() if row.base != _NO_BASE and row.base not in rows]:
        for key in orphans:
            del rows[key]


def holder_in_session(scope: str, number: int) -> texts.Holder:
    """A turn's requests repeat the earlier turns, so their texts can be erased without the run's others."""
    return texts.Holder(scope, f"requests {number}")


def erase_of(tx: Transaction, turns: list[Run]) -> None:
    """Erase the requests of these runs of a session."""
    tx.execute_among("UPDATE charges SET request = '' WHERE request <> '' AND run IN ({})", [r.number for r in turns])
    for run in turns:
        texts.release(tx, holder_in_session(run.scope, run.number))
