"""Handing a resumed flow its recorded answers in the order in which they first came.

Tasks that share a list then do the same again, and new work waits until the whole record has been replayed. The order
is given up only where it cannot be kept: the code has changed, or tasks hold a lock in another order than at first.
"""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import anyio

from .flow_calls import Call
from .flow_matching import Unasked
from .lines import Line, Living, own_line, sleep_of, waits_for_a_lock, waits_for_tasks

PATIENCE_SECONDS = 3.0
"""Only for a thread, or a task that waits for no sleep, lock or task of its own. Nothing shows if it will go on."""
TICK_SECONDS = 0.02
ROUNDS_BETWEEN_ANSWERS = 8
"""Of the event loop. An answer gets through a few levels of `gather` or `wait` in these, before the next one comes."""
MOST_SPACED_OUT = 64
"""With more calls open, those rounds would slow a run down."""

ASKED, ENDED = "asked", "ended"


class Spacer:
    """Answers that came at once would reach `asyncio.wait` as one set, in an order that no replay could repeat."""

    def __init__(self, *, is_needed: bool) -> None:
        self._loop, self._turn, self._is_needed = asyncio.get_running_loop(), asyncio.Lock(), is_needed

    async def wait(self, open_calls: int) -> None:
        """Until the last answer has arrived."""
        has_rivals = 1 < open_calls <= MOST_SPACED_OUT or (open_calls == 1 and self._turn.locked())
        if has_rivals and self._is_needed and asyncio.get_running_loop() is self._loop:
            await self._turn.acquire()
            self._count_down(ROUNDS_BETWEEN_ANSWERS)

    def _count_down(self, rounds: int) -> None:
        if rounds:
            self._loop.call_soon(self._count_down, rounds - 1)
        else:
            self._turn.release()


class _Waiter(NamedTuple):
    line: Line
    task: Line
    """Another only for a queue's chat, which waits in a task of its own."""
    woken: Future[None]


