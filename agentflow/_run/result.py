"""Recording how a queue's chat began and ended, and squaring that with an earlier attempt."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._chat.changes import packed
from .._queue.entry import Entry
from .._queue.items import item_id
from .._queue.output_type import OutputType
from .._replay.errors import described, error_from, note_chat
from .._replay.journal import Journal, digest
from .._state.context import Chat
from .._state.run import Run
from .._state.user_values import fingerprint, note, noted
from .._values.errors import RunChanged
from .._values.events import AddedChat, ChatEnded, ChatStarted, GraphChanged
from .._values.messages import is_data
from .._values.records import ChatRecord, Forget, Histories, Record, RecordedChat
from .._values.results import ChatId, ChatResult
from .._values.usage import total_tokens


async def recorded_journal(run: Run, chat_id: ChatId) -> Journal:
    if run.log is None:
        return Journal(chat_id)
    recorded = RecordedChat() if run.is_new else await run.log.recorded(chat_id)
    return Journal(chat_id, recorded, run.options.on_change, is_hosted=run.host is not None)


def standing_failure(run: Run, entry: Entry, journal: Journal) -> ChatResult | None:
    """An answer or a takeover only continues a run. Failed chats are tried again when it is resumed after its end."""
    if run.host is None or journal.earlier is None or journal.fresh_failure is None:
        return None
    error = error_from(journal.fresh_failure)
    note_chat(error, entry.chat_id, entry.sender.name, entry.recipient.name)
    return replace(journal.earlier, error=error)


def change_graph(run: Run, *, added: Sequence[AddedChat] = (), removed: Sequence[ChatId] = ()) -> None:
    if (added or removed) and not run.is_closed:
        run.post(GraphChanged(added=list(added), removed=list(removed)))


def recorded_items(chat: Chat, items: list[Any]) -> tuple[list[Any], int]:
    """The items in the order of the entry's first attempt, and how many that attempt had."""
    journal = chat.journal
    if not journal.is_stored:
        return items, 0
    now, before = [fingerprint(item) for item in items], noted(journal, "items")
    if before is not None and sorted(before) == sorted(now):
        by_fingerprint = dict(zip(now, items, strict=True))
        return items if before == now else [by_fingerprint[key] for key in before], len(before)
    if before is not None and (chat.run.options.on_change == "raise" or journal.is_final):
        raise journal.departure("`for_each` items")
    return items, len(before or ())


def record_items(chat: Chat, items: list[Any], known: int, added: list[AddedChat]) -> None:
    """Journal the growth of the graph. The list of items and its event commit together."""
    journal, records = chat.journal, list[Record]()
    if journal.is_stored and (now := [fingerprint(item) for item in items]) != noted(journal, "items"):
        records.append(note(journal, "items", now))
    if known != len(items):
        removed: list[ChatId] = [item_id(chat.id, number) for number in range(len(items), known)]
        records.append(GraphChanged(added=added[known:], removed=removed))
    chat.run.post(*records)


def record_start(chat: Chat, entry: Entry) -> None:
    journal, on_change = chat.journal, chat.run.options.on_change
    if on_change != "rerun" and journal.earlier is not None and journal.earlier.stop_reason == "when":
        raise journal.departure("`when`")
    if chat.run.has_listeners and not journal.is_final:
        chat.run.post(ChatStarted(chat_id=chat.id, sender=entry.sender.name, recipient=entry.recipient.name))


def record_cancellation(chat: Chat) -> None:
    run = chat.run
    if not chat.journal.is_final and not (run.host and run.host.leaving):
        paid = chat.tally.cost["usage_excluding_cached_inference"]
        tokens, usd, unpriced = total_tokens(paid), paid["total_cost"], chat.tally.unpriced_calls
        run.post(ChatEnded(chat_id=chat.id, status="cancelled", tokens=tokens, usd=usd, unpriced_calls=unpriced))


