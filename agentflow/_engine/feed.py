"""Handing a run's events to `on_event`, in order, from whichever thread they come."""

from __future__ import annotations

import asyncio
import inspect
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._services.bridge import PATIENCE, block, call, is_async
from .._values.events import BaseEvent, own_copy

BACKLOG = 2000
"""With this many events unread, the chats wait for the callback."""

logger = logging.getLogger("agentflow")


class Feed:
    def __init__(self, callback: Callable[[Any], Any]) -> None:
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._unread: deque[BaseEvent] = deque()
        self._has_news = asyncio.Event()
        self._is_asleep = False
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._closed = False
        self.drained = asyncio.Event()

    def put(self, event: BaseEvent) -> None:
        self._unread.append(event)
        if not self._is_asleep:
            return
        self._is_asleep = False
        if asyncio._get_running_loop() is self._loop:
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
        awaits = is_async(self._callback)
        while self._unread or not self._closed:
            if not self._unread:
                await self._sleep()
            else:
                await (self._await_all() if awaits else call(self._deliver_all))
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
        """One crossing serves many events, but gives the caller's thread back before tools would go elsewhere."""
        deadline = time.monotonic() + PATIENCE / 5
        while self._unread and time.monotonic() < deadline:
            event = self._unread.popleft()
            try:
                if inspect.isawaitable(pending := self._callback(own_copy(event))):
                    block(lambda: pending)
            except Exception:
                _report(event)


def _report(event: BaseEvent) -> None:
    logger.exception("on_event failed on a %s event. The run goes on.", event.type)
