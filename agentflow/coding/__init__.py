"""Executors for the code that models write."""

from .._services.executors.base import CodeBlock, CodeExecutor, CodeExtractor, CodeResult, MarkdownCodeExtractor
from .._services.executors.docker import DockerCommandLineCodeExecutor
from .._services.executors.factory import CodeExecutorFactory
from .._services.executors.local import LocalCommandLineCodeExecutor
from .._services.executors.sandbox import SandboxCommandLineCodeExecutor
from .._values.left_out import explain_missing

__all__ = [
    "CodeBlock",
    "CodeExecutor",
    "CodeExecutorFactory",
    "CodeExtractor",
    "CodeResult",
    "DockerCommandLineCodeExecutor",
    "LocalCommandLineCodeExecutor",
    "MarkdownCodeExtractor",
    "SandboxCommandLineCodeExecutor",
]


def __getattr__(name: str) -> object:
    raise explain_missing(__name__, name)