def settle(chat: Chat, result: ChatResult, *, has_dependants: bool) -> ChatResult:
    """Record the result, unless the chat has one that stands."""
    run, journal, earlier = chat.run, chat.journal, chat.journal.earlier
    if journal.is_final and earlier is not None:
        result = _standing_result(chat, result, earlier)
        run.console.observe(_ended(result))
        return result
    if earlier is not None and earlier.status == "skipped" and earlier.stop_reason == result.stop_reason:
        run.console.observe(_ended(result))
        return result
    if not run.has_listeners:
        return result
    records: list[Record] = [_ended(result)]
    if run.log is not None:
        failures = journal.failures
        records[:0] = failures.chat_done() if result.error is None else failures.chat_failed(result.error)
        histories = _left_for_later(chat, has_dependants) if run.host and result.status == "done" else None
        records[:0] = journal.ended(result)
        summary = None if is_data(result.summary) else fingerprint(result.summary)
        if summary != noted(journal, "summary"):
            records.insert(0, note(journal, "summary", summary))
        # Callbacks of later chats get the result too, perhaps before it is written.
        records.insert(0, ChatRecord(replace(result, chat_history=list(result.chat_history)), histories))
        if result.status == "done" and (unreached := journal.unreached()):
            records.append(Forget(chat.id, [effect.key for effect in unreached]))
    run.post(*records)
    return result


def _left_for_later(chat: Chat, has_dependants: bool) -> Histories | None:
    assert chat.entry is not None
    if not has_dependants:
        return {}
    histories = packed(chat.entry, chat.memory.changes(), chat.changes or [], chat.run.beginning)
    chat.run.stays_in_memory |= histories is None
    return histories


def _standing_result(chat: Chat, replayed: ChatResult, earlier: ChatResult) -> ChatResult:
    made = noted(chat.journal, "summary")
    is_same_object = replayed is not earlier and _is_same_object(replayed.summary, earlier.summary, made)
    if is_same_object:
        earlier = replace(earlier, summary=replayed.summary)
    elif made is not None and chat.run.host is None:
        raise RunChanged(
            f"The summary of chat {chat.id!r} was an object, which a store cannot give back, and this attempt did not "
            "make the same one. Use another run id, or pass on_change='rerun'.",
            chat_id=chat.id,
            field="summary",
        ) from replayed.error
    if replayed is earlier or replayed.status == "failed":
        return with_typed_output(chat.entry, earlier)
    if chat.run.options.on_change == "raise" and not chat.journal.has_lost_history:
        if replayed.status == "skipped":
            raise chat.journal.changed("`when`")
        if _gist(replayed.chat_history[:1]) != _gist(earlier.chat_history[:1]):
            raise chat.journal.changed("message")
        if unreached := chat.journal.unreached():
            raise chat.journal.changed(f"number of {unreached[0].kind} calls")
    has_same_summary = is_same_object or (
        is_data(replayed.summary) and digest(replayed.summary) == digest(earlier.summary)
    )
    if has_same_summary and _gist(replayed.chat_history) == _gist(earlier.chat_history):
        return replayed
    return (
        with_typed_output(chat.entry, earlier) if replayed.output is None else replace(earlier, output=replayed.output)
    )


def _is_same_object(summary: object, stored: object, recorded: str | None) -> bool:
    """Store format 1 recorded no fingerprint, so there the stored form has to do."""
    from .._store.codec import dumps

    if is_data(summary):
        return False
    return json.loads(dumps(summary)) == stored if recorded is None else fingerprint(summary) == recorded


def with_typed_output(entry: Entry | None, stored: ChatResult) -> ChatResult:
    if entry is None or entry.output_type is None or stored.output is None or entry.for_each is not None:
        return stored
    return replace(stored, output=typed_output(stored, entry.output_type, entry.recipient.name))


def typed_output(result: ChatResult, output_type: OutputType, author: str) -> object:
    """The model's own text comes first: the stored value has been through the type's validators and aliases."""
    from .._store.codec import dumps

    answers = [m.get("content") for m in reversed(result.chat_history[1:]) if m.get("name") == author]
    for text in answers:
        with suppress(ValueError):
            if isinstance(text, str) and json.loads(dumps(value := output_type.parse(text))) == result.output:
                return value
    with suppress(ValueError):
        return output_type.parse(json.dumps(result.output))
    return result.output


def _gist(history: list[dict[str, object]]) -> str:
    return digest([(m.get("name"), content if isinstance(content := m.get("content"), str) else "") for m in history])


def _ended(result: ChatResult) -> ChatEnded:
    paid = result.cost["usage_excluding_cached_inference"]
    return ChatEnded(
        chat_id=result.chat_id,
        status=result.status,
        stop_reason=result.stop_reason,
        error=None if result.error is None else described(result.error),
        tokens=total_tokens(paid),
        usd=paid["total_cost"],
        unpriced_calls=result.unpriced_calls,
    )
