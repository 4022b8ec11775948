"""Reading lists of models and `.env` files as people save them. No error quotes their text, which holds keys."""

from __future__ import annotations

import io
import json
import os
import re
from typing import Any

from .._values.errors import ConfigError

MAX_BYTES = 250_000
_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|/\*.*?(?:\*/|\Z)|(?://|#)[^\n]*""", re.S)


class BrokenJSON(ConfigError, json.JSONDecodeError):
    """Programs written for AutoGen catch `JSONDecodeError`. This one does not keep the document."""

    def __init__(self, message: str, line: int = 1, column: int = 1) -> None:
        ValueError.__init__(self, message)
        self.msg, self.doc, self.pos, self.lineno, self.colno = message, "", 0, line, column

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.msg, self.lineno, self.colno)


def read_text(path: str | os.PathLike[str]) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ends."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a config file.")
    try:
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    raise ConfigError(f"{path}, line {line}: this is not Unicode text. Save the file as UTF-8.")


def parse_config_list(text: str, source: str) -> list[dict[str, Any]]:
    """A list of models, one model, or an object with a `config_list` and options for all of it."""
    value = _parse_json(text.removeprefix("\ufeff"), source)
    shared: dict[str, Any] = {}
    if isinstance(value, dict) and "config_list" in value:
        shared, value = value, value.pop("config_list")
    entries = value if isinstance(value, list) else [value]
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise ConfigError(f'{source}: entry {number} must be an object, such as {{"model": "gpt-4o"}}.')
    return [shared | entry for entry in entries]


def _parse_json(text: str, source: str) -> Any:
    if not text.strip():
        raise BrokenJSON(f"{source} is empty.")
    try:
        try:
            return json.loads(text)
        except ValueError:
            import json5  # It reads comments, trailing commas and single quotes, but is far slower.

            text = _STRING_OR_COMMENT.sub(lambda part: f"//{part[0]}" if part[0][0] == "#" else part[0], text)
            value, problem, position = json5.parse(text)
    except RecursionError:
        problem, position = "deep", -1
    if problem is None:
        return json.loads(json.dumps(value))  # json5 leaves an escaped surrogate pair as two characters
    # Raised out here, so that no exception that holds the text is chained to it.
    if position < 0:
        raise BrokenJSON(f"{source} is nested too deeply.")
    line = text.count("\n", 0, position) + 1
    column = position - text.rfind("\n", 0, position)
    raise BrokenJSON(f"{source}, line {line}, column {column}: {_cause(text, position)}.", line, column)


def _cause(text: str, position: int) -> str:
    found = text[position : position + 1]
    before = text[:position].rstrip()[-1:]
    if not found:
        return "the text ends before a bracket or a quote is closed"
    if found == "\n":
        return "a quote is not closed"
    if found in "“”":
        return "a curly quote, where a straight one is needed"
    if found == "`":
        return "remove the Markdown fence around the JSON"
    if before == ":":
        return "a value is missing, or is not in quotes"
    if found in "\"'{" and before not in ",[{":
        return "a comma or a colon is missing before this"
    return "this is not valid JSON; check the quotes, commas and brackets here"


def load_env_file(path: str | os.PathLike[str]) -> None:
    """Add the file's variables to the environment, except those that are set already."""
    from dotenv import load_dotenv
    from dotenv.parser import parse_stream

    text = read_text(path)
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or "\0" in binding.original.string:
            statement = binding.original.string
            line = binding.original.line + statement.removesuffix(statement.lstrip()).count("\n")
            raise ConfigError(f"{path}, line {line}: expected NAME=value, with any quote closed.")
    load_dotenv(stream=io.StringIO(text))
