"""`agentflow session NAME`."""

from __future__ import annotations

import argparse
import json

from .._console.text import one_line
from .._values.errors import RunNotFound
from .._values.messages import text_of
from . import output, stores
from .exits import Exit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show all that was said in a session, oldest first."
    parser.add_argument("session", metavar="NAME", help="the session's name")
    stores.add_arguments(parser, scope="the session's scope, if it has one")


def run(arguments: argparse.Namespace) -> int:
    messages = stores.consult(arguments, lambda store: store.session_messages(arguments.session, scope=arguments.scope))
    if not messages:
        where = "with no scope" if arguments.scope is None else f"in scope {arguments.scope!r}"
        raise RunNotFound(f"There are no messages of a session {arguments.session!r} {where}.")
    if arguments.json:
        output.write_json(messages)
        return Exit.DONE
    for message in messages:
        calls = [json.dumps(call.get("function"), ensure_ascii=False) for call in message.get("tool_calls") or ()]
        said = "\n".join(filter(None, [text_of(message.get("content")), *calls]))
        # The text is indented, so that no message can pass for another speaker's.
        output.write(f"{one_line(message.get('name') or message.get('role'))}:")
        for line in said.splitlines():
            output.write(f"  {line}")
    return Exit.DONE
