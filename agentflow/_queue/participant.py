"""An agent as the engine sees it: configuration, and methods that a user may have overridden."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from operator import attrgetter
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from .._values.messages import Message

if TYPE_CHECKING:
    from .._state.history import Home
    from .._state.settings import Client, Settings

C = TypeVar("C", bound=type)

_stock: set[object] = set()

_WITH_TWINS = (
    "send",
    "receive",
    "generate_reply",
    "process_last_received_message",
    "process_all_messages_before_reply",
)
_OF_A_TURN = frozenset(
    {*_WITH_TWINS, *(f"a_{name}" for name in _WITH_TWINS)}
    | {"_process_message_before_send", "_a_process_message_before_send", "update_agent_state_before_reply"}
    | {"_process_received_message", "_append_oai_message"}
)
_methods_of_a_turn = attrgetter(*_OF_A_TURN)


class Participant(Protocol):
    silent: bool | None
    _home: Home
    _is_termination_msg: Callable[[Message], Any]
    DEFAULT_SUMMARY_PROMPT: str

    @property
    def name(self) -> str: ...

    @property
    def client_cache(self) -> Any: ...

    @property
    def _seen_settings(self) -> Settings:
        """For reading only."""

    @property
    def _live_settings(self) -> Settings:
        """The current chat's own copy."""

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
        if (client := agent._seen_settings.client) is not None:
            return agent, client
    return None


def stock_methods(cls: C) -> C:
    """Mark a facade's methods as ours: each only wraps an engine function, which can be awaited directly."""
    _stock.update(member for member in vars(cls).values() if inspect.isfunction(member))
    return cls


def overrides_a_turn(agent: object) -> bool:
    """Whether a subclass or a patch has replaced any of the methods that AutoGen calls in each turn."""
    try:
        return not (_stock.issuperset(_methods_of_a_turn(type(agent))) and _OF_A_TURN.isdisjoint(vars(agent)))
    except (AttributeError, TypeError):  # It is no ConversableAgent.
        return True


def own_method(agent: object, name: str) -> Callable[..., Any] | None:
    """The user's version of exactly this method, from a subclass or a patch, if there is one."""
    method = getattr(agent, name, None)
    return None if type(method) is MethodType and method.__self__ is agent and method.__func__ in _stock else method
