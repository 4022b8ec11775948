"""A model call of a run with `batch_api=True`. It holds no place while it waits, and a resume does not pay again."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import anyio

from .._models.batch.apis import BatchApi, Result
from .._models.batch.waves import Ticket, Waves
from .._state.budget import BLOCKED_SECONDS
from .._state.context import current
from .._state.run import Run
from .._values.calls import Attempt, AttemptFailed, ModelReply, Send
from .._values.errors import ConfigError, ModelError
from .._values.records import BATCH_CHARGE, Charge
from .._values.secrets import without_credentials
from .._values.usage import Usage
from .effect import Step
from .model_call import ChatCaller


class BatchCaller(ChatCaller):
    async def make(self, step: Step) -> dict[str, Any]:
        chat = current().chat
        assert chat.run.waves is not None
        self._waves: Waves = chat.run.waves
        self._tickets: list[Ticket] = []
        self._bodies: Counter[str] = Counter()
        self.batch_key = step.key
        enclosing = Counter(chat.run.steps_at_work.intersection(current().lane.path.split("/")))
        self._waves.waiting_steps.update(enclosing)
        async with chat.run.limiter.waiting(chat):
            try:
                recorded = await super().make(step)
            except ModelError:
                step.records.append(self._waves.forget(self._tickets))
                raise
            finally:
                self._waves.waiting_steps.subtract(enclosing)
        step.records.append(self._waves.forget(self._tickets))
        return recorded

    async def send(self, attempt: Attempt, send: Send) -> ModelReply:
        loop = self._waves.loop
        if asyncio.get_running_loop() is loop:
            return await self._send(attempt, send)
        with anyio.move_on_after(BLOCKED_SECONDS) as blocked:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop))
        if blocked.cancelled_caught:
            raise ConfigError(
                "This call must wait for its wave, but a sync call inside an async callback is blocking the run. "
                "Use the `a_` methods there."
            )
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._send(attempt, send), loop))

    async def _send(self, attempt: Attempt, send: Send) -> ModelReply:
        charge_id = self._charge_id(attempt)
        self._ticket = ticket = self._waves.claim(charge_id) or await self._reserve(charge_id, attempt)
        self._attempt, started_at = attempt, time.time()
        try:
            reply = await send(ticket.limit)
        except BaseException as error:
            # Otherwise the request may still be at the provider, and the waves account for it.
            if attempt.reply is not None or isinstance(error, AttemptFailed):
                self._settle_ticket(ticket, attempt, started_at, error)
            raise
        self._settle_ticket(ticket, attempt, started_at, None)
        return reply

    async def from_batch(self, api: BatchApi, body: bytes) -> Result:
        """Nothing is awaited between `_send` and here, so the ticket is this attempt's own."""
        return await self._waves.result_of(self._ticket, api, body)

    def _charge_id(self, attempt: Attempt) -> str:
        """The same in every attempt of the run."""
        body = without_credentials(attempt.body, attempt.settings)
        asked = hashlib.sha256(f"{self._run.id} {self._step.key} {attempt.model} ".encode() + body)
        label = asked.hexdigest()[:24]
        self._bodies[label] += 1
        return f"{BATCH_CHARGE}{label}-{self._bodies[label]}"

    async def _reserve(self, charge_id: str, attempt: Attempt) -> Ticket:
        run = self._run
        run.raise_if_halted()
        reserved = Charge(charge_id, self._chat.id, self._agent, "reserved", Usage(attempt.model))
        try:
            limit = await run.account.reserve(run.log, reserved, attempt.quote, run.raise_if_halted)
        except asyncio.CancelledError:
            RunOwner(run).settle(replace(reserved, kind="unsent"))
            raise
        return Ticket(reserved, limit)

    def _settle_ticket(self, ticket: Ticket, attempt: Attempt, started_at: float, error: BaseException | None) -> None:
        run, records = self._run, self._step.records
        self._tickets.append(ticket)
        if ticket.is_settled:  # An earlier attempt of the run has put it in the ledger.
            if attempt.reply is not None:
                self._context.tally.add_call(self._agent, attempt.reply.usage)
            return
        self._waves.claim(ticket.reserved.id)
        billing, sent = attempt.billing(error), self._sent(attempt, started_at)
        if attempt.reply is not None:
            charge = self._record(ticket.reserved.id, "paid", attempt.reply)
            charge.sent = sent
        elif billing == "possibly_billed":
            # Under its own id, a resume would take it for a request that is still at the provider.
            charge = replace(ticket.reserved, kind=billing)
            records += (replace(charge, kind="unsent"), replace(charge, id=run.new_charge_id(), sent=sent))
        else:
            charge = replace(ticket.reserved, kind=billing, usage=Usage(attempt.model), sent=sent)
            records.append(charge)
        ticket.is_settled = True
        run.post(*records, ticket.record())
        records.clear()
        run.account.settle(charge)


class RunOwner:
    """A run, as its waves see it."""

    caller_class = BatchCaller

    def __init__(self, run: Run) -> None:
        self._run, self.log = run, run.log

    def raise_if_halted(self) -> None:
        self._run.raise_if_halted()

    def activity(self) -> tuple[bool, int]:
        run = self._run
        has_busy_step = any(not run.waves.waiting_steps[key] for key in run.steps_at_work.copy())
        return run.limiter.is_held or has_busy_step, run.limiter.releases

    def settle(self, charge: Charge) -> None:
        self._run.post(charge)
        self._run.account.settle(charge)
