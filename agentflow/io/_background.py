"""A chat that works apart from its caller, on a thread or as a task, and what it ends with."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from .._concurrency.bridge import POLL_SECONDS, StopButton, new_thread
from .._console.iostream import IOStream
from .._values.errors import RunCancelled
from .._values.results import ChatResult
from ..events.agent_events import ErrorEvent, RunCompletionEvent, TerminationEvent
from ._event_stream import EventQueue

_tasks: set[asyncio.Task[None]] = set()
"""An event loop holds its tasks only weakly."""


@dataclass(frozen=True, slots=True)
class Ending:
    """What the work of a response returns."""

    result: ChatResult
    last_speaker: str | None
    context_variables: Any = None
    sender: str = ""
    recipient: str | None = None


class Usage(dict[str, Any]):
    """One model's part of a cost. Its keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This cost has no {name!r}.")
        return self[name]

    def model_dump(self, **_: Any) -> dict[str, Any]:
        """The figures as a plain dict."""
        return dict(self)


class CostBreakdown(Usage):
    """`total_cost`, and the usage of each model."""

    @property
    def models(self) -> dict[str, Usage]:
        """Cost and tokens by model."""
        return {model: Usage(row) for model, row in self.items() if model != "total_cost"}

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return {"total_cost": self.total_cost, "models": {name: dict(row) for name, row in self.models.items()}}


class Cost(Usage):
    """A result's `cost`, whose keys are attributes too."""

    @classmethod
    def from_raw(cls, data: dict[str, Any]) -> Self:
        """Build one from a `ChatResult`'s `cost`."""
        return cls({kind: CostBreakdown(summary) for kind, summary in data.items()})

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return {kind: summary.model_dump() for kind, summary in self.items()}


class BackgroundChat:
    """The work and its outcome. It does not refer to its response, so that we learn when that has been dropped."""

    def __init__(self, work: Callable[[], Any], queue: EventQueue) -> None:
        self.work, self.queue = work, queue
        self.ending: Ending | None = None
        self._error: BaseException | None = None
        self._context = copy_context()
        self._unstarted = threading.Lock()

    def claim_start(self) -> bool:
        """True only for the first caller, so that a chat that failed or was stopped is not paid for again."""
        return self._unstarted.acquire(blocking=False)

    def ended(self) -> Future[None]:
        return self.queue.when(lambda: self.queue.has_ended)

    def outcome(self) -> Ending:
        if self.ending is not None:
            return self.ending
        assert self._error is not None
        raise self._error

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            yield
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._fail(RunCancelled("This chat was stopped, so it has no result."))
            raise
        except BaseException as error:
            self._fail(error)
        else:
            self.queue.end(*_last_events(self.outcome()))

    def _fail(self, error: BaseException) -> None:
        self._error = error
        self.queue.end(ErrorEvent(error=error))


class ThreadChat(BackgroundChat):
    _thread: threading.Thread | None = None

    def start(self) -> None:
        if self.claim_start():
            self._button = StopButton()
            self._thread = new_thread(partial(self._context.run, self._run), "agentflow-run")
            self._thread.start()

    def _run(self) -> None:
        self._button.install()
        try:
            with IOStream.set_default(self.queue), self.recording():
                self.ending = self.work()
        except (asyncio.CancelledError, KeyboardInterrupt):
            return

    def join(self) -> Ending:
        self.start()
        self.ended().result()
        return self.outcome()

    def stop(self, *, at_once: bool = False) -> None:
        """It waits for a plain callback that is at work, unless `at_once` is set."""
        self.queue.close()
        if self.claim_start():
            self._fail(RunCancelled("This chat was stopped before it began."))
        thread = self._thread
        if thread is None:
            return
        self._button.press()
        while thread.is_alive() and thread is not threading.current_thread() and not sys.is_finalizing():
            if at_once and self._button.has_ended_the_work:
                return
            thread.join(POLL_SECONDS)

    def events(self, *, stops_when_left: bool) -> Iterator[Any]:
        self.start()
        try:
            while True:
                self.queue.when(self.queue.has_news).result()
                has_ended = self.queue.has_ended
                while (taken := self.queue.take()) is not None:
                    yield taken[0]
                    taken[1]()
                if has_ended:
                    break
        except GeneratorExit:
            if stops_when_left:
                self.stop()
            raise
        except KeyboardInterrupt:
            self.stop(at_once=True)
            raise
        self.outcome()


class TaskChat(BackgroundChat):
    _task: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self.claim_start():
            # Not a task group: its cancel scope would reach the reader, between two events.
            self._task = asyncio.create_task(self._run(), context=self._context)
            _tasks.add(self._task)
            self._task.add_done_callback(self._forget)

    async def _run(self) -> None:
        with IOStream.set_default(self.queue), self.recording():
            self.ending = await self.work()

    def _forget(self, task: asyncio.Task[None]) -> None:
        _tasks.discard(task)
        if not self.queue.has_ended:
            self._fail(RunCancelled("This chat was stopped before it began."))

    async def join(self) -> Ending:
        self.start()
        await asyncio.wrap_future(self.ended())
        return self.outcome()

    async def stop(self) -> None:
        self.start()
        assert self._task is not None
        self._task.cancel()
        self.queue.close()
        await asyncio.wait([self._task])

    async def events(self, *, stops_when_left: bool) -> AsyncGenerator[Any, None]:
        self.start()
        try:
            while True:
                await asyncio.wrap_future(self.queue.when(self.queue.has_news))
                has_ended = self.queue.has_ended
                while (taken := self.queue.take()) is not None:
                    yield taken[0]
                    taken[1]()
                if has_ended:
                    break
        except (GeneratorExit, asyncio.CancelledError) as error:
            if stops_when_left or isinstance(error, asyncio.CancelledError):
                await self.stop()
            raise
        self.outcome()


def _last_events(ending: Ending) -> list[Any]:
    result = ending.result
    return [
        TerminationEvent(termination_reason=result.stop_reason, sender=ending.sender, recipient=ending.recipient),
        RunCompletionEvent(
            summary=result.summary,
            history=result.chat_history,
            cost=Cost.from_raw(result.cost),
            last_speaker=ending.last_speaker,
            context_variables=ending.context_variables,
        ),
    ]
