"""One server's connection, on a thread and a loop of its own.

The SDK's client belongs to the task that opened it, while agents are shared by loops, and each sync call has a new one.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
from anyio.abc import TaskStatus

from .._concurrency import bridge
from .._values.errors import AgentflowError
from .._values.secrets import scrub
from ._address import Command, Url
from ._translation import text_of_result

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult, ReadResourceResult, Tool

T = TypeVar("T")

RELISTEN_SECONDS = 10.0
_IN_DOUBT = "The tool may or may not have done its work."

logger = logging.getLogger("agentflow")


class ServerError(AgentflowError):
    """An MCP server cannot be reached, or one of its tools failed."""


class Connection:
    """Its public methods may be awaited on any loop. The others run on its own."""

    def __init__(self, address: Url | Command, timeout: float | None) -> None:
        self._address, self._timeout = address, timeout
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="agentflow-mcp", daemon=True)
        self._serving = threading.Event()
        self._jobs: asyncio.Queue[Callable[[], Coroutine[Any, Any, None]] | None] = asyncio.Queue()
        self._lock = threading.Lock()
        self._closed = False
        self._session: tuple[Client, anyio.CancelScope] | None = None
        self.tools: list[Tool] = []
        """As the server last listed them."""
        self._changes = self._changes_listed = 0
        self._thread.start()
        self._serving.wait()  # This blocks only for as long as a thread takes to start.

    async def list_tools(self) -> None:
        await self._on_own_loop(self._list, "")

    async def refresh_tools(self) -> None:
        """List the tools again if they may have changed. If that fails, the last list stands."""
        changes = self._changes
        if self._changes_listed < changes:
            try:
                await self._on_own_loop(self._list_if_changed, "")
            except ServerError as error:
                self._changes_listed = max(self._changes_listed, changes)
                if not self._closed:
                    logger.warning("The tools stay as they were last listed. %s", error)

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        return await self._on_own_loop(lambda: self._call(name, arguments), f" {_IN_DOUBT}")

    async def resources(self) -> list[Any]:
        """The server's resources, and its templates for the addresses of others."""

        async def both(client: Client) -> list[Any]:
            from mcp.shared.exceptions import MCPError

            found = await self._pages(client.list_resources, "resources")
            with suppress(MCPError):  # Servers that have no templates need not know the request.
                found += await self._pages(client.list_resource_templates, "resource_templates")
            return found

        return await self._on_own_loop(lambda: self._request(both, ""), "")

    async def read(self, uri: str) -> ReadResourceResult:
        return await self._on_own_loop(lambda: self._request(lambda client: client.read_resource(uri), ""), "")

    async def aclose(self) -> None:
        with self._lock:
            self._closed = True
            self._loop.call_soon_threadsafe(self._jobs.put_nowait, None)
        with anyio.CancelScope(shield=True):
            await bridge.in_thread(self._thread.join)

    async def _on_own_loop(self, work: Callable[[], Awaitable[T]], doubt: str) -> T:
        answer: Future[T] = Future()
        with self._lock:
            # A forked process has no such thread.
            if self._closed or not self._thread.is_alive():
                raise self._error("is not connected any more.")
            self._loop.call_soon_threadsafe(self._jobs.put_nowait, partial(self._answer, work, doubt, answer))
        return await asyncio.wrap_future(answer)

    async def _serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._opening = anyio.Lock()
        self._listing = anyio.Lock()
        async with anyio.create_task_group() as self._tasks:
            self._serving.set()
            while job := await self._jobs.get():
                self._tasks.start_soon(job)
            self._tasks.cancel_scope.cancel()

    async def _answer(self, work: Callable[[], Awaitable[T]], doubt: str, answer: Future[T]) -> None:
        scope = anyio.move_on_after(self._timeout)

        def stop_work(_: object) -> None:
            with suppress(RuntimeError):  # The loop has just closed.
                self._loop.call_soon_threadsafe(scope.cancel)

        answer.add_done_callback(stop_work)
        error = self._error(f"was disconnected.{doubt}")
        try:
            with scope, suppress(InvalidStateError):
                answer.set_result(await work())
            if scope.cancelled_caught:
                error = self._error(f"did not answer within its `timeout` of {self._timeout} seconds.{doubt}")
        except Exception as failure:
            error = failure if isinstance(failure, ServerError) else self._error(f"failed: {_reason(failure)}")
        finally:
            with suppress(InvalidStateError):  # It has its result, or the caller has been cancelled.
                answer.set_exception(error)

    async def _list_if_changed(self) -> None:
        changes = self._changes
        async with self._listing:
            if self._changes_listed < changes:
                await self._list()

    async def _list(self) -> None:
        async def fetch(client: Client) -> None:
            changes = self._changes
            if client.server_capabilities.tools is not None:
                self.tools = await self._pages(client.list_tools, "tools")
            self._changes_listed = changes

        await self._request(fetch, "")

    async def _pages(self, fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
        circle = self._error(f"lists its {field} in a circle.")
        return await all_pages(await fetch(cache_mode="refresh"), lambda cursor: fetch(cursor=cursor), field, circle)

    async def _call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        async def call(client: Client) -> CallToolResult:
            result = await client.call_tool(name, arguments)
            if _announces_changes(client):
                self._changes += 1  # The notice that this call changed the list may come after its result.
            return result

        return await self._request(call, f" {_IN_DOUBT}")

    async def _request(self, send: Callable[[Client], Awaitable[T]], doubt: str, *, again: bool = True) -> T:
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        client = await self._client()
        try:
            return await send(client)
        except SessionNotFoundError:  # The server has restarted, and did not run the call.
            self._retire(client)
            if not again:
                raise
        except ConnectionClosedError:
            if isinstance(self._address, Command):
                self._retire(client)
            raise self._error(f"dropped the connection or cannot be reached.{doubt}") from None
        return await self._request(send, doubt, again=False)

    async def _on_message(self, message: object) -> None:
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            self._note_change()

    async def _listen(self, client: Client) -> None:
        """From the protocol of 2026-07-28 on, a server tells of changes only on a stream that the client opens."""
        from mcp.client.subscriptions import ListenNotSupportedError

        while _announces_changes(client):
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    self._note_change()  # One may have come while no stream was open.
                    async for _ in changes:
                        self._note_change()
            except ListenNotSupportedError:
                return
            except Exception as error:
                logger.debug("%s", self._error(f"does not tell of changes for now: {_reason(error)}"))
            await anyio.sleep(RELISTEN_SECONDS)

    def _note_change(self) -> None:
        self._changes += 1
        self._tasks.start_soon(self.refresh_tools)

    async def _client(self) -> Client:
        async with self._opening:
            if self._session is None:
                try:
                    await self._tasks.start(self._hold_session)
                except Exception as error:
                    raise self._error(f"cannot be connected to: {_reason(error)}") from None
            assert self._session is not None
            return self._session[0]

    async def _hold_session(self, task_status: TaskStatus[None]) -> None:
        client = None
        try:
            with anyio.CancelScope() as scope:
                async with self._address.client(self._on_message) as client:
                    self._session = client, scope
                    self._changes += 1  # A server that has restarted may have other tools.
                    task_status.started()
                    await self._listen(client)
                    await anyio.sleep_forever()
        except Exception:
            if client is None:
                raise
            self._retire(client)  # The calls in flight report the error.

    def _retire(self, client: Client) -> None:
        """The next call opens another session."""
        if self._session is not None and self._session[0] is client:
            self._session[1].cancel()
            self._session = None

    def _error(self, what: str) -> ServerError:
        return ServerError(scrub(f"The MCP server {self._address.name} {what}"))


async def all_pages(
    page: Any, fetch_next: Callable[[str], Awaitable[Any]], field: str, circle: ServerError
) -> list[Any]:
    """The items of this page and of those after it. `circle` is raised if a page comes twice."""
    items = list(getattr(page, field))
    cursors = set()
    while page.next_cursor is not None:
        if page.next_cursor in cursors:
            raise circle
        cursors.add(page.next_cursor)
        page = await fetch_next(page.next_cursor)
        items += getattr(page, field)
    return items


def text_or_error(name: str, result: CallToolResult) -> str:
    text = text_of_result(result)
    if result.is_error:
        raise ServerError(text or f"The tool {name} failed.")
    return text


def _announces_changes(client: Client) -> bool:
    tools = client.server_capabilities.tools
    return tools is not None and bool(tools.list_changed)


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    reason = str(error) or type(error).__name__
    cause = str(error.__cause__ or "")
    return reason if cause in reason else f"{reason} ({cause})"
