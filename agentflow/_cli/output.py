"""Writes results to stdout and remarks to stderr, and escapes text for terminals, Markdown and Mermaid."""

from __future__ import annotations

import atexit
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any

from .._console.screen import screen
from .._console.text import encodable, one_line, shown, table, takes_colour


def write(text: str = "") -> None:
    _write(shown(text))


def write_table(headings: Sequence[str], rows: Sequence[Sequence[object]], figures: Collection[str] = ()) -> None:
    colour = takes_colour(sys.stdout)
    _write(table(headings, rows, colour=colour, figures=figures) if figures else table(headings, rows, colour=colour))


def write_json(value: Any) -> None:
    _write(as_json(value))


def as_json(value: Any) -> str:
    """In ASCII, and with null for the numbers that JSON lacks."""
    try:
        return json.dumps(value, indent=2, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2)


def _write(text: str) -> None:
    print(encodable(text, sys.stdout))


def note(text: str) -> None:
    screen.erase_status()
    with suppress(OSError, ValueError):
        flush()
    if sys.stderr is not None:
        with suppress(OSError, ValueError):
            print(encodable(shown(text), sys.stderr), file=sys.stderr, flush=True)


def flush() -> None:
    if sys.stdout is not None:
        sys.stdout.flush()


def give_up_stdout() -> None:
    """Point stdout nowhere, or Python would try again at exit to write what is buffered, and complain."""
    with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


@contextmanager
def stdout_reserved(is_wanted: bool = True) -> Iterator[None]:
    """Send all that the user's code prints to stderr, and all that its child processes print."""
    if not is_wanted or sys.stdout is None or sys.stderr is None:
        yield
        return
    flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        flush()
        os.dup2(kept, 1)
        os.close(kept)
        atexit.register(os.dup2, 2, 1)  # It runs before the exit handlers of the user's code.


@contextmanager
def replacing(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open a file that takes the place of `path` in one step, so that a full disk or a crash leaves the old one."""
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=".agentflow-")
    try:
        with open(handle, mode, **options) as file:
            yield file
            file.flush()
            os.fsync(handle)
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def command_line(*words: str) -> str:
    return shlex.join(["agentflow", *words])


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def inline(text: object) -> str:
    """For a heading, a list item or a table's cell. `:`, `@` and `.` could start a link."""
    return re.sub(r"[\\`*_{}\[\]<>#|~&!$@]|:(?=//)|(?<=[wW]{3})\.", r"\\\g<0>", one_line(text))


def fenced(text: object) -> str:
    safe = shown(text)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", safe))])
    return f"{fence}text\n{safe}\n{fence}"


def mermaid_label(text: object) -> str:
    """Mermaid reads a label as Markdown too, so `_`, `-` and `.` are safe only inside a word."""
    return re.sub(r"[^\w .,-]|(?<![^\W_])[_.-]|[_.-](?![^\W_])", lambda char: f"#{ord(char[0])};", one_line(text))
