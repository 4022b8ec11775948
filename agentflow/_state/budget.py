"""Reserving a call's worst case before it, and settling after."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from .._concurrency.bridge import stopped_loops
from .._values.budget import Budget, Grant, Quote, Spend, admit
from .._values.errors import BudgetExceeded, ConfigError
from .._values.records import Charge, RunLog
from .._values.usage import Usage

POLL_SECONDS = 0.1
"""How often a waiting call looks for what other runs and processes have settled."""
BLOCKED_SECONDS = 3.0


class Account:
    """One run's spending. With a store, the store keeps the figures, since other processes share them."""

    def __init__(self, budget: Budget | None) -> None:
        self._budget = budget
        self._spent = Spend()
        self._in_flight: dict[str, Spend] = {}
        self._loop_of: dict[str, asyncio.AbstractEventLoop] = {}
        """For each call in flight."""
        self._lock = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._settled = asyncio.Event()

    async def reserve(self, log: RunLog | None, charge: Charge, quote: Quote, check: Callable[[], None]) -> int | None:
        """Wait until the call fits, and make `charge` its worst case. Returns an output limit to add to the request.

        `check` raises if the run has halted meanwhile.
        """
        budget, model = self._budget, charge.usage.model
        if budget is None:
            if log is not None:
                charge.usage = _usage_of(model, quote, quote.worst_case(quote.output_limit))
                log.post(charge)
                await log.flush()
            return None
        if quote.price is None:
            refuse_unpriced(budget, model)
        attempt = partial(log.reserve, charge, budget, quote) if log else partial(self._admit, charge, budget, quote)
        grant = await attempt() or await self._wait_for_room(attempt, check)
        self._loop_of[charge.id] = asyncio.get_running_loop()
        charge.usage = _usage_of(model, quote, grant.reserved)
        return grant.output_limit

    def settle(self, charge: Charge) -> None:
        if self._budget is None:
            return
        usage = charge.usage
        self._loop_of.pop(charge.id, None)
        with self._lock:
            if self._in_flight.pop(charge.id, None) is not None and charge.kind != "unsent":
                self._spent += Spend(usage.cost, usage.prompt_tokens + usage.completion_tokens, 1)
        if asyncio.get_running_loop() is self._loop:
            self._settled.set()

    async def _admit(self, charge: Charge, budget: Budget, quote: Quote) -> Grant | None:
        with self._lock:
            grant = admit(budget, quote, self._spent, sum(self._in_flight.values(), Spend()))
            if grant is not None:
                self._in_flight[charge.id] = grant.reserved
        return grant

    async def _wait_for_room(self, attempt: Callable[[], Awaitable[Grant | None]], check: Callable[[], None]) -> Grant:
        if asyncio.get_running_loop() is not self._loop:
            return await self._wait_on_another_loop(attempt, check)
        # One waiter at a time asks, or each settled call would wake them all.
        async with self._turn:
            while True:
                check()
                self._settled.clear()
                if grant := await attempt():
                    return grant
                with anyio.move_on_after(POLL_SECONDS):
                    await self._settled.wait()

    async def _wait_on_another_loop(
        self, attempt: Callable[[], Awaitable[Grant | None]], check: Callable[[], None]
    ) -> Grant:
        """The calls that hold the budget settle only while their loops and the run's own turn."""
        turned = [time.monotonic()]
        while not (grant := await attempt()):
            check()
            if time.monotonic() - turned[0] > BLOCKED_SECONDS:
                raise BudgetExceeded(
                    "This call must wait for the budget that other calls hold, but a sync call inside an async "
                    "callback is blocking them. Use the `a_` methods there."
                )
            loops = set(self._loop_of.copy().values())
            if not loops or not loops.issubset(stopped_loops.get()):
                self._loop.call_soon_threadsafe(turned.__setitem__, 0, time.monotonic())
            await anyio.sleep(POLL_SECONDS)
        return grant


def _usage_of(model: str, quote: Quote, reserved: Spend) -> Usage:
    return Usage(model, quote.input_tokens, max(0, reserved.tokens - quote.input_tokens), reserved.usd)


def refuse_unpriced(budget: Budget, model: str) -> None:
    if budget.usd is not None or budget.scope_usd_per_day is not None:
        raise ConfigError(
            f"A cap in dollars cannot hold, because the price of model {model!r} is unknown. "
            "Give its config a `price`, or cap tokens instead."
        )
