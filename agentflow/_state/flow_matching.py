"""Which recorded call a resumed flow's call repeats. It goes by what is asked and by whom, and never by when."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any

from pydantic import BaseModel

from .._queue.reach import cells_of
from .._replay.journal import digest
from .._values.results import ChatId, ChatResult
from .flow_calls import Call
from .lines import Position

_PLAIN = (str, int, float, bool, bytes)
_MOST_CAPTURED = 200
_MOST_ROLES_GIVEN = 100
"""Each takes a pause in the replay. After these, tasks that ask the same get the recorded calls as they come."""
_SAME_VALUES = 1
"""The last of a call's `_keys` in which nothing but its position may differ."""


def given_to(function: Callable[..., Any]) -> list[str]:
    """A step has no arguments, so what its function captured stands for them. This is its `Call.given`."""
    given: list[Any] = []
    if isinstance(function, partial):
        given, function = [*function.args, *function.keywords.values()], function.func
    if isinstance(function, MethodType):
        given.append(function.__self__)
    elif isinstance(function, FunctionType):
        given += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *cells_of(function)]
    direct = [value for value in given if type(value) in _PLAIN]
    inside = [value for value in given if type(value) not in _PLAIN]
    for value in inside:
        inside.extend(islice(_contents(value), max(0, _MOST_CAPTURED - len(inside))))
    return [digest(direct), digest([value for value in inside if type(value) in _PLAIN])]


def _contents(value: Any) -> list[Any]:
    if isinstance(value, ChatResult):
        return [value.summary]  # Its cost differs in a replay.
    if type(value) in (dict, list, tuple):
        first = list(islice(value.values() if type(value) is dict else value, _MOST_CAPTURED))
        return first if len(first) == len(value) else [len(value), *first]
    if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        names = vars(value) if isinstance(value, BaseModel) else [field.name for field in fields(value)]
        return [getattr(value, name, None) for name in names]
    return [str(value)] if isinstance(value, PurePath) else []


def _keys(call: Call) -> list[Hashable]:
    """What the call has in common with one that it may repeat, from the most to the least."""
    request, position = call.request, call.position
    if call.given is None:
        return [(request, position), (request,)]
    parts = (tuple(call.given), call.given[0], None)
    return [(request, at, part) for part in parts for at in (position, None)]


def _shared_ending(one: Position, other: Position) -> int:
    """How many of their last numbers are the same. Tasks that two parents started alike differ only before those."""
    size = 0
    while size + 1 < min(len(one), len(other)) and one[-1 - size] == other[-1 - size]:
        size += 1
    return size


def _likeness(one: Position, other: Position) -> tuple[bool, int]:
    return len(one) == len(other), _shared_ending(one, other)


class Roles:
    """Where in the record each task stands, once tasks have turned out to do each other's work."""

    def __init__(self) -> None:
        self._recorded: dict[Position, Position] = {}

    def as_recorded(self, position: Position) -> Position:
        for size in range(len(position) if self._recorded else 0, 0, -1):
            if (start := self._recorded.get(position[:size])) is not None:
                return start + position[size:]
        return position

    def note(self, position: Position, recorded: Position) -> None:
        """A task stands for another, and so do the tasks around it that the same parent started."""
        shared = _shared_ending(position, recorded)
        parent, recorded_parent = position[: len(position) - shared], recorded[: len(recorded) - shared]
        self._recorded.pop(position, None)
        self._recorded[parent] = recorded_parent
        if self.as_recorded(position) != recorded:
            self._recorded[position] = recorded
        if len(parent) > 1 and parent[:-1] == recorded_parent[:-1]:
            self._recorded.setdefault(recorded_parent, parent)  # Most likely the two have changed places.


