"""The part of `ConversableAgent` that offers tools to its model, and runs tools and code."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, Literal, TypeVar, cast
from weakref import WeakSet

from .._chat import code_reply, model_reply, tool_reply
from .._queue.participant import stock_methods
from .._run.api import awaited, blocking
from .._tools.schemas import description_of, get_function_schema, name_of
from .._tools.tool import NamedFunction, NeedsApproval, Tool, ToolOptions
from .._values.errors import ConfigAssertion, ConfigError
from .._values.messages import Message
from ._state import AgentState, Setting

F = TypeVar("F", bound=Callable[..., Any])
Signature = str | dict[str, Any]
"""A schema, or the name of one to remove."""

executors: WeakSet[Tooling] = WeakSet()
"""The agents that were given a function to run. Decorators name no caller, so `ask` looks for its executor here."""


def _without_execution_options(method: F) -> F:
    @wraps(method)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if misplaced := keywords.keys() & {"needs_approval", "idempotent", "parallel", "timeout"}:
            raise TypeError(f"Pass `{min(misplaced)}` to register_for_execution, on the agent that runs the tool.")
        return method(*arguments, **keywords)

    return cast(F, checked)


@stock_methods
class Tooling(AgentState):
    _function_map = Setting[dict[str, Callable[..., Any]]]("function_map")
    _ui_tools: Sequence[Any] = ()
    _own_functions: tuple[Callable[..., Any], ...] = ()
    """Those that it was given as `functions`."""
    _executor_of: Mapping[str, Tooling] = {}
    """Who runs each of its tools when it is asked a question."""
    _only_asks: bool
    """Set only on the stand-in who asks those questions."""
    _normalize_name = staticmethod(model_reply.normalized_name)

    @staticmethod
    def _assert_valid_name(name: str) -> str:
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
            raise ConfigError(f"A tool's name is 1 to 64 letters, digits, '_' or '-', not {name!r}.")
        return name

    @property
    def function_map(self) -> dict[str, Callable[..., Any]]:
        """The functions that this agent can run, by name."""
        return self._function_map

    @property
    def tools(self) -> Any:
        """As in AG2 Classic, the functions offered to its model. AutoGen 0.2's programs may keep their own here."""
        if "tools" in vars(self):
            return vars(self)["tools"]
        return self._offered_tools()

    @tools.setter
    def tools(self, own: Any) -> None:
        vars(self)["tools"] = own

    def _offered_tools(self) -> list[Any]:
        from ..tools import Tool

        config = self.llm_config or {}
        functions = self._live_settings.offered
        schemas = [tool.get("function", tool) for key in ("tools", "functions") for tool in config.get(key) or ()]
        return [
            Tool(
                name=schema["name"],
                description=schema.get("description"),
                func_or_tool=functions[schema["name"]],
                parameters_json_schema=schema.get("parameters"),
            )
            for schema in schemas
            if schema.get("name") in functions
        ]

    def remove_tool_for_llm(self, tool: Callable[..., Any]) -> None:
        """Stop offering a `Tool` or a function to this agent's model."""
        name = _labelled(tool, "_name", None, _name_of(tool))
        config = self.llm_config or {}
        if any(one.get("name") == name for one in config.get("functions", ())):
            self.update_function_signature(name, is_remove=True)
        elif any(one.get("function", {}).get("name") == name for one in config.get("tools", ())):
            self.update_tool_signature(name, is_remove=True)
        else:
            raise ConfigError(f"Agent {self.name!r} has no tool {name!r} to remove.")
        self._live_settings.offered.pop(name, None)

    def set_ui_tools(self, tools: Iterable[Any]) -> None:
        """Offer these tools and let this agent run them, in place of those from the call before."""
        self.unset_ui_tools(self._ui_tools)
        self._ui_tools = list(tools)
        for tool in self._ui_tools:
            self.register_for_llm(silent_override=True)(tool)
            self.register_for_execution(serialize=False, silent_override=True)(tool)

    def unset_ui_tools(self, tools: Iterable[Any]) -> None:
        """Stop offering and running these tools, which `set_ui_tools` added."""
        for tool in tools:
            self.remove_tool_for_llm(tool)
            self._function_map.pop(tool.name, None)
            self._ui_tools = [other for other in self._ui_tools if other.name != tool.name]

    def can_execute_function(self, name: list[str] | str) -> bool:
        """Whether this agent can run the named function, or all of the named functions."""
        return all(one in self._function_map for one in ([name] if isinstance(name, str) else name))

    def register_function(
        self,
        function_map: Mapping[str, Callable[..., Any] | None],
        silent_override: bool = False,
        *,
        idempotent: bool = False,
        needs_approval: NeedsApproval = False,
        parallel: bool | None = None,
        timeout: float | None = None,
    ) -> None:
        """Let this agent run these functions, with their arguments as they come. None removes one."""
        known = self._function_map
        options = ToolOptions(idempotent, needs_approval, parallel, timeout)
        for name, function in function_map.items():
            self._assert_valid_name(name)
            if function is None:
                if known.pop(name, None) is None:
                    warnings.warn(f"There is no function {name!r} to remove.", stacklevel=2)
                continue
            if name in known and not silent_override:
                warnings.warn(f"Function {name!r} replaces one of the same name.", stacklevel=2)
            if options != ToolOptions():
                function = Tool(function, options, typed=False)
            if isinstance(function, Tool) and function.options.needs_approval:
                _mark_approval(_unwrapped(function.function), function.options.needs_approval)
            known[name] = function
        executors.add(self)

    def register_for_execution(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        serialize: bool = True,
        silent_override: bool = False,
        idempotent: bool = False,
        needs_approval: NeedsApproval = False,
        parallel: bool | None = None,
        timeout: float | None = None,
    ) -> Callable[[F], F]:
        """A decorator that lets this agent run the function, with its arguments validated.

        An `idempotent` tool runs again after a crash, and one that `needs_approval` asks a person first. That may be a
        function of the `ToolContext` and the arguments, which decides for each call. A `parallel` tool may overlap
        with its neighbours in a message. After `timeout` seconds the model is told that it failed.
        Without `serialize`, the model gets a result's `str()` and not its JSON.
        """
        quietly = _only_if_set(silent_override)
        options = ToolOptions(idempotent, needs_approval, parallel, timeout)

        def register(function: F) -> F:
            tool = Tool(_unwrapped(function), options, as_json=serialize)
            _labelled(function, "_description", description, None)
            self.register_function({_labelled(function, "_name", name, _name_of(function)): tool}, **quietly)
            return _as_a_tool(function)

        return register

    @_without_execution_options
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
            self._live_settings.offered[_name_in(schema)] = _unwrapped(function)
            return _as_a_tool(function)

        return register

    def update_tool_signature(self, tool_sig: Signature, is_remove: bool | None, silent_override: bool = False) -> None:
        """Offer a tool's schema to the model, or with `is_remove`, withdraw the tool of this name."""
        self._update_signatures("tools", tool_sig, is_remove, silent_override)

    def update_function_signature(
        self, func_sig: Signature, is_remove: bool | None, silent_override: bool = False
    ) -> None:
        """`update_tool_signature` for the older `functions` list of `llm_config`."""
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
        # A provider's built-in tool may have no name.
        others = [other for other in config.get(key, ()) if other.get("function", other).get("name") != name]
        if not (is_remove or quietly) and len(others) < len(config.get(key, ())):
            warnings.warn(f"Function {name!r} replaces one of the same name.", stacklevel=3)
        config[key] = others if is_remove else [*others, change]
        if not config[key]:
            del config[key]
        self.client = self.client._reconfigured(config if isinstance(config, dict) else config.model_dump())

    def execute_function(self, func_call: Message, verbose: bool = False, call_id: Any = None) -> tuple[bool, Message]:
        """Run a call that has a `name` and JSON `arguments`. Returns whether it worked, and the result's message."""
        return blocking(tool_reply.execute_function, self, func_call)

    async def a_execute_function(
        self, func_call: Message, verbose: bool = False, call_id: Any = None
    ) -> tuple[bool, Message]:
        """The async form of `execute_function`."""
        return await awaited(tool_reply.execute_function, self, func_call)

    def _wrap_function(self, func: Callable[..., Any]) -> Tool:
        return Tool(func)

    def _str_for_tool_response(self, tool_response: Message) -> str:
        return str(tool_response.get("content", ""))

    @property
    def _code_execution_config(self) -> Any:
        runner = self._live_settings.code_runner
        return False if runner is None else runner.config

    @_code_execution_config.setter
    def _code_execution_config(self, config: Any) -> None:
        if config is False:
            self._live_settings.code_runner = None
        elif config is not self._code_execution_config:
            from .._executors import CodeRunner

            self._live_settings.code_runner = CodeRunner({} if config is None else config)

    @property
    def code_executor(self) -> Any:
        """The executor that runs this agent's code, or None."""
        runner = self._live_settings.code_runner
        return runner and runner.executor

    @property
    def use_docker(self) -> Any:
        """The `use_docker` setting for this agent's code, or None if it runs no code."""
        runner = self._live_settings.code_runner
        return runner and runner.use_docker

    def execute_code_blocks(self, code_blocks: Sequence[tuple[str, str]]) -> tuple[int, str]:
        """Run `(language, code)` pairs in order until one fails. Returns the exit code and the output."""
        return blocking(code_reply.execute_code_blocks, self, code_blocks)

    def run_code(self, code: str | None, **kwargs: Any) -> Any:
        """Run one block for `execute_code_blocks`. Returns the exit code, the output and the Docker image."""
        return blocking(code_reply.run_code, self, code, **kwargs)


