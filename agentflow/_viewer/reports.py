"""The data of the pages that are not one run's: search, a session, a batch's rows, a comparison and spending."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from difflib import SequenceMatcher
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request

from .._store import LedgerLine, Store, reports, rows, runs, sessions
from .._store.codec import chat_key, is_name
from .._store.comparison import Change
from .._store.reports import AnyScope, Filter
from .._store.search import glance, runs_named, search
from .._store.transaction import Transaction
from .._values.errors import RunNotFound
from .._values.rows import StoredRow, row_prefix
from .._values.usage import paid_usd
from . import captions, shapes
from .access import Refused
from .batches import Batches, outputs_of, text_of
from .shapes import Shape

PAGE = 50
MOST_COLUMNS = 12
"""Of a batch's inputs, and of its outputs."""
SERIES_DRAWN = 6
GROUPS_LISTED = 100
DEAREST_LISTED = 10
MOST_WORDS_COMPARED = 2000
_LARGEST = 2**62
_SUMMED = ("usd", "calls", "prompt_tokens", "completion_tokens", "unpriced_calls", "cached_usd", "possibly_billed_usd")


class _Query(BaseModel):
    scope: str | None = None
    start: int = Field(0, ge=0, le=_LARGEST)


class _Search(_Query):
    q: str
    among: Literal["ids", "newest", "all"] = "all"
    before: int | None = Field(None, ge=0, le=_LARGEST)


class _Session(_Query):
    session: str


class _Batch(_Query):
    id: str
    key: str | None = None
    q: str = ""
    show: Literal["done", "failed", "pending"] | None = None
    sort: Literal["position", "usd", "seconds"] = "position"


class _Comparison(_Query):
    id: str
    other: str


class _Spending(_Query):
    by: Literal["model", "scope"] = "model"
    days: int = Field(30, ge=1, le=366)


Query = TypeVar("Query", bound=_Query)


class Reports:
    def __init__(self, store: Store, scope: str | None) -> None:
        self._store = store
        self._scope: AnyScope = ... if scope is None else scope
        self._batches = Batches()
        self.reads = (self.search, self.session, self.batch, self.comparison, self.spending)

    def _query(self, request: Request, kind: type[Query]) -> Query:
        try:
            query = kind.model_validate(dict(request.query_params))
        except ValidationError as error:
            first = error.errors()[0]
            raise Refused(400, f"`{first['loc'][0]}`: {first['msg']}.") from None
        if self._scope is not ...:
            if query.scope not in (None, self._scope):
                raise RunNotFound("This viewer shows another scope.")
            query.scope = self._scope
        return query

    async def search(self, request: Request) -> Shape:
        query = self._query(request, _Search)
        scope = query.scope or ...
        if query.among == "ids":
            hits, before = await runs_named(self._store, query.q, scope=scope), None
        elif query.among == "newest":
            hits, before = await glance(self._store, query.q, scope=scope), None
        else:
            hits, before = await search(self._store, query.q, scope=scope, before=query.before)
        found = await self._store._read(lambda tx: captions.of_runs(tx, [hit.run.cursor for hit in hits]))
        return {"hits": [asdict(hit) | {"caption": found.get(hit.run.cursor, "")} for hit in hits], "before": before}

    async def session(self, request: Request) -> Shape:
        query = self._query(request, _Session)
        return await self._store._read(lambda tx: _session(tx, query))

    async def batch(self, request: Request) -> Shape:
        query = self._query(request, _Batch)
        self._batches.keep()
        return await self._store._read(lambda tx: _batch(tx, self._batches, query))

    async def comparison(self, request: Request) -> Shape:
        query = self._query(request, _Comparison)
        self._batches.keep()
        ids = (query.id, query.other)
        found = await self._store._read(
            lambda tx: self._batches.comparison(tx, *(runs.get(tx, run_id, query.scope) for run_id in ids))
        )
        changed = [
            {"name": str(one.key), "chat": chat_key(one.key), "changes": [_change(change) for change in one.changes]}
            for one in found.changed[query.start : query.start + PAGE]
        ]
        return {
            "unit": found.unit,
            "scope": query.scope,
            "sides": [asdict(found.before), asdict(found.after)],
            "same": found.same,
            "changed": changed,
            "only": [
                {"count": len(keys), "names": [str(key) for key in keys[:PAGE]]}
                for keys in (found.only_before, found.only_after)
            ],
            "paging": _paging(query, len(found.changed)),
        }

    async def spending(self, request: Request) -> Shape:
        query = self._query(request, _Spending)
        today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        since = today - timedelta(days=query.days - 1)
        lines = await self._store.ledger(by=("day", query.by), scope=query.scope or ..., since=since)
        days = [(since + timedelta(days=number)).date().isoformat() for number in range(query.days)]
        dearest = await self._store._read(lambda tx: _dearest(tx, query.scope or ..., since))
        return _spending(lines, query.by, days) | {"dearest": dearest}


