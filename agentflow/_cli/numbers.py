"""Numbers in a CSV, which a spreadsheet writes as 1,234.5 or as 1.234,5 depending on its country."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from .._queue.batch import folded
from .._values.errors import ConfigError
from .sheets import Sheet

_GROUPING = {".": ",", ",": "."}
"""By the decimal mark."""
_FORMS = {
    mark: re.compile(rf"[-+]?([0-9]*|[1-9][0-9]{{0,2}}([{grouping}][0-9]{{3}})+)([{mark}][0-9]+)?([eE][-+]?[0-9]+)?")
    for mark, grouping in _GROUPING.items()
}


def made_plain(sheet: Sheet, columns: Collection[str]) -> list[dict[str, Any]]:
    """The rows, with the numbers in these columns as Python writes them."""
    numbers = list(_marked_numbers(sheet, columns))
    if not numbers:
        return sheet.rows
    mark, rows = _decimal_mark(sheet, numbers), [dict(row) for row in sheet.rows]
    for position, column, _ in numbers:
        rows[position][column] = rows[position][column].replace(_GROUPING[mark], "").replace(mark, ".")
    return rows


def has_decimal_commas(sheet: Sheet) -> bool:
    """Whether its numbers show that the spreadsheet which saved it would misread a decimal point."""
    if sheet.separator not in (";", "\t"):
        return False
    shown = Counter(marks for _, _, marks in _marked_numbers(sheet, None))
    return shown[","] > shown["."]  # A few may be text, such as a version or a list.


def _marked_numbers(sheet: Sheet, columns: Collection[str] | None) -> Iterator[tuple[int, str, str]]:
    """The position and column of each number with a point or a comma, and the decimal marks that it could have."""
    wanted = None if columns is None else set(map(folded, columns))
    for position, row in enumerate(sheet.rows):
        for column, cell in row.items():
            if ("." in cell or "," in cell) and (wanted is None or folded(column) in wanted):
                marks = "".join(mark for mark, form in _FORMS.items() if form.fullmatch(cell.strip()))
                if marks:
                    yield position, column, marks


def _decimal_mark(sheet: Sheet, numbers: list[tuple[int, str, str]]) -> str:
    def cell_of(number: tuple[int, str, str]) -> str:
        return str(sheet.rows[number[0]][number[1]])

    clear = [number for number in numbers if len(number[2]) == 1]
    for number in clear:
        if number[2] != clear[0][2]:
            raise ConfigError(
                f"In {sheet.locate(number[0])}: {cell_of(number)!r:.40} has another decimal mark than "
                f"{cell_of(clear[0])!r:.40} in line {sheet.lines[clear[0][0]]}. Write all numbers in one way."
            )
    if clear:
        return clear[0][2]
    # Spreadsheets separate by commas only where the decimal mark is a point.
    if sheet.separator == "," or (sheet.separator != ";" and not any("," in cell_of(number) for number in numbers)):
        return "."
    raise ConfigError(
        f"In {sheet.locate(numbers[0][0])}: {cell_of(numbers[0])!r:.40} could have thousands or three decimals. "
        "Save the numbers without a thousands separator, or with four decimals."
    )
