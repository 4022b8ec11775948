"""Typed answers, one question at a time."""

from __future__ import annotations

import asyncio
import builtins
import os
import select
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any, TextIO, cast

import anyio

from .._concurrency.bridge import call_errand, is_async
from .._values.errors import InputUnavailable
from .backlog import descriptor_of
from .screen import screen
from .text import encodable, is_terminal

_POLL_SECONDS = 0.02
_ADVICE = "Pass `human=` to answer from the program, or set human_input_mode='NEVER'."


class QuestionQueue:
    """Questions that share one source of answers, from any thread and any event loop."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[Future[None]] = deque()
        self._reading: tuple[object, Future[Any]] | None = None

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        mine = _uncancellable()
        with self._lock:
            self._queue.append(mine)
            is_first = len(self._queue) == 1
        try:
            if not is_first:
                await asyncio.wrap_future(mine)
            yield
        finally:
            with self._lock:
                was_first = self._queue[0] is mine
                self._queue.remove(mine)
                if was_first and self._queue:
                    self._queue[0].set_result(None)

    async def read(self, read: Callable[[str], str], prompt: str, show: Callable[[str], Awaitable[None]]) -> str:
        """A blocking `read` cannot be stopped. If one outlives its question, the next question takes its line."""
        try:
            if is_async(read):
                line = await call_errand(read, prompt)
            elif self._reading is not None and self._reading[0] == read and not self._reading[1].done():
                outcome = self._reading[1]
                await show(prompt)
                line, error = await asyncio.wrap_future(outcome)
                if error is not None:
                    raise error
            else:
                line = await call_errand(self._read_and_share, read, prompt)
        except EOFError:
            raise unavailable("the input has ended") from None
        return cast(str, line)

    def _read_and_share(self, read: Callable[[str], Any], prompt: str) -> Any:
        outcome = _uncancellable()
        self._reading = (read, outcome)
        # If this thread is still reading at exit, Python aborts when it closes stdin. It never closes one that is held.
        _held = sys.stdin
        try:
            line = read(prompt)
        except BaseException as error:
            outcome.set_result((None, error))
            raise
        outcome.set_result((line, None))
        return line


def _uncancellable() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def unavailable(cause: str) -> InputUnavailable:
    return InputUnavailable(f"A chat needs a typed answer, and {cause}. {_ADVICE}")


_questions = QuestionQueue()
_typed_so_far: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_questions.reset)


def _is_stock() -> bool:
    return getattr(builtins.input, "__self__", None) is builtins


def replaced_input() -> Callable[[str], Any] | None:
    """`input`, if a program has replaced it or stdin, so that it has to be called."""
    return None if _is_stock() and descriptor_of(sys.stdin) is not None else builtins.input


async def ask(prompt: str) -> str:
    """What `input(prompt)` gives. Unless a program has replaced that or stdin, no thread is left waiting in it."""
    async with _questions.turn():
        is_stock = _is_stock()
        if is_stock and (sys.stdin is None or getattr(sys.stdin, "closed", False)):
            raise unavailable("stdin is closed")
        asker, is_echoed = object(), False
        with screen.question():
            try:
                if replaced_input() is None:
                    await screen.prompt(asker, prompt)
                    line = await _next_line(sys.stdin)
                    is_echoed = is_terminal(sys.stdin) and is_terminal(sys.stdout)
                    return line
                await screen.flush()
                prompt = encodable(prompt, sys.stdout)
                return await _questions.read(builtins.input, prompt, lambda text: screen.prompt(asker, text))
            except (OSError, UnicodeError) as error:
                if not is_stock:
                    raise
                raise unavailable(f"stdin cannot be read ({error})") from None
            finally:
                screen.end_line(asker, is_echoed=is_echoed)


async def _next_line(stdin: TextIO) -> str:
    while True:
        is_ready = bool(select.select((stdin,), (), (), 0)[0])
        # A pipe's next line may be in Python's buffer already, where `select` does not see it.
        text = _read_without_waiting(stdin) if is_ready or not stdin.isatty() else ""
        if text.endswith("\n") or (is_ready and not text):
            line = "".join([*_typed_so_far, text])
            _typed_so_far.clear()
            if not line:
                raise unavailable("stdin is closed")
            return line.removesuffix("\n").removesuffix("\r")
        if text:
            _typed_so_far.append(text)
        await anyio.sleep(_POLL_SECONDS)


def _read_without_waiting(stdin: TextIO) -> str:
    descriptor = stdin.fileno()
    was_blocking = os.get_blocking(descriptor)
    os.set_blocking(descriptor, False)
    try:
        with suppress(BlockingIOError):
            return stdin.readline()
        return ""
    finally:
        os.set_blocking(descriptor, was_blocking)
