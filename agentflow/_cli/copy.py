"""`agentflow copy SRC DST`."""

from __future__ import annotations

import argparse
import asyncio

from .._console.text import counted
from .._store import Store, copy_store
from . import output, stores
from .exits import Exit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Copy a whole store into a new or empty one, all or nothing. The source keeps its runs."
    parser.add_argument("origin", metavar="SRC", help="a SQLite file or a postgresql:// URL")
    parser.add_argument("destination", metavar="DST", help="likewise")
    stores.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    origin = Store(arguments.origin, create=False)
    destination = Store(arguments.destination)
    count = asyncio.run(copy_store(origin, destination))
    if arguments.json:
        output.write_json({"copied": count, "source": str(origin), "destination": str(destination)})
    else:
        output.write(f"Copied {counted(count, 'run')} from {origin} to {destination}.")
    return Exit.DONE
