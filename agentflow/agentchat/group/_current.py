"""The swarms that the calling code runs in, as an agent, its variables and its targets see them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol, TypedDict

from ..._state.context import owning_chat


class Route(TypedDict, total=False):
    """With no agent and no method, the swarm ends."""

    agent: str
    method: str
    prompt: str
    """What to ask the model that picks the speaker."""
    notes: list[list[str]]
    """Messages for single agents: to whom, from whom, and the text."""
    source: str
    reason: str
    error: str


class RunningSwarm(Protocol):
    manager: Any
    variables: Any
    """The pattern's `ContextVariables`, which show `values` inside this swarm."""
    handoffs: dict[Any, Any]
    """This swarm's own copy of each member's handoffs."""

    @property
    def values(self) -> dict[str, Any]: ...

    def has(self, agent: Any) -> bool: ...

    async def hand_off(self, target: Any, reason: str, said: str | None = None) -> None: ...

    async def prepare_for(self, route: Route) -> None: ...


def swarms_here() -> Iterator[RunningSwarm]:
    """From the innermost out."""
    chat = owning_chat()
    while chat is not None:
        swarms = getattr(chat.entry and chat.entry.recipient, "_swarms", {})
        if chat in swarms:
            yield swarms[chat]
        chat = chat.parent


def current_swarm() -> RunningSwarm | None:
    return next(swarms_here(), None)
