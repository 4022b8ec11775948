"""A swarm inside a swarm."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from ...._state.context import current
from ...._values.messages import Message
from ...conversable_agent import ConversableAgent
from ..multi_agent_chat import run_swarm
from .transition_target import TransitionTarget, wrapper_for

__all__ = ["GroupChatConfig", "GroupChatTarget"]


class GroupChatConfig(BaseModel):
    """The arguments of `initiate_group_chat`, for a `GroupChatTarget`."""

    pattern: Any
    messages: list[dict[str, Any]] | str
    max_rounds: int = 20


class GroupChatTarget(TransitionTarget):
    """Another swarm runs, with this one's latest text as its carryover. Its summary goes back to the caller."""

    _label = "a group chat"

    group_chat_config: GroupChatConfig

    def needs_agent_wrapper(self) -> bool:
        return True

    def normalized_name(self) -> str:
        return "group_chat"

    def create_wrapper_agent(self, parent_agent: Any, index: int) -> ConversableAgent:
        config = self.group_chat_config

        async def reply(recipient: Any, messages: list[Message], **_: Any) -> tuple[bool, Any]:
            # The last message is the handoff itself.
            texts = [m["content"] for m in messages[:-1] if m.get("content") and not m.get("tool_calls")]
            keys = {"message": config.messages, "max_rounds": config.max_rounds, "carryover": texts[-1:]}
            result, *_rest = await run_swarm(config.pattern, keys, {}, is_async=current().is_async)
            return True, result.summary

        wrapper = wrapper_for(parent_agent, "group", index)
        wrapper.register_reply(ConversableAgent, reply, remove_other_reply_funcs=True)
        return wrapper
