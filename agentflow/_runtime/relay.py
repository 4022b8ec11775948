"""Tokens on their way from the process that makes a call to readers in other processes, as notices of the store.

A process with a reader keeps saying that it wants the run. Only then are the run's tokens sent, and only to it. Each
piece of text says where in its reply it begins, so a lost or repeated notice leaves no hole and no echo.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import anyio

from .._store import Store, control
from .._store.notices import PAYLOAD_BYTES, Notice, Notices
from .._values.events import BaseEvent, Event, Token
from .live import MOST_UNREAD, Channel, Key, Listener

RENEW_SECONDS = 1.0
WANTED_SECONDS = 5.0
LATE_SECONDS = 0.25
"""The end of a call, which a reader finds in the store, waits so long for the last tokens."""
PIECE_BYTES = PAYLOAD_BYTES - 200
"""What a notice has left for a piece's text and the names of its call."""

_WANTS = "wants"
_ENDS_A_CALL = ("cost", "retry")


class Piece(NamedTuple):
    seq: int
    began: int
    """The `seq` of the reply's first token, which tells it from another try of the same call."""
    offset: int
    is_repeat: bool
    """It was sent for a reader that came in the middle."""
    chat_id: Any
    call_id: str
    agent: str
    text: str
    is_inner: bool


def _name_of(key: Key) -> str:
    """It covers the scope, since two scopes may use one run id."""
    return hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()


class Relay:
    """A `Runtime`'s end of the exchange."""

    def __init__(self) -> None:
        self.address = os.urandom(8).hex()
        self.notices: Notices | None = None
        self.lock = threading.Lock()
        self.wanted: dict[str, dict[str, float]] = {}
        """By run, until when each address wants its tokens."""
        self._sources: WeakSet[Source] = WeakSet()
        self._inboxes: dict[str, list[Inbox]] = {}

    @asynccontextmanager
    async def opened(self, store: Store) -> AsyncIterator[None]:
        self.notices = notices = await control.notices(store)
        notices.listen(self.address, self._hear_pieces)
        notices.listen(_WANTS, self._hear_wants)
        renewing = asyncio.create_task(self._renew(notices), name="agentflow-relay")
        try:
            yield
        finally:
            self.notices = None
            notices.forget(self._hear_pieces)
            notices.forget(self._hear_wants)
            renewing.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([renewing])

    def source(self, key: Key, *, has_own_channel: bool) -> Source:
        """Where an attempt puts its events. With `has_own_channel`, this Runtime's readers get them another way."""
        source = Source(self, _name_of(key), self.address if has_own_channel else None)
        with self.lock:
            self._sources.add(source)
        return source

    @contextmanager
    def inbox(self, key: Key, channel: Channel, listener: Listener, after: int) -> Iterator[Inbox]:
        name, inbox = _name_of(key), Inbox(key[0], channel, listener, after)
        if self.notices is not None:
            with self.lock:
                self._inboxes[name] = [*self._inboxes.get(name, ()), inbox]
            if not channel.is_live:
                self.notices.send(_WANTS, [name, self.address, True])
        try:
            yield inbox
        finally:
            # No lock, since the garbage collector may close a dropped reader at any point.
            inbox.is_closed = True

    async def _renew(self, notices: Notices) -> None:
        while True:
            await anyio.sleep(RENEW_SECONDS)
            now = time.monotonic()
            with self.lock:
                still_open = {name: [box for box in all if not box.is_closed] for name, all in self._inboxes.items()}
                self._inboxes = {name: inboxes for name, inboxes in still_open.items() if inboxes}
                lasting = {name: {to: end for to, end in by.items() if end > now} for name, by in self.wanted.items()}
                self.wanted = {name: by for name, by in lasting.items() if by}
                elsewhere = [name for name, inboxes in self._inboxes.items() if not inboxes[0].channel.is_live]
            for name in elsewhere:
                notices.send(_WANTS, [name, self.address, False])

    def _hear_wants(self, notices: list[Notice]) -> None:
        until, newcomers = time.monotonic() + WANTED_SECONDS, defaultdict(set)
        with self.lock:
            for name, address, has_new_reader in notices:
                by_address = self.wanted.setdefault(name, {})
                if has_new_reader or address not in by_address:
                    newcomers[name].add(address)
                by_address[address] = until
            for source in self._sources if newcomers else ():
                for address in newcomers.get(source.name, ()):
                    source.repeat(address)

    def _hear_pieces(self, notices: list[Notice]) -> None:
        for name, *fields in notices:
            for inbox in self._inboxes.get(name, ()):
                inbox.put(fields)


