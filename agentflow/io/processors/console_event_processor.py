"""The default processors, which show a response as `initiate_chat` would show its chat."""

from __future__ import annotations

import sys
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from ..._concurrency.bridge import block, call, call_errand
from ..._console import Console, transcript
from ..._console.iostream import IOStream
from ..._console.listener import listener
from ..._console.outputs import prints_to_stdout
from ..._console.text import takes_colour
from ...events.agent_events import BasePrintReceivedEvent

__all__ = ["AsyncConsoleEventProcessor", "ConsoleEventProcessor"]


class _Printer:
    _streamed = ""

    def _show(self, event: Any) -> None:
        stream: Any = IOStream.get_default()
        if listener() is not None:
            if event.type not in ("termination", "run_completion", "error"):  # The outer stream's chat goes on.
                stream.send(event)
            return
        with suppress(BrokenPipeError):
            if isinstance(event.content, BasePrintReceivedEvent):
                stream.print(self._text_of(event.content, prints_to_stdout(stream)), flush=True)
            else:
                event.print()
        if event.type == "stream":
            self._streamed += event.content.content

    def _text_of(self, message: BasePrintReceivedEvent, is_on_stdout: bool) -> str:
        colour = is_on_stdout and takes_colour(sys.stdout)
        streamed, self._streamed = self._streamed, ""
        if not streamed:
            return message._text(colour=colour)
        if streamed != message.content:
            return f"\n\n{message._text(colour=colour)}"
        head = transcript.heading(message.sender, message.recipient, colour=colour)
        return transcript.streamed_block(f"\n\n{head}", message.model_dump())


async def _answer(request: Any) -> str:
    if request.password:
        return str(await call(IOStream.get_default().input, request.prompt, password=True))
    return await Console().ask(None, request.prompt)


class ConsoleEventProcessor(_Printer):
    """Prints each event on the current `IOStream`, and asks each question there."""

    def process(self, response: Any) -> None:
        """Handle each of the response's events, until its chat ends."""
        for event in response.events:
            self.process_event(event)

    def process_event(self, event: Any) -> None:
        """Print the event, or if it asks for input, get the person's answer."""
        if event.type == "input_request":
            event.content.respond(block(partial(_answer, event.content)))
        else:
            self._show(event)


class AsyncConsoleEventProcessor(_Printer):
    """`ConsoleEventProcessor` for the response of `a_run`."""

    async def process(self, response: Any) -> None:
        """Handle each of the response's events, until its chat ends."""
        async with aclosing(response.events) as events:
            async for event in events:
                await self.process_event(event)

    async def process_event(self, event: Any) -> None:
        """Print the event, or if it asks for input, get the person's answer."""
        if event.type == "input_request":
            await event.content.respond(await _answer(event.content))
        else:
            await call_errand(self._show, event)
