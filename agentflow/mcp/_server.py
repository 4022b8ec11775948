"""A connected server, and the registration of its tools with agents."""

from __future__ import annotations

import json
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from contextvars import Context
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from .._chat.hooks import STATE_HOOK
from .._concurrency import bridge
from .._tools.tool import NeedsApproval
from .._values.errors import ConfigError
from ._address import Command, StrPath, Url, address_of
from ._connection import Connection, text_or_error
from ._translation import name_for_models, signature, text_of_resource

if TYPE_CHECKING:
    from mcp.types import Tool

    from ..agentchat.conversable_agent import ConversableAgent

_Function = Callable[..., Awaitable[str]]


def connect(
    server: str | Sequence[StrPath],
    /,
    *,
    headers: Mapping[str, str] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: StrPath | None = None,
    timeout: float | None = 120,
) -> Server:
    """The server at a URL (streamable HTTP), or the one that a command starts (stdio). Use `with` or `async with`.

    No shell runs the command, and of this program's variables it gets only the likes of PATH and HOME: pass others
    in `env`. `timeout` is the seconds allowed for connecting, and for each call.
    """
    if find_spec("mcp") is None:
        raise ImportError("MCP servers need the `mcp` extra: install agentflow-chats[mcp].")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ConfigError(f"An MCP server's `timeout` must be a positive number of seconds or None, not {timeout!r}.")
    return Server(address_of(server, headers or {}, env or {}, cwd), timeout)


@dataclass(frozen=True, slots=True)
class _Registration:
    caller: ConversableAgent
    executor: ConversableAgent
    names: list[str] | None
    prefix: str
    options: dict[str, Any]


class Server:
    """What `connect` returns. Inside its block, chats on any thread or loop may use its tools."""

    def __init__(self, address: Url | Command, timeout: float | None) -> None:
        self._address, self._timeout = address, timeout
        self._connection: Connection | None = None
        self._tools: dict[str, Tool] = {}
        self._given: dict[tuple[str, int, str], str] = {}
        """The server's name for each tool that an agent got, by role, agent and the name that models see."""
        self._undo = ExitStack()
        self._registrations: list[_Registration] = []
        self._changed: dict[str, None] = {}
        """The tools that the server has added, altered or removed since it connected."""
        self._lock = threading.RLock()

        async def before_reply(*_: object) -> None:
            await self._follow_changes()

        self._hook = before_reply  # A deep copy of an agent shares a function, but would copy a method's object.

    @property
    def tools(self) -> list[str]:
        """The names of the tools that the server has now."""
        self._note_changes()
        return list(self._tools)

    def register(
        self,
        *,
        caller: ConversableAgent,
        executor: ConversableAgent,
        tools: Collection[str] | None = None,
        prefix: str = "",
        idempotent: bool = False,
        needs_approval: NeedsApproval = False,
        parallel: bool | None = None,
        resources: bool = False,
    ) -> None:
        """Until the block ends, offer `tools` (by default, all) to the caller's model and let the executor run them.

        `prefix` goes before each name, to keep two servers' tools apart. With `resources`, the model also gets the
        tools `list_resources` and `read_resource`. The agents' tools follow the changes that the server announces.

        The server's own hints are not trusted for `idempotent` or `needs_approval`. A name that an agent already has is
        an error.
        """
        connection = self._connected()
        self._note_changes()
        if isinstance(tools, str):
            tools = [tools]
        names = None if tools is None else list(tools)
        chosen = self._choose(names, prefix)
        if not caller.llm_config:
            raise ConfigError(f"The caller {caller.name!r} has no llm_config, so it cannot call tools.")
        functions = {name: _function(connection, tool.name) for name, tool in chosen.items()}
        for tool, function in _resource_tools(connection) if resources else ():
            name = name_for_models(prefix + tool.name)
            if name in chosen:
                raise ConfigError(f"The MCP server has a tool {tool.name!r} of its own. Leave out `resources`.")
            chosen[name], functions[name] = tool, function
        new_to_caller = self._new("caller", caller, _offered(caller), chosen)
        self._new("executor", executor, executor.function_map, chosen)
        options: dict[str, Any] = {"idempotent": idempotent, "needs_approval": needs_approval, "parallel": parallel}
        for name in new_to_caller:
            self._offer(caller, name, chosen[name])
        for name, tool in chosen.items():
            self._let_run(executor, name, tool, functions[name], options)
        self._registrations.append(_Registration(caller, executor, names, prefix, options))
        if self._hook not in caller.hook_lists[STATE_HOOK]:
            caller.register_hook(STATE_HOOK, self._hook)
            self._undo.callback(_unhook, caller, self._hook)

    async def __aenter__(self) -> Self:
        if self._connection is not None:
            raise ConfigError(f"The MCP server {self._address.name} is connected already.")
        self._connection = connection = Connection(self._address, self._timeout)
        try:
            await connection.list_tools()
            self._tools = {tool.name: tool for tool in connection.tools}
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        connection = self._connected()
        self._connection = None
        self._given, self._registrations, self._changed = {}, [], {}
        try:
            self._undo.close()
        finally:
            await connection.aclose()

    def __enter__(self) -> Self:
        return bridge.block(self.__aenter__)

    def __exit__(self, *_: object) -> None:
        bridge.block(self.__aexit__)

    def _connected(self) -> Connection:
        if self._connection is None:
            raise ConfigError("The MCP server is not connected. Use it inside `with connect(...) as server:`.")
        return self._connection

    def _offer(self, caller: ConversableAgent, name: str, tool: Tool) -> None:
        caller.update_tool_signature(signature(name, tool), is_remove=False, silent_override=True)
        if ("caller", id(caller), name) not in self._given:
            self._undo.callback(_withdraw, caller, name)
        self._given["caller", id(caller), name] = tool.name

    def _let_run(
        self, executor: ConversableAgent, name: str, tool: Tool, function: _Function, options: dict[str, Any]
    ) -> None:
        executor.register_function({name: function}, silent_override=True, **options)
        if ("executor", id(executor), name) not in self._given:
            self._undo.callback(_unregister, executor, name)
        self._given["executor", id(executor), name] = tool.name

    def _note_changes(self) -> None:
        with self._lock:
            before = self._tools
            self._tools = {tool.name: tool for tool in self._connected().tools}
            for name in before | self._tools:
                old = before.get(name)
                new = self._tools.get(name)
                if old is not new and old != new:
                    self._changed[name] = None

    async def _follow_changes(self) -> None:
        if self._connection is not None:
            await self._connection.refresh_tools()
        if self._connection is not None:
            with self._lock:
                self._note_changes()
                # First on the agents themselves, outside any chat. Then in this chat, if it has copies of its own.
                Context().run(self._apply_changes)
                self._apply_changes()

    def _apply_changes(self) -> None:
        # As in `register`, the options of an executor's latest registration hold.
        for registration in reversed(self._registrations):
            for name in self._changed:
                if registration.names is None or name in registration.names:
                    self._apply_change(registration, name)

    def _apply_change(self, registration: _Registration, own_name: str) -> None:
        caller, executor = registration.caller, registration.executor
        name = name_for_models(registration.prefix + own_name)
        tool = self._tools.get(own_name)
        offered = _offered(caller)
        runnable = executor._seen_settings.function_map
        for role, agent, taken in (("caller", caller, offered), ("executor", executor, runnable)):
            if name in taken and self._given.get((role, id(agent), name)) != own_name:
                return  # A server never replaces another tool of the same name.
        if tool is None:
            _withdraw(caller, name)  # The executor keeps it, so that calls which were recorded still replay.
            return
        if name not in runnable:
            self._let_run(executor, name, tool, _function(self._connected(), own_name), registration.options)
        if offered.get(name) != signature(name, tool):
            self._offer(caller, name, tool)

    def _choose(self, names: Collection[str] | None, prefix: str) -> dict[str, Tool]:
        chosen: dict[str, Tool] = {}
        for name in self._tools if names is None else names:
            tool = self._tools.get(name)
            if tool is None:
                raise ConfigError(f"The MCP server {self._address.name} has no tool {name!r}. It has {self.tools}.")
            twin = chosen.setdefault(name_for_models(prefix + name), tool)
            if twin is not tool:
                raise ConfigError(
                    f"Models would see the tools {twin.name!r} and {name!r} under one name. "
                    "Register them apart, with `tools` and `prefix`."
                )
        return chosen

    def _new(self, role: str, agent: ConversableAgent, taken: Collection[str], chosen: Mapping[str, Tool]) -> list[str]:
        for name, tool in chosen.items():
            if name in taken and self._given.get((role, id(agent), name)) != tool.name:
                raise ConfigError(
                    f"{agent.name!r} has a tool named {name!r} already. Pass a `prefix`, or fewer `tools`."
                )
        return [name for name in chosen if name not in taken]


