"""`@agentflow.flow`."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping
from functools import update_wrapper
from inspect import signature
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

from .._concurrency.bridge import block
from .._queue.flow import FlowFunction
from .._queue.options import OPTION_NAMES, CommonOptions, Options
from .._run.api import run_flow

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Flow(Generic[P, R, T]):
    """A function that can run as one durable run. `@agentflow.flow` makes one.

    Called directly, it is the function itself, so inside another flow it is a part of that flow's run.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self._flow = FlowFunction(function)
        update_wrapper(self, function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._flow.function(*args, **kwargs)  # type: ignore[no-any-return]

    def __get__(self, instance: object, owner: type | None = None) -> Flow[..., R, T]:
        """As a method, it is bound to its object."""
        return self if instance is None else Flow(MethodType(self._flow.function, instance))

    def __repr__(self) -> str:
        return f"<flow {self._flow.name}>"

    async def a_run(self, inputs: Mapping[str, Any] | None = None, **options: Unpack[CommonOptions]) -> T:
        """Run the function with these inputs as its arguments, and return its value.

        The options are those of `a_initiate_chats`. The same `store` and `run_id` again resume the run.
        """
        for name in options.keys() - OPTION_NAMES:
            if name in signature(self._flow.function).parameters:
                raise TypeError(f"A flow's inputs go in a dict: run({{{name!r}: ...}}).")
        value: T = await run_flow(self._flow, Options.from_keywords({**options, "inputs": inputs}))
        return value

    def run(self, inputs: Mapping[str, Any] | None = None, **options: Unpack[CommonOptions]) -> T:
        """`a_run` for plain code."""
        return block(lambda: self.a_run(inputs, **options))


@overload
def flow(function: Callable[P, Coroutine[Any, Any, T]]) -> Flow[P, Coroutine[Any, Any, T], T]: ...
@overload
def flow(function: Callable[P, T]) -> Flow[P, T, T]: ...
def flow(function: Callable[..., Any]) -> Flow[..., Any, Any]:
    """Make a plain or async function a flow.

    Every chat, queue, `step` and model call inside shares the run's journal, budget, `max_concurrency` and events.

    A call inside that has options of its own, such as a `budget`, is a run of its own, and in a stored flow needs its
    own `store` and `run_id`. A run has at most 1,000,000 chats. On Temporal, all the chats of one flow run on one
    worker.

    A chat's id is its `chat_id`, or else its recipient's name and a hash of the request. Tasks that ask the very same
    question are told apart by where they were started. In a thread pool, or under a task factory of your own, give each
    such chat a `chat_id`. Steps of one name are told apart by the data that their functions captured, and then by their
    tasks.
    """
    return Flow(function)
