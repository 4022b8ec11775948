"""A function as a run's plan: its signature checks the inputs, and its return type reads the stored value."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model

from .._values.errors import ConfigError
from .._values.messages import copied
from .._values.spelling import suggestion
from .inputs import BadRequest
from .reach import reached_by

_MOST_FAULTS = 5


class FlowFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"A flow is a plain or async function that returns a value, not {function!r:.80}.")
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.is_silent = False
        self._parameters = inspect.signature(function).parameters
        for parameter in self._parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ConfigError(f"Flow {self.name!r} gets its inputs by name, so it cannot take `{parameter}`.")

    def __str__(self) -> str:
        return f"{self.name}{inspect.signature(self.function)}"

    @cached_property
    def inputs_model(self) -> type[BaseModel]:
        """Its fields go by aliases, since a parameter may have a name that pydantic reserves."""
        fields: dict[str, Any] = {}
        for position, (name, parameter) in enumerate(self._parameters.items()):
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"input_{position}"] = (self._hints.get(name, Any), Field(default, alias=name))
        config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)
        return create_model(f"{self.name}_inputs", __config__=config, __doc__=self.function.__doc__, **fields)

    def arguments(self, inputs: Mapping[str, Any] | None) -> dict[str, Any]:
        """The function's keyword arguments. Raises `BadRequest` if the inputs do not fit its signature."""
        try:
            checked = self.inputs_model.model_validate(copied(dict(inputs or {})))
        except ValidationError as error:
            faults = "; ".join(self._fault(line) for line in error.errors()[:_MOST_FAULTS])
            raise BadRequest(f"The inputs do not fit flow {self.name!r}: {faults}") from None
        return {name: value for name, (_, value) in zip(self._parameters, checked, strict=True)}

    def agents(self) -> list[Any]:
        """Those that its code refers to. It may make others as it runs."""
        agents = [value for value in reached_by(self.function) if hasattr(type(value), "_companions")]
        seen = set(map(id, agents))
        for agent in agents:
            companions = [other for other in agent._companions() if id(other) not in seen]
            seen.update(map(id, companions))
            agents.extend(companions)
        return agents

    @cached_property
    def wording(self) -> str:
        """A digest of the texts that its code refers to. It tells an edited prompt from one that the clock changed."""
        texts = sorted({value for value in reached_by(self.function) if type(value) is str})
        return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]

    def typed_value(self, stored: Any) -> Any:
        """The stored JSON as the function's return type, or as it is if it does not fit."""
        with suppress(ValidationError, PydanticUserError):
            return TypeAdapter(self._hints.get("return", Any)).validate_python(stored)
        return stored

    @cached_property
    def _hints(self) -> dict[str, Any]:
        """They are read on first use, when the classes that follow the function in its module exist."""
        try:
            return get_type_hints(self.function, include_extras=True)
        except NameError as error:
            raise ConfigError(
                f"The annotations of flow {self.name!r} cannot be read: {error}. Define that at the module's top level."
            ) from None

    def _fault(self, line: Mapping[str, Any]) -> str:
        where = ".".join(map(str, line["loc"]))[:80]
        if line["type"] == "extra_forbidden" and len(line["loc"]) == 1:
            return f"it has no input {where!r}.{suggestion(where, self._parameters)}"
        return f"`{where}`: {line['msg']}"
