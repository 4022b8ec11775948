"""The pace that a server reveals by its 429s and its headers, and the gate that keeps calls to it."""

from __future__ import annotations

import asyncio
import math
import random
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic

from .._concurrency.bridge import wake
from .._values.calls import Withdrawn
from .._values.errors import ModelUnavailable
from .config import BaseTarget
from .failures import Failure
from .gate import CATCH_UP_SECONDS, LONGEST_WAIT, Gate, shared_gate
from .quotas import JITTER_SECONDS, Headers, LearnedRate, Quota, Unit, reports_in

OPENING_CALLS, OPENING_RATE, OPENING_SECONDS = 64, 400, 0.2
"""Until a server first answers, so many calls go at once and the rest at this rate, for so long at most."""
TOKENS_PER_BYTE = 0.25
"""Of a request, until replies have shown better."""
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


def is_rate_limit(failure: Failure) -> bool:
    is_passing = failure.kind is ModelUnavailable and failure.retry and (failure.delay or 0) <= LONGEST_WAIT
    return is_passing and failure.meant_status == 429


@dataclass(slots=True)
class Ticket:
    """One call's way through the gate."""

    round: int
    size: int
    """Of the request, in bytes."""
    has_fallback: bool
    place: int = 0
    """How many calls were sent before it in that round."""
    sent_at: float | None = None
    totals_when_sent: tuple[int, int] = (0, 0)
    totals_before: tuple[int, int] = (0, 0)
    """The calls and bytes that were sent before the bunch of calls that it went with."""
    has_listened: bool = False
    fitted_quotas: bool = False


