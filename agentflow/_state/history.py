"""Where transcripts live. A chat works on its own copies, which others see only once it has ended.

A lookup goes through the chat, its parents, the run's finished predecessors, and last what the run began with.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from .._queue.graph import Graph
from .._values.messages import Message, copied
from .._values.records import SESSION_STATE, Histories
from .settings import Settings, apply_patch

_clock = itertools.count(1)
_publishing = threading.Lock()


class _Nobody:
    name = ""

    def __deepcopy__(self, memo: dict[int, Any]) -> _Nobody:
        return self


NOBODY = _Nobody()
"""The peer of what belongs to no conversation: a group's own messages, or a reply with no sender."""


@dataclass(slots=True)
class Link:
    """What an agent remembers of one peer."""

    messages: list[Message] = field(default_factory=list)
    listed: bool = False
    """It shows in `chat_messages`. One that only holds a counter does not."""
    auto_replies: int = 0
    replies_at_receive: bool = False
    speaker: Any = None
    """A group's last speaker."""
    published_at: int = 0
    left_by: tuple[str | None, Message] | None = None
    """The id of the run that last published it, and the last message of that run."""
    borrowed: int = field(default=0, compare=False)
    """So many of its first messages are the session's own dicts. They are copied only if the user's code gets them."""

    def is_of_another_run(self, run_id: str) -> bool:
        """Messages that the program put in place of that run's are its own."""
        if self.left_by is None or self.left_by[0] == run_id:
            return False
        return any(message is self.left_by[1] for message in self.messages)

    def snapshot(self, messages: list[Message], borrowed: int = 0) -> Link:
        return Link(messages, self.listed, self.auto_replies, self.replies_at_receive, self.speaker, borrowed=borrowed)

    def stop_borrowing(self) -> None:
        self.messages[: self.borrowed] = copied(self.messages[: self.borrowed])
        self.borrowed = 0

    def take(self, other: Link, messages: list[Message]) -> None:
        """Become like `other`, in place, since callers hold on to the list."""
        self.messages[:], self.borrowed = messages, other.borrowed
        self.listed, self.auto_replies = other.listed, other.auto_replies
        self.replies_at_receive, self.speaker = other.replies_at_receive, other.speaker


class Home:
    """An agent's or a group's memory outside any chat: its constructor's history, and its latest chats."""

    __slots__ = ("_kept_alive", "_links", "initial", "name", "settings")

    def __init__(self) -> None:
        self.name = ""
        self.settings = Settings()
        self.initial: dict[Any, list[Message]] | None = None
        self._links: WeakKeyDictionary[Any, Link] | None = None
        self._kept_alive: list[Any] | None = None

    def start(self, name: str, history: Mapping[Any, list[Message]] | None = None) -> None:
        self.name = name
        if history:
            self.initial = {peer: copied(list(messages)) for peer, messages in history.items()}
            self.links.update({peer: Link(messages, listed=True) for peer, messages in history.items()})

    @property
    def links(self) -> WeakKeyDictionary[Any, Link]:
        """Weak, so that a server's shared agent does not keep every visitor's chat alive."""
        if self._links is None:
            self._links = WeakKeyDictionary()
        return self._links

    def keep_alive(self, peers: list[Any]) -> None:
        self._kept_alive = peers


STATE = Home()
"""Stands in for an agent whose settings hold a chat's `state`, so that the state goes where changes to agents go."""
STATE.name = SESSION_STATE[1]


class Name(NamedTuple):
    """Stands for an agent that a replay knows only by name, since it did not run the tool that holds it."""

    name: str


Pair = tuple[Any, Any]
"""A `Home` and a peer, or two `Name`s."""
Changes = dict[Pair, Link]


def _found_in(changes: Changes, home: Home, peer: Any) -> Link | None:
    return changes.get((home, peer)) or changes.get((Name(home.name), Name(peer.name)))


class Source(Protocol):
    def find(self, home: Home, peer: Any) -> Link | None:
        """For reading only."""

    def peers(self, home: Home) -> Iterable[Any]: ...


