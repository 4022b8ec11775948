"""The local executor, at AutoGen's import path."""

from .._services.executors.base import CommandLineCodeResult
from .._services.executors.local import LocalCommandLineCodeExecutor

__all__ = ["CommandLineCodeResult", "LocalCommandLineCodeExecutor"]
