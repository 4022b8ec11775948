"""One row of a batch, from its record to its result. It depends on no other row, so any process could run it."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from .._concurrency import bridge
from .._executors.workspaces import own_subfolder
from .._queue.batch import Batch
from .._queue.entry import filled
from .._queue.flow import FlowFunction
from .._queue.graph import Graph
from .._queue.inputs import Inputs
from .._queue.plan import Plan, check_models, make_plan
from .._queue.scheduler import Scheduler, Skip, Suspended
from .._replay.errors import described
from .._state.history import Private
from .._state.run import Run
from .._state.user_values import fingerprint
from .._values.errors import CONTROL_ERRORS, AgentflowError, ConfigError
from .._values.events import AddedChat
from .._values.messages import copied
from .._values.records import FLOW_ID, ChatRecord
from .._values.results import ChatId, ChatResult
from .._values.rows import ROW, RowResult, row_id, row_prefix
from .._values.secrets import scrub_error
from .._values.usage import Tally
from .chat_task import QueuePass
from .flow import FlowPass
from .result import change_graph


class RowRun(Run):
    """The run as one row sees it. The log, the budget and the limiter are shared, and the inputs are its own."""

    def __init__(self, whole: Run, prefix: str, inputs: dict[str, Any]) -> None:
        vars(self).update(vars(whole))
        self._whole = whole
        self.chat_prefix, self.tally = prefix, Tally()
        self.options = replace(whole.options, inputs=inputs)
        self.inputs_fingerprint = None if whole.log is None else fingerprint(inputs)
        self.has_private_history = self._keeps_to_itself = self.is_silent = True
        self.beginning = Private({})
        self.room = None  # A row that asks a person unwinds.
        self._tools_in_flight, self._wound_down = [], asyncio.Event()
        # Observers know a run by its object, and the order of its events is kept in one place.
        vars(self).update({name: getattr(whole, name) for name in _OF_THE_WHOLE})

    @contextmanager
    def tool_in_flight(self) -> Iterator[None]:
        with self._whole.tool_in_flight(), super().tool_in_flight():
            yield


_OF_THE_WHOLE = ("post", "observe", "announce", "halt", "raise_if_halted")


def plan_of_queue(queue: Any) -> Plan:
    plan = make_plan(queue, is_async=True)
    if len(set(map(str, plan.graph.ids))) < len(plan.entries):
        raise ConfigError("Two chat ids read the same, and so would their columns in a batch.")
    return plan


class Row:
    def __init__(self, whole: Run, batch: Batch, position: int, *, is_async: bool) -> None:
        self.result = RowResult(batch.rows[position])
        self.value: Any = None
        self.data: Any = None
        """The value as it is stored."""
        self._batch, self._position, self._is_async = batch, position, is_async
        self._key = batch.keys[position]
        self._inputs = batch.inputs_of(self.result.inputs)
        self.run = RowRun(whole, row_prefix(self._key), copied(self._inputs))
        self._earlier: ChatResult | None = None
        self._chats: list[ChatId] = []

    async def make(self, template: Plan | None, *, has_begun: bool) -> None:
        """Run or replay the row. Raises only what stops the whole run. `template` is a plain queue's plan."""
        run, result, work = self.run, self.result, self._batch.work
        run.is_new = not has_begun
        if has_begun:
            await self._take_up()
        began = time.monotonic()
        try:
            with own_subfolder(run.chat_prefix):
                if isinstance(work, FlowFunction):
                    await self._run_flow(work)
                else:
                    await self._run_queue(template)
        except CONTROL_ERRORS:
            raise
        except Exception as error:
            scrub_error(error)
            result.error = error
        finally:
            run.ended = True
            assert run.tally is not None
            result.cost, result.unpriced_calls = run.tally.cost, run.tally.unpriced_calls
        result.status, result.seconds = "done", time.monotonic() - began
        if result.error is not None:
            result.status = "failed"
            traceback.clear_frames(result.error.__traceback__)  # They would keep the row's chats in memory.
        if self._earlier is not None and run.is_closed:
            result.seconds = self._earlier.output["seconds"]
        self._record()

    async def _take_up(self) -> None:
        run = self.run
        assert run.log is not None
        self._earlier = earlier = (await run.log.recorded(row_id(self._key))).result
        assert earlier is not None
        self._chats = earlier.output["chats"]
        if earlier.status == "done":
            run.is_closed = run.options.on_change != "rerun"
        elif earlier.status == "failed" and earlier.output["fingerprint"] != run.inputs_fingerprint:
            run.options = replace(run.options, on_change="rerun")  # Somebody has mended the row.

    async def _run_flow(self, flow: FlowFunction) -> None:
        run = self.run
        if run.is_new:
            self._record()
        plan = Plan([], Graph("flow", [run.chat_prefix + FLOW_ID], [()]), flow=flow)
        # Plain functions would otherwise take turns on the caller's thread, or wait for a free thread and miss a wave.
        with nullcontext() if bridge.is_async(flow.function) else bridge.on_threads_of_their_own():
            ended = await FlowPass(run, plan, is_async=self._is_async).run_chat(0, None, {})
        self.value = self.data = ended.output

    async def _run_queue(self, template: Plan | None) -> None:
        plan = await self._plan(template)
        chats = _RowQueue(self.run, plan, is_async=self._is_async)
        self._grow_graph(plan)
        options = self.run.options
        scheduler = Scheduler(
            plan.graph,
            chats.run_chat,
            limit=options.chat_limit,
            on_error=options.on_error,
            wind_down=self.run.wind_down,
        )
        try:
            await scheduler.run()
        finally:
            self.value = plan.by_id(scheduler.results)
            self.data = {chat_id: _answer(ended) for chat_id, ended in self.value.items() if ended.status == "done"}
        if scheduler.waiting:
            raise Suspended(scheduler.open_questions)
        self.result.error = next((ended.error for ended in self.value.values() if ended.error is not None), None)

    async def _plan(self, template: Plan | None) -> Plan:
        work, plan = self._batch.work, template
        if plan is None:
            assert callable(work)
            self.run._settings = {}  # The whole run would keep the agents that the function makes for each row.
            plan = plan_of_queue(await bridge.call(work, Inputs(copied(self._inputs))))
            check_models(plan)
        entries = []
        for entry in plan.entries:
            message = copied(entry.message)
            if template is not None and isinstance(message, str) and entry.for_each is None:
                message = filled(message, self._inputs)
            entries.append(replace(entry, chat_id=f"{self.run.chat_prefix}{entry.chat_id}", message=message))
        return Plan(entries, plan.graph, inputs=None if template is None else self._inputs)

    def _grow_graph(self, plan: Plan) -> None:
        ids = [entry.chat_id for entry in plan.entries]
        known, self._chats = set(self._chats), ids
        if not self.run.has_listeners or (known == set(ids) and not self.run.is_new):
            return
        added = [
            AddedChat(
                chat_id=entry.chat_id,
                prerequisites=[ids[earlier] for earlier in needed],
                sender=entry.sender.name,
                recipient=entry.recipient.name,
            )
            for entry, needed in zip(plan.entries, plan.graph.prerequisites, strict=True)
            if entry.chat_id not in known
        ]
        self.run.is_closed = False
        change_graph(self.run, added=added, removed=sorted(known.difference(ids), key=str))
        self._record()

    def _record(self) -> None:
        run, result = self.run, self.result
        if run.log is None:
            return
        about = {
            "key": self._key,
            "position": self._position,
            "inputs": dict(result.inputs),
            "fingerprint": run.inputs_fingerprint,
            "value": self.data,
            "seconds": round(result.seconds, 3),
            "chats": self._chats,
        }
        status: Any = result.status
        record = ChatResult(row_id(self._key), status=status, stop_reason=ROW, output=about, cost=result.cost)
        record.unpriced_calls = result.unpriced_calls
        if result.error is not None:
            record.error = AgentflowError(described(result.error))
        run.post(ChatRecord(record))


def _answer(result: ChatResult) -> Any:
    if result.items:
        return [_answer(item) for item in result.items]
    return result.summary if result.output is None else result.output


class _RowQueue(QueuePass):
    """Its results have the queue's own ids, and its records have those of the run."""

    def __init__(self, run: Run, plan: Plan, *, is_async: bool) -> None:
        super().__init__(run, plan, is_async=is_async)
        self._is_parallel = True

    async def run_chat(self, index: int, skip: Skip, results: Mapping[int, ChatResult]) -> ChatResult:
        return replace(await super().run_chat(index, skip, results), chat_id=self._plan.graph.ids[index])
