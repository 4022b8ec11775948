"""The default way out: one pool for each origin, which lasts as long as the loop's resources."""

from __future__ import annotations

import os
import sys
from contextlib import AsyncExitStack, suppress
from functools import partial

import httpx

from ... import bridge
from ...lifetimes import loop_resources
from ...single_flight import single_flight
from .portable import PortableTransport
from .surroundings import Route, route_to

# rustls refuses these even when the user trusts them; OpenSSL does not. `openssl req -x509` makes the first kind.
_ONLY_OPENSSL_ACCEPTS = ("CaUsedAsEndEntity", "UnsupportedCertVersion")

_native_works = True


def _after_fork() -> None:
    # pyqwest's worker threads are started once and are not copied to the child, where it would hang.
    global _native_works
    _native_works = _native_works and "pyqwest" not in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


async def send(request: httpx.Request) -> httpx.Response:
    url, connect_timeout = request.url, request.extensions.get("timeout", {}).get("connect")
    if url.scheme not in ("http", "https"):
        raise httpx.UnsupportedProtocol("A model's URL must start with http:// or https://.", request=request)
    key = ("http", url.scheme, url.netloc, connect_timeout)
    pool = loop_resources().get(key, partial(_Pool, url, connect_timeout), _Pool.aclose)
    return await pool.send(request)


class _Pool:
    def __init__(self, url: httpx.URL, connect_timeout: float | None) -> None:
        self._url, self._connect_timeout = url, connect_timeout
        self._transport: httpx.AsyncBaseTransport | None = None
        self._opened = AsyncExitStack()

    async def send(self, request: httpx.Request) -> httpx.Response:
        transport = self._transport or await self._open(native=_native_works)
        try:
            return await transport.handle_async_request(request)
        except httpx.ConnectError as error:
            if not any(reason in str(error) for reason in _ONLY_OPENSSL_ACCEPTS):
                raise
        transport = (
            self._transport if isinstance(self._transport, PortableTransport) else await self._open(native=False)
        )
        return await transport.handle_async_request(request)

    async def _open(self, *, native: bool) -> httpx.AsyncBaseTransport:
        async def build() -> httpx.AsyncBaseTransport:
            # Imports and certificates take a tenth of a second the first time.
            self._transport = transport = await bridge.in_thread(self._build, native)
            self._opened.push_async_callback(transport.aclose)
            return transport

        return await single_flight((self, native), build)

    def _build(self, native: bool) -> httpx.AsyncBaseTransport:
        route = route_to(self._url)
        return (native and _native_transport(route, self._connect_timeout)) or PortableTransport(route)

    async def aclose(self) -> None:
        await self._opened.aclose()


def _native_transport(route: Route, connect_timeout: float | None) -> httpx.AsyncBaseTransport | None:
    # Either this platform has no wheel, or rustls cannot read one of the certificates.
    with suppress(ImportError, ValueError, RuntimeError):
        from .native import NativeTransport

        return NativeTransport(route, connect_timeout)
    return None
