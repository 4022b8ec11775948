"""The two crossings between plain and async code: `block` goes in, `call` comes out.

A plain callback runs on the thread that is already blocked waiting for this work, and on a new thread only if there
is none. So thread-bound objects keep working, and nesting never runs out of threads, as it does with `to_thread` and
`from_thread`. Callbacks take turns on the blocked thread, however long each one takes.
"""

from __future__ import annotations

import asyncio
import inspect
import os
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, cast

import anyio

from .loop_resources import loop_resources

T = TypeVar("T")

MAX_THREADS = 256
POLL_SECONDS = 0.1
"""How often a blocked thread looks whether it has been interrupted."""

while_waiting: ContextVar[Callable[[], AbstractAsyncContextManager[Any]]]
while_waiting = ContextVar("agentflow_while_waiting", default=nullcontext)
"""Entered while a callback waits for its turn, to give up what the callback ahead of it may need."""

on_each_call: ContextVar[Callable[[], None]] = ContextVar("agentflow_on_each_call", default=lambda: None)
"""Called as the user's code calls in, even if its run has ended and the call is refused."""

stopped_loops: ContextVar[tuple[asyncio.AbstractEventLoop, ...]] = ContextVar("agentflow_stopped_loops", default=())
"""Those in which a sync call waits for this work. It must not wait for their tasks, since they cannot go on."""

_callers_error: ContextVar[BaseException | None] = ContextVar("agentflow_callers_error", default=None)
_blocked: ContextVar[_Blocked[Any] | None] = ContextVar("agentflow_blocked", default=None)
_continues: ContextVar[tuple[object, object]] = ContextVar("agentflow_continues", default=(None, None))
_counts_threads: ContextVar[bool] = ContextVar("agentflow_counts_threads", default=True)


class _ThisThread(threading.local):
    callback: _Callback | None = None
    caller: _Caller | None = None
    stop_button: StopButton | None = None


_this_thread = _ThisThread()
_loop_threads: dict[asyncio.AbstractEventLoop | None, _LoopThread] = {}
if hasattr(os, "register_at_fork"):
    # A forked callback would wait for ever for its parent's loop.
    os.register_at_fork(after_in_child=lambda: vars(_this_thread).clear())


def block(work: Callable[[], Awaitable[T]]) -> T:
    """Run async work to its end from plain code: on any thread, in a callback, or inside a running loop."""
    on_each_call.get()()
    callback = _this_thread.callback
    blocked = _Blocked(work)
    blocked.context.run(_callers_error.set, sys.exception())
    if callback is not None and not in_event_loop():
        callback.submit(blocked)
        return blocked.wait()
    if (loop := running_loop()) is not None:
        blocked.context.run(stopped_loops.set, (*stopped_loops.get(), loop))
    if _this_thread.stop_button is not None:
        _this_thread.stop_button.wire_to(blocked)
    loop_thread = _LoopThread(blocked)
    loop_thread.thread.start()
    try:
        return blocked.wait()
    finally:
        if blocked.ended and not loop_thread.guests:
            loop_thread.thread.join()


def handled_error() -> BaseException | None:
    """That of the `except` or `finally` block which this code is in, also if it has called in from plain code."""
    return sys.exception() or _callers_error.get()


def new_thread(target: Callable[[], object], name: str) -> threading.Thread:
    """A thread that may run the user's code. Streamlit ignores what one writes unless it is tied to the page."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    streamlit = sys.modules.get("streamlit.runtime.scriptrunner")
    if streamlit is not None:
        page = streamlit.get_script_run_ctx(suppress_warning=True)
        if page is not None:
            streamlit.add_script_run_ctx(thread, page)
    return thread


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
        return await _awaited(function(*args, **kwargs))
    value = await _off_loop(partial(function, *args, **kwargs), is_errand=False)
    return await _awaited(value) if inspect.isawaitable(value) else value


async def call_errand(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Like `call`, for what other chats may be waiting on, such as output or a cache.

    The blocked thread also runs it while a callback there waits for a nested call. That call may need it to end.
    """
    if is_async(function):
        return await _awaited(function(*args, **kwargs))
    value = await _off_loop(partial(function, *args, **kwargs), is_errand=True)
    return await _awaited(value) if inspect.isawaitable(value) else value


async def _awaited(callback: Awaitable[T]) -> T:
    """Before Python 3.13, an `asyncio.TaskGroup` that fails leaves its task marked as being cancelled.

    The timeouts around the callback would then let their own cancellations escape, so this takes the mark off.
    """
    task = asyncio.current_task()
    assert task is not None
    cancels, is_cancelled = task.cancelling(), False
    try:
        return await callback
    except asyncio.CancelledError:
        is_cancelled = True
        raise
    finally:
        while not is_cancelled and task.cancelling() > cancels:
            task.uncancel()


