"""A model picks a group's next speaker."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from .._values.messages import Message, as_message, text_of
from .group import Group, Manager
from .model_replies import _generate_oai_reply_from_client
from .overrides import call_method, call_user
from .place import current

# AutoGen's names for the two sides, which transforms and proxies may look for.
_ASKER, _PICKER = "checking_agent", "speaker_selection_agent"


async def _auto_select_speaker(
    group: Group, last_speaker: Any, selector: Manager, messages: list[Message] | None, agents: list[Any] | None
) -> Any:
    """With no model, or no clear answer from it, the next in turn speaks."""
    agents = group.agents if agents is None else agents
    chosen = await _models_choice(group, selector, list(messages or ()), agents)
    return chosen or await call_method(group, "next_agent", last_speaker, agents)


async def _models_choice(group: Group, selector: Manager, shown: list[Message], agents: list[Any]) -> Any:
    system = {"content": await call_method(group, "select_speaker_msg", agents), "role": "system"}
    if (client := group._selection_client() or selector._live_settings.client) is None:
        return None
    if (prompt := await call_method(group, "select_speaker_prompt", agents)) is not None:
        shown.append(_request(group, prompt))
    elif shown:
        shown.append(_as_prompt(shown[-1]))
    for _ in range(1 + group.max_retries_for_selecting_speaker):
        request = [system, *await _transformed(group, shown)]
        reply = await _generate_oai_reply_from_client(selector, client, request, selector.client_cache)
        answer = text_of(as_message(reply or "").get("content"))
        await _show(group, selector, answer)
        names = await call_method(group, "_mentioned_agents", answer, agents)
        if len(names) == 1:
            return group.agent_by_name(*names)
        template = group.select_speaker_auto_multiple_template if names else group.select_speaker_auto_none_template
        again = template.format(agentlist=[agent.name for agent in agents])
        shown += [{"content": answer, "role": "assistant", "name": _PICKER}, _request(group, again)]
    return None


def _as_prompt(last: Message) -> Message:
    """With no prompt template, AutoGen sends the last message once more in its place."""
    role = last["role"] if last.get("role") in ("function", "tool") else "user"
    return {key: value for key, value in last.items() if value is not None} | {"role": role}


def _request(group: Group, text: str) -> Message:
    return {"content": text, "name": _ASKER, "role": group.role_for_select_speaker_messages}


async def _transformed(group: Group, messages: list[Message]) -> list[Message]:
    if (transforms := group.select_speaker_transform_messages) is not None:
        messages = await call_user(transforms._transform_messages, messages)
    return messages


async def _show(group: Group, selector: Manager, answer: str) -> None:
    chat = current().chat
    if group.select_speaker_auto_verbose and not (chat.silent or chat.replaying):
        await chat.run.console.message(chat.id, _PICKER, selector.name, {"content": answer})


def mentions(text: str, names: Iterable[str]) -> dict[str, int]:
    """How often each name stands as a word of its own. Models write an underscore as a space, or escape it."""
    counts = {}
    for name in names:
        spellings = "|".join(re.escape(name.replace("_", mark)) for mark in ("_", " ", r"\_"))
        if count := len(re.findall(rf"(?<!\w)(?:{spellings})(?!\w)", text)):
            counts[name] = count
    return counts
