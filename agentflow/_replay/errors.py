"""Errors in a stored run: their stored form, and what a replay does with an effect that raised one.

If the error failed the chat, a resumed run tries the effect again. If the chat caught it and went on, the resumed run
must go the same way, so it gets the same exception. Nothing that a store names is imported, and no code of the user's
classes is run to build one.
"""

from __future__ import annotations

import asyncio
import builtins
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import anyio
from pydantic_core import PydanticCustomError, ValidationError

from .._values import errors
from .._values.errors import AgentflowError, ChatTimeout, ToolInDoubt
from .._values.messages import copied, is_data
from .._values.records import Effect
from .._values.results import ChatId
from .._values.secrets import names_a_credential, scrub, scrub_error

RAISED = "raised"
"""The key in a done effect's `inner` that makes it a failure."""
OVER_BUDGET = "over_budget"
"""The key in a started effect's `inner` that says what cut it off."""
_MAY_BE_IN_DOUBT = ("tool", "code", "step")
_CANCELLATION_SLACK = 5.0
_STAND_IN = "_agentflow_stand_in"
_LONGEST_DETAIL = 10_000
_OS_FIELDS = ("errno", "strerror", "filename", "filename2")


def described(error: BaseException) -> str:
    return scrub(f"{type(error).__name__}: {error}")


def note_chat(error: BaseException, chat_id: ChatId, sender: str, recipient: str) -> None:
    """A description leaves notes out, so a rebuilt error needs this one again."""
    scrub_error(error)  # The host program may log it, or hand it to a client.
    error.add_note(f"In chat {chat_id!r} ({sender} to {recipient}).")


def error_from(description: str) -> Exception:
    """A description names no module, so only our own classes and Python's are rebuilt."""
    name, _, text = description.partition(": ")
    module = errors if name in vars(errors) else builtins
    if name not in vars(module) or name.startswith("Stop"):  # raising one of those would end an iterator
        return AgentflowError(description)
    return rebuilt(module.__name__, name, text)


def recorded(error: BaseException) -> dict[str, Any]:
    """JSON for `replayed`. It keeps the error's text, and those arguments and attributes that are plain data."""
    own = vars(error) if isinstance(error, AgentflowError) else {}
    kind, *bases = ([base.__module__, base.__qualname__] for base in type(error).__mro__ if issubclass(base, Exception))
    details: dict[str, Any] = {name: value for name, value in own.items() if isinstance(value, int | None)}
    details |= {name: scrub(value) for name, value in own.items() if isinstance(value, str)}
    if not isinstance(error, AgentflowError):
        details = _storable(vars(error))
    record: dict[str, Any] = {"class": kind, "bases": bases, "text": scrub(str(error)), "details": details}
    fields: dict[str, Any] = {"args": list(error.args)}
    if isinstance(error, OSError):
        fields |= {name: value for name in _OS_FIELDS if (value := getattr(error, name)) is not None}
    record["fields"] = _storable(fields)
    if isinstance(error, ValidationError):
        lines = [[line["type"], scrub(line["msg"]), list(line["loc"])] for line in error.errors()]
        record["invalid"] = [error.title, lines]
    return record


