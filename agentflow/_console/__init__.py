"""What a person at the terminal sees of a run, and types into it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._concurrency.bridge import line_of_work
from .._values.events import BaseEvent
from .._values.messages import Message
from .._values.records import PlannedChat
from .._values.results import ChatId
from . import transcript
from .iostream import IOStream
from .listener import input_listener, listener
from .outputs import Output, OwnStream, prints_to_stdout, reads_the_keyboard
from .screen import screen
from .text import is_terminal, shown, takes_colour

if TYPE_CHECKING:
    from .keyboard import QuestionQueue
    from .progress import Progress

_PATIENCE = 0.05
"""How many seconds the end of a run waits for a terminal that is not reading. The rest is written later."""


@dataclass(slots=True, eq=False)
class _Streamed:
    """One model call's text, printed as it comes."""

    output: Output
    line: object
    tokens: list[str] = field(default_factory=list)
    is_shown: bool = True
    has_ended: bool = False


class Console:
    """The console of one run. It holds nothing until something is printed, since a service's runs seldom print."""

    _parallel = False
    _progress: Progress | None = None
    _streamed: _Streamed | None = None
    _own: OwnStream | None = None
    _questions: QuestionQueue | None = None

    def begin(self, outline: Callable[[], Sequence[PlannedChat]], *, parallel: bool, quiet: bool) -> None:
        self._parallel = parallel
        if quiet or not is_terminal(sys.stdout) or self._output() is not screen:
            return
        chats = outline()
        if len(chats) > 1:
            from .progress import Progress

            self._progress = Progress(chats)

    def end(self) -> None:
        self._end_streaming()
        progress, self._progress = self._progress, None
        if progress is not None:
            progress.end()
            screen.drain(_PATIENCE)

    @property
    def is_watching(self) -> bool:
        return self._progress is not None or self._streamed is not None

    def observe(self, event: BaseEvent) -> None:
        if self._progress is not None:
            self._progress.observe(event)
        streamed = self._streamed
        if streamed is not None:
            ends_its_call = event.type in ("cost", "retry") and streamed.line is line_of_work()
            if ends_its_call or event.type == "chat_ended":
                self._end_streaming()

    async def message(self, chat_id: ChatId, sender: str, recipient: str, message: Message) -> None:
        receiver = listener()
        if receiver is not None:
            await receiver.message(sender, recipient, message)
            return
        head = transcript.heading(sender, recipient, colour=self._takes_colour())
        streamed = self._take_streamed_text()
        if streamed:
            head = f"\n{head}"
        if streamed and streamed == message.get("content"):
            await self._print(chat_id, transcript.streamed_block(head, message))
        else:
            await self._print(chat_id, transcript.block(head, transcript.body(message)))

    async def next_speaker(self, chat_id: ChatId, name: str) -> None:
        receiver = listener()
        if receiver is not None:
            await receiver.next_speaker(name)
        else:
            await self._print(chat_id, transcript.next_speaker(name))

    async def token(self, chat_id: ChatId, text: str) -> None:
        """One call at a time is shown as it streams. Any other's reply is printed whole, as its message."""
        if self._parallel or not text:
            return
        receiver = listener()
        if receiver is not None:
            await receiver.token(text)
            return
        streamed, line = self._streamed, line_of_work()
        if streamed is None or streamed.has_ended:
            streamed = self._streamed = _Streamed(self._output(), line)
        elif streamed.line is not line:
            return
        elif streamed.output.writing is not streamed:
            streamed.is_shown = False  # Something else was printed in between.
        if streamed.is_shown:
            streamed.tokens.append(text)
            try:
                streamed.is_shown = await streamed.output.add_to_line(streamed, shown(text))
            except BaseException:
                self._end_streaming()
                raise

    async def ask(self, chat_id: ChatId | None, prompt: str) -> str:
        from . import keyboard

        receiver = input_listener()
        if receiver is not None:
            return await receiver.ask(prompt)
        stream = IOStream.get_default()
        prompt = shown(prompt)
        if self._parallel and chat_id is not None:
            prompt = transcript.labelled(chat_id, prompt)
        if reads_the_keyboard(stream):
            return await keyboard.ask(prompt)
        # Each run has its own queue of questions, since a program's stream may lead to another person in each.
        self._questions = self._questions or keyboard.QuestionQueue()
        async with self._questions.turn():
            return await self._questions.read(stream.input, prompt, self._output().print)

    def reader(self) -> Callable[..., object] | None:
        """The program's function that `ask` would call, if there is one."""
        from . import keyboard

        if input_listener() is not None:
            return None
        stream = IOStream.get_default()
        return keyboard.replaced_input() if reads_the_keyboard(stream) else stream.input

    async def _print(self, chat_id: ChatId, text: str) -> None:
        if self._parallel:
            text = transcript.labelled(chat_id, text, colour=self._takes_colour())
        await self._output().print(text)

    def _takes_colour(self) -> bool:
        return self._output() is screen and takes_colour(sys.stdout)

    def _output(self) -> Output:
        stream = IOStream.get_default()
        if prints_to_stdout(stream):
            return screen
        if self._own is None or self._own.stream is not stream:
            self._own = OwnStream(stream)
        return self._own

    def _end_streaming(self) -> None:
        streamed = self._streamed
        if streamed is not None:
            streamed.has_ended = True
            streamed.output.end_line(streamed)

    def _take_streamed_text(self) -> str:
        """The text that the latest model call streamed, or "" unless all of it was shown."""
        streamed = self._streamed
        if streamed is None or not (streamed.has_ended or streamed.line is line_of_work()):
            return ""
        self._end_streaming()
        self._streamed = None
        return "".join(streamed.tokens) if streamed.is_shown else ""
