"""`RunHandle`: one run, wherever it is at work."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

import anyio

from .._queue.inputs import BadRequest
from .._queue.options import OnChange
from .._state.context import enclosing_run
from .._store import control
from .._store.store import check_count
from .._values.budget import Budget
from .._values.errors import ConfigError
from .._values.events import Event, Question
from .._values.records import FLOW_ID
from .._values.results import RunStatus
from .engine import Engine, Setup
from .flows import as_stored
from .following import Follower
from .results import own_copies, stored_outcome

CANCEL_SECONDS = 5.0


class RunHandle:
    """What `Runtime.start` and `Runtime.get` return. Dropping it, or cancelling a wait on it, leaves the run alone."""

    def __init__(self, setup: Setup, engine: Engine, run_id: str, scope: str | None) -> None:
        self.id = run_id
        self.scope = scope
        self._setup, self._engine = setup, engine
        self._where = (setup.store, run_id, scope)
        self._follower = Follower(setup, run_id, scope)
        self._was_joined = False
        """`start` found a run with this id."""
        self._new_turn_of: str | None = None
        """The session in which `start` created it."""

    def __repr__(self) -> str:
        return f"RunHandle(id={self.id!r}, scope={self.scope!r})"

    @property
    def run_id(self) -> str:
        """The same as `id`, under the name that events and results use."""
        return self.id

    async def status(self) -> RunStatus:
        """A run that is queued counts as `running`, and one that has only questions left as `waiting`."""
        return await control.status(*self._where)

    def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        """The stored events whose `seq` is above `after`, then new ones, until the run has ended."""
        return self._follower.events(check_count("after", after))

    async def questions(self) -> list[Question]:
        """The open questions, oldest first."""
        return await control.questions(*self._where)

    async def answer(self, question_id: str, answer: str) -> None:
        """The first answer wins. A later one, or one to an expired question, raises `AlreadyAnswered`.

        An answer to an approval that is neither a yes nor a refusal raises `ConfigError`, and the question stays open.
        """
        await control.answer(*self._where, question_id, answer)
        await self._wake()

    async def approve(self, question_id: str | None = None) -> None:
        """Allow a tool call once, with the arguments that its question shows.

        Without an id, exactly one approval must be open. Give the id that a person saw, so that a second click cannot
        approve the next call.
        """
        await self.answer(await self._approval(question_id), "yes")

    async def reject(self, reason: str = "", question_id: str | None = None) -> None:
        """Refuse a tool call. The model is told the reason. The id is as for `approve`."""
        if not isinstance(reason, str):
            raise ConfigError(f"A reason must be a str, not a {type(reason).__name__}.")
        await self.answer(await self._approval(question_id), f"no: {reason}" if reason else "no")

    async def _approval(self, question_id: str | None) -> str:
        if question_id is not None:
            if (await control.question(*self._where, question_id)).kind != "approval":
                raise BadRequest(f"Question {question_id!r} is not an approval. Use `answer`.")
            return question_id
        ids = [question.id for question in await self.questions() if question.kind == "approval"]
        if not ids:
            raise BadRequest(f"Run {self.id!r} waits for no approval.")
        if len(ids) > 1:
            raise BadRequest(f"Run {self.id!r} waits for {len(ids)} approvals. Pass one's id: {', '.join(ids)}.")
        return ids[0]

    async def result(self) -> Any:
        """Wait for the run's end, then return or raise what `a_initiate_chats` or a flow's `a_run` would."""
        self._refuse_to_wait_for_ever()
        state = await self._follower.end()
        ending, outcome = self._follower.channel.outcome or (None, None)
        # The `seq` alone could be that of a deleted run with this id.
        if outcome is None or [ending] != await control.events(*self._where, state.last_seq - 1, 1):
            outcome = await stored_outcome(self._setup, self.id, self.scope)
        if isinstance(outcome, Exception):
            raise outcome
        results = own_copies(outcome)
        return results[FLOW_ID].output if FLOW_ID in results else results

    def _refuse_to_wait_for_ever(self) -> None:
        caller = enclosing_run()
        if caller is None or caller.ended or self._new_turn_of is None:
            return
        if (self.scope, self._new_turn_of) in (*caller.outer_sessions, (caller.scope, caller.options.session)):
            raise ConfigError(
                f"Run {self.id!r} begins only after the turn of session {self._new_turn_of!r} that is waiting for it. "
                "Do not wait for it here, or start it in another session."
            )

    async def cancel(self) -> None:
        """Stop the run, and wait a few seconds at most until it has. A run that has ended stays as it is."""
        await self._request_cancel()
        with anyio.move_on_after(CANCEL_SECONDS):
            await self._follower.end()

    async def resume(self, *, budget: Budget | None = None, on_change: OnChange | None = None) -> None:
        """Go on with a failed, cancelled or over-budget run, paying only for what is left. Raises `RunBusy` if it runs.

        An option that is given holds for this run from now on, and a budget changes only the caps that it names.
        A crashed run needs no call, and one does no harm.
        """
        self._setup.channels.require_open_here()
        changes = as_stored({"budget": budget, "on_change": on_change})
        state = await control.state(*self._where)
        if state.flow not in self._setup.flows.names:
            raise BadRequest(f"Run {self.id!r} is not of one of this Runtime's flows, so it cannot be resumed here.")
        await self.status()  # a run that is being parked is not busy
        if await control.reopen(
            *self._where, changes, engine=self._engine._mark, most_queued=self._engine._most_queued
        ):
            await self._wake()

    async def _request_cancel(self) -> None:
        self._setup.channels.require_open_here()
        with anyio.CancelScope(shield=True):
            await self._engine._cancel(self.id, self.scope)

    async def _wake(self) -> None:
        if self._setup.channels.is_open_here:
            await self._engine._wake(self.id, self.scope)
