"""The viewer's routes: its page, and the JSON that the page polls."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from importlib.resources import files
from pathlib import PurePath
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from .._store import Store, control
from .._store.reports import AnyScope
from .._values.approvals import UnclearAnswer
from .._values.budget import Budget
from .._values.errors import AgentflowError, AlreadyAnswered, ConfigError, RunBusy, RunNotFound
from .._values.results import RunStatus
from .._values.secrets import scrub
from . import reading, shapes
from .access import Access, Refused
from .replies import Replies
from .reports import Reports

RUNS_A_PAGE = 30
QUESTIONS_SHOWN = 100
MAX_ANSWER_BYTES = 1_000_000

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; media-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# Not `mimetypes`: on Windows it can call a script plain text, which browsers refuse to run.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATUSES = {RunNotFound: 404, AlreadyAnswered: 409, RunBusy: 409, UnclearAnswer: 422, ConfigError: 400}

Body = TypeVar("Body", bound=BaseModel)
Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(store: Store, access: Access, *, scope: str | None = None, read_only: bool = False) -> Starlette:
    """Keep the store open while it serves."""
    api = _Api(store, scope, read_only)
    reads = (api.runs, api.run, api.chat, api.costs, api.inbox, *Reports(store, scope).reads)
    details = (api.question, api.replies, api.calls, api.request, api.request_body, api.file)
    writes = (api.answers, api.cancel, api.resume, api.settle)
    return Starlette(
        routes=[
            *(Route(f"/api/{read.__name__}", _as_json(access, read)) for read in (*reads, *details)),
            *(Route(f"/api/{write.__name__}", _as_json(access, write), methods=["POST"]) for write in writes),
            Route("/{name:path}", _page_files(access)),
        ],
        exception_handlers={Refused: _explain, AgentflowError: _explain},
        lifespan=api.lifespan,
    )


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Answer(_Body):
    question_id: str
    text: str


class _Resumption(_Body):
    budget: Budget = Field(default_factory=Budget)


class _Settlement(_Body):
    call_id: str
    result: str | None = None
    retry: bool = False


class _Api:
    def __init__(self, store: Store, scope: str | None, read_only: bool) -> None:
        self._store, self._read_only = store, read_only
        self._scope: AnyScope = ... if scope is None else scope
        self._replies = Replies(store)

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        await self._replies.close()

    async def runs(self, request: Request) -> Any:
        status = cast(RunStatus | None, request.query_params.get("status"))
        before = _number(request, "before") or None
        found = await self._store.runs(status=status, scope=self._scope, limit=RUNS_A_PAGE + 1, before=before)
        return {
            "runs": await self._store._read(lambda tx: reading.listed(tx, found[:RUNS_A_PAGE])),
            "more": len(found) > RUNS_A_PAGE,
            "store": PurePath(str(self._store)).name,
            "scope": None if self._scope is ... else self._scope,
        }

    async def run(self, request: Request) -> Any:
        run_id, scope = self._named_run(request)
        after = _number(request, "after")
        wholes = {"whole_ledger": "ledger" in request.query_params, "whole_plan": "plan" in request.query_params}
        progress = await reading.progress(self._store, run_id, scope, after, **wholes)
        return progress | {"read_only": self._read_only}

    async def chat(self, request: Request) -> Any:
        chat, after = _text(request, "chat"), _number(request, "after")
        return await reading.transcript(self._store, *self._named_run(request), chat, after)

    async def costs(self, request: Request) -> Any:
        run_id, scope = self._named_run(request)
        return [asdict(line) for line in await self._store.ledger(by=("agent", "model"), scope=scope, run_id=run_id)]

    async def inbox(self, request: Request) -> Any:
        found = await control.inbox(self._store, scope=self._scope, limit=QUESTIONS_SHOWN + 1)
        return {
            "questions": [shapes.open_question(entry) for entry in found[:QUESTIONS_SHOWN]],
            "more": len(found) > QUESTIONS_SHOWN,
            "read_only": self._read_only,
        }

    async def question(self, request: Request) -> Any:
        return await reading.fate(self._store, *self._named_run(request), _text(request, "id"))

    async def replies(self, request: Request) -> Any:
        return self._replies.of(*self._named_run(request), _text(request, "chat"))

    async def calls(self, request: Request) -> Any:
        return await reading.calls(self._store, *self._named_run(request), _text(request, "chat"))

    async def request(self, request: Request) -> Any:
        return {"fields": list(shapes.flattened(await self.request_body(request)))}

    async def request_body(self, request: Request) -> Any:
        chat, request_id = _text(request, "chat"), _text(request, "id")
        return await reading.request_body(self._store, *self._named_run(request), chat, request_id)

    async def file(self, request: Request) -> Any:
        run, number = self._named_run(request), _number(request, "number")
        if "said" in request.query_params:
            file = await reading.session_file(self._store, *run, _number(request, "said"), number)
        else:
            file = await reading.file(self._store, *run, _number(request, "seq"), number)
        return Response(file.data, media_type=file.media_type, headers=_HEADERS)

    async def answers(self, request: Request) -> Any:
        answer = await self._change_in(request, _Answer)
        await control.answer(self._store, *self._named_run(request), answer.question_id, answer.text)
        return {}

    async def cancel(self, request: Request) -> Any:
        await self._change_in(request, _Body)
        return {"cancelled": await control.cancel(self._store, *self._named_run(request))}

    async def resume(self, request: Request) -> Any:
        caps = asdict((await self._change_in(request, _Resumption)).budget)
        run_id, scope = self._named_run(request)
        state = await control.state(self._store, run_id, scope)
        if state.flow is None:
            raise Refused(400, "No Runtime has this run's flow. Use `agentflow resume`, or run its program again.")
        if state.status not in ("failed", "cancelled", "over_budget"):
            raise Refused(409, f"Run {run_id!r} is {state.status}, so there is nothing to resume.")
        has_caps = any(cap is not None for cap in caps.values())
        await control.reopen(self._store, run_id, scope, {"budget": caps} if has_caps else None)
        return {}

    async def settle(self, request: Request) -> Any:
        given = await self._change_in(request, _Settlement)
        run_id, scope = self._named_run(request)
        result = ... if given.result is None else given.result
        await self._store.resolve_tool(run_id, given.call_id, result=result, retry=given.retry, scope=scope)
        return {}

    async def _change_in(self, request: Request, kind: type[Body]) -> Body:
        if self._read_only:
            raise Refused(403, "This viewer is read-only.")
        return await _body_of(request, kind)

    def _named_run(self, request: Request) -> tuple[str, str | None]:
        """Ids travel in the query, where a slash or a dot means nothing."""
        scope = request.query_params.get("scope")
        if self._scope is not ... and scope != self._scope:
            raise RunNotFound(f"This viewer was started with --scope, and shows only the scope {self._scope!r}.")
        return _text(request, "run"), scope


def _text(request: Request, name: str) -> str:
    if not (value := request.query_params.get(name)):
        raise Refused(400, f"`{name}` is missing.")
    return value


def _number(request: Request, name: str) -> int:
    value = request.query_params.get(name, "0")
    if not re.fullmatch(r"[0-9]{1,18}", value):
        raise Refused(400, f"`{name}` must be a whole number that is not negative.")
    return int(value)


async def _body_of(request: Request, kind: type[Body]) -> Body:
    # No form can send this type, and no other site's script can without asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refused(415, "The body must be sent as application/json.")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_ANSWER_BYTES:
                raise Refused(413, f"The body can take at most {MAX_ANSWER_BYTES:,} bytes.")
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "body"
        raise Refused(400, f"`{place:.80}` is not valid: {first['msg']}") from None
    except ClientDisconnect:
        raise Refused(400, "The body was cut off.") from None


def _as_json(access: Access, work: Callable[[Request], Awaitable[Any]]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        access.check_site(request.headers)
        access.check_caller(request.headers)
        value = await work(request)
        return value if isinstance(value, Response) else _json(value)

    return endpoint


def _page_files(access: Access) -> Endpoint:
    """From a table, so that no request names a path on disk."""
    table = {
        file.name: (file.read_bytes(), media_type)
        for file in (files(__package__) / "static").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    async def endpoint(request: Request) -> Response:
        access.check_site(request.headers)
        if (found := table.get(request.path_params["name"] or "index.html")) is None:
            raise Refused(404, "There is no such page.")
        return Response(found[0], media_type=found[1], headers=_HEADERS)

    return endpoint


async def _explain(_: Request, error: Exception) -> Response:
    known = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)
    return _json({"error": scrub(str(error))}, error.status if isinstance(error, Refused) else known)


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, since a model's text may hold lone surrogates."""
    return Response(json.dumps(value, separators=(",", ":")), status, _HEADERS, "application/json")
