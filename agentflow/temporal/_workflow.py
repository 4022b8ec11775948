"""The graph as a workflow. It lasts while the run has work to do: a run that only waits for answers has none.

Temporal replays this code, so a change to what it schedules, or to the order, needs a new `WORKFLOW` name.
"""

from __future__ import annotations

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import islice, takewhile
from typing import Any, cast

from temporalio import workflow
from temporalio.common import RetryPolicy

from .._queue.graph import Outcome, Progress
from . import _payloads as payloads
from ._payloads import AttemptId, Board, Chain, ChatState, Ending, News, Report, Share, Start

SHARES = 8
"""The ready chats are dealt into so many shares, so that even a few spread over the workers."""
MOST_CHAINS = 64
"""Of one share."""
LONGEST_CHAIN = 100
TOP_UP_PART, TOP_UP_SECONDS = 8, 0.25
"""A run at its limit waits so long for an eighth of its slots to be free, or its shares would shrink to one chat."""
RETRY_SECONDS = 0.2
CARRIED_CHATS = 32
"""A full history waits until no more than these are at work. They go on, and the next history collects them."""
CARRY_SECONDS = 60

_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=0.2), maximum_interval=timedelta(seconds=2))


@dataclass
class _Dealt:
    handle: workflow.ActivityHandle[Report]
    chains: dict[int, deque[int]]
    """What is left of each chain, by its number. Each holds one of the run's slots."""


