"""A chat's effects and its result. A result points at the text that its events and its session already hold."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterable
from typing import Any, cast

from .._values.errors import AgentflowError, ConfigError, RunBusy, RunNotFound
from .._values.events import ChatEnded, MessageSent
from .._values.messages import Message, copied, is_flat
from .._values.records import FLOW_ID, ChatRecord, Effect, Histories, RecordedChat
from .._values.results import ChatId, ChatResult
from .._values.secrets import scrub
from . import owners, sessions, texts
from .claims import WHOLE_RUN
from .codec import chat_key, dumps, dumps_plain, event_from, is_name, loads
from .quotes import DELETED
from .rows import ROW_KEYS
from .runs import Run
from .transaction import Row, Transaction

SHORTEST_SHARED_TEXT = 24
"""A shorter one takes less room than a pointer to it."""

_AS_THEY_ARE = ("summary", "cost", "human_input", "truncated", "output", "unpriced_calls")
_REPLACED_IN_FIRST_FORMAT = '["",null,"history","replaced",%'
"""That format listed the replaced messages, by their indexes, in a row of the journal."""
_PLAIN_REPLY = frozenset({"message", "finish_reason", "config_index"})


def effect_data(effect: Effect) -> str:
    where = (effect.lane, effect.position, effect.kind, effect.name, effect.fields)
    is_plain = effect.kind == "model" and effect.state == "done" and _is_only_text(effect.value)
    return (dumps_plain if is_plain else dumps)((*where, effect.arguments, effect.value, effect.inner))


def _is_only_text(reply: Any) -> bool:
    return type(reply) is dict and reply.keys() <= _PLAIN_REPLY and is_flat(reply.get("message", {}))


def effect_from(chat_id: ChatId, key: str, state: Any, data: str) -> Effect:
    lane, position, kind, name, fields, arguments, value, inner = loads(data)
    return Effect(chat_id, key, lane, position, kind, name, fields, state, arguments, value, inner)


def shareable_text(message: Any) -> str | None:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, str) and len(content) >= SHORTEST_SHARED_TEXT else None


def _digest(text: str) -> str:
    # Of the text as it reads back: JSON joins two halves of a surrogate pair, and so does UTF-16.
    return hashlib.blake2b(text.encode("utf-16-le", "surrogatepass"), digest_size=10).hexdigest()


def result_data(record: ChatRecord, said: Container[str], session: Histories) -> str:
    result = record.result
    data = {name: getattr(result, name) for name in _AS_THEY_ARE}
    data["history"] = _packed(result.chat_history, said, session)
    if result.error is not None:
        data["error"] = scrub(str(result.error)) or type(result.error).__name__
    if record.histories is not None:
        data["histories"] = [(pair, _packed(messages, said, session)) for pair, messages in record.histories.items()]
    return dumps(data)


def _packed(history: list[Message], said: Container[str], session: Histories) -> dict[str, Any]:
    packed: dict[str, Any] = {}
    if session:
        present = {pair: sessions.present(messages) for pair, messages in session.items()}
        kept, pair = max((_shared_start(old, history), pair) for pair, old in present.items())
        if kept:
            end = kept
            if present[pair] is not session[pair]:
                end = [place for place, message in enumerate(session[pair], 1) if message is not None][kept - 1]
            packed["session"], history = (pair, end), history[kept:]
    shared = [text if (text := shareable_text(message)) and text in said else None for message in history]
    packed["messages"] = [
        {**m, "content": _digest(text)} if text else m for m, text in zip(history, shared, strict=True)
    ]
    packed["shared"] = [index for index, text in enumerate(shared) if text]
    return packed


def _shared_start(messages: list[Message], history: list[Message]) -> int:
    try:
        return sessions.shared_start(messages, history)
    except Exception:  # an object that cannot be compared, such as an array
        return 0


def result_from(run: Run, row: Row, said: Iterable[MessageSent], session: Histories) -> ChatRecord:
    chat, status, stop_reason, text = row
    data = loads(text)
    by_digest = {_digest(content): content for event in said if (content := shareable_text(event.message))}
    result = ChatResult(
        loads(chat),
        _unpacked(data["history"], by_digest, session),
        status=status,
        error=AgentflowError(data["error"]) if "error" in data else None,
        stop_reason=stop_reason,
        run_id=run.run_id,
        **{name: data[name] for name in _AS_THEY_ARE if name in data},
    )
    if "histories" not in data:
        return ChatRecord(result)
    return ChatRecord(result, {(a, b): _unpacked(packed, by_digest, session) for (a, b), packed in data["histories"]})


def _unpacked(packed: dict[str, Any], by_digest: dict[str, str], session: Histories) -> list[Message]:
    messages: list[Message] = packed["messages"]
    for index in packed["shared"]:
        messages[index]["content"] = by_digest.get(messages[index]["content"], DELETED)
    if "session" in packed:
        (holder, peer), kept = packed["session"]
        return copied(sessions.present(session[holder, peer][:kept])) + messages
    return messages


def recorded(tx: Transaction, run: Run, chat_id: ChatId) -> RecordedChat:
    where = (run.number, chat_key(chat_id))
    effects = texts.select(tx, "SELECT key, state, data FROM effects WHERE run = ? AND chat = ? ORDER BY key", *where)
    sql = "SELECT seq, chat, type, data FROM events WHERE run = ? AND chat = ? AND type = 'message'"
    # Sorted here, or SQLite would prefer to walk the whole run in order.
    rows = texts.unpacked(tx, sorted(tx.rows(sql, *where)))
    messages = [cast(MessageSent, event_from(run.run_id, *row)) for row in rows]
    chat = RecordedChat(effects=[effect_from(chat_id, *row) for row in effects], messages=messages)
    chat.has_lost_history = sessions.has_lost_history(tx, run)
    chat.replaced = replaced(tx, run, chat_id, messages)
    for row in texts.select(
        tx, "SELECT chat, status, stop_reason, data FROM results WHERE run = ? AND chat = ?", *where
    ):
        record = result_from(run, row, messages, sessions.pinned(tx, run))
        chat.result, chat.histories = record.result, record.histories
        # Only a Runtime asks. The search walks the log, which is too slow for each failed row of a large batch.
        if record.result.status == "failed" and run.flow is not None:
            chat.fresh_failure = _error_since_last_end(tx, run, chat_id)
    return chat


def replaced(tx: Transaction, run: Run, chat_id: ChatId, messages: list[MessageSent]) -> set[int]:
    """The `seq`s of those of a chat's logged messages that a later attempt has replaced."""
    if not messages:
        return set()
    where = (run.number, chat_key(chat_id))
    sql = "SELECT data FROM events WHERE run = ? AND chat = ? AND type = 'messages_replaced'"
    seqs = {seq for (data,) in texts.select(tx, sql, *where) for seq in loads(data)["seqs"]}
    if not messages[0].position:
        sql = "SELECT data FROM effects WHERE run = ? AND chat = ? AND data LIKE ?"
        for (data,) in texts.select(tx, sql, *where, _REPLACED_IN_FIRST_FORMAT):
            indexes = effect_from(chat_id, "", "done", data).value or ()
            seqs.update(messages[index].seq for index in indexes if type(index) is int)
    return seqs


