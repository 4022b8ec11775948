"""The package as users get it: installed outside the checkout, with no extras."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project.test_docs import blocks
from tests.support.programs import need

ROOT = Path(__file__).parents[2]

FIRST_USES = {
    "server": "agentflow.fastapi",
    "mcp": "with agentflow.mcp.connect(['true']): pass",
    "otel": "agentflow.otel.instrument()",
    "temporal": "agentflow.temporal",
    "postgres": "agentflow.initiate_chats([], store='postgresql://127.0.0.1:1/none')",
    "redis": "agentflow.Cache.redis(redis_url='redis://127.0.0.1:1').get('key')",
}


def run(*command, **options):
    ran = subprocess.run(command, capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "agentflow", copy / "agentflow", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def wheel_of(source):
    run(need("uv"), "build", "--python", sys.executable, source)
    return next((source / "dist").glob("*.whl"))


def git_url_of(source):
    git = [need("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run(*git, *arguments)
    return f"git+{source.as_uri()}"


@pytest.mark.build
@pytest.mark.timeout(600)
@pytest.mark.parametrize("package", [wheel_of, git_url_of])
def test_it_installs_and_runs_the_readmes_programs(package, source, lab, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(need("uv"), "venv", "--python", sys.executable, "env")
    run(need("uv"), "pip", "install", "--python", tmp_path / "env/bin/python", package(source))
    installed = Path(run("env/bin/python", "-c", "import agentflow; print(agentflow.__path__[0], end='')"))
    assert installed.is_relative_to(tmp_path / "env")
    assert files_in(installed) == files_in(source / "agentflow")

    lab.config("gpt-5.4-mini", lambda _: "Go ahead.")
    environment = os.environ | {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": lab.url}
    Path("decide.py").write_text(blocks(ROOT / "README.md", "python")[0])
    for _ in range(2):
        assert (run("env/bin/python", "decide.py", env=environment), lab.calls) == ("Go ahead.\n", 3)

    Path("examples").mkdir()
    shutil.copy(ROOT / "examples/autogen_script.py", "examples")
    execute, resume = re.findall(r"^uv run agentflow (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    for command in (execute, resume):
        printed = run("env/bin/agentflow", *shlex.split(command), env=environment)
        assert (printed.splitlines()[-1], lab.calls) == ("Slogan for green tea: Go ahead.", 6)

    for extra, use in FIRST_USES.items():
        ran = subprocess.run(["env/bin/python", "-c", f"import agentflow\n{use}"], capture_output=True, text=True)
        assert f"[{extra}]" in ran.stderr


def test_building_agents_loads_nothing_heavy(lab):
    config = {"model": "m", "base_url": lab.url, "api_key": "k"}
    program = f"import sys, agentflow; agentflow.AssistantAgent('a', llm_config={config}); print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", program).split())
    assert loaded & {"httpx", "aiosqlite", "genai_prices", "httptools", "fastapi", "psycopg", "json5"} == set()
