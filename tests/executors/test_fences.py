import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow.code_utils import CODE_BLOCK_PATTERN, content_str, extract_code, infer_lang
from agentflow.coding import CodeBlock, LocalCommandLineCodeExecutor, MarkdownCodeExtractor
from agentflow.coding.utils import silence_pip

PIECES = ["```", "```\n", "\n```", "`", "\n", "\r\n", "\r", " ", "\t", "py", "é", "x = 1", "- ", "> ", "    ", ":"]


def fenced_blocks(text):
    blocks = extract_code(text)
    return [] if blocks == [("unknown", text)] else blocks


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_gives_only_code_that_stands_in_it(text):
    for _, code in fenced_blocks(text):
        assert all(line.strip() in text for line in code.splitlines())


@given(st.text(st.characters(exclude_characters="`\r\0"), min_size=1))
def test_any_code_comes_out_as_it_went_in(code):
    text = f"Try:\n```\n{code}\n```\nDone"
    [block] = MarkdownCodeExtractor().extract_code_blocks(text)
    assert [("", block.code)] == re.findall(CODE_BLOCK_PATTERN, text, re.DOTALL)


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("1. Run:\n   ```py\n   if x:\n       y\n   ```\n2. Done", [("py", "if x:\n    y")]),
        ("Run:\n        ```py\n        if x:\n            y\n        ```", [("py", "if x:\n    y")]),
        ("````py\nDOC\n```sh\nls\n```\nDOC\n````", [("py", "DOC\n```sh\nls\n```\nDOC")]),
        ("```py\ndef f():\n    DOC\n    ```\n    DOC\n```", [("py", "def f():\n    DOC\n    ```\n    DOC")]),
        ('```py title="a.py"\n1\n```\nand\n```c++\n2\n```', [("py", "1"), ("c++", "2")]),
        ("```sh\r\na\r\nb\r\n```\r\n", [("sh", "a\nb")]),
        ("~~~{python}\n1\n~~~", [("python", "1")]),
        ("Run `this`: ```sh\nls\n```\nthen\n```sh\npwd\n```", [("sh", "ls"), ("sh", "pwd")]),
        ("A block ends with ```\n```sh\nls\n```", [("sh", "ls")]),
        ("```sh\nls\n``` TERMINATE", [("sh", "ls")]),
        ("<details>\n```sh\nls\n```\n</details>", [("sh", "ls")]),
        ("```sh\nls\n```\n```sh\nrm -r build/cac", [("sh", "ls")]),
        ("- ```sh\n  rm -r build\nprose", []),
    ],
)
def test_fences_as_models_write_them(text, blocks):
    assert fenced_blocks(text) == blocks


@pytest.mark.parametrize("text", ["x```a\n" * 20_000, "```" + " " * 100_000, "`a" * 50_000 + "```!"], ids=len)
def test_huge_text_without_a_block(text):
    assert fenced_blocks(text) == []


def test_extract_code():
    assert extract_code("no") == [("unknown", "no")]
    assert extract_code("```\nx\n```\n`y` ```py\r\nz\r\n```") == [("", "x"), ("py", "z")]
    assert extract_code("```sh\nx\n``` `y`", detect_single_line_code=True) == [("sh", "x"), ("", "y")]
    assert extract_code("<sh>ls</>", pattern=r"<(\w+)>(.*?)</>") == [("sh", "ls")]


@pytest.mark.parametrize(
    ("code", "language"),
    [("pip install x", "sh"), ("x = 1", "python"), ("x is 1", "python"), ("a b", "unknown"), ("\0", "unknown")],
)
def test_infer_lang(code, language):
    assert infer_lang(code) == language


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("# filename: a/b c.py\r", "a/b c.py"),
        ("# plot.py", "plot.py"),
        ("<!-- filename: i.html -->", "i.html"),
        ("/* s.css */", "s.css"),
        ("# read and/or write", None),
        ("# filename:", None),
    ],
)
def test_named_file(line, name):
    executor = LocalCommandLineCodeExecutor(work_dir="work")
    executor.execute_code_blocks([CodeBlock(language="html", code=f"{line}\nx")])
    [saved] = [path.relative_to("work").as_posix() for path in Path("work").rglob("*") if path.is_file()]
    assert saved == name if name else saved.startswith("tmp_code_")


def test_silence_pip():
    assert silence_pip("pip install a\npip install -qqq b", "sh") == "pip install -qqq a\npip install -qqq b"
    assert silence_pip("pip install a\n!pip install b", "python") == "pip install a\n!pip install -qqq b"


def test_content_str():
    assert content_str([{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {}}]) == "a<image>"
    for content, error in [(3, TypeError), (["a"], TypeError), ([{}], AssertionError), ([{"type": "x"}], ValueError)]:
        with pytest.raises(error):
            content_str(content)
