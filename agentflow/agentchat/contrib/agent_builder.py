"""Having a model put together a team of agents for a task."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from agentflow import (
    AssistantAgent,
    ConfigError,
    ConversableAgent,
    OpenAIWrapper,
    UserProxyAgent,
    config_list_from_json,
    current_chat,
    filter_config,
    register_function,
)

from . import _team_config
from ._support import ask, digest, for_plain_text, journalled
from ._team_config import Profile
from .vectordb.embeddings import DEFAULT_MODEL, SentenceEmbedding

__all__ = ["AgentBuilder"]

_Names = str | Sequence[str] | None
_Built = tuple[list[ConversableAgent], dict[str, Any]]

_TERMINAL = "Computer_terminal"
_ROLES = (
    "Name the experts, {most} at most, that a team needs for the user's task. Write only their names, with commas "
    "between them, in the form Data_Analyst."
)
_INSTRUCTIONS = (
    "Write the system message for {name}, a member of a team that works on the user's task. Say what this member knows "
    "and is responsible for. Write only the message."
)
_DESCRIPTION = "Say in one sentence what {name}, whose instructions the user gives you, can do for a team."
_NEEDS_CODE = "Would running a program help with the user's task? Answer with one word: yes or no."
_CHOICE = "Choose who is best for what the user describes, {most} at most. Write only names from this list:\n{profiles}"
_TEAMWORK = "You are {name}, in a team with {others}. Check each other's work. When the task is done, say TERMINATE."
_CODING = (
    "To run code, write one complete Python or shell block, with its language named, that prints its result. "
    "{terminal} runs it and reports the output."
)


class AgentBuilder:
    """Builds teams from the models of `llm_config`, or else of the config list in `config_file_or_env`.

    A build makes two model calls for each member and two more. Inside a chat, they belong to that chat.
    """

    def __init__(
        self,
        config_file_or_env: str = "OAI_CONFIG_LIST",
        config_file_location: str = "",
        builder_model: _Names = (),
        agent_model: _Names = (),
        builder_model_tags: _Names = (),
        agent_model_tags: _Names = (),
        max_agents: int = 5,
        *,
        llm_config: Mapping[str, Any] | None = None,
    ) -> None:
        if llm_config is None:
            llm_config = {"config_list": config_list_from_json(config_file_or_env, config_file_location)}
        self._llm_config = dict(llm_config) if "config_list" in llm_config else {"config_list": [dict(llm_config)]}
        self.builder_model = OpenAIWrapper(**for_plain_text(self._config_for(builder_model, builder_model_tags)))
        self.agent_model = _listed(agent_model)
        self.agent_model_tags = _listed(agent_model_tags)
        self.max_agents = max_agents
        self._outside_chats: dict[str, Any] = {}

    @property
    def cached_configs(self) -> dict[str, Any]:
        """The config of the latest team, as `save` writes it. Inside a chat, it is that chat's latest."""
        chat = current_chat()
        if chat is None:
            return self._outside_chats
        config: dict[str, Any] = chat.state.setdefault("agentflow.agent_builder", {})
        return config

    def set_builder_model(self, model: str) -> None:
        """Use this model of the config list to design teams."""
        self.builder_model = OpenAIWrapper(**for_plain_text(self._config_for(model, ())))

    def set_agent_model(self, model: str) -> None:
        """Give this model of the config list to the members of later teams."""
        self.agent_model = _listed(model)

    def build(
        self,
        building_task: str,
        default_llm_config: Mapping[str, Any],
        list_of_functions: Sequence[Mapping[str, Any]] | bool | None = None,
        coding: bool | None = None,
        code_execution_config: dict[str, Any] | None = None,
        use_oai_assistant: bool | None = False,
        user_proxy: ConversableAgent | None = None,
        max_agents: int | None = None,
        **kwargs: Any,
    ) -> _Built:
        """The agents and their config. With `coding`, the last agent runs code. If it is None, the model decides.

        Each of `list_of_functions` has a "name", a "description" and a "function", and goes to the best member.
        """
        _refuse_assistants(use_oai_assistant)
        if isinstance(list_of_functions, bool):  # AG2 has `coding` in this position.
            coding, list_of_functions = list_of_functions, None
        members = []
        for name in self._roles(building_task, max_agents or self.max_agents):
            instructions = self._ask(_INSTRUCTIONS.format(name=name), building_task)
            description = self._ask(_DESCRIPTION.format(name=name), instructions or name)
            members.append(Profile(name=name, system_message=instructions, description=description))
        config = self._config(building_task, members, coding, default_llm_config, code_execution_config)
        agents = self._team(config, user_proxy)
        if list_of_functions:
            if not config["coding"]:
                agents.append(user_proxy or _terminal(False))
            for tool in list_of_functions:
                [chosen] = self._choose(tool["description"], members, 1) or members[:1]
                caller = agents[members.index(chosen)]
                about = {"name": tool["name"], "description": tool["description"]}
                register_function(tool["function"], caller=caller, executor=agents[-1], **about)
        return agents, config

    def build_from_library(
        self,
        building_task: str,
        library_path_or_json: str | os.PathLike[str],
        default_llm_config: Mapping[str, Any],
        top_k: int = 3,
        coding: bool | None = None,
        code_execution_config: dict[str, Any] | None = None,
        use_oai_assistant: bool | None = False,
        embedding_model: str = DEFAULT_MODEL,
        user_proxy: ConversableAgent | None = None,
        **kwargs: Any,
    ) -> _Built:
        """Choose the members from a JSON list of profiles, among the `top_k` that are nearest to each needed role."""
        _refuse_assistants(use_oai_assistant)
        text = os.fspath(library_path_or_json)
        if not text.lstrip().startswith("["):
            text = Path(text).read_text(encoding="utf-8")
        library = _team_config.parsed(list[Profile], text, "library")
        if not library or top_k < 1:
            raise ConfigError("The library needs at least one profile, and `top_k` must be at least 1.")
        roles = self._roles(building_task, self.max_agents)
        rankings = _rankings(roles, library, embedding_model) if len(library) > top_k else [library]
        candidates = {profile.name: profile for ranking in rankings for profile in ranking[:top_k]}
        nearest = {ranking[0].name: ranking[0] for ranking in rankings}
        members = self._choose(building_task, list(candidates.values()), self.max_agents) or list(nearest.values())
        config = self._config(building_task, members, coding, default_llm_config, code_execution_config)
        return self._team(config, user_proxy), config

    def save(self, filepath: str | os.PathLike[str] | None = None) -> str:
        """Write the latest team as JSON, without keys, and return the file's path."""
        config = self.cached_configs
        if not config:
            raise ConfigError("There is no team to save. Build or load one first.")
        path = os.fspath(filepath or f"./save_config_{digest(config['building_task'])}.json")
        Path(path).write_text(json.dumps(config, indent=2), encoding="utf-8")
        return path

    def load(
        self,
        filepath: str | os.PathLike[str] | None = None,
        config_json: str | None = None,
        use_oai_assistant: bool | None = False,
        **kwargs: Any,
    ) -> _Built:
        """Build a saved team, with no model call. It takes `code_execution_config`, `default_llm_config` and
        `user_proxy` for what a file cannot set."""
        _refuse_assistants(use_oai_assistant)
        if filepath is not None:
            config_json = Path(filepath).read_text(encoding="utf-8")
        if config_json is None:
            raise ConfigError("`load` needs a `filepath` or a `config_json`.")
        config = _team_config.loaded(config_json)
        for part in ("code_execution_config", "default_llm_config"):
            config[part] = kwargs.get(part) or config[part]
        return self._team(config, kwargs.get("user_proxy")), config

    def clear_agent(self, agent_name: str, recycle_endpoint: bool | None = True) -> None:
        """The builder holds no agents and starts no servers, so there is nothing to release."""

    def clear_all_agents(self, recycle_endpoint: bool | None = True) -> None:
        """As for `clear_agent`, there is nothing to release."""

    def _ask(self, instruction: str, text: str) -> str:
        work = partial(ask, self.builder_model, instruction, text)
        return str(journalled(f"build {digest(instruction, text)}", work))

    def _roles(self, task: str, most: int) -> list[str]:
        if most < 1:
            raise ConfigError(f"`max_agents` must be at least 1, not {most}.")
        answer = self._ask(_ROLES.format(most=most), task)
        names = (_as_name(part) for part in re.split(r"[,\n]", answer) if not part.rstrip().endswith(":"))
        roles = [name for name in dict.fromkeys(names) if name and name != _TERMINAL]
        if not roles:
            raise ConfigError(f"The builder's model named no expert. It said {answer[:200]!r}.")
        return roles[:most]

    def _choose(self, need: str, profiles: list[Profile], most: int) -> list[Profile]:
        listing = "\n".join(f"{profile.name}: {profile.description}" for profile in profiles)
        answer = self._ask(_CHOICE.format(most=most, profiles=listing), need)
        return [p for p in profiles if re.search(rf"(?<![\w-]){re.escape(p.name)}(?![\w-])", answer)][:most]

    def _config(self, task: str, members: list[Profile], coding: bool | None, llm: Any, code: Any) -> dict[str, Any]:
        if coding is None:
            coding = re.match(r"\W*yes\b", self._ask(_NEEDS_CODE, task), re.IGNORECASE) is not None
        models = {"model": self.agent_model, "tags": self.agent_model_tags}
        return {
            "building_task": task,
            "agent_configs": [member.model_dump() | models for member in members],
            "coding": coding,
            "default_llm_config": dict(llm),
            "code_execution_config": code,
        }

    def _team(self, config: dict[str, Any], user_proxy: ConversableAgent | None) -> list[ConversableAgent]:
        names = [_as_name(member["name"]) for member in config["agent_configs"]]
        if "" in names or len(set(names)) < len(names):
            raise ConfigError(f"Each member needs a name of its own, but they are {names}.")
        shared = {key: value for key, value in config["default_llm_config"].items() if key != "config_list"}
        agents: list[ConversableAgent] = []
        for name, member in zip(names, config["agent_configs"], strict=True):
            others = ", ".join(other for other in names if other != name) or "the user"
            parts = [member["system_message"] or member["description"], _TEAMWORK.format(name=name, others=others)]
            if config["coding"]:
                parts.append(_CODING.format(terminal=user_proxy.name if user_proxy else _TERMINAL))
            llm_config = self._config_for(member["model"], member["tags"]) | shared
            agents.append(AssistantAgent(name, "\n\n".join(parts), llm_config, description=member["description"]))
        if config["coding"]:
            agents.append(user_proxy or _terminal(config["code_execution_config"] or {"last_n_messages": 1}))
        self.cached_configs.update(_team_config.as_data(config))
        return agents

    def _config_for(self, models: _Names, tags: _Names) -> dict[str, Any]:
        wanted = {key: _listed(value) for key, value in (("model", models), ("tags", tags)) if value}
        entries = filter_config([dict(entry) for entry in self._llm_config["config_list"]], wanted)
        if not entries:
            raise ConfigError(f"The builder's config list has no entry for {wanted or 'any model'}.")
        return self._llm_config | {"config_list": entries}


