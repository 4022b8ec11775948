"""What a call costs: by the config's `price`, or else by the genai-prices library."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

from ..._values.errors import ConfigError
from ..._values.usage import Usage
from .. import bridge
from ..single_flight import single_flight

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_SELF_HOSTED = frozenset({"ollama"})
"""Their models share names with those that vendors sell, but not prices."""

_listed: dict[tuple[str, str | None], Price | None] = {}
_warned: set[str] = set()


class Price(ABC):
    context_window: int | None = None

    @abstractmethod
    def cost(self, usage: Usage) -> float:
        """The dollars billed for a call that ends now."""

    @abstractmethod
    def ceiling(self, input_tokens: int, output_tokens: int) -> float:
        """The most that a call of up to this size can cost. Pure, quick and safe on any thread."""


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
            f"No price is known for the model {model!r}, so its tokens are counted but its cost is 0. "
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

    def cost(self, usage: Usage) -> float:
        return self.ceiling(usage.prompt_tokens, usage.completion_tokens)

    def ceiling(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.input + output_tokens * self.output) / 1000


@dataclass(frozen=True, slots=True)
class _Rates:
    """Dollars per million tokens, for calls whose prompt is longer than `above`."""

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
        return (fresh * self.input + cached + output) / 1e6 + self.per_call

    def ceiling(self, input_tokens: int, output_tokens: int) -> float:
        dearest_input = max(self.input, self.cache_read, self.cache_write)
        return (input_tokens * dearest_input + output_tokens * max(self.output, self.reasoning)) / 1e6 + self.per_call


class _ListedPrice(Price):
    """The library's rates as floats. Its own sum takes 85 µs, a good share of all that a call costs us."""

    def __init__(self, model: ModelInfo) -> None:
        self.context_window = model.context_window
        self._model = model
        self._tiers = {id(prices): _tiers_of(prices) for prices in _still_possible(model)}
        every = [rates for tiers in self._tiers.values() for rates in tiers]
        self._only = every[0] if len(every) == 1 else None

    def cost(self, usage: Usage) -> float:
        if self._only is not None:
            return self._only.cost(usage)
        prices = self._model.get_prices(datetime.now(UTC))
        tiers = self._tiers.get(id(prices)) or _tiers_of(prices)
        return next(rates for rates in tiers if usage.prompt_tokens > rates.above).cost(usage)

    def ceiling(self, input_tokens: int, output_tokens: int) -> float:
        if self._only is not None:
            return self._only.ceiling(input_tokens, output_tokens)
        reachable = (rates for tiers in self._tiers.values() for rates in tiers if input_tokens > rates.above)
        return max(rates.ceiling(input_tokens, output_tokens) for rates in reachable)


def _look_up(model: str, provider: str | None) -> Price | None:
    if provider in _SELF_HOSTED:
        return None
    from genai_prices.data_snapshot import find_provider_by_id, get_snapshot

    snapshot = get_snapshot()
    seller = find_provider_by_id(snapshot.providers, provider) if provider else None
    # Gateways and Gemini put a prefix on the name, as in openai/gpt-4o and models/gemini-2.5-pro.
    for name in (model, model.rpartition("/")[2]):
        try:
            found = snapshot.find_provider_model(name, seller, None, None)[1]
        except LookupError:
            continue
        return _ListedPrice(found) if found.prices else None
    return None


def _still_possible(model: ModelInfo) -> list[ModelPrice]:
    """Its price lists for each time of day and for announced dates, without those that a later one has replaced."""
    from genai_prices.types import StartDateConstraint

    if not isinstance(model.prices, list):
        return [model.prices]
    possible: list[ModelPrice] = []
    for option in model.prices:
        if isinstance(option.constraint, StartDateConstraint) and option.constraint.active(datetime.now(UTC)):
            possible.clear()
        possible.append(option.prices)
    return possible


def _tiers_of(prices: ModelPrice) -> list[_Rates]:
    """Longest prompts first. A prompt that crosses a threshold moves all of the call's tokens to that tier."""
    from genai_prices.types import TieredPrices

    def rate(name: str, above: int, otherwise: float = 0.0) -> float:
        price = getattr(prices, name)
        if isinstance(price, TieredPrices):
            price = next((tier.price for tier in reversed(price.tiers) if tier.start <= above), price.base)
        return otherwise if price is None else float(price)

    def rates(above: int) -> _Rates:
        plain_input, plain_output = rate("input_mtok", above), rate("output_mtok", above)
        return _Rates(
            above,
            input=plain_input,
            cache_read=rate("cache_read_mtok", above, plain_input),
            cache_write=rate("cache_write_mtok", above, plain_input),
            output=plain_output,
            reasoning=rate("output_reasoning_mtok", above, plain_output),
            per_call=rate("requests_kcount", above) / 1000,
        )

    starts = {tier.start for price in vars(prices).values() if isinstance(price, TieredPrices) for tier in price.tiers}
    return [rates(above) for above in sorted({-1, *starts}, reverse=True)]
