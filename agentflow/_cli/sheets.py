"""Reading rows from CSV or JSON Lines, as spreadsheets and people save them."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from .._queue.batch import MOST_ROWS, folded
from .._values.errors import ConfigError
from .._values.spelling import suggestion
from .exits import read_bytes

JSON_LINES = (".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
"""So many rows are searched for the header."""
_LONGEST_CELL = 2**31 - 1
_TOTAL = re.compile(r"(grand |sub-? ?)?(totals?|sum):?", re.IGNORECASE)
_NUMBER = re.compile(r"[\W_]*\d[\W\d]*")
_UNIT = re.compile(r"[(\[].*[)\]]")
_NO_VALUE = frozenset({"", "-", "?", "n/a", "na", "nan", "none", "null", "tbd", "unknown"})

_Record = tuple[int, list[str]]
"""The line that it begins on, and its cells."""


@dataclass(slots=True)
class Sheet:
    path: Path
    separator: str | None = None
    """None for JSON Lines."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)

    def locate(self, position: int) -> str:
        return f"line {self.lines[position]} of {self.path}"

    def add(self, line: int, row: dict[str, Any]) -> None:
        if len(self.rows) == MOST_ROWS:
            raise ConfigError(f"{self.path} has more than {MOST_ROWS:,} rows. Split it into several files.")
        self.rows.append(row)
        self.lines.append(line)


def read(path: Path, needed: Collection[str], encoding: str | None = None) -> Sheet:
    """The header is the first row that has the `needed` columns."""
    text = _text(path, encoding)
    sheet = _json_lines(path, text) if path.suffix.lower() in (*JSON_LINES, ".json") else _csv(path, text, needed)
    if not sheet.rows:
        raise ConfigError(f"{path} has no rows.")
    return sheet


def check_rows_are_data(sheet: Sheet) -> None:
    """A row of units or of totals would be paid for, and its answer would pass for a result."""
    if sheet.separator is None or len(sheet.rows) < 3 or len(sheet.rows[0]) < 2:
        return
    found = {0: "units"} if _has_units(sheet.rows) else {}
    for position, row in enumerate(sheet.rows):
        label, *figures = [cell.strip() for cell in row.values() if cell.strip()]
        is_last = position == len(sheet.rows) - 1
        total = _TOTAL.fullmatch(label)
        if total and (is_last or total[1]) and all(map(_NUMBER.fullmatch, figures)):
            found[position] = "totals"
    for position, what in found.items():
        raise ConfigError(
            f"In {sheet.locate(position)}: this looks like a row of {what}. Delete it, or pass --all-rows to run it."
        )


def _has_units(rows: list[dict[str, str]]) -> bool:
    """The first row has words just where the others have numbers, and nothing else but words in brackets."""
    has_a_unit = False
    for name, first in rows[0].items():
        cell = first.strip()
        if cell.lower() in _NO_VALUE:
            continue
        below = list(filter(None, (row.get(name, "").strip() for row in rows[1:])))
        if below and not _NUMBER.fullmatch(cell) and all(map(_NUMBER.fullmatch, below)):
            has_a_unit = True
        elif not _UNIT.fullmatch(cell):
            return False
    return has_a_unit


