"""Sending and receiving. A reply does not recurse: the first `send` delivers it next.

A message that holds a reply which was cut off is marked, so that its code is never run. A reply is plain text, as in
AutoGen, so the chat remembers that text until a message holds it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any

from .._console.listener import listener
from .._queue.participant import Participant, overrides_a_turn, own_method
from .._state.context import Chat, ChatContext, borrowed_transcript, current, link, transcript
from .._values.calls import BUILT_IN_CALLS, TRUNCATED
from .._values.errors import ConfigError
from .._values.events import MessageSent
from .._values.files import FILES, as_message, with_parts
from .._values.messages import Message, copied, text_of
from .._values.records import SHORTEST_QUOTE
from .._values.results import ChatResult
from .callbacks import call_user, invoke
from .hooks import _process_message_before_send
from .reply import generate_reply

RECENT_MESSAGES = 6
_TURNS_AT_ONCE = 2
"""Agents with no model never wait, so a chat lets other tasks run after this many messages."""
_KEPT_KEYS = (
    *("content", "function_call", "tool_calls", "tool_responses", "tool_call_id", "name", "context"),
    *(TRUNCATED, BUILT_IN_CALLS),
)


@dataclass(slots=True)
class _Delivery:
    chat: Chat
    message: Any
    sender: Any
    recipient: Any
    request_reply: bool | None
    silent: bool | None
    next: _Delivery | None = None
    takes_a_reply: bool = True

    def is_answered_by(self, other: _Delivery) -> bool:
        goes_back = other.chat is self.chat and other.sender is self.recipient and other.recipient is self.sender
        return goes_back and self.takes_a_reply and _wants_reply(other.recipient, other.sender, other.request_reply)


async def send(
    agent: Participant, message: Any, recipient: Any, request_reply: bool | None = None, silent: bool | None = False
) -> None:
    """Returns when the message and all the replies that follow from it are delivered."""
    context = current()
    sent = await _say(context, _Delivery(context.chat, message, agent, recipient, request_reply, silent))
    delivery: _Delivery | None = sent
    answered = context.delivery
    if answered is not None and answered.is_answered_by(sent):
        # An override is answering a message, and the `send` that is delivering that one takes this one next.
        delivery, answered.next = answered.next, sent
    while delivery is not None:
        sender, agent, silent = delivery.sender, delivery.recipient, delivery.silent
        if overrides_a_turn(agent):
            delivery = await _deliver_to_overrides(context, delivery)
            continue
        _remember(agent, delivery.message, "user", sender, is_sending=False)
        if _is_shown(context.chat, sender, silent):
            await invoke(agent, _print_received_message, delivery.message, sender)
        if not _wants_reply(agent, sender, delivery.request_reply):
            return
        reply = await reply_to(agent, sender)
        if reply is None:
            return
        if overrides_a_turn(agent):  # It was patched while it replied.
            await invoke(agent, send, reply, sender, silent=silent)
            return
        delivery = await _say(context, _Delivery(context.chat, reply, agent, sender, None, silent))


def reply_to(agent: Participant, sender: Any, *, in_group: bool = False) -> Awaitable[Any]:
    """As in AutoGen, a group's member is given no `messages`, which an override can tell."""
    context = current()
    context.chat.speaker = agent
    messages = None
    if not in_group and hasattr(agent, "_home"):
        read = transcript if overrides_a_turn(agent) else borrowed_transcript
        messages = read(agent._home, sender)
    if context.delivery is not None:
        return _reply_inside_an_override(context, agent, messages, sender)
    return invoke(agent, generate_reply, messages=messages, sender=sender)


async def _say(context: ChatContext, delivery: _Delivery) -> _Delivery:
    """The sender's half: its hooks see the message, and it is kept and announced."""
    chat, agent, recipient, message = context.chat, delivery.sender, delivery.recipient, delivery.message
    is_relay = delivery.request_reply is False and agent._group_messages() is not None
    chat.turns_since_waiting += not is_relay
    if chat.turns_since_waiting > _TURNS_AT_ONCE:
        chat.turns_since_waiting = 1
        await asyncio.sleep(0)
    if type(message) is not str:
        message = with_parts(message)
    was_cut_off = is_cut_off(message)
    has_overrides = overrides_a_turn(agent)
    if has_overrides or agent._seen_settings.hooks:
        message = await invoke(agent, _process_message_before_send, message, recipient, delivery.silent)
    if was_cut_off:
        message = marked(message)
    delivery.message = message
    if has_overrides:
        await _remember_through_override(agent, message, "assistant", recipient, is_sending=True)
    else:
        _remember(agent, message, "assistant", recipient, is_sending=True)
    if not is_relay:
        _announce(context, agent, recipient)
        await chat.run.make_room()
    return delivery


def _wants_reply(agent: Any, sender: Any, request_reply: bool | None) -> bool:
    if request_reply is None:
        return not hasattr(agent, "_home") or link(agent._home, sender).replies_at_receive
    return request_reply is not False


def _is_shown(chat: Chat, sender: Any, silent: bool | None) -> bool:
    own_choice = getattr(sender, "silent", None)
    if own_choice is None:
        return not (chat.replaying or silent or chat.silent)
    return not (chat.replaying or own_choice)


async def _print_received_message(agent: Participant, message: Any, sender: Any) -> None:
    chat = current().chat
    await chat.run.console.message(chat.id, sender.name, agent.name, as_message(message))


async def tell_listener(kind: str, **fields: Any) -> None:
    if (taker := listener()) is not None and not current().chat.replaying:
        await taker.note(kind, **fields)


