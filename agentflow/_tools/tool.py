"""Python functions as tools: checking a model's arguments, and turning the value into text."""

from __future__ import annotations

import dataclasses
import inspect
import json
import math
import typing
from collections.abc import Awaitable, Callable, Container, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from .._concurrency import bridge
from .._values.errors import ConfigError
from .._values.messages import copied
from .arguments import ArgumentReader, parse_json
from .files import Attachments, WithFiles, is_file
from .schemas import Parameters, ToolContext, is_required
from .values import for_either_style

MOST_FAULTS = 10
_TO_LISTS = ("to_dicts", "to_pylist", "tolist", "to_list")
"""How polars, Arrow, numpy and their like give all of their data. Their `str` leaves out the middle."""

NeedsApproval = bool | Callable[[ToolContext, dict[str, Any]], bool | Awaitable[bool]]
"""For all of a tool's calls, or a function that decides for each."""


@dataclass(frozen=True, slots=True)
class ToolOptions:
    idempotent: bool = False
    needs_approval: NeedsApproval = False
    parallel: bool | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        is_seconds = isinstance(self.timeout, int | float) and not isinstance(self.timeout, bool)
        if self.timeout is not None and not (is_seconds and 0 < self.timeout < math.inf):
            raise ConfigError(f"A tool's `timeout` is a number of seconds above 0, or None, not {self.timeout!r}.")


class NamedFunction:
    """The base of the public `Tool`, by which an agent knows one without importing it."""

    name: Any
    description: Any
    func: Any
    tool_schema: Any


@dataclass(slots=True)
class ToolCall:
    """One call of a tool, as those who supply its hidden parameters see it."""

    agent: Any
    arguments: dict[str, Any]
    context: ToolContext | None = None
    provided: dict[int, Any] = dataclasses.field(default_factory=dict)
    cleanup: AsyncExitStack = dataclasses.field(default_factory=AsyncExitStack)

    async def make(self, function: Callable[..., Any], parameters: Parameters) -> Any:
        async with self.cleanup:
            keywords = self.arguments | await self.supplied_to(parameters, but=self.arguments)
            leading = [p for p in parameters.named.values() if p.kind is p.POSITIONAL_ONLY]
            positional = [keywords.pop(p.name, p.default) for p in leading]
            return await bridge.call(function, *positional, **keywords)

    async def supplied_to(self, parameters: Parameters, but: Container[str] = ()) -> dict[str, Any]:
        values = {name: await by._supply(self) for name, by in parameters.supplied.items() if name not in but}
        if parameters.context is not None and parameters.context not in but:
            values[parameters.context] = self.context
        return {name: value for name, value in values.items() if value is not inspect.Parameter.empty}


