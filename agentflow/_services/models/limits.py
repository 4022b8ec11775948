"""Gates that all the calls of this process pass, on whichever thread or loop they run."""

from __future__ import annotations

import asyncio
import math
import os
import random
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import TypeVar, cast

import anyio

from ..._values.errors import ModelTimeout
from .failures import Failure
from .rates import LearnedRate
from .targets import Limits, Target

LONGEST_WAIT = 120.0
"""A server that asks for more than this is not tried again."""
CATCH_UP_SECONDS = 0.1
"""Calls that a late timer held back may go together."""
TOKEN_BURST_SECONDS = 10.0
MINUTE = 60.5
"""With room for one request to take longer on its way than the next."""
VANGUARD, LISTENING_SECONDS = 128, 0.05
"""In the first large burst, the calls after so many wait up to this long, so that a 429 can stop them."""
JITTER_SECONDS = 0.02
"""In place of `CATCH_UP_SECONDS` at a rate that is held just under the server's, which leaves no room for more."""
MOST_DOUBLINGS = 3
"""Of the pause, while a server refuses everything and names no wait."""
EXTRA_ROUNDS = 3
OUTAGE_SECONDS = 65.0
"""Waiting calls give up when nothing but 429s has come for `max_retries` and `EXTRA_ROUNDS` rounds, and for
this long, which outlasts a limit by the minute."""
BROKEN_PROMISE_SECONDS = 10.0
"""The same, where the server has named waits and then refused again."""

G = TypeVar("G", bound="_Gate")


def backoff(failures: int) -> float:
    return min(8.0, 0.5 * 2.0 ** min(failures, 4)) * random.uniform(0.75, 1)


@dataclass(slots=True)
class _Line:
    """The calls of one kind that wait on one loop. Only the first watches the gate."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    length: int = 0


class _Gate:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[tuple[asyncio.AbstractEventLoop, Hashable], _Line] = {}
        self._in_flight = 0
        self._last_exit = monotonic()

    @property
    def is_forgettable(self) -> bool:
        return not self._in_flight and not self._lines and monotonic() - self._last_exit > 2 * LONGEST_WAIT

    async def _queue(self, admit: Callable[[float], float], kind: Hashable = None) -> None:
        """`admit` lets the call in and returns 0, or returns the seconds until it is worth asking again."""
        with self._lock:
            if not self._lines and admit(monotonic()) <= 0:
                return
            line = self._lines.setdefault(key := (asyncio.get_running_loop(), kind), _Line())
            line.length += 1
        try:
            async with line.turn:
                while True:
                    with self._lock:
                        line.changed.clear()
                        if (wait := admit(monotonic())) <= 0:
                            return
                    with anyio.move_on_after(wait):
                        await line.changed.wait()
        finally:
            with self._lock:
                line.length -= 1
                if not line.length:
                    del self._lines[key]

    def _exit(self) -> None:
        self._in_flight -= 1
        self._last_exit = monotonic()
        for (loop, _), line in self._lines.items():
            with suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(line.changed.set)


@dataclass(slots=True)
class Share:
    """One call's part of a limit on tokens."""

    tokens: int
    is_sent: bool = False
    has_lapsed: bool = False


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


class Allowance(_Gate):
    """The limits that a config states. Requests are spaced evenly, since providers also count by the second."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._places = limits.in_flight or math.inf
        self._per_request = 60 / (limits.requests_per_minute or math.inf)
        self._per_token = 60 / (limits.tokens_per_minute or math.inf)
        self._minute = _Minute(limits.tokens_per_minute) if limits.tokens_per_minute else None
        self._requests_paid_at = self._tokens_paid_at = -math.inf
        self._last_entry = monotonic()

    async def enter(self, share: Share, timeout: float) -> None:
        tokens = share.tokens

        def admit(now: float) -> float:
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
        with self._lock:
            self._tokens_paid_at += (used - share.tokens) * self._per_token
            if self._minute is not None:
                self._minute.correct(share, used)
            self._exit()


class Overtaken(Exception):
    """A 429 came between a call's passing the gate and its reaching the wire, so it goes back to the gate unsent."""


@dataclass(slots=True)
class Ticket:
    round: int
    place: int = 0
    """How many calls were sent before it in that round."""
    sent_at: float = 0.0
    has_listened: bool = False


