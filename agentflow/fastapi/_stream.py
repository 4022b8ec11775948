"""A run's events as server-sent events."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from contextlib import aclosing
from typing import Literal

import anyio
from fastapi import HTTPException, Response
from starlette.background import BackgroundTask
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from .._runtime import RunHandle
from .._runtime.following import ENDED
from .._store import control
from .._store.store import check_count
from .._values.errors import AgentflowError, ConfigError
from .._values.events import Event, Token, taken_apart
from ._bodies import as_json, public_event
from ._lifespan import shutdown
from ._refusals import refusal

OnDisconnect = Literal["detach", "cancel"]

logger = logging.getLogger("agentflow")


class EventStream(Response):
    """A response that sends a run's events until the run ends, each as one line of JSON.

    It begins past the request's `Last-Event-ID`, or else past `after`. When the client leaves, the run goes on,
    unless `on_disconnect` is "cancel". A comment goes out every `keep_alive` seconds.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        run: RunHandle,
        *,
        after: int = 0,
        on_disconnect: OnDisconnect = "detach",
        keep_alive: float = 15.0,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        background: BackgroundTask | None = None,
    ) -> None:
        check_stream_options(on_disconnect, keep_alive)
        self._run, self._after = run, check_count("after", after)
        self._on_disconnect, self._keep_alive = on_disconnect, keep_alive
        self._is_client_gone = False
        self.status_code, self.background = status_code, background
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no", **(headers or {})})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_id = Headers(scope=scope).get("last-event-id")
        after = _cursor(last_id) if last_id else self._after
        if await self._has_ended_at(after) and last_id:
            await Response(status_code=204)(scope, receive, send)  # which stops a browser from reconnecting
        else:
            await self._stream(after, receive, send)
        if self.background is not None:
            await self.background()

    async def _has_ended_at(self, after: int) -> bool:
        if not after:
            return False
        try:
            state = await control.state(*self._run._where)
        except AgentflowError as error:
            raise refusal(error) from None
        if after > state.last_seq:
            raise HTTPException(422, f"The cursor {after} is past the run's last event, {state.last_seq}.")
        return after == state.last_seq and state.status in ENDED

    async def _stream(self, after: int, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            async with anyio.create_task_group() as group:
                group.start_soon(self._watch_client, receive, group.cancel_scope)
                group.start_soon(self._send_comments, send)
                with shutdown.cutting(group.cancel_scope):
                    await self._send_events(after, send)
                group.cancel_scope.cancel()
            if not self._is_client_gone:
                await send({"type": "http.response.body", "body": b""})
        except* OSError:  # how some servers say that the client has left
            self._is_client_gone = True
        finally:
            if self._is_client_gone and self._on_disconnect == "cancel":
                await self._cancel_run()

    async def _cancel_run(self) -> None:
        try:
            await self._run._request_cancel()
        except AgentflowError as error:
            logger.warning("Run %r lost its client, and could not be cancelled: %s", self._run.id, error)

    async def _send_events(self, after: int, send: Send) -> None:
        try:
            async with aclosing(self._run._follower.batches(after)) as batches:
                async for batch in batches:
                    await _send_text(send, "".join(map(_frame, batch)))
        except AgentflowError as error:  # the client reconnects, and gets a status for it then
            logger.warning("The event stream of run %r broke off: %s", self._run.id, error)

    async def _send_comments(self, send: Send) -> None:
        while True:
            await anyio.sleep(self._keep_alive)
            await _send_text(send, ": keep-alive\n\n")

    async def _watch_client(self, receive: Receive, streaming: anyio.CancelScope) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._is_client_gone = True
        streaming.cancel()


def check_stream_options(on_disconnect: object, keep_alive: object) -> None:
    if on_disconnect not in ("detach", "cancel"):
        raise ConfigError(f"`on_disconnect` must be 'detach' or 'cancel', not {on_disconnect!r:.80}.")
    if not (isinstance(keep_alive, int | float) and keep_alive > 0):
        raise ConfigError(f"`keep_alive` must be a number of seconds above 0, not {keep_alive!r:.80}.")


def _cursor(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise HTTPException(422, f"Last-Event-ID must be the `seq` of an event, not {text!r:.80}.")
    return int(text)


def _frame(event: Event) -> str:
    # A token has no id, since it cannot be sent again. With no `event:` line, all reach a browser's `onmessage`.
    if type(event) is Token:
        return "".join(f"data: {as_json(token)}\n\n" for token in taken_apart(event))
    return f"id: {event.seq}\ndata: {as_json(public_event(event))}\n\n"


async def _send_text(send: Send, text: str) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
