"""What a chat or a tool changed on agents, in a form that a store can hold.

A replay runs no recorded tool, and a `Runtime` or a worker runs none of an ended chat's code. They restore these.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._queue.entry import Entry
from .._replay.journal import Journal
from .._state.context import Chat, ChatContext
from .._state.history import NOBODY, STATE, Changes, Home, Link, Name, Pair, Private, Source
from .._state.ownership import Changed, Touched
from .._state.run import Run
from .._state.sessions import TurnMemory
from .._state.settings import is_same
from .._state.stored_changes import NotData, StoredChange
from .._state.user_values import earlier_note, note
from .._values.messages import Message, copied, is_data
from .._values.records import Histories
from .state import restore_state

# These stand in a peer's place. No agent's name holds a newline.
_SETTINGS = "\nsettings"
_SPEAKER = "\nspeaker"
_SYSTEM = "\nsystem"
"""Store format 1 kept only the system message."""


class Cast:
    """The agents and groups that an entry reaches. A store knows them by their names."""

    def __init__(self, entry: Entry | None) -> None:
        """A flow's own code has no entry."""
        self.agents: dict[str, Any] = {"": NOBODY}
        self.homes: dict[str, Home] = {STATE.name: STATE}
        self.shared_names: set[str] = set()
        reached = [] if entry is None else [entry.sender, entry.recipient]
        for agent in reached:
            if self.agents.setdefault(agent.name, agent) is not agent:
                self.shared_names.add(agent.name)
            if agent.name not in self.homes:
                self.homes[agent.name] = agent._home
                reached.extend(agent._companions())
                if (group := getattr(agent, "_groupchat", None)) is not None:
                    self.homes[group._home.name] = group._home

    def is_impostor(self, agent: Any) -> bool:
        """It is not of the cast, but has the name of one who is."""
        known = self.homes if isinstance(agent, Home) else self.agents
        return not isinstance(agent, Name) and known.get(agent.name, agent) is not agent

    def stored(self, changes: Iterable[Changed]) -> dict[str, Any]:
        """Raises `NotData` if a store cannot hold them."""
        by_name = {}
        for agent, change in changes:
            data = (change if isinstance(change, StoredChange) else StoredChange.of(change)).data
            if data and (agent.name in self.shared_names or self.is_impostor(agent)):
                raise NotData(f"settings, and another agent is also named {agent.name!r}")
            if data:
                by_name[agent.name] = data
        return by_name

    def restored(self, by_name: dict[str, Any]) -> list[Changed]:
        return [(self.homes.get(name) or Name(name), StoredChange(data)) for name, data in by_name.items()]


def packed(entry: Entry, links: Changes, changes: list[Changed], beginning: Source) -> Histories | None:
    """None if only running the chat's code again can bring back what it left."""
    cast = Cast(entry)
    links = {pair: link for pair, link in links.items() if not any(map(cast.is_impostor, pair))}
    if cast.shared_names:
        return None
    histories: Histories = {}
    for (home, peer), link in links.items():
        if link.listed:
            known = _from_session(beginning, home, peer, link.messages)
            if not is_data(link.messages[len(known) :]):
                return None
            histories[home.name, peer.name] = known + copied(link.messages[len(known) :])
        if link.speaker is not None:
            histories[home.name, _SPEAKER] = [{"name": link.speaker.name}]
    try:
        return histories | {(name, _SETTINGS): [data] for name, data in cast.stored(changes).items()}
    except NotData:
        return None


def _from_session(beginning: Source, home: Home, peer: Any, messages: list[Message] | None = None) -> list[Message]:
    """The session's own messages, which need no checking, copying or storing. Empty unless `messages` begin so."""
    stored = beginning.stored(home, peer) if isinstance(beginning, Private) else []
    return stored if messages is None or messages[: len(stored)] == stored else []


def unpacked(entry: Entry, histories: Histories) -> tuple[Changes, list[Changed]]:
    if not histories:
        return {}, []
    cast = Cast(entry)
    links: Changes = {}
    settings = {}
    for (holder, peer), messages in histories.items():
        if peer == _SETTINGS:
            settings[holder] = messages[0]
        elif peer == _SYSTEM:
            settings[holder] = {"system_message": messages}
        elif peer != _SPEAKER:
            is_known = holder in cast.homes and peer in cast.agents
            pair = (cast.homes[holder], cast.agents[peer]) if is_known else (Name(holder), Name(peer))
            links[pair] = link = Link(messages, listed=True)
            if not peer and (holder, _SPEAKER) in histories:
                link.speaker = cast.agents.get(histories[holder, _SPEAKER][0]["name"])
    return links, cast.restored(settings)


UNSTORED = "unstored"
"""The key in a done effect's `inner` that names a setting which it changed, and which no store can hold."""


