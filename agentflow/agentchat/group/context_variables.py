"""A swarm's variables. The object that a pattern is given shows each running swarm that swarm's own values."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, Field, field_serializer

from ..._state.context import owning_chat
from ..._state.history import STATE
from ._current import swarms_here

__all__ = ["ContextVariables"]

KEY = "context_variables"
"""Their key in a chat's state, and the name of the tool parameter that gets them."""


class ContextVariables(BaseModel):
    """Values that a swarm's tools, conditions and prompts share. A tool gets them as `context_variables`."""

    data: dict[str, Any] = Field(default_factory=dict)

    def __init__(self, data: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        # Pydantic passes a plain dict's items as keywords, where such a dict stands for variables.
        super().__init__(data=kwargs | dict(data or {}))

    def __getattribute__(self, name: str) -> Any:
        if name == "data":
            for swarm in swarms_here():
                if swarm.variables is self:
                    return swarm.values
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            _refill(self.data, value)
        else:
            super().__setattr__(name, value)

    def __copy__(self) -> Self:
        return type(self)(self.data)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return type(self)(copy.deepcopy(self.data, memo))

    @field_serializer("data")
    def _live_data(self, _: Any) -> dict[str, Any]:
        return self.data

    @classmethod
    async def _supply(cls, call: Any) -> ContextVariables:
        return variables_of(call.agent)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Variables with these values."""
        return cls(data)

    def to_dict(self) -> dict[str, Any]:
        """The values, in a new dict."""
        return dict(self.data)

    def get(self, key: str, default: Any = None) -> Any:
        """The value, or `default` if there is none."""
        return self.data.get(key, default)

    def set(self, key: str, value: Any) -> None:
        """Give a variable a value."""
        self.data[key] = value

    def update(self, other: Mapping[str, Any] | ContextVariables) -> None:
        """Set several."""
        self.data.update(other.data if isinstance(other, ContextVariables) else other)

    def remove(self, key: str) -> bool:
        """Remove a variable, and say whether it was there."""
        was_there = key in self.data
        self.data.pop(key, None)
        return was_there

    def clear(self) -> None:
        """Remove them all."""
        self.data.clear()

    def contains(self, key: str) -> bool:
        """Whether there is such a variable."""
        return key in self.data

    def keys(self) -> Iterable[str]:
        """The names."""
        return self.data.keys()

    def values(self) -> Iterable[Any]:
        """The values."""
        return self.data.values()

    def items(self) -> Iterable[tuple[str, Any]]:
        """The names with their values."""
        return self.data.items()

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.data[key] = value

    def __delitem__(self, key: str) -> None:
        del self.data[key]

    def __contains__(self, key: str) -> bool:
        return key in self.data

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return iter(self.data.items())

    def __str__(self) -> str:
        return f"ContextVariables({self.data})"

    def __repr__(self) -> str:
        return f"ContextVariables(data={self.data!r})"


def variables_of(agent: Any) -> ContextVariables:
    own: ContextVariables | None = getattr(agent, "_own_variables", None)
    for swarm in swarms_here():
        if not own or swarm.has(agent):
            shared: ContextVariables = swarm.variables
            return shared
    chat = owning_chat()
    if chat is not None and (chat.run.has_private_history or KEY in chat.settings.read(STATE).state):
        values = chat.settings.own(STATE).state.setdefault(KEY, {})
        values.update({name: own_copy(value) for name, value in own or () if name not in values})
        return ContextVariables.model_construct(data=values)
    if own is None:
        own = ContextVariables()
        if agent is not None:
            agent._own_variables = own
    return own


def give_variables(agent: Any, variables: Any) -> None:
    chat = owning_chat()
    if any(swarm.has(agent) for swarm in swarms_here()) or (chat is not None and chat.run.has_private_history):
        variables_of(agent).data = dict(variables)
    else:
        agent._own_variables = variables


def _refill(values: dict[str, Any], new: Mapping[str, Any]) -> None:
    kept = dict(new)
    values.clear()
    values.update(kept)


def own_copy(value: Any, made: dict[int, Any] | None = None) -> Any:
    """A copy of containers, dataclasses and models. Other objects, such as agents and connections, stay shared."""
    made = {} if made is None else made
    is_record = isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type))
    if not (is_record or isinstance(value, dict | list | deque | set)):
        return value
    if id(value) in made:
        return made[id(value)]
    twin = made[id(value)] = copy.copy(value)
    parts = getattr(twin, "__dict__", {}) if is_record else twin
    if not isinstance(parts, set):
        for key in list(parts) if isinstance(parts, dict) else range(len(parts)):
            parts[key] = own_copy(parts[key], made)
    return twin