class Order:
    """Call its plain methods with the lock held."""

    def __init__(self, unasked: Unasked, lock: threading.RLock) -> None:
        moments = [(call.asked, call, ASKED) for call in unasked.required.values()]
        moments += [(call.ended, call, ENDED) for _, call, _ in moments if call.ended and call.ended > call.asked]
        moments.sort(key=lambda moment: moment[0])
        self.ahead = OrderedDict.fromkeys((call, what) for _, call, what in moments)
        """What is still to be replayed."""
        self.is_kept = True
        self.living: Living = {}
        self._unasked, self._lock = unasked, lock
        self._waiting: dict[Call, _Waiter] = {}
        """Recorded calls that wait for their turns, and calls that have no match so far."""
        self._overtaken: Call | None = None
        """Until this call is asked, the others do not wait for their turns."""
        self._patience, self._ticks = PATIENCE_SECONDS, 0
        self._sleeps: list[object] = []
        self._still: set[Line] | None = None
        self._has_met_a_lock = False

    def is_due(self, call: Call) -> bool:
        if not self.ahead or (self._overtaken is not None and (call, ENDED) in self.ahead):
            return True
        return next(iter(self.ahead)) == (call, ENDED)

    def is_awaited(self, call: Call) -> bool:
        """A lock has changed the order, and the task that first made this call has not got to it yet."""
        return self._has_met_a_lock and any(self._leads_to(line, call) for line in self.living.copy())

    def _leads_to(self, line: Line, call: Call) -> bool:
        """The line is where the call was made, or has yet to start the line that will be."""
        at, goal = self._unasked.roles.as_recorded(line.position), call.position
        return goal[: len(at)] == at and (len(goal) == len(at) or goal[len(at)] > line.started)

    def wait(self, call: Call, line: Line) -> asyncio.Future[None]:
        """Until it is worth looking again."""
        self._waiting[call] = _Waiter(line, own_line()[0], woken := Future[None]())
        return asyncio.wrap_future(woken)

    def passed(self, call: Call, what: str) -> bool:
        """Returns whether that was in the recorded order."""
        was_ahead = (call, what) in self.ahead
        self.ahead.pop((call, what), None)
        self._ticks = 0
        if call is self._overtaken:
            self._overtaken = None
        if not self.ahead:
            self._wake_all()
        elif (due := next(iter(self.ahead)))[1] == ENDED:
            self._wake(due[0])
        return was_ahead and self.is_kept

    def give_up(self) -> None:
        self.is_kept &= not self.ahead
        self.ahead.clear()
        self._wake_all()

    async def watch(self, is_busy: Callable[[], bool]) -> None:
        """Until cancelled, notice that the call which is due cannot come while the others wait for it."""
        while self.ahead:
            left = len(self.ahead)
            await anyio.sleep(TICK_SECONDS)
            if len(self.ahead) < left or is_busy():
                continue  # A look walks all the flow's tasks.
            with self._lock:
                self._waiting = {call: each for call, each in self._waiting.items() if not each.woken.cancelled()}
                if self.ahead and self._waiting:
                    self._look(*next(iter(self.ahead)))

    def _look(self, due: Call, what: str) -> None:
        living = self.living.copy()
        waiters = [waiter for call, waiter in self._waiting.items() if not call.cancelled_after]
        held = {line for waiter in waiters for line in (waiter.line, waiter.task)}
        owners = [line for line in living if line not in held and self._leads_to(line, due)]
        earlier, self._sleeps = self._sleeps, list(filter(None, (sleep_of(living[line]) for line in owners)))
        if self._sleeps and self._sleeps == earlier:
            return  # It will wake, however long that takes. A loop of short sleeps may be polling a lock.
        # Ticks are counted, and not seconds, so that a busy or blocked loop does not use up the patience.
        self._ticks += 1
        locked_out = {line for line, task in living.items() if line not in held and waits_for_a_lock(task)}
        stopped, parents = held | locked_out, {line.parent for line in living}
        is_all_waiting = stopped.union(parents).issuperset(living)
        if self._is_at_a_standstill(living, stopped, parents):
            owners = [line for line in owners if line in locked_out]  # The others wait for tasks that cannot end.
        # The first look may come between two steps of a task, so it proves nothing.
        is_known = what == ASKED and self._ticks > 1
        is_deadlock = is_known and is_all_waiting and due.made_by != "other" and locked_out.issuperset(owners)
        # A timeout that once cancelled a call is to strike again.
        first_took = due.pause + max(call.cancelled_after for call in self._waiting)
        is_late = self._ticks * TICK_SECONDS > self._patience + 2 * first_took
        is_stuck = is_deadlock or is_late
        self._has_met_a_lock |= is_deadlock and bool(owners)
        if (is_late or self._has_met_a_lock) and self._unasked.stop_giving_roles():
            self._wake_all()
            return
        if what == ASKED and not (is_deadlock and owners) and (is_stuck or (is_known and not owners)):
            unmatched = {call: waiter.line.position for call, waiter in self._waiting.items() if not call.asked}
            has_role = self._unasked.give_role(due, unmatched)
            if has_role or self._unasked.loosen(due, unmatched, only_position=not is_stuck):
                self._ticks = 0
                self._wake_all()
                return
        if is_stuck:
            self._go_on_without(due, may_come=bool(locked_out) or not is_deadlock)

    def _is_at_a_standstill(self, living: Living, stopped: set[Line], parents: set[Line | None]) -> bool:
        """All other lines wait for their tasks. It takes two looks, since one may come just as such a task ends."""
        is_still = all(line in stopped or (line in parents and waits_for_tasks(task)) for line, task in living.items())
        earlier, self._still = self._still, set(living) if is_still else None
        return is_still and self._still == earlier

    def _go_on_without(self, due: Call, *, may_come: bool) -> None:
        if not (may_come and any((call, ENDED) in self.ahead for call in self._waiting)):
            self.give_up()
            return
        self.is_kept, self._overtaken, self._ticks = False, due, 0
        self._patience /= 2  # Many threads may come to one lock in a new order.
        self._wake_all()

    def _wake_all(self) -> None:
        for call in list(self._waiting):
            self._wake(call)

    def _wake(self, call: Call) -> None:
        waiter = self._waiting.pop(call, None)
        if waiter is not None and waiter.woken.set_running_or_notify_cancel():
            waiter.woken.set_result(None)
