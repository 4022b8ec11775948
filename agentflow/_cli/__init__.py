"""The `agentflow` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`."""

from __future__ import annotations

import argparse
import importlib
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from .._console.text import one_line
from . import output, stores
from .exits import Exit, report

_COMMANDS = {
    "run": (".run", "run a file's flow or queue, and store it"),
    "exec": (".exec", "run an unchanged AutoGen script as one stored run"),
    "batch": (".batch", "run a flow for each row of a CSV or JSON Lines file"),
    "plan": (".plan", "check a queue and draw its graph, with no model call"),
    "runs": (".runs", "list stored runs"),
    "show": (".show", "show a run's chats and results"),
    "resume": (".resume", "go on with a run that stopped"),
    "compare": (".compare", "show which rows or chats differ between two runs"),
    "cost": (".cost", "total what runs have cost"),
    "export": (".export", "write a whole run as JSON or Markdown"),
    "delete": (".delete", "delete a run"),
    "session": (".session", "show what was said in a session"),
    "erase": (".erase", "erase a session or a scope"),
    "prune": (".prune", "delete old runs"),
    "copy": (".copy", "copy a whole store to another file or server"),
    "ui": (".._viewer.command", "watch runs in a browser"),
    "worker": ("..temporal._command", "run a Runtime's chats for Temporal"),
    "migrate": (".migrate", "change a program's AutoGen imports to agentflow's"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    wants_json = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: output.note(f"agentflow: warning: {message}")
            parser = _parser(next((word for word in words if not word.startswith("-")), None))
            wants_json = "--json" in words
            arguments = parser.parse_args(words or ["--help"])
            wants_json = getattr(arguments, "json", False)  # The word may be one of a script's arguments.
            if arguments.command == "ui":
                arguments.store = stores.address(arguments)
            code: int = arguments.handler(arguments)
        output.flush()
    except BrokenPipeError:
        output.give_up_stdout()
        return Exit.PIPE_CLOSED
    except (Exception, KeyboardInterrupt) as error:
        return report(error, as_json=wants_json)
    return int(code)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # It quotes the arguments that it refuses, and a store's URL may be among them.
        message = one_line(re.sub(r"(?s)://.*@|password=.*", "://...", message))
        if "--json" in sys.argv:
            output.write_json({"error": message})
        self.exit(Exit.USAGE, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """Only the chosen command's module is imported."""
    parser = _Parser(
        prog="agentflow", description="Run flows and queues of agent chats, and read them back.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"agentflow {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, title="commands")
    for name, (location, purpose) in _COMMANDS.items():
        command = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )
        if name == chosen:
            module = importlib.import_module(location, __name__)
            module.add_arguments(command)
            command.set_defaults(handler=module.run)
            if name == "ui":
                stores.add_argument(command)
    return parser
