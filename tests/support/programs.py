"""Outside programs that some tests run for real."""

import itertools
import os
import shutil
import socket
from contextlib import suppress

import pytest

_PORTS = range(12_000, 32_000)
"""Below those that the system picks for other sockets, one of which could take a port before its server has it."""
_turns = itertools.count(os.getpid() * 211)  # test processes that run side by side begin far apart


def need(name):
    """The program's path. Without it the test is skipped, except in CI, where every test must run."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def free_port():
    """Each call gives another."""
    for turn in itertools.islice(_turns, len(_PORTS)):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", _PORTS[turn % len(_PORTS)]))
            return probe.getsockname()[1]
    raise AssertionError("No port is free.")
