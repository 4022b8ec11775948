"""The events of a chat. Their names, types and fields are AG2's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from .._console import transcript
from .._values.left_out import NO_SUBMODULES
from .._values.secrets import scrub
from .base_event import BaseEvent, _Report, wrap_event

__all__ = [
    "BasePrintReceivedEvent",
    "ClearAgentsHistoryEvent",
    "ClearConversableAgentHistoryEvent",
    "ClearConversableAgentHistoryWarningEvent",
    "ConversableAgentUsageSummaryEvent",
    "ConversableAgentUsageSummaryNoCostIncurredEvent",
    "ErrorEvent",
    "ExecuteCodeBlockEvent",
    "ExecuteFunctionEvent",
    "ExecutedFunctionEvent",
    "FunctionCall",
    "FunctionCallEvent",
    "FunctionResponseEvent",
    "GenerateCodeExecutionReplyEvent",
    "GroupChatResumeEvent",
    "GroupChatRunChatEvent",
    "InputRequestEvent",
    "InputResponseEvent",
    "PostCarryoverProcessingEvent",
    "RunCompletionEvent",
    "SelectSpeakerEvent",
    "SelectSpeakerInvalidInputEvent",
    "SelectSpeakerTryCountExceededEvent",
    "SpeakerAttemptFailedMultipleAgentsEvent",
    "SpeakerAttemptFailedNoAgentsEvent",
    "SpeakerAttemptSuccessfulEvent",
    "TerminationAndHumanReplyNoInputEvent",
    "TerminationEvent",
    "TextEvent",
    "ToolCall",
    "ToolCallEvent",
    "ToolResponse",
    "ToolResponseEvent",
    "UsingAutoReplyEvent",
]
__path__ = NO_SUBMODULES

_Name = Annotated[str, BeforeValidator(lambda agent: getattr(agent, "name", agent))]
_ErrorOrText = Annotated[Any, PlainSerializer(lambda error: scrub(str(error)), when_used="json")]


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class FunctionCall(_Part):
    """The name of a tool, and its arguments as JSON."""

    name: Any = None
    arguments: Any = None


class ToolCall(_Part):
    """One call in a `ToolCallEvent`."""

    id: Any = None
    function: FunctionCall = Field(default_factory=FunctionCall)
    type: Any = "function"


class ToolResponse(_Part):
    """One result in a `ToolResponseEvent`."""

    tool_call_id: Any = None
    role: str = "tool"
    content: Any = None


class BasePrintReceivedEvent(BaseEvent):
    """A message, with each of its keys as a field."""

    model_config = ConfigDict(extra="allow")

    content: Any = None
    sender: _Name
    recipient: _Name

    def _text(self, *, colour: bool = False) -> str:
        heading = transcript.heading(self.sender, self.recipient, colour=colour)
        return transcript.block(heading, transcript.body(self.model_dump()))


@wrap_event
class TextEvent(BasePrintReceivedEvent):
    """A message that neither calls nor answers a tool."""


@wrap_event
class ToolCallEvent(BasePrintReceivedEvent):
    """A message that calls tools."""

    tool_calls: list[ToolCall]
    function_call: FunctionCall | None = None
    role: str | None = None


@wrap_event
class ToolResponseEvent(BasePrintReceivedEvent):
    """A message with the results of tools."""

    tool_responses: list[ToolResponse]
    role: str = "tool"


@wrap_event
class FunctionCallEvent(BasePrintReceivedEvent):
    """A message that calls a function, in the older form."""

    function_call: FunctionCall


@wrap_event
class FunctionResponseEvent(BasePrintReceivedEvent):
    """A message with the result of such a call."""

    name: str | None = None
    role: str = "function"


@wrap_event
class ExecuteFunctionEvent(BaseEvent):
    """A tool is about to be run."""

    func_name: str
    call_id: Any = None
    arguments: dict[str, Any]
    recipient: _Name


@wrap_event
class ExecutedFunctionEvent(BaseEvent):
    """A tool has ended. `content` is the text that the model gets."""

    func_name: str
    call_id: Any = None
    arguments: dict[str, Any] | None
    content: Any
    recipient: _Name
    is_exec_success: bool = True


@wrap_event
class GenerateCodeExecutionReplyEvent(BaseEvent):
    """An executor is about to run code. `code_blocks` has the language of each block."""

    code_blocks: list[str]
    sender: _Name | None = None
    recipient: _Name


@wrap_event
class ExecuteCodeBlockEvent(BaseEvent):
    """An agent with no `executor` in its config is about to run this block."""

    code: str
    language: str
    code_block_count: int
    recipient: _Name


@wrap_event
class GroupChatRunChatEvent(BaseEvent):
    """A group has its next speaker."""

    speaker: _Name

    def _text(self) -> str:
        return transcript.next_speaker(self.speaker)


@wrap_event
class PostCarryoverProcessingEvent(BaseEvent):
    """A chat of `sequential_run` starts."""

    carryover: Any
    message: Any
    sender: _Name
    recipient: _Name
    summary_method: str
    summary_args: dict[str, Any] | None = None
    max_turns: int | None = None


@wrap_event
class InputRequestEvent(BaseEvent):
    """The chat waits until `respond` is given a person's answer."""

    prompt: str
    password: bool = False
    respond: Callable[[str], Any] | None = Field(default=None, exclude=True)


