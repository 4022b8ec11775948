"""`agentflow.step`: a user's own side effect, journalled like a tool call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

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
    async def work(_: Step | None = None) -> Any:
        value = await call(fn)
        try:
            return to_jsonable_python(value)
        except PydanticSerializationError:
            raise ConfigError(f"Step {name!r} returned a {type(value).__name__}, which is not JSON data.") from None

    if (place := here()) is None:
        return await work()
    request = {"step": name, "message": place.chat.subject}
    return copied(await perform("step", name, request, work, repeatable=idempotent, can_unwind=False))
