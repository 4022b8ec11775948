"""What AG2's `run` and `run_iter` return: a chat that works apart from its caller, and its events and result."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from typing import Any
from uuid import uuid4

from .._concurrency.bridge import call, in_event_loop
from .._state.context import here
from .._values.errors import ConfigError
from .._values.left_out import NO_SUBMODULES
from .._values.messages import Message
from ..events.agent_events import ErrorEvent, InputRequestEvent, RunCompletionEvent
from ._background import BackgroundChat, Cost, CostBreakdown, Ending, TaskChat, ThreadChat, Usage
from ._event_stream import EventQueue
from .processors import AsyncConsoleEventProcessor, ConsoleEventProcessor

__all__ = [
    "AsyncRunIterResponse",
    "AsyncRunResponse",
    "AsyncRunResponseProtocol",
    "Cost",
    "CostBreakdown",
    "Ending",
    "RunIterResponse",
    "RunResponse",
    "RunResponseProtocol",
    "Usage",
]
__path__ = NO_SUBMODULES


class _Response:
    above_run = None

    def __init__(self, agents: Iterable[Any]) -> None:
        self.uuid, self.agents = uuid4(), list(agents)

    def set_ui_tools(self, tools: list[Any]) -> None:
        """`set_ui_tools` on each of its agents that has a model."""
        for agent in self.agents:
            if agent.llm_config:
                agent.set_ui_tools(tools)


class _Background(_Response):
    def __init__(self, chat: ThreadChat | TaskChat, agents: Iterable[Any]) -> None:
        super().__init__(agents)
        self._queue = chat.queue
        self._reader: object = None
        weakref.finalize(self, chat.queue.abandon).atexit = False
        # Inside another chat, work in the background could outlive that chat and its budget.
        if here() is None:
            chat.start()

    def _ended_or_stuck(self) -> Future[None]:
        """The reader of the events cannot answer a question while it waits for the result."""
        queue = self._queue
        is_reader = self._reader is _task_or_thread()
        return queue.when(lambda: queue.has_ended or (is_reader and queue.questions))

    def _refuse_if_stuck(self) -> None:
        if not self._queue.has_ended:
            raise ConfigError("This chat has no result yet: it waits for an answer. Read on in its `events`.")


def _task_or_thread() -> object:
    return asyncio.current_task() if in_event_loop() else threading.current_thread()


class RunResponse(_Background):
    """`work` starts at once on a thread of its own. Each part of the result waits for its end.

    `events` gives each event once, and leaving the loop does not stop the chat. `cancel()`, Ctrl-C and an error in
    `process()` do. Plain callbacks run on the chat's thread.
    """

    def __init__(self, work: Callable[[], Ending], agents: Iterable[Any] = ()) -> None:
        self._chat = ThreadChat(work, EventQueue(steps=None, responds_async=False))
        super().__init__(self._chat, agents)

    @property
    def events(self) -> Iterator[Any]:
        """The unread events. Leaving the loop does not stop the chat, and a later loop goes on from there."""
        self._reader = _task_or_thread()
        yield from self._chat.events(stops_when_left=False)

    def process(self, processor: Any = None) -> None:
        """Print the chat and ask its questions until it ends, or have `processor.process(response)` do that."""
        chat = self._chat
        self._reader = _task_or_thread()
        if processor is None and chat.claim_start():
            with chat.recording():  # It is a part of the enclosing chat, and stops with it.
                chat.ending = chat.work()
            chat.outcome()
            return
        try:
            (processor or ConsoleEventProcessor()).process(self)
        except BaseException as error:
            chat.stop(at_once=isinstance(error, KeyboardInterrupt))
            raise

    def cancel(self) -> None:
        """Stop the chat, and wait until it has stopped."""
        self._chat.stop()

    def _ending(self) -> Ending:
        if self._reader is None:
            self.process()
        try:
            self._ended_or_stuck().result()
        except KeyboardInterrupt:
            self._chat.stop(at_once=True)
            raise
        self._refuse_if_stuck()
        return self._chat.outcome()

    @property
    def messages(self) -> list[Message]:
        """The chat's history. This waits for the chat to end."""
        return self._ending().result.chat_history

    @property
    def summary(self) -> Any:
        """The chat's summary. This waits for the chat to end."""
        return self._ending().result.summary

    @property
    def cost(self) -> Cost:
        """What the chat cost. This waits for the chat to end."""
        return Cost.from_raw(self._ending().result.cost)

    @property
    def last_speaker(self) -> str | None:
        """The name of the agent that spoke last. This waits for the chat to end."""
        return self._ending().last_speaker

    @property
    def context_variables(self) -> Any:
        """The chat's context variables. This waits for the chat to end."""
        return self._ending().context_variables


