"""The routes. FastAPI reads their annotations, which name local values, so those are not postponed here."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse

from .._queue.inputs import BadRequest
from .._runtime import RunHandle, Runtime
from .._store import control
from .._values.errors import AgentflowError, ConfigError, RunNotFound
from .._values.events import Event
from .._values.results import RunStatus
from ._access import Dependency, NoScope, require_approver, tenant_dependency
from ._bodies import (
    AnswerRequest,
    Problem,
    ResumeRequest,
    RunDetail,
    RunInfo,
    StartRequest,
    as_json,
    detail_of,
    info_of,
    start_request,
)
from ._lifespan import lifespan
from ._refusals import flow_failure, guarded_route
from ._stream import EventStream, OnDisconnect, check_stream_options


class _EventsInOpenApi(JSONResponse):
    """FastAPI describes the body of any other class as a string, which no event would fit."""

    media_type = EventStream.media_type


def router(
    runtime: Runtime,
    *,
    scope: Dependency | NoScope,
    approver: Dependency | None = None,
    on_disconnect: OnDisconnect = "detach",
    keep_alive: float = 15.0,
    max_body_bytes: int = 2**20,
) -> APIRouter:
    """Routes under `/runs` to start, list, read, follow, answer, cancel and resume runs.

    `scope` is a FastAPI dependency that authenticates the caller and returns their tenant. None is a 401, and
    `NO_SCOPE` stands for the runs that have no scope. `approver` is a dependency that raises for whoever may not
    approve a tool call. Without one, an answer to an approval is a 403.

    The router brings the runtime's lifespan with it. Routes that you add to it get its limit on bodies, and its
    statuses for agentflow's errors.

    An unknown flow, run or question is a 404, and so is another tenant's run. An id that has other inputs, a second
    answer and resuming a running run are a 409. A body above `max_body_bytes` is a 413, a full queue a 429, and a store
    that is down a 503. A function that makes a queue can refuse its inputs with a `ValueError`, which is a 422.
    """
    check_router_options(approver, on_disconnect, keep_alive, max_body_bytes)
    tenant_of = tenant_dependency(scope)
    routes = APIRouter(
        tags=["runs"],
        lifespan=lifespan(runtime),
        route_class=guarded_route(max_body_bytes),
        responses={"4XX": {"model": Problem}, "5XX": {"model": Problem}},
    )

    async def run_of(run_id: str, tenant: Annotated[str | None, Depends(tenant_of)]) -> RunHandle:
        return await runtime.get(run_id, scope=tenant)

    _add_collection(routes, runtime, tenant_of)
    _add_reading(routes, runtime, run_of, on_disconnect, keep_alive)
    _add_actions(routes, run_of, approver)
    return routes


def check_router_options(approver: object, on_disconnect: object, keep_alive: object, max_body_bytes: object) -> None:
    check_stream_options(on_disconnect, keep_alive)
    if approver is not None and not callable(approver):
        raise ConfigError(f"`approver` must be a FastAPI dependency, not {approver!r:.80}.")
    if type(max_body_bytes) is not int or max_body_bytes < 1:
        raise ConfigError(f"`max_body_bytes` must be a whole number above 0, not {max_body_bytes!r:.80}.")


def _add_collection(routes: APIRouter, runtime: Runtime, tenant_of: Callable[..., Any]) -> None:
    start_body = start_request(runtime._setup.flows.functions)

    @routes.post("/runs", response_model=RunInfo, status_code=202)
    async def start_run(
        body: start_body,  # type: ignore[valid-type]
        tenant: Annotated[str | None, Depends(tenant_of)],
    ) -> Response:
        """Start a run, or join the one that has this id."""
        return await _info(await _start(runtime, body, tenant), status_code=202)

    @routes.get("/runs", response_model=list[RunInfo])
    async def list_runs(
        tenant: Annotated[str | None, Depends(tenant_of)],
        status: RunStatus | None = None,
        flow: str | None = None,
        limit: Annotated[int, Query(ge=1, le=500)] = 100,
        before: Annotated[str | None, Query(description="The last `run_id` of the previous page.")] = None,
    ) -> Response:
        """The caller's runs, newest first."""
        try:  # the store's own cursor would tell how many runs other tenants have
            cursor = None if before is None else (await control.summary(runtime.store, before, tenant)).cursor
        except RunNotFound:
            raise BadRequest(f"`before` must be the id of one of your runs, not {before!r:.80}.") from None
        runs = await runtime.store.runs(status=status, scope=tenant, flow=flow, limit=limit, before=cursor)
        return _json(f"[{','.join(as_json(info_of(run)) for run in runs)}]")


