"""`agentflow.step`: a user's own side effect, journalled like a tool call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from .._services.bridge import block, call, in_event_loop
from .._values.errors import ConfigError
from .._values.messages import copied
from .effects import Step, perform
from .place import here


def step(name: str, fn: Callable[[], Any], *, idempotent: bool = False) -> Any:
    """Run `fn` once in a stored run, however often the run resumes, and return its value as JSON data.

    In async code, await the result. If a crash cuts `fn` off, resuming raises `ToolInDoubt`, unless it is `idempotent`.
    """
    if not isinstance(name, str) or not callable(fn):
        raise ConfigError("agentflow.step takes a name and a function with no arguments.")
    work = partial(_step, name, fn, idempotent)
    return work() if in_event_loop() else block(work)


async def _step(name: str, fn: Callable[[], Any], idempotent: bool) -> Any:
    async def work(effect: Step) -> Any:
        value = await call(fn)
        effect.has_acted = not idempotent
        try:
            return to_jsonable_python(value)
        except ValueError as error:  # an unknown type, a cycle, or bytes that are no text
            raise ConfigError(
                f"Step {name!r} ran, but the {type(value).__name__} that it returned is not JSON data."
            ) from error

    if (place := here()) is None:
        return await work(Step(""))
    request = {"step": name, "message": place.chat.subject}
    return copied(await perform("step", name, request, work, repeatable=idempotent, can_unwind=False))
