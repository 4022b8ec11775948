"""Running one script as a config without an executor says: with `use_docker`, `work_dir` and `timeout`."""

from __future__ import annotations

import os
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from .._concurrency import bridge
from .._values.errors import ConfigAssertion
from .base import DEFAULT_TIMEOUT, PYTHON_VARIANTS, TIMEOUT_MSG, decide_use_docker
from .command_line import suffix_of
from .docker import DEFAULT_IMAGE, docker_problem, first_available, run_in_new_container
from .folders import BadFileName, exclusive_use, inside, save
from .local import run_on_host
from .processes import Finished
from .sandbox import WORKSPACE, IsolationUnavailable, run_in_sandbox, sandbox_problem
from .workspaces import SCRIPT_PREFIX, work_folder

_OTHER_LANGUAGES = ("bash", "shell", "sh", "javascript", "ps1", "pwsh", "powershell")

_Launch = Callable[[str, Path, str, float], Awaitable[Finished]]


async def run_script(
    code: str | None = None,
    timeout: float | None = None,
    filename: str | None = None,
    work_dir: Path | str | None = None,
    use_docker: Any = None,
    lang: str | None = "python",
) -> tuple[int, str, str | None]:
    """The exit code, the output (after a failure, the errors), and the Docker image if one was used."""
    if code is None and filename is None:
        raise ConfigAssertion("Give the code, or the name of a file that holds it.")
    language = _language(lang or "python")
    launch, image = await _choose_launcher(use_docker)
    async with work_folder(work_dir) as folder:
        try:
            script = inside(folder, filename or f"{SCRIPT_PREFIX}{uuid.uuid4().hex}.{suffix_of(language)}")
            async with exclusive_use(str(folder / script)):
                try:
                    if code is not None:
                        await bridge.in_thread(save, folder, script, code)
                    run = await launch(language, folder, script.as_posix(), timeout or DEFAULT_TIMEOUT)
                finally:
                    if not filename:
                        with suppress(OSError):
                            (folder / script).unlink()
        except BadFileName as error:
            return 1, str(error), image
    if run.exit_code is None:
        output = run.stderr + run.stdout
        return 1, "\n".join(filter(None, [output, TIMEOUT_MSG])), image
    if run.exit_code == 0:
        return 0, run.stdout, image
    errors = run.stdout if image else run.stderr
    shown_folder = f"{folder}{os.sep}" if launch is run_on_host else f"{WORKSPACE}/"
    errors = errors.replace(shown_folder, "")
    if not filename:
        errors = errors.replace(script.name, "")
    return run.exit_code, errors, image


def _language(lang: str) -> str:
    if lang in PYTHON_VARIANTS or lang.startswith("python"):
        return "python"
    if lang not in _OTHER_LANGUAGES:
        raise NotImplementedError(f"Code in {lang!r} cannot be run.")
    return lang


async def _choose_launcher(use_docker: Any) -> tuple[_Launch, str | None]:
    # Only a plain "no" means the host: an empty image name is more likely a setting that went missing.
    if decide_use_docker(use_docker) in (False, 0):
        return run_on_host, None
    problems = []
    if not use_docker:
        problem = await sandbox_problem()
        if problem is None:
            return run_in_sandbox, None
        problems.append(problem)
    if problem := await docker_problem():
        raise IsolationUnavailable(*problems, problem)
    images = [use_docker] if isinstance(use_docker, str) else use_docker
    image = await first_available(images if use_docker and isinstance(images, list | tuple) else [DEFAULT_IMAGE])
    return partial(run_in_new_container, image=image), image
