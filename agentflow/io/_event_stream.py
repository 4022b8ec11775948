"""Streams that take a chat as AG2's events, in place of the text that would be printed."""

from __future__ import annotations

import asyncio
import logging
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from .._concurrency.bridge import call_errand, in_event_loop, in_thread
from .._console.listener import Listener
from .._values.errors import ConfigError, InputUnavailable, RunCancelled
from .._values.messages import Message, copied
from .._values.secrets import scrub
from ..events import agent_events
from ..events.base_event import get_event_classes
from ..events.client_events import StreamEvent
from ..events.print_event import PrintEvent

_CLASSES: dict[str, Any] = dict(get_event_classes())
"""A copy, since a program's own class may take one of these names later."""
_KINDS = {"tool_responses": "tool_response", "tool_calls": "tool_call", "function_call": "function_call"}


class EventStream(Listener):
    """`send` and `input` may block, so by default a chat calls them off the event loop."""

    @abstractmethod
    def send(self, message: Any) -> None:
        """Take one event of a chat."""

    async def _send(self, event: Any) -> None:
        await call_errand(self.send, event)

    async def ask(self, prompt: str) -> str:
        return await in_thread(self.input, prompt)

    def print(self, *objects: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
        self.send(PrintEvent(*objects, sep=sep, end=end))

    async def note(self, kind: str, **fields: Any) -> None:
        await self._send(_CLASSES[kind](**copied(fields)))

    def tell(self, kind: str, **fields: Any) -> None:
        self.send(_CLASSES[kind](**copied(fields)))

    async def message(self, sender: str, recipient: str, message: Message) -> None:
        kind = next((kind for key, kind in _KINDS.items() if message.get(key)), "text")
        if message.get("role") == "function":
            kind = "function_response"
        fields = {key: value for key, value in copied(message).items() if value is not None and key != "uuid"}
        await self._send(_CLASSES[kind](**fields | {"sender": sender, "recipient": recipient}))

    async def next_speaker(self, name: str) -> None:
        await self._send(agent_events.GroupChatRunChatEvent(speaker=name))

    async def token(self, text: str) -> None:
        await self._send(StreamEvent(content=text))


class _Sender(EventStream):
    """Passes events to a program's own stream, from one chat at a time."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._lock = threading.RLock()

    def send(self, message: Any) -> None:
        with self._lock, suppress(BrokenPipeError):
            self._stream.send(message)

    def input(self, prompt: str = "", *, password: bool = False) -> str:
        return str(self._stream.input(prompt, password=password))


_senders: WeakValueDictionary[int, _Sender] = WeakValueDictionary()
_senders_lock = threading.Lock()


def sender_to(stream: Any) -> EventStream:
    """Chats that send to one stream at the same time get the same sender, and so the same lock."""
    with _senders_lock:
        return _senders.setdefault(id(stream), _Sender(stream))


class EventQueue(EventStream):
    """Holds a chat's events until they are read, on any thread or loop.

    With `steps`, it holds only the events for which that is true, and the chat waits at each for the reader.
    """

    def __init__(self, *, steps: Callable[[Any], bool] | None, responds_async: bool) -> None:
        self._steps, self._responds_async = steps, responds_async
        self._lock = threading.RLock()
        self._unread: deque[tuple[Any, Future[None] | None]] = deque()
        self._watchers: list[tuple[Callable[[], object], Future[None]]] = []
        self._waits: set[Future[Any]] = set()
        self._refusal: str | None = None
        self._is_abandoned = False
        self.questions: set[Future[str]] = set()
        self.has_ended = False

    def when(self, condition: Callable[[], object]) -> Future[None]:
        """A future that is done once the condition holds, which is checked whenever an event comes."""
        future: Future[None] = Future()
        with self._lock:
            self._watchers.append((condition, future))
            self._wake()
        return future

    def has_news(self) -> bool:
        return self.has_ended or bool(self._unread)

    def take(self) -> tuple[Any, Callable[[], None]] | None:
        """The next event, and the function to call when the chat may go on from it."""
        with self._lock:
            if not self._unread:
                return None
            event, seen = self._unread.popleft()
        return event, partial(_settle, seen, None)

    def end(self, *last_events: Any) -> None:
        with self._lock:
            self._unread += [(event, None) for event in last_events if self._wants(event)]
            self.has_ended = True
            self._wake()
        if self._is_abandoned:
            self.abandon()

    def close(self) -> None:
        """The chat is being stopped, so whatever waits for the reader fails."""
        with self._lock:
            self._refusal = "This chat was stopped by the reader of its events."
            waits = list(self._waits)
        for future in waits:
            _fail(future, self._refusal)

    def abandon(self) -> None:
        """Nobody can read any more. The chat goes on, but not past a question that nobody has seen."""
        with self._lock:
            self._is_abandoned = True
            unread, self._unread = self._unread, deque()
        for event, seen in unread:
            _fail(seen, _NO_READER)
            if isinstance(event, agent_events.ErrorEvent):
                _log_unread(event)

    def send(self, message: Any) -> None:
        if self._steps is None or in_event_loop() or isinstance(message, PrintEvent):
            self._put(message, None)
        elif self._wants(message):
            seen = self._new_wait()
            self._put(message, seen)
            seen.result()

    async def _send(self, event: Any) -> None:
        if self._steps is None:
            self._put(event, None)
        elif self._wants(event):
            seen = self._new_wait()
            self._put(event, seen)
            await asyncio.wrap_future(seen)

    async def ask(self, prompt: str) -> str:
        return await asyncio.wrap_future(self._question(prompt, password=False))

    def input(self, prompt: str = "", *, password: bool = False) -> str:
        if in_event_loop():
            raise InputUnavailable("Waiting for an answer here would stop the event loop. Await a_get_human_input.")
        return self._question(prompt, password).result()

    def _question(self, prompt: str, password: bool) -> Future[str]:
        answer, seen = self._new_wait(), Future[None]()

        def respond(text: str) -> None:
            if not isinstance(text, str):
                raise ConfigError(f"The answer to a question must be a str, not {text!r:.80}.")
            _settle(answer, text)

        async def a_respond(text: str) -> None:
            respond(text)

        def unless_seen(_: object) -> None:
            if seen.exception() is not None:
                _fail(answer, _NO_READER)

        seen.add_done_callback(unless_seen)
        self.questions.add(answer)
        answer.add_done_callback(self.questions.discard)
        responder = a_respond if self._responds_async else respond
        self._put(agent_events.InputRequestEvent(prompt=prompt, password=password, respond=responder), seen)
        return answer

    def _wants(self, event: Any) -> bool:
        return self._steps is None or self._steps(event)

    def _put(self, event: Any, seen: Future[None] | None) -> None:
        with self._lock:
            if self._is_abandoned:
                _fail(seen, _NO_READER)
            elif self._wants(event):
                self._unread.append((event, seen))
                self._wake()

    def _wake(self) -> None:
        for condition, future in self._watchers:
            if condition():
                _settle(future, None)
        self._watchers = [watcher for watcher in self._watchers if not watcher[1].done()]

    def _new_wait(self) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._refusal is not None:
                raise RunCancelled(self._refusal)
            self._waits.add(future)
        future.add_done_callback(self._waits.discard)
        return future


_NO_READER = "This chat has a question, but the program has dropped the response through which it would be asked."


def _log_unread(failure: Any) -> None:
    error = failure.content.error
    if not isinstance(error, RunCancelled):
        logging.getLogger("agentflow").error("A run failed, and nothing read its response: %s", scrub(repr(error)))


def _settle(future: Future[Any] | None, value: Any) -> None:
    if future is not None:
        with suppress(InvalidStateError):  # It has its outcome, or the chat is over.
            future.set_result(value)


def _fail(future: Future[Any] | None, reason: str) -> None:
    if future is not None:
        with suppress(InvalidStateError):
            future.set_exception(RunCancelled(reason))
