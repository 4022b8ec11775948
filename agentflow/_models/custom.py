"""A call to a program's own client: a `Model`, or one in AutoGen's `ModelClient` protocol."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import anyio

from .._concurrency import bridge
from .._values.calls import NATIVE, Attempt, Caller, ModelReply, ModelRequest
from .._values.errors import AgentflowError, ContextOverflow, ModelError, ModelTimeout, ModelUnavailable
from .._values.files import parts_in
from .._values.messages import Message, copied
from .._values.secrets import scrub
from .._values.usage import Usage
from .config import CLIENT_KEYS, CustomTarget, own_limit
from .failures import FINISHES, Failure, failure_of_finish, from_status
from .media_tokens import extra_tokens
from .output_limit import AskAgain
from .rate_limit import Permit
from .retry import Call
from .trimming import estimate

PROVIDER = "custom"
FRAMING_TOKENS = 64


class CustomCall(Call):
    target: CustomTarget

    def __init__(self, target: CustomTarget, request: ModelRequest, caller: Caller) -> None:
        super().__init__(target, request, caller, own_limit(target.config))
        self._streams = target.config.get("stream")
        if self._streams is None:
            self._streams = caller.wants_tokens

    def prepare(self) -> Attempt:
        request, price = self.request, self.target.price
        params = {key: value for key, value in self.target.config.items() if key not in CLIENT_KEYS}
        for name in ("tools", "functions"):
            params.pop(name, None)
            if request.options.get(name):
                params[name] = request.options[name]
        params["messages"] = [{k: v for k, v in message.items() if k != NATIVE} for message in request.messages]
        if request.output_schema:
            details = {"name": "output", "schema": request.output_schema}
            params["response_format"] = {"type": "json_schema", "json_schema": details}
        self._params = params
        body = _encoded(params)
        tokens = len(body) + FRAMING_TOKENS
        if files := [part for message in request.messages for part in parts_in(message)]:
            tokens += extra_tokens(files, self.target.model, self.window)
        quote = self.output_limit.quote(tokens, price.ceiling if price else None)
        return Attempt(PROVIDER, self.target.model, quote, body, settings=params)

    async def send(self, attempt: Attempt, permit: Permit, limit: int | None) -> ModelReply:
        params, timeout = copied(self._params), self.target.timeout  # Clients edit what they are given.
        self.output_limit.added = limit
        if limit:
            params["max_tokens"] = limit
            attempt.body = _encoded(params)
        await permit.confirm()
        self._call = permit.call
        ask = self._ask_model if "model_client" in self.target.config else self._ask_autogen_client
        # The thread of a sync call can neither run two plain clients at once, nor return from one that hangs.
        needs_a_thread = bool(timeout or self.target.idle_timeout or self.caller.is_parallel)
        self._scope = anyio.move_on_after(timeout)
        self._deadline = self._scope.deadline
        try:
            with self._scope, bridge.sparing_the_caller() if needs_a_thread else nullcontext():
                await ask(attempt, params)
        except Exception as error:
            failure = _failure_of(error)
            if failure is None:
                raise
            raise failure from None
        reply = attempt.reply
        if reply is None and self._scope.deadline < self._deadline:
            raise Failure(f"its stream was silent for {self.target.idle_timeout:g} s (`idle_timeout`).", ModelTimeout)
        if reply is None:
            raise Failure(f"it gave no whole reply within {timeout:g} s (`timeout`).", ModelTimeout)
        permit.heard(200, {})
        ending = failure_of_finish(reply.finish_reason)
        if ending is not None:
            raise ending
        try:
            self.output_limit.check(reply)
        except AskAgain as failure:
            if limit is None:  # The limit is the client's own, so another attempt would meet it too.
                raise Failure(failure.text, ModelError, retry=False) from None
            raise
        return reply

    async def _ask_model(self, attempt: Attempt, params: dict[str, Any]) -> None:
        request = ModelRequest(params.pop("messages"), params, self.request.output_schema, self.request.is_in_group)
        reply, text = await self._call(self.target.client.complete, request), ""
        if isinstance(reply, Iterator | AsyncIterator):
            last, text = await self._read_stream(reply)
            reply = text if last is None else last
        if isinstance(reply, str):
            reply = ModelReply({"role": "assistant", "content": reply})
        if not isinstance(reply, ModelReply):
            raise TypeError(f"`complete` must give a str or a ModelReply, not {type(reply).__name__}.")
        message, usage = _as_message(reply.message), _checked(reply.usage)
        if text and not message["content"]:
            message["content"] = text
        if not (usage.prompt_tokens or usage.completion_tokens):
            usage = replace(usage, prompt_tokens=self.input_estimate(), completion_tokens=estimate(message))
        usage = replace(usage, model=usage.model or self.target.model)
        if self.target.price is not None:
            usage.cost = self.target.price.cost(usage)
        elif not usage.cost:
            usage.unpriced = True
        attempt.reply = replace(reply, message=message, usage=usage, provider=PROVIDER)
        await self._show(message, text)

    async def _ask_autogen_client(self, attempt: Attempt, params: dict[str, Any]) -> None:
        client, price = self.target.client, self.target.price
        response, text = await self._call(client.create, params), ""
        # Any other iterator is a response, which the client's `message_retrieval` reads.
        if inspect.isgenerator(response) or inspect.isasyncgen(response):
            response, text = await self._read_stream(response)
        cost = 0 if price else await self._call(client.cost, response)
        _attach(response, "cost", cost or 0)  # This is where `get_usage` looks for it.
        counted = await self._call(client.get_usage, response) or {}
        usage = Usage("")
        if counted or cost:
            tokens = int(counted.get("prompt_tokens") or 0), int(counted.get("completion_tokens") or 0)
            usage = Usage(
                str(counted.get("model") or self.target.model), *tokens, float(counted.get("cost") or cost or 0)
            )
        if price is not None:
            usage.cost = price.cost(usage)
        _attach(response, "cost", usage.cost)
        said = list(map(_as_message, await self._call(client.message_retrieval, response) or ()))
        message = said[0] if said else _as_message(None)
        attempt.reply = ModelReply(message, usage, PROVIDER, _finish_of(response), alternatives=said[1:], raw=response)
        if not said:
            raise Failure(f"{type(client).__name__}.message_retrieval gave no message.", ModelError, retry=False)
        await self._show(message, text)

    async def _read_stream(self, stream: Iterator[Any] | AsyncIterator[Any]) -> tuple[Any, str]:
        """What it yields besides text, and the text, which listeners get as it comes."""
        items = stream if isinstance(stream, AsyncIterator) else self._off_the_loop(stream)
        response, pieces = None, []
        try:
            self._allow_silence()
            async for item in items:
                if isinstance(item, str):
                    pieces.append(item)
                    if item and self._streams:
                        await self.caller.token(item)
                elif item is not None:  # SDKs give None for the text of a chunk that has none.
                    response = item
                self._allow_silence()
        finally:
            if inspect.isasyncgen(items):
                await items.aclose()
        return response, "".join(pieces)

    async def _off_the_loop(self, items: Iterator[Any]) -> AsyncIterator[Any]:
        end = object()
        while (item := await self._call(next, items, end)) is not end:
            yield item

    def _allow_silence(self) -> None:
        if self.target.idle_timeout and not self._scope.cancel_called:
            self._scope.deadline = min(self._deadline, anyio.current_time() + self.target.idle_timeout)

    async def _show(self, message: Message, streamed: str) -> None:
        """Listeners get a reply that came whole as one piece."""
        text = message.get("content")
        if self._streams and self.caller.wants_tokens and not streamed and text and isinstance(text, str):
            await self.caller.token(text)

    def error_for(self, failure: Failure) -> ModelError:
        if isinstance(failure.original, ModelError):
            return failure.original
        text = f"The model {self.target.model!r} failed: {scrub(failure.text)}"
        return failure.kind(text, provider=PROVIDER, model=self.target.model, status=failure.status)


def _checked(usage: Any) -> Usage:
    """A budget adds these figures up, and one that is negative or not a number would lift it."""
    if not isinstance(usage, Usage):
        raise TypeError(f"A ModelReply's `usage` must be a Usage, not {type(usage).__name__}.")
    for name in ("prompt_tokens", "completion_tokens", "cost"):
        figure = getattr(usage, name)
        if not isinstance(figure, int | float) or not 0 <= figure < math.inf:
            raise ValueError(f"A Usage's `{name}` must be a number that is 0 or more, not {figure!r:.40}.")
    return usage


def _encoded(params: dict[str, Any]) -> bytes:
    """An object is only named, since the body is stored and its repr could hold a key."""
    text = json.dumps(params, ensure_ascii=False, skipkeys=True, default=lambda value: f"<{type(value).__name__}>")
    return text.encode(errors="replace")


def _failure_of(error: Exception) -> Failure | None:
    """What a client's exception says about trying again. None for one that is not about the model or its server."""
    response = getattr(error, "response", None)
    status = getattr(error, "status_code", None) or getattr(response, "status_code", None)
    if isinstance(error, ModelError):
        failure = Failure(str(error), type(error), retry=isinstance(error, ModelUnavailable | ModelTimeout))
        failure.status = failure.meant_status = error.status
        failure.possibly_billed = not (error.status or isinstance(error, ContextOverflow))
    elif isinstance(error, AgentflowError | Failure):
        return None
    elif isinstance(status, int) and status >= 400:  # The vendors' SDKs, httpx and requests all raise such errors.
        failure = from_status(status, getattr(response, "headers", None) or {}, json.dumps(str(error)).encode())
        failure.status = status
    elif isinstance(error, TimeoutError):
        failure = Failure(f"it timed out ({error}).", ModelTimeout)
    elif isinstance(error, ConnectionError):
        failure = Failure(f"{type(error).__name__}: {error}", billed=not isinstance(error, ConnectionRefusedError))
    else:
        return None
    failure.original = error
    return failure


def _finish_of(response: Any) -> str:
    choices = getattr(response, "choices", None)
    finish = getattr(choices[0], "finish_reason", None) if isinstance(choices, list) and choices else None
    return FINISHES.get(finish.lower(), finish) if isinstance(finish, str) else "stop"


def _attach(response: Any, name: str, value: Any) -> None:
    with suppress(AttributeError, TypeError, ValueError):
        setattr(response, name, value)


def _as_message(said: Any) -> Message:
    if said is None or isinstance(said, str):
        return {"role": "assistant", "content": said}
    fields = _plain(said)
    if not isinstance(fields, dict):
        return {"role": "assistant", "content": str(said)}
    return {"role": "assistant", "content": None} | {key: value for key, value in fields.items() if value is not None}


def _plain(value: Any) -> Any:
    """Clients answer with dicts, pydantic models, dataclasses or namespaces."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping) or hasattr(value, "__dict__"):
        return {key: _plain(item) for key, item in (value if isinstance(value, Mapping) else vars(value)).items()}
    return value
