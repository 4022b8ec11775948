"""An executor that gives each chat a Jupyter kernel."""

from __future__ import annotations

import base64
import threading
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import httpx

from agentflow import ConfigError, current_chat, scope_folder
from agentflow.agentchat.contrib._support import current_scope, digest
from agentflow.coding import CodeBlock, CodeExecutor, CodeExtractor, MarkdownCodeExtractor
from agentflow.coding.base import IPythonCodeResult
from agentflow.coding.utils import silence_pip

from .base import JupyterConnectable, JupyterConnectionInfo
from .jupyter_client import JupyterClient, JupyterKernelClient
from .local_jupyter_server import LocalJupyterServer

__all__ = ["JupyterCodeExecutor"]

_SUFFIXES = {"image/png": "png", "image/jpeg": "jpg", "text/html": "html"}
_DATA = ("json", "yaml", "text", "txt", "csv", "markdown", "output")
_SHELLS = ("sh", "bash", "shell")
_INTERRUPT_SECONDS = 5
_TIMEOUT_EXIT_CODE = 124
_LOST = "This is a new kernel, without the variables and imports of earlier code.\n"


@dataclass
class _Kernel:
    id: str | None = None
    users: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class JupyterCodeExecutor(CodeExecutor):
    """Each chat or session has a kernel of its own. Beyond `max_kernels`, the one idle for longest is stopped.

    Images and HTML that a cell shows are saved in `output_dir`, or in a scope's own subfolder of it.
    """

    def __init__(
        self,
        jupyter_server: JupyterConnectable | JupyterConnectionInfo,
        kernel_name: str = "python3",
        timeout: float = 60,
        output_dir: Path | str = Path(),
        *,
        max_kernels: int = 16,
    ) -> None:
        if timeout < 1 or max_kernels < 1:
            raise ConfigError("`timeout` and `max_kernels` must each be at least 1.")
        if not Path(output_dir).is_dir():
            raise ConfigError(f"The `output_dir` {output_dir} does not exist.")
        if not isinstance(jupyter_server, JupyterConnectable | JupyterConnectionInfo):
            raise ConfigError("`jupyter_server` must be a server or a JupyterConnectionInfo.")
        self._server = jupyter_server  # A local server stops once nothing refers to it.
        if isinstance(jupyter_server, JupyterConnectable):
            jupyter_server = jupyter_server.connection_info
        self._client = JupyterClient(jupyter_server)
        known = self._client.list_kernel_specs()["kernelspecs"]
        if kernel_name not in known:
            raise ConfigError(f"The server has no kernel {kernel_name!r}. It has: {', '.join(known)}.")
        self._is_python = known[kernel_name]["spec"]["language"] == "python"
        self.kernel_name = kernel_name
        self.timeout = timeout
        self.output_dir = Path(output_dir).absolute()
        self._max_kernels = max_kernels
        self._kernels: dict[str, _Kernel] = {}
        """By owner, from the least to the most recently used."""
        self._lock = threading.Lock()
        weakref.finalize(self, _delete_all, self._client, self._kernels)

    @property
    def code_extractor(self) -> CodeExtractor:
        return MarkdownCodeExtractor()

    def execute_code_blocks(self, code_blocks: list[CodeBlock]) -> IPythonCodeResult:
        """Run the blocks in order, up to the first that fails."""
        result = IPythonCodeResult(exit_code=0, output="")
        with self._own_kernel() as kernel:
            is_new = kernel.id not in {running["id"] for running in self._client.list_kernels()}
            if is_new:
                if _has_run_code():
                    result.output = _LOST
                kernel.id = self._client.start_kernel(self.kernel_name)
            assert kernel.id is not None
            with self._client.get_kernel_client(kernel.id) as connection:
                if is_new and self._is_python and isinstance(self._server, LocalJupyterServer) and current_scope():
                    code_blocks = [self._into_the_scopes_folder(), *code_blocks]
                for block in code_blocks:
                    if result.exit_code == 0 and block.language.lower() not in _DATA:
                        self._run(block, kernel, connection, result)
        return result

    def _into_the_scopes_folder(self) -> CodeBlock:
        return CodeBlock(code=f"__import__('os').chdir({str(scope_folder(self.output_dir))!r})", language="python")

    def _run(self, block: CodeBlock, kernel: _Kernel, link: JupyterKernelClient, result: IPythonCodeResult) -> None:
        assert kernel.id is not None
        code = silence_pip(block.code, block.language.lower())
        if self._is_python and block.language.lower() in _SHELLS and not code.lstrip().startswith(("!", "%")):
            code = f"%%bash\n{code}"
        cell = link.execute(code, self.timeout)
        result.output += cell.output
        for item in cell.data_items:
            result.output_files.append(self._save(item.mime_type, item.data))
            result.output += f"Saved to {result.output_files[-1]}\n"
        result.exit_code = 0 if cell.is_ok else 1
        is_lost = cell.kernel_died
        if cell.timed_out:
            result.exit_code = _TIMEOUT_EXIT_CODE
            result.output += "\nTimeout\n"
            self._client.interrupt_kernel(kernel.id)
            is_lost = not link.wait_for_ready(_INTERRUPT_SECONDS)
        if is_lost:
            result.output += "The kernel has stopped, and its variables are lost.\n"
            _delete(self._client, kernel)

    def _save(self, mime_type: str, data: str) -> str:
        path = scope_folder(self.output_dir) / f"{uuid.uuid4().hex}.{_SUFFIXES[mime_type]}"
        path.write_bytes(data.encode() if mime_type == "text/html" else base64.b64decode(data))
        return str(path)

    @contextmanager
    def _own_kernel(self) -> Iterator[_Kernel]:
        owner = _owner()
        with self._lock:
            kernel = self._kernels[owner] = self._kernels.pop(owner, _Kernel())
            kernel.users += 1
            idle = [key for key, other in self._kernels.items() if not other.users]
            surplus = [self._kernels.pop(key) for key in idle[: max(0, len(self._kernels) - self._max_kernels)]]
        try:
            for other in surplus:
                _delete(self._client, other)
            with kernel.lock:
                yield kernel
        finally:
            with self._lock:
                kernel.users -= 1

    def restart(self) -> None:
        """Forget the variables of this chat's kernel. Outside a chat, forget those of every kernel."""
        if current_chat() is None:
            self._stop_kernels()
            return
        with self._own_kernel() as kernel:
            _delete(self._client, kernel)

    def stop(self) -> None:
        """Stop this executor's kernels."""
        self._stop_kernels()

    def _stop_kernels(self) -> None:
        with self._lock:
            _delete_all(self._client, self._kernels)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _owner() -> str:
    chat = current_chat()
    if chat is None:
        return "program"
    if chat.session is not None:
        return digest(chat.scope, chat.session, chat.chat_id)
    run = chat.run_id or chat.state.setdefault("agentflow.kernel", uuid.uuid4().hex)
    return digest(chat.scope, None, run, chat.chat_id)


def _has_run_code() -> bool:
    """Whether this chat has had a kernel before, as it has from now on."""
    chat = current_chat()
    if chat is None:
        return False
    before = bool(chat.state.get("agentflow.had_kernel"))
    chat.state["agentflow.had_kernel"] = True
    return before


def _delete(client: JupyterClient, kernel: _Kernel) -> None:
    id, kernel.id = kernel.id, None
    if id is not None:
        with suppress(ConfigError, httpx.TransportError):  # The kernel or its server has gone already.
            client.delete_kernel(id)


def _delete_all(client: JupyterClient, kernels: dict[str, _Kernel]) -> None:
    while kernels:
        _delete(client, kernels.popitem()[1])
