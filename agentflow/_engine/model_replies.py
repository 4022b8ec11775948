"""An agent's reply from its model: what the model is shown, and what is made of its answer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._values.calls import NATIVE, ModelRequest
from .._values.errors import InvalidOutput
from .._values.messages import Message, text_of
from .journal import digest
from .model_calls import call_model
from .output_types import OutputType
from .overrides import call_user, invoke, own_method
from .participant import Client, Participant
from .place import current
from .replies import NO_REPLY, Reply, messages_or_transcript

OUTPUT_ATTEMPTS = 3

_lent_tools: ContextVar[tuple[object, Sequence[Message]]] = ContextVar("agentflow_lent_tools", default=(None, ()))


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
    own = (agent._live_settings.llm_config or {}).get("tools") or ()
    return {"tools": list({tool["function"]["name"]: tool for tool in (*own, *lent)}.values())}


async def generate_oai_reply(
    agent: Participant, messages: list[Message] | None = None, sender: Any = None, config: Any = None
) -> Reply:
    settings = agent._live_settings
    client = settings.client if config is None else config
    if client is None:
        return NO_REPLY
    shown = settings.system_message + messages_or_transcript(agent, messages, sender)
    entry = current().chat.entry
    if entry is not None and entry.output_type is not None and agent is entry.recipient:
        reply = await typed_reply(agent, client, shown, entry.output_type)
    else:
        reply = await invoke(agent, _generate_oai_reply_from_client, client, shown, agent.client_cache)
    return NO_REPLY if reply is None else (True, reply)


async def typed_reply(agent: Participant, client: Client, messages: list[Message], wanted: OutputType) -> Any:
    """Text of the wanted type, whose value goes to the chat, or else tool calls. Failed tries are not kept."""
    chat, fault = current().chat, ""
    for _ in range(OUTPUT_ATTEMPTS):
        reply = await _generate_oai_reply_from_client(agent, client, messages, agent.client_cache, wanted.schema)
        if isinstance(reply, dict):
            return reply
        try:
            chat.output = [wanted.parse(text_of(reply))]
        except ValueError as error:
            fault = str(error)
            again = f"That answer cannot be used ({fault}). Answer again, with only the corrected JSON."
            messages = [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": again}]
        else:
            return reply
    raise InvalidOutput(f"In {OUTPUT_ATTEMPTS} tries, {agent.name!r} gave no answer of the `output_type`: {fault}")


async def _generate_oai_reply_from_client(
    agent: Participant, client: Client, messages: list[Message], cache: Any, schema: dict[str, Any] | None = None
) -> Any:
    """The reply's text, or the whole message if it calls tools."""
    context = messages[-1].get("context") if messages else None
    unrolled, options = _one_message_per_result(messages), _lent_to(agent)
    if (create := own_method(client, "create")) is not None:
        response = await call_user(create, context=context, messages=unrolled, cache=cache, agent=agent, **options)
        return _with_valid_names(client.extract_text_or_completion_object(response)[0])
    request = ModelRequest(
        _with_reasoning(agent, unrolled), options if context is None else options | {"context": context}, schema
    )
    answer = await call_model(client, agent.name, request, cache)
    message = answer.message
    calls_tools = message.get("tool_calls") or message.get("function_call")
    reply = _with_valid_names(message) if calls_tools else message.get("content")
    reasoning = current().chat.reasoning
    if answer.native is not None or reasoning:
        reasoning.setdefault((agent._home, _gist(message)), []).append(answer.native)
    return reply


def _one_message_per_result(messages: list[Message]) -> list[Message]:
    unrolled: list[Message] = []
    for message in messages:
        if results := message.get("tool_responses"):
            unrolled += results
            if message.get("role") != "tool":
                unrolled.append({key: value for key, value in message.items() if key != "tool_responses"})
        else:
            unrolled.append(message)
    return unrolled


def _with_reasoning(agent: Participant, messages: list[Message]) -> list[Message]:
    reasoning = current().chat.reasoning
    if not reasoning:
        return messages
    seen: Counter[str] = Counter()
    for index in reversed(range(len(messages))):  # from the end, since trimming drops the start
        if messages[index].get("role") == "assistant":
            seen[gist := _gist(messages[index])] += 1
            made = reasoning.get((agent._home, gist), [])
            if len(made) >= seen[gist] and (native := made[-seen[gist]]) is not None:
                messages[index] = messages[index] | {NATIVE: native}
    return messages


def _gist(message: Message) -> str:
    return digest(message.get("tool_calls") or message.get("function_call") or message.get("content"))


def _with_valid_names(reply: Any) -> Any:
    """A model may invent a tool name that its own provider would refuse in the next request."""
    if hasattr(reply, "model_dump"):
        reply = reply.model_dump()
    if isinstance(reply, dict):
        functions = [reply.get("function_call"), *(call.get("function") for call in reply.get("tool_calls") or ())]
        for function in filter(None, functions):
            function["name"] = normalized_name(function.get("name") or "")
    return reply


def normalized_name(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64]
