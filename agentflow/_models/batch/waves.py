"""A run's requests for batch APIs: gathered into waves, submitted, journalled and collected.

A batch is recorded before it is submitted, and its results before the provider's copy is deleted. Each request's
row stays until its call has ended. So whenever the process dies, a resume finds all that was paid for.
"""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, TypeVar

import anyio
from anyio.abc import TaskGroup

from ..._values.errors import AgentflowError, ConfigError
from ..._values.records import BATCHES_ID, Charge, Effect, Forget, Reclaim, Record, RunLog
from ..._values.usage import Usage
from ..failures import Failure
from .apis import UNSENT, BatchApi, Ending, Result

T = TypeVar("T")

FIRST_POLL_SECONDS = 1.0
LONGEST_POLL_SECONDS = 60.0
QUIET_SECONDS = 0.3
"""How long nothing must stir before a wave goes. A flow's own code holds no place, so only time can tell of it."""
PATIENCE_SECONDS = 60.0
"""A wave goes after this long even if a chat is at work, since that chat may be waiting for one that is in the wave."""
CLOSING_SECONDS = 5.0
MOST_FAILURES = 70
"""In a row, of one request to a batch API. They take about an hour."""
_QUIET_TICKS = 6
_FRAMING_BYTES = 256
"""The most that a batch adds around one request, or around them all."""
_MISSHAPEN = (KeyError, IndexError, TypeError, AttributeError, ValueError)

logger = logging.getLogger("agentflow.batch_api")


class Owner(Protocol):
    """What the waves need of their run."""

    log: RunLog | None

    def activity(self) -> tuple[bool, int]:
        """Whether a chat or step is at work, and a number that changes whenever one starts or stops work."""

    def settle(self, charge: Charge) -> None: ...

    def raise_if_halted(self) -> None: ...


@dataclass(slots=True, eq=False)
class Ticket:
    """One request, from its reservation until its call ends."""

    reserved: Charge
    limit: int | None
    """The output limit that the budget added."""
    batch: Batch | None = None
    name: str = ""
    """What its batch calls it."""
    result: Result | None = None
    is_settled: bool = False
    """The ledger has what it cost."""
    is_written_off: bool = False
    """No call was waiting for it, so the ledger has it as possibly billed."""
    waiter: Waiter | None = None

    def record(self) -> Effect:
        charge, usage = self.reserved, self.reserved.usage
        value = {
            "caller": [charge.chat_id, charge.agent],
            "reserved": [usage.model, usage.prompt_tokens, usage.completion_tokens, usage.cost],
            "limit": self.limit,
            "name": self.name,
            "result": self.result,
            "is_settled": self.is_settled,
        }
        return Effect(BATCHES_ID, charge.id, "", None, "batch_request", charge.agent, {}, "done", value=value)


@dataclass(slots=True)
class Waiter:
    api: BatchApi
    body: bytes
    woken: asyncio.Future[None]


@dataclass(slots=True, eq=False)
class Batch:
    tag: str
    sent_at: float
    id: str | None = None
    leftovers: list[str] | None = None
    """What is still to be deleted, once its results are recorded."""
    was_missing: bool = False
    tickets: list[Ticket] = field(default_factory=list)
    api: BatchApi | None = None
    """Keys are not stored, so a resumed run follows a batch once a call comes for one of its requests."""

    def record(self) -> Effect:
        value = {"sent_at": self.sent_at, "id": self.id, "leftovers": self.leftovers, "was_missing": self.was_missing}
        return Effect(BATCHES_ID, self.tag, "", None, "batch", self.tag, {}, "done", value=value)


