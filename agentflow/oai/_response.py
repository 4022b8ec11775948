"""What `OpenAIWrapper.create` returns: the fields of a Chat Completions response, as attributes."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict

from .._values.calls import ModelReply


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow")

    def to_dict(self, *, exclude_unset: bool = True, **options: Any) -> dict[str, Any]:
        return self.model_dump(exclude_unset=exclude_unset, **options)

    def to_json(self, *, indent: int | None = 2, exclude_unset: bool = True, **options: Any) -> str:
        return self.model_dump_json(indent=indent, exclude_unset=exclude_unset, **options)


class Function(_Part):
    name: str = ""
    arguments: Any = ""


class ToolCall(_Part):
    id: str | None = None
    function: Function
    type: str = "function"


class Message(_Part):
    content: Any = None
    refusal: Any = None
    role: str = "assistant"
    annotations: Any = None
    audio: Any = None
    function_call: Function | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(_Part):
    index: int
    finish_reason: str
    message: Message
    logprobs: Any = None

    @property
    def text(self) -> Any:
        return self.message.content


class PromptDetails(_Part):
    cached_tokens: int


class CompletionDetails(_Part):
    reasoning_tokens: int


class TokenUsage(_Part):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Completion(_Part):
    id: str | None
    model: str
    choices: list[Choice]
    usage: TokenUsage
    cost: float
    config_id: int
    created: int
    object: str
    service_tier: str | None = None
    system_fingerprint: str | None = None

    @staticmethod
    def message_retrieval_function(response: Any) -> list[Any]:
        return texts_or_messages(response)


def texts_or_messages(response: Any) -> list[Any]:
    """For each choice its text, or its whole message if that calls tools."""
    found = []
    for choice in response.choices:
        calls_tools = getattr(choice.message, "tool_calls", None) or getattr(choice.message, "function_call", None)
        found.append(choice.message if calls_tools else choice.message.content)
    return found


def completion_of(reply: ModelReply) -> Any:
    usage = reply.usage
    messages = [reply.message, *reply.alternatives]
    if reply.raw is not None:
        texts = [m if m.get("tool_calls") or m.get("function_call") else m.get("content") for m in messages]
        with suppress(AttributeError, ValueError):  # If it takes no attributes, ours replaces it.
            reply.raw.cost = usage.cost
            reply.raw.message_retrieval_function = lambda _: texts
            return reply.raw
    return Completion(
        id=reply.response_id,
        model=usage.model,
        choices=[
            Choice(index=index, finish_reason=reply.finish_reason, message=Message(**message))
            for index, message in enumerate(messages)
        ],
        usage=TokenUsage(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            total_tokens=usage.prompt_tokens + usage.completion_tokens,
            prompt_tokens_details=PromptDetails(cached_tokens=usage.cache_read_tokens),
            completion_tokens_details=CompletionDetails(reasoning_tokens=usage.reasoning_tokens),
        ),
        cost=usage.cost,
        config_id=reply.config_index,
        created=int(time.time()),
        object="chat.completion",
    )
