"""Code blocks in Markdown, and what their first line says."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock

UNKNOWN = "unknown"

_DATA = re.compile(
    r"|unknown|te?xt|plain(text)?|output|stdout|stderr|log|console|json[c5l]?|ya?ml|toml|ini|xml|[ct]sv|markdown|md",
    re.IGNORECASE,
)
_LANGUAGE = re.compile(r"[\s{.]*+([\w+#-]*+)")
_FENCE_AFTER_PROSE = re.compile(r"[^`]*+(?:`{1,2}+[^`]++)*+(?P<fence>`{3,}+[ \t]*+(?P<language>\w*+))[ \t]*+")
_COMMENT_MARKS = (("# ", ""), ("// ", ""), ("<!-- ", "-->"), ("/* ", "*/"))
_BARE_FILE_NAME = re.compile(r"[\w./-]{1,255}\.[A-Za-z]\w{0,9}")


def fenced_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each block's language and code. A block that is never closed may have been cut off, so it is left out."""
    if "```" not in text and "~~~" not in text:
        return
    for token in _parser().parse(text + "\n"):
        if token.type != "fence" or token.map is None:
            continue
        code = token.content
        if token.map[1] - token.map[0] != code.count("\n") + 2:
            # CommonMark sees no end, but a fence with words after it, such as the stop word, is meant as one.
            closing = re.search(rf"(?m)^ {{0,3}}{token.markup}(?![a-z])", code)
            code = code[: closing.start()] if closing else ""
        if code:
            language = _LANGUAGE.match(token.info)
            yield language[1] if language else "", code.removesuffix("\n")


@cache
def _parser() -> MarkdownIt:
    """It knows fences, and the lists and quotes that they may stand in. Every other line is prose."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt("zero").enable(["code", "fence", "list", "blockquote"])
    parser.block.ruler.at("code", _indented_line)
    parser.block.ruler.at("paragraph", _prose_line)
    return parser


def _indented_line(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Models indent a fence further than CommonMark allows, and still mean a fence."""
    if not state.is_code_block(line):
        return False
    outer_indent = state.blkIndent
    state.blkIndent = state.sCount[line]
    _prose_line(state, line, end, silent)
    state.blkIndent = outer_indent
    return True


def _prose_line(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Models also open a fence at the end of a sentence, as AutoGen lets them."""
    from markdown_it.rules_block import fence

    text = state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]]
    if opening := _FENCE_AFTER_PROSE.fullmatch(text):
        prose = text[: opening.start("fence")]
        if opening["language"] or prose.rstrip().endswith(":"):
            state.tShift[line] += len(prose)
    if not fence(state, line, end, silent):
        state.line = line + 1
    return True


def data_beside_code(languages: Sequence[str]) -> set[str]:
    """Those of a message's languages that only show data, such as its input or output, beside code to run."""
    data = set(filter(_DATA.fullmatch, languages))
    return set() if data == set(languages) else data


def infer_lang(code: str) -> str:
    """The language of a block that names none: "sh", "python" or "unknown"."""
    if code.startswith(("python ", "python3 ", "pip")):
        return "sh"
    try:
        with warnings.catch_warnings(action="ignore"):  # Any warning is about the model's code.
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