def _paging(query: _Query, total: int) -> Shape:
    return {"start": query.start, "size": PAGE, "total": total}


def _session(tx: Transaction, query: _Session) -> Shape:
    """Its runs in order, each with what it added. `start` counts back from the newest."""
    where = Filter(query.scope).named("r.session", query.session)
    found = reports.summaries(tx, where, None, _LARGEST)
    if not found or not is_name(query.session):
        raise RunNotFound(f"There is no session {query.session!r:.80}.")
    shown = found[query.start : query.start + PAGE]
    said: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
    for number, chat, messages in sessions.said_by_turn(tx, query.scope or "", query.session):
        said[number] += [(chat, message) for message in messages]

    def messages_of(number: int) -> list[Shape]:
        return [shapes.message(one) | {"chat": chat, "role": str(one.get("role"))} for chat, one in said[number]]

    return {
        "scope": query.scope,
        "beginning": messages_of(0) if query.start + PAGE >= len(found) else [],
        "turns": [{"run": asdict(run), "messages": messages_of(run.cursor)} for run in reversed(shown)],
        "totals": {name: sum(getattr(run, name) for run in found) for name in ("usd", "tokens", "unpriced_calls")},
        "paging": _paging(query, len(found)),
    }


def _batch(tx: Transaction, batches: Batches, query: _Batch) -> Shape:
    run = runs.get(tx, query.id, query.scope)
    statuses = rows.count(tx, run)
    if not statuses and runs.spec_of(tx, run).mode != "batch":
        raise RunNotFound(f"The run {run.run_id!r:.80} is not a batch.")
    if query.key is not None:
        shown = rows.with_key(tx, run, query.key)
        total = len(shown)
    elif query.q or query.sort != "position":
        chosen = [row for row in batches.table(tx, run).holding(query.q) if query.show in (None, row.status)]
        if query.sort != "position":
            chosen.sort(key=_paid if query.sort == "usd" else lambda row: row.seconds, reverse=True)
        shown, total = chosen[query.start : query.start + PAGE], len(chosen)
    else:
        shown = rows.page(tx, run, query.show, query.start, PAGE)
        total = statuses[query.show] if query.show else statuses.total()
    about = {"run": asdict(reports.summary(tx, run)), "statuses": statuses, "paging": _paging(query, total)}
    return about | _table_of(shown)


def _table_of(shown: list[StoredRow]) -> Shape:
    columns = dict.fromkeys(name for row in shown for name in row.inputs)
    # The column of the rows' keys is shown first, and not again.
    inputs = [name for name in columns if any(str(row.inputs.get(name)) != str(row.key) for row in shown)]
    outputs = list(dict.fromkeys(name for row in shown for name in outputs_of(row)))
    return {
        "inputs": inputs[:MOST_COLUMNS],
        "outputs": outputs[:MOST_COLUMNS],
        "columns_left_out": len(inputs[MOST_COLUMNS:] + outputs[MOST_COLUMNS:]),
        "rows": [
            {
                "key": str(row.key),
                "prefix": row_prefix(row.key),
                "status": row.status,
                "error": row.error,
                "usd": _paid(row),
                "unpriced_calls": row.unpriced_calls,
                "seconds": row.seconds,
                "inputs": [text_of(row.inputs.get(name)) for name in inputs[:MOST_COLUMNS]],
                "outputs": [text_of(outputs_of(row).get(name)) for name in outputs[:MOST_COLUMNS]],
            }
            for row in shown
        ],
    }


