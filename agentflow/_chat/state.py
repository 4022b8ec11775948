"""`agentflow.current_chat()`, and how a chat's state survives a replay that does not run the code which changed it."""

from __future__ import annotations

import math
from typing import Any

from .._state.context import Chat, here, owning_chat
from .._state.history import STATE
from .._state.settings import apply_patch, is_same, patch_between
from .._values.errors import ConfigError
from .._values.messages import copied
from .._values.results import ChatId

DEEPEST = 60


class CurrentChat:
    """The chat that a tool, a hook or another callback runs in."""

    __slots__ = ("_chat",)

    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    @property
    def run_id(self) -> str | None:
        """The run's id, or None if the run is neither stored nor named."""
        return self._chat.run.public_id

    @property
    def scope(self) -> str | None:
        """The run's `scope`."""
        return self._chat.run.scope

    @property
    def session(self) -> str | None:
        """The run's `session`."""
        return self._chat.run.options.session

    @property
    def chat_id(self) -> ChatId:
        """The id of the run's chat. A nested chat has the id of the chat around it."""
        return self._chat.id

    @property
    def state(self) -> dict[str, Any]:
        """JSON values that belong to this chat. Change the dict in place.

        Its nested chats, the chats that wait for it and its session's next turn start from it. It survives a resume.
        """
        return self._chat.settings.own(STATE).state

    @property
    def trusted_texts(self) -> list[str]:
        """What no model or tool wrote: the message that the program began with, and people's answers.

        It is empty under a scope or a `Runtime`, where those come from outsiders.
        """
        chat = self._chat
        if chat.run.scope is not None or chat.run.host is not None:
            return []
        texts = list(chat.tally.answers)
        while chat.parent is not None:
            chat = chat.parent
            texts += chat.tally.answers
        given = chat.argument if chat.entry is None else chat.entry.message
        if isinstance(given, list) and given:
            given = given[-1]
        if isinstance(given, dict):
            given = given.get("content")
        return [given, *texts] if isinstance(given, str) else texts

    def __repr__(self) -> str:
        return f"CurrentChat(run_id={self.run_id!r}, chat_id={self.chat_id!r})"


# With `Any` in place of None, type checkers accept both `current_chat().state` and a test for None.
def current_chat() -> CurrentChat | Any:
    """The chat that the calling code runs in, with its ids and its `state`. None outside a chat."""
    chat = owning_chat()
    if chat is None or here() is None:
        return None
    return CurrentChat(chat)


def check_state(chat: Chat) -> None:
    if chat.settings.owns(STATE) and (fault := _fault_in(chat.settings.read(STATE).state, "state", 0)):
        raise ConfigError(
            f"A chat's state holds only JSON values, but {fault}. "
            "Use str, int, float, bool, None, lists, and dicts with str keys."
        )


def drop_invalid_state(chat: Chat) -> None:
    """What is not JSON has failed the chat, and must reach no other chat and no store."""
    if chat.settings.owns(STATE):
        state = chat.settings.read(STATE).state
        for key in [key for key in state if _fault_in({key: state[key]}, "state", 0)]:
            del state[key]


def _fault_in(value: Any, path: str, depth: int) -> str | None:
    if depth > DEEPEST:
        return f"{path:.60} holds itself or is nested more than {DEEPEST} deep"
    if type(value) is dict:
        for key in value:
            if type(key) is not str:
                return f"{path} has the key {key!r:.40}"
        items = list(value.items())
    elif type(value) is list:
        items = list(enumerate(value))
    elif type(value) is float and not math.isfinite(value):
        return f"{path} is {value}"
    elif value is None or type(value) in (str, int, float, bool):
        return None
    else:
        return f"{path} is of type {type(value).__name__}"
    for key, item in items:
        if fault := _fault_in(item, f"{path}[{key!r}]", depth + 1):
            return fault
    return None


class StateWatch:
    """Made before an effect runs, to find the keys that it changes.

    Effects that overlap are not replayed in the order in which they ended, so each change has a version.
    """

    __slots__ = ("_before", "_chat", "_version")

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._before = copied(chat.settings.read(STATE).state)
        self._version = max(chat.state_versions.values(), default=0)

    def change(self) -> dict[str, Any] | None:
        """What `restore_state` takes."""
        chat, before = self._chat, self._before
        if not chat.settings.owns(STATE):
            return None
        state, versions = chat.settings.read(STATE).state, chat.state_versions
        keys = [key for key in state if key not in before or not is_same(before[key], state[key])]
        keys += [key for key in before if key not in state]
        keys += [key for key in versions if versions[key] > self._version and key not in keys]
        keys = [key for key in keys if not _fault_in({key: state.get(key)}, "state", 0)]
        if not keys:
            return None
        version = max(versions.values(), default=0) + 1
        versions.update(dict.fromkeys(keys, version))
        return {"version": version, "keys": keys, "values": {key: copied(state[key]) for key in keys if key in state}}


def restore_state(chat: Chat, change: dict[str, Any]) -> None:
    state, versions = chat.settings.own(STATE).state, chat.state_versions
    keys = [key for key in change["keys"] if versions.get(key, 0) <= change["version"]]
    versions.update(dict.fromkeys(keys, change["version"]))
    now = {key: state[key] for key in keys if key in state}
    then = {key: change["values"][key] for key in keys if key in change["values"]}
    apply_patch(state, patch_between(now, then))
