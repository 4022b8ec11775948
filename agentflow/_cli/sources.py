"""From `FILE.py:NAME` to a queue."""

from __future__ import annotations

import argparse
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from .._queue.entry import placeholders
from .._queue.flow import FlowFunction
from .._queue.plan import Queue
from .._values.errors import AgentflowError, ConfigError
from .._values.spelling import suggestion
from ..agentchat._flow import Flow, flow
from . import values
from .exits import BrokenFile, read_bytes

DEFAULT_NAMES = ("queue", "chat_queue", "chats", "flow", "QUEUE", "CHAT_QUEUE", "CHATS")


def add_arguments(parser: argparse.ArgumentParser, *, is_required: bool = True) -> None:
    parser.add_argument(
        "source",
        nargs=None if is_required else "?",
        metavar="FILE.py[:NAME]",
        help="NAME is a flow, a queue, or a function that makes one from the inputs "
        "(default: queue, chat_queue, chats or flow, or the file's only queue)",
    )
    parser.add_argument(
        "--input",
        dest="inputs",
        metavar="NAME=VALUE",
        type=values.pair,
        action="append",
        default=[],
        help="fills {NAME} in a queue's messages, or goes to the function; repeatable",
    )


@dataclass(frozen=True, slots=True)
class Source:
    """What `FILE.py:NAME` names: a flow, a queue, or a function that makes a queue."""

    path: Path
    name: str
    value: Any

    @property
    def location(self) -> str:
        return f"{self.path}:{self.name}"

    @property
    def is_callable(self) -> bool:
        return callable(self.value)

    @property
    def function(self) -> FlowFunction | None:
        return self.value._flow if isinstance(self.value, Flow) else None

    def inputs_from(self, given: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """With none given, a plain queue's braces are not placeholders."""
        return dict(given or {}) if given or self.is_callable else None

    async def queue(self, inputs: Mapping[str, Any] | None) -> Queue:
        queue: Queue = self.value
        if self.is_callable:
            arguments = self._arguments(_Inputs(inputs or {}))
            with _blaming(self.path):
                made = self.value(*arguments)
                queue = await made if inspect.isawaitable(made) else made
        if not isinstance(queue, list | tuple):
            verb = "returned" if self.is_callable else "is"
            raise ConfigError(f"{self.location} {verb} a {type(queue).__name__}. A queue is a list of dicts.")
        return queue

    def _arguments(self, inputs: _Inputs) -> tuple[Any, ...]:
        if _accepts(self.value, inputs):
            return (inputs,)
        if inputs or not _accepts(self.value):
            raise ConfigError(f"{self.location} must take one argument, the dict of inputs.")
        return ()


def load(source: str) -> Source:
    file, name = split(source)
    path = Path(os.path.abspath(os.path.expanduser(file)))
    names = vars(_imported(path))
    name = name or _default_name(path, names)
    if name not in names:
        raise ConfigError(f"{path} has no {name!r}.{suggestion(name, names)}")
    return Source(path, name, names[name])


def split(source: str) -> tuple[str, str | None]:
    """The file and the name, if there is one. A path may hold colons too."""
    file, _, name = source.rpartition(":")
    return (file, name) if file and name.isidentifier() else (source, None)


def unfilled(queue: Queue) -> str | None:
    """The name of the first thing that looks like a placeholder."""
    for keys in queue:
        message = keys.get("message")
        if isinstance(message, str):
            for name in placeholders(message):
                if name != "item" or keys.get("for_each") is None:
                    return name
    return None


def _imported(path: Path) -> ModuleType:
    text = read_bytes(path)
    # It runs under its own name, so that a neighbour that imports it gets the same agents.
    is_free = path.stem.isidentifier() and path.stem not in {*sys.modules, *sys.stdlib_module_names}
    module = ModuleType(path.stem if is_free else "__agentflow_file__")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    with _blaming(path):
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module


def _default_name(path: Path, names: Mapping[str, Any]) -> str:
    queues = [name for name, value in names.items() if _looks_like_a_queue(value)]
    for name in DEFAULT_NAMES:
        if name in queues or (callable(names.get(name)) and names[name] is not flow):
            return name
    queues = queues or [name for name in DEFAULT_NAMES if isinstance(names.get(name), list | tuple)]
    queues = queues or [name for name, value in names.items() if isinstance(value, Flow)]
    if len(queues) == 1:
        return queues[0]
    if queues:
        raise ConfigError(f"{path} has several queues: {', '.join(queues)}. Name one, as in {path.name}:{queues[0]}.")
    raise ConfigError(
        f"{path} has no queue at its top level. Call it, or a function that makes it, `queue`, "
        f"or give its name: {path.name}:NAME."
    )


def _looks_like_a_queue(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, dict) and ("recipient" in first or hasattr(first.get("pattern"), "_as_entry"))


def _accepts(function: Any, *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


class _MissingInput(KeyError):
    pass


class _Inputs(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise _MissingInput(name)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except _MissingInput as error:
        raise ConfigError(f"{path} needs an input: pass --input {error.args[0]}=VALUE.") from None
    except SystemExit as error:
        raise ConfigError(f"{path} called exit({error.code!r}) before it gave a queue.") from None
    except AgentflowError as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise BrokenFile(f"{where}: {error}") from error
    except Exception as error:
        raise BrokenFile(f"{path} gave no queue, because of this {type(error).__name__}.") from error
