"""Running code on the host, with the program's own rights."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from string import Template
from types import SimpleNamespace
from typing import Any, ClassVar

from .._concurrency import bridge
from .._values.errors import ConfigError
from .base import CodeBlock
from .command_line import CommandLineExecutor, script_command
from .folders import exclusive_use, save
from .functions import module_source, packages_of, to_stub
from .processes import Finished, run_process

_DESTRUCTIVE = {
    r"\brm\s+-rf\b": "`rm -rf`",
    r"\bmv\b.{0,4096}\s/dev/null": "moving files to /dev/null",
    r"\bdd\b": "`dd`",
    r">\s*/dev/sd[a-z]": "writing to a disk device",
    r":\(\)\s*\{\s*:\|:&\s*\};:": "a fork bomb",
}


async def run_on_host(
    language: str, folder: Path, script: str, timeout: float, virtual_env: SimpleNamespace | None = None
) -> Finished:
    # Python would hold back its output, and a timeout would lose it.
    python = sys.executable
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    if virtual_env is not None:
        python = os.path.abspath(virtual_env.env_exe)
        path = os.pathsep.join([os.path.abspath(virtual_env.bin_path), *os.get_exec_path()])
        environment["PATH"] = path
    command = script_command(language, script, python)
    return await run_process(command, timeout=timeout, folder=folder, environment=environment)


class LocalCommandLineCodeExecutor(CommandLineExecutor):
    """Runs blocks on the host. The code can read and change whatever the program can, its keys included."""

    FUNCTION_PROMPT_TEMPLATE: ClassVar[str] = (
        "Your code can import these functions from the module `$module_name`, "
        "as in `from $module_name import NAME`:\n\n$functions"
    )

    def __init__(
        self,
        timeout: float = 60,
        virtual_env_context: SimpleNamespace | None = None,
        work_dir: Path | str = Path(),
        functions: Sequence[Any] = (),
        functions_module: str = "functions",
        execution_policies: dict[str, bool] | None = None,
    ) -> None:
        if not functions_module.isidentifier():
            raise ConfigError(f"`functions_module` must be a module's name, not {functions_module!r}.")
        super().__init__(timeout, work_dir, execution_policies)
        self._virtual_env_context = virtual_env_context
        self._functions = list(functions)
        self._functions_module = functions_module
        self._folders_with_functions: set[Path] = set()

    @property
    def functions(self) -> list[Any]:
        """The functions that executed code can import from `functions_module`."""
        return self._functions

    @property
    def functions_module(self) -> str:
        """The name of the module from which executed code imports `functions`."""
        return self._functions_module

    def format_functions_for_prompt(self, prompt_template: str = FUNCTION_PROMPT_TEMPLATE) -> str:
        """The template with `$module_name` and `$functions` filled in."""
        stubs = "\n\n".join(map(to_stub, self._functions))
        return Template(prompt_template).substitute(module_name=self._functions_module, functions=stubs)

    @staticmethod
    def sanitize_command(lang: str, code: str) -> None:
        """Refuse a few destructive shell commands. This catches accidents; it is no sandbox."""
        if lang in ("bash", "shell", "sh"):
            for pattern, what in _DESTRUCTIVE.items():
                if re.search(pattern, code):
                    raise ValueError(f"The local executor does not run a shell block with {what}.")

    async def _run(self, language: str, folder: Path, script: Path) -> Finished:
        return await run_on_host(language, folder, str(folder / script), self._timeout, self._virtual_env_context)

    async def _prepare(self, folder: Path, code_blocks: list[CodeBlock]) -> None:
        for block in code_blocks:
            self.sanitize_command(block.language.lower(), block.code)
        async with exclusive_use(id(self)):
            if self._functions and folder not in self._folders_with_functions:
                await self._install_functions(folder)
                self._folders_with_functions.add(folder)

    async def _install_functions(self, folder: Path) -> None:
        module = Path(f"{self._functions_module}.py")
        await bridge.in_thread(save, folder, module, module_source(self._functions))
        if packages := packages_of(self._functions):
            python = self._virtual_env_context.env_exe if self._virtual_env_context else sys.executable
            command = [os.path.abspath(python), "-m", "pip", "install", *packages]
            _check(await run_process(command, timeout=self._timeout, folder=folder), "Installing their packages")
        _check(await self._run("python", folder, module), "Loading them")


def _check(run: Finished, step: str) -> None:
    if run.exit_code != 0:
        outcome = "timed out" if run.exit_code is None else f"failed:\n{run.stderr}"
        raise ConfigError(f"The executor's functions cannot be used. {step} {outcome}")
