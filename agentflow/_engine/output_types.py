"""`output_type`: a schema to send, and a check of what comes back."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from .._values.errors import ConfigError

STOP_WORD = "TERMINATE"

_WRAPPER = "value"
_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*?)```", re.DOTALL)


@dataclass(frozen=True, slots=True)
class OutputType:
    schema: dict[str, Any]
    """Providers take only objects, so any other type is wrapped in one."""
    _adapter: TypeAdapter[Any]
    _wrapped: bool
    _has_decimals: bool

    def parse(self, text: str) -> Any:
        """Raises a `ValueError` that tells the model what to mend."""
        for candidate in _candidates(text):
            try:
                data = json.loads(
                    candidate, strict=False, parse_float=_without_rounding if self._has_decimals else None
                )
            except (ValueError, RecursionError, ArithmeticError):
                continue
            return self._checked(data)
        if self._is_a_choice and (word := _answer_in(text)):
            with suppress(ValueError):
                return self._checked(word)
        raise ValueError("the answer is not JSON")

    @property
    def _is_a_choice(self) -> bool:
        """Its options need no quotes. Free text does, or any apology would pass for an answer."""
        return self._wrapped and "enum" in self.schema["properties"][_WRAPPER]

    def _checked(self, data: Any) -> Any:
        if self._wrapped and isinstance(data, dict) and data.keys() == {_WRAPPER}:
            data = data[_WRAPPER]
        try:
            return self._adapter.validate_json(json.dumps(data))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc'])) or 'the answer'}: {e['msg']}" for e in error.errors()[:10])
            raise ValueError("; ".join(faults)) from None


def output_type_for(wanted: Any) -> OutputType:
    try:
        hash(wanted)
    except TypeError:
        return _build.__wrapped__(wanted)
    return _build(wanted)


@lru_cache(maxsize=256)
def _build(wanted: Any) -> OutputType:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(wanted)
        schema = adapter.json_schema()
    except (PydanticUserError, TypeError, NameError, SyntaxError):
        raise ConfigError(f"`output_type` must be a type that pydantic can validate, not {wanted!r:.80}.") from None
    has_decimals = "'type': 'decimal'" in repr(adapter.core_schema)
    if schema.get("type") == "object":
        return OutputType(schema, adapter, False, has_decimals)
    definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    wrapper = {"type": "object", "properties": {_WRAPPER: schema}, "required": [_WRAPPER], **definitions}
    return OutputType(wrapper, adapter, True, has_decimals)


def _candidates(text: str) -> Iterator[str]:
    """Models without structured output put thoughts, fences and prose around their JSON."""
    yield text
    yield (text := _answer_in(text))
    if fenced := _FENCED.search(text):
        yield fenced[1]
    # What stands inside other brackets is a fragment, and a list inside a sentence may be a footnote.
    before, brace, _ = text.partition("{")
    if brace and before.count("[") <= before.count("]"):
        yield text[len(before) : text.rfind("}") + 1]
    if (start := text.find("[", 0, len(before))) >= 0 and text[:start].rstrip(" \t")[-1:] in ("", ":", "\n"):
        yield text[start : text.rfind("]") + 1]


def _answer_in(text: str) -> str:
    if "<think>" in text and "</think>" not in text:
        return ""
    return text.rpartition("</think>")[2].strip().removesuffix(STOP_WORD).strip()


def _without_rounding(number: str) -> float | str:
    return float(number) if Decimal(repr(float(number))) == Decimal(number) else number
