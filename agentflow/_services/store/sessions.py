"""A session is a log of edits to its transcripts, so a run pins it with a number and adds only what is new."""

from __future__ import annotations

from ..._values.messages import Message
from ..._values.records import Histories
from .codec import dumps, loads
from .runs import Run, session_version
from .transaction import Transaction


def pinned(tx: Transaction, run: Run) -> Histories:
    return _as_of(tx, run, run.session_version) if run.session_version else {}


def replace(tx: Transaction, run: Run, transcripts: str) -> None:
    """`transcripts` is JSON: a list of a pair of names and its messages."""
    if run.session is None:
        return
    version = session_version(tx, run.scope, run.session)
    current, rows = _as_of(tx, run, version), []
    began_with = current if version == run.session_version else pinned(tx, run)
    for (holder, peer), own in loads(transcripts):
        before = current.get((holder, peer))
        messages = _merged(began_with.get((holder, peer), []), before or [], own)
        if messages != before:
            kept = shared_start(before or [], messages)
            version += 1
            rows.append((run.scope, run.session, version, dumps([holder, peer]), kept, dumps(messages[kept:])))
    tx.insert("sessions", rows)


def _merged(began_with: list[Message], latest: list[Message], own: list[Message]) -> list[Message]:
    """Other runs may have added to a transcript since this one began. Its own turns then follow theirs."""
    if latest == began_with or own[: len(began_with)] != began_with:
        return own
    if shared_start(latest, own) == min(len(latest), len(own)):  # an earlier attempt saved it, or its start
        return max(latest, own, key=len)
    theirs, added = latest[len(began_with) :], own[len(began_with) :]
    # A whole exchange that is there already was saved by an earlier attempt, before other runs added theirs.
    saved = max((shared_start(theirs[start:], added) for start in range(len(theirs))), default=0)
    return latest + added[saved if saved > 1 else 0 :]


def shared_start(first: list[Message], second: list[Message]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _as_of(tx: Transaction, run: Run, version: int) -> Histories:
    histories: Histories = {}
    sql = "SELECT pair, kept, messages FROM sessions WHERE scope = ? AND session = ? AND version <= ? ORDER BY version"
    for pair, kept, messages in tx.rows(sql, run.scope, run.session, version):
        histories.setdefault(tuple(loads(pair)), [])[kept:] = loads(messages)
    return histories
