"""Finding runs by their names, inputs and messages.

There is no index, so a stored call costs nothing more, and erased text has nowhere to stay. The database picks out the
runs that may hold the phrase, newest first, and only those are read. Long texts are searched once each in `texts`,
however many rows refer to them.
"""

from __future__ import annotations

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

from .._values.errors import ConfigError
from .._values.messages import text_of
from .._values.rows import ROW
from . import reports, texts
from .codec import dumps, loads, plain
from .reports import AnyScope, Filter
from .store import Store
from .transaction import Row, Transaction
from .views import RunSummary

LONGEST_PHRASE = 200
RUNS_AT_ONCE = 2000
"""Other readers get their turn after so many runs."""
MANY_TEXTS = 5000
"""A phrase in more texts than this is found sooner by reading the newest runs."""
GLANCE_SECONDS = 0.2
_FEW_TEXTS = 8
_RUNS_READ_AT_ONCE = 100
_ROWS_AT_ONCE = 200
_ENDINGS_TRIED = 3
"""On every text. The others are tried only on texts that hold so many words of the phrase."""
_CONTEXT = 80
_SIGMA = "\N{GREEK SMALL LETTER SIGMA}"
"""Its capital has two small forms."""
_REFERS = f"LIKE '%{texts.MARK}%'"


class _Source(NamedTuple):
    table: str
    column: str
    condition: str
    order: str


_Sql = tuple[str, list[str]]
"""A condition and its values."""

_NAME_COLUMNS = ("run_id", "flow", "session")
_NAMES = _Source("runs", "run_id", "1 = 1", "run")
_INPUTS = _Source("specs", "spec", "1 = 1", "run")
_ROWS = _Source("results", "data", f"stop_reason = '{ROW}'", "chat")
_MESSAGES = _Source("events", "data", "type = 'message'", "seq")


@dataclass(frozen=True, slots=True)
class Hit:
    """The first place in a run that holds the phrase."""

    run: RunSummary
    place: str
    """One of id, flow, session, input, row and message."""
    key: str | None
    """The row's key, or the `chat_key` of the message's chat."""
    excerpt: tuple[str, str, str]
    """What stands before the phrase, the phrase, and what follows."""


class _Phrase:
    """It matches in any case. Its SQL is true of some stored JSON that does not match, but of all that does."""

    def __init__(self, text: str) -> None:
        if not 0 < len(text) <= LONGEST_PHRASE:
            raise ConfigError(f"Search for 1 to {LONGEST_PHRASE} characters, not {len(text):,}.")
        self.pattern = re.compile(re.escape(text), re.IGNORECASE)
        # The dotted capital I is the only letter whose small form is longer.
        small = text.replace("\u0130", "\u0131").lower()
        self.name = plain(small)
        """A name is stored without JSON's escapes."""
        stored = dumps(small)[1:-1].partition("\\u")[0]
        # A cut takes its separator out, and an n after a backslash looks like the end of a line.
        self.stored = re.sub(r"^(?:[ .,;}n]|\\.)+", "", stored)
        self.beginnings = [self.stored[: cut.start()] for cut in re.finditer(r"[ .,;}\\]", self.stored)]
        """Where a long text is cut inside the phrase, the part before the cut ends with one of these."""
        self.cuts = {self.stored[len(part)] for part in self.beginnings}
        """What follows that part then begins with one of these."""

    def in_text(self, tx: Transaction) -> _Sql:
        """True of a text that holds the phrase, or that ends where the phrase was cut. It reads the text once."""
        endings = [_like(tx, tx.tail("data", 4 * len(part)), part, end="") for part in self.beginnings]
        whole = _like(tx, "data", self.stored)
        if len(endings) <= _ENDINGS_TRIED:
            return _joined("OR", whole, *endings)
        start = _like(tx, "data", self.beginnings[_ENDINGS_TRIED])
        later = _joined("AND", start, _joined("OR", whole, *endings[_ENDINGS_TRIED:]))
        return _joined("OR", later, *endings[:_ENDINGS_TRIED])

    def in_row(self, tx: Transaction, source: _Source) -> _Sql:
        """True of a row in which the phrase begins."""
        if source is _NAMES:
            return _joined("OR", *(_like(tx, column, self.name) for column in _NAME_COLUMNS))
        whole = _like(tx, source.column, self.stored)
        start = re.split(r"[,}]", self.stored)[0]
        if start == self.stored:
            return whole
        # A very long row is cut at commas.
        is_cut: _Sql = (f"{source.column} {_REFERS}", [])
        return _joined("AND", _like(tx, source.column, start), _joined("OR", whole, is_cut))

    def excerpt(self, candidates: Iterator[str]) -> tuple[str, str, str] | None:
        for text in candidates:
            if found := self.pattern.search(text):
                start, end = found.span()
                before, after = text[max(0, start - _CONTEXT) : start], text[end : end + _CONTEXT]
                return "…" * (start > _CONTEXT) + before, found[0], after + "…" * (len(text) > end + _CONTEXT)
        return None


