"""What the engine writes to a store, and what it needs back to resume."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from .budget import Budget, Grant, Quote
from .calls import SharedLimits
from .events import BaseEvent, MessageSent, Question
from .messages import Message
from .results import ChatId, ChatResult, RunStatus
from .usage import Usage

FLOW_ID = "(flow)"
"""Stands for a chat's id in the records of what a flow's own code does, and of its value."""
BATCHES_ID = "(batches)"
"""Stands for a chat's id in the records of what is at a provider's batch API."""
BATCH_CHARGE = "batch-"
"""Starts the id of a charge for a request to a batch API, which outlives the process that made it."""

SWARM_OUTCOME = "swarm_outcome"
"""Where in the state a swarm leaves its outcome for a resumed flow. As one text of JSON, it is never merged."""
SUMMARIES = ("\nsummaries", "")
"""The transcript of a session that lists the summaries of its older messages. No agent's name holds a newline."""
SESSION_STATE = ("", "\nstate")
"""The transcript of a session that lists each turn's patch to the state."""
USERS_CODE = ("tool", "executor", "step")
"""The kinds of the effects that run the user's code, or a model's."""
SHORTEST_QUOTE = 16
"""A shorter text may stand inside another by chance."""

Histories = dict[tuple[str, str], list[Message]]
"""Transcripts by the names of the agent that holds one and of its peer."""


@dataclass(frozen=True, slots=True)
class PlannedChat:
    chat_id: ChatId
    prerequisites: tuple[ChatId, ...]
    """In a chain, just the chat before."""
    sender: str
    recipient: str


@dataclass(frozen=True, slots=True)
class RunSpec:
    run_id: str
    scope: str | None
    mode: Literal["chain", "graph", "flow", "batch"]
    chats: Sequence[PlannedChat]
    """Those that are known before it starts. Each later one comes in a `graph_changed` event."""
    inputs: dict[str, Any] | None = None
    session: str | None = None
    flow: str | None = None
    """The `Runtime` flow that it runs."""
    source: str | None = None
    """`FILE.py:NAME`, if the CLI started it."""
    options: dict[str, Any] = field(default_factory=dict)
    """JSON for whoever resumes it: `budget`, `on_error`, `on_change`, `max_concurrency`."""
    function: str | None = None
    """The name of its flow's function, if a program ran that itself and so there is no `flow` or `source`."""


@dataclass(slots=True)
class Effect:
    """A journal row. Writing the same chat and key again replaces it."""

    chat_id: ChatId
    key: str
    lane: str
    position: int | None
    """Its turn in its lane; None if it came from a task that the user's code started."""
    kind: str
    name: str
    fields: dict[str, str]
    """A short hash of each part of the request, to say which part changed."""
    state: Literal["started", "retry", "done"]
    """`started` is an intent with no result. `retry` is one that the user allowed to run again."""
    arguments: str | None = None
    value: Any = None
    inner: dict[str, Any] | None = None
    """The usage and answers of the chats inside it, which a replay does not run."""


@dataclass(frozen=True, slots=True)
class Forget:
    """Drop journal rows that a changed chat no longer reaches."""

    chat_id: ChatId
    keys: Sequence[str]


@dataclass(slots=True)
class Sent:
    """The request that a charge is for."""

    body: bytes
    call_id: str
    started_at: float
    seconds: float


@dataclass(slots=True)
class Charge:
    """A ledger row. One with the id of a `reserved` row settles it; if it is `unsent`, no row is left."""

    id: str
    chat_id: ChatId
    agent: str
    kind: Literal["reserved", "paid", "failed", "possibly_billed", "unsent", "cached", "replayed"]
    usage: Usage
    sent: Sent | None = None


@dataclass(frozen=True, slots=True)
class Withdraw:
    """Take back the open questions of a chat that its flow has cancelled."""

    chat_id: ChatId


@dataclass(frozen=True, slots=True)
class Reclaim:
    """Undo the writing off of batch requests as possibly billed, since their outcome will be known after all."""

    charge_id: str | None = None
    """None stands for all of the run's."""


