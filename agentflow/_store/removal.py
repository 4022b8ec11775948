"""Deleting runs, sessions and scopes. What a scope has spent today stays for as long as the scope does."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from .._executors.workspaces import remove_scope_folder
from .._values.errors import RunBusy
from .._values.records import Place
from .._values.secrets import scrub
from . import claims, code_folders, copies, requests, runs, schema, snapshots, texts
from .codec import dumps, loads
from .quotes import Gone
from .reports import Filter
from .runs import Run
from .transaction import Row, Transaction, marks


def delete(tx: Transaction, *found: Run) -> None:
    for run in found:
        if runs.is_owned(tx, run) or (run.engine != runs.LOCAL and run.state not in runs.ENDED):
            raise RunBusy(f"Run {run.run_id!r} is running. Cancel it before you delete it.")
    by_session: dict[tuple[str, str], Gone | None] = {}
    for run in found:
        copies.finish(tx, run.scope, run.session)
        if run.session is None:
            code_folders.give_up(tx, run.scope, f"run {run.run_id}")
        else:
            where = (run.scope, run.session)
            by_session[where] = copies.erase_turns(tx, run, by_session.get(where))
    _delete_rows(tx, list(found))
    for where, gone in by_session.items():
        if not tx.row("SELECT 1 FROM runs WHERE scope = ? AND session = ? LIMIT 1", *where):
            delete_session(tx, *where)
        elif gone is not None:
            copies.erase(tx, *where, gone)


def _delete_rows(tx: Transaction, found: list[Run]) -> None:
    for run in found:
        claims.evict_all(tx, run)
        tx.moved[run.number] = 2**63  # its followers wake, and find it gone
    for table in schema.RUN_TABLES:
        tx.execute_among(f"DELETE FROM {table} WHERE run IN ({{}})", [run.number for run in found])
    for run in found:
        texts.release(tx, run.holder)
        texts.release(tx, requests.holder_in_session(run.scope, run.number))
    tx.has_erased = True


def _delete_all(tx: Transaction, where: str, *values: str) -> int:
    """Delete all of these runs, or none if one is at work."""
    found = runs.select(tx, lambda: tx.rows(f"SELECT {runs.COLUMNS} FROM runs r WHERE {where}", *values))
    owned, living = runs.owned_sql(tx)
    at_work = f"({owned} OR (r.engine <> ? AND r.state = 'running'))"
    if run_id := tx.value(f"SELECT run_id FROM runs r WHERE {where} AND {at_work}", *values, *living, runs.LOCAL):
        raise RunBusy(f"Run {run_id!r} is running, so nothing was deleted. Cancel it, or wait for its end.")
    _delete_rows(tx, found)
    return len(found)


def delete_session(tx: Transaction, scope: str, session: str) -> int:
    """Returns how many runs it had."""
    tx.lock(runs.session_lock(scope, session))
    count = _delete_all(tx, "r.scope = ? AND r.session = ?", scope, session)
    tx.execute("DELETE FROM sessions WHERE scope = ? AND session = ?", scope, session)
    texts.release(tx, texts.of_session(scope, session))
    snapshots.delete(tx, scope, session)
    texts.release(tx, copies.unfinished_of(scope, session))
    code_folders.give_up(tx, scope, f"session {session}")
    return count


def delete_scope(tx: Transaction, scope: str) -> int:
    """Returns how many runs it had. Its `places` stay until they have been cleared."""
    tx.lock_store()
    count = _delete_all(tx, "r.scope = ?", scope)
    for (name,) in tx.rows("SELECT DISTINCT name FROM holders WHERE scope = ?", scope):
        texts.release(tx, texts.Holder(scope, name))
    code_folders.give_up(tx, scope)
    for table in schema.SCOPE_TABLES:
        if table not in ("texts", "places"):
            tx.execute(f"DELETE FROM {table} WHERE scope = ?", scope)
    return count


def places_of(tx: Transaction, scope: str) -> dict[Place, list[str]]:
    """Each with its keys."""
    places = defaultdict(list)
    for kind, address, key in tx.rows("SELECT kind, address, key FROM places WHERE scope = ?", scope):
        places[Place(kind, loads(address))].append(loads(key))
    return places


def clear(scope: str, places: dict[Place, list[str]]) -> dict[Place, str]:
    """Remove the scope's data from caches and folders. Returns the places where that failed, each with the reason."""
    from .._cache.backends import forget

    failures = {}
    for place, keys in places.items():
        try:
            if place.kind == "folder":
                remove_scope_folder(Path(place.address), scope)
            else:
                forget(place, keys)
        except Exception as error:
            failures[place] = f"the {place.kind} {place.address} ({type(error).__name__}: {scrub(str(error))})"
    return failures


def forget_places(tx: Transaction, scope: str, places: list[Place]) -> None:
    for place in places:
        sql = "DELETE FROM places WHERE scope = ? AND kind = ? AND address = ?"
        tx.execute(sql, scope, place.kind, dumps(place.address))


def prune(tx: Transaction, where: Filter, age: float, statuses: list[str], limit: int) -> int:
    """Delete some of the runs that have been still for so many seconds. Returns how many."""

    def still_runs() -> list[Row]:
        (shown, values), (owned, living) = runs.status_sql(tx), runs.owned_sql(tx)
        return tx.rows(
            f"SELECT {runs.COLUMNS} FROM runs r JOIN progress p ON p.run = r.run WHERE {where} AND p.updated_at <= ? "
            f"AND NOT {owned} AND (r.engine = ? OR r.state <> 'waiting') AND {shown} IN ({marks(statuses)}) "
            "ORDER BY r.run LIMIT ?",
            *where.values,
            tx.now - age,
            *living,
            runs.LOCAL,
            *values,
            *statuses,
            limit,
        )

    found = runs.select(tx, still_runs)
    if found:
        delete(tx, *found)
    return len(found)
