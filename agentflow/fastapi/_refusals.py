"""Turning bad requests and our errors into responses, inside the router, so that the app's own handlers stay."""

from __future__ import annotations

import logging
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.types import Message

from .._runtime.flows import BadRequest, UnknownFlow
from .._services.store.control import QueueFull
from .._values.errors import AgentflowError, AlreadyAnswered, RunBusy, RunChanged, RunNotFound, StoreError

_STATUSES: dict[type[AgentflowError], int] = {
    UnknownFlow: 404,
    BadRequest: 422,
    RunNotFound: 404,
    QueueFull: 429,
    RunBusy: 409,
    RunChanged: 409,
    AlreadyAnswered: 409,
}
_RETRY = {"Retry-After": "5"}
MOST_FAULTS = 10

logger = logging.getLogger("agentflow")


def refusal(error: AgentflowError) -> HTTPException:
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return HTTPException(status, str(error), _RETRY if status == 429 else None)
    logger.error("A request failed.", exc_info=error)
    if isinstance(error, StoreError):
        return HTTPException(503, "The store is not available. Try again later.", _RETRY)
    return HTTPException(500, "The service is not set up for this request. Its log has the cause.")


def faults_of(found: Any) -> str:
    """Pydantic's findings in one sentence, without the values, which may be large or not JSON."""
    faults = (f"{'.'.join(map(str, fault['loc'])):.100}: {fault['msg']:.200}" for fault in found[:MOST_FAULTS])
    return "; ".join(faults).encode(errors="backslashreplace").decode()


def guarded_route(max_body_bytes: int) -> type[APIRoute]:
    class GuardedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                try:
                    return await handle(_limited(request, max_body_bytes))
                except RequestValidationError as error:
                    raise HTTPException(422, faults_of(error.errors())) from None
                except AgentflowError as error:
                    raise refusal(error) from None

            return guarded

    return GuardedRoute


def _limited(request: Request, most: int) -> Request:
    received = 0

    def check(size: float) -> None:
        if size > most:
            raise HTTPException(413, f"The body is larger than the limit of {most} bytes.")

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        check(received)
        return message

    if (declared := request.headers.get("content-length", "")).isdecimal():
        check(float(declared))
    return Request(request.scope, receive)
