"""What all the chats of one run share."""

from __future__ import annotations

import asyncio
import itertools
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import anyio

from .._console import Console
from .._queue.options import Options
from .._values.events import BaseEvent
from .._values.records import RunLog, RunSpec
from .._values.usage import Tally
from .budget import Account
from .event_bus import EventBus, Feed
from .history import STATE, Home, Outside, Private, Source
from .limiter import Limiter
from .ownership import Changed, SettingsView, leave_on_agents
from .pacing import take_turn
from .questions import WaitingRoom
from .settings import Settings

if TYPE_CHECKING:
    from .._store.reuse import Reuse

GRACE_SECONDS = 2.0
"""How long a failure waits for tools in flight. Cancelling one would leave it in doubt."""


@dataclass(slots=True)
class Host:
    """A `Runtime`'s or a worker's say in a run. Its questions are durable, and nothing of it reaches the agents."""

    flow: str
    on_event: Callable[[BaseEvent], None]
    """Gets tokens, and stored events once they are committed. It is quick, and may be called on any thread."""
    question_timeout: float | None = None
    draining: bool = False
    """It will leave soon, so no tool starts that it could leave in doubt."""
    leaving: bool = False
    """Set this before cancelling, to leave the run for another owner instead of ending it."""
    log: RunLog | None = None
    """Set if it claimed the run as it created it."""


class Run(EventBus):
    def __init__(
        self,
        options: Options,
        console: Console,
        host: Host | None = None,
        outer: Run | None = None,
        caller: SettingsView | None = None,
    ) -> None:
        """`outer` is the run that it was started inside, and `caller` has the settings of the chat that started it."""
        super().__init__(options.run_id or uuid.uuid4().hex[:16], console)
        self.options = options
        self.host = host
        self.scope: str | None = options.scope or (outer.scope if outer else None)
        self.outer_sessions: tuple[tuple[str | None, str | None], ...] = ()
        """The scope and session of each run that it was started inside."""
        if outer is not None:
            self.outer_sessions = (*outer.outer_sessions, (outer.scope, outer.options.session))
        self._keeps_to_itself = bool(host or options.scope or options.session)
        self.has_private_history: bool = self._keeps_to_itself or bool(outer and outer.has_private_history)
        self.is_guarded: bool = bool(self.has_private_history or options.budget or (outer and outer.is_guarded))
        """A call that escaped it could leak a tenant's text or break a cap."""
        self.beginning: Source = Private({}) if self.has_private_history else Outside.now(options.run_id)
        self.limiter = Limiter(options.places)
        self.stays_in_memory = False
        """It has changed agents in a way that no store can hold, so it is not parked while it waits."""
        self.log: RunLog | None = None
        self.inputs_fingerprint: str | None = None
        """It is taken before any tool could change the inputs."""
        self.is_new = True
        """No earlier attempt has left anything to replay."""
        self.resumed_spec: RunSpec | None = None
        """That of a resumed flow, with this attempt's inputs. It is stored once they have given a value."""
        self.is_closed = False
        """It was done before, so this attempt only reads it back."""
        self.reuse: Reuse | None = None
        self.is_silent = host is not None
        self.chat_prefix = ""
        """For a row of a batch, what the ids of its chats begin with."""
        self.tally: Tally | None = None
        """For a row of a batch, all its calls."""
        self.ended = False
        self.is_starting = True
        """No model has said anything yet, so whoever started it has nothing to read."""
        self.chat_count = 0
        """Of the chats that flows and `for_each` have made."""
        self.feed = Feed(options.on_event) if options.on_event else None
        self.account = Account(options.budget)
        self._tools_in_flight: list[None] = []
        """A list, since threads can share one without a lock."""
        self._winding_down_on: asyncio.AbstractEventLoop | None = None
        self._wound_down = asyncio.Event()
        self.waves: Any = None
        """Its requests for batch APIs, with `batch_api=True`."""
        self.steps_at_work: set[str] = set()
        """Their keys. A flow's step holds no place, and a wave waits for it all the same."""
        self.room: WaitingRoom | None = None
        self._caller = caller
        self._settings: dict[Home, Settings] = {}
        self._halted_by: BaseException | None = None
        self.on_halt: set[Callable[[], None]] = set()
        """Each is called on the thread that halts the run."""
        self._charges = itertools.count(1)
        self._attempt = uuid.uuid4().hex[:12]
        if self.feed is not None:
            self.subscribe(self.feed.put)
        if host is not None:
            self.subscribe(host.on_event)

    def attach(self, log: RunLog) -> None:
        self.log, self.is_new = log, log.earlier is None
        self.store_in(log)

    @property
    def public_id(self) -> str | None:
        """An id that nobody chose and no store knows would name nothing."""
        return self.id if self.log or self.options.run_id else None

    def settings_of(self, home: Home) -> Settings:
        """As the run first found them, whatever other runs leave on the agent meanwhile."""
        settings = self._settings.get(home)
        if settings is None:
            settings = home.settings if self._caller is None else self._caller.read(home)
            if self._keeps_to_itself and home is STATE:
                assert isinstance(self.beginning, Private)
                settings = Settings(state=self.beginning.state())
            elif self._keeps_to_itself and (settings.finished_chats or settings.stand_in):
                settings = replace(settings, finished_chats=None, stand_in=None)
            self._settings[home] = settings
        return settings

    def hand_back(self, changes: list[Changed]) -> None:
        """Leave what its chats changed to the chat that started the run, or else on the agents, as AutoGen does."""
        if self._keeps_to_itself or not changes:
            return
        if self._caller is None:
            leave_on_agents(changes)
        else:
            self._caller.apply(changes)

    def start_over(self) -> None:
        self.is_new = False
        self.chat_count = 0

    def new_charge_id(self) -> str:
        return f"{self._attempt}-{next(self._charges)}"

    def halt(self, error: BaseException) -> None:
        """Start no more effects. Those in flight may finish, since they are paid for already."""
        if self._halted_by is None:
            self._halted_by = error
            for callback in self.on_halt.copy():
                callback()

    def raise_if_halted(self) -> None:
        if self._halted_by is not None:
            raise self._halted_by

    @contextmanager
    def tool_in_flight(self) -> Iterator[None]:
        self._tools_in_flight.append(None)
        try:
            yield
        finally:
            self._tools_in_flight.pop()

    @property
    def has_tools_in_flight(self) -> bool:
        return bool(self._tools_in_flight)

    async def wind_down(self) -> None:
        """Give the tools in flight a moment to finish. Await this before cancelling the chats."""
        self._winding_down_on = asyncio.get_running_loop()
        try:
            with anyio.move_on_after(GRACE_SECONDS):
                while self._tools_in_flight:
                    await anyio.sleep(0.01)
        finally:
            self._wound_down.set()

    @property
    def is_winding_down(self) -> bool:
        """It is false on another loop, whose work nobody would cancel."""
        return self._winding_down_on is not None and self._winding_down_on is asyncio.get_running_loop()

    async def wait_to_be_cancelled(self) -> None:
        """Returns only to work that the cancellation does not reach, such as a shielded clean-up."""
        await self._wound_down.wait()
        await anyio.sleep(0.05)

    async def flush(self) -> None:
        """Wait until all that was posted is durable."""
        await self._log.flush()
        if self.host is not None:
            await take_turn(is_starting=self.is_starting)  # One commit wakes many runs.

    async def make_room(self) -> None:
        if self.feed is not None:
            await self.feed.make_room()
        if self.host is not None:
            await take_turn(is_starting=self.is_starting)
