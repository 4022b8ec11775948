"""Timeouts that end when a test is ready for them, however slow the machine is."""

import asyncio
import time
import weakref

PASSES = 20
"""Of the loop, between the condition and the jump, in which it reads what has been sent to it."""


def skip_ahead(monkeypatch, seconds, *, once):
    """The clock of every event loop jumps so many seconds ahead when `once()` comes true."""
    ahead, watched = 0, weakref.WeakSet()

    def now(loop):
        if loop not in watched:
            watched.add(loop)
            loop.call_soon_threadsafe(look, loop)
        return time.monotonic() + ahead

    def look(loop, passes=0):
        nonlocal ahead
        if passes == PASSES:
            ahead = seconds
        elif passes or once():
            loop.call_soon(look, loop, passes + 1)
        else:
            loop.call_later(0.01, look, loop)

    monkeypatch.setattr(asyncio.BaseEventLoop, "time", now)
