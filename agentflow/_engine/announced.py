"""Which of a chat's messages an earlier attempt announced, so that a replay does not announce them again."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import accumulate, chain


class Announced:
    """`logged` has each message's digest and depth, and `replaced` has positions in it. Lanes go by their paths."""

    def __init__(self, logged: Iterable[tuple[str, int]], replaced: Iterable[int]) -> None:
        self._replaced = set(replaced)
        self._unmatched: dict[str, deque[int]] = {}
        self._opening: str | None = None
        for position, (message, depth) in enumerate(logged):
            if position not in self._replaced:
                self._unmatched.setdefault(message, deque()).append(position)
                if not depth and self._opening is None:
                    self._opening = message
        self._changed: set[str] = set()
        self._above_changed: set[str] = set()

    def take(self, message: str, lane: str, *, only_as_opening: bool) -> bool:
        """Whether it was announced. What follows a change was not, even in the words of a message that it replaces."""
        positions = self._unmatched.get(message)
        if not positions or lane in self._above_changed or not self._changed.isdisjoint(_down_to(lane)):
            return False
        if only_as_opening and message != self._opening:
            return False
        positions.popleft()
        return True

    def change_in(self, lane: str) -> None:
        """A lane beside it may still be replaying, so it is too soon to say which messages are replaced."""
        self._changed.add(lane)
        self._above_changed.update(_down_to(lane))

    def replace_the_rest(self) -> list[int] | None:
        """Returns all that reruns have replaced, if that has grown."""
        outdated = list(chain.from_iterable(self._unmatched.values()))
        self._unmatched.clear()
        self._replaced.update(outdated)
        return sorted(self._replaced) if outdated else None


def _down_to(lane: str) -> Iterable[str]:
    return accumulate(lane.split("/"), "{}/{}".format)
