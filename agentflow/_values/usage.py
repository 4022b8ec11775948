"""Tokens and dollars: of one call, counted for a chat, and summed in AutoGen's format."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

UsageSummary = dict[str, Any]
Cost = dict[str, UsageSummary]
_SUMS = ("prompt_tokens", "completion_tokens", "cost")


@dataclass(slots=True)
class Usage:
    """One call. `prompt_tokens` includes both kinds of cache token, and `completion_tokens` the reasoning.

    Nobody changes one. Like the other values of each call it is not frozen, which would triple the time to make it.
    """

    model: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost: float = 0.0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cached: bool = False
    """The reply came from a `Cache`, so nothing was paid this time."""
    unpriced: bool = False
    """The model has no known price, so a `cost` of 0 says nothing."""

    @property
    def is_blank(self) -> bool:
        """A custom model client reported nothing, not even a model. It gets no row in a summary."""
        return not (self.model or self.prompt_tokens or self.completion_tokens or self.cost)


@dataclass(slots=True)
class Tally:
    """What happened in a chat or an effect. It counts for all that encloses it too."""

    outer: Tally | None = None
    calls: list[tuple[str, Usage]] = field(default_factory=list)
    """Each with its agent's name."""
    answers: list[str] = field(default_factory=list)
    truncated: bool = False
    halted: bool = False
    """A control error was raised in it, even if the user's code then caught that."""

    @property
    def cost(self) -> Cost:
        return cost_of(usage for _, usage in self.calls)

    @property
    def unpriced_calls(self) -> int:
        return unpriced_in(usage for _, usage in self.calls)

    def add_call(self, agent: str, usage: Usage) -> None:
        self.calls.append((agent, usage))
        if self.outer is not None:
            self.outer.add_call(agent, usage)

    def add_cost(self, cost: Cost, unpriced_calls: int) -> None:
        """That of a chat whose result is taken from the store. Each model's sums stand for its calls."""
        calls, paid = [Usage("", unpriced=True)] * unpriced_calls, cost["usage_excluding_cached_inference"]
        for model, row in cost["usage_including_cached_inference"].items():
            if model == "total_cost":
                continue
            if model in paid:
                calls.append(Usage(model, *(paid[model][key] for key in _SUMS)))
            if row != paid.get(model):
                prompt, completion, usd = (row[key] - paid.get(model, {}).get(key, 0) for key in _SUMS)
                calls.append(Usage(model, prompt, completion, usd, cached=True))
        self.add(Tally(calls=[("", usage) for usage in calls]))

    def add(self, inner: Tally) -> None:
        tally: Tally | None = self
        while tally is not None:
            tally.calls += inner.calls
            tally.answers += inner.answers
            tally.truncated |= inner.truncated
            tally.halted |= inner.halted
            tally = tally.outer


def add_usage(summary: UsageSummary, usage: Usage) -> None:
    if usage.is_blank:
        return
    summary["total_cost"] += usage.cost
    row = summary.get(usage.model)
    if row is None:
        row = summary[usage.model] = {"cost": 0, "prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    row["cost"] += usage.cost
    row["prompt_tokens"] += usage.prompt_tokens
    row["completion_tokens"] += usage.completion_tokens
    row["total_tokens"] += usage.prompt_tokens + usage.completion_tokens


def cost_of(calls: Iterable[Usage]) -> Cost:
    including: UsageSummary = {"total_cost": 0}
    excluding: UsageSummary = {"total_cost": 0}
    # Float sums depend on their order, and parallel calls end in any order.
    for usage in sorted(calls, key=attrgetter("model", "cost")):
        add_usage(including, usage)
        if not usage.cached:
            add_usage(excluding, usage)
    return {"usage_including_cached_inference": including, "usage_excluding_cached_inference": excluding}


def unpriced_in(calls: Iterable[Usage]) -> int:
    """How many of these calls went to a provider at a price that is not known."""
    return sum(usage.unpriced and not usage.cached for usage in calls)


def merged(summaries: Iterable[UsageSummary | None]) -> UsageSummary:
    total: UsageSummary = {"total_cost": 0}
    for summary in summaries:
        for model, row in (summary or {}).items():
            if model != "total_cost":
                add_usage(total, Usage(model, row["prompt_tokens"], row["completion_tokens"], row["cost"]))
    return total


def added_costs(costs: Iterable[Cost]) -> Cost:
    listed = list(costs)
    return {
        "usage_including_cached_inference": merged(cost["usage_including_cached_inference"] for cost in listed),
        "usage_excluding_cached_inference": merged(cost["usage_excluding_cached_inference"] for cost in listed),
    }


def paid_usd(cost: Cost) -> float:
    """What was paid, which leaves out cached replies."""
    usd: float = cost["usage_excluding_cached_inference"]["total_cost"]
    return usd


def total_tokens(summary: UsageSummary) -> int:
    return sum(row["total_tokens"] for model, row in summary.items() if model != "total_cost")
