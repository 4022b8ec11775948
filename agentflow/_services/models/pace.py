"""The limit that a server reveals by refusing calls: one 429 slows them all."""

from __future__ import annotations

import asyncio
import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic

from .failures import Failure
from .gates import CATCH_UP_SECONDS, Gate, shared_gate
from .rates import LearnedRate
from .targets import Target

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


def backoff(failures: int) -> float:
    return min(8.0, 0.5 * 2.0 ** min(failures, 4)) * random.uniform(0.75, 1)


class Overtaken(Exception):
    """A 429 came between a call's passing the gate and its reaching the wire, so it goes back to the gate unsent."""


@dataclass(slots=True)
class Ticket:
    round: int
    place: int = 0
    """How many calls were sent before it in that round."""
    sent_at: float = 0.0
    has_listened: bool = False


class Pace(Gate):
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


def pace_of(target: Target) -> Pace:
    """Providers limit each model apart, so a fallback is not slowed by the model that it stands in for."""
    return shared_gate((target.account, target.model), Pace)
