"""A queue's progress on a terminal: a status line while it runs, and a table at its end."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from .._values.events import BaseEvent, CallCost, ChatEnded, ChatStarted
from .._values.records import PlannedChat
from .._values.results import ChatId
from .screen import screen
from .text import (
    DIM,
    columns_of,
    counted,
    cut,
    dollars,
    duration,
    encodable,
    one_line,
    painted,
    table,
    takes_colour,
    takes_escapes,
)

MOST_ROWS = 40
_TICK_SECONDS = 0.2
_FIRST_IN_THE_TABLE = ("failed", "cancelled")

_live: list[Progress] = []
"""Of several runs at once, the oldest has the status line."""


@dataclass(slots=True)
class _Row:
    status: str = "pending"
    began: float | None = None
    seconds: float | None = None
    tokens: int = 0
    usd: float = 0.0
    unpriced_calls: int = 0
    error: str | None = None


class Progress:
    def __init__(self, chats: Sequence[PlannedChat]) -> None:
        self._stream = sys.stdout
        self._colour = takes_colour(self._stream)
        self._rows: dict[ChatId | None, _Row] = {chat.chat_id: _Row() for chat in chats}
        self._running: dict[ChatId | None, None] = {}
        self._began = time.monotonic()
        self._ended = self._failed = self._tokens = self._unpriced_calls = 0
        self._usd = 0.0
        self._timer: asyncio.TimerHandle | None = None
        if takes_escapes(self._stream):
            _live.append(self)
            self._tick()

    def observe(self, event: BaseEvent) -> None:
        row = self._rows.get(event.chat_id)
        if row is None:
            return
        if isinstance(event, ChatStarted):
            row.began = row.began or time.monotonic()
            self._running[event.chat_id] = None
        elif isinstance(event, CallCost) and not event.cached:
            self._count(row, event.prompt_tokens + event.completion_tokens, event.usd, event.unpriced)
        elif isinstance(event, ChatEnded):
            # Its own total has the calls of earlier attempts too.
            self._count(row, event.tokens - row.tokens, event.usd - row.usd, event.unpriced_calls - row.unpriced_calls)
            row.status, row.error = event.status, event.error
            row.seconds = None if row.began is None else time.monotonic() - row.began
            self._running.pop(event.chat_id, None)
            self._ended += 1
            self._failed += event.status == "failed"

    def end(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            _live.remove(self)
            screen.erase_status()
        screen.post(f"\n{self._table()}")

    def _count(self, row: _Row, tokens: int, usd: float, unpriced_calls: int) -> None:
        row.tokens, row.usd = row.tokens + tokens, row.usd + usd
        self._tokens, self._usd = self._tokens + tokens, self._usd + usd
        row.unpriced_calls += unpriced_calls
        self._unpriced_calls += unpriced_calls

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        if _live[0] is self:
            line = cut(encodable(self._status(), self._stream), columns_of(self._stream) - 1)
            screen.show_status(self._stream, painted(line, DIM if self._colour else None))

    def _status(self) -> str:
        parts = [
            f"{self._ended:,}/{len(self._rows):,} chats" + (f" ({self._failed:,} failed)" if self._failed else ""),
            duration(time.monotonic() - self._began),
            counted(self._tokens, "token"),
            dollars(self._usd, self._unpriced_calls),
        ]
        if running := list(self._running):
            parts.append(f"{len(running):,} running: {', '.join(map(one_line, running[:20]))}")
        return " | ".join(parts)

    def _table(self) -> str:
        chosen = set(
            sorted(self._rows, key=lambda chat: self._rows[chat].status not in _FIRST_IN_THE_TABLE)[:MOST_ROWS]
        )
        listed = [(cut(one_line(chat), 36), row) for chat, row in self._rows.items() if chat in chosen]
        rows = [_cells(name, row) for name, row in listed]
        if unlisted := len(self._rows) - len(listed):
            rows.append([f"({unlisted:,} more)", None, None, None, None])
        total = _Row("", None, time.monotonic() - self._began, self._tokens, self._usd, self._unpriced_calls)
        rows.append(_cells("total", total))
        errors = [
            cut(f"{name}: {one_line(row.error)}", columns_of(self._stream) - 1) for name, row in listed if row.error
        ]
        return "\n".join([table(("chat", "status", "time", "tokens", "cost"), rows, colour=self._colour), *errors])


def _cells(name: str, row: _Row) -> list[str | None]:
    return [
        name,
        row.status,
        None if row.seconds is None else duration(row.seconds),
        f"{row.tokens:,}",
        dollars(row.usd, row.unpriced_calls),
    ]
