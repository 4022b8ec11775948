"""AutoGen's per-peer dicts, as live views of whichever memory the calling code may see."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from .._state.context import here, link, memory, transcript
from .._state.history import NOBODY, Home
from .._state.settings import Settings
from .._values.messages import Message
from .._values.usage import Tally


class Transcripts(MutableMapping[Any, list[Message]]):
    """Like a `defaultdict(list)`."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def __getitem__(self, peer: Any) -> list[Message]:
        return transcript(self._home, peer)

    def __setitem__(self, peer: Any, messages: list[Message]) -> None:
        found = link(self._home, peer)
        found.messages, found.listed, found.borrowed = messages, True, 0

    def __delitem__(self, peer: Any) -> None:
        if peer not in self:
            raise KeyError(peer)
        found = link(self._home, peer)
        found.messages, found.listed, found.borrowed = [], False, 0

    def __contains__(self, peer: object) -> bool:
        found = memory().find(self._home, peer) if hasattr(peer, "name") else None
        return found is not None and found.listed

    def __iter__(self) -> Iterator[Any]:
        return iter([peer for peer in memory().peers(self._home) if peer is not NOBODY and peer in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self.copy())

    def get(self, peer: Any, default: Any = None) -> Any:
        return transcript(self._home, peer) if peer in self else default

    def copy(self) -> dict[Any, list[Message]]:
        return dict(self.items())


class LinkField(MutableMapping[Any, Any]):
    """One field of each of an agent's links, such as its count of automatic replies."""

    def __init__(self, home: Home, field: str, empty: Any) -> None:
        self._home, self._field, self._empty = home, field, empty

    def __getitem__(self, peer: Any) -> Any:
        return getattr(link(self._home, peer), self._field)

    def __setitem__(self, peer: Any, value: Any) -> None:
        setattr(link(self._home, peer), self._field, value)

    def __delitem__(self, peer: Any) -> None:
        self[peer] = self._empty

    def __iter__(self) -> Iterator[Any]:
        return iter([None if peer is NOBODY else peer for peer in memory().peers(self._home)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        for peer in self:
            del self[peer]


class ReplyLimits(MutableMapping[Any, int]):
    """An agent's limits by peer. A peer with none of its own has the agent's."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._own = settings, settings.max_auto_replies_to

    def __getitem__(self, peer: Any) -> int:
        return self._own.get(peer, self._settings.max_auto_replies)

    def __setitem__(self, peer: Any, limit: int) -> None:
        self._own[peer] = limit

    def __delitem__(self, peer: Any) -> None:
        del self._own[peer]

    def __contains__(self, peer: object) -> bool:
        return peer in self._own

    def __iter__(self) -> Iterator[Any]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)


def refill(view: MutableMapping[Any, Any], contents: Mapping[Any, Any]) -> None:
    """What assigning to a view means. `contents` may be a view of the same thing."""
    wanted = dict(contents)
    view.clear()
    view.update(wanted)


class Answers(list[str]):
    """The chat's human input so far. An overridden `get_human_input` may add to it."""

    def __init__(self) -> None:
        context = here()
        super().__init__(context.chat.tally.answers if context else ())

    def append(self, answer: str) -> None:
        super().append(answer)
        context = here()
        if context is not None:
            context.tally.add(Tally(answers=[answer]))