def _function(connection: Connection, name: str) -> _Function:
    async def call(**arguments: Any) -> str:
        return text_or_error(name, await connection.call(name, arguments))

    return call


def _resource_tools(connection: Connection) -> list[tuple[Tool, _Function]]:
    from mcp.types import Tool

    async def list_resources() -> str:
        shown = {"uri", "uri_template", "name", "description", "mime_type"}
        found = [
            item.model_dump(mode="json", include=shown, exclude_none=True) for item in await connection.resources()
        ]
        return json.dumps(found, ensure_ascii=False)

    async def read_resource(uri: str) -> str:
        return text_of_resource((await connection.read(uri)).contents)

    takes_uri = {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]}
    listing = Tool(name="list_resources", description="List what can be read.", input_schema={"type": "object"})
    reading = Tool(name="read_resource", description="Read the resource at a URI.", input_schema=takes_uri)
    return [(listing, list_resources), (reading, read_resource)]


def _unhook(caller: ConversableAgent, hook: Callable[..., Any]) -> None:
    if hook in caller.hook_lists[STATE_HOOK]:
        caller.hook_lists[STATE_HOOK].remove(hook)


def _withdraw(caller: ConversableAgent, name: str) -> None:
    if name in _offered(caller):
        caller.update_tool_signature(name, is_remove=True)


def _unregister(executor: ConversableAgent, name: str) -> None:
    if name in executor.function_map:
        executor.register_function({name: None})


def _offered(caller: ConversableAgent) -> dict[str, Any]:
    tools = (caller._seen_settings.llm_config or {}).get("tools") or ()
    return {tool["function"]["name"]: tool for tool in tools if "function" in tool}