class Outside:
    """The agents' own memory, as code outside any chat sees it. With `as_of`, as it was at that time.

    A run that has a `run_id` sees nothing that another run left there.
    """

    def __init__(self, as_of: int | None = None, run_id: str | None = None) -> None:
        self._as_of, self._run_id = as_of, run_id

    @classmethod
    def now(cls, run_id: str | None = None) -> Outside:
        return cls(next(_clock), run_id)

    def find(self, home: Home, peer: Any) -> Link | None:
        link = home.links.get(peer)
        if link is None or (self._as_of is not None and link.published_at > self._as_of):
            return None
        return None if self._run_id is not None and link.is_of_another_run(self._run_id) else link

    def peers(self, home: Home) -> Iterable[Any]:
        with _publishing:
            return list(home.links)

    def link(self, home: Home, peer: Any) -> Link:
        with _publishing:
            return home.links.setdefault(peer, Link())

    def emptied(self, home: Home, peer: Any) -> Link:
        link = self.link(home, peer)
        link.messages.clear()
        return link


OUTSIDE = Outside()


class Private:
    """What a tenant's run begins with: its session, or else the constructor's history."""

    def __init__(self, session: Histories) -> None:
        self._session = session

    def stored(self, home: Home, peer: Any) -> list[Message]:
        return self._session.get((home.name, peer.name), [])

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for patch in self._session.get(SESSION_STATE, ()):
            apply_patch(state, patch)
        return state

    def find(self, home: Home, peer: Any) -> Link | None:
        if (stored := self._session.get((home.name, peer.name))) is not None:
            return Link(stored, listed=True, borrowed=len(stored))
        messages = (home.initial or {}).get(peer)
        return None if messages is None else Link(messages, listed=True)

    def peers(self, home: Home) -> Iterable[Any]:
        return home.initial or ()


class Finished:
    """What the ended chats of one queue left behind. It keeps little, since full garbage collections walk it all."""

    def __init__(self, graph: Graph, *, will_merge: bool) -> None:
        """Unless `merged` will be called, only chats with dependants are kept apart."""
        self.graph, self._will_merge = graph, will_merge
        self.latest: Changes = {}
        """Those that ended later win."""
        self.by_chat: dict[int, Changes] = {}
        self._pairs: dict[Pair, Pair] = {}
        self.peers_of: dict[Home | Name, dict[Any, None]] = {}

    def add(self, chat: int, changes: Changes) -> None:
        self.latest |= changes
        if self._will_merge or self.graph.dependants[chat]:
            self.by_chat[chat] = {self._pairs.setdefault(pair, pair): link for pair, link in changes.items()}
        for home, peer in changes:
            self.peers_of.setdefault(home, {})[peer] = None

    def merged(self, chats: Iterable[int]) -> Changes:
        """Later chats win."""
        return {pair: link for chat in chats for pair, link in self.by_chat.get(chat, {}).items()}


class Predecessors:
    """What one chat of a queue may see: the chats that it waited for, and never those that ran beside it."""

    def __init__(self, finished: Finished, chat: int, behind: Source) -> None:
        self._finished, self._chat, self._behind = finished, chat, behind

    def find(self, home: Home, peer: Any) -> Link | None:
        return self.find_in_queue(home, peer) or self._behind.find(home, peer)

    def find_in_queue(self, home: Home, peer: Any) -> Link | None:
        peers_of = self._finished.peers_of
        if peer in peers_of.get(home, ()) or Name(home.name) in peers_of:
            for ancestor in self._finished.graph.ancestors(self._chat):
                if link := _found_in(self._finished.by_chat.get(ancestor, {}), home, peer):
                    return link
        return None

    def peers(self, home: Home) -> Iterable[Any]:
        return [*self._behind.peers(home), *self._finished.peers_of.get(home, ())]


