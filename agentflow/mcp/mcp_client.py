"""AG2's way to MCP: the program opens a session with the SDK, and gets its tools as a `Toolkit`."""

from __future__ import annotations

import asyncio
import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import anyio
from pydantic import BaseModel, Field

from .._concurrency import bridge
from .._values import private_files
from .._values.errors import ConfigError
from .._values.left_out import NO_SUBMODULES
from ..tools import Tool, Toolkit
from ._address import errors_of_servers, remember_keys
from ._connection import ServerError, all_pages, text_or_error
from ._translation import name_for_models, signature, text_of_resource

if TYPE_CHECKING:
    from mcp import ClientSession, types

__all__ = ["MCPClientSessionManager", "MCPConfig", "ResultSaved", "SseConfig", "StdioConfig", "create_toolkit"]
__path__ = NO_SUBMODULES

T = TypeVar("T")

PATIENCE_SECONDS = 10.0
"""How long a call waits for the loop of its session, which may itself be waiting for the chat."""


class ResultSaved(BaseModel):
    """What the model is told of a resource that went to `resource_download_folder`."""

    explanation: str
    file_path: Path


async def create_toolkit(
    session: ClientSession,
    *,
    use_mcp_tools: bool = True,
    use_mcp_resources: bool = True,
    resource_download_folder: Path | str | None = None,
) -> Toolkit:
    """The tools of an initialized session, and one tool for each of its resource templates.

    They work for as long as the session is open. With `resource_download_folder`, a resource that the model reads
    goes to a file there and not into the chat.
    """
    from mcp.shared.exceptions import MCPError

    server = _Session(session)
    tools: list[Tool] = []
    if use_mcp_tools:
        tools += map(server.tool, await _all(session.list_tools, "tools"))
    if use_mcp_resources:
        folder = None if resource_download_folder is None else Path(resource_download_folder).absolute()
        with suppress(MCPError):  # Servers that have no templates need not know the request.
            templates = await _all(session.list_resource_templates, "resource_templates")
            tools += [server.resource(template, folder) for template in templates]
    names = [tool.name for tool in tools]
    if twins := {name for name in names if names.count(name) > 1}:
        raise ConfigError(f"Models would see several of this server's tools and resources as {min(twins)!r}.")
    return Toolkit(tools)


async def _all(fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    from mcp.types import PaginatedRequestParams

    def fetch_next(cursor: str) -> Awaitable[Any]:
        return fetch(params=PaginatedRequestParams(cursor=cursor))

    return await all_pages(
        await fetch(), fetch_next, field, ServerError(f"The MCP server lists its {field} in a circle.")
    )


class _Session:
    def __init__(self, session: ClientSession) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()

    def tool(self, listed: types.Tool) -> Tool:
        async def call(**arguments: Any) -> str:
            result = await self._ask(lambda: self._session.call_tool(listed.name, arguments))
            return text_or_error(listed.name, result)

        offered = signature(name_for_models(listed.name), listed)["function"]
        name = offered["name"]
        description = offered["description"]
        schema = offered["parameters"]
        return Tool(name=name, description=description, func_or_tool=call, parameters_json_schema=schema)

    def resource(self, template: types.ResourceTemplate, folder: Path | None) -> Tool:
        async def read(uri: str) -> str | ResultSaved:
            result = await self._ask(lambda: self._session.read_resource(uri))
            if folder is None:
                return text_of_resource(result.contents)
            path = await bridge.in_thread(_save, folder, uri, result.model_dump_json(by_alias=True, indent=2))
            return ResultSaved(explanation=f"The resource {uri} is now in the file {path}.", file_path=path)

        uri = {"type": "string", "description": f"A URI that follows the template {template.uri_template}"}
        return Tool(
            name=name_for_models(template.name),
            description=template.description or f"Read a resource at {template.uri_template}",
            func_or_tool=read,
            parameters_json_schema={"type": "object", "properties": {"uri": uri}, "required": ["uri"]},
        )

    async def _ask(self, request: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """A session belongs to the loop that opened it, and a sync chat has a loop of its own."""
        if asyncio.get_running_loop() is self._loop:
            return await request()
        if not await self._loop_is_free():
            raise ServerError(
                "The event loop of this MCP session is closed, or held up by a sync call. "
                "Await a_initiate_chat or a_run while the session is open, or use agentflow.mcp.connect."
            )
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(request(), self._loop))

    async def _loop_is_free(self) -> bool:
        if not self._loop.is_running():
            return False
        with anyio.move_on_after(PATIENCE_SECONDS):
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop))
            return True
        return False


