"""`GroupChat`: who takes part, and the rules for who speaks next."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from .._group import auto_speaker, speakers
from .._queue.participant import stock_methods
from .._run.api import awaited, blocking
from .._state.context import enclosing_run, link, memory, transcript
from .._state.history import NOBODY, Home
from .._values.errors import AgentNameConflict, ConfigError, UndefinedNextAgent
from .._values.messages import Message, text_of
from ..oai.client import OpenAIWrapper
from ._state import CopyableHome

Agents = list[Any] | None


class _GroupState:
    """Sets a group up before `__init__`, which a subclass may replace. As a base, it keeps `GroupChat`'s signature."""

    _home: Home
    _selection_models: OpenAIWrapper | None = None
    _copied_in: str | None = None
    """A copy shares its original's messages until it is given others, in the run that made it ("" for none)."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        group = super().__new__(cls)
        group._home = CopyableHome()
        return group

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _copied_in=_run_id())
        return twin


def _run_id() -> str:
    run = enclosing_run()
    return "" if run is None else run.id


@stock_methods
@dataclass
class GroupChat(_GroupState):
    """Any number of chats may share a group. `messages` are those of the chat that asks, or else of the latest.

    - `allow_repeat_speaker` is a bool, or the members who may speak twice in a row.
    - `allowed_or_disallowed_speaker_transitions` maps a member to a list of members, and `speaker_transitions_type`
        is `"allowed"` or `"disallowed"`. A member that is missing from an allowed graph ends the chat.
    - `func_call_filter` sends a tool call to a member who can run it.
    - `send_introductions` first gives the members each other's descriptions.
    - `enable_clear_history` lets a person type `clear history`, then a member's name and how many messages to keep.
    - An unclear pick is asked for again `max_retries_for_selecting_speaker` times, and then the next in turn speaks.
    """

    agents: list[Any]
    messages: list[Message] = field(default_factory=list)
    max_round: int = 10
    admin_name: str = "Admin"
    func_call_filter: bool = True
    speaker_selection_method: str | Callable[..., Any] = "auto"
    max_retries_for_selecting_speaker: int = 2
    allow_repeat_speaker: bool | list[Any] | None = None
    allowed_or_disallowed_speaker_transitions: dict[Any, list[Any]] | None = None
    speaker_transitions_type: Literal["allowed", "disallowed"] | None = None
    enable_clear_history: bool = False
    send_introductions: bool = False
    select_speaker_message_template: str = (
        "You chair a discussion. The participants, and what each is for:\n{roles}\n\n"
        "Decide which of {agentlist} should speak next. Answer with that name alone."
    )
    select_speaker_prompt_template: str | None = "Who should speak next? Answer with one name from {agentlist}."
    select_speaker_auto_multiple_template: str = (
        "That names several participants. Answer with just one name from {agentlist}: whoever should speak first."
    )
    select_speaker_auto_none_template: str = (
        "That names none of the participants. Answer with one name from {agentlist}, spelled exactly as it is there."
    )
    select_speaker_transform_messages: Any = None
    select_speaker_auto_verbose: bool | None = False
    select_speaker_auto_model_client_cls: type | list[type] | None = None
    select_speaker_auto_llm_config: Mapping[str, Any] | Literal[False] | None = None
    role_for_select_speaker_messages: str | None = "system"
    eligibility_policies: list[Any] = field(default_factory=list)
    allowed_speaker_transitions_dict: dict[Any, list[Any]] = field(init=False)

    DEFAULT_INTRO_MSG: ClassVar[str] = "These are the participants in this discussion:"

    def __post_init__(self) -> None:
        for name, (expected, is_valid) in _EXPECTED.items():
            value = getattr(self, name)
            if not is_valid(value):
                raise ConfigError(f"A group's `{name}` must be {expected}, not {value!r:.80}.")
        self.select_speaker_prompt_template = self.select_speaker_prompt_template or None
        if self.allowed_or_disallowed_speaker_transitions is None:
            self.allowed_speaker_transitions_dict = self._every_transition()
        else:
            self.allowed_speaker_transitions_dict = self._given_transitions()

    def _every_transition(self) -> dict[Any, list[Any]]:
        if self.allow_repeat_speaker is None:
            self.allow_repeat_speaker = True
        repeaters = self.allow_repeat_speaker
        if not isinstance(repeaters, list):
            repeaters = self.agents if repeaters else []
        allowed = {agent: [other for other in self.agents if other is not agent] for agent in self.agents}
        for agent, speakers_next in allowed.items():
            if agent in repeaters:
                speakers_next.append(agent)
        return allowed

    def _given_transitions(self) -> dict[Any, list[Any]]:
        from ..graph_utils import check_graph_validity, invert_disallowed_to_allowed

        given: Any = self.allowed_or_disallowed_speaker_transitions
        if self.allow_repeat_speaker is not None:
            raise ConfigError("Give a group `allow_repeat_speaker` or speaker transitions, not both.")
        if self.speaker_transitions_type is None:
            raise ConfigError("Speaker transitions need a `speaker_transitions_type`: 'allowed' or 'disallowed'.")
        is_allowed = self.speaker_transitions_type.lower() == "allowed"
        allowed = given if is_allowed else invert_disallowed_to_allowed(given, self.agents)
        check_graph_validity(allowed, self.agents)
        return allowed

    @property
    def agent_names(self) -> list[str]:
        """The members' names, in order."""
        return [agent.name for agent in self.agents]

    def reset(self) -> None:
        """Empty the group's history."""
        memory().emptied(self._home, NOBODY).listed = True

    def append(self, message: Message, speaker: Any) -> None:
        """Add a message to the group's history, under the speaker's name."""
        if message.get("role") != "function":
            message["name"] = speaker.name
        content = message.get("content")
        if not (isinstance(content, list) and any(isinstance(p, dict) and "text" not in p for p in content)):
            message["content"] = text_of(content)
        self.messages.append(message)

    def agent_by_name(self, name: str, recursive: bool = False, raise_on_name_conflict: bool = False) -> Any:
        """The member with this name, or None. With `recursive`, the members of nested groups count too."""
        found = [agent for agent in (self.nested_agents() if recursive else self.agents) if agent.name == name]
        if raise_on_name_conflict and len(found) > 1:
            raise AgentNameConflict(f"{len(found)} agents are named {name!r}.")
        return found[0] if found else None

    def nested_agents(self) -> list[Any]:
        """The members, and those of the groups that members manage."""
        inner = (agent.groupchat for agent in self.agents if isinstance(getattr(agent, "groupchat", None), GroupChat))
        return [*self.agents, *(agent for group in inner for agent in group.nested_agents())]

    def next_agent(self, agent: Any, agents: Agents = None) -> Any:
        """The first of `agents` that comes after `agent` in the group's order."""
        among = self._among(agents)
        names = self.agent_names
        if not among or any(other not in self.agents for other in among):
            raise UndefinedNextAgent
        start = names.index(agent.name) + 1 if agent.name in names else 0
        return next(other for other in self.agents[start:] + self.agents[:start] if other in among)

    def select_speaker_msg(self, agents: Agents = None) -> str:
        """The system message for the model that picks the next speaker."""
        among = self._among(agents)
        roles = self._participant_roles(among)
        names = [agent.name for agent in among]
        return self.select_speaker_message_template.format(roles=roles, agentlist=names)

    def select_speaker_prompt(self, agents: Agents = None) -> str | None:
        """The last message for the model that picks the next speaker, or None if its template is None."""
        template = self.select_speaker_prompt_template
        return None if template is None else template.format(agentlist=[a.name for a in self._among(agents)])

    def introductions_msg(self, agents: Agents = None) -> str:
        """The message that introduces the members to each other when `send_introductions` is set."""
        return f"{self.DEFAULT_INTRO_MSG}\n\n{self._participant_roles(self._among(agents))}"

    def manual_select_speaker(self, agents: Agents = None) -> Any:
        """Ask a person who speaks next. None means that they left the choice to the model."""
        return blocking(speakers.manual_select_speaker, self, agents)

    def random_select_speaker(self, agents: Agents = None) -> Any:
        """One of `agents`, or of all members, at random."""
        return blocking(speakers.random_select_speaker, self, agents)

    def select_speaker(self, last_speaker: Any, selector: Any) -> Any:
        """The next speaker, by `speaker_selection_method`. Override it for a rule of your own."""
        return blocking(speakers.select_speaker, self, last_speaker, selector)

    async def a_select_speaker(self, last_speaker: Any, selector: Any) -> Any:
        """The async form of `select_speaker`."""
        return await awaited(speakers.select_speaker, self, last_speaker, selector)

    def _prepare_and_select_agents(self, last_speaker: Any) -> tuple[Any, Agents, list[Message] | None]:
        return blocking(speakers._prepare_and_select_agents, self, last_speaker)

    def _auto_select_speaker(self, last_speaker: Any, selector: Any, messages: Any, agents: Agents) -> Any:
        return blocking(auto_speaker._auto_select_speaker, self, last_speaker, selector, messages, agents)

    async def a_auto_select_speaker(self, last_speaker: Any, selector: Any, messages: Any, agents: Agents) -> Any:
        """Ask the selector's model which of `agents` speaks next."""
        return await awaited(auto_speaker._auto_select_speaker, self, last_speaker, selector, messages, agents)

    def _finalize_speaker(self, last_speaker: Any, final: bool, name: Any, agents: Agents) -> Any:
        names = self._mentioned_agents(name, agents) if final else {}
        return self.agent_by_name(next(iter(names))) if len(names) == 1 else self.next_agent(last_speaker, agents)

    def _participant_roles(self, agents: Agents = None) -> str:
        return "\n".join(f"{agent.name}: {text_of(agent.description)}".strip() for agent in self._among(agents))

    def _mentioned_agents(self, message_content: Any, agents: Agents) -> dict[str, int]:
        content = message_content.get("content") if isinstance(message_content, dict) else message_content
        return auto_speaker.mentions(text_of(content), (agent.name for agent in self._among(agents)))

    def _among(self, agents: Agents) -> list[Any]:
        return self.agents if agents is None else agents

    async def _allowed_among(self, agents: Agents, last_speaker: Any) -> Agents:
        if not getattr(self, "eligibility_policies", None):  # A subclass may have replaced `__init__`.
            return agents
        from .eligibility_policy import allowed_among

        return await allowed_among(self, self._among(agents), last_speaker)

    def _selection_client(self) -> OpenAIWrapper | None:
        if self._selection_models is None and self.select_speaker_auto_llm_config:
            self._selection_models = self._with_model_clients(OpenAIWrapper(**self.select_speaker_auto_llm_config))
        return self._selection_models

    def _with_model_clients(self, client: OpenAIWrapper) -> OpenAIWrapper:
        given = self.select_speaker_auto_model_client_cls or []
        classes = {cls.__name__: cls for cls in (given if isinstance(given, list) else [given])}
        for config in client._config_list:
            if cls := classes.get(config.get("model_client_cls", "")):
                client.register_model_client(cls)
        return client


