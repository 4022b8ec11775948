"""Following a run: through its channel while it is at work in this process, and otherwise through the store."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import TypeVar, cast

import anyio
from anyio.lowlevel import checkpoint

from .._services.store import control
from .._values.errors import RunBusy, StoreError
from .._values.events import BaseEvent, Event, MessageSent, Token
from .engine import Setup
from .live import Listener, Reached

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
        self._channels = setup.channels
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
                    raise RunBusy(f"Run {self._run[1]!r} has not ended, and this Runtime has. Another can take it up.")
                await self._news(listener, state.last_seq)

    async def events(self, after: int) -> AsyncGenerator[Event, None]:
        """It never yields inside a cancel scope, so it can be dropped at any point."""
        channel = self.channel
        with channel.listening(after) as listener:
            while True:
                listener.rearm()
                if (item := channel.take(listener)) is not None:
                    is_stored = type(item) not in (Token, Reached)
                    while (missed := item.seq - is_stored - after) > 0 and (page := await self._page(after, missed)):
                        after = page[-1].seq
                        for event in page:
                            yield event
                    if is_stored and item.seq > after:
                        after = item.seq
                        yield _own_copy(cast(BaseEvent, item))
                    elif type(item) is Token and item.seq >= after and item.call_id not in listener.cut_calls:
                        yield item
                elif channel.is_live:
                    await listener.woken()
                else:
                    state = await self._patiently(lambda: control.state(*self._run))
                    page = await self._page(after) if state.last_seq > after else []
                    if channel.is_live or listener.unread:
                        continue  # it began here meanwhile, and the page may lack tokens that belong inside it
                    for event in page:
                        after = event.seq
                        yield event
                    if after == state.last_seq or not page:
                        if state.status in ENDED or not self._channels.is_open:
                            return
                        await self._news(listener, state.last_seq)

    async def _page(self, after: int, most: int = PAGE) -> list[Event]:
        return await self._patiently(lambda: control.events(*self._run, after, min(most, PAGE)))

    async def _news(self, listener: Listener, after: int) -> None:
        with listener.until_woken():
            try:
                await control.wait_for_events(*self._run, after, LONGEST_WAIT)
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


def _own_copy(event: BaseEvent) -> Event:
    """Other readers hold the same event, and a message is the one part that readers tend to edit."""
    return cast(Event, event.model_copy(deep=True) if type(event) is MessageSent else event)
