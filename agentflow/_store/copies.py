"""Deleting a turn from its session, and the copies that the session's later runs have of it.

A run points into its session where it can. It copies the history where a tool goes on with a nested chat, where a
callback edits or retells it, and where a flow returns it. No list of such places would stay complete, so all of its
rows are searched, as `quotes` says. Summaries are in other words, and all of them go.

A run that is at work may yet copy the turn from its memory. What is gone then waits in the store, so that whichever
process sees that run stop or takes it over can finish the work.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from .._values.records import SESSION_STATE, SHORTEST_QUOTE, SUMMARIES, SWARM_OUTCOME, USERS_CODE
from . import requests, runs, snapshots, texts
from .codec import dumps, loads
from .quotes import DELETED, SHORTEST_IN_A_VALUE, Gone, Quotes, keyed_texts, texts_in
from .runs import Run
from .transaction import Transaction

_TEXT_KEYS = frozenset({"content", "arguments", "refusal", "error"})
_OPENING = ["history", "opening"]
_SUMMARY_LANE = re.compile(r"/summary(~[0-9a-f]+)?[0-9]+(/|$)")
_PACKED = {"specs": "spec", "events": "data", "effects": "data", "results": "data"}
_OF_SESSION = "FROM sessions WHERE scope = ? AND session = ?"
_UNFINISHED = "erasing "


@dataclass(slots=True)
class _Said:
    """What one run said or got for itself."""

    inputs: set[str]
    replies: set[str] = field(default_factory=set)
    """Of models and people."""
    messages: list[Any] = field(default_factory=list)
    nested: list[Any] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    """Of tools, steps and code."""


def _said_by(tx: Transaction, run: Run) -> _Said:
    [(spec,)] = texts.select(tx, "SELECT spec FROM specs WHERE run = ?", run.number)
    said = _Said(set(texts_in(loads(spec)["inputs"])))
    sql = "SELECT data FROM events WHERE run = ? AND type = 'message' ORDER BY seq"
    for (data,) in texts.select(tx, sql, run.number):
        event = loads(data)
        (said.nested if event.get("depth") else said.messages).append(event["message"])
    for (data,) in texts.select(tx, "SELECT data FROM effects WHERE run = ?", run.number):
        lane, _, kind, *_, value, _ = loads(data)
        if kind in USERS_CODE:
            said.results.append(value)
        elif kind in ("model", "human") and not _SUMMARY_LANE.search(lane):
            said.replies.update(texts_in(value))
    return said


def erase_turns(tx: Transaction, run: Run, gone: Gone | None) -> Gone | None:
    """Take the run's messages out of its session, and add them to what is `gone` from it."""
    where = (run.scope, run.session)
    sql = f"SELECT version, pair, messages {_OF_SESSION} AND version > ? AND erased_at = 0 AND run = ? ORDER BY version"
    rows = list(texts.select(tx, sql, *where, run.session_version, run.number))
    if not rows:
        return gone
    transcripts: dict[tuple[str, str], list[Any]] = {}
    sql = "UPDATE sessions SET messages = ?, erased_at = ? WHERE scope = ? AND session = ? AND version = ?"
    for version, pair, data in rows:
        messages = loads(data)
        tx.execute(sql, dumps([None] * len(messages)), tx.now, *where, version)
        transcripts.setdefault(tuple(loads(pair)), []).extend(filter(None, messages))
    patches = transcripts.pop(SESSION_STATE, [])
    transcripts.pop(SUMMARIES, None)
    gone = gone or Gone(rows[0][0])
    gone.version = min(gone.version, rows[0][0])
    gone.transcripts += transcripts.values()

    said, in_session = _said_by(tx, run), set(texts_in(list(transcripts.values())))
    sent = set(texts_in([message for message in said.messages if message.get("role") not in ("tool", "function")]))
    # With no inputs, the program has put a person's words in its own messages.
    given = {text for text in said.inputs if any(text in other for other in in_session)} if said.inputs else sent
    gone.written += given | said.replies
    gone.prompts += set(texts_in(said.nested)) - set(texts_in(said.messages)) - said.replies
    gone.state += [(key, text) for patch in patches for key, text in _put_by(patch) if text in in_session]
    return gone


