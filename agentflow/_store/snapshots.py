"""A whole session as of one version, so that a turn reads only that and the few rows after it.

Every agent of a chat keeps its own transcript of the same words. A snapshot has each text once, and each of the few
forms that a message takes around its text. A transcript is then two lists of numbers, which are quick to parse.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .._values.records import Histories
from . import texts
from .codec import dumps, dumps_plain, loads_long
from .transaction import Transaction

_NO_TEXT = -1


@dataclass(slots=True)
class Snapshot:
    version: int = 0
    texts: list[str] = field(default_factory=list)
    forms: list[Any] = field(default_factory=list)
    """Messages with None in place of their text. One that has no text is here whole."""
    transcripts: dict[tuple[str, str], tuple[list[int], list[int]]] = field(default_factory=dict)
    """The positions of each message's form and text."""

    def histories(self) -> Histories:
        """The messages are for reading only, since transcripts share them."""
        forms, said = self.forms, self.texts
        return {
            pair: [
                forms[form] if text == _NO_TEXT else {**forms[form], "content": said[text]}
                for form, text in zip(*columns, strict=True)
            ]
            for pair, columns in self.transcripts.items()
        }

    def extend(self, added: Histories, version: int) -> None:
        new_forms: dict[str, int] = {}
        new_texts: dict[str, int] = {}
        for pair, messages in added.items():
            of_forms, of_texts = self.transcripts.setdefault(pair, ([], []))
            for message in messages:
                form, text = message, message and message.get("content")
                if isinstance(text, str):
                    form = message | {"content": None}
                    of_texts.append(_position(text, text, new_texts, self.texts))
                else:
                    of_texts.append(_NO_TEXT)
                of_forms.append(_position(form, dumps(form), new_forms, self.forms))
        self.version = version


def _position(value: Any, key: str, known: dict[str, int], values: list[Any]) -> int:
    if key not in known:
        known[key] = len(values)
        values.append(value)
    return known[key]


def read(tx: Transaction, scope: str, session: str, latest: int) -> Snapshot:
    """An empty one, unless there is one of at most the `latest` version."""
    sql = "SELECT version, data FROM snapshots WHERE scope = ? AND session = ? AND version <= ?"
    version, data = next(texts.select(tx, sql, scope, session, latest), (0, ""))
    if not data.startswith("{"):  # One of another layout is of no use, and the session's rows hold all that it does.
        return Snapshot()
    parts = loads_long(data)
    transcripts = {(holder, peer): (forms, said) for (holder, peer), (forms, said) in parts["transcripts"]}
    return Snapshot(version, parts["texts"], parts["forms"], transcripts)


def write(tx: Transaction, scope: str, session: str, snapshot: Snapshot) -> None:
    data = {"texts": snapshot.texts, "forms": snapshot.forms, "transcripts": list(snapshot.transcripts.items())}
    packer = texts.Packer(texts.of_snapshot(scope, session), set())
    row = (scope, session, snapshot.version, packer.pack_files(dumps_plain(data)))
    texts.release(tx, packer.holder)
    texts.save(tx, [packer])
    update = "ON CONFLICT (scope, session) DO UPDATE SET version = excluded.version, data = excluded.data"
    tx.insert("snapshots", [row], update)


def delete(tx: Transaction, scope: str, session: str) -> None:
    tx.execute("DELETE FROM snapshots WHERE scope = ? AND session = ?", scope, session)
    texts.release(tx, texts.of_snapshot(scope, session))