class Unasked:
    """The recorded calls that this attempt has not come to yet.

    At first only the same request at the same point of the same task is a match. Looser ones are allowed once the
    replay cannot go on without them, as when workers have split a shared queue in another way.
    """

    def __init__(self, calls: Iterable[Call]) -> None:
        self.calls = {call.id: call for call in calls}
        self.required = {call.id: call for call in self.calls.values() if not call.is_optional}
        self.has_guessed = False
        """A task got the call that another had made, so positions no longer say what a task should ask."""
        self.roles = Roles()
        self._loosest = {False: 0, True: 0}
        """The last key that may be used, for calls other than steps and for steps."""
        self._times_asked = Counter(call.request for call in self.calls.values())
        self._twins: Counter[Hashable] = Counter()
        self._roles_to_give = _MOST_ROLES_GIVEN
        self._by_key: dict[Hashable, deque[Call]] = defaultdict(deque)
        for call in self.calls.values():
            keys = _keys(call)
            self._twins[keys[_SAME_VALUES]] += 1
            for key in keys:
                self._by_key[key].append(call)

    def match(self, wanted: Call, *, is_last_chance: bool, is_awaited: Callable[[Call], bool]) -> Call | None:
        """`is_awaited` tells whether the task that first made a call is still on its way to it."""
        keys, is_main = list(enumerate(_keys(wanted))), wanted.made_by == "main"
        if is_main:  # It has one order, so its position says more than captured variables, which steps may change.
            keys = keys[::2] + keys[1::2]
        for level, key in keys:
            call = self._first(level, key)
            if call is None:
                continue
            is_own = is_main and call.made_by == "main"
            if call.position != wanted.position and self._times_asked[call.request] > 1 and is_awaited(call):
                continue  # Many tasks ask this, so the wanted call is more likely a new one.
            if level == _SAME_VALUES and not is_last_chance and self._needs_its_role(wanted):
                continue
            if is_own or is_last_chance or level <= self._loosest[wanted.given is not None]:
                self.has_guessed |= not is_own and call.position != wanted.position
                return call
        return None

    def has_request_of(self, wanted: Call) -> bool:
        return self._first(0, _keys(wanted)[-1]) is not None

    def give_role(self, due: Call, waiting: Mapping[Call, Position]) -> bool:
        """Of the tasks that wait with the due call's request, let the most alike stand for the one that made it.

        `waiting` has each task's own position. Only this keeps the answers apart where several asked the same.
        """
        key = _keys(due)[_SAME_VALUES]
        twins = [at for call, at in waiting.items() if _keys(call)[_SAME_VALUES] == key and self._needs_its_role(call)]
        if twins:
            self.roles.note(max(twins, key=partial(_likeness, due.position)), due.position)
            self._roles_to_give -= 1
            self.has_guessed = True
        return bool(twins)

    def stop_giving_roles(self) -> bool:
        """For a replay that cannot tell who is next. False if it had stopped already."""
        left, self._roles_to_give = self._roles_to_give, 0
        return left > 0

    def _needs_its_role(self, wanted: Call) -> bool:
        return self._roles_to_give > 0 and wanted.made_by == "task" and self._twins[_keys(wanted)[_SAME_VALUES]] > 1

    def loosen(self, due: Call, waiting: Iterable[Call], *, only_position: bool) -> bool:
        """Allow as little more as gives one of the waiting calls this recorded one. False if nothing does."""
        keys, is_step = set(_keys(due)), due.given is not None
        levels = (level for call in waiting for level, key in enumerate(_keys(call)) if key in keys)
        level = min(levels, default=0)
        if level <= self._loosest[is_step] or (only_position and level > _SAME_VALUES):
            return False
        self._loosest[is_step] = level
        return True

    def remove(self, call: Call) -> None:
        del self.calls[call.id]
        self.required.pop(call.id, None)

    def _first(self, level: int, key: Hashable) -> Call | None:
        calls = self._by_key.get(key)
        while calls and (calls[0].id not in self.calls or (calls[0].is_stale and level > _SAME_VALUES)):
            calls.popleft()
        return calls[0] if calls else None


class Edits:
    """The calls from before a deploy that has edited the flow's texts. What they said and heard stands."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self.taken: dict[str, tuple[Call, Call]] = {}
        """By their recorded requests, those that were taken, each with its edited form."""
        self._at: dict[tuple[Position, str], list[Call]] = defaultdict(list)
        self._with_word: dict[tuple[str, str], list[Call]] = defaultdict(list)
        for call in calls:
            self._at[call.position, call.shape].append(call)
            for word in _words(call):
                self._with_word[call.shape, word].append(call)

    def earlier_form(self, wanted: Call, unasked: dict[ChatId, Call]) -> Call | None:
        """The same agents' call at the same point of the same task, unless its words show that it is another."""
        call = next((call for call in self._at.get((wanted.position, wanted.shape), ()) if call.id in unasked), None)
        is_main = wanted.made_by == "main"
        if call is None or not (wanted.is_chat or is_main):
            return None
        votes = self._sole_users(wanted)
        if votes[call] < max(votes.values(), default=0):
            return None
        if not is_main and not votes[call] and self._sole_users(call):
            return None  # A worker may have come to another item of a shared queue.
        self.taken[call.request] = (call, wanted)
        return call

    def _sole_users(self, call: Call) -> Counter[Call]:
        """For each recorded call, how many of this call's words no other one has."""
        users = (self._with_word.get((call.shape, word), ()) for word in _words(call))
        return Counter(calls[0] for calls in users if len(calls) == 1)


def _words(call: Call) -> set[str]:
    return set(re.findall(r"\w+", call.text))
