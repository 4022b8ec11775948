"""Direct calls: a pool of HTTP/1.1 connections to one origin.

It is written by hand because httpx's own pool takes over a minute for 1,000 chats, and the same calls through
httpx-aiohttp take twice as long as these.
"""

from __future__ import annotations

import asyncio
import math
import re
import socket
import ssl
from collections import deque
from functools import partial
from time import monotonic
from typing import Any

import httpx
from aiohappyeyeballs import start_connection

from .._concurrency import bridge
from .._concurrency.single_flight import single_flight
from .connection import Connection
from .environment import port_of

# The events of httpx's `trace` extension that this transport reports, under httpx's names for them.
CONNECTING = "connection.connect_tcp.started"
SENDING = "http11.send_request_headers.started"

IDLE_SECONDS = 30.0
"""How long an unused connection is kept."""
NEXT_ADDRESS_SECONDS = 0.25
"""How long one of a host's addresses has before the next is tried beside it."""
LOOKUP_SECONDS = 10.0
"""How long a host's addresses are used before they are looked up again."""

OPENINGS_PER_ROUND = 2
"""Open at most this many connections per event-loop iteration. The other calls take those that come free meanwhile.

Without this limit, a burst of 1,000 chats takes about 30% more CPU.
"""

# macOS calls the first of these TCP_KEEPALIVE.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 30, "TCP_KEEPCNT": 5}
_FIELD_NAME = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_NOT_IN_A_FIELD = re.compile(rb"[\0-\x08\n-\x1f\x7f]")


async def no_trace(event: str, info: dict[str, Any]) -> None:
    """For a request that has no `trace` extension."""


def set_keepalive(connection: socket.socket) -> None:
    """A connection is silent while the model thinks, and routers drop one that stays silent for minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class DirectTransport(httpx.AsyncBaseTransport):
    """For the origin of `url` alone. A request states its own `host` and `content-length`, as httpx's do."""

    def __init__(self, url: httpx.URL, context: ssl.SSLContext | None) -> None:
        self._url, self._context = url, context
        self._idle: deque[Connection] = deque()
        self._waiting: deque[asyncio.Future[Connection | None]] = deque()
        self._is_opening = self._is_closed = False
        self._addresses: list[Any] = []
        self._looked_up_at = -math.inf

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        data = _head(request) + request.content
        trace = request.extensions.get("trace", no_trace)
        connection = self._idle_connection() or await self._wait_for_turn()
        if connection is None:
            await trace(CONNECTING, {})
            connection = await self._connect(request.extensions.get("timeout", {}).get("connect"))
        try:
            await trace(SENDING, {"request": request})
            await connection.request(data)
        except BaseException:
            connection.close()
            raise
        return httpx.Response(connection.status, headers=connection.headers, stream=_Body(connection, self))

    async def aclose(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().close()
        await asyncio.sleep(0)  # Sockets close in the loop's next iteration, and the loop may end after this.

    def release(self, connection: Connection) -> None:
        if self._is_closed or not connection.is_reusable:
            connection.close()
        elif not self._wake_next_call(connection):
            connection.idle_since = monotonic()
            self._idle.append(connection)

    def _idle_connection(self) -> Connection | None:
        idle, too_old = self._idle, monotonic() - IDLE_SECONDS
        while idle and idle[0].idle_since < too_old:
            idle.popleft().close()
        while idle:
            if (connection := idle.pop()).is_reusable:
                return connection
            connection.close()
        return None

    async def _wait_for_turn(self) -> Connection | None:
        """A connection that another call has finished with, or None when it is this call's turn to open one."""
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[Connection | None] = loop.create_future()
        self._waiting.append(turn)
        if not self._is_opening:
            self._is_opening = True
            loop.call_soon(self._let_some_open)
        try:
            return await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled() and (connection := turn.result()):
                self.release(connection)
            raise

    def _let_some_open(self) -> None:
        for _ in range(OPENINGS_PER_ROUND):
            self._wake_next_call(None)
        self._is_opening = bool(self._waiting)
        if self._is_opening:
            asyncio.get_running_loop().call_soon(self._let_some_open)

    def _wake_next_call(self, connection: Connection | None) -> bool:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(connection)
                return True
        return False

    async def _connect(self, timeout: float | None) -> Connection:
        connection = None
        try:
            if monotonic() - self._looked_up_at >= LOOKUP_SECONDS:
                async with asyncio.timeout(timeout):
                    await self._look_up()
                # Every call of a burst has waited for this, and they would all connect in one round.
                if freed := await self._wait_for_turn():
                    return freed
            async with asyncio.timeout(timeout):
                opened = await start_connection(self._addresses, happy_eyeballs_delay=NEXT_ADDRESS_SECONDS)
                set_keepalive(opened)
                _, connection = await asyncio.get_running_loop().create_connection(Connection, sock=opened)
                if self._context is not None:
                    await connection.start_tls(self._context, self._url.raw_host.decode())
        except BaseException as error:
            if connection is not None:
                connection.close()
            if isinstance(error, TimeoutError):
                raise httpx.ConnectTimeout("No connection was made in time.") from None
            if isinstance(error, OSError | UnicodeError | httpx.ReadError | httpx.RemoteProtocolError):
                raise httpx.ConnectError(str(error)) from error
            raise
        return connection

    async def _look_up(self) -> None:
        find = partial(socket.getaddrinfo, self._url.raw_host, port_of(self._url), type=socket.SOCK_STREAM)
        self._addresses = await single_flight((self, "addresses"), partial(bridge.in_thread, find))
        self._looked_up_at = monotonic()


class _Body(httpx.AsyncByteStream):
    def __init__(self, connection: Connection, owner: DirectTransport) -> None:
        self._connection: Connection | None = connection
        self._owner = owner

    def __aiter__(self) -> _Body:
        return self

    async def __anext__(self) -> bytes:
        if self._connection is not None and (piece := await self._connection.read()):
            return piece
        raise StopAsyncIteration

    async def aclose(self) -> None:
        if (connection := self._connection) is not None:
            self._connection = None
            self._owner.release(connection)


def _head(request: httpx.Request) -> bytes:
    headers = request.headers.raw
    names, values = zip(*headers, strict=True)
    if not all(names) or not _FIELD_NAME.fullmatch(b"".join(names)) or _NOT_IN_A_FIELD.search(b"".join(values)):
        raise httpx.LocalProtocolError("A header holds a character that HTTP does not allow.")
    lines = b"\r\n".join(map(b": ".join, headers))
    return b"%b %b HTTP/1.1\r\n%b\r\n\r\n" % (request.method.encode(), request.url.raw_path, lines)
