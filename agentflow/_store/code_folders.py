"""The default folder of a run's code, or of its session's. The store has its name, and the files are on disk."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from .._concurrency import bridge
from .._executors.workspaces import remove_folder
from .database import Database, Location
from .runs import Run
from .transaction import Transaction

_GIVEN_UP = "given up "
"""Starts the owner of a folder that is to be removed. Its row is in no scope, since that may be erased."""


def path_of(location: Location, name: str) -> Path:
    """Not among temporary files, which a restart of the machine would lose."""
    root = os.environ.get("AGENTFLOW_CODE_DIR")
    if not root:
        root = "~/.agentflow/code" if location.is_server else f"{location.address}-code"
    return Path(root).expanduser().resolve() / uuid.UUID(name).hex


def find_or_add(tx: Transaction, run: Run, holder: str | None) -> tuple[str, str | None]:
    """The folder's name, and the first `holder` that was given for it.

    The name is random, so that a later run with this id never gets files that a deleted one left on some machine.
    """
    key = (run.scope, _owner(run))
    tx.insert("code_folders", [(*key, uuid.uuid4().hex, None)], "ON CONFLICT DO NOTHING")
    if holder is not None:
        tx.execute("UPDATE code_folders SET holder = ? WHERE scope = ? AND owner = ? AND holder IS NULL", holder, *key)
    [(name, holder)] = tx.rows("SELECT name, holder FROM code_folders WHERE scope = ? AND owner = ?", *key)
    return name, holder


def give_up(tx: Transaction, scope: str, owner: str | None = None) -> None:
    """Mark an owner's folder, or all of the scope's, for removal. Its name stays until then, in case of a crash."""
    sql = "SELECT owner, name FROM code_folders WHERE scope = ?"
    found = tx.rows(sql, scope) if owner is None else tx.rows(f"{sql} AND owner = ?", scope, owner)
    for known, name in found:
        tx.execute("DELETE FROM code_folders WHERE scope = ? AND owner = ?", scope, known)
        tx.insert("code_folders", [("", _GIVEN_UP + name, name, None)], "ON CONFLICT DO NOTHING")


async def remove_given_up(database: Database) -> None:
    sql = "SELECT name FROM code_folders WHERE scope = '' AND owner LIKE ?"
    names = [name for (name,) in await database.read(lambda tx: tx.rows(sql, f"{_GIVEN_UP}%"))]
    for name in names:
        await bridge.in_thread(remove_folder, path_of(database.location, name))
    if names:
        sql = "DELETE FROM code_folders WHERE scope = '' AND name IN ({})"
        await database.write(lambda tx: tx.execute_among(sql, names))


def _owner(run: Run) -> str:
    return f"run {run.run_id}" if run.session is None else f"session {run.session}"
