"""A flow behind the protocols of chat front ends. FastAPI reads annotations here, so none is postponed."""

import json
import time
import uuid
from collections.abc import Callable, Collection, Coroutine
from contextlib import aclosing, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Message, Receive, Scope, Send

from .._queue.inputs import BadRequest
from .._replay.journal import digest
from .._runtime import RunHandle, Runtime
from .._store import control
from .._values.errors import AgentflowError, AlreadyAnswered, ConfigError, RunBusy, RunNotFound
from .._values.events import Question
from . import _protocols as protocols
from ._access import Dependency, NoScope, require_approver, tenant_dependency
from ._lifespan import lifespan
from ._only_chat import returns_its_only_chat
from ._protocols import AgUiRequest, AiSdkRequest, CompletionRequest
from ._refusals import guarded_route
from ._routes import check_router_options
from ._stream import EventStream, OnDisconnect, logger
from ._turn import Turn, Writer


def chat_router(
    runtime: Runtime,
    flow: str,
    *,
    scope: Dependency | NoScope,
    approver: Dependency | None = None,
    speakers: Collection[Any] | None = None,
    waiting_text: str = "This is waiting for a person, and will go on once they have answered.",
    on_disconnect: OnDisconnect = "detach",
    keep_alive: float = 15.0,
    max_body_bytes: int = 2**20,
) -> APIRouter:
    """Serve a flow that takes `message` at `/v1/chat/completions`, `/v1/models`, `/ag-ui` and `/ai-sdk`.

    The flow's value is the answer. The words and tool calls of the `speakers`, which are agents or their names, reach
    the client as they come. By default those are all agents if the flow only returns one chat's summary and the runtime
    has no middleware, and else none.

    Chat Completions has no approvals, so there a turn that waits ends with `waiting_text`.

    The other arguments are those of `router`.

    If a retried call says something else, AG-UI and AI SDK clients get the new text in place of the old, and a Chat
    Completions stream ends with the error `answer_replaced`. A completion's id is `chatcmpl-` and the run's id. AG-UI
    refuses a call with the payload `{"approved": false, "reason": "..."}`.
    """
    check_router_options(approver, on_disconnect, keep_alive, max_body_bytes)
    chat = _Chat(runtime, flow, approver, speakers)
    Tenant = Annotated[str | None, Depends(tenant_dependency(scope))]
    guarded, created = guarded_route(max_body_bytes), int(time.time())
    routes = APIRouter(tags=["chat"], lifespan=lifespan(runtime), route_class=guarded)

    def streamed(turn: Turn, **headers: str) -> Response:
        return _TurnStream(turn, on_disconnect=on_disconnect, keep_alive=keep_alive, headers=headers)

    async def list_models(tenant: Tenant) -> Response:
        """The flow, as the only model."""
        model = {"id": flow, "object": "model", "created": created, "owned_by": "agentflow"}
        return _json({"object": "list", "data": [model]})

    async def complete_chat(body: CompletionRequest, tenant: Tenant) -> Response:
        """OpenAI's Chat Completions. The earlier messages are the history."""
        if body.model != flow:
            raise HTTPException(404, f"There is no model {body.model!r:.80}. The model is {flow!r}.")
        own = {"history": body.history() or None}
        run = await runtime._start(flow, own, inputs={"message": body.message()}, scope=tenant)
        writer = protocols.CompletionWriter(body, run.id, waiting_text)
        if body.stream:
            return streamed(Turn(run, writer, chat.speakers))
        async for _ in Turn(run, writer, speakers=()).steps():
            pass
        if writer.error is None:
            return _json(writer.completion())
        # OpenAI's clients would otherwise ask again, and the flow's tools would run again.
        status = 429 if writer.error["error"]["code"] == "over_budget" else 500
        return _json(writer.error, status, {"X-Should-Retry": "false"})

    as_openai = _with_openai_errors(guarded)
    routes.add_api_route("/v1/models", list_models, route_class_override=as_openai)
    routes.add_api_route("/v1/chat/completions", complete_chat, methods=["POST"], route_class_override=as_openai)

    @routes.post("/ag-ui")
    async def run_agent(body: AgUiRequest, tenant: Tenant, request: Request) -> Response:
        """AG-UI. The thread is the session, so only the last message and `resume` are read."""
        return streamed(await chat.turn(request, body, tenant, body.thread_id, protocols.AgUiWriter(body)))

    @routes.post("/ai-sdk")
    async def send_message(body: AiSdkRequest, tenant: Tenant, request: Request) -> Response:
        """The AI SDK's UI message stream. The chat's id is the session, so only the last message is read."""
        turn = await chat.turn(request, body, tenant, body.id, protocols.AiSdkWriter())
        return streamed(turn, **{"X-Vercel-AI-UI-Message-Stream": "v1"})

    return routes


