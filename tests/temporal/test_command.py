"""`agentflow worker`, and the example that starts it."""

import json
import os
import re
import socket
import subprocess
import sys

import httpx
import pytest

from agentflow.__main__ import main
from tests.support.programs import free_port, need
from tests.temporal.servers import ROOT


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["here"], "as MODULE:NAME"),
        (["nowhere.at_all:runtime"], "no module 'nowhere.at_all'"),
        (["here:none"], "no Runtime called 'none'. It has: local."),
        (["here.py:local"], "needs a Runtime with engine="),
        (["here:local", "--max-chats", "0"], "--max-chats must be"),
    ],
)
def test_a_bad_command_names_its_cause(arguments, words, tmp_path, monkeypatch, capsys):
    (tmp_path / "here.py").write_text("import agentflow\nlocal = agentflow.Runtime({}, store='runs.db')")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main(["worker", *arguments]) == 2
    sys.modules.pop("here", None)
    assert words in capsys.readouterr().err


@pytest.mark.temporal
def test_the_cluster_example_serves_a_run_and_leaves_nothing_behind(lab):
    need("temporal"), need("postgres")
    port, said = free_port(), ""
    environment = os.environ | {"OPENAI_API_KEY": "lab-key", "OPENAI_BASE_URL": lab.url}
    command = [sys.executable, ROOT / "examples" / "cluster.py", "--port", str(port)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as cluster:
        try:
            while "Uvicorn running" not in said:
                line = cluster.stdout.readline()
                assert line, said
                said += line
            events = approve_a_run(port)
        finally:
            cluster.terminate()
            said += cluster.communicate()[0]
    assert (events[-1]["status"], events[-2]["chat_id"], events[-2]["status"]) == ("done", "report", "done")
    assert cluster.returncode == 0, said
    ports = {port, *map(int, re.findall(r"(?:Temporal is at |@)127\.0\.0\.1:(\d+)", said))}
    workers = re.findall(r"kill -9 (\d+)", said)
    assert (len(ports), len(workers)) == (3, 2)
    for each in ports:
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", each)) != 0
    assert [pid for pid in workers if os.path.exists(f"/proc/{pid}")] == []


def approve_a_run(port):
    events, start = [], {"flow": "diligence", "run_id": "r", "inputs": {"company": "Initech"}}
    options = {"headers": {"X-Tenant": "acme"}, "timeout": 60, "trust_env": False}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client:
        client.post("/runs", json=start).raise_for_status()
        with client.stream("GET", "/runs/r/events") as stream:
            for line in stream.iter_lines():
                if line.startswith("data:"):
                    events.append(event := json.loads(line.removeprefix("data:")))
                    if event["type"] == "question":
                        answer = {"question_id": event["question"]["id"], "answer": "yes"}
                        client.post("/runs/r/answers", json=answer).raise_for_status()
    return events
