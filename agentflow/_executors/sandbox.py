"""Running code under bubblewrap, where it sees its work folder, the system's programs and this Python, and no more."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .._values.errors import ConfigError
from .base import CodeBlock
from .command_line import CommandLineExecutor, script_command
from .processes import Finished, run_process
from .supervisor import TOO_MANY_PROCESSES
from .workspaces import SCOPES

WORKSPACE = "/workspace"
MAX_FILE_BYTES = 4 << 30
LEAST_MEMORY_BYTES = 4 << 30
"""Threads and numpy reserve far more than they use, and what is reserved counts."""
MAX_PROCESSES = 1024
"""Threads count too."""
MAX_SCRATCH_BYTES = 1 << 30

_USER = "agentflow"
_SCRATCH = ("/tmp", "/dev/shm")
_ISOLATION = "--unshare-all --die-with-parent --new-session --cap-drop ALL --proc /proc --dev /dev"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/fonts")
_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust")
_can_size_folders: dict[str, bool] = {}
"""For each `bwrap` program that works. Ubuntu 22.04's has no `--size`."""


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
    if bwrap not in _can_size_folders:
        probe = await run_process(
            [bwrap, *_ISOLATION.split(), *_mounts(network=False), "true"], timeout=30, environment={}
        )
        if probe.exit_code != 0:
            return f"bubblewrap does not work here ({probe.stderr.strip() or 'no answer'})"
        _can_size_folders[bwrap] = "--size" in (await run_process([bwrap, "--help"], timeout=30)).stdout
    return None


async def run_in_sandbox(language: str, folder: Path, script: str, timeout: float, network: bool = False) -> Finished:
    bwrap = shutil.which("bwrap") or "bwrap"
    # Not --clearenv: the code could still read bwrap's own environment in /proc.
    environment = {"PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
    environment |= {"HOME": "/tmp", "USER": _USER, "LOGNAME": _USER, "PYTHONUNBUFFERED": "1"}
    # The kernel exempts root from its limit on processes.
    watched = MAX_PROCESSES if os.getuid() == 0 or not _kernel_counts_each_sandbox() else 0
    with tempfile.TemporaryDirectory(prefix="agentflow-sandbox-", ignore_cleanup_errors=True) as own_files:
        command = [bwrap, *_ISOLATION.split(), *_scratch(Path(own_files), _can_size_folders[bwrap])]
        command += [*_mounts(network), *_user_files(Path(own_files)), "--bind", str(folder), WORKSPACE]
        if (folder / SCOPES).is_dir():
            command += ["--tmpfs", f"{WORKSPACE}/{SCOPES}", "--remount-ro", f"{WORKSPACE}/{SCOPES}"]
        command += ["--remount-ro", "/", "--remount-ro", "/dev", "--chdir", WORKSPACE, "--", *_limited()]
        command += script_command(language, script, sys.executable)
        run = await run_process(command, timeout=timeout, environment=environment, max_processes=watched)
    if run.exit_code == -TOO_MANY_PROCESSES:
        reason = f"\nThe code was stopped, because it had more than {MAX_PROCESSES} processes and threads."
        return replace(run, exit_code=1, stderr=run.stderr + reason)
    return run


def _scratch(own_files: Path, can_size_folders: bool) -> Iterator[str]:
    """Folders that last for one block. They are in memory only if their size can be capped."""
    size = min(MAX_SCRATCH_BYTES, _machine_memory() // 8)
    for path in _SCRATCH:
        if can_size_folders:
            yield from ("--size", str(size), "--tmpfs", path)
        else:
            yield from ("--bind", tempfile.mkdtemp(dir=own_files), path)


def _user_files(own_files: Path) -> Iterator[str]:
    """Many libraries look up the current user. The host's own lists would show who else has an account."""
    (own_files / "passwd").write_text(f"{_USER}:x:{os.getuid()}:{os.getgid()}::/tmp:/bin/sh\n")
    (own_files / "group").write_text(f"{_USER}:x:{os.getgid()}:\n")
    for name in ("passwd", "group"):
        yield from ("--ro-bind", str(own_files / name), f"/etc/{name}")


def _kernel_counts_each_sandbox() -> bool:
    """Before Linux 5.14, the limit on processes counts all that the user has on the machine."""
    return [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 14]


def _limited() -> list[str]:
    """A shell that lowers the limits, never raises one, and becomes the command. It counts in KiB and half KiB."""
    import resource

    def lowered(kind: int, most: int) -> int:
        inherited, _ = resource.getrlimit(kind)
        return most if inherited == resource.RLIM_INFINITY else min(most, inherited)

    steps = [
        f"ulimit -d {lowered(resource.RLIMIT_DATA, memory_limit()) // 1024}",
        f"ulimit -f {lowered(resource.RLIMIT_FSIZE, MAX_FILE_BYTES) // 512}",
    ]
    if _kernel_counts_each_sandbox():
        processes = lowered(resource.RLIMIT_NPROC, MAX_PROCESSES)
        # The first form is bash's, and the second dash's.
        steps.append(f"{{ ulimit -u {processes} 2>/dev/null || ulimit -p {processes}; }}")
    return ["/bin/sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]


def memory_limit() -> int:
    return max(LEAST_MEMORY_BYTES, _machine_memory() // 2)


def _machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _mounts(network: bool) -> list[str]:
    options = ["--share-net"] if network else []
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
    """Runs blocks under bubblewrap. Without `work_dir`, each run or session has a folder of its own.

    The work folder is `/workspace`. Each process may have half of the machine's memory, or 4 GiB if that is more. A
    block may have 1,024 processes and threads, files of 4 GiB, and up to 1 GiB each in `/tmp` and `/dev/shm`. `network`
    shares the host's network, its loopback included.
    """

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
