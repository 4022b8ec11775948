"""The base of all targets. A target becomes a `Route`, which is plain data, so that a resumed run can follow it."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import BaseModel

from ...._chat.callbacks import call_user
from ...._queue.participant import own_method, stock_methods
from ...._run.api import blocking
from ...._values.errors import ConfigError
from ...agent import Agent
from .._current import Route, current_swarm


class SpeakerSelectionResult(BaseModel):
    """What `resolve` gives: an agent's name, a group's selection method such as "auto", or the end of the chat."""

    terminate: bool | None = None
    agent_name: str | None = None
    speaker_selection_method: str | None = None


@stock_methods
class TransitionTarget(BaseModel):
    """The base of all targets. A subclass of your own defines `resolve`, which may be async."""

    _label: ClassVar[str] = ""

    def resolve(self, groupchat: Any, current_agent: Any, user_agent: Any) -> SpeakerSelectionResult:
        """Who speaks after `current_agent`."""

        async def work() -> SpeakerSelectionResult:
            route = await self._route(groupchat, current_agent, user_agent, None)
            swarm = current_swarm()
            if swarm is not None:
                await swarm.prepare_for(route)
            name = route.get("agent")
            method = route.get("method")
            ends = None if name or method else True
            return SpeakerSelectionResult(terminate=ends, agent_name=name, speaker_selection_method=method)

        return blocking(work)

    async def _route(self, group: Any, agent: Any, user: Any, said: str | None) -> Route:
        """`said` is the result of the tool that chose this target, which the group has not heard yet."""
        raise NotImplementedError(f"{type(self).__name__} cannot be resolved to a speaker.")

    def activate_target(self, groupchat: Any) -> None:
        """From a callback or a tool in a swarm: go to this target after the present turn."""
        swarm = current_swarm()
        if swarm is not None:
            blocking(swarm.hand_off, self, "callback")

    def can_resolve_for_speaker_selection(self) -> bool:
        """Whether `resolve` works, which it does unless the target is a chat of its own."""
        return not self.needs_agent_wrapper()

    def needs_agent_wrapper(self) -> bool:
        """Whether it is a chat of its own, for which `create_wrapper_agent` makes a member of the swarm."""
        return False

    def create_wrapper_agent(self, parent_agent: Any, index: int) -> Agent:
        """The agent whose reply is this target's chat."""
        raise NotImplementedError(f"{type(self).__name__} needs no agent of its own.")

    def display_name(self) -> str:
        """Its name in messages."""
        return self._label or type(self).__name__

    def normalized_name(self) -> str:
        """Its name inside the name of a handoff's tool."""
        return self.display_name().lower().replace(" ", "_")

    def __str__(self) -> str:
        return f"Transfer to {self.display_name()}"


async def route_of(target: TransitionTarget, group: Any, agent: Any, user: Any, said: str | None) -> Route:
    resolve = own_method(target, "resolve")
    if resolve is None:
        return await target._route(group, agent, user, said)
    result = await call_user(resolve, group, agent, user)
    if result.agent_name is not None:
        return {"agent": result.agent_name}
    if result.speaker_selection_method is not None:
        return {"method": result.speaker_selection_method}
    if not result.terminate:
        raise ConfigError(f"{type(target).__name__}.resolve gave no agent, no selection method and no `terminate`.")
    return {}
