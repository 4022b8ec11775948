"""A model picks a group's next speaker."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from .._chat import format1_texts
from .._chat.callbacks import call_method, call_user
from .._chat.messages import tell_listener
from .._chat.model_reply import _generate_oai_reply_from_client
from .._queue.participant import own_method
from .._state.context import current
from .._values.answers import without_thoughts
from .._values.files import as_message
from .._values.messages import Message, text_of
from .protocol import Group, Manager

# AutoGen's names for the two sides, which transforms and proxies may look for.
_ASKER, _PICKER = "checking_agent", "speaker_selection_agent"
_ATTEMPTS = {0: "speaker_attempt_failed_no_agents", 1: "speaker_attempt_successful"}

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese, Chinese and Korean put no space between a name and what follows it.
_UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
_LETTER = rf"[^\W{_UNSPACED}]"
_WORD_EDGE = rf"(?:(?<!{_LETTER})|(?!{_LETTER}))"


async def _auto_select_speaker(
    group: Group, last_speaker: Any, selector: Manager, messages: list[Message] | None, agents: list[Any] | None
) -> Any:
    """With no model, or no clear answer from it, the next in turn speaks."""
    agents = group.agents if agents is None else agents
    chosen = await _models_choice(group, selector, list(messages or ()), agents)
    return chosen or await call_method(group, "next_agent", last_speaker, agents)


async def _models_choice(group: Group, selector: Manager, shown: list[Message], agents: list[Any]) -> Any:
    system = {"content": await call_method(group, "select_speaker_msg", agents), "role": "system"}
    if (client := group._selection_client() or selector._seen_settings.client) is None:
        return None
    if (prompt := await call_method(group, "select_speaker_prompt", agents)) is not None:
        shown.append(_request(group, prompt))
    elif shown:
        shown.append(_as_prompt(shown[-1]))
    attempts = 1 + group.max_retries_for_selecting_speaker
    for attempt in range(1, attempts + 1):
        request = [system, *await _transformed(group, shown)]
        reply = await _generate_oai_reply_from_client(selector, client, request, selector.client_cache)
        answer = text_of(as_message(reply or "").get("content"))
        await _show(group, selector, answer)
        answer, names = await _read(group, answer, agents)
        if group.select_speaker_auto_verbose:
            kind = _ATTEMPTS.get(len(names), "speaker_attempt_failed_multiple_agents")
            await tell_listener(
                kind, mentions=mentions(answer, names), attempt=attempt, attempts_left=attempts - attempt
            )
        if len(names) == 1:
            return group.agent_by_name(*names)
        template = group.select_speaker_auto_multiple_template if names else group.select_speaker_auto_none_template
        again = template.format(agentlist=[agent.name for agent in agents])
        shown += [{"content": answer, "role": "assistant", "name": _PICKER}, _request(group, again)]
    return None


async def _read(group: Group, answer: str, agents: list[Any]) -> tuple[str, list[str]]:
    """The answer without the model's thoughts, and the names in it."""
    spoken = without_thoughts(answer)
    if own_method(group, "_mentioned_agents") is not None:
        spoken = format1_texts.as_recorded(spoken, answer)
        return spoken, list(await call_method(group, "_mentioned_agents", spoken, agents))
    names = [agent.name for agent in agents]
    today = (spoken, list(mentions(spoken, names)))
    return format1_texts.as_recorded(today, (answer, format1_texts.mentioned(answer, names)))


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
    """How often each name stands in the text. Other letter cases count only if no name stands there as it is."""
    names = list(names)
    bare = text.strip().strip("*`'\".")
    if bare in names:
        return {bare: 1}
    same_letters = [name for name in names if name.casefold() == bare.casefold()]
    if same_letters:
        return dict.fromkeys(same_letters, 1)
    return _counts(text, names, re.NOFLAG) or _counts(text, names, re.IGNORECASE)


def _counts(text: str, names: list[str], flags: re.RegexFlag) -> dict[str, int]:
    """A name that is only a part of a longer one, as "writer" is of "senior-writer", does not count."""
    longest_first = sorted(filter(None, names), key=len, reverse=True)
    if not longest_first:
        return {}
    choices = "|".join(f"({_spellings(name)})" for name in longest_first)
    found = re.finditer(rf"{_WORD_EDGE}(?:{choices}){_WORD_EDGE}", text, flags)
    counts = Counter(longest_first[(match.lastindex or 1) - 1] for match in found)
    return {name: counts[name] for name in names if name in counts}


def _spellings(name: str) -> str:
    """Models write an underscore as a space, or escape it."""
    return "|".join(re.escape(name.replace("_", mark)) for mark in ("_", " ", r"\_"))
