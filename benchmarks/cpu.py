"""The CPU time of other processes, on Linux."""

import os
from pathlib import Path


def cpu_seconds(pid: int) -> float:
    """Of a process and its children, living or not. Of this process, without its children."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except (FileNotFoundError, ProcessLookupError):  # It has just ended.
        return 0.0
    if pid == os.getpid():
        return sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, map(int, children)))
