"""Who speaks next in a group. The functions have the names of the `GroupChat` methods that wrap them."""

from __future__ import annotations

import random
from types import SimpleNamespace
from typing import Any, cast

from .._chat.callbacks import call_method, call_user, invoke, override
from .._chat.effect import Step, perform
from .._chat.human import ask_as
from .._chat.messages import tell_listener
from .._queue.participant import Participant, own_method
from .._state.context import current
from .._values.errors import ConfigError, NoEligibleSpeaker
from .._values.messages import Message
from .._values.usage import Tally
from .auto_speaker import _auto_select_speaker
from .protocol import Group, Manager

METHODS = ("auto", "manual", "random", "round_robin")
MANUAL_ATTEMPTS = 2
_CHOOSER = cast(Participant, SimpleNamespace(name="speaker_selection"))

Agents = list[Any] | None
"""None is the whole group."""


async def select_speaker(group: Group, last_speaker: Any, selector: Manager) -> Any:
    speaker, eligible, messages = await invoke(group, _prepare_and_select_agents, last_speaker)
    if speaker is not None:
        return speaker
    if messages is None:  # a person was asked, and made no choice
        return await call_method(group, "next_agent", last_speaker)
    if current().is_async and (method := own_method(group, "a_auto_select_speaker")) is not None:
        return await call_user(method, last_speaker, selector, messages, eligible)
    return await invoke(group, _auto_select_speaker, last_speaker, selector, messages, eligible)


async def _prepare_and_select_agents(group: Group, last_speaker: Any) -> tuple[Any, Agents, list[Message] | None]:
    """The speaker, if no model is needed; those who may speak; and else the messages to show that model."""
    method = group.speaker_selection_method
    if callable(method):
        method = await call_user(method, last_speaker, group)
        if not isinstance(method, str):
            return _member(group, method), group.agents, None
    if not isinstance(method, str) or (method := method.lower()) not in METHODS:
        raise ConfigError(f"`speaker_selection_method` is {', '.join(METHODS)} or a function, not {method!r:.80}.")
    eligible = await group._allowed_among(_eligible(group, last_speaker), last_speaker)
    if eligible is not None and len(eligible) == 1:
        return eligible[0], eligible, None
    if method == "auto":
        return None, eligible, _without_last_calls(group.messages)
    if method == "round_robin":
        return await call_method(group, "next_agent", last_speaker, eligible), eligible, None
    if method == "manual":
        return await invoke(group, manual_select_speaker, eligible), eligible, None
    return await _recorded_choice(group, eligible, override(group, "random_select_speaker")), eligible, None


def _member(group: Group, chosen: Any) -> Any:
    if chosen is None:
        raise NoEligibleSpeaker
    if chosen not in group.agents:
        name = getattr(chosen, "name", chosen)
        raise ConfigError(f"The `speaker_selection_method` returned {name!r:.80}, which is no agent of the group.")
    return chosen


def _eligible(group: Group, last_speaker: Any) -> Agents:
    if len(group.agents) < 2:
        raise ConfigError(f"A group needs at least 2 agents, and this one has {len(group.agents)}.")
    agents = _able_to_answer_calls(group)
    if len(agents) == 1:
        return agents
    transitions = group.allowed_speaker_transitions_dict
    if last_speaker not in transitions:
        if last_speaker in group.agents:
            raise NoEligibleSpeaker(f"No transition leads on from {last_speaker.name!r}.")
        return None
    repeats = group.allow_repeat_speaker
    if repeats is False or (isinstance(repeats, list) and last_speaker not in repeats):
        agents = [agent for agent in agents if agent is not last_speaker]
    return [agent for agent in agents if agent in transitions[last_speaker]] or None


def _able_to_answer_calls(group: Group) -> list[Any]:
    last = group.messages[-1] if group.func_call_filter and group.messages else {}
    calls = [last.get("function_call"), *(call.get("function") for call in last.get("tool_calls") or ())]
    if not (names := [call.get("name", "") for call in calls if call]):
        return group.agents
    runners = [agent for agent in group.agents if getattr(agent, "function_map", None)]
    able = [a for a in group.agents if hasattr(a, "can_execute_function") and a.can_execute_function(names)]
    if not (able or runners):
        raise ConfigError(f"No agent of the group can run {', '.join(names)}. Use register_for_execution on one.")
    return able or runners


def _without_last_calls(messages: list[Message]) -> list[Message]:
    """Nobody has answered them yet, and providers refuse that."""
    last = [m | {key: None for key in ("function_call", "tool_calls") if m.get(key)} for m in messages[-1:]]
    return messages[:-1] + last


async def random_select_speaker(group: Group, agents: Agents = None) -> Any:
    return await _recorded_choice(group, agents, None)


async def _recorded_choice(group: Group, agents: Agents, own_choice: Any) -> Any:
    among = group.agents if agents is None else agents
    known = [*among, *group.agents]

    async def work(_: Step) -> int:
        return known.index(random.choice(among) if own_choice is None else await call_user(own_choice, agents))

    return known[await perform("choice", _CHOOSER.name, {"speakers": [agent.name for agent in among]}, work)]


async def manual_select_speaker(group: Group, agents: Agents = None) -> Any:
    among = group.agents if agents is None else agents
    choices = {agent.name: agent for agent in among} | {str(n): agent for n, agent in enumerate(among, 1)}
    menu = "".join(f"{n}: {agent.name}\n" for n, agent in enumerate(among, 1))
    names = [agent.name for agent in among]
    await tell_listener("select_speaker", agents=names)
    with current().moved(tally=Tally()):  # a choice is nobody's `human_input`
        for _ in range(MANUAL_ATTEMPTS):
            answer = (await ask_as(_CHOOSER, f"{menu}Who speaks next? (Enter takes the next in turn): ")).strip()
            if answer in choices or answer in ("", "q"):
                return choices.get(answer)
            await tell_listener("select_speaker_invalid_input", agents=names)
    await tell_listener("select_speaker_try_count_exceeded", try_count=MANUAL_ATTEMPTS, agents=names)
    return None
