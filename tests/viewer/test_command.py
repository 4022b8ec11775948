import socket
import sys
from pathlib import Path

import httpx
import pytest

import agentflow
from agentflow.__main__ import main
from tests.support.python import run_python
from tests.viewer.harness import serving
from tests.viewer.test_app import client_of


@pytest.fixture
def refusal(capsys):
    def run(*options):
        assert main(["ui", "--store", "runs.db", *options]) != 0
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--token", ""], "at least 16"),
        (["--port", "65536"], "--port"),
        (["--scope", ""], "--scope"),
    ],
)
def test_bad_options_are_refused(refusal, options, cause):
    assert cause in refusal(*options)


def test_the_token_can_come_from_the_environment(monkeypatch):
    agentflow.initiate_chats([], store="runs.db")
    monkeypatch.setenv("AGENTFLOW_UI_TOKEN", "a-long-enough-secret")
    with serving("runs.db") as link, httpx.Client(trust_env=False) as client:
        assert "secret" not in link
        assert client.get(f"{link}api/runs", headers={"Authorization": "Bearer a-long-enough-secret"}).is_success


def test_each_viewer_makes_its_own_token_and_prints_it_in_the_link():
    agentflow.initiate_chats([], store="runs.db", run_id="payroll")
    with serving("runs.db") as link, httpx.Client(trust_env=False) as client:
        url, token = link.split("#token=")
        assert client.get(f"{url}api/runs").status_code == 401
        assert "payroll" in client.get(f"{url}api/runs", headers={"Authorization": f"Bearer {token}"}).text
    with serving("runs.db") as other:  # Ctrl-C comes as soon as the link is printed.
        assert token not in other


def test_a_missing_store_is_not_created(refusal):
    assert "runs.db" in refusal("--port", "0")
    assert list(Path().iterdir()) == []


def test_a_taken_port_is_named(refusal):
    agentflow.initiate_chats([], store="runs.db")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"port {port}" in refusal("--port", port)


def test_the_missing_extra_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "agentflow-chats[server]" in refusal()


@pytest.mark.anyio
async def test_a_run_of_the_command_line_is_known_by_its_file_and_flow():
    Path("notes.py").write_text("import agentflow\n\n@agentflow.flow\ndef digest():\n    return 1\n")
    assert (
        run_python("-m", "agentflow", "run", "notes.py:digest", "--store", "runs.db", "--run-id", "a").returncode == 0
    )
    async with agentflow.Store("runs.db") as store, client_of(store) as client:
        [hit] = (await client.get("/api/search", params={"q": "digest"})).json()["hits"]
        assert (hit["place"], "".join(hit["excerpt"])) == ("flow", "notes.py:digest")
        assert (await client.get("/api/run", params={"run": "a"})).json()["plan"]["flow"] == "notes.py:digest"
