"""A running swarm. Its variables, active agent and next route are in its chat's state, and nothing is on the agents."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, Protocol

from pydantic_core import to_jsonable_python

from ..._chat.callbacks import call_method, invoke
from ..._chat.effect import Step, perform
from ..._chat.hooks import STATE_HOOK
from ..._chat.messages import append_message, reply_to
from ..._chat.model_reply import lending_tools, normalized_name
from ..._chat.reply import NO_REPLY, Reply
from ..._chat.state import CurrentChat
from ..._console.listener import listener
from ..._group import rounds
from ..._group.speakers import manual_select_speaker
from ..._queue.participant import stock_methods
from ..._state.context import Chat, current, owning_chat
from ..._state.settings import is_same
from ..._values.errors import ConfigError
from ..._values.events import BaseEvent, HandedOff, VariablesChanged
from ..._values.messages import Message, copied, is_data
from ..._values.records import SWARM_OUTCOME
from ..._values.spelling import suggestion
from ..groupchat import GroupChat, GroupChatManager
from ._current import Route, current_swarm, swarms_here
from .context_str import UpdateSystemMessage
from .context_variables import KEY, ContextVariables, own_copy
from .group_tool_executor import GroupToolExecutor, calls_in, handoff_tool, tool_named, with_steering, without_variables
from .guardrails import guarded
from .handoffs import Handoffs, OnCondition, OnContextCondition
from .targets._base import route_of
from .targets.transition_target import AgentTarget, TransitionTarget

ACTIVE = "active_agent"
NEXT = "next_speaker"
HANDOFF_TOOL = "transfer_to_"
STAND_IN = "_User"
"""The name of the user of a swarm whose pattern has none."""


class Team(Protocol):
    """What a swarm reads from its pattern."""

    initial_agent: Any
    agents: list[Any]
    user_agent: Any
    group_manager_args: dict[str, Any]
    context_variables: ContextVariables
    group_after_work: TransitionTarget
    exclude_transit_message: bool

    def _after_works(self, agent: Any) -> list[OnContextCondition]: ...


@stock_methods
class SwarmGroup(GroupChat):
    def select_speaker_prompt(self, agents: list[Any] | None = None) -> str | None:
        swarm = current_swarm()
        if not isinstance(swarm, Swarm) or swarm.prompt is None:
            return super().select_speaker_prompt(agents)
        # It may hold a variable's text, so it is no template.
        return swarm.prompt.replace("{agentlist}", str([agent.name for agent in self._among(agents)]))


class SwarmManager(GroupChatManager):
    """Each entry that has a pattern gets one of its own, with a group of its own."""

    def __init__(self, pattern: Team, group: GroupChat, wrappers: dict[tuple[str, int], Any]) -> None:
        super().__init__(group, **pattern.group_manager_args)
        self.pattern = pattern
        self.wrappers = wrappers
        """The agents that stand for nested chats, by the name of their parent and the id of their target."""
        self.earlier: list[Message] = []
        self.given_values: dict[str, Any] = {}
        self.is_inner = False
        """A callback has started it, so it neither starts from the state of that callback's chat nor adds to it."""
        self.is_in_a_flow = False
        self.is_started_by_hand = True
        """The program got it from `prepare_group_chat`, and will read the variables from the pattern's object."""
        self.may_leave_changes: Callable[[], bool] = lambda: False
        self._swarms: dict[Chat, Swarm] = {}
        group.speaker_selection_method = self._select
        self.register_reply(lambda sender: sender is not None, SwarmManager._run)

    @property
    def _swarm(self) -> Swarm:
        for swarm in swarms_here():
            if isinstance(swarm, Swarm) and swarm.manager is self:
                return swarm
        raise ConfigError("A swarm's manager works only as the recipient of a chat.")

    def _prepare_chat(
        self, recipient: Any, clear_history: bool, prepare_recipient: bool = True, reply_at_receive: bool = True
    ) -> None:
        super()._prepare_chat(recipient, clear_history, prepare_recipient, reply_at_receive)
        chat, group = current().chat, self.groupchat
        swarm = Swarm(self, chat)
        self._swarms = {other: known for other, known in self._swarms.items() if not other.ended} | {chat: swarm}
        for message in self.earlier:
            group.messages.append(copied(message))
            for member in group.agents:
                is_author = member.name == message["name"]
                append_message(member, message, "assistant" if is_author else "user", self, is_author)

    def _handoffs_in(self, chat: Chat) -> list[Any]:
        """A copy of each member's handoffs, by which a stored run notices that a tool has changed them."""
        changed = self._swarms[chat].handoffs if chat in self._swarms else {}
        every = [changed.get(agent) or getattr(agent, "_own_handoffs", None) for agent in self.groupchat.agents]
        return [[list(part) for _, part in handoffs or Handoffs()] for handoffs in every]

    def outcome(self) -> tuple[dict[str, Any], Any]:
        """The variables and the last speaker, for the code that has just waited for this manager's one chat."""
        stored = _state().pop(SWARM_OUTCOME, None) if self.is_in_a_flow else None
        if stored is not None:
            values, name, *_ = json.loads(stored)
            return values, self.groupchat.agent_by_name(name)
        for swarm in self._swarms.values():
            return swarm.final_values, swarm.last_speaker
        return self.pattern.context_variables.to_dict(), None

    async def _run(self, messages: list[Message], sender: Any, config: None) -> Reply:
        swarm = self._swarm
        try:
            await rounds.run_chat(self, messages, sender)
            await swarm.announce_variables()
        finally:
            swarm.end()
        if swarm.is_terminated:
            current().chat.stop_reason = "terminate_target"
        return True, None

    async def _select(self, last_speaker: Any, group: GroupChat) -> Any:
        return await self._swarm.next_speaker(last_speaker)

    async def _reply_of(self, speaker: Any) -> Any:
        return await self._swarm.reply_of(speaker)