def _like(tx: Transaction, column: str, part: str, end: str = "%") -> _Sql:
    # The database knows the cases of ASCII alone.
    cased = {letter for letter in part if not letter.isascii() and letter.upper() != letter}
    folded = sorted(letter for letter in cased if letter.upper().lower() == letter and letter != _SIGMA)[:8]
    values = []
    for letter in folded:
        column = f"replace({column}, ?, ?)"
        values += [letter.upper(), letter]
    unknown = cased.difference(folded)
    escaped = "".join("_" if char in unknown else char for char in re.sub("([%_!])", r"!\1", part))
    return f"{tx.caseless(column)} LIKE ? ESCAPE '!'", [*values, f"%{escaped}{end}"]


def _joined(operator: str, *conditions: _Sql) -> _Sql:
    text = f" {operator} ".join(sql for sql, _ in conditions)
    return f"({text})", [value for _, values in conditions for value in values]


async def runs_named(store: Store, run_id: str, *, scope: AnyScope = ..., limit: int = 30) -> list[Hit]:
    """The runs with exactly this id, which are found without reading any text."""
    where = Filter(scope).named("r.run_id", run_id)
    found = await store._read(lambda tx: reports.summaries(tx, where, None, limit))
    return [Hit(run, "id", None, ("", run_id, "")) for run in found]


async def glance(store: Store, text: str, *, scope: AnyScope = ..., limit: int = 30) -> list[Hit]:
    """The first of the hits that `search` gives, if they are in the newest runs. The store's size does not matter."""
    reading = partial(_next_runs, _Phrase(text), None, scope, None, limit, seconds=GLANCE_SECONDS)
    hits, _ = await store._read(reading)
    return hits


async def search(
    store: Store, text: str, *, scope: AnyScope = ..., before: int | None = None, limit: int = 30, seconds: float = 2
) -> tuple[list[Hit], int | None]:
    """The newest runs that hold the phrase, and the `before` with which to go on if older runs remain unsearched."""
    phrase = _Phrase(text)
    holders = await store._read(lambda tx: _holders(tx, phrase))
    deadline = time.monotonic() + seconds
    hits: list[Hit] = []
    while True:
        found, before = await store._read(partial(_next_runs, phrase, holders, scope, before, limit - len(hits)))
        hits += found
        if before is None or len(hits) == limit or time.monotonic() > deadline:
            return hits, before


def _holders(tx: Transaction, phrase: _Phrase) -> set[int] | None:
    """The runs with a long text in which the phrase may begin, or None if that may be any run."""
    whole, its_values = _like(tx, "data", phrase.stored)
    sql, values = phrase.in_text(tx)
    rows = tx.rows(f"SELECT id, {whole} FROM texts WHERE {sql} LIMIT ?", *its_values, *values, MANY_TEXTS + 1)
    if len(rows) > MANY_TEXTS:
        return None
    # A row is cut at commas and braces, so what follows a text there may be in the row and not in another text.
    may_go_on_in_row = not phrase.cuts.isdisjoint(",}")
    found = {text_id for text_id, has_it in rows if has_it or may_go_on_in_row}
    if rows or phrase.beginnings:
        _add_wholes(tx, phrase, found, {text_id for text_id, _ in rows} - found)
    if not found:
        return set()
    sql = "SELECT name, ids FROM holders WHERE name LIKE 'run %'"
    pages: Iterable[list[Row]] = tx.pages(sql)
    if len(found) <= _FEW_TEXTS:
        holds, ids = _joined("OR", *(("ids LIKE ?", [f"%{text_id}%"]) for text_id in found))
        pages = [tx.rows(f"{sql} AND {holds}", *ids)]
    return {int(name.split()[1]) for page in pages for name, ids in page if not found.isdisjoint(ids.split())}


def _add_wholes(tx: Transaction, phrase: _Phrase, found: set[str], ending_so: set[str]) -> None:
    """Add the texts in which the phrase runs into or out of a reference, and all that have a found text as a part.

    The texts `ending_so` end as the phrase begins. Most are followed by another separator than the phrase has.
    """
    starts = "|".join(re.escape(phrase.stored[: len(part) + 1]) for part in phrase.beginnings)
    runs_on = re.compile(f"(?:{starts}).?{texts.MARK}", re.IGNORECASE)
    wholes, ended_by, continued = defaultdict(list), defaultdict(list), set()
    for page in tx.pages(f"SELECT id, data FROM texts WHERE data {_REFERS}"):
        for text_id, data in page:
            if starts and runs_on.search(data):
                found.add(text_id)
            for part, following in texts.parts_and_next(data):
                wholes[part].append(text_id)
                if not following:
                    ended_by[part].append(text_id)
                elif following in phrase.cuts:
                    continued.add(part)
    found |= _with_wholes(ending_so, ended_by) & continued
    found |= _with_wholes(found, wholes)


