"""Following a run: through its channel while it is at work in this process, and otherwise through the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import TypeVar

import anyio
from anyio.lowlevel import checkpoint

from .._store import control
from .._store.runs import THE_END
from .._values.errors import RunBusy, StoreError
from .._values.events import BaseEvent, Event, RunEnded, own_copy, taken_apart
from .._values.results import ChatId, ChatResult
from .engine import Setup
from .live import Listener

T = TypeVar("T")

ENDED = ("done", "failed", "cancelled", "over_budget")
PAGE = 200
LONGEST_WAIT = 30.0
"""Seconds between looks at a quiet run, which may have been deleted."""
OUTAGE_SECONDS = 60.0
"""How long a follower outlasts a store that fails."""


class Follower:
    def __init__(self, setup: Setup, run_id: str, scope: str | None) -> None:
        self.channel = setup.channels.of(run_id, scope)
        self._channels, self._relay = setup.channels, setup.relay
        self._run = (setup.store, run_id, scope)

    async def end(self) -> control.State:
        """Wait until the run has ended."""
        with self.channel.listening() as listener:
            while True:
                listener.rearm()
                if self.channel.is_live:
                    await listener.woken()
                    continue
                state = await self._patiently(lambda: control.state(*self._run))
                if state.status in ENDED and not self.channel.is_live:
                    return state
                if not self._channels.is_open:
                    raise RunBusy(f"Run {self._run[1]!r} has not ended, and this Runtime is not open.")
                await self._wait_for_the_end(listener)

    def results_at(self, event: BaseEvent) -> dict[ChatId, ChatResult] | None:
        """The run's results, if it was done in this process with this very event."""
        ending, outcome = self.channel.outcome or (None, None)
        is_done = event is ending and type(event) is RunEnded and event.status == "done"
        return outcome if is_done and isinstance(outcome, dict) else None

    async def events(self, after: int) -> AsyncGenerator[Event, None]:
        async with aclosing(self.batches(after)) as batches:
            async for batch in batches:
                for event in batch:
                    for part in taken_apart(event):
                        yield own_copy(part)

    async def batches(self, after: int) -> AsyncGenerator[list[Event], None]:
        """It never yields inside a cancel scope, so it can be dropped at any point."""
        channel = self.channel
        news: asyncio.Future[None] | None = None
        last: Event | None = None
        with channel.listening(after) as listener, self._relay.inbox(self._run[1:], channel, listener, after) as inbox:
            try:
                while True:
                    listener.rearm()
                    batch, missed = channel.take(listener, after)
                    if batch or missed:
                        if not (batch := batch or await self._page(after, missed)):
                            return  # it was deleted, and its id is another run's now
                        inbox.floor = after = max(after, batch[-1].seq)
                        last = batch[-1]
                        yield batch
                        if listener.unread:
                            await checkpoint()
                    elif channel.is_live:
                        await listener.woken()
                    elif last is not None and self.results_at(last) is not None:
                        return
                    elif tokens := inbox.among([], after):
                        yield tokens
                    elif news is not None and not news.done() and inbox.has_heard_beyond(after):
                        news.cancel()  # The store has that event, and its tokens need not wait for the next poll.
                    elif news is not None and not news.done() and self._channels.is_open:
                        with anyio.move_on_after(LONGEST_WAIT) as waiting:
                            await listener.woken()
                        if waiting.cancelled_caught:
                            news.cancel()
                    elif not listener.unread:
                        state = await self._patiently(lambda: control.state(*self._run))
                        batch = await self._page(after) if state.last_seq > after else []
                        if self._relay.notices and state.flow and (news is not None or inbox.is_in_use):
                            await inbox.wait_for_last_pieces(batch)
                        if channel.is_live or listener.unread:
                            continue  # it began here meanwhile, and the page may lack tokens that belong inside it
                        if batch:
                            merged, after = inbox.among(batch, after), batch[-1].seq
                            yield merged
                        if after == state.last_seq or not batch:
                            if state.status in ENDED or not self._channels.is_open:
                                return
                            news = await self._next_news(listener, state.last_seq)
            finally:
                if news is not None and not news.get_loop().is_closed():
                    news.cancel()

    async def _next_news(self, listener: Listener, after: int) -> asyncio.Future[None] | None:
        """It outlasts the wakes for tokens, so that those cost no reads."""
        try:
            news = await control.news(*self._run, after)
        except StoreError:
            await anyio.sleep(1)
            return None
        news.add_done_callback(lambda _: listener.wake())
        return news

    async def _page(self, after: int, most: int = PAGE) -> list[Event]:
        return await self._patiently(lambda: control.events(*self._run, after, min(most, PAGE)))

    async def _wait_for_the_end(self, listener: Listener) -> None:
        with listener.until_woken():
            try:
                await control.wait_for_events(*self._run, THE_END, LONGEST_WAIT)
            except StoreError:
                await anyio.sleep(1)
        await checkpoint()

    async def _patiently(self, read: Callable[[], Awaitable[T]]) -> T:
        deadline = anyio.current_time() + OUTAGE_SECONDS
        while self._channels.is_open and anyio.current_time() < deadline:
            with suppress(StoreError):
                return await read()
            await anyio.sleep(0.5)
        return await read()
