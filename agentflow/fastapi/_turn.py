"""One turn of a conversation: a run's events, as what the person in front of a chat window is to see."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from .._runtime import RunHandle
from .._values import events
from .._values.answers import STOP_WORD, without_stop_word, without_thoughts
from .._values.approvals import approves
from .._values.messages import text_of
from .._values.records import FLOW_ID
from .._values.results import ChatId, ChatResult
from ._bodies import public_error


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str


class Writer:
    """A chat protocol. Each method adds its frames to `frames`, and those of this class add none."""

    def __init__(self) -> None:
        self.frames: list[str] = []
        self.is_over = False
        """The last frame has been written."""

    def begin(self) -> None: ...

    def open_text(self, text_id: str) -> None: ...

    def text(self, text_id: str, piece: str) -> None: ...

    def close_text(self, text_id: str) -> None: ...

    def take_back(self, text_id: str) -> None:
        """Remove the open text, which is then closed."""

    def tool_called(self, call: ToolCall) -> None: ...

    def tool_returned(self, call: ToolCall, result: str | None) -> None:
        """The result is None if the tool failed."""

    def tool_refused(self, call: ToolCall) -> None: ...

    def cost(self, event: events.CallCost) -> None: ...

    def pause(self, question_id: str, question: events.Question) -> None:
        """End with a question. An approval's id is also that of its tool call."""

    def finish(self) -> None: ...

    def fail(self, message: str, code: str) -> None: ...


