"""Changing the messages that an agent replies to, while its history stays whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...._values.messages import Message, copied
from ....formatting_utils import colored
from .agent_capability import AgentCapability
from .transforms import MessageTransform

if TYPE_CHECKING:
    from ...conversable_agent import ConversableAgent

__all__ = ["TransformMessages"]


class TransformMessages(AgentCapability):
    """Applies the transforms in order before each reply. With `verbose`, prints what each one did."""

    def __init__(self, *, transforms: Sequence[MessageTransform] = (), verbose: bool = True) -> None:
        self._transforms = transforms
        self._verbose = verbose

    def add_to_agent(self, agent: ConversableAgent) -> None:
        agent.register_hook("process_all_messages_before_reply", self._transform_messages)

    def _transform_messages(self, messages: list[Message]) -> list[Message]:
        messages = copied(list(messages))
        system = [messages.pop(0)] if messages and messages[0].get("role") == "system" else []
        for transform in self._transforms:
            before = copied(messages) if self._verbose else messages
            messages = transform.apply_transform(messages)
            if self._verbose:
                report, had_effect = transform.get_logs(before, messages)
                if had_effect:
                    print(colored(report, "yellow"))
        return system + messages
