"""Sharing the event loop with a host app.

A loop runs all that is ready before it looks at its sockets again, so 500 runs with a few milliseconds of work each
would hold up a health check for seconds. Runs take turns instead, for a short slice of each pass of the loop.

A run needs several turns before its first token, so runs that are starting have a queue of their own. Each pass serves
both queues, and neither can hold the other up.
"""

from __future__ import annotations

import asyncio
from collections import deque
from time import perf_counter

from .._concurrency.bridge import wake
from .._concurrency.loop_resources import loop_resources

SLICE_SECONDS = 0.002
MOST_AT_ONCE = 16
STARTING_AT_ONCE = 6


async def take_turn(*, is_starting: bool = False) -> None:
    """Returns at once unless runs have used up this pass's slice. Call it where `loop_resources` is held."""
    pacer = loop_resources().get(_Pacer, _Pacer)
    if not pacer.has_time():
        await pacer.queue_up(is_starting)


class _Pacer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._starting: deque[asyncio.Future[None]] = deque()
        self._is_pacing = False
        self._slice_ends = 0.0
        self._at_once = 1

    def has_time(self) -> bool:
        if not self._is_pacing:
            self._is_pacing = True
            self._open_slice()
            self._loop.call_soon(self._close_slice)
        return perf_counter() < self._slice_ends

    def queue_up(self, is_starting: bool) -> asyncio.Future[None]:
        turn = self._loop.create_future()
        (self._starting if is_starting else self._waiting).append(turn)
        return turn

    def _open_slice(self) -> None:
        self._slice_ends = perf_counter() + SLICE_SECONDS

    def _close_slice(self) -> None:
        had_time_left = perf_counter() < self._slice_ends
        self._at_once = min(self._at_once + 1, MOST_AT_ONCE) if had_time_left else max(self._at_once // 2, 1)
        self._slice_ends, self._is_pacing = 0.0, bool(self._starting or self._waiting)
        if self._is_pacing:
            _wake(self._starting, STARTING_AT_ONCE)
            # Callbacks run in the order of their scheduling, so these tasks run between the two.
            self._loop.call_soon(self._open_slice)
            _wake(self._waiting, self._at_once)
            self._loop.call_soon(self._close_slice)


def _wake(queue: deque[asyncio.Future[None]], count: int) -> None:
    for _ in range(min(count, len(queue))):
        wake(queue.popleft())