@wrap_event
class TerminationAndHumanReplyNoInputEvent(BaseEvent):
    """A person was asked, and answered nothing."""

    no_human_input_msg: str = "No answer was given."
    sender: _Name | None = None
    recipient: _Name


@wrap_event
class UsingAutoReplyEvent(BaseEvent):
    """An agent that may ask a person replies by itself."""

    human_input_mode: str
    sender: _Name | None = None
    recipient: _Name


@wrap_event
class TerminationEvent(BaseEvent):
    """The chat has ended. `termination_reason` is its `stop_reason`."""

    termination_reason: str | None
    sender: _Name
    recipient: _Name | None = None


@wrap_event
class RunCompletionEvent(BaseEvent):
    """The last event of a run that succeeds."""

    summary: Any
    history: list[Any]
    cost: Any
    last_speaker: str | None
    context_variables: Any = None


@wrap_event
class ErrorEvent(BaseEvent):
    """The last event of a run that fails."""

    error: _ErrorOrText


class _SpeakerAttempt(BaseEvent):
    mentions: dict[str, int]
    attempt: int
    attempts_left: int


@wrap_event
class InputResponseEvent(BaseEvent):
    """Programs may name and send this, but no chat does."""

    value: str


@wrap_event
class SelectSpeakerEvent(BaseEvent):
    """A person is about to be asked who speaks next."""

    agents: list[_Name] | None = None


@wrap_event
class SelectSpeakerInvalidInputEvent(BaseEvent):
    """That person's answer named none of the agents."""

    agents: list[_Name] | None = None


@wrap_event
class SelectSpeakerTryCountExceededEvent(BaseEvent):
    """That person is not asked again, and the next in turn speaks."""

    try_count: int
    agents: list[_Name] | None = None


@wrap_event
class SpeakerAttemptSuccessfulEvent(_SpeakerAttempt):
    """A model named one speaker. It is sent only with `select_speaker_auto_verbose`."""


@wrap_event
class SpeakerAttemptFailedMultipleAgentsEvent(_SpeakerAttempt):
    """A model named several speakers. It is sent only with `select_speaker_auto_verbose`."""


@wrap_event
class SpeakerAttemptFailedNoAgentsEvent(_SpeakerAttempt):
    """A model named no speaker. It is sent only with `select_speaker_auto_verbose`."""


@wrap_event
class GroupChatResumeEvent(BaseEvent):
    """A manager's `resume` has loaded the messages in `events`."""

    last_speaker_name: str
    events: list[Any]


@wrap_event
class ClearAgentsHistoryEvent(BaseEvent):
    """A person in a group said `clear history`."""

    agent: _Name | None = None
    nr_events_to_preserve: int | None = None


@wrap_event
class ClearConversableAgentHistoryEvent(BaseEvent):
    """Programs may name and send this, but no chat does."""

    agent: _Name
    no_events_preserved: int | None = None


@wrap_event
class ClearConversableAgentHistoryWarningEvent(BaseEvent):
    """Programs may name and send this, but no chat does."""

    recipient: _Name


@wrap_event
class ConversableAgentUsageSummaryEvent(_Report):
    """The heading of an agent's `print_usage_summary`."""

    recipient: _Name


@wrap_event
class ConversableAgentUsageSummaryNoCostIncurredEvent(_Report):
    """The `print_usage_summary` of an agent with no model."""

    recipient: _Name
