"""The limits that a config states, and the permit that takes a call past them and past the server's own pace."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from .._concurrency import bridge
from .._values.calls import SharedLimits
from .._values.errors import ModelTimeout
from .._values.usage import Usage
from .config import TIMEOUT, BaseTarget, Limits
from .failures import Failure
from .gate import CATCH_UP_SECONDS, LONGEST_WAIT, Gate, shared_gate
from .pace import Pace, Ticket, is_rate_limit
from .quotas import Headers
from .shared_limits import Turns

TOKEN_BURST_SECONDS = 10.0
MINUTE = 60.5
"""With room for one request to take longer on its way than the next."""


@dataclass(slots=True)
class Share:
    """One call's part of a limit on tokens."""

    tokens: int
    is_sent: bool = False
    has_lapsed: bool = False
    is_shared: bool = False
    """Other processes know of it."""
    is_on_a_thread: bool = False
    has_left: bool = False


class _Minute:
    """The tokens of the calls that were sent in the last minute, and of those about to be."""

    def __init__(self, most: float) -> None:
        self._most, self._total = most, 0
        self._sent: deque[tuple[float, Share]] = deque()

    def wait_for(self, tokens: int, now: float) -> float:
        while self._sent and self._sent[0][0] <= now:
            _, share = self._sent.popleft()
            self._total, share.has_lapsed = self._total - share.tokens, True
        if not self._total or self._total + tokens <= self._most:  # a call above the limit has its minute to itself
            return 0
        return self._sent[0][0] - now if self._sent else MINUTE

    @property
    def is_all_unsent(self) -> bool:
        """Then time alone frees nothing."""
        return bool(self._total) and not self._sent

    def add(self, share: Share) -> None:
        self._total += share.tokens

    def stamp(self, share: Share, now: float) -> None:
        share.is_sent = True
        self._sent.append((now + MINUTE, share))

    def correct(self, share: Share, used: int) -> None:
        used = used if share.is_sent else 0
        if not share.has_lapsed:
            self._total, share.tokens = self._total + used - share.tokens, used


class Allowance(Gate):
    """Requests are spaced evenly, since providers also count by the second."""

    def __init__(self, limits: Limits, account: int = 0) -> None:
        super().__init__()
        per_minute = (float(limits.requests_per_minute or 0), float(limits.tokens_per_minute or 0))
        self._turns = Turns(f"{account:x} {per_minute}") if any(per_minute) else None
        self._places = limits.in_flight or math.inf
        self._per_request = 60 / (limits.requests_per_minute or math.inf)
        self._per_token = 60 / (limits.tokens_per_minute or math.inf)
        self._minute = _Minute(limits.tokens_per_minute) if limits.tokens_per_minute else None
        self._requests_paid_at = self._tokens_paid_at = -math.inf
        self._last_entry = monotonic()
        self._abandoned = 0
        """The places of calls that have ended, but whose threads are still in a plain client."""

    async def enter(self, share: Share, timeout: float) -> None:
        tokens, began = share.tokens, monotonic()

        def admit(now: float) -> float:
            if self._abandoned >= self._places:
                return _wait_for_threads(max(began, self._last_exit) + timeout - now)
            if self._in_flight >= self._places:
                return self._patience(now, timeout, "max_in_flight")
            wait = max(self._requests_paid_at, self._tokens_paid_at) - now
            if (minute := self._minute) is not None:
                if (for_room := minute.wait_for(tokens, now)) and minute.is_all_unsent:
                    return min(for_room, self._patience(now, timeout, "tokens_per_minute"))
                if (wait := max(wait, for_room)) <= 0:
                    minute.add(share)
            if wait <= 0:
                self._in_flight += 1
                self._last_entry = now
                self._requests_paid_at = max(self._requests_paid_at, now - CATCH_UP_SECONDS) + self._per_request
                self._tokens_paid_at = max(self._tokens_paid_at, now - TOKEN_BURST_SECONDS) + tokens * self._per_token
            return wait

        await self._queue(admit)

    async def take_turn(self, share: Share, store: SharedLimits | None) -> None:
        """After `enter`. A process that has its store to itself does not ask."""
        if self._turns is not None and store is not None and store.is_shared:
            await self._turns.wait(store, self._per_request, share.tokens * self._per_token)
            share.is_shared = True

    def _patience(self, now: float, timeout: float, limit: str) -> float:
        left = max(self._last_entry, self._last_exit) + timeout + 2 * LONGEST_WAIT - now
        if left <= 0:
            text = f"no place under `{limit}` came free. A sync call in an async callback may be blocking them."
            raise Failure(text, ModelTimeout, retry=False, billed=False)
        return left

    def sending(self, share: Share) -> None:
        """Its minute begins now, however long a 429 has held it since `enter`."""
        if self._minute is not None:
            with self._lock:
                self._minute.stamp(share, monotonic())

    def leave(self, share: Share, used: int) -> None:
        if self._turns is not None and share.is_shared:
            self._turns.correct((used - share.tokens) * self._per_token)
        with self._lock:
            self._tokens_paid_at += (used - share.tokens) * self._per_token
            if self._minute is not None:
                self._minute.correct(share, used)
            self._exit()
            share.has_left = True
            if share.is_on_a_thread:
                self._in_flight += 1
                self._abandoned += 1

    def on_thread(self, share: Share, function: Callable[..., Any], *args: Any) -> Any:
        """Nothing can stop a plain function, so it keeps its call's place until it returns."""
        with self._lock:
            if share.has_left:
                return None
            share.is_on_a_thread = True
        try:
            return function(*args)
        finally:
            with self._lock:
                share.is_on_a_thread = False
                if share.has_left:
                    self._abandoned -= 1
                    self._exit()


