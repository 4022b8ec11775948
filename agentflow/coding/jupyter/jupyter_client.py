"""A Jupyter server's REST API, and its kernels' WebSocket."""

from __future__ import annotations

import json
import re
import time
import uuid
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import httpx

from agentflow import ConfigError
from agentflow.agentchat.contrib._support import require

from .base import JupyterConnectionInfo

__all__ = ["JupyterClient", "JupyterKernelClient"]

MOST_OUTPUT = 100_000
"""Characters of a cell's text that are kept: half from its beginning, and half from its end."""
MOST_FILES = 20
_LARGEST_MESSAGE = 2**26
_FILE_TYPES = ("image/png", "image/jpeg", "text/html")
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class JupyterClient:
    """Starts and stops a server's kernels."""

    def __init__(self, connection_info: JupyterConnectionInfo) -> None:
        info = connection_info
        scheme = "https" if info.use_https else "http"
        self._url = httpx.URL(scheme=scheme, host=info.host, port=info.port, path="/api/")
        self._headers = {"Authorization": f"token {info.token}"} if info.token else {}
        self._may_use_proxy = info.host not in ("localhost", "127.0.0.1", "::1")

    def list_kernel_specs(self) -> Any:
        """The kinds of kernel, under "kernelspecs"."""
        return self._request("GET", "kernelspecs").json()

    def list_kernels(self) -> Any:
        """The kernels that are running."""
        return self._request("GET", "kernels").json()

    def start_kernel(self, kernel_spec_name: str) -> str:
        """Returns its id."""
        return str(self._request("POST", "kernels", {"name": kernel_spec_name}).json()["id"])

    def delete_kernel(self, kernel_id: str) -> None:
        """Stop it for good."""
        self._request("DELETE", f"kernels/{kernel_id}")

    def restart_kernel(self, kernel_id: str) -> None:
        """It loses its variables."""
        self._request("POST", f"kernels/{kernel_id}/restart")

    def interrupt_kernel(self, kernel_id: str) -> None:
        """Like Ctrl-C."""
        self._request("POST", f"kernels/{kernel_id}/interrupt")

    def get_kernel_client(self, kernel_id: str) -> JupyterKernelClient:
        """A connection to the kernel, to use in a `with` block."""
        url = str(self._url.join(f"kernels/{kernel_id}/channels")).replace("http", "ws", 1)
        connect = require("websockets.sync.client", "jupyter").connect
        options = {"max_size": _LARGEST_MESSAGE, "open_timeout": 60, "proxy": self._may_use_proxy or None}
        return JupyterKernelClient(connect(url, additional_headers=self._headers, **options))

    def _request(self, method: str, path: str, body: Any = None) -> httpx.Response:
        url = self._url.join(path)
        response = httpx.request(
            method, url, json=body, headers=self._headers, timeout=60, trust_env=self._may_use_proxy
        )
        if not response.is_success:
            raise ConfigError(f"The Jupyter server answered {response.status_code} to {method} {url}.")
        return response


class JupyterKernelClient:
    """Runs cells in one kernel."""

    @dataclass
    class ExecutionResult:
        @dataclass
        class DataItem:
            mime_type: str
            data: str

        is_ok: bool = True
        output: str = ""
        data_items: list[DataItem] = field(default_factory=list)
        timed_out: bool = False
        kernel_died: bool = False

    def __init__(self, websocket: AbstractContextManager[Any]) -> None:
        self._closing = ExitStack()
        self._websocket = self._closing.enter_context(websocket)
        self._session = uuid.uuid4().hex

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Close the connection. The kernel goes on."""
        self._closing.close()

    def wait_for_ready(self, timeout_seconds: float | None = None) -> bool:
        """Whether the kernel is free within that time."""
        result = self._exchange("kernel_info_request", {}, timeout_seconds)
        return result.is_ok

    def execute(self, code: str, timeout_seconds: float | None = None) -> ExecutionResult:
        """Run one cell, and collect what it shows. After a timeout it is still running."""
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": False, "stop_on_error": False}
        return self._exchange("execute_request", content, timeout_seconds)

    def _exchange(self, kind: str, content: dict[str, Any], seconds: float | None) -> ExecutionResult:
        id = uuid.uuid4().hex
        header = {"msg_id": id, "msg_type": kind, "session": self._session, "username": "", "version": "5.3"}
        request = {"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"}
        self._websocket.send(json.dumps(request))
        result = self.ExecutionResult()
        began = time.monotonic()
        while True:
            message = self._receive(None if seconds is None else began + seconds - time.monotonic())
            if message is None:
                result.is_ok, result.timed_out = False, True
                return result
            state = message["content"].get("execution_state")
            if state in ("restarting", "dead"):
                result.is_ok, result.kernel_died = False, True
                return result
            if message["parent_header"].get("msg_id") == id:
                if state == "idle":
                    return result
                _collect(result, message["header"]["msg_type"], message["content"])

    def _receive(self, seconds: float | None) -> Any:
        if seconds is not None and seconds <= 0:
            return None
        try:
            frame = self._websocket.recv(seconds)
        except TimeoutError:
            return None
        if isinstance(frame, bytes):  # Widgets send these, and they hold no output.
            return {"content": {}, "parent_header": {}}
        return json.loads(frame)


def _collect(result: JupyterKernelClient.ExecutionResult, kind: str, content: dict[str, Any]) -> None:
    if kind == "stream":
        result.output += content["text"]
    elif kind == "error":
        result.is_ok = False
        lines = content["traceback"] or [f"{content['ename']}: {content['evalue']}"]
        result.output += _COLOURS.sub("", "\n".join(lines)) + "\n"
    elif kind in ("execute_result", "display_data"):
        data = content["data"]
        if "text/plain" in data:
            result.output += data["text/plain"] + "\n"
        result.data_items += [result.DataItem(kind, data[kind]) for kind in _FILE_TYPES if kind in data]
        del result.data_items[MOST_FILES:]
    if len(result.output) > MOST_OUTPUT:
        half = MOST_OUTPUT // 2
        result.output = f"{result.output[:half]}\n[Output was left out here.]\n{result.output[-half:]}"