def _messages(group: GroupChat) -> list[Message]:
    """The group's history: that of the chat that asks, or outside any chat that of the latest."""
    return transcript(group._home, None)


def _set_messages(group: GroupChat, messages: list[Message]) -> None:
    if not isinstance(messages, list):
        raise ConfigError(f"A group's `messages` must be a list, not {messages!r:.80}.")
    if group._home.initial is None or group._copied_in == _run_id():
        name = group._home.name
        group._home = CopyableHome()
        group._copied_in = None
        group._home.start(name, {NOBODY: messages})
    else:
        state = link(group._home, None)
        state.messages, state.listed, state.borrowed = messages, True, 0


# This comes after the class, or the dataclass would take the property for the field's default.
GroupChat.messages = property(_messages, _set_messages)  # type: ignore[assignment]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


_TYPES = ("allowed", "disallowed")
_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "agents": ("a list of agents", lambda v: isinstance(v, list | tuple) and all(hasattr(a, "name") for a in v)),
    "eligibility_policies": ("objects with `is_eligible`", lambda v: all(hasattr(p, "is_eligible") for p in v or ())),
    "max_round": ("a whole number", lambda v: isinstance(v, int)),
    "max_retries_for_selecting_speaker": ("a whole number from 0 up", lambda v: isinstance(v, int) and v >= 0),
    "allow_repeat_speaker": ("a bool or a list of agents", lambda v: isinstance(v, bool | list | None)),
    "speaker_transitions_type": ("'allowed' or 'disallowed'", lambda v: v is None or str(v).lower() in _TYPES),
    "select_speaker_message_template": ("a text", _is_text),
    "select_speaker_auto_multiple_template": ("a text", _is_text),
    "select_speaker_auto_none_template": ("a text", _is_text),
    "role_for_select_speaker_messages": ("a role", _is_text),
    "select_speaker_auto_verbose": ("True or False", lambda v: isinstance(v, bool)),
    "select_speaker_transform_messages": ("a TransformMessages", lambda v: not v or hasattr(v, "_transform_messages")),
}
