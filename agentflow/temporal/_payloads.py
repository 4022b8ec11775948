"""All that passes through Temporal: ids, positions in the queue, and counts. Text stays in the store."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._queue.graph import Graph, Mode, Outcome
from .._values.errors import ConfigError
from .._values.records import RunSpec

WORKFLOW = "agentflow.run.v2"
EARLIER_WORKFLOW = "agentflow.run.v1"
BEGIN, SHARE, NEWS, FINISH = "agentflow.begin", "agentflow.share", "agentflow.news", "agentflow.finish"
WAKE, REPORT = "wake", "report"

MOST_CHATS = 200_000
LARGEST_GRAPH = 1_000_000
"""Packed bytes. With the chats' states, that stays under Temporal's 2 MiB for a payload."""

ChatState = Outcome | Literal["waiting", "at_work"]


@dataclass(frozen=True)
class AttemptId:
    run_id: str
    number: int
    """The run's, in the store. It stands for the scope, which may name a person and must be erasable."""
    token: str
    """The same through continue-as-new, and new for each resume or wake."""
    since: int = 0
    """The `seq` of the run's last event before this attempt."""


@dataclass(frozen=True)
class Board:
    """Where an attempt stands."""

    attempt: AttemptId
    graph: str
    limit: int
    cursor: tuple[int, float]
    states: str
    """Packed, by position."""
    done_before: str
    """Packed positions of chats whose stored result stands with no replay."""
    growth: str = ""
    """Packed pairs of an entry's position and its number of items, in the order in which they were added."""


@dataclass(frozen=True)
class Start:
    run_id: str
    number: int
    heartbeat_timeout: float
    board: Board | None = None


class Chain(NamedTuple):
    """A chat that is ready, and after it those that wait only for the one before."""

    chats: list[int]
    item: int | None
    """The number of an item. The one chat is then its entry."""
    has_items: bool
    """The items of the first chat have ended, and it is to collect their results."""
    cut_offs: int
    """How often the first chat has lost its worker."""

    def collects(self, chat: int) -> bool:
        return self.has_items and chat == self.chats[0]


@dataclass(frozen=True)
class Share:
    attempt: AttemptId
    id: str
    chains: str
    """Packed."""


class Ending(NamedTuple):
    """How a worker left a chat. The chain goes on only after an outcome."""

    chain: int
    chat: int
    state: Outcome | Literal["waiting", "has_items", "returned"]
    items: int = 0

    @property
    def is_outcome(self) -> bool:
        return self.state not in ("waiting", "has_items", "returned")


@dataclass(frozen=True)
class Report:
    """A share signals these while it works, and returns the last."""

    share_id: str
    endings: str
    """Packed. One may come twice."""
    is_stopped: bool


@dataclass(frozen=True)
class News:
    chats: list[int]
    cursor: tuple[int, float]
    items: list[tuple[int, int]] = field(default_factory=list)
    """Each as its entry's position and its number."""


def pack(value: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()


def unpack(packed: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(packed)))


def unpack_chains(packed: str) -> list[Chain]:
    return [Chain(*fields) for fields in unpack(packed)]


def pack_states(states: dict[int, ChatState]) -> str:
    return pack([states.get(chat) for chat in range(max(states, default=-1) + 1)])


def unpack_states(packed: str) -> dict[int, ChatState]:
    return {chat: state for chat, state in enumerate(unpack(packed)) if state is not None}


def pack_graph(spec: RunSpec) -> str:
    """Each prerequisite as its distance from the one before, which packs the usual shapes into very little."""
    positions = {chat.chat_id: position for position, chat in enumerate(spec.chats)}
    steps, previous = [], 0
    for chat in spec.chats:
        row = []
        for position in sorted(positions[chat_id] for chat_id in chat.prerequisites):
            row.append(position - previous)
            previous = position
        steps.append(row)
    if spec.mode in ("flow", "batch"):
        steps.append([])  # A flow's function is one task with all its chats, and a batch's rows are its task's items.
    if spec.mode == "batch" and spec.inputs and len(spec.inputs["rows"]) > MOST_CHATS:
        raise ConfigError(f"A batch on Temporal has at most {MOST_CHATS:,} rows: split it into several runs.")
    packed = pack([spec.mode, steps])
    if len(steps) > MOST_CHATS or len(packed) > LARGEST_GRAPH:
        raise ConfigError(
            f"A run on Temporal has at most {MOST_CHATS:,} chats, whose prerequisites pack into {LARGEST_GRAPH:,} "
            f"bytes. This one has {len(steps):,} in {len(packed):,} bytes: split it into several runs."
        )
    return packed


def unpack_graph(packed: str) -> Graph:
    mode: Mode
    mode, steps = unpack(packed)
    position = 0
    prerequisites = [tuple([position := position + step for step in row]) for row in steps]
    return Graph(mode, range(len(steps)), prerequisites)
