"""A swarm's tools: the member who runs them all, and what they may return."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from ..._concurrency.bridge import call
from ..._state.settings import SCHEMA_KEYS
from ..._tools.schemas import Parameters
from ..._tools.tool import Tool, ToolOptions, options_of
from ..._values.messages import Message, copied
from .._tooling import approval_of
from ..conversable_agent import ConversableAgent
from ._current import RunningSwarm
from .context_variables import KEY, ContextVariables
from .targets._base import TransitionTarget

__all__ = ["GroupToolExecutor", "ReplyResult"]


class ReplyResult(BaseModel):
    """A tool's text for the model, with variables to set and the target that speaks next."""

    message: str
    target: TransitionTarget | None = None
    context_variables: ContextVariables | None = None

    def __str__(self) -> str:
        return self.message


class GroupToolExecutor(ConversableAgent):
    """The member that each swarm gets to answer its agents' tool calls."""

    def __init__(self) -> None:
        super().__init__("_Group_Tool_Executor", "Runs tools.", human_input_mode="NEVER", llm_config=False)
        stock = ConversableAgent.generate_tool_calls_reply
        self.register_reply(ConversableAgent, stock, remove_other_reply_funcs=True)
        self.register_reply(ConversableAgent, ConversableAgent.generate_function_call_reply)


def calls_in(message: Message) -> list[str]:
    """The names of the tools that it calls."""
    functions = [message.get("function_call"), *(one.get("function") for one in message.get("tool_calls") or ())]
    return [function.get("name", "") for function in functions if function]


def handoff_tool(swarm: RunningSwarm, target: TransitionTarget) -> Tool:
    async def take_handoff(**invented: Any) -> str:
        await swarm.hand_off(target, "model")
        return str(target)

    return Tool(take_handoff, ToolOptions(idempotent=True, parallel=False), typed=False)


def tool_named(name: str, caller: Any, members: Iterable[Any]) -> Tool | None:
    """A model may call only what it was offered. An agent that was registered to run the tool supplies its options."""
    settings = caller._seen_settings
    if settings.client is not None and name not in (schema.get("name") for schema in _schemas_of(caller)):
        return None
    offered = settings.offered.get(name)
    for member in (caller, *members):
        function = member._seen_settings.function_map.get(name)
        is_a_namesake = offered is not None and member._seen_settings.offered.get(name, offered) != offered
        if function is not None and not is_a_namesake:
            return function if isinstance(function, Tool) else Tool(function, typed=False)
    if offered is None:
        return None
    options = options_of(offered)
    return Tool(offered, replace(options, needs_approval=options.needs_approval or approval_of(offered)))


def with_steering(swarm: RunningSwarm, tool: Tool) -> Tool:
    """The same tool, whose result may also set variables and the next speaker, inside its own record."""

    async def run(*arguments: Any, **keywords: Any) -> Any:
        value = await call(tool.function, *arguments, **keywords)
        if isinstance(value, TransitionTarget):
            value = ReplyResult(message=str(value), target=value)
        if not isinstance(value, ReplyResult):
            return "" if value is None else value
        swarm.variables.update(value.context_variables or {})
        if value.target is not None:
            await swarm.hand_off(value.target, "tool", value.message)
        return value.message

    steering = copy.copy(tool)
    steering.function = run
    # Later calls of a turn see the variables that earlier ones set.
    steering.options = replace(tool.options, parallel=bool(tool.options.parallel))
    if KEY in tool.parameters.settable:
        steering.parameters = Parameters(tool.function)
        steering.parameters.supplied[KEY] = ContextVariables
    return steering


def _schemas_of(agent: Any) -> list[Message]:
    config = agent._seen_settings.llm_config or {}
    return [schema.get("function", schema) for key in SCHEMA_KEYS for schema in config.get(key) or ()]


def without_variables(agent: Any) -> list[Message]:
    """New schemas for its tools that take `context_variables` by that name alone, which a model must not fill."""
    tools = (agent._seen_settings.llm_config or {}).get("tools") or ()
    named = [
        copied(tool) for tool in tools if KEY in tool.get("function", {}).get("parameters", {}).get("properties", ())
    ]
    for tool in named:
        parameters = tool["function"]["parameters"]
        del parameters["properties"][KEY]
        parameters["required"] = [name for name in parameters.get("required", ()) if name != KEY]
    return named