def _with_wholes(parts: set[str], wholes: dict[str, list[str]]) -> set[str]:
    found, new = set(parts), parts
    while new:
        new = {whole for part in new for whole in wholes.get(part, ())} - found
        found |= new
    return found


def _next_runs(
    phrase: _Phrase,
    holders: set[int] | None,
    scope: AnyScope,
    before: int | None,
    limit: int,
    tx: Transaction,
    seconds: float = math.inf,
) -> tuple[list[Hit], int | None]:
    deadline = time.monotonic() + seconds
    where = Filter(scope)
    if before is not None:
        where.add("r.run < ?", before)
    size = _RUNS_READ_AT_ONCE if holders is None else RUNS_AT_ONCE
    window = f"SELECT run FROM runs r WHERE {where} ORDER BY run DESC LIMIT ?"
    numbers = [number for (number,) in tx.rows(window, *where.values, size)]
    if not numbers:
        return [], None
    likely = set(numbers)
    if holders is not None:
        among, values = "run BETWEEN ? AND ?", [numbers[-1], numbers[0]]
        if scope is not ...:
            among, values = f"run IN ({window})", [*where.values, size]
        likely &= holders.union(_likely(tx, phrase, among, values))
    hits: list[Hit] = []
    for read, number in enumerate(sorted(likely, reverse=True)):
        if len(hits) == limit or read == _RUNS_READ_AT_ONCE or time.monotonic() > deadline:
            return hits, number + 1
        for place, key, strings in _places(tx, phrase, number):
            if excerpt := phrase.excerpt(strings):
                [summary] = reports.summaries(tx, Filter().add("r.run = ?", number), None, 1)
                hits.append(Hit(summary, place, key, excerpt))
                break
    return hits, numbers[-1] if len(numbers) == size else None


def _likely(tx: Transaction, phrase: _Phrase, among: str, values: list[Any]) -> Iterator[int]:
    """The runs whose names or own rows may hold the phrase."""
    for source in (_NAMES, _INPUTS, _ROWS, _MESSAGES):
        table, _, condition, _ = source
        like, patterns = phrase.in_row(tx, source)
        rows = tx.rows(f"SELECT DISTINCT run FROM {table} WHERE {among} AND {condition} AND {like}", *values, *patterns)
        yield from (number for (number,) in rows)


def _places(tx: Transaction, phrase: _Phrase, number: int) -> Iterator[tuple[str, str | None, Iterator[str]]]:
    for names in tx.rows("SELECT run_id, flow, session FROM runs WHERE run = ?", number):
        for place, name in zip(("id", "flow", "session"), names, strict=True):
            yield place, None, _strings(name)
    for _, spec in _rows(tx, phrase, number, _INPUTS, "run"):
        yield "flow", None, _strings([PurePath(spec.get("source") or "").name, spec.get("function")])
        yield "input", None, _strings(spec["inputs"])
    for _, row in _rows(tx, phrase, number, _ROWS, "chat"):
        yield "row", str(row["output"]["key"]), _strings(row["output"]["inputs"])
    for chat, event in _rows(tx, phrase, number, _MESSAGES, "chat"):
        message = event["message"]
        calls = [message.get("tool_calls"), message.get("function_call")]
        yield "message", chat, _strings([text_of(message.get("content")), calls], skipped=("id", "type"))


def _rows(tx: Transaction, phrase: _Phrase, run: int, source: _Source, key: str) -> Iterator[tuple[Any, Any]]:
    """A few at a time, since a large run's first match is enough."""
    table, column, condition, order = source
    like, values = phrase.in_row(tx, source)
    sql = f"SELECT {order}, {key}, {column} FROM {table} WHERE run = ? AND {condition}"
    sql += f" AND ({column} {_REFERS} OR {like})"
    last: list[Any] = []
    while True:
        rest = f"AND {order} > ?" if last else ""
        page = tx.rows(f"{sql} {rest} ORDER BY {order} LIMIT ?", run, *values, *last, _ROWS_AT_ONCE)
        yield from ((name, loads(data)) for _, name, data in texts.unpacked(tx, page))
        if len(page) < _ROWS_AT_ONCE:
            return
        last = [page[-1][0]]


def _strings(value: Any, skipped: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in skipped]
    if isinstance(value, list):
        for item in value:
            yield from _strings(item, skipped)
    elif value is not None:
        yield value if isinstance(value, str) else dumps(value)
