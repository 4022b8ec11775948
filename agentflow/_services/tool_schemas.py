"""What a model is told of a tool, from its type hints."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined, to_jsonable_python

from .tools import hint_of, is_context, is_required, typed_signature


def get_function_schema(f: Callable[..., Any], *, name: str | None = None, description: str) -> dict[str, Any]:
    name = name or f.__name__
    shown = [
        p
        for p in typed_signature(f).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and not is_context(p.annotation)
    ]
    required = [p.name for p in shown if is_required(p)]
    if bare := [p.name for p in shown if p.annotation is p.empty and is_required(p)]:
        raise TypeError(f"Tool {name!r} needs a type hint for each parameter without a default: {', '.join(bare)}.")
    properties = {p.name: _property(name, p) for p in shown if p.annotation is not p.empty}
    parameters: dict[str, Any] = {"type": "object", "properties": properties, "required": required}
    # References point to the root of the schema, so that is where definitions must be.
    if definitions := {key: value for part in properties.values() for key, value in part.pop("$defs", {}).items()}:
        parameters["$defs"] = definitions
    return {"type": "function", "function": {"description": description, "name": name, "parameters": parameters}}


def _property(tool: str, parameter: inspect.Parameter) -> dict[str, Any]:
    annotation = parameter.annotation
    try:
        if isinstance(annotation, str):
            raise NameError(annotation)
        schema = TypeAdapter(hint_of(parameter)).json_schema()
    except (PydanticUserError, NameError):
        raise TypeError(f"Parameter {parameter.name!r} of tool {tool!r}: {annotation!r} has no JSON schema.") from None
    notes = typing.get_args(annotation)[1:] if typing.get_origin(annotation) is Annotated else ()
    default = parameter.default
    if isinstance(default, FieldInfo):
        notes, default = (*notes, default), default.default
    if default is not parameter.empty and default is not PydanticUndefined:
        schema["default"] = to_jsonable_python(default, fallback=str)
    described = (note if isinstance(note, str) else getattr(note, "description", None) for note in notes)
    schema["description"] = next(filter(None, described), None) or parameter.name
    return schema
