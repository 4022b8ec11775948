"""A function of yours decides where the conversation goes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field

from ...._chat.callbacks import call_user
from ...._tools.schemas import name_of
from ...._values.errors import ConfigError
from ...._values.left_out import NO_SUBMODULES
from ...._values.messages import text_of
from .._current import Route
from ..context_variables import ContextVariables
from ._base import route_of
from .transition_target import TransitionTarget

__all__ = ["FunctionTarget", "FunctionTargetMessage", "FunctionTargetResult"]
__path__ = NO_SUBMODULES


class FunctionTargetMessage(BaseModel):
    """A message that only the agent `msg_target` gets."""

    content: str
    msg_target: Any


class FunctionTargetResult(BaseModel):
    """Where to go, and which variables to set. A str as `messages` goes only to the agent who speaks next."""

    messages: list[FunctionTargetMessage] | str | None = None
    context_variables: ContextVariables | None = None
    target: TransitionTarget


class FunctionTarget(TransitionTarget):
    """It calls `incoming_fn(last_text, context_variables, **extra_args)`, which gives a `FunctionTargetResult`."""

    fn_name: str
    fn: Callable[..., Any] = Field(repr=False)
    extra_args: dict[str, Any]

    def __init__(
        self, incoming_fn: Callable[..., Any], *, extra_args: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        name = name_of(incoming_fn)
        extra = extra_args or {}
        try:
            inspect.signature(incoming_fn).bind("", None, **extra)
        except TypeError as error:
            raise ConfigError(f"A FunctionTarget calls {name}(text, variables, **extra_args), but {error}.") from None
        super().__init__(**kwargs | {"fn_name": name, "fn": incoming_fn, "extra_args": extra})

    async def _route(self, group: Any, agent: Any, user: Any, said: str | None) -> Route:
        if said is None:
            said = text_of(group.messages[-1].get("content")) if group.messages else ""
        result = await call_user(self.fn, said, agent.context_variables, **self.extra_args)
        if not isinstance(result, FunctionTargetResult):
            raise ConfigError(f"{self.fn_name} must return a FunctionTargetResult, not {result!r:.80}.")
        agent.context_variables.update(result.context_variables or {})
        route = await route_of(result.target, group, agent, user, said)
        if isinstance(result.messages, str):
            texts = [(route.get("agent", agent.name), result.messages)]
        else:
            texts = [(message.msg_target.name, message.content) for message in result.messages or ()]
        notes = [[listener, self.fn_name, text] for listener, text in texts if text]
        route["notes"] = [*notes, *route.get("notes", ())]
        return route

    def display_name(self) -> str:
        return self.fn_name

    def normalized_name(self) -> str:
        return self.fn_name
