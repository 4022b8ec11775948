"""An error as the text that a store keeps, and that text as an error again.

Nothing that a store names is imported, and no code of the user's classes is run to build one.
"""

from __future__ import annotations

import builtins
import sys
from contextlib import suppress
from typing import Any

from .._values import errors
from .._values.errors import AgentflowError
from .._values.results import ChatId


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def note_chat(error: BaseException, chat_id: ChatId, sender: str, recipient: str) -> None:
    """A description leaves notes out, so a rebuilt error needs this one again."""
    error.add_note(f"In chat {chat_id!r} ({sender} to {recipient}).")


def error_from(description: str) -> Exception:
    """A description names no module, so only our own classes and Python's are rebuilt."""
    name, _, text = description.partition(": ")
    module = errors if name in vars(errors) else builtins
    if name not in vars(module) or name.startswith("Stop"):  # raising one of those would end an iterator
        return AgentflowError(description)
    return rebuilt(module.__name__, name, text)


def rebuilt(module: str, name: str, text: str) -> Exception:
    """An error that says `text`, and is of that class if the program has loaded it."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or issubclass(kind, BaseExceptionGroup):
        return AgentflowError(f"{name}: {text}")
    with suppress(Exception):
        if str(error := _made(kind, text)) == text:
            return error
    # Its text comes from parts that were not recorded, so a subclass of the same name says it.
    body = {"__module__": module, "__str__": lambda _: text, "__getattr__": object.__getattribute__}
    for base in kind.__mro__:
        with suppress(TypeError):  # some classes allow no subclass
            return _blank(type(kind.__name__, (base,), body), text)
    return AgentflowError(f"{name}: {text}")


def _made(kind: type[Exception], text: str) -> Exception:
    """Our own constructors give an error its attributes."""
    return kind(text) if kind.__module__ in (errors.__name__, builtins.__name__) else _blank(kind, text)


def _blank(kind: Any, text: str) -> Exception:
    error: Exception = next(base for base in kind.__mro__ if base.__module__ == "builtins").__new__(kind)
    error.args = (text,)
    return error
