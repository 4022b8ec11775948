"""A flow's function as the work of a run, and the chats that it starts as chats of that run."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio
from pydantic_core import to_jsonable_python

from .._chat.callbacks import call_user
from .._chat.state import check_state
from .._concurrency.bridge import call
from .._queue.entry import Entry
from .._queue.options import OnError, Options
from .._queue.plan import Plan, check_models
from .._queue.scheduler import Scheduler, Skip, Suspended
from .._replay.errors import replayed
from .._replay.journal import Journal, Lane, digest
from .._state.context import Chat, ChatContext, current
from .._state.flow_calls import Call
from .._state.flow_record import FlowRecord, running_flow
from .._state.history import Home, Memory
from .._state.lines import Line, begin_lines, own_line
from .._state.ownership import Lookup
from .._state.questions import WaitingRoom
from .._state.run import Run
from .._state.sessions import TurnMemory
from .._state.settings import Settings
from .._state.threads import watch_threads
from .._state.user_values import fingerprint, note, noted
from .._values.errors import CONTROL_ERRORS, AgentflowError, ConfigError, RunChanged
from .._values.events import AddedChat, GraphChanged
from .._values.messages import is_data
from .._values.records import ChatRecord, Forget, RecordedChat
from .._values.results import ChatId, ChatResult
from .._values.usage import Tally
from .chat_task import QueuePass, count_chats

LONGEST_QUOTE = 300
"""Of a request, in characters, as `RunChanged` shows it."""


class FlowPass(QueuePass):
    """The plan has one task, which is the function. It has a journal and a result, but is not listed as a chat."""

    async def run_chat(self, index: int, skip: Skip, results: Mapping[int, ChatResult]) -> ChatResult:
        run, flow_id = self._run, self._plan.graph.ids[index]
        recorded = RecordedChat() if run.log is None or run.is_new else await run.log.recorded(flow_id)
        stored, recorded.result = recorded.result, None
        flow, is_hosted = self._plan.flow, run.host is not None
        assert flow is not None
        journal = Journal(flow_id, recorded if run.log else None, run.options.on_change, is_hosted=is_hosted)
        if self._session is not None:
            await self._session.load()
        memory, settings = self._beginning(index, journal, run.beginning)
        chat = Chat(run, None, journal, memory, settings, Tally(run.tally), silent=run.is_silent, is_parallel=True)
        chat.silent |= flow.is_silent
        run.is_guarded = True  # A call on a thread that has lost the flow's context would not be recorded.
        watch_threads()
        is_whole = False
        try:
            with ChatContext(chat, Lane(), chat.tally, False) as context:
                record = FlowRecord(context, recorded, flow.wording if is_hosted else None)
                value = await self._call_function(record)
            check_state(chat)
            run.raise_if_halted()
            record.finish()
            result = ChatResult(flow_id, output=value, cost=chat.tally.cost, run_id=run.public_id)
            if run.is_closed and stored is not None:
                # A batch stores each row's value anew.
                if not run.chat_prefix and not _is_as_stored(journal, value, stored.output):
                    _refuse_another_value(run, journal)
                    result = replace(result, output=flow.typed_value(stored.output))
            elif run.log is not None:
                data = _as_json(value)
                if run.resumed_spec is not None:
                    await run.flush()
                    await run.log.begin(run.resumed_spec)
                if run.host is None and not run.chat_prefix:
                    run.post(note(journal, "origin of the value", [run.inputs_fingerprint, _fingerprint_of(value)]))
                unreached = Forget(flow_id, [effect.key for effect in journal.unreached()])
                run.post(*journal.failures.chat_done(), unreached, ChatRecord(replace(result, output=data)))
            is_whole = True
            return result
        finally:
            self._close(chat, index, is_whole=is_whole)

    async def _call_function(self, record: FlowRecord) -> Any:
        run, flow = self._run, self._plan.flow
        assert flow is not None
        value: Any = None
        error: BaseException | None = None

        async def in_own_task(watchers: anyio.CancelScope) -> None:
            """Before Python 3.13, an `asyncio.TaskGroup` that fails leaves its task marked as being cancelled."""
            nonlocal value, error
            running_flow.set(record)
            try:
                begin_lines(record.order.living if record.order.ahead else None)
                with record.scope:
                    # A new run has posted nothing that the function could act on, so it need not wait for a commit.
                    start = call if run.is_new and run.host is not None else call_user
                    value = await start(flow.function, **flow.arguments(run.options.inputs))
            except BaseException as raised:  # The task group would wrap it in an exception group.
                error = raised
            await record.close(error)
            watchers.cancel()

        async with anyio.create_task_group() as group:
            if record.order.ahead:
                group.start_soon(record.watch)
            if run.host is not None and run.log is not None:
                run.room = WaitingRoom(run.log, record, lambda: run.stays_in_memory or run.has_tools_in_flight)
                group.start_soon(_watch, run, run.room)
            group.start_soon(in_own_task, group.cancel_scope)
        if isinstance(error, asyncio.CancelledError):
            await anyio.lowlevel.checkpoint_if_cancelled()
        run.raise_if_halted()  # The function may have caught it, or a task group wrapped it.
        if record.questions:
            raise Suspended(record.questions)
        if isinstance(error, asyncio.CancelledError):
            raise AgentflowError(
                "The flow's function raised CancelledError, although nothing cancelled its run. "
                "It may have awaited a task that was cancelled."
            ) from error
        if error is not None:
            raise error
        return value


async def _watch(run: Run, room: WaitingRoom) -> None:
    try:
        await room.watch()
    except CONTROL_ERRORS as error:
        run.halt(error)
        room.send_away()


def _fingerprint_of(value: Any) -> str | None:
    """The JSON of a set has another order in each process, and this does not."""
    return None if is_data(value) else fingerprint(value)


def _is_as_stored(journal: Journal, value: Any, stored: Any) -> bool:
    from .._store.codec import dumps, loads

    if digest(loads(dumps(_as_json(value)))) == digest(stored):
        return True
    _, made = noted(journal, "origin of the value") or (None, None)
    return made is not None and made == _fingerprint_of(value)


def _refuse_another_value(run: Run, journal: Journal) -> None:
    """Inputs or code can change a done flow's value without changing any request, and its store keeps the old one."""
    inputs, _ = noted(journal, "origin of the value") or (run.inputs_fingerprint, None)
    has_same_inputs = inputs == run.inputs_fingerprint
    if run.options.on_change == "keep" or (journal.has_lost_history and has_same_inputs):
        return
    cause = "its function now gives" if has_same_inputs else "these inputs give"
    raise RunChanged(
        f"Run {run.id!r} is done, and {cause} another value than the stored one. Use another run id, or pass "
        "on_change='rerun' to replace it, or on_change='keep' to get it. "
        "Wrap the function's clock, random numbers or reads in agentflow.step.",
        field="value" if has_same_inputs else "inputs",
    )


