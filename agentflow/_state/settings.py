"""An agent's settings, and what a chat changes in them.

A chat changes only its own copy. When it ends, the difference passes to the chats that wait for it, so that
two chats which each add a tool hand on both.
"""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from .._values.messages import Message, as_text, copied
from .._values.usage import Usage

if TYPE_CHECKING:
    from .._executors import CodeRunner
    from .._models import Models

ReplyEntry = dict[str, Any]
"""A registered reply function, in the shape of AutoGen's `_reply_func_list`, which programs edit."""

SCHEMA_KEYS = ("tools", "functions")
"""The keys of an `llm_config` that list what its model is offered."""


class Client(Protocol):
    """An `OpenAIWrapper` as the engine sees it."""

    _models: Models

    def _as_content(self, text: Any, config_index: int) -> Any: ...

    def _as_summary(self, text: str) -> str: ...

    def _count(self, usage: Usage) -> None: ...

    def _reconfigured(self, llm_config: Mapping[str, Any]) -> Client: ...

    def extract_text_or_completion_object(self, response: Any) -> list[Any]: ...


@dataclass(slots=True)
class Settings:
    """All that a callback can change through an agent's API."""

    system_message: list[Message] = field(default_factory=list)
    description: str = ""
    llm_config: Any = False
    client: Client | None = None
    cache: Any = None
    human_input_mode: str = "TERMINATE"
    default_auto_reply: Any = ""
    max_auto_replies: int = 0
    max_auto_replies_to: dict[Any, int] = field(default_factory=dict)
    function_map: dict[str, Callable[..., Any]] = field(default_factory=dict)
    reply_entries: Sequence[ReplyEntry] = ()
    """A tuple that agents share, until one of them needs a list of its own."""
    hooks: dict[str, list[Callable[..., Any]]] = field(default_factory=dict)
    input_guardrails: list[Any] = field(default_factory=list)
    output_guardrails: list[Any] = field(default_factory=list)
    code_runner: CodeRunner | None = None
    offered: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """The functions behind the tools in `llm_config`, by name."""
    finished_chats: Any = None
    stand_in: Any = None
    """The user of the latest `run()` that had no recipient."""
    state: dict[str, Any] = field(default_factory=dict)
    """Only the settings of `history.STATE` use it."""

    def copy(self, *, share_configs: bool = False) -> Settings:
        """With `share_configs`, reply functions keep the `config` objects that the program may also hold."""
        entries = self.reply_entries
        if isinstance(entries, list):
            entries = [entry.copy() for entry in entries]
            for entry in () if share_configs else entries:
                entry["config"] = _copied_config(entry["config"])
        return replace(
            self,
            system_message=copied(self.system_message),
            llm_config=copy.copy(copied(self.llm_config)),  # An `LLMConfig` copies its own parts.
            max_auto_replies_to=dict(self.max_auto_replies_to),
            function_map=dict(self.function_map),
            reply_entries=entries,
            hooks=copied(self.hooks),
            input_guardrails=list(self.input_guardrails),
            output_guardrails=list(self.output_guardrails),
            offered=dict(self.offered),
            state=copied(self.state),
        )


_FIELDS = [part.name for part in fields(Settings)]
_CONTAINERS = frozenset({dict, list, set, tuple, defaultdict, OrderedDict, Counter, deque})


def has_own_config(entry: ReplyEntry) -> bool:
    """Whether the function could change its `config`. Agents and groups keep their state in the chat already."""
    return entry["config"] is not None and not hasattr(entry["config"], "_home")


def _copied_config(config: Any) -> Any:
    if config is None or type(config) in _CONTAINERS or hasattr(config, "_home") or as_text(config) is not None:
        return _copied_containers(config)
    duplicate = copy.copy(config)
    if duplicate is not config:
        state = state_of(duplicate)
        if isinstance(state, dict):
            for key, value in list(state.items()):
                state[key] = _copied_containers(value)
    return duplicate


