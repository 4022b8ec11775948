"""Who takes part in a swarm, and who speaks when no handoff says. A pattern is configuration: swarms may share it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ...._values.errors import ConfigError
from ...._values.messages import Message, copied
from ...agent import Agent
from ...conversable_agent import ConversableAgent
from .._swarm import STAND_IN, SwarmGroup, SwarmManager, member_named
from ..context_variables import ContextVariables
from ..group_tool_executor import GroupToolExecutor
from ..handoffs import OnContextCondition
from ..targets.group_manager_target import GroupManagerSelectionMessage, GroupManagerTarget
from ..targets.transition_target import AgentTarget, AskUserTarget, RandomAgentTarget, TerminateTarget, TransitionTarget

__all__ = ["AutoPattern", "DefaultPattern", "ManualPattern", "Pattern", "RandomPattern", "RoundRobinPattern"]

SummaryMethod = str | Callable[..., Any] | None


class Pattern:
    """The base of the patterns. `group_after_work` is where a reply leads that took no handoff: by default, the end."""

    def __init__(
        self,
        initial_agent: ConversableAgent,
        agents: list[ConversableAgent],
        user_agent: ConversableAgent | None = None,
        group_manager_args: dict[str, Any] | None = None,
        context_variables: ContextVariables | None = None,
        group_after_work: TransitionTarget | None = None,
        exclude_transit_message: bool = True,
        summary_method: SummaryMethod = "last_msg",
    ) -> None:
        self.initial_agent, self.agents, self.user_agent = initial_agent, agents, user_agent
        self.group_manager_args = group_manager_args or {}
        if not isinstance(context_variables, ContextVariables):
            context_variables = ContextVariables(context_variables)
        self.context_variables = context_variables
        self.group_after_work = TerminateTarget() if group_after_work is None else group_after_work
        self.exclude_transit_message, self.summary_method = exclude_transit_message, summary_method

    @classmethod
    def create_default(
        cls,
        initial_agent: ConversableAgent,
        agents: list[ConversableAgent],
        user_agent: ConversableAgent | None = None,
        group_manager_args: dict[str, Any] | None = None,
        context_variables: ContextVariables | None = None,
        exclude_transit_message: bool = True,
        summary_method: SummaryMethod = "last_msg",
    ) -> DefaultPattern:
        """A `DefaultPattern`."""
        team = (initial_agent, agents, user_agent, group_manager_args, context_variables)
        return DefaultPattern(*team, None, exclude_transit_message, summary_method)

    def prepare_group_chat(self, max_rounds: int, messages: list[Message] | str) -> tuple[Any, ...]:
        """Check the pattern, and build the parts of one swarm. It changes no agent.

        They are: the agents, those that stand for nested chats, the user, the variables, the initial agent, the
        after-work, the tool executor, the group, its manager, the messages, the agent who sends the last of them,
        the agents' names, and a list that holds the stand-in for a missing user.
        """
        self._check()
        listed = _listed(messages)
        stand_ins = []
        if self.user_agent is None and any(message.get("name", STAND_IN) == STAND_IN for message in listed):
            stand_ins.append(ConversableAgent(STAND_IN, "The user.", llm_config=False, human_input_mode="ALWAYS"))
        wrappers = self._wrappers()
        wrapped = list(wrappers.values())
        executor = GroupToolExecutor()
        speakers = [*self._members(), *stand_ins]
        group = SwarmGroup([executor, *speakers, *wrapped], max_round=max_rounds)
        group.allowed_speaker_transitions_dict = dict.fromkeys(group.agents, speakers)
        manager = SwarmManager(self, group, wrappers)
        self._check_targets(manager)
        opener = group.agent_by_name(listed[-1].get("name", self._user_name))
        if opener is None:
            raise ConfigError(f"The last message is from {listed[-1]['name']!r:.80}, who is not in the swarm.")
        team = (self.agents, wrapped, self.user_agent, self.context_variables, self.initial_agent)
        names = [agent.name for agent in (*self.agents, *wrapped)]
        return (*team, self.group_after_work, executor, group, manager, listed, opener, names, stand_ins)

    def _as_entry(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """A queue's entry that has this `pattern`, as a chat with a new manager."""
        rest = {key: value for key, value in keys.items() if key not in ("pattern", "max_rounds", "context_variables")}
        for key, advice in (("recipient", "its `initial_agent`"), ("max_turns", "`max_rounds`")):
            if keys.get(key) is not None:
                raise ConfigError(f"an entry with a `pattern` takes no `{key}`. Use {advice}.")
        rounds = keys.get("max_rounds", 20)
        message = keys.get("message")
        if not isinstance(rounds, int) or rounds < 1:
            raise ConfigError(f"`max_rounds` must be a whole number above 0, not {rounds!r:.80}.")
        is_written = not (message is None or callable(message))
        *_, manager, messages, opener, _, _ = self.prepare_group_chat(rounds, message if is_written else "")  # type: ignore[arg-type]
        manager.earlier = [{"name": self._user_name} | earlier for earlier in messages[:-1]]
        manager.is_started_by_hand = False
        manager.given_values = dict(keys.get("context_variables") or {})
        if is_written and not isinstance(message, str):
            rest["message"] = messages[-1]
        # A new manager has no history but its session's, which is to be continued.
        defaults = {"summary_method": self.summary_method, "clear_history": False}
        return defaults | rest | {"sender": opener, "recipient": manager}

    @property
    def _user_name(self) -> str:
        return STAND_IN if self.user_agent is None else self.user_agent.name

    def _members(self) -> list[ConversableAgent]:
        return list(dict.fromkeys([*self.agents, *([self.user_agent] if self.user_agent else [])]))

    def _after_works(self, agent: Any) -> list[OnContextCondition]:
        after_works: list[OnContextCondition] = agent.handoffs.after_works
        return after_works

    def _targets(self, agent: Any) -> list[TransitionTarget]:
        handoffs = agent.handoffs
        ways = [*handoffs.llm_conditions, *handoffs.context_conditions, *self._after_works(agent)]
        ways += [*agent._seen_settings.input_guardrails, *agent._seen_settings.output_guardrails]
        return [*(way.target for way in ways), self.group_after_work]

    def _wrappers(self) -> dict[tuple[str, int], Agent]:
        wrappers = {}
        for agent in self._members():
            nested = [target for target in self._targets(agent) if target.needs_agent_wrapper()]
            for index, target in enumerate(nested):
                wrappers[agent.name, id(target)] = target.create_wrapper_agent(agent, index)
        return wrappers

    def _check(self) -> None:
        is_a_list = isinstance(self.agents, list | tuple)
        if not (is_a_list and all(isinstance(agent, ConversableAgent) for agent in self._members())):
            raise ConfigError("A pattern's `agents` are a list of ConversableAgents, and its `user_agent` is one.")
        if self.initial_agent not in self._members():
            raise ConfigError("A pattern's `initial_agent` must be one of its `agents`, or its `user_agent`.")
        if not isinstance(self.group_after_work, TransitionTarget):
            raise ConfigError(f"`group_after_work` must be a target, not {self.group_after_work!r:.80}.")
        if "groupchat" in self.group_manager_args:
            raise ConfigError("A pattern builds its own group, so `group_manager_args` takes no `groupchat`.")
        [(name, times)] = Counter(agent.name for agent in self._members()).most_common(1)
        if times > 1:
            raise ConfigError(f"Handoffs go by name, and {times} agents of the swarm are named {name!r}.")

    def _check_targets(self, manager: SwarmManager) -> None:
        for agent in self._members():
            if agent.handoffs.llm_conditions and not agent.llm_config:
                raise ConfigError(f"{agent.name!r} has an OnCondition, and no `llm_config` to judge it with.")
            for target in self._targets(agent):
                names = [target.agent_name] if hasattr(target, "agent_name") else getattr(target, "agent_names", ())
                for name in names:
                    member_named(manager.groupchat, name, agent.name)
                if isinstance(target, GroupManagerTarget) and not manager.llm_config:
                    raise ConfigError(
                        "The manager needs a model to pick speakers: give `group_manager_args` an `llm_config`."
                    )