def _wait_for_threads(seconds: float) -> float:
    """A client that hangs for good costs each attempt its `timeout`, as it would with no limit."""
    if seconds <= 0:
        text = "its client has not returned from an earlier call, which still holds a place under `max_in_flight`."
        raise Failure(text, ModelTimeout, billed=False)
    return seconds


def allowance_of(target: BaseTarget) -> Allowance | None:
    limits = target.limits
    return None if limits is None else shared_gate((target.account, limits), lambda: Allowance(limits, target.account))


class Permit:
    """One attempt's way through both gates. It ends with `release` or `abandon`."""

    def __init__(self, target: BaseTarget, pace: Pace, store: SharedLimits | None, *, has_fallback: bool) -> None:
        self._store = store
        self._target, self._pace, self._has_fallback = target, pace, has_fallback
        self._allowance = allowance_of(target)
        self._share: Share | None = None
        self._ticket: Ticket | None = None

    async def acquire(self, size: int, expected_tokens: Callable[[], int]) -> None:
        """An attempt that was withdrawn acquires it again, and keeps its share of the stated limits."""
        target, pace = self._target, self._pace
        if self._allowance is not None and self._share is None:
            if self._has_fallback:
                pace.raise_if_not_worth_waiting(target.max_retries)
            share = Share(expected_tokens())
            await self._allowance.enter(share, target.timeout or TIMEOUT)
            self._share = share
            await self._allowance.take_turn(share, self._store)
        if self._ticket is not None:
            pace.leave(self._ticket)
            self._ticket = None
        self._ticket = await pace.enter(target, size, has_fallback=self._has_fallback)

    async def confirm(self, *, is_connected: bool = True) -> None:
        """Raises `Withdrawn` if a limit has come to light since `acquire`."""
        assert self._ticket is not None
        seconds = self._pace.confirm(self._ticket, is_connected=is_connected)
        if seconds:
            await self._pace.listen(self._ticket, seconds)
        if is_connected and self._allowance is not None and self._share is not None:
            self._allowance.sending(self._share)

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a plain or async method of a program's own client."""
        if self._allowance is None or bridge.is_async(function):
            return await bridge.call_errand(function, *args)
        return await bridge.call_errand(self._allowance.on_thread, self._share, function, *args)

    def heard(self, status: int, headers: Headers) -> None:
        assert self._ticket is not None
        self._pace.heard(self._ticket, status, headers)

    def release(self, usage: Usage, limited_tokens: int) -> None:
        """After a reply. `limited_tokens` are those that the server counts towards its own limit."""
        assert self._ticket is not None
        self._pace.leave(self._ticket, tokens=limited_tokens)
        if self._allowance is not None and self._share is not None:
            self._allowance.leave(self._share, usage.prompt_tokens + usage.completion_tokens)

    def abandon(self, error: BaseException) -> None:
        """In place of `release`, when there is no reply."""
        if self._ticket is not None:
            if isinstance(error, Failure) and is_rate_limit(error):
                self._pace.refused(self._ticket, error)
            else:
                self._pace.leave(self._ticket)
        if self._allowance is not None and self._share is not None:
            was_free = isinstance(error, Failure) and not error.possibly_billed
            self._allowance.leave(self._share, 0 if was_free else self._share.tokens)
