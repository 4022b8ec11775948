"""Running code under bubblewrap, where it sees its work folder, the system's programs and this Python, and no more."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from ..._values.errors import ConfigError
from .base import CodeBlock
from .command_line import CommandLineExecutor, script_command
from .processes import Finished, run_process

WORKSPACE = "/workspace"
MAX_FILE_BYTES = 4 << 30
LEAST_MEMORY_BYTES = 4 << 30
"""Threads and numpy reserve far more than they use, and what is reserved counts."""

_ISOLATION = "--unshare-all --die-with-parent --new-session --cap-drop ALL --proc /proc --dev /dev --tmpfs /tmp"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/fonts")
_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust")
_working: set[str] = set()


class IsolationUnavailable(ConfigError, RuntimeError):
    """Code has to run, and there is nowhere safe to run it. AutoGen's programs catch a `RuntimeError`."""

    def __init__(self, *reasons: str) -> None:
        super().__init__(
            f"A model wrote code, but it cannot be run in isolation: {'; '.join(reasons)}. Choose one:\n"
            "- install bubblewrap (Linux), which is used by default\n"
            "- start Docker, and set code_execution_config={'use_docker': True}\n"
            "- run it on this machine with your rights: code_execution_config={'use_docker': False}\n"
            "- run no code: code_execution_config=False"
        )


async def sandbox_problem() -> str | None:
    """Why the sandbox cannot be used here, if it cannot."""
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        return "bubblewrap (bwrap) is not installed"
    if bwrap not in _working:
        probe = await run_process([bwrap, *_options(network=False), "true"], timeout=30, environment={})
        if probe.exit_code != 0:
            return f"bubblewrap does not work here ({probe.stderr.strip() or 'no answer'})"
        _working.add(bwrap)
    return None


async def run_in_sandbox(language: str, folder: Path, script: str, timeout: float, network: bool = False) -> Finished:
    command = [shutil.which("bwrap") or "bwrap", *_options(network), "--bind", str(folder), WORKSPACE]
    command += ["--remount-ro", "/", "--chdir", WORKSPACE, "--", *_limited()]
    command += script_command(language, script, sys.executable)
    # Not --clearenv: the code could still read bwrap's own environment in /proc.
    environment = {"PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp"}
    return await run_process(command, timeout=timeout, environment={**environment, "LANG": "C.UTF-8"})


def _limited() -> list[str]:
    """A shell that lowers the limits, never raises one, and becomes the command. It counts in KiB and half KiB."""
    import resource

    limits = (("-d", resource.RLIMIT_DATA, memory_limit(), 1024), ("-f", resource.RLIMIT_FSIZE, MAX_FILE_BYTES, 512))
    steps = []
    for flag, kind, most, unit in limits:
        inherited, _ = resource.getrlimit(kind)
        steps.append(f"ulimit {flag} {(most if inherited == resource.RLIM_INFINITY else min(most, inherited)) // unit}")
    return ["/bin/sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]


def memory_limit() -> int:
    return max(LEAST_MEMORY_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)


def _options(network: bool) -> list[str]:
    options = _ISOLATION.split() + (["--share-net"] if network else [])
    shown: list[Path] = []
    for path in map(Path, (*_SYSTEM, *(_NETWORK if network else ()), *_python_parts())):
        if not any(map(path.is_relative_to, shown)):
            shown.append(path)
            options += ["--ro-bind-try", str(path), str(path)]
    for link in _links_to(Path(sys.executable)):
        if not any(map(link.is_relative_to, shown)):
            options += ["--symlink", os.path.realpath(link), str(link)]
    return options


def _python_parts() -> Iterator[str]:
    """Not whole prefixes: a virtual environment may be the root of a project, beside its keys."""
    for prefix in (sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)):
        for part in ("bin", "lib", "lib64", "pyvenv.cfg"):
            yield os.path.join(prefix, part)


def _links_to(program: Path) -> Iterator[Path]:
    while program.is_symlink():
        yield program
        program = Path(os.path.normpath(program.parent / program.readlink()))


class SandboxCommandLineCodeExecutor(CommandLineExecutor):
    """Runs blocks under bubblewrap. Without `work_dir`, it uses temporary folders that tenants do not share."""

    def __init__(
        self,
        timeout: float = 60,
        work_dir: Path | str | None = None,
        *,
        network: bool = False,
        execution_policies: dict[str, bool] | None = None,
    ) -> None:
        super().__init__(timeout, work_dir, execution_policies)
        self._network = network

    async def _prepare(self, folder: Path, code_blocks: list[CodeBlock]) -> None:
        if problem := await sandbox_problem():
            raise IsolationUnavailable(problem)

    async def _run(self, language: str, folder: Path, script: Path) -> Finished:
        return await run_in_sandbox(language, folder, str(script), self._timeout, self._network)
