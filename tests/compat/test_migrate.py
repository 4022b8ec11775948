import io
import json
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow.__main__ import main
from tests.support.python import run_python

LINES = [
    ("import autogen", "import agentflow as autogen"),
    ("import os, autogen as ag  # autogen", "import os, agentflow as ag  # autogen"),
    ("import autogen.coding, sys", "import agentflow.coding, agentflow as autogen, sys"),
    ("import autogen . coding as c", "import agentflow . coding as c"),
    ("é = '日本'; from autogen.cache import Cache", "é = '日本'; from agentflow.cache import Cache"),
    ("from \\\n  autogen import (\n  coding,  # why\n)", "from \\\n  agentflow import (\n  coding,  # why\n)"),
    ("if 1:\n\timport autogen; import autogen", "if 1:\n\timport agentflow as autogen; import agentflow as autogen"),
    *((same, same) for same in ["'''\nimport autogen\n'''", "from .autogen import x", "import autogenic", "\f", ""]),
    *((same, same) for same in ["# import autogen \u2028 \x85", "from x import autogen as y", r"z = '\d'"]),
]


def run(*arguments):
    return main(["migrate", *arguments])


def migrated(source):
    """The new source, and the line and text of each finding."""
    Path("program.py").write_bytes(source.encode())
    with redirect_stdout(io.StringIO()) as out:
        run("program.py", "--write")
    findings = re.findall(r"(?m)^program\.py:(\d+): (.*)", out.getvalue())
    return Path("program.py").read_bytes().decode(), [(int(line), text) for line, text in findings]


@given(st.lists(st.tuples(st.sampled_from(LINES), st.sampled_from(["\n", "\r\n", "\r"]))))
def test_only_imports_change_and_only_once(lines):
    old, new = ("".join(f"{pair[side]}\n".replace("\n", end) for pair, end in lines) for side in (0, 1))
    assert migrated(old)[0] == new
    assert migrated(new)[0] == new


def test_nothing_is_written_unless_asked(capsys):
    Path("a.py").write_text("KEY = 'hush'\nimport autogen\n")
    assert run("a.py") == 0
    assert capsys.readouterr().out == (
        "--- a.py\n+++ a.py\n@@ -2 +2 @@\n-import autogen\n+import agentflow as autogen\n"
        "--write would change 1 of 1 files. Left to do by hand: 0.\n"
    )
    assert Path("a.py").read_text() == "KEY = 'hush'\nimport autogen\n"


@pytest.mark.parametrize(("encoding", "head"), [("utf-8-sig", ""), ("latin-1", "# coding: latin-1\r\n")])
def test_a_written_file_keeps_its_form_and_runs(encoding, head):
    file = Path("a.py")
    file.write_bytes(f"{head}import autogen.coding # é\r\nprint(autogen.coding.__name__)".encode(encoding))
    file.chmod(0o750)
    expected = file.read_bytes().replace(b"import autogen.coding", b"import agentflow.coding, agentflow as autogen")
    assert run(".", "--write") == 0
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (expected, 0o750)
    assert run_python(file).stdout == "agentflow.coding\n"


def test_each_unsupported_use_is_listed_with_its_line():
    _, findings = migrated(
        "import autogen as ag\n"
        "from autogen.agentchat.contrib.web_surfer import WebSurferAgent as Surfer\n"
        "Surfer('s')\n"
        "ag.Completion.create()\n"
        "ag.coding.Nonsense\n"
        "ag.coding.LocalCommandLineCodeExecutor(timeout=1,\n colour=2)\n"
        "mock.patch('autogen.oai')\n"
        "import autogen_core\n"
        "ag.coding.CodeBlock.model_fields; ag.mine = 1\n"
    )
    causes = ["web_surfer", "web_surfer", "OpenAIWrapper", "coding.Nonsense", "`colour`", "'autogen.oai'", "0.4"]
    assert [line for line, _ in findings] == [2, 3, 4, 5, 7, 8, 9]
    assert all(cause in text for cause, (_, text) in zip(causes, findings, strict=True))


def test_environments_are_skipped_and_a_bad_file_stops_nothing(capsys):
    files = {"env/pyvenv.cfg": "", "env/a.py": "import autogen", ".git/a.py": "import autogen"}
    files |= {"bad.py": "import autogen\ndef", "bad.ipynb": '["autogen"]', "sub/\033[2J.py": "import autogen"}
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    assert run(".", "--write") == 1
    assert [name for name, text in files.items() if Path(name).read_text() != text] == ["sub/\033[2J.py"]
    output = capsys.readouterr().out
    assert "bad.py:2: Not changed" in output and "bad.ipynb: Not changed" in output and "\033" not in output
    assert run("absent") == 2


@pytest.mark.parametrize("indent", [None, 1])
def test_a_notebook_changes_only_in_its_code(indent, capsys):
    def notebook(statement):
        cells = [
            {"cell_type": "markdown", "source": ["import autogen"]},
            {"cell_type": "code", "metadata": {"source": 1}, "source": ["%pip install é\n", "! ls\n", statement]},
            {"cell_type": "code", "source": f"{statement}\nawait x"},
            {"cell_type": "code", "source": ["autogen.SwarmAgent"]},
        ]
        return json.dumps({"cells": cells}, indent=indent, ensure_ascii=False)

    Path("n.ipynb").write_text(notebook("import autogen"), "utf-8")
    assert run("n.ipynb", "--write") == 1
    assert Path("n.ipynb").read_text("utf-8") == notebook("import agentflow as autogen")
    assert "n.ipynb[cell 4]:1: `SwarmAgent` is left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("imports", "caught", "flagged"),
    [
        ("import autogen, openai", "openai.RateLimitError", ["openai.RateLimitError"]),
        ("import autogen; from openai import APIError as Failed", "(KeyError, Failed)", ["Failed"]),
        ("import agentflow, openai", "(openai.APIError, agentflow.ModelError)", []),
        ("import openai", "openai.APIError", []),
        ("import autogen, openai", "KeyError", []),
    ],
)
def test_catching_only_the_openai_packages_errors_is_flagged(imports, caught, flagged):
    _, findings = migrated(f"{imports}\ntry: pass\nexcept {caught}: pass\n")
    assert [(line, text.split("`")[1]) for line, text in findings] == [(3, f"except {name}") for name in flagged]
