"""Guards for `clear_history=False` on shared agents, whose latest chat may be another user's."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from .._queue.entry import Entry
from .._state.context import Chat
from .._state.history import OUTSIDE
from .._values.errors import ConfigError


def refuse_another_runs_history(chat: Chat, entry: Entry) -> None:
    run, pair = chat.run, (entry.sender._home, entry.recipient)
    if run.options.run_id is None or run.has_private_history or chat.journal.has_effects:
        return
    latest = OUTSIDE.find(*pair)
    if latest is None or not latest.is_of_another_run(run.id):
        return
    holder: Chat | None = chat
    while holder is not None:  # A stored chat of a flow reads the flow's memory through its journal.
        if holder.memory.has_from_this_run(*pair):
            return
        holder = holder.parent
    raise ConfigError(
        f"With clear_history=False, run {run.id!r} would continue what another run left between "
        f"{entry.sender.name!r} and {entry.recipient.name!r}. Pass `session=` to say whose conversation it is."
    )


_continuing: Counter[frozenset[int]] = Counter()
_continuing_lock = threading.Lock()


@contextmanager
def warning_of_overlap(entry: Entry) -> Iterator[None]:
    pair = frozenset((id(entry.sender), id(entry.recipient)))
    with _continuing_lock:
        _continuing[pair] += 1
        overlaps = _continuing[pair] > 1
    try:
        if overlaps:
            warnings.warn(
                f"Several chats between {entry.sender.name!r} and {entry.recipient.name!r} have clear_history=False "
                "at once, and each continues the latest, whoever had it. Pass `session=` to keep them apart.",
                stacklevel=2,
            )
        yield
    finally:
        with _continuing_lock:
            _continuing[pair] -= 1
            if not _continuing[pair]:
                del _continuing[pair]