def _listed(messages: Any) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    listed = [messages] if isinstance(messages, dict) else messages
    if not (isinstance(listed, list) and listed and all(isinstance(message, dict) for message in listed)):
        raise ConfigError(f"A swarm starts from a str or a list of at least one message dict, not {messages!r:.80}.")
    for position, message in enumerate(listed):
        if all(message.get(key) is None for key in ("content", "tool_calls", "function_call")):
            raise ConfigError(f"Message {position} has no `content`, `tool_calls` or `function_call`.")
    return copied(listed)


class DefaultPattern(Pattern):
    """Only the agents' handoffs and `group_after_work` move the conversation."""


class AutoPattern(Pattern):
    """After a reply that took no handoff, the manager's model picks the next speaker."""

    def __init__(
        self,
        initial_agent: ConversableAgent,
        agents: list[ConversableAgent],
        user_agent: ConversableAgent | None = None,
        group_manager_args: dict[str, Any] | None = None,
        context_variables: ContextVariables | None = None,
        selection_message: GroupManagerSelectionMessage | None = None,
        exclude_transit_message: bool = True,
        summary_method: SummaryMethod = "last_msg",
    ) -> None:
        team = (initial_agent, agents, user_agent, group_manager_args, context_variables)
        after_work = GroupManagerTarget(selection_message=selection_message)
        super().__init__(*team, after_work, exclude_transit_message, summary_method)
        self.selection_message = selection_message


class ManualPattern(Pattern):
    """After a reply that took no handoff, a person picks the next speaker."""

    def __init__(
        self,
        initial_agent: ConversableAgent,
        agents: list[ConversableAgent],
        user_agent: ConversableAgent | None = None,
        group_manager_args: dict[str, Any] | None = None,
        context_variables: ContextVariables | None = None,
        exclude_transit_message: bool = True,
        summary_method: SummaryMethod = "last_msg",
    ) -> None:
        team = (initial_agent, agents, user_agent, group_manager_args, context_variables)
        super().__init__(*team, AskUserTarget(), exclude_transit_message, summary_method)


class RoundRobinPattern(Pattern):
    """The initial agent, the others in their order, and then the user. That order outranks any after-work."""

    def _after_works(self, agent: Any) -> list[OnContextCondition]:
        ring = sorted(self._members(), key=lambda one: (one is not self.initial_agent, one is self.user_agent))
        if agent not in ring:
            return super()._after_works(agent)
        return [OnContextCondition(target=AgentTarget(ring[(ring.index(agent) + 1) % len(ring)]))]


class RandomPattern(Pattern):
    """Any other member speaks next, by chance. That outranks any after-work."""

    def _after_works(self, agent: Any) -> list[OnContextCondition]:
        if agent not in self._members():
            return super()._after_works(agent)
        return [OnContextCondition(target=RandomAgentTarget(self._members()))]
