"""Group commit: all that arrives during one commit shares the next. It also keeps the process's lease."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._values.errors import AgentflowError, RunBusy, StoreError
from . import claims, owners, posts
from .claims import Claim
from .notices import Changes, Watch
from .outbox import Outbox
from .posts import Post, Written
from .transaction import Connection, Driver, Transaction
from .worker import Job, Worker, as_ours, wake

RENEWALS_PER_LEASE = 5


class Abandon:
    """Give up a claim that may or may not be held, and keep trying if the store is unwell."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim


class Writer(Worker):
    def __init__(self, driver: Driver, changes: Changes, on_commit: Callable[[dict[int, int], bool], None]) -> None:
        """`on_commit` gets the last `seq` of each run that gained events, and whether a run's state may be new."""
        self.owner = os.urandom(8).hex()
        self.claims: dict[str, Claim] = {}
        """Only the writer's thread changes these."""
        self.has_company = False
        """Whether other processes have lately been at work in the store."""
        self._on_commit = on_commit
        self._watch = Watch(changes)
        self._abandoned: list[str] = []
        self._renewed_at = time.monotonic()
        self._has_claimed = False
        owners.open_here.add(self.owner)
        super().__init__(driver)

    def hold(self, claim: Claim) -> None:
        self._has_claimed = True
        self.claims[claim.token] = claim

    def stop(self) -> None:
        self.submit(_LEAVE)
        super().stop()

    @property
    def wants_polling(self) -> bool:
        return bool(self.claims or self._abandoned)

    def poll(self, connection: Connection) -> None:
        if self._abandoned or time.monotonic() - self._renewed_at > owners.LEASE_SECONDS / RENEWALS_PER_LEASE:
            moved = connection.transact(self._renew, write=True, patient=False)
            self._on_commit(moved, bool(self._abandoned))
            self._renewed_at, self._abandoned = time.monotonic(), []
        if not self._watch.is_due():
            return
        if (held := connection.transact(self._look, write=False, patient=False)) is not None:
            for token, claim in list(self.claims.items()):
                if token not in held:
                    self.claims.pop(token).lose()
                elif held[token]:
                    claim.cancel()

    def _look(self, tx: Transaction) -> dict[str, int] | None:
        self.look_for_company(tx)
        return claims.disturbed(tx, self.owner, len(self.claims))

    def look_for_company(self, tx: Transaction) -> None:
        sql = "SELECT 1 FROM owners WHERE owner <> ? AND expires_at > ? LIMIT 1"
        self.has_company = tx.row(sql, self.owner, tx.now) is not None

    def _renew(self, tx: Transaction) -> dict[int, int]:
        owners.renew(tx, self.owner)
        for token in self._abandoned:
            claims.abandon(tx, token)
        return tx.moved

    def handle(self, connection: Connection, items: list[Any]) -> None:
        for claim in [item.claim for item in items if type(item) is Abandon]:
            claim.failure = claim.failure or RunBusy("The claim was given up.")
            self.claims.pop(claim.token, None)
            self._abandoned.append(claim.token)
        taken = {outbox: outbox.take() for outbox in _outboxes_in(items)}
        jobs = [item for item in items if type(item) is Job]
        try:
            self._write(connection, taken, [job for job in jobs if job.work is not None])
        finally:
            wake(waiter for post in taken.values() for waiter in post.waiters)
        if items[-1] is _LEAVE:
            self._leave(connection)
        wake(job.future for job in jobs)

    def fail(self, items: list[Any], error: BaseException) -> None:
        for outbox in _outboxes_in(items):
            outbox.claim.failure = outbox.claim.failure or error
            wake(outbox.take().waiters)
        super().fail(items, error)

    def _write(self, connection: Connection, taken: dict[Outbox, Post], jobs: list[Job[Any]]) -> None:
        posted = []
        for outbox, post in taken.items():
            if post.items and post.claim.failure is None:
                try:
                    outbox.encode(post)
                except Exception as error:
                    post.claim.failure = error
                else:
                    posted.append(post)
        try:
            if posted or jobs:
                self._commit(connection, posted, jobs)
        except BaseException as error:
            for post in posted:
                post.claim.failure = post.claim.failure or error
            raise
        for outbox, post in taken.items():
            if post.claim.failure is None:
                outbox.mark_committed(post)

    def _commit(self, connection: Connection, posted: list[Post], jobs: list[Job[Any]]) -> None:
        try:
            written, moved = connection.transact(partial(self._apply, posted, jobs), write=True)
        except Exception as error:
            if isinstance(error, StoreError) or len(posted) + len(jobs) == 1:
                for post in posted:
                    post.claim.failure = error
                for job in jobs:
                    job.error = as_ours(error, self.name)
            else:  # one run's bad record must not fail the others
                for post in posted:
                    self._commit(connection, [post], [])
                for job in jobs:
                    self._commit(connection, [], [job])
        else:
            self._abandoned = []
            self._announce(written, jobs)
            self._on_commit(moved, any(job.is_news for job in jobs))

    def _apply(self, posted: list[Post], jobs: list[Job[Any]], tx: Transaction) -> tuple[Written, dict[int, int]]:
        runs = {post.claim.run for post in posted}
        tx.lock(*(name for run in runs for name in run.locks), *(name for job in jobs for name in job.locks))
        for token in self._abandoned:
            claims.abandon(tx, token)
        written = posts.write(tx, posted)
        for job in jobs:
            assert job.work is not None
            try:
                job.value, job.error = job.work(tx), None
            except AgentflowError as refusal:  # work refuses before it writes, so there is nothing to undo
                job.error = refusal
        return written, tx.moved

    def _announce(self, written: Written, jobs: list[Job[Any]]) -> None:
        for claim in written.refused:
            claim.lose()
        for claim, events in written.events.items():
            claim.deliver(events)
        for job in jobs:
            if job.error is None and job.then is not None:
                job.then(job.value)

    def _leave(self, connection: Connection) -> None:
        def leave(tx: Transaction) -> None:
            for token in self._abandoned:
                claims.abandon(tx, token)
            tx.execute("DELETE FROM owners WHERE owner = ?", self.owner)

        try:
            if self._has_claimed:
                connection.transact(leave, write=True, patient=False)
        except StoreError:
            pass  # the lease runs out by itself
        finally:
            self._abandoned = []
            self.claims.clear()


def _outboxes_in(items: list[Any]) -> list[Outbox]:
    return list(dict.fromkeys(item for item in items if type(item) is Outbox))


_LEAVE = object()
