"""An agent that has a team built for each request."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from agentflow import ConfigError, ConversableAgent, GroupChat, GroupChatManager

from .._support import Message, digest, text_of
from ..agent_builder import AgentBuilder
from ..society_of_mind_agent import SocietyOfMindAgent

__all__ = ["CaptainAgent"]
__path__: list[str] = []  # With it, importing a name that is left out says what to use.

_PARTS = ("autobuild_init_config", "autobuild_build_config", "group_chat_config", "group_chat_llm_config", "max_turns")


class CaptainAgent(ConversableAgent):
    """For each message, it builds a team, lets that team meet once, and replies with what the team found.

    The members come from the profiles in `agent_lib`, if that is given. `system_message` says how to write the reply.

    The team runs code only if the captain has a `code_execution_config`. Unlike AG2's, it never answers without a team
    or calls a second one, and it refuses a `tool_lib`.
    """

    def __init__(
        self,
        name: str,
        system_message: str | None = None,
        llm_config: Mapping[str, Any] | Literal[False] | None = None,
        is_termination_msg: Callable[[Message], Any] | None = None,
        max_consecutive_auto_reply: int | None = None,
        human_input_mode: Literal["ALWAYS", "NEVER", "TERMINATE"] = "NEVER",
        code_execution_config: dict[str, Any] | Literal[False] | None = False,
        nested_config: Mapping[str, Any] | None = None,
        agent_lib: str | None = None,
        tool_lib: str | None = None,
        agent_config_save_path: str | None = None,
        description: str | None = "Gathers a team of experts for a task, and reports what they find.",
        **kwargs: Any,
    ) -> None:
        limits = (is_termination_msg, max_consecutive_auto_reply, human_input_mode)
        super().__init__(name, system_message or "", *limits, llm_config=llm_config, description=description, **kwargs)
        self._nested = dict(nested_config or {})
        if not self.llm_config:
            raise ConfigError(f"The captain {name!r} needs an `llm_config`.")
        if tool_lib is not None:
            raise ConfigError(
                "A captain has no `tool_lib`. Give the tools to AgentBuilder.build as `list_of_functions`."
            )
        if unknown := [key for key in self._nested if key not in _PARTS]:
            raise ConfigError(f"`nested_config` has no key {unknown[0]!r}. It has {', '.join(_PARTS)}.")
        self._builder = AgentBuilder(**{"llm_config": self.llm_config} | self._part("autobuild_init_config"))
        coding = {"coding": bool(code_execution_config), "code_execution_config": code_execution_config or None}
        self._building: dict[str, Any] = {"default_llm_config": {}} | coding | self._part("autobuild_build_config")
        self._library, self._folder = agent_lib, agent_config_save_path
        self.replace_reply_func(ConversableAgent.generate_oai_reply, CaptainAgent._lead)

    def _part(self, key: str) -> dict[str, Any]:
        return dict(self._nested.get(key) or {})

    def _lead(self, messages: list[Message], sender: Any = None, config: Any = None) -> tuple[bool, Any]:
        if not (messages and text_of(messages[-1].get("content")).strip()):
            return True, "TERMINATE"  # A proxy's empty reply asks for nothing, and a team would cost much.
        members = self._team_for("\n\n".join(text_of(message.get("content")) for message in messages))
        if len(members) == 1:
            return True, members[0].generate_reply(messages)
        group = GroupChat(members, **self._part("group_chat_config"))
        manager = GroupChatManager(group, llm_config=self._nested.get("group_chat_llm_config") or self.llm_config)
        preparer = text_of(self.system_message) or None
        society = SocietyOfMindAgent(self.name, manager, preparer, human_input_mode="NEVER", llm_config=self.llm_config)
        return society.generate_inner_monologue_reply(messages)

    def _team_for(self, task: str) -> list[ConversableAgent]:
        if self._library is None:
            members, _ = self._builder.build(task, **self._building)
        else:
            members, _ = self._builder.build_from_library(task, self._library, **self._building)
        if self._folder is not None:
            Path(self._folder).mkdir(parents=True, exist_ok=True)
            self._builder.save(Path(self._folder, f"team_{digest(task)}.json"))
        return members
