"""One entry of a queue, read and checked."""

from __future__ import annotations

import difflib
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from .._values.errors import ConfigAssertion, ConfigError, InvalidCarryOverType
from .._values.messages import copied
from .._values.results import ChatId
from .options import OPTION_NAMES
from .output_types import OutputType, output_type_for
from .participant import Participant, author_among

SUMMARY_METHODS = ("last_msg", "last_answer", "reflection_with_llm")
EXCLUDED = "finished_chat_indexes_to_exclude_from_carryover"
_ARGUMENTS = {"recipient", "message", "clear_history", "silent", "cache", "max_turns", "summary_method", "summary_args"}
_KEYS = {*_ARGUMENTS, "sender", "carryover", EXCLUDED, "chat_id", "prerequisites", "timeout", "when", "output_type"}
_CALLED_WITH = {
    "message": ("sender", "recipient", "context"),
    "summary_method": ("sender", "recipient", "summary_args"),
    "when": ("results",),
}
_PLACEHOLDER = re.compile(r"\{\{([^\W\d]\w*)\}\}|\{([^\W\d]\w*)\}")


@dataclass(slots=True)
class Entry:
    chat_id: ChatId
    sender: Participant
    recipient: Participant
    message: Any
    clear_history: bool
    silent: bool
    cache: Any
    max_turns: int | None
    summary_method: str | Callable[..., Any] | None
    summary_args: dict[str, Any] | None
    timeout: float | None
    when: Callable[..., Any] | None
    output_type: OutputType | None
    context: dict[str, Any]
    """Every key that is not a named argument of `initiate_chat`, as AutoGen passes them on."""

    def arguments(self) -> dict[str, Any]:
        """The named arguments of `initiate_chat`."""
        return {name: getattr(self, name) for name in _ARGUMENTS} | {"summary_args": dict(self.summary_args or {})}


def read_entry(keys: Mapping[str, Any], chat_id: ChatId, inputs: Mapping[str, Any] | None) -> Entry:
    """With `inputs`, the message is a template."""
    context = {key: value for key, value in keys.items() if key not in _ARGUMENTS}
    message = keys.get("message")
    if callable(message):
        keys = {key: value for key, value in keys.items() if not _is_only_context(key, value)}
    _check(keys)
    if isinstance(message, str) and inputs is not None:
        message = filled(message, inputs)
    if "carryover" in context:
        context["carryover"] = copied(context["carryover"])
    return Entry(
        chat_id,
        keys["sender"],
        keys["recipient"],
        copied(message),
        bool(keys.get("clear_history", True)),
        bool(keys.get("silent")),
        keys.get("cache"),
        keys.get("max_turns"),
        keys.get("summary_method", "last_msg"),
        keys.get("summary_args"),
        keys.get("timeout"),
        keys.get("when"),
        None if keys.get("output_type") is None else output_type_for(keys["output_type"]),
        context,
    )


def _is_only_context(key: str, value: Any) -> bool:
    """AutoGen has no such keys, so its programs may use their names to hand plain data to a callable `message`."""
    if key == "when":
        return not (callable(value) or isinstance(value, bool))
    return key == "output_type" and isinstance(value, str)


def filled(template: str, inputs: Mapping[str, Any]) -> str:
    def fill(match: re.Match[str]) -> str:
        literal, name = match.groups()
        if literal:
            return f"{{{literal}}}"
        if name not in inputs:
            hint = suggestion(name, inputs) or f" Pass it in `inputs`, or write {{{{{name}}}}} to keep the braces."
            raise ConfigError(f"its message needs the input {name!r}.{hint}")
        return str(inputs[name])

    return _PLACEHOLDER.sub(fill, template)


def suggestion(wrong: object, known: Iterable[object], cutoff: float = 0.6) -> str:
    by_text = {str(candidate): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(wrong), by_text, n=1, cutoff=cutoff)
    return f" Did you mean {by_text[nearest[0]]!r}?" if nearest else ""


def _check(keys: Mapping[str, Any]) -> None:
    for side in ("sender", "recipient"):
        if keys.get(side) is None:
            raise ConfigAssertion(f"it has no `{side}`.")
        if not hasattr(keys[side], "_home"):
            raise ConfigError(f"its `{side}` must be a ConversableAgent, not {type(keys[side]).__name__}.")
    for key, value in keys.items():
        if value is not None and key in _EXPECTED and not _EXPECTED[key][1](value):
            kind = {"carryover": InvalidCarryOverType, "summary_method": ConfigAssertion}.get(key, ConfigError)
            raise kind(f"`{key}` must be {_EXPECTED[key][0]}, not {value!r:.80}.")
    for key, arguments in _CALLED_WITH.items():
        if callable(function := keys.get(key)) and not _takes(function, len(arguments)):
            raise ConfigError(f"its `{key}` must take the arguments ({', '.join(arguments)}).")
    message = keys.get("message")
    if isinstance(message, Mapping) and all(
        message.get(key) is None for key in ("content", "tool_calls", "function_call")
    ):
        raise ConfigError("its `message` has no `content`, `tool_calls` or `function_call`.")
    for key in ("summary_prompt", "summary_role"):
        if not isinstance((keys.get("summary_args") or {}).get(key), str | None):
            raise ConfigError(f"`summary_args[{key!r}]` must be a str.")
    if keys.get("summary_method") == "reflection_with_llm" and author_among(keys["sender"], keys["recipient"]) is None:
        raise ConfigAssertion("summary_method='reflection_with_llm' needs a model, and neither agent has one.")
    if not callable(keys.get("message")):
        for key in keys.keys() - _KEYS:
            _warn_of_unused(key)


def _takes(function: Callable[..., Any], count: int) -> bool:
    if (
        type(function) is FunctionType
        and function.__code__.co_argcount == count
        and not function.__code__.co_kwonlyargcount
    ):
        return True  # the usual case, and a signature is slow to read
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # it does not say
        return True
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _warn_of_unused(key: str) -> None:
    if key in OPTION_NAMES:
        warnings.warn(f"`{key}` has no effect on one chat: it is an option of initiate_chats.", stacklevel=2)
    elif hint := suggestion(key, _KEYS, cutoff=0.85):
        warnings.warn(f"The chat key {key!r} has no effect.{hint}", stacklevel=2)


def _is_collection(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset | range)


_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "message": ("a str, a dict, a callable or None", lambda v: isinstance(v, str | Mapping) or callable(v)),
    "max_turns": ("a whole number", lambda v: isinstance(v, int)),
    "summary_method": (
        f"{', '.join(map(repr, SUMMARY_METHODS))}, a callable or None",
        lambda v: callable(v) or v in SUMMARY_METHODS,
    ),
    "summary_args": ("a dict", lambda v: isinstance(v, Mapping)),
    "carryover": ("a str or a list", lambda v: isinstance(v, str | list) or not v),
    "cache": ("a Cache", lambda v: hasattr(v, "get") and hasattr(v, "set")),
    "timeout": ("a number of seconds above 0", lambda v: type(v) in (int, float) and v > 0),
    "when": ("a callable", callable),
    "prerequisites": ("a list of chat ids", _is_collection),
    EXCLUDED: ("a list", _is_collection),
}
