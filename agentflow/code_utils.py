"""Finding and running code outside an agent, at AutoGen's import path."""

from __future__ import annotations

import os
import re
import sys
from types import SimpleNamespace
from typing import Any

from ._concurrency import bridge
from ._executors.base import DEFAULT_TIMEOUT, PYTHON_VARIANTS, TIMEOUT_MSG, decide_use_docker
from ._executors.fences import UNKNOWN, fenced_blocks, infer_lang
from ._values.errors import ConfigAssertion
from ._values.left_out import NO_SUBMODULES, explaining_missing
from ._values.messages import text_of

__all__ = [
    "CODE_BLOCK_PATTERN",
    "DEFAULT_MODEL",
    "DEFAULT_TIMEOUT",
    "FAST_MODEL",
    "PATH_SEPARATOR",
    "PYTHON_VARIANTS",
    "TIMEOUT_MSG",
    "UNKNOWN",
    "WIN32",
    "check_can_use_docker_or_throw",
    "content_str",
    "create_virtual_env",
    "decide_use_docker",
    "execute_code",
    "extract_code",
    "in_docker_container",
    "infer_lang",
    "is_docker_running",
]
__path__ = NO_SUBMODULES

DEFAULT_MODEL = "gpt-4"
FAST_MODEL = "gpt-3.5-turbo"
CODE_BLOCK_PATTERN = r"```[ \t]*(\w+)?[ \t]*\r?\n(.*?)\r?\n[ \t]*```"
WIN32 = sys.platform == "win32"
PATH_SEPARATOR = os.sep

_FENCED_OR_INLINE = r"(?s)```(?:(\w++)[ \t]*+\r?\n)?(.*?)```|`([^`]++)`"


def content_str(content: str | list[Any] | None) -> str:
    """A message's content as text, with `<image>` for each image."""
    if not isinstance(content, str | list | None):
        raise TypeError(f"Content must be a str, a list or None, not {type(content).__name__}.")
    for part in content if isinstance(content, list) else ():
        if not isinstance(part, dict):
            raise TypeError(f"Each part of a content list must be a dict, not {type(part).__name__}.")
        if "type" not in part:
            raise ConfigAssertion("Each part of a content list needs a 'type'.")
        if part["type"] not in ("text", "image_url", "file", "input_audio"):
            raise ValueError(f"A part's type must be text, image_url, file or input_audio, not {part['type']!r}.")
    return text_of(content)


def extract_code(
    text: str | list[Any] | None, pattern: str = CODE_BLOCK_PATTERN, detect_single_line_code: bool = False
) -> list[tuple[str, str]]:
    """Each block's language and code. Text with no block gives `[("unknown", text)]`."""
    text = content_str(text)
    if detect_single_line_code:
        return [(lang, (fenced or inline).strip()) for lang, fenced, inline in re.findall(_FENCED_OR_INLINE, text)]
    blocks = list(fenced_blocks(text)) if pattern == CODE_BLOCK_PATTERN else re.findall(pattern, text, re.DOTALL)
    return blocks or [(UNKNOWN, text)]


def execute_code(
    code: str | None = None,
    timeout: float | None = None,
    filename: str | None = None,
    work_dir: str | None = None,
    use_docker: list[str] | str | bool | None = None,
    lang: str | None = "python",
) -> tuple[int, str, str | None]:
    """Run a script, by default in a sandbox. Gives the exit code, the output and the Docker image, if any."""
    from ._executors.scripts import run_script

    return bridge.block(lambda: run_script(code, timeout, filename, work_dir, use_docker, lang))


def is_docker_running() -> bool:
    """Whether Docker is installed and its daemon answers."""
    from ._executors.docker import docker_problem

    return bridge.block(docker_problem) is None


def in_docker_container() -> bool:
    """Whether this process runs inside a Docker container."""
    return os.path.exists("/.dockerenv")


def check_can_use_docker_or_throw(use_docker: object) -> None:
    """Raise an error that names the problem if `use_docker` is set and Docker does not work."""
    from ._executors.docker import docker_problem
    from ._executors.sandbox import IsolationUnavailable

    if use_docker and (problem := bridge.block(docker_problem)):
        raise IsolationUnavailable(problem)


def create_virtual_env(dir_path: str, **env_args: Any) -> SimpleNamespace:
    """Make a virtual environment, for a local executor's `virtual_env_context`. Takes `venv.EnvBuilder`'s options."""
    import venv

    builder = venv.EnvBuilder(**(env_args or {"with_pip": True}))
    builder.create(dir_path)
    builder.clear = False  # or the next call would empty it again
    return builder.ensure_directories(dir_path)


__getattr__ = explaining_missing(__name__)
