"""An agent as the engine sees it: configuration, and methods that a user may have overridden."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from .._values.messages import Message, copied
from .._values.usage import Usage

if TYPE_CHECKING:
    from .._services.executors import CodeRunner
    from .._services.models import Models
    from .memory import Home

ReplyEntry = dict[str, Any]
"""A registered reply function, in the shape of AutoGen's `_reply_func_list`, which programs edit."""


class Client(Protocol):
    _models: Models

    def _count(self, usage: Usage) -> None: ...

    def extract_text_or_completion_object(self, response: Any) -> list[Any]: ...


@dataclass(slots=True)
class Settings:
    """All that a callback can change through an agent's API. A private run works on its own copy."""

    system_message: list[Message] = field(default_factory=list)
    description: str = ""
    llm_config: Any = False
    client: Client | None = None
    human_input_mode: str = "TERMINATE"
    max_auto_replies: int = 0
    max_auto_replies_to: dict[Any, int] = field(default_factory=dict)
    function_map: dict[str, Callable[..., Any]] = field(default_factory=dict)
    reply_entries: Sequence[ReplyEntry] = ()
    """A tuple that agents share, until one of them needs a list of its own."""
    hooks: dict[str, list[Callable[..., Any]]] = field(default_factory=dict)
    code_runner: CodeRunner | None = None
    offered: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """The functions behind the tools in `llm_config`, by name."""
    finished_chats: Any = None
    stand_in: Any = None
    """The user of the latest `run()` that had no recipient."""

    def private_copy(self) -> Settings:
        entries = self.reply_entries
        if isinstance(entries, list):
            entries = [entry | {"config": copied_config(entry["config"])} for entry in entries]
        return replace(
            self,
            system_message=copied(self.system_message),
            llm_config=copy.copy(copied(self.llm_config)),  # an `LLMConfig` copies its own parts
            max_auto_replies_to=dict(self.max_auto_replies_to),
            function_map=dict(self.function_map),
            reply_entries=entries,
            hooks=copied(self.hooks),
            offered=dict(self.offered),
            finished_chats=None,
            stand_in=None,
        )


def copied_config(config: Any) -> Any:
    """A reply function's `config`, safe to change. Agents and groups keep their state in the chat already."""
    if type(config) in (dict, list, set) or hasattr(config, "_home"):
        return copied(config)
    duplicate = copy.copy(config)
    if duplicate is not config and hasattr(duplicate, "__dict__"):
        vars(duplicate).update(copied(vars(config)))
    return duplicate


class Participant(Protocol):
    silent: bool | None
    _home: Home
    _default_auto_reply: Any
    _is_termination_msg: Callable[[Message], Any]
    DEFAULT_SUMMARY_PROMPT: str

    @property
    def name(self) -> str: ...

    @property
    def client_cache(self) -> Any: ...

    @property
    def _live_settings(self) -> Settings: ...

    def _companions(self) -> Iterable[Participant]:
        """The agents that it brings into a chat: a group's members, or those of its nested chats."""

    def _group_messages(self) -> list[Message] | None:
        """Its group's messages, if it manages one. Empty if the group has not met in this chat."""

    def _prepare_chat(
        self, recipient: Any, clear_history: bool, prepare_recipient: bool = True, reply_at_receive: bool = True
    ) -> None: ...

    def chat_messages_for_summary(self, agent: Any) -> list[Message]: ...

    def _handle_carryover(self, message: Any, kwargs: dict[str, Any]) -> Any: ...


def author_among(sender: Participant, recipient: Participant) -> tuple[Participant, Client] | None:
    """Whose model sums a chat up: the recipient, the sender, or else a member of their group."""
    managers = [agent for agent in (recipient, sender) if agent._group_messages() is not None]
    for agent in (recipient, sender, *(member for manager in managers for member in manager._companions())):
        if (client := agent._live_settings.client) is not None:
            return agent, client
    return None
