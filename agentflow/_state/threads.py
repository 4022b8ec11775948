"""Threads that a callback starts. They lack its context variables, so their calls would escape the run's scope and cap.

Such a call is refused. It cannot join the run instead, because a pool's thread may later do another tenant's work.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from .._concurrency.bridge import in_event_loop
from .._values.errors import ConfigError
from .context import enclosing_run
from .lines import give_own_line

if TYPE_CHECKING:
    from .run import Run

_THREAD_STARTS = frozenset({"_thread.start_new_thread", "_thread.start_joinable_thread"})
_started_by: WeakKeyDictionary[threading.Thread, ref[Run]] = WeakKeyDictionary()


@cache
def watch_threads() -> None:
    """From now on, note which run starts each thread or gives a pool a job. Nothing else about them changes."""
    _watch_starts()
    _watch_pools()


def _watch_starts() -> None:
    if sys.version_info >= (3, 12):
        sys.addaudithook(_on_audit_event)
        return
    start = threading.Thread.start  # Python 3.11 has no audit event for it.

    @wraps(start)
    def note_and_start(thread: threading.Thread) -> None:
        _note_start(thread)
        start(thread)

    threading.Thread.start = note_and_start  # type: ignore[method-assign,assignment]


def _watch_pools() -> None:
    """A pool's threads may be older than the run, or the event loop's own."""
    submit = ThreadPoolExecutor.submit

    @wraps(submit)  # type: ignore[arg-type]
    def note_and_submit(pool: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = enclosing_run()
        if run is None or not run.is_guarded:
            return submit(pool, job, *args, **kwargs)
        context = getattr(job, "__self__", None)
        end_line = give_own_line(context) if isinstance(context, Context) else None
        future = submit(pool, partial(_work_for, ref(run), job), *args, **kwargs)
        if end_line is not None:
            future.add_done_callback(end_line)
        return future

    ThreadPoolExecutor.submit = note_and_submit  # type: ignore[method-assign,assignment]


def _work_for(run: ref[Run], job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.current_thread()
    starter = _started_by.get(thread)
    _started_by[thread] = run
    try:
        return job(*args, **kwargs)
    finally:
        if starter is None:
            del _started_by[thread]
        else:
            _started_by[thread] = starter


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _THREAD_STARTS and isinstance(thread := getattr(arguments[0], "__self__", None), threading.Thread):
        _note_start(thread)


def _note_start(thread: threading.Thread) -> None:
    # The threads that a loop starts are its shared pool's, which also does the host application's work.
    if in_event_loop():
        return
    run = enclosing_run() or _starter_of_this_thread()
    if run is not None and run.is_guarded:
        _started_by[thread] = ref(run)


def _starter_of_this_thread() -> Run | None:
    starter = _started_by.get(threading.current_thread()) if _started_by else None
    run = None if starter is None else starter()
    return None if run is None or run.ended else run


def refuse_stray_thread() -> None:
    if enclosing_run() is None and (run := _starter_of_this_thread()) is not None:
        error = ConfigError(
            "A thread that a flow, tool or callback started uses an agent outside its run's scope and budget. Hand it "
            "the context: `pool.submit(contextvars.copy_context().run, function)`, or `asyncio.to_thread`."
        )
        run.halt(error)  # Otherwise the model would get it as the tool's error, and the run would end as done.
        raise error
