"""A run's own rows: its spec, its state and its events."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple, cast

from .._values.errors import ConfigError, RunNotFound
from .._values.events import AddedChat, BaseEvent, ChatEnded, Event, GraphChanged, RunEnded, RunStarted
from .._values.records import PlannedChat, RunSpec
from .._values.results import ChatId, RunStatus
from . import owners, texts
from .codec import chat_key, dumps, event_data, event_from, is_name, loads, plain
from .transaction import Row, Transaction, marks

LOCAL = "local"
ENDED = ("done", "failed", "cancelled", "over_budget")
THE_END = 2**62
"""A `seq` that counts as passed when a run ends or is deleted, for a follower that no other event need wake."""
OVERRIDES = "overrides"
"""Among a flow's run's options, those that it was given for itself. The rest follow whichever runtime has it."""
TAKEOVERS = "takeovers"
INTERRUPTED = "interrupted"
"""The stop reason of a chat that nobody was at work on when its run ended."""
_PLANS_KEPT = 8


class Run(NamedTuple):
    number: int
    scope: str
    """Empty for none."""
    run_id: str
    flow: str | None
    session: str | None
    session_version: int
    engine: str
    state: str
    """As stored: `queued` is among these and `crashed` is not."""
    error: str | None
    cancelling: int
    wake_at: float | None
    """When a waiting run can go on: 0 once it has an answer."""

    @property
    def holder(self) -> texts.Holder:
        return texts.of_run(self.scope, self.number)

    @property
    def locks(self) -> list[str]:
        """What its writers lock. The runs of one session share its rows, so they take turns."""
        own = _lock_of(self.scope, self.run_id)
        return [own] if self.session is None else [own, session_lock(self.scope, self.session)]


def session_lock(scope: str, session: str) -> str:
    return f"session {scope}\0{session}"


def _lock_of(scope: str, run_id: str) -> str:
    return f"run {scope}\0{run_id}"


COLUMNS = ", ".join(f"r.{name}" for name in ("run", *Run._fields[1:]))


def find(tx: Transaction, run_id: str, scope: str | None) -> Run | None:
    if not is_name(run_id) or not (scope is None or is_name(scope)):
        return None
    tx.lock(_lock_of(scope or "", run_id))  # By its name, so that two who find none do not both create it.
    row = tx.row(f"SELECT {COLUMNS} FROM runs r WHERE scope = ? AND run_id = ?", scope or "", run_id)
    if row is None:
        return None
    run = Run(*row)
    tx.lock(*run.locks)
    return run


def select(tx: Transaction, query: Callable[[], list[Row]]) -> list[Run]:
    """The runs whose `COLUMNS` the query gives, as it gives them once they are locked."""
    while True:
        found = [Run(*row) for row in query()]
        if not tx.lock(*(name for run in found for name in run.locks)):
            return found


def get(tx: Transaction, run_id: str, scope: str | None) -> Run:
    run = find(tx, run_id, scope)
    if run is None:
        raise RunNotFound(f"There is no run {run_id!r:.300}" + ("." if scope is None else f" in scope {scope!r:.300}."))
    return run


def create(tx: Transaction, spec: RunSpec, state: str, engine: str = LOCAL) -> Run:
    for label in ("run_id", "scope", "session", "flow"):
        if (name := getattr(spec, label)) is not None and not is_name(name):
            raise ConfigError(f"`{label}` must be printable text, not {name!r:.80}.")
    scope = spec.scope or ""
    if spec.session is not None:
        tx.lock(session_lock(scope, spec.session))  # First, since its turns run in the order of their numbers.
    run = Run(tx.new_run_number(), scope, spec.run_id, spec.flow, spec.session, 0, engine, state, None, 0, None)
    tx.lock(*run.locks)
    run = run._replace(session_version=session_version(tx, scope, spec.session))
    tx.insert("runs", [(*run, len(spec.chats), tx.now)])
    tx.insert("progress", [(run.number, 0, tx.now, 0.0, 0, 0, 0.0, 0, 0)])
    _write_spec(tx, run, spec)
    return run


def is_session_busy(tx: Transaction, spec: RunSpec) -> bool:
    """Whether a run of its session has not ended."""
    if spec.session is None:
        return False
    tx.lock(session_lock(spec.scope or "", spec.session))
    sql = "SELECT 1 FROM runs WHERE scope = ? AND session = ? AND state IN ('queued', 'running', 'waiting') LIMIT 1"
    return tx.row(sql, spec.scope or "", spec.session) is not None


def session_version(tx: Transaction, scope: str, session: str | None) -> int:
    sql = "SELECT max(version) FROM sessions WHERE scope = ? AND session = ?"
    return (session and tx.value(sql, scope, session)) or 0


def pin_session(tx: Transaction, run: Run) -> Run:
    """A queued run continues its session as it is when the run starts."""
    version = session_version(tx, run.scope, run.session)
    if version != run.session_version:
        tx.execute("UPDATE runs SET session_version = ? WHERE run = ?", version, run.number)
    return run._replace(session_version=version)


def restart(tx: Transaction, run: Run, spec: RunSpec, engine: str) -> None:
    """Its flow, session, overrides and takeovers stay as they were."""
    kept = {name: value for name, value in options_of(tx, run).items() if name in (OVERRIDES, TAKEOVERS)}
    spec = replace(spec, options=spec.options | kept)
    sql = "UPDATE runs SET state = 'running', engine = ?, error = NULL, wake_at = NULL, chats = ? WHERE run = ?"
    tx.execute(sql, engine, len(spec.chats) + len(added_chats(tx, run)), run.number)
    _write_spec(tx, run, spec)


def _write_spec(tx: Transaction, run: Run, spec: RunSpec) -> None:
    plan = dumps([(chat.chat_id, chat.prerequisites, chat.sender, chat.recipient) for chat in spec.chats])
    digest = hashlib.blake2b(plan.encode(), digest_size=16).hexdigest()
    rest: dict[str, Any] = {"mode": spec.mode, "source": spec.source}
    if spec.function is not None:
        rest["function"] = spec.function
    rest |= {"inputs": spec.inputs, "options": spec.options}  # Last, since a list of runs reads only the beginning.
    update = "spec = excluded.spec, plan_digest = excluded.plan_digest, plan = excluded.plan"
    row = (run.number, texts.put(tx, run.holder, dumps(rest)), digest, plan)
    tx.insert("specs", [row], f"ON CONFLICT (run) DO UPDATE SET {update}")


def _read_spec(tx: Transaction, run: Run) -> tuple[str, dict[str, Any]]:
    """The digest of the plan, and the rest of the spec."""
    [(digest, rest)] = texts.select(tx, "SELECT plan_digest, spec FROM specs WHERE run = ?", run.number)
    return digest, loads(rest)


def options_of(tx: Transaction, run: Run) -> dict[str, Any]:
    return dict(_read_spec(tx, run)[1]["options"])


def set_options(tx: Transaction, run: Run, options: dict[str, Any]) -> None:
    _, spec = _read_spec(tx, run)
    spec["options"] = options
    tx.execute("UPDATE specs SET spec = ? WHERE run = ?", texts.put(tx, run.holder, dumps(spec)), run.number)


_plans: dict[str, tuple[PlannedChat, ...]] = {}
"""By digest. A worker claims each chat of a run in turn, and must not read the whole plan each time."""


def spec_of(tx: Transaction, run: Run) -> RunSpec:
    digest, rest = _read_spec(tx, run)
    chats = _plans.get(digest)
    if chats is None:
        plan = loads(tx.value("SELECT plan FROM specs WHERE run = ?", run.number))
        chats = tuple(PlannedChat(chat_id, tuple(before), *names) for chat_id, before, *names in plan)
        if len(_plans) >= _PLANS_KEPT:
            _plans.clear()
        _plans[digest] = chats
    return RunSpec(run.run_id, run.scope or None, chats=list(chats), session=run.session, flow=run.flow, **rest)


def added_chats(tx: Transaction, run: Run) -> dict[ChatId, AddedChat]:
    """The chats that were made while the run was at work, in that order."""
    added: dict[ChatId, AddedChat] = {}
    for change in graph_changes(tx, run):
        for chat_id in change.removed:
            added.pop(chat_id, None)
        added.update((chat.chat_id, chat) for chat in change.added)
    return added


def graph_changes(tx: Transaction, run: Run, after: int = 0) -> Iterator[GraphChanged]:
    sql = "SELECT seq, chat, type, data FROM events WHERE run = ? AND seq > ? AND type = 'graph_changed' ORDER BY seq"
    for row in texts.select(tx, sql, run.number, after):
        yield cast(GraphChanged, event_from(run.run_id, *row))


def graph_of(tx: Transaction, run: Run, spec: RunSpec) -> dict[ChatId, AddedChat]:
    """Every chat of the run by its id: those that were planned, each followed by its items, and a flow's."""
    items: dict[ChatId | None, list[AddedChat]] = defaultdict(list)
    for added in added_chats(tx, run).values():
        items[added.item_of].append(added)
    planned = [AddedChat.model_construct(**asdict(chat), item_of=None) for chat in spec.chats]
    graph = {chat.chat_id: chat for entry in planned + items[None] for chat in (entry, *items[entry.chat_id])}
    # A flow's chat follows only earlier ones. A rerun may have made one of those anew, which could close a cycle.
    known = set() if spec.mode == "flow" else set(graph)
    for chat in graph.values():
        needed = chat.prerequisites if chat.item_of is None else graph[chat.item_of].prerequisites
        chat.prerequisites = [earlier for earlier in needed if earlier in known]
        known.add(chat.chat_id)
    return graph


