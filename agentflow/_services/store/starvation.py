"""Keeping a busy event loop from starving the store's thread.

Python hands the GIL to a waiting thread once another has held it for 5 ms on end. A loop that is never idle, but whose
passes are shorter, drops it in each `select` and has it back before the waiter wakes. One commit then takes seconds.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from contextvars import Context
from time import sleep
from weakref import ref

LATE_SECONDS = 0.01
PAUSE_SECONDS = 0.0005

_this_thread = threading.local()


def make_way_for(job: asyncio.Future[None]) -> None:
    """While it is late, its loop pauses for a twentieth of the time."""
    # Weak, so that only its timer keeps a watch, and the loop, alive.
    watch = getattr(_this_thread, "watch", lambda: None)()
    if watch is None or watch.is_over or watch.loop is not job.get_loop():
        watch = _Watch(job)
        _this_thread.watch = ref(watch)
    else:
        watch.newer.append(job)


class _Watch:
    """One timer for all of a loop's jobs."""

    def __init__(self, first: asyncio.Future[None]) -> None:
        self.loop = first.get_loop()
        self.is_over = False
        self.newer: list[asyncio.Future[None]] = []
        self._look_later([first])

    def _look_later(self, jobs: list[asyncio.Future[None]]) -> None:
        due = self.loop.time() + LATE_SECONDS
        self.loop.call_at(due, self._look, jobs, due, context=Context())

    def _look(self, jobs: list[asyncio.Future[None]], due: float) -> None:
        late = [job for job in jobs if not job.done()]
        if late and self.loop.time() - due < sys.getswitchinterval():  # a longer pass has let the thread in
            sleep(PAUSE_SECONDS)
        waiting, self.newer = late + self.newer, []
        self.is_over = not waiting
        if waiting:
            self._look_later(waiting)
