"""What a run tells its observers. Every event but `token` is stored, and `seq` orders them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from .messages import Message, copied
from .results import ChatId, RunStatus


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Question(_Model):
    """Something that a chat asks a person."""

    id: str
    chat_id: ChatId | None
    prompt: str
    messages: list[Message] = Field(default_factory=list)
    """The end of the conversation that led to it. An agent with no model has the role `user`."""
    agent: str = ""
    kind: Literal["input", "approval"] = "input"
    tool: str | None = None
    arguments: str | None = None
    """For an approval, the JSON that the tool would be called with."""
    expires_at: float | None = None


class BaseEvent(_Model):
    type: str
    seq: int = 0
    run_id: str = ""
    time: float = Field(default_factory=time.time)
    chat_id: ChatId | None = None
    """The queue entry that it belongs to, also from inside that entry's nested chats."""


class RunStarted(BaseEvent):
    type: Literal["run_started"] = "run_started"
    chats: int


class RunResumed(BaseEvent):
    type: Literal["run_resumed"] = "run_resumed"


class RunWaiting(BaseEvent):
    """Nothing more can happen until a question is answered."""

    type: Literal["run_waiting"] = "run_waiting"


class RunEnded(BaseEvent):
    type: Literal["run_ended"] = "run_ended"
    status: RunStatus
    error: str | None = None


class AddedChat(_Model):
    """A chat that was made while its run was at work."""

    chat_id: ChatId
    prerequisites: list[ChatId]
    """In a flow, the chats that came just before it."""
    sender: str
    recipient: str
    item_of: ChatId | None = None
    """The entry whose `for_each` made it."""


class GraphChanged(BaseEvent):
    """A flow or a `for_each` has made chats, or has gone another way and no longer has some."""

    type: Literal["graph_changed"] = "graph_changed"
    added: list[AddedChat] = Field(default_factory=list)
    removed: list[ChatId] = Field(default_factory=list)


class ChatStarted(BaseEvent):
    """Sent again when an unfinished chat resumes."""

    type: Literal["chat_started"] = "chat_started"
    sender: str
    recipient: str


class ChatEnded(BaseEvent):
    type: Literal["chat_ended"] = "chat_ended"
    status: Literal["done", "failed", "skipped", "cancelled"]
    stop_reason: str | None = None
    error: str | None = None
    tokens: int = 0
    usd: float = 0.0
    """What the chat paid, which leaves out cached replies."""
    unpriced_calls: int = 0
    """How many paid calls had no known price. They add nothing to `usd`."""


class MessageSent(BaseEvent):
    type: Literal["message"] = "message"
    sender: str
    recipient: str
    message: Message
    depth: int = 0
    """0 in the entry's own chat, 1 in a chat nested in it, and so on."""
    position: str = ""
    """Its place in a stored chat, which is the same in every attempt."""


class MessagesReplaced(BaseEvent):
    """The chat has gone another way, so the `message` events with these `seq`s are no longer in its history."""

    type: Literal["messages_replaced"] = "messages_replaced"
    seqs: list[int]


class Token(BaseEvent):
    """Live only. It repeats the `seq` of the latest stored event."""

    __slots__ = ("_pieces",)

    type: Literal["token"] = "token"
    call_id: str
    agent: str
    text: str
    is_inner: bool = False
    """It is not what the agent will say in its chat. It is of a nested chat, a summary, a choice of speaker or an
    `output_type`, or a guardrail or a hook has yet to see it."""


class Retry(BaseEvent):
    """A model call starts again: drop the tokens that came with this `call_id`."""

    type: Literal["retry"] = "retry"
    call_id: str
    agent: str
    error: str
    delay: float


class Trimmed(BaseEvent):
    """A model is sent less than the whole history. The history itself stays whole."""

    type: Literal["trimmed"] = "trimmed"
    call_id: str
    agent: str
    summarized: int = 0
    """How many of the oldest messages a summary stands for."""
    dropped: int = 0
    """How many messages were left out, with nothing in their place."""
    shortened: int = 0
    """How many lost a part of their text."""


class CallCost(BaseEvent):
    """A model call ended with a reply. A replayed call sends none."""

    type: Literal["cost"] = "cost"
    call_id: str
    agent: str
    provider: str
    model: str
    prompt_tokens: int
    completion_tokens: int
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usd: float
    unpriced: bool = False
    """The model has no known price, so `usd` says nothing."""
    cached: bool = False
    seconds: float
    finish_reason: str
    response_id: str | None = None


class ToolStarted(BaseEvent):
    type: Literal["tool_started"] = "tool_started"
    call_id: str
    agent: str
    tool: str
    arguments: str


class ToolEnded(BaseEvent):
    type: Literal["tool_ended"] = "tool_ended"
    call_id: str
    agent: str
    tool: str
    ok: bool
    result: Any
    seconds: float


class HandedOff(BaseEvent):
    """A swarm's conversation moves on. With no `target` and no `method`, it ends."""

    type: Literal["handoff"] = "handoff"
    source: str
    target: str | None = None
    method: str | None = None
    """How the next speaker is picked, if no agent is named: "auto" by a model, or "manual" by a person."""
    reason: Literal["model", "tool", "condition", "after_work", "guardrail", "callback"]


class VariablesChanged(BaseEvent):
    """A swarm's context variables that are new or changed since its last such event, and those that are gone."""

    type: Literal["variables"] = "variables"
    values: dict[str, Any]
    removed: list[str]


class QuestionAsked(BaseEvent):
    type: Literal["question"] = "question"
    question: Question


class QuestionAnswered(BaseEvent):
    type: Literal["answer"] = "answer"
    question_id: str
    answer: str | None
    """None if the question expired."""


Event = Annotated[
    RunStarted
    | RunResumed
    | RunWaiting
    | RunEnded
    | GraphChanged
    | ChatStarted
    | ChatEnded
    | MessageSent
    | MessagesReplaced
    | Token
    | Retry
    | Trimmed
    | CallCost
    | ToolStarted
    | ToolEnded
    | HandedOff
    | VariablesChanged
    | QuestionAsked
    | QuestionAnswered,
    Field(discriminator="type"),
]


E = TypeVar("E", bound=BaseEvent)


def joined_token(pieces: Sequence[str], fields: dict[str, Any]) -> Token:
    """The pieces of one read travel as one event, which is only taken apart for a reader who gets events."""
    token = Token(text="".join(pieces), **fields)
    object.__setattr__(token, "_pieces", pieces)
    return token


def taken_apart(event: E) -> list[E]:
    pieces = getattr(event, "_pieces", ()) if type(event) is Token else ()
    if len(pieces) < 2:
        return [event]
    return [type(event)(**event.__dict__ | {"text": text}) for text in pieces]


def own_copy(event: E) -> E:
    """The store and other readers hold the same event, and a message is the one part that readers tend to edit."""
    if event.type == "message":
        return event.model_copy(update={"message": copied(vars(event)["message"])})
    return event
