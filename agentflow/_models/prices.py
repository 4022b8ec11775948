"""What a call costs, by the config's `price` or the genai-prices library."""

from __future__ import annotations

import math
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING

from .._concurrency import bridge
from .._concurrency.single_flight import single_flight
from .._values.errors import ConfigError
from .._values.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_SELF_HOSTED = frozenset({"ollama"})
"""Their models share names with those that vendors sell, but not prices."""
_DEARER_TIERS = frozenset({"priority", "fast", "ultrafast"})
"""Where the list has no rates for one of these, the standard ones would be wrong."""
_HOUR_CACHE = "cache_write_1h_tokens"
_BATCH = {"processing": "batch"}
_DAY = 86_400
_MILLION = 1_000_000

_listed: dict[tuple[str, str | None], Price | None] = {}
_warned: set[str] = set()


class Price(ABC):
    context_window: int | None = None

    def at(self, tier: str | None) -> Price | None:
        """The price at a service tier, such as "priority", if it is known."""
        return self

    def in_batch(self) -> Price:
        """The price through a batch API."""
        return _HalfPrice(self)

    @abstractmethod
    def cost(self, usage: Usage, units: Mapping[str, int] | None = None) -> float:
        """The dollars billed for a call that ends now. `units` counts what has rates of its own, such as sound."""

    @abstractmethod
    def ceiling(self, input_tokens: int, output_tokens: int) -> float:
        """The most that a call of up to this size can cost. Quick, and safe on any thread."""


async def price_of(model: str, provider: str | None, configured: Sequence[float] | None) -> Price | None:
    """`configured` is `[input, output]` per 1,000 tokens. With no provider, the model's name decides."""
    if configured is not None:
        return _ConfiguredPrice(*_checked(configured, model))
    key = (model, provider)
    if key not in _listed:
        _listed[key] = await single_flight(("price", key), partial(bridge.in_thread, _look_up, model, provider))
    return _listed[key]


def warn_unpriced(model: str) -> None:
    if model not in _warned:
        _warned.add(model)
        warnings.warn(
            f"No price is known for the model {model!r}, so its calls are marked as unpriced and add no cost. "
            'Add "price": [input, output], in dollars per 1,000 tokens, to its config.',
            stacklevel=2,
        )


def _checked(price: Sequence[float], model: str) -> Sequence[float]:
    match price:
        case [int() | float(), int() | float()] if all(0 <= part < math.inf for part in price):
            return price
    raise ConfigError(f"The `price` of {model!r} must be [input, output] in dollars per 1,000 tokens, not {price!r}.")


@dataclass(slots=True)
class _ConfiguredPrice(Price):
    input: float
    output: float

    def cost(self, usage: Usage, units: Mapping[str, int] | None = None) -> float:
        return self.ceiling(usage.prompt_tokens, usage.completion_tokens)

    def ceiling(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.input + output_tokens * self.output) / 1000


@dataclass(slots=True)
class _HalfPrice(Price):
    """Every batch API that we use halves the price of tokens, though not the fees for tools."""

    whole: Price

    def cost(self, usage: Usage, units: Mapping[str, int] | None = None) -> float:
        return self.whole.cost(usage, units) - self.whole.cost(usage) / 2

    def ceiling(self, input_tokens: int, output_tokens: int) -> float:
        return self.whole.ceiling(input_tokens, output_tokens) / 2


