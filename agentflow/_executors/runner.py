"""What an agent does with its `code_execution_config`. The parts that run code are imported when first needed."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from .._concurrency import bridge
from .._values.answers import content_without_thoughts
from .._values.errors import ConfigError
from .._values.messages import Message, text_of
from .base import PYTHON_VARIANTS, CodeBlock, CodeExecutor, decide_use_docker
from .fences import UNKNOWN, data_beside_code, fenced_blocks, infer_lang
from .workspaces import scope_folder

Block = tuple[str, str]
RunCode = Callable[..., Awaitable[tuple[int, str, Any]]]

_SHELLS = ("bash", "shell", "sh", *(("ps1", "pwsh", "powershell") if os.name == "nt" else ()))
_EXECUTORS_OWN = ("use_docker", "work_dir", "timeout")


class CodeRunner:
    """Reads `config` on each use, because programs edit it after the agent is built."""

    def __init__(self, config: dict[str, Any]) -> None:
        if not isinstance(config, dict):
            raise ConfigError(f"`code_execution_config` must be a dict or False, not {type(config).__name__}.")
        self.config = config
        self.executor: CodeExecutor | None = None
        if config.get("executor") is None:
            decide_use_docker(config.get("use_docker"))  # A bad setting is refused now, and not in a chat.
            return
        for key in _EXECUTORS_OWN:
            if key in config:
                raise ConfigError(
                    f"`code_execution_config` cannot have {key!r} beside 'executor': set up the executor."
                )
        from .factory import CodeExecutorFactory

        self.executor = CodeExecutorFactory.create(config)

    @property
    def use_docker(self) -> Any:
        """As configured. By default True, which stands for either kind of isolation."""
        return decide_use_docker(self.config.get("use_docker")) if self.executor is None else None

    def find(self, messages: Sequence[Message]) -> list[Block]:
        """The blocks of the newest message that has any, among those that `last_n_messages` covers."""
        for content in self.searched(messages):
            if blocks := self.blocks_in(content_without_thoughts(content)):
                return blocks
        return []

    def searched(self, messages: Sequence[Message]) -> list[Any]:
        """The contents that `last_n_messages` covers, newest first."""
        covered = messages[max(0, len(messages) - self._reach(messages)) :]
        return [message["content"] for message in reversed(covered) if message.get("content")]

    async def run(self, blocks: Sequence[Block], run_code: RunCode | None = None) -> tuple[int, str]:
        """The exit code and the output of the blocks, up to the first that fails."""
        if self.executor is None:
            return await self._run_each(blocks, run_code)
        code_blocks = [CodeBlock(language=language, code=code) for language, code in blocks]
        result = await bridge.call(self.executor.execute_code_blocks, code_blocks)
        return result.exit_code, result.output

    async def run_code(self, code: str | None, **kwargs: Any) -> tuple[int, str, str | None]:
        """Run one script, with the arguments of `code_utils.execute_code`."""
        from .scripts import run_script

        return await run_script(code, **kwargs)

    def _reach(self, messages: Sequence[Message]) -> int:
        last_n = self.config.get("last_n_messages", "auto")
        if last_n == "auto":
            unanswered = sum(1 for _ in takewhile(_is_from_user, reversed(messages)))
            return unanswered if self.executor is None else max(1, unanswered)
        if not isinstance(last_n, int | float) or not last_n >= 0:
            raise ConfigError(f"`last_n_messages` must be 'auto' or a number that is not negative, not {last_n!r}.")
        return int(min(last_n, len(messages)))

    def blocks_in(self, content: Any) -> list[Block]:
        if self.executor is not None:
            return [(b.language, b.code) for b in self.executor.code_extractor.extract_code_blocks(content)]
        blocks = list(fenced_blocks(text_of(content)))
        return [] if len(blocks) == 1 and blocks[0][0] == UNKNOWN else blocks

    async def _run_each(self, blocks: Sequence[Block], run_code: RunCode | None) -> tuple[int, str]:
        options = {key: value for key, value in self.config.items() if key not in ("last_n_messages", "executor")}
        if run_code is None:
            run_code = self.run_code
        elif work_dir := options.get("work_dir"):  # An override may use the folder without coming back here.
            folder = scope_folder(Path(work_dir))
            options["work_dir"] = work_dir if folder == Path(work_dir) else str(folder)
        exit_code, output = 0, ""
        blocks = [(language or infer_lang(code), code) for language, code in blocks]
        data = data_beside_code([language for language, _ in blocks])
        for language, code in blocks:
            if language in data:
                continue
            if language in PYTHON_VARIANTS:
                exit_code, logs, _ = await run_code(code, **{"lang": "python", "filename": _file_of(code), **options})
            elif language in _SHELLS:
                exit_code, logs, _ = await run_code(code, **{"lang": language, **options})
            else:
                exit_code = 1
                logs = f"unknown language {language}"
            output += "\n" + logs
            if exit_code != 0:
                break
        return exit_code, output


def _is_from_user(message: Mapping[str, Any]) -> bool:
    return message.get("role") == "user"


def _file_of(code: str) -> str | None:
    line = code.partition("\n")[0]
    if not line.startswith("# filename: "):
        return None
    return line.removeprefix("# filename: ").strip() or None
