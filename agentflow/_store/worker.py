"""A thread that owns one connection, and does what any thread or loop hands it."""

from __future__ import annotations

import asyncio
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import Context
from time import sleep
from typing import Any, Generic, TypeVar
from weakref import ref

from .._values.errors import AgentflowError, StoreError
from .transaction import Connection, Driver, Transaction

T = TypeVar("T")

POLL_SECONDS = 0.1
LINGER_SECONDS = 0.01
"""How long work that nobody waits for is held, so that it shares a commit with what follows."""

LATE_SECONDS = 0.01
PAUSE_SECONDS = 0.0005

_this_thread = threading.local()


class Job(Generic[T]):
    """Work on a transaction, and the task that waits for it. It is done even if that task is cancelled."""

    __slots__ = ("error", "future", "is_news", "locks", "then", "value", "work")
    value: T

    def __init__(self, work: Callable[[Transaction], T] | None = None, then: Callable[[T], None] | None = None) -> None:
        self.work = work
        self.then = then
        """Runs on the worker's thread, once the work is committed."""
        self.locks: Sequence[str] = ()
        """Those that the work is known to need. Taking them with the others' saves round trips."""
        self.is_news = True
        """It may start, answer, stop or release a run, so every process that watches for that looks again."""
        self.error: BaseException | None = None
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def outcome(self) -> T:
        make_way_for(self.future)
        await self.future
        if self.error is not None:
            raise self.error
        return self.value


def wake(futures: Iterable[asyncio.Future[None]]) -> None:
    """From any thread, with one call to each loop."""
    by_loop = defaultdict(list)
    for future in futures:
        by_loop[future.get_loop()].append(future)
    for loop, waiting in by_loop.items():
        with suppress(RuntimeError):  # the loop is gone
            loop.call_soon_threadsafe(_resolve, waiting)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def as_ours(error: BaseException, store_name: str) -> AgentflowError:
    """An error for one caller, since an exception that many raise gathers all their tracebacks."""
    if isinstance(error, AgentflowError):
        ours = type(error)(*error.args)
        ours.__cause__ = error.__cause__
    else:
        ours = StoreError(f"The store {store_name} failed: {type(error).__name__}: {error}")
        ours.__cause__ = error
    return ours


class Worker:
    def __init__(self, driver: Driver) -> None:
        self.name = driver.name
        self.failure: BaseException | None = None
        """Why it takes no more work."""
        self._driver = driver
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: list[Any] = []
        self._due_at = float("inf")
        self._poll_at = 0.0
        self._closing = False
        self._closers: list[asyncio.Future[None]] = []
        self._thread = threading.Thread(target=self._run, name="agentflow-store", daemon=True)
        self._thread.start()

    def handle(self, connection: Connection, items: list[Any]) -> None:
        raise NotImplementedError

    def poll(self, connection: Connection) -> None:
        raise NotImplementedError

    @property
    def wants_polling(self) -> bool:
        raise NotImplementedError

    def fail(self, items: list[Any], error: BaseException) -> None:
        jobs = [item for item in items if isinstance(item, Job)]
        for job in jobs:
            job.error = as_ours(error, self.name)
        wake(job.future for job in jobs)

    def submit(self, item: object, *, linger: bool = False) -> None:
        with self._lock:
            if self.failure is None:
                self._queue.append(item)
                due_at = time.monotonic() + LINGER_SECONDS if linger else 0.0
                if due_at < self._due_at:
                    self._due_at = due_at
                    self._changed.notify()
                return
        self.fail([item], self.failure)

    def stop(self) -> None:
        """It ends once all that was handed to it is done."""
        with self._lock:
            self._closing = True
            self._changed.notify()

    async def stopped(self) -> None:
        future = asyncio.get_running_loop().create_future()
        with self._lock:
            if self.failure is None:
                self._closers.append(future)
            else:
                future.set_result(None)
        await future
        self._thread.join()  # it has nothing left to do but exit

    def wait(self) -> bool:
        with self._lock:
            while not self._closing:
                due_at = min(self._due_at, self._poll_at) if self.wants_polling else self._due_at
                if (seconds := due_at - time.monotonic()) <= 0:
                    return True
                self._changed.wait(min(seconds, 3600))
            return bool(self._queue)

    def drain(self, connection: Connection) -> None:
        while True:
            if self.wants_polling and time.monotonic() >= self._poll_at:
                with suppress(StoreError):  # whoever next needs the store hears of it
                    self.poll(connection)
                self._poll_at = time.monotonic() + POLL_SECONDS
            with self._lock:
                if not self._queue or not (self._closing or self._due_at <= time.monotonic()):
                    return
                items, self._queue, self._due_at = self._queue, [], float("inf")
            try:
                self.handle(connection, items)
            except BaseException as error:
                self.fail(items, error)
                raise

    def _run(self) -> None:
        failure: BaseException = StoreError(f"The store {self.name} is closed.")
        try:
            self._driver.serve(self)
        except BaseException as error:
            failure = error
        with self._lock:
            self.failure = failure
            items, self._queue = self._queue, []
        self.fail(items, failure)
        wake(self._closers)


def make_way_for(job: asyncio.Future[None]) -> None:
    """Pause the job's event loop for a twentieth of the time while the job is late, to let the store's thread run.

    Python hands the GIL to a waiting thread once another has held it for 5 ms on end. A loop that is never idle, but
    whose passes are shorter, drops it in each `select` and has it back before the waiter wakes. One commit would then
    take seconds.
    """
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
