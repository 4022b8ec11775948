"""One model call, in the same terms for every provider."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from .budget import Quote
from .errors import ConfigError, ModelError
from .messages import Message
from .usage import Usage

NATIVE = "_native"
"""The key under which an assistant message of a request carries its `ModelReply.native`."""
CUT_OFF = "_cut_off"
"""The only argument of each tool call in a reply that was cut off. It holds what there was, and no tool takes it."""
TRUNCATED = "truncated"
"""The key that marks a message whose reply was cut off. No model is sent it."""
BUILT_IN_CALLS = "built_in_tool_calls"
"""The key under which a message keeps the calls and results of the provider's own tools, for people to read."""


@dataclass(slots=True)
class ModelRequest:
    """What a model is asked."""

    messages: list[Message]
    """System message first, and one message for each tool result. Never edited by the receiver."""
    options: dict[str, Any] = field(default_factory=dict)
    """`llm_config` keys, such as `tools`. A `Model` gets all of its parameters here, `max_tokens` among them."""
    output_schema: dict[str, Any] | None = None
    """A JSON schema, of type object, that the reply's text must follow."""
    is_in_group: bool = False
    """More speakers are to come, so even the first needs its name."""
    is_usable: Callable[[ModelReply], bool] | None = None
    """A reply that fails this is returned, but not cached."""
    summarized: int = 0
    """How many of the oldest messages a summary stands for."""


@dataclass(slots=True)
class ModelReply:
    """What a model answered, and what that used."""

    message: Message
    """`role` and `content`, with `tool_calls` or `function_call` where there are any."""
    usage: Usage = field(default_factory=lambda: Usage(""))
    provider: str = ""
    finish_reason: str = "stop"
    """In Chat Completions' words: `length` means that the reply was cut off."""
    response_id: str | None = None
    native: dict[str, Any] | None = None
    """Reasoning blocks and signatures as JSON, with their origin. Only the model that made them gets them back."""
    alternatives: list[Message] = field(default_factory=list)
    """The further choices, when `n` is above 1."""
    config_index: int = 0
    raw: Any = None
    """A custom model client's own response. It is neither stored nor cached."""


_Said = ModelReply | str


class Model(Protocol):
    """A program's own way to call a model. A config gives it as its `model_client`."""

    def complete(self, request: ModelRequest, /) -> _Said | Awaitable[_Said] | Iterator[_Said] | AsyncIterator[_Said]:
        """Return the reply or its text. To stream, yield pieces of the text, and then the reply if there is more to it.

        It may be plain or async. Raise `ModelUnavailable` to be tried again, or `ModelError` to go to the next entry.
        """


@dataclass(slots=True)
class ModelCall:
    """A model call, as middleware sees it. `proceed` gives a `ModelReply`.

    Middleware runs once for each call, however many retries that takes, and before the cache is read. It may return a
    str. If it raises an exception, the chat fails.
    """

    agent: str
    chat_id: Any
    messages: list[Message]
    """A copy, so a change reaches the model and not the chat's history."""
    options: dict[str, Any]
    """A copy of the first entry's `model`, `tools` and parameters. A change holds for this call, on every entry."""
    kind: Literal["model"] = "model"


@dataclass(slots=True)
class FunctionCall:
    """A tool call, as middleware sees it. `proceed` gives the text that the model will read.

    Middleware runs after the tool's approval, and changed arguments are validated and approved again. If it raises an
    exception, the model gets the error. It cannot change the `name`.
    """

    agent: str
    chat_id: Any
    name: str
    arguments: dict[str, Any]
    kind: Literal["tool"] = "tool"


Proceed = Callable[[Any], Awaitable[Any]]
Middleware = Callable[[ModelCall | FunctionCall, Proceed], Awaitable[Any]]


def wrapped(proceed: Proceed, middleware: Sequence[Middleware]) -> Proceed:
    """`proceed` inside all the middleware, of which the first is outermost."""

    def around(layer: Middleware, inner: Proceed) -> Proceed:
        def enter(call: Any) -> Awaitable[Any]:
            pending = layer(call, inner)
            if not inspect.isawaitable(pending):
                raise TypeError(f"The middleware {getattr(layer, '__name__', type(layer).__name__)} must be async.")
            return pending

        return enter

    for layer in reversed(middleware):
        proceed = around(layer, proceed)
    return proceed


Billing = Literal["paid", "failed", "possibly_billed", "unsent"]


class AttemptFailed(Exception):
    """It says whether the provider may bill the attempt all the same."""

    possibly_billed = True


class Withdrawn(Exception):
    """A rate limit came to light before the request was written, so the attempt counts for nothing."""


@dataclass(slots=True)
class Attempt:
    """One prepared request to one model."""

    provider: str
    model: str
    quote: Quote
    body: bytes
    """The request's JSON. Once it is sent, this holds any limit that the budget added."""
    reply: ModelReply | None = None
    """What was paid for, even if it is then refused."""
    settings: Any = None
    """The parts of the body that came from the config, and so may hold a key."""
    messages: list[Message] | None = None
    """What it was made of, after middleware and trimming."""

    def billing(self, error: BaseException | None) -> Billing:
        """How an attempt that ended with this error, or with none, counts against a budget."""
        if self.reply is not None:
            return "paid"
        if isinstance(error, Withdrawn):
            return "unsent"
        if isinstance(error, ConfigError) or (isinstance(error, AttemptFailed) and not error.possibly_billed):
            return "failed"
        return "possibly_billed"


Send = Callable[[int | None], Awaitable[ModelReply]]
"""Sends an attempt, with an output limit to add or with None."""


class SharedLimits(Protocol):
    """Where processes take turns at a rate limit."""

    @property
    def is_shared(self) -> bool:
        """Whether any other process may be using it."""

    async def take_turns(
        self, limit: str, wanted: Sequence[tuple[float, float]], correction: float
    ) -> tuple[list[float], float]:
        """Each call wants so many seconds' worth of the limit on requests, and of that on tokens.

        Earlier calls took `correction` seconds' worth of tokens more than they had asked for. Returns the seconds
        until the turn of each of the first calls, and the seconds until it is worth asking for the others.
        """


class Caller:
    """Whoever makes a model call. It wraps each attempt, and hears the reply as it comes. This base does neither."""

    wants_tokens = False
    """Stream the reply, unless the config says `stream: False`."""
    is_capped = False
    """A budget rests on the usage, so one that is not reported must count as the most it could be."""
    shared_limits: SharedLimits | None = None
    is_parallel = False
    """Other chats may run beside this one, so a plain client must not take the thread of a sync call."""
    histories: dict[str, Any] | None = None
    """Where the model layer keeps what it has prepared of this conversation, for the next call."""
    batch_key: str | None = None
    """Set if the call goes through a batch API. It is the same when the run resumes."""

    def send(self, attempt: Attempt, send: Send) -> Awaitable[ModelReply]:
        """It may wait first, or raise to stop the whole call."""
        return send(None)

    async def from_batch(self, api: Any, body: bytes) -> dict[str, Any]:
        """Inside `send`, with a `batch_key`: how this request ended in its batch."""
        raise NotImplementedError

    async def token(self, *pieces: str) -> None:
        """The next pieces of the reply's text, which came in one read."""

    def trimmed(self, before: list[Message], after: list[Message]) -> None:
        """The request was cut to fit the model's window."""

    def retrying(self, error: ModelError, delay: float) -> None:
        """Another attempt follows, here or on the next config. Tokens sent so far are void."""
