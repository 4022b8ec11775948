"""Where a server is: at a URL, or behind a command."""

from __future__ import annotations

import logging
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TextIO
from urllib.parse import urlsplit

from .._values.addresses import is_loopback
from .._values.errors import ConfigError
from .._values.secrets import names_a_credential, remember, scrub_record

if TYPE_CHECKING:
    from mcp import Client
    from mcp.client.session import MessageHandlerFnT

StrPath = str | os.PathLike[str]

_SCHEME = re.compile(r"\s*([\w+.-]+)://")
_HEADER_VALUE = re.compile(r"[!-~]+(?:[ \t]+[!-~]+)*|")

# The SDK logs the tracebacks of failed requests, which quote the URL.
logging.getLogger("mcp.client.streamable_http").addFilter(scrub_record)


@dataclass(frozen=True, slots=True)
class Url:
    name: str
    """For errors. The rest of a URL may hold a key."""
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)

    @asynccontextmanager
    async def client(self, on_message: MessageHandlerFnT) -> AsyncIterator[Client]:
        import httpx2
        from mcp import Client
        from mcp.client.streamable_http import streamable_http_client

        status = 0

        async def note_status(response: httpx2.Response) -> None:
            nonlocal status
            status = response.status_code

        # A client that is given its transport takes no proxy from the environment.
        direct = httpx2.AsyncHTTPTransport() if is_loopback(urlsplit(self.url).hostname or "") else None
        http = httpx2.AsyncClient(headers=self.headers, timeout=None, transport=direct)
        async with http, AsyncExitStack() as stack:
            http.event_hooks["response"].append(note_status)
            transport = streamable_http_client(self.url, http_client=http, keep_open_on_network_error=True)
            try:
                client = await stack.enter_async_context(Client(transport, message_handler=on_message))
            except Exception:
                if status >= 400:  # The SDK's error leaves out the status.
                    advice = "the key in `headers`" if status in (401, 403) else "the URL and the server"
                    raise ConnectionError(f"HTTP {status}. Check {advice}.") from None
                raise
            yield client


@dataclass(frozen=True, slots=True)
class Command:
    name: str
    """For errors. The arguments may hold a key."""
    words: list[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    cwd: str

    @asynccontextmanager
    async def client(self, on_message: MessageHandlerFnT) -> AsyncIterator[Client]:
        from mcp import Client, StdioServerParameters, stdio_client

        parameters = StdioServerParameters(command=self.words[0], args=self.words[1:], env=self.env, cwd=self.cwd)
        transport = stdio_client(parameters, errlog=errors_of_servers())
        async with Client(transport, message_handler=on_message) as client:
            yield client


def address_of(
    server: str | Sequence[StrPath], headers: Mapping[str, str], env: Mapping[str, str], cwd: StrPath | None
) -> Url | Command:
    if isinstance(server, str) and _SCHEME.match(server):
        if env or cwd is not None:
            raise ConfigError("`env` and `cwd` are for an MCP server that is a command. A URL takes `headers`.")
        url = Url(_origin(server.strip()), server.strip(), _checked(headers))
        remember_keys(headers)
        return url
    if headers:
        raise ConfigError("`headers` are for an MCP server at a URL. A command takes `env`.")
    for name, value in env.items():
        if not isinstance(value, str):
            raise ConfigError(f"The MCP server's variable {name} must be a str, not {type(value).__name__}.")
    remember_keys(env)
    words = _words(server)
    return Command(words[0], words, dict(env), os.path.abspath(cwd or os.curdir))


def errors_of_servers() -> TextIO:
    """In a notebook, sys.stderr is not a file that a process can inherit."""
    return sys.__stderr__ or sys.stderr


def remember_keys(values: Mapping[str, str]) -> None:
    remember(*(value.rpartition(" ")[2] for name, value in values.items() if names_a_credential(name)))


def _origin(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    except ValueError:
        pass
    raise ConfigError("An MCP server's URL must look like http://HOST:PORT/PATH or https://HOST/PATH.")


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        # The HTTP library's own error would quote the value.
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            raise ConfigError(f"The header {name} must be ASCII text, with no line break and no space at either end.")
    return dict(headers)


def _words(command: str | Sequence[StrPath]) -> list[str]:
    try:
        if isinstance(command, str):
            # A Windows path is full of backslashes, which are not escapes there.
            words = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
        else:
            words = [os.fspath(word) for word in command] if isinstance(command, Sequence) else []
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The MCP server's command cannot be read: {error}.") from None
    if not words or not words[0]:
        raise ConfigError('An MCP server is a URL, or a command such as ["python", "server.py"].')
    return words
