"""The chat that the current code runs in. Its context travels in one context variable, through tasks and callbacks."""

from __future__ import annotations

from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from typing import Any

from .._console import Console
from .._queue.entry import Entry
from .._queue.options import Options
from .._queue.scheduler import Suspended
from .._replay.journal import Journal, Lane
from .._values.messages import Message
from .._values.results import ChatId
from .._values.usage import Tally
from .history import NOBODY, OUTSIDE, Home, Link, Memory, Outside
from .ownership import Changed, SettingsView
from .run import Host, Run


@dataclass(slots=True, eq=False)
class Chat:
    """All the state of one chat. A `send` or `generate_reply` outside any chat gets one with no entry."""

    run: Run
    entry: Entry | None
    journal: Journal
    memory: Memory
    settings: SettingsView
    tally: Tally
    parent: Chat | None = None
    depth: int = 0
    silent: bool = False
    is_parallel: bool = False
    """Its graph, or one that encloses it, has chats that do not wait for each other."""
    is_wrapper: bool = False
    """It only calls an overridden `initiate_chat`, so the chat inside it is the real one."""
    argument: Any = None
    """If it has no entry, the message or messages that the program's call was given."""
    speaker: Any = None
    """The agent who was last asked for a reply."""
    stop_reason: str | None = None
    output: tuple[Any, ...] = ()
    """The latest valid answer for an `output_type`, if there is one."""
    reasoning: dict[tuple[Home, str], list[dict[str, Any] | None]] = field(default_factory=dict)
    """Providers' own state for each reply. It stays out of the messages, so no other agent can get it."""
    prepared: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each agent, its history as it was last sent to its models."""
    summaries: list[Message] = field(default_factory=list)
    """Those of its older messages that requests have held, unless a session keeps them."""
    cut_replies: list[str] = field(default_factory=list)
    """The texts of the replies that were cut off, here or in a chat nested in this one."""
    recent: list[Message] = field(default_factory=list)
    """The last few messages, to show with a question."""
    state_versions: dict[str, int] = field(default_factory=dict)
    """For each key of its state, the version of the latest recorded change."""
    replaying: bool = False
    """The latest message was sent before, in an earlier attempt."""
    turns_since_waiting: int = 0
    """How many messages it has sent since it last let other tasks run."""
    ended: bool = False
    changes: list[Changed] | None = None
    """What it changed on agents, once it has ended."""

    @property
    def id(self) -> ChatId:
        """The id of the run's entry that this chat is, or is nested in."""
        return self.journal.chat_id

    @property
    def subject(self) -> list[Any]:
        """What its latest message says, to tell a question or a step about it from one about another."""
        return [message.get(key) for message in self.recent[-1:] for key in ("content", "tool_calls", "function_call")]

    async def wait_for_answer(self, *question_ids: str) -> None:
        """Until one of these questions is answered. Raises `Suspended` if the chat has to unwind instead."""
        owner = self
        while owner.parent is not None and owner.parent.journal is self.journal:
            owner = owner.parent
        # An item has no slot to lend, so its entry waits for it.
        is_item = owner.parent is not None and owner.parent.entry is not None
        if self.run.room is None or is_item:
            raise Suspended(question_ids)
        async with self.run.limiter.waiting(self):
            await self.run.room.wait(self.id, question_ids)


