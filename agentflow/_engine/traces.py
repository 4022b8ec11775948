"""What a replay cannot work out again: what agents remembered before the run, and what tools made them remember."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

from .._values.messages import copied
from .._values.records import Effect
from .journal import HISTORY, Journal, digest
from .memory import Home, Link, Pair, Source
from .place import Chat
from .run import Run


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
        link, chat_id = self._behind.find(home, peer), self._journal.chat_id
        key = digest([chat_id, HISTORY, home.name, peer.name])
        if (recorded := self._journal.recorded(key)) is not None:
            return None if recorded.value is None else replace(Link(*recorded.value), speaker=link and link.speaker)
        value = link and [copied(link.messages), link.listed, link.auto_replies, link.replies_at_receive]
        self._run.post(Effect(chat_id, key, "", None, HISTORY, home.name, {}, "done", None, value))
        return link and link.snapshot(list(link.messages))


class Traces:
    """Made before a user's tool or step runs, to find the transcripts that it changes."""

    def __init__(self, chat: Chat) -> None:
        self._memory = chat.memory
        self._before = {pair: list(map(dict, link.messages)) for pair, link in self._memory.own.items()}

    def left(self) -> list[Any]:
        edits = []
        for (home, peer), link in list(self._memory.own.items()):
            before = self._before.get((home, peer), [])
            if link.messages != before:
                only_adds = link.messages[: len(before)] == before
                kept = len(before) if only_adds else 0
                edits.append([home.name, peer.name, kept, copied(link.messages[kept:]), only_adds])
        return edits


def restore(chat: Chat, inner: dict[str, Any]) -> None:
    for holder, peer, kept, messages, only_adds in inner.get("transcripts", ()):
        transcript = chat.memory.named(holder, peer).messages
        # A tool that ran beside this one and ended later has restored these, and its own after them.
        if not (only_adds and transcript[kept : kept + len(messages)] == messages):
            transcript[kept:] = copied(messages)
    for name, content in inner.get("system", {}).items():
        sides = (chat.entry.sender, chat.entry.recipient) if chat.entry else ()
        if agent := next((agent for agent in chain(sides, chat.run.cast()) if agent.name == name), None):
            agent._live_settings.system_message[0]["content"] = copied(content)
