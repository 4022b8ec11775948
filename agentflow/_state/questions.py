"""Chats that wait for an answer. While others work they wait in place, with no slot; then they all unwind."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Protocol

import anyio

from .._concurrency.bridge import stopped_loops
from .._queue.scheduler import Suspended
from .._values.records import RunLog
from .._values.results import ChatId

POLL_SECONDS = 0.1


class Slots(Protocol):
    """Whatever runs the chats: a scheduler, or a flow."""

    stirred: asyncio.Event

    @property
    def is_idle(self) -> bool: ...

    def lend_slot(self) -> None: ...

    async def take_slot_back(self, *, waits: bool) -> None: ...


class WaitingRoom:
    def __init__(self, log: RunLog, scheduler: Slots, is_busy: Callable[[], bool]) -> None:
        """`is_busy` tells of work that goes on in a chat while another part of that chat waits."""
        self._log, self._scheduler, self._is_busy = log, scheduler, is_busy
        self._is_answered: dict[str, Future[bool]] = {}
        """These are not asyncio's futures, since a chat on a flow's own thread waits in another loop."""
        self._questions_of: Counter[ChatId] = Counter()
        self._loop = asyncio.get_running_loop()

    @property
    def is_stopped(self) -> bool:
        """The caller is a sync call that blocks the loop on which answers would arrive."""
        return self._loop in stopped_loops.get()

    async def wait(self, chat_id: ChatId, question_ids: tuple[str, ...]) -> None:
        """Until one of the questions is answered. Raises `Suspended` once nothing else is at work."""
        is_answered = Future[bool]()
        self._is_answered |= dict.fromkeys(question_ids, is_answered)
        self._questions_of[chat_id] += 1
        if self._questions_of[chat_id] == 1:
            self._scheduler.lend_slot()
        self._loop.call_soon_threadsafe(self._scheduler.stirred.set)
        goes_on = False
        try:
            goes_on = await asyncio.wrap_future(is_answered)
        finally:
            for question_id in question_ids:
                del self._is_answered[question_id]
            self._questions_of[chat_id] -= 1
            if not self._questions_of[chat_id]:
                await self._scheduler.take_slot_back(waits=goes_on)
        if not goes_on:
            raise Suspended(question_ids)

    def send_away(self) -> None:
        for future in self._is_answered.copy().values():
            with suppress(InvalidStateError):
                future.set_result(False)

    async def watch(self) -> None:
        """Until cancelled."""
        stirred = self._scheduler.stirred
        while True:
            with anyio.move_on_after(POLL_SECONDS if self._is_answered else None):
                await stirred.wait()
            stirred.clear()
            if not self._is_answered:
                continue
            answered = await self._log.answered(self._is_answered.copy())
            waiting = self._is_answered.copy()
            is_settled = not any(future.done() for future in waiting.values())
            is_idle = not answered and is_settled and self._scheduler.is_idle and not self._is_busy()
            for question_id, future in waiting.items():
                if is_idle or question_id in answered:
                    with suppress(InvalidStateError):
                        future.set_result(not is_idle)
