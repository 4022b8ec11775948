import json
import types
import typing
from collections import abc
from dataclasses import dataclass, field
from functools import cache

import typing_extensions
from pydantic import TypeAdapter

# Of the 100 tokens in, 30 were read from a cache. Of the 10 out, 4 were reasoning.
PROMPT, CACHED, COMPLETION, REASONING = 100, 30, 10, 4


class Broken(Exception):
    """A request breaks one of the provider's rules."""


def require(condition, rule):
    if not condition:
        raise Broken(rule)


@dataclass
class Said:
    text: str = ""
    calls: list = field(default_factory=list)
    """Pairs of a name and its arguments."""
    finish: str = "stop"
    """Or `length`, or `refusal`."""


@dataclass
class Raw:
    """A response as it goes on the wire. A body that is not bytes, text or JSON is an iterator of bytes."""

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    kind: str = "application/json"


@dataclass
class Seen:
    """A request, in the same terms for every API."""

    body: dict
    text: str
    """All that the model would read."""
    results: list
    """The tools' results, if they are the last thing said."""
    tools: list
    schema: dict | None
    path: str = ""
    headers: dict = field(default_factory=dict)


def pieces(text, size=3):
    return [text[start : start + size] for start in range(0, len(text), size)]


def as_events(events, *, named=False, done=False):
    lines = [(f"event: {e['type']}\n" if named else "") + f"data: {json.dumps(e, ensure_ascii=False)}" for e in events]
    return "".join(f"{line}\n\n" for line in lines + ["data: [DONE]"] * done).encode()


def require_closed(schema):
    if isinstance(schema, dict):
        if schema.get("type") == "object":
            require(schema.get("additionalProperties") is False, "a strict schema allows no further properties")
            require(set(schema["required"]) == set(schema["properties"]), "a strict schema requires every property")
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        require_closed(part)


adapter = cache(TypeAdapter)
_hints = cache(lambda kind: typing_extensions.get_type_hints(kind, include_extras=True))
_WRAPPERS = (typing.Annotated, typing.Required, typing.NotRequired)


def conforms(value, kind):
    """Whether JSON fits an SDK's request type. pydantic would skip its `Iterable`s and allow unknown keys."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _WRAPPERS:
        return conforms(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(conforms(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (list, abc.Iterable, abc.Sequence) or getattr(origin, "__name__", "") == "SequenceNotStr":
        return isinstance(value, list) and all(conforms(item, arguments[0]) for item in value)
    if origin in (dict, abc.Mapping):
        return isinstance(value, dict) and all(conforms(item, arguments[1]) for item in value.values())
    if typing_extensions.is_typeddict(kind):
        hints = _hints(kind)
        required = {name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required}
        fits = isinstance(value, dict) and required <= value.keys() <= hints.keys()
        return fits and all(conforms(item, hints[name]) for name, item in value.items())
    if hasattr(kind, "__value__"):
        return conforms(value, kind.__value__)
    return isinstance(value, int | float if kind is float else origin or kind)
