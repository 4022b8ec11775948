"""Usage over several agents."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._values.usage import Cost, merged

__all__ = ["gather_usage_summary"]


def gather_usage_summary(agents: Iterable[Any]) -> Cost:
    """These agents' lifetime usage, in the form of `ChatResult.cost`."""
    clients = [agent.client for agent in agents if getattr(agent, "client", None) is not None]
    return {
        "usage_including_cached_inference": merged(client.total_usage_summary for client in clients),
        "usage_excluding_cached_inference": merged(client.actual_usage_summary for client in clients),
    }
