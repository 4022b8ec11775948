"""One request to one model, of any kind: rate limits, the budget, output limits, trimming and retries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial

import anyio

from .._concurrency.loop_resources import loop_resources
from .._values.budget import DEFAULT_OUTPUT_LIMIT
from .._values.calls import Attempt, Caller, ModelReply, ModelRequest, Withdrawn
from .._values.errors import ConfigError, ContextOverflow, ModelError
from .._values.usage import Usage
from .config import BaseTarget
from .failures import Failure
from .gate import LONGEST_WAIT
from .output_limit import AskAgain, OutputLimit
from .pace import backoff, is_rate_limit, pace_of
from .rate_limit import Permit
from .trimming import estimate, trimmed

MAX_TRIMS = 8
MAX_EXCUSED_REFUSALS = 50


class Paused(Exception):
    """The attempt gave a part of the reply, and the next one goes on from there."""


class Call(ABC):
    """One request to one model, through all its attempts. A subclass says how an attempt is prepared and sent."""

    def __init__(self, target: BaseTarget, request: ModelRequest, caller: Caller, own_limit: int | None) -> None:
        self.target, self.request, self.caller, self.own_limit = target, request, caller, own_limit
        self.output_limit = OutputLimit(target.model, target.account, own_limit)
        listed_window = target.price.context_window if target.price else None
        self.window: int | None = target.config.get("context_window") or listed_window
        self._pace = pace_of(target)
        self._served = self._pace.served
        self._retries = self._trims = self._excused = 0
        self._reconnected = False

    @abstractmethod
    def prepare(self) -> Attempt:
        """The next attempt, with all that the earlier ones have taught."""

    @abstractmethod
    async def send(self, attempt: Attempt, permit: Permit, limit: int | None) -> ModelReply:
        """Send it with the budget's output `limit`, and set `attempt.reply` once it is paid for."""

    @abstractmethod
    def error_for(self, failure: Failure) -> ModelError:
        """What the caller sees."""

    def adapt(self, failure: Failure) -> bool:
        """Whether this failure has shown how to ask otherwise."""
        return False

    def limited_tokens(self, usage: Usage) -> int:
        """The tokens that the server counts towards its rate limit. OpenAI counts the output limit too."""
        return usage.prompt_tokens + (self.own_limit or 0)

    async def run(self, *, has_fallback: bool) -> ModelReply:
        """Raises a `ModelError` when it gives up."""
        if self.target.config.get("trim") and self.window:
            self._cut_to(self.room_for_messages())
        async with loop_resources():
            while True:
                attempt = self.prepare()
                attempt.messages = self.request.messages
                permit = Permit(self.target, self._pace, self.caller.shared_limits, has_fallback=has_fallback)
                try:
                    return await self._attempt(attempt, permit)
                except Paused:
                    continue
                except Failure as failure:
                    delay = self._delay_after(failure)
                    error, original = self.error_for(failure), failure.original
                # Raised out here, so that nothing unredacted hangs on it as its context.
                if delay is None:
                    raise error if has_fallback or original is None else original
                self.caller.retrying(error, delay)
                await anyio.sleep(delay)

    async def _attempt(self, attempt: Attempt, permit: Permit) -> ModelReply:
        try:
            while True:
                await permit.acquire(len(attempt.body), self._expected_tokens)
                try:
                    reply = await self.caller.send(attempt, partial(self.send, attempt, permit))
                    break
                except Withdrawn:
                    continue
        except BaseException as error:
            permit.abandon(error)
            raise
        permit.release(reply.usage, self.limited_tokens(reply.usage))
        return reply

    def input_estimate(self) -> int:
        options = self.request.options
        return estimate([self.request.messages, options.get("tools") or (), options.get("functions") or ()])

    def _expected_tokens(self) -> int:
        """Providers also count the output limit until they know better."""
        return self.input_estimate() + (self.own_limit or 0) * (self.target.config.get("n") or 1)

    def room_for_messages(self) -> int:
        """The tokens that the reply, the tools and the schema leave of the window."""
        request, window = self.request, self.window
        if not window:
            raise ConfigError(
                f"`trim` cannot summarise for {self.target.model!r}, whose window is unknown. Set `context_window`."
            )
        output = self.own_limit or min(DEFAULT_OUTPUT_LIMIT, window // 4)
        if output >= window:
            raise ConfigError(
                f"The output limit of {self.target.model!r}, {output:,} tokens, leaves `trim` no room for the request "
                f"in a window of {window:,}. Lower `max_tokens`."
            )
        fixed = estimate([request.options.get("tools"), request.options.get("functions"), request.output_schema])
        if output + fixed >= window:
            text = f"the tools, the schema and the reply alone fill its window of {window:,} tokens."
            raise self.error_for(Failure(text, ContextOverflow))
        return window - output - fixed

    def _cut_to(self, tokens: int) -> bool:
        """Whether anything was cut."""
        before = self.request.messages
        after = trimmed(before, tokens)
        if after is before or after == before:
            return False
        self.request = replace(self.request, messages=after)
        self.caller.trimmed(before, after)
        return True

    def _delay_after(self, failure: Failure) -> float | None:
        """The seconds until the next attempt, or None for no more."""
        if (
            isinstance(failure, AskAgain)
            or self.output_limit.lower(failure)
            or self._trim_after(failure)
            or self.adapt(failure)
        ):
            return 0.0
        if failure.connection_was_closed and not self._reconnected:
            self._reconnected = True
            return 0.0
        if not failure.retry:
            return None
        if failure.delay is not None and failure.delay > LONGEST_WAIT:
            failure.text += f" It asks for a wait of {failure.delay:,.0f} s, and the most is {LONGEST_WAIT:g}."
            return None
        delay = backoff(self._retries) if failure.delay is None else failure.delay
        if not self._is_excused(failure):
            self._retries += 1
        return delay if self._retries <= self.target.max_retries else None

    def _trim_after(self, failure: Failure) -> bool:
        if failure.kind is not ContextOverflow or not self.target.config.get("trim") or self._trims >= MAX_TRIMS:
            return False
        self._trims += 1
        return self._cut_to(estimate(self.request.messages) * 3 // 5)

    def _is_excused(self, failure: Failure) -> bool:
        """A 429 uses up no retry while the server is serving our other calls: this one only lost its turn."""
        served, self._served = self._served, self._pace.served
        if is_rate_limit(failure) and self._served > served and self.target.max_retries:
            self._excused += 1
            return self._excused <= MAX_EXCUSED_REFUSALS
        return False