def _add_reading(
    routes: APIRouter, runtime: Runtime, run_of: Callable[..., Any], by_default: OnDisconnect, keep_alive: float
) -> None:
    @routes.get("/runs/{run_id}", response_model=RunDetail)
    async def get_run(run: Annotated[RunHandle, Depends(run_of)]) -> Response:
        """The run with its chats' results and its open questions."""
        await run.status()  # lets a run that only waits be parked
        return _json(as_json(detail_of(*await control.with_questions(*run._where))))

    @routes.get("/runs/{run_id}/events", response_class=_EventsInOpenApi, responses={200: {"model": Event}})
    async def follow_run(
        run: Annotated[RunHandle, Depends(run_of)],
        after: Annotated[int, Query(ge=0, lt=2**63)] = 0,
        on_disconnect: OnDisconnect = by_default,
        last_event_id: Annotated[str | None, Header(description="Takes the place of `after`.")] = None,
    ) -> Response:
        """Server-sent events, one on each `data:` line, until the run ends."""
        return EventStream(run, after=after, on_disconnect=on_disconnect, keep_alive=keep_alive)


def _add_actions(routes: APIRouter, run_of: Callable[..., Any], approver: Dependency | None) -> None:
    @routes.post("/runs/{run_id}/answers", response_model=RunInfo)
    async def answer_question(
        run: Annotated[RunHandle, Depends(run_of)], body: AnswerRequest, request: Request
    ) -> Response:
        """The first answer wins, and a later one gets a 409. Only an approver may answer an approval."""
        question = await control.question(*run._where, body.question_id)
        if question.kind == "approval":
            await require_approver(approver, request)
        await run.answer(body.question_id, body.answer)
        return await _info(run)

    @routes.post("/runs/{run_id}/cancel", response_model=RunInfo)
    async def cancel_run(run: Annotated[RunHandle, Depends(run_of)]) -> Response:
        """Stop the run. One that has ended stays as it is."""
        await run.cancel()
        return await _info(run)

    @routes.post("/runs/{run_id}/resume", response_model=RunInfo)
    async def resume_run(run: Annotated[RunHandle, Depends(run_of)], body: ResumeRequest | None = None) -> Response:
        """Go on with a failed, cancelled or over-budget run, under the caps that it has."""
        await run.resume()
        return await _info(run)


async def _start(runtime: Runtime, body: StartRequest, tenant: str | None) -> RunHandle:
    run_id = body.run_id
    if run_id is not None and (not run_id.isprintable() or "/" in run_id or run_id in (".", "..")):
        raise BadRequest(f"`run_id` must be printable text that can be one part of a path, not {run_id!r:.80}.")
    try:
        return await runtime.start(body.flow, run_id=run_id, inputs=body.inputs, scope=tenant)
    except (AgentflowError, HTTPException):
        raise
    except Exception as error:
        raise flow_failure(body.flow, error) from error


async def _info(run: RunHandle, status_code: int = 200) -> Response:
    return _json(as_json(info_of(await control.summary(*run._where))), status_code)


def _json(text: str, status_code: int = 200) -> Response:
    return Response(text, status_code, media_type="application/json")
