import os
import subprocess
import sys
import textwrap

import pytest

from agentflow import Store
from tests.support.limits import set_limits
from tests.support.postgres import postgres, postgres_url, where  # noqa: F401
from tests.support.python import ROOT, Python

_PROGRAM = """
import asyncio, os, signal, sys, time
from agentflow import *
from tests.store.runs import *
from tests.support.limits import set_limits
async def main():
    store = Store({where!r})
{body}

asyncio.run(main())
"""


@pytest.fixture
async def store(where):  # noqa: F811
    async with Store(where) as store:
        yield store


@pytest.fixture
def short_lease(monkeypatch):
    set_limits(monkeypatch, LEASE_SECONDS=0.6)


@pytest.fixture
def program():
    """Start the body of an async function, which has an unopened `store`, in another process.

    With `own_child`, the process starts slowly, but the test can use `os.wait` and its kin on it.
    """
    children = []

    def start(where, body, own_child=False):  # noqa: F811
        source = _PROGRAM.format(
            where=str(where),
            body=textwrap.indent(textwrap.dedent(body), "    "),
        )
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": str(ROOT)}
        if own_child:
            children.append(subprocess.Popen([sys.executable, "-c", source], env=environment, text=True, **pipes))
        else:
            children.append(Python("-c", source, env=environment, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()
