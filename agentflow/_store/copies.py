"""Erasing the copies that a session's later runs have of a deleted turn.

A run points into its session where it can. It copies the history where a tool goes on with a nested chat, where a
callback edits or retells it, and where a flow returns it. No list of such places would stay complete, so copies are
found by their text, and `DELETED` takes their place. Summaries are in other words, and all of them go.

What another turn has said itself is no copy, even if the words are the same.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._values.records import SUMMARIES, SWARM_OUTCOME
from . import requests, runs, texts
from .codec import dumps, loads
from .runs import Run
from .transaction import Transaction

DELETED = "[deleted]"
SHORTEST_QUOTE = 16
"""A shorter text may stand inside another by chance, so it counts only where it is all of a message's text."""

_TEXT_KEYS = frozenset({"content", "text", "arguments", "refusal", "values", "error"})
_NAMING_KEYS = frozenset({"role", "name", "type", "id", "tool_call_id"})
_USERS_CODE = ("tool", "executor", "step")
_OPENING = ["history", "opening"]
_SUMMARY_LANE = re.compile(r"/summary(~[0-9a-f]+)?[0-9]+(/|$)")
_PACKED = {"specs": "spec", "events": "data", "effects": "data", "results": "data"}
_OF_SESSION = "FROM sessions WHERE scope = ? AND session = ?"


@dataclass(slots=True)
class Gone:
    """What was erased from one session."""

    version: int
    """The first that had any of it."""
    texts: set[str] = field(default_factory=set)
    prompts: set[str] = field(default_factory=set)
    """Those that only nested chats sent. Code may send the same in every turn."""


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key != SWARM_OUTCOME and not (key in _NAMING_KEYS and isinstance(item, str)):
                yield from texts_in(item)


def said_by(tx: Transaction, run: Run) -> tuple[set[str], set[str]]:
    """The texts of its own chats' messages and of its models' replies, and those of its nested chats' messages."""
    own: set[str] = set()
    nested: set[str] = set()
    for (data,) in texts.select(tx, "SELECT data FROM events WHERE run = ? AND type = 'message'", run.number):
        event = loads(data)
        (nested if event.get("depth") else own).update(texts_in(event["message"]))
    for (data,) in texts.select(tx, "SELECT data FROM effects WHERE run = ?", run.number):
        lane, _, kind, *_, value, _ = loads(data)
        if kind == "model" and not _SUMMARY_LANE.search(lane):
            own.update(texts_in(value))
    return own, nested


def erase(tx: Transaction, scope: str, session: str, gone: Gone, *, only: Run | None = None) -> None:
    """From the runs that saw what is gone, or `only` from one that was at work when it went."""
    sql = f"SELECT {runs.COLUMNS} FROM runs r WHERE r.scope = ? AND r.session = ? AND r.session_version >= ?"
    later = runs.select(tx, lambda: tx.rows(sql, scope, session, gone.version))
    kept: set[str] = set()
    sql = f"SELECT messages {_OF_SESSION} AND (pinned < ? OR pair = ?)"
    for (data,) in texts.select(tx, sql, scope, session, gone.version, dumps(["", "\nstate"])):
        kept.update(texts_in(loads(data)))
    for run in later:
        own, nested = said_by(tx, run)
        kept |= own | (nested & gone.prompts)
    eraser = _Eraser(tx, gone.texts - kept - {"", DELETED}, kept)
    later = later if only is None else [only]
    requests.erase_of(tx, later)
    for run in later:
        is_changed = eraser.erase_from(run)
        # A run at work counts on every text that it has stored.
        if (is_changed or only is not None) and not runs.is_owned(tx, run):
            texts.keep_only(tx, run.holder, _packed_rows(tx, run))
    tx.execute("DELETE FROM snapshots WHERE scope = ? AND session = ?", scope, session)
    texts.release(tx, texts.of_snapshot(scope, session))
    tx.has_erased = True


def _quotations(gone: Iterable[str]) -> list[tuple[str, str]]:
    """How each text may stand in another, as it is or in a dump of messages, and what replaces that. Longest first."""
    found: dict[str, str] = {}
    for text in gone:
        for literal in (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text)):
            if len(text) >= SHORTEST_QUOTE:
                found[text] = found[literal[1:-1]] = DELETED
            else:
                for field_name in ('"content": ', '"content":', "'content': "):
                    found[field_name + literal] = f"{field_name}{literal[0]}{DELETED}{literal[0]}"
    return sorted(found.items(), key=lambda pair: len(pair[0]), reverse=True)


