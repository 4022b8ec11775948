"""What the local, sandbox and Docker executors share: save each block as a file, then run the file."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import nullcontext
from pathlib import Path
from typing import ClassVar

from .._concurrency import bridge
from .._values.errors import ConfigError
from .._values.private_files import make_folder
from .base import TIMEOUT_MSG, CodeBlock, CodeExecutor, CodeExtractor, CommandLineCodeResult, MarkdownCodeExtractor
from .fences import data_beside_code, named_file, silence_pip
from .folders import BadFileName, digest, exclusive_use, inside, save
from .processes import Finished
from .workspaces import SCRIPT_PREFIX, scope_folder, work_folder

TIMEOUT_EXIT_CODE = 124
_PROGRAMS = {"shell": "sh", "javascript": "node", "ps1": "pwsh", "powershell": "pwsh"}


def script_command(language: str, script: str, python: str = "python") -> list[str]:
    program = python if language == "python" else _PROGRAMS.get(language, language)
    return [program, f"./{script}" if script.startswith("-") else script]


def suffix_of(language: str) -> str:
    return {"python": "py", "pwsh": "ps1", "powershell": "ps1"}.get(language, language)


class CommandLineExecutor(CodeExecutor):
    DEFAULT_EXECUTION_POLICY: ClassVar[dict[str, bool]] = {
        **dict.fromkeys(("bash", "shell", "sh", "pwsh", "powershell", "ps1", "python"), True),
        **dict.fromkeys(("javascript", "html", "css"), False),
    }
    """Whether a language's blocks are run, or only saved."""
    SUPPORTED_LANGUAGES: ClassVar[list[str]] = list(DEFAULT_EXECUTION_POLICY)
    LANGUAGE_ALIASES: ClassVar[dict[str, str]] = {"py": "python"}

    def __init__(self, timeout: float, work_dir: Path | str | None, execution_policies: dict[str, bool] | None) -> None:
        if timeout < 1:
            raise ConfigError(f"`timeout` must be at least 1 second, not {timeout}.")
        self._timeout = timeout
        self._work_dir = None if work_dir is None else Path(work_dir)
        self.execution_policies = self.DEFAULT_EXECUTION_POLICY | (execution_policies or {})
        if self._work_dir is not None:
            make_folder(self._work_dir)

    @property
    def timeout(self) -> float:
        """Seconds for each block."""
        return self._timeout

    @property
    def work_dir(self) -> Path | None:
        """Inside a run that has a scope, that scope's subfolder."""
        return None if self._work_dir is None else scope_folder(self._work_dir)

    @property
    def code_extractor(self) -> CodeExtractor:
        return MarkdownCodeExtractor()

    def execute_code_blocks(self, code_blocks: list[CodeBlock]) -> CommandLineCodeResult:
        """Run the blocks in order, up to the first that fails."""
        return bridge.block(lambda: self._execute(code_blocks))

    def restart(self) -> None:
        """Each block has a process of its own, so there is nothing to restart."""

    @abstractmethod
    async def _run(self, language: str, folder: Path, script: Path) -> Finished:
        """Run a file, given relative to the work folder."""

    async def _prepare(self, folder: Path, code_blocks: list[CodeBlock]) -> None:
        """Comes before the first block of each message."""

    async def _execute(self, code_blocks: list[CodeBlock]) -> CommandLineCodeResult:
        result = CommandLineCodeResult(exit_code=0, output="")
        async with work_folder(self._work_dir) as folder:
            await self._prepare(folder, code_blocks)
            data = data_beside_code([block.language for block in code_blocks]) - set(self.SUPPORTED_LANGUAGES)
            for block in code_blocks:
                if block.language in data:
                    continue
                try:
                    step = await self._execute_one(block, folder)
                except BadFileName as error:
                    return CommandLineCodeResult(exit_code=1, output=str(error))
                result.exit_code, result.code_file = step.exit_code, result.code_file or step.code_file
                result.output += step.output
                if step.exit_code != 0:
                    break
        return result

    async def _execute_one(self, block: CodeBlock, folder: Path) -> CommandLineCodeResult:
        language = self.LANGUAGE_ALIASES.get(block.language.lower(), block.language.lower())
        if language not in self.SUPPORTED_LANGUAGES:
            return CommandLineCodeResult(exit_code=1, output=f"\nunknown language {language}")
        code = silence_pip(block.code, language)
        name = named_file(code)
        script = inside(folder, name or f"{SCRIPT_PREFIX}{digest(code)}.{suffix_of(language)}")
        file = str(folder / script)
        # Two chats that choose one name must each run their own code.
        async with exclusive_use(file) if name else nullcontext():
            await bridge.in_thread(save, folder, script, code)
            if not self.execution_policies.get(language):
                return CommandLineCodeResult(exit_code=0, output=f"Code saved to {file}\n", code_file=file)
            run = await self._run(language, folder, script)
        if run.exit_code is None:
            output = f"{run.stderr}{run.stdout}\n{TIMEOUT_MSG}"
            return CommandLineCodeResult(exit_code=TIMEOUT_EXIT_CODE, output=output, code_file=file)
        return CommandLineCodeResult(exit_code=run.exit_code, output=run.stderr + run.stdout, code_file=file)
