"""One entry of a queue, read and checked."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Awaitable, Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, TypedDict, get_origin

from .._values.budget import Budget
from .._values.errors import ConfigAssertion, ConfigError, InvalidCarryOverType
from .._values.files import File, file_from, is_file_part, with_parts
from .._values.messages import copied
from .._values.results import ChatId, ChatResult
from .._values.spelling import Keys, suggestion
from .options import OPTION_NAMES, Options
from .output_type import OutputType, output_type_for
from .participant import Participant, author_among, own_method

SUMMARY_METHODS = ("last_msg", "last_answer", "reflection_with_llm")
EXCLUDED = "finished_chat_indexes_to_exclude_from_carryover"
_ARGUMENTS = {"recipient", "message", "clear_history", "silent", "cache", "max_turns", "summary_method", "summary_args"}
_KEYS = Keys(
    {*_ARGUMENTS, "sender", "carryover", EXCLUDED, "chat_id", "prerequisites", "timeout", "when", "output_type"}
    | {"carryover_config", "for_each"},
    {
        "prerequisites": "depends_on depends dependencies after needs requires prereqs prereq wait_for upstream",
        "output_type": "response_model response_format result_type output_model output_schema output_pydantic",
        "max_turns": "turns max_round max_rounds max_iterations max_iter",
        "recipient": "receiver",
        "when": "condition run_if only_if",
        "for_each": "foreach map_over fan_out",
        "timeout": "timeout_seconds time_limit",
        EXCLUDED: "exclude_from_carryover exclude_carryover carryover_exclude",
    },
)
_DEFAULTS = {"clear_history": True, "silent": False, "summary_method": "last_msg"}
_GET_EVERY_KEY = ("initiate_chat", "a_initiate_chat", "generate_init_message", "a_generate_init_message")
_CALLED_WITH = {
    "message": ("sender", "recipient", "context"),
    "summary_method": ("sender", "recipient", "summary_args"),
    "when": ("results",),
    "for_each": ("results",),
}
_PLACEHOLDER = re.compile(r"\{\{([^\W\d]\w*)\}\}|\{([^\W\d]\w*)\}")
_ITEM_OR_PLACEHOLDER = re.compile(r"\{\{(item(?:\.\w+)+|[^\W\d]\w*)\}\}|\{(item(?:\.\w+)+|[^\W\d]\w*)\}")
_NO_ITEM: Any = object()


class QueueEntry(TypedDict, total=False):
    """The keys of one chat in a queue. Annotate a queue as `list[QueueEntry]` to have a type checker check them."""

    sender: Any
    recipient: Any
    message: str | list[Any] | Mapping[str, Any] | Callable[[Any, Any, dict[str, Any]], Any] | None
    chat_id: ChatId
    prerequisites: Collection[ChatId]
    when: Callable[[dict[ChatId, ChatResult]], bool | Awaitable[bool]]
    for_each: Collection[Any] | Callable[[dict[ChatId, ChatResult]], Iterable[Any] | Awaitable[Iterable[Any]]]
    output_type: Any
    max_turns: int | None
    timeout: float | None
    clear_history: bool
    silent: bool | None
    cache: Any
    summary_method: Literal["last_msg", "last_answer", "reflection_with_llm"] | Callable[..., Any] | None
    summary_args: Mapping[str, Any] | None
    carryover: str | list[Any]
    carryover_config: Mapping[str, Any]
    finished_chat_indexes_to_exclude_from_carryover: Collection[ChatId]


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
    for_each: Any = None

    @property
    def has_own_id(self) -> bool:
        return self.context.get("chat_id") is not None

    def arguments(self) -> dict[str, Any]:
        """The named arguments of `initiate_chat`."""
        return {name: getattr(self, name) for name in _ARGUMENTS} | {"summary_args": dict(self.summary_args or {})}


def read_entry(
    keys: Mapping[str, Any], chat_id: ChatId, inputs: Mapping[str, Any] | None, ids: Container[ChatId]
) -> Entry:
    """With `inputs`, the message is a template. `ids` are those of the whole queue."""
    if hasattr(keys.get("pattern"), "_as_entry"):
        keys = keys["pattern"]._as_entry(keys)
    context = {key: value for key, value in keys.items() if key not in _ARGUMENTS}
    message = keys.get("message")
    if isinstance(message, list | dict):
        message = with_parts(message)
        keys = {**keys, "message": message}
    if callable(message):
        keys = {key: value for key, value in keys.items() if not _is_only_context(key, value)}
    if not keys.keys() <= _KEYS.known:
        has_reader = callable(message) or any(own_method(keys.get("sender"), name) for name in _GET_EVERY_KEY)
        check_spelling(keys, ids, has_reader=has_reader)
    _check(keys)
    if isinstance(message, str) and inputs is not None:
        if keys.get("for_each") is None:
            message = filled(message, inputs)
        else:
            filled(message, {**inputs, "item": ""})  # This only checks it, since each item's is filled in one go.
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
        keys.get("for_each"),
    )


def _is_only_context(key: str, value: Any) -> bool:
    """AutoGen has no such keys, so its programs may use their names to hand plain data to a callable `message`."""
    if key == "when":
        return not (callable(value) or isinstance(value, bool))
    return key == "output_type" and isinstance(value, str)


def placeholders(template: str) -> list[str]:
    return [name for _, name in _PLACEHOLDER.findall(template) if name]


def filled(template: str, inputs: Mapping[str, Any] | None, item: Any = _NO_ITEM) -> Any:
    """The text, or a message of parts if a value is a file."""

    def fill(match: re.Match[str]) -> Any:
        literal, name = match.groups()
        root, *fields = (literal or name).split(".")
        is_item = root == "item" and item is not _NO_ITEM
        if inputs is None and not is_item:
            return match[0]
        if literal:
            return f"{{{literal}}}"
        if is_item:
            return reduce(_field_of, fields, item)
        assert inputs is not None
        if name not in inputs:
            hint = suggestion(name, inputs) or f" Pass it in `inputs`, or write {{{{{name}}}}} to keep the braces."
            raise ConfigError(f"its message needs the input {name!r}.{hint}")
        return inputs[name]

    parts: list[str | File] = []
    text, end = "", 0
    for match in (_PLACEHOLDER if item is _NO_ITEM else _ITEM_OR_PLACEHOLDER).finditer(template):
        text += template[end : match.start()]
        value, end = fill(match), match.end()
        if is_file_part(value):
            parts += [text, file_from(value)]
            text = ""
        else:
            text += str(value)
    text += template[end:]
    return with_parts([part for part in (*parts, text) if part]) if parts else text


def _field_of(item: Any, name: str) -> Any:
    if isinstance(item, Mapping) and name in item:
        return item[name]
    if isinstance(item, Mapping) or name.startswith("_") or not hasattr(item, name):
        raise ConfigError(f"The message needs the field {name!r}, which this item lacks: {item!r:.80}.")
    return getattr(item, name)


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


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # it does not say
        return True
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def check_spelling(keys: Mapping[str, Any], ids: Container[ChatId], *, has_reader: bool = False) -> None:
    """A near miss is an error if the chat would go otherwise without it.

    With `has_reader`, the user's code gets every key, so a near miss counts only if its value fits the right key.
    """
    if hasattr(keys.get("pattern"), "_as_entry"):
        return  # It is checked once the pattern has taken its own keys.
    for key in keys.keys() - _KEYS.known:
        value, meant = keys[key], _KEYS.meant_by(key)
        if key in OPTION_NAMES and value is not None and (not has_reader or isinstance(value, Budget)):
            _refuse_option(key, value)
        if meant is None or _changes_nothing(value, keys.get(meant, _DEFAULTS.get(meant))):
            continue
        if has_reader and not _is_no_context(meant, value, ids):
            continue
        text = f"`{key}` is not a key of a chat. Did you mean {meant!r}?"
        if meant != "silent":
            raise ConfigError(text)
        warnings.warn(text, stacklevel=2)


def _changes_nothing(value: Any, in_force: Any) -> bool:
    if value is None or (in_force is None and isinstance(value, str | list | tuple | dict) and not value):
        return True
    return isinstance(value, str | int | float | list) and type(value) is type(in_force) and value == in_force


def _is_no_context(meant: str, value: Any, ids: Container[ChatId]) -> bool:
    if meant == "prerequisites":
        listed = value if _is_collection(value) else [value]
        return all(isinstance(item, int | str) and item in ids for item in listed)
    if meant == "output_type":
        return isinstance(value, type) or get_origin(value) is not None
    if meant == "clear_history":
        return isinstance(value, bool)
    return meant in ("max_turns", "summary_method", "summary_args", "when", EXCLUDED) and _EXPECTED[meant][1](value)


def _refuse_option(key: str, value: Any) -> None:
    try:
        Options(**{key: value})
    except ConfigError:
        return  # It only shares the option's name.
    raise ConfigError(f"`{key}` has no effect on one chat. Pass it to initiate_chats, whose option it is.")


def _is_collection(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset | range)


_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "message": ("a str, a list, a dict, a callable or None", lambda v: isinstance(v, str | Mapping) or callable(v)),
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
    "for_each": ("a list or a callable", lambda v: callable(v) or _is_collection(v)),
    "prerequisites": ("a list of chat ids", _is_collection),
    EXCLUDED: ("a list", _is_collection),
}