def owned_sql(tx: Transaction) -> tuple[str, list[str]]:
    """SQL, with its values, for whether a living owner holds the run `r` or a chat of it."""
    living = owners.living(tx) or [""]
    return f"EXISTS (SELECT 1 FROM claims c WHERE c.run = r.run AND c.owner IN ({marks(living)}))", living


def behind_sql(tx: Transaction) -> tuple[str, list[str]]:
    """SQL, with its values, for whether the run `r` has not begun and an earlier run of its session has not ended.

    A direct call that crashed holds nobody up, since no runtime will take it over.
    """
    living = owners.living(tx) or [""]
    return (
        "(r.session IS NOT NULL AND EXISTS (SELECT 1 FROM runs e WHERE e.scope = r.scope AND e.session = r.session "
        "AND e.state IN ('queued', 'running', 'waiting') AND e.run < r.run AND (e.flow IS NOT NULL OR "
        f"EXISTS (SELECT 1 FROM claims h WHERE h.run = e.run AND h.owner IN ({marks(living)})))) "
        "AND EXISTS (SELECT 1 FROM progress g WHERE g.run = r.run AND g.last_seq = 0))"
    ), living


def is_behind(tx: Transaction, run: Run) -> bool:
    if run.session is None:
        return False
    sql, values = behind_sql(tx)
    return bool(tx.value(f"SELECT {sql} FROM runs r WHERE r.run = ?", *values, run.number))