class AsyncRunResponse(_Background):
    """`work` starts at once as a task. The parts of the result are awaited."""

    def __init__(self, work: Callable[[], Awaitable[Ending]], agents: Iterable[Any] = ()) -> None:
        self._chat = TaskChat(work, EventQueue(steps=None, responds_async=True))
        super().__init__(self._chat, agents)

    @property
    async def events(self) -> AsyncIterator[Any]:
        """The unread events. Leaving the loop does not stop the chat, but cancelling it does."""
        self._reader = _task_or_thread()
        async with aclosing(self._chat.events(stops_when_left=False)) as events:
            async for event in events:
                yield event

    async def process(self, processor: Any = None) -> None:
        """Print the chat and ask its questions until it ends, or have `processor.process(response)` do that."""
        self._reader = _task_or_thread()
        try:
            await call((processor or AsyncConsoleEventProcessor()).process, self)
        except BaseException:
            await self.cancel()
            raise

    async def cancel(self) -> None:
        """Stop the chat, and wait until it has stopped."""
        await self._chat.stop()

    async def _ending(self) -> Ending:
        if self._reader is None:
            await self.process()
        await asyncio.wrap_future(self._ended_or_stuck())
        self._refuse_if_stuck()
        return self._chat.outcome()

    @property
    async def messages(self) -> list[Message]:
        """The chat's history. Awaiting it waits for the chat to end."""
        return (await self._ending()).result.chat_history

    @property
    async def summary(self) -> Any:
        """The chat's summary. Awaiting it waits for the chat to end."""
        return (await self._ending()).result.summary

    @property
    async def cost(self) -> Cost:
        """What the chat cost. Awaiting it waits for the chat to end."""
        return Cost.from_raw((await self._ending()).result.cost)

    @property
    async def last_speaker(self) -> str | None:
        """The name of the agent that spoke last. Awaiting it waits for the chat to end."""
        return (await self._ending()).last_speaker

    @property
    async def context_variables(self) -> Any:
        """The chat's context variables. Awaiting it waits for the chat to end."""
        return (await self._ending()).context_variables


RunResponseProtocol = RunResponse
AsyncRunResponseProtocol = AsyncRunResponse


class _Stepped(_Response):
    """The parts of the result are None, or empty, until the chat has succeeded."""

    _chat: BackgroundChat

    @staticmethod
    def _new_queue(yield_on: Sequence[type] | None) -> EventQueue:
        kinds = tuple(yield_on or [object])
        if not all(isinstance(kind, type) for kind in kinds):
            raise ConfigError(f"`yield_on` takes classes of events, such as TextEvent, not {yield_on!r:.80}.")

        def steps(event: object) -> bool:
            is_wanted = isinstance(event, (InputRequestEvent, *kinds))
            return is_wanted and not isinstance(event, (RunCompletionEvent, ErrorEvent))

        return EventQueue(steps=steps, responds_async=False)

    @property
    def messages(self) -> list[Message]:
        """The chat's history, once the chat has ended."""
        return self._chat.ending.result.chat_history if self._chat.ending else []

    @property
    def summary(self) -> Any:
        """The chat's summary, once the chat has ended."""
        return self._chat.ending and self._chat.ending.result.summary

    @property
    def cost(self) -> Cost | None:
        """What the chat cost, once the chat has ended."""
        return Cost.from_raw(self._chat.ending.result.cost) if self._chat.ending else None

    @property
    def last_speaker(self) -> str | None:
        """The name of the agent that spoke last, once the chat has ended."""
        return self._chat.ending.last_speaker if self._chat.ending else None

    @property
    def context_variables(self) -> Any:
        """The chat's context variables, once the chat has ended."""
        return self._chat.ending and self._chat.ending.context_variables


class RunIterResponse(_Stepped):
    """`work` starts with the loop over this, waits at each event, and is stopped if the loop is left."""

    _chat: ThreadChat

    def __init__(
        self, work: Callable[[], Ending], agents: Iterable[Any] = (), yield_on: Sequence[type] | None = None
    ) -> None:
        super().__init__(agents)
        self._chat = ThreadChat(work, self._new_queue(yield_on))

    def __iter__(self) -> Iterator[Any]:
        return self._chat.events(stops_when_left=True)


class AsyncRunIterResponse(_Stepped):
    """`RunIterResponse` for `async for`."""

    _chat: TaskChat

    def __init__(
        self, work: Callable[[], Awaitable[Ending]], agents: Iterable[Any] = (), yield_on: Sequence[type] | None = None
    ) -> None:
        super().__init__(agents)
        self._chat = TaskChat(work, self._new_queue(yield_on))

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._chat.events(stops_when_left=True)
