"""AG2's ways to turn tracing on. Each traces the whole process, with the spans of `agentflow.otel`."""

from __future__ import annotations

from typing import Any, TypeVar

from . import otel
from ._values.left_out import NO_SUBMODULES, explaining_missing

__all__ = ["instrument_agent", "instrument_llm_wrapper", "instrument_pattern"]
__path__ = NO_SUBMODULES

T = TypeVar("T")


def instrument_agent(agent: T, *, tracer_provider: Any) -> T:
    """Trace chats, model calls and tools from now on, and return the agent."""
    otel._keep_tracing(tracer_provider, None)
    return agent


def instrument_pattern(pattern: T, *, tracer_provider: Any) -> T:
    """Trace chats, model calls and tools from now on, and return the pattern."""
    otel._keep_tracing(tracer_provider, None)
    return pattern


def instrument_llm_wrapper(*, tracer_provider: Any, capture_messages: bool = False) -> None:
    """Trace from now on. Only with `capture_messages` do spans hold prompts, replies and tools' values."""
    otel._keep_tracing(tracer_provider, capture_messages)


__getattr__ = explaining_missing(__name__)
