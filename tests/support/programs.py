"""Outside programs that some tests run for real."""

import os
import shutil
import socket

import pytest


def need(name):
    """The program's path. Without it the test is skipped, except in CI, where every test must run."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
