"""One request to one model, of any kind: rate limits, the budget, output limits, trimming and retries."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache, partial

import anyio

from .._concurrency.loop_resources import loop_resources
from .._values.budget import DEFAULT_OUTPUT_LIMIT, GROWTH, SMALLEST_OUTPUT_LIMIT, Quote
from .._values.calls import Attempt, Caller, ModelReply, ModelRequest, Withdrawn
from .._values.errors import ConfigError, ContextOverflow, ModelError
from .._values.messages import has_substance
from .._values.usage import Usage
from .config import BaseTarget
from .failures import Failure
from .gate import LONGEST_WAIT
from .pace import backoff, is_rate_limit, pace_of
from .rate_limit import Permit
from .trimming import estimate, trimmed

MAX_TRIMS = 8
MAX_EXCUSED_REFUSALS = 50
LARGEST_LIMIT = 128_000
"""The most that is asked of a model whose maximum is unknown."""
FIRST_LIMIT = 32_000
"""A budget's first try asks for no more, since some providers count the limit against their rate limit."""
MAX_REFUSALS = 8
MAX_REMEMBERED = 1024

# The first pattern that matches a model's name gives the most tokens that it can write in one reply.
_MAXIMA = (
    (r"claude-3-5", 8192),
    (r"claude-3-(haiku|sonnet|opus)", 4096),
    (r"claude-(opus-4(-[01])?|4-opus)($|[-@]\d{8})", 32_000),
    (r"claude-(3-7|4-sonnet|[a-z]+-4(-[05])?($|[-@]\d{8}))", 64_000),
    (r"claude-", 128_000),
    (r"(^|/)gpt-(4o|[5-9].*-chat)", 16_384),
    (r"(^|/)gpt-4\.1", 32_768),
    (r"(^|/)o[134](?!-mini-2024|-preview)\b", 100_000),
    (r"(^|/)gpt-[5-9]", 128_000),
    (r"gemini-(2\.5|3)", 65_536),
)

_NAMES_THE_LIMIT = re.compile(
    r"max_?(new|output|completion)?_?tokens|(completion|output) tokens|the (completion|output)"
)
_WINDOW = re.compile(r"(?:context length (?:is|of)|must be <=|\+ \d+ >) (\d{3,9})")
_PROMPT = re.compile(r"(\d{1,9}) (?:input tokens|in the messages|`inputs` tokens|of text input|\+ \d)")
_RATE = re.compile(r"limit (\d{1,9}), requested (\d{1,9})")

_maxima: dict[Hashable, int] = {}
"""As servers have stated them."""
_needs: dict[Hashable, int] = {}
"""The limits that replies have outgrown, so that later calls do not pay for the same short try."""


class Paused(Exception):
    """The attempt gave a part of the reply, and the next one goes on from there."""


class AskAgain(Failure):
    """The next attempt is another request, so it goes at once and uses up no retry."""


class Call(ABC):
    """One request to one model, through all its attempts. A subclass says how an attempt is prepared and sent."""

    def __init__(self, target: BaseTarget, request: ModelRequest, caller: Caller, own_limit: int | None) -> None:
        self.target, self.request, self.caller, self.own_limit = target, request, caller, own_limit
        self.room = Room(target.model, target.account, own_limit)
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
            or self.room.lower(failure)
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


