"""Texts that can also be read as the list or the dict that AutoGen and AG2 give in their place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


class _Part(str):
    """A piece of the text that also answers as the dict of the whole text's one part."""

    fields: dict[str, str]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dict  # Programs ask `isinstance(part, dict)` before they read it.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return str, (str(self),)

    def __getitem__(self, key: Any) -> Any:
        return self.fields[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        return key in self.fields or super().__contains__(key)

    def __getattr__(self, name: str) -> Any:
        if name not in ("get", "keys", "values", "items"):
            raise AttributeError(f"A part of a reply has no {name!r}.")
        return getattr(self.fields, name)


class TextOrMessage(str):
    """A model's summary. With providers other than OpenAI, AutoGen's is a message, so programs read its "content"."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return str(self) if index == "content" else super().__getitem__(index)

    def get(self, key: str, default: Any = None) -> Any:
        return str(self) if key == "content" else default


class TextOrParts(str):
    """A reply of the Responses API. `content[0]`, `content[-1]` and a loop over it give its one part."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        piece = super().__getitem__(index)
        return self._part(piece) if index in (0, -1) else piece

    def __iter__(self) -> Iterator[Any]:
        if self:
            yield self._part(self)

    def _part(self, piece: str) -> _Part:
        part = _Part(piece)
        part.fields = {"type": "text", "role": "assistant", "text": str(self)}
        return part
