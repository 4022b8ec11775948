"""Compare agentflow with other frameworks and with bare sockets: python benchmarks/compare"""

from __future__ import annotations

import argparse
import json
import os
import platform
import resource
import sys
import time
from dataclasses import asdict
from pathlib import Path

from arena import Arena, Void, open_arena
from environments import PEERS, TUNABLE, Entrant, Environments
from plot import plot
from report import Cell, report
from workloads import Workload, workloads

OPEN_FILES = 8192


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python benchmarks/compare", description=__doc__)
    add = parser.add_argument
    names = [workload.name for workload in workloads(quick=True, tuned=())]
    peers, tunable = [peer.name for peer in PEERS], [peer.name for peer in TUNABLE]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "agentflow-benchmarks"
    add("--workloads", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--peers", nargs="*", choices=peers, default=peers, metavar="NAME", help=", ".join(peers))
    add("--tuned", nargs="*", choices=tunable, default=tunable[:1], metavar="NAME", help="who also runs on aiohttp")
    add("--repeats", type=int, default=3, help="the most runs of each contestant on each workload")
    add("--patience", type=float, default=25, help="repeat no more once the runs have taken this many seconds")
    add("--timeout", type=float, default=180, help="seconds for one run; first-token gets four times as many")
    add("--cache", type=Path, default=cache, help="the folder for environments and stores")
    add("--json", type=Path, help="write every run's figures here")
    add("--plot", type=Path, help="write an SVG of the `chats` workload here")
    add("--quick", action="store_true", help="only check that it works: tiny sizes, no peers, this interpreter")
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.peers, arguments.tuned, arguments.repeats, arguments.cache = [], [], 1, None
    return arguments


def measure(arena: Arena, workload: Workload, entrants: list[Entrant], arguments: argparse.Namespace) -> list[Cell]:
    """The contestants take turns, so that a change in the machine's speed falls on all of them."""
    cells = {entrant: Cell(workload.name, entrant.name, workload.ideal) for entrant in entrants}
    spent, timeout = dict.fromkeys(entrants, 0.0), arguments.timeout * workload.timeouts
    for _ in range(arguments.repeats):
        for entrant, cell in cells.items():
            if cell.timed_out or cell.void or spent[entrant] >= arguments.patience:
                continue
            began = time.monotonic()
            try:
                cell.runs.append(arena.measure(workload, entrant, timeout))
            except TimeoutError:
                cell.timed_out = timeout
            except Void as error:
                cell.void = str(error)
            spent[entrant] += time.monotonic() - began
            print(f"{workload.name}: {entrant.name}: {cell.latest()}", file=sys.stderr)
    return list(cells.values())


def main() -> int:
    arguments = parse()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES if hard < 0 else min(OPEN_FILES, hard), hard))
    tuned = tuple(peer.with_aiohttp() for peer in TUNABLE if peer.name in arguments.tuned)
    chosen = [
        (
            workload,
            [entrant for entrant in workload.entrants if entrant not in PEERS or entrant.name in arguments.peers],
        )
        for workload in workloads(quick=arguments.quick, tuned=tuned)
        if workload.name in arguments.workloads
    ]
    environments = Environments(arguments.cache and arguments.cache.resolve())
    for name in {entrant.environment for _, entrants in chosen for entrant in entrants}:
        environments.python(name)
    load = os.getloadavg()[0]
    with open_arena(environments, arguments.cache and arguments.cache.resolve()) as arena:
        cells = [cell for workload, entrants in chosen for cell in measure(arena, workload, entrants, arguments)]
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(cell) for cell in cells], indent=1))
    if arguments.plot:
        arguments.plot.write_text(plot([cell for cell in cells if cell.workload == "chats"]))
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, load average {load:.2f} at the start\n")
    print(report(cells))
    return any(cell.void or (arguments.quick and cell.timed_out) for cell in cells)


if __name__ == "__main__":
    sys.exit(main())
