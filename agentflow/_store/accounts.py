"""The ledger, calls in flight, and the counters that budgets are checked against."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .._values.budget import Spend
from .._values.records import BATCH_CHARGE, Charge
from .codec import chat_key, plain
from .runs import Run
from .transaction import Row, Transaction

_MOST_TOKENS = 2**40
_PROGRESS = ("last_seq", "updated_at", "usd", "tokens", "calls", "lost_usd", "lost_tokens", "lost_calls")
_REPLACE_PROGRESS = "ON CONFLICT (run) DO UPDATE SET " + ", ".join(f"{name} = excluded.{name}" for name in _PROGRESS)


class Entry(NamedTuple):
    """A charge, in the order of its columns."""

    kind: str
    id: str
    chat: str
    agent: str
    model: str
    prompt_tokens: int
    completion_tokens: int
    usd: float
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    unpriced: int = 0
    request: str = ""


def entry_of(charge: Charge, request: str = "") -> Entry:
    usage = charge.usage
    return Entry(
        charge.kind,
        charge.id,
        chat_key(charge.chat_id),
        plain(charge.agent),
        plain(usage.model),
        min(usage.prompt_tokens, _MOST_TOKENS),
        min(usage.completion_tokens, _MOST_TOKENS),
        float(usage.cost) if math.isfinite(usage.cost) else 0.0,
        min(usage.cache_read_tokens, _MOST_TOKENS),
        min(usage.cache_write_tokens, _MOST_TOKENS),
        min(usage.reasoning_tokens, _MOST_TOKENS),
        int(usage.unpriced),
        request,
    )


@dataclass(slots=True)
class Progress:
    """A run's counters. `lost` is what failed and possibly billed calls took."""

    last_seq: int
    updated_at: float
    usd: float
    tokens: int
    calls: int
    lost_usd: float
    lost_tokens: int
    lost_calls: int


def day_lock(scope: str) -> str:
    return f"day {scope}"


class Books:
    """Counters and charges, changed in memory and then saved with a few statements."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._progress: dict[int, Progress] = {}
        self._charges: list[Row] = []
        self._reserved: dict[str, Row] = {}
        self._settled: list[str] = []
        self._by_day: dict[str, float] = defaultdict(float)

    def take(self, rows: Iterable[Row]) -> None:
        """Start from these rows of the table `progress`."""
        for number, *counters in rows:
            self._progress[number] = Progress(*counters)

    @property
    def _today(self) -> str:
        return time.strftime("%Y-%m-%d", time.gmtime(self._tx.now))

    def progress(self, number: int) -> Progress:
        if number not in self._progress:
            self.take(self._tx.rows("SELECT * FROM progress WHERE run = ?", number))
        return self._progress[number]

    def enter(self, claim: str, run: Run, entry: Entry) -> None:
        key = f"{claim} {entry.id}"
        if entry.kind == "reserved":
            self._reserved[key] = (key, claim, run.number, run.scope, self._tx.now, *entry[1:8])
            return
        if entry.kind != "replayed":
            self.withdraw(claim, entry.id)
        if entry.kind != "unsent":
            self._charge(run.number, run.scope, entry)

    def withdraw(self, claim: str, charge_id: str) -> None:
        key = f"{claim} {charge_id}"
        if self._reserved.pop(key, None) is None:
            self._settled.append(key)

    def _charge(self, number: int, scope: str, entry: Entry) -> None:
        self._charges.append((number, self._tx.now, *entry))
        if entry.kind in ("cached", "replayed"):
            return
        progress, tokens = self.progress(number), entry.prompt_tokens + entry.completion_tokens
        self._by_day[scope] += entry.usd
        if entry.kind == "paid":
            progress.usd += entry.usd
            progress.tokens += tokens
            progress.calls += 1
        else:
            progress.lost_usd += entry.usd
            progress.lost_tokens += tokens
            progress.lost_calls += 1

    def write_off(self, run: Run, claim: str) -> None:
        """Nobody will learn how this claim's calls in flight ended."""
        for key, *columns in self._tx.rows(
            "SELECT key, id, chat, agent, model, prompt_tokens, completion_tokens, usd FROM reservations "
            "WHERE scope = ? AND run = ? AND claim = ?",
            run.scope,
            run.number,
            claim,
        ):
            self._settled.append(key)
            self._charge(run.number, run.scope, Entry("possibly_billed", *columns))

    def reclaim(self, run: Run, charge_id: str | None) -> None:
        self.save_charges()
        where = "FROM charges WHERE run = ? AND kind = 'possibly_billed' AND id LIKE ?"
        values = (run.number, charge_id or f"{BATCH_CHARGE}%")
        progress = self.progress(run.number)
        by_day: dict[str, float] = defaultdict(float)
        for when, tokens, usd in self._tx.rows(f"SELECT time, prompt_tokens + completion_tokens, usd {where}", *values):
            progress.lost_usd -= usd
            progress.lost_tokens -= tokens
            progress.lost_calls -= 1
            by_day[time.strftime("%Y-%m-%d", time.gmtime(when))] += usd
        if not progress.lost_calls:
            progress.lost_usd = 0.0  # Rounding would leave a trace.
        self._add_to_days([(run.scope, day, -usd) for day, usd in by_day.items()])
        self._tx.execute(f"DELETE {where}", *values)

    def spent(self, run: Run) -> Spend:
        """Without the day's figure."""
        counters = self.progress(run.number)
        return Spend(
            counters.usd + counters.lost_usd,
            counters.tokens + counters.lost_tokens,
            counters.calls + counters.lost_calls,
        )

    def in_flight(self, run: Run) -> Spend:
        """As last saved, and without the day's figure."""
        usd, tokens, calls = self._tx.rows(
            "SELECT sum(usd), sum(prompt_tokens + completion_tokens), count(*) FROM reservations "
            "WHERE scope = ? AND run = ?",
            run.scope,
            run.number,
        )[0]
        return Spend(usd or 0.0, int(tokens or 0), calls)

    def day(self, scope: str) -> tuple[float, float]:
        """Dollars spent today and dollars in flight, as last saved. Others who ask wait until this has committed."""
        self._tx.lock(day_lock(scope))
        spent, in_flight = self._tx.rows(
            "SELECT (SELECT sum(usd) FROM days WHERE scope = ? AND day = ?), "
            "(SELECT sum(usd) FROM reservations WHERE scope = ?)",
            scope,
            self._today,
            scope,
        )[0]
        return spent or 0.0, in_flight or 0.0

    def save_charges(self) -> None:
        tx = self._tx
        tx.execute_among("DELETE FROM reservations WHERE key IN ({})", self._settled)
        tx.insert("reservations", list(self._reserved.values()), "ON CONFLICT (key) DO NOTHING")
        tx.insert("charges", self._charges)
        self._add_to_days([(scope, self._today, usd) for scope, usd in self._by_day.items()])
        for pending in (self._settled, self._reserved, self._charges, self._by_day):
            pending.clear()

    def _add_to_days(self, amounts: list[tuple[str, str, float]]) -> None:
        rows = [(scope, day, usd, self._tx.clocks.writer) for scope, day, usd in amounts if usd]
        self._tx.insert("days", rows, "ON CONFLICT (scope, day, writer) DO UPDATE SET usd = days.usd + excluded.usd")

    def save(self) -> None:
        self.save_charges()
        rows = [
            (number, p.last_seq, self._tx.now, p.usd, p.tokens, p.calls, p.lost_usd, p.lost_tokens, p.lost_calls)
            for number, p in self._progress.items()
        ]
        self._tx.insert("progress", rows, _REPLACE_PROGRESS)
        self._progress.clear()
