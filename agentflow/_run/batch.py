"""A batch as the work of a run: which row starts when."""

from __future__ import annotations

import asyncio
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import anyio

from .._console.batch_progress import BatchProgress
from .._queue.batch import Batch
from .._queue.flow import FlowFunction
from .._queue.items import HasItems
from .._queue.plan import Plan
from .._queue.scheduler import STARTS_PER_ROUND, Skip, Suspended
from .._state.run import Run
from .._values.budget import Spend
from .._values.errors import CONTROL_ERRORS
from .._values.records import FLOW_ID
from .._values.results import ChatResult
from .._values.rows import row_id
from .chat_task import QueuePass
from .row import Row, plan_of_queue
from .spool import Spool

MOST_ROWS_IN_A_WAVE = 10_000
"""With a provider's batch API. Each waits in memory."""
FIRST_ROWS_UNDER_A_BUDGET = 16
"""So many start before any row has shown what a row costs."""
POLL_SECONDS = 0.02


def template_of(batch: Batch) -> Plan | None:
    """The plan that every row has, if the work is a plain queue."""
    return None if isinstance(batch.work, FlowFunction) or callable(batch.work) else plan_of_queue(batch.work)


class BatchPass(QueuePass):
    """The plan has one task, which starts rows as there is room, so that only those under way are in memory."""

    def __init__(self, run: Run, plan: Plan, *, is_async: bool) -> None:
        super().__init__(run, plan, is_async=is_async)
        assert plan.batch is not None
        self._batch = plan.batch
        self._template = template_of(plan.batch)
        self._has_waves = run.options.batch_api
        self._most_rows = MOST_ROWS_IN_A_WAVE if self._has_waves else run.options.chat_limit
        self._under_way = self._ended = 0
        self._spent = Spend()
        """By the rows that have ended, over all attempts."""
        self._wake: asyncio.Future[None] | None = None
        self._failure: Exception | None = None
        self._stopped_by: BaseException | None = None
        self._questions: set[str] = set()
        self._spool = Spool()
        self._progress = BatchProgress(len(self._batch.chosen))

    async def run_chat(self, index: int, skip: Skip, results: Mapping[int, ChatResult]) -> ChatResult:
        run, batch = self._run, self._batch
        if batch.rows and index in self.hands_out_items:
            raise HasItems(len(batch.rows))
        stored = {} if run.log is None or run.is_new else await run.log.row_statuses()
        by_status: dict[str | None, list[int]] = defaultdict(list)
        for position in batch.chosen:
            by_status[stored.get(row_id(batch.keys[position]))].append(position)
        if self._done_rows_stand:
            by_status["done"].clear()
        with self._progress if run.host is None else nullcontext():
            # Done rows are replayed first, so that a stop in the new work leaves none of them out of the results.
            await self._run_rows(by_status["done"], [])
            await self._run_rows(by_status["pending"] + by_status["failed"], by_status[None])
        if self._stopped_by is not None:
            raise self._stopped_by
        if self._questions:
            raise Suspended(self._questions)
        return ChatResult(FLOW_ID, status="done" if self._failure is None else "failed", error=self._failure)

    async def run_item(self, index: int, number: int, results: Mapping[int, ChatResult]) -> ChatResult:
        """On a worker: the row at this position."""
        run, chat_id = self._run, row_id(self._batch.keys[number])
        assert run.log is not None
        earlier = (await run.log.recorded(chat_id)).result
        if earlier is not None and earlier.status == "done" and self._done_rows_stand:
            return ChatResult(chat_id)
        row = Row(run, self._batch, number, is_async=True)
        await row.make(self._template, has_begun=earlier is not None)
        return ChatResult(chat_id, status="done" if row.result.error is None else "failed", error=row.result.error)

    @property
    def _done_rows_stand(self) -> bool:
        """A Runtime reads its results from the store, so it has no need to replay them."""
        return self._run.host is not None and self._run.options.on_change != "rerun"

    async def _run_rows(self, begun: list[int], new: list[int]) -> None:
        async with anyio.create_task_group() as group:
            for count, position in enumerate(begun + new, 1):
                if count % STARTS_PER_ROUND == 0:
                    await asyncio.sleep(0)
                while self._stopped_by is None and not self._has_room():
                    await self._wait()
                if self._stopped_by is not None:
                    break
                self._under_way += 1
                group.start_soon(self._run_row, position, count <= len(begun), group.cancel_scope)

    def _has_room(self) -> bool:
        if not self._under_way:
            return True
        if self._run.limiter.is_crowded and not self._has_waves:
            return False
        return self._under_way + 1 <= min(self._most_rows, self._affordable_rows())

    def _affordable_rows(self) -> float:
        """How many more rows the budget is likely to finish. Any others would only be left half done."""
        budget, spent = self._run.options.budget, self._spent
        if budget is None:
            return math.inf
        caps = (budget.usd, budget.scope_usd_per_day, budget.tokens, budget.calls)
        amounts = (spent.usd, spent.usd, spent.tokens, spent.calls)
        # Starting slowly would add waves, and each may take hours.
        rows = math.inf if self._has_waves else FIRST_ROWS_UNDER_A_BUDGET + 2 * self._ended
        for cap, amount in zip(caps, amounts, strict=True):
            if cap is not None and amount:
                rows = min(rows, self._ended * (cap - amount) / amount)
        return rows

    async def _wait(self) -> None:
        """Until a row ends. The limiter does not say when its line has grown short, so this also times out."""
        self._wake = asyncio.get_running_loop().create_future()
        await asyncio.wait([self._wake], timeout=POLL_SECONDS)

    async def _run_row(self, position: int, has_begun: bool, others: anyio.CancelScope) -> None:
        run, row = self._run, None
        try:
            run.raise_if_halted()
            row = Row(run, self._batch, position, is_async=self._is_async)
            await row.make(self._template, has_begun=has_begun)
            await run.flush()  # Nobody hears of a row before it is stored.
        except asyncio.CancelledError as error:
            self._stopped_by = self._stopped_by or error  # If it is the row's own, the task group swallows it.
            raise
        except Suspended as suspended:
            self._questions |= suspended.question_ids
        except BaseException as error:
            self._stopped_by = self._stopped_by or error
            run.halt(error)
            if not isinstance(error, CONTROL_ERRORS):
                others.cancel()
        finally:
            self._under_way -= 1
            if self._wake is not None:
                with suppress(asyncio.InvalidStateError):
                    self._wake.set_result(None)
        if row is None:
            return
        self._report(position, row)
        if isinstance(row.result.error, Exception):
            self._failure = self._failure or row.result.error
            if run.options.on_error == "raise":
                self._stopped_by = self._stopped_by or row.result.error
                await run.wind_down()
                others.cancel()

    def _report(self, position: int, row: Row) -> None:
        result = row.result
        if isinstance(self._batch.work, FlowFunction):
            result._read_value = partial(_itself, row.value)
        elif row.value is not None and self._batch.keeps_chats:
            result._read_value = self._spool.keep(row.value)
        self._batch.on_row(position, result, row.data)
        if result.status == "pending":
            return
        assert row.run.tally is not None
        self._ended += 1
        for _, usage in row.run.tally.calls:
            if not usage.cached:
                self._spent += Spend(usage.cost, usage.prompt_tokens + usage.completion_tokens, 1)
        self._progress.add(result, was_replayed=row.run.is_closed)


def _itself(value: Any) -> Any:
    return value