class Room:
    """The output limit of a call whose config sets none. A reply that such a limit cuts is never the answer."""

    def __init__(self, model: str, account: Hashable, own_limit: int | None) -> None:
        self._key, self._own_limit = (account, model), own_limit
        self._most = _maxima.get(self._key) or listed_maximum(model)
        self._cut_off_at: int | None = None
        self._written = self._refusals = 0
        self.added: int | None = None
        """The limit that we added to the latest request."""

    def limit(self, *, is_required: bool, least: int) -> int | None:
        """The limit to send when no budget chooses one."""
        if self._own_limit:
            return self._own_limit
        if self._cut_off_at:
            return min(self._most or LARGEST_LIMIT, self._cut_off_at * GROWTH)
        if is_required:
            return self._most or max(FIRST_LIMIT, least * 2)
        return None

    def quote(
        self, input_tokens: int, price: Callable[[int, int], float] | None, *, choices: int = 1, least: int = 0
    ) -> Quote:
        """The API takes no limit below `least`."""
        if self._own_limit:
            return Quote(input_tokens, max(self._own_limit, least) * choices, price)
        most = self._most or LARGEST_LIMIT
        if self._cut_off_at:
            least = max(least, self._cut_off_at * 3 // 2)
        else:
            usual = FIRST_LIMIT if self._most else DEFAULT_OUTPUT_LIMIT
            most = min(most, max(usual, _needs.get(self._key, 0) * GROWTH, least * 2))
        least = min(most, max(least, SMALLEST_OUTPUT_LIMIT))
        cut_off_at = self._cut_off_at and self._cut_off_at * choices
        return Quote(input_tokens, None, price, cut_off_at, least * choices, most * choices)

    def check(self, reply: ModelReply) -> None:
        """Raise a `Failure` for a reply that was cut off, unless the config's own limit did that."""
        if reply.finish_reason != "length":
            return
        if self._own_limit:
            if has_substance(reply.message):
                return
            text = (
                f"its reply was cut off by `max_tokens`, at {self._own_limit:,}, before any answer. Raise that limit."
            )
            raise Failure(text, ModelError, retry=False)
        written = reply.usage.completion_tokens
        reached = self.added or _as_a_default(written)
        # A server that wrote no more with a higher limit has a limit of its own, or a full window.
        has_stalled = self._cut_off_at is not None and written <= self._written
        if not reached or has_stalled or reached >= (self._most or LARGEST_LIMIT):
            raise _out_of_room(written)
        self._cut_off_at, self._written = reached, written
        if DEFAULT_OUTPUT_LIMIT <= reached < FIRST_LIMIT:
            _remember(_needs, self._key, reached)
        raise AskAgain(f"its reply needs more than {reached:,} tokens.", ModelError)

    def lower(self, failure: Failure) -> bool:
        """Whether the server refused a limit that we added, and a lower one is worth a try."""
        said, added = failure.details, self.added
        is_refusal = failure.meant_status in (400, 402, 413, 422) or failure.kind is ContextOverflow
        if not (added and is_refusal) or self._refusals >= MAX_REFUSALS:
            return False
        most = _room_beside_the_prompt(said, added)
        if most is None:
            if not _NAMES_THE_LIMIT.search(said):
                return False
            # Its maximum is among the numbers that it names, other than the status.
            named = [number for number in map(int, re.findall(r"(?<![\w.-])\d{4,9}\b", said)) if number < added]
            if not named and added <= DEFAULT_OUTPUT_LIMIT:
                return False
            most = max(named, default=added // 2)
            if named and failure.kind is ModelError and "context" not in said:
                _remember(_maxima, self._key, most)
        if not SMALLEST_OUTPUT_LIMIT <= most < added:
            return False
        if most <= (self._cut_off_at or 0):
            failure.text, failure.kind, failure.retry = _out_of_room(self._written).text, ModelError, False
            return False
        self._most = most
        self._refusals += 1
        return True


@lru_cache(maxsize=512)
def listed_maximum(model: str) -> int | None:
    for pattern, most in _MAXIMA:
        if re.search(pattern, model.lower()):
            return most
    return None


def _as_a_default(written: int) -> int | None:
    """A server's default limit is a round number, and a request can raise it. What is left of a window is not."""
    return written if written % 256 == 0 or written % 500 == 0 else None


def _room_beside_the_prompt(said: str, added: int) -> int | None:
    window, prompt = _WINDOW.search(said), _PROMPT.search(said)
    if window and prompt:
        return int(window[1]) - int(prompt[1])
    if rate := _RATE.search(said):
        return added - (int(rate[2]) - int(rate[1]))
    return None


def _out_of_room(written: int) -> Failure:
    text = (
        f"its reply was cut off after {written:,} tokens, at the output limit of the model or its server. "
        "Ask for less, or set `max_tokens` to accept replies that are cut off."
    )
    return Failure(text, ModelError, retry=False)


def _remember(known: dict[Hashable, int], key: Hashable, tokens: int) -> None:
    if len(known) >= MAX_REMEMBERED:
        known.clear()
    known[key] = tokens