class Pace(_Gate):
    """Keeps to the rate that a server's 429s reveal. Until the first of them, every call passes at once.

    A round runs from one refusal to the next. The calls that were on the wire with a refused one end no further round.
    """

    def __init__(self) -> None:
        super().__init__()
        self.served = 0
        self._takes_bursts = False
        self._rate: LearnedRate | None = None
        self._next = self._paused_until = self._vanguard_left_at = 0.0
        self._round = self._sent = self._fruitless_rounds = self._last_served_round = 0
        self._counting_since = self._last_progress = monotonic()
        self._refusal: Failure | None = None

    def raise_if_not_worth_waiting(self, max_retries: int) -> None:
        """For a call with a fallback. Each refusal since the last success counts against it, whoever met it."""
        refusals = max(1, self._round - self._last_served_round)
        if (refusal := self._refusal) and refusals > max_retries and self._paused_until > monotonic():
            raise _given_up(refusal)

    async def enter(self, target: Target, *, has_fallback: bool) -> Ticket:
        with self._lock:
            if self._rate is None and not self._lines:
                self._in_flight += 1
                return Ticket(self._round)
        ticket = Ticket(self._round)
        admit = partial(self._admit, ticket, target, has_fallback)
        # A call that may leave for its fallback must not stand behind one that will wait longer.
        await self._queue(admit, target.max_retries if has_fallback else None)
        return ticket

    def _admit(self, ticket: Ticket, target: Target, has_fallback: bool, now: float) -> float:
        if self._refusal and has_fallback:
            self.raise_if_not_worth_waiting(target.max_retries)
        fruitless_rounds = min(self._fruitless_rounds, self._round - ticket.round)
        if self._refusal and fruitless_rounds > target.max_retries + EXTRA_ROUNDS:
            patience = OUTAGE_SECONDS if self._refusal.delay is None else BROKEN_PROMISE_SECONDS
            if now - self._last_progress > patience:
                raise _given_up(self._refusal)
        if (due := max(self._next, self._paused_until)) > now:
            return due - now
        if self._rate is not None:
            # Calls that passed the stated limit during a pause have piled up here, so it holds again.
            stated = (target.limits and target.limits.requests_per_minute) or math.inf
            late = JITTER_SECONDS if self._rate.is_held(now) else CATCH_UP_SECONDS
            self._next = max(due, now - late) + 1 / min(self._rate.per_second, stated / 60)
        ticket.round = self._round
        self._in_flight += 1
        return 0

    def confirm(
        self, ticket: Ticket, on_sending: Callable[[], None] | None, *, is_connected: bool = True
    ) -> Awaitable[None] | None:
        """Before connecting, and before writing: a whole burst passes `enter` before the first of it is sent.

        What it returns, if anything, must be awaited before writing.
        """
        with self._lock:
            if ticket.round != self._round:
                raise Overtaken
            if not is_connected:
                return None
            now = monotonic()
            if self._rate is not None:
                self._rate.sent(now)
            elif not self._sent or now - self._counting_since > 1:
                self._counting_since, self._sent = now, 0
            elif self._sent >= VANGUARD and not self._takes_bursts and not ticket.has_listened:
                # Less for each, so that they neither go all together if no 429 comes, nor end any later.
                if (seconds := LISTENING_SECONDS - (now - self._vanguard_left_at) / 2) > 0:
                    return self._listen(seconds, ticket, on_sending)
            elif self._sent < VANGUARD:
                self._vanguard_left_at = now
            ticket.place, ticket.sent_at = self._sent, now
            self._sent += 1
        if on_sending is not None:
            on_sending()
        return None

    async def _listen(self, seconds: float, ticket: Ticket, on_sending: Callable[[], None] | None) -> None:
        await asyncio.sleep(seconds)
        ticket.has_listened = True
        self.confirm(ticket, on_sending)

    def leave(self, *, served: bool) -> None:
        with self._lock:
            self._exit()
            self.served += served
            if not served:
                return
            if self._refusal is None:
                self._takes_bursts |= self._sent > VANGUARD
                return
            self._fruitless_rounds, self._last_progress, self._last_served_round = 0, self._last_exit, self._round
            if not self._in_flight and not self._lines:  # with nobody left to slow, the rate is forgotten
                self._rate, self._refusal, self._next, self._sent = None, None, 0.0, 0

    def refused(self, ticket: Ticket, failure: Failure) -> None:
        """In place of `leave`, after a 429."""
        with self._lock:
            pause = self._own_pause(ticket) if failure.delay is None else failure.delay
            if ticket.round == self._round:
                if self._rate is None:
                    self._rate, self._last_progress = LearnedRate(ticket.place, ticket.sent_at, pause), monotonic()
                else:
                    self._rate.refused(ticket.place, ticket.sent_at, pause, pause_is_named=failure.delay is not None)
                    self._fruitless_rounds += not ticket.place
                self._round, self._sent, self._takes_bursts = self._round + 1, 0, False
            self._paused_until, self._refusal = max(self._paused_until, monotonic() + pause), failure
            self._exit()

    def _own_pause(self, refused: Ticket) -> float:
        """It grows while nothing gets through, until the waiting calls have only their last rounds to go."""
        if refused.place or monotonic() - self._last_progress > OUTAGE_SECONDS:
            return backoff(0)
        return backoff(min(self._fruitless_rounds, MOST_DOUBLINGS))


def _given_up(refusal: Failure) -> Failure:
    failure = Failure(f"it is refusing calls for their rate: {refusal.text}", retry=False, billed=False)
    failure.status = refusal.status
    return failure


_gates: dict[Hashable, _Gate] = {}
_gates_lock = threading.Lock()


def pace_of(target: Target) -> Pace:
    """Providers limit each model apart, so a fallback is not slowed by the model that it stands in for."""
    return _gate((target.account, target.model), Pace)


def allowance_of(target: Target) -> Allowance | None:
    limits = target.limits
    return None if limits is None else _gate((target.account, limits), lambda: Allowance(limits))


def _gate(key: Hashable, create: Callable[[], G]) -> G:
    if (gate := _gates.get(key)) is None:
        with _gates_lock:
            if len(_gates) % 256 == 255:
                for unused in [name for name, old in _gates.items() if old.is_forgettable]:
                    del _gates[unused]
            gate = _gates.setdefault(key, create())
    return cast(G, gate)


def _after_fork() -> None:
    global _gates_lock
    _gates_lock = threading.Lock()
    _gates.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
