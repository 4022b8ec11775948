"""Telling a flow's tasks apart in a way that is the same in every attempt.

Tasks that ask the very same thing must each get their own answer back, whichever of them happens to ask first.
"""

from __future__ import annotations

import asyncio
import gc
import math
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

import anyio.abc

from .._concurrency.bridge import line_of_work
from .._concurrency.loop_resources import loop_resources

Position = tuple[Any, ...]
"""The id of a line's last call. Before its first, the position of the line that started it, and its number there."""
Kind = Literal["main", "task", "other"]
"""The flow's function, a task whose start and end are seen, or a thread or a task of the program's own factory."""
Living = dict["Line", "asyncio.Task[Any] | None"]


@dataclass(slots=True, eq=False)
class Line:
    """A task or a thread of a flow."""

    kind: Kind = "other"
    position: Position = (None,)
    parent: Line | None = None
    living: Living | None = None
    """In a resumed flow, all its lines that have not ended."""
    started: int = 0
    """How many lines it has started since it came to its position."""


_TASK_GROUPS = (asyncio.TaskGroup, anyio.abc.TaskGroup)
_of_task: WeakKeyDictionary[Any, Line] = WeakKeyDictionary()
_inherited: ContextVar[Line | None] = ContextVar("agentflow_line", default=None)


def begin_lines(living: Living | None) -> None:
    """Call this in the task of a flow's function, while it holds the loop's resources."""
    _of_task[line_of_work()] = line = Line("main", living=living)
    _inherited.set(line)
    if living is not None:
        living[line] = asyncio.current_task()
    loop = asyncio.get_running_loop()
    if name_new_tasks(loop):
        loop_resources().get("task factory", lambda: loop, _remove_factory)


def name_new_tasks(loop: asyncio.AbstractEventLoop) -> bool:
    """A program's own task factory stays, since anyio has to see whether that starts tasks eagerly."""
    if loop.get_task_factory() is not None:
        return False
    loop.set_task_factory(_new_task)
    return True


def own_line() -> tuple[Line, Kind]:
    """A thread goes on with the line whose context it was given. Other threads may share that line."""
    task = line_of_work()
    if task is None:
        return _inherited.get() or Line(), "other"
    line = _of_task.get(task)
    if line is None:
        inherited = _inherited.get()
        _follow(task, line := Line(living=inherited.living if inherited else None))
    return line, line.kind


def context_of_new_line() -> Context:
    """For a new thread."""
    line, context = _new_line("other")
    if line.living is not None:
        line.living[line] = None
    return context


def give_own_line(context: Context) -> Callable[[object], object]:
    """For a pool's job that runs in a copy of this context. Call the result when the job has ended."""
    inherited = _inherited.get()
    if inherited is None or context.get(_inherited) is not inherited:
        return lambda _: None
    line = _new_line("other")[0]
    context.run(_inherited.set, line)
    living = {} if line.living is None else line.living
    living[line] = None
    return lambda _: living.pop(line, None)


def sleep_of(task: asyncio.Task[Any] | None) -> object:
    """The call of `asyncio.sleep` that the task is in, if that will end."""
    for awaited in _awaited_by(task):
        if awaited.cr_code is asyncio.sleep.__code__ and awaited.cr_frame.f_locals["delay"] < math.inf:
            return awaited
    return None


def waits_for_a_lock(task: asyncio.Task[Any] | None) -> bool:
    """Or for a semaphore. Only those of asyncio and anyio count, since time alone may release another kind."""
    calls = ((awaited.cr_frame.f_globals.get("__package__") or "", awaited.__name__) for awaited in _awaited_by(task))
    return any(name == "acquire" and package.partition(".")[0] in ("asyncio", "anyio") for package, name in calls)


def waits_for_tasks(task: asyncio.Task[Any] | None) -> bool:
    """It is at the end of a task group, in `asyncio.wait` with no timeout, or awaits a task or a `gather`."""
    chain = list(_awaited_by(task))
    for awaited in chain:
        if awaited.cr_code is asyncio.wait.__code__:
            return awaited.cr_frame.f_locals["timeout"] is None
        if awaited.__name__ == "__aexit__" and isinstance(awaited.cr_frame.f_locals.get("self"), _TASK_GROUPS):
            return True
    # Only the collector shows which future an `await` holds. Those of sockets, threads and events are plain ones.
    held = gc.get_referents(chain[-1].cr_await) if chain else []
    return any(isinstance(future, asyncio.Future) and type(future) is not asyncio.Future for future in held)


def _awaited_by(task: asyncio.Task[Any] | None) -> Iterator[Any]:
    awaited: Any = task and task.get_coro()
    while getattr(awaited, "cr_frame", None):
        yield awaited
        awaited = awaited.cr_await


def _new_line(kind: Kind) -> tuple[Line, Context]:
    parent, context = own_line()[0], copy_context()
    parent.started += 1
    line = Line(kind, (*parent.position, parent.started), parent, parent.living)
    context.run(_inherited.set, line)
    return line, context


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
    if _inherited.get() is None:
        return asyncio.Task(coroutine, loop=loop, **options)
    line, context = _new_line("task")
    if line.parent is not None and line.parent.kind == "other":
        line.kind = "other"  # Nobody sees whether its parent is still to start it.
    if options.get("context") is None:
        options["context"] = context
    task = asyncio.Task(coroutine, loop=loop, **options)
    _follow(task, line)
    return task


def _follow(task: Any, line: Line) -> None:
    _of_task[task], living = line, line.living
    if living is not None:
        living[line] = task
        task.get_loop().call_soon_threadsafe(task.add_done_callback, lambda _: living.pop(line, None))


async def _remove_factory(loop: asyncio.AbstractEventLoop) -> None:
    if loop.get_task_factory() is _new_task:
        loop.set_task_factory(None)
