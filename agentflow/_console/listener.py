"""A stream that takes the parts of a chat as they are, in place of the text that would be printed."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeGuard

from .._concurrency.bridge import is_async
from .._values.messages import Message
from .iostream import IOConsole, IOStream


class Listener(IOStream):
    @abstractmethod
    async def message(self, sender: str, recipient: str, message: Message) -> None:
        """Take a message that one agent sent to another."""

    @abstractmethod
    async def next_speaker(self, name: str) -> None:
        """Take the name of a group's next speaker."""

    @abstractmethod
    async def token(self, text: str) -> None:
        """Take a piece of a reply as it streams."""

    @abstractmethod
    async def note(self, kind: str, **fields: Any) -> None:
        """Something happened that is never printed. Its kind and fields are those of one of AG2's events."""

    @abstractmethod
    def tell(self, kind: str, **fields: Any) -> None:
        """`note` for plain code."""

    @abstractmethod
    async def ask(self, prompt: str) -> str:
        """Put a question to the person, and return the answer."""


_STOCK_SEND = IOConsole.send
_adapter: Callable[[IOStream], Listener] | None = None


def set_adapter(adapter: Callable[[IOStream], Listener]) -> None:
    """Say how to make a listener of a program's stream that has `send`. `agentflow.io` does, as it knows the events."""
    global _adapter
    _adapter = adapter


def listener() -> Listener | None:
    """The current stream if it is one, or else one that leads to the `send` of a program's own stream."""
    stream = IOStream.get_default()
    if _is_listener(stream):
        return stream
    send = getattr(stream, "send", None)
    if _adapter is None or send is None or getattr(send, "__func__", None) is _STOCK_SEND or is_async(send):
        return None
    return _adapter(stream)


def report(kind: str, text: str, **fields: Any) -> None:
    """Print the text, or give a listener the event that prints it."""
    stream = listener()
    if stream is None:
        IOStream.get_default().print(text, flush=True)
    else:
        stream.tell(kind, text=text, **fields)


def input_listener() -> Listener | None:
    """The current stream, if it is a listener, which also takes the questions."""
    stream = IOStream.get_default()
    return stream if _is_listener(stream) else None


def _is_listener(stream: IOStream) -> TypeGuard[Listener]:
    # `isinstance` is slow for the subclass of a protocol.
    return Listener in type(stream).__mro__
