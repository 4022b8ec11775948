"""Executors for the code that models write.

Python, shell and PowerShell blocks run in order until one fails. JavaScript, HTML and CSS are only saved, unless
`execution_policies` says otherwise. Blocks that are never closed, that stand in `<think>` text, or that hold data are
not run. A timeout or a cancellation ends a block's whole process tree.

An executor of your own has `code_extractor`, `restart`, and a plain or async `execute_code_blocks`. It has to bound its
own time and output, and to keep tenants apart.
"""

from .._executors.base import CodeBlock, CodeExecutor, CodeExtractor, CodeResult, MarkdownCodeExtractor
from .._executors.docker import DockerCommandLineCodeExecutor
from .._executors.factory import CodeExecutorFactory
from .._executors.local import LocalCommandLineCodeExecutor
from .._executors.sandbox import SandboxCommandLineCodeExecutor
from .._values.left_out import explaining_missing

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

__getattr__ = explaining_missing(__name__)
