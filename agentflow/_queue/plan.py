"""From a queue to a graph of checked entries, before anything is paid for."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from numbers import Number
from typing import Any

from .._values.errors import AgentflowError, ConfigError
from .._values.records import FLOW_ID, PlannedChat
from .._values.results import ChatId, ChatResult
from .._values.spelling import suggestion
from .batch import Batch
from .entry import EXCLUDED, Entry, check_spelling, read_entry
from .flow import FlowFunction
from .graph import Graph, Mode
from .participant import Participant, own_method

Queue = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Plan:
    entries: list[Entry]
    graph: Graph
    lone: bool = False
    """It is one `initiate_chat` call, not a queue."""
    inputs: Mapping[str, Any] | None = None
    flow: FlowFunction | None = None
    """A flow has no entries. Its graph has one task, which is the function."""
    batch: Batch | None = None
    """A batch has none either. Its one task starts the rows."""

    @classmethod
    def of_flow(cls, flow: FlowFunction, inputs: Mapping[str, Any] | None) -> Plan:
        flow.arguments(inputs)
        return cls([], Graph("flow", [FLOW_ID], [()]), flow=flow)

    @property
    def function_name(self) -> str | None:
        """That of the flow which it runs, once or for each row."""
        work = self.flow if self.batch is None else self.batch.work
        return work.name if isinstance(work, FlowFunction) else None

    @property
    def is_parallel(self) -> bool:
        """Some chats do not wait for each other."""
        return self.batch is not None or max(self.graph.height, default=0) + 1 < len(self.entries)

    @property
    def is_silent(self) -> bool:
        return all(entry.silent for entry in self.entries)

    def by_id(self, results: Mapping[int, ChatResult]) -> dict[ChatId, ChatResult]:
        return {self.graph.ids[chat]: results[chat] for chat in sorted(results)}

    def attach_results(self, error: BaseException, results: Mapping[int, ChatResult]) -> None:
        """An error that stops a queue has the results so far, unless the user's class has its own `results`."""
        has_own_results = hasattr(error, "results") and not isinstance(error, AgentflowError)
        if isinstance(error, Exception) and not has_own_results:
            with suppress(AttributeError):  # The user's exception is frozen.
                error.results = self.by_id(results)  # type: ignore[attr-defined]

    def carryover(self, chat: int, results: Mapping[int, ChatResult]) -> list[Any]:
        """The entry's own carryover, then the summaries of the finished chats before it."""
        context = self.entries[chat].context
        own = context.get("carryover") or []
        excluded = context.get(EXCLUDED) or ()
        names = self.graph.ids if self.graph.mode == "graph" else range(chat)
        carried = [
            result.summary
            for earlier in self.graph.sources(chat)
            if results[earlier].status == "done" and names[earlier] not in excluded
            for result in (results[earlier].items if self.entries[earlier].for_each is not None else [results[earlier]])
        ]
        return [*([own] if isinstance(own, str) else own), *carried]

    def outline(self) -> list[PlannedChat]:
        ids = self.graph.ids
        return [
            PlannedChat(entry.chat_id, tuple(ids[i] for i in needed), entry.sender.name, entry.recipient.name)
            for entry, needed in zip(self.entries, self.graph.prerequisites, strict=False)
        ]

    def agents(self) -> Iterator[tuple[Entry, Participant]]:
        """Each agent once, group members and nested agents too, with the first entry that reaches it."""
        seen: set[int] = set()
        for entry in self.entries:
            reached = [entry.sender, entry.recipient]
            for agent in reached:
                if id(agent) not in seen:
                    seen.add(id(agent))
                    reached.extend(agent._companions())
                    yield entry, agent


def make_plan(
    queue: Queue,
    *,
    is_async: bool,
    inputs: Mapping[str, Any] | None = None,
    mode: Mode | None = None,
    lone: bool = False,
) -> Plan:
    """With `inputs`, str messages are templates. `mode` is that of a stored run, which keeps it."""
    _check_shape(queue)
    has_ids = [keys.get("chat_id") is not None for keys in queue]
    if any(keys.get("prerequisites") is not None for keys in queue) and not lone:
        mode = "graph"
    mode = mode or ("graph" if is_async and any(has_ids) else "chain")
    if mode == "graph" and any(has_ids) and not all(has_ids):
        raise ConfigError(f"Entry {has_ids.index(False)} has no `chat_id`. In a graph, all entries have one or none.")
    positions = _positions(queue)
    ids = list(positions)
    entries, prerequisites = [], []
    for position, (keys, chat_id) in enumerate(zip(queue, ids, strict=True)):
        try:
            entries.append(read_entry(keys, chat_id, inputs, positions))
            before = (position - 1,) if position else ()
            prerequisites.append(_prerequisites(keys, positions) if mode == "graph" and not lone else before)
            if not lone:
                _check_exclusions(keys, position, positions, mode)
        except ConfigError as error:
            error.args = (f"Chat {chat_id!r}: {error}",)
            raise
    _check_item_ids(entries)
    return Plan(entries, Graph(mode, ids, prerequisites), lone, inputs)


