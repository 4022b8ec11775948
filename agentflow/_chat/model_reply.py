"""An agent's reply from its model: what the model is shown, and what is made of its answer."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from .._queue.entry import Entry
from .._queue.output_type import OutputType
from .._queue.participant import Participant, own_method
from .._replay.journal import Slot, digest
from .._state.context import current, link, make_editable
from .._state.settings import Client
from .._values.calls import BUILT_IN_CALLS, CUT_OFF, NATIVE, TRUNCATED, ModelReply, ModelRequest
from .._values.errors import ConfigError, InvalidOutput, ModelError
from .._values.files import as_message
from .._values.messages import Message, copied, has_substance, text_of
from .._values.secrets import scrub
from . import format1_texts
from .callbacks import call_user
from .long_history import summarize_to_fit
from .messages import note_reply
from .model_call import call_model
from .reply import NO_REPLY, Reply, messages_or_transcript

OUTPUT_ATTEMPTS = 3
LONGEST_QUOTE = 500
_BUILT_IN_TYPES = ("_call", "_tool_use", "_tool_result")
_GEMINIS_BUILT_IN_KEYS = frozenset({"executableCode", "codeExecutionResult", "toolCall", "toolResponse"})
_ABSENT_FIELDS = dict.fromkeys(("content", "refusal", "annotations", "audio", "function_call", "tool_calls"))
"""Programs index a reply that calls tools by any field of the `openai` package's message."""

_lent_tools: ContextVar[tuple[object, Sequence[Message]]] = ContextVar("agentflow_lent_tools", default=(None, ()))


@contextmanager
def looking_back() -> Iterator[None]:
    """For calls about a conversation. They lack the agent's instructions, to which its reasoning may be bound."""
    with current().moved() as inside:
        inside.is_looking_back = True
        yield


@contextmanager
def lending_tools(agent: Participant, schemas: list[Message]) -> Iterator[None]:
    """Offer these tools to the agent's model in the chats that this block starts, and in no others."""
    token = _lent_tools.set((agent, schemas))
    try:
        yield
    finally:
        _lent_tools.reset(token)


def _lent_to(agent: Participant) -> dict[str, Any]:
    borrower, lent = _lent_tools.get()
    if borrower is not agent or not lent:
        return {}
    own = copied((agent._seen_settings.llm_config or {}).get("tools") or ())
    functions = {tool["function"]["name"]: tool for tool in (*own, *lent) if "function" in tool}
    return {"tools": [*functions.values(), *(tool for tool in own if "function" not in tool)]}


async def generate_oai_reply(
    agent: Participant, messages: list[Message] | None = None, sender: Any = None, config: Any = None
) -> Reply:
    settings = agent._seen_settings
    client = settings.client if config is None else config
    if client is None:
        return NO_REPLY
    read, entry = messages_or_transcript(agent, messages, sender), current().chat.entry
    if entry is None and sender is not None and not read and read is link(agent._home, sender).messages:
        raise ConfigError(
            f"{agent.name!r} has no messages from {sender.name!r} to reply to. Pass `messages=`. "
            "A running chat is hidden from other threads: start them with asyncio.to_thread or copy_context().run."
        )
    method = own_method(agent, "_generate_oai_reply_from_client")
    if method or own_method(client, "create") or client._models.has_users_clients:
        make_editable(agent, sender, read)
    shown = copied(settings.system_message) + read  # An override or a client of the user's may edit it.
    if entry is not None and entry.output_type is not None and agent is entry.recipient:
        reply = await typed_reply(agent, client, shown, entry.output_type)
    elif method:
        reply = await call_user(method, client, shown, agent.client_cache)
    else:
        reply, _ = await _ask(agent, client, shown, agent.client_cache)
    return NO_REPLY if reply is None else (True, reply)


