"""A run's `max_concurrency`, which its nested chats count towards. A chat that only waits holds no place."""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import chain

from .._concurrency.bridge import stopped_loops, wake


class Limiter:
    """It works across threads, since a callback's thread may run nested chats on a loop of its own."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._holders: dict[object, asyncio.AbstractEventLoop] = {}
        self._queue: OrderedDict[asyncio.Future[None], object] = OrderedDict()
        self._waits: dict[object, int] = {}
        self._lock = threading.Lock()
        self.releases = 0

    @property
    def is_held(self) -> bool:
        return bool(self._holders)

    @property
    def is_crowded(self) -> bool:
        """Enough chats are in line to fill every place again."""
        return len(self._queue) >= self._places

    async def acquire(self, chat: object) -> None:
        """Call `forget` afterwards, also if this is cancelled."""
        with self._lock:
            if chat in self._waits:
                return
            loop = asyncio.get_running_loop()
            if len(self._holders) < self._places or chat in self._holders or self._has_a_stopped_chat():
                self._holders[chat] = loop
                return
            turn = loop.create_future()
            self._queue[turn] = chat
        try:
            await turn
        finally:
            with self._lock:
                self._queue.pop(turn, None)

    def release(self, chat: object) -> None:
        with self._lock:
            self.releases += 1
            self._holders.pop(chat, None)
            while self._queue and len(self._holders) < self._places:
                turn, waiter = self._queue.popitem(last=False)
                if waiter not in self._waits:  # It has begun another wait, whose nested chats need the place.
                    self._holders[waiter] = turn.get_loop()
                with suppress(RuntimeError):  # Its loop has closed.
                    turn.get_loop().call_soon_threadsafe(wake, turn)

    @asynccontextmanager
    async def waiting(self, chat: object) -> AsyncIterator[None]:
        """The chat waits for nested chats or a person. It needs a place again when its last such wait ends."""
        with self._lock:
            if chat in self._waits or chat in self._holders or chat in self._queue.values():
                self._waits[chat] = self._waits.get(chat, 0) + 1
        self.release(chat)
        goes_on = True
        try:
            yield
        except BaseException as error:
            goes_on = isinstance(error, Exception)  # A chat that is cancelled or parked only unwinds.
            raise
        finally:
            if self._stop_waiting(chat) and goes_on:
                await self.acquire(chat)

    def forget(self, chat: object) -> None:
        """The chat has ended, so a task that it left behind takes no place for it."""
        with self._lock:
            self._waits.pop(chat, None)
        self.release(chat)

    def _has_a_stopped_chat(self) -> bool:
        """Such a chat keeps its place, or the next one that is free, until the sync call that wants one has ended."""
        stopped = stopped_loops.get()
        loops = chain(self._holders.values(), (turn.get_loop() for turn in self._queue))
        return bool(stopped) and any(loop in stopped for loop in loops)

    def _stop_waiting(self, chat: object) -> bool:
        with self._lock:
            others = self._waits.pop(chat, 0) - 1
            if others > 0:
                self._waits[chat] = others
        return others == 0