def _as_json(value: Any) -> Any:
    try:
        return to_jsonable_python(value, by_alias=True, fallback=_refuse)
    except (ValueError, TypeError):
        raise ConfigError(
            "A stored flow must return JSON data, a pydantic model or a dataclass of such data, "
            f"and this {type(value).__name__} is not."
        ) from None


def _refuse(value: Any) -> str:
    if isinstance(value, BaseException):  # A failed chat's result holds one.
        return f"{type(value).__name__}"
    raise TypeError


async def run_in_flow(record: FlowRecord, plan: Plan, options: Options, *, is_async: bool) -> dict[ChatId, ChatResult]:
    """A chat or a queue that the flow's own code has started."""
    if plan.lone:
        result = await run_alone(record, plan, is_async)
        return {plan.entries[0].chat_id: result}
    context = current()
    settings = _admit(record, plan)
    asked = await _asked(record, plan)
    entries = [replace(entry, chat_id=call.id) for entry, (call, _) in zip(plan.entries, asked, strict=True)]
    chats = _FlowChats(replace(plan, entries=entries), settings, context, is_async, options.on_error)

    async def run_chat(index: int, skip: Skip, results: Mapping[int, ChatResult]) -> ChatResult:
        call, line = asked[index]
        result = await record.make(call, line, partial(chats.outcome, call, index, skip, results))
        return replace(result, chat_id=plan.graph.ids[index])

    # A chat that waits for a person keeps its slot here, so under a host only the run's limiter holds chats back.
    run = context.chat.run
    limit = options.max_concurrency or (len(asked) if run.host else run.options.chat_limit)
    scheduler = Scheduler(plan.graph, run_chat, limit=limit, on_error=options.on_error)
    try:
        await scheduler.run()
    except Exception as error:
        plan.attach_results(error, scheduler.results)
        raise
    finally:
        own_line()[0].started = 0  # The chats' own tasks do not count, since a replay may start fewer.
        chats.hand_to_parent()
    return plan.by_id(scheduler.results)


async def run_alone(record: FlowRecord, plan: Plan, is_async: bool) -> ChatResult:
    [entry], settings = plan.entries, _admit(record, plan)
    call, line = await record.ask(_wanted(record, entry, digest(_request(entry))), partial(_added, record, entry, []))
    entry.chat_id = call.id
    chat = _LoneChat(call, plan, settings, is_async)
    try:
        result = await record.make(call, line, chat)
    finally:
        if chat.begun is not None:
            chat.begun.hand_to_parent()
    if result.error is not None:
        raise result.error
    return result


