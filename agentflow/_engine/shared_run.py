"""One chat of a run whose other chats ran in other processes, and left it only what a store can hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from .._services.console import Console
from .._values.messages import Message, copied
from .._values.records import ChatRecord, Histories, Record
from .._values.results import ChatResult
from .memory import Home, Link, Private
from .options import Options
from .participant import Participant, Settings
from .plan import Plan
from .run import Host, Run

_SYSTEM = "\nsystem"
"""In a peer's place, marks a system message that a chat changed. No agent's name holds a newline."""


def transcripts_in(histories: Histories) -> Histories:
    return {names: messages for names, messages in histories.items() if names[1] != _SYSTEM}


class Past:
    """The ended chats of one run that this process has read. It never holds a chat without its ancestors."""

    def __init__(self, plan: Plan) -> None:
        self.results: dict[int, ChatResult] = {}
        self._plan = plan
        self._histories: dict[int, Histories] = {}
        self._peer_names: dict[str, dict[str, None]] = {}

    def missing_for(self, chat: int) -> list[int]:
        prerequisites = self._plan.graph.prerequisites
        missing: dict[int, None] = {}
        ahead = [chat]
        while ahead:
            for earlier in prerequisites[ahead.pop()]:
                if earlier not in self.results and earlier not in missing:
                    missing[earlier] = None
                    ahead.append(earlier)
        return list(missing)

    def add(self, chat: int, record: ChatRecord) -> None:
        self.results[chat], self._histories[chat] = record.result, record.histories or {}
        for holder, peer in self._histories[chat]:
            self._peer_names.setdefault(holder, {})[peer] = None

    def latest(self, chat: int, home: Home, peer_name: str, peer: Any = None) -> list[Message] | None:
        """From the nearest ancestor that has it, unless the names stood for other agents there."""
        if peer_name in self._peer_names.get(home.name, ()):
            for ancestor in self._plan.graph.ancestors(chat):
                messages = self._histories[ancestor].get((home.name, peer_name))
                if messages is not None and not self._had_a_namesake(ancestor, home, getattr(peer, "_home", home)):
                    return messages
        return None

    def peers(self, home: Home) -> list[Participant]:
        names = self._peer_names.get(home.name, ())
        return [agent for name in names for agent in self._agents_by_name.get(name, ())]

    @cached_property
    def _agents_by_name(self) -> dict[str, list[Participant]]:
        agents: dict[str, list[Participant]] = {}
        for _, agent in self._plan.agents():
            agents.setdefault(agent.name, []).append(agent)
        return agents

    def _had_a_namesake(self, chat: int, *homes: Home) -> bool:
        cast = {agent._home for agent in self._cast(chat)}
        return any(home not in cast and any(other.name == home.name for other in cast) for home in homes)

    def _cast(self, chat: int) -> Iterator[Participant]:
        return (agent for _, agent in replace(self._plan, entries=[self._plan.entries[chat]]).agents())


class _Inherited(Private):
    def __init__(self, past: Past, chat: int, session: Histories) -> None:
        super().__init__(session)
        self._past, self._chat = past, chat

    def find(self, home: Home, peer: Any) -> Link | None:
        messages = self._past.latest(self._chat, home, peer.name, peer)
        return super().find(home, peer) if messages is None else Link(messages, listed=True)

    def peers(self, home: Home) -> Iterable[Any]:
        return [*super().peers(home), *self._past.peers(home)]


class SharedRun(Run):
    """It lasts for one chat, so that what the chat sees never depends on which process ran the others."""

    def __init__(self, options: Options, host: Host, past: Past, chat: int, session: Histories) -> None:
        super().__init__(options, Console(), host)
        self.beginning = _Inherited(past, chat, session)
        self._past, self._chat = past, chat
        self._system_messages: dict[Home, list[Message]] = {}
        """As this chat found them."""

    def settings_of(self, home: Home, shared: Settings) -> Settings:
        if home in self._settings:
            return self._settings[home]
        settings = super().settings_of(home, shared)
        inherited = self._past.latest(self._chat, home, _SYSTEM)
        self._system_messages[home] = shared.system_message if inherited is None else inherited
        settings.system_message = copied(self._system_messages[home])
        return settings

    def post(self, *records: Record) -> None:
        super().post(*(self._with_settings(r) if type(r) is ChatRecord else r for r in records))

    def _with_settings(self, record: ChatRecord) -> ChatRecord:
        changed = {
            (home.name, _SYSTEM): copied(now)
            for home, before in self._system_messages.items()
            if (now := self._settings[home].system_message) != before
        }
        return replace(record, histories={**(record.histories or {}), **changed})