@dataclass(frozen=True, slots=True)
class _Rates:
    """Dollars for a million tokens, in calls whose prompt is longer than `above`."""

    above: int
    input: float
    cache_read: float
    cache_write: float
    output: float
    reasoning: float
    per_call: float

    def cost(self, usage: Usage) -> float:
        fresh = max(0, usage.prompt_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
        spoken = max(0, usage.completion_tokens - usage.reasoning_tokens)
        cached = usage.cache_read_tokens * self.cache_read + usage.cache_write_tokens * self.cache_write
        output = spoken * self.output + usage.reasoning_tokens * self.reasoning
        return (fresh * self.input + cached + output + self.per_call) / _MILLION

    def ceiling(self, input_tokens: int, output_tokens: int) -> float:
        dearest_input = max(self.input, self.cache_read, self.cache_write)
        dearest_output = max(self.output, self.reasoning)
        return (input_tokens * dearest_input + output_tokens * dearest_output + self.per_call) / _MILLION


class _ListedPrice(Price):
    """The library prices a few sample calls, and we scale them.

    Its own sum takes a tenth of the CPU time of a stored call, and a budget needs several sums for each call.
    """

    def __init__(self, model: ModelInfo, context: dict[str, str] | None = None) -> None:
        self.context_window = model.context_window
        self._model, self._context = model, context
        dated = [*(model.prices if isinstance(model.prices, list) else ()), *(model.price_variants or ())]
        self._periods = [option.constraint for option in dated if option.constraint is not None]
        self._rates: dict[tuple[bool, ...], list[_Rates]] = {}
        self._tiers: dict[str, _ListedPrice] = {}
        self._in_batch: Price | None = None
        self._soon: tuple[int, set[_Rates]] = (0, set())
        self._standard: _ListedPrice = self
        self._rates_at(datetime.now(UTC))

    def at(self, tier: str | None) -> Price | None:
        if tier is None:
            return self
        if not any(tier in variant.when.values() for variant in self._model.price_variants or ()):
            return None if tier in _DEARER_TIERS else self
        if tier not in self._tiers:
            price = _ListedPrice(self._model, {"service_tier": tier, "speed": tier})
            price._standard = self
            self._tiers[tier] = price
        return self._tiers[tier]

    def in_batch(self) -> Price:
        if self._in_batch is None:
            is_listed = any(variant.when == _BATCH for variant in self._model.price_variants or ())
            self._in_batch = _ListedPrice(self._model, _BATCH) if is_listed else _HalfPrice(self)
        return self._in_batch

    def cost(self, usage: Usage, units: Mapping[str, int] | None = None) -> float:
        now = datetime.now(UTC)
        cost = next(rates for rates in self._rates_at(now) if usage.prompt_tokens > rates.above).cost(usage)
        if not units:
            return cost
        # Providers do not say how these overlap with cached tokens, so each adds its surcharge on fresh ones.
        sizes = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
        prices = self._model.get_prices(now, self._context)
        for unit, count in units.items():
            plain = sizes | {"cache_write_tokens": usage.cache_write_tokens} if unit == _HOUR_CACHE else sizes
            with suppress(ValueError):  # The provider's counts contradict each other.
                cost += float(_total(prices, **plain, **{unit: count}) - _total(prices, **plain))
        return cost

    def ceiling(self, input_tokens: int, output_tokens: int) -> float:
        reachable = (rates for rates in self._possible_rates() if input_tokens > rates.above)
        return max(rates.ceiling(input_tokens, output_tokens) for rates in reachable)

    def _possible_rates(self) -> set[_Rates]:
        """Those of today and tomorrow. A provider may serve a call at the standard tier, whichever was asked for."""
        today = int(time.time() // _DAY)
        if self._soon[0] != today:
            half_hours = (datetime.fromtimestamp(today * _DAY + n * 1800, UTC) for n in range(96))
            prices = {self, self._standard}
            self._soon = today, {rates for when in half_hours for price in prices for rates in price._rates_at(when)}
        return self._soon[1]

    def _rates_at(self, when: datetime) -> list[_Rates]:
        key = tuple([period.active(when) for period in self._periods])
        if key not in self._rates:
            self._rates[key] = _rates_of(self._model.get_prices(when, self._context))
        return self._rates[key]


def _look_up(model: str, provider: str | None) -> Price | None:
    if provider in _SELF_HOSTED:
        return None
    from genai_prices import Usage as Counts
    from genai_prices import calc_price

    # Gateways and Gemini put a prefix on the name, as in openai/gpt-4o and models/gemini-2.5-pro.
    for name in (model, model.rpartition("/")[2]):
        with suppress(LookupError):
            found = calc_price(Counts(), name, provider_id=provider).model
            return _ListedPrice(found) if found.prices else None
    return None


def _total(prices: ModelPrice, **counts: int) -> Decimal:
    from genai_prices import Usage as Counts

    return prices.calc_price(Counts(**counts))["total_price"]


def _rates_of(prices: ModelPrice) -> list[_Rates]:
    """Longest prompts first. A prompt that crosses a threshold moves all of the call's tokens to other rates."""
    from genai_prices.types import TieredPrices

    def rates(above: int) -> _Rates:
        prompt = above + 2
        base = _total(prices, input_tokens=prompt)

        def rate(**more: int) -> Decimal:
            return (_total(prices, **{"input_tokens": prompt, **more}) - base) * _MILLION

        fresh = rate(input_tokens=prompt + 1)
        return _Rates(
            above,
            input=float(fresh),
            cache_read=float(fresh + rate(cache_read_tokens=1)),
            cache_write=float(fresh + rate(cache_write_tokens=1)),
            output=float(rate(output_tokens=1)),
            reasoning=float(rate(output_tokens=1, output_reasoning_tokens=1)),
            per_call=float(base * _MILLION - fresh * prompt),
        )

    starts = {tier.start for price in vars(prices).values() if isinstance(price, TieredPrices) for tier in price.tiers}
    return [rates(above) for above in sorted({-1, *starts}, reverse=True)]
