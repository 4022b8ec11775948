"""One pass through a queue: for each entry, a chat of its own that ends in a result."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Container, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from .._chat.callbacks import call_user, override
from .._chat.changes import Pinned, unpacked
from .._chat.loop import converse
from .._chat.messages import note_carryover
from .._chat.state import check_state, drop_invalid_state
from .._concurrency.bridge import call, sparing_the_caller, while_waiting
from .._queue.entry import Entry
from .._queue.graph import MOST_CHATS
from .._queue.inputs import Inputs, Prerequisites
from .._queue.items import HasItems, item_id, listed, plan_of_items, with_items
from .._queue.options import OnError
from .._queue.plan import Plan
from .._queue.scheduler import BLOCKED, Scheduler, Skip, Suspended
from .._replay.errors import note_chat
from .._replay.journal import Journal, KeepRecorded, Lane
from .._state.context import Chat, ChatContext, current
from .._state.history import Memory, Outside, Predecessors, Source
from .._state.ownership import Lookup, SettingsView
from .._state.run import Run
from .._state.sessions import Session, TurnMemory
from .._state.user_values import summary_as_data
from .._values.errors import CONTROL_ERRORS, ChatTimeout, ConfigError
from .._values.events import AddedChat
from .._values.messages import copied
from .._values.records import ChatRecord
from .._values.results import ChatResult
from .._values.usage import Tally
from .continuing import refuse_another_runs_history, warning_of_overlap
from .past import Past
from .result import (
    record_cancellation,
    record_items,
    record_start,
    recorded_items,
    recorded_journal,
    settle,
    standing_failure,
    with_typed_output,
)

MOST_CHATS_AHEAD = 1024
"""Of the store. Chats with no model never wait for a commit, and their records would pile up in memory."""


def count_chats(run: Run, added: int) -> None:
    """Past the limit, this halts the run."""
    run.chat_count += added
    if run.chat_count > MOST_CHATS:
        run.halt(ConfigError(f"A run has at most {MOST_CHATS:,} chats. Split the work into several runs."))


class QueuePass:
    """Its `run_chat` is what a scheduler calls.

    With a `parent`, the queue starts from what that chat or flow has, and leaves its changes there. Its chats are
    then a part of the parent's record, unless each `is_recorded` as a chat of the run.
    """

    def __init__(
        self,
        run: Run,
        plan: Plan,
        *,
        is_async: bool,
        parent: ChatContext | None = None,
        past: Past | None = None,
        is_recorded: bool = False,
        on_error: OnError | None = None,
    ) -> None:
        self.past = past or Past(plan, will_merge=parent is not None)
        self.hands_out_items: Container[int] = ()
        """At these positions, a `for_each` raises `HasItems` and does not run them."""
        self._item_passes: dict[int, QueuePass] = {}
        self._planning_items = asyncio.Lock()
        self._run, self._plan, self._is_async, self._parent = run, plan, is_async, parent
        self._is_recorded, self._on_error = is_recorded or parent is None, on_error or run.options.on_error
        self._path, self._can_unwind = "", True
        self._ahead = 0
        self._is_parallel = plan.is_parallel or (parent is not None and parent.chat.is_parallel)
        self._session = None
        if parent is None and run.log is not None and run.options.session is not None:
            self._session = Session(run, run.log, plan.graph)
        if is_recorded and parent is not None and parent.chat.entry is not None:
            count_chats(run, len(plan.entries))  # A flow counts its chats as it asks for them.
            run.raise_if_halted()
        self._is_main = (
            parent is None
            or is_recorded
            or (plan.lone and parent.chat.is_wrapper and parent.lane.is_main and parent.lane.in_order)
        )
        if parent is not None and not is_recorded:
            openings = [(e.recipient.name, None if callable(e.message) else e.message) for e in plan.entries]
            self._path = parent.lane.branch("chats", openings)
            self._can_unwind = parent.can_unwind and parent.lane.in_order
            if not any(plan.graph.prerequisites):
                parent.chat.journal.runs_side_by_side(self._path)

    async def run_chat(self, index: int, skip: Skip, results: Mapping[int, ChatResult]) -> ChatResult:
        if self._parent is not None and not self._is_recorded:
            chat = self._new_chat(index, self._parent.chat.journal)
            return await self._attempt(chat, index, skip, results)
        self._ahead += 1
        if self._ahead > MOST_CHATS_AHEAD:
            await self._run.flush()
            self._ahead = 0
        entry = self._plan.entries[index]
        journal = await recorded_journal(self._run, entry.chat_id)
        if (failure := standing_failure(self._run, entry, journal)) is not None:
            return self._counted(failure)
        if self._session is not None:
            await self._session.load()
        if self._run.host and journal.earlier is not None and journal.has_ended:
            restored = await self._restore(index, ChatRecord(journal.earlier, journal.histories))
            if restored is not None:
                return self._counted(restored)
        chat = self._new_chat(index, journal)
        try:
            shares_history = not (entry.clear_history or self._is_private or self._parent)
            with warning_of_overlap(entry) if shares_history else nullcontext():
                result = await self._attempt(chat, index, skip, results)
        except KeepRecorded:
            assert journal.earlier is not None
            result = await self._with_stored_items(entry, journal.earlier)
        except (asyncio.CancelledError, *CONTROL_ERRORS) as error:
            record_cancellation(chat)
            if isinstance(error, CONTROL_ERRORS):
                self._run.halt(error)
            raise
        try:
            has_dependants = self._parent is not None or bool(self._plan.graph.dependants[index])
            settled = settle(chat, result, has_dependants=has_dependants)
        except CONTROL_ERRORS as error:
            self._run.halt(error)
            raise
        if entry.for_each is not None and settled is not result:
            return await self._with_stored_items(entry, settled)
        return settled

    def _counted(self, stored: ChatResult) -> ChatResult:
        """A chat that is not replayed still counts towards the cost of its flow or row."""
        tally = self._run.tally if self._parent is None else self._parent.tally
        if tally is not None:
            tally.add_cost(stored.cost, stored.unpriced_calls)
        return stored

    async def run_item(self, index: int, number: int, results: Mapping[int, ChatResult]) -> ChatResult:
        """On a worker: one item of an entry that has handed its items out."""
        async with self._planning_items:
            if index not in self._item_passes:
                self._item_passes[index] = await self._pass_of_items(index, results)
        return await self._item_passes[index].run_chat(number, None, {})

    async def _pass_of_items(self, index: int, results: Mapping[int, ChatResult]) -> QueuePass:
        if self._session is not None:
            await self._session.load()
        chat = self._new_chat(index, await recorded_journal(self._run, self._plan.entries[index].chat_id))
        with ChatContext(chat, Lane(is_main=True), chat.tally, self._is_async) as context:
            if index not in self.past.items:
                await self._reason_to_skip(index, None, results)  # A replay comes to its steps in their order.
                self.past.items[index] = await self._plan_items(chat, index, results)
            return QueuePass(self._run, self.past.items[index], is_async=True, parent=context, is_recorded=True)

    def hand_to_parent(self) -> None:
        """In the graph's order, and not that of ending, which would differ in a replay."""
        assert self._parent is not None
        self._parent.chat.memory.absorb(self.past.transcripts.merged(self._plan.graph.order))
        self._parent.chat.settings.apply(self.past.settings.in_order())

    async def take_up(self, index: int, record: ChatRecord) -> None:
        """Add a chat that ended in another process to the past. Its ancestors are there already."""
        if self._session is not None:
            await self._session.load()
        result = await self._restore(index, record)
        if result is None:
            assert self._run.log is not None
            chat_id = self._plan.entries[index].chat_id
            journal = Journal(chat_id, await self._run.log.recorded(chat_id), is_hosted=True)
            result = await self._attempt(self._new_chat(index, journal), index, None, self.past.results)
            if result.error is not None:
                raise result.error
        self.past.results[index] = result

    async def _restore(self, index: int, record: ChatRecord) -> ChatResult | None:
        """None if the chat left what only a replay can bring back."""
        entry, result = self._plan.entries[index], record.result
        is_unsaved = self._session is not None and not self._session.has_turn_of(entry.chat_id)
        is_unsaved |= self._parent is not None and isinstance(self._parent.chat.memory, TurnMemory)
        if (record.histories is None or is_unsaved) and result.status == "done":
            return None
        links, changes = unpacked(entry, record.histories or {})
        self.past.transcripts.add(index, links)
        self.past.settings.add(index, changes)
        return await self._with_stored_items(entry, with_typed_output(entry, result))

    async def _with_stored_items(self, entry: Entry, stored: ChatResult) -> ChatResult:
        if entry.for_each is None or stored.status != "done" or self._run.log is None:
            return stored
        one, log = replace(entry, for_each=None), self._run.log
        found = [(await log.recorded(item_id(entry.chat_id, n))).result for n in range(len(stored.output))]
        return with_items(stored, [with_typed_output(one, item) for item in found if item is not None])

    @property
    def _is_private(self) -> bool:
        return self._run.has_private_history

    def _new_chat(self, index: int, journal: Journal) -> Chat:
        run, entry, parent = self._run, self._plan.entries[index], self._parent
        if parent is None:
            behind: Source = run.beginning
            if not (entry.clear_history or self._is_private):
                behind = Outside(run_id=run.options.run_id)
            memory, settings = self._beginning(index, journal, behind)
            return Chat(run, entry, journal, memory, settings, Tally(run.tally), silent=entry.silent or run.is_silent)
        outer = parent.chat
        behind = outer.memory
        if self._is_recorded and journal.is_stored and outer.entry is None and not entry.clear_history:
            behind = Pinned(behind, run, journal)  # What a flow's other tasks have added by now depends on timing.
        memory = type(outer.memory)(Predecessors(self.past.transcripts, index, behind))
        settings = SettingsView(self.past.settings.seen_by(index, self._inherited_settings(outer)))
        depth = 0 if self._is_recorded else outer.depth + (not outer.is_wrapper)
        silent = entry.silent or outer.silent
        return Chat(run, entry, journal, memory, settings, Tally(parent.tally), outer, depth, silent)

    def _beginning(self, index: int, journal: Journal, behind: Source) -> tuple[Memory, SettingsView]:
        """What a task of the run's own plan starts from."""
        if journal.is_stored and not self._is_private:
            behind = Pinned(behind, self._run, journal)
        behind = Predecessors(self.past.transcripts, index, behind)
        memory = Memory(behind) if self._session is None else self._session.memory(index, journal, behind)
        return memory, SettingsView(self.past.settings.seen_by(index, self._run.settings_of))

    def _inherited_settings(self, outer: Chat) -> Lookup:
        return outer.settings.read

    def _close(self, chat: Chat, index: int, *, is_whole: bool) -> None:
        """Keep what the chat leaves for those that follow it."""
        chat.ended = True
        chat.prepared.clear()
        self._run.limiter.forget(chat)
        drop_invalid_state(chat)
        chat.changes = chat.settings.close()
        # A flow may go on after a chat that failed, and a replay does not run that chat again.
        is_kept = is_whole or self._parent is None or not self._is_recorded
        if index not in self.past.results:  # Otherwise another worker has taken the chat over, and ended it.
            self.past.transcripts.add(index, chat.memory.changes() if is_kept else {})
            self.past.settings.add(index, chat.changes if is_kept else [])
        if self._session is not None:
            self._session.save(index, chat, is_whole=is_whole)
        elif chat.parent is not None and isinstance(chat.parent.memory, TurnMemory):
            chat.parent.memory.take_turn_of(chat.memory)

    async def _attempt(self, chat: Chat, index: int, skip: Skip, results: Mapping[int, ChatResult]) -> ChatResult:
        entry, chat.is_parallel = self._plan.entries[index], self._is_parallel
        # The callback that has the caller's thread may be waiting for nested chats, which need a place.
        token = while_waiting.set(partial(self._run.limiter.waiting, chat))
        lane = Lane(self._path and f"{self._path}/{index}", is_main=self._is_main)
        is_whole = False
        items: dict[int, ChatResult] = {}
        try:
            with ChatContext(chat, lane, chat.tally, self._is_async, self._can_unwind):
                reason = await self._reason_to_skip(index, skip, results)
                if reason is None:
                    await self._begin(chat, index, results)
                    result = await self._carry_out(chat, index, results, items)
                    if self._is_recorded and self._run.host is not None:
                        result.summary = summary_as_data(result.summary)
                else:
                    result = ChatResult(status="skipped", stop_reason=reason)
                check_state(chat)
            is_whole = True
        except CONTROL_ERRORS:
            raise
        except Exception as error:
            if not self._plan.lone:
                note_chat(error, entry.chat_id, entry.sender.name, entry.recipient.name)
            link = chat.memory.own.get((entry.sender._home, entry.recipient))
            history = copied(link.messages) if link else []
            result = ChatResult(chat_history=history, status="failed", error=error, stop_reason="error")
        finally:
            while_waiting.reset(token)
            self._close(chat, index, is_whole=is_whole)
        result.chat_id, result.run_id = entry.chat_id, self._run.public_id
        result.cost, result.unpriced_calls = chat.tally.cost, chat.tally.unpriced_calls
        result.human_input, result.truncated = list(chat.tally.answers), chat.tally.truncated
        if entry.for_each is not None and result.status != "skipped":
            return with_items(result, [items[number] for number in sorted(items)])
        return result

    async def _begin(self, chat: Chat, index: int, results: Mapping[int, ChatResult]) -> None:
        entry = self._plan.entries[index]
        if not entry.clear_history:
            refuse_another_runs_history(chat, entry)
        await self._run.limiter.acquire(chat)
        if self._is_recorded:
            record_start(chat, entry)
        note_carryover(chat, (results[earlier] for earlier in self._plan.graph.sources(index)))

    def _carry_out(
        self, chat: Chat, index: int, results: Mapping[int, ChatResult], items: dict[int, ChatResult]
    ) -> Awaitable[ChatResult]:
        entry = self._plan.entries[index]
        if entry.for_each is not None:
            return self._for_each(chat, index, results, items)
        if entry.timeout is not None:
            return self._within_time(chat, entry, self._context(index, results))
        return self._converse(chat, entry, self._context(index, results))

    async def _for_each(
        self, chat: Chat, index: int, results: Mapping[int, ChatResult], items: dict[int, ChatResult]
    ) -> ChatResult:
        plan = await self._plan_items(chat, index, results)
        if plan.entries and index in self.hands_out_items:
            raise HasItems(len(plan.entries))
        await self._run_items(chat, plan, items)
        return ChatResult(stop_reason="items")

    async def _plan_items(self, chat: Chat, index: int, results: Mapping[int, ChatResult]) -> Plan:
        entry = self._plan.entries[index]
        given = entry.for_each
        values = listed(await call_user(given, self._prerequisites(index, results)) if callable(given) else given)
        if not self._is_recorded:
            return plan_of_items(self._plan, entry, self._context(index, results), values)
        values, known = recorded_items(chat, values)
        plan = plan_of_items(self._plan, entry, self._context(index, results), values)
        about: dict[str, Any] = {"sender": entry.sender.name, "recipient": entry.recipient.name, "item_of": chat.id}
        record_items(chat, values, known, [AddedChat(chat_id=key, prerequisites=[], **about) for key in plan.graph.ids])
        return plan

    async def _run_items(self, chat: Chat, plan: Plan, results: dict[int, ChatResult]) -> None:
        """Adds each item's result to `results`, and raises the error of the first that failed."""
        run = self._run
        chats = QueuePass(run, plan, is_async=self._is_async, parent=current(), is_recorded=self._is_recorded)

        async def run_item(number: int, skip: Skip, _: object) -> ChatResult:
            if number not in results:
                results[number] = await chats.run_chat(number, skip, {})
            return results[number]

        wind_down = run.wind_down if self._parent is None else None
        limit = run.options.chat_limit
        try:
            while True:
                scheduler = Scheduler(plan.graph, run_item, limit=limit, on_error=self._on_error, wind_down=wind_down)
                async with run.limiter.waiting(chat):
                    await scheduler.run()
                if not scheduler.waiting:
                    break
                # An item that asks a person unwinds, and the entry waits in its place.
                if not self._is_recorded:
                    raise Suspended(scheduler.open_questions)
                await chat.wait_for_answer(*scheduler.open_questions)
                run.is_new = False
        finally:
            chats.hand_to_parent()
        for number in sorted(results):
            if (error := results[number].error) is not None:
                raise error

    def _prerequisites(self, index: int, results: Mapping[int, ChatResult]) -> Prerequisites:
        graph = self._plan.graph
        return Prerequisites((graph.ids[earlier], results[earlier]) for earlier in graph.sources(index))

    async def _reason_to_skip(self, index: int, skip: Skip, results: Mapping[int, ChatResult]) -> str | None:
        if skip is not None:
            return BLOCKED if skip == "blocked" else "prerequisites_skipped"
        when = self._plan.entries[index].when
        if when is None:
            return None
        verdict = await call(when, self._prerequisites(index, results))
        return None if verdict else "when"

    def _context(self, index: int, results: Mapping[int, ChatResult]) -> dict[str, Any]:
        context = dict(self._plan.entries[index].context)
        if self._plan.lone:
            del context["sender"]
        else:
            if callable(self._plan.entries[index].message):
                context.setdefault("results", self._prerequisites(index, results))
            context["carryover"] = self._plan.carryover(index, results)
        if (inputs := self._plan.inputs or self._run.options.inputs) is not None:
            context.setdefault("inputs", Inputs(copied(dict(inputs))))
        return context

    async def _within_time(self, chat: Chat, entry: Entry, context: dict[str, Any]) -> ChatResult:
        with anyio.move_on_after(entry.timeout), sparing_the_caller():
            return await self._converse(chat, entry, context)
        raise ChatTimeout(f"Chat {entry.chat_id!r} ran past its timeout of {entry.timeout:g} s.")

    def _converse(self, chat: Chat, entry: Entry, context: dict[str, Any]) -> Awaitable[ChatResult]:
        method = None if self._plan.lone else override(entry.sender, "initiate_chat")
        return converse(entry, context) if method is None else _through_override(method, chat, entry, context)


async def _through_override(
    initiate_chat: Callable[..., Any], chat: Chat, entry: Entry, context: dict[str, Any]
) -> ChatResult:
    chat.is_wrapper = True
    keywords = {key: value for key, value in context.items() if key not in ("sender", "timeout", "when", "inputs")}
    result: ChatResult = await call_user(initiate_chat, **entry.arguments(), **keywords)
    return replace(result)
