"""The part of `ConversableAgent` that shows its settings and histories."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from .._queue.participant import stock_methods
from .._state.context import here, link, memory, owning_chat, transcript
from .._state.history import NOBODY, Home, Memory
from .._state.settings import Settings
from .._state.threads import refuse_stray_thread
from .._values.errors import ConfigError
from .._values.messages import Message, copied
from ._views import Answers, LinkField, ReplyLimits, Transcripts, refill
from .agent import Agent

if TYPE_CHECKING:
    from ..oai.client import OpenAIWrapper

T = TypeVar("T")


class CopyableHome(Home):
    """Programs copy agents and groups with `copy.deepcopy`, as AutoGen allows."""

    __slots__ = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> CopyableHome:
        """A copy of what the calling code sees, which inside a chat is that chat's settings and transcripts."""
        chat, seen = owning_chat(), memory()
        settings = self.settings if chat is None else chat.settings.read(self)
        twin = memo[id(self)] = CopyableHome()
        twin.name = self.name
        # Tools stay shared, with the objects that they are bound to.
        twin.settings = copy.deepcopy(replace(settings, offered={}), memo)
        twin.settings.offered = dict(settings.offered)
        found = [(peer, seen.find(self, peer)) for peer in seen.peers(self)]
        links = copy.deepcopy({peer: link for peer, link in found if link is not None}, memo)
        twin.links.update(links)
        twin.keep_alive(list(links))
        twin.initial = copy.deepcopy(self.initial, memo)
        if chat is not None:
            twin.initial = {peer: copied(link.messages) for peer, link in links.items() if link.listed}
            chat.settings.adopt(twin)
        return twin


class Setting(Generic[T]):
    """An attribute that lives in the agent's `Settings`, so that a chat changes only its own copy."""

    def __init__(self, field: str, *, is_mutable: bool = True) -> None:
        self._field, self._is_mutable = field, is_mutable

    def __get__(self, agent: AgentState | None, owner: type) -> T:
        if agent is None:
            return cast(T, self)
        return cast(T, getattr(agent._live_settings if self._is_mutable else agent._seen_settings, self._field))

    def __set__(self, agent: AgentState, value: T) -> None:
        setattr(agent._live_settings, self._field, value)