class Pace(Gate):
    """Keeps to the rate that a server's 429s reveal, and within what its headers say is left.

    A round runs from one refusal to the next. The calls that were on the wire with a refused one end no further round.
    """

    def __init__(self) -> None:
        super().__init__()
        self.served = 0
        self._has_answered = False
        self._opening_ends_at: float | None = None
        self._listeners: list[asyncio.Future[None]] = []
        self._quotas: dict[Unit, Quota] = {}
        self._quota_was_spent = False
        """The headers explain the last refusal, so there is no other rate to keep to."""
        self._tokens_per_byte = TOKENS_PER_BYTE
        # Totals of all the calls that have passed the gate and not turned back, and of those that were sent.
        self._calls_passed = self._bytes_passed = self._calls_sent = self._bytes_sent = 0
        self._bunch_began, self._totals_before_bunch = -math.inf, (0, 0)
        self._rate: LearnedRate | None = None
        self._next = self._paused_until = self._next_opening_call = 0.0
        self._round = self._sent = self._fruitless_rounds = self._last_served_round = 0
        self._counting_since = self._last_progress = monotonic()
        self._refusal: Failure | None = None

    def raise_if_not_worth_waiting(self, max_retries: int) -> None:
        """For a call with a fallback. Each refusal since the last success counts against it, whoever met it."""
        refusals = max(1, self._round - self._last_served_round)
        if (refusal := self._refusal) and refusals > max_retries and self._paused_until > monotonic():
            raise _given_up(refusal)

    async def enter(self, target: BaseTarget, size: int, *, has_fallback: bool) -> Ticket:
        ticket = Ticket(self._round, size, has_fallback)
        with self._lock:
            if self._rate is None and not self._lines and not self._quotas:
                self._let_in(ticket)
                return ticket
        admit = partial(self._admit, ticket, target)
        # A call that may leave for its fallback must not stand behind one that will wait longer.
        await self._queue(admit, target.max_retries if has_fallback else None)
        return ticket

    def _admit(self, ticket: Ticket, target: BaseTarget, now: float) -> float:
        if self._refusal and ticket.has_fallback:
            self.raise_if_not_worth_waiting(target.max_retries)
        fruitless_rounds = min(self._fruitless_rounds, self._round - ticket.round)
        if self._refusal and fruitless_rounds > target.max_retries + EXTRA_ROUNDS:
            patience = OUTAGE_SECONDS if self._refusal.delay is None else BROKEN_PROMISE_SECONDS
            if now - self._last_progress > patience:
                raise _given_up(self._refusal)
        due = max(self._next, self._paused_until)
        if due > now:
            return due - now
        if wait := self._wait_for_quotas(ticket, now):
            return wait
        if self._rate is not None and (ticket.has_fallback or not self._quota_was_spent):
            # Calls that passed the stated limit during a pause have piled up here, so it holds again.
            stated = (target.limits and target.limits.requests_per_minute) or math.inf
            # A rate that is held just under the server's leaves no room to catch up.
            late = JITTER_SECONDS if self._rate.is_held(now) else CATCH_UP_SECONDS
            self._next = max(due, now - late) + 1 / min(self._rate.per_second, stated / 60)
        self._let_in(ticket)
        return 0

    def _wait_for_quotas(self, ticket: Ticket, now: float, *, is_counted: bool = False) -> float:
        costs = {unit: 0 if is_counted else self._cost(unit, 1, ticket.size) for unit in self._quotas}
        wait = max((quota.seconds_until(costs[unit], now) for unit, quota in self._quotas.items()), default=0)
        return 0 if ticket.has_fallback else wait  # a 429 sends it on to its fallback sooner

    def _cost(self, unit: Unit, calls: int, size: int) -> float:
        return calls if unit == "requests" else size * self._tokens_per_byte

    def _spent_since(self, unit: Unit, calls: int, size: int) -> float:
        return self._cost(unit, self._calls_passed - calls, self._bytes_passed - size)

    def _let_in(self, ticket: Ticket) -> None:
        ticket.round, ticket.fitted_quotas = self._round, bool(self._quotas)
        self._in_flight += 1
        self._count(1, ticket.size)

    def _count(self, calls: int, size: int) -> None:
        self._calls_passed += calls
        self._bytes_passed += size
        for unit, quota in self._quotas.items():
            quota.spend(self._cost(unit, calls, size))

    def confirm(self, ticket: Ticket, *, is_connected: bool = True) -> float:
        """Before connecting, and before writing: a whole burst passes `enter` before the first of it is sent.

        Returns 0 if the call may be written, or else the seconds for which it must `listen` first.
        """
        with self._lock:
            if ticket.round != self._round:
                raise Withdrawn
            if not is_connected:
                return 0
            now = monotonic()
            if self._quotas and not ticket.fitted_quotas and self._wait_for_quotas(ticket, now, is_counted=True):
                raise Withdrawn
            if not (self._has_answered or ticket.has_listened) and (seconds := self._opening_delay(now)) > 0:
                return seconds
            self._note_sending(ticket, now)
        return 0

    def _opening_delay(self, now: float) -> float:
        """The limits are not known yet, and all that is sent beyond them before the server answers is refused."""
        if self._calls_sent < OPENING_CALLS:
            return 0
        if self._opening_ends_at is None:
            self._opening_ends_at = now + OPENING_SECONDS
        self._next_opening_call = max(now, self._next_opening_call) + 1 / OPENING_RATE
        return min(self._next_opening_call, self._opening_ends_at) - now

    async def listen(self, ticket: Ticket, seconds: float) -> None:
        """Wait for the server's first answer, for so long at most."""
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        with self._lock:
            self._listeners.append(woken)
        timer = loop.call_later(0 if self._has_answered else seconds, wake, woken)
        try:
            await woken
        finally:
            timer.cancel()
        ticket.has_listened = True
        self.confirm(ticket)

    def _note_sending(self, ticket: Ticket, now: float) -> None:
        if self._rate is not None:
            self._rate.sent(now)
        elif not self._sent or now - self._counting_since > 1:
            self._counting_since, self._sent = now, 0
        if now - self._bunch_began > JITTER_SECONDS:
            self._bunch_began, self._totals_before_bunch = now, (self._calls_sent, self._bytes_sent)
        if ticket.sent_at is None:  # a transport may send it again on a new connection
            self._calls_sent += 1
            self._bytes_sent += ticket.size
        ticket.place, ticket.sent_at = self._sent, now
        ticket.totals_when_sent = (self._calls_sent, self._bytes_sent)
        ticket.totals_before = self._totals_before_bunch
        self._sent += 1

    def heard(self, ticket: Ticket, status: int, headers: Headers) -> None:
        """As soon as a response begins."""
        with self._lock:
            sent_at, bunch = ticket.sent_at or 0.0, ticket.totals_before[0]
            was_spent = False
            for unit, report in reports_in(headers):
                quota, cost = self._quotas.setdefault(unit, Quota()), self._cost(unit, 1, ticket.size)
                since_bunch = self._spent_since(unit, *ticket.totals_before)
                since_call = self._spent_since(unit, *ticket.totals_when_sent)
                quota.learn(report, cost, sent_at, bunch, since_bunch - cost)
                quota.expect_reset(report, sent_at, bunch, since_bunch, since_call)
                if status == 429 and report.remaining < cost:
                    was_spent = True
                    if ticket.fitted_quotas and ticket.round == self._round and not ticket.has_fallback:
                        quota.distrust()
            if status == 429:  # the opening ends only in `refused`, so that its calls find the pause
                self._quota_was_spent = was_spent
            else:
                self._end_opening()

    def _end_opening(self) -> None:
        self._has_answered = True
        while self._listeners:
            listener = self._listeners.pop(0)
            with suppress(RuntimeError):  # that loop has closed
                listener.get_loop().call_soon_threadsafe(wake, listener)

    def leave(self, ticket: Ticket, *, tokens: int | None = None) -> None:
        """`tokens` is given for a call that was served: as many of them as count towards a limit."""
        served = tokens is not None
        with self._lock:
            self._exit()
            self.served += served
            if ticket.sent_at is None:
                self._count(-1, -ticket.size)
            if tokens:
                self._tokens_per_byte += (tokens / ticket.size - self._tokens_per_byte) / min(self.served, 16)
            if not served or self._refusal is None:
                return
            self._fruitless_rounds, self._last_progress, self._last_served_round = 0, self._last_exit, self._round
            if not self._in_flight and not self._lines:  # with nobody left to slow, the rate is forgotten
                self._rate, self._refusal, self._next, self._sent = None, None, 0.0, 0

    def refused(self, ticket: Ticket, failure: Failure) -> None:
        """In place of `leave`, after a 429."""
        with self._lock:
            pause = self._own_pause(ticket) if failure.delay is None else failure.delay
            if ticket.round == self._round:
                sent_at = ticket.sent_at or 0.0
                if self._rate is None:
                    self._rate, self._last_progress = LearnedRate(ticket.place, sent_at, pause), monotonic()
                else:
                    self._rate.refused(ticket.place, sent_at, pause, pause_is_named=failure.delay is not None)
                    self._fruitless_rounds += not ticket.place
                self._round, self._sent = self._round + 1, 0
            self._paused_until, self._refusal = max(self._paused_until, monotonic() + pause), failure
            self._end_opening()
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


def pace_of(target: BaseTarget) -> Pace:
    """Providers limit each model apart, so a fallback is not slowed by the model that it stands in for."""
    return shared_gate((target.account, target.model), Pace)