@dataclass(frozen=True, slots=True)
class ChatRecord:
    """A chat's result. It replaces any earlier one."""

    result: ChatResult
    histories: Histories | None = None
    """Its agents' transcripts, when chats in other processes follow it."""


@dataclass(frozen=True, slots=True)
class Turn:
    """What one chat added to its run's session. It replaces what an earlier attempt at that chat added."""

    chat_id: ChatId
    position: int
    """The chat's place in its queue's order."""
    added: Histories
    beginnings: Histories = field(default_factory=dict)
    """What these transcripts start with, unless the session has them already."""
    is_whole: bool = True
    """False if the chat failed, was cancelled or waits."""


@dataclass(frozen=True, slots=True)
class Place:
    """Where a run has left its scope's data outside the store."""

    kind: Literal["folder", "disk cache", "memory cache", "redis cache"]
    address: str
    """It holds no password."""
    key: str = ""


Record = Place | BaseEvent | Effect | Forget | Charge | Reclaim | ChatRecord | Turn | Withdraw


@dataclass(slots=True)
class RecordedChat:
    result: ChatResult | None = None
    effects: list[Effect] = field(default_factory=list)
    messages: list[MessageSent] = field(default_factory=list)
    replaced: set[int] = field(default_factory=set)
    """The `seq`s of those messages that are no longer in its history."""
    histories: Histories | None = None
    fresh_failure: str | None = None
    """The class and text of the chat's error, if the run has not ended since it failed."""
    has_lost_history: bool = False
    """A turn of its session that it saw has been deleted since."""


@dataclass(frozen=True, slots=True)
class Answer:
    text: str | None
    """None if the question expired."""


class RunLog(SharedLimits, Protocol):
    """The right to write one run, or one chat of it, for as long as its lease holds.

    Every method works from any thread and any event loop, even while the loop that opened it is blocked.
    """

    earlier: RunSpec | None
    """The run as it was stored before this claim; None for a new run."""
    earlier_status: RunStatus | None
    last_seq: int
    on_commit: Callable[[Sequence[BaseEvent]], None] | None
    """Gets stored events in order, with `seq` set, before a `flush` that covers them returns. Any thread."""

    def post(self, *records: Record) -> None:
        """Queue records, which commit together, in order and soon. The caller does not change them afterwards."""

    async def flush(self) -> None:
        """Wait until all that was posted is durable. After one failed write, this always raises."""

    async def begin(self, spec: RunSpec) -> None:
        """Mark an earlier run as running again, with this plan and these options."""

    async def recorded(self, chat_id: ChatId) -> RecordedChat: ...

    async def row_statuses(self) -> dict[str, str]:
        """Those of a batch's rows that have begun, by the ids of their records."""

    async def wait_for_turn(self) -> None:
        """Return once the earlier runs of its session have ended."""

    async def session(self) -> Histories:
        """The session's transcripts as they were when the run began. They are for reading only."""

    async def code_folder(self, holder: str | None = None) -> tuple[Path, str | None]:
        """The folder for the code of the run or its session, and the first subfolder named as its files' `holder`."""

    async def turns(self) -> dict[ChatId, Histories]:
        """What each of this run's chats has added to its session."""

    async def reserve(self, charge: Charge, budget: Budget, quote: Quote) -> Grant | None:
        """Apply `budget.admit` in a transaction, and store `charge` with the amounts that it grants."""

    async def ask(self, question: Question) -> Answer | None:
        """Store the question and its event unless it is known. Returns its answer, if it has one."""

    async def answered(self, question_ids: Collection[str]) -> set[str]:
        """Those of these questions that are answered or expired."""

    async def keep_alive(self) -> None:
        """Renew the lease until cancelled. Raises `RunBusy` if it is lost."""

    async def park(self, question_ids: Collection[str]) -> bool:
        """Release the run as waiting, with its event, unless one of these is answered or expired."""

    async def release(self, status: RunStatus | None, error: str | None = None) -> None:
        """Commit what is posted, set the status with its `run_ended` event, and give up the lease.

        With None the status stays, so a run that was running is left for another owner.
        """