class Waves:
    """Use it only on the loop that made it."""

    def __init__(self, owner: Owner) -> None:
        self.loop = asyncio.get_running_loop()
        self.waiting_steps: Counter[str] = Counter()
        """For each step of the run, how many model calls inside it are waiting."""
        self.owner, self._log = owner, owner.log
        self._tickets: dict[str, Ticket] = {}
        self._queued: dict[Ticket, None] = {}
        self._followed: set[Batch] = set()
        self._room: dict[Hashable, int] = {}
        """For each route whose queue was full: it gets one batch at a time, of at most so many requests."""
        self._stirred = asyncio.Event()
        self._stirs = 0
        self._group: TaskGroup | None = None
        self._error: BaseException | None = None
        self._context = copy_context()

    async def load(self) -> None:
        """Take up the requests of earlier attempts. Their reservations were written off, and now hold again."""
        assert self._log is not None
        effects = (await self._log.recorded(BATCHES_ID)).effects
        batches = {effect.key: Batch(effect.key, **effect.value) for effect in effects if effect.kind == "batch"}
        for effect in effects:
            if effect.kind == "batch_request":
                value = dict(effect.value)
                chat_id, agent = value.pop("caller")
                reserved = Charge(effect.key, chat_id, agent, "reserved", Usage(*value.pop("reserved")))
                self._tickets[effect.key] = ticket = Ticket(reserved, **value)
                ticket.batch = batches.get(ticket.name.rpartition("-")[0])
                if ticket.batch is not None:
                    ticket.batch.tickets.append(ticket)
                elif not ticket.is_settled and "body" not in (ticket.result or ()):
                    self._post(self.forget([ticket]))  # The cause of its failure may be mended by now.
        self._post(Reclaim(), *(ticket.reserved for ticket in self._tickets.values() if not ticket.is_settled))

    def claim(self, charge_id: str) -> Ticket | None:
        """The ticket of a request that was submitted before."""
        self._stir()
        ticket = self._tickets.get(charge_id)
        if ticket is not None and ticket.is_written_off:
            ticket.is_written_off = False
            self._post(Reclaim(charge_id), ticket.reserved)
        return ticket

    async def result_of(self, ticket: Ticket, api: BatchApi, body: bytes) -> Result:
        if ticket.result is not None and ticket.batch is None:
            return ticket.result
        self._tickets[ticket.reserved.id] = ticket
        ticket.waiter = Waiter(api, body, self.loop.create_future())
        if ticket.batch is None:
            self._queued[ticket] = None
        elif ticket.batch not in self._followed:
            self._start(ticket.batch, api)
        self._stir()
        try:
            await ticket.waiter.woken
        except BaseException:
            if ticket.batch is None and ticket.result is None:
                self._drop(ticket)
            self._stir()
            raise
        finally:
            ticket.waiter = None
        assert ticket.result is not None
        return ticket.result

    def forget(self, tickets: list[Ticket]) -> Forget:
        """Their call has ended. The record commits with its outcome."""
        for ticket in tickets:
            self._tickets.pop(ticket.reserved.id, None)
        return Forget(BATCHES_ID, [ticket.reserved.id for ticket in tickets])

    async def serve(self) -> None:
        """Until cancelled. Start it before any chat."""
        async with anyio.create_task_group() as self._group:
            while True:
                await self._stirred.wait()
                await self._until_quiet()
                self._stirred.clear()
                self._send_wave()
                if not self._followed:
                    self._write_off_unclaimed()
        assert self._error is not None
        raise self._error

    async def close(self, *, cancels: bool) -> None:
        """The run has ended. A batch that is not cancelled goes on, for a resume to collect."""
        with anyio.move_on_after(2 * CLOSING_SECONDS):
            async with anyio.create_task_group() as group:
                for batch in self._followed if cancels else ():
                    group.start_soon(self._cancel, batch)
        self._write_off_unclaimed()

    def _stir(self) -> None:
        self._stirs += 1
        self._stirred.set()

    async def _until_quiet(self) -> None:
        """Ticks are counted, and not seconds, so that a busy loop or a slow commit does not pass for quiet."""
        tick = QUIET_SECONDS / _QUIET_TICKS
        seen, ticks = None, 0
        while True:
            await anyio.sleep(tick)
            await self._flush()
            is_busy, changes = self.owner.activity()
            ticks = ticks + 1 if seen == (changes, self._stirs) else 0
            seen = (changes, self._stirs)
            if ticks >= (PATIENCE_SECONDS / tick if is_busy else _QUIET_TICKS):
                return

    def _send_wave(self) -> None:
        try:
            self.owner.raise_if_halted()
        except AgentflowError as error:
            for ticket in self._queued:
                _wake(ticket, error)
            return
        routes: dict[Hashable, list[Ticket]] = {}
        for ticket in self._queued:
            assert ticket.waiter is not None
            routes.setdefault(ticket.waiter.api.route, []).append(ticket)
        for route, tickets in routes.items():
            assert tickets[0].waiter is not None
            api = tickets[0].waiter.api
            for part in self._parts(api, tickets):
                if route in self._room and any(batch.api and batch.api.route == route for batch in self._followed):
                    break
                batch = Batch(f"agentflow-{uuid.uuid4().hex}", time.time(), tickets=part)
                lines = []
                for number, ticket in enumerate(part):
                    assert ticket.waiter is not None
                    del self._queued[ticket]
                    ticket.batch, ticket.name = batch, f"{batch.tag}-{number}"
                    lines.append(api.line(ticket.name, ticket.waiter.body))
                self._post(batch.record(), *(ticket.record() for ticket in part))
                self._start(batch, api, lines)

    def _parts(self, api: BatchApi, tickets: list[Ticket]) -> Iterator[list[Ticket]]:
        most = self._room.get(api.route, api.most_requests)
        part: list[Ticket] = []
        total = _FRAMING_BYTES
        for ticket in tickets:
            assert ticket.waiter is not None
            size = len(api.line("", ticket.waiter.body)) + _FRAMING_BYTES // 4
            if size + _FRAMING_BYTES > api.most_bytes:
                self._refuse(ticket, f"the request is larger than a batch may be, {api.most_bytes:,} bytes.", 413)
                continue
            if len(part) == most or total + size > api.most_bytes:
                yield part
                part, total = [], _FRAMING_BYTES
            part.append(ticket)
            total += size
        if part:
            yield part

    def _refuse(self, ticket: Ticket, text: str, status: int) -> None:
        del self._queued[ticket]
        ticket.result = {"error": text, "status": status, "is_final": True}
        _wake(ticket)

    def _start(self, batch: Batch, api: BatchApi, lines: list[bytes] | None = None) -> None:
        assert self._group is not None
        batch.api = api
        self._followed.add(batch)
        self._context.run(self._group.start_soon, self._follow, batch, api, lines)

    async def _follow(self, batch: Batch, api: BatchApi, lines: list[bytes] | None) -> None:
        try:
            if batch.leftovers is None:
                await self._flush()
                ending = await self._submit(batch, api, lines) if lines else await self._find(batch, api)
                self._take(batch, api, ending or await self._collect(batch, api))
            await self._clean_up(batch, api)
        except (Failure, ConfigError) as error:
            # Not a ModelError, after which the call would go to the next model and be paid for twice.
            said = error.as_error(api.target) if isinstance(error, Failure) else error
            for ticket in batch.tickets:
                _wake(ticket, ConfigError(f"The batch {batch.id or batch.tag} is not collected yet. {said}"))
        except Exception as error:
            assert self._group is not None
            self._error = error
            self._group.cancel_scope.cancel()
            return
        self._followed.discard(batch)
        self._stir()

    async def _submit(self, batch: Batch, api: BatchApi, lines: list[bytes]) -> Ending | None:
        """Gives an ending if it has one already. After an answer that is lost, the batch may exist all the same."""
        delays, tries = _delays(), 0
        while True:
            try:
                batch.id = await _checked(partial(api.create, batch.tag, lines))
            except Failure as error:
                failure = error
            else:
                self._post(batch.record())
                logger.info("Sent batch %s: %d requests to %s.", batch.id, len(lines), api.target.model)
                return None
            ending = Ending(rest=api.refusal(failure))
            if failure.possibly_billed or (failure.status or 0) >= 500:
                found = await self._find(batch, api)
                if batch.id is not None:
                    return found
            elif failure.status not in (None, 401, 403, 404):
                ending.leftovers = await _patiently(partial(api.uploads, batch.tag))
            ending.is_too_large = failure.status == 413 or "token_limit_exceeded" in failure.details
            if ending.is_too_large or not failure.retry or tries >= api.target.max_retries:
                ending.is_too_large |= failure.status == 429 and failure.retry
                return ending
            await self._delete(api, ending.leftovers)
            await anyio.sleep(min(failure.delay or next(delays), LONGEST_POLL_SECONDS))
            batch.sent_at = time.time()
            self._post(batch.record())
            await self._flush()
            tries += 1

    async def _find(self, batch: Batch, api: BatchApi) -> Ending | None:
        """Give the batch its id if the provider has it. Returns its ending, if that is known by then."""
        if batch.id is not None:
            return None
        await anyio.sleep(FIRST_POLL_SECONDS)  # The provider may still be taking it in.
        for candidate in await _patiently(partial(api.find, batch.tag, len(batch.tickets), batch.sent_at)):
            ending = None
            if not api.has_tags:
                ending = await _unless_missing(_ending_of(api, candidate))
                if ending is None or batch.tickets[0].name not in ending.results:
                    continue
            batch.id = candidate
            self._post(batch.record())
            return ending
        await self._delete(api, await _patiently(partial(api.uploads, batch.tag)))
        return Ending(rest=UNSENT)

    async def _collect(self, batch: Batch, api: BatchApi) -> Ending:
        assert batch.id is not None
        await anyio.sleep(FIRST_POLL_SECONDS)
        ending = await _unless_missing(_ending_of(api, batch.id))
        if ending is not None:
            return ending
        if batch.was_missing:
            return Ending(rest={"error": "the provider no longer has its batch.", "status": 504})
        batch.was_missing = True
        self._post(batch.record())
        raise ConfigError(
            "The provider does not have it. Resume with a key of the account that it was sent to. "
            "If it is missing then too, its requests are sent and paid for again."
        )

    def _take(self, batch: Batch, api: BatchApi, ending: Ending) -> None:
        """Record the results."""
        if ending.is_too_large and self._make_room(batch, api, ending):
            ending.rest = UNSENT
        for ticket in batch.tickets:
            ticket.result = ending.results.get(ticket.name, ending.rest)
        batch.leftovers = ending.leftovers
        self._post(batch.record(), *(ticket.record() for ticket in batch.tickets))

    def _make_room(self, batch: Batch, api: BatchApi, ending: Ending) -> bool:
        """Send one batch at a time, and halve them for as long as they are refused. False if that cannot help."""
        count = len(batch.tickets)
        has_company = any(other is not batch and other.api and other.api.route == api.route for other in self._followed)
        if has_company or api.route not in self._room:
            self._room[api.route] = count if has_company else max(1, count // 2)
            return True
        if count > 1:
            self._room[api.route] = count // 2
            return True
        for ticket in list(self._queued):
            if ticket.waiter is not None and ticket.waiter.api.route == api.route:
                self._refuse(ticket, ending.rest["error"], 400)
        return False

    async def _clean_up(self, batch: Batch, api: BatchApi) -> None:
        """Delete the provider's copies, and hand the results to their calls."""
        await self._flush()
        await self._delete(api, batch.leftovers or [])
        gone = [batch.tag]
        for ticket in batch.tickets:
            ticket.batch = None
            if ticket.result != UNSENT:
                _wake(ticket)
                continue
            ticket.result = None
            gone.append(ticket.reserved.id)
            if ticket.waiter is None:
                self._drop(ticket)
            else:
                self._queued[ticket] = None
        self._post(Forget(BATCHES_ID, gone))

    async def _delete(self, api: BatchApi, paths: list[str]) -> None:
        for path in paths:
            try:
                await _patiently(partial(api.delete, path))
            except Failure as failure:  # The results are paid for, so this must not hold them back.
                logger.warning("%s is left at the provider. %s", path, failure.as_error(api.target))

    async def _cancel(self, batch: Batch) -> None:
        """Stop the spending. What the provider has finished by then is recorded, if it comes soon."""
        api = batch.api
        assert api is not None
        try:
            with anyio.move_on_after(CLOSING_SECONDS):
                if batch.leftovers is None:
                    ending = await self._find(batch, api)
                    if ending is None:
                        assert batch.id is not None
                        with suppress(Failure):  # It may have ended by itself.
                            await api.cancel(batch.id)
                        ending = await _ending_of(api, batch.id)
                    self._take(batch, api, ending)
                await self._clean_up(batch, api)
                return
            if batch.id is not None:
                await self._delete(api, await _checked(partial(api.uploads, batch.tag)))
        except (Failure, AgentflowError):
            logger.warning("The batch %s may still be at the provider.", batch.id or batch.tag)

    def _drop(self, ticket: Ticket) -> None:
        self._queued.pop(ticket, None)
        self.claim(ticket.reserved.id)
        self._tickets.pop(ticket.reserved.id, None)
        self.owner.settle(replace(ticket.reserved, kind="unsent"))

    def _write_off_unclaimed(self) -> None:
        """No call waits for these, and their reservations would hold up the calls that wait for the budget."""
        for ticket in list(self._tickets.values()):
            if not (ticket.waiter or ticket.is_settled or ticket.is_written_off):
                ticket.is_written_off = True
                is_free = ticket.result is not None and "body" not in ticket.result
                self.owner.settle(replace(ticket.reserved, kind="unsent" if is_free else "possibly_billed"))

    def _post(self, *records: Record) -> None:
        if self._log is not None:
            self._log.post(*records)

    async def _flush(self) -> None:
        if self._log is not None:
            await self._log.flush()


def _wake(ticket: Ticket, error: BaseException | None = None) -> None:
    if ticket.waiter is None or ticket.waiter.woken.done():
        return
    if error is None:
        ticket.waiter.woken.set_result(None)
    else:
        ticket.waiter.woken.set_exception(error)


def _delays() -> Iterator[float]:
    delay = FIRST_POLL_SECONDS
    while True:
        yield delay
        delay = min(delay * 1.5, LONGEST_POLL_SECONDS)


async def _checked(ask: Callable[[], Awaitable[T]]) -> T:
    try:
        return await ask()
    except ConfigError:
        raise
    except _MISSHAPEN:
        raise Failure("its batch API's answer is cut off, or is not in the API's format.") from None


async def _patiently(ask: Callable[[], Awaitable[T]]) -> T:
    """A batch outlasts an outage, so a failure that may pass is tried again for a long time."""
    delays = _delays()
    for _ in range(MOST_FAILURES):
        try:
            return await _checked(ask)
        except Failure as failure:
            if not failure.retry:
                raise
        await anyio.sleep(next(delays))
    return await _checked(ask)


async def _ending_of(api: BatchApi, batch_id: str) -> Ending:
    delays = _delays()
    while True:
        ending = await _patiently(partial(api.ending, batch_id))
        if ending is not None:
            return ending
        await anyio.sleep(next(delays))


async def _unless_missing(ending: Awaitable[Ending]) -> Ending | None:
    try:
        return await ending
    except Failure as failure:
        if failure.status != 404:
            raise
        return None
