"""Replies that models are still writing. Tokens are not stored, so the viewer follows a run while a page asks."""

from __future__ import annotations

import asyncio
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from .._runtime import Runtime
from .._store import Store, control
from .._store.codec import chat_key
from .._values.errors import AgentflowError
from .._values.events import CallCost, ChatEnded, ChatStarted, Event, Retry, RunResumed, Token

IDLE_SECONDS = 5.0
SHOWN_CHARACTERS = 2000
EVENTS_BACK = 1000
"""A reply that is under way is sent whole only to a reader that starts before its call."""


@dataclass(slots=True)
class _Followed:
    asked_at: float = 0.0
    replies: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)
    """By chat and call."""

    def note(self, event: Event) -> None:
        chat = chat_key(event.chat_id)
        if isinstance(event, Token):
            empty = {"call_id": event.call_id, "agent": event.agent, "text": ""}
            reply = self.replies.setdefault(chat, {}).setdefault(event.call_id, empty)
            reply["text"] = (reply["text"] + event.text)[-SHOWN_CHARACTERS:]
        elif isinstance(event, CallCost | Retry):
            self.replies.get(chat, {}).pop(event.call_id, None)
        elif isinstance(event, ChatStarted | ChatEnded):
            self.replies.pop(chat, None)
        elif isinstance(event, RunResumed):
            self.replies.clear()


class Replies:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._followed: dict[tuple[str, str | None], _Followed] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def of(self, run_id: str, scope: str | None, chat: str) -> list[dict[str, Any]]:
        """The end of each reply so far. The first look at a run starts to follow it, and finds nothing."""
        if (run_id, scope) not in self._followed:
            self._followed[run_id, scope] = _Followed()
            task = asyncio.create_task(self._follow_while_asked(run_id, scope), name="agentflow-viewer-replies")
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        followed = self._followed[run_id, scope]
        followed.asked_at = time.monotonic()
        return list(followed.replies.get(chat, {}).values())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow_while_asked(self, run_id: str, scope: str | None) -> None:
        followed = self._followed[run_id, scope]
        following = asyncio.create_task(self._follow(run_id, scope, followed))
        try:
            while time.monotonic() < followed.asked_at + IDLE_SECONDS and not following.done():
                await asyncio.sleep(1)
        finally:
            del self._followed[run_id, scope]
            following.cancel()
            await asyncio.wait([following])

    async def _follow(self, run_id: str, scope: str | None, followed: _Followed) -> None:
        # The page's other requests report a store that fails or a run that is gone.
        with suppress(AgentflowError):
            state = await control.state(self._store, run_id, scope)
            # With no flows, a Runtime takes up no run and only listens.
            async with Runtime({}, self._store) as runtime:
                run = await runtime.get(run_id, scope=scope)
                async with aclosing(run.events(max(state.last_seq - EVENTS_BACK, 0))) as events:
                    async for event in events:
                        followed.note(event)
