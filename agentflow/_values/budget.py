"""Spending caps, and the one rule that decides whether a call may start."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from .errors import BudgetExceeded, ConfigError

DEFAULT_OUTPUT_LIMIT = 4096
SMALLEST_OUTPUT_LIMIT = 16
GROWTH = 8
"""A reply that was cut off is asked for again with this many times the room."""
_MODEST_OUTPUT_LIMIT = 256
_SHARES = 8
"""A first try reserves one such share of what is left, so calls run side by side and a crash writes off little."""
_SPARE_SHARES = 64
"""Beyond the default limit, a first try takes only one such share of what no call holds."""
_ROUNDING = 1e-9


@dataclass(frozen=True, slots=True)
class Budget:
    """Caps on one run, over all its attempts, and on its scope's runs in one UTC day.

    A call reserves about one token for each byte of its request, plus its output limit, and waits for the calls in
    flight if that does not fit. A config with no output limit is given one that leaves most of the budget to other
    calls. An image reserves what its model charges for its size, a PDF 5,000 tokens and an image for each page, WAV
    sound 1,000 tokens a second, and any other file by URL the model's context window.

    The caps hold as long as the price is right and the provider obeys the output limit. A stored run keeps them, and a
    budget that is given on resume changes only those that it names.
    """

    usd: float | None = None
    tokens: int | None = None
    calls: int | None = None
    scope_usd_per_day: float | None = None

    def __post_init__(self) -> None:
        for cap in fields(self):
            value = getattr(self, cap.name)
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if value is not None and not (is_number and math.isfinite(value) and value >= 0):
                raise ConfigError(f"Budget({cap.name}=) must be a number that is not negative, not {value!r}.")


@dataclass(slots=True)
class Spend:
    """An amount in each of a budget's units."""

    usd: float = 0.0
    tokens: int = 0
    calls: int = 0
    scope_usd_per_day: float = 0.0

    def __add__(self, other: Spend) -> Spend:
        return Spend(
            self.usd + other.usd,
            self.tokens + other.tokens,
            self.calls + other.calls,
            self.scope_usd_per_day + other.scope_usd_per_day,
        )


@dataclass(slots=True)
class Quote:
    """The most that one attempt at a model call can use."""

    input_tokens: int
    output_limit: int | None
    """The config's own limit, if it has one."""
    price: Callable[[int, int], float] | None
    """The highest price in dollars of so many input and output tokens. Pure and quick; None if unknown."""
    cut_off_at: int | None = None
    """A limit that proved too small for this call."""
    least_output: int = SMALLEST_OUTPUT_LIMIT
    most_output: int = DEFAULT_OUTPUT_LIMIT
    """A limit that the budget adds lies between these two."""

    def worst_case(self, output_limit: int | None) -> Spend:
        output = DEFAULT_OUTPUT_LIMIT if output_limit is None else output_limit
        usd = self.price(self.input_tokens, output) if self.price else 0.0
        return Spend(usd, self.input_tokens + output, 1, usd)


@dataclass(frozen=True, slots=True)
class Grant:
    """Leave to make one attempt."""

    reserved: Spend
    output_limit: int | None
    """A limit that the budget adds to the request."""


def admit(budget: Budget, quote: Quote, spent: Spend, in_flight: Spend) -> Grant | None:
    """Grant an attempt, or return None if it must wait for calls in flight to settle.

    `spent` only grows, so an attempt that does not fit beside it never will: that raises.
    """
    limit = quote.output_limit
    adds_limit = limit is None and (budget.usd, budget.tokens, budget.scope_usd_per_day) != (None, None, None)
    if adds_limit:
        limit = _output_limit(budget, quote, spent, in_flight)
    wanted = quote.worst_case(limit)
    if cap := _broken_cap(budget, spent + wanted):
        raise BudgetExceeded(
            f"Budget({cap}={getattr(budget, cap):g}) allows no further call: {getattr(spent, cap):g} is spent, "
            f"and the next one could take {getattr(wanted, cap):g}. A stored run resumes with a larger budget."
        )
    if _broken_cap(budget, spent + in_flight + wanted):
        return None
    return Grant(wanted, limit if adds_limit else None)


def _output_limit(budget: Budget, quote: Quote, spent: Spend, in_flight: Spend) -> int:
    def largest(most: int, shares: int = 1, beside: Spend = spent) -> int:
        """The highest limit, up to `most`, that the budget could pay for `shares` times."""

        def is_too_dear(limit: int) -> bool:
            return bool(_broken_cap(budget, beside + replace(quote.worst_case(limit * shares), calls=0)))

        most = min(most, quote.most_output)
        return bisect_left(range(most), True, key=is_too_dear) - 1 if is_too_dear(most) else most

    if quote.cut_off_at is not None:
        limit = quote.cut_off_at * GROWTH
        if largest(limit, shares=3) < limit:  # Another short try would use up what the last one needs.
            limit = largest(quote.most_output)
    else:
        limit = largest(DEFAULT_OUTPUT_LIMIT, _SHARES)
        if limit < _MODEST_OUTPUT_LIMIT:
            limit = largest(_MODEST_OUTPUT_LIMIT)
        elif limit == DEFAULT_OUTPUT_LIMIT < quote.most_output:
            limit = max(limit, largest(quote.most_output, _SPARE_SHARES, spent + in_flight))
    return max(limit, quote.least_output)


def _broken_cap(budget: Budget, total: Spend) -> str | None:
    for name in ("usd", "tokens", "calls", "scope_usd_per_day"):
        cap = getattr(budget, name)
        if cap is not None and getattr(total, name) > cap + _ROUNDING:
            return name
    return None
