"""`run_batch`: one flow or queue over many rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Unpack

from .._concurrency.bridge import block
from .._queue.batch import Batch, Work
from .._queue.options import CommonOptions, Options
from .._queue.plan import Queue
from .._run.api import run_queue
from .._run.execute import Job
from .._state.context import here
from .._values.errors import AgentflowError, ConfigError
from .._values.rows import RowKey, RowResult
from ._flow import Flow

FlowOrQueue = Flow[..., Any, Any] | Queue | Callable[[dict[str, Any]], Any]


async def a_run_batch(
    flow_or_queue: FlowOrQueue,
    rows: Iterable[Mapping[str, Any]],
    *,
    key: str | None = None,
    sample: int | None = None,
    **options: Unpack[CommonOptions],
) -> dict[RowKey, RowResult]:
    """Run a flow or a queue once for each row, which gives it its inputs. All rows are one run, with one budget.

    The results are in the rows' order, by the column `key` or else by position. A failed row stops no other. With a
    `store` and a `run_id`, the same call again does only what is left or failed. `sample=N` runs only N rows, and
    always the same ones.

    An error that stops the run, such as `BudgetExceeded`, has the results so far as its `results`. Rows share no
    history and no `state`. In the store, a row's chats have ids such as `007/reply`.
    """
    return await _run(Batch(work_of(flow_or_queue), rows, key, sample), options, is_async=True)


def run_batch(
    flow_or_queue: FlowOrQueue,
    rows: Iterable[Mapping[str, Any]],
    *,
    key: str | None = None,
    sample: int | None = None,
    **options: Unpack[CommonOptions],
) -> dict[RowKey, RowResult]:
    """`a_run_batch` for plain code."""
    batch = Batch(work_of(flow_or_queue), rows, key, sample)
    return block(lambda: _run(batch, options, is_async=False))


def work_of(flow_or_queue: FlowOrQueue) -> Work:
    return flow_or_queue._flow if isinstance(flow_or_queue, Flow) else flow_or_queue


async def _run(batch: Batch, keywords: Mapping[str, Any], *, is_async: bool) -> dict[RowKey, RowResult]:
    options = Options.from_keywords({"on_error": "continue", **keywords})
    if options.inputs is not None or options.session is not None:
        raise ConfigError("A batch takes no `inputs` or `session`: each row has its own inputs and its own history.")
    if here() is not None and not options.need_a_run:
        raise ConfigError("A batch is a run of its own. Inside a run, use `for_each`, or call the flow for each row.")
    ended: dict[int, RowResult] = {}
    batch.on_row = lambda position, result, _: ended.__setitem__(position, result)

    def by_key() -> dict[RowKey, RowResult]:
        return {batch.keys[at]: ended.get(at) or RowResult(batch.rows[at]) for at in batch.chosen}

    try:
        await run_queue(Job(batch, options, is_async))
    except Exception as error:
        if isinstance(error, AgentflowError) or not hasattr(error, "results"):
            with suppress(AttributeError):  # The user's exception is frozen.
                error.results = by_key()  # type: ignore[attr-defined]
        raise
    return by_key()