class Source:
    """Sends one attempt's tokens to whoever wants them. `put` works on any thread."""

    def __init__(self, relay: Relay, name: str, skipped: str | None) -> None:
        self.name = name
        self._relay, self._skipped = relay, skipped
        self._seq = 0
        self._replies: dict[tuple[Any, str], _Reply] = {}

    def put(self, event: BaseEvent) -> None:
        if self._relay.notices is None:
            return
        with self._relay.lock:
            self._seq, addresses = event.seq, self._relay.wanted.get(self.name, ())
            if type(event) is Token:
                call = (event.chat_id, event.call_id)
                reply = self._replies.get(call) or self._replies.setdefault(call, _Reply(event))
                for address in addresses:
                    self._send_text(address, reply.first, reply.length, event.text, is_repeat=False)
                reply.texts.append(event.text)
                reply.length += len(event.text)
            elif event.type in _ENDS_A_CALL:
                self._replies.pop((event.chat_id, event.call_id), None)  # type: ignore[attr-defined]
                for address in addresses:
                    self._send(address, event.seq)
            elif event.type == "chat_ended":
                self._replies = {call: reply for call, reply in self._replies.items() if call[0] != event.chat_id}

    def close(self) -> None:
        """The attempt is over. If it lost its claim, no event has ended its calls."""
        with self._relay.lock:
            self._replies = {}

    def repeat(self, address: str) -> None:
        """Send the text so far of each call in flight."""
        for reply in self._replies.values():
            self._send_text(address, reply.first, 0, "".join(reply.texts), is_repeat=True)

    def _send_text(self, address: str, first: Token, offset: int, text: str, *, is_repeat: bool) -> None:
        names = (first.chat_id, first.call_id, first.agent)
        size = (PIECE_BYTES - len(json.dumps(names))) // 12  # As JSON, a character takes up to 12 bytes.
        if address != self._skipped and size > 0:
            for start in range(0, len(text), size):
                part = text[start : start + size]
                self._send(address, self._seq, first.seq, offset + start, is_repeat, *names, part, first.is_inner)

    def _send(self, address: str, *fields: Any) -> None:
        if address != self._skipped and (notices := self._relay.notices) is not None:
            notices.send(address, [self.name, *fields])


class _Reply:
    def __init__(self, first: Token) -> None:
        self.first = first
        self.texts: list[str] = []
        self.length = 0


class Inbox:
    """What one reader has been sent, and where it belongs among the events that the reader finds in the store."""

    def __init__(self, run_id: str, channel: Channel, listener: Listener, after: int) -> None:
        self.channel = channel
        self.is_closed = False
        self.floor = 0
        """Replies that began before this `seq` are over."""
        self._run_id, self._listener, self._cursor = run_id, listener, after
        self._latest = 0
        self._pieces: deque[Piece] = deque()
        self._ends: deque[int] = deque(maxlen=MOST_UNREAD)
        """The `seq` of each call's last event, once all its pieces have come."""
        self._lengths: dict[tuple[Any, str], tuple[int, int]] = {}
        """For each call in flight, when its reply began and how much of it the reader has."""
        self._void: OrderedDict[tuple[Any, str | None], int] = OrderedDict()
        """For recent calls and chats, the `seq` before which their replies are over."""

    def put(self, fields: list[Any]) -> None:
        if self.is_closed:
            return
        self._latest = max(self._latest, fields[0])
        if len(fields) == 1:
            self._ends.append(fields[0])
        elif len(self._pieces) < MOST_UNREAD:
            self._pieces.append(Piece(*fields))
        self._listener.wake()

    @property
    def is_in_use(self) -> bool:
        return bool(self._pieces or self._lengths)

    def has_heard_beyond(self, seq: int) -> bool:
        """Whether a sender has told of a later stored event, since this was last asked."""
        latest, self._latest = self._latest, 0
        return latest > seq

    async def wait_for_last_pieces(self, events: list[Event]) -> None:
        missing = {event.seq for event in events if event.type in _ENDS_A_CALL}
        with anyio.move_on_after(LATE_SECONDS):
            while missing:
                self._listener.rearm()
                missing.difference_update(self._ends.copy())
                if missing:
                    await self._listener.woken()

    def among(self, events: list[Event], after: int) -> list[Event]:
        """These stored events, which follow `after`, with the tokens that are due before, between and after them."""
        if not events and not self._pieces:
            return []
        waiting = deque(sorted((self._pieces.popleft() for _ in range(len(self._pieces))), key=lambda piece: piece.seq))
        merged: list[Event] = []
        for event in (*events, None):
            while waiting and waiting[0].seq <= after:
                piece = waiting.popleft()
                if text := self._new_text(piece):
                    about = {"chat_id": piece.chat_id, "call_id": piece.call_id, "agent": piece.agent}
                    merged.append(Token(run_id=self._run_id, seq=after, text=text, is_inner=piece.is_inner, **about))
            if event is not None:
                self._note(event)
                merged.append(event)
                after = event.seq
        self._pieces.extendleft(reversed(waiting))
        return merged

    def _note(self, event: BaseEvent) -> None:
        """The reader has this stored event, after which the earlier tokens of its call or chat are of no use."""
        over: tuple[Any, str | None]
        if event.type in _ENDS_A_CALL:
            over = call = (event.chat_id, event.call_id)  # type: ignore[attr-defined]
            self._lengths.pop(call, None)
        elif event.type in ("chat_started", "chat_ended"):
            over = (event.chat_id, None)
        else:
            return
        self._void[over] = event.seq
        self._void.move_to_end(over)
        if len(self._void) > MOST_UNREAD:
            self._void.popitem(last=False)

    def _new_text(self, piece: Piece) -> str:
        call = (piece.chat_id, piece.call_id)
        if piece.began < max(self.floor, self._void.get(call, 0), self._void.get((piece.chat_id, None), 0)):
            return ""
        began, length = self._lengths.get(call, (piece.began, 0))
        if began != piece.began:
            length = 0
        if piece.offset > length:
            return ""
        self._lengths[call] = (piece.began, max(length, piece.offset + len(piece.text)))
        if piece.is_repeat and piece.began <= self._cursor:  # A reader that reconnects may have this.
            return ""
        return piece.text[length - piece.offset :]
