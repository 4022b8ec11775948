"""Running a command with bounded time and output, and leaving nothing of it behind when it is stopped."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process

MAX_OUTPUT = 100_000
"""Bytes kept of each stream: half from its start and half from its end."""

_SUPERVISOR = [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py"))]
_SECONDS_TO_DIE = 5
_GONE = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


@dataclass(frozen=True)
class Finished:
    exit_code: int | None
    """None after a timeout."""
    stdout: str
    stderr: str


async def run_process(
    command: Sequence[str],
    *,
    timeout: float,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
    one_stream: bool = False,
    max_processes: int = 0,
) -> Finished:
    await anyio.lowlevel.checkpoint()
    stdout = _HeadAndTail()
    stderr = _HeadAndTail()
    exit_code = None
    stdin = subprocess.DEVNULL
    if sys.platform != "win32":
        command = [*_SUPERVISOR, str(max_processes), *command]
        stdin = subprocess.PIPE
    with anyio.CancelScope(shield=True):
        process = await anyio.open_process(
            [*command],
            cwd=folder,
            env=environment,
            stdin=stdin,
            stderr=subprocess.STDOUT if one_stream else subprocess.PIPE,
            start_new_session=True,
        )
    try:
        with anyio.move_on_after(timeout):
            async with anyio.create_task_group() as readers:
                readers.start_soon(stdout.read, process.stdout)
                readers.start_soon(stderr.read, process.stderr)
            await _tell(process, b".")
            exit_code = await process.wait()
    finally:
        with anyio.move_on_after(_SECONDS_TO_DIE, shield=True):
            await _end(process)
    return Finished(exit_code, stdout.text(), stderr.text())


async def _tell(supervisor: Process, word: bytes) -> None:
    if supervisor.stdin is not None:
        with suppress(*_GONE):
            await supervisor.stdin.send(word)


async def _end(process: Process) -> None:
    if process.returncode is None:
        await _tell(process, b"x")
        if sys.platform == "win32":
            await anyio.run_process(["taskkill", "/F", "/T", "/PID", str(process.pid)], check=False)
    with suppress(*_GONE):
        await process.aclose()


class _HeadAndTail:
    """The start and the end of a stream, where commands say what they do and how they failed."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._dropped = 0

    async def read(self, stream: ByteReceiveStream | None) -> None:
        if stream is None:
            return
        async for chunk in stream:
            self._kept += chunk
            excess = len(self._kept) - MAX_OUTPUT
            if excess > 0:
                del self._kept[MAX_OUTPUT // 2 : MAX_OUTPUT // 2 + excess]
                self._dropped += excess

    def text(self) -> str:
        data = self._kept.copy()
        if self._dropped:
            data[MAX_OUTPUT // 2 : MAX_OUTPUT // 2] = b"\n[%d bytes of output left out]\n" % self._dropped
        return data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
