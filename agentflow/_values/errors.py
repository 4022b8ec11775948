"""Every error, sorted by what the caller would do next.

AgentflowError
├── ConfigError            mend the queue or the config (also a ValueError)
│   └── InvalidCarryOverType
├── ModelError             the provider refused this request
│   ├── ModelUnavailable   try again later
│   │   └── ModelTimeout   (also a TimeoutError)
│   ├── ModelAccessDenied  mend the key, or top up the account
│   ├── ContextOverflow    send less
│   ├── ModelRefusal       ask something else
│   └── InvalidOutput      no answer fitted `output_type`
├── ChatTimeout            (also a TimeoutError)
├── InputUnavailable       nobody can answer a question
├── BudgetExceeded         resume with a larger budget
├── RunChanged             use another run id, or `on_change`
├── RunBusy                another caller owns the run
├── RunCancelled           resume it, if that was a mistake
├── ToolInDoubt            supply the tool's result, or allow a retry
├── StoreError             mend the store, then resume
├── RunNotFound
├── AlreadyAnswered
└── AutoGen's own: SenderRequired, AgentNameConflict, NoEligibleSpeaker, UndefinedNextAgent
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .results import ChatId, ChatResult


class AgentflowError(Exception):
    """The root of agentflow's errors.

    If your code caught an exception and went on, a resumed run raises one of the same class and text. It keeps the
    attributes that are plain data, and a class that is not imported gives way to its base classes.
    """

    results: Mapping[ChatId, ChatResult] = MappingProxyType({})
    """The chats that had ended when this error stopped their run."""


class ConfigError(AgentflowError, ValueError):
    """A queue, an option or a config is wrong."""


class ConfigAssertion(ConfigError, AssertionError):
    """A `ConfigError` where AutoGen's programs catch an `AssertionError`."""


class InvalidCarryOverType(ConfigError):
    """A `carryover` is neither text nor a list, or cannot be joined to this kind of message."""

    def __init__(self, message: str = "`carryover` must be a str or a list.") -> None:
        super().__init__(message)
        self.message = message


class SenderRequired(AgentflowError):
    """A reply function's trigger is a name, and the reply was asked for without a sender."""

    def __init__(self, message: str = "A trigger that is a name needs a sender to compare with.") -> None:
        super().__init__(message)
        self.message = message


class AgentNameConflict(AgentflowError):
    """A name was looked up that belongs to several agents of a group."""

    def __init__(self, msg: str = "Several agents have this name.", *args: object, **kwargs: object) -> None:
        super().__init__(msg, *args)


class NoEligibleSpeaker(AgentflowError):
    """The group's rules leave no agent that may speak next."""

    def __init__(self, message: str = "No agent may speak next.") -> None:
        super().__init__(message)
        self.message = message


class UndefinedNextAgent(AgentflowError):
    """The next speaker was asked for among agents that are not in the group."""

    def __init__(self, message: str = "None of these agents is in the group.") -> None:
        super().__init__(message)
        self.message = message


class ModelError(AgentflowError):
    """A model call failed, after any retries and failover.

    When every entry of a `config_list` fails, this is the last error, with the others in its notes.
    """

    def __init__(
        self,
        message: str,
        *,
        provider: str | None = None,
        model: str | None = None,
        status: int | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.provider = provider
        self.model = model
        self.status = status
        self.request_id = request_id


class ModelUnavailable(ModelError):
    """The provider is unreachable, overloaded or limiting the rate.

    That covers the statuses 408, 409, 429, 498 and 5xx, and a reply that is cut off or unreadable. A retry waits as
    long as the server asks, or else 0.5 s, which doubles up to 8 s. If the server asks for more than 120 s, its entry
    is given up. A 429 pauses all calls to that model, and uses up no retry while other calls get through.
    """


class ModelTimeout(ModelUnavailable, TimeoutError):
    """The provider did not answer in time."""


class ModelAccessDenied(ModelError):
    """The key is wrong, or its quota is spent."""


class ContextOverflow(ModelError):
    """The request does not fit the model's window."""


class ModelRefusal(ModelError):
    """The model, or the provider's filter, declined to answer."""


class InvalidOutput(ModelError):
    """The model gave no answer of the type that was asked for."""


class ChatTimeout(AgentflowError, TimeoutError):
    """A chat ran past its `timeout`."""


class InputUnavailable(AgentflowError):
    """A chat needs a person's answer and cannot get one."""


class BudgetExceeded(AgentflowError):
    """The next model call could take the run past its budget."""


class RunChanged(AgentflowError):
    """The run's requests differ from those recorded under its id.

    Adding entries to a queue is no change, but dropping one or giving it another agent is. A step or a question has
    changed if its chat's latest message has. A step, or a tool that takes a `ToolContext`, has changed if the run's
    inputs have. So has a done flow that now gives another value. A run can never move to another session.
    """

    def __init__(self, message: str, *, chat_id: ChatId | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.chat_id = chat_id
        self.field = field


class RunBusy(AgentflowError):
    """Another caller owns this run, or has taken it over."""


class RunCancelled(AgentflowError):
    """Someone else cancelled this run. It can be resumed."""


class ToolInDoubt(AgentflowError):
    """A tool was cut off, so nobody knows whether its work was done.

    Besides a crash or a cancellation, the cause may be that the tool was still at work 2 s after another chat had
    failed the run, or that its own model calls ran out of budget. A retry runs the tool from its start and replays its
    recorded calls and steps, so a tool that keeps its side effects in steps can be idempotent.
    """

    def __init__(self, message: str, *, call_id: str = "", tool: str = "", arguments: str = "") -> None:
        super().__init__(message)
        self.call_id = call_id
        self.tool = tool
        self.arguments = arguments


class StoreError(AgentflowError):
    """The store cannot be opened, read or written."""


class RunNotFound(AgentflowError, LookupError):
    """This scope has no such run, or the run has no such question or tool call."""


class AlreadyAnswered(AgentflowError):
    """The question has its answer, or has expired."""


# These stop the whole run and leave it resumable. No handler may turn one into a message or a failed chat.
CONTROL_ERRORS = (BudgetExceeded, RunChanged, RunBusy, RunCancelled, ToolInDoubt, StoreError)