def _storable(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that may hold a key."""
    public = (name for name in attributes if not name.startswith("_") and not names_a_credential(name))
    kept = {}
    for name in public:
        value = attributes[name]
        text = json.dumps(value, ensure_ascii=False) if is_data(value) else None
        if text is not None and len(text) <= _LONGEST_DETAIL and scrub(text) == text:
            kept[name] = copied(value)
    return kept


def replayed(record: Mapping[str, Any]) -> Exception:
    if "invalid" in record:
        with suppress(TypeError):  # if this pydantic allows no subclass
            return _validation_error(record["text"], *record["invalid"])
    error = _with_details(record)
    with suppress(Exception):  # Its class may no longer be an `OSError`.
        for name, value in record.get("fields", {}).items():
            vars(BaseException if name == "args" else OSError)[name].__set__(error, copied(value))
        if str(error) == record["text"]:
            return error
    return _with_details(record)


def _with_details(record: Mapping[str, Any]) -> Exception:
    error = rebuilt(record["class"][0], record["class"][1], record["text"], record.get("bases", ()))
    vars(error).update(copied(record["details"]))
    return error


def _validation_error(text: str, title: str, lines: list[Any]) -> Exception:
    kind: Any = type("ValidationError", (ValidationError,), _saying(text, ValidationError.__module__))
    errors = [{"type": PydanticCustomError(name, says), "loc": tuple(at), "input": None} for name, says, at in lines]
    error: Exception = kind.from_exception_data(title, errors)
    return error


def rebuilt(module: str, name: str, text: str, bases: Iterable[Sequence[str]] = ()) -> Exception:
    """An error that says `text`, and is of that class or, if the program has not loaded it, of the `bases` it has."""
    kinds = _loaded(module, name)
    with suppress(Exception):
        if len(kinds) == 1 and str(error := _made(kinds[0], text)) == text:
            return error
    # Its text comes from parts that were not recorded, or no one class fits, so a subclass of the same name says it.
    kinds = kinds or [kind for base in bases for kind in _loaded(*base)]
    choices = [tuple(kinds), *((base,) for base in kinds[0].__mro__)] if kinds else []
    for parents in choices:
        with suppress(TypeError):  # some classes allow no subclass
            return _blank(type(name.rpartition(".")[2], parents, _saying(text, module)), text)
    return AgentflowError(f"{name}: {text}")


def _saying(text: str, module: str) -> dict[str, Any]:
    return {_STAND_IN: True, "__module__": module, "__str__": lambda _: text, "__getattr__": object.__getattribute__}


def _loaded(module: str, name: str) -> list[type[Exception]]:
    """A function makes its class anew in each call, and a script is `__main__` only when Python runs it itself."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if isinstance(kind, type) and issubclass(kind, Exception):
        return [] if issubclass(kind, BaseExceptionGroup) else [kind]
    namesakes = [kind for kind in _error_classes() if kind.__qualname__ == name and _STAND_IN not in vars(kind)]
    return [kind for kind in namesakes if kind.__module__ == module or "__main__" in (kind.__module__, module)]


def _error_classes() -> list[type[Exception]]:
    kinds: list[type[Exception]] = [Exception]
    for kind in kinds:
        kinds += [heir for heir in type.__subclasses__(kind) if not issubclass(heir, BaseExceptionGroup)]
    return list(dict.fromkeys(kinds))


def _made(kind: type[Exception], text: str) -> Exception:
    """Our own constructors give an error its attributes."""
    return kind(text) if kind.__module__ in (errors.__name__, builtins.__name__) else _blank(kind, text)


def _blank(kind: Any, text: str) -> Exception:
    error: Exception = next(base for base in kind.__mro__ if base.__module__ == "builtins").__new__(kind)
    error.args = (text,)
    return error


@dataclass(slots=True)
class _Failure:
    error: BaseException
    as_retry: Effect
    as_caught: Effect | None
    """None once it is recorded so."""
    moment: int = 0


class Failures:
    """Those of one entry's chats in this attempt. Each method returns the records to write."""

    def __init__(self) -> None:
        self._failures: list[_Failure] = []
        self._has_tried_anything = False

    def add(self, error: BaseException, as_retry: Effect, as_caught: Effect | None, moment: int = 0) -> None:
        self._failures.append(_Failure(error, as_retry, as_caught, moment))

    def going_on(self, lane: str, lane_made_at: int) -> list[Effect]:
        """A new effect starts. That says nothing of a failure in a branch that was running beside its lane."""
        self._has_tried_anything = True
        if not self._failures:
            return []
        return self._mark_caught(
            [f for f in self._failures if lane_made_at > f.moment or f"{f.as_retry.lane}/".startswith(f"{lane}/")]
        )

    def chat_done(self) -> list[Effect]:
        return self._mark_caught(self._failures)

    def chat_failed(self, error: BaseException) -> list[Effect]:
        """Whatever may be the cause is tried again, or the chat could never get further."""
        causes = causes_of(error)
        return [f.as_retry for f in self._failures if id(f.error) in causes or not self._has_tried_anything]

    def _mark_caught(self, failures: list[_Failure]) -> list[Effect]:
        records = [failure.as_caught for failure in failures if failure.as_caught is not None]
        for failure in failures:
            failure.as_caught = None
        return records


def causes_of(error: BaseException) -> set[int]:
    found: set[int] = set()
    ahead: list[BaseException | None] = [error]
    while ahead:
        if (cause := ahead.pop()) is not None and id(cause) not in found:
            found.add(id(cause))
            ahead += [cause.__cause__, cause.__context__, *getattr(cause, "exceptions", ())]
    return found


def as_retry(effect: Effect, *, may_have_acted: bool) -> Effect:
    """Its record if its chat fails. Work that may have been done, as if it was cancelled, is in doubt instead."""
    is_in_doubt = may_have_acted and effect.kind in _MAY_BE_IN_DOUBT
    return replace(effect, state="started" if is_in_doubt else "retry", inner=None)


def as_caught(effect: Effect, error: BaseException, inner: dict[str, Any] | None, seconds: float) -> Effect:
    raised = {"seconds": seconds} if isinstance(error, asyncio.CancelledError) else recorded(error)
    return replace(effect, state="done", inner={**(inner or {}), RAISED: raised})


async def raise_again(effect: Effect, failures: Failures) -> NoReturn:
    assert effect.inner is not None
    raised = effect.inner[RAISED]
    if "class" in raised:
        error = replayed(raised)
    else:
        # It was cancelled, as by a callback's own timeout, which is to strike again.
        await anyio.sleep(raised["seconds"] + _CANCELLATION_SLACK)
        error = ChatTimeout(f"The {effect.kind} call {effect.name!r} was cancelled in an earlier attempt.")
    failures.add(error, as_retry(effect, may_have_acted="class" not in raised), None)
    raise error


def in_doubt(effect: Effect) -> ToolInDoubt:
    fate = "was cut off, and may or may not have done its work."
    if OVER_BUDGET in (effect.inner or ()):
        fate = (
            "was stopped part of the way when the budget ran out. A retry runs it from its start: its recorded model "
            "calls and steps are replayed, and whatever else it did is done again."
        )
    return ToolInDoubt(
        f"In chat {effect.chat_id!r}, the {effect.kind} call {effect.name!r} {fate} "
        f"Its call id is {effect.key}: give its result or allow a retry with Store.resolve_tool "
        "or `agentflow resume`. A tool that is safe to repeat can be registered with idempotent=True.",
        call_id=effect.key,
        tool=effect.name,
        arguments=effect.arguments or "",
    )