def schema_of(function: Any, name: str | None, description: str | None) -> Message:
    tool = _labelled(function, "_name", name, _name_of(function))
    about = _labelled(function, "_description", description, _description_of(function))
    if about is None:
        raise ConfigError(f"Tool {tool!r} needs a `description` or a docstring.")
    return _schema(function, tool, about)


def plain_schema_of(function: Any) -> Message:
    """For AG2's `functions=` and `tools=`, where the docstring outranks what another agent was told."""
    about = _description_of(function) or _labelled(function, "_description", None, None) or ""
    name = _labelled(function, "_name", None, _name_of(function))
    return _schema(function, name, about)


def _schema(function: Any, name: str, description: str) -> Message:
    if isinstance(function, NamedFunction):
        schema: Message = function.tool_schema
        return schema | {"function": schema["function"] | {"name": name, "description": description}}
    return get_function_schema(function, name=name, description=description)


def _unwrapped(function: Any) -> Any:
    return function.func if isinstance(function, NamedFunction) else function


def _description_of(function: Any) -> Any:
    return function.description if isinstance(function, NamedFunction) else description_of(function)


def _as_a_tool(function: F) -> F:
    """AutoGen's decorators return the function, and AG2's a `Tool`. A function with a tool's fields serves both."""
    if inspect.isfunction(function):
        fields = vars(function)
        fields.update(func=function, name=fields.get("_name"), description=fields.get("_description"))
    return function


