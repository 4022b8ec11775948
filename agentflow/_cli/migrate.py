"""`agentflow migrate PATH`: change AutoGen's imports to agentflow's, and list what is left to do by hand."""

from __future__ import annotations

import argparse
import io
import json
import os
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._values.errors import ConfigError
from . import output
from ._imports import OLD, Program, lines_of
from .exits import Exit

MAX_BYTES = 50_000_000

_SUFFIXES = (".py", ".pyi", ".pyw", ".ipynb")
_NOT_YOURS = ("site-packages", "node_modules", "__pycache__")
_MAGIC = re.compile(r"(?m)^([ \t]*)(?:\w+[ \t]*=[ \t]*)?(?:%[%\w]|!(?!=)).*")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Show how AutoGen's imports would change, and list each use of what agentflow leaves out. "
        "Exits with 1 if anything is left to do by hand."
    )
    parser.add_argument("paths", metavar="PATH", nargs="+", type=Path, help="a Python file, a notebook or a folder")
    parser.add_argument("--write", action="store_true", help="change the files")


def run(arguments: argparse.Namespace) -> int:
    for path in arguments.paths:
        if not (path.is_file() or path.is_dir()):
            raise ConfigError(f"There is no file or folder {path}.")
    files = {file.resolve(): file for path in arguments.paths for file in _files_in(path)}
    changed, findings = 0, []
    for file in files.values():
        try:
            migration = _migrate(file)
            findings += migration.findings
            if migration.diff:
                _write_lines(migration.diff)
                if arguments.write:
                    with output.replacing(file.resolve(), "wb") as new:
                        new.write(migration.data)
                changed += 1
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            findings.append(_left_alone(str(file), error))
    _write_lines(findings)
    outcome = "Changed" if arguments.write else "--write would change"
    output.write(f"{outcome} {changed} of {len(files)} files. Left to do by hand: {len(findings)}.")
    return Exit.FAILED if findings else Exit.DONE


def _write_lines(lines: list[str]) -> None:
    for line in lines:
        output.write(line.replace("\n", "\\n"))  # A file's name may hold a line break.


@dataclass
class _Migration:
    data: bytes = b""
    diff: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    program: Program = field(default_factory=Program)

    def convert(self, place: str, source: str, parsable: str | None = None) -> str:
        new, findings = self.program.migrate(source, parsable)
        self.findings += [f"{place}:{line}: {text}" for line, text in findings]
        if new != source:
            self.diff += [f"--- {place}", f"+++ {place}"]
        # No line is added or removed. There are no lines of context, since those often hold keys.
        for number, (before, after) in enumerate(zip(lines_of(source), lines_of(new), strict=True), 1):
            if before != after:
                self.diff += [f"@@ -{number} +{number} @@", "-" + before.rstrip("\r\n"), "+" + after.rstrip("\r\n")]
        return new


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if _is_source_folder(Path(folder, name)))
        files = (Path(folder, name) for name in sorted(names) if name.endswith(_SUFFIXES))
        yield from (file for file in files if file.is_file() and not file.is_symlink())


def _is_source_folder(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (is_environment or folder.name.startswith(".") or folder.name in _NOT_YOURS)


def _migrate(file: Path) -> _Migration:
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
    data = file.read_bytes()
    migration = _Migration()
    if not re.search(rb"autogen|agentflow", data.replace(b"\0", b"")):
        return migration
    if b"\0" in data:
        raise ValueError("Python cannot read it; save it as UTF-8")
    encoding, _ = tokenize.detect_encoding(io.BytesIO(re.sub(b"\r\n?", b"\n", data)).readline)
    text = data.decode(encoding)
    if text.encode(encoding) != data:
        raise ValueError(f"saving it as {encoding} would change other characters")
    new = _convert_notebook(migration, file, text) if file.suffix == ".ipynb" else migration.convert(str(file), text)
    migration.data = new.encode(encoding)
    return migration


def _convert_notebook(migration: _Migration, file: Path, text: str) -> str:
    """Edits the JSON text in place, so that nothing else in it changes."""
    notebook = json.loads(text)
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise ValueError("it is not a notebook with a list of cells")
    position = 0
    for number, cell in enumerate(cells, 1):
        start, position = _span_of(cell.get("source"), text, position)
        if cell.get("cell_type") != "code":
            continue
        place = f"{file}[cell {number}]"
        source = "".join(map(str, cell["source"]))
        try:
            new = migration.convert(place, source, _without_magics(source))
        except SyntaxError as error:
            if OLD in source:
                migration.findings.append(_left_alone(place, error))
            continue
        if new != source:
            value = _cell_json(text[start:position], cell["source"], new)
            text = text[:start] + value + text[position:]
            position = start + len(value)
    return text


def _without_magics(source: str) -> str:
    return _MAGIC.sub(r"\1pass", source)


def _span_of(source: object, text: str, position: int) -> tuple[int, int]:
    for key in re.compile(r'(?<!\\)"source"\s*:\s*').finditer(text, position):
        value, end = json.JSONDecoder().raw_decode(text, key.end())
        if value == source and isinstance(source, str | list):
            return key.end(), end
    raise ValueError("a cell has no source")


def _cell_json(old_json: str, old: str | list[str], new: str) -> str:
    if isinstance(old, str) or old != lines_of("".join(old)):
        return json.dumps(new, ensure_ascii=old_json.isascii())
    lines = iter(lines_of(new))

    def changed(string: re.Match[str]) -> str:
        line = next(lines)
        return string[0] if json.loads(string[0]) == line else json.dumps(line, ensure_ascii=string[0].isascii())

    return _JSON_STRING.sub(changed, old_json)


def _left_alone(place: str, error: BaseException) -> str:
    line = getattr(error, "lineno", None)
    cause = getattr(error, "msg", None) or getattr(error, "strerror", None) or str(error) or "it is nested too deeply"
    if line:
        place = f"{place}:{line}"
    return f"{place}: Not changed: {cause}."
