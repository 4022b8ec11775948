"""Code blocks in Markdown, and what their first line says."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator

UNKNOWN = "unknown"

_OPENING = re.compile(r"```[ \t]*+(\w*+)[ \t]*+\r?\n")
_CLOSING = re.compile(r"\r?\n[ \t]*+```")
_COMMENT_MARKS = (("# ", ""), ("// ", ""), ("<!-- ", "-->"), ("/* ", "*/"))
_BARE_FILE_NAME = re.compile(r"[\w./-]{1,255}\.[A-Za-z]\w{0,9}")


def fenced_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each block's language and code. One pattern for both fences would be quadratic in unclosed blocks."""
    position = 0
    while (opening := _OPENING.search(text, position)) and (closing := _CLOSING.search(text, opening.end())):
        yield opening[1], text[opening.end() : closing.start()]
        position = closing.end()


def infer_lang(code: str) -> str:
    """The language of a block that names none: "sh", "python" or "unknown"."""
    if code.startswith(("python ", "python3 ", "pip")):
        return "sh"
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about the model's code, not the program's
            compile(code, "<block>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return UNKNOWN
    return "python"


def named_file(code: str) -> str | None:
    """The file that a first-line comment asks for: `# filename: plot.py`, or only `# plot.py`."""
    line = code.partition("\n")[0]
    for start, end in _COMMENT_MARKS:
        if line.startswith(start):
            comment = line.removeprefix(start).strip().removesuffix(end).strip()
            if comment.startswith("filename:"):
                return comment.removeprefix("filename:").strip() or None
            return comment if _BARE_FILE_NAME.fullmatch(comment) else None
    return None


def silence_pip(code: str, lang: str) -> str:
    """The code with its `pip install` lines made quiet."""
    if lang == "python":
        prompt = "! ?"
    elif lang in ("bash", "shell", "sh", "pwsh", "powershell", "ps1"):
        prompt = ""
    else:
        return code
    return re.sub(rf"^{prompt}pip install(?!.*-qqq)", r"\g<0> -qqq", code, flags=re.MULTILINE)