def _mark_approval(function: Any, guard: NeedsApproval) -> None:
    """Note the need for approval on the function. If agents decide in different ways, every call needs it."""
    if approval_of(function) not in (False, guard):
        guard = True
    with suppress(AttributeError):
        getattr(function, "__func__", function)._needs_approval = guard


def approval_of(tool: Any) -> NeedsApproval:
    """The approval that any agent needs to run this tool. The stand-ins of `run` and `ask` need it too."""
    function = _unwrapped(tool)
    attributes = getattr(getattr(function, "__func__", function), "__dict__", {})
    guard: NeedsApproval = attributes.get("_needs_approval", False)
    return guard


def _only_if_set(silent_override: bool) -> dict[str, bool]:
    """An override that was written for AutoGen 0.2 does not take this keyword."""
    return {"silent_override": True} if silent_override else {}


def _name_in(signature: dict[str, Any]) -> str:
    name = signature.get("function", signature).get("name")
    if not isinstance(name, str):
        raise ConfigError(f"This signature has no `name`: {signature!r:.80}.")
    return name


def _name_of(function: Any) -> str:
    if isinstance(function, NamedFunction):
        return str(function.name)
    return name_of(function)


def _labelled(function: Any, label: str, given: str | None, default: str | None) -> Any:
    """Stacked decorators share a name and a description, which the first leaves on the function."""
    is_plain = inspect.isfunction(function)
    value = given or (getattr(function, label, None) if is_plain else None) or default
    if is_plain and value is not None:
        with suppress(AttributeError):
            setattr(function, label, value)
    return value
