"""A batch's progress bar, on stderr if that is a terminal."""

from __future__ import annotations

import asyncio
import sys
import time

from .._values.rows import RowResult
from .._values.usage import paid_usd
from .screen import screen
from .text import columns_of, cut, dollars, duration, takes_escapes

_WIDTH = 12
_TICK_SECONDS = 0.2


class BatchProgress:
    def __init__(self, total: int) -> None:
        self._total, self._stream = total, sys.stderr
        self._ended = self._failed = self._replayed = self._unpriced_calls = 0
        self._usd = 0.0
        self._began = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        if takes_escapes(self._stream):
            self._tick()

    def __exit__(self, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
            screen.erase_status()

    def add(self, row: RowResult, *, was_replayed: bool) -> None:
        self._ended += 1
        self._failed += row.status == "failed"
        self._usd += paid_usd(row.cost)
        self._unpriced_calls += row.unpriced_calls
        if was_replayed:
            self._replayed += 1
            if self._replayed == self._ended:  # An earlier attempt's rows say nothing of the pace.
                self._began = time.monotonic()

    def line(self) -> str:
        filled = _WIDTH * self._ended // max(self._total, 1)
        parts = [f"[{'#' * filled:-<{_WIDTH}}] {self._ended - self._failed:,}/{self._total:,} rows"]
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        parts.append(dollars(self._usd, self._unpriced_calls))
        left = self._total - self._ended
        timed = self._ended - self._replayed
        if left and timed:
            to_go = duration((time.monotonic() - self._began) / timed * left)
            if not self._unpriced_calls:
                to_go += f", {dollars(self._usd / self._ended * left)}"
            parts.append(f"{to_go} to go")
        return " | ".join(parts)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        screen.show_status(self._stream, cut(self.line(), columns_of(self._stream) - 1))
