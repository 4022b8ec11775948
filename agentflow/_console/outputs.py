"""The two places that a chat prints to: stdout, and a program's own `IOStream`."""

from __future__ import annotations

import builtins
import threading
from contextlib import suppress
from typing import Any, Protocol

from .._concurrency.bridge import call_errand, is_async
from .iostream import IOConsole, IOStream

_STOCK_PRINT, _STOCK_INPUT = IOConsole.print, IOConsole.input


class Output(Protocol):
    writing: object

    async def print(self, text: str) -> None: ...

    async def add_to_line(self, writer: object, text: str) -> bool: ...

    def end_line(self, writer: object) -> None: ...


def prints_to_stdout(stream: IOStream) -> bool:
    """False too if the program has replaced `print`, which must then be called."""
    is_stock = getattr(getattr(stream, "print", None), "__func__", None) is _STOCK_PRINT
    return is_stock and getattr(builtins.print, "__self__", None) is builtins


def reads_the_keyboard(stream: IOStream) -> bool:
    return getattr(stream.input, "__func__", None) is _STOCK_INPUT


class OwnStream:
    """A program's `IOStream`. It may block, so it is called off the loop, by one of a run's chats at a time."""

    def __init__(self, stream: IOStream) -> None:
        self.stream = stream
        self.writing: object = None
        self._is_mid_line = False
        self._lock = threading.RLock()

    async def print(self, text: str) -> None:
        await self._send(text, None)

    async def add_to_line(self, writer: object, text: str) -> bool:
        if self.writing not in (None, writer):
            return False
        await self._send(text, writer, end="")
        return True

    def end_line(self, writer: object) -> None:
        """The newline goes with the next text, since nothing can be awaited here."""
        if self.writing is writer:
            self.writing = None

    async def _send(self, text: str, writer: object, **options: Any) -> None:
        if self._is_mid_line and (writer is None or writer is not self.writing):
            text = f"\n{text}"
        self.writing = writer
        self._is_mid_line = writer is not None
        with suppress(BrokenPipeError):
            await call_errand(
                self.stream.print if is_async(self.stream.print) else self._print, text, flush=True, **options
            )

    def _print(self, text: str, **options: Any) -> None:
        with self._lock:
            try:
                self.stream.print(text, **options)
            except UnicodeEncodeError:
                self.stream.print(text.encode("ascii", "backslashreplace").decode(), **options)
