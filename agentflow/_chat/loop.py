"""One chat, from its first message to its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._queue.entry import Entry
from .._queue.participant import Participant, own_method
from .._state.context import borrowed_transcript, current
from .._values.errors import InvalidCarryOverType
from .._values.files import with_parts
from .._values.messages import copied
from .._values.results import ChatResult
from .callbacks import call_user, invoke
from .changes import pinned_opening
from .human import ask_as
from .messages import reply_to, send
from .summary import last_speaker, output_of, summary_of

_LIMITS = ("termination_message", "max_consecutive_auto_reply", "human_exit")
_CARRYOVER_METHODS = ("_handle_carryover", "_process_carryover", "_process_multimodal_carryover")

_Listener = Callable[[Entry, str | None], None]
_on_last_speaker: ContextVar[_Listener | None] = ContextVar("on_last_speaker", default=None)


@contextmanager
def telling_last_speaker(listener: _Listener) -> Iterator[None]:
    """Of each chat in this block, the outermost last. A result's history may not show a group's speakers."""
    token = _on_last_speaker.set(listener)
    try:
        yield
    finally:
        _on_last_speaker.reset(token)


async def converse(entry: Entry, context: dict[str, Any]) -> ChatResult:
    chat, sender, recipient = current().chat, entry.sender, entry.recipient
    sender._prepare_chat(recipient, entry.clear_history, reply_at_receive=entry.max_turns is None)
    if entry.max_turns is None:
        # Each side replies as it receives, so this returns when one of them has nothing more to say.
        message = await _opening(entry, context)
        await invoke(sender, send, message, recipient, silent=entry.silent)
    else:
        for turn in range(entry.max_turns):
            if turn == 0:
                message = await _opening(entry, context)
            else:
                message = await reply_to(sender, recipient)
            if message is None:
                break
            await invoke(sender, send, message, recipient, request_reply=True, silent=entry.silent)
            if chat.stop_reason in _LIMITS:
                break
        else:
            chat.stop_reason = chat.stop_reason or "max_turns"
    stop_reason = chat.stop_reason or "no_reply"
    output = await output_of(entry)
    summary = await summary_of(entry)
    listener = _on_last_speaker.get()
    if listener is not None:
        listener(entry, last_speaker(sender, recipient))
    history = copied(borrowed_transcript(sender._home, recipient))
    return ChatResult(chat_history=history, summary=summary, stop_reason=stop_reason, output=output)


async def _opening(entry: Entry, context: dict[str, Any]) -> Any:
    if callable(entry.message):
        message = with_parts(await call_user(entry.message, entry.sender, entry.recipient, context))
    else:
        message = await invoke(entry.sender, generate_init_message, copied(entry.message), **context)
    if current().chat.run.host is not None:
        message = pinned_opening(current(), message)
    return message


async def generate_init_message(agent: Participant, message: Any, /, **context: Any) -> Any:
    if message is None:
        message = await ask_as(agent, f"First message from {agent.name}: ")
    if context.get("carryover") and any(own_method(agent, name) for name in _CARRYOVER_METHODS):
        return await call_user(agent._handle_carryover, message, context)
    return agent._handle_carryover(message, context)


def with_carryover(content: str, carryover: Any) -> str:
    if not carryover:
        return content
    if not isinstance(carryover, str | list):
        raise InvalidCarryOverType
    items = [carryover] if isinstance(carryover, str) else carryover
    texts = (str(item["content"] if isinstance(item, Mapping) and "content" in item else item) for item in items)
    return content + "\nContext: \n" + "\n".join(texts)