def _put_by(patch: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, (action, value) in patch.items():
        if key != SWARM_OUTCOME:
            yield from _put_by(value) if action == "merge" else keyed_texts(value, key)


def erase(tx: Transaction, scope: str, session: str, gone: Gone) -> None:
    """From the runs that saw what is gone."""
    later = _later_runs(tx, scope, session, gone)
    at_work = [run.number for run in later if _may_remember(tx, run)]
    _erase_from(tx, scope, session, later, gone, at_work)
    if at_work:
        texts.keep(tx, unfinished_of(scope, session), dumps([at_work, asdict(gone)]))


def unfinished_of(scope: str, session: str) -> texts.Holder:
    return texts.Holder(scope, _UNFINISHED + session)


def finish(tx: Transaction, scope: str, session: str | None) -> None:
    """Finish the session's deletions, if the runs that were at work during them have stopped."""
    if session is None:
        return
    holder = unfinished_of(scope, session)
    unfinished = [loads(data) for data in texts.kept_by(tx, holder)]
    for were_at_work, parts in unfinished:
        later = _later_runs(tx, scope, session, Gone(**parts))
        if any(_may_remember(tx, run) for run in later if run.number in were_at_work):
            return
    for were_at_work, parts in unfinished:
        gone = Gone(**parts)
        _erase_from(tx, scope, session, _later_runs(tx, scope, session, gone), gone, were_at_work)
    if unfinished:
        texts.release(tx, holder)


def finish_all(tx: Transaction) -> None:
    for scope, name in tx.rows("SELECT DISTINCT scope, name FROM holders WHERE name LIKE ?", f"{_UNFINISHED}%"):
        session = name.removeprefix(_UNFINISHED)
        tx.lock(runs.session_lock(scope, session))
        finish(tx, scope, session)


def _may_remember(tx: Transaction, run: Run) -> bool:
    """A worker keeps a run's transcripts from one share to the next."""
    return runs.is_owned(tx, run) or (run.engine != runs.LOCAL and run.state == "running")


def _later_runs(tx: Transaction, scope: str, session: str, gone: Gone) -> list[Run]:
    sql = f"SELECT {runs.COLUMNS} FROM runs r WHERE r.scope = ? AND r.session = ? AND r.session_version >= ?"
    return runs.select(tx, lambda: tx.rows(sql, scope, session, gone.version))


def _erase_from(tx: Transaction, scope: str, session: str, later: list[Run], gone: Gone, at_work: list[int]) -> None:
    eraser = _Eraser(tx, Quotes(gone, _own_texts(tx, scope, session, later, gone)))
    requests.erase_of(tx, later)
    for run in later:
        is_changed = eraser.erase_from(run)
        # A run at work counts on every text that it has stored.
        if (is_changed or run.number in at_work) and not runs.is_owned(tx, run):
            texts.keep_only(tx, run.holder, _packed_rows(tx, run))
    snapshots.delete(tx, scope, session)
    tx.has_erased = True


def _own_texts(tx: Transaction, scope: str, session: str, later: list[Run], gone: Gone) -> set[str]:
    own: set[str] = set()
    sql = f"SELECT messages {_OF_SESSION} AND (pinned < ? OR pair = ?)"
    for (data,) in texts.select(tx, sql, scope, session, gone.version, dumps(SESSION_STATE)):
        own.update(texts_in(loads(data)))
    by_run = [_said_by(tx, run) for run in later]
    for said in by_run:
        own.update(said.inputs, said.replies, texts_in(said.messages))
    # Code may have passed the history on. All else that it returned, and all that is too short to tell, is its own.
    quotes, prompts = Quotes(gone, own), set(gone.prompts)
    for said in by_run:
        own.update(text for value in said.results for text in texts_in(quotes.without(value, math.inf)))
        nested = texts_in(quotes.without_retold(said.nested))
        own.update(text for text in nested if len(text) < SHORTEST_QUOTE or text in prompts)
    return own


class _Eraser:
    def __init__(self, tx: Transaction, quotes: Quotes) -> None:
        self._tx, self._quotes = tx, quotes

    def erase_from(self, run: Run) -> bool:
        """Returns whether it changed a row."""
        tx, changes = self._tx, 0
        error = tx.value("SELECT error FROM runs WHERE run = ?", run.number)
        if (blanked := self._blanked(error, "error")) != error:
            tx.execute("UPDATE runs SET error = ? WHERE run = ?", blanked, run.number)
        rows = texts.select(tx, "SELECT seq, data FROM events WHERE run = ? ORDER BY seq", run.number)
        events = {seq: loads(data) for seq, data in rows}
        messages = self._quotes.without_retold([event.get("message") for event in events.values()])
        retold: set[str] = set()
        for (seq, event), message in zip(events.items(), messages, strict=True):
            retold |= set(texts_in(event.get("message"))) - set(texts_in(message))
            new = self._with_values(event | {"message": message} if message else event, ["result"])
            sql = "UPDATE events SET data = ? WHERE run = ? AND seq = ?"
            changes += self._update(run, event, new, sql, run.number, seq)
        for chat, key, data in texts.select(tx, "SELECT chat, key, data FROM effects WHERE run = ?", run.number):
            effect, where = loads(data), "WHERE run = ? AND chat = ? AND key = ?"
            if _SUMMARY_LANE.search(effect[0]):
                tx.execute(f"DELETE FROM effects {where}", run.number, chat, key)
                changes += 1
            else:
                sql = f"UPDATE effects SET data = ? {where}"
                changes += self._update(run, effect, self._effect(effect, retold), sql, run.number, chat, key)
        for chat, data in texts.select(tx, "SELECT chat, data FROM results WHERE run = ?", run.number):
            result, sql = loads(data), "UPDATE results SET data = ? WHERE run = ? AND chat = ?"
            changes += self._update(run, result, self._result(result), sql, run.number, chat)
        turn = (run.scope, run.session, run.session_version, run.number)
        rows = texts.select(tx, f"SELECT version, pair, messages {_OF_SESSION} AND version > ? AND run = ?", *turn)
        for version, pair, data in rows:
            old, sql = loads(data), "UPDATE sessions SET messages = ? WHERE scope = ? AND session = ? AND version = ?"
            new = self._transcript(tuple(loads(pair)), old)
            changes += self._update(run, old, new, sql, run.scope, run.session, version)
        return changes > 0

    def _update(self, run: Run, old: Any, new: Any, sql: str, *key: Any) -> bool:
        if new != old:
            self._tx.execute(sql, texts.put(self._tx, run.holder, dumps(new)), *key)
        return bool(new != old)

    def _transcript(self, pair: tuple[str, str], messages: list[Any]) -> Any:
        if pair == SUMMARIES:
            return [None] * len(messages)
        return list(map(self._outcomes, messages)) if pair == SESSION_STATE else self._blanked(messages)

    def _effect(self, parts: list[Any], retold: set[str]) -> list[Any]:
        """`retold` has the texts that the run's chats sent as a part of a passage."""
        *place, arguments, value, inner = parts
        if inner and "transcripts" in inner:
            inner = inner | {"transcripts": [edit for edit in inner["transcripts"] if edit[0] != SUMMARIES[0]]}
        if inner and "state" in inner:
            inner = inner | {"state": self._blanked(inner["state"])}
        if place[2] in USERS_CODE:
            value = self._value(value)
        elif place[2:4] == _OPENING:
            value = DELETED if isinstance(value, str) and value in retold else self._blanked(value, "content")
        else:
            value = self._blanked(value)
        return [*place, self._value(arguments), value, self._blanked(inner)]

    def _result(self, result: dict[str, Any]) -> dict[str, Any]:
        if "histories" in result:
            result = result | {"histories": [part for part in result["histories"] if tuple(part[0]) != SUMMARIES]}
        return self._with_values(result, ["summary", "output"])

    def _with_values(self, row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """The fields with these names hold what the user's code returned."""
        return {name: self._value(part) if name in names else self._blanked(part, name) for name, part in row.items()}

    def _value(self, value: Any) -> Any:
        return self._quotes.without(value, SHORTEST_IN_A_VALUE)

    def _blanked(self, value: Any, key: str = "") -> Any:
        """For the store's own structures, whose other words are neither messages nor under a key for text."""
        if key in _TEXT_KEYS:
            return self._quotes.without(value, SHORTEST_QUOTE)
        if key == "values":
            return self._value(self._quotes.without_state(value))
        if key == "state":
            return self._outcomes(value)
        if isinstance(value, list):
            is_history = all(isinstance(item, dict) and "role" in item for item in value)
            return [self._blanked(item) for item in (self._quotes.without_retold(value) if is_history else value)]
        if isinstance(value, dict):
            return {name: self._blanked(item, name) for name, item in self._quotes.without_message(value).items()}
        return value

    def _outcomes(self, state: Any) -> Any:
        """A change to the state is the run's own, apart from the variables that a swarm ended with."""
        if not isinstance(state, dict):
            return state
        return {
            key: self._quotes.without_state(part, key) if key == SWARM_OUTCOME else self._outcomes(part)
            for key, part in state.items()
        }


def _packed_rows(tx: Transaction, run: Run) -> list[str]:
    """Every row that may refer to a text of the run."""
    sql = f"SELECT messages {_OF_SESSION} AND version > ? AND run = ?"
    rows = list(tx.rows(sql, run.scope, run.session, run.session_version, run.number))
    for table, column in _PACKED.items():
        rows += tx.rows(f"SELECT {column} FROM {table} WHERE run = ?", run.number)
    return [data for (data,) in rows]
