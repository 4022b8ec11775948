"""AutoGen 0.2.40, in an environment of its own."""

import json
import os
import subprocess
from pathlib import Path

import pytest


def ask_oracle(module, request):
    """The JSON lines that a module of this folder prints there. Without the oracle a test is skipped, except in CI."""
    python = os.environ.get("AGENTFLOW_ORACLE")
    if not python:
        reason = "AGENTFLOW_ORACLE does not name a Python with autogen-agentchat==0.2.40"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    done = subprocess.run(
        [python, "-m", f"differential.{module}"],
        input=json.dumps(request),
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]