class Pinned:
    """The agents' own memory, recorded as a chat first reads it. It is gone, or has grown, when the run resumes."""

    __slots__ = ("_behind", "_journal", "_known", "_run")

    def __init__(self, behind: Source, run: Run, journal: Journal) -> None:
        self._behind, self._run, self._journal = behind, run, journal
        self._known: dict[Pair, Link | None] = {}

    def find(self, home: Home, peer: Any) -> Link | None:
        if (home, peer) not in self._known:
            self._known[home, peer] = self._pinned(home, peer)
        return self._known[home, peer]

    def peers(self, home: Home) -> Iterable[Any]:
        return self._behind.peers(home)

    def _pinned(self, home: Home, peer: Any) -> Link | None:
        link = self._behind.find(home, peer)
        recorded = earlier_note(self._journal, home.name, peer.name)
        if recorded is not None:
            if recorded.value is None:
                return None
            messages, listed, auto_replies, replies_at_receive, *follows_session = recorded.value
            if follows_session:
                messages = _from_session(self._run.beginning, home, peer) + messages
            return Link(messages, listed, auto_replies, replies_at_receive, link and link.speaker)
        value: list[Any] | None = None
        if link is not None:
            known = len(_from_session(self._run.beginning, home, peer, link.messages))
            value = [copied(link.messages[known:]), link.listed, link.auto_replies, link.replies_at_receive]
            if known:
                value.append(True)
        self._run.post(note(self._journal, home.name, value, peer.name))
        return link and link.snapshot(list(link.messages), link.borrowed)


def pinned_opening(context: ChatContext, message: Any) -> Any:
    """Under a `Runtime`, a chat goes on from the message that it began with, even if a deploy has edited that."""
    journal = context.chat.journal
    recorded = earlier_note(journal, "opening", context.lane.path)
    if recorded is not None and journal.outlives_prompts and journal.has_effects:
        return copied(recorded.value)
    if is_data(message) and not journal.is_final and (recorded is None or recorded.value != message):
        context.chat.run.post(note(journal, "opening", copied(message), context.lane.path))
    return message


class Traces:
    """Made before a user's tool or step runs, to find what it changes on agents."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._memory = chat, chat.memory
        self._settings = {} if chat.entry is None else chat.settings.mark()
        self._touched: Touched = {}
        self._handoffs = _handoffs_around(chat)
        self._before = {
            pair: [*link.messages[: link.borrowed], *map(dict, link.messages[link.borrowed :])]
            for pair, link in self._memory.own.items()
        }

    def watching(self) -> AbstractContextManager[None]:
        return self._chat.settings.watching(self._touched) if self._chat.entry is None else nullcontext()

    def left(self) -> dict[str, Any]:
        """The parts of the effect's record that `restore` reads."""
        parts: dict[str, Any] = {"transcripts": self._edits()}
        chat = self._chat
        found = chat.settings.changes_to(self._touched) if chat.entry is None else chat.settings.changes(self._settings)
        if changes := [changed for changed in found if changed[0] is not STATE]:
            cast = Cast(chat.entry)
            if chat.entry is None:
                cast.shared_names = chat.settings.shared_names()
            try:
                parts["settings"] = cast.stored(changes)
            except NotData as error:
                parts[UNSTORED] = str(error)
                chat.run.stays_in_memory = True
        if self._handoffs and not is_same(self._handoffs, _handoffs_around(chat)):
            parts[UNSTORED] = "handoffs"
            chat.run.stays_in_memory = True
        return parts

    def _edits(self) -> list[Any]:
        edits = []
        for (home, peer), link in list(self._memory.own.items()):
            before = self._before.get((home, peer), [])
            if link.messages != before:
                only_adds = link.messages[: len(before)] == before
                kept = len(before) if only_adds else 0
                edits.append([home.name, peer.name, kept, copied(link.messages[kept:]), only_adds])
                if isinstance(self._memory, TurnMemory):
                    edits[-1].append(self._memory.inherited((home, peer)))
        return edits


def _handoffs_around(chat: Chat) -> list[Any]:
    """Each swarm that the chat is in keeps its own copy of its agents' handoffs, apart from their settings."""
    handoffs = [] if chat.parent is None else _handoffs_around(chat.parent)
    if read := getattr(chat.entry and chat.entry.recipient, "_handoffs_in", None):
        handoffs += read(chat)
    return handoffs


def restore(chat: Chat, inner: dict[str, Any]) -> None:
    for holder, peer, kept, messages, only_adds, *inherited in inner.get("transcripts", ()):
        link = chat.memory.named(holder, peer)
        transcript = link.messages
        # A tool that ran beside this one and ended later has restored these, and its own after them.
        if not (only_adds and transcript[kept : kept + len(messages)] == messages):
            transcript[kept:] = copied(messages)
        if inherited and isinstance(chat.memory, TurnMemory):
            chat.memory.inherit(link, *inherited)
    if "state" in inner:
        restore_state(chat, inner["state"])
    # Store format 1 kept only the system message.
    system = inner.get("system", {})
    settings = {name: {"system_message": [{"content": text, "role": "system"}]} for name, text in system.items()}
    settings |= inner.get("settings", {})
    if settings:
        chat.settings.apply(Cast(chat.entry).restored(settings))
