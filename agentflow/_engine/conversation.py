"""One chat, from its first message to its result."""

from __future__ import annotations

from typing import Any

from .._values.messages import copied
from .._values.results import ChatResult
from .delivery import reply_to, send
from .entry import Entry
from .opening import generate_init_message
from .overrides import call_user, invoke
from .place import Chat, current, transcript
from .summary import output_of, summary_of

_LIMITS = ("termination_message", "max_consecutive_auto_reply", "human_exit")


async def converse(entry: Entry, context: dict[str, Any]) -> ChatResult:
    chat, sender, recipient = current().chat, entry.sender, entry.recipient
    sender._prepare_chat(recipient, entry.clear_history, reply_at_receive=entry.max_turns is None)
    if entry.max_turns is None:
        await invoke(sender, send, await _opening(entry, context), recipient, silent=entry.silent)
    else:
        await _take_turns(chat, entry, context, entry.max_turns)
    stop_reason = chat.stop_reason or "no_reply"
    output, summary = await output_of(entry), await summary_of(entry)
    history = copied(transcript(sender._home, recipient))
    return ChatResult(chat_history=history, summary=summary, stop_reason=stop_reason, output=output)


async def _take_turns(chat: Chat, entry: Entry, context: dict[str, Any], turns: int) -> None:
    sender, recipient = entry.sender, entry.recipient
    for turn in range(turns):
        message = await (reply_to(sender, recipient) if turn else _opening(entry, context))
        if message is None:
            return
        await invoke(sender, send, message, recipient, request_reply=True, silent=entry.silent)
        if chat.stop_reason in _LIMITS:
            return
    chat.stop_reason = chat.stop_reason or "max_turns"


async def _opening(entry: Entry, context: dict[str, Any]) -> Any:
    if callable(entry.message):
        return await call_user(entry.message, entry.sender, entry.recipient, context)
    return await invoke(entry.sender, generate_init_message, copied(entry.message), **context)
