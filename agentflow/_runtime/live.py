"""What only this process knows of the runs that are at work in it: their tokens, and their outcomes as objects."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio

from .._concurrency.bridge import wake
from .._values.errors import ConfigError
from .._values.events import BaseEvent, Event, Token
from .._values.results import ChatId, ChatResult

MOST_UNREAD = 4096
"""A reader that is further behind loses those tokens, and gets the other events from the store."""
BATCH = 128

Key = tuple[str, str | None]
"""A run's id and scope."""
Outcome = dict[ChatId, ChatResult] | Exception


class Reached(NamedTuple):
    """Tells a reader that the store has events up to here."""

    seq: int


_to_ring: dict[asyncio.AbstractEventLoop, list[Listener]] = {}
_ringing = threading.Lock()


def _ring_all(loop: asyncio.AbstractEventLoop) -> None:
    with _ringing:
        listeners = _to_ring.pop(loop)
    for listener in listeners:
        listener.ring()


class Listener:
    """A task that waits for an attempt to begin or end. With `after`, it reads events too."""

    def __init__(self, after: int | None) -> None:
        self.after = after
        self.unread: deque[BaseEvent | Reached] = deque()
        self.cut_calls: set[str] = set()
        """Calls that it lost tokens of. It gets no more of theirs, so that no text has a hole."""
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._is_woken = False
        self._bell: asyncio.Future[None] | None = None
        self._scope: anyio.CancelScope | None = None

    def rearm(self) -> None:
        """Call this before looking, so that a wake between the look and the wait is not lost."""
        self._is_woken = False

    def wake(self) -> None:
        if self._is_woken:
            return
        self._is_woken = True
        if threading.get_ident() == self._thread:
            self.ring()
            return
        # One commit wakes many listeners, and each call to a loop from another thread is a system call.
        with _ringing:
            due = _to_ring.setdefault(self._loop, [])
            due.append(self)
            is_first = len(due) == 1
        if is_first:
            try:
                self._loop.call_soon_threadsafe(_ring_all, self._loop)
            except RuntimeError:  # the loop is gone
                del _to_ring[self._loop]

    def ring(self) -> None:
        if self._bell is not None:
            wake(self._bell)
        if self._scope is not None:
            self._scope.cancel()

    async def woken(self) -> None:
        if not self._is_woken:
            self._bell = self._loop.create_future()
            await self._bell

    @contextmanager
    def until_woken(self) -> Iterator[None]:
        try:
            with anyio.CancelScope() as self._scope:
                if self._is_woken:
                    self._scope.cancel()
                yield
        finally:
            self._scope = None


class Channel:
    """One run, for as long as an attempt, a handle or a listener refers to it. `put` works on any thread."""

    __slots__ = ("__weakref__", "_listeners", "_lock", "_replies", "is_live", "outcome", "seq")

    def __init__(self) -> None:
        self.is_live = False
        self.seq = 0
        """Of the latest stored event that came through here."""
        self.outcome: tuple[BaseEvent, Outcome] | None = None
        """Of the latest attempt in this process, with its `run_ended`."""
        self._lock = threading.Lock()
        self._listeners: list[Listener] = []
        self._replies: dict[str, tuple[Token, list[str]]] = {}
        """The first token and the text so far of each call in flight, for a reader that comes in the middle."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Meanwhile, every event of the run is `put` here."""
        self.is_live = True
        self.wake_all()
        try:
            yield
        finally:
            with self._lock:
                self.is_live, self._replies = False, {}
            self.wake_all()

    def wake_all(self) -> None:
        for listener in self._listeners.copy():
            listener.wake()

    def put(self, event: BaseEvent) -> None:
        with self._lock:
            self._note(event)
            for listener in self._listeners:
                if listener.after is not None:
                    if len(listener.unread) >= MOST_UNREAD:
                        listener.cut_calls = set(self._replies)
                        listener.unread.clear()
                    listener.unread.append(event)
                    listener.wake()

    def _note(self, event: BaseEvent) -> None:
        if type(event) is Token:
            if event.call_id not in self._replies:
                self._replies[event.call_id] = (event, [])
            self._replies[event.call_id][1].append(event.text)
            return
        self.seq = event.seq
        if event.type in ("cost", "retry"):
            self._replies.pop(event.call_id, None)  # type: ignore[attr-defined]
        elif event.type == "chat_ended":
            self._replies = {call: reply for call, reply in self._replies.items() if reply[0].chat_id != event.chat_id}

    def take(self, listener: Listener, after: int) -> tuple[list[Event], int]:
        """The events that follow `after` without a gap, and the length of the gap that comes next, if one does."""
        batch: list[Any] = []
        with self._lock:
            while listener.unread and len(batch) < BATCH:
                item = listener.unread[0]
                is_stored = type(item) not in (Token, Reached)
                if (missed := item.seq - is_stored - after) > 0:
                    return batch, missed
                listener.unread.popleft()
                if is_stored and item.seq > after:
                    after = item.seq
                    batch.append(item)
                elif type(item) is Token and item.seq == after and item.call_id not in listener.cut_calls:
                    batch.append(item)
        return batch, 0

    @contextmanager
    def listening(self, after: int | None = None) -> Iterator[Listener]:
        listener = Listener(after)
        with self._lock:
            if after is not None and self.is_live:
                listener.unread += (Reached(self.seq), *self._tokens_so_far(after))
            self._listeners = [*self._listeners, listener]
        try:
            yield listener
        finally:
            with self._lock:
                self._listeners = [other for other in self._listeners if other is not listener]

    def _tokens_so_far(self, after: int) -> Iterator[Token]:
        """Not those of a call that began before the cursor: a reader that reconnects may have them."""
        for first, texts in self._replies.values():
            if first.seq > after:
                yield first.model_copy(update={"seq": self.seq, "text": "".join(texts)})


class Channels:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._by_run: WeakValueDictionary[Key, Channel] = WeakValueDictionary()

    @property
    def is_open(self) -> bool:
        return self._loop is not None

    @property
    def is_open_here(self) -> bool:
        return self._loop is asyncio.get_running_loop()

    def require_open_here(self) -> None:
        if not self.is_open:
            raise ConfigError(
                "This Runtime is not open. Use `async with runtime:`, "
                "or FastAPI(lifespan=agentflow.fastapi.lifespan(runtime))."
            )
        if not self.is_open_here:
            raise ConfigError("This Runtime is open on another event loop. Start, cancel and resume its runs there.")

    def of(self, run_id: str, scope: str | None) -> Channel:
        return self._by_run.get((run_id, scope)) or self._by_run.setdefault((run_id, scope), Channel())

    @contextmanager
    def opened(self) -> Iterator[None]:
        self._loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            self._loop = None
            for channel in list(self._by_run.values()):
                channel.wake_all()
