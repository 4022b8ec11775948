"""What each chat protocol sends us, and the frames that it is sent. Fields that are not named here are ignored."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from .._queue.inputs import BadRequest
from .._queue.options import Name
from .._values.errors import ConfigError
from .._values.events import CallCost, Question
from .._values.files import content_of, file_from
from .._values.messages import Message, text_of
from ._bodies import TOOL_FAILED, public_message
from ._turn import ToolCall, Writer

Content = str | list[Any]
Parts = list[dict[str, Any]]
_encode = json.JSONEncoder(separators=(",", ":")).encode
_DONE = "data: [DONE]\n\n"


@dataclass(frozen=True, slots=True)
class Response:
    """What a client says to a question."""

    question_id: str
    approved: bool | None = None
    text: Any = None
    """An input's answer, or the reason for a refusal."""
    is_message: bool = False
    """It is the user's next message, which begins a turn if the question is no longer open."""


def _frame(data: dict[str, Any]) -> str:
    return f"data: {_encode(data)}\n\n"


def _content(given: str | Parts | None) -> Content:
    """A user's text, or a list of texts and files if there are files."""
    if isinstance(given, str):
        return given
    parts = [_part(part) for part in given or () if not str(part.get("type")).startswith("data-")]
    if all(isinstance(part, str) for part in parts):
        return "\n".join(parts)
    return parts


def _part(part: dict[str, Any]) -> Any:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"source": {"type": "data", "value": str(data), "mimeType": str(kind)}}:
            part = {"type": "file", "file": {"file_data": f"data:{kind};base64,{data}"}}
        case {"type": "file", "url": url}:
            part = {"type": "file", "file": {"file_data": url, "filename": part.get("filename")}}
    # A provider would fetch a URL, and a provider may be inside the service's own network.
    match part:
        case {"type": "input_audio"}:
            pass
        case {"image_url": {"url": str(url)}} | {"file": {"file_data": str(url)}} if url.startswith("data:"):
            pass
        case _:
            raise BadRequest("A message holds only text, and files that are sent as data. No URL or path is opened.")
    try:
        file = file_from(part)
    except ConfigError as error:
        raise BadRequest(str(error)) from None
    if file.data is None:
        raise BadRequest("A file must be sent as data. No URL or path is opened.")
    return dict(file)


def _last_message(role: str, given: str | Parts | None) -> Content:
    content = _content(given) if role == "user" else ""
    if not content:
        raise BadRequest("The last message must be the user's, and must not be empty.")
    return content


# OpenAI's Chat Completions