@dataclass(slots=True)
class _LoneChat:
    """Thousands may wait for a place, so each holds little until it is called."""

    call: Call
    plan: Plan
    settings: dict[Home, Settings]
    is_async: bool
    begun: _FlowChats | None = None

    def __call__(self) -> Awaitable[ChatResult]:
        self.begun = _FlowChats(self.plan, self.settings, current(), self.is_async, "raise")
        return self.begun.outcome(self.call, 0, None, {})


def _admit(record: FlowRecord, plan: Plan) -> dict[Home, Settings]:
    """Check the chats, and give their agents' settings. The flow's other tasks may change those before they start."""
    view, first = record.context.chat.settings, plan.entries[0] if plan.lone else None
    pair = first and (first.sender._home, first.recipient._home)
    found = record.checked.get(pair)
    if found is None or any(map(view.owns, found)):
        check_models(plan)
        found = {agent._home: view.read(agent._home) for _, agent in plan.agents()}
        if any(map(view.owns, found)):
            found = {home: seen.copy() if view.owns(home) else seen for home, seen in found.items()}
        elif pair is not None:
            record.checked[pair] = found
    count_chats(record.context.chat.run, len(plan.entries))
    return found


async def _asked(record: FlowRecord, plan: Plan) -> list[tuple[Call, Line]]:
    requests = [_request(entry) for entry in plan.entries]
    whole = digest(requests)
    asked: dict[int, tuple[Call, Line]] = {}
    first: Call | None = None
    for index in plan.graph.order:
        entry = plan.entries[index]
        earlier = [asked[needed][0].id for needed in plan.graph.prerequisites[index]]
        # An entry's carryover is not known yet, so the rest of its queue stands for that.
        wanted = _wanted(record, entry, digest([requests[index], whole] if earlier else requests[index]))
        asked[index] = await record.ask(wanted, partial(_added, record, entry, earlier, beside=first))
        first = first or wanted
    return [asked[index] for index in range(len(asked))]


def _request(entry: Entry) -> list[Any]:
    message = None if callable(entry.message) else entry.message
    schema = entry.output_type and entry.output_type.schema
    agents = [entry.sender.name, entry.recipient.name]
    return [entry.context.get("chat_id"), *agents, message, entry.context.get("carryover"), schema]


def _wanted(record: FlowRecord, entry: Entry, request: str) -> Call:
    recipient = entry.recipient.name
    name: ChatId = f"{recipient}-{request[:8]}"
    who = f"{entry.sender.name} to {recipient}"
    if entry.has_own_id:
        name, who = entry.chat_id, f"chat {entry.chat_id!r}, {who}"
    if prefix := record.context.chat.run.chat_prefix:
        name = f"{prefix}{name}"
    shape = who
    if entry.output_type is not None:
        shape += digest(sorted(entry.output_type.schema.get("properties", ())))
    message = "a message from a function" if callable(entry.message) else repr(entry.message)
    if len(message) > LONGEST_QUOTE:
        message = f"{message[: LONGEST_QUOTE // 2]} ... {message[-LONGEST_QUOTE // 2 :]}"
    return Call(name, request, f"{who}: {message}", is_chat=True, shape=shape)


def _added(
    record: FlowRecord, entry: Entry, earlier: list[ChatId], call: Call, beside: Call | None = None
) -> GraphChanged:
    after = earlier or record.outline.chats_before(call, beside)
    chat = AddedChat(chat_id=call.id, prerequisites=after, sender=entry.sender.name, recipient=entry.recipient.name)
    return GraphChanged(added=[chat], removed=[])


class _FlowChats(QueuePass):
    def __init__(
        self, plan: Plan, settings: dict[Home, Settings], context: ChatContext, is_async: bool, on_error: OnError
    ) -> None:
        super().__init__(context.chat.run, plan, is_async=is_async, parent=context, is_recorded=True, on_error=on_error)
        self._settings = settings
        self._turn: Memory | None = None
        """That of a lone chat in a session, once it has ended."""

    def hand_to_parent(self) -> None:
        """A session keeps the turns of chats that ran side by side, so the flow's next chat sees them all too."""
        if self._turn is not None and self._parent is not None:
            self._turn.appended_to(self._parent.chat.memory)
        super().hand_to_parent()

    def _close(self, chat: Chat, index: int, *, is_whole: bool) -> None:
        super()._close(chat, index, is_whole=is_whole)
        if is_whole and self._plan.lone and isinstance(chat.memory, TurnMemory):
            self._turn = chat.memory

    async def outcome(self, call: Call, index: int, skip: Skip, results: Mapping[int, ChatResult]) -> ChatResult:
        if call.error is None or self._run.log is None:
            return await self.run_chat(index, skip, results)
        earlier = (await self._run.log.recorded(call.id)).result or ChatResult(call.id, status="failed")
        return self._counted(replace(earlier, error=replayed(call.error)))

    def _inherited_settings(self, outer: Chat) -> Lookup:
        return lambda home: self._settings.get(home) or outer.settings.read(home)
