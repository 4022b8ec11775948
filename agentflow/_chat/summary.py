"""What a finished conversation comes to: its summary and its typed output."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any

from .._queue.entry import Entry
from .._queue.participant import Participant, author_among
from .._state.context import borrowed_transcript, current
from .._values.answers import STOP_WORD, without_stop_word, without_thoughts
from .._values.errors import ConfigAssertion
from .._values.files import as_message
from .._values.messages import Message, text_of
from . import format1_texts
from .callbacks import call_user, invoke
from .model_reply import _generate_oai_reply_from_client, looking_back, rejected, typed_reply

_OUTPUT_PROMPT = "Give the final answer of the conversation above, as JSON of the required form."

_log = logging.getLogger(__name__)


async def summary_of(entry: Entry) -> Any:
    arguments = dict(entry.summary_args or {})
    return await invoke(entry.sender, _summarize_chat, entry.summary_method, arguments, entry.recipient, entry.cache)


async def _summarize_chat(sender: Participant, method: Any, arguments: Any, recipient: Any, cache: Any) -> Any:
    if method is None:
        return ""
    arguments = {"cache": cache, **(arguments or {})}
    if callable(method):
        return await call_user(method, sender, recipient, arguments)
    if method == "reflection_with_llm":
        return await reflection(sender, recipient, arguments)
    return last_answer(sender, recipient) if method == "last_answer" else last_message(sender, recipient)


def _group_messages(sender: Participant, recipient: Participant) -> list[Message] | None:
    return recipient._group_messages() or sender._group_messages()


def last_speaker(sender: Participant, recipient: Participant) -> str | None:
    messages = _group_messages(sender, recipient) or borrowed_transcript(sender._home, recipient)
    return messages[-1].get("name") if messages else None


def last_message(sender: Participant, recipient: Participant) -> str:
    messages = _group_messages(sender, recipient) or borrowed_transcript(recipient._home, sender)
    return _summary_text(messages[-1].get("content")) if messages else ""


def last_answer(sender: Participant, recipient: Participant) -> str:
    if group := _group_messages(sender, recipient):
        answers = (m for m in reversed(group[1:]) if m.get("name") != sender.name and m.get("role") != "tool")
    else:
        answers = (m for m in reversed(borrowed_transcript(recipient._home, sender)) if m.get("role") == "assistant")
    for answer in answers:
        text = _summary_text(answer.get("content")).strip()
        is_stop_word = not text.strip(" .!*`'\"\n") and STOP_WORD in text_of(answer.get("content"))
        if text and not is_stop_word:
            return text
    return ""


def _summary_text(content: Any) -> str:
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content if isinstance(part, dict) and "text" in part)
    text = text_of(content)
    return format1_texts.as_recorded(without_stop_word(without_thoughts(text)), format1_texts.summary(text))


async def reflection(sender: Participant, recipient: Participant, arguments: dict[str, Any]) -> Any:
    prompt = arguments.get("summary_prompt")
    prompt = sender.DEFAULT_SUMMARY_PROMPT if prompt is None else prompt
    details = {"llm_agent": recipient, "cache": arguments.get("cache"), "role": arguments.get("summary_role")}
    return await invoke(sender, _reflection_with_llm, prompt, _conversation(sender, recipient), **details)


async def _reflection_with_llm(
    sender: Participant, prompt: str, messages: list[Message], llm_agent: Any, cache: Any, role: str | None
) -> str:
    author = author_among(sender, llm_agent or sender)
    if author is None:
        raise ConfigAssertion("summary_method='reflection_with_llm' needs a model, and neither agent has one.")
    messages = [*messages, {"role": role or "user", "content": prompt}]
    with looking_back():
        reply = await invoke(author[0], _generate_oai_reply_from_client, author[1], messages, cache)
    if isinstance(reply, dict) and not reply.get("content"):
        _log.warning("Asked for a summary, the model of %r called a tool, so the summary is empty.", author[0].name)
    text = text_of(as_message(reply or "").get("content"))
    return author[1]._as_summary(format1_texts.as_recorded(without_thoughts(text), text))


async def output_of(entry: Entry) -> Any:
    """The recipient's last valid answer. If it gave none, as a group does not, a model is asked for one."""
    chat, wanted = current().chat, entry.output_type
    if wanted is None:
        return None
    if chat.output:
        return chat.output[0]
    answer, calls = last_answer(entry.sender, entry.recipient), []
    if not chat.tally.truncated:
        with suppress(ValueError):
            return wanted.parse(answer)
    if author := author_among(entry.sender, entry.recipient):
        request = {"role": "user", "content": _OUTPUT_PROMPT}
        with looking_back():
            await typed_reply(*author, [*_conversation(entry.sender, entry.recipient), request], wanted)
        calls.append(current().lane.latest)
    if chat.output:
        return chat.output[0]
    problem = f"Chat {entry.chat_id!r} ended with no answer of its `output_type`."
    raise rejected(problem, answer, author[0] if author else entry.recipient, calls)


def _conversation(sender: Participant, recipient: Participant) -> list[Message]:
    return sender._group_messages() or recipient.chat_messages_for_summary(sender)
