"""What a whole batch is likely to cost and take, judging by a sample of its rows."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .._console.text import counted, dollars, duration
from .._queue.options import Options
from .._run.batch import MOST_ROWS_IN_A_WAVE
from .._values.rows import RowResult
from .._values.usage import paid_usd

_STUDENTS_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)
"""The standard errors that span 95% of outcomes, by degrees of freedom. Beyond these, a formula is close enough."""


@dataclass(frozen=True, slots=True)
class Range:
    expected: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Estimate:
    rows: int
    sampled: int
    usd: Range | None
    """None if a model has no known price."""
    seconds: Range

    def in_words(self) -> str:
        usd, seconds = self.usd, self.seconds
        cost = "unknown, since a model has no known price"
        if usd is not None:
            cost = f"about {dollars(usd.expected)} ({dollars(usd.low)} to {dollars(usd.high)})"
            if self.sampled < self.rows and dollars(usd.low) == dollars(usd.high):
                cost = f"about {dollars(usd.expected)}, if the other rows are like these"
        return (
            f"Expected for all {counted(self.rows, 'row')}, from a sample of {self.sampled:,}:\n"
            f"  cost: {cost}\n"
            f"  time: about {duration(seconds.expected)} ({duration(seconds.low)} to {duration(seconds.high)})\n"
            "To do the rest, run the same command without --sample."
        )


def of_batch(sample: Sequence[RowResult], rows: int, options: Options) -> Estimate | None:
    """A failed row says little of what it would cost, so only done rows count. None if no row is done."""
    done = [row for row in sample if row.status == "done"]
    if not done:
        return None
    usd = None
    if not any(row.unpriced_calls for row in done):
        usd = _total([paid_usd(row.cost) for row in done], rows)
    seconds = [row.seconds for row in done]
    work = _total(seconds, rows)
    # The sample shows that the provider takes so many rows at once. It may or may not take as many as we would send.
    shown = min(len(sample), options.chat_limit)
    most = min(rows, options.chat_limit)
    if options.batch_api:
        shown = most = min(rows, MOST_ROWS_IN_A_WAVE)
    longest = max(seconds)
    fastest = max(work.low / most, longest)
    slowest = max(work.high / shown, longest)
    return Estimate(rows, len(done), usd, Range(math.sqrt(fastest * slowest), fastest, slowest))


def _total(amounts: Sequence[float], rows: int) -> Range:
    """The sum over all rows, with a 95% interval for those that were not sampled."""
    count, known = len(amounts), sum(amounts)
    expected = known / count * rows
    if count == 1:
        return Range(expected, known, expected + 2 * (expected - known))  # One row shows no spread.
    t = _STUDENTS_T[count - 2] if count - 2 < len(_STUDENTS_T) else 1.96 + 2.7 / (count - 1)
    margin = t * statistics.stdev(amounts) * math.sqrt(rows * (rows - count) / count)
    return Range(expected, max(known, expected - margin), expected + margin)
