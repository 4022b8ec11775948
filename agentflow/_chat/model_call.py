"""One model call as an effect: passed through middleware, budgeted, streamed, charged and recorded."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from .._models.client import CHANGES, PROSE
from .._state.context import current
from .._state.event_bus import CallEnded, observers
from .._state.settings import Client
from .._values.calls import Attempt, Billing, Caller, ModelCall, ModelReply, ModelRequest, Send, wrapped
from .._values.errors import ConfigError, ModelError
from .._values.events import CallCost, Retry, Trimmed, joined_token
from .._values.messages import Message, copied
from .._values.records import Charge, Sent
from .._values.secrets import without_credentials
from .._values.usage import Tally, Usage
from .effect import Step, perform

_RECORDED = ("message", "finish_reason", "native", "alternatives", "config_index")
MOST_NESTED_CALLS = 16

_calls_around: ContextVar[int] = ContextVar("agentflow_calls_around", default=0)
"""How many model calls have middleware that is waiting for the current code."""


async def call_model(client: Client, agent: str, request: ModelRequest, cache: Any = None) -> ModelReply:
    context = current()
    parts = {"messages": request.messages, "output_type": request.output_schema, "agent": agent}
    if context.chat.journal.is_stored:
        parts |= client._models.identity(request)
    run = context.chat.run
    kind = run.waves.owner.caller_class if run.options.batch_api else ChatCaller
    call, before = kind(client, agent, request, cache), len(context.tally.calls)
    recorded = await perform("model", agent, parts, call.make)
    if call.reply is not None:
        return call.reply
    calls = context.tally.calls[before:]  # a replay never waits, so these are its own
    if run.host is None and calls:  # A resumed program then reads the same totals on its agents.
        client._count(replace(calls[-1][1], cached=True))
    return ModelReply(usage=calls[-1][1] if calls else Usage(""), **copied(recorded))


class ChatCaller(Caller):
    """A chat's side of one call. The model layer hands it each attempt to reserve for, and the tokens that come."""

    def __init__(self, client: Client, agent: str, request: ModelRequest, cache: Any) -> None:
        self.reply: ModelReply | None = None
        """None if it was replayed."""
        self._client, self._agent, self._request, self._cache = client, agent, request, cache
        self._attempt: Attempt | None = None

    async def make(self, step: Step) -> dict[str, Any]:
        """Returns what to record."""
        self._step, self._context, self._began = step, current(), time.monotonic()
        self._chat, self._run = self._context.chat, self._context.chat.run
        self.wants_tokens = self._run.wants_tokens
        if (budget := self._run.options.budget) is not None:
            self.is_capped = (budget.usd, budget.tokens, budget.scope_usd_per_day) != (None, None, None)
        self.is_parallel = self._chat.is_parallel
        self.shared_limits = self._run.log
        self.histories = self._chat.prepared.setdefault(self._agent, {})
        if self._request.summarized:
            self._tell_of_trimming(summarized=self._request.summarized)
        try:
            reply = await (
                self._through_middleware() if self._run.options.middleware else self._complete(self._request)
            )
        except BaseException as error:
            self._tell_observers(error)
            raise
        self._tell_observers(reply)
        self._run.is_starting = False
        if reply.usage.cached:
            self._record(self._run.new_charge_id(), "cached", reply)
        if reply.finish_reason == "length":
            self._context.tally.add(Tally(truncated=True))
        self.reply = reply
        if not self._chat.journal.is_stored:
            return {}
        return {name: copied(value) for name in _RECORDED if (value := getattr(reply, name))}

    def _complete(self, request: ModelRequest) -> Awaitable[ModelReply]:
        return self._client._models.complete(request, self, cache=self._cache, scope=self._run.scope)

    async def _through_middleware(self) -> ModelReply:
        request, models = self._request, self._client._models
        shown = models.shown_options(request)

        def proceed(call: ModelCall) -> Awaitable[ModelReply]:
            wanted = dict.fromkeys(shown) | call.options
            changes = {name: value for name, value in wanted.items() if name not in shown or value != shown[name]}
            options = request.options | {CHANGES: changes} if changes else request.options
            return self._complete(replace(request, messages=call.messages, options=options))

        call = ModelCall(self._agent, self._chat.id, copied(request.messages), copied(shown))
        if _calls_around.get() >= MOST_NESTED_CALLS:
            raise ConfigError(
                f"Middleware has made model calls inside each other, {MOST_NESTED_CALLS} deep. Its own calls pass "
                f"through it too, so let them go straight to `proceed`, as when `call.agent` is {self._agent!r}."
            )
        token = _calls_around.set(_calls_around.get() + 1)
        try:
            reply = await wrapped(proceed, self._run.options.middleware)(call)
        finally:
            _calls_around.reset(token)
        if isinstance(reply, str):
            return ModelReply({"role": "assistant", "content": reply})
        if not isinstance(reply, ModelReply):
            raise TypeError(f"Middleware must answer a model call with a str or a ModelReply, not {reply!r:.80}.")
        if not isinstance(reply.message, dict):
            raise TypeError(f"A ModelReply's `message` must be a dict, not {reply.message!r:.80}.")
        return reply

    async def send(self, attempt: Attempt, send: Send) -> ModelReply:
        """Reserve the attempt's worst case, send it, and settle for what it cost."""
        run = self._run
        run.raise_if_halted()
        reserved = Charge(run.new_charge_id(), self._chat.id, self._agent, "reserved", Usage(attempt.model))
        try:
            limit = await run.account.reserve(run.log, reserved, attempt.quote, run.raise_if_halted)
        except asyncio.CancelledError:
            self._settle(reserved, attempt, "failed")  # The store may hold the reservation by now.
            raise
        self._attempt, started_at = attempt, time.time()
        try:
            reply = await send(limit)
        except BaseException as error:
            self._settle(reserved, attempt, attempt.billing(error), started_at)
            raise
        self._settle(reserved, attempt, "paid", started_at)
        return reply

    def _settle(self, reserved: Charge, attempt: Attempt, billing: Billing, started_at: float | None = None) -> None:
        sent = None if started_at is None or billing == "unsent" else self._sent(attempt, started_at)
        if attempt.reply is not None:
            charge = self._record(reserved.id, "paid", attempt.reply)
            charge.sent = sent
        else:
            usage = reserved.usage if billing == "possibly_billed" else Usage(attempt.model)
            charge = Charge(reserved.id, self._chat.id, self._agent, billing, usage, sent)
            self._run.post(charge)
        self._run.account.settle(charge)

    def _sent(self, attempt: Attempt, started_at: float) -> Sent | None:
        if self._run.log is None:
            return None
        body = without_credentials(attempt.body, attempt.settings)
        return Sent(body, self._step.key, started_at, max(0.0, time.time() - started_at))

    def _record(self, charge_id: str, kind: Literal["paid", "cached"], reply: ModelReply) -> Charge:
        self._client._count(reply.usage)
        self._context.tally.add_call(self._agent, reply.usage)
        charge = Charge(charge_id, self._chat.id, self._agent, kind, reply.usage)
        # It commits with the reply, so that no crash leaves a paid call without its answer.
        self._step.records.append(charge)
        if self._run.has_listeners:
            self._step.records.append(self._cost_event(reply))
        return charge

    async def token(self, *pieces: str) -> None:
        run, chat = self._run, self._chat
        run.is_starting = False
        if PROSE in self._request.options:
            return  # A reader would take a summary for the agent's reply.
        if self.wants_tokens:
            about = {"chat_id": chat.id, "call_id": self._step.key, "agent": self._agent, "is_inner": self._is_inner}
            run.announce(joined_token(pieces, about))
            await run.make_room()
        elif not chat.silent:
            for text in pieces:
                await run.console.token(chat.id, text)

    @cached_property
    def _is_inner(self) -> bool:
        context, chat, speaker = self._context, self._chat, self._chat.speaker
        if chat.depth or context.is_looking_back or self._request.output_schema:
            return True
        if getattr(speaker, "name", None) != self._agent or not hasattr(speaker, "_seen_settings"):
            return True
        settings = speaker._seen_settings
        return bool(settings.output_guardrails or settings.hooks.get("process_message_before_send"))

    def trimmed(self, before: list[Message], after: list[Message]) -> None:
        whole = set(map(id, before))
        shortened = sum(id(message) not in whole for message in after)
        self._tell_of_trimming(dropped=len(before) - len(after), shortened=shortened)

    def _tell_of_trimming(self, **counts: Any) -> None:
        self._run.post(Trimmed(chat_id=self._chat.id, call_id=self._step.key, agent=self._agent, **counts))

    def retrying(self, error: ModelError, delay: float) -> None:
        event = Retry(chat_id=self._chat.id, call_id=self._step.key, agent=self._agent, error=str(error), delay=delay)
        self._run.post(*self._step.records, event)
        self._step.records.clear()

    def _tell_observers(self, outcome: ModelReply | BaseException) -> None:
        if observers:
            about: dict[str, Any] = {"chat_id": self._chat.id, "call_id": self._step.key, "agent": self._agent}
            seconds = time.monotonic() - self._began
            self._run.observe(
                CallEnded(
                    seconds=seconds,
                    attempt=self._attempt,
                    client=self._client,
                    request=self._request,
                    outcome=outcome,
                    **about,
                )
            )

    def _cost_event(self, reply: ModelReply) -> CallCost:
        usage = reply.usage
        return CallCost(
            chat_id=self._chat.id,
            call_id=self._step.key,
            agent=self._agent,
            provider=reply.provider,
            model=usage.model,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            usd=usage.cost,
            unpriced=usage.unpriced,
            cached=usage.cached,
            seconds=time.monotonic() - self._began,
            finish_reason=reply.finish_reason,
            response_id=reply.response_id,
        )
