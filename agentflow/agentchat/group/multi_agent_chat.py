"""Starting a swarm. Each function also takes the options of `initiate_chats`, such as `store` and `budget`."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from ..._concurrency.bridge import block
from ..._queue.options import OptionKeywords, Options
from ..._run.api import run_queue
from ..._run.execute import Job
from ..._state.context import enclosing_run
from ..._state.flow_record import calling_flow
from ..._values.errors import ConfigError
from ..._values.messages import Message
from ..._values.results import ChatResult
from ._current import swarms_here
from ._swarm import STAND_IN
from .context_variables import ContextVariables
from .patterns.pattern import Pattern

if TYPE_CHECKING:
    from ...io.run_response import AsyncRunIterResponse, AsyncRunResponse, Ending, RunIterResponse, RunResponse

__all__ = [
    "a_initiate_group_chat",
    "a_run_group_chat",
    "a_run_group_chat_iter",
    "initiate_group_chat",
    "run_group_chat",
    "run_group_chat_iter",
]

Outcome = tuple[ChatResult, ContextVariables, Any]


def initiate_group_chat(
    pattern: Pattern,
    messages: list[Message] | str,
    max_rounds: int = 20,
    safeguard_policy: None = None,
    safeguard_llm_config: None = None,
    mask_llm_config: None = None,
    **options: Unpack[OptionKeywords],
) -> Outcome:
    """Run a swarm to its end, and return its result, its variables and its last speaker.

    `max_rounds` counts every message, also the opening and tools' results.

    In each turn, an agent's input guardrails run, then its `update_agent_state_before_reply` hooks, its context
    conditions, its model, its output guardrails and its tool calls. The last target that a tool returns wins. After a
    reply with no calls, its first after-work that holds is taken, or else the pattern's.

    The variables and the active agent are in the chat's state, as `context_variables` and `active_agent`. In a session,
    a value from an earlier turn wins over the pattern's.
    """
    keys = _entry(pattern, messages, max_rounds, safeguard_policy)
    return block(lambda: run_swarm(pattern, keys, options, is_async=False))


async def a_initiate_group_chat(
    pattern: Pattern,
    messages: list[Message] | str,
    max_rounds: int = 20,
    safeguard_policy: None = None,
    safeguard_llm_config: None = None,
    mask_llm_config: None = None,
    **options: Unpack[OptionKeywords],
) -> Outcome:
    """The async form of `initiate_group_chat`."""
    return await run_swarm(pattern, _entry(pattern, messages, max_rounds, safeguard_policy), options, is_async=True)


def run_group_chat(
    pattern: Pattern,
    messages: list[Message] | str,
    max_rounds: int = 20,
    safeguard_policy: None = None,
    safeguard_llm_config: None = None,
    mask_llm_config: None = None,
    **options: Unpack[OptionKeywords],
) -> RunResponse:
    """Start a swarm in the background. The response has its events, and then its result."""
    from ...io.run_response import RunResponse

    work = partial(_to_its_end, pattern, _entry(pattern, messages, max_rounds, safeguard_policy), options, False)
    return RunResponse(partial(block, work), pattern._members())


async def a_run_group_chat(
    pattern: Pattern,
    messages: list[Message] | str,
    max_rounds: int = 20,
    safeguard_policy: None = None,
    safeguard_llm_config: None = None,
    mask_llm_config: None = None,
    **options: Unpack[OptionKeywords],
) -> AsyncRunResponse:
    """The async form of `run_group_chat`."""
    from ...io.run_response import AsyncRunResponse

    work = partial(_to_its_end, pattern, _entry(pattern, messages, max_rounds, safeguard_policy), options, True)
    return AsyncRunResponse(work, pattern._members())


def run_group_chat_iter(
    pattern: Pattern,
    messages: list[Message] | str,
    max_rounds: int = 20,
    safeguard_policy: None = None,
    safeguard_llm_config: None = None,
    mask_llm_config: None = None,
    yield_on: Sequence[type] | None = None,
    **options: Unpack[OptionKeywords],
) -> RunIterResponse:
    """Step through a swarm, which waits at each event, or at each of the classes in `yield_on`."""
    from ...io.run_response import RunIterResponse

    work = partial(_to_its_end, pattern, _entry(pattern, messages, max_rounds, safeguard_policy), options, False)
    return RunIterResponse(partial(block, work), pattern._members(), yield_on)


def a_run_group_chat_iter(
    pattern: Pattern,
    messages: list[Message] | str,
    max_rounds: int = 20,
    safeguard_policy: None = None,
    safeguard_llm_config: None = None,
    mask_llm_config: None = None,
    yield_on: Sequence[type] | None = None,
    **options: Unpack[OptionKeywords],
) -> AsyncRunIterResponse:
    """`run_group_chat_iter` for `async for`."""
    from ...io.run_response import AsyncRunIterResponse

    work = partial(_to_its_end, pattern, _entry(pattern, messages, max_rounds, safeguard_policy), options, True)
    return AsyncRunIterResponse(work, pattern._members(), yield_on)


def _entry(pattern: Any, messages: Any, max_rounds: int, safeguard_policy: Any) -> dict[str, Any]:
    if not isinstance(pattern, Pattern):
        raise ConfigError(f"`pattern` must be a pattern, such as DefaultPattern, not {type(pattern).__name__}.")
    if safeguard_policy:
        raise ConfigError("agentflow has no `safeguard_policy`. Use guardrails, hooks, and tools that need approval.")
    return {"message": messages, "max_rounds": max_rounds}


async def _to_its_end(pattern: Pattern, keys: dict[str, Any], options: Mapping[str, Any], is_async: bool) -> Ending:
    from ...io.run_response import Ending

    result, variables, last = await run_swarm(pattern, keys, options, is_async=is_async)
    manager_name = pattern.group_manager_args.get("name", "chat_manager")
    last_name = getattr(last, "name", None)
    return Ending(result, last_name, variables, manager_name, last_name)


async def run_swarm(pattern: Pattern, keys: dict[str, Any], keywords: Mapping[str, Any], *, is_async: bool) -> Outcome:
    options = Options.from_keywords(keywords)
    given = pattern.context_variables
    entry = pattern._as_entry(keys)
    manager = entry["recipient"]
    members = pattern._members()
    run = enclosing_run()
    is_in_a_run = run is not None
    manager.is_in_a_flow = calling_flow() is not None and not options.need_a_run
    session = run.options.session if run is not None and manager.is_in_a_flow else options.session
    if run is not None and manager.is_in_a_flow and run.options.history:
        names = {"user": pattern._user_name, "assistant": pattern.initial_agent.name}
        manager.earlier[:0] = [message | {"name": names[message["role"]]} for message in run.options.history]
    manager.is_inner = is_in_a_run and session is None
    # As with all else that a chat changes, only a plain call leaves it on the objects that it was given.
    is_plain = not (is_in_a_run or options.scope or options.session or options.run_id)
    with _using([given, *members]) as (variables_use, *agent_uses):
        manager.may_leave_changes = lambda: is_plain and not any(use.was_shared for use in agent_uses)
        [result] = (await run_queue(Job([entry], options, is_async, lone=True))).values()
    values, last_speaker = manager.outcome()
    variables = ContextVariables(values)
    is_the_outer_swarms = any(outer.variables is given for outer in swarms_here())
    if is_the_outer_swarms or (is_plain and not variables_use.was_shared):
        given.data, variables = variables.data, given
    if manager.may_leave_changes():
        for agent in members:
            agent.context_variables = variables
    history = list(map(dict.copy, result.chat_history))
    for message in history:
        if message.get("name") == STAND_IN:
            del message["name"]
    return replace(result, chat_id=None, chat_history=history), variables, last_speaker


@dataclass(slots=True)
class _Use:
    swarms: int = 0
    was_shared: bool = False


_uses: dict[int, _Use] = {}
_uses_lock = threading.Lock()


@contextmanager
def _using(objects: Sequence[object]) -> Iterator[list[_Use]]:
    """Swarms that overlap leave nothing on what they share, or a later one would start from a stranger's values."""
    with _uses_lock:
        uses = [_uses.setdefault(id(one), _Use()) for one in objects]
        for use in uses:
            use.swarms += 1
            use.was_shared |= use.swarms > 1
    try:
        yield uses
    finally:
        with _uses_lock:
            for one, use in zip(objects, uses, strict=True):
                use.swarms -= 1
                if not use.swarms:
                    del _uses[id(one)]