@dataclass(slots=True)
class ChatContext:
    """Where in a chat the current code is. `with context:` makes it the current one."""

    chat: Chat
    lane: Lane
    """The stretch of the chat's journal that its effects belong to."""
    tally: Tally
    """Where its model calls and answers are counted."""
    is_async: bool
    can_unwind: bool = True
    """False inside a tool or a user's own task, which a replay could not safely get back into."""
    delivery: Any = None
    """The message that is being received, which the next one that is sent may answer."""
    is_looking_back: bool = False
    """Its model calls are about the conversation, as for a summary, and are no turn in it."""
    handed_call: Any = None
    """The tool call that an override of `execute_function` is carrying out."""
    handed_question: dict[str, Any] | None = None
    """The details of the question that an override of `get_human_input` is answering."""
    begun_steps: list[Any] | None = None
    """The steps that a plain predicate has begun, while one is running."""
    _token: Token[ChatContext | None] | None = None

    def moved(self, *, lane: Lane | None = None, tally: Tally | None = None, can_unwind: bool = True) -> ChatContext:
        """A copy, for a block of code that needs a context of its own."""
        return ChatContext(
            self.chat,
            lane or self.lane,
            tally or self.tally,
            self.is_async,
            self.can_unwind and can_unwind,
            self.delivery,
            self.is_looking_back,
            self.handed_call,
            self.handed_question,
        )

    def branched(self, path: str) -> ChatContext:
        """Call this in the task that will work in the new lane."""
        return self.moved(lane=Lane(path))

    def __enter__(self) -> ChatContext:
        self._token = _context.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        assert self._token is not None
        _context.reset(self._token)
        self._token = None  # A connection that was opened in here keeps this context, and would keep the outer ones.


_context: ContextVar[ChatContext | None] = ContextVar("agentflow_chat", default=None)


def current() -> ChatContext:
    context = _context.get()
    assert context is not None, "the engine runs only inside a chat"
    return context


def here() -> ChatContext | None:
    """None outside any chat, also in a task that has outlived the run that started it."""
    context = _context.get()
    return None if context is None or context.chat.run.ended else context


def enclosing_run() -> Run | None:
    """Also an ended one: what its stray tasks do must stay as private as the run was."""
    context = _context.get()
    return context.chat.run if context else None


def new_run(options: Options, host: Host | None = None, outer: Run | None = None) -> Run:
    """A run that starts here: inside the current one, if there is one, and from the current chat's settings."""
    chat = owning_chat()
    return Run(options, Console(), host, outer or enclosing_run(), None if chat is None else chat.settings)


def leave_any_chat(ended_run: Run | None = None) -> None:
    """For a task that serves a run without being a part of any chat. It stays as private as `ended_run`."""
    if ended_run is None:
        _context.set(None)
        return
    memory, settings = Memory(ended_run.beginning), SettingsView(ended_run.settings_of)
    chat = Chat(ended_run, None, Journal(0), memory, settings, Tally())
    _context.set(ChatContext(chat, Lane(), chat.tally, True))


def owning_chat() -> Chat | None:
    """The chat that owns what the current code changes on agents. None if that is left on the agents themselves."""
    context = _context.get()
    if context is None:
        return None
    chat = context.chat
    if not chat.ended:
        return chat
    while chat.ended and chat.parent is not None:
        chat = chat.parent
    return None if chat.ended and chat.run.ended and not chat.run.has_private_history else chat


def memory() -> Memory | Outside:
    chat = owning_chat()
    return OUTSIDE if chat is None else chat.memory


def link(home: Home, peer: Any) -> Link:
    return memory().link(home, NOBODY if peer is None else peer)


def transcript(home: Home, peer: Any) -> list[Message]:
    """The messages, which whoever gets them may edit."""
    found, peer = memory(), NOBODY if peer is None else peer
    own = found.link(home, peer)
    own.listed = True
    if own.borrowed and isinstance(found, Memory):
        found.stop_borrowing((home, peer))
    return own.messages


def borrowed_transcript(home: Home, peer: Any) -> list[Message]:
    """The same list, to read or append to. A long session then costs no copy of each message."""
    found = memory().link(home, NOBODY if peer is None else peer)
    found.listed = True
    return found.messages


def make_editable(agent: Any, peer: Any, messages: list[Message]) -> None:
    """Call this before the user's code gets messages that may be a `borrowed_transcript`."""
    found = memory()
    own = found.own.get((agent._home, peer)) if isinstance(found, Memory) else None
    if own is not None and own.messages is messages:
        transcript(agent._home, peer)