def _error_since_last_end(tx: Transaction, run: Run, chat_id: ChatId) -> str | None:
    sql = (
        "SELECT seq, chat, type, data FROM events WHERE run = ? "
        "AND (type = 'run_ended' OR (type = 'chat_ended' AND chat = ?)) ORDER BY seq DESC LIMIT 1"
    )
    row = next(texts.select(tx, sql, run.number, chat_key(chat_id)), None)
    event = row and event_from(run.run_id, *row)
    return event.error if isinstance(event, ChatEnded) else None


def at_work(tx: Transaction, run: Run) -> set[str]:
    """The chats that have a living owner; `WHOLE_RUN` stands for all."""
    living = owners.living(tx)
    sql = (
        "SELECT coalesce(h.chat, c.chat), c.owner FROM claims c "
        "LEFT JOIN claimed_chats h ON h.run = c.run AND h.claim = c.claim WHERE c.run = ?"
    )
    held = {chat for chat, owner in tx.rows(sql, run.number) if owner in living}
    # A flow, or a row of a batch, has chats that no claim names.
    has_others = any(chat == chat_key(FLOW_ID) or chat.startswith(ROW_KEYS) for chat in held)
    return {WHOLE_RUN} if has_others else held


def resolve(tx: Transaction, run: Run, call_id: str, result: Any, retry: bool) -> None:
    sql = "SELECT chat, data FROM effects WHERE run = ? AND key = ? AND state = 'started'"
    row = next(texts.select(tx, sql, run.number, call_id), None) if is_name(call_id) else None
    if row is None:
        raise RunNotFound(f"Run {run.run_id!r} has no call {call_id!r:.80} in doubt.")
    chat, data = row
    if not at_work(tx, run).isdisjoint((chat, WHOLE_RUN)):
        raise RunBusy(f"Run {run.run_id!r} is running, so its call {call_id!r} may still end by itself.")
    effect = effect_from(loads(chat), call_id, "started", data)
    if not retry:
        if effect.kind == "tool" and not isinstance(result, str):
            raise ConfigError(f"A tool's `result` is the text that the model reads, not a {type(result).__name__}.")
        where = (effect.chat_id, call_id, effect.lane, effect.position)
        data = effect_data(Effect(*where, effect.kind, effect.name, effect.fields, "done", effect.arguments, result))
    sql = "UPDATE effects SET state = ?, data = ? WHERE run = ? AND chat = ? AND key = ?"
    tx.execute(sql, "retry" if retry else "done", texts.put(tx, run.holder, data), run.number, chat, call_id)
