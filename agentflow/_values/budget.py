"""Spending caps, and the one rule that decides whether a call may start."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from .errors import BudgetExceeded, ConfigError

DEFAULT_OUTPUT_LIMIT = 4096
SMALLEST_OUTPUT_LIMIT = 16
_MODEST_OUTPUT_LIMIT = 256
_SHARES = 8
"""A first try reserves one such share of what is left, so calls run side by side and a crash writes off little."""
_ROUNDING = 1e-9


@dataclass(frozen=True, slots=True)
class Budget:
    """Caps on one run, over all its attempts, and on its scope's runs in one UTC day."""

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
    """A limit that the budget added before, and that proved too small."""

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
        limit = _output_limit(budget, quote, spent)
    wanted = quote.worst_case(limit)
    if cap := _broken_cap(budget, spent + wanted):
        raise BudgetExceeded(
            f"Budget({cap}={getattr(budget, cap):g}) allows no further call: {getattr(spent, cap):g} is spent, "
            f"and the next one could take {getattr(wanted, cap):g}. A stored run resumes with a larger budget."
        )
    if _broken_cap(budget, spent + in_flight + wanted):
        return None
    return Grant(wanted, limit if adds_limit else None)


def _output_limit(budget: Budget, quote: Quote, spent: Spend) -> int:
    least = SMALLEST_OUTPUT_LIMIT if quote.cut_off_at is None else min(DEFAULT_OUTPUT_LIMIT, quote.cut_off_at * 3 // 2)
    limit = DEFAULT_OUTPUT_LIMIT
    while limit > least:
        shares = _SHARES if quote.cut_off_at is None and limit > _MODEST_OUTPUT_LIMIT else 1
        if not _broken_cap(budget, spent + replace(quote.worst_case(limit * shares), calls=0)):
            break
        limit = max(least, limit * 3 // 4)
    return limit


def _broken_cap(budget: Budget, total: Spend) -> str | None:
    for name in ("usd", "tokens", "calls", "scope_usd_per_day"):
        cap = getattr(budget, name)
        if cap is not None and getattr(total, name) > cap + _ROUNDING:
            return name
    return None
