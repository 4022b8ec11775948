"""`agentflow cost [RUN]`."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, get_args

from .._console.text import dollars
from .._store import LedgerLine, Store, control
from .._store.store import Group
from . import output, stores, values
from .exits import Exit

_FIELDS = {"scope": "scope", "run": "run_id", "chat": "chat_id", "agent": "agent", "model": "model", "day": "day"}
_UNPAID = ("cached", "replayed", "failed", "possibly_billed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Total what was paid, apart from what was cached, replayed, failed or possibly billed."
    parser.add_argument("run_id", metavar="RUN", nargs="?", help="only this run")
    stores.add_arguments(parser, scope="the run's scope; with no RUN, only this scope's runs")
    parser.add_argument(
        "--by", choices=get_args(Group), action="append", help="repeatable (default: run, or chat for one RUN)"
    )
    parser.add_argument("--since", metavar="AGE", type=values.age, help="only calls in the last 12h, 30d, ...")


def run(arguments: argparse.Namespace) -> int:
    run_id, scope = arguments.run_id, arguments.scope
    groups = list(dict.fromkeys(arguments.by or ["run" if run_id is None else "chat"]))
    since = None if arguments.since is None else datetime.now(UTC) - arguments.since

    async def ledger(store: Store) -> list[LedgerLine]:
        if run_id is not None:
            await control.status(store, run_id, scope)  # Without this check, a mistyped id would look free.
        scopes = ... if scope is None and run_id is None else scope
        return await store.ledger(by=groups, scope=scopes, run_id=run_id, since=since)

    lines: list[LedgerLine] = stores.consult(arguments, ledger, unused=[] if run_id is None else None)
    if arguments.json:
        output.write_json([asdict(line) for line in lines])
    elif lines:
        is_scoped = "scope" not in groups and "run" in groups and any(line.scope for line in lines)
        _write_table(lines, ["scope", *groups] if is_scoped else groups)
    else:
        output.note(f"No such model calls in {stores.chosen(arguments)}.")
    return Exit.DONE


def _unpaid(calls: int, usd: float) -> str:
    """An amount of 0 is left out, since it may be that of a model with no price."""
    return f"{calls:,} ({dollars(usd)})" if usd else f"{calls:,}"


def _write_table(lines: list[LedgerLine], groups: list[str]) -> None:
    kinds = [kind for kind in _UNPAID if any(getattr(line, f"{kind}_calls") for line in lines)]

    def figures(some: list[LedgerLine]) -> list[str]:
        def total(name: str) -> Any:
            return sum(getattr(line, name) for line in some)

        paid = [f"{total(name):,}" for name in ("calls", "prompt_tokens", "completion_tokens")]
        others = [_unpaid(total(f"{kind}_calls"), total(f"{kind}_usd")) for kind in kinds]
        return [*paid, dollars(total("usd"), total("unpriced_calls")), *others]

    rows = [[*(getattr(line, _FIELDS[group]) for group in groups), *figures([line])] for line in lines]
    rows.append(["total", *[None] * (len(groups) - 1), *figures(lines)])
    amounts = ["calls", "tokens in", "tokens out", "paid", *(kind.replace("_", " ") for kind in kinds)]
    output.write_table([*groups, *amounts], rows, amounts)
