"""`agentflow delete RUN`."""

from __future__ import annotations

import argparse

from . import output, stores
from .exits import Exit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Delete a run for good, with its messages and its rows in the ledger."
    stores.add_run_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    stores.consult(arguments, lambda store: store.delete(arguments.run_id, scope=arguments.scope))
    if arguments.json:
        output.write_json({"deleted": 1})
    else:
        output.write(f"Deleted run {arguments.run_id} from {stores.chosen(arguments)}.")
    return Exit.DONE
