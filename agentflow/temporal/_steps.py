"""The workflow's own steps. They give it what it has to know of the store, and pass its decisions on to the store."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from .._queue.batch import Batch
from .._queue.options import MOST_CHATS_BY_DEFAULT
from .._replay.errors import described, error_from
from .._run.claim import give_up, hand_over
from .._run.execute import status_after
from .._store import Store, control, shared
from .._store.runs import ENDED
from .._values.errors import RunBusy, RunNotFound, StoreError
from .._values.results import RunStatus
from .._values.rows import row_prefix
from . import _payloads as payloads
from ._payloads import AttemptId, Board, News
from ._plans import Plans

MOST_AT_ONCE = 1000
"""Of one run's chats. Each may be a share of its own, and Temporal refuses more than 2,000 pending activities."""

logger = logging.getLogger("agentflow")


async def in_store(store: Store, attempt: AttemptId) -> shared.StoredAttempt:
    scope = await shared.scope_of(store, attempt.run_id, attempt.number)
    return shared.StoredAttempt(store, attempt.run_id, scope, attempt.since)


def _status_after(error: str) -> RunStatus:
    return status_after(error_from(error))


@contextmanager
def retried_in_silence(attempt: AttemptId) -> Iterator[None]:
    """An error's text may quote a chat, so it goes to the worker's log and never to Temporal."""
    try:
        yield
    except Exception as error:
        trace = None if isinstance(error, StoreError | RunBusy) else error
        logger.warning("A step of run %r will be tried again: %s", attempt.run_id, described(error), exc_info=trace)
        raise ApplicationError("See the worker's log.", category=ApplicationErrorCategory.BENIGN) from None


class Steps:
    def __init__(self, store: Store, plans: Plans, mark: str) -> None:
        self._store, self._plans, self._mark = store, plans, mark

    @activity.defn(name=payloads.BEGIN)
    async def begin(self, attempt: AttemptId) -> Board | None:
        """None if the run has nothing to do."""
        with retried_in_silence(attempt):
            scope = (await in_store(self._store, attempt)).scope
            where = (self._store, attempt.run_id, scope)
            try:
                before = await control.state(*where)
            except RunNotFound:
                logger.warning("Run %r is not in this worker's store, %s.", attempt.run_id, self._store)
                return None
            if before.engine != self._mark or before.status in ENDED:
                return None
            try:
                return await self._board(attempt, scope, before)
            except StoreError:
                raise
            except Exception as error:
                await give_up(self._store, await control.spec(*where), error, self._mark)
        await self.finish(replace(attempt, since=before.last_seq), is_complete=False)  # It may have been stopping.
        return None

    async def _board(self, attempt: AttemptId, scope: str | None, before: control.State) -> Board | None:
        planned = await self._plans.of(attempt)
        options, graph = planned.job.options, payloads.pack_graph(planned.own)
        if planned.difference is not None:
            self._plans.forget(attempt)  # The store is about to get this worker's version.
            if options.on_change == "raise" and not before.last_seq:
                raise planned.changed()
        with suppress(RunBusy):  # The run is not due, or has begun in a workflow that was lost.
            await hand_over(self._store, options, planned.plan, planned.own, self._mark)
        cursor = await shared.cursor(self._store, attempt.run_id, scope, self._mark)
        if cursor is None:
            return None
        attempt = replace(attempt, since=cursor.seq)
        done: list[int] = []
        # A resumed or changed run replays its finished chats, to find what differs from their record.
        # In store format 1, a session was saved only when its run ended, so finished chats may have a turn to add.
        if not (before.is_queued or planned.difference or options.on_change == "rerun" or options.session):
            outcomes = await control.outcomes(self._store, attempt.run_id, scope)
            ids = planned.plan.graph.ids
            done = [chat for chat, chat_id in enumerate(ids) if outcomes.get(chat_id, ("",))[0] == "done"]
        limit = min(options.max_concurrency or MOST_CHATS_BY_DEFAULT, MOST_AT_ONCE)
        return Board(attempt, graph, limit, cursor, payloads.pack_states({}), payloads.pack(done))

    @activity.defn(name=payloads.NEWS)
    async def news(self, attempt: AttemptId, cursor: tuple[int, float], park: bool) -> News | None:
        with retried_in_silence(attempt):
            stored = await in_store(self._store, attempt)
            found = await stored.news(shared.Cursor(*cursor), park=park)
            if found is None:
                return None
            answered = set(found[0])
            if not answered:
                return News([], found[1])
            spec = await control.spec(self._store, attempt.run_id, stored.scope)
            if spec.mode == "flow":
                return News([0], found[1])
            if spec.mode == "batch" and spec.inputs:
                asking = {str(chat_id).partition("/")[0] + "/" for chat_id in answered}
                keys = Batch([], spec.inputs["rows"], spec.inputs["key"]).keys
                return News([], found[1], [(0, number) for number, key in enumerate(keys) if row_prefix(key) in asking])
            chats = [position for position, chat in enumerate(spec.chats) if chat.chat_id in answered]
            entries = {str(chat.chat_id): position for position, chat in enumerate(spec.chats)}
            parts = (str(chat_id).rpartition("/") for chat_id in answered)
            items = [
                (entries[stem], int(number)) for stem, _, number in parts if stem in entries and number.isdecimal()
            ]
            return News(chats, found[1], sorted(items))

    @activity.defn(name=payloads.FINISH)
    async def finish(self, attempt: AttemptId, is_complete: bool) -> None:
        with retried_in_silence(attempt):
            stored = await in_store(self._store, attempt)
            await stored.finish(_status_after, is_complete=is_complete)
            self._plans.forget(attempt)