class Swarm:
    def __init__(self, manager: SwarmManager, chat: Chat) -> None:
        self.manager = manager
        self.group = manager.groupchat
        self._pattern = manager.pattern
        self.variables = self._pattern.context_variables
        self.is_inner = manager.is_inner or (chat.depth > 0 and not manager.is_in_a_flow)
        self.is_terminated = False
        self.prompt: str | None = None
        """What to ask the model that picks the next speaker, in place of the group's own question."""
        self.open_handoffs: dict[str, TransitionTarget] = {}
        """Those that the latest speaker was offered, by the names of their tools."""
        self.handoffs: dict[Any, Handoffs] = {}
        self._has_begun = False
        self._announced: dict[str, Any] = {}
        self._system_messages = {agent: copied(agent._seen_settings.system_message) for agent in self.group.agents}

        state = _state()
        self._suffix = ""
        if self.is_inner:
            self._suffix = next(f" {number}" for number in count(1) if f"{ACTIVE} {number}" not in state)
        self.active: Any = self._pattern.initial_agent
        """The agent who has the conversation. That is never the executor, and the user only at the start."""
        last_active = self.group.agent_by_name(state.get(ACTIVE + self._suffix, ""))
        if self.group.messages and last_active in self._pattern.agents:  # A session goes on.
            self.active = last_active
        state[ACTIVE + self._suffix] = self.active.name

        inherited = state.get(KEY + self._suffix, {})
        own = self.variables.to_dict()
        values = inherited | own if chat.run.options.session is None else own | inherited
        self._unstored: dict[str, Any] | None = own_copy(values | manager.given_values)
        """The values while they are not in the state. A run with no store keeps them here, so they may be objects."""
        self.final_values: dict[str, Any] = self._unstored or {}
        self.last_speaker: Any = None
        if chat.journal.is_stored:
            state[KEY + self._suffix], self._unstored = self._unstored, None

    @property
    def values(self) -> dict[str, Any]:
        if self._unstored is not None:
            return self._unstored
        values: dict[str, Any] = _state()[KEY + self._suffix]
        return values

    def has(self, agent: Any) -> bool:
        return agent is self.manager or agent in self.group.agents

    def end(self) -> None:
        state, values = _state(), self.values
        route = state.pop(NEXT + self._suffix, {})
        self._activate(self.group.agent_by_name(route.get("agent", "")))
        if self.is_inner:
            del state[ACTIVE + self._suffix]
            state.pop(KEY + self._suffix, None)
        elif self._unstored is not None:
            state[KEY] = {name: copied(value) for name, value in values.items() if _is_json({name: value})}
        self._unstored = self.final_values = values
        self.last_speaker = self.manager.last_speaker
        chat = current().chat
        if self.manager.is_in_a_flow and chat.journal.is_stored and _is_json(values):
            state[SWARM_OUTCOME] = json.dumps([values, getattr(self.last_speaker, "name", ""), chat.run.id, chat.id])
        if self.manager.is_started_by_hand and not (chat.run.has_private_history or chat.parent):
            vars(self.variables)["data"] = values
        if not self.manager.may_leave_changes():
            for agent, system_message in self._system_messages.items():
                hooks = agent._seen_settings.hooks.get(STATE_HOOK, ())
                if any(isinstance(hook, UpdateSystemMessage) for hook in hooks):
                    agent._oai_system_message = system_message

    def _activate(self, agent: Any) -> None:
        if agent in self._pattern.agents and agent is not self._pattern.user_agent:
            _state()[ACTIVE + self._suffix] = agent.name

    async def hand_off(self, target: TransitionTarget, reason: str, said: str | None = None) -> None:
        """Go to the target after this turn. Inside a tool, the route is stored with the tool's result."""
        try:
            route = await self._route(target, self.active, reason, said)
        except ConfigError as error:  # A tool's error would only be told to the model.
            route = {"error": str(error)}
        _state()[NEXT + self._suffix] = route

    async def _route(self, target: TransitionTarget, agent: Any, reason: str, said: str | None = None) -> Route:
        route = await route_of(self._wrapped(target, agent), self.group, agent, self._pattern.user_agent, said)
        stream: Any = listener()
        if stream is not None and target is not self._pattern.group_after_work:
            from .events.transition_events import BY_REASON

            if reason in BY_REASON:
                await stream._send(BY_REASON[reason](source_agent=agent, transition_target=target))
        route["source"], route["reason"] = agent.name, reason
        return route

    def _wrapped(self, target: TransitionTarget, agent: Any) -> TransitionTarget:
        if not target.needs_agent_wrapper():
            return target
        if (agent.name, id(target)) not in self.manager.wrappers:
            raise ConfigError(f"A {type(target).__name__} must be in the handoffs of {agent.name!r} from the start.")
        return AgentTarget(self.manager.wrappers[agent.name, id(target)])

    async def next_speaker(self, last_speaker: Any) -> Any:
        """An agent, the name of a selection method, or None for the end."""
        await self.announce_variables()
        last = self.group.messages[-1]
        user = self._pattern.user_agent
        if calls_in(last):
            return next(agent for agent in self.group.agents if isinstance(agent, GroupToolExecutor))
        if not self._has_begun:
            return self.active
        route = _state().pop(NEXT + self._suffix, None)
        if route is not None:
            return await self._follow(route)
        if isinstance(last_speaker, GroupToolExecutor):
            return self.active
        agent = last_speaker if last_speaker is user else self.active
        after_works = self._pattern._after_works(agent)
        if agent is user and not after_works and self.active is not user:
            return self.active
        target = await _first_that_holds(after_works, agent, self.group.messages) or self._pattern.group_after_work
        return await self._follow(await self._route(target, agent, "after_work"))

    async def _follow(self, route: Route) -> Any:
        if "error" in route:
            raise ConfigError(route["error"])
        name = route.get("agent")
        method = route.get("method")
        speaker = None if name is None else member_named(self.group, name, route["source"])
        await self.announce_variables()
        about: dict[str, Any] = {"source": route["source"], "target": name, "method": method}
        fields: dict[str, Any] = {**about, "reason": route["reason"]}
        await _announce("handoff", about, partial(HandedOff, **fields))
        await self.prepare_for(route)
        if method == "manual":
            candidates = self.group.allowed_speaker_transitions_dict[self.active]
            return await invoke(self.group, manual_select_speaker, candidates) or "auto"
        self.is_terminated = speaker is None and method is None
        return speaker or method

    async def prepare_for(self, route: Route) -> None:
        self.prompt = route.get("prompt")
        for name, author, text in route.get("notes", ()):
            note = {"role": "system", "name": normalized_name(author), "content": f"A note from {author}: {text}"}
            await rounds.relay(self.manager, note, [member_named(self.group, name, author)])

    async def announce_variables(self) -> None:
        if not current().chat.run.has_listeners:
            return
        values, before = self.values, self._announced
        self._announced = now = {name: _shown(value) for name, value in values.items()}
        changed = {name: now[name] for name in now if name not in before or not is_same(before[name], now[name])}
        removed = [name for name in before if name not in now]
        if changed or removed:
            await _announce("variables", {}, partial(VariablesChanged, values=changed, removed=removed))

    async def reply_of(self, speaker: Any) -> Any:
        self._has_begun = True
        reply_to_the_group = partial(reply_to, speaker, self.manager, in_group=True)
        if isinstance(speaker, GroupToolExecutor):
            with self._with_tools(speaker):
                return await reply_to_the_group()
        is_a_person = speaker is self._pattern.user_agent or speaker.name == STAND_IN
        previous, self.active = self.active, speaker
        self._activate(speaker)
        with self._with_handoffs(speaker):
            reply, stopped = await guarded(speaker, self.manager, reply_to_the_group)
        if stopped is not None:
            await self.hand_off(stopped.guardrail.target, "guardrail")
        if is_a_person and not (isinstance(reply, dict) and calls_in(reply)):
            self.active = previous
        return reply

    @contextmanager
    def _with_tools(self, executor: GroupToolExecutor) -> Iterator[None]:
        """For one turn, give the executor the tools that the last message calls, as its author knows them."""
        tools = executor.function_map
        for name in calls_in(self.group.messages[-1]):
            if name in self.open_handoffs:
                tools[name] = handoff_tool(self, self.open_handoffs[name])
                continue
            tool = tool_named(name, self.active, self.group.agents)
            if tool is not None:
                tools[name] = with_steering(self, tool)
        try:
            yield
        finally:
            tools.clear()

    @contextmanager
    def _with_handoffs(self, agent: Any) -> Iterator[None]:
        """For one turn, add the handoffs to this chat's copy of the agent. Its own hooks run first."""
        self.open_handoffs = {}
        if agent in self.manager.wrappers.values():
            yield
            return
        settings = agent._live_settings
        schemas = list[Message]()
        hooks: dict[str, Callable[..., Any]] = {STATE_HOOK: partial(self._offer_handoffs, schemas)}
        if self._pattern.exclude_transit_message:
            hooks["process_all_messages_before_reply"] = self._without_handoffs
        for point, hook in hooks.items():
            agent.hook_lists[point].append(hook)
        agent.register_reply(self.manager, self._try_conditions)
        try:
            with lending_tools(agent, schemas):
                yield
        finally:
            settings.reply_entries = [e for e in settings.reply_entries if e["reply_func"] != self._try_conditions]
            for point, hook in hooks.items():
                settings.hooks[point] = [other for other in settings.hooks[point] if other is not hook]
            if not any(settings.hooks.values()):
                settings.hooks = {}

    async def _offer_handoffs(self, schemas: list[Message], agent: Any, messages: list[Message]) -> None:
        schemas[:] = without_variables(agent)
        self.open_handoffs = {}
        for name, handoff in self._handoff_tools(agent).items():
            if await _is_open(handoff, agent, messages):
                prompt = await call_method(handoff.condition, "get_prompt", agent, messages)
                parameters = {"type": "object", "properties": {}, "required": []}
                function = {"description": prompt, "name": name, "parameters": parameters}
                schemas.append({"type": "function", "function": function})
                self.open_handoffs[name] = self._wrapped(handoff.target, agent)

    def _handoff_tools(self, agent: Any) -> dict[str, OnCondition]:
        tools = {}
        for number, handoff in enumerate(agent.handoffs.llm_conditions, 1):
            name = normalized_name(HANDOFF_TOOL + self._wrapped(handoff.target, agent).normalized_name())
            tools[f"{name[:59]}_{number}"] = handoff
        return tools

    async def _try_conditions(self, agent: Any, messages: list[Message], sender: Any, config: Any) -> Reply:
        target = await _first_that_holds(agent.handoffs.context_conditions, agent, messages)
        if target is None:
            return NO_REPLY
        await self.hand_off(target, "condition")
        return True, f"[Handing off to {self._wrapped(target, agent).display_name()}]"

    async def _without_handoffs(self, messages: list[Message]) -> list[Message]:
        names = {name for agent in self.group.agents for name in self._handoff_tools(agent)}
        return list(_without_calls(messages, names))