class Tool:
    """Calling it gives the text that the model would get. An untyped one passes its arguments as they come."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: ToolOptions | None = None,
        *,
        typed: bool = True,
        as_json: bool = True,
    ) -> None:
        update_wrapper(self, function, updated=())
        self.function = self._origin = function
        self.options = options or options_of(function)
        self.parameters = Parameters(function)
        self._typed, self._as_json = typed, as_json

    def __deepcopy__(self, memo: dict[int, Any]) -> Tool:
        """Like a function, it is shared between copies of an agent."""
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        value = self.function(*args, **self.converted(kwargs))
        if not self._as_json:
            return value
        return self._text_when_ready(value) if inspect.isawaitable(value) else self.text_of(value)

    async def _text_when_ready(self, pending: Any) -> str:
        return self.text_of(await pending)

    def text_of(self, value: Any) -> str:
        if isinstance(value, WithFiles):
            return value
        files = Attachments()
        if _holds(value, is_file):
            value = serialize_to_str(_with_marks(value, files))
        if (self._typed and self._as_json) or _holds(value, _is_array):
            return files.result(serialize_to_str(value))
        return files.result(str(value))

    def converted(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """For a program's own call, whose values are Python's."""
        if not self._typed:
            return keywords
        return self._for_either_style(keywords, self.parameters.adapter.validate_python(keywords))

    def checked(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The function's keywords, and the arguments to show for them. A `ValueError` says what the model must mend."""
        known = self.parameters.settable
        faults = [f"{name} is missing" for name, p in known.items() if is_required(p) and name not in arguments]
        for name in arguments:
            is_hidden = name in self.parameters.bound or name in self.parameters.named
            if name not in known and (is_hidden or not self.parameters.takes_any):
                faults.append(f"there is no parameter {name!r} (the parameters are: {', '.join(known) or 'none'})")
        reader = ArgumentReader(self.parameters.schema_for_reading if self._typed else {})
        try:
            given = {name: reader.read(name, value) for name, value in arguments.items()}
            keywords = self._validated(given, reader) if self._typed else given
            for name, p in known.items():
                if not faults and isinstance(p.default, FieldInfo) and name not in keywords:
                    keywords[name] = p.default.get_default(call_default_factory=True, validated_data=keywords)
        except Exception as error:  # A validator may raise anything at a value that it did not expect.
            faults += faults_in(error)
        if faults:
            raise ValueError(f"the arguments are not valid: {'; '.join(faults)}.")
        return keywords, given if reader.has_kept_digits else arguments

    def values_for(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """What the function would get for a model's arguments, with its defaults."""
        defaults = {name: p.default for name, p in self.parameters.settable.items() if not is_required(p)}
        return defaults | self.checked(copied(arguments))[0]

    def _validated(self, given: dict[str, Any], reader: ArgumentReader) -> dict[str, Any]:
        """As JSON, since a strict model takes a date or an enum only from that."""
        validate = self.parameters.adapter.validate_json
        try:
            valid = validate(json.dumps(given))
        except ValidationError as error:
            for name in {str(fault["loc"][0]) for fault in error.errors() if fault["loc"]}:
                if given[name] is None and not is_required(self.parameters.settable[name]):
                    del given[name]  # Models send null for the default.
                elif isinstance(given[name], str):
                    with suppress(ValueError):  # Models put a list or an object in a string.
                        given[name] = reader.read(name, parse_json(given[name]))
            valid = validate(json.dumps(given))
        return self._for_either_style(given, valid)

    def _for_either_style(self, given: Mapping[str, Any], valid: Mapping[str, Any]) -> dict[str, Any]:
        hints = self.parameters.hints
        return {
            name: value if name not in hints or _is_model(hints[name]) else for_either_style(given[name], value)
            for name, value in valid.items()
        }


def options_of(function: Any) -> ToolOptions:
    """A tool that the program has wrapped, as for logging, still needs its approval."""
    inner = inspect.unwrap(function, stop=lambda wrapper: isinstance(wrapper, Tool))
    return inner.options if isinstance(inner, Tool) else ToolOptions()


def faults_in(error: Exception) -> list[str]:
    """What to tell a model whose value failed validation."""
    if isinstance(error, ValidationError):
        return [f"{'.'.join(map(str, e['loc'])) or 'the value'}: {e['msg']}" for e in error.errors()[:MOST_FAULTS]]
    return [str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"]


def _is_model(annotation: Any) -> bool:
    if typing.get_origin(annotation) is typing.Annotated:
        annotation = typing.get_args(annotation)[0]
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def serialize_to_str(x: Any) -> str:
    """A tool's result as the model gets it: text as it is, and anything else as JSON where it can be."""
    if isinstance(x, str):
        return x
    with suppress(TypeError, ValueError):
        if isinstance(x, BaseModel):
            return x.model_dump_json()
        return json.dumps(x, ensure_ascii=False, default=to_jsonable_python)
    return json.dumps(_whole(x), ensure_ascii=False) if _holds(x, _is_array) else str(x)


def _is_array(value: Any) -> bool:
    return _is_pandas(value, "DataFrame") or any(hasattr(type(value), method) for method in _TO_LISTS)


def _is_pandas(value: Any, *names: str) -> bool:
    return any(cls.__name__ in names and cls.__module__.startswith("pandas") for cls in type(value).__mro__)


def _parts_of(value: Any) -> Mapping[Any, Any] | list[Any] | None:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    return value if isinstance(value, Mapping) else None


def _holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    ahead, seen = [value], {}
    while ahead:
        value = ahead.pop()
        if is_wanted(value):
            return True
        if id(value) not in seen and (parts := _parts_of(value)):
            seen[id(value)] = value
            ahead += [*parts, *parts.values()] if isinstance(parts, Mapping) else parts
    return False


def _with_marks(value: Any, files: Attachments) -> Any:
    """The value with a mark in the place of each file."""
    if is_file(value):
        return files.add(value)
    parts = _parts_of(value)
    if isinstance(parts, list):
        return [_with_marks(part, files) for part in parts]
    return value if parts is None else {key: _with_marks(part, files) for key, part in parts.items()}


def _whole(value: Any) -> Any:
    """A JSON value with every row of the tables and arrays in it."""
    if _is_pandas(value, "NaTType", "NAType"):
        return None
    if _is_array(value):
        value = _data_of(value)
    parts = _parts_of(value)
    if isinstance(parts, list):
        return [_whole(part) for part in parts]
    if parts is not None:
        return {str(_whole(key)): _whole(part) for key, part in parts.items()}
    return to_jsonable_python(value, fallback=str, bytes_mode="base64")


def _data_of(array: Any) -> Any:
    if _is_pandas(array, "Series"):
        return array.to_dict() if array.index.is_unique else list(array.items())
    if _is_pandas(array, "DataFrame"):
        if array.index.names != [None] or list(array.index) != list(range(len(array))):
            array = array.reset_index(allow_duplicates=True)
        return array.to_dict("records") if array.columns.is_unique else array.to_dict("split", index=False)
    if getattr(getattr(array, "dtype", None), "kind", None) in ("m", "M"):
        array = array.astype(str)  # numpy would give bare nanoseconds for dates and durations.
    return next(getattr(array, method)() for method in _TO_LISTS if hasattr(array, method))