class _CompletionMessage(BaseModel):
    role: str
    content: str | Parts | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionRequest(BaseModel):
    model: str
    messages: list[_CompletionMessage] = Field(min_length=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None

    def message(self) -> Content:
        return _last_message(self.messages[-1].role, self.messages[-1].content)

    def history(self) -> list[Message]:
        """Only what was said. A client's instructions, tool calls and tools' results are left out."""
        history = []
        for message in self.messages[:-1]:
            content: Content = ""
            if message.role == "user":
                content = _content(message.content)
            elif message.role == "assistant" and isinstance(message.content, list):
                content = "\n".join(part["text"] for part in message.content if isinstance(part.get("text"), str))
            elif message.role == "assistant":
                content = text_of(message.content)
            if isinstance(content, list):
                content = content_of(content)
            if content:
                history.append({"role": message.role, "content": content})
        return history


def completion_error(message: Any, code: str | None = None, kind: str = "server_error") -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class CompletionWriter(Writer):
    """Tool calls are left out, since in this protocol they would ask the client to run the tool."""

    def __init__(self, request: CompletionRequest, run_id: str, waiting_text: str) -> None:
        super().__init__()
        self.error: dict[str, Any] | None = None
        self._request, self._waiting_text = request, waiting_text
        self._head = {"id": f"chatcmpl-{run_id}", "created": int(time.time()), "model": request.model}
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        self._last_text, self._finish_reason = "", "stop"

    def completion(self) -> dict[str, Any]:
        """The body for a request that does not stream."""
        message = {"role": "assistant", "content": self._last_text}
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": self._usage}

    def _chunk(self, **fields: Any) -> None:
        self.frames.append(_frame(self._head | {"object": "chat.completion.chunk", **fields}))

    def _delta(self, finish_reason: str | None = None, **delta: str) -> None:
        self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def begin(self) -> None:
        self._delta(role="assistant", content="")

    def open_text(self, text_id: str) -> None:
        if self._last_text:
            self._delta(content="\n\n")
        self._last_text = ""

    def text(self, text_id: str, piece: str) -> None:
        self._last_text += piece
        self._delta(content=piece)

    def take_back(self, text_id: str) -> None:
        self.fail("The model began its answer again, so the text so far is void. Ask again.", "answer_replaced")

    def cost(self, event: CallCost) -> None:
        self._usage["prompt_tokens"] += event.prompt_tokens
        self._usage["completion_tokens"] += event.completion_tokens
        self._usage["total_tokens"] += event.prompt_tokens + event.completion_tokens
        self._finish_reason = "length" if event.finish_reason == "length" else "stop"

    def pause(self, question_id: str, question: Question) -> None:
        self.open_text(question_id)
        self.text(question_id, self._waiting_text)
        self.finish()

    def finish(self) -> None:
        self._delta(self._finish_reason)
        if self._request.stream_options and self._request.stream_options.include_usage:
            self._chunk(choices=[], usage=self._usage)
        self.frames.append(_DONE)
        self.is_over = True

    def fail(self, message: str, code: str) -> None:
        self.error = completion_error(message, code)
        self.frames += [_frame(self.error), _DONE]
        self.is_over = True


# AG-UI


class _CamelCase(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class _Resumption(_CamelCase):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class AgUiRequest(_CamelCase):
    thread_id: Name
    run_id: str
    messages: list[dict[str, Any]]
    resume: list[_Resumption] | None = Field(None, max_length=100)

    def message(self) -> tuple[Any, Content]:
        """The id and the content of the user's new message."""
        match self.known_messages():
            case [*_, {"content": str() | list() as content} as last]:
                if isinstance(content, str) or all(isinstance(part, dict) for part in content):
                    return last.get("id"), _last_message("user", content)
        return None, _last_message("", None)

    def known_messages(self) -> list[dict[str, Any]]:
        """Without what a broken response left after the user's message, since all of that turn is sent again."""
        messages = list(self.messages)
        while messages and not self.resume and messages[-1].get("role") != "user":
            messages.pop()
        return messages

    def responses(self) -> list[Response]:
        responses = []
        for entry in self.resume or ():
            match entry.status, entry.payload:
                case "cancelled", _:
                    responses.append(Response(entry.interrupt_id, approved=False))
                case _, {"approved": bool(approved)}:
                    responses.append(Response(entry.interrupt_id, approved, entry.payload.get("reason")))
                case _, payload:
                    responses.append(Response(entry.interrupt_id, text=payload))
        return responses


_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class AgUiWriter(Writer):
    def __init__(self, request: AgUiRequest) -> None:
        super().__init__()
        self._known = request.known_messages()
        self._has_leftovers = len(self._known) < len(request.messages)
        self._ids = {"threadId": request.thread_id, "runId": request.run_id}
        self._messages: list[dict[str, Any]] = []
        """Those that this response has added. A snapshot must repeat them."""

    def _event(self, kind: str, **fields: Any) -> None:
        self.frames.append(_frame({"type": kind, **fields}))

    def begin(self) -> None:
        self._event("RUN_STARTED", **self._ids)
        if self._has_leftovers:
            self._event("MESSAGES_SNAPSHOT", messages=self._known)

    def open_text(self, text_id: str) -> None:
        self._messages.append({"id": text_id, "role": "assistant", "content": ""})
        self._open = self._messages[-1]
        self._event("TEXT_MESSAGE_START", messageId=text_id, role="assistant")

    def text(self, text_id: str, piece: str) -> None:
        self._open["content"] += piece
        self._event("TEXT_MESSAGE_CONTENT", messageId=text_id, delta=piece)

    def close_text(self, text_id: str) -> None:
        self._event("TEXT_MESSAGE_END", messageId=text_id)

    def take_back(self, text_id: str) -> None:
        self.close_text(text_id)
        self._messages.remove(self._open)
        known = [message.get("id") for message in self._known]
        added = [message for message in self._messages if message["id"] not in known]
        self._event("MESSAGES_SNAPSHOT", messages=[*self._known, *added])

    def tool_called(self, call: ToolCall) -> None:
        made = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        self._messages.append({"id": call.id, "role": "assistant", "toolCalls": [made]})
        self._event("TOOL_CALL_START", toolCallId=call.id, toolCallName=call.name, parentMessageId=call.id)
        self._event("TOOL_CALL_ARGS", toolCallId=call.id, delta=call.arguments)
        self._event("TOOL_CALL_END", toolCallId=call.id)

    def tool_returned(self, call: ToolCall, result: str | None) -> None:
        fields = {"role": "tool", "toolCallId": call.id, "content": TOOL_FAILED if result is None else result}
        self._messages.append({"id": f"{call.id}:result", **fields})
        self._event("TOOL_CALL_RESULT", messageId=f"{call.id}:result", **fields)

    def tool_refused(self, call: ToolCall) -> None:
        self.tool_returned(call, "The call was not approved.")

    def pause(self, question_id: str, question: Question) -> None:
        interrupt: dict[str, Any] = {"id": question_id}
        if question.kind == "approval":
            interrupt |= {"reason": "tool_call", "toolCallId": question_id, "responseSchema": _APPROVAL_SCHEMA}
        else:
            interrupt |= {"reason": "input_required", "message": _asked(question), "responseSchema": {"type": "string"}}
        if question.expires_at is not None:
            interrupt["expiresAt"] = datetime.fromtimestamp(question.expires_at, UTC).isoformat()
        self._event("RUN_FINISHED", outcome={"type": "interrupt", "interrupts": [interrupt]}, **self._ids)
        self.is_over = True

    def finish(self) -> None:
        self._event("RUN_FINISHED", **self._ids)
        self.is_over = True

    def fail(self, message: str, code: str) -> None:
        self._event("RUN_ERROR", message=message, code=code)
        self.is_over = True


def _asked(question: Question) -> str:
    """A question's `prompt` is worded for a keyboard."""
    return text_of(public_message(question.messages[-1]).get("content")) if question.messages else question.prompt


# The Vercel AI SDK's UI message stream


class _UiMessage(BaseModel):
    id: str | None = None
    role: str
    parts: Parts


class AiSdkRequest(BaseModel):
    id: Name
    messages: list[_UiMessage] = Field(min_length=1)
    message_id: str | None = Field(None, alias="messageId")

    def message(self) -> tuple[Any, Content]:
        """The id and the content of the user's new message."""
        last = self.messages[-1]
        return last.id, _last_message(last.role, last.parts)

    def responses(self) -> list[Response]:
        responses = []
        named = (message for message in self.messages if self.message_id and message.id == self.message_id)
        continued = next(named, self.messages[-1])
        if continued.role == "assistant":
            for part in continued.parts:
                match part:
                    case {"state": "approval-responded", "approval": {"id": str(asked), "approved": bool(approved)}}:
                        responses.append(Response(asked, approved, part["approval"].get("reason")))
        elif len(self.messages) > 1:
            match self.messages[-2].parts:
                case [*_, {"type": "data-question", "id": str(asked)}]:
                    responses.append(Response(asked, text=self.message()[1], is_message=True))
        return responses


class AiSdkWriter(Writer):
    """Each text begins a step, because a step is what this protocol can take back."""

    def __init__(self) -> None:
        super().__init__()
        self._is_in_step = False

    def _chunk(self, kind: str, **fields: Any) -> None:
        self.frames.append(_frame({"type": kind, **fields}))

    def _tool_chunk(self, kind: str, call: ToolCall, **fields: Any) -> None:
        self._chunk(kind, toolCallId=call.id, providerExecuted=True, **fields)

    def begin(self) -> None:
        self._chunk("start")

    def open_text(self, text_id: str) -> None:
        self._end_step()
        self._chunk("start-step")
        self._is_in_step = True
        self._chunk("text-start", id=text_id)

    def _end_step(self) -> None:
        if self._is_in_step:
            self._chunk("finish-step")

    def text(self, text_id: str, piece: str) -> None:
        # It is the commonest frame, and two strings are encoded several times as fast as a dict.
        self.frames.append(f'data: {{"type":"text-delta","id":{_encode(text_id)},"delta":{_encode(piece)}}}\n\n')

    def close_text(self, text_id: str) -> None:
        self._chunk("text-end", id=text_id)

    def take_back(self, text_id: str) -> None:
        self._chunk("reset-step")

    def tool_called(self, call: ToolCall) -> None:
        arguments: Any = call.arguments
        with suppress(ValueError):
            arguments = json.loads(arguments, parse_constant=str)
        self._tool_chunk("tool-input-available", call, toolName=call.name, input=arguments)

    def tool_returned(self, call: ToolCall, result: str | None) -> None:
        if result is None:
            self._tool_chunk("tool-output-error", call, errorText=TOOL_FAILED)
        else:
            self._tool_chunk("tool-output-available", call, output=result)

    def tool_refused(self, call: ToolCall) -> None:
        self._chunk("tool-output-denied", toolCallId=call.id)

    def pause(self, question_id: str, question: Question) -> None:
        if question.kind == "approval":
            self._chunk("tool-approval-request", approvalId=question_id, toolCallId=question_id)
        else:
            self._chunk("data-question", id=question_id, data={"text": _asked(question)})
        self.finish("tool-calls" if question.kind == "approval" else "stop")

    def finish(self, reason: str = "stop") -> None:
        self._end_step()
        self._chunk("finish", finishReason=reason)
        self.frames.append(_DONE)
        self.is_over = True

    def fail(self, message: str, code: str) -> None:
        self._chunk("error", errorText=message)
        self.finish("error")