def check_nested(queue: Queue) -> None:
    """What can be said of a nested queue when it is registered, before the outer chat pays for anything."""
    _check_shape(queue)
    positions = _positions(queue)
    for chat_id, keys in zip(positions, queue, strict=True):
        try:
            check_spelling(keys, positions)
            # Whether it runs as a chain or as a graph is known only when it runs.
            for name in keys.get(EXCLUDED) or ():
                if not _is_among(name, positions) and not _is_among(name, range(len(queue))):
                    raise ConfigError(f"{name!r} in `{EXCLUDED}` names no chat.{suggestion(name, positions)}")
        except ConfigError as error:
            error.args = (f"Nested chat {chat_id!r}: {error}",)
            raise


def check_models(plan: Plan) -> None:
    for entry, agent in plan.agents():
        client = agent._seen_settings.client
        if client is not None and own_method(client, "create") is None:
            try:
                client._models.check()
            except ConfigError as error:
                error.args = (f"Chat {entry.chat_id!r}, agent {agent.name!r}: {error}",)
                raise


def _check_item_ids(entries: list[Entry]) -> None:
    stems = [str(entry.chat_id) for entry in entries if entry.for_each is not None]
    taken = set(stems)
    if len(taken) < len(stems):
        raise ConfigError("Two entries with `for_each` have ids that read the same, and so would their items.")
    for entry in entries if taken else ():
        stem, _, number = str(entry.chat_id).rpartition("/")
        if stem in taken and number.isdigit():
            raise ConfigError(f"The chat id {entry.chat_id!r} is kept for an item of the chat {stem!r}.")


def _check_shape(queue: object) -> None:
    if not isinstance(queue, Sequence) or isinstance(queue, str):
        raise ConfigError(f"A chat queue is a list of dicts, not {type(queue).__name__}.")
    for position, keys in enumerate(queue):
        if not isinstance(keys, Mapping):
            raise ConfigError(f"Entry {position} of the queue must be a dict, not {type(keys).__name__}.")


def _positions(queue: Queue) -> dict[ChatId, int]:
    """A missing id is the position, or else, if another entry was given that, a number past the queue's end."""
    given = {keys["chat_id"] for keys in queue if _is_id(keys.get("chat_id"))}
    spare = (number for number in count(len(queue)) if number not in given)
    positions: dict[ChatId, int] = {}
    for position, keys in enumerate(queue):
        if (chat_id := keys.get("chat_id")) is None:
            chat_id = next(spare) if position in given else position
        if chat_id == FLOW_ID:
            raise ConfigError(f"Entry {position}: the chat id {FLOW_ID!r} is kept for flows.")
        if not _is_id(chat_id):
            raise ConfigError(f"Entry {position}: `chat_id` must be an int or a str, not {chat_id!r:.80}.")
        if positions.setdefault(chat_id, position) != position:
            raise ConfigError(f"Entries {positions[chat_id]} and {position} both have the chat id {chat_id!r}.")
    return positions


def _prerequisites(keys: Mapping[str, Any], positions: dict[ChatId, int]) -> tuple[int, ...]:
    listed = keys.get("prerequisites") or ()
    for chat_id in listed:
        if not _is_id(chat_id) or chat_id not in positions:
            raise ConfigError(f"its prerequisite {chat_id!r} is not in the queue.{suggestion(chat_id, positions)}")
    found = dict.fromkeys(positions[chat_id] for chat_id in listed)
    # A set's order differs between processes, which would change the carryover of a resumed run.
    return tuple(sorted(found) if isinstance(listed, set | frozenset) else found)


def _check_exclusions(keys: Mapping[str, Any], position: int, positions: dict[ChatId, int], mode: Mode) -> None:
    """An exclusion that misses would send the very text that was to be withheld."""
    for name in keys.get(EXCLUDED) or ():
        if mode == "graph":
            if not _is_among(name, positions):
                raise ConfigError(f"{name!r} in `{EXCLUDED}` names no chat.{suggestion(name, positions)}")
            continue
        is_an_earlier_id = _is_among(name, positions) and positions[name] < position
        if not _is_among(name, range(position if is_an_earlier_id else len(positions))):
            hint = f" That chat's is {positions[name]}." if is_an_earlier_id else ""
            raise ConfigError(f"{name!r} in `{EXCLUDED}` names no chat. A chain's chats go by their positions.{hint}")


def _is_among(name: object, known: Container[object]) -> bool:
    return isinstance(name, Number | str) and name in known


def _is_id(value: object) -> bool:
    return isinstance(value, int | str) and not isinstance(value, bool)