def _remember(agent: Participant, message: Any, role: str, peer: Any, *, is_sending: bool) -> None:
    if not append_message(agent, message, role, peer, is_sending):
        raise _without_content(agent if is_sending else peer)


def _without_content(author: Any) -> ConfigError:
    return ConfigError(f"A message from {author.name!r} has no `content`, `tool_calls` or `function_call`.")


def append_message(agent: Participant, message: Any, role: str, peer: Any, is_sending: bool) -> bool:
    if type(message) is str:
        borrowed_transcript(agent._home, peer).append(
            {"content": message, "role": role, "name": (agent if is_sending else peer).name}
        )
        return True
    given = as_message(message)
    kept: Message = {key: copied(given[key]) for key in _KEPT_KEYS if given.get(key) is not None}
    if "content" not in kept:
        if "function_call" not in kept and "tool_calls" not in kept:
            return False
        kept["content"] = None
    kept["role"] = given["role"] if given.get("role") in ("function", "tool") else given.get("override_role", role)
    if kept["role"] == "function" and FILES in given:
        kept[FILES] = copied(given[FILES])
    if kept.get("function_call") or kept.get("tool_calls"):
        kept["role"] = "assistant"
    elif "name" not in kept:
        kept["name"] = agent.name if is_sending else peer.name
    borrowed_transcript(agent._home, peer).append(kept)
    return True


def _announce(context: ChatContext, sender: Participant, recipient: Any) -> None:
    chat = context.chat
    chat.stop_reason = None
    sent = borrowed_transcript(sender._home, recipient)
    if not sent:  # an override kept nothing
        return
    chat.recent = [*chat.recent[1 - RECENT_MESSAGES :], sent[-1]]
    if chat.run.has_listeners:
        event = MessageSent(
            chat_id=chat.id,
            sender=sender.name,
            recipient=recipient.name,
            message=copied(sent[-1]),
            depth=chat.depth,
            position=context.lane.branch("m", sent[-1]) if chat.journal.is_stored else "",
        )
        events = chat.journal.announce(event, context.lane)
        chat.replaying = events is None
        chat.run.post(*events or ())


# A turn of an agent that overrides AutoGen's methods. Each of them is called, and may call its stock version.


async def _deliver_to_overrides(context: ChatContext, delivery: _Delivery) -> _Delivery | None:
    """Returns the reply, which the recipient's `send` has left for us to deliver."""
    with context.moved() as inside:
        inside.delivery = delivery
        try:
            arguments = (delivery.message, delivery.sender, delivery.request_reply, delivery.silent)
            await invoke(delivery.recipient, receive, *arguments)
        finally:
            delivery.takes_a_reply = False
    return delivery.next


async def receive(
    agent: Participant, message: Any, sender: Any, request_reply: bool | None = None, silent: bool | None = False
) -> None:
    await invoke(agent, _process_received_message, message, sender, silent)
    if not _wants_reply(agent, sender, request_reply):
        return
    reply = await reply_to(agent, sender)
    if reply is not None:
        await invoke(agent, send, reply, sender, silent=silent)


async def _process_received_message(agent: Participant, message: Any, sender: Any, silent: bool | None) -> None:
    await _remember_through_override(agent, message, "user", sender, is_sending=False)
    if _is_shown(current().chat, sender, silent):
        await invoke(agent, _print_received_message, message, sender)


async def _remember_through_override(
    agent: Participant, message: Any, role: str, peer: Any, *, is_sending: bool
) -> None:
    method = own_method(agent, "_append_oai_message")
    if method is None:
        _remember(agent, message, role, peer, is_sending=is_sending)
    elif not await call_user(method, message, role, peer, is_sending=is_sending):
        raise _without_content(agent if is_sending else peer)


async def _reply_inside_an_override(context: ChatContext, agent: Participant, messages: Any, sender: Any) -> Any:
    with context.moved() as inside:
        inside.delivery = None  # What a reply function sends is complete when `send` returns.
        return await invoke(agent, generate_reply, messages=messages, sender=sender)


def note_reply(reply: Any, *, is_cut_off: bool) -> None:
    texts = _cut_texts(current().chat)
    if not (texts or is_cut_off):
        return
    text = text_of(as_message(reply or "").get("content")).strip()
    if not is_cut_off:  # a whole reply may say again what a cut one began
        texts[:] = [cut for cut in texts if cut not in text]
    elif text:
        texts.append(text)
    if is_cut_off and isinstance(reply, dict):
        reply[TRUNCATED] = True


def note_carryover(chat: Chat, results: Iterable[ChatResult]) -> None:
    """A summary that is no whole message's text may be a cut reply, of the chat or of the model that summed it up."""
    for result in results:
        if result.truncated and isinstance(result.summary, str) and (summary := result.summary.strip()):
            whole = (text_of(message.get("content")) for message in result.chat_history if not message.get(TRUNCATED))
            if not any(summary in text for text in whole):
                _cut_texts(chat).append(summary)


def is_cut_off(message: Any) -> bool:
    """Whether it is marked, or holds the text of a reply that was cut off."""
    if isinstance(message, dict) and message.get(TRUNCATED):
        return True
    texts = _cut_texts(current().chat)
    if not texts or not isinstance(message, str | dict):
        return False
    text = text_of(as_message(message).get("content")).strip()
    return any(cut == text or (len(cut) >= SHORTEST_QUOTE and cut in text) for cut in texts)


def marked(message: Any) -> Message:
    return as_message(message) | {TRUNCATED: True}


def _cut_texts(chat: Chat) -> list[str]:
    """Nested chats share them, since their summaries become the outer chat's messages."""
    while chat.parent is not None:
        chat = chat.parent
    return chat.cut_replies
