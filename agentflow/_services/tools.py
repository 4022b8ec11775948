"""Python functions as tools: checking a model's arguments, and turning the value into text."""

from __future__ import annotations

import inspect
import json
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, update_wrapper
from typing import Any

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from .._values.calls import CUT_OFF
from .._values.results import ChatId
from .tool_values import for_either_style

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True, slots=True)
class ToolContext:
    """A tool gets this in a parameter that is annotated with it. The model never sees that parameter."""

    idempotency_key: str
    """The same for this call in every attempt of its run, and different for every other call."""
    inputs: dict[str, Any]
    scope: str | None
    run_id: str | None
    chat_id: ChatId


class Tool:
    """Calling it gives the text that the model would get. An untyped one passes its arguments as they come."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        typed: bool = True,
        idempotent: bool = False,
        needs_approval: bool = False,
    ) -> None:
        update_wrapper(self, function, updated=())
        self.function = self._origin = function
        self.idempotent, self.needs_approval = idempotent, needs_approval
        self._typed = typed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        value = self.function(*args, **self.converted(kwargs))
        return self._text_when_ready(value) if inspect.isawaitable(value) else self.text_of(value)

    async def _text_when_ready(self, pending: Any) -> str:
        return self.text_of(await pending)

    def text_of(self, value: Any) -> str:
        return serialize_to_str(value) if self._typed else str(value)

    @cached_property
    def context_parameter(self) -> str | None:
        return next((name for name, p in self._parameters.items() if is_context(p.annotation)), None)

    def checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Keywords for the function. A `ValueError` says all that the model must mend."""
        known = {n: p for n, p in self._parameters.items() if p.kind not in _VARIADIC and n != self.context_parameter}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        faults = [f"{name} is missing" for name, p in known.items() if is_required(p) and name not in arguments]
        keywords = {}
        for name, given in arguments.items():
            if name not in known and not takes_any:
                faults.append(f"there is no parameter {name!r} (the parameters are: {', '.join(known) or 'none'})")
                continue
            try:
                keywords[name] = self._converted(name, given)
            except ValidationError as error:
                if given is not None or is_required(known[name]):  # null means the default
                    faults += [f"{'.'.join(map(str, (name, *e['loc'])))}: {e['msg']}" for e in error.errors()[:5]]
        if faults:
            raise ValueError(f"the arguments are not valid: {'; '.join(faults)}.")
        for name, p in known.items():
            if isinstance(p.default, FieldInfo) and name not in keywords:
                keywords[name] = p.default.get_default(call_default_factory=True, validated_data=keywords)
        return keywords

    def converted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._converted(name, given) for name, given in keywords.items()}

    def _converted(self, name: str, given: Any) -> Any:
        adapter = self._adapters.get(name)
        if adapter is None:
            return given
        try:
            value = adapter.validate_python(given)
        except ValidationError as error:
            if not isinstance(given, str):
                raise
            try:  # models put a list or an object in a string
                value, given = adapter.validate_json(given), json.loads(given)
            except (ValueError, RecursionError):
                raise error from None
        return value if _is_model(self._parameters[name].annotation) else for_either_style(given, value)

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return typed_signature(self.function).parameters
        except (TypeError, ValueError):  # some built-ins have no signature
            return {"keywords": inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)}

    @cached_property
    def _adapters(self) -> dict[str, TypeAdapter[Any] | None]:
        parameters = self._parameters.values() if self._typed else ()
        return {p.name: _adapter(hint_of(p)) for p in parameters if p.kind not in _VARIADIC}


def _is_model(annotation: Any) -> bool:
    if typing.get_origin(annotation) is typing.Annotated:
        annotation = typing.get_args(annotation)[0]
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def hint_of(parameter: inspect.Parameter) -> Any:
    """Its annotation, with the limits of a default such as `Field(3, gt=0)`."""
    limits = parameter.default.metadata if isinstance(parameter.default, FieldInfo) else ()
    if not limits or parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
        return parameter.annotation
    return typing.Annotated[parameter.annotation, *limits]


def is_required(parameter: inspect.Parameter) -> bool:
    default = parameter.default
    return default.is_required() if isinstance(default, FieldInfo) else default is parameter.empty


def _adapter(annotation: Any) -> TypeAdapter[Any] | None:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str) or is_context(annotation):
        return None
    # A model or a dataclass has a config of its own, and refuses ours.
    for config in (ConfigDict(coerce_numbers_to_str=True), None):
        with suppress(PydanticUserError):
            return TypeAdapter(annotation, config=config)
    return None


def is_context(annotation: Any) -> bool:
    return annotation is ToolContext or ToolContext in typing.get_args(annotation)


def typed_signature(function: Callable[..., Any]) -> inspect.Signature:
    """With annotations that are strings resolved, each as far as it can be."""
    signature = inspect.signature(function)
    origin = inspect.unwrap(getattr(function, "func", function))
    module = sys.modules.get(getattr(origin, "__module__", ""))
    names = getattr(origin, "__globals__", None) or getattr(module, "__dict__", {})
    parameters = [p.replace(annotation=resolved(p.annotation, names)) for p in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=resolved(signature.return_annotation, names))


def resolved(annotation: Any, names: dict[str, Any]) -> Any:
    if not isinstance(annotation, str):
        return annotation
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, names, names, include_extras=True)["value"]
    except (NameError, SyntaxError, TypeError, AttributeError):
        return annotation


def parse_arguments(given: Any) -> dict[str, Any]:
    value = given
    for _ in range(2):  # some models encode them twice
        if isinstance(value, str):
            try:
                value = json.loads(value, strict=False) if value.strip() else None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"the arguments must be a JSON object, and are not valid JSON ({error}).") from None
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"the arguments must be a JSON object, not {type(value).__name__}.")
    if value and CUT_OFF in value:
        raise ValueError("this call was cut off by the output limit, so it did not run. Make it again, shorter.")
    return value or {}


def serialize_to_str(x: Any) -> str:
    if isinstance(x, str):
        return x
    if isinstance(x, BaseModel):
        return x.model_dump_json()
    try:
        return json.dumps(x, ensure_ascii=False, default=to_jsonable_python)
    except (TypeError, ValueError):
        return str(x)
