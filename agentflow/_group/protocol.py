"""A group as the engine sees it. Its messages and last speaker live in the chat's memory, not on the group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from .._queue.participant import Participant
from .._state.history import Home
from .._state.settings import Client
from .._values.messages import Message


class Group(Protocol):
    agents: list[Any]
    messages: list[Message]
    max_round: int
    admin_name: str
    func_call_filter: bool
    speaker_selection_method: str | Callable[..., Any]
    max_retries_for_selecting_speaker: int
    allow_repeat_speaker: bool | list[Any] | None
    allowed_speaker_transitions_dict: dict[Any, list[Any]]
    enable_clear_history: bool
    send_introductions: bool
    select_speaker_auto_multiple_template: str
    select_speaker_auto_none_template: str
    select_speaker_transform_messages: Any
    select_speaker_auto_verbose: bool | None
    role_for_select_speaker_messages: str | None
    _home: Home

    def reset(self) -> None: ...

    async def _allowed_among(self, agents: list[Any] | None, last_speaker: Any) -> list[Any] | None: ...

    def agent_by_name(self, name: str) -> Any: ...

    def _selection_client(self) -> Client | None:
        """The model that picks speakers, if that is not the manager's."""


class Manager(Participant, Protocol):
    _silent: bool

    @property
    def groupchat(self) -> Group: ...

    def clear_history(self) -> None: ...

    async def _reply_of(self, speaker: Any) -> Any: ...
