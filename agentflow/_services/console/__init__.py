"""What a person at the terminal sees of a run, and types into it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._values.errors import InputUnavailable
from ..._values.events import BaseEvent
from ..._values.messages import Message, text_of
from ..._values.records import PlannedChat
from ..._values.results import ChatId
from ..bridge import call
from ..iostream import IOStream


class Console:
    def begin(self, outline: Callable[[], Sequence[PlannedChat]], *, parallel: bool, quiet: bool) -> None:
        self._parallel = parallel

    def end(self) -> None:
        pass

    def observe(self, event: BaseEvent) -> None:
        pass

    async def message(self, chat_id: ChatId, sender: str, recipient: str, message: Message) -> None:
        IOStream.get_default().print(f"{sender} (to {recipient}):\n\n{text_of(message.get('content'))}\n\n{'-' * 80}")

    async def token(self, chat_id: ChatId, text: str) -> None:
        pass

    async def ask(self, chat_id: ChatId | None, prompt: str) -> str:
        try:
            return str(await call(IOStream.get_default().input, prompt))
        except EOFError:
            raise InputUnavailable("A chat needs a typed answer, and stdin is closed.") from None
