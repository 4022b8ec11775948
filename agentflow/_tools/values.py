"""What a tool's function is given: the values that its hints name, as in AG2.

AutoGen 0.2 left a model as a dict unless it was the whole parameter, and its programs read it as one.
So such a model, or a dataclass, answers to keys as well.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, RootModel


def for_either_style(given: Any, valid: Any) -> Any:
    """`valid` is what pydantic made of the JSON value `given`."""
    if isinstance(given, dict) and type(valid) is dict:
        return _entries(given, valid)
    if isinstance(given, list) and type(valid) in (list, tuple) and len(valid) == len(given):
        return type(valid)(map(for_either_style, given, valid))
    if isinstance(given, dict) and (isinstance(valid, BaseModel) or dataclasses.is_dataclass(valid)):
        return _with_keys(given, valid)
    return given if type(given) is int and type(valid) is float and given == valid else valid


def _entries(given: dict[str, Any], valid: dict[Any, Any]) -> dict[Any, Any]:
    """The keys of a `dict[int, ...]` have changed, and those of a `TypedDict` may have moved."""
    return {
        key: for_either_style(given.get(str(key.value if isinstance(key, Enum) else key)), value)
        for key, value in valid.items()
    }


def _with_keys(given: dict[str, Any], record: Any) -> Any:
    keyed = _keyed_class(record.__class__)
    if keyed is None:
        return record
    record = copy.copy(record)  # A validator may have returned an object that the program shares.
    object.__setattr__(record, "__class__", keyed)
    if isinstance(record, RootModel):
        object.__setattr__(record, "root", for_either_style(given, record.root))
        return record
    for key, name in _names_by_key(record).items():
        part = given.get(key)
        if isinstance(part, dict | list):
            object.__setattr__(record, name, for_either_style(part, getattr(record, name)))
    return record


@lru_cache(maxsize=1024)
def _keyed_class(cls: type) -> type | None:
    """None where a subclass would mean something: an ORM maps each class, and a hook may register it."""
    hooks = ("__init_subclass__", "__pydantic_init_subclass__")
    is_watched = any(
        hook in vars(base)
        for base in cls.__mro__
        if base.__module__.partition(".")[0] not in ("builtins", "typing", "pydantic")
        for hook in hooks
    )
    if is_watched or type(cls) not in (type, type(BaseModel)) or hasattr(cls, "__getitem__"):
        return None
    fields = cls.model_fields if issubclass(cls, BaseModel) else getattr(cls, "__dataclass_fields__", ())
    methods = _ROOT_METHODS if issubclass(cls, RootModel) else _DICT_METHODS
    members: dict[str, Any] = {name: f for name, f in methods.items() if not (name in fields or hasattr(cls, name))}
    members |= {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__", "__hash__")}
    members |= {"__slots__": (), "__reduce_ex__": lambda self, _: (copy.copy, (_plain(self),))}
    if cls.__eq__ is not object.__eq__:  # type: ignore[comparison-overlap]
        members["__eq__"] = lambda self, other: _plain(self) == (_plain(other) if type(other) is type(self) else other)
    with suppress(TypeError):
        return type(cls)(cls.__name__, (cls,), members)
    return None


def _plain(record: Any) -> Any:
    """An equal object of the program's own class."""
    cls = type(record).__base__
    assert cls is not None
    if isinstance(record, BaseModel):
        plain = copy.copy(record)
        object.__setattr__(plain, "__class__", cls)
        return plain
    plain = object.__new__(cls)
    for name in {*_names_by_key(record), *getattr(record, "__dict__", ())}:
        object.__setattr__(plain, name, getattr(record, name))
    return plain


def _names_by_key(record: Any) -> dict[str, str]:
    if isinstance(record, BaseModel):
        return {field.alias or name: name for name, field in type(record).model_fields.items()}
    return {field.name: field.name for field in dataclasses.fields(record) if hasattr(record, field.name)}


def _as_dict(record: Any) -> dict[str, Any]:
    fields = {key: getattr(record, name) for key, name in _names_by_key(record).items()}
    return fields | (getattr(record, "model_extra", None) or {})


def _has(record: Any, key: str) -> bool:
    """A field that was left out and defaults to None is absent, so `get("note", "")` gives its own default."""
    name = _names_by_key(record).get(key, key)
    return _as_dict(record).get(key) is not None or name in getattr(record, "model_fields_set", ())


_DICT_METHODS: dict[str, Callable[..., Any]] = {
    "__getitem__": lambda self, key: _as_dict(self)[key],
    "__setitem__": lambda self, key, value: setattr(self, _names_by_key(self).get(key) or key, value),
    "__contains__": _has,
    "__iter__": lambda self: iter(_as_dict(self)),
    "get": lambda self, key, default=None: self[key] if _has(self, key) else default,
    "keys": lambda self: _as_dict(self).keys(),
    "values": lambda self: _as_dict(self).values(),
    "items": lambda self: _as_dict(self).items(),
}


def _of_the_root(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.root, name)(*args)


_ROOT_METHODS = {name: _of_the_root(name) for name in _DICT_METHODS}
_ROOT_METHODS["get"] = lambda self, key, default=None: self.root.get(key, default)
