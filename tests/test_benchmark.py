"""The comparison's checks on itself. It runs as a script, so its modules are loaded in a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it passes a socket to a child")

PROGRAM = """
from argparse import Namespace
from dataclasses import replace
from runpy import run_path
from arena import open_arena
from environments import SOCKETS, Environments
from plot import plot
from report import report
from workloads import workloads

chats = workloads(quick=True, tuned=())[0]
cases = [
    (chats, "honest", 60),
    (replace(chats, calls=chats.calls + 1), "short", 60),
    (replace(chats, task=chats.task | {"milliseconds": 60_000}), "slow", 0.5),
]
measure, cells = run_path("__main__.py")["measure"], []
with open_arena(Environments(None), None) as arena:
    for workload, name, timeout in cases:
        limits = Namespace(repeats=2, patience=60, timeout=timeout)
        cells += measure(arena, workload, [replace(SOCKETS, name=name)], limits)
print(report(cells), plot(cells))
"""


def test_a_wrong_count_of_calls_and_a_time_out_give_no_figures():
    folder = Path(__file__).parents[1] / "benchmarks" / "compare"
    ran = subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder, capture_output=True, text=True, check=True)
    rows = [[cell.strip() for cell in line.split("|")] for line in ran.stdout.splitlines() if "| chats |" in line]
    assert float(rows[0][3]) > 0
    assert [(row[3], row[7]) for row in rows[1:]] == [("void", ""), ("timed out at 0.5", "")]
    assert "counted 44 calls, not 45" in ran.stderr
    assert [f">{name}<" in ran.stdout for name in ("honest", "short", "timed out at 0.5 s")] == [True, False, True]
