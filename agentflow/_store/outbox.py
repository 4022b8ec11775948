"""The records that a claim has posted, on their way to the writer's thread."""

from __future__ import annotations

import asyncio
import threading
from typing import Any

from .._values.errors import RunBusy
from .._values.records import Charge, ChatRecord, Effect, Turn
from . import chats, requests, texts
from .claims import Claim
from .codec import event_data
from .posts import Item, Post
from .worker import Worker, make_way_for


class Outbox:
    """Any thread or loop adds to it. The writer takes all that it holds at once, and turns that into rows.

    Encoding many records in a row takes a third of the time that it takes between a chat's other work.
    """

    def __init__(self, claim: Claim, writer: Worker) -> None:
        self.claim, self._writer = claim, writer
        self._lock = threading.RLock()
        self._items: list[Item] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._posted = self._committed = 0
        self._is_closed = False
        # Only the writer's thread uses these.
        self._requests = requests.Differences()
        self._held: set[str] = set()
        """The ids of the texts that the run keeps in the store."""

    def add(self, items: list[Item]) -> None:
        with self._lock:
            if self._is_closed:
                claim = self.claim
                claim.failure = claim.failure or RunBusy(
                    f"Run {claim.run.run_id!r} has ended, and takes no more records."
                )
                return
            self._posted += 1
            is_first = not self._items
            self._items += items
            if is_first:
                self._writer.submit(self, linger=True)

    @property
    def is_committed(self) -> bool:
        return self._committed == self._posted

    def wait(self) -> asyncio.Future[None]:
        """A future that is done once the writer has dealt with all that was added."""
        waiter = asyncio.get_running_loop().create_future()
        with self._lock:
            self._waiters.append(waiter)
            if len(self._waiters) == 1:
                make_way_for(waiter)
                self._writer.submit(self)
        return waiter

    def close(self) -> bool:
        """Returns whether it was open."""
        with self._lock:
            was_open, self._is_closed = not self._is_closed, True
        return was_open

    def take(self) -> Post:
        with self._lock:
            post = Post(self.claim, self._posted, self._items, self._waiters)
            self._items, self._waiters = [], []
        return post

    def encode(self, post: Post) -> None:
        """Give each item the text of its row, with references in place of the long parts."""
        run = self.claim.run
        packer = for_requests = texts.Packer(run.holder, self._held)
        post.packers.append(packer)
        if run.session is not None:
            for_requests = texts.Packer(requests.holder_in_session(run.scope, run.number), set())
            post.packers.append(for_requests)
        record: Any
        for index, (record, data) in enumerate(post.items):
            kind = type(record)
            if kind is Charge:
                data = "" if record.sent is None else for_requests.pack(self._requests.row(record, record.sent))
            elif data is None:
                data = packer.pack(chats.effect_data(record) if kind is Effect else event_data(record))
            elif kind is not Turn:
                data = packer.pack(data)
            if kind is ChatRecord:
                self._requests.chat_ended(record.result.chat_id)
            post.items[index] = (record, data)
        self._held.update(packer.new)

    def mark_committed(self, post: Post) -> None:
        self._committed = post.number
