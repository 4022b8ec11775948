"""OpenTelemetry spans for runs, chats, model calls and tools, by the GenAI conventions. Needs the `otel` extra.

The spans are `invoke_workflow` for each attempt at a run, `invoke_agent` for each chat, `chat` (for Gemini,
`generate_content`) for each model call with its retries, and `execute_tool`. A run is a child of the span that was
current where it started. On Temporal there is no span for the run, and each attempt at a chat is its own trace.

`gen_ai.conversation.id` is `scope/run/chat`. A model call's span has the usage of its last reply, so attempts that were
billed and discarded are only in the ledger. A run that waits for a person ends its spans.
"""

from __future__ import annotations

import asyncio
import contextvars
import json
import logging
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

try:
    from opentelemetry import context, trace
except ImportError as error:
    raise ImportError("Tracing needs the extra `otel`: install agentflow-chats[otel].") from error

from ._concurrency.bridge import in_event_loop
from ._state.event_bus import CallEnded, ToolCutOff, observers
from ._state.run import Run
from ._values import events
from ._values.calls import ModelReply
from ._values.messages import Message, text_of
from ._values.secrets import scrub

__all__ = ["instrument", "uninstrument"]

_Attributes = dict[str, Any]

_log = logging.getLogger("agentflow")
_switching = threading.RLock()


def instrument(tracer_provider: trace.TracerProvider | None = None, content: bool = False) -> None:
    """Trace every run in this process, with the global provider unless one is given. A later call replaces this one.

    With `content`, spans hold prompts, replies, tools' arguments and results, and the text of errors.
    """
    if not isinstance(content, bool):  # "false", from an environment variable, would turn it on
        raise TypeError(f"`content` must be True or False, not {content!r:.80}.")
    tracer = _Tracer(tracer_provider, content)
    with _switching:
        uninstrument()
        observers.append(tracer)


def _keep_tracing(tracer_provider: trace.TracerProvider, content: bool | None) -> None:
    """`instrument`, unless that would change nothing. With None, `content` stays as it is for this provider."""
    with _switching:
        same = [one for one in observers if isinstance(one, _Tracer) and one.provider is tracer_provider]
        if not same or content not in (None, same[0]._content):
            instrument(tracer_provider, False if content is None else content)


def uninstrument() -> None:
    """Stop tracing, and end the spans that are open."""
    with _switching:
        for tracer in [observer for observer in observers if isinstance(observer, _Tracer)]:
            observers.remove(tracer)
            tracer.end_all()


@dataclass(slots=True)
class _Open:
    span: trace.Span
    task: asyncio.Task[Any]
    on_task_done: Any
    token: contextvars.Token[context.Context] | None