class _Chat:
    """The turns of conversations that are kept as sessions."""

    def __init__(
        self, runtime: Runtime, flow: str, approver: Dependency | None, speakers: Collection[Any] | None
    ) -> None:
        function = runtime._setup.flows.functions.get(flow)
        if function is None:
            raise ConfigError(f"`flow` must be the name of an @agentflow.flow of this Runtime, not {flow!r:.80}.")
        is_needed = {field.alias: field.is_required() for field in function.inputs_model.model_fields.values()}
        if is_needed.pop("message", None) is None or any(is_needed.values()):
            raise ConfigError(f"A chat's flow must take `message` and need no other input, unlike {function}.")
        if speakers is not None and not isinstance(speakers, list | tuple | set | frozenset):
            raise ConfigError(f"`speakers` must be a list of agents or their names, not {speakers!r:.80}.")
        self._runtime, self._flow, self._approver = runtime, flow, approver
        self.speakers: set[str] | None = {str(getattr(speaker, "name", speaker)) for speaker in speakers or ()}
        # Middleware gets a reply only after its tokens have left, and may be there to take text out of it.
        has_middleware = bool(runtime._setup.flows._defaults.middleware)
        if speakers is None and not has_middleware and returns_its_only_chat(function.function):
            self.speakers = None

    async def turn(
        self, request: Request, body: AgUiRequest | AiSdkRequest, tenant: str | None, session: str, writer: Writer
    ) -> Turn:
        responses = body.responses()
        if not responses or (responses[0].is_message and not await self._is_open(responses[0], tenant, session)):
            return Turn(await self._start(*body.message(), tenant, session), writer, self.speakers)
        run = await self._run_of(responses[0], tenant, session)
        seen = [await self._answer(request, run, response) for response in responses]
        return Turn(run, writer, self.speakers, seen)

    async def _run_of(self, response: protocols.Response, tenant: str | None, session: str) -> RunHandle:
        run = await self._runtime.get(response.question_id.partition(":")[0], scope=tenant)
        spec = await control.spec(*run._where)
        if (spec.flow, spec.session) != (self._flow, session):
            raise RunNotFound(f"This conversation has no question {response.question_id!r:.80}.")
        return run

    async def _is_open(self, response: protocols.Response, tenant: str | None, session: str) -> bool:
        with suppress(RunNotFound):
            run = await self._run_of(response, tenant, session)
            return any(f"{run.id}:{question.id}" == response.question_id for question in await run.questions())
        return False

    async def _start(self, message_id: Any, message: protocols.Content, tenant: str | None, session: str) -> RunHandle:
        """A message that is sent again joins its run, so that no tool runs twice."""
        key = [self._flow, session, message_id or uuid.uuid4().hex, message]
        inputs = {"message": message}
        run = await self._runtime.start(self._flow, run_id=digest(key), inputs=inputs, scope=tenant, session=session)
        if run._was_joined and await run.status() in ("failed", "cancelled"):
            with suppress(RunBusy):
                await run.resume()
        return run

    async def _answer(self, request: Request, run: RunHandle, response: protocols.Response) -> str:
        """Returns the question's id. If someone else has answered it, that answer stands."""
        question = await control.question(*run._where, response.question_id.removeprefix(f"{run.id}:"))
        if any(other.id == question.id for other in await run.questions()):
            if question.kind == "approval":
                await require_approver(self._approver, request)
            with suppress(AlreadyAnswered):
                await _deliver(run, question, response)
        return question.id


async def _deliver(run: RunHandle, question: Question, response: protocols.Response) -> None:
    if question.kind != "approval":
        if isinstance(response.text, str) and response.approved is None:
            await run.answer(question.id, response.text)
        elif response.approved is False:
            await run.cancel()
        else:
            raise BadRequest("The answer to this question must be text.")
    elif response.approved is None:
        raise BadRequest("The answer to an approval must have `approved`, which is true or false.")
    elif response.approved:
        await run.approve(question.id)
    else:
        await run.reject(str(response.text or ""), question.id)


class _TurnStream(EventStream):
    def __init__(self, turn: Turn, **options: Any) -> None:
        super().__init__(turn.run, **options)
        self._turn = turn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_ending(message: Message) -> None:
            # Clients take a stream that just stops for a whole answer.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                self._turn.cut_off()
                message["body"] = self._new_frames()
            await send(message)

        await self._stream(0, receive, send_with_ending)

    async def _send_events(self, after: int, send: Send) -> None:
        try:
            async with aclosing(self._turn.steps()) as steps:
                async for _ in steps:
                    if self._turn.writer.is_over:
                        return  # The last frames leave with the end, so that a client who hangs up cancels nothing.
                    if body := self._new_frames():
                        await send({"type": "http.response.body", "body": body, "more_body": True})
        except AgentflowError as error:
            logger.warning("The stream of run %r broke off: %s", self._run.id, error)

    def _new_frames(self) -> bytes:
        body = "".join(self._turn.writer.frames).encode()
        self._turn.writer.frames.clear()
        return body


def _with_openai_errors(base: type[APIRoute]) -> type[APIRoute]:
    class OpenAiRoute(base):  # type: ignore[valid-type,misc]
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle: Callable[[Request], Coroutine[Any, Any, Response]] = super().get_route_handler()

            async def translating(request: Request) -> Response:
                try:
                    return await handle(request)
                except HTTPException as error:
                    kind = "invalid_request_error" if error.status_code < 500 else "server_error"
                    return _json(protocols.completion_error(error.detail, kind=kind), error.status_code, error.headers)

            return translating

    return OpenAiRoute


def _json(body: Any, status_code: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(body), status_code, headers, media_type="application/json")
