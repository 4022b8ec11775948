"""A chat's or a tool's changes to agents as JSON, for a replay that does not run the code which made them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._values.messages import copied, is_data
from .settings import (
    SCHEMA_KEYS,
    Change,
    ReplyEntry,
    Settings,
    apply_patch,
    has_own_config,
    is_same,
    is_same_function,
    patch_between,
    schemas_by_name,
    state_of,
)

_DATA = ("system_message", "description", "human_input_mode", "default_auto_reply", "max_auto_replies")
_NOT_NEEDED = ("finished_chats", "stand_in")


class NotData(Exception):
    """The change holds code or objects, such as a new tool's function. Its text names the setting."""


@dataclass(frozen=True, slots=True)
class StoredChange:
    """Only what changed is stored, since the rest of a config may hold keys."""

    data: dict[str, Any]

    @classmethod
    def of(cls, change: Change) -> StoredChange:
        data: dict[str, Any] = {}
        changed = change.changed_fields()
        for name in changed:
            before, after = getattr(change.before, name), getattr(change.after, name)
            if name in _DATA:
                data[name] = after
            elif name == "state":
                data[name] = patch_between(before, after)
            elif name == "reply_entries":
                data["configs"] = dict(_changed_configs(before, after))
            elif name == "llm_config":
                data["schemas"] = _changed_schemas(before, after)
            elif name in ("function_map", "offered") and all(before.get(key) is after[key] for key in after):
                data[name] = sorted(before.keys() - after.keys())
            elif name == "hooks" and not any([*before.values(), *after.values()]):
                continue  # Reading `hook_lists` makes the empty lists.
            elif name not in _NOT_NEEDED and not (name == "client" and "llm_config" in changed):
                raise NotData(name)
        if not is_data(data):
            raise NotData(" and ".join(changed))
        return cls(copied(data))

    def then(self, later: StoredChange) -> StoredChange:
        return StoredChange({"steps": [self.data, later.data]})

    def apply(self, settings: Settings) -> None:
        data = copied(self.data)
        for step in data.get("steps", ()):
            StoredChange(step).apply(settings)
        apply_patch(settings.state, data.get("state", {}))
        for name in data.keys() & _DATA:
            setattr(settings, name, data[name])
        for name in data.keys() & {"function_map", "offered"}:
            for removed in data[name]:
                getattr(settings, name).pop(removed, None)
        for label, entry in _labelled(settings.reply_entries):
            if label in data.get("configs", ()):
                _restore_config(entry, data["configs"][label])
        if "schemas" in data and settings.client is not None:
            for key, stored in data["schemas"].items():
                schemas = schemas_by_name(settings.llm_config.pop(key, None)) | schemas_by_name(stored["set"])
                kept = [schema for name, schema in schemas.items() if name not in stored["removed"]]
                if kept:
                    settings.llm_config[key] = kept
            settings.client = settings.client._reconfigured(dict(settings.llm_config))


def _changed_schemas(before: Any, after: Any) -> dict[str, Any]:
    if not (before and after):
        raise NotData("llm_config")
    changed = [key for key in {*before, *after} if not is_same(before.get(key), after.get(key))]
    if not set(changed) <= set(SCHEMA_KEYS):
        raise NotData("llm_config")
    stored = {}
    for key in changed:
        old, new = schemas_by_name(before.get(key)), schemas_by_name(after.get(key))
        updates = [schema for name, schema in new.items() if not is_same(old.get(name), schema)]
        stored[key] = {"set": updates, "removed": [name for name in old if name not in new]}
    return stored


def _labelled(entries: Any) -> Iterator[tuple[str, ReplyEntry]]:
    seen: Counter[str] = Counter()
    for entry in filter(has_own_config, entries):
        name = getattr(entry["reply_func"], "__qualname__", type(entry["reply_func"]).__qualname__)
        seen[name] += 1
        yield f"{name} {seen[name]}", entry


def _changed_configs(before: Any, after: Any) -> Iterator[tuple[str, Any]]:
    if len(before) != len(after) or not all(map(is_same_function, before, after)):
        raise NotData("reply functions")
    earlier = dict(_labelled(before))
    for label, entry in _labelled(after):
        old, new = state_of(earlier.get(label, {}).get("config")), state_of(entry["config"])
        if is_same(old, new):
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            yield label, {"inside": patch_between(old, new)}
        else:
            yield label, {"whole": patch_between({"config": old}, {"config": entry["config"]})}


def _restore_config(entry: ReplyEntry, stored: dict[str, Any]) -> None:
    """Patches keep what a parallel chat changed, as the change itself does before it is stored."""
    if "whole" in stored:
        apply_patch(entry, stored["whole"])
    else:
        apply_patch(state_of(entry["config"]), stored["inside"])
