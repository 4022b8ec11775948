"""`agentflow runs`."""

from __future__ import annotations

import argparse
from typing import get_args

from .._console.text import dollars
from .._store import RunSummary
from .._values.results import RunStatus
from . import documents, output, stores, values
from .exits import Exit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    stores.add_arguments(parser, scope="only this scope's runs (default: every scope's)")
    parser.add_argument("--status", choices=get_args(RunStatus), help="only runs of this status")
    parser.add_argument("--limit", metavar="N", type=values.positive, default=50, help="the newest N (default: 50)")
    parser.add_argument("--before", metavar="CURSOR", type=values.count, help="the page after this one")


def run(arguments: argparse.Namespace) -> int:
    scope = ... if arguments.scope is None else arguments.scope
    limit = arguments.limit
    found: list[RunSummary] = stores.consult(
        arguments,
        lambda store: store.runs(status=arguments.status, scope=scope, limit=limit + 1, before=arguments.before),
        unused=[],
    )
    page = found[:limit]
    if arguments.json:
        output.write_json([documents.of_summary(summary) for summary in page])
    elif page:
        _write_table(page)
    else:
        what = f"{arguments.status} runs" if arguments.status else "runs"
        output.note(f"No {what} in {stores.chosen(arguments)}.")
    if len(found) > limit:
        output.note(f"There are more: add --before {page[-1].cursor}.")
    return Exit.DONE


def _write_table(runs: list[RunSummary]) -> None:
    optional = [name for name in ("scope", "flow") if any(getattr(summary, name) for summary in runs)]
    rows = [
        [
            summary.run_id,
            *(getattr(summary, name) for name in optional),
            summary.status,
            output.local_time(summary.created_at),
            f"{summary.chat_count:,}",
            f"{summary.tokens:,}",
            dollars(summary.usd, summary.unpriced_calls),
        ]
        for summary in runs
    ]
    output.write_table(["run", *optional, "status", "started", "chats", "tokens", "cost"], rows)
