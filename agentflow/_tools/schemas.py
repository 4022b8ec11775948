"""A tool's parameters as one pydantic type, which gives the schema for the model and validates what it sends."""

from __future__ import annotations

import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler, GetPydanticSchema, PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import CoreSchema, PydanticUndefined, core_schema, to_jsonable_python

from .._values.results import ChatId
from .arguments import DECIMAL, Schema

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_IS_PARAMETER = "agentflow_parameter"


@dataclass(frozen=True, slots=True)
class ToolContext:
    """A tool gets this in a parameter that is annotated with it. The model never sees that parameter."""

    idempotency_key: str
    """The same for this call in every attempt of its run, and different for every other call."""
    inputs: dict[str, Any]
    scope: str | None
    run_id: str | None
    chat_id: ChatId
    deps: Any = field(default=None, repr=False)
    """What the run was given as `deps`, such as a database. It is never stored."""


class Parameters:
    """Make this where the tool is registered, while the local names in its annotations can still be found."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.bound: set[str] = set()
        """The keywords that a partial has fixed. They are the program's, so the model neither sees nor sets them."""
        self._signature = _signature_of(function)
        while isinstance(function := inspect.unwrap(function, stop=_is_partial), partial):
            self.bound.update(function.keywords)
            function = function.func
        module = sys.modules.get(getattr(function, "__module__", ""))
        self._globals = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
        annotations = repr([parameter.annotation for parameter in self._signature.parameters.values()])
        self._locals = _local_names(function, set(re.findall(r"\w+", annotations)))
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in self._signature.parameters.values())

    @cached_property
    def named(self) -> dict[str, Parameter]:
        """Annotations are resolved at first use, since they may name what is defined after the function."""
        return {
            name: parameter.replace(annotation=self._resolved(parameter.annotation))
            for name, parameter in self._signature.parameters.items()
            if parameter.kind not in _VARIADIC and name not in self.bound
        }

    @cached_property
    def context(self) -> str | None:
        return next((name for name, p in self.named.items() if _is_context(p.annotation)), None)

    @cached_property
    def supplied(self) -> dict[str, Any]:
        """The parameters that the program fills in. Each has a marker or a type, whose `_supply` gives the value."""
        found = {name: _supplier_in([p.default, p.annotation]) for name, p in self.named.items()}
        return {name: supplier for name, supplier in found.items() if supplier is not None}

    @cached_property
    def settable(self) -> dict[str, Parameter]:
        visible = {name: p for name, p in self.named.items() if name not in self.supplied}
        return {name: p for name, p in visible.items() if not _is_context(p.annotation)}

    @cached_property
    def hints(self) -> dict[str, Any]:
        return {name: _hint_of(p) for name, p in self.settable.items() if p.annotation is not p.empty}

    @cached_property
    def adapter(self) -> TypeAdapter[dict[str, Any]]:
        """It passes on what has no hint that pydantic knows, as in a tool whose schema was written by hand."""
        with suppress(PydanticUserError, NameError):
            return _adapter_for(self.hints)
        return _adapter_for({name: hint for name, hint in self.hints.items() if _is_valid_hint(hint)})

    @cached_property
    def schema_for_reading(self) -> Schema:
        return self.adapter.json_schema(schema_generator=_ForReading)

    def _resolved(self, annotation: Any) -> Any:
        holder = type("Holder", (), {"__annotations__": {"value": annotation}})
        try:
            return typing.get_type_hints(holder, self._globals, self._locals, include_extras=True)["value"]
        except (NameError, SyntaxError, TypeError, AttributeError):
            return annotation


def get_function_schema(f: Callable[..., Any], *, name: str | None = None, description: str) -> dict[str, Any]:
    """What a model is told of the function, from its type hints."""
    name = name or name_of(f)
    parameters = Parameters(f)
    required = [key for key, parameter in parameters.settable.items() if is_required(parameter)]
    if bare := [key for key in required if key not in parameters.hints]:
        raise TypeError(f"Tool {name!r} needs a type hint for each parameter without a default: {', '.join(bare)}.")
    whole = _schema_for_models(name, parameters.hints)
    definitions = whole.get("$defs", {})
    properties = {
        key: _described(_inlined(schema, definitions), parameters.settable[key])
        for key, schema in whole["properties"].items()
    }
    offered: Schema = {"type": "object", "properties": properties, "required": required}
    if used := _referenced(properties, definitions):
        offered["$defs"] = {key: schema for key, schema in definitions.items() if key in used}
    return {"type": "function", "function": {"description": description, "name": name, "parameters": offered}}


def name_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def description_of(function: Any) -> str | None:
    if isinstance(function, partial) and "__doc__" not in vars(function):
        function = function.func
    return inspect.getdoc(function)


def is_required(parameter: Parameter) -> bool:
    default = parameter.default
    return default.is_required() if isinstance(default, FieldInfo) else default is parameter.empty


def _is_partial(function: object) -> bool:
    return isinstance(function, partial)


def _is_context(annotation: Any) -> bool:
    return annotation is ToolContext or ToolContext in typing.get_args(annotation)


