"""The fast transport: pyqwest, which does its I/O in Rust."""

from __future__ import annotations

import sys

import pyqwest
from pyqwest.httpx import AsyncPyqwestTransport

from .surroundings import IDLE_SECONDS, Route


class NativeTransport(AsyncPyqwestTransport):
    def __init__(self, route: Route, connect_timeout: float | None) -> None:
        self._connections = pyqwest.HTTPTransport(
            tls_ca_cert=route.trust.pem() if route.trust else None,
            tls_include_system_certs=route.trust is not None and route.trust.includes_system,
            # HTTP/2 would put every call on one connection, where servers allow about 100 at a time.
            http_version=pyqwest.HTTPVersion.HTTP1,
            # Given no proxy, pyqwest reads the variables by rules of its own. One that exempts the host stops that.
            proxy=route.proxy or pyqwest.Proxy("http://127.0.0.1:0", no_proxy=f"*,{route.host}"),
            connect_timeout=connect_timeout,
            pool_idle_timeout=IDLE_SECONDS,
            pool_max_idle_per_host=sys.maxsize,
            use_system_dns=True,
            follow_redirects=False,
            enable_otel=False,
        )
        super().__init__(self._connections)

    async def aclose(self) -> None:
        await self._connections.aclose()
