"""Coloured terminal text, at AutoGen's import path."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable

__all__ = ["colored"]

_HUES = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "light_grey")
_COLORS = {
    **{f"light_{hue}": 90 + index for index, hue in enumerate(_HUES)},
    **{hue: 30 + index for index, hue in enumerate(_HUES)},
    "grey": 30,
    "dark_grey": 90,
    "white": 97,
}
_ATTRIBUTES = {"bold": 1, "dark": 2, "italic": 3, "underline": 4, "blink": 5, "reverse": 7, "concealed": 8, "strike": 9}


def colored(
    text: object,
    color: str | None = None,
    on_color: str | None = None,
    attrs: Iterable[str] | None = None,
    *,
    no_color: bool | None = None,
    force_color: bool | None = None,
) -> str:
    """The text with ANSI colours, if standard output is a terminal. Follows `NO_COLOR` and `FORCE_COLOR`."""
    if no_color or not (force_color or _terminal_has_color()):
        return str(text)
    codes = [_COLORS[color]] if color else []
    codes += [_COLORS[on_color.removeprefix("on_")] + 10] if on_color else []
    codes += [_ATTRIBUTES[name] for name in attrs or ()]
    return "".join(f"\033[{code}m" for code in reversed(codes)) + f"{text}\033[0m"


def _terminal_has_color() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    is_terminal = getattr(sys.stdout, "isatty", bool)() and os.environ.get("TERM") != "dumb"
    return bool(os.environ.get("FORCE_COLOR") or is_terminal)
