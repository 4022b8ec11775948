"""The fast transport: pyqwest, which does its I/O in Rust.

Its own httpx adapter converts the headers twice over and needs h2, so this one takes its place.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator

import httpx
import pyqwest

from .surroundings import IDLE_SECONDS, Route

# Given no proxy, pyqwest reads the variables by rules of its own. A proxy that exempts every host stops that.
_DIRECT = pyqwest.Proxy("http://127.0.0.1:0", no_proxy="*,0.0.0.0/0,::/0")

# Subclasses come before their bases.
_ERRORS: dict[type[Exception], type[httpx.RequestError]] = {
    pyqwest.ConnectTimeout: httpx.ConnectTimeout,
    ConnectionError: httpx.ConnectError,
    TimeoutError: httpx.ReadTimeout,
    pyqwest.RemoteProtocolError: httpx.RemoteProtocolError,
    pyqwest.DecodingError: httpx.DecodingError,
    pyqwest.ReadError: httpx.ReadError,
    pyqwest.WriteError: httpx.WriteError,
    ValueError: httpx.LocalProtocolError,
    RuntimeError: httpx.TransportError,
}
_FAILURES = tuple(_ERRORS)


class NativeTransport(httpx.AsyncBaseTransport):
    def __init__(self, route: Route, connect_timeout: float | None) -> None:
        self._connections = pyqwest.HTTPTransport(
            tls_ca_cert=route.trust.pem() if route.trust else None,
            tls_include_system_certs=route.trust is not None and route.trust.includes_system,
            # HTTP/2 would put every call on one connection, where servers allow about 100 at a time.
            http_version=pyqwest.HTTPVersion.HTTP1,
            proxy=route.proxy or _DIRECT,
            connect_timeout=connect_timeout,
            pool_idle_timeout=IDLE_SECONDS,
            pool_max_idle_per_host=sys.maxsize,
            use_system_dns=True,
            follow_redirects=False,
            enable_otel=False,
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            headers = pyqwest.Headers([(name.decode(), value.decode()) for name, value in request.headers.raw])
            theirs = pyqwest.Request(request.method, str(request.url), headers, request.content)
            response = await self._connections.execute(theirs)
        except _FAILURES as error:
            raise _as_httpx_error(error) from error
        return httpx.Response(response.status, headers=list(response.headers.items()), stream=_Body(response))

    async def aclose(self) -> None:
        await self._connections.aclose()


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: pyqwest.Response) -> None:
        self._response = response
        self._ended = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._response.content:
                yield bytes(chunk)
        except _FAILURES as error:
            raise _as_httpx_error(error) from error
        self._ended = True

    async def aclose(self) -> None:
        if not self._ended:
            await self._response.aclose()


def _as_httpx_error(error: Exception) -> httpx.RequestError:
    return next(ours for theirs, ours in _ERRORS.items() if isinstance(error, theirs))(str(error))
