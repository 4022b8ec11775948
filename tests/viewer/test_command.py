import argparse
import socket
import sys
from pathlib import Path

import pytest

import agentflow
from agentflow._viewer import command


def parsed(*options):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(options, argparse.Namespace(store="runs.db"))


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv(command.TOKEN_VARIABLE, raising=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "0.0.0.0"], "not a loopback address"),
        (["--host", "::"], "not a loopback address"),
        (["--host", ""], "not a loopback address"),
        (["--allow-host", "runs.example"], "not a loopback address"),
        (["--token", ""], "at least 16"),
        (["--port", "65536"], "--port"),
        (["--scope", ""], "--scope"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        command.access_from(parsed(*options))


def test_the_token_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv(command.TOKEN_VARIABLE, "a-long-enough-secret")
    access = command.access_from(parsed("--host", "0.0.0.0"))
    assert (access.token, access.any_address) == ("a-long-enough-secret", True)
    assert "secret" not in repr(access)


def test_a_missing_store_is_not_created():
    with pytest.raises(agentflow.AgentflowError, match=r"runs\.db"):
        command.run(parsed("--port", "0"))
    assert list(Path().iterdir()) == []


def test_a_taken_port_is_named():
    agentflow.initiate_chats([], store="runs.db")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with pytest.raises(ValueError, match=f"port {port}"):
            command.run(parsed("--port", port))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(ValueError, match=r"agentflow-chats\[server\]"):
        command.run(parsed())
