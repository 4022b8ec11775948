"""A session is a list of turns. A turn is what one chat of one run added to each transcript.

Rows are only ever added, so a run pins its session with a number. A row edits one transcript of one turn: so many
messages stay, and others follow. Rows of run 0 are the session's beginning: the history that constructors were
given, and all that store format 1 saved.

Later runs' results point into the session by position, so a deleted run's rows stay, with None for each message.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, count, groupby
from operator import ne
from typing import Any

from .._values.approvals import NOT_RUN
from .._values.messages import Message
from .._values.records import Histories, Turn
from .._values.results import ChatId
from . import snapshots, texts
from .codec import chat_key, dumps, loads
from .runs import Run, session_version
from .transaction import Row, Transaction

_SELECT = "SELECT run, pinned, chat, position, pair, kept, messages FROM sessions WHERE scope = ? AND session = ?"
_BEGINNING = (0, 0, "", 0)
_NOT_YET_RUN = "This call needs an approval, and has not run yet."

MOST_ROWS_READ = 32
"""A run that has to read more takes a new snapshot."""


@dataclass(slots=True)
class _Stored:
    run: tuple[int, int]
    """Its number, which a later run may get once it is deleted, and the version that it pinned."""
    chat: str
    position: int
    transcripts: Histories = field(default_factory=dict)


def pinned(tx: Transaction, run: Run) -> Histories:
    """The session as the run found it. None stands for each message that has been deleted."""
    return read(tx, run)[0] if run.session_version else {}


def present(messages: list[Any]) -> list[Message]:
    """For reading only, since it is the same list if nothing was deleted."""
    return messages if all(messages) else [message for message in messages if message is not None]


def read(tx: Transaction, run: Run) -> tuple[Histories, int]:
    """The pinned session, and the number of rows that it took."""
    snapshot, added = _snapshot_and_rest(tx, run)
    histories = snapshot.histories()
    for pair, messages in added.items():
        histories.setdefault(pair, []).extend(messages)
    return histories, run.session_version - snapshot.version


def _snapshot_and_rest(tx: Transaction, run: Run) -> tuple[snapshots.Snapshot, Histories]:
    snapshot = snapshots.read(tx, run.scope, run.session or "", run.session_version)
    turns = _read(tx, run, "version > ? AND version <= ?", snapshot.version, run.session_version)
    if any(turn.run[1] < snapshot.version for turn in turns if turn.run != _BEGINNING[:2]):
        # A run from before the snapshot was resumed, and may have changed its turn.
        snapshot, turns = snapshots.Snapshot(), _read(tx, run, "version <= ?", run.session_version)
    added: Histories = {}
    for turn in _in_order(turns):
        for pair, messages in turn.transcripts.items():
            added.setdefault(pair, []).extend(messages)
    return snapshot, added


def _in_order(turns: list[_Stored]) -> Iterator[_Stored]:
    """Turns stand in the order of their saving, and a run's in its queue's."""
    for _, adjacent in groupby(sorted(turns, key=lambda turn: turn.run[0] > 0), lambda turn: turn.run):
        yield from sorted(adjacent, key=lambda turn: turn.position)


def take_snapshot(tx: Transaction, run: Run) -> None:
    assert run.session is not None
    where = (run.scope, run.session)
    latest = tx.value("SELECT version FROM snapshots WHERE scope = ? AND session = ?", *where)
    if (latest or 0) < run.session_version:
        snapshot, added = _snapshot_and_rest(tx, run)
        snapshot.extend(added, run.session_version)
        snapshots.write(tx, *where, snapshot)


def conversation(tx: Transaction, scope: str, session: str) -> list[Message]:
    """Every message once, turn by turn, as the one who was spoken to has it."""
    return [message for _, _, messages in said_by_turn(tx, scope, session) for message in messages]


def said_by_turn(tx: Transaction, scope: str, session: str) -> Iterator[tuple[int, str, Iterator[Message]]]:
    """The run's number, the chat's key and the messages of each turn."""
    rows = texts.select(tx, f"{_SELECT} ORDER BY version", scope, session)
    sql = "SELECT run FROM runs WHERE scope = ? AND session = ? AND state IN ('queued', 'running', 'waiting')"
    unfinished = {number for (number,) in tx.rows(sql, scope, session)}
    for turn in _in_order(_turns_in(rows)):
        messages = _said_once(turn.transcripts)
        yield turn.run[0], turn.chat, map(_still_open, messages) if turn.run[0] in unfinished else messages


def _still_open(message: Message) -> Message:
    """A parked turn is stored as it would stand if its run were cancelled, which has not happened."""
    if message.get("role") != "tool" or not isinstance(message.get("content"), str):
        return message
    shown = message | {"content": message["content"].replace(NOT_RUN, _NOT_YET_RUN)}
    if results := message.get("tool_responses"):
        shown["tool_responses"] = [_still_open(result) for result in results]
    return shown


def _said_once(transcripts: Histories) -> Iterator[Message]:
    """Both sides keep a transcript, and a group keeps one more."""
    said = {pair: kept for pair, messages in transcripts.items() if (kept := present(messages))}
    said = {pair: messages for pair, messages in said.items() if "\n" not in "".join(pair)}
    in_groups = {_gist(message) for (_, peer), messages in said.items() if not peer for message in messages}
    seen = set()
    for (holder, peer), messages in said.items():
        if (peer, holder) in seen or (peer and in_groups.issuperset(map(_gist, messages))):
            continue
        seen.add((holder, peer))
        if not peer:
            yield from _with_roles(holder, messages, said)
        elif messages[0].get("role") == "assistant":
            yield from said.get((peer, holder), messages)
        else:
            yield from messages


def _with_roles(group: str, messages: list[Message], said: Histories) -> Iterator[Message]:
    """A group keeps every speaker as a user. Those who opened its chats are, and the others answer them."""
    users = {None, messages[0].get("name")}
    for (holder, peer), (first, *_) in said.items():
        if group == f"{peer}'s group" and (first.get("role"), first.get("name")) == ("assistant", holder):
            users.add(holder)
    for message in messages:
        is_answer = message.get("role") == "user" and message.get("name") not in users
        yield message | {"role": "assistant"} if is_answer else message


def _gist(message: Message) -> str:
    return dumps([message.get("content") or None, message.get("tool_calls")])


def has_lost_history(tx: Transaction, run: Run) -> bool:
    """Whether a turn that the run saw has been deleted since."""
    sql = (
        "SELECT 1 FROM sessions WHERE scope = ? AND session = ? AND erased_at > 0 AND version + 0 <= ? "
        "AND erased_at >= (SELECT created_at FROM runs WHERE run = ?) LIMIT 1"
    )  # The `+ 0` keeps the planner from walking the whole session by its primary key.
    return bool(run.session_version and tx.row(sql, run.scope, run.session, run.session_version, run.number))


def turns_of(tx: Transaction, run: Run) -> dict[ChatId, Histories]:
    turns = _read(tx, run, "version > ? AND run = ?", run.session_version, run.number)
    return {loads(turn.chat): turn.transcripts for turn in turns}


def turn_data(turn: Turn) -> str:
    parts = (list(turn.added.items()), list(turn.beginnings.items()))
    return dumps((turn.chat_id, turn.position, turn.is_whole, *parts))


def save(tx: Transaction, run: Run, data: str) -> None:
    """Store how a turn, given as its `turn_data`, differs from what the same chat stored before."""
    assert run.session is not None
    chat_id, position, is_whole, added, beginnings = loads(data)
    chat, now = chat_key(chat_id), _by_pair(added)
    stored = _read(tx, run, "version > ? AND run = ? AND chat = ?", run.session_version, run.number, chat)
    before = stored[0].transcripts if stored else {}
    if (not is_whole and _falls_short(now, before)) or (not stored and _is_in_first_format(tx, run, now)):
        return
    edits: list[Row] = [
        (pair, 0, messages, *_BEGINNING) for pair, messages in _by_pair(beginnings).items() if not _has(tx, run, pair)
    ]
    for pair in now | before:
        old, new = before.get(pair, []), now.get(pair, [])
        if new != old:
            kept = shared_start(old, new)
            edits.append((pair, kept, new[kept:], run.number, run.session_version, chat, position))
    rows, latest = [], session_version(tx, run.scope, run.session)
    for version, (pair, kept, messages, number, *rest) in enumerate(edits, latest + 1):
        holder = run.holder if number else texts.of_session(run.scope, run.session)
        packed = texts.put(tx, holder, dumps(messages))
        rows.append((run.scope, run.session, version, dumps(pair), kept, packed, number, *rest, 0.0))
    tx.insert("sessions", rows)


def shared_start(first: list[Message], second: list[Message]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def _by_pair(items: Iterable[Any]) -> Histories:
    return {(holder, peer): messages for (holder, peer), messages in items}


def _read(tx: Transaction, run: Run, condition: str, *values: Any) -> list[_Stored]:
    return _turns_in(texts.select(tx, f"{_SELECT} AND {condition} ORDER BY version", run.scope, run.session, *values))


def _turns_in(rows: Iterable[Row]) -> list[_Stored]:
    turns: dict[Row, _Stored] = {}
    for number, version, chat, position, pair, kept, messages in rows:
        turn = turns.setdefault((number, version, chat), _Stored((number, version), chat, position))
        turn.transcripts.setdefault(tuple(loads(pair)), [])[kept:] = loads(messages)
    return list(turns.values())


def _has(tx: Transaction, run: Run, pair: tuple[str, str]) -> bool:
    return tx.row(f"{_SELECT} AND pair = ? LIMIT 1", run.scope, run.session, dumps(pair)) is not None


def _falls_short(now: Histories, before: Histories) -> bool:
    """Whether a replay stopped before it came as far as the earlier attempt. Its last message may be a stand-in."""
    is_shorter = sum(map(len, now.values())) < sum(map(len, before.values()))
    return is_shorter and all(shared_start(new, before.get(pair, [])) >= len(new) - 1 for pair, new in now.items())


def _is_in_first_format(tx: Transaction, run: Run, now: Histories) -> bool:
    """Whether this run saved the turn before the store was upgraded, when rows did not name their run."""
    if not tx.row(f"{_SELECT} AND version > ? AND run = 0 LIMIT 1", run.scope, run.session, run.session_version):
        return False
    [beginning] = _read(tx, run, "run = 0")
    found = pinned(tx, run)
    for pair, messages in now.items():
        saved = beginning.transcripts.get(pair, [])
        since = saved[shared_start(saved, found.get(pair, [])) :]
        if not any(since[start : start + len(messages)] == messages for start in range(len(since))):
            return False
    return True
