"""`output_type`: a schema to send, and a check of what comes back."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from .._values.errors import ConfigError

_WRAPPER = "value"
_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*?)```", re.DOTALL)


@dataclass(frozen=True, slots=True)
class OutputType:
    schema: dict[str, Any]
    """Providers take only objects, so any other type is wrapped in one."""
    _adapter: TypeAdapter[Any]
    _wrapped: bool

    def parse(self, text: str) -> Any:
        """Raises a `ValueError` that tells the model what to mend."""
        data = _json_in(text)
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
    if schema.get("type") == "object":
        return OutputType(schema, adapter, False)
    definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    wrapper = {"type": "object", "properties": {_WRAPPER: schema}, "required": [_WRAPPER], **definitions}
    return OutputType(wrapper, adapter, True)


def _json_in(text: str) -> Any:
    """Models without structured output put fences and prose around their JSON."""
    fenced = _FENCED.search(text)
    candidates = [text, fenced[1] if fenced else "", *(text[text.find(a) : text.rfind(b) + 1] for a, b in ("{}", "[]"))]
    for candidate in candidates:
        try:
            return json.loads(candidate, strict=False)
        except (ValueError, RecursionError):
            continue
    raise ValueError("the answer is not JSON")
