"""The work, and who does each."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace
from typing import Any

from environments import AG2, IN_QUEUE_ORDER, LANGGRAPH, OURS, PEERS, SOCKETS, TUNABLE, Entrant
from script import CALLS

Graph = list[tuple[int, list[int]]]
"""Each chat's milliseconds and prerequisites."""

SHAPES = ("wide", "deep", "fan-in")


@dataclass(frozen=True)
class Workload:
    name: str
    task: dict[str, Any]
    calls: int
    """What the model must count, with the warm-up chat."""
    entrants: tuple[Entrant, ...]
    tls: bool = False
    ideal: float | None = None
    """Seconds on the critical path."""
    timeouts: int = 1
    """How many times the usual time a run may take."""


def workloads(*, quick: bool, tuned: tuple[Entrant, ...]) -> list[Workload]:
    chats, runs, size, entries, wait = (10, 5, 12, 20, 10) if quick else (1000, 500, 200, 10_000, 200)
    many = {"kind": "chats", "count": chats, "milliseconds": wait, "stream": False}
    calls = (chats + 1) * CALLS
    chains = [four_chains(slow=5 * wait, fast=wait // 2)]
    randoms = [random_graph(size, wait, seed) for seed in range(3)]
    service = {"kind": "service", "count": runs, "milliseconds": 5 * wait}
    talk = {"kind": "conversations", "count": runs, "milliseconds": 10 * wait}
    unstored = replace(OURS, name="agentflow, no store", stored=False)
    return [
        Workload("chats", many, calls, (OURS, SOCKETS, *tuned, *PEERS)),
        Workload("tls", many, calls, (OURS, SOCKETS, *tuned), tls=True),
        Workload("stream", many | {"stream": True}, calls, (OURS, SOCKETS, *tuned), tls=True),
        _graphs("chains", chains, [None], (OURS, SOCKETS, LANGGRAPH, AG2)),
        _graphs("random", randoms, [None], (OURS, SOCKETS, LANGGRAPH)),
        _graphs("chains-limited", chains, [2, 3], (OURS, IN_QUEUE_ORDER)),
        _graphs("random-limited", randoms, [size // 12], (OURS, IN_QUEUE_ORDER)),
        *(
            Workload(f"{shape}-{label}", {"kind": "entries", "shape": shape, "count": count}, 0, (OURS,))
            for shape in SHAPES
            for label, count in (("small", entries), ("large", 10 * entries))
        ),
        Workload("startup", {"kind": "startup"}, CALLS, (unstored, *TUNABLE, AG2)),
        Workload("health", service, (runs + 1) * CALLS, (OURS, *tuned)),
        Workload("first-token", talk, (2 * runs + 1) * CALLS, (OURS, SOCKETS, *tuned, *TUNABLE), timeouts=4),
    ]


def _graphs(name: str, graphs: list[Graph], limits: list[int | None], entrants: tuple[Entrant, ...]) -> Workload:
    """Each graph under each limit, one after another."""
    task = {"kind": "graphs", "graphs": graphs, "limits": limits}
    ideal = sum(map(critical_path, graphs)) if limits == [None] else None
    return Workload(name, task, CALLS + len(limits) * sum(map(len, graphs)), entrants, ideal=ideal)


def four_chains(slow: int, fast: int) -> Graph:
    """Each chain is slow at a different step, so whoever runs a graph level by level waits at every level."""
    return [
        (slow if step == chain else fast, [4 * chain + step - 1] if step else [])
        for chain in range(4)
        for step in range(4)
    ]


def random_graph(size: int, mean: int, seed: int) -> Graph:
    """Each chat waits for up to three of those before it."""
    chance = random.Random(seed)
    return [
        (chance.randint(mean // 4, mean * 7 // 4), chance.sample(range(number), min(number, chance.randint(0, 3))))
        for number in range(size)
    ]


def critical_path(graph: Graph) -> float:
    ends: list[int] = []
    for milliseconds, prerequisites in graph:
        ends.append(milliseconds + max((ends[earlier] for earlier in prerequisites), default=0))
    return max(ends) / 1000
