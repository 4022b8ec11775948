"""`agentflow.step`: a function of the user's as an effect."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from .._concurrency.bridge import block, call, in_event_loop
from .._state.context import here
from .._state.flow_record import calling_flow
from .._state.user_values import changed_inputs
from .._values.errors import ConfigError
from .._values.messages import copied
from .effect import Step, perform


def step(name: str, fn: Callable[[], Any], *, idempotent: bool = False) -> Any:
    """Run `fn` once in a stored run, however often the run resumes, and return its value as JSON data.

    In async code, await the result. If a crash cuts `fn` off, resuming raises `ToolInDoubt`, unless it is `idempotent`.

    A value that is not JSON data is a `ConfigError`, and leaves the step in doubt. Outside a stored run, `fn` is just
    called. A trigger or a plain `is_termination_msg` may not call this, because it cannot wait.
    """
    if not isinstance(name, str) or not callable(fn):
        raise ConfigError("agentflow.step takes a name and a function with no arguments.")
    work = partial(_step, name, fn, idempotent)
    if not in_event_loop():
        return block(work)
    pending = work()
    context = here()
    if context is not None and context.begun_steps is not None:
        context.begun_steps.append(pending)
    return pending


def verdict_of(predicate: Callable[[Any], Any], argument: Any, *, can_await: bool = True) -> Any:
    """Call a predicate on the event loop. There, plain code would get a coroutine from `step`, which is truthy."""
    context = here()
    if context is None:
        return predicate(argument)
    begun: list[Coroutine[Any, Any, Any]] = []
    outer, context.begun_steps = context.begun_steps, begun
    verdict = None
    try:
        verdict = predicate(argument)
    finally:
        context.begun_steps = outer
        if begun and not (can_await and len(begun) == 1 and begun[0] is verdict):
            for pending in begun:
                pending.close()
            raise ConfigError(
                "A trigger or a plain `is_termination_msg` cannot wait for agentflow.step. "
                "Await the step in an async `is_termination_msg`, or call it in a reply function."
            )
    return verdict


async def _step(name: str, fn: Callable[[], Any], idempotent: bool) -> Any:
    async def work(effect: Step) -> Any:
        at_work = set() if context is None else context.chat.run.steps_at_work
        at_work.add(effect.key)
        try:
            value = await call(fn)
        finally:
            at_work.discard(effect.key)
        effect.has_acted = not idempotent
        try:
            return to_jsonable_python(value)
        except ValueError as error:  # an unknown type, a cycle, or bytes that are no text
            raise ConfigError(
                f"Step {name!r} ran, but the {type(value).__name__} that it returned is not JSON data."
            ) from error

    if (flow := calling_flow()) is not None:
        return await flow.in_own_lane(f"the step {name!r}", None, partial(_step, name, fn, idempotent), fn)
    context = here()
    if context is None:
        return await work(Step(""))
    request = {"step": name, "message": context.chat.subject, **changed_inputs(context.chat.run, context.chat.journal)}
    return copied(await perform("step", name, request, work, repeatable=idempotent, can_unwind=False))