class Turn:
    """Tells a writer what the `speakers` say and do, and last the flow's value. With None, every agent is one.

    The client has seen everything up to the questions in `seen`.
    """

    def __init__(
        self, run: RunHandle, writer: Writer, speakers: Collection[str] | None, seen: Collection[str] = ()
    ) -> None:
        self.run, self.writer = run, writer
        self._speakers, self._unmet = speakers, set(seen)
        self._reply: events.Token | None = None
        """The first token of the reply that is being written."""
        self._written = ""
        self._passed_over: set[str] = set()
        self._text_id, self._shown, self._is_whole, self._texts = "", "", False, 0
        self._seq = 0
        self._wanted_tools: dict[ChatId | None, list[str]] = {}
        self._calls: dict[str, ToolCall] = {}
        """Those with no outcome yet, by the id of their call or of their question."""
        self._approved: list[ToolCall] = []
        self._questions: set[str] = set()
        self._ending: events.RunEnded | None = None

    async def steps(self) -> AsyncGenerator[None, None]:
        """Yields whenever the writer may have new frames."""
        self.writer.begin()
        async with aclosing(self.run._follower.batches(0)) as batches:
            async for batch in batches:
                for event in batch:
                    is_known, frames = bool(self._unmet), len(self.writer.frames)
                    self._take(event)
                    if is_known:
                        del self.writer.frames[frames:]
                    elif event.type in ("question", "run_waiting"):  # A question that opens again has no event.
                        await self._pause_if_asked()
                    if self.writer.is_over:
                        yield
                        return
                self._show_written()
                yield
        await self._end()
        yield

    def cut_off(self) -> None:
        if not self.writer.is_over:
            self.writer.fail("The service stopped before the answer was whole. Try again.", "interrupted")

    def _take(self, event: events.Event) -> None:
        if type(event) is events.Token:
            self._take_token(event)
            return
        self._show_written()
        self._seq = event.seq
        match event:
            case events.MessageSent() if event.depth == 0:
                self._take_message(event)
            case events.Retry() if self._reply and self._reply.call_id == event.call_id:
                self._reply = None
            case events.RunResumed() | events.ChatEnded() if self._reply:
                if event.chat_id in (None, self._reply.chat_id):
                    self._reply = None
            case events.CallCost():
                self.writer.cost(event)
            case events.ToolStarted():
                self._start_tool(event)
            case events.ToolEnded() if event.call_id in self._calls:
                self.writer.tool_returned(self._calls.pop(event.call_id), str(event.result) if event.ok else None)
            case events.QuestionAsked():
                self._take_question(event.question)
            case events.QuestionAnswered() if event.question_id in self._calls:
                call = self._calls.pop(event.question_id)
                if approves(event.answer or "no"):
                    self._approved.append(call)
                else:
                    self.writer.tool_refused(call)
            case events.RunEnded():
                self._ending = event

    def _speaks(self, agent: str) -> bool:
        return self._speakers is None or agent in self._speakers

    def _take_token(self, token: events.Token) -> None:
        if token.is_inner or token.call_id in self._passed_over or not self._speaks(token.agent):
            return
        if self._reply is None:
            self._reply, self._written = token, ""
        if token.call_id == self._reply.call_id:
            self._written += token.text
        else:  # Two chats speak at once, and their words must not mix.
            self._passed_over.add(token.call_id)

    def _take_message(self, event: events.MessageSent) -> None:
        calls = event.message.get("tool_calls") if self._speaks(event.sender) else None
        is_written = self._reply and (self._reply.chat_id, self._reply.agent) == (event.chat_id, event.sender)
        # A reader of an earlier turn gets no tokens, and still sees what was said before a tool call.
        if is_written or (calls and not self._reply and event.message.get("name", event.sender) == event.sender):
            self._show(_answer_in(text_of(event.message.get("content"))), is_whole=True)
            self._reply = None
        if calls:
            self._wanted_tools[event.chat_id] = [call.get("function", {}).get("name") for call in calls]

    def _start_tool(self, event: events.ToolStarted) -> None:
        if event.call_id in self._calls:  # It was cut off, and runs again.
            return
        for call in self._approved:
            if (call.name, call.arguments) == (event.tool, event.arguments):
                self._approved.remove(call)
                self._calls[event.call_id] = call
                return
        if event.tool in self._wanted_tools.get(event.chat_id, ()):
            self._announce(event.call_id, event.tool, event.arguments)

    def _take_question(self, question: events.Question) -> None:
        self._unmet.discard(question.id)
        self._questions.add(question.id)
        if question.kind == "approval":
            self._announce(question.id, question.tool or "", question.arguments or "{}")

    def _announce(self, key: str, tool: str, arguments: str) -> None:
        self._close_text()
        self._calls[key] = ToolCall(f"{self.run.id}:{key}", tool, arguments)
        self.writer.tool_called(self._calls[key])

    async def _pause_if_asked(self) -> None:
        for question in await self.run.questions():
            if question.id in self._questions:
                self._close_text()
                self.writer.pause(f"{self.run.id}:{question.id}", question)
                return

    def _show_written(self) -> None:
        if self._reply is not None:
            self._show(_settled(self._written), is_whole=False)

    def _show(self, text: str, *, is_whole: bool) -> None:
        """Bring the open text to this, with the fewest frames. A second attempt often begins as the first did."""
        if self._is_whole:
            self._close_text()
        if not text.startswith(self._shown):
            if self._shown.startswith(text) and not is_whole:
                return
            self.writer.take_back(self._text_id)
            self._shown = ""
        if text != self._shown and not self.writer.is_over:
            if not self._shown:
                self._texts += 1
                self._text_id = f"{self.run.id}-{self._seq}-{self._texts}"
                self.writer.open_text(self._text_id)
            self.writer.text(self._text_id, text[len(self._shown) :])
        self._shown, self._is_whole = text, is_whole

    def _close_text(self) -> None:
        if self._shown:
            self.writer.close_text(self._text_id)
        self._shown, self._is_whole = "", False

    async def _end(self) -> None:
        ending = self._ending
        if ending is None or ending.seq != self._seq:
            self.cut_off()
        elif ending.status != "done":
            self._close_text()
            self.writer.fail(public_error(ending.error) or f"The run was {ending.status}.", ending.status)
        else:
            results = self.run._follower.results_at(ending)
            answer = _as_text(results[FLOW_ID].output if results else await self.run.result()).strip()
            if answer or not self._is_whole:
                self._is_whole &= not answer.startswith(self._shown)
                self._show(answer, is_whole=True)
            if not self.writer.is_over:
                self._close_text()
                self.writer.finish()


def _answer_in(text: str) -> str:
    return without_stop_word(without_thoughts(text)).strip()


def _settled(text: str) -> str:
    """The part of an unfinished reply that its later tokens will leave in the answer."""
    text = _answer_in(text)
    for word in (STOP_WORD, "<think>"):
        start = text.find(word[0], -len(word))
        while start >= 0 and not word.startswith(text[start:]):
            start = text.find(word[0], start + 1)
        if start >= 0:
            return text[:start].rstrip()
    return text


def _as_text(value: Any) -> str:
    if isinstance(value, ChatResult):
        value = value.summary
    if value is None or isinstance(value, str):
        return value or ""
    return to_json(value, by_alias=True).decode()
