"""Calling an agent's method as it is now: ours runs as a coroutine, an override crosses the bridge."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from .._concurrency.bridge import call
from .._queue.participant import own_method
from .._state.context import current
from .._state.threads import watch_threads

Stock = Callable[..., Awaitable[Any]]


def override(agent: object, name: str) -> Callable[..., Any] | None:
    """An async chat prefers the `a_` twin, and falls back to the plain one."""
    twin = own_method(agent, f"_a{name}" if name[0] == "_" else f"a_{name}")
    return twin if twin and current().is_async else own_method(agent, name)


def invoke(agent: object, stock: Stock, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
    """An engine function has the name of the method that wraps it."""
    method = override(agent, stock.__name__)
    return stock(agent, *args, **kwargs) if method is None else call_user(method, *args, **kwargs)


async def call_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's code, once all that it may act on is durable."""
    run = current().chat.run
    if run.is_guarded:
        watch_threads()
    await run.flush()
    return await call(function, *args, **kwargs)


async def call_method(owner: object, name: str, /, *args: Any) -> Any:
    """For a method whose stock version is quick, plain code."""
    method = own_method(owner, name)
    return getattr(owner, name)(*args) if method is None else await call_user(method, *args)