def member_named(group: GroupChat, name: str, source: str) -> Any:
    member = group.agent_by_name(name)
    if member is None:
        hint = suggestion(name, group.agent_names) or " Add it to the pattern's `agents`."
        raise ConfigError(f"{source!r} hands off to {name!r:.80}, who is not in the swarm.{hint}")
    return member


def _state() -> dict[str, Any]:
    chat = owning_chat()
    assert chat is not None
    return CurrentChat(chat).state


def _is_json(value: Any) -> bool:
    return is_data(value) and is_same(value, _shown(value))


def _shown(value: Any) -> Any:
    """The value as an event holds it. Only a run with no store can have one that is not JSON."""
    return to_jsonable_python(value, inf_nan_mode="null") if is_data(value, 4) else f"<{type(value).__name__}>"


async def _announce(kind: str, request: dict[str, Any], event: Callable[..., BaseEvent]) -> None:
    """Post the event through the journal, so that a resumed run does not post it twice."""

    async def work(step: Step) -> None:
        step.records.append(event(chat_id=current().chat.id))

    await perform(kind, kind, request, work)


async def _is_open(handoff: OnCondition | OnContextCondition, agent: Any, messages: list[Message]) -> bool:
    return handoff.available is None or bool(await call_method(handoff.available, "is_available", agent, messages))


async def _first_that_holds(
    handoffs: Iterable[OnContextCondition], agent: Any, messages: list[Message]
) -> TransitionTarget | None:
    for handoff in handoffs:
        if not await _is_open(handoff, agent, messages):
            continue
        if handoff.condition is None or await call_method(handoff.condition, "evaluate", agent.context_variables):
            return handoff.target
    return None


def _without_calls(messages: list[Message], names: set[str]) -> Iterator[Message]:
    """Ids count only within one turn, since some servers give every turn the same ones."""
    hidden: list[Any] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            hidden = [call.get("id") for call in calls if call.get("function", {}).get("name") in names]
            kept = [call for call in calls if call.get("function", {}).get("name") not in names]
            if kept:
                yield message | {"tool_calls": kept}
            elif message.get("content"):
                yield {key: value for key, value in message.items() if key != "tool_calls"}
        elif results := message.get("tool_responses"):
            kept = [result for result in results if result.get("tool_call_id") not in hidden]
            if kept or message.get("role") != "tool":
                yield message | {"tool_responses": kept}
        else:
            yield message
