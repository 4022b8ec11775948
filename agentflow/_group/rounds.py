"""A group's conversation: the manager passes each message on, and calls on the next speaker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._chat.callbacks import call_method, invoke
from .._chat.messages import send
from .._chat.reply import Reply, messages_or_transcript
from .._chat.termination import is_termination
from .._state.context import borrowed_transcript, current, link
from .._values.errors import NoEligibleSpeaker
from .._values.messages import Message, text_of
from .protocol import Group, Manager
from .speakers import select_speaker


async def run_chat(
    manager: Manager, messages: list[Message] | None = None, sender: Any = None, config: Group | None = None
) -> Reply:
    group = manager.groupchat if config is None else config
    message = messages_or_transcript(manager, messages, sender)[-1]
    if group.send_introductions:
        await relay(manager, await call_method(group, "introductions_msg"), group.agents)
    current().chat.stop_reason = await _rounds(manager, group, message, sender)
    return True, None


async def _rounds(manager: Manager, group: Group, message: Message, speaker: Any) -> str:
    """Returns why they ended."""
    for rounds_left in reversed(range(group.max_round)):
        link(group._home, None).speaker = speaker
        await call_method(group, "append", message, speaker)
        await relay(manager, message, [agent for agent in group.agents if agent is not speaker])
        if await is_termination(manager, message):
            return "termination_message"
        if not rounds_left:
            break
        try:
            speaker, reply = await _next_turn(manager, group, speaker)
        except NoEligibleSpeaker:
            return "no_eligible_speaker"
        if reply is None:
            return current().chat.stop_reason or "no_reply"
        if group.enable_clear_history and _asks_to_clear(reply):
            reply = reply | {"content": await call_method(manager, "clear_agents_history", reply, group)}
        await invoke(speaker, send, reply, manager, request_reply=False, silent=manager._silent)
        message = borrowed_transcript(manager._home, speaker)[-1]
    return "max_round"


async def _next_turn(manager: Manager, group: Group, last_speaker: Any) -> tuple[Any, Any]:
    try:
        speaker = await invoke(group, select_speaker, last_speaker, manager)
        if speaker is None:
            raise NoEligibleSpeaker
        chat = current().chat
        if not (manager._silent or chat.silent or chat.replaying):
            await chat.run.console.next_speaker(chat.id, speaker.name)
        return speaker, await manager._reply_of(speaker)
    except KeyboardInterrupt:
        if (admin := group.agent_by_name(group.admin_name)) is None:
            raise
    return admin, await manager._reply_of(admin)


async def relay(manager: Manager, message: Any, listeners: Iterable[Any]) -> None:
    for listener in listeners:
        await invoke(manager, send, message, listener, request_reply=False, silent=True)


def _asks_to_clear(reply: Any) -> bool:
    """People's answers are dicts and models' texts are not, so no model can wipe the history."""
    is_from_a_tool = isinstance(reply, dict) and reply.get("role") in ("tool", "function")
    if not isinstance(reply, dict) or is_from_a_tool or reply.get("tool_calls") or reply.get("function_call"):
        return False
    return "CLEAR HISTORY" in text_of(reply.get("content")).upper()