async def in_thread(function: Callable[..., T], /, *args: Any) -> T:
    """Run our own blocking work on a thread that ends with it. Cancelling abandons it."""
    return cast(T, await _Callback(partial(function, *args)).on_new_thread())


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def running_loop() -> asyncio.AbstractEventLoop | None:
    """The loop that is running this code. gevent's threads share a system thread, where asyncio reports it to all."""
    loop = loop_of_system_thread()
    if loop is None:
        return None
    owner = _loop_threads.get(loop)
    if owner is not None:
        return loop if owner.thread is threading.current_thread() else None
    callback = _this_thread.callback
    return None if callback is not None and callback.loop is loop else loop


def loop_of_system_thread() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def in_event_loop() -> bool:
    return running_loop() is not None


def has_waiting_caller() -> bool:
    """This async work is that of a plain call, whose thread waits for it."""
    blocked = _blocked.get()
    return blocked is not None and blocked.loop is running_loop()


@contextmanager
def before_each_callback(function: Callable[[], Any]) -> Iterator[None]:
    """Have the waiting thread, if there is one, call this before each callback, which may then keep it for long."""
    blocked = _blocked.get()
    preludes = blocked.caller.preludes if blocked is not None and has_waiting_caller() else []
    context = copy_context()

    def prelude() -> None:
        context.copy().run(function)

    preludes.append(prelude)
    try:
        yield
    finally:
        preludes.remove(prelude)


def leave_for_caller(function: Callable[[], Any]) -> None:
    """Have the waiting thread call this before it returns. Nobody waits for its outcome."""
    if (blocked := _blocked.get()) is not None:
        blocked.caller.inbox.put(_Callback(function))


def line_of_work() -> object:
    """The current task, or the one that it continues across a crossing. A task that users start is a new line."""
    loop = running_loop()
    if loop is None:
        callback = _this_thread.callback
        return callback.line if callback else None
    task, line = _continues.get()
    current = asyncio.current_task(loop)
    return line if task is current else current


@contextmanager
def sparing_the_caller() -> Iterator[None]:
    """Keep callbacks off the blocked thread, which cannot run two at once, nor return from one that hangs."""
    token = _blocked.set(None)
    try:
        yield
    finally:
        _blocked.reset(token)


@contextmanager
def on_threads_of_their_own() -> Iterator[None]:
    """Give each callback a thread at once. This is for callers that limit how many run."""
    token = _counts_threads.set(False)
    try:
        with sparing_the_caller():
            yield
    finally:
        _counts_threads.reset(token)


async def _off_loop(function: Callable[[], Any], *, is_errand: bool) -> Any:
    blocked = _blocked.get()
    if blocked is None or blocked.loop is not asyncio.get_running_loop():
        if _continues.get()[0] is not None or not _counts_threads.get():
            # Our caller may hold the last place, and it waits for us.
            return await _Callback(function).on_new_thread()
        async with loop_resources() as resources, resources.get("threads", partial(asyncio.Semaphore, MAX_THREADS)):
            return await _Callback(function).on_new_thread()
    if not is_errand:
        await blocked.take_turn()
    callback = _Callback(function, turn=None if is_errand else blocked.turn)
    if blocked.send(callback):
        return await callback.serve()
    return await callback.on_new_thread()  # A task has outlived the call that started it.


class _Outcome(Generic[T]):
    def __init__(self, value: T | None = None, error: BaseException | None = None) -> None:
        self.value, self.error = value, error

    def unwrap(self) -> T:
        if self.error is not None:
            raise self.error
        return cast(T, self.value)


class _Caller:
    """A blocked thread. A nested call shares it with the call whose callback has the turn."""

    def __init__(self) -> None:
        self.inbox: SimpleQueue[_Callback | _Blocked[Any]] = SimpleQueue()
        """Callbacks to run, and calls that have ended."""
        self.preludes: list[Callable[[], None]] = []


