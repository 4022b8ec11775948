"""Whether a flow is certain to answer with the words of its one chat. In any doubt it is not."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from ..agentchat import ConversableAgent, a_initiate_group_chat, initiate_group_chat

_CHAT_CALLS = (ConversableAgent.ask, ConversableAgent.a_ask, initiate_group_chat, a_initiate_group_chat)


def returns_its_only_chat(function: Callable[..., Any]) -> bool:
    """Whether the function does nothing but start one `ask` or one swarm, and return its summary."""
    if not inspect.isfunction(function):
        return False
    try:
        # The source of its code, since that of the function would skip a decorator's wrapper.
        definition = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
        names = inspect.getclosurevars(function)
    except (OSError, SyntaxError, ValueError):
        return False
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    chat = _summed_up(definition.body[ast.get_docstring(definition) is not None :])
    if isinstance(chat, ast.Await):
        chat = chat.value
    if not isinstance(chat, ast.Call):
        return False
    known = {**names.globals, **names.nonlocals}
    called = _value_of(chat.func, known)
    # Among its arguments, only our own classes, such as a pattern, are known to start no chat.
    others = [_value_of(node.func, known) for node in ast.walk(chat) if isinstance(node, ast.Call) and node is not chat]
    return getattr(called, "__func__", called) in _CHAT_CALLS and all(map(_is_our_class, others))


def _summed_up(body: list[ast.stmt]) -> ast.expr | None:
    """The expression whose summary these statements return, if that is all that they do."""
    match body:
        case [ast.Return(ast.Attribute(ast.Subscript(chat, ast.Constant(0)) | chat, "summary"))]:
            return chat
        case [
            ast.Assign([ast.Name(name) | ast.Tuple([ast.Name(name), ast.Name(), ast.Name()])], chat),
            ast.Return(ast.Attribute(ast.Name(returned), "summary")),
        ] if returned == name:
            return chat
    return None


def _value_of(node: ast.expr, known: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, known), node.attr, None)
    return known.get(node.id) if isinstance(node, ast.Name) else None


def _is_our_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__.startswith("agentflow.")