class _Tracer:
    def __init__(self, provider: trace.TracerProvider | None, content: bool) -> None:
        self.provider, self._content = provider, content
        self._tracer = trace.get_tracer("agentflow", tracer_provider=provider)
        self._open: dict[Hashable, _Open] = {}
        self._retries: WeakKeyDictionary[Run, dict[str, list[events.Retry]]] = WeakKeyDictionary()

    def __call__(self, run: object, event: events.BaseEvent) -> None:
        try:
            self._follow(cast(Run, run), event)
        except Exception:
            _log.exception("A %s event could not be traced.", event.type)

    def end_all(self) -> None:
        for key in list(self._open):
            self._end(key, "untraced")

    def _follow(self, run: Run, event: events.BaseEvent) -> None:
        match event:
            case events.RunStarted() | events.RunResumed():
                self._run_started(run, event)
            case events.RunWaiting():
                self._end(run, "waiting")
            case events.RunEnded():
                self._end_as_told(run, event)
            case events.ChatStarted():
                self._chat_started(run, event)
            case events.ChatEnded():
                self._end_as_told((run, "chat", event.chat_id), event, {"agentflow.stop_reason": event.stop_reason})
            case events.ToolStarted():
                self._tool_started(run, event)
            case events.ToolEnded(ok=True):
                result = self._if_wanted({"gen_ai.tool.call.result": event.result})
                self._end((run, "tool", event.call_id), "done", result)
            case events.ToolEnded():
                self._end((run, "tool", event.call_id), "failed", failure=("tool_error", event.result))
            case ToolCutOff():
                self._end((run, "tool", event.call_id), _status(event.error), failure=_failure(event.error))
            case events.Retry():
                self._retries.setdefault(run, {}).setdefault(event.call_id, []).append(event)
            case CallEnded() if event.attempt is not None:
                self._call_ended(run, event)

    def _run_started(self, run: Run, event: events.BaseEvent) -> None:
        flow = _flow_of(run)
        attributes = {"gen_ai.agent.name": flow, "agentflow.resumed": isinstance(event, events.RunResumed)}
        self._hold(run, self._start(run, "invoke_workflow", flow, event, attributes), make_current=False)

    def _chat_started(self, run: Run, event: events.ChatStarted) -> None:
        # A worker that has only this chat of the run has no span for the run, and keeps its own as the parent.
        parent = trace.set_span_in_context(whole.span) if (whole := self._open.get(run)) else None
        attributes = {"gen_ai.agent.name": event.recipient, "agentflow.sender": event.sender}
        span = self._start(run, "invoke_agent", event.recipient, event, attributes, context=parent)
        self._hold((run, "chat", event.chat_id), span)

    def _tool_started(self, run: Run, event: events.ToolStarted) -> None:
        attributes = {
            "gen_ai.agent.name": event.agent,
            "gen_ai.tool.name": event.tool,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": event.call_id,
            **self._if_wanted({"gen_ai.tool.call.arguments": event.arguments}),
        }
        self._hold((run, "tool", event.call_id), self._start(run, "execute_tool", event.tool, event, attributes))

    def _call_ended(self, run: Run, event: CallEnded) -> None:
        """The span is made once the call is over, when it is known which model answered and that no cache did."""
        model, outcome = event.attempt.model, event.outcome
        attributes = {
            "gen_ai.agent.name": event.agent,
            "gen_ai.provider.name": event.attempt.provider,
            "gen_ai.request.model": model,
        }
        retries = self._retries.get(run, {}).pop(event.call_id, ())
        began = time.time_ns() - int(event.seconds * 1e9)
        is_gemini = event.attempt.provider.startswith("gcp.") and "claude" not in model
        operation = "generate_content" if is_gemini else "chat"
        span = self._start(run, operation, model, event, attributes, kind=trace.SpanKind.CLIENT, start_time=began)
        for retry in retries:
            about = {"agentflow.delay": retry.delay} | self._if_wanted({"agentflow.error": retry.error})
            span.add_event("retry", about, int(retry.time * 1e9))
        said = _content_of(event) if self._content and span.is_recording() else {}
        if isinstance(outcome, ModelReply):
            self._finish(span, "done", _facts_of(outcome) | said, None)
        else:
            self._finish(span, _status(outcome), said, _failure(outcome))

    def _start(
        self,
        run: Run,
        operation: str,
        subject: str | None,
        event: events.BaseEvent,
        attributes: _Attributes,
        **options: Any,
    ) -> trace.Span:
        # On every span: a run id is unique only within its scope, and a worker's chat has no run's span above it.
        common = {
            "gen_ai.operation.name": operation,
            "agentflow.run_id": event.run_id,
            "agentflow.scope": run.scope,
            "agentflow.session": run.options.session,
            "agentflow.flow": _flow_of(run),
        }
        if event.chat_id is not None:
            tenant = "" if run.scope is None else f"{run.scope}/"
            common["agentflow.chat_id"] = str(event.chat_id)
            common["gen_ai.conversation.id"] = f"{tenant}{event.run_id}/{event.chat_id}"
        name = f"{operation} {subject}" if subject else operation
        return self._tracer.start_span(name, attributes=_given(common | attributes), **options)

    def _hold(self, key: Hashable, span: trace.Span, *, make_current: bool = True) -> None:
        """No span outlives the task that opened it: a chat that unwinds to wait for a person sends no event."""

        def on_task_done(_: object) -> None:
            if (held := self._open.get(key)) and held.span is span:
                self._end(key, "paused")

        self._end(key, "paused")
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(on_task_done, context=contextvars.Context())
        token = context.attach(trace.set_span_in_context(span)) if make_current else None
        self._open[key] = _Open(span, task, on_task_done, token)

    def _end_as_told(
        self, key: Hashable, event: events.RunEnded | events.ChatEnded, attributes: _Attributes | None = None
    ) -> None:
        failure = None
        if event.error is not None and event.status != "cancelled":
            kind, _, text = event.error.partition(": ")
            failure = (kind, text)
        self._end(key, event.status, attributes, failure)

    def _end(
        self, key: Hashable, status: str, attributes: _Attributes | None = None, failure: tuple[str, str] | None = None
    ) -> None:
        if (held := self._open.pop(key, None)) is None:
            return
        if in_event_loop() and asyncio.current_task() is held.task:
            held.task.remove_done_callback(held.on_task_done)
            if held.token is not None:
                context.detach(held.token)
        self._finish(held.span, status, attributes or {}, failure)

    def _finish(self, span: trace.Span, status: str, attributes: _Attributes, failure: tuple[str, str] | None) -> None:
        span.set_attributes(_given(attributes) | {"agentflow.status": status})
        if failure is not None:
            span.set_attribute("error.type", failure[0])
            # An error's text often quotes the prompt or the arguments.
            span.set_status(trace.StatusCode.ERROR, _encodable(failure[1]) if self._content else None)
        span.end()

    def _if_wanted(self, content: _Attributes) -> _Attributes:
        return _given(content) if self._content else {}


