"""Questions, their answers, and the runs that wait for them. A question's text is in its event."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from .._values.errors import AlreadyAnswered, RunNotFound
from .._values.events import Question, QuestionAnswered, QuestionAsked, RunWaiting
from .._values.records import Answer
from . import chats, runs, texts
from .codec import chat_key, dumps, is_name, loads
from .runs import Run
from .transaction import Row, Transaction
from .views import OpenQuestion

_OPEN = "q.state = 'open' AND (q.expires_at IS NULL OR q.expires_at > ?)"


def ask(tx: Transaction, run: Run, question: Question) -> Answer | None:
    where = (run.number, question.id)
    row = tx.row("SELECT state, answer, expires_at FROM questions WHERE run = ? AND id = ?", *where)
    if row is None:
        seq = runs.append(tx, run, QuestionAsked(chat_id=question.chat_id, question=question))
        tx.insert("questions", [(*where, chat_key(question.chat_id), seq, "open", None, tx.now, question.expires_at)])
        return None
    state, text, expires_at = row
    if state == "closed":
        return Answer(loads(text))
    if expires_at is not None and expires_at <= tx.now:
        _close(tx, run, question.id, chat_key(question.chat_id), None)
        return Answer(None)
    if state == "withdrawn":
        tx.execute("UPDATE questions SET state = 'open' WHERE run = ? AND id = ?", *where)
    return None


def answer(tx: Transaction, run: Run, question_id: str, text: str) -> None:
    state, earlier, chat, expires_at = columns_of(tx, run, question_id, "state, answer, chat, expires_at")
    if state == "closed" and loads(earlier) is not None:
        raise AlreadyAnswered(f"Question {question_id!r} already has its answer.")
    if state == "closed" or (expires_at is not None and expires_at <= tx.now):
        raise AlreadyAnswered(f"Question {question_id!r} has expired.")
    if state == "withdrawn" or run.state in runs.ENDED:
        raise AlreadyAnswered(f"Question {question_id!r} is no longer open, because its chat has ended.")
    _close(tx, run, question_id, chat, text)
    if run.state == "waiting" or run.engine != runs.LOCAL:
        tx.execute("UPDATE runs SET wake_at = 0 WHERE run = ?", run.number)


def _close(tx: Transaction, run: Run, question_id: str, chat: str, text: str | None) -> None:
    sql = "UPDATE questions SET state = 'closed', answer = ? WHERE run = ? AND id = ?"
    tx.execute(sql, dumps(text), run.number, question_id)
    runs.append(tx, run, QuestionAnswered(chat_id=loads(chat), question_id=question_id, answer=text))


def withdraw(tx: Transaction, run: Run, chat: str) -> None:
    """The chat has ended without these answers. They open again if it asks again."""
    sql = "UPDATE questions SET state = 'withdrawn' WHERE run = ? AND chat = ? AND state = 'open'"
    tx.execute(sql, run.number, chat)


def settled(tx: Transaction, run: Run, question_ids: Collection[str]) -> set[str]:
    sql = "SELECT id FROM questions WHERE run = ? AND (state = 'closed' OR expires_at <= ?) AND id IN ({})"
    return {question_id for (question_id,) in tx.rows_among(sql, question_ids, run.number, tx.now)}


def wait_for(tx: Transaction, run: Run, question_ids: Collection[str]) -> None:
    sql = "SELECT min(expires_at) FROM questions WHERE run = ? AND id IN ({})"
    expiries = [moment for (moment,) in tx.rows_among(sql, question_ids, run.number) if moment is not None]
    tx.execute("UPDATE runs SET state = 'waiting', wake_at = ? WHERE run = ?", min(expiries, default=None), run.number)
    runs.append(tx, run, RunWaiting())


def still_open(tx: Transaction, condition: str, values: list[object], limit: int) -> list[OpenQuestion]:
    """Oldest first, of the runs `r` that meet the condition."""
    rows = texts.select(
        tx,
        "SELECT r.run_id, r.scope, r.flow, q.asked_at, e.data FROM questions q JOIN runs r ON r.run = q.run "
        "JOIN events e ON e.run = q.run AND e.seq = q.seq "
        "WHERE q.state = 'open' AND (q.expires_at IS NULL OR q.expires_at > ?) "
        f"AND r.state IN ('queued', 'running', 'waiting') AND {condition} ORDER BY q.asked_at, q.run, q.seq LIMIT ?",
        tx.now,
        *values,
        limit,
    )
    return [
        OpenQuestion(run_id, scope or None, flow, asked_at, Question.model_validate(loads(data)["question"]))
        for run_id, scope, flow, asked_at, data in rows
    ]


def idle_runs(tx: Transaction, condition: str, values: Sequence[Any]) -> list[int]:
    """Among the runs `r` that meet the condition, those that only wait for answers but still have an owner.

    Most are about to be parked. One whose question comes from a tool that cannot be repeated never is.
    """
    rows = tx.rows(
        f"SELECT {runs.COLUMNS} FROM runs r WHERE r.state = 'running' AND r.error IS NULL AND r.cancelling = 0 "
        f"AND (r.wake_at IS NULL OR r.wake_at > ?) AND {condition} "
        f"AND EXISTS (SELECT 1 FROM questions q WHERE q.run = r.run AND {_OPEN}) "
        "AND NOT EXISTS (SELECT 1 FROM reservations v WHERE v.scope = r.scope AND v.run = r.run)",
        tx.now,
        *values,
        tx.now,
    )
    return [run.number for run in map(Run._make, rows) if _is_idle(tx, run)]


def _is_idle(tx: Transaction, run: Run) -> bool:
    asking: dict[str, set[str]] = {}
    for chat, question_id in tx.rows(f"SELECT chat, id FROM questions q WHERE run = ? AND {_OPEN}", run.number, tx.now):
        asking.setdefault(chat, set()).add(question_id)
    begun = runs.open_chats(tx, run)
    return (
        begun.keys() <= asking.keys()
        and runs.status_of(tx, run) == "running"
        and not _has_a_ready_chat(tx, run, set(asking))
        and not any(_has_work(tx, run, chat, since, asking[chat]) for chat, since in begun.items())
    )


def _has_a_ready_chat(tx: Transaction, run: Run, asking: set[str]) -> bool:
    ended = {chat for (chat,) in tx.rows("SELECT chat FROM results WHERE run = ?", run.number)} - asking
    not_ready = ended | asking
    return any(
        chat_key(chat.chat_id) not in not_ready and ended.issuperset(map(chat_key, chat.prerequisites))
        for chat in runs.spec_of(tx, run).chats
    )


def _has_work(tx: Transaction, run: Run, chat: str, since: int, question_ids: set[str]) -> bool:
    """Whether a tool or code runs beside the chat's questions. One that a question is inside waits with it."""
    sql = "SELECT key, state, data FROM effects WHERE run = ? AND chat = ? AND state <> 'done'"
    effects = [chats.effect_from(loads(chat), *row) for row in texts.select(tx, sql, run.number, chat)]
    at_work = {effect.key for effect in effects if effect.state == "started"}
    sql = "SELECT type, data FROM events WHERE run = ? AND seq > ? AND chat = ? AND type IN (?, ?) ORDER BY seq"
    for kind, data in texts.select(tx, sql, run.number, since, chat, "tool_started", "tool_ended"):
        (at_work.add if kind == "tool_started" else at_work.discard)(loads(data)["call_id"])
    # A question that is asked again has a number after its key.
    lanes = [effect.lane for effect in effects if any(asked.startswith(effect.key) for asked in question_ids)]
    return any(all(key not in lane for lane in lanes) for key in at_work)


def columns_of(tx: Transaction, run: Run, question_id: str, columns: str) -> Row:
    """Of a question that the run has asked. Raises `RunNotFound` for any other."""
    sql = f"SELECT {columns} FROM questions WHERE run = ? AND id = ?"
    row = tx.row(sql, run.number, question_id) if is_name(question_id) else None
    if row is None:
        raise RunNotFound(f"Run {run.run_id!r} has no question {question_id!r:.80}.")
    return row