def _text(path: Path, encoding: str | None) -> str:
    data = read_bytes(path)
    if path.suffix.lower() in _WORKBOOKS or data.startswith(b"PK\3\4"):
        raise ConfigError(f"{path} is a workbook. In your spreadsheet program, save it as CSV UTF-8, and pass that.")
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError:
        raise ConfigError(f"There is no encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"In line {line} of {path}: this is not {error.encoding} text. "
            "Save the file as CSV UTF-8, or name its encoding, as in --encoding cp1252."
        ) from None
    return re.sub(r"\r*\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))


def _json_lines(path: Path, text: str) -> Sheet:
    sheet = Sheet(path)
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise ConfigError(f"In line {number} of {path}: each line must be one JSON object, not {line!r:.80}.")
        sheet.add(number, row)
    return sheet


def _csv(path: Path, text: str, needed: Collection[str]) -> Sheet:
    csv.field_size_limit(_LONGEST_CELL)
    tops = {separator: list(islice(_records(text, separator), _HEADER_WITHIN)) for separator in _SEPARATORS}
    found = {separator: _header_in(top, needed) for separator, top in tops.items()}
    headers = {separator: header for separator, header in found.items() if header}
    if not headers:
        raise _no_header(path, tops, needed)
    widest = max(_width(header) for header in headers.values())
    fitting = [separator for separator, header in headers.items() if _width(header) == widest]
    tables = []
    for separator in fitting:
        with suppress(ConfigError):
            tables.append(_table(path, text, separator, headers[separator]))
        # A single column shows no separator, and a spreadsheet that uses semicolons leaves commas unquoted.
        if tables and widest == 1:
            break
    if len(tables) > 1:
        raise ConfigError(
            f"In line {headers[fitting[0]][0]} of {path}: both {tables[0].separator!r} and {tables[1].separator!r} "
            "could separate the columns. Put the header's names in double quotes."
        )
    return tables[0] if tables else _table(path, text, fitting[0], headers[fitting[0]])


def _records(text: str, separator: str, **dialect: Any) -> Iterator[_Record]:
    """The records that are not empty. An error's argument is the line that the faulty record begins on."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, **dialect)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None


def _width(record: _Record) -> int:
    return sum(bool(cell.strip()) for cell in record[1])


def _header_in(top: list[_Record], needed: Collection[str]) -> _Record | None:
    wanted = set(map(folded, needed))
    found = [record for record in top if wanted <= {folded(cell.strip(' "')) for cell in record[1]}]
    # A title above the header has only one cell, so a wider row is preferred.
    return next((record for record in found if _width(record) > 1), next(iter(found), None))


def _no_header(path: Path, tops: dict[str, list[_Record]], needed: Collection[str]) -> ConfigError:
    def missing(record: _Record) -> list[str]:
        return [name for name in needed if folded(name) not in map(folded, record[1])]

    records = [record for top in tops.values() for record in top]
    if not records:
        return ConfigError(f"{path} is empty.")
    line, cells = likeliest = min(records, key=lambda record: (len(missing(record)), _width(record) < 2, record[0]))
    name = missing(likeliest)[0]
    return ConfigError(
        f"In line {line} of {path}: the header has no column {name!r}.{suggestion(name, cells)} "
        f"Its columns are: {', '.join(filter(str.strip, cells)):.300}."
    )


def _table(path: Path, text: str, separator: str, header: _Record) -> Sheet:
    sheet = Sheet(path, separator)
    names = list[str]()
    is_spaced = len(header[1]) > 1 and all(cell.startswith(" ") for cell in header[1][1:])
    try:
        for line, cells in _records(text, separator, strict=True, skipinitialspace=is_spaced):
            if line == header[0]:
                names = _names(cells, f"In line {line} of {path}")
            elif names:
                sheet.add(line, _row(names, cells, f"In line {line} of {path}"))
    except csv.Error as error:
        raise ConfigError(
            f"In line {error} of {path}: a quote is not closed, or text follows it. "
            'Inside a quoted cell, write each quote twice: "".'
        ) from None
    return sheet


def _names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    seen = set()
    for name in filter(None, names):
        if folded(name) in seen:
            raise ConfigError(f"{where}: two columns are named {name!r}. Rename one.")
        seen.add(folded(name))
    return names


def _row(names: list[str], cells: list[str], where: str) -> dict[str, str]:
    if any(names[len(cells) :]) or any(map(str.strip, cells[len(names) :])):
        raise ConfigError(
            f"{where}: the header has {len(names)} cells, and this row has {len(cells)}. "
            "Give it one for each column, and put a cell that holds a separator or a line break in double quotes."
        )
    if len(names) > 1 and [cell.strip() for cell in cells] == names:
        raise ConfigError(f"{where}: the header is repeated. Delete that line.")
    named = enumerate(zip(names, cells, strict=False), 1)
    return {name or f"column {number}": cell for number, (name, cell) in named if name or cell.strip()}
