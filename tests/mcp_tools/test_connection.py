import asyncio
import os
import shlex
import sys
import threading
from functools import partial
from pathlib import Path

import mcp
import pytest

from agentflow import ConfigError, ConversableAgent
from agentflow.mcp import ServerError, connect
from agentflow.testing import ScriptedModel
from tests.support.lab import eventually
from tests.support.programs import free_port
from tests.support.wire import WireServer

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert "agentflow-mcp" not in [thread.name for thread in threading.enumerate()]


def tool(server, name):
    caller, executor = ConversableAgent("caller", llm_config=ScriptedModel().llm_config), ConversableAgent("executor")
    server.register(caller=caller, executor=executor, tools=[name])
    [function] = executor.function_map.values()
    return function


def is_running(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


async def test_calls_run_at_once_and_from_any_loop(address):
    async with connect(address) as server:
        assert server.tools[:2] == ["add", "shop.refuse"]
        meet = partial(tool(server, "meet"), party=6)
        elsewhere = asyncio.to_thread(lambda: asyncio.run(meet()))
        assert await asyncio.gather(elsewhere, *(meet() for _ in range(5))) == ["met"] * 6
        with pytest.raises(ServerError, match="out of stock"):
            await tool(server, "shop.refuse")()
        assert await tool(server, "picture")() == "[image 1]"


async def test_cancelling_stops_the_tool_and_closing_fails_the_calls_in_flight(address):
    async with connect(address) as server:
        hang = tool(server, "hang")
        cancelled, cut_off = (asyncio.create_task(hang(mark=mark)) for mark in "ab")
        await eventually(lambda: Path("a.started").exists() and Path("b.started").exists())
        cancelled.cancel()
        await eventually(Path("a.stopped").exists)
        assert await tool(server, "add")(a=1, b=2) == "3"
        assert not cut_off.done()
    with pytest.raises(ServerError, match="may or may not have done"):
        await cut_off
    with pytest.raises(ServerError, match="not connected"):
        await hang(mark="c")


async def test_a_call_past_the_timeout_fails_and_the_next_one_works(command):
    async with connect(command) as server:
        server._connection._timeout = 0.2  # starting the server takes longer
        with pytest.raises(ServerError, match=r"`timeout` of 0\.2 seconds\. The tool may or may not"):
            await tool(server, "hang")(mark="a")
        server._connection._timeout = None
        assert await tool(server, "add")(a=1, b=2) == "3"


def test_a_command_gets_its_folder_and_only_its_own_variables_and_ends_with_the_block(own_command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    Path("a folder").mkdir()
    with (
        pytest.raises(KeyError),
        connect(shlex.join(map(str, own_command)), env={"TEAM": "blue"}, cwd="a folder") as server,
    ):
        pid, *values = (asyncio.run(tool(server, "variable")(name=name)) for name in ("pid", "TEAM", "OPENAI_API_KEY"))
        asyncio.run(tool(server, "add")(a=1, b=2))
        raise KeyError
    assert (values, Path("a folder/added").read_text(), is_running(pid)) == (["blue", "unset"], "1 2\n", False)


async def test_a_command_that_dies_fails_its_call_and_is_started_again(command):
    async with connect(command) as server:
        with pytest.raises(ServerError, match="dropped the connection"):
            await tool(server, "die")()
        assert len(set(await asyncio.gather(*(tool(server, "variable")(name="pid") for _ in range(3))))) == 1


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_http_server_gets_the_headers_and_may_restart(http_server, monkeypatch, mode):
    monkeypatch.setattr(mcp, "Client", partial(mcp.Client, mode=mode))  # the older protocol has sessions
    async with connect(http_server.url, headers={"Authorization": "Bearer key"}) as server:
        with pytest.raises(ServerError, match="dropped the connection"):
            await tool(server, "die")()
        http_server.stop()
        with pytest.raises(ServerError, match="cannot be reached"):
            await tool(server, "add")(a=1, b=2)
        await asyncio.to_thread(http_server.start)
        assert await tool(server, "header")(name="authorization") == "Bearer key"


SILENT = [sys.executable, "-c", "import os, sys; open(f'{os.getpid()}.pid', 'w').close(); sys.stdin.read()"]


async def test_a_command_that_never_answers_times_out():
    with pytest.raises(ServerError, match="did not answer"):
        await connect(SILENT, timeout=0.2).__aenter__()


async def test_cancelling_while_connecting_ends_the_command():
    task = asyncio.create_task(connect(SILENT).__aenter__())
    [file] = await eventually(lambda: list(Path().glob("*.pid")))
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), is_running(file.stem)) == (True, False)


def test_a_failure_to_connect_names_the_server_but_no_secret():
    nobody = f"127.0.0.1:{free_port()}"
    with WireServer() as web:
        for address, cause in [
            (["no-such-program", "hunter2"], "no-such-program.*No such file"),
            ([sys.executable, "-c", "'hunter2'"], "python.*closed"),
            (f"http://me:hunter2@{nobody}/hunter2?key=hunter2", f"http://{nobody} cannot be connected to"),
            (f"{web.url}/echo?key=hunter2", f"{web.url} cannot be connected to"),
            (f"{web.url}/deny?key=hunter2", "HTTP 401. Check the key"),
        ]:
            with pytest.raises(ServerError, match=f"(?i){cause}") as caught, connect(address):
                pass
            assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("server", "options", "cause"),
    [
        ("", {}, "a URL, or a command"),
        (None, {}, "a URL, or a command"),
        (["run", 1], {}, "cannot be read"),
        ("run 'hunter2", {}, "closing quotation"),
        ("ws://127.0.0.1:1/hunter2", {}, "must look like"),
        ("http://127.0.0.1:hunter2/", {}, "must look like"),
        ("http://127.0.0.1:1", {"headers": {"Key": "hunter2\n"}}, "header Key"),
        ("http://127.0.0.1:1", {"env": {"A": "b"}}, "takes `headers`"),
        ("run", {"headers": {"A": "b"}}, "takes `env`"),
        ("run", {"env": {"KEY": None}}, "KEY must be a str"),
        ("run", {"timeout": 0}, "`timeout`"),
    ],
)
def test_bad_arguments_are_refused_at_once(server, options, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        connect(server, **options)
    assert "hunter2" not in str(caught.value)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ImportError, match=r"agentflow-chats\[mcp\]"):
        connect("run")
