"""A stored run in words."""

from __future__ import annotations

import argparse
from collections import Counter

from .._console.text import counted, dollars, one_line
from .._store import Store, StoredChat, StoredRun
from .._values.results import ChatResult
from .._values.usage import total_tokens
from . import output


def totals(run: StoredRun) -> str:
    statuses = Counter(chat.status for chat in run.chats.values())
    chats = counted(len(run.chats), "chat")
    if set(statuses) - {"done"}:
        chats += f" ({', '.join(f'{count:,} {status}' for status, count in statuses.items())})"
    if cut := sum(result.truncated for result in run.results.values()):
        chats += f", {cut:,} with a reply that was cut off"
    paid = dollars(run.usd, run.unpriced_calls)
    return f"{run.status}, {chats}, {counted(run.calls, 'call')}, {counted(run.tokens, 'token')}, {paid}"


def paid_by(chat: StoredChat) -> tuple[int, float]:
    """Tokens and dollars."""
    paid = chat.cost["usage_excluding_cached_inference"]
    return total_tokens(paid), paid["total_cost"]


def result_of(result: ChatResult) -> str:
    return f"Result of chat {one_line(result.chat_id)}{cut_note(result)}:\n{indented(result.summary)}"


def cut_note(result: ChatResult) -> str:
    return " (a reply was cut off at its output limit)" if result.truncated else ""


def indented(value: object) -> str:
    """Indent a model's text, so that it cannot pass for ours."""
    text = value if isinstance(value, str) else output.as_json(value)
    return "\n".join(f"  {line}" if line else "" for line in (text or "(empty)").split("\n"))


def doubts(run: StoredRun, arguments: argparse.Namespace, store: Store) -> str:
    calls = [
        one_line(f"  {call.call_id}  in chat {call.chat_id}: {call.tool} {call.arguments}") for call in run.in_doubt
    ]
    first = run.in_doubt[0].call_id
    return "\n".join(
        [
            "Cut off, so nobody knows whether the work was done:",
            *calls,
            f"If it was, give its result:  {resume_command(run, arguments, store, '--result', f'{first}=TEXT')}",
            f"If not, let it run again:    {resume_command(run, arguments, store, '--retry', first)}",
        ]
    )


def resume_command(run: StoredRun, arguments: argparse.Namespace, store: Store, *more: str) -> str:
    """A line to paste. A server's URL is left for the user to fill in, since it may hold a password."""
    flags = [] if run.scope is None else [f"--scope={run.scope}"]
    if arguments.store is not None:
        path = "URL" if "://" in str(store) else arguments.store
        flags += [f"--store={path}"] if path.startswith("-") else ["--store", path]
    if run.run_id.startswith("-"):  # The id would be read as a flag.
        return output.command_line("resume", *flags, *more, "--", run.run_id)
    return output.command_line("resume", run.run_id, *flags, *more)
