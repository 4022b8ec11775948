"""The viewer's reads of a run. Those that are polled give only what came after a `seq`, so a large run is cheap."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import asdict, fields

from .._state.flow_calls import calls_in
from .._store import RunSummary, Store, StoredRequest, chats, reports, requests, runs, sessions, texts
from .._store.codec import chat_key, is_name, loads
from .._store.questions import columns_of
from .._store.rows import count as count_rows
from .._store.transaction import Transaction
from .._values.errors import RunNotFound
from .._values.files import File
from .._values.records import FLOW_ID
from .._values.results import ChatId
from . import captions, shapes
from .shapes import Shape

MARKS_A_PAGE = 5000
ENTRIES_A_PAGE = 200
UNATTENDED_SECONDS = 10.0
"""A run on workers has no owner for a moment between two chats. After this long, it waits for a worker."""

_NO_CHAT = chat_key(None)


def shown(tx: Transaction, summaries: Sequence[RunSummary]) -> list[Shape]:
    """The store calls a run `running` as soon as it could run. The page says so only once a process has it."""
    sql = (
        "SELECT run, CASE WHEN cancelling = 1 THEN 'cancelling' ELSE 'queued' END FROM runs "
        "WHERE (cancelling = 1 OR state = 'queued' OR (state = 'waiting' AND wake_at <= ?)) AND run IN ({})"
    )
    numbers = [run.cursor for run in summaries if run.status != "crashed"]
    statuses: dict[int, str] = dict(tx.rows_among(sql, numbers, tx.now))
    silent = [
        run.cursor for run in summaries if run.status == "running" and run.updated_at <= tx.now - UNATTENDED_SECONDS
    ]
    if silent:
        owned, living = runs.owned_sql(tx)
        sql = f"SELECT run, 'queued' FROM runs r WHERE NOT {owned} AND run IN ({{}})"
        statuses = dict(tx.rows_among(sql, silent, *living)) | statuses
    return [asdict(run) | {"status": statuses.get(run.cursor, run.status)} for run in summaries]


def listed(tx: Transaction, summaries: Sequence[RunSummary]) -> list[Shape]:
    found = captions.of_runs(tx, [run.cursor for run in summaries])
    return [run | {"caption": found.get(run["cursor"], "")} for run in shown(tx, summaries)]


async def progress(
    store: Store, run_id: str, scope: str | None, after: int, *, whole_ledger: bool, whole_plan: bool
) -> Shape:
    """What the graph and the timeline need: who ran when and paid what, and only the first words that were said."""

    def read(tx: Transaction) -> Shape:
        run = runs.get(tx, run_id, scope)
        summary = reports.summary(tx, run)
        rows = tx.rows(
            "SELECT seq, chat, type, data FROM events WHERE run = ? AND seq > ? AND seq <= ? AND type <> 'message' "
            "ORDER BY seq LIMIT ?",
            *(run.number, after, summary.last_seq, MARKS_A_PAGE),
        )
        more = len(rows) == MARKS_A_PAGE
        # A run may resume with another queue. A page that has more to read asks for the plan with the rest.
        has_changed = after == 0 or any(kind in ("run_resumed", "graph_changed") for _, _, kind, _ in rows)
        needs_plan = not more and (has_changed or whole_plan)
        has_stopped = summary.status not in ("running", "waiting", "done")
        last = rows[-1][0] if more else summary.last_seq
        return {
            "summary": shown(tx, [summary])[0],
            "now": tx.now,
            "plan": _plan(tx, run) if needs_plan else None,
            "marks": [
                shapes.mark(None if chat == _NO_CHAT else chat, kind, loads(data))
                for _, chat, kind, data in texts.unpacked(tx, rows)
            ],
            "captions": captions.of_chats(tx, run, after, last),
            "failed_rows": count_rows(tx, run)["failed"] if has_stopped and rows else None,
            "paid": [] if more else _paid(tx, run, None if whole_ledger else {chat for _, chat, _, _ in rows}),
            "open_questions": _open_questions(tx, run),
            "in_doubt": [shapes.doubt(call) for call in reports.in_doubt(tx, run)] if has_stopped else [],
            "budget": (has_stopped and runs.options_of(tx, run).get("budget")) or {},
            "spent": _spent(tx, run) if has_stopped else None,
            "after": last,
            "more": more,
        }

    return await store._read(read)


def _plan(tx: Transaction, run: runs.Run) -> Shape:
    spec = runs.spec_of(tx, run)
    return shapes.plan(spec, list(runs.graph_of(tx, run, spec).values()))


def _spent(tx: Transaction, run: runs.Run) -> Shape:
    """As a budget counts it, with the attempts that failed or were cut off."""
    sql = "SELECT usd + lost_usd, tokens + lost_tokens, calls + lost_calls FROM progress WHERE run = ?"
    return dict(zip(("usd", "tokens", "calls"), tx.rows(sql, run.number)[0], strict=True))


def _paid(tx: Transaction, run: runs.Run, among: Collection[str] | None) -> list[tuple[str, Shape]]:
    """Each chat's totals in the ledger, which also has the calls whose replies were refused."""
    if among is not None and not among:
        return []
    rows = tx.rows(
        "SELECT chat, count(*), sum(prompt_tokens + completion_tokens), sum(usd), sum(unpriced) FROM charges "
        "WHERE run = ? AND kind = 'paid' GROUP BY chat",
        run.number,
    )
    return [
        (chat, {"calls": calls, "tokens": int(tokens), "usd": usd, "unpriced": int(unpriced)})
        for chat, calls, tokens, usd, unpriced in rows
        if among is None or chat in among
    ]


