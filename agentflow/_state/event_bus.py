"""Where a run's events go: to the console and tracers at once, and to `on_event` and hosts once they are stored."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakMethod

from .._concurrency.bridge import before_each_callback, block, call_errand, is_async
from .._console import Console
from .._values.events import BaseEvent, own_copy, taken_apart
from .._values.records import Record, RunLog

BACKLOG = 2000
"""With this many events unread, the chats wait for `on_event`."""

logger = logging.getLogger("agentflow")

Listener = Callable[[BaseEvent], None]

observers: list[Callable[[object, BaseEvent], None]] = []
"""Watchers of every run in the process, such as a tracer. Each gets the run, and the event as it happens.

They are quick and never raise. They see no tokens, and nothing that is replayed.
"""


class CallEnded(BaseEvent):
    """For observers alone: a model call is over, with its retries."""

    type: str = "call_ended"
    call_id: str
    agent: str
    seconds: float
    attempt: Any
    """The last `Attempt`. None if nothing was sent, as for a cached reply."""
    client: Any
    request: Any
    outcome: Any
    """The `ModelReply`, or the exception."""


class ToolCutOff(BaseEvent):
    """For observers alone: a tool that started will send no `ToolEnded`."""

    type: str = "tool_cut_off"
    call_id: str
    error: Any


class EventBus:
    """The part of a run that records are posted to. Subscribers hear its events in order, from whichever thread."""

    def __init__(self, run_id: str, console: Console) -> None:
        self.id = run_id
        self.console = console
        self._subscribers: list[Listener] = []
        self._log: RunLog | _NoLog = _NoLog(self._committed)
        self._is_stored = False
        self._seq = 0
        self._lock = threading.RLock()
        self._uncommitted: deque[BaseEvent] = deque()
        """Posted events, and the tokens that came after them and must not overtake them."""

    def subscribe(self, listener: Listener) -> None:
        """The listener gets tokens, and other events once they are committed. It must be quick."""
        self._subscribers.append(listener)

    def store_in(self, log: RunLog) -> None:
        self._log, self._seq, self._is_stored = log, log.last_seq, True
        if self._subscribers:
            log.on_commit = self._committed

    @property
    def has_listeners(self) -> bool:
        """If not, nobody needs to build an event."""
        return bool(self._is_stored or self._subscribers or observers or self.console.is_watching)

    @property
    def wants_tokens(self) -> bool:
        return bool(self._subscribers)

    def post(self, *records: Record) -> None:
        """Store these records together, and tell everyone of the events among them."""
        events = []
        for record in records:
            if isinstance(record, BaseEvent):
                self.observe(record)
                events.append(record)
        if events and self._subscribers:
            with self._lock:
                self._uncommitted += events
                self._log.post(*records)
        elif records:
            self._log.post(*records)

    def observe(self, event: BaseEvent) -> None:
        """Tell only the console and the process's observers, which do not wait for a commit."""
        event.__dict__["run_id"] = self.id  # This avoids pydantic's slow `__setattr__`.
        self.console.observe(event)
        for observer in observers:
            observer(self, event)

    def announce(self, event: BaseEvent) -> None:
        """Tell only the subscribers, of an event that is never stored. It repeats the `seq` of the one before it."""
        with self._lock:
            event.__dict__.update(run_id=self.id, seq=self._seq)
            if self._uncommitted and event.type == "token":
                self._uncommitted.append(event)
            else:
                self._tell(event)

    def _committed(self, events: Sequence[BaseEvent]) -> None:
        held = self._uncommitted
        with self._lock:
            for event in events:
                self._seq = event.seq
                self._tell(event)
                if held and held[0] is event:
                    held.popleft()
                while held and held[0].type == "token":
                    held[0].seq = self._seq
                    self._tell(held.popleft())

    def _tell(self, event: BaseEvent) -> None:
        for listener in self._subscribers:
            listener(event)


class _NoLog:
    """The log of a run with no store. It keeps nothing, so each event counts as committed at once."""

    def __init__(self, on_commit: Callable[[Sequence[BaseEvent]], None]) -> None:
        self._on_commit = WeakMethod(on_commit)  # A cycle would keep the run in memory after its end.
        self._seqs = itertools.count(1)

    def post(self, *records: Record) -> None:
        events = [record for record in records if isinstance(record, BaseEvent)]
        for event in events:
            event.seq = next(self._seqs)
        if on_commit := self._on_commit():
            on_commit(events)

    async def flush(self) -> None:
        pass


class Feed:
    """The subscriber that hands events to the user's `on_event`, which may be slow."""

    def __init__(self, callback: Callable[[Any], Any]) -> None:
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._unread: deque[BaseEvent] = deque()
        self._has_news = asyncio.Event()
        self._is_asleep = False
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._closed = False
        self.drained = asyncio.Event()

    def put(self, event: BaseEvent) -> None:
        self._unread += taken_apart(event)
        if not self._is_asleep:
            return
        self._is_asleep = False
        if threading.get_ident() == self._thread:
            self._has_news.set()
        else:
            with suppress(RuntimeError):  # the loop is gone
                self._loop.call_soon_threadsafe(self._has_news.set)

    async def make_room(self) -> None:
        # On another loop, ours may be blocked waiting for this very call.
        if len(self._unread) > BACKLOG and asyncio.get_running_loop() is self._loop:
            self._waiting.append(room := self._loop.create_future())
            await room

    def close(self) -> None:
        self._closed = True
        self._has_news.set()

    async def deliver(self) -> None:
        """Returns once it is closed and all is read."""
        if is_async(self._callback):
            await self._deliver_with(self._await_all)
        else:
            # A tool or a question may keep the caller's thread for long, and its own event must come first.
            with before_each_callback(self._deliver_all):
                await self._deliver_with(partial(call_errand, self._deliver_all))

    async def _deliver_with(self, deliver_unread: Callable[[], Awaitable[None]]) -> None:
        while self._unread or not self._closed:
            if not self._unread:
                await self._sleep()
            else:
                await deliver_unread()
            while self._waiting and len(self._unread) <= BACKLOG:
                if not (room := self._waiting.popleft()).done():
                    room.set_result(None)
        self.drained.set()

    async def _sleep(self) -> None:
        self._is_asleep = True
        if not self._unread:  # another thread may have put one just now
            await self._has_news.wait()
        self._has_news.clear()

    async def _await_all(self) -> None:
        for _ in range(len(self._unread)):
            event = self._unread.popleft()
            try:
                await self._callback(own_copy(event))
            except Exception:
                _report(event)

    def _deliver_all(self) -> None:
        """One crossing serves many events."""
        for _ in range(len(self._unread)):
            event = self._unread.popleft()
            try:
                if inspect.isawaitable(pending := self._callback(own_copy(event))):
                    block(lambda: pending)
            except Exception:
                _report(event)


def _report(event: BaseEvent) -> None:
    logger.exception("on_event failed on a %s event. The run goes on.", event.type)
