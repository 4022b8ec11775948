"""A chat's output and input over a WebSocket. Needs the `websockets` extra."""

from __future__ import annotations

import logging
import re
import ssl
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._console.iostream import IOStream
from .._values.addresses import is_loopback
from .._values.errors import RunCancelled
from .._values.left_out import NO_SUBMODULES
from .._values.secrets import scrub
from ._event_stream import EventStream

__all__ = ["IOWebsockets"]
__path__ = NO_SUBMODULES

_LOCAL_PAGES = [None, re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")]
_log = logging.getLogger("agentflow")


class IOWebsockets(EventStream):
    """Sends each event as JSON, as AG2 does, or with `as_text` what would be printed, as AutoGen 0.2 does.

    A chat whose client has left ends with `RunCancelled`.
    """

    def __init__(self, websocket: Any, *, as_text: bool = False) -> None:
        self._websocket, self._as_text = websocket, as_text
        self._asking = threading.Lock()

    @staticmethod
    @contextmanager
    def run_server_in_thread(
        *,
        host: str = "127.0.0.1",
        port: int = 8765,
        on_connect: Callable[[IOWebsockets], None],
        ssl_context: ssl.SSLContext | None = None,
        as_text: bool = False,
        **kwargs: Any,
    ) -> Iterator[str]:
        """Serve until the block ends, and give the server's URI. `kwargs` go to the `serve` of `websockets`.

        `on_connect` runs for each client on a thread of its own, with that client as the current `IOStream`.
        """
        try:
            from websockets.sync.server import serve
        except ImportError as error:
            raise ImportError("IOWebsockets needs an extra: install agentflow-chats[websockets].") from error

        def handle(websocket: Any) -> None:
            stream = IOWebsockets(websocket, as_text=as_text)
            try:
                with IOStream.set_default(stream), suppress(RunCancelled):
                    on_connect(stream)
            except Exception:
                _log.error("`on_connect` failed.\n%s", scrub(traceback.format_exc()))
                websocket.close(1011)

        if is_loopback(host):
            # Browsers let a page of any site connect to this machine, and it could then spend money and run tools.
            kwargs.setdefault("origins", _LOCAL_PAGES)
        with serve(handle, host, port, ssl=ssl_context, **kwargs) as server:
            thread = threading.Thread(target=server.serve_forever, name="agentflow-websockets", daemon=True)
            thread.start()
            try:
                address = f"[{host}]" if ":" in host else host
                yield f"{'wss' if ssl_context else 'ws'}://{address}:{server.socket.getsockname()[1]}"
            finally:
                server.shutdown()
                thread.join()

    @property
    def websocket(self) -> Any:
        """The connection to the client."""
        return self._websocket

    def send(self, message: Any) -> None:
        with _while_connected():
            if self._as_text:
                message.print(self._print)
            else:
                self._websocket.send(message.model_dump_json(fallback=str))

    def _print(self, *objects: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
        self._websocket.send(sep.join(map(str, objects)) + end)

    def input(self, prompt: str = "", *, password: bool = False) -> str:
        with self._asking, _while_connected():
            if prompt:
                self._websocket.send(prompt)
            answer = self._websocket.recv()
        return answer if isinstance(answer, str) else bytes(answer).decode(errors="replace")


@contextmanager
def _while_connected() -> Iterator[None]:
    from websockets.exceptions import ConnectionClosed

    try:
        yield
    except ConnectionClosed:
        raise RunCancelled("The WebSocket's client has left.") from None
