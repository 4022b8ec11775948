"""`agentflow ui`: serve the viewer until interrupted."""

from __future__ import annotations

import argparse
import asyncio
import os
import re
import secrets
import socket
from contextlib import suppress

from .._values.errors import ConfigError
from .access import Access, is_loopback

DEFAULT_PORT = 8417
TOKEN_VARIABLE = "AGENTFLOW_UI_TOKEN"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Watch a store's runs in a browser, and answer their questions."
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--token", help=f"a secret that the page asks for (default: ${TOKEN_VARIABLE}, or a new one)")
    parser.add_argument("--allow-host", action="append", default=[], metavar="NAME", help="a name it is reached by")
    parser.add_argument("--scope", help="show this scope alone (default: all)")
    parser.add_argument("--read-only", action="store_true", help="take no answers, and change no run")


def run(arguments: argparse.Namespace) -> int:
    access = access_from(arguments)
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(arguments, access))
    return 0


def access_from(arguments: argparse.Namespace) -> Access:
    token = _given_token(arguments)
    if token is None:
        token = secrets.token_urlsafe(24)
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise ConfigError("The token must be at least 16 ASCII characters, without spaces.")
    names = frozenset(name.lower() for name in (arguments.host, *arguments.allow_host))
    if not 0 <= arguments.port <= 65535:
        raise ConfigError(f"--port must be from 0 to 65535, not {arguments.port}.")
    if arguments.scope == "":
        raise ConfigError("--scope must not be empty.")
    return Access(token, names, any_address=not is_loopback(arguments.host))


def _given_token(arguments: argparse.Namespace) -> str | None:
    if arguments.token is not None:
        return str(arguments.token)
    return os.environ.get(TOKEN_VARIABLE) or None


async def _serve(arguments: argparse.Namespace, access: Access) -> None:
    try:
        import uvicorn

        from .app import make_app
    except ImportError as error:
        raise ConfigError("The viewer needs the extra `server`: install agentflow-chats[server].") from error
    from .._store import open_store

    async with open_store(arguments.store, create=False) as store:
        app = make_app(store, access, scope=arguments.scope, read_only=arguments.read_only)
        config = uvicorn.Config(
            app, log_level="warning", lifespan="on", ws="none", server_header=False, timeout_graceful_shutdown=2
        )
        with _listen(arguments.host, arguments.port) as listener:
            host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
            link = f"http://{host}:{listener.getsockname()[1]}/"
            if _given_token(arguments) is None:
                link += f"#token={access.token}"  # A browser sends a fragment to no server, so no log gets it.

            class Server(uvicorn.Server):
                async def startup(self, sockets: list[socket.socket] | None = None) -> None:
                    await super().startup(sockets)
                    # Only from here on does Ctrl-C stop it without a traceback.
                    print(f"Viewing {store} at {link} (Ctrl-C stops it)", flush=True)

            await Server(config).serve([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ConfigError(f"Cannot listen on port {port} of {host!r}: {error}. Try another --port.") from None
