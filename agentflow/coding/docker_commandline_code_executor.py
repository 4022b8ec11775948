"""The Docker executor, at AutoGen's import path."""

from .._services.executors.docker import DockerCommandLineCodeExecutor

__all__ = ["DockerCommandLineCodeExecutor"]
