"""A batch's output file. It is replaced as a whole, so that no reader and no kill finds it half written."""

from __future__ import annotations

import csv
import json
import re
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from .._queue.batch import folded
from .._store.codec import dumps
from .._values.errors import ConfigError
from .numbers import has_decimal_commas
from .output import replacing
from .sheets import JSON_LINES, Sheet

LEAST_SECONDS_APART = 1.0
_REST = 30
"""After a rewrite it waits this many times as long as that took, so a large file takes a small share of the time."""
_OURS = ("status", "error", "usd")
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\u200b\ufeff]*[-=+@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)*")


class Outcome(NamedTuple):
    status: str
    error: str | None
    usd: float | None
    """None if a price is not known."""
    value: Any


class OutputFile:
    def __init__(self, path: Path, sheet: Sheet, *, is_queue: bool) -> None:
        self.outcomes: dict[int, Outcome] = {}
        """Of the rows that have ended, by position."""
        self._path = path.resolve()
        self._sheet = sheet
        self._is_queue = is_queue
        self._suffix = path.suffix.lower()
        self._is_stale = False
        self._decimal_mark = "," if has_decimal_commas(sheet) else "."
        if self._suffix not in (".csv", ".tsv", *JSON_LINES):
            raise ConfigError(f"The output's name must end in .csv, .tsv or .jsonl, and {path} does not.")
        if self._path.exists() and (not self._path.is_file() or self._path.samefile(sheet.path)):
            raise ConfigError(f"The output would replace {path}. Give it another name.")
        try:
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None

    def add(self, position: int, outcome: Outcome) -> None:
        self.outcomes[position] = outcome
        self._is_stale = True

    @contextmanager
    def kept_current(self) -> Iterator[None]:
        over = threading.Event()
        thread = threading.Thread(target=self._rewrite_until, args=(over,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _rewrite_until(self, over: threading.Event) -> None:
        pause = LEAST_SECONDS_APART
        while not over.wait(pause):
            if self._is_stale:
                self._is_stale = False
                began = time.thread_time()
                # A spreadsheet may have it open. The last write reports an error that persists.
                with suppress(OSError):
                    self.write()
                pause = max(LEAST_SECONDS_APART, _REST * (time.thread_time() - began))

    def write(self) -> None:
        ended = sorted(self.outcomes.copy().items())
        options = {"errors": "backslashreplace", "newline": ""}
        if self._suffix in JSON_LINES:
            with replacing(self._path, "w", encoding="utf-8", **options) as file:
                self._write_json(file, ended)
        else:
            # The byte-order mark tells a spreadsheet that the text is UTF-8.
            with replacing(self._path, "w", encoding="utf-8-sig", **options) as file:
                self._write_csv(file, ended)

    def _write_json(self, file: IO[str], ended: list[tuple[int, Outcome]]) -> None:
        for record in self._records(ended)[1]:
            file.write(json.dumps(json.loads(dumps(record), parse_constant=lambda _: None)) + "\n")

    def _write_csv(self, file: IO[str], ended: list[tuple[int, Outcome]]) -> None:
        columns, records = self._records(ended)
        separator = ";" if self._sheet.separator == ";" else ","
        if self._suffix == ".tsv":
            separator = "\t"
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, columns))
        mark = "." if separator == "," else self._decimal_mark
        writer.writerows([_cell(record.get(column), mark) for column in columns] for record in records)

    def _records(self, ended: list[tuple[int, Outcome]]) -> tuple[list[str], Iterator[dict[str, Any]]]:
        """The columns, and each row by them. A name that the input has already gets a prefix."""
        rows = self._sheet.rows
        columns = list(dict.fromkeys(name for row in rows for name in row))
        taken = set(map(folded, columns))

        def add_column(name: str) -> str:
            while folded(name) in taken:
                name = f"output.{name}"
            taken.add(folded(name))
            columns.append(name)
            return name

        ours = [add_column(name) for name in _OURS]
        paths = dict.fromkeys(path for _, outcome in ended for path in self._fields(outcome.value))
        names = {path: add_column(".".join(path)) for path in paths}

        def record(position: int, outcome: Outcome) -> dict[str, Any]:
            fields = {names[path]: part for path, part in self._fields(outcome.value).items()}
            return rows[position] | dict(zip(ours, outcome, strict=False)) | fields

        return columns, (record(*pair) for pair in ended)

    def _fields(self, value: Any) -> dict[tuple[str, ...], Any]:
        """A queue's value has a part for each chat, and a typed answer's fields get a column each."""
        if not isinstance(value, Mapping):
            return {} if value is None else {("value",): value}
        fields: dict[tuple[str, ...], Any] = {}
        for name, part in value.items():
            if self._is_queue and isinstance(part, Mapping):
                fields |= {(name, inner): item for inner, item in part.items()}
            else:
                fields[name,] = part
        return fields


def _cell(value: Any, decimal_mark: str = ".") -> str:
    """An apostrophe goes before text that a spreadsheet would take for a formula."""
    if isinstance(value, float):
        return dumps(value).replace(".", decimal_mark)
    if not isinstance(value, str):
        return "" if value is None else dumps(value)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
