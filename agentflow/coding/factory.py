"""The executor factory, at AutoGen's import path."""

from .._services.executors.factory import CodeExecutorFactory

__all__ = ["CodeExecutorFactory"]
