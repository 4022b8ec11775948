"""What differs between two stored runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from .._values.errors import ConfigError
from .._values.records import FLOW_ID
from .._values.results import RunStatus
from .._values.rows import StoredRow
from . import reports, rows, runs, texts
from .codec import loads
from .runs import Run
from .transaction import Transaction


@dataclass(frozen=True, slots=True)
class ComparedRun:
    """What one side of a comparison cost."""

    run_id: str
    status: RunStatus
    usd: float
    """Paid over all attempts, as are `tokens` and `calls`."""
    tokens: int
    calls: int
    unpriced_calls: int
    reused_usd: float
    """What the answers from another run or a cache would have cost."""
    reused_calls: int
    seconds: float
    """How long its attempts took, without the time between them."""


@dataclass(frozen=True, slots=True)
class Change:
    """One field that differs. The fields of a value are named by their path, such as `value.label`."""

    field: str
    before: Any
    after: Any


@dataclass(frozen=True, slots=True)
class Difference:
    """A row or a chat that both runs have, and that differs."""

    key: int | str
    changes: list[Change]


@dataclass(frozen=True, slots=True)
class Comparison:
    """Two runs side by side. `dataclasses.asdict` makes it JSON data."""

    unit: Literal["row", "chat"]
    before: ComparedRun
    after: ComparedRun
    same: int
    changed: list[Difference]
    only_before: list[int | str]
    only_after: list[int | str]


def compare(
    tx: Transaction, before: Run, after: Run, rows_of: Callable[[Transaction, Run], list[StoredRow]] = rows.read
) -> Comparison:
    is_batch = {runs.spec_of(tx, run).mode == "batch" for run in (before, after)}
    if len(is_batch) > 1:
        raise ConfigError(f"Only one of the runs {before.run_id!r} and {after.run_id!r} is a batch.")
    unit: Literal["row", "chat"] = "row" if True in is_batch else "chat"
    old, new = (_rows(rows_of(tx, run)) if unit == "row" else _chats(tx, run) for run in (before, after))
    both = [Difference(key, list(_changes(old[key], new[key]))) for key in new if key in old]
    changed = [difference for difference in both if difference.changes]
    return Comparison(
        unit,
        _side(tx, before),
        _side(tx, after),
        len(both) - len(changed),
        changed,
        [key for key in old if key not in new],
        [key for key in new if key not in old],
    )


def _rows(stored: list[StoredRow]) -> dict[int | str, dict[str, Any]]:
    # A key is text here, since a CSV gives "7" where JSON gives 7.
    return {
        str(row.key): {"status": row.status, "error": row.error, "inputs": row.inputs, "value": row.value}
        for row in stored
    }


def _chats(tx: Transaction, run: Run) -> dict[int | str, dict[str, Any]]:
    stored = reports.load(tx, run)
    found: dict[int | str, dict[str, Any]] = {}
    for chat_id, chat in stored.chats.items():
        found[chat_id] = {"status": chat.status, "error": chat.error}
        if (result := stored.results.get(chat_id)) is not None:
            opening = [message.get("content") for message in result.chat_history[:1]]
            answer = {"summary": result.summary} if result.output is None else {"output": result.output}
            found[chat_id] |= {"message": next(iter(opening), None), **answer}
    if stored.spec.mode == "flow":
        found[FLOW_ID] = {"status": stored.status, "value": stored.value}
    return found


def _changes(before: Any, after: Any, path: str = "") -> Iterator[Change]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from _changes(before.get(name), after.get(name), f"{path}.{name}" if path else name)
    elif before != after and repr(before) != repr(after):  # NaN does not equal itself.
        yield Change(path, before, after)


def _side(tx: Transaction, run: Run) -> ComparedRun:
    total = reports.summary(tx, run)
    sql = "SELECT coalesce(sum(usd), 0), count(*) FROM charges WHERE run = ? AND kind = 'cached'"
    usd, calls = tx.rows(sql, run.number)[0]
    paid = (total.usd, total.tokens, total.calls, total.unpriced_calls)
    return ComparedRun(run.run_id, total.status, *paid, float(usd), calls, _seconds(tx, run, total.last_seq))


def _seconds(tx: Transaction, run: Run, last_seq: int) -> float:
    def time_of(seq: int) -> float:
        [(data,)] = texts.select(tx, "SELECT data FROM events WHERE run = ? AND seq = ?", run.number, seq)
        return float(loads(data)["time"])

    sql = "SELECT seq FROM events WHERE run = ? AND type IN ('run_started', 'run_resumed') ORDER BY seq"
    starts = [seq for (seq,) in tx.rows(sql, run.number)]
    ends = [*(seq - 1 for seq in starts[1:]), last_seq]
    return sum(time_of(end) - time_of(start) for start, end in zip(starts, ends, strict=False))