def _save(folder: Path, uri: str, text: str) -> Path:
    """The model chose the URI, so only plain characters of its last part go into the file's name."""
    stem = re.sub(r"[^\w-]", "_", uri.rpartition("/")[2], flags=re.ASCII)[:80] or "resource"
    path = folder / f"{stem}_{uuid.uuid4().hex[:12]}"
    private_files.make_folder(folder)
    with open(path, "x", encoding="utf-8", opener=private_files.opener) as file:
        file.write(text)
    return path


class _Config(BaseModel):
    server_name: str

    def _streams(self) -> Any:
        raise NotImplementedError

    @asynccontextmanager
    async def create_session(self, exit_stack: AsyncExitStack) -> AsyncIterator[ClientSession]:
        """A session that is not yet initialized, and that stays open until `exit_stack` closes."""
        from mcp import ClientSession

        reader, writer = await exit_stack.enter_async_context(self._streams())
        options = getattr(self, "session_options", None) or {}
        yield await exit_stack.enter_async_context(ClientSession(reader, writer, **options))


class SseConfig(_Config):
    """A server at a URL, which speaks MCP's older SSE transport."""

    url: Annotated[str, Field(repr=False)]
    headers: Annotated[dict[str, Any] | None, Field(repr=False)] = None
    timeout: float = 5
    sse_read_timeout: float = 300

    def _streams(self) -> Any:
        from mcp.client.sse import sse_client

        remember_keys({name: str(value) for name, value in (self.headers or {}).items()})
        return sse_client(self.url, self.headers, self.timeout, self.sse_read_timeout)


class StdioConfig(_Config):
    """A server that a command starts."""

    command: str
    args: Annotated[list[str], Field(repr=False)]
    transport: Literal["stdio"] = "stdio"
    environment: Annotated[dict[str, str] | None, Field(repr=False)] = None
    working_dir: str | Path | None = None
    encoding: str = "utf-8"
    encoding_error_handler: Literal["strict", "ignore", "replace"] = "strict"
    session_options: dict[str, Any] | None = None

    def _streams(self) -> Any:
        from mcp import StdioServerParameters, stdio_client

        remember_keys(self.environment or {})
        same = self.model_dump(include={"command", "args", "encoding", "encoding_error_handler"})
        parameters = StdioServerParameters(env=self.environment, cwd=self.working_dir, **same)
        return stdio_client(parameters, errlog=errors_of_servers())


class MCPConfig(BaseModel):
    """Servers to choose from."""

    servers: list[SseConfig | StdioConfig]


class MCPClientSessionManager:
    """Opens sessions from configs. `sessions` holds those that are open, by `server_name`."""

    def __init__(self) -> None:
        self.sessions: dict[str, ClientSession] = {}

    @asynccontextmanager
    async def open_session(self, config: SseConfig | StdioConfig) -> AsyncIterator[ClientSession]:
        """An initialized session, which closes with the block."""
        async with AsyncExitStack() as stack, config.create_session(stack) as session:
            await session.initialize()
            self.sessions[config.server_name] = session
            try:
                yield session
            finally:
                if self.sessions.get(config.server_name) is session:
                    del self.sessions[config.server_name]