class Memory:
    """One chat's links. Each is copied from behind when it is first touched."""

    __slots__ = ("_behind", "_origins", "own")

    def __init__(self, behind: Source) -> None:
        self._behind = behind
        self.own: Changes = {}
        self._origins: Changes = {}

    def find(self, home: Home, peer: Any) -> Link | None:
        return _found_in(self.own, home, peer) or self._behind.find(home, peer)

    def peers(self, home: Home) -> Iterable[Any]:
        return dict.fromkeys([*self._behind.peers(home), *(peer for owner, peer in list(self.own) if owner is home)])

    def has_from_this_run(self, home: Home, peer: Any) -> bool:
        """Whether this chat, its parents or the chats that they waited for have had this conversation."""
        source: Source = self
        while isinstance(source, Memory | Predecessors):
            if isinstance(source, Memory) and _found_in(source.own, home, peer):
                return True
            if isinstance(source, Predecessors) and source.find_in_queue(home, peer):
                return True
            source = source._behind
        return False

    def link(self, home: Home, peer: Any) -> Link:
        link = self.own.get((home, peer))
        if link is None:
            source = self.find(home, peer) or Link()
            self._origins[home, peer] = origin = source.snapshot(list(source.messages))
            messages = origin.messages[: source.borrowed] + copied(origin.messages[source.borrowed :])
            self.own[home, peer] = link = origin.snapshot(messages, source.borrowed)
        return link

    def stop_borrowing(self, pair: Pair) -> None:
        self.own[pair].stop_borrowing()

    def emptied(self, home: Home, peer: Any) -> Link:
        self._origins.pop((home, peer), None)
        link = self.own.setdefault((home, peer), Link())
        link.messages.clear()
        link.borrowed = 0
        return link

    def named(self, holder: str, peer: str) -> Link:
        """The latest link between agents of these names, or one that the first such pair will start from."""
        known = [link for (home, other), link in self.own.items() if (home.name, other.name) == (holder, peer)]
        link = known[-1] if known else self.own.setdefault((Name(holder), Name(peer)), Link())
        link.listed = True
        return link

    def changes(self) -> Changes:
        return {pair: link for pair, link in self.own.items() if link != self._origins.get(pair)}

    def absorb(self, changes: Changes) -> None:
        for (home, peer), link in changes.items():
            known = self.own.get((home, peer))
            may_be_held = known is not None and not known.borrowed
            own = self.emptied(home, peer)
            own.take(link, link.messages)
            if may_be_held:  # The user's code may have this very list.
                own.stop_borrowing()

    def appended_to(self, source: Source) -> Changes:
        """Its changes, in which its new messages now follow what others have appended there meanwhile."""
        changes = self.changes()
        for pair, link in changes.items():
            origin = self._origins.get(pair)
            # A pair of `Name`s has no origin, and no source knows it.
            latest = origin and source.find(*pair)
            if not (origin and latest) or latest.messages == origin.messages:
                continue
            if link.messages[: len(origin.messages)] == origin.messages:
                link.messages[: len(origin.messages)] = latest.messages
                link.borrowed = latest.borrowed
        return changes

    def publish_appended(self) -> None:
        """For a call that was no chat of its own."""
        publish(self.appended_to(OUTSIDE))


def publish(changes: Changes, *, run_id: str | None = None, is_run: bool = False, is_old: bool = False) -> None:
    """Show these links on their agents. Those of an old run that was read back hide no chat of this process."""
    peers: dict[Home, list[Any]] = {}
    with _publishing:
        now = next(_clock)
        for (home, peer), link in changes.items():
            if isinstance(home, Name):
                continue
            shown = home.links.setdefault(peer, Link())
            if is_old and shown.published_at:
                continue
            shown.take(link, link.messages)
            shown.stop_borrowing()
            shown.published_at = now
            if is_run:
                shown.left_by = (run_id, shown.messages[-1]) if shown.messages else None
            if link.listed:
                peers.setdefault(home, []).append(peer)
    for home, latest in peers.items():
        home.keep_alive(latest)