async def typed_reply(agent: Participant, client: Client, messages: list[Message], wanted: OutputType) -> Any:
    """Text of the wanted type, whose value goes to the chat, or else tool calls. Failed tries are not kept."""
    chat, lane = current().chat, current().lane
    calls = []
    problem = ""
    for _ in range(OUTPUT_ATTEMPTS):
        reply, is_cut_off = await _ask(agent, client, messages, agent.client_cache, wanted)
        if isinstance(reply, dict):
            return reply
        calls.append(lane.latest)
        if is_cut_off:
            problem = f"The answer of {agent.name!r} was cut off by its output limit. Raise `max_tokens`."
            break
        try:
            chat.output = (wanted.parse(text_of(reply)),)
        except ValueError as error:
            fault = scrub(str(error))  # A validator of the user's may have called a service.
            problem = f"In {OUTPUT_ATTEMPTS} tries, {agent.name!r} gave no answer of the `output_type`: {fault}."
            again = f"That answer cannot be used ({fault}). Answer again, with only the corrected JSON."
            messages = [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": again}]
        else:
            return reply
    raise rejected(problem, reply, agent, calls)


def rejected(problem: str, answer: Any, author: Participant, calls: list[Slot | None]) -> InvalidOutput:
    """The error for an answer that is of no use. If it fails the chat, a resumed run makes these calls again."""
    context, text = current(), text_of(answer)
    rest = "..." if len(text) > LONGEST_QUOTE else ""
    error = InvalidOutput(f"{problem} The last answer was {text[:LONGEST_QUOTE]!r}{rest}")
    context.chat.journal.reject(error, context.lane, author.name, calls)
    return error


async def _generate_oai_reply_from_client(
    agent: Participant, client: Client, messages: list[Message], cache: Any
) -> Any:
    return (await _ask(agent, client, messages, cache))[0]


async def _ask(
    agent: Participant, client: Client, messages: list[Message], cache: Any, wanted: OutputType | None = None
) -> tuple[Any, bool]:
    """The reply's text, or the whole message if it calls tools; and whether the output limit cut it off."""
    context = messages[-1].get("context") if messages else None
    chat, unrolled, options = current().chat, _one_message_per_result(messages), _lent_to(agent)
    if (create := own_method(client, "create")) is not None:
        response = await call_user(create, context=context, messages=unrolled, cache=cache, agent=agent, **options)
        choices = getattr(response, "choices", None) or [None]
        is_cut_off = getattr(choices[0], "finish_reason", None) == "length"
        reply = _with_safe_calls(client.extract_text_or_completion_object(response)[0], is_cut_off)
        return _noted(agent, reply, is_cut_off), is_cut_off
    request = ModelRequest(unrolled, options if context is None else options | {"context": context})
    request.is_in_group = chat.entry is not None and _is_a_groups(chat.entry)
    if wanted is not None:
        request.output_schema, request.is_usable = wanted.schema, partial(_is_usable, wanted)
    if client._models.summarizes:
        await summarize_to_fit(client, agent.name, request)
    if chat.reasoning and not current().is_looking_back:
        request.messages = _with_reasoning(agent, request.messages)
    format1_texts.allow_for_partials(agent._seen_settings.offered.values())
    answer = await call_model(client, agent.name, request, cache)
    message, is_cut_off = answer.message, answer.finish_reason == "length"
    reply = _with_safe_calls(message, is_cut_off) if _calls_in(message) else message.get("content")
    reply = client._as_content(reply, answer.config_index)
    if isinstance(reply, dict) and answer.provider != "custom":
        reply = _ABSENT_FIELDS | reply
    if answer.native is not None and not current().is_looking_back and (wanted is None or isinstance(reply, dict)):
        reply = _with_built_in_calls(reply, answer.native)
    if (answer.native is not None or chat.reasoning) and not current().is_looking_back:
        chat.reasoning.setdefault((agent._home, _gist(message)), []).append(answer.native)
    return _noted(agent, reply, is_cut_off), is_cut_off


def _with_built_in_calls(reply: Any, native: dict[str, Any]) -> Any:
    """The model gets these back with its reasoning. This copy, in the provider's own form, is for the history."""
    calls = [
        part
        for part in native.get("parts", ())
        if str(part.get("type")).endswith(_BUILT_IN_TYPES) or not _GEMINIS_BUILT_IN_KEYS.isdisjoint(part)
    ]
    return as_message(reply or "") | {BUILT_IN_CALLS: copied(calls)} if calls else reply


def _noted(agent: Participant, reply: Any, is_cut_off: bool) -> Any:
    if is_cut_off and not has_substance(as_message(reply or "")):
        raise ModelError(f"The reply of {agent.name!r} was cut off before any answer. Raise `max_tokens`.")
    note_reply(reply, is_cut_off=is_cut_off)
    return reply


def _is_a_groups(entry: Entry) -> bool:
    return hasattr(entry.recipient, "_groupchat") or hasattr(entry.sender, "_groupchat")


def _is_usable(wanted: OutputType, reply: ModelReply) -> bool:
    if reply.finish_reason == "length":
        return False
    try:
        if not _calls_in(reply.message):
            wanted.parse(text_of(reply.message.get("content")))
    except ValueError:
        return False
    return True


def _calls_in(message: Message) -> Any:
    return message.get("tool_calls") or message.get("function_call")


def _one_message_per_result(messages: list[Message]) -> list[Message]:
    unrolled: list[Message] = []
    for message in messages:
        if results := message.get("tool_responses"):
            unrolled += results
            if message.get("role") != "tool":
                unrolled.append({key: value for key, value in message.items() if key != "tool_responses"})
        elif TRUNCATED in message or BUILT_IN_CALLS in message:
            unrolled.append({key: value for key, value in message.items() if key not in (TRUNCATED, BUILT_IN_CALLS)})
        else:
            unrolled.append(message)
    return unrolled


def _with_reasoning(agent: Participant, messages: list[Message]) -> list[Message]:
    reasoning = current().chat.reasoning
    seen: Counter[str] = Counter()
    for index in reversed(range(len(messages))):  # from the end, since trimming drops the start
        if messages[index].get("role") == "assistant":
            seen[gist := _gist(messages[index])] += 1
            made = reasoning.get((agent._home, gist), [])
            if len(made) >= seen[gist] and (native := made[-seen[gist]]) is not None:
                messages[index] = messages[index] | {NATIVE: native}
    return messages


def _gist(message: Message) -> str:
    return digest(_calls_in(message) or message.get("content"))


def _with_safe_calls(reply: Any, is_cut_off: bool) -> Any:
    """A model may invent a tool name that its own provider would refuse in the next request.

    The calls of a reply that was cut off may look whole, but they are only the start of what the model meant.
    """
    if hasattr(reply, "model_dump"):
        reply = reply.model_dump()
    if isinstance(reply, dict):
        functions: list[Any] = [
            reply.get("function_call"),
            *(call.get("function") for call in reply.get("tool_calls") or ()),
        ]
        functions = [function for function in functions if function]
        for function in functions:
            function["name"] = normalized_name(function.get("name") or "")
        if is_cut_off:
            # The first release ran all but the last call, and a replay must not tell the model that they never ran.
            for function in format1_texts.as_recorded(functions, functions[-1:]):
                begun = {CUT_OFF: function.get("arguments")}
                function["arguments"] = json.dumps(begun, ensure_ascii=False, default=str)
    return reply


def normalized_name(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64]