def _copied_containers(value: Any) -> Any:
    """Python's own containers are copied at any depth. Other objects, such as clients, are shared."""
    if type(value) not in _CONTAINERS:
        return value
    if isinstance(value, tuple):
        return tuple(map(_copied_containers, value))
    duplicate = value.copy()
    if isinstance(value, dict):
        for key, item in value.items():
            duplicate[key] = _copied_containers(item)
    elif not isinstance(value, set):
        duplicate.clear()
        duplicate.extend(map(_copied_containers, value))
    return duplicate


def state_of(config: Any) -> Any:
    """A container as it is, and any other object as the dict of its attributes."""
    if isinstance(config, dict | list | set | deque) or hasattr(config, "_home") or callable(config):
        return config
    if is_dataclass(config) and not hasattr(config, "__dict__"):
        return _SlotValues(config)
    return getattr(config, "__dict__", config)


class _SlotValues(dict[str, Any]):
    """It stands for the `__dict__` that a dataclass with slots lacks."""

    def __init__(self, owner: Any) -> None:
        super().__init__({part.name: getattr(owner, part.name, None) for part in fields(owner)})
        self._owner = owner

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        object.__setattr__(self._owner, name, value)


def is_same(old: Any, new: Any) -> bool:
    """Copies share all objects but containers, so others are compared by identity. An array's `==` would raise."""
    if old is new:
        return True
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return old.keys() == new.keys() and all(is_same(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple | deque) and isinstance(new, list | tuple | deque):
        return len(old) == len(new) and all(map(is_same, old, new))
    return type(old) is type(new) and isinstance(old, str | bytes | int | float | set) and old == new


def _is_same_entry(old: ReplyEntry, new: ReplyEntry) -> bool:
    return is_same_function(old, new) and is_same(state_of(old["config"]), state_of(new["config"]))


def is_same_function(old: ReplyEntry, new: ReplyEntry) -> bool:
    return all(is_same(old.get(key), new.get(key)) for key in ("reply_func", "trigger", "init_config"))


@dataclass(frozen=True, slots=True)
class Change:
    """One agent's settings as a chat found them and as it left them."""

    before: Settings
    after: Settings

    def changed_fields(self) -> list[str]:
        return [name for name in _FIELDS if not self._is_unchanged(name)]

    def _is_unchanged(self, name: str) -> bool:
        old, new = getattr(self.before, name), getattr(self.after, name)
        if name == "reply_entries":
            return len(old) == len(new) and all(map(_is_same_entry, old, new))
        return is_same(old, new)

    def apply(self, settings: Settings) -> None:
        """Make the same change in `settings`, and keep what other chats changed there."""
        after = self.after.copy()
        changed = self.changed_fields()
        for name in changed:
            merge: Callable[..., Any] = _MERGES.get(name, _last_wins)
            setattr(settings, name, merge(getattr(settings, name), getattr(self.before, name), getattr(after, name)))
        if "client" in changed and after.client and not is_same(settings.llm_config, after.llm_config):
            settings.client = after.client._reconfigured(dict(settings.llm_config))


def _last_wins(current: Any, before: Any, after: Any) -> Any:
    return after


def _merge_value(current: Any, before: Any, after: Any) -> Any:
    """Containers are changed in place, since the program may hold on to one that it passed as a `config`."""
    if is_same(before, after):
        return current
    values = (current, before, after)
    if all(isinstance(value, MutableMapping) for value in values):
        return _merge_mapping(current, before, after, _merge_value)
    if all(isinstance(value, set) for value in values):
        current -= before - after
        current |= after - before
        return current
    if all(isinstance(value, list | deque) for value in values):
        if not is_same(list(before), list(after)[: len(before)]):
            current.clear()
            before = ()
        current.extend(list(after)[len(before) :])
        return current
    return after


def _merge_mapping(current: Any, before: Any, after: Any, merge: Callable[..., Any] = _last_wins) -> Any:
    for key in before.keys() - after.keys():
        current.pop(key, None)
    for key, value in after.items():
        if key not in before:
            current[key] = merge(current[key], type(value)(), value) if _both_lists(current, key, value) else value
        elif not is_same(before[key], value):
            current[key] = merge(current[key], before[key], value) if key in current else value
    return current


def _both_lists(current: Mapping[Any, Any], key: Any, value: Any) -> bool:
    """Two chats have each begun a list under this key."""
    return type(value) is list and type(current.get(key)) is list


def _merge_members(
    current: Sequence[Any], before: Sequence[Any], after: Sequence[Any], same: Any = is_same
) -> list[Any]:
    """For lists in which nothing stands twice. What another chat added keeps its place."""
    merged = [new for new in after if not any(same(old, new) for old in before) or any(same(c, new) for c in current)]
    for position, member in enumerate(current):
        if not any(same(member, known) for known in (*before, *after)):
            merged.insert(position, member)
    return merged


def _merge_hooks(current: Any, before: Any, after: Any) -> Any:
    return _merge_mapping(current, before, after, _merge_members)


def _merge_llm_config(current: Any, before: Any, after: Any) -> Any:
    if not (current and before and after):
        return after
    schemas = {}
    for key in SCHEMA_KEYS:
        schemas[key] = _merge_mapping(
            schemas_by_name(current.get(key)), schemas_by_name(before.get(key)), schemas_by_name(after.get(key))
        )
    _merge_mapping(current, before, after)
    for key, by_name in schemas.items():
        if by_name:
            current[key] = list(by_name.values())
    return current


def schemas_by_name(schemas: Sequence[Message] | None) -> dict[Any, Message]:
    return {schema.get("function", schema).get("name", schema.get("type")): schema for schema in schemas or ()}


def _merge_reply_entries(current: Any, before: Any, after: Any) -> list[ReplyEntry]:
    merged = _merge_members(current, before, after, is_same_function)
    unmatched_current, unmatched_before = list(current), list(before)
    for entry in filter(has_own_config, merged):
        held, old = _take_same(unmatched_current, entry), _take_same(unmatched_before, entry)
        if held is not None and old is not None:
            state = state_of(held["config"])
            if _merge_value(state, state_of(old["config"]), state_of(entry["config"])) is state:
                entry["config"] = held["config"]
    return [entry | {"trigger": copied(entry["trigger"])} for entry in merged]


def _take_same(entries: list[ReplyEntry], wanted: ReplyEntry) -> ReplyEntry | None:
    for position, entry in enumerate(entries):
        if is_same_function(entry, wanted):
            return entries.pop(position)
    return None


def patch_between(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """JSON that says, for each key that changed, how to make the same change."""
    patch: dict[str, Any] = {key: ["remove", None] for key in before if key not in after}
    for key, new in after.items():
        if key in before and is_same(before[key], new):
            continue
        old = before.get(key)
        if key not in before and type(new) in (dict, list):
            old = type(new)()
        if type(old) is type(new) is dict:
            patch[key] = ["merge", patch_between(old, new)]
        elif type(old) is type(new) is list and is_same(old, new[: len(old)]):
            patch[key] = ["append", copied(new[len(old) :])]
        else:
            patch[key] = ["set", copied(new)]
    return patch


def apply_patch(state: dict[str, Any], patch: dict[str, Any]) -> None:
    """It keeps what another chat changed under other keys, or appended to the same list."""
    for key, (action, value) in patch.items():
        if action == "remove":
            state.pop(key, None)
        elif action == "merge":
            if type(state.get(key)) is not dict:
                state[key] = {}
            apply_patch(state[key], value)
        elif action == "append" and type(state.get(key)) is list:
            state[key].extend(copied(value))
        else:
            state[key] = copied(value)


def _merge_state(current: Any, before: Any, after: Any) -> Any:
    apply_patch(current, patch_between(before, after))
    return current


_MERGES: dict[str, Callable[..., Any]] = {
    "state": _merge_state,
    "llm_config": _merge_llm_config,
    "max_auto_replies_to": _merge_mapping,
    "function_map": _merge_mapping,
    "offered": _merge_mapping,
    "hooks": _merge_hooks,
    "input_guardrails": _merge_members,
    "output_guardrails": _merge_members,
    "reply_entries": _merge_reply_entries,
}
