"""How the processes of one store tell each other that something has changed, so that they need not keep asking.

A notice may be lost, and a pooler may pass on none at all. So whoever relies on them also looks once in a while.
"""

from __future__ import annotations

import json
import logging
import selectors
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

from .._concurrency import bridge

SLOW_POLL_SECONDS = 1.0
GATHER_SECONDS, UNHURRIED_SECONDS = 0.005, 0.05
"""Between two sendings: if one of the notices is urgent, and if none is."""
MOST_UNSENT = 20_000
"""While the server does not answer, further notices are dropped."""
PAYLOAD_BYTES = 7900
"""NOTIFY takes fewer than 8,000."""

Notice = list[Any]
Hearer = Callable[[list[Notice]], None]
Parcel = tuple[str, str]
"""A topic, and some of its notices as JSON."""

logger = logging.getLogger("agentflow")


class Line(Protocol):
    """How one kind of database carries notices. It raises `OSError` when it breaks, and is then opened anew."""

    def fileno(self) -> int:
        """It is readable when there may be something to receive."""

    def listen(self, topics: Collection[str]) -> None:
        """Listen to these topics only. It is called about once a second at least."""

    def send(self, parcels: Sequence[Parcel]) -> None: ...

    def receive(self) -> list[Parcel]:
        """It does not wait."""


class Notices:
    """What waits to be sent, and who listens. A thread carries the notices, and starts at the first use.

    A topic's name has at most 24 letters and digits. Each notice, as JSON, fits in `PAYLOAD_BYTES`.
    """

    def __init__(self, open_line: Callable[[], AbstractContextManager[Line]]) -> None:
        self.hearers: dict[str, list[Hearer]] = {}
        """It is replaced and never changed, so that the thread can read it without the lock."""
        self._open_line = open_line
        self._is_closing = False
        self._clapper: socket.socket | None = None
        """A byte to it wakes the thread."""
        self._lock = threading.Lock()
        self._unsent: list[tuple[str, Notice]] = []
        self._gather_seconds = UNHURRIED_SECONDS
        self._thread = threading.Thread(target=self._carry, name="agentflow-store-notices", daemon=True)

    def send(self, topic: str, notice: Notice, *, is_urgent: bool = True) -> None:
        """One process's notices on one topic arrive in order, also at that process itself."""
        with self._lock:
            if len(self._unsent) < MOST_UNSENT:
                self._unsent.append((topic, notice))
            if is_urgent and self._gather_seconds > GATHER_SECONDS:
                self._gather_seconds = GATHER_SECONDS
                self._wake()
            elif len(self._unsent) == 1:
                self._wake()

    def listen(self, topic: str, hearer: Hearer) -> None:
        """`hearer` is called on the carrying thread, and must be quick. An empty list says that some may be lost."""
        with self._lock:
            if hearer not in self.hearers.get(topic, ()):
                self.hearers = self.hearers | {topic: [*self.hearers.get(topic, ()), hearer]}
                self._wake()

    def forget(self, hearer: Hearer) -> None:
        with self._lock:
            kept = {topic: [other for other in all if other != hearer] for topic, all in self.hearers.items()}
            self.hearers = {topic: hearers for topic, hearers in kept.items() if hearers}

    def _wake(self) -> None:
        if self._thread.ident is None and not self._is_closing:
            self._thread.start()
        if self._clapper is not None:
            with suppress(OSError):  # It is ringing already, or closed.
                self._clapper.send(b"!")

    def _carry(self) -> None:
        bell, clapper = socket.socketpair()
        with bell, clapper:
            clapper.setblocking(False)
            bell.settimeout(SLOW_POLL_SECONDS)
            self._clapper = clapper
            while self._unsent or not self._is_closing:
                try:
                    with self._open_line() as line, selectors.DefaultSelector() as selector:
                        selector.register(bell, selectors.EVENT_READ)
                        selector.register(line.fileno(), selectors.EVENT_READ)
                        self._carry_on(line, selector, bell)
                except OSError:
                    self.take()  # The slow poll makes up for these.
                    if not self._is_closing:
                        with suppress(TimeoutError):
                            bell.recv(4096)
                            time.sleep(0 if self._is_closing else 0.1)

    def _carry_on(self, line: Line, selector: selectors.BaseSelector, bell: socket.socket) -> None:
        topics: set[str] = set()
        sent_at = 0.0
        while self._unsent or not self._is_closing:
            before, topics = topics, set(self.hearers)
            line.listen(topics)
            for topic in topics - before:
                self.deliver(topic, "[]")
            if self._unsent and (self._is_closing or time.monotonic() >= sent_at + self._gather_seconds):
                line.send(self.take())
                sent_at = time.monotonic()
            for topic, payload in line.receive():
                self.deliver(topic, payload)
            if not self._is_closing:
                pause = sent_at + self._gather_seconds - time.monotonic()
                ready = selector.select(pause if self._unsent else SLOW_POLL_SECONDS)
                if any(key.fileobj is bell for key, _ in ready):
                    bell.recv(4096)

    def take(self) -> list[Parcel]:
        """All that waits."""
        with self._lock:
            unsent, self._unsent, self._gather_seconds = self._unsent, [], UNHURRIED_SECONDS
        by_topic = defaultdict(list)
        for topic, notice in unsent:
            by_topic[topic].append(json.dumps(notice, separators=(",", ":")))
        return [(topic, payload) for topic, parts in by_topic.items() for payload in _packed(parts)]

    def deliver(self, topic: str, payload: str) -> None:
        try:
            notices = json.loads(payload)
            for hearer in self.hearers.get(topic, ()):
                hearer(notices)
        except Exception:
            logger.exception("A notice from another process of the store could not be read.")

    async def close(self) -> None:
        """Waits for a moment, so that the last notices go out."""
        with self._lock:
            self._is_closing = True
            self._wake()
        if self._thread.ident is not None:
            await bridge.in_thread(lambda: self._thread.join(SLOW_POLL_SECONDS))


def _packed(parts: list[str]) -> Iterator[str]:
    start = size = 0
    for end, part in enumerate(parts):
        if size + len(part) > PAYLOAD_BYTES and end > start:
            yield f"[{','.join(parts[start:end])}]"
            start, size = end, 0
        size += len(part) + 1
    yield f"[{','.join(parts[start:])}]"


class Changes:
    """Counts the commits, of any process, that may have started, answered, stopped or released a run."""

    def __init__(self, *, are_announced: bool) -> None:
        self.are_announced = are_announced
        self.count = 0


class Watch:
    """Tells a loop that keeps asking the store when that is worth it. Without notices, it always is."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._seen = -1
        self._due_at = 0.0

    def is_due(self) -> bool:
        count, now = self._changes.count, time.monotonic()
        if self._changes.are_announced and count == self._seen and now < self._due_at:
            return False
        self._seen, self._due_at = count, now + SLOW_POLL_SECONDS
        return True
