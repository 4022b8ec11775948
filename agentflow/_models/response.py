"""Reading a response's body, whole or as a stream of events, into an `Answer`."""

from __future__ import annotations

import json
import re
from typing import Any

from pydantic_core import from_json

from .failures import Failure, from_payload, prose_of
from .providers.common import Answer, Reader, check_depth, tier_in, units_in
from .providers.converse import FrameParser

ERROR = b"error:"
"""Opens the data of an event that reports an error, however the server marked it."""

_BOM = b"\xef\xbb\xbf"
_OTHER_FIELDS = (b":", b"event:", b"id:", b"retry:")
_LINE_END = re.compile(rb"\r\n?")


class EventParser:
    """Gives each event's data. Every API that we speak repeats an event's type in there, unless it is an error."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False
        self.stray: list[bytes] = []
        """Lines that are no part of an event, as when a server breaks off with a bare JSON error."""

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._after_cr and chunk:
            chunk, self._after_cr = chunk.removeprefix(b"\n"), False
        if b"\r" in chunk:
            self._after_cr = chunk.endswith(b"\r")
            chunk = _LINE_END.sub(b"\n", chunk)
        # Not `splitlines` on text, which would also break at a U+2028 inside the JSON.
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines and self._unfinished:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished.clear()
        if rest:
            self._unfinished.append(rest)
        events: list[bytes] = []
        data = self._data
        for line in lines:
            if line.startswith(b"data: "):
                data.append(line[6:])
            elif line:
                self._other_line(line.removeprefix(_BOM))
            elif data:
                events.append(b"\n".join(data))
                data.clear()
        return events

    def end(self) -> list[bytes]:
        """The last event, if no blank line followed it. Its JSON tells whether it is whole."""
        return self.feed(b"\n\n\n")

    def _other_line(self, line: bytes) -> None:
        if line.startswith(b"data:"):
            self._data.append(line[5:].removeprefix(b" "))
        elif line.startswith(ERROR):
            self._data.insert(0, line)
        elif line in (b"event: error", b"event:error"):
            self._data.insert(0, ERROR)
        elif line and not line.startswith(_OTHER_FIELDS):
            self.stray.append(line)


_MISSHAPEN = (KeyError, IndexError, TypeError, AttributeError, ValueError, RecursionError)
_START_OF_BODY = 2**16
_KEEP_ALIVES = ("ping", "keepalive")

Parser = EventParser | FrameParser


def read_body(api: Reader, data: bytes) -> Answer:
    if data.lstrip().startswith((b"data:", b"event:", ERROR, b":")):  # a stream under another content type
        reader = StreamReader(api)
        reader.feed(data)
        return reader.answer()
    try:
        return _answer_in(api, _payload(data))
    except _MISSHAPEN:
        raise _unreadable(data) from None


class StreamReader:
    def __init__(self, api: Reader, parser: Parser | None = None) -> None:
        self._api, self._collector, self._parser = api, api.collector(), parser or EventParser()
        self._saw_done = False
        self.events = 0
        """How many have come, other than those that only keep the connection open."""

    @property
    def ended(self) -> bool:
        return self._saw_done or self._collector.ended

    def feed(self, chunk: bytes) -> list[str]:
        """The new pieces of the reply's text."""
        return self._add(self._parser.feed(chunk))

    def end(self) -> list[str]:
        return self._add(self._parser.end())

    def answer(self) -> Answer:
        self.end()
        stray = b"\n".join(self._parser.stray)
        try:
            # Some servers close a stream in good order after a bare error.
            if b"error" not in stray.lower() and (body := self._collector.whole(saw_done=self._saw_done)) is not None:
                return _answer_in(self._api, body)
        except _MISSHAPEN:
            raise Failure("its stream is not in the API's format.") from None
        if stray:
            return read_body(self._api, stray.lstrip(b": \t\v\f"))
        raise Failure("its stream was cut off before the end of the reply.")

    def _add(self, events: list[bytes]) -> list[str]:
        texts = []
        collector = self._collector
        for data in events:
            if self._saw_done or collector.ended or not data:
                continue
            if data.startswith(b"[DONE]"):
                self._saw_done = True
                continue
            try:
                event = _payload(data)
                self.events += event.get("type") not in _KEEP_ALIVES
                if text := collector.add(event):
                    texts.append(text)
            except _MISSHAPEN:
                raise (_reported(data.removeprefix(ERROR)) if data.startswith(ERROR) else _unreadable(data)) from None
        return texts


def _payload(data: bytes) -> Any:
    try:
        payload = from_json(data)
    except ValueError:  # it refuses half of a surrogate pair, which a stream may split between two events
        payload = json.loads(data)
    if type(payload) is list:
        # Gemini wraps errors in a list. Several items are the pieces of a reply, and the first is not all of it.
        [payload] = [item for item in payload if item.get("error")][:1] or payload
    if payload.get("error"):
        raise from_payload(payload["error"])
    if payload.get("object") == "error" or payload.get("type") == "error":
        raise from_payload(payload)
    return payload


def _answer_in(api: Reader, body: Any) -> Answer:
    answer = api.answer(body)
    answer.tier = tier_in(body)
    answer.units = {unit: number for unit, number in (answer.units | units_in(body)).items() if number}
    if answer.native:
        check_depth(answer.native)
    text = answer.message["content"]
    if text and not text.isascii():
        # Join split surrogate pairs and replace lone halves, which no file or terminal could take.
        answer.message["content"] = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    answer.finish_reason = str(answer.finish_reason)
    answer.model = answer.model if isinstance(answer.model, str) else None
    answer.response_id = answer.response_id if isinstance(answer.response_id, str) else None
    return answer


def _reported(data: bytes) -> Failure:
    try:
        return from_payload(_payload(data))
    except Failure as failure:
        return failure
    except _MISSHAPEN:
        return from_payload(prose_of(data[:_START_OF_BODY]))


def _unreadable(data: bytes) -> Failure:
    return Failure(f"its answer is cut off, or is not in the API's format: {prose_of(data[:_START_OF_BODY])}")
