"""The part of `ConversableAgent` that offers tools to its model, and runs tools and code."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

from .._engine import code_runs, model_replies, tool_calls
from .._engine.entrance import awaited, blocking
from .._engine.overrides import stock_methods
from .._services.tool_schemas import get_function_schema
from .._services.tools import Tool
from .._values.errors import ConfigAssertion, ConfigError
from .._values.messages import Message
from ._state import AgentState, Setting

F = TypeVar("F", bound=Callable[..., Any])
Signature = str | dict[str, Any]
"""A schema, or the name of one to remove."""


@stock_methods
class Tooling(AgentState):
    _function_map = Setting[dict[str, Callable[..., Any]]]("function_map")
    _normalize_name = staticmethod(model_replies.normalized_name)

    @staticmethod
    def _assert_valid_name(name: str) -> str:
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
            raise ConfigError(f"A tool's name is 1 to 64 letters, digits, '_' or '-', not {name!r}.")
        return name

    @property
    def function_map(self) -> dict[str, Callable[..., Any]]:
        return self._function_map

    def can_execute_function(self, name: list[str] | str) -> bool:
        return all(one in self._function_map for one in ([name] if isinstance(name, str) else name))

    def register_function(
        self,
        function_map: Mapping[str, Callable[..., Any] | None],
        silent_override: bool = False,
        *,
        idempotent: bool = False,
        needs_approval: bool = False,
    ) -> None:
        """Let this agent run these functions, with their arguments as they come. None removes one."""
        known = self._function_map
        for name, function in function_map.items():
            self._assert_valid_name(name)
            if function is None:
                if known.pop(name, None) is None:
                    warnings.warn(f"There is no function {name!r} to remove.", stacklevel=2)
                continue
            if name in known and not silent_override:
                warnings.warn(f"Function {name!r} replaces one of the same name.", stacklevel=2)
            if idempotent or needs_approval:
                function = Tool(function, typed=False, idempotent=idempotent, needs_approval=needs_approval)
            known[name] = function

    def register_for_execution(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        silent_override: bool = False,
        idempotent: bool = False,
        needs_approval: bool = False,
    ) -> Callable[[F], F]:
        """A decorator. An `idempotent` tool runs again after a crash; one that `needs_approval` asks a person."""
        quietly = _only_if_set(silent_override)

        def register(function: F) -> F:
            tool = Tool(function, idempotent=idempotent, needs_approval=needs_approval)
            _labelled(function, "_description", description, None)
            self.register_function({_labelled(function, "_name", name, _name_of(function)): tool}, **quietly)
            return function

        return register

    def register_for_llm(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        api_style: Literal["function", "tool"] = "tool",
        silent_override: bool = False,
    ) -> Callable[[F], F]:
        """A decorator that offers the function to this agent's model. Its docstring is the default description."""
        quietly = _only_if_set(silent_override)

        def register(function: F) -> F:
            if api_style not in ("function", "tool"):
                raise ConfigError(f"`api_style` must be 'tool' or 'function', not {api_style!r}.")
            schema = schema_of(function, name, description)
            if api_style == "tool":
                self.update_tool_signature(schema, is_remove=False, **quietly)
            else:
                self.update_function_signature(schema["function"], is_remove=False, **quietly)
            return function

        return register

    def update_tool_signature(self, tool_sig: Signature, is_remove: bool | None, silent_override: bool = False) -> None:
        self._update_signatures("tools", tool_sig, is_remove, silent_override)

    def update_function_signature(
        self, func_sig: Signature, is_remove: bool | None, silent_override: bool = False
    ) -> None:
        self._update_signatures("functions", func_sig, is_remove, silent_override)

    def _update_signatures(self, key: str, change: Signature, is_remove: bool | None, quietly: bool) -> None:
        config = self.llm_config
        if not config or self.client is None:
            raise ConfigAssertion(f"Agent {self.name!r} has no `llm_config`, so it cannot be offered {key}.")
        if is_remove and key not in config:
            raise ConfigAssertion(f"Agent {self.name!r} has no {key} to remove {change!r} from.")
        if not is_remove and not isinstance(change, dict):
            raise ConfigError(f"A signature must be a dict, not {type(change).__name__}.")
        name = change if isinstance(change, str) else self._assert_valid_name(_name_in(change))
        others = [signature for signature in config.get(key, ()) if _name_in(signature) != name]
        if not (is_remove or quietly) and len(others) < len(config.get(key, ())):
            warnings.warn(f"Function {name!r} replaces one of the same name.", stacklevel=3)
        config[key] = others if is_remove else [*others, change]
        if not config[key]:
            del config[key]
        self.client = self.client._reconfigured(config)

    def execute_function(self, func_call: Message, verbose: bool = False, call_id: Any = None) -> tuple[bool, Message]:
        return blocking(tool_calls.execute_function, self, func_call)

    async def a_execute_function(
        self, func_call: Message, verbose: bool = False, call_id: Any = None
    ) -> tuple[bool, Message]:
        return await awaited(tool_calls.execute_function, self, func_call)

    def _wrap_function(self, func: Callable[..., Any]) -> Tool:
        return Tool(func)

    def _str_for_tool_response(self, tool_response: Message) -> str:
        return str(tool_response.get("content", ""))

    @property
    def code_executor(self) -> Any:
        return self._code_runner and self._code_runner.executor

    @property
    def use_docker(self) -> Any:
        return self._code_runner and self._code_runner.use_docker

    def execute_code_blocks(self, code_blocks: Sequence[tuple[str, str]]) -> tuple[int, str]:
        return blocking(code_runs.execute_code_blocks, self, code_blocks)

    def run_code(self, code: str | None, **kwargs: Any) -> Any:
        return blocking(code_runs.run_code, self, code, **kwargs)


def schema_of(function: Any, name: str | None, description: str | None, fallback: str | None = None) -> Message:
    tool = _labelled(function, "_name", name, _name_of(function))
    about = _labelled(function, "_description", description, inspect.getdoc(function)) or fallback
    if about is None:
        raise ConfigError(f"Tool {tool!r} needs a `description` or a docstring.")
    return get_function_schema(function, name=tool, description=about)


def _only_if_set(silent_override: bool) -> dict[str, bool]:
    """An override that was written for AutoGen 0.2 does not take this keyword."""
    return {"silent_override": True} if silent_override else {}


def _name_in(signature: dict[str, Any]) -> str:
    name = signature.get("function", signature).get("name")
    if not isinstance(name, str):
        raise ConfigError(f"This signature has no `name`: {signature!r:.80}.")
    return name


def _name_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def _labelled(function: Any, label: str, given: str | None, default: str | None) -> Any:
    """Stacked decorators share a name and a description, which the first leaves on the function."""
    is_plain = inspect.isfunction(function)
    value = given or (getattr(function, label, None) if is_plain else None) or default
    if is_plain and value is not None:
        with suppress(AttributeError):
            setattr(function, label, value)
    return value
