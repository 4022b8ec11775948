"""Estimates of a server's rate limits: from its headers, and from when it refuses calls."""

from __future__ import annotations

import re
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

Unit = Literal["requests", "tokens"]
Headers = Mapping[bytes, bytes]
"""By lower-case name."""

MINUTE = 60.0
"""Vendors state their limits by the minute. One by the day is left to its 429."""
MARGIN = 0.98
JITTER_SECONDS = 0.02
LEAST_TRUST = 1 / 512

_PATTERNS: tuple[tuple[Unit, bytes], ...] = (
    ("requests", b"x-ratelimit-%s-requests"),
    ("tokens", b"x-ratelimit-%s-tokens"),
    ("requests", b"anthropic-ratelimit-requests-%s"),
    ("tokens", b"anthropic-ratelimit-input-tokens-%s"),
)
_NAMES = [(unit, name % b"remaining", name % b"limit", name % b"reset") for unit, name in _PATTERNS]
_DURATION_PART = re.compile(r"(\d++(?:\.\d++)?)(ms|h|m|s|$)")
_SECONDS = {"h": 3600, "m": 60, "s": 1, "": 1, "ms": 0.001}


@dataclass(frozen=True, slots=True)
class Report:
    limit: int
    remaining: int
    reset: float | None
    """Seconds until all that was used is back."""


def reports_in(headers: Headers) -> Iterator[tuple[Unit, Report]]:
    for unit, remaining, limit, reset in _NAMES:
        if remaining in headers:
            left, most = _count(headers[remaining]), _count(headers.get(limit, b""))
            if most and left is not None:  # Azure sends -1 or 0 for a limit that it does not know
                yield unit, Report(most, min(left, most), _seconds(headers.get(reset, b"")[:64].decode("latin-1")))


def _count(value: bytes) -> int | None:
    return int(value) if value.isdigit() and len(value) < 16 else None


def _seconds(reset: str) -> float | None:
    """OpenAI gives a duration, such as "6m0s", and Anthropic a moment."""
    parts = _DURATION_PART.findall(reset)
    if "".join(map("".join, parts)) == reset:
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    else:
        try:
            seconds = datetime.fromisoformat(reset).timestamp() - time.time()
        except (ValueError, OverflowError, OSError):
            return None
    return seconds if seconds > 0 else None


