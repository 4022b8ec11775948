"""Formats text, tables and figures for a terminal. Control characters are escaped, so that it never obeys them."""

from __future__ import annotations

import os
import re
import sys
import unicodedata
from collections.abc import Collection, Sequence
from typing import TextIO

# C0 but for tab and newline, DEL, C1, the bidirectional controls, line separators and lone surrogates.
_OBEYED = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_TEXT = f"[{_OBEYED}]"
_IN_A_LINE = rf"[\t\n{_OBEYED}]"

BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "31", "32", "33"

_FIGURES = ("time", "chats", "calls", "tokens", "cost")
_STATUS_STYLES = {"done": GREEN, "failed": RED, "crashed": RED, "skipped": DIM, "pending": DIM}


def shown(text: object) -> str:
    """The text with each control character escaped, except for newlines and tabs."""
    return re.sub(_IN_TEXT, _spelt, str(text).replace("\r\n", "\n"))


def one_line(text: object) -> str:
    return re.sub(_IN_A_LINE, _spelt, str(text))


def _spelt(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def encodable(text: str, stream: TextIO) -> str:
    encoding = getattr(stream, "encoding", None)
    if text.isascii() or not isinstance(encoding, str):
        return text
    return text.encode(encoding, "backslashreplace").decode(encoding)


def width_of(line: str) -> int:
    """How many of a terminal's columns the line takes."""
    return len(line) if line.isascii() else sum(map(_cells, line))


def cut(line: str, width: int) -> str:
    if len(line) <= 4 * width and width_of(line) <= width:
        return line
    line = line[:width]
    while line and width_of(line) > width - 3:
        line = line[:-1]
    return f"{line}..."[:width]


def _cells(char: str) -> int:
    if unicodedata.category(char) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty() is True
    except (AttributeError, OSError, ValueError):
        return False


def takes_escapes(stream: TextIO | None) -> bool:
    """Whether escape sequences work. The older console of Windows prints them as text."""
    is_able = os.environ.get("TERM") != "dumb" and (sys.platform != "win32" or "WT_SESSION" in os.environ)
    return is_terminal(stream) and is_able


def takes_colour(stream: TextIO | None) -> bool:
    return takes_escapes(stream) and not os.environ.get("NO_COLOR")


def columns_of(stream: TextIO) -> int:
    """The terminal's width. IDLE's streams say that they are terminals, and have no file descriptor."""
    try:
        return os.get_terminal_size(stream.fileno()).columns or 80
    except (AttributeError, OSError, ValueError):
        return 80


def painted(text: str, style: str | None) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if style else text


def table(
    headings: Sequence[str], rows: Sequence[Sequence[object]], *, colour: bool, figures: Collection[str] = _FIGURES
) -> str:
    """The columns named in `figures` are set to the right."""
    cells = [["" if cell is None else one_line(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str]) -> str:
        parts = []
        for heading, cell, width in zip(headings, row, widths, strict=True):
            padding = " " * (width - width_of(cell))
            if colour and cell and row is cells[0]:
                cell = painted(cell, BOLD)
            elif colour and cell and heading == "status":
                cell = painted(cell, _STATUS_STYLES.get(cell, YELLOW))
            parts.append(padding + cell if heading in figures else cell + padding)
        return "  ".join(parts).rstrip()

    return "\n".join(map(line, cells))


def dollars(usd: float, unpriced_calls: int = 0) -> str:
    """Tiny amounts get six decimals, since one call of a small model costs less than a hundredth of a cent."""
    if unpriced_calls:
        return f"{dollars(usd)} + unpriced" if usd else "unpriced"
    return f"${usd:.6f}" if 0 < usd < 0.001 else f"${usd:,.4f}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
