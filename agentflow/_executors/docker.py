"""Running code in Docker containers, through the `docker` program."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import anyio

from .._concurrency import bridge
from .._values.errors import ConfigError
from .command_line import CommandLineExecutor, script_command
from .folders import digest, exclusive_use
from .processes import Finished, run_process
from .sandbox import WORKSPACE, IsolationUnavailable
from .workspaces import SCOPES

DEFAULT_IMAGE = "python:3-slim"
_COMMAND_SECONDS = 60
_PULL_SECONDS = 1800
# A script's container ends with it, so pip installs into the work folder, where the next script finds the packages.
_LASTING_PIP = ("--env", f"PYTHONUSERBASE={WORKSPACE}/.packages", "--env", "PIP_USER=1")
_ENVIRONMENT = ("--env", "HOME=/tmp", "--env", "USER=agentflow", "--env", "PYTHONUNBUFFERED=1")


async def docker_problem() -> str | None:
    """Why Docker cannot be used here, if it cannot."""
    if shutil.which("docker") is None:
        return "Docker is not installed"
    return None if (await _docker("info")).exit_code == 0 else "Docker is not running"


async def first_available(images: Sequence[str]) -> str:
    for image in images:
        if (await _docker("image", "inspect", image)).exit_code == 0:
            return image
        if (await _docker("pull", image, timeout=_PULL_SECONDS)).exit_code == 0:
            return image
    raise ConfigError(f"Docker cannot find or pull the image {' or '.join(images)}.")


async def run_in_new_container(language: str, folder: Path, script: str, timeout: float, image: str) -> Finished:
    name = _new_name()
    command = ["run", "--rm", "--name", name, *_mounting(folder, folder), *await _as_this_user(), *_LASTING_PIP, image]
    return await _run_or_undo([*command, *script_command(language, script)], timeout, ["rm", "--force", name])


async def _run_or_undo(command: Sequence[str], timeout: float, undo: Sequence[str]) -> Finished:
    """Killing the `docker` program leaves the code running, so `undo` ends it after a timeout or cancellation."""
    run = None
    try:
        run = await run_process(["docker", *command], timeout=timeout, one_stream=True)
        return run
    finally:
        if run is None or run.exit_code is None:
            with anyio.CancelScope(shield=True):
                await _docker(*undo)


async def _docker(*arguments: str, timeout: float = _COMMAND_SECONDS) -> Finished:
    return await run_process(["docker", *arguments], timeout=timeout)


def _new_name() -> str:
    return f"agentflow-code-{uuid.uuid4().hex}"


def _mounting(folder: Path, on_dockers_host: Path) -> tuple[str, ...]:
    hiding_scopes = ("--tmpfs", f"{WORKSPACE}/{SCOPES}:ro") if (folder / SCOPES).is_dir() else ()
    return ("--volume", f"{on_dockers_host}:{WORKSPACE}", "--workdir", WORKSPACE, *hiding_scopes)


async def _as_this_user() -> list[str]:
    """A container's root would leave files that this user cannot remove, unless the engine maps it to this user."""
    if sys.platform == "win32" or re.search(r"(?m)^\s*rootless(: true)?$", (await _docker("info")).stdout):
        return [*_ENVIRONMENT]
    return ["--user", f"{os.getuid()}:{os.getgid()}", *_ENVIRONMENT]


def _stop_container(name: str) -> None:
    """Plain, because it also runs at exit, when no thread can start."""
    with suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(["docker", "stop", "-t", "0", name], capture_output=True, timeout=_COMMAND_SECONDS, check=False)


class DockerCommandLineCodeExecutor(CommandLineExecutor):
    """Runs blocks, one at a time, in a container for each scope that starts with the first and lasts until `stop`.

    A timeout or a cancellation restarts the container, which keeps its files.
    """

    LANGUAGE_ALIASES: ClassVar[dict[str, str]] = {"py": "python", "js": "javascript"}

    def __init__(
        self,
        image: str = DEFAULT_IMAGE,
        container_name: str | None = None,
        timeout: float = 60,
        work_dir: Path | str = Path(),
        bind_dir: Path | str | None = None,
        auto_remove: bool = True,
        stop_container: bool = True,
        execution_policies: dict[str, bool] | None = None,
    ) -> None:
        super().__init__(timeout, work_dir, execution_policies)
        self._image, self._container_name = image, container_name
        self._bind_dir = Path(work_dir if bind_dir is None else bind_dir)
        self._auto_remove, self._stop_container = auto_remove, stop_container
        self._containers: dict[tuple[str, ...], str] = {}
        """The name of each that is running, by what it has mounted."""
        self._stoppers: list[weakref.finalize[Any, Any]] = []

    @property
    def bind_dir(self) -> Path:
        """The work folder as Docker's host names it."""
        return self._bind_dir

    def restart(self) -> None:
        """End the processes in the current scope's container, and keep its files."""
        if name := self._containers.get(self._mounts()):
            _check(bridge.block(lambda: _docker("restart", "-t", "0", name)), "restart")

    def stop(self) -> None:
        """Stop every container that this executor started."""
        while self._stoppers:
            self._stoppers.pop().detach()
        while self._containers:
            _stop_container(self._containers.popitem()[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _mounts(self) -> tuple[str, ...]:
        folder = self.work_dir
        assert folder is not None and self._work_dir is not None
        return _mounting(folder, self._bind_dir.resolve() / folder.relative_to(self._work_dir))

    async def _start(self, mounts: tuple[str, ...]) -> str:
        if problem := await docker_problem():
            raise IsolationUnavailable(problem)
        image = await first_available([self._image])
        name = self._container_name or _new_name()
        if (self._container_name and self.work_dir != self._work_dir) or name in self._containers.values():
            name += f"-{digest(str(mounts))[:12]}"
        options = ["--detach", "--tty", "--name", name, *(["--rm"] if self._auto_remove else [])]
        options += [*mounts, *await _as_this_user(), "--entrypoint", "/bin/sh"]
        with anyio.CancelScope(shield=True):  # A container that started must be noted, or nobody would stop it.
            _check(await _docker("run", *options, image), "start")
            self._containers[mounts] = name
            if self._stop_container:
                self._stoppers.append(weakref.finalize(self, _stop_container, name))
        return name

    async def _run(self, language: str, folder: Path, script: Path) -> Finished:
        # One at a time, because only a restart is sure to end a block's processes.
        async with exclusive_use((id(self), folder)):
            mounts = self._mounts()
            name = self._containers.get(mounts) or await self._start(mounts)
            command = ["exec", name, *script_command(language, script.as_posix())]
            return await _run_or_undo(command, self._timeout, ["restart", "-t", "0", name])


def _check(run: Finished, action: str) -> None:
    if run.exit_code != 0:
        raise ConfigError(f"Docker could not {action} the container: {run.stderr.strip() or 'no answer'}")