def _paid(row: StoredRow) -> float:
    return float(paid_usd(row.cost))


def _change(change: Change) -> Shape:
    """Each side is a list of texts, in which those that both have and those that differ alternate."""
    old, new = text_of(change.before), text_of(change.after)
    if old == new:  # They differ in type alone, as 1 and "1" do.
        old, new = repr(change.before), repr(change.after)
    before, after = (re.findall(r"\w+\s*|\W", text) for text in (old, new))
    if max(len(before), len(after)) > MOST_WORDS_COMPARED:
        before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    sides: tuple[list[str], list[str]] = ([], [])
    ends = [0, 0]
    for *starts, size in [(0, 0, 0), *SequenceMatcher(None, before, after).get_matching_blocks()]:
        for side, (words, start) in enumerate(zip((before, after), starts, strict=True)):
            sides[side].extend(("".join(words[ends[side] : start]), "".join(words[start : start + size])))
            ends[side] = start + size
    return {"field": change.field, "sides": [side[1:] for side in sides]}


def _spending(lines: list[LedgerLine], by: str, days: list[str]) -> Shape:
    by_name, by_day = defaultdict(list), defaultdict(list)
    for line in lines:
        by_name[getattr(line, by)].append(line)
        by_day[line.day].append(line)
    groups = sorted(({"name": name, **_sum(its)} for name, its in by_name.items()), key=lambda group: -group["usd"])
    series = {group["name"]: index for index, group in enumerate(groups[:SERIES_DRAWN])}

    def parts(day: str) -> list[float]:
        """The dollars of each series that is drawn, and then of all others."""
        usd = [0.0] * min(len(groups), SERIES_DRAWN + 1)
        for line in by_day[day]:
            usd[series.get(getattr(line, by), SERIES_DRAWN)] += line.usd
        return usd

    unlisted = groups[GROUPS_LISTED:]
    return {
        "total": _sum(lines),
        "groups": groups[:GROUPS_LISTED],
        "unlisted": {"count": len(unlisted), **_sum([line for one in unlisted for line in by_name[one["name"]]])},
        "drawn": len(series),
        "days": [{"day": day, "parts": parts(day), **_sum(by_day[day])} for day in days],
    }


def _dearest(tx: Transaction, scope: AnyScope, since: datetime) -> list[Shape]:
    """The runs that paid most in that time."""
    where = Filter(scope).add("c.kind = 'paid' AND c.time >= ?", since.timestamp())
    rows = tx.rows(
        "SELECT r.run, r.run_id, NULLIF(r.scope, ''), sum(c.usd), count(*), sum(c.prompt_tokens), "
        f"sum(c.completion_tokens), sum(c.unpriced) FROM charges c JOIN runs r ON r.run = c.run WHERE {where} "
        "GROUP BY r.run ORDER BY sum(c.usd) DESC, r.run DESC LIMIT ?",
        *(*where.values, DEAREST_LISTED),
    )
    found = captions.of_runs(tx, [row[0] for row in rows])
    names = ("calls", "prompt_tokens", "completion_tokens", "unpriced_calls")
    return [
        {"run": run_id, "scope": its_scope, "caption": found[number], "usd": usd}
        | dict(zip(names, map(int, counts), strict=True))
        for number, run_id, its_scope, usd, *counts in rows
    ]


def _sum(lines: list[LedgerLine]) -> Shape:
    return {name: sum(getattr(line, name) for line in lines) for name in _SUMMED}
