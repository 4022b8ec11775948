"""The ways in from the public API."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

from .._concurrency.bridge import block, call
from .._concurrency.loop_resources import loop_resources
from .._queue.flow import FlowFunction
from .._queue.options import Options
from .._replay.journal import Journal, Lane
from .._state.context import Chat, ChatContext, here, new_run
from .._state.deps import deps_of, with_deps
from .._state.flow_record import calling_flow
from .._state.history import OUTSIDE, Memory
from .._state.ownership import SettingsView
from .._state.threads import refuse_stray_thread
from .._values.errors import ConfigError
from .._values.records import FLOW_ID
from .._values.results import ChatId, ChatResult
from .._values.usage import Tally
from .execute import Job, execute
from .flow import run_in_flow
from .nested import run_nested

T = TypeVar("T")


def blocking(work: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
    """What every sync method does."""
    return block(lambda: _in_a_chat(False, work, args, kwargs))


def awaited(work: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> Awaitable[T]:
    """What every `a_` method does."""
    return _in_a_chat(True, work, args, kwargs)


async def _in_a_chat(
    is_async: bool, work: Callable[..., Awaitable[T]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> T:
    """Outside any chat, a call such as `send` gets one of its own, which is never stored."""
    if (flow := calling_flow()) is not None:
        request = [[getattr(part, "name", part) for part in (*args, *kwargs.values())], list(kwargs)]
        name = work.__name__.lstrip("_")
        return await flow.in_own_lane(f"a call of {name}", request, lambda: _in_a_chat(is_async, work, args, kwargs))
    if (context := here()) is not None:
        with context.moved() as inside:
            inside.is_async |= is_async
            return await work(*args, **kwargs)
    refuse_stray_thread()
    run = new_run(Options())
    memory = Memory(run.beginning if run.has_private_history else OUTSIDE)
    chat = Chat(run, None, Journal(0), memory, SettingsView(run.settings_of), Tally())
    chat.argument = args[1] if len(args) > 1 else None
    try:
        async with loop_resources():
            with ChatContext(chat, Lane(), chat.tally, is_async):
                return await work(*args, **kwargs)
    finally:
        run.ended = chat.ended = True
        run.hand_back(chat.settings.close())
        if not run.has_private_history:
            chat.memory.publish_appended()


async def run_queue(job: Job) -> dict[ChatId, ChatResult]:
    """As a part of the chat that calls it, or else as a run."""
    refuse_stray_thread()
    context, flow = here(), calling_flow()
    if context is None or job.options.need_a_run:
        if context is not None and context.chat.run.options.budget is not None and job.options.budget is None:
            raise ConfigError(
                "With these options the call is a run of its own, which the enclosing run's budget does not cover. "
                "Give it a `budget` too, or leave out store, run_id, scope, session, on_event, human, reuse, "
                "middleware and batch_api."
            )
        if flow is not None and flow.context.chat.journal.is_stored and job.options.store is None:
            raise ConfigError(
                "With these options the call is a run of its own, so each resume of the flow would pay for it again. "
                "Give the options to the flow's run, or give this call a `store` and a `run_id` too."
            )
        if context is not None and job.options.deps is None and job.options.scope in (None, context.chat.run.scope):
            job = replace(job, options=replace(job.options, deps=deps_of(context.chat.run)))
        if context is not None and (outer := context.chat.run.options.middleware):
            own = [layer for layer in job.options.middleware if layer not in outer]
            job = replace(job, options=replace(job.options, middleware=[*outer, *own]))
        return await execute(job)
    with with_deps(context.chat.run, job.options.deps):
        if flow is not None:
            return await run_in_flow(flow, job.plan(), job.options, is_async=job.is_async)
        return await _in_a_chat(job.is_async, run_nested, (job.plan(), job.options), {})


async def run_flow(flow: FlowFunction, options: Options) -> Any:
    """The function's value. Inside a run, it is a part of that run."""
    context = here()
    if context is not None and not options.need_a_run:
        with with_deps(context.chat.run, options.deps):
            return await call(flow.function, **flow.arguments(options.inputs))
    return (await run_queue(Job(flow, options)))[FLOW_ID].output
