"""Answer from a cache, or else pay once and remember. A cache that fails costs money, never a reply."""

from __future__ import annotations

import functools
import hashlib
import json
import warnings
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import Any, cast

import anyio
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from .._concurrency import bridge
from .._concurrency.single_flight import single_flight
from .._values.calls import ModelReply
from .._values.errors import ConfigError
from .._values.secrets import scrub

FORMAT = 1
WRITE_SECONDS = 10.0


async def through_cache(
    cache: Any,
    identity: Any,
    scope: str | None,
    compute: Callable[[], Awaitable[ModelReply]],
    *,
    keep: Callable[[ModelReply], bool] = lambda reply: True,
) -> ModelReply:
    """`cache` is any object with `get(key)` and `set(key, text)`. `identity` is all that decides the reply.

    A reply that `keep` refuses goes to its own caller alone.
    """
    if not (callable(getattr(cache, "get", None)) and callable(getattr(cache, "set", None))):
        raise ConfigError(f"`cache` must have get and set methods, as Cache.disk() has; got {type(cache).__name__}.")
    try:
        key = key_of(identity, scope)
    except (TypeError, ValueError) as error:
        _warn("This request cannot be cached", error)
        return await compute()

    mine: ModelReply | None = None

    async def find_or_pay() -> Any:
        nonlocal mine
        entry = await _read(cache, key)
        mine = decode(entry)
        if mine is None:
            mine = await compute()
            entry = await _write(cache, key, mine) if keep(mine) else None
        return entry

    place = getattr(cache, "_place", None) or id(cache)
    entry = await single_flight(("cache", place, key), find_or_pay)
    if mine is None and (mine := decode(entry)) is None:
        await find_or_pay()
    return cast(ModelReply, mine)


async def _read(cache: Any, key: str) -> Any:
    try:
        return await bridge.call_errand(cache.get, key)
    except Exception as error:
        _warn("The cache could not be read, so the model is asked", error)
        return None


async def _write(cache: Any, key: str, reply: ModelReply) -> str | None:
    entry = None
    try:
        entry = encode(reply)
        # The reply is paid for, so a cancellation waits for it to be kept.
        with anyio.fail_after(WRITE_SECONDS, shield=True):
            await bridge.call_errand(cache.set, key, entry)
    except Exception as error:
        _warn("A reply could not be cached, so it will be paid for again next time", error)
    return entry


def key_of(identity: Any, scope: str | None) -> str:
    """Raises `TypeError` or `ValueError` if the request holds something that has no stable form."""
    text = json.dumps([scope, identity], sort_keys=True, separators=(",", ":"), default=_stable_form)
    return hashlib.sha256(text.encode()).hexdigest()


def _stable_form(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return to_jsonable_python(value, bytes_mode="base64")


def encode(reply: ModelReply) -> str:
    fields = asdict(replace(reply, raw=None))
    del fields["raw"]
    return json.dumps({"format": FORMAT, "reply": fields})


def decode(entry: Any) -> ModelReply | None:
    """A fresh reply, marked as cached, or None if this is not an entry that we can read."""
    try:
        stored = json.loads(entry)
        if stored["format"] != FORMAT:
            return None
        reply = _reply_adapter().validate_python(stored["reply"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return replace(reply, usage=replace(reply.usage, cached=True), raw=None)


@functools.cache
def _reply_adapter() -> TypeAdapter[ModelReply]:
    return TypeAdapter(ModelReply)


def _warn(what: str, error: Exception) -> None:
    warnings.warn(f"{what} ({type(error).__name__}: {scrub(str(error))}).", RuntimeWarning, stacklevel=3)
