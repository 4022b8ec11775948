"""A saved team. It is data: it can name no class, server, key, folder or way to run code outside isolation."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from agentflow import ConfigError

T = TypeVar("T")

_SAMPLING = (
    *("temperature", "top_p", "max_tokens", "max_completion_tokens", "seed", "stop", "timeout"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort"),
)
_log = logging.getLogger("agentflow")


class Profile(BaseModel):
    name: str = Field(min_length=1)
    description: str
    system_message: str = ""


class Member(Profile):
    model_config = ConfigDict(extra="forbid")

    model: str | list[str] = []
    tags: list[str] = []


class Team(BaseModel):
    building_task: str = ""
    agent_configs: list[Member] = Field(min_length=1)
    coding: bool
    default_llm_config: dict[str, Any] = {}
    code_execution_config: dict[str, Any] | None = None


def parsed(kind: type[T], text: str, what: str) -> T:
    try:
        return TypeAdapter(kind).validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise ConfigError(f"The {what} cannot be used. {where or 'JSON'}: {problem['msg']}.") from None


def loaded(text: str) -> dict[str, Any]:
    config = parsed(Team, text, "team's config").model_dump()
    safe = as_data(config)
    for part in ("default_llm_config", "code_execution_config"):
        ignored = sorted((config[part] or {}).keys() - safe[part].keys())
        if ignored:
            _log.warning("A saved team cannot set %s. Pass `%s` to load() to set them.", ignored, part)
    return safe


def as_data(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with only the settings that a file may hold."""
    llm = config["default_llm_config"]
    code = config["code_execution_config"] or {}
    safe_code = {key: code[key] for key in ("timeout", "last_n_messages") if key in code}
    safe_llm = {key: llm[key] for key in _SAMPLING if key in llm}
    return {**config, "default_llm_config": safe_llm, "code_execution_config": safe_code}