def _open_questions(tx: Transaction, run: runs.Run) -> list[tuple[str, str]]:
    """Each one's id and chat."""
    if run.state in runs.ENDED:
        return []
    sql = "SELECT id, chat FROM questions WHERE run = ? AND state = 'open' AND (expires_at IS NULL OR expires_at > ?)"
    return [(question_id, chat) for question_id, chat in tx.rows(sql, run.number, tx.now)]


async def fate(store: Store, run_id: str, scope: str | None, question_id: str) -> Shape:
    """Whether a question is still open, and if not, why."""

    def read(tx: Transaction) -> Shape:
        run = runs.get(tx, run_id, scope)
        state, answer, expires_at = columns_of(tx, run, question_id, "state, answer, expires_at")
        if state == "closed":
            return shapes.fate(loads(answer))
        if run.state == "cancelled" or run.cancelling:
            return {"state": "cancelled"}
        if expires_at is not None and expires_at <= tx.now:
            return shapes.fate(None)
        return {"state": "ended" if state == "withdrawn" or run.state in runs.ENDED else "open"}

    return await store._read(read)


async def transcript(store: Store, run_id: str, scope: str | None, chat: str, after: int) -> Shape:
    """All that happened in one chat, which is named by its key."""
    chat_id = _chat_id(chat)

    def read(tx: Transaction) -> Shape:
        run = runs.get(tx, run_id, scope)
        last_seq = runs.last_seq(tx, run.number)
        rows = tx.rows(
            "SELECT seq, type, data FROM events WHERE run = ? AND seq > ? AND seq <= ? AND chat = ? "
            "ORDER BY seq LIMIT ?",
            *(run.number, after, last_seq, chat, ENTRIES_A_PAGE + 1),
        )
        more, rows = len(rows) > ENTRIES_A_PAGE, rows[:ENTRIES_A_PAGE]
        entries = [shapes.entry(kind, loads(data)) | {"seq": seq} for seq, kind, data in texts.unpacked(tx, rows)]
        page: Shape = {"entries": entries, "after": rows[-1][0] if more else last_seq, "more": more}
        if chat_id == FLOW_ID:
            value = _result(tx, run, chat).get("output")
            page["flow"] = {"steps": _steps(tx, run), "value": None if value is None else shapes.field("", value)}
        # Only the latest result is kept, so only an ending that nothing follows can have it.
        elif entries and not more and entries[-1].get("status") == "done":
            entries[-1] |= shapes.outcome(_result(tx, run, chat))
        return page

    return await store._read(read)


def _result(tx: Transaction, run: runs.Run, chat: str) -> Shape:
    found = texts.select(tx, "SELECT data FROM results WHERE run = ? AND chat = ?", run.number, chat)
    return next((loads(data) for (data,) in found), {})


def _steps(tx: Transaction, run: runs.Run) -> list[Shape]:
    """The values of a flow's steps, in the order in which it asked for them. They send no events."""
    sql = "SELECT key, state, data FROM effects WHERE run = ? AND chat = ? AND state = 'done'"
    effects = [chats.effect_from(FLOW_ID, *row) for row in texts.select(tx, sql, run.number, chat_key(FLOW_ID))]
    asked = {str(call.id): call.asked for call in calls_in(effects).values()}
    steps = [effect for effect in effects if effect.kind == "step"]
    steps.sort(key=lambda step: asked.get(step.lane.rpartition("/")[2], 0))
    return [shapes.field(step.name, step.value) for step in steps]


async def calls(store: Store, run_id: str, scope: str | None, chat: str) -> Shape:
    """A chat's requests to models, without their bodies."""
    chat_id = _chat_id(chat)
    names = [field.name for field in fields(StoredRequest) if field.repr]

    def read(tx: Transaction) -> Shape:
        run = runs.get(tx, run_id, scope)
        listed = [
            {name: getattr(call, name) for name in names} | {"reply": call.reply and shapes.message(call.reply)}
            for call in requests.read(tx, run, chat_id)
        ]
        return {"calls": listed, "after": runs.last_seq(tx, run.number)}

    return await store._read(read)


async def request_body(store: Store, run_id: str, scope: str | None, chat: str, request_id: str) -> Shape:
    for call in await store.requests(run_id, chat_id=_chat_id(chat), scope=scope):
        if call.id == request_id:
            return call.body
    raise RunNotFound(f"There is no request {request_id!r:.80}.")


async def file(store: Store, run_id: str, scope: str | None, seq: int, number: int) -> File:
    """One of the files of the message with this `seq`, which holds its data."""

    def read(tx: Transaction) -> list[File]:
        sql = "SELECT data FROM events WHERE run = ? AND seq = ? AND type = 'message'"
        found = texts.select(tx, sql, runs.get(tx, run_id, scope).number, seq)
        return next((shapes.files_of(loads(data)["message"]) for (data,) in found), [])

    return _stored_file(await store._read(read), number)


async def session_file(store: Store, run_id: str, scope: str | None, said: int, number: int) -> File:
    """One of the files of a message that the run added to its session. `said` counts those messages."""

    def read(tx: Transaction) -> list[File]:
        run = runs.get(tx, run_id, scope)
        turns = sessions.said_by_turn(tx, run.scope, run.session or "")
        messages = [message for its_run, _, messages in turns if its_run == run.number for message in messages]
        return shapes.files_of(messages[said]) if said < len(messages) else []

    return _stored_file(await store._read(read), number)


def _stored_file(files: list[File], number: int) -> File:
    if number >= len(files) or not files[number].url.startswith("data:"):
        raise RunNotFound("There is no such file.")
    return files[number]


def _chat_id(key: str) -> ChatId:
    try:
        chat_id = loads(key)
    except (ValueError, RecursionError):
        chat_id = None
    if not is_name(key) or not isinstance(chat_id, str | int):
        raise RunNotFound(f"There is no chat {key!r:.80}.")
    return chat_id
