"""The two crossings between plain and async code: `block` goes in, `call` comes out.

A plain callback runs on the thread that is already blocked waiting for this work, and on a new thread only
if there is none or it stays busy. So thread-bound objects keep working, and nesting never runs out of threads,
as it does with `to_thread` and `from_thread`.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, cast

import anyio

from .lifetimes import loop_resources

T = TypeVar("T")

MAX_THREADS = 256
PATIENCE = 0.1
"""Seconds that one callback may hold the blocked thread before those behind it get threads of their own."""

_blocked: ContextVar[_Blocked[Any] | None] = ContextVar("agentflow_blocked", default=None)
_continues: ContextVar[tuple[object, object]] = ContextVar("agentflow_continues", default=(None, None))
_this_thread = threading.local()


def block(work: Callable[[], Awaitable[T]]) -> T:
    """Run async work to its end from plain code: on any thread, in a callback, or inside a running loop."""
    callback: _Callback | None = getattr(_this_thread, "callback", None)
    blocked = _Blocked(work)
    if callback is not None and not in_event_loop():
        callback.submit(blocked)
        return blocked.wait()
    if (button := getattr(_this_thread, "stop_button", None)) is not None:
        button.wire_to(blocked)
    thread = threading.Thread(target=blocked.run_on_new_loop, name="agentflow-loop", daemon=True)
    thread.start()
    try:
        return blocked.wait()
    finally:
        if blocked.ended:
            thread.join()


class StopButton:
    """Ctrl-C for a thread that is not the main one: it cancels the sync calls of the thread that installed it."""

    def __init__(self) -> None:
        self._is_pressed = False
        self._call: _Blocked[Any] | None = None

    def install(self) -> None:
        _this_thread.stop_button = self

    def wire_to(self, blocked: _Blocked[Any]) -> None:
        self._call = blocked
        if self._is_pressed:
            blocked._interrupt()

    def press(self) -> None:
        self._is_pressed = True
        if self._call is not None:
            self._call._interrupt()

    @property
    def has_ended_the_work(self) -> bool:
        """The thread itself may still be in a callback."""
        return self._call is not None and self._call.ended


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a plain or async callback without stalling the loop."""
    if is_async(function):
        return await function(*args, **kwargs)
    value = await _off_loop(partial(function, *args, **kwargs))
    return await value if inspect.isawaitable(value) else value


async def in_thread(function: Callable[..., T], /, *args: Any) -> T:
    """Run our own blocking work on a thread that ends with it. Cancelling abandons it."""
    return cast(T, await _Callback(partial(function, *args)).on_new_thread())


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


def has_waiting_caller() -> bool:
    """This async work is that of a plain call, whose thread waits for it."""
    blocked = _blocked.get()
    return blocked is not None and blocked.loop is asyncio._get_running_loop()


def leave_for_caller(function: Callable[[], Any]) -> None:
    """Have the waiting thread call this before it returns. Nobody waits for its outcome."""
    if (blocked := _blocked.get()) is not None:
        blocked.inbox.put(_Callback(function))


def line_of_work() -> object:
    """The current task, or the one that it continues across a crossing. A task that users start is a new line."""
    if not in_event_loop():
        callback = getattr(_this_thread, "callback", None)
        return callback.line if callback else None
    task, line = _continues.get()
    current = asyncio.current_task()
    return line if task is current else current


@contextmanager
def sparing_the_caller() -> Iterator[None]:
    """Keep callbacks off the blocked thread, which could not return on time from one that hangs."""
    token = _blocked.set(None)
    try:
        yield
    finally:
        _blocked.reset(token)


async def _off_loop(function: Callable[[], Any]) -> Any:
    blocked = _blocked.get()
    if blocked is None or blocked.loop is not asyncio.get_running_loop():
        if _continues.get()[0] is not None:
            # Our caller may hold the last place, and it waits for us.
            return await _Callback(function).on_new_thread()
        async with loop_resources() as resources, resources.get("threads", partial(asyncio.Semaphore, MAX_THREADS)):
            return await _Callback(function).on_new_thread()
    if await blocked.borrow():
        callback = _Callback(function, then=blocked.give_back)
        blocked.inbox.put(callback)
        return await callback.serve()
    return await _Callback(function).on_new_thread()


class _Outcome(Generic[T]):
    def __init__(self, value: T | None = None, error: BaseException | None = None) -> None:
        self.value, self.error = value, error

    def unwrap(self) -> T:
        if self.error is not None:
            raise self.error
        return cast(T, self.value)


