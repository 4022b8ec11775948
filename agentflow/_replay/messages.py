"""Keeping a chat's logged messages equal to its current history, over any number of attempts.

A message is known by its position: its lane, and its turn in that lane. A replay that sends the same message at the
same position logs nothing. Once a chat goes another way, the logged messages that it has not come to are replaced.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable

from .._values.events import BaseEvent, MessageSent, MessagesReplaced
from .._values.records import RecordedChat


class LoggedMessages:
    """`gist` says what two equal messages have in common. Lanes go by their paths."""

    def __init__(self, recorded: RecordedChat, gist: Callable[[MessageSent], str], *, is_rerun: bool) -> None:
        self.side_by_side: set[str] = set()
        """The paths of nested queues whose chats do not wait for each other."""
        self.is_changed = False
        """The events that are due replace logged messages."""
        self._gist, self._is_rerun = gist, is_rerun
        self._due: list[BaseEvent] = []
        self._ahead: dict[str, MessageSent] = {}
        """The current messages that this attempt has not come to, by position."""
        self._unplaced: list[tuple[str, MessageSent]] = []
        """The same for messages of store format 1, which have no position. Each is with its gist."""
        self._has_opened = False
        self._inside: dict[str, dict[str, MessageSent]] = defaultdict(dict)
        """The latest message at each position, under each part of its lane's path."""
        self._replaced = set(recorded.replaced)
        for event in recorded.messages:
            for part in event.position.split("/")[1:-1]:
                self._inside[part].pop(event.position, None)
                self._inside[part][event.position] = event
            if event.seq in self._replaced:
                continue
            if event.position:
                self._ahead[event.position] = event
            else:
                self._unplaced.append((gist(event), event))

    def has(self, event: MessageSent, *, is_main: bool) -> bool:
        """Whether the log holds this message already."""
        logged = self._ahead.get(event.position)
        if logged is None:
            return bool(self._unplaced) and self._has_unplaced(event, is_main)
        if self._gist(logged) != self._gist(event):
            return False
        del self._ahead[event.position]
        return True

    def _has_unplaced(self, event: MessageSent, is_main: bool) -> bool:
        gist, is_opening = self._gist(event), is_main and not self._has_opened
        self._has_opened |= is_main
        index = next((index for index, (other, _) in enumerate(self._unplaced) if other == gist), None)
        if index is None or (is_opening and self._is_rerun and any(not e.depth for _, e in self._unplaced[:index])):
            return False
        # What the main lane has passed over was sent by tools, which a replay does not run.
        del self._unplaced[0 if is_main else index : index + 1]
        return True

    def add(self, event: MessageSent) -> None:
        self.go_beyond(_lane_of(event.position))
        self._due.append(event)

    def replay(self, key: str) -> None:
        """The effect with this key is replayed, so the messages that were sent inside it stand."""
        inside = self._inside.pop(key, {})
        for position in inside:
            self._ahead.pop(position, None)
        if all(event.seq in self._replaced for event in inside.values()):
            self._due += [event.model_copy(update={"seq": 0, "time": time.time()}) for event in inside.values()]

    def go_beyond(self, lane: str) -> None:
        """The lane does something new. If the log goes on from here, the chat has changed."""
        if (self._is_rerun and self._unplaced) or any(_in_line(lane, _lane_of(other)) for other in self._ahead):
            self._replace([position for position in self._ahead if not self._is_beside(lane, position)])

    def end(self) -> None:
        """The chat has ended, and will come to no more messages."""
        self._replace(list(self._ahead))

    def take_due(self) -> list[BaseEvent]:
        due, self._due, self.is_changed = self._due, [], False
        return due

    def _replace(self, positions: list[str]) -> None:
        events = [self._ahead.pop(position) for position in positions]
        if self._is_rerun:
            events += [event for _, event in self._unplaced]
            self._unplaced.clear()
        if events:
            seqs = sorted(event.seq for event in events)
            self._replaced.update(seqs)
            self._due.append(MessagesReplaced(chat_id=events[0].chat_id, seqs=seqs))
            self.is_changed = True

    def _is_beside(self, lane: str, position: str) -> bool:
        own, other = lane.split("/"), position.split("/")
        shared = next((index for index, parts in enumerate(zip(own, other, strict=False)) if len(set(parts)) > 1), 0)
        return "/".join(own[:shared]) in self.side_by_side


def _lane_of(position: str) -> str:
    """A message that a user's own task sent, whose position has a `~`, is a lane of its own."""
    lane, _, turn = position.rpartition("/")
    return position if "~" in turn else lane


def _in_line(lane: str, other: str) -> bool:
    """Whether one lane is the other or waits for it, so that their messages have a fixed order."""
    outer, inner = sorted((f"{lane}/", f"{other}/"), key=len)
    return inner.startswith(outer) and "~" not in inner[len(outer) :]