class _Blocked(Generic[T]):
    """Async work, and the thread that waits for it and runs its plain callbacks meanwhile."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self.caller: _Caller = _this_thread.caller or _Caller()
        self.context = copy_context()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.ended = False
        self.turn = asyncio.Lock()
        self._work = work
        self._line = line_of_work()
        self._scope: anyio.CancelScope | None = None
        self._interrupted = False
        self._outcome: _Outcome[T] = _Outcome()
        self._has_arrived = False

    def wait(self) -> T:
        try:
            self._run_callbacks(asyncio.current_task() if in_event_loop() else None)
        except BaseException:  # Ctrl-C: let the work clean up, unless a second one comes
            self._interrupt()
            if not self.ended:
                self._run_callbacks()
            raise
        return self._outcome.unwrap()

    def _run_callbacks(self, task: asyncio.Task[Any] | None = None) -> None:
        """Under `asyncio.run`, Ctrl-C raises nothing: it only cancels the `task` that this call is blocking."""
        cancels = task and task.cancelling()
        while not self._has_arrived:
            if task is not None and task.cancelling() != cancels:
                raise asyncio.CancelledError
            try:
                item = self.caller.inbox.get(timeout=None if task is None else POLL_SECONDS)
            except Empty:
                continue
            if isinstance(item, _Blocked):
                item._has_arrived = True
            else:
                item.run(self.caller)

    def _interrupt(self) -> None:
        self._interrupted = True
        if self.loop is not None and self._scope is not None:
            with suppress(RuntimeError):  # the loop has just closed
                self.loop.call_soon_threadsafe(self._scope.cancel)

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
            self._outcome = outcome
            self.caller.inbox.put(self)

    async def take_turn(self) -> None:
        if not self.turn.locked():
            await self.turn.acquire()
            return
        has_turn = False
        try:
            async with while_waiting.get()():
                has_turn = await self.turn.acquire()
        except BaseException:
            if has_turn:
                self.turn.release()
            raise

    def send(self, callback: _Callback) -> bool:
        """False if the thread waits no longer."""
        if not self.ended:
            self.caller.inbox.put(callback)
        return not self.ended


class _LoopThread:
    """A new thread with a loop, for one blocked call.

    Under gevent all threads are one to asyncio, which runs one loop on it. Later calls then join that loop as guests.
    """

    def __init__(self, blocked: _Blocked[Any]) -> None:
        self.thread = new_thread(partial(self._run, blocked, may_join=not in_event_loop()), "agentflow-loop")
        self.guests: set[Future[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._takes_guests = True

    def _run(self, blocked: _Blocked[Any], *, may_join: bool) -> None:
        try:
            while may_join and (host := _loop_threads.get(loop_of_system_thread())) is not None:
                if host._takes_guests:
                    blocked.context.run(host._admit, blocked)
                    return
                host.thread.join()
            with asyncio.Runner() as runner:
                self._loop = runner.get_loop()
                _loop_threads[self._loop] = self
                runner.run(self._serve(blocked), context=blocked.context)
        except BaseException as error:
            blocked.end(_Outcome(error=error))
        finally:
            _loop_threads.pop(self._loop, None)

    async def _serve(self, blocked: _Blocked[Any]) -> None:
        try:
            await blocked.run()
            while self.guests:
                await asyncio.wait([asyncio.wrap_future(guest) for guest in self.guests])
        finally:
            self._takes_guests = False

    def _admit(self, blocked: _Blocked[Any]) -> None:
        assert self._loop is not None
        guest = asyncio.run_coroutine_threadsafe(blocked.run(), self._loop)
        self.guests.add(guest)
        guest.add_done_callback(self.guests.discard)


class _Callback:
    """A plain call on another thread, and the task that waits for it and runs its async work meanwhile."""

    def __init__(self, function: Callable[[], Any], turn: asyncio.Lock | None = None) -> None:
        self.line = line_of_work()
        self.loop = asyncio.get_running_loop()
        self._function, self._turn = function, turn
        self._context = copy_context()
        self._mail: deque[_Blocked[Any] | _Outcome[Any]] = deque()
        self._has_mail = asyncio.Event()
        self._lock = threading.Lock()
        self._abandoned = False

    async def on_new_thread(self) -> Any:
        thread = new_thread(self.run, "agentflow-callback")
        thread.start()
        try:
            return await self.serve()
        finally:
            if not self._abandoned:
                thread.join()  # it has nothing left to do but exit

    def run(self, caller: _Caller | None = None) -> None:
        outer = _this_thread.callback, _this_thread.caller
        _this_thread.callback, _this_thread.caller = self, None
        try:
            for prelude in caller.preludes.copy() if caller is not None else ():
                prelude()
            # An errand's nested calls run no further errands of this caller, or the stack would have no limit.
            if self._turn is not None:
                _this_thread.caller = caller
            outcome = _Outcome(None if self._abandoned else self._context.run(self._function))
        except BaseException as error:
            outcome = _Outcome(error=error)
        finally:
            _this_thread.callback, _this_thread.caller = outer
        with suppress(RuntimeError):  # abandoned, and the loop is gone
            self.loop.call_soon_threadsafe(self._finished, outcome)

    def _finished(self, outcome: _Outcome[Any]) -> None:
        self._mail.append(outcome)
        self._has_mail.set()
        if self._turn is not None:
            self._turn.release()

    def submit(self, blocked: _Blocked[Any]) -> None:
        with self._lock:
            if self._abandoned:
                raise asyncio.CancelledError
            self._mail.append(blocked)
            self.loop.call_soon_threadsafe(self._has_mail.set)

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


def wake(waiter: asyncio.Future[None]) -> None:
    """Let whoever awaits the future go on, unless it has been woken or has given up."""
    if not waiter.done():
        waiter.set_result(None)
