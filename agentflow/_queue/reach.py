"""What a function's code refers to, which is all that can be known of a flow before it runs.

It only adds to what is checked or excused. An agent that it misses is checked at its first call, and an edit of a text
that it misses is a `RunChanged`.
"""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

_PLAIN = (str, int, float, bool, bytes)
_MOST_VALUES = 10_000
"""A flow may refer to a large table, so the search ends after the nearest values."""


def reached_by(function: Callable[..., Any]) -> list[Any]:
    """Its constants and variables, with their items and named attributes, and the same of the functions among them."""
    found: dict[int, Any] = {}
    ahead: deque[tuple[Any, tuple[str, ...]]] = deque([(function, ("__call__",))])
    while ahead and len(found) < _MOST_VALUES:
        value, names = ahead.popleft()
        if id(value) not in found:
            found[id(value)] = value
            if type(value) is FunctionType:
                names = tuple(name for code in _codes(value.__code__) for name in code.co_names)
            ahead.extend((part, names) for part in islice(_parts(value, names), max(0, _MOST_VALUES - len(ahead))))
    return list(found.values())


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _parts(value: Any, names: tuple[str, ...]) -> Iterator[Any]:
    """It runs none of the program's code, such as a property or a lazy object's hooks."""
    kind = type(value)
    if kind is FunctionType:
        yield from _parts_of_function(value, names)
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif kind is partial:
        yield from (value.func, value.args, value.keywords)
    elif kind is dict:
        yield from list(islice(value.values(), _MOST_VALUES))
    elif kind in (list, tuple):
        yield from value
    elif kind not in _PLAIN and not hasattr(kind, "_companions"):
        yield from (inspect.getattr_static(value, name, None) for name in (*names, "__wrapped__"))


def _parts_of_function(function: FunctionType, names: tuple[str, ...]) -> Iterator[Any]:
    yield getattr(function, "__wrapped__", None)
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package == "agentflow" or package in sys.stdlib_module_names:
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    for code in _codes(function.__code__):
        yield from (constant for constant in code.co_consts if not isinstance(constant, CodeType))
    yield from cells_of(function)
    yield from (function.__globals__.get(name) for name in names)


def cells_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