class Quota:
    """Our own count of one of the server's limits. It refills like a token bucket, and each report corrects it."""

    def __init__(self) -> None:
        self._capacity = self._level = self._counted_at = 0.0
        self._bunch = -1
        self._rate = 0.0
        self._slowest_rate: float | None = None
        self._trust = 1.0
        self._spent = 0.0
        self._resets: dict[int, tuple[float, float]] = {}
        """For each bunch of calls, a moment, and how much of all that we spent the server has forgotten by then."""

    def learn(self, report: Report, cost: float, sent_at: float, bunch: int, spent_since: float) -> None:
        """Take in the report on a call of this `cost`. The server may have yet to count `spent_since`.

        The calls of one `bunch` arrive in any order, so each counts the others as spent. The first to arrive is right.
        """
        # A server may allow less at once than its limit for a minute, so the capacity is the most it has shown.
        capacity = min(report.limit, max(self._capacity, report.remaining + cost))
        if capacity != self._capacity:
            self._capacity, self._slowest_rate = capacity, None
        if report.reset is not None and capacity > report.remaining:
            # A bucket always shows the same rate. A window, which gives nothing back early, shows a low one at first.
            rate = (capacity - report.remaining) / report.reset
            self._slowest_rate = min(rate, self._slowest_rate or rate)
        self._rate = self._slowest_rate or report.limit / MINUTE
        if capacity > report.limit / 2:  # it counts by the minute, and its reset may be rounded up to a second
            self._rate = max(self._rate, report.limit / MINUTE)
        level = report.remaining - spent_since
        if bunch > self._bunch:
            self._bunch, self._level, self._counted_at = bunch, level, sent_at
        elif bunch == self._bunch:
            self._level = max(self._level, level + self._trust * self._rate * max(0, self._counted_at - sent_at))

    def expect_reset(self, report: Report, sent_at: float, bunch: int, since_bunch: float, since_call: float) -> None:
        """By then, only what arrived after the call that brought this report still counts."""
        moment = sent_at + min(report.reset or MINUTE, MINUTE) + JITTER_SECONDS
        used = self._capacity - report.remaining
        forgotten = self._spent - max(since_call, since_bunch - used)
        known_moment, known_forgotten = self._resets.get(bunch, (moment, forgotten))
        self._resets[bunch] = max(moment, known_moment), max(forgotten, known_forgotten)

    def distrust(self) -> None:
        """The server had less left than we counted, so it refills more slowly, or others use it too."""
        self._trust = max(LEAST_TRUST, self._trust / 8)

    def spend(self, cost: float) -> None:
        self._level -= cost
        self._spent += cost

    def seconds_until(self, cost: float, now: float) -> float:
        """0 if there is room now. A call above the whole capacity goes when that is free."""
        rate = MARGIN * self._trust * self._rate
        self._level = min(self._capacity, self._level + rate * (now - self._counted_at))
        self._counted_at = now
        for bunch in [bunch for bunch, (moment, _) in self._resets.items() if moment <= now]:
            _, forgotten = self._resets.pop(bunch)
            self._level = max(self._level, self._capacity - max(0, self._spent - forgotten))
        # Calls overtake each other on the way, so a report may not count all that went before it.
        spare = (1 - MARGIN) * self._capacity
        missing = min(cost + spare, self._capacity) - self._level
        if missing < 1e-9:  # a wait for a rounding error would not move the clock
            return 0
        return min(missing / rate, MINUTE, *(moment - now for moment, _ in self._resets.values()))


FIRST_RATE = 10.0
LOWEST_RATE, HIGHEST_RATE = 0.1, 1e5
FEW = 3
SOUND_BURSTS = 1.5
STEP_DOWN = 0.9
PROBING = 3e-5
"""The rate regains its margin after about 35 calls without a refusal, and a low one has doubled after about 215."""
HOLD_IN_PAUSES = 30
"""So that pauses take a thirtieth of the time."""
SHORTEST_HOLD, LONGEST_HOLD = 3.0, 60.0
SHORTEST_ROUND = 0.5
"""A shorter one is a rough measure, since its calls were hardly answered before it ended."""
SHORTEST_STRETCH = 0.2
"""Calls that a late timer sent together are no measure of the rate."""
REMEMBERED_CALLS = 4096


