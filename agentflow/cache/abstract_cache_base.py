"""What a cache of your own provides."""

from __future__ import annotations

from types import TracebackType
from typing import Any, Protocol, Self

__all__ = ["AbstractCache"]


class AbstractCache(Protocol):
    """agentflow calls only `get` and `set`, off the event loop, with keys and values that are both `str`."""

    def get(self, key: str, default: Any | None = None) -> Any | None:
        """The value under this key, or `default`."""

    def set(self, key: str, value: Any) -> None:
        """Keep a value."""

    def close(self) -> None:
        """Release any connection."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, exc_type: type[BaseException] | None, exc_value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
