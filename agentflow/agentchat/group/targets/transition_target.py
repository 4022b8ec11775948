"""The targets that a handoff may lead to."""

from __future__ import annotations

from typing import Any

from ...._group.speakers import random_select_speaker
from ...._values.errors import ConfigError
from ...conversable_agent import ConversableAgent
from .._current import Route
from ._base import SpeakerSelectionResult, TransitionTarget

__all__ = [
    "AgentNameTarget",
    "AgentTarget",
    "AskUserTarget",
    "NestedChatTarget",
    "RandomAgentTarget",
    "RevertToUserTarget",
    "SpeakerSelectionResult",
    "StayTarget",
    "TerminateTarget",
    "TransitionTarget",
]


class _NamedTarget(TransitionTarget):
    agent_name: str

    async def _route(self, group: Any, agent: Any, user: Any, said: str | None) -> Route:
        return {"agent": self.agent_name}

    def display_name(self) -> str:
        return self.agent_name

    def normalized_name(self) -> str:
        return self.agent_name


class AgentTarget(_NamedTarget):
    """This agent speaks next."""

    def __init__(self, agent: Any, **data: Any) -> None:
        if not hasattr(agent, "name"):
            raise ConfigError(f"AgentTarget takes an agent, not {agent!r:.80}. For a name, use AgentNameTarget.")
        super().__init__(**data | {"agent_name": agent.name})


class AgentNameTarget(_NamedTarget):
    """The agent of this name speaks next."""

    def __init__(self, agent_name: str, **data: Any) -> None:
        super().__init__(**data | {"agent_name": agent_name})


class TerminateTarget(TransitionTarget):
    """The swarm ends."""

    _label = "Terminate"

    async def _route(self, group: Any, agent: Any, user: Any, said: str | None) -> Route:
        return {}

    def __str__(self) -> str:
        return self._label


class StayTarget(TransitionTarget):
    """The same agent speaks again."""

    _label = "Stay"

    async def _route(self, group: Any, agent: Any, user: Any, said: str | None) -> Route:
        return {"agent": agent.name}

    def __str__(self) -> str:
        return "Stay with agent"


class RevertToUserTarget(TransitionTarget):
    """The pattern's `user_agent` speaks next."""

    _label = "Revert to User"

    async def _route(self, group: Any, agent: Any, user: Any, said: str | None) -> Route:
        if user is None:
            raise ConfigError("RevertToUserTarget needs a `user_agent` in the pattern.")
        return {"agent": user.name}

    def __str__(self) -> str:
        return self._label


class AskUserTarget(TransitionTarget):
    """A person picks the next speaker."""

    _label = "Ask User"

    async def _route(self, group: Any, agent: Any, user: Any, said: str | None) -> Route:
        return {"method": "manual"}

    def __str__(self) -> str:
        return self._label


class RandomAgentTarget(TransitionTarget):
    """One of these agents speaks next, but not the one who just spoke. A resumed run makes the same choice."""

    _label = "a random agent"

    agent_names: list[str]

    def __init__(self, agents: list[Any], **data: Any) -> None:
        super().__init__(**data | {"agent_names": [agent.name for agent in agents]})

    async def _route(self, group: Any, agent: Any, user: Any, said: str | None) -> Route:
        others = [member for member in map(group.agent_by_name, self.agent_names) if member not in (None, agent)]
        if not others:
            raise ConfigError(f"A RandomAgentTarget has no member of the swarm to pick besides {agent.name!r}.")
        return {"agent": (await random_select_speaker(group, others)).name}


class NestedChatTarget(TransitionTarget):
    """A queue of chats runs, the swarm hears the last one's summary, and the agent who handed off speaks again.

    `nested_chat_config` has `chat_queue`, and may have `register_nested_chats`'s other arguments.
    """

    _label = "a nested chat"

    nested_chat_config: dict[str, Any]

    def needs_agent_wrapper(self) -> bool:
        return True

    def normalized_name(self) -> str:
        return "nested_chat"

    def create_wrapper_agent(self, parent_agent: Any, index: int) -> ConversableAgent:
        config = self.nested_chat_config
        if "chat_queue" not in config:
            raise ConfigError("A NestedChatTarget's `nested_chat_config` needs a `chat_queue`.")
        wrapper = wrapper_for(parent_agent, "nested", index)
        wrapper.register_nested_chats(
            config["chat_queue"],
            lambda sender: hasattr(sender, "_swarms") and wrapper in sender.groupchat.agents,
            config.get("reply_func_from_nested_chats") or "summary_from_nested_chats",
            position=0,
            use_async=config.get("use_async"),
            config=config.get("config"),
        )
        return wrapper


def wrapper_for(parent: Any, kind: str, index: int) -> ConversableAgent:
    wrapper = ConversableAgent(f"wrapped_{kind}_{parent.name}_{index + 1}", llm_config=False, human_input_mode="NEVER")
    wrapper.handoffs.set_after_work(AgentTarget(parent))
    return wrapper
