"""The tools that a provider runs itself, such as web search, and how often a budget lets it use them."""

from __future__ import annotations

from typing import Any

from .._values.errors import ConfigError
from .._values.messages import Message

USUAL_USES = 5
"""How often a budget lets built-in tools be used in one call, where the request sets no limit."""
TOKENS_PER_USE = 10_000

_CODE_EXECUTION: dict[str, Message] = {
    "responses": {"type": "code_interpreter", "container": {"type": "auto"}},
    "messages": {"type": "code_execution_20250825", "name": "code_execution"},
    "gemini": {"codeExecution": {}},
}
_TOOLS: dict[str, dict[str, Message]] = {
    "web_search": {
        "responses": {"type": "web_search"},
        "messages": {"type": "web_search_20250305", "name": "web_search"},
        "gemini": {"googleSearch": {}},
    },
    "code_execution": _CODE_EXECUTION,
    "code_interpreter": _CODE_EXECUTION,
}


def built_in_tools(names: Any, api: str, model: str) -> list[Message]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name in _TOOLS for name in names):
        raise ConfigError(f"`built_in_tools` must be a list of 'web_search' and 'code_execution', not {names!r}.")
    if any(api not in _TOOLS[name] for name in names):
        raise ConfigError(f"The API of the model {model!r} has no `built_in_tools`.")
    return [_TOOLS[name][api] for name in names]


def limit_uses(api: str, tools: list[Message], body: dict[str, Any]) -> None:
    """Ask the provider to use its own tools no more often than a budget reserves for, where its API has a way."""
    uses = most_uses(tools, body)
    if uses and api == "responses":
        body["max_tool_calls"] = uses
    elif uses and api == "messages":
        body["tools"] = [_with_most_uses(tool) for tool in body["tools"]]


def _with_most_uses(tool: Message) -> Message:
    if str(tool.get("type")).startswith(("web_search", "web_fetch")):
        return tool | {"max_uses": tool.get("max_uses") or USUAL_USES}
    return tool


def most_uses(tools: list[Message], body: dict[str, Any]) -> int:
    """How many uses of built-in tools a budget reserves for this request."""
    uses = sum(tool.get("max_uses") or USUAL_USES for tool in tools if _is_built_in(tool))
    return int(uses and (body.get("max_tool_calls") or uses))


def _is_built_in(tool: Message) -> bool:
    is_a_function = "function" in tool or "input_schema" in tool or "functionDeclarations" in tool
    return not is_a_function and tool.get("type") not in ("function", "custom")