@workflow.defn(name=payloads.WORKFLOW, sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._has_news = False
        self._is_stopping = False
        self._shares: dict[str, _Dealt] = {}
        self._dealt = 0
        self._reports: deque[Report | str] = deque()
        """An id stands for the end of that share's activity."""
        self._returned: list[int] = []
        """These keep their slots, since a worker that Temporal has lost sight of may still be at work on them."""
        self._cut_offs: Counter[int] = Counter()
        self._has_lost_a_share = False
        self._waiting: set[int] = set()
        self._answered_at_work: set[int] = set()
        """These may have looked for their answer just before it came."""

    @workflow.signal(name=payloads.WAKE)
    def wake(self) -> None:
        self._has_news = True

    @workflow.signal(name=payloads.REPORT)
    def report(self, report: Report) -> None:
        self._reports.append(report)

    @workflow.run
    async def run(self, start: Start) -> None:
        attempt = AttemptId(start.run_id, start.number, workflow.info().first_execution_run_id)
        board = start.board or await _in_store(payloads.BEGIN, attempt, returning=Board | None)
        if board is None:
            return
        self._start, self._board = start, board
        self._restore()
        await self._schedule()
        for share in self._shares.values():
            share.handle.cancel()  # for those that no worker has yet; the store tells the others how to stop
        await self._take_reports_until(lambda: not self._shares)
        is_complete = not self._is_stopping and not self._waiting
        await _in_store(payloads.FINISH, board.attempt, is_complete)

    def _restore(self) -> None:
        states = payloads.unpack_states(self._board.states)
        self._done_before = set(payloads.unpack(self._board.done_before))
        self._progress = progress = Progress(payloads.unpack_graph(self._board.graph), self._board.limit)
        # Items get new positions here, since their entries are come to in another order.
        first, earlier_items = len(progress.graph.ids), {}
        for entry, count in payloads.unpack(self._board.growth) if self._board.growth else ():
            earlier_items[entry] = [states.pop(item, None) for item in range(first, first + count)]
            first += count
        fresh = []
        while (states or earlier_items) and (chat := progress.take()) is not None:
            if chat in earlier_items:
                progress.add_items(chat, len(earlier_items[chat]))
                known = zip(progress.items[chat], earlier_items.pop(chat), strict=True)
                states.update((item, state) for item, state in known if state is not None)
                continue
            match state := states.pop(chat, None):
                case None:
                    fresh.append(chat)
                case "at_work":
                    self._returned.append(chat)
                case "waiting":
                    self._waiting.add(chat)
                case _:
                    progress.finish(chat, state)
        for chat in fresh:
            progress.offer(chat)
        self._has_news |= bool(self._waiting)

    async def _schedule(self) -> None:
        """Returns when every chat has ended, the run waits for answers, or it is to stop."""
        while not self._is_stopping:
            if workflow.info().is_continue_as_new_suggested():
                await self._continue_as_new()
                return
            self._deal_ready()
            if not self._shares and not self._waiting:
                return
            if self._has_news or not self._shares:
                await self._read_news(park=not self._shares)
            else:
                await workflow.wait_condition(lambda: bool(self._reports) or self._has_news)
            self._take_reports()
            await self._pause()

    def _at_work(self) -> list[int]:
        return [chain[0] for share in self._shares.values() for chain in share.chains.values()] + self._returned

    def _free_slots(self) -> int:
        return self._board.limit - len(self._returned) - sum(len(share.chains) for share in self._shares.values())

    async def _pause(self) -> None:
        enough = min(self._progress.ready, self._board.limit // TOP_UP_PART)
        if self._has_lost_a_share:
            self._has_lost_a_share = False
            await self._take_reports_until(lambda: self._is_stopping, RETRY_SECONDS)
        elif 0 < self._free_slots() < enough:
            await self._take_reports_until(lambda: self._is_stopping or self._free_slots() >= enough, TOP_UP_SECONDS)

    def _deal_ready(self) -> None:
        progress, free = self._progress, self._free_slots()
        ready: list[int] = []
        while len(ready) < free and (chat := progress.take()) is not None:
            if chat in self._done_before and progress.reason_to_skip(chat) is None:
                progress.finish(chat, "done")
            else:
                ready.append(chat)
        # With more chats in line, later shares will reach the other workers.
        self._deal(ready, min(math.ceil((len(ready) + progress.ready) / SHARES), MOST_CHAINS))
        self._deal(self._returned, MOST_CHAINS)
        self._returned = []

    def _deal(self, chats: list[int], size: int) -> None:
        for first in range(0, len(chats), max(size, 1)):
            self._begin_share([self._chain_from(chat) for chat in chats[first : first + size]])

    def _chain_from(self, chat: int) -> deque[int]:
        followers = takewhile(lambda later: later not in self._done_before, self._progress.followers(chat))
        return deque([chat, *islice(followers, LONGEST_CHAIN - 1)])

    def _begin_share(self, chains: list[deque[int]]) -> None:
        progress, sent = self._progress, []
        for first, *followers in chains:
            entry, item = progress.locate(first)
            sent.append(Chain([entry, *followers], item, first in progress.items, self._cut_offs[first]))
        self._dealt += 1
        share_id = f"{workflow.info().run_id}/{self._dealt}"
        handle = workflow.start_activity(
            payloads.SHARE,
            Share(self._board.attempt, share_id, payloads.pack(sent)),
            result_type=Report,
            start_to_close_timeout=timedelta(days=365),
            heartbeat_timeout=timedelta(seconds=self._start.heartbeat_timeout),
            # What is left of it is dealt anew. Another try would also get the chats that have gone to other shares.
            retry_policy=RetryPolicy(maximum_attempts=1),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        handle.add_done_callback(lambda _: self._reports.append(share_id))
        self._shares[share_id] = _Dealt(handle, dict(enumerate(chains)))

    def _take_reports(self) -> None:
        while self._reports:
            report = self._reports.popleft()
            if isinstance(report, str):
                self._end_share(self._shares.pop(report))
            elif report.share_id in self._shares:
                self._take_report(self._shares[report.share_id], report)

    def _end_share(self, share: _Dealt) -> None:
        if share.handle.cancelled() or share.handle.exception():
            self._has_lost_a_share = True
            self._cut_offs.update(chain[0] for chain in share.chains.values())
        else:
            self._take_report(share, share.handle.result())
        self._returned += [chain[0] for chain in share.chains.values()]

    def _take_report(self, share: _Dealt, report: Report) -> None:
        self._is_stopping |= report.is_stopped
        for fields in payloads.unpack(report.endings):
            ending = Ending(*fields)
            chain = share.chains.get(ending.chain)
            if chain is not None and self._progress.locate(chain[0])[0] == ending.chat:
                chat = chain.popleft()
                if not (chain and ending.is_outcome):
                    del share.chains[ending.chain]
                self._take_ending(chat, ending, follower=chain[0] if chain else None)

    def _take_ending(self, chat: int, ending: Ending, follower: int | None) -> None:
        if ending.is_outcome:
            self._progress.finish(chat, cast(Outcome, ending.state), taken=follower)
        elif ending.state == "returned":
            self._returned.append(chat)
        elif ending.state == "has_items":
            self._progress.add_items(chat, ending.items)
        elif chat in self._answered_at_work:
            self._progress.offer(chat)
        else:
            self._waiting.add(chat)
            self._has_news = True  # so that the store learns when its question expires
        self._answered_at_work.discard(chat)

    async def _read_news(self, *, park: bool) -> None:
        self._has_news = False
        board = self._board
        news: News | None = await _in_store(payloads.NEWS, board.attempt, board.cursor, park, returning=News | None)
        if news is None:
            self._is_stopping = True
            return
        self._board = replace(board, cursor=news.cursor)
        known = self._progress.items
        items = [known[entry][number] for entry, number in news.items if number < len(known.get(entry, ()))]
        for chat in [*news.chats, *items]:
            if chat in self._waiting:
                self._waiting.remove(chat)
                self._progress.offer(chat)
            else:
                self._answered_at_work.add(chat)

    async def _continue_as_new(self) -> None:
        """Returns only if the run is to stop instead."""
        await self._take_reports_until(
            lambda: self._is_stopping or len(self._at_work()) - len(self._returned) <= CARRIED_CHATS, CARRY_SECONDS
        )
        await self._take_reports_until(lambda: self._is_stopping or not self._shares, 1)
        if self._is_stopping:
            return
        states: dict[int, ChatState] = {**self._progress.outcomes}
        states.update(dict.fromkeys(self._waiting, "waiting"))
        states.update(dict.fromkeys(self._at_work(), "at_work"))
        growth = payloads.pack([(entry, len(items)) for entry, items in self._progress.items.items()])
        board = replace(self._board, states=payloads.pack_states(states), growth=growth)
        workflow.continue_as_new(replace(self._start, board=board))

    async def _take_reports_until(self, is_enough: Callable[[], bool], seconds: float | None = None) -> None:
        def is_over() -> bool:
            self._take_reports()
            return is_enough()

        with suppress(asyncio.TimeoutError):
            if not is_over():
                await workflow.wait_condition(is_over, timeout=seconds)
        self._take_reports()


async def _in_store(step: str, *arguments: Any, returning: Any = None) -> Any:
    """A local activity, so that it never queues behind chats. Each may be repeated."""
    return await workflow.execute_local_activity(
        step, args=arguments, result_type=returning, start_to_close_timeout=timedelta(minutes=10), retry_policy=_RETRIES
    )