def _supplier_in(candidates: Iterable[Any]) -> Any:
    for candidate in candidates:
        if typing.get_origin(candidate) in (Annotated, typing.Union, UnionType):
            candidate = _supplier_in(reversed(typing.get_args(candidate)))  # A marker outranks the type.
        if inspect.iscoroutinefunction(getattr(candidate, "_supply", None)):
            return candidate
    return None


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    inner = inspect.unwrap(function, stop=_is_partial)
    if isinstance(inner, partial):
        # After `update_wrapper`, a partial would pass for the whole function, with what it binds.
        function = partial(inner.func, *inner.args, **inner.keywords)
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # Some built-ins have no signature.
        return inspect.Signature([Parameter("keywords", Parameter.VAR_KEYWORD)])


def _local_names(function: Any, wanted: set[str]) -> dict[str, Any]:
    """What these names mean in the class of a method, or in the running functions that it was defined in."""
    owner = getattr(function, "__self__", function)
    cls = owner if isinstance(owner, type) else type(owner)
    members = {name: inspect.getattr_static(cls, name, None) for name in wanted}
    scopes: list[Mapping[str, Any]] = [{name: member for name, member in members.items() if isinstance(member, type)}]
    qualified = getattr(function, "__qualname__", cls.__qualname__)
    if inspect.isfunction(function) and function.__closure__:
        with suppress(ValueError):  # A cell is still empty.
            scopes.append(inspect.getclosurevars(function).nonlocals)
    frame = inspect.currentframe() if "<locals>" in qualified else None
    while frame is not None:
        if qualified.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            scopes.append(frame.f_locals)
        frame = frame.f_back
    return {name: scope[name] for scope in reversed(scopes) for name in wanted if name in scope}


def _hint_of(parameter: Parameter) -> Any:
    """Its annotation, with the limits of a default such as `Field(3, gt=0)`."""
    limits = parameter.default.metadata if isinstance(parameter.default, FieldInfo) else ()
    if not limits or isinstance(parameter.annotation, str):
        return parameter.annotation
    return Annotated[parameter.annotation, *limits]


def _adapter_for(hints: Mapping[str, Any]) -> TypeAdapter[dict[str, Any]]:
    """A typed dict, since a parameter may have a name that a model's field may not, such as `json` or `_id`."""

    def build(_: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        field = partial(core_schema.typed_dict_field, required=False, metadata={_IS_PARAMETER: True})
        fields = {name: field(handler.generate_schema(hint)) for name, hint in hints.items()}
        return core_schema.typed_dict_schema(fields, extra_behavior="allow")

    if any(isinstance(hint, str) for hint in hints.values()):
        raise NameError("An annotation names something that is not defined.")
    adapter: TypeAdapter[Any] = TypeAdapter(Annotated[Any, GetPydanticSchema(build)])
    adapter.rebuild()  # This raises if a name inside a hint is not defined.
    return adapter


def _is_valid_hint(hint: Any) -> bool:
    try:
        _adapter_for({"value": hint})
    except (PydanticUserError, NameError):
        return False
    return True


class _ForModels(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return _IS_PARAMETER not in schema.get("metadata", ()) and super().field_title_should_be_set(schema)


class _ForReading(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def decimal_schema(self, schema: Any) -> Schema:
        return {"type": DECIMAL}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}


def _schema_for_models(tool: str, hints: Mapping[str, Any]) -> Schema:
    try:
        return _adapter_for(hints).json_schema(schema_generator=_ForModels)
    except (PydanticUserError, NameError):
        if len(hints) > 1:
            for name, hint in hints.items():  # One of these raises, and names its parameter.
                _schema_for_models(tool, {name: hint})
        name, hint = next(iter(hints.items()))
        raise TypeError(f"Parameter {name!r} of tool {tool!r}: {hint!r} has no JSON schema.") from None


def _inlined(schema: Schema, definitions: Schema) -> Schema:
    """A parameter that is a model or an enum and no more is spelled out in place, unless it holds itself."""
    name = schema.get("$ref", "").rpartition("/")[2]
    if len(schema) > 1 or name not in definitions or name in _referenced(definitions[name], definitions):
        return schema
    return dict(definitions[name])


def _referenced(schema: Schema, definitions: Schema) -> set[str]:
    found: set[str] = set()
    ahead: list[Any] = [schema]
    while ahead:
        part = ahead.pop()
        if isinstance(part, list):
            ahead += part
        elif isinstance(part, dict):
            ahead += part.values()
            name = str(part.get("$ref")).rpartition("/")[2]
            if name in definitions and name not in found:
                found.add(name)
                ahead.append(definitions[name])
    return found


def _described(schema: Schema, parameter: Parameter) -> Schema:
    annotation, default = parameter.annotation, parameter.default
    notes = typing.get_args(annotation)[1:] if typing.get_origin(annotation) is Annotated else ()
    if isinstance(default, FieldInfo):
        notes = (*notes, default)
        default = default.default
    if default is not parameter.empty and default is not PydanticUndefined:
        schema["default"] = to_jsonable_python(default, fallback=str)
    described = (note if isinstance(note, str) else getattr(note, "description", None) for note in notes)
    schema["description"] = next(filter(None, described), None) or parameter.name
    return schema
