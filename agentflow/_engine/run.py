"""What all the chats of one run share."""

from __future__ import annotations

import asyncio
import itertools
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import anyio

from .._services.console import Console
from .._services.observers import observers
from .._values.events import BaseEvent
from .._values.records import Charge, Effect, Record, RunLog
from .feed import Feed
from .memory import Home, Outside, Private, Source
from .options import Options
from .pacing import take_turn
from .participant import Participant, Settings
from .spending import Account
from .waiting import WaitingRoom

GRACE_SECONDS = 2.0
_ROWS = (Charge, Effect)
"""The commonest records. pydantic is slow to say that they are no events."""


@dataclass(slots=True)
class Host:
    """A `Runtime`'s or a worker's say in a run. Its questions are durable, and nothing of it reaches the agents."""

    flow: str
    on_event: Callable[[BaseEvent], None]
    """Gets tokens, and stored events once they are committed. It is quick, and may be called on any thread."""
    question_timeout: float | None = None
    shares_run: bool = False
    """Other processes run the other chats, and need each one's transcripts from the store."""
    draining: bool = False
    """It will leave soon, so no tool starts that it could leave in doubt."""
    leaving: bool = False
    """Set this before cancelling, to leave the run for another owner instead of ending it."""


class Run:
    def __init__(self, options: Options, console: Console, host: Host | None = None, outer: Run | None = None) -> None:
        self.id = options.run_id or uuid.uuid4().hex[:16]
        self.options = options
        self.console = console
        self.host = host
        self.scope: str | None = options.scope or (outer.scope if outer else None)
        self.has_private_settings: bool = bool(host or self.scope or (outer and outer.has_private_settings))
        self.has_private_history: bool = bool(
            self.has_private_settings or options.session or (outer and outer.has_private_history)
        )
        self.beginning: Source = Private({}) if self.has_private_history else Outside.now()
        self.log: RunLog | None = None
        self.is_new = True
        """No earlier attempt has left anything to replay."""
        self.is_closed = False
        """It was done before, so this attempt only reads it back."""
        self.ended = False
        self.feed = Feed(options.on_event) if options.on_event else None
        self.account = Account(options.budget)
        self.room: WaitingRoom | None = None
        self.cast: Callable[[], Iterable[Participant]] = tuple
        """All the agents that its plan reaches."""
        self._outer = outer
        self._settings: dict[Home, Settings] = {}
        self._halted_by: BaseException | None = None
        self._intents: list[None] = []
        self._winding_down_on: asyncio.AbstractEventLoop | None = None
        self._wound_down = asyncio.Event()
        self._seq = 0
        self._numbering = threading.Lock()
        self._uncommitted: deque[BaseEvent] = deque()
        """Posted events, and the tokens that came after them and must not overtake them."""
        self._charges = itertools.count(1)
        self._attempt = uuid.uuid4().hex[:12]

    def attach(self, log: RunLog) -> None:
        self.log, self._seq, self.is_new = log, log.last_seq, log.earlier is None
        log.on_commit = self._committed

    @property
    def public_id(self) -> str | None:
        """An id that nobody chose and no store knows would name nothing."""
        return self.id if self.log or self.options.run_id else None

    @property
    def wants_messages(self) -> bool:
        return bool(self.log or self.feed or observers)

    @property
    def wants_tokens(self) -> bool:
        return bool(self.host or self.feed)

    def settings_of(self, home: Home, shared: Settings) -> Settings:
        if home not in self._settings:
            inherits = self._outer is not None and self._outer.has_private_settings
            source = self._outer.settings_of(home, shared) if self._outer and inherits else shared
            self._settings[home] = source.private_copy()
        return self._settings[home]

    def adopt(self, home: Home, settings: Settings) -> None:
        """An agent that is built inside this run needs no copy: no other run has it yet."""
        self._settings[home] = settings

    def start_over(self) -> None:
        """A replay must begin with the settings that the first pass began with."""
        self._settings.clear()
        self.is_new = False

    def new_charge_id(self) -> str:
        return f"{self._attempt}-{next(self._charges)}"

    def halt(self, error: BaseException) -> None:
        """Start no more effects. Those in flight may finish, since they are paid for already."""
        self._halted_by = self._halted_by or error

    @contextmanager
    def holding_an_intent(self) -> Iterator[None]:
        self._intents.append(None)
        try:
            yield
        finally:
            self._intents.pop()

    @property
    def has_a_tool_at_work(self) -> bool:
        return bool(self._intents)

    @property
    def is_winding_down(self) -> bool:
        """Not on another loop, whose work nobody would cancel."""
        return self._winding_down_on is not None and self._winding_down_on is asyncio.get_running_loop()

    async def wind_down(self) -> None:
        """Before a failure cancels the other chats, give their tools a moment, so that they are not left in doubt."""
        self._winding_down_on = asyncio.get_running_loop()
        try:
            with anyio.move_on_after(GRACE_SECONDS):
                while self._intents:
                    await anyio.sleep(0.01)
        finally:
            self._wound_down.set()

    async def wait_to_be_cancelled(self) -> None:
        """Returns only to work that the cancellation does not reach, such as a shielded clean-up."""
        await self._wound_down.wait()
        await anyio.sleep(0.05)

    def raise_if_halted(self) -> None:
        if self._halted_by is not None:
            raise self._halted_by

    def post(self, *records: Record) -> None:
        """Store these records together, and tell the observers of the events among them."""
        events = [record for record in records if type(record) not in _ROWS and isinstance(record, BaseEvent)]
        for event in events:
            self.observe(event)
        if self.log is not None:
            if events and self.wants_tokens:
                with self._numbering:
                    self.log.post(*records)
                    self._uncommitted += events
            elif records:
                self.log.post(*records)
        elif self.feed is not None:
            with self._numbering:
                for event in events:
                    self._seq = event.seq = self._seq + 1
                    self.feed.put(event)

    def announce(self, event: BaseEvent) -> None:
        """Tell of an event that is never stored."""
        with self._numbering:
            event.run_id, event.seq = self.id, self._seq
            if self._uncommitted and event.type == "token":
                self._uncommitted.append(event)
            else:
                self._hand_over(event)

    async def flush(self) -> None:
        if self.log is not None:
            await self.log.flush()
        if self.host is not None:
            await take_turn()  # one commit wakes many runs

    async def make_room(self) -> None:
        if self.feed is not None:
            await self.feed.make_room()
        if self.host is not None:
            await take_turn()

    def observe(self, event: BaseEvent) -> None:
        """Tell the console and the process's observers, which do not wait for a commit."""
        event.__dict__["run_id"] = self.id  # past pydantic's slow `__setattr__`
        self.console.observe(event)
        for observer in observers:
            observer(self, event)

    def _committed(self, events: Sequence[BaseEvent]) -> None:
        held = self._uncommitted
        with self._numbering:
            for event in events:
                self._seq = event.seq
                self._hand_over(event)
                if held and held[0] is event:
                    held.popleft()
                while held and held[0].type == "token":
                    held[0].seq = self._seq
                    self._hand_over(held.popleft())

    def _hand_over(self, event: BaseEvent) -> None:
        if self.feed is not None:
            self.feed.put(event)
        if self.host is not None:
            self.host.on_event(event)
