"""Gates that all the calls of this process pass, on whichever thread or loop they run."""

from __future__ import annotations

import asyncio
import math
import os
import random
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, TypeVar, cast

import anyio

from ..._values.errors import ModelTimeout
from .failures import Failure
from .targets import Limits, Target

LONGEST_WAIT = 120.0
"""A server that asks for more than this is not tried again."""
CATCH_UP_SECONDS = 0.1
"""Calls that a late timer held back may go together."""
TOKEN_BURST_SECONDS = 10.0
FIRST_RATE = 10.0
LOWEST_RATE, HIGHEST_RATE = 0.1, 1e5
MARGIN = 0.97
PROBING = 3e-5
"""The rate regains its margin after about 45 calls without a refusal, and has doubled after about 215."""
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


class Allowance(_Gate):
    """The limits that a config states. Requests are spaced evenly, since providers also count by the second."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._places = limits.in_flight or math.inf
        self._per_request = 60 / (limits.requests_per_minute or math.inf)
        self._per_token = 60 / (limits.tokens_per_minute or math.inf)
        self._requests_paid_at = self._tokens_paid_at = -math.inf
        self._last_entry = monotonic()

    async def enter(self, tokens: int, timeout: float) -> None:
        def admit(now: float) -> float:
            if self._in_flight >= self._places:
                return self._patience(now, timeout)
            wait = max(self._requests_paid_at, self._tokens_paid_at) - now
            if wait <= 0:
                self._in_flight += 1
                self._last_entry = now
                self._requests_paid_at = max(self._requests_paid_at, now - CATCH_UP_SECONDS) + self._per_request
                self._tokens_paid_at = max(self._tokens_paid_at, now - TOKEN_BURST_SECONDS) + tokens * self._per_token
            return wait

        await self._queue(admit)

    def _patience(self, now: float, timeout: float) -> float:
        left = max(self._last_entry, self._last_exit) + timeout + 2 * LONGEST_WAIT - now
        if left <= 0:
            text = "no place under `max_in_flight` came free. A sync call in an async callback may be blocking them."
            raise Failure(text, ModelTimeout, retry=False, billed=False)
        return left

    def leave(self, tokens_beyond_estimate: int) -> None:
        with self._lock:
            self._tokens_paid_at += tokens_beyond_estimate * self._per_token
            self._exit()


class Overtaken(Exception):
    """A 429 came between a call's passing the gate and its reaching the wire, so it goes back to the gate unsent."""


class Ticket(NamedTuple):
    round: int
    place: int
    """How many calls started before it in that round."""
    time: float


class Pace(_Gate):
    """The rate that a server's 429s reveal. Until the first of them, every call passes at once.

    A round runs from one refusal to the next. In it the server's bucket goes from empty to empty, so what it
    accepted meanwhile is its rate.
    """

    def __init__(self) -> None:
        super().__init__()
        self.served = 0
        self._rate = self._rate_before = math.inf
        self._measured: float | None = None
        self._next = self._paused_until = 0.0
        self._round = self._started = self._fruitless_rounds = self._last_served_round = 0
        self._round_began = self._last_progress = monotonic()
        self._refusal: Failure | None = None

    def raise_if_not_worth_waiting(self, max_retries: int) -> None:
        """For a call with a fallback. Each refusal since the last success counts against it, whoever met it."""
        refusals = max(1, self._round - self._last_served_round)
        if (refusal := self._refusal) and refusals > max_retries and self._paused_until > monotonic():
            raise _given_up(refusal)

    async def enter(self, target: Target, *, has_fallback: bool) -> Ticket:
        arrived, max_retries = self._round, target.max_retries
        tickets = []

        def admit(now: float) -> float:
            if self._refusal and has_fallback:
                self.raise_if_not_worth_waiting(max_retries)
            if self._refusal and min(self._fruitless_rounds, self._round - arrived) > max_retries + EXTRA_ROUNDS:
                patience = OUTAGE_SECONDS if self._refusal.delay is None else BROKEN_PROMISE_SECONDS
                if now - self._last_progress > patience:
                    raise _given_up(self._refusal)
            if (due := max(self._next, self._paused_until)) > now:
                return due - now
            if self._rate < math.inf:
                # Calls that passed the stated limit during a pause have piled up here, so it holds again.
                stated = (target.limits and target.limits.requests_per_minute) or math.inf
                self._next = max(due, now - CATCH_UP_SECONDS) + 1 / min(self._rate, stated / 60)
            elif now - self._round_began > 1:
                self._round_began, self._started = now, 0
            tickets.append(Ticket(self._round, self._started, now))
            self._in_flight += 1
            self._started += 1
            return 0

        # A call that may leave for its fallback must not stand behind one that will wait longer.
        await self._queue(admit, max_retries if has_fallback else None)
        return tickets[0]

    def confirm(self, ticket: Ticket) -> None:
        """Just before the request is written. A whole burst passes `enter` before the first of it has connected."""
        if ticket.round != self._round:
            raise Overtaken

    def leave(self, *, served: bool) -> None:
        with self._lock:
            self._exit()
            self.served += served
            if not served or self._refusal is None:
                return
            self._fruitless_rounds, self._last_progress, self._last_served_round = 0, self._last_exit, self._round
            if not self._in_flight and not self._lines:  # with nobody left to slow, the rate is forgotten
                self._rate, self._measured, self._refusal, self._next = math.inf, None, None, 0.0
            elif self._measured is None:  # one refusal may be chance, so the rate grows fast until there is another
                self._rate += 1
            else:
                self._rate = min(HIGHEST_RATE, self._rate * (1 + min(0.01, PROBING * self._started)))

    def refused(self, ticket: Ticket, failure: Failure) -> None:
        """In place of `leave`, after a 429."""
        with self._lock:
            if ticket.round == self._round:
                if ticket.place or self._rate == math.inf:
                    self._adjust_rate(ticket)
                    self._round_began = ticket.time
                else:  # nothing got through, so there is nothing to measure yet
                    self._fruitless_rounds += 1
                    self._rate = max(min(self._rate, FIRST_RATE), self._rate / 2)
                self._round, self._started = self._round + 1, 0
            pause = backoff(0) if failure.delay is None else failure.delay
            self._paused_until, self._refusal = max(self._paused_until, monotonic() + pause), failure
            self._exit()

    def _adjust_rate(self, refused: Ticket) -> None:
        if self._rate == math.inf:
            self._rate, self._last_progress = max(FIRST_RATE, refused.place), monotonic()
        elif self._measured is not None and self._rate < self._measured:
            # Refused though we had slowed enough, so the rate may not be the cause. If it is, the next round says so.
            self._rate = min(HIGHEST_RATE, 2 * self._rate_before)
        else:
            measured = refused.place / max(refused.time - self._round_began, 1e-3)
            self._measured = max(LOWEST_RATE, min(self._rate, measured))
            self._rate_before, self._rate = self._rate, max(self._rate / 4, self._measured * MARGIN)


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