@stock_methods
class AgentState:
    DEFAULT_SUMMARY_PROMPT = "Sum up what this conversation concluded. Give only the summary, with no preamble."

    silent: bool | None
    _name: str
    _home: Home
    _is_termination_msg: Callable[[Message], Any]

    llm_config = Setting[Any]("llm_config")
    client: Setting[OpenAIWrapper | None] = Setting("client", is_mutable=False)
    human_input_mode = Setting[str]("human_input_mode", is_mutable=False)
    description = Setting[str]("description", is_mutable=False)
    _description = Setting[str]("description", is_mutable=False)
    _oai_system_message = Setting[list[Message]]("system_message")
    _max_consecutive_auto_reply = Setting[int]("max_auto_replies", is_mutable=False)
    _default_auto_reply = Setting[Any]("default_auto_reply", is_mutable=False)
    _finished_chats = Setting[Any]("finished_chats")

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # This cannot wait for `__init__`, since a subclass may set attributes before it calls that.
        agent = super().__new__(cls)
        agent._home = CopyableHome()
        chat = owning_chat()
        if chat is not None:
            chat.settings.adopt(agent._home)
        return agent

    @property
    def _seen_settings(self) -> Settings:
        """The settings that the calling code sees. They must not be changed."""
        chat = owning_chat()
        return self._home.settings if chat is None else chat.settings.read(self._home)

    @property
    def _live_settings(self) -> Settings:
        """The settings to change. Inside a chat, they are that chat's own copy."""
        chat = owning_chat()
        return self._home.settings if chat is None else chat.settings.own(self._home)

    @property
    def name(self) -> str:
        return self._name

    def __str__(self) -> str:
        return self.name

    @property
    def system_message(self) -> Any:
        return self._oai_system_message[0]["content"]

    def update_system_message(self, system_message: str) -> None:
        refuse_stray_thread()
        self._oai_system_message[0]["content"] = system_message

    @property
    def client_cache(self) -> Any:
        """The cache for model replies: the current chat's, or else the agent's own."""
        context = here()
        cache = context and context.chat.entry and context.chat.entry.cache
        return self._seen_settings.cache if cache is None else cache

    @client_cache.setter
    def client_cache(self, cache: Any) -> None:
        self._live_settings.cache = cache

    def max_consecutive_auto_reply(self, sender: Agent | None = None) -> int:
        """How many times in a row the agent replies to `sender` without a person."""
        settings = self._seen_settings
        return settings.max_auto_replies_to.get(sender, settings.max_auto_replies)

    def update_max_consecutive_auto_reply(self, value: int, sender: Agent | None = None) -> None:
        """Set the limit on automatic replies in a row, for `sender` or for everyone."""
        settings = self._live_settings
        if sender is None:
            settings.max_auto_replies = value
            settings.max_auto_replies_to.clear()
        else:
            settings.max_auto_replies_to[sender] = value

    @property
    def chat_messages(self) -> Transcripts:
        """Transcripts by peer: those of the chat that asks, or outside any chat those of the latest."""
        return Transcripts(self._home)

    @property
    def _oai_messages(self) -> Transcripts:
        return Transcripts(self._home)

    @_oai_messages.setter
    def _oai_messages(self, transcripts: Mapping[Any, list[Message]]) -> None:
        refill(self._oai_messages, transcripts)

    @property
    def reply_at_receive(self) -> MutableMapping[Any, bool]:
        """For each peer, whether the agent replies to a message that does not set `request_reply`."""
        return LinkField(self._home, "replies_at_receive", False)

    @reply_at_receive.setter
    def reply_at_receive(self, by_peer: Mapping[Any, bool]) -> None:
        refill(self.reply_at_receive, by_peer)

    @property
    def _consecutive_auto_reply_counter(self) -> MutableMapping[Any, int]:
        return LinkField(self._home, "auto_replies", 0)

    @_consecutive_auto_reply_counter.setter
    def _consecutive_auto_reply_counter(self, by_peer: Mapping[Any, int]) -> None:
        refill(self._consecutive_auto_reply_counter, by_peer)

    @property
    def _max_consecutive_auto_reply_dict(self) -> MutableMapping[Any, int]:
        return ReplyLimits(self._live_settings)

    @_max_consecutive_auto_reply_dict.setter
    def _max_consecutive_auto_reply_dict(self, by_peer: Mapping[Any, int]) -> None:
        refill(self._max_consecutive_auto_reply_dict, by_peer)

    @property
    def _human_input(self) -> list[str]:
        return Answers()

    @_human_input.setter
    def _human_input(self, answers: list[str]) -> None:
        """A chat's record starts empty and only grows."""
        record = Answers()
        for answer in answers[len(record) :]:
            record.append(answer)

    def chat_messages_for_summary(self, agent: Agent) -> list[Message]:
        """The messages from which the chat with `agent` is summarized."""
        return transcript(self._home, agent)

    def last_message(self, agent: Agent | None = None) -> Message | None:
        """Without `agent`, there must be only one conversation that it can mean."""
        if agent is None:
            peers = self._peers_in_this_chat() or list(self.chat_messages)
            if len(peers) > 1:
                raise ConfigError(f"{self.name!r} has several conversations: name the other agent in last_message().")
            if not peers:
                return None
            agent = peers[0]
        elif agent not in self.chat_messages:
            raise KeyError(f"{self.name!r} has had no conversation with {agent.name!r}.")
        return transcript(self._home, agent)[-1]

    def _peers_in_this_chat(self) -> list[Any]:
        found = memory()
        links = found.own if isinstance(found, Memory) else {}
        return [peer for (home, peer), own in links.items() if home is self._home and own.listed and peer is not NOBODY]

    def clear_history(self, recipient: Agent | None = None, nr_messages_to_preserve: int | None = None) -> None:
        """As in AutoGen, `nr_messages_to_preserve` applies only when every conversation is cleared."""
        if recipient is not None:
            memory().emptied(self._home, recipient).listed = True
        elif not nr_messages_to_preserve:
            self.chat_messages.clear()
        else:
            for messages in self.chat_messages.values():
                start = max(0, len(messages) - nr_messages_to_preserve)
                keeps_its_call = start > 0 and "tool_responses" in messages[start]
                del messages[: start - keeps_its_call]

    def reset_consecutive_auto_reply_counter(self, sender: Agent | None = None) -> None:
        """Count the automatic replies to `sender`, or to everyone, from zero again."""
        if sender is None:
            self._consecutive_auto_reply_counter.clear()
        else:
            link(self._home, sender).auto_replies = 0

    def stop_reply_at_receive(self, sender: Agent | None = None) -> None:
        """Stop replying to `sender`, or to everyone, unless a message requests a reply."""
        if sender is None:
            self.reply_at_receive.clear()
        else:
            link(self._home, sender).replies_at_receive = False

    def _prepare_chat(
        self, recipient: Any, clear_history: bool, prepare_recipient: bool = True, reply_at_receive: bool = True
    ) -> None:
        if clear_history:
            self.clear_history(recipient)
        state = link(self._home, recipient)
        state.auto_replies, state.replies_at_receive = 0, reply_at_receive
        if prepare_recipient:
            recipient._prepare_chat(self, clear_history, False, reply_at_receive)

    def _companions(self) -> Iterable[Any]:
        return ()

    def _group_messages(self) -> list[Message] | None:
        return None