def status_sql(tx: Transaction) -> tuple[str, list[str]]:
    """SQL, with its values, for the status that users see of the run `r`."""
    owned, values = owned_sql(tx)
    return (
        "CASE WHEN r.state = 'queued' OR (r.state = 'waiting' AND r.wake_at = 0) THEN 'running' "
        f"WHEN r.state = 'running' AND r.engine = '{LOCAL}' AND NOT {owned} THEN 'crashed' ELSE r.state END"
    ), values


def status_of(tx: Transaction, run: Run) -> RunStatus:
    sql, values = status_sql(tx)
    status: RunStatus = tx.value(f"SELECT {sql} FROM runs r WHERE r.run = ?", *values, run.number)
    return status


def is_owned(tx: Transaction, run: Run) -> bool:
    sql, values = owned_sql(tx)
    return bool(tx.value(f"SELECT {sql} FROM runs r WHERE r.run = ?", *values, run.number))


def end(tx: Transaction, run: Run, status: RunStatus, error: str | None = None) -> None:
    sql = "UPDATE runs SET state = ?, error = ?, cancelling = 0, wake_at = NULL WHERE run = ?"
    tx.execute(sql, status, error and plain(error), run.number)
    if not last_seq(tx, run.number):  # it was still queued
        append(tx, run, RunStarted(chats=tx.value("SELECT chats FROM runs WHERE run = ?", run.number)))
    for chat in () if status == "done" else open_chats(tx, run):  # they were parked, or their owner died
        sql = "SELECT sum(prompt_tokens + completion_tokens), sum(usd), sum(unpriced) FROM charges"
        tokens, usd, unpriced = tx.rows(f"{sql} WHERE run = ? AND chat = ? AND kind = 'paid'", run.number, chat)[0]
        ended = ChatEnded(chat_id=loads(chat), status="cancelled", tokens=int(tokens or 0), usd=usd or 0.0)
        ended.unpriced_calls, ended.stop_reason = int(unpriced or 0), INTERRUPTED
        append(tx, run, ended)
    append(tx, run, RunEnded(status=status, error=error))
    tx.moved[run.number] = THE_END + 1


def open_chats(tx: Transaction, run: Run) -> dict[str, int]:
    """Those that have started and not ended, each with the `seq` of its latest start."""
    sql = (
        "SELECT chat, max(seq) FROM events WHERE run = ? AND type IN ('chat_started', 'chat_ended') GROUP BY chat "
        "HAVING max(seq) = max(CASE WHEN type = 'chat_started' THEN seq END) ORDER BY 2"
    )
    return dict(tx.rows(sql, run.number))


def last_seq(tx: Transaction, number: int) -> int:
    return int(tx.value("SELECT last_seq FROM progress WHERE run = ?", number))


def append(tx: Transaction, run: Run, event: BaseEvent) -> int:
    tx.moved[run.number] = seq = last_seq(tx, run.number) + 1
    data = texts.put(tx, run.holder, event_data(event))
    tx.insert("events", [(run.number, seq, chat_key(event.chat_id), event.type, data)])
    tx.execute("UPDATE progress SET last_seq = ?, updated_at = ? WHERE run = ?", seq, tx.now, run.number)
    return seq


def events_after(tx: Transaction, run: Run, after: int, limit: int = 2**62) -> list[Event]:
    sql = "SELECT seq, chat, type, data FROM events WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?"
    return [event_from(run.run_id, *row) for row in texts.select(tx, sql, run.number, min(after, 2**62), limit)]
