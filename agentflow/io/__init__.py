"""Streams that chats print to and read from."""

import typing as _typing

from .._console.iostream import InputStream, IOConsole, IOStream, OutputStream
from .._console.listener import Listener as _Listener
from .._console.listener import set_adapter as _set_adapter
from .._values.left_out import explain_missing

if _typing.TYPE_CHECKING:
    from .websockets import IOWebsockets

__all__ = ["IOConsole", "IOStream", "IOWebsockets", "InputStream", "OutputStream"]


def _sender_to(stream: IOStream) -> _Listener:
    from ._event_stream import sender_to  # The classes of the events are slow to load.

    return sender_to(stream)


_set_adapter(_sender_to)


def __getattr__(name: str) -> object:
    if name == "IOWebsockets":
        from .websockets import IOWebsockets

        return IOWebsockets
    raise explain_missing(__name__, name)
