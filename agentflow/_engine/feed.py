"""Handing a run's events to `on_event`, in order, from whichever thread they come."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio

from .._services.bridge import block, call, is_async
from .._values.events import BaseEvent
from .place import leave_any_chat

BACKLOG = 2000
"""With this many events unread, the chats wait for the callback."""

logger = logging.getLogger("agentflow")


class Feed:
    def __init__(self, callback: Callable[[Any], object]) -> None:
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._unread: deque[BaseEvent] = deque()
        self._has_news = asyncio.Event()
        self._closed = False
        self.drained = asyncio.Event()

    def put(self, event: BaseEvent) -> None:
        self._unread.append(event)
        if asyncio._get_running_loop() is self._loop:
            self._has_news.set()
        else:
            with suppress(RuntimeError):  # the loop is gone
                self._loop.call_soon_threadsafe(self._has_news.set)

    async def make_room(self) -> None:
        # On another loop, ours may be blocked waiting for this very call.
        while len(self._unread) > BACKLOG and asyncio.get_running_loop() is self._loop:
            await anyio.sleep(0.005)

    def close(self) -> None:
        self._closed = True
        self._has_news.set()

    async def deliver(self) -> None:
        """Returns once it is closed and all is read."""
        leave_any_chat()
        while self._unread or not self._closed:
            if not self._unread:
                await self._has_news.wait()
                self._has_news.clear()
            elif is_async(self._callback):
                await self._deliver_one(self._unread.popleft())
            else:
                await call(self._deliver_all)
        self.drained.set()

    async def _deliver_one(self, event: BaseEvent) -> None:
        try:
            await call(self._callback, _own_copy(event))
        except Exception:
            _report(event)

    def _deliver_all(self) -> None:
        """One crossing to a thread serves every event that waits."""
        for _ in range(len(self._unread)):
            event = self._unread.popleft()
            try:
                if inspect.isawaitable(pending := self._callback(_own_copy(event))):
                    block(lambda: pending)
            except Exception:
                _report(event)


def _own_copy(event: BaseEvent) -> BaseEvent:
    """The store and other observers hold the same event."""
    return event.model_copy(deep=True) if event.type == "message" else event


def _report(event: BaseEvent) -> None:
    logger.exception("on_event failed on a %s event. The run goes on.", event.type)
