"""Reading the values of flags."""

from __future__ import annotations

import math
import re
from argparse import ArgumentTypeError
from datetime import timedelta

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LONGEST_AGE = timedelta(days=36500)


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ArgumentTypeError(f"expected NAME=VALUE, not {text!r:.80}")
    return name, value


def count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise ArgumentTypeError(f"expected a whole number, not {text!r:.80}")
    return int(text)


def positive(text: str) -> int:
    number = count(text)
    if not number:
        raise ArgumentTypeError("expected a number above 0")
    return number


def amount(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ArgumentTypeError(f"expected dollars, such as 2.50, not {text!r:.80}")
    return number


def age(text: str) -> timedelta:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)([smhdw])", text)
    if match is None or (seconds := float(match[1]) * _SECONDS[match[2]]) > _LONGEST_AGE.total_seconds():
        raise ArgumentTypeError(
            f"expected an age of up to 100 years, such as 90s, 15m, 12h, 30d or 2w, not {text!r:.80}"
        )
    return timedelta(seconds=seconds)