class _Blocked(Generic[T]):
    """Async work, and the thread that waits for it and runs its plain callbacks meanwhile."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self.inbox: SimpleQueue[_Callback | _Outcome[T]] = SimpleQueue()
        self.context = copy_context()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.ended = False
        self._work = work
        self._line = line_of_work()
        self._scope: anyio.CancelScope | None = None
        self._interrupted = False
        self._thread_free = asyncio.Lock()
        self._lent_at = 0.0

    def wait(self) -> T:
        try:
            outcome = self._run_callbacks(asyncio.current_task() if in_event_loop() else None)
        except BaseException:  # Ctrl-C: let the work clean up, unless a second one comes
            self._interrupt()
            if not self.ended:
                self._run_callbacks()
            raise
        return outcome.unwrap()

    def _run_callbacks(self, task: asyncio.Task[Any] | None = None) -> _Outcome[T]:
        """Under `asyncio.run`, Ctrl-C raises nothing: it only cancels the `task` that this call is blocking."""
        cancels = task and task.cancelling()
        while task is None or task.cancelling() == cancels:
            try:
                item = self.inbox.get(timeout=None if task is None else PATIENCE)
            except Empty:
                continue
            if isinstance(item, _Outcome):
                return item
            item.run()
        raise asyncio.CancelledError

    def _interrupt(self) -> None:
        self._interrupted = True
        if self.loop is not None and self._scope is not None:
            with suppress(RuntimeError):  # the loop has just closed
                self.loop.call_soon_threadsafe(self._scope.cancel)

    def run_on_new_loop(self) -> None:
        try:
            self.context.run(asyncio.run, self.run())
        except BaseException as error:
            self.end(_Outcome(error=error))

    async def run(self) -> None:
        self.loop, self._scope = asyncio.get_running_loop(), anyio.CancelScope()
        _blocked.set(self)
        _continues.set((asyncio.current_task(), self._line))
        outcome: _Outcome[T] = _Outcome(error=asyncio.CancelledError())
        try:
            with self._scope:
                if not self._interrupted:
                    outcome = _Outcome(await self._work())
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            outcome = _Outcome(error=error)
        finally:
            self.end(outcome)

    def end(self, outcome: _Outcome[T]) -> None:
        if not self.ended:
            self.ended = True
            self.inbox.put(outcome)

    async def borrow(self) -> bool:
        while not self.ended:
            if self._thread_free.locked() and time.monotonic() - self._lent_at >= PATIENCE:
                break
            with anyio.move_on_after(PATIENCE):
                await self._thread_free.acquire()
                self._lent_at = time.monotonic()
                return not self.ended
        return False

    def give_back(self) -> None:
        self._thread_free.release()


class _Callback:
    """A plain call on another thread, and the task that waits for it and runs its async work meanwhile."""

    def __init__(self, function: Callable[[], Any], then: Callable[[], None] | None = None) -> None:
        self.line = line_of_work()
        self._function, self._then = function, then
        self._context = copy_context()
        self._loop = asyncio.get_running_loop()
        self._mail: deque[_Blocked[Any] | _Outcome[Any]] = deque()
        self._has_mail = asyncio.Event()
        self._lock = threading.Lock()
        self._abandoned = False

    async def on_new_thread(self) -> Any:
        thread = threading.Thread(target=self.run, name="agentflow-callback", daemon=True)
        thread.start()
        try:
            return await self.serve()
        finally:
            if not self._abandoned:
                thread.join()  # it has nothing left to do but exit

    def run(self) -> None:
        outer = getattr(_this_thread, "callback", None)
        _this_thread.callback = self
        try:
            outcome = _Outcome(None if self._abandoned else self._context.run(self._function))
        except BaseException as error:
            outcome = _Outcome(error=error)
        finally:
            _this_thread.callback = outer
        with suppress(RuntimeError):  # abandoned, and the loop is gone
            self._loop.call_soon_threadsafe(self._finished, outcome)

    def _finished(self, outcome: _Outcome[Any]) -> None:
        """On the loop, so that the task cannot go on to its next callback while the thread still counts as lent."""
        self._mail.append(outcome)
        self._has_mail.set()
        if self._then is not None:
            self._then()

    def submit(self, blocked: _Blocked[Any]) -> None:
        with self._lock:
            if self._abandoned:
                raise asyncio.CancelledError
            self._mail.append(blocked)
            self._loop.call_soon_threadsafe(self._has_mail.set)

    async def serve(self) -> Any:
        try:
            while not isinstance(item := await self._next(), _Outcome):
                await self._run_for_thread(item)
        except BaseException:
            with self._lock:
                self._abandoned = True
            for unread in self._mail.copy():
                if isinstance(unread, _Blocked):
                    unread.end(_Outcome(error=asyncio.CancelledError()))
            raise
        return item.unwrap()

    async def _next(self) -> _Blocked[Any] | _Outcome[Any]:
        while not self._mail:
            await self._has_mail.wait()
            self._has_mail.clear()
        return self._mail.popleft()

    async def _run_for_thread(self, blocked: _Blocked[Any]) -> None:
        try:
            # A task of its own gets the thread's context variables and a fresh stack.
            async with anyio.create_task_group() as group:
                blocked.context.run(group.start_soon, blocked.run)
        finally:
            blocked.end(_Outcome(error=asyncio.CancelledError()))
