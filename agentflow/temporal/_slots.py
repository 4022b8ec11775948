"""When a worker asks Temporal for another share. Its limit counts chats, however many an activity holds."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)

PAUSE_PER_CHAT = 0.002
"""Seconds before the next poll. Without it, the quickest worker would take all the shares of a run."""
BUSY_PAUSE_PER_CHAT = 0.1
"""The longest, while the process has no CPU to spare. Meanwhile a worker that has some gets the next share."""
LATE_SECONDS = 0.02
"""It has none if its event loop wakes this much too late. That is more than any system's timers are off."""


class Slots(CustomSlotSupplier):
    def __init__(self, most_chats: int) -> None:
        self._free = most_chats
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._polling: SlotPermit | None = None
        """One poll at a time, since nobody knows how many chats it will bring."""
        self._taken_at, self._taken = 0.0, 0
        self._is_closed = False

    def take(self, wanted: int) -> int:
        """For a share that has arrived. Gives how many of its chains there is room for."""
        count = min(wanted, self._free)
        self._free -= count
        self._taken_at, self._taken = self._loop.time(), count
        self._end_poll(self._polling)
        return count

    def free(self, count: int) -> None:
        self._free += count
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        while self._polling is not None or not self._free or self._is_closed:
            self._changed.clear()
            await self._changed.wait()
        await self._pause()
        self._polling = SlotPermit()
        return self._polling

    async def _pause(self) -> None:
        now = self._loop.time
        wake_at = self._taken_at + self._taken * PAUSE_PER_CHAT
        while now() < self._taken_at + self._taken * BUSY_PAUSE_PER_CHAT:
            await asyncio.sleep(wake_at - now())
            if now() - wake_at < LATE_SECONDS:
                return
            wake_at = now() + LATE_SECONDS

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        """Never, or the worker that runs a workflow would get its shares ahead of the others."""
        return None

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        pass

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        """It is called on one of Temporal's threads, also when a poll has brought nothing."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._end_poll, ctx.permit)

    def _end_poll(self, permit: SlotPermit | None) -> None:
        if permit is self._polling:
            self._polling = None
            self._changed.set()
