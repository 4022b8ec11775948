"""Whether an agent goes on by itself, asks a person, or ends the chat."""

from __future__ import annotations

import inspect
from typing import Any

from .._queue.participant import Participant
from .._state.context import current, link
from .._values.answers import content_without_thoughts
from .._values.messages import Message
from .format1_texts import as_recorded
from .human import ask_as
from .messages import tell_listener
from .reply import NO_REPLY, Reply, messages_or_transcript
from .step import verdict_of

EXIT = "exit"
ENTER_ENDS = "Enter or 'exit' ends the chat"
ENTER_GOES_ON = "Enter leaves it to the agent, 'exit' ends the chat"
_INTERRUPTED = "USER INTERRUPTED"


async def check_termination_and_human_reply(
    agent: Participant, messages: list[Message] | None = None, sender: Any = None, config: Any = None
) -> Reply:
    if hasattr(sender, "_only_asks"):  # `ask` has its own limit, and never waits for a keyboard.
        return NO_REPLY
    read = messages_or_transcript(agent, messages, sender)
    last = read[-1] if read else {"content": None}
    settings, state = agent._seen_settings, link(agent._home, sender)
    limit = settings.max_auto_replies_to.get(sender, settings.max_auto_replies)
    mode, at_limit = settings.human_input_mode, state.auto_replies >= limit
    if mode != "NEVER":
        answer, reason = await _ask_a_person(agent, sender, last, mode, at_limit)
    elif at_limit:
        answer, reason = "", "max_consecutive_auto_reply"
    else:
        answer, reason = "", "termination_message" if await is_termination(agent, last) else None
    if reason is not None:
        state.auto_replies, current().chat.stop_reason = 0, reason
        return True, None
    if answer or limit == 0:
        state.auto_replies = 0
        return True, _human_reply(answer, last)
    state.auto_replies += 1
    if mode != "NEVER":
        await tell_listener("using_auto_reply", human_input_mode=mode, sender=sender, recipient=agent)
    return NO_REPLY


async def _ask_a_person(
    agent: Participant, sender: Any, last: Message, mode: str, at_limit: bool
) -> tuple[str, str | None]:
    """Their answer, and why the chat ends. Predicates often fail on messages that AutoGen never shows them."""
    if mode == "ALWAYS":
        answer = await ask_as(agent, _prompt(agent, sender, is_last=False))
        is_last = not answer and await is_termination(agent, last)
    else:
        is_last = await is_termination(agent, last)
        answer = await ask_as(agent, _prompt(agent, sender, is_last)) if is_last or at_limit else ""
    if not answer and (mode == "ALWAYS" or is_last or at_limit):
        await tell_listener("termination_and_human_reply_no_input", sender=sender, recipient=agent)
    if answer == EXIT:
        return answer, "human_exit"
    if is_last and not answer:
        return answer, "termination_message"
    return answer, None


async def is_termination(agent: Participant, message: Message) -> bool:
    content = message.get("content")
    spoken = content_without_thoughts(content)
    if spoken != content:
        message = as_recorded(message | {"content": spoken}, message)
    verdict = verdict_of(agent._is_termination_msg, message)
    return verdict is not False and bool(await verdict if inspect.isawaitable(verdict) else verdict)


def _prompt(agent: Participant, sender: Any, is_last: bool) -> str:
    peer = "" if sender is None else f" to {sender.name}"
    choices = ENTER_ENDS if is_last else ENTER_GOES_ON
    return f"Reply as {agent.name}{peer} ({choices}): "


def _human_reply(answer: str, last: Message) -> Message:
    """Calls that the person spoke over still need their answers."""
    unanswered = [
        {"role": "tool", "tool_call_id": call.get("id", ""), "content": _INTERRUPTED}
        for call in last.get("tool_calls") or ()
    ]
    if call := last.get("function_call"):
        unanswered.insert(0, {"role": "function", "name": call.get("name", ""), "content": _INTERRUPTED})
    return {"role": "user", "content": answer, **({"tool_responses": unanswered} if unanswered else {})}
