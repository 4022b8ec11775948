"""Running a queue of chats."""

from __future__ import annotations

from collections.abc import Iterator, ValuesView
from typing import Unpack

from .._concurrency.bridge import block
from .._queue.options import OptionKeywords, Options
from .._queue.plan import Queue
from .._run.api import run_queue
from .._run.execute import Job
from .._values.left_out import NO_SUBMODULES
from .._values.results import ChatId, ChatResult

__all__ = ["ChatResult", "a_initiate_chats", "initiate_chats"]
__path__ = NO_SUBMODULES


async def a_initiate_chats(chat_queue: Queue, **options: Unpack[OptionKeywords]) -> dict[ChatId, ChatResult]:
    """Run the queue, and return its results by chat id, in queue order.

    Entries with a `chat_id` or `prerequisites` form a graph, in which a chat starts the moment its prerequisites
    end. Otherwise they run in order, and each carries every earlier summary.

    A run id, a scope or a session has 1 to 256 printable characters. A call from inside a chat is a part of that chat,
    unless it has `store`, `run_id`, `scope`, `session`, `budget`, `on_event`, `human`, `reuse`, `middleware` or
    `batch_api`. It is then a run of its own, and needs its own `budget` if the outer run has one. If `on_event` falls
    2,000 events behind, the chats wait for it.
    """
    return await run_queue(Job(_as_list(chat_queue), Options.from_keywords(options)))


def initiate_chats(chat_queue: Queue, **options: Unpack[OptionKeywords]) -> list[ChatResult]:
    """`a_initiate_chats` for plain code, with a list of results. Only `prerequisites` make this queue a graph."""
    job = Job(_as_list(chat_queue), Options.from_keywords(options), is_async=False)
    return list(block(lambda: run_queue(job)).values())


def _as_list(chat_queue: Queue) -> Queue:
    return list(chat_queue) if isinstance(chat_queue, Iterator | ValuesView) else chat_queue