class LearnedRate:
    """The rate that a server accepts, worked out from when it refuses.

    A round runs from one refusal to the next. A token bucket goes from empty to empty in it, so what it accepted
    meanwhile is its rate, unless it filled up during the pause. A server that counts in windows never gives a pause
    back. Where a refusal may have cost time in one of these ways, the rate is held for a while before it is raised.
    """

    def __init__(self, burst: int, refused_at: float, pause: float) -> None:
        """Begins at a first refusal, before which the server took `burst` calls within a second or so."""
        self._burst = burst or int(FIRST_RATE)
        self.per_second = max(FIRST_RATE, self._one_burst_in(pause))
        self._sent: deque[float] = deque(maxlen=REMEMBERED_CALLS)
        self._round_began = refused_at
        self._at_round_start = self._before_slowing = self.per_second
        self._measured = 0.0
        """What the server took each second of the last round that was measured, if any was."""
        self._held_until = 0.0
        self._probes = 0
        self._has_stepped_down = False

    def is_held(self, now: float) -> bool:
        return now < self._held_until

    def sent(self, now: float) -> None:
        self._sent.append(now)
        if not self._measured:  # one refusal may be chance, so the rate grows fast until there is another
            self.per_second += 1
        elif not self.is_held(now):
            self._probes += 1
            growth = min(0.01, PROBING * self._probes)
            self.per_second = min(HIGHEST_RATE, self.per_second + min(1, self.per_second * growth))

    def refused(self, accepted: int, sent_at: float, pause: float, *, pause_is_named: bool) -> None:
        """Ends a round, in which the server took `accepted` calls before the one that went at `sent_at`."""
        if accepted:
            self._adjust(accepted, sent_at, pause)
            self._round_began = sent_at
        elif pause_is_named:  # nothing got through, so there is nothing to measure
            self.per_second = max(min(self.per_second, FIRST_RATE), self.per_second / 2)
        else:  # our own pause was too short, which says only that the server's window is longer
            ceiling = max(FIRST_RATE, self._measured, self._one_burst_in(sent_at - self._round_began))
            self.per_second = min(self.per_second, ceiling)
        self._sent.clear()
        self._at_round_start, self._probes = self.per_second, 0

    def _adjust(self, accepted: int, end: float, pause: float) -> None:
        rate, was_holding, self._held_until = self.per_second, self.is_held(end), 0.0
        took_a_burst = accepted >= STEP_DOWN * self._burst
        # A round that straddles two windows measures too much, and then a window explains the next refusal.
        fits_a_window = took_a_burst and accepted <= 2 * self._burst and rate > self._one_burst_in(pause)
        if was_holding and accepted > self._burst * SOUND_BURSTS and self._measured <= rate <= self._burst:
            # The rate was right for several windows, and then calls arrived in a bunch.
            self.per_second, self._held_until = MARGIN * rate, end + _hold_after(pause)
            return
        has_stepped_down, self._has_stepped_down = self._has_stepped_down, was_holding
        if rate < self._measured and (has_stepped_down or not fits_a_window):
            # Refused though we had slowed enough, so the rate may not be the cause. If it is, the next round says so.
            self.per_second = min(HIGHEST_RATE, 2 * self._before_slowing, 4 * self._measured)
            return
        seconds = max(end - self._round_began, 1e-3)
        self._measured = max(LOWEST_RATE, min(rate, accepted / seconds))
        if seconds < SHORTEST_ROUND:
            likely = rate / 2
        elif accepted < FEW and not took_a_burst:  # the server may have had room for nearly one more
            likely = max(rate / 8, min(STEP_DOWN * rate, MARGIN * (accepted + 1) / seconds))
        elif has_stepped_down or not took_a_burst:  # holding did not help, or none of the pause was lost
            likely = rate / 8
        else:
            likely = self._step_down(pause) if was_holding else self._before_overshooting(end, pause)
            self._held_until = end + _hold_after(pause)
        self._before_slowing, self.per_second = rate, max(likely, MARGIN * self._measured)

    def _one_burst_in(self, window: float) -> float:
        """A window is no shorter than a second, nor than a pause that the server asks for."""
        return MARGIN * self._burst / max(1, window)

    def _step_down(self, pause: float) -> float:
        lower = STEP_DOWN * self.per_second
        return lower if self._measured > self._burst else min(lower, self._one_burst_in(pause))

    def _before_overshooting(self, end: float, pause: float) -> float:
        """The limit that a rising rate passed, some while before the refusal."""
        burst, times = self._burst, [moment for moment in self._sent if moment <= end]
        # What a bucket took beyond its burst, in any stretch up to the refusal, it must have made room for.
        beyond = enumerate(reversed(times[: -burst - 1]), 1)
        of_bucket = max((calls / max(end - start, SHORTEST_STRETCH) for calls, start in beyond), default=0)
        # A window may take a whole burst more after the rate has passed its limit.
        of_window = self._at_round_start
        if len(times) > 2 * burst:
            of_window = self._one_burst_in(times[-burst - 1] - times[-2 * burst - 1])
        of_window = min(of_window, self._one_burst_in(pause), STEP_DOWN * self.per_second)
        return max(MARGIN * min(of_bucket, self.per_second), of_window)


def _hold_after(pause: float) -> float:
    return pause + min(max(HOLD_IN_PAUSES * pause, SHORTEST_HOLD), LONGEST_HOLD)
