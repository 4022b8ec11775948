"""The process's one stdout, which all runs share: whole lines, a status line under them, and room for a question."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import anyio

from .._concurrency.bridge import call_errand, has_waiting_caller, leave_for_caller
from .backlog import Backlog, Piece, is_stock
from .text import is_terminal

MOST_HELD = 4_000_000
"""Characters kept back while a question is open. Past that, the chats that print wait for the answer too."""

_ERASE_BELOW = "\x1b[J"
# The status goes on the line below the cursor, which stays put. So a tool's own print or prompt has a clean line.
_STATUS = _ERASE_BELOW + "\x1bD\x1b[A\x1b7\x1b[B\r{}\x1b8"
_LONGEST_SLEEP = 0.05


class Screen:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.writing: object = None
        """Whoever is in the middle of a line."""
        self._lock = threading.RLock()
        self._backlog = Backlog()
        self._has_status: TextIO | None = None
        self._held: list[str] | None = None
        self._held_size = 0
        self._owes_newline: TextIO | None = None

    async def print(self, text: str) -> None:
        """Returns when it is written, so a slow reader slows the chats that print, and nothing else."""
        while self._held_size > MOST_HELD:
            await anyio.sleep(_LONGEST_SLEEP)
        await self._written(await _on_stdouts_thread(self.post, text))

    def post(self, text: str) -> Piece | None:
        with self._lock:
            if self._held is None:
                return self._add(f"{text}\n", None)
            self._held.append(text)
            self._held_size += len(text)
            return None

    async def add_to_line(self, writer: object, text: str) -> bool:
        """False, and nothing is written, if the line is someone else's."""
        is_added, piece = await _on_stdouts_thread(self._add_if_free, text, writer)
        await self._written(piece)
        return bool(is_added)

    def _add_if_free(self, text: str, writer: object) -> tuple[bool, Piece | None]:
        with self._lock:
            is_free = self._held is None and self.writing in (None, writer)
            if not is_free:
                return False, None
            return True, self._add(text, writer)

    def end_line(self, writer: object, *, is_echoed: bool = False) -> None:
        with self._lock:
            if self.writing is writer:
                self.writing = None
                if is_echoed:
                    return
                self._owes_newline = sys.stdout
                if _needs_the_caller():  # The caller cannot be awaited here, so other text may come first.
                    leave_for_caller(self._settle_newline)
                else:
                    self._settle_newline()

    def _settle_newline(self) -> None:
        with self._lock:
            if self._owes_newline is not None:
                self._add("", None)

    @contextmanager
    def question(self) -> Iterator[None]:
        """On a terminal, nothing else is shown until it is answered."""
        with self._lock:
            self.erase_status()
            if self.writing is not None:
                self.end_line(self.writing)
            self._held = [] if is_terminal(sys.stdout) else None
        try:
            yield
        finally:
            with self._lock:
                held, self._held, self._held_size = self._held, None, 0
                if held:
                    self.post("\n".join(held))

    async def prompt(self, asker: object, text: str) -> None:
        await self._written(await _on_stdouts_thread(self._add, text, asker))

    async def flush(self) -> None:
        while self._backlog:
            await anyio.sleep(0.002)
            with self._lock:
                self._backlog.push()

    def show_status(self, stream: TextIO, line: str) -> None:
        with self._lock:
            self._backlog.push()
            if not self._backlog and self.writing is None and self._held is None:
                self._has_status = stream
                self._backlog.add(stream, _STATUS.format(line))

    def erase_status(self) -> None:
        with self._lock:
            if self._has_status is not None:
                self._backlog.add(self._has_status, _ERASE_BELOW)
                self._has_status = None

    def drain(self, patience: float) -> None:
        with self._lock:
            self._backlog.drain(patience)

    def _add(self, text: str, writer: object) -> Piece | None:
        with self._lock:
            self.erase_status()
            if self.writing not in (None, writer) or self._owes_newline is sys.stdout:
                text = f"\n{text}"
            self.writing, self._owes_newline = writer, None
            return self._backlog.add(sys.stdout, text) if text and sys.stdout is not None else None

    async def _written(self, piece: Piece | None) -> None:
        pause = 0.001
        while piece is not None and piece.left:
            await anyio.sleep(pause)
            with self._lock:
                pause = 0.001 if self._backlog.push() else min(2 * pause, _LONGEST_SLEEP)


def _needs_the_caller() -> bool:
    """A stdout of the program's own, such as a GUI's, may work only on the thread that started the chat."""
    return not is_stock(sys.stdout) and has_waiting_caller()


async def _on_stdouts_thread(write: Callable[..., Any], *args: Any) -> Any:
    return await call_errand(write, *args) if _needs_the_caller() else write(*args)


screen = Screen()
atexit.register(screen.drain, 1.0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=screen.reset)
