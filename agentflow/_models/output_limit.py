"""The output limit of a call: chosen, raised when it cuts a reply off, and lowered when a server refuses it."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from functools import lru_cache

from .._values.budget import DEFAULT_OUTPUT_LIMIT, GROWTH, SMALLEST_OUTPUT_LIMIT, Quote
from .._values.calls import ModelReply
from .._values.errors import ContextOverflow, ModelError
from .._values.messages import has_substance
from .failures import Failure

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


class AskAgain(Failure):
    """The next attempt is another request, so it goes at once and uses up no retry."""


class OutputLimit:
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
