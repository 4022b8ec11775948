"""One attempt at a flow's function: each call that it makes is replayed from the record, or else made and recorded."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import anyio

from .._concurrency.bridge import handled_error, on_each_call, stopped_loops, while_waiting
from .._queue.options import MOST_CHATS_BY_DEFAULT
from .._queue.scheduler import Suspended
from .._replay.errors import causes_of, recorded, replayed
from .._replay.journal import digest
from .._values.errors import CONTROL_ERRORS, RunChanged
from .._values.events import GraphChanged
from .._values.records import RecordedChat, Withdraw
from .._values.results import ChatId, ChatResult
from . import flow_order
from .context import ChatContext, current, enclosing_run, here
from .flow_calls import Call, CallLog, Outline
from .flow_matching import Edits, Unasked, given_to
from .flow_order import ASKED, ENDED, Order, Spacer
from .history import Home
from .limiter import Limiter
from .lines import Line, own_line
from .settings import Settings

T = TypeVar("T")

IDLE_SECONDS = 0.05
"""A flow whose calls all wait for people unwinds after this long. It is replayed when one of them answers."""
FINISHING_SECONDS = 60.0
"""The longest that a halted flow waits to hear of it. A step in flight may need a lock that the waiting task holds."""
UNWINDING_SECONDS = 5.0
"""The time that a halted flow then has to end by itself."""


class FlowRecord:
    """It works across threads, since a flow's code may make calls on threads and loops of its own."""

    def __init__(self, context: ChatContext, record: RecordedChat, wording: str | None) -> None:
        self.context, self._run, self._journal = context, context.chat.run, context.chat.journal
        self.scope = anyio.CancelScope()
        """It spans the flow's function."""
        self.questions: set[str] = set()
        """Those that the flow has stopped to wait for."""
        self.stirred = asyncio.Event()
        self.checked: dict[Any, dict[Home, Settings]] = {}
        """For two agents that have had a chat, the settings that it began with, if the flow had changed none."""
        self._lock = threading.RLock()
        self._log = CallLog(self._run, self._journal.chat_id, record.effects)
        self._unasked = Unasked(self._log.calls.values())
        self.order = Order(self._unasked, self._lock)
        self._wording = wording
        older = [call for call in self._unasked.required.values() if call.wording not in (None, wording)]
        self._edits = Edits(older if wording and self._run.options.on_change == "raise" else ())
        self._gate = Limiter(max(self._run.options.chat_limit, MOST_CHATS_BY_DEFAULT))
        """Chats wait here before they are built, so that a wide `gather` holds little."""
        self._spacer = Spacer(is_needed=self._journal.is_stored)
        self._at_work: dict[anyio.CancelScope, asyncio.AbstractEventLoop] = {}
        self._open = self._busy = 0
        self._failures: list[tuple[Call, BaseException]] = []
        self._clean_ups: list[tuple[Call, BaseException]] = []
        """The latest calls, if the flow made them as it handled an error."""
        self._cancelled: list[tuple[Call, float]] = []
        self._has_tried_anything = self._has_ended = self._has_new_answers = self._is_unwinding = False
        self._uses: Counter[ChatId] = Counter()
        self.outline = Outline(self._log.calls)
        self._began = self._stirred_at = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._stopped_outside = stopped_loops.get()

    async def ask(self, wanted: Call, announce: Callable[[Call], GraphChanged] | None = None) -> tuple[Call, Line]:
        """The recorded call that this one repeats, or else a new one, which commits with what `announce` gives."""
        try:
            self._raise_if_over()
        except Exception:
            # A flow that catches every error and asks again would never end, so it is cancelled.
            if not self._at_work:
                self._loop.call_soon_threadsafe(self.scope.cancel)
            await self._let_other_calls_finish()
            await asyncio.sleep(0)
            raise
        line, wanted.made_by = own_line()
        position, roles, wanted.wording = line.position, self._unasked.roles, self._wording
        try:
            while True:
                with self._lock:
                    wanted.position = roles.as_recorded(position)
                    call = self._recorded_as(wanted) if self._unasked.calls or self._edits.taken else None
                    if call is not None and call.position != wanted.position and wanted.made_by == "task":
                        roles.note(position, call.position)
                    if call is None and not self._can_wait:
                        call = self._add(wanted, announce)
                    if call is not None:
                        line.position, self._stirred_at = (call.id,), time.monotonic()
                        if (handled := handled_error()) is None:
                            self._clean_ups.clear()
                        else:
                            self._clean_ups.append((call, handled))
                        return call, line
                    woken = self.order.wait(wanted, line)
                await woken
                self._raise_if_over()
        except CONTROL_ERRORS:
            await self._let_other_calls_finish()
            raise

    async def make(self, call: Call, line: Line, work: Callable[[], Awaitable[T]]) -> T:
        """Do or replay the work of a call that was asked, in its turn."""
        self._open += 1
        try:
            while self._can_wait and (woken := self._turn_of(call, line)):
                await woken
            if call.is_chat and self._run.host is None:  # Under a host, chats that wait for people would fill it.
                await self._gate.acquire(call)
            self._raise_if_over()
            with anyio.CancelScope() as scope:
                with self._lock:
                    self._at_work[scope] = asyncio.get_running_loop()
                    self._busy += 1
                try:
                    return await self._outcome(call, work)
                except Suspended as suspended:
                    if not self.questions:
                        with self._lock:
                            self._note_cancelled()
                    # The flow's code never sees this, as `gather(return_exceptions=True)` would take it for a value.
                    self.questions |= suspended.question_ids
                    self._loop.call_soon_threadsafe(self.scope.cancel)
                finally:
                    with self._lock:
                        del self._at_work[scope]
                        self._busy -= 1
            raise asyncio.CancelledError
        except CONTROL_ERRORS:
            await self._let_other_calls_finish()
            raise
        except asyncio.CancelledError:
            with self._lock:
                self.order.passed(call, ENDED)
                if call.ended is None:
                    self._cancelled.append((call, round(time.monotonic() - self._began, 2) or 0.01))
            raise
        finally:
            self._gate.release(call)
            self._open -= 1
            self._stirred_at = time.monotonic()
            line.started = 0  # The call's own tasks do not count, since a replay starts fewer.

    async def in_own_lane(
        self, text: str, request: object, work: Callable[[], Awaitable[T]], step: Callable[[], Any] | None = None
    ) -> T:
        """For a step or a bare call, whose effects are in the flow's own journal."""
        key = digest([text, request])
        wanted = Call(f"({key})", key, text, is_chat=False, shape=text)
        if step is not None and self._journal.is_stored:
            wanted.given = given_to(step)
        call, line = await self.ask(wanted)

        async def as_a_step() -> T:
            with current().branched(f"/{call.id}"):
                return await work()

        async def as_a_chat() -> T:
            """It counts towards `max_concurrency`, where a place belongs to a chat, so it gets a copy of the flow's."""
            context, limiter = current().branched(f"/{call.id}"), self._run.limiter
            context.chat = chat = replace(context.chat)
            token = while_waiting.set(partial(limiter.waiting, chat))
            try:
                await limiter.acquire(chat)
                with context:
                    return await work()
            finally:
                while_waiting.reset(token)
                limiter.forget(chat)
                chat.parent, chat.ended = self.context.chat, True

        return await self.make(call, line, as_a_chat if step is None else as_a_step)

    async def watch(self) -> None:
        await self.order.watch(lambda: self._busy > 0)

    async def close(self, error: BaseException | None) -> None:
        """The function has ended, so the calls of tasks that it left behind end too."""
        with self._lock:
            self._has_ended = True
            self.order.give_up()
            self.order.living.clear()
        with anyio.CancelScope(shield=True):
            # Calls in flight are paid for, so a halted run lets them finish. Those that wait unwind by themselves.
            if self._at_work and not self.questions and not isinstance(error, CONTROL_ERRORS):
                if not isinstance(error, asyncio.CancelledError):
                    await self._run.wind_down()
                for scope, loop in list(self._at_work.items()):
                    loop.call_soon_threadsafe(scope.cancel)
            while self._at_work:
                await anyio.sleep(0.005)
        if isinstance(error, Exception) and not isinstance(error, CONTROL_ERRORS):
            self._try_again_after(error)
        if error is not None and not self.questions:
            self._set_clean_ups_aside(error)
        # An attempt that never got through the record may yet be refused, and must then leave it as it was.
        if self._has_tried_anything or not (self._unasked.required or isinstance(error, RunChanged)):
            self._log.save()

    def finish(self) -> None:
        """For a flow that has returned. The recorded calls that it did not make are dropped."""
        if self._unasked.required and self._run.options.on_change == "raise":
            raise self._changed(next(iter(self._unasked.required.values())), None)
        if self._run.is_closed:
            return
        self._note_cancelled()
        for call in self._unasked.calls.values():
            self._log.drop(call)
        chats = [call.id for call in self._unasked.calls.values() if call.is_chat]
        self._log.save(*([GraphChanged(added=[], removed=chats)] if chats else []))

    # A `WaitingRoom` asks these of whatever runs the chats.

    @property
    def is_idle(self) -> bool:
        return not self._busy and time.monotonic() - self._stirred_at > IDLE_SECONDS

    def lend_slot(self) -> None:
        self._busy -= 1

    async def take_slot_back(self, *, waits: bool) -> None:
        self._busy += 1

    @property
    def _can_wait(self) -> bool:
        """For the rest of the replay. A sync call in async code cannot, since it stops the tasks that are due."""
        return bool(self.order.ahead) and stopped_loops.get() == self._stopped_outside

    async def _let_other_calls_finish(self) -> None:
        """A task group answers an error by cancelling them, which loses paid replies and leaves steps in doubt."""
        stopped, pause = stopped_loops.get(), 0.005
        with anyio.move_on_after(FINISHING_SECONDS):
            while self._has_calls_at_work(stopped):
                await anyio.sleep(pause)
                pause = min(2 * pause, 0.2)
        if not (self._is_unwinding or self._has_ended):
            self._is_unwinding = True
            self._loop.call_soon_threadsafe(self._loop.call_later, UNWINDING_SECONDS, self._cancel_function)

    def _cancel_function(self) -> None:
        """The error may have ended only its workers, for which it would wait for ever in a queue's `join`."""
        if self._at_work:
            self._loop.call_later(UNWINDING_SECONDS, self._cancel_function)
        else:
            self.scope.cancel()

    def _has_calls_at_work(self, stopped: tuple[asyncio.AbstractEventLoop, ...]) -> bool:
        with self._lock:
            return any(loop not in stopped for loop in self._at_work.values())

    def _turn_of(self, call: Call, line: Line) -> asyncio.Future[None] | None:
        with self._lock:
            if self.order.is_due(call):
                return None
            return self.order.wait(call, line)

    async def _outcome(self, call: Call, work: Callable[[], Awaitable[T]]) -> T:
        try:
            if call.error is not None and not call.is_chat:
                raise replayed(call.error)
            if call.ended is None and self._run.is_closed:
                # The flow gave up on it, and will again.
                await anyio.sleep(flow_order.PATIENCE_SECONDS + 2 * call.cancelled_after)
                raise self._changed(call, None)
            self._has_tried_anything |= call.ended is None
            value = await work()
        except CONTROL_ERRORS as error:
            self._run.halt(error)
            raise
        except Exception as error:
            await self._spacer.wait(self._open)
            self._end(call, None, error)
            raise
        await self._spacer.wait(self._open)
        if isinstance(value, ChatResult):
            self._end(call, value.summary, value.error)
        else:
            self._end(call, value, None)
        return value

    def _end(self, call: Call, value: object, error: BaseException | None) -> None:
        answer = digest(value) if self._journal.is_stored else None
        with self._lock:
            if call.is_chat:
                self.outline.ended(call)
            if error is not None:
                # The flow may act on a failure, so a replay has to give it the same one.
                self._failures.append((call, error))
                if call.error is None:
                    self._log.change(call, error=recorded(error))
            if answer != call.answer and self._run.options.on_change == "rerun" and not self._has_new_answers:
                self._has_new_answers = True
                self.order.give_up()  # Otherwise the calls that are paid for again would go one at a time.
                for later in self._unasked.calls.values():
                    if later.given is not None:
                        self._log.change(later, is_stale=True)
            if call.ended is None:
                self._log.change(call, ended=self._log.next_moment(), answer=answer)
                self._log.save(only_if_many=error is None)  # A step that has failed must not simply run again.
            elif not self.order.passed(call, ENDED):
                self._log.change(call, ended=self._log.next_moment(), answer=answer)
            elif answer != call.answer:
                self._log.change(call, answer=answer)

    def _recorded_as(self, wanted: Call) -> Call | None:
        unasked = self._unasked
        call = unasked.match(wanted, is_last_chance=not self._can_wait, is_awaited=self.order.is_awaited)
        if call is None and not unasked.has_request_of(wanted):
            if wanted.request in self._edits.taken:  # So the deploy has put a new call before this one.
                raise self._changed(*self._edits.taken[wanted.request])
            call = self._edits.earlier_form(wanted, unasked.calls)
        if call is None:
            call = self._replaced_by(wanted)
        if call is None:
            return None
        unasked.remove(call)
        if not self.order.passed(call, ASKED):  # What comes next depends on the new order, so that is the one to keep.
            self._log.change(call, asked=self._log.next_moment(), is_optional=False)
        if call.is_stale:
            self._log.change(call, is_stale=False)
        return call

    def _replaced_by(self, wanted: Call) -> Call | None:
        """The record has no such request. That is a change, unless other tasks may yet make the recorded calls."""
        on_change, is_main = self._run.options.on_change, wanted.made_by == "main"
        due = iter(self._unasked.required.values())
        if self.order.ahead and is_main:
            due = (call for call in due if call.made_by == "main")
        elif self._can_wait or (self.order.ahead and self._unasked.has_guessed):
            return None
        elif self.order.ahead:
            due = (call for call in due if call.position == wanted.position)
        elif not is_main and on_change != "rerun":
            # Another task's recorded call may only be late. If it never comes, the flow's end shows that.
            due = (call for call in due if call.made_by == "main" or call.position == wanted.position)
            due = iter(()) if self._unasked.has_guessed else due
        old = next(due, None)
        if old is None:
            return None
        if on_change == "raise":
            raise self._changed(old, wanted)
        self.order.give_up()
        return old if on_change == "keep" and old.is_chat == wanted.is_chat else None

    def _add(self, call: Call, announce: Callable[[Call], GraphChanged] | None) -> Call:
        if self._run.is_closed:
            raise self._changed(None, call)
        name, namesake = call.id, self._unasked.calls.get(call.id)
        is_replacement = namesake is not None and call.is_chat and self._run.options.on_change == "rerun"
        if namesake is not None and is_replacement:
            self._unasked.remove(namesake)
            self._log.drop(namesake)
        while call.id in self._log.calls or call.id == self._journal.chat_id:
            self._uses[name] += 1
            call.id = f"{name}#{self._uses[name] + 1}"
        call.pause = round(time.monotonic() - self._stirred_at, 2)
        if self._cancelled and not isinstance(handled_error(), asyncio.CancelledError):
            self._note_cancelled()
        events = [announce(call)] if announce else []
        if is_replacement:
            events[0].removed.append(call.id)
        self._log.add(call, *events)
        return call

    def _note_cancelled(self) -> None:
        """The flow goes on, so it has cancelled these calls itself, and was not cancelled with them."""
        while self._cancelled:
            call, seconds = self._cancelled.pop()
            self._log.change(call, cancelled_after=max(seconds, call.cancelled_after))
            if call.is_chat and self._run.host is not None:
                self._run.post(Withdraw(call.id))

    def _try_again_after(self, error: Exception) -> None:
        """Whatever may have made the flow fail is tried again on resume, or the flow could never get further."""
        causes, calls = causes_of(error), self._log.calls.values()
        last_asked = max((call.asked for call in calls), default=0)
        retried = [
            call
            for call, failure in self._failures
            if id(failure) in causes or (call.ended or 0) > last_asked or not self._has_tried_anything
        ]
        since = min((call.ended or last_asked for call in retried), default=last_asked)
        for call in retried:
            self._log.change(call, ended=None, error=None)
        for call in calls:
            if call.asked > since:
                self._log.change(call, is_optional=True)
        if retried:
            self._log.save()

    def _set_clean_ups_aside(self, error: BaseException) -> None:
        """A resumed flow goes on where this one ran its `finally` blocks, and may come to them with more to save."""
        raised, is_cancelled = [error], isinstance(error, asyncio.CancelledError)
        for each in raised:
            raised += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for call, handled in self._clean_ups:
            if handled in raised or (is_cancelled and isinstance(handled, asyncio.CancelledError)):
                self._log.change(call, is_optional=True, is_stale=call.given is not None)

    def _raise_if_over(self) -> None:
        self._run.raise_if_halted()
        if self._has_ended or self.questions:
            raise asyncio.CancelledError

    def _changed(self, old: Call | None, new: Call | None) -> RunChanged:
        error = RunChanged(
            f"The flow of run {self._run.id!r} takes another path than its record.\n"
            f"  recorded: {'nothing more' if old is None else old.text}\n"
            f"  now:      {'nothing more' if new is None else new.text}\n"
            "Use another run id, or pass on_change='rerun' to pay for what changed, or on_change='keep' to use the "
            "recorded answers. Wrap the flow's clock, random numbers and reads in agentflow.step.",
            chat_id=old.id if old is not None and old.is_chat else None,
            field="request",
        )
        self._run.halt(error)
        return error


running_flow: ContextVar[FlowRecord | None] = ContextVar("agentflow_flow", default=None)


def calling_flow() -> FlowRecord | None:
    """The flow whose own code is running. None inside one of its chats or steps."""
    on_each_call.get()()
    flow = running_flow.get()
    if flow is None or enclosing_run() is not flow.context.chat.run:
        return None
    context = here()
    if context is None:
        # A task that the flow left behind would otherwise go on with no record and no budget.
        raise asyncio.CancelledError
    return flow if context.lane is flow.context.lane else None
