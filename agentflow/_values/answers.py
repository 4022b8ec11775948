"""What a model's text says, apart from its thoughts and the word that ends a chat."""

from __future__ import annotations

import re
from typing import Any

STOP_WORD = "TERMINATE"

_OPEN, _CLOSE = "<think>", "</think>"
_TAG_OR_CODE = re.compile(r"</?think>|`++")
_OPENING_TAG = re.compile(r"(?m)^[ \t]*+<think>|<think>(?=[ \t]*+\r?\n)")
_QUOTES = "\"'`"

_STOP_WORD_ON_A_LINE = re.compile(rf"""(?m)^([ \t*_`"']*+){STOP_WORD}(?=[ \t\r*_`"'.!。]*+$)""")
# Only Latin letters join it to a longer word, because Chinese and Japanese put no space before it.
_STOP_WORD_AT_THE_END = re.compile(rf"(?<![A-Za-z0-9_])(?<![A-Za-z0-9]-){STOP_WORD}(?=[\s*.!。]*+\Z)")


def without_stop_word(text: str) -> str:
    """The word goes only where it closes the text or stands on a line of its own."""
    if STOP_WORD not in text:
        return text
    return _STOP_WORD_ON_A_LINE.sub(r"\1", _STOP_WORD_AT_THE_END.sub("", text))


def content_without_thoughts(content: Any) -> Any:
    """A message's content, which may be a list of parts, less its `<think>` blocks."""
    if isinstance(content, str):
        return without_thoughts(content)
    if isinstance(content, list):
        return [content_without_thoughts(part) for part in content]
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return content | {"text": without_thoughts(content["text"])}
    return content


def without_thoughts(text: str) -> str:
    """The text less its `<think>` blocks. A tag that code or a sentence only mentions stays."""
    if "think>" not in text:
        return text
    openings = {tag.end() for tag in _OPENING_TAG.finditer(text)}
    kept, start, position = [], 0, 0
    code_mark, has_seen_a_tag = "", False
    while token := _TAG_OR_CODE.search(text, position):
        position = token.end()
        if token[0].startswith("`"):
            code_mark = _code_mark_after(token[0], code_mark)
        elif code_mark:
            continue
        elif position in openings:
            kept.append(text[start : token.start()])
            end = text.find(_CLOSE, position)
            start = position = len(text) if end < 0 else end + len(_CLOSE)
            has_seen_a_tag = True
        elif token[0] == _OPEN:
            has_seen_a_tag = True
        elif not has_seen_a_tag and not _is_mentioned(text, token.start(), position):
            # Some chat templates put the opening tag in the prompt, so the reply has only the closing one.
            start, has_seen_a_tag = position, True
    if not start:
        return text
    return "".join([*kept, text[start:]]).lstrip()


def _code_mark_after(backticks: str, code_mark: str) -> str:
    """The backticks that opened the code block which the text is now in, if any."""
    if not code_mark:
        return backticks if len(backticks) >= 3 else ""
    return "" if len(backticks) >= len(code_mark) else code_mark


def _is_mentioned(text: str, start: int, end: int) -> bool:
    before = text[start - 1 : start] or "\n"
    after = text[end : end + 1] or "\n"
    if before == "\n":
        return False
    is_in_a_sentence = before == " " and after in " .,;:)"
    is_quoted = before in _QUOTES and after == before
    line_so_far = text[max(0, start - 1000) : start].rpartition("\n")[2]
    is_in_a_string = after != "\n" and line_so_far.count('"') % 2 == 1
    return is_in_a_sentence or is_quoted or is_in_a_string