class _Eraser:
    def __init__(self, tx: Transaction, gone: set[str], kept: set[str]) -> None:
        self._tx, self._gone, self._kept = tx, gone, kept
        self._quotations = _quotations(gone)

    def erase_from(self, run: Run) -> bool:
        """Returns whether it changed a row."""
        tx, changes = self._tx, 0
        error = tx.value("SELECT error FROM runs WHERE run = ?", run.number)
        if (blanked := self._blanked(error, "error")) != error:
            tx.execute("UPDATE runs SET error = ? WHERE run = ?", blanked, run.number)
        for chat, key, data in texts.select(tx, "SELECT chat, key, data FROM effects WHERE run = ?", run.number):
            effect, where = loads(data), "WHERE run = ? AND chat = ? AND key = ?"
            if _SUMMARY_LANE.search(effect[0]):
                tx.execute(f"DELETE FROM effects {where}", run.number, chat, key)
                changes += 1
            else:
                sql = f"UPDATE effects SET data = ? {where}"
                changes += self._update(run, effect, self._effect(*effect), sql, run.number, chat, key)
        for chat, data in texts.select(tx, "SELECT chat, data FROM results WHERE run = ?", run.number):
            result, sql = loads(data), "UPDATE results SET data = ? WHERE run = ? AND chat = ?"
            changes += self._update(run, result, self._result(result), sql, run.number, chat)
        for seq, data in texts.select(tx, "SELECT seq, data FROM events WHERE run = ?", run.number):
            event, sql = loads(data), "UPDATE events SET data = ? WHERE run = ? AND seq = ?"
            changes += self._update(run, event, self._with_values(event, ["result"]), sql, run.number, seq)
        turn = (run.scope, run.session, run.session_version, run.number)
        rows = texts.select(tx, f"SELECT version, pair, messages {_OF_SESSION} AND version > ? AND run = ?", *turn)
        for version, pair, data in rows:
            old = loads(data)
            new = [None] * len(old) if tuple(loads(pair)) == SUMMARIES else self._blanked(old)
            sql = "UPDATE sessions SET messages = ? WHERE scope = ? AND session = ? AND version = ?"
            changes += self._update(run, old, new, sql, run.scope, run.session, version)
        return changes > 0

    def _update(self, run: Run, old: Any, new: Any, sql: str, *key: Any) -> bool:
        if new != old:
            self._tx.execute(sql, texts.put(self._tx, run.holder, dumps(new)), *key)
        return bool(new != old)

    def _effect(self, *parts: Any) -> list[Any]:
        *place, arguments, value, inner = parts
        if inner and "transcripts" in inner:
            inner = inner | {"transcripts": [edit for edit in inner["transcripts"] if edit[0] != SUMMARIES[0]]}
        if place[2:4] == _OPENING and isinstance(value, str):
            # A chat may have sent its own opening with carryover after it.
            if not any(text.startswith(value) for text in self._kept):
                value = self._blanked(value, "content")
        else:
            value = self._blanked(value, is_value=place[2] in _USERS_CODE)
        return [*place, self._blanked(arguments, is_value=True), value, self._blanked(inner)]

    def _result(self, result: dict[str, Any]) -> dict[str, Any]:
        if "histories" in result:
            result = result | {"histories": [part for part in result["histories"] if tuple(part[0]) != SUMMARIES]}
        return self._with_values(result, ["summary", "output"])

    def _with_values(self, row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """The fields with these names hold what the user's code returned."""
        return {name: self._blanked(part, name, is_value=name in names) for name, part in row.items()}

    def _blanked(self, value: Any, key: str = "", *, is_value: bool = False) -> Any:
        """The store's own words, such as the kind of an effect, are under no key for text and in no user's value."""
        is_value |= key in _TEXT_KEYS
        if isinstance(value, list):
            return [self._blanked(item, key, is_value=is_value) for item in value]
        if isinstance(value, dict):
            return {
                name: self._blanked(item, key if key == "values" else name, is_value=is_value)
                for name, item in value.items()
            }
        if key == SWARM_OUTCOME and isinstance(value, str) and value.startswith("[{"):
            variables, *rest = json.loads(value)
            return json.dumps([self._blanked(variables, "values"), *rest])
        if not (isinstance(value, str) and is_value) or key in _NAMING_KEYS or value in self._kept:
            return value
        if value in self._gone and key in _TEXT_KEYS:
            return "{}" if key == "arguments" else DELETED
        for quotation, replacement in self._quotations:
            value = value.replace(quotation, replacement)
        return value


def _packed_rows(tx: Transaction, run: Run) -> list[str]:
    """Every row that may refer to a text of the run."""
    sql = f"SELECT messages {_OF_SESSION} AND version > ? AND run = ?"
    rows = list(tx.rows(sql, run.scope, run.session, run.session_version, run.number))
    for table, column in _PACKED.items():
        rows += tx.rows(f"SELECT {column} FROM {table} WHERE run = ?", run.number)
    return [data for (data,) in rows]