def _terminal(code_execution_config: Any) -> UserProxyAgent:
    return UserProxyAgent(
        _TERMINAL,
        is_termination_msg=lambda message: str(message.get("content")).rstrip().endswith("TERMINATE"),
        human_input_mode="NEVER",
        code_execution_config=code_execution_config,
        default_auto_reply="There was nothing to run. Go on, or say TERMINATE if the task is done.",
    )


def _rankings(roles: list[str], library: list[Profile], embedding_model: str) -> list[list[Profile]]:
    """For each role, the profiles from the nearest to the farthest."""
    embed = SentenceEmbedding(embedding_model)
    vectors = embed([f"{profile.name}: {profile.description}".replace("_", " ") for profile in library])
    rankings = []
    for role in embed([role.replace("_", " ") for role in roles]):
        ranked = sorted((math.dist(role, vector), index) for index, vector in enumerate(vectors))
        rankings.append([library[index] for _, index in ranked])
    return rankings


def _as_name(text: str) -> str:
    """Without a list's bullet, and with only the characters that providers take in a name."""
    return re.sub(r"[^\w-]+", "_", re.sub(r"^\s*(\d+[.)]|[-*])\s+", "", text)).strip("_")[:64]


def _listed(names: _Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _refuse_assistants(use_oai_assistant: bool | None) -> None:
    if use_oai_assistant:
        raise ConfigError("OpenAI has retired the Assistants API. Leave out `use_oai_assistant`.")
