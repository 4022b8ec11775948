"""`agentflow prune --older-than AGE`."""

from __future__ import annotations

import argparse
from typing import get_args

from .._console.text import counted
from .._values.results import RunStatus
from . import output, stores, values
from .exits import Exit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Delete the runs that have not changed for some time, for good."
    parser.add_argument("--older-than", metavar="AGE", type=values.age, required=True, help="such as 12h, 30d or 2w")
    statuses = [status for status in get_args(RunStatus) if status != "running"]
    parser.add_argument("--status", choices=statuses, action="append", help="repeatable (default: done)")
    stores.add_arguments(parser, scope="only this scope's runs (default: every scope's)")


def run(arguments: argparse.Namespace) -> int:
    scope = ... if arguments.scope is None else arguments.scope
    statuses = arguments.status or ["done"]
    count = stores.consult(
        arguments, lambda store: store.prune(older_than=arguments.older_than, status=statuses, scope=scope), unused=0
    )
    if arguments.json:
        output.write_json({"deleted": count})
    else:
        output.write(f"Deleted {counted(count, 'run')} from {stores.chosen(arguments)}.")
    return Exit.DONE
