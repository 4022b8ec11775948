"""`reasoning_effort` in each provider's own terms."""

from __future__ import annotations

from typing import Any

from .._values.errors import ConfigError
from .quirks import EFFORTS, Quirks

LEAST_BUDGET = 1024
"""Anthropic takes no smaller one."""

_BUDGETS = {"none": 0, "minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576, "max": 24_576}
_GEMINIS_OWN = ("thinking_budget", "thinking_level", "thinking_config")


def fit_effort(parameters: dict[str, Any], quirks: Quirks, limit: int | None) -> None:
    """Change `parameters` in place. A vendor's own setting, such as `thinking`, outranks the effort."""
    effort = parameters.get("reasoning_effort")
    if effort not in EFFORTS or "reasoning_effort" in quirks.refused:
        return
    effort = parameters["reasoning_effort"] = _nearest(effort, quirks.efforts)
    if quirks.api == "gemini":
        _for_gemini(parameters, quirks, effort, limit)
    elif quirks.thinking == "budget" and quirks.api != "chat":
        del parameters["reasoning_effort"]
        if effort != "none" and "thinking" not in parameters:
            parameters["thinking"] = {"type": "enabled", "budget_tokens": _claudes_budget(effort, limit)}
    elif quirks.thinking in ("adaptive", "switch") and effort == "none":
        del parameters["reasoning_effort"]
        parameters.setdefault("thinking", {"type": "disabled"})
    elif quirks.thinking == "adaptive":
        parameters.setdefault("thinking", {"type": "adaptive"})


def _nearest(effort: str, taken: frozenset[str]) -> str:
    """The lowest that the model takes at or above this one, or else its highest."""
    levels = [level for level in EFFORTS if level in taken]
    if not levels:
        return effort
    return next((level for level in levels if EFFORTS.index(level) >= EFFORTS.index(effort)), levels[-1])


def _for_gemini(parameters: dict[str, Any], quirks: Quirks, effort: str, limit: int | None) -> None:
    del parameters["reasoning_effort"]
    if not parameters.keys().isdisjoint(_GEMINIS_OWN):
        return
    if quirks.thinking == "budget":
        parameters["thinking_budget"] = min(_BUDGETS[effort], _most_within(limit))
    else:
        parameters["thinking_level"] = effort.upper()


def _claudes_budget(effort: str, limit: int | None) -> int:
    if limit and limit <= LEAST_BUDGET:
        raise ConfigError(f"With a `reasoning_effort`, this model needs a `max_tokens` above {LEAST_BUDGET:,}.")
    return min(_BUDGETS[effort], _most_within(limit))


def _most_within(limit: int | None) -> int:
    """Thinking counts against the output limit, so half of that is kept for the answer."""
    if limit is None:
        return _BUDGETS["max"]
    return max(limit // 2, LEAST_BUDGET)
