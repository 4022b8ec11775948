"""A gate at which model calls wait in line. All threads and event loops of the process share it."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar, cast

import anyio

LONGEST_WAIT = 120.0
"""A server that asks for more than this is not tried again."""
CATCH_UP_SECONDS = 0.1
"""Calls that a late timer held back may go together."""

G = TypeVar("G", bound="Gate")


@dataclass(slots=True)
class _Line:
    """The calls of one kind that wait on one loop. Only the first watches the gate."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    length: int = 0


class Gate:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[tuple[asyncio.AbstractEventLoop, Hashable], _Line] = {}
        self._in_flight = 0
        self._last_exit = monotonic()

    @property
    def is_forgettable(self) -> bool:
        return not self._in_flight and not self._lines and monotonic() - self._last_exit > 2 * LONGEST_WAIT

    async def _queue(self, admit: Callable[[float], float], kind: Hashable = None) -> None:
        """`admit` lets the call in and returns 0, or returns the seconds until it is worth asking again."""
        with self._lock:
            if not self._lines and admit(monotonic()) <= 0:
                return
            line = self._lines.setdefault(key := (asyncio.get_running_loop(), kind), _Line())
            line.length += 1
        try:
            async with line.turn:
                while True:
                    with self._lock:
                        line.changed.clear()
                        if (wait := admit(monotonic())) <= 0:
                            return
                    with anyio.move_on_after(wait):
                        await line.changed.wait()
        finally:
            with self._lock:
                line.length -= 1
                if not line.length:
                    del self._lines[key]

    def _exit(self) -> None:
        self._in_flight -= 1
        self._last_exit = monotonic()
        for (loop, _), line in self._lines.items():
            with suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(line.changed.set)


_gates: dict[Hashable, Gate] = {}
_gates_lock = threading.Lock()


def shared_gate(key: Hashable, create: Callable[[], G]) -> G:
    if (gate := _gates.get(key)) is None:
        with _gates_lock:
            if len(_gates) % 256 == 255:
                for unused in [name for name, old in _gates.items() if old.is_forgettable]:
                    del _gates[unused]
            gate = _gates.setdefault(key, create())
    return cast(G, gate)


def _after_fork() -> None:
    global _gates_lock
    _gates_lock = threading.Lock()
    _gates.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