def _flow_of(run: Run) -> str | None:
    return run.host.flow if run.host else None


def _status(error: BaseException) -> str:
    return "failed" if isinstance(error, Exception) else "cancelled"


def _failure(error: BaseException) -> tuple[str, str] | None:
    return (type(error).__name__, scrub(str(error))) if isinstance(error, Exception) else None


def _given(attributes: _Attributes) -> _Attributes:
    return {
        name: _encodable(value) if isinstance(value, str) else value
        for name, value in attributes.items()
        if value is not None
    }


def _encodable(text: str) -> str:
    """A lone surrogate would make an exporter drop its whole batch."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _facts_of(reply: ModelReply) -> _Attributes:
    usage = reply.usage
    return {
        "gen_ai.response.id": reply.response_id,
        "gen_ai.response.model": usage.model,
        "gen_ai.response.finish_reasons": [reply.finish_reason],
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "agentflow.cost_usd": None if usage.unpriced else float(usage.cost),
        "agentflow.unpriced": usage.unpriced or None,
    }


def _content_of(call: CallEnded) -> _Attributes:
    sent = getattr(call.attempt, "messages", None) or call.request.messages
    content = {"gen_ai.input.messages": [_conventional(message) for message in sent]}
    if isinstance(reply := call.outcome, ModelReply):
        choices = [reply.message, *reply.alternatives]
        content["gen_ai.output.messages"] = [_conventional(m) | {"finish_reason": reply.finish_reason} for m in choices]
    return {name: json.dumps(messages, ensure_ascii=False, default=str) for name, messages in content.items()}


def _conventional(message: Message) -> dict[str, Any]:
    role, text = message.get("role", "user"), text_of(message.get("content"))
    if role in ("tool", "function"):
        response = {"type": "tool_call_response", "id": message.get("tool_call_id"), "response": text}
        return {"role": "tool", "parts": [response]}
    calls = [(call.get("id"), call.get("function") or {}) for call in message.get("tool_calls") or ()]
    if message.get("function_call"):
        calls.append((None, message["function_call"]))
    parts: list[dict[str, Any]] = [{"type": "text", "content": text}] if text else []
    parts += [
        {"type": "tool_call", "id": call_id, "name": function.get("name"), "arguments": function.get("arguments")}
        for call_id, function in calls
    ]
    return {"role": role, "parts": parts}
