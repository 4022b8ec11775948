"""`agentflow export RUN`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from .._console import transcript
from .._store import StoredChat, StoredRun
from .._values import private_files
from .._values.errors import ConfigError
from . import documents, output, show, stores, summaries
from .exits import Exit
from .output import fenced, inline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    stores.add_run_arguments(parser)
    parser.add_argument("--format", choices=("json", "markdown", "md"), help="default: json, or markdown for -o X.md")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="default: stdout")


def run(arguments: argparse.Namespace) -> int:
    file: Path | None = arguments.output
    if arguments.json and arguments.format not in (None, "json"):
        raise ConfigError(f"Choose --json or --format {arguments.format}.")
    by_name = "md" if file is not None and file.suffix in (".md", ".markdown") and not arguments.json else "json"
    stored = stores.load(arguments)
    store = stores.chosen(arguments)
    if (arguments.format or by_name) == "json":
        text = output.as_json(documents.of_run(stored, store, messages=True))
    else:
        text = "\n\n".join(_markdown(stored))
    if file is None:
        output.write(text)
        return Exit.DONE
    if os.path.realpath(file) in (str(store), f"{store}-wal", f"{store}-shm"):
        raise ConfigError(f"{file} is the store itself. Export to another file.")
    try:
        with open(file, "w", encoding="utf-8", opener=private_files.opener) as opened:
            opened.write(f"{text}\n")
    except OSError as error:
        raise ConfigError(f"{file} cannot be written: {error.strerror}.") from None
    output.note(f"Wrote {file}.")
    return Exit.DONE


def _markdown(stored: StoredRun) -> Iterator[str]:
    yield f"# Run {inline(stored.run_id)}"
    facts = {"status": summaries.totals(stored), **show.facts(stored)}
    yield "\n".join(f"- {name}: {inline(value)}" for name, value in facts.items())
    rows = [show.HEADINGS, ["---"] * len(show.HEADINGS), *map(show.row_of, stored.chats.values())]
    yield "\n".join(f"| {' | '.join(map(inline, row))} |" for row in rows)
    for chat in stored.chats.values():
        yield from _chat(stored, chat)


def _chat(stored: StoredRun, chat: StoredChat) -> Iterator[str]:
    yield f"## Chat {inline(chat.chat_id)}"
    if chat.prerequisites:
        yield f"After {', '.join(map(inline, chat.prerequisites))}."
    for event in chat.messages:
        nesting = f" (nested {event.depth} deep)" if event.depth else ""
        yield f"### {inline(event.sender)} to {inline(event.recipient)}{nesting}"
        yield fenced(transcript.body(event.message))
    if chat.error:
        yield from ("### Error", fenced(chat.error))
    elif chat.status == "done" and chat.chat_id in stored.results:
        result = stored.results[chat.chat_id]
        yield f"### Result{summaries.cut_note(result)}"
        yield fenced(result.summary if isinstance(result.summary, str) else output.as_json(result.summary))
    for event in chat.replaced:
        yield f"### Replaced: {inline(event.sender)} to {inline(event.recipient)}"
        yield fenced(transcript.body(event.message))
