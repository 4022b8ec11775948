"""Chats among several agents: a `GroupChat` holds the rules, and a `GroupChatManager` runs it."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, Unpack

from .._chat.messages import reply_to
from .._chat.reply import Reply
from .._group import history, rounds
from .._queue.participant import stock_methods
from .._run.api import awaited, blocking
from .._state.context import here, link, memory
from .._state.history import NOBODY
from .._values.errors import ConfigError, NoEligibleSpeaker
from .._values.messages import Message
from ._group import GroupChat
from ._replying import Messages, as_patched, stock_entries
from .agent import Agent
from .conversable_agent import ConversableAgent, HumanInputMode, ReplyKeywords

__all__ = ["Agent", "ConversableAgent", "GroupChat", "GroupChatManager", "NoEligibleSpeaker"]

_Removal = str | Callable[[str], str] | None


class _Keywords(ReplyKeywords, total=False):
    is_termination_msg: Callable[[Message], Any] | None
    llm_config: Mapping[str, Any] | Literal[False] | None
    description: str | None


@stock_methods
class GroupChatManager(ConversableAgent):
    """An agent that answers a message by running its group. Its model, if it has one, picks the speakers."""

    def __init__(
        self,
        groupchat: GroupChat,
        name: str = "chat_manager",
        max_consecutive_auto_reply: int | None = sys.maxsize,
        human_input_mode: HumanInputMode = "NEVER",
        system_message: str | list[Any] | None = "Group chat manager.",
        silent: bool = False,
        **kwargs: Unpack[_Keywords],
    ) -> None:
        if not isinstance(groupchat, GroupChat):
            raise ConfigError(f"`groupchat` must be a GroupChat, not {type(groupchat).__name__}.")
        super().__init__(
            name,
            system_message,
            max_consecutive_auto_reply=max_consecutive_auto_reply,
            human_input_mode=human_input_mode,
            **kwargs,
        )
        if self.client is not None:
            if self.llm_config.get("tools") or self.llm_config.get("functions"):
                raise ConfigError("A group's manager calls no tools: take them out of its `llm_config`.")
            groupchat._with_model_clients(self.client)
        self._groupchat, self._silent = groupchat, silent
        groupchat._home.name = groupchat._home.name or f"{name}'s group"  # Sessions go by name.
        about = {"trigger": Agent, "config": groupchat, "init_config": groupchat, "reset_config": GroupChat.reset}
        self._reply_func_list[:0] = [entry | about for entry in as_patched(GroupChatManager, _RUN_CHAT)]

    @property
    def groupchat(self) -> GroupChat:
        """The group that this manager runs."""
        return self._groupchat

    @property
    def last_speaker(self) -> Any:
        """Who sent the message that the manager is passing on, or else the group's last."""
        return self._last_speaker

    @property
    def _last_speaker(self) -> Any:
        return link(self._groupchat._home, None).speaker

    @_last_speaker.setter
    def _last_speaker(self, speaker: Any) -> None:
        if hasattr(self, "_groupchat"):  # A subclass may set this before it calls `__init__`.
            link(self._groupchat._home, None).speaker = speaker

    def chat_messages_for_summary(self, agent: Agent) -> list[Message]:
        return self._groupchat.messages

    def run_chat(self, messages: Messages = None, sender: Agent | None = None, config: Any = None) -> Reply:
        """The reply function that lets the members speak in turn until the chat ends or reaches `max_round`."""
        return blocking(rounds.run_chat, self, messages, sender, config)

    async def a_run_chat(self, messages: Messages = None, sender: Agent | None = None, config: Any = None) -> Reply:
        """The async form of `run_chat`."""
        return await awaited(rounds.run_chat, self, messages, sender, config)

    def resume(
        self, messages: list[Message] | str, remove_termination_string: _Removal = None, silent: bool | None = False
    ) -> tuple[Any, Message]:
        """Load saved messages. The agent that is returned goes on by sending its message, with clear_history=False."""
        return blocking(history.resume, self, messages, remove_termination_string, silent)

    async def a_resume(
        self, messages: list[Message] | str, remove_termination_string: _Removal = None, silent: bool | None = False
    ) -> tuple[Any, Message]:
        """The async form of `resume`."""
        return await awaited(history.resume, self, messages, remove_termination_string, silent)

    def messages_from_string(self, message_string: str) -> Any:
        """The messages that `messages_to_string` saved."""
        return history.parsed(message_string)

    def messages_to_string(self, messages: list[Message]) -> str:
        """The messages as JSON text, which `resume` accepts."""
        return json.dumps(messages)

    def clear_agents_history(self, reply: Message, groupchat: GroupChat) -> str:
        """Obey `clear history [agent] [messages to keep]` in the reply, and return the rest of its text."""
        return history.clear_agents_history(reply, groupchat)

    def _prepare_chat(
        self, recipient: Any, clear_history: bool, prepare_recipient: bool = True, reply_at_receive: bool = True
    ) -> None:
        super()._prepare_chat(recipient, clear_history, prepare_recipient, reply_at_receive)
        group = self._groupchat
        if clear_history:
            group.reset()
        link(group._home, None)  # A stored chat records the history that is touched here.
        for member in _members(self):
            if member is not recipient:
                # The manager's side is cleared too, or a shared manager would pile up every chat's messages.
                if clear_history:
                    memory().emptied(self._home, member)
                else:
                    link(self._home, member)
                member._prepare_chat(self, clear_history, False, reply_at_receive)

    async def _reply_of(self, speaker: Any) -> Any:
        reply = partial(reply_to, speaker, self, in_group=True)
        settings = getattr(speaker, "_seen_settings", None)
        if settings is None or not (settings.input_guardrails or settings.output_guardrails):
            return await reply()
        from .group.guardrails import guarded

        return (await guarded(speaker, self, reply))[0]

    def _companions(self) -> Iterable[Any]:
        return [*_members(self), *super()._companions()]

    def _group_messages(self) -> list[Message]:
        place = here()
        if place and place.chat.entry and (self._groupchat._home, NOBODY) not in place.chat.memory.changes():
            return []  # The manager talks to one agent, and what its group holds is from an earlier chat.
        return self._groupchat.messages


def _members(manager: GroupChatManager) -> list[ConversableAgent]:
    """The group's members, without those that only follow the `Agent` protocol, and keep their own history."""
    return [agent for agent in manager.groupchat.agents if hasattr(agent, "_home") and agent is not manager]


_RUN_CHAT = stock_entries(GroupChatManager, rounds.run_chat)
