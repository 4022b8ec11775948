"""What clients send and get."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, TypeAdapter, create_model

from .._queue.flow import FlowFunction
from .._queue.options import LONGEST_NAME
from .._store import RunSummary, StoredChat, StoredRun
from .._store.codec import dumps
from .._values import errors
from .._values.approvals import NOT_APPROVED
from .._values.events import ChatEnded, Event, MessageSent, Question, QuestionAsked, Retry, RunEnded, ToolEnded
from .._values.messages import Message
from .._values.results import ChatId, ChatResult, RunStatus
from .._values.usage import paid_usd

TOOL_FAILED = "The tool failed."
"""An exception's own text is for the model and the store."""
_OWN_WORDS = ("BudgetExceeded", "ChatTimeout", "InputUnavailable", "MissingInput", "RunCancelled")
"""The messages of these errors hold only our words and the run's own names and figures."""
_LINE_BREAKS = {ord(character): f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class StartRequest(_Request):
    flow: str = Field(max_length=LONGEST_NAME)
    run_id: str | None = Field(None, min_length=1, max_length=LONGEST_NAME, description="The same id joins that run.")
    inputs: dict[str, Any] | None = None


def start_request(flows: Mapping[str, FlowFunction]) -> type[StartRequest]:
    """A `StartRequest` whose schema describes these flows' inputs. The flow itself validates them."""
    if not flows:
        return StartRequest
    described: Any = reduce(operator.or_, [flow.inputs_model for flow in flows.values()], dict[str, Any] | None)
    as_given = PlainValidator(TypeAdapter(dict[str, Any] | None).validate_python, json_schema_input_type=described)
    return create_model("StartRequest", __base__=StartRequest, inputs=(Annotated[Any, as_given], None))


class AnswerRequest(_Request):
    question_id: str = Field(max_length=LONGEST_NAME)
    answer: str


class ResumeRequest(_Request):
    """It has no fields: only the service can change a run's budget."""


class Problem(BaseModel):
    detail: str


class RunInfo(BaseModel):
    run_id: str
    flow: str | None
    status: RunStatus
    error: str | None
    created_at: float
    updated_at: float
    usd: float
    unpriced_calls: int = Field(description="Paid calls with no known price, which add nothing to `usd`.")
    tokens: int
    calls: int
    last_seq: int


class ChatInfo(BaseModel):
    chat_id: ChatId
    prerequisites: list[ChatId]
    status: Literal["pending", "running", "waiting", "interrupted", "cancelled", "done", "failed", "skipped"]
    stop_reason: str | None
    summary: Any
    output: Any
    usd: float
    unpriced_calls: int = Field(description="Paid calls with no known price, which add nothing to `usd`.")


class RunDetail(RunInfo):
    inputs: dict[str, Any] | None
    value: Any = Field(description="What its flow returned.")
    chats: list[ChatInfo]
    questions: list[Question] = Field(description="Those that are open.")


def info_of(run: RunSummary) -> RunInfo:
    fields: dict[str, Any] = {name: getattr(run, name) for name in RunInfo.model_fields}
    fields["error"] = public_error(run.error)
    return RunInfo.model_construct(**fields)


def detail_of(run: StoredRun, questions: list[Question]) -> RunDetail:
    chats = [_chat_info(chat, run.results.get(chat_id)) for chat_id, chat in run.chats.items()]
    questions = list(map(_public_question, questions))
    return RunDetail.model_construct(
        **dict(info_of(run)), inputs=run.spec.inputs, value=run.value, chats=chats, questions=questions
    )


def _chat_info(chat: StoredChat, result: ChatResult | None) -> ChatInfo:
    return ChatInfo.model_construct(
        chat_id=chat.chat_id,
        prerequisites=list(chat.prerequisites),
        status=chat.status,
        stop_reason=result and result.stop_reason,
        summary=result and _public_summary(result),
        output=result and result.output,
        usd=paid_usd(chat.cost),
        unpriced_calls=chat.unpriced_calls,
    )


def public_error(description: str | None) -> str | None:
    """The error's class without its text, which may hold a path, an address or what a provider said of a key."""
    if description is None:
        return None
    name = description.partition(": ")[0]
    if name in _OWN_WORDS:
        return description
    kind = vars(errors).get(name)
    meaning = kind.__doc__ if isinstance(kind, type) and kind.__doc__ else "The service's log has the cause."
    return f"{name if name.isidentifier() else 'Error'}: {meaning}"


def public_message(message: Message) -> Message:
    """A message does not say whether its tool failed, but the text of every failure begins alike."""
    content, is_a_result = message.get("content"), message.get("role") in ("tool", "function")
    if results := message.get("tool_responses"):
        shown = list(map(public_message, results))
        if shown != results and is_a_result:
            content = "\n\n".join(str(result.get("content")) for result in shown)
        return message | {"content": content, "tool_responses": shown}
    if is_a_result and isinstance(content, str) and content.startswith("Error: "):
        return message if content.startswith(NOT_APPROVED) else message | {"content": TOOL_FAILED}
    return message


def _public_question(question: Question) -> Question:
    return question.model_copy(update={"messages": list(map(public_message, question.messages))})


def _public_summary(result: ChatResult) -> Any:
    """A chat may end with a tool's result."""
    for last in result.chat_history[-1:]:
        if isinstance(result.summary, str) and result.summary.strip() == str(last.get("content")).strip():
            shown = public_message(last)
            return result.summary if shown == last else shown["content"]
    return result.summary


def public_event(event: Event) -> Event:
    if type(event) is MessageSent and (message := public_message(event.message)) is not event.message:
        return event.model_copy(update={"message": message})
    if type(event) is QuestionAsked:
        return event.model_copy(update={"question": _public_question(event.question)})
    if type(event) is ToolEnded and not event.ok:
        return event.model_copy(update={"result": TOOL_FAILED})
    if type(event) is Retry:
        return event.model_copy(update={"error": "The model call failed, and is tried again."})
    if (type(event) is RunEnded or type(event) is ChatEnded) and event.error:
        return event.model_copy(update={"error": public_error(event.error)})
    return event


def as_json(model: BaseModel) -> str:
    """One line, whatever the model holds."""
    try:
        text = model.model_dump_json()
    except ValueError:  # a lone surrogate, or an object that a callback put in a message
        text = dumps(dict(model))
    return text if text.isascii() else text.translate(_LINE_BREAKS)
