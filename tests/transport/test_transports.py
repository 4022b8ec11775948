import asyncio
import os
import socket
import ssl
import sys
import threading
from contextlib import suppress

import pytest

from agentflow import (
    Budget,
    ConfigError,
    ConversableAgent,
    ModelError,
    ModelTimeout,
    ModelUnavailable,
    a_initiate_chats,
)
from tests.support.exchanges import another_run, check_cancelling, config_for, fetch, fetch_sync
from tests.support.lab import entry, eventually
from tests.support.programs import free_port
from tests.support.python import run_python
from tests.support.wire import WireServer, tls_for

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["direct", "proxied"])
def url(request, server, monkeypatch):
    """Where `server` answers: at its own address, or as the proxy, which alone sees the name model.test."""
    if request.param == "direct":
        return server.url
    monkeypatch.setenv("HTTP_PROXY", server.url)
    return "http://model.test"


async def test_sends_the_request_as_it_is(server):
    assert await fetch(f"{server.url}/echo?v=a%26b", body="héllo") == "héllo"
    [seen] = server.seen
    assert (seen["target"], seen["headers"]["authorization"]) == ("/echo/chat/completions?v=a%26b", "Bearer sk-secret")


async def test_decodes_a_compressed_body(server, url):
    assert await fetch(f"{url}/gzip", body="x" * 100_000) == "x" * 100_000


async def test_does_not_follow_a_redirect(server, url):
    with pytest.raises(ModelError, match="307"):
        await fetch(f"{url}/redirect")
    assert len(server.seen) == 1


async def test_many_calls_fly_at_once_and_keep_their_connections_until_the_resources_close(server, url):
    server.together = threading.Barrier(150)
    async with another_run():
        for _ in range(2):
            replies = await asyncio.gather(*(fetch(f"{url}/together", body=str(n)) for n in range(150)))
            assert replies == [str(n) for n in range(150)]
        assert 150 <= len(server.open) == server.accepted < 200
    await eventually(lambda: not server.open)


async def test_certificates_are_read_once_and_off_the_loop(tls_server, trusted, monkeypatch):
    def load(context, *paths, original=ssl.SSLContext.load_verify_locations):
        threads.append(threading.current_thread())
        original(context, *paths)

    threads = []
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", load)
    await asyncio.gather(*(fetch(f"{tls_server.url}/echo") for _ in range(20)))
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


async def test_sync_calls_each_close_their_connection(server, url):
    for _ in range(3):
        assert fetch_sync(f"{url}/echo") == "hello"
        await eventually(lambda: not server.open)


@pytest.mark.parametrize("how", ["anyio", "asyncio"])
@pytest.mark.parametrize("path", ["/hang", "/half"])
async def test_cancelling_leaves_nothing_behind(server, url, path, how):
    await check_cancelling(server, path, how, url=url)


@pytest.mark.parametrize("path", ["/hang", "/half"])
async def test_cancelling_over_tls_leaves_nothing_behind(tls_server, trusted, path):
    await check_cancelling(tls_server, path, "anyio")


async def test_a_refused_connection_is_a_connect_error():
    with pytest.raises(ModelUnavailable, match="ConnectError"):
        await fetch(f"http://127.0.0.1:{free_port()}/echo")


async def test_a_handshake_that_never_ends_is_a_connect_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(ModelTimeout, match="ConnectTimeout"):
        await fetch(f"https://127.0.0.1:{silent.getsockname()[1]}/echo", connect=0.1)


@pytest.mark.parametrize("path", ["/drop", "/cut"])
async def test_a_broken_reply_is_a_transport_error_and_the_next_call_works(server, url, path):
    async with another_run():
        with pytest.raises(ModelUnavailable, match="connection broke"):
            await fetch(url + path)
        assert await fetch(f"{url}/echo") == "hello"


async def test_a_key_with_a_line_break_is_not_quoted(server, url):
    with pytest.raises((ConfigError, ModelError), match="line break") as caught:
        await fetch(f"{url}/echo", api_key=lambda: "sk-secret\nmore")
    assert "sk-secret" not in str(caught.value)
    assert caught.value.__context__ is None and not server.seen


async def test_another_protocol_is_refused(server):
    with pytest.raises(ConfigError, match="base_url"):
        await fetch(f"ftp://127.0.0.1:{server.port}/echo")


FORKING = """
import asyncio, os, signal, sys
from tests.support.exchanges import fetch

def call(body):
    signal.alarm(30)
    print(asyncio.run(fetch(sys.argv[1], body=body)), flush=True)

call("before")
for generation in ("child", "grandchild"):
    if pid := os.fork():
        os.waitpid(pid, 0)
        break
    call(generation)
call("after")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_works_on_both_sides_of_a_fork(server):
    done = run_python("-c", FORKING, f"{server.url}/echo")
    assert done.stdout.split() == ["before", "child", "grandchild", "after", "after", "after"]


async def test_cancelling_during_the_handshake_closes_the_connection():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(20)
        task = asyncio.create_task(fetch(f"https://127.0.0.1:{silent.getsockname()[1]}/echo", connect=None))
        with (await asyncio.to_thread(silent.accept))[0] as connection:
            connection.settimeout(20)
            assert await asyncio.to_thread(connection.recv, 65536)
            task.cancel()
            await asyncio.wait([task])
            assert await asyncio.to_thread(connection.recv, 65536) == b""


async def test_closing_a_response_unread_closes_its_connection(server, url):
    async with another_run():
        with pytest.raises(ModelError, match="max_response_bytes"):
            await fetch(f"{url}/flood", max_response_bytes=10)
        await eventually(lambda: not server.open)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the socket through /proc")
async def test_a_silent_connection_is_probed_before_a_router_would_drop_it(server, url):
    found = []
    async with another_run():
        await fetch(f"{url}/echo")
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as own:
                if own.getpeername() == ("127.0.0.1", server.port):
                    is_on = own.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                    found.append((is_on, own.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)))
    assert found == [(1, 60)]


@pytest.mark.parametrize("route", ["direct", "proxied"])
@pytest.mark.parametrize("options", [{}, {"store": "runs.db"}], ids=["in memory", "stored"])
async def test_a_call_that_is_overtaken_while_connecting_is_not_sent_or_charged(
    authority, trusted, proxy, monkeypatch, route, options
):
    """The second call's handshake is held until the first call has been refused."""

    class Overtaking(WireServer):
        def finish_request(self, connection, address):
            if both_have_connected and both_have_connected.pop().wait(30):
                was_refused.wait(30)
            super().finish_request(connection, address)

    def on_event(event):
        if event.type == "retry":
            was_refused.set()

    both_have_connected, was_refused = [threading.Barrier(2)] * 2, threading.Event()
    host = "127.0.0.1" if route == "direct" else "model.test"
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    with Overtaking(tls_for(authority, host)) as server:
        config = config_for(f"https://{host}:{server.port}/limited", max_retries=1, stream=False)
        user, bot = ConversableAgent("user", human_input_mode="NEVER"), ConversableAgent("bot", llm_config=config)
        queue = [entry(user, bot, str(number), chat_id=number) for number in range(2)]
        results = await a_initiate_chats(queue, budget=Budget(calls=3), on_event=on_event, **options)
    assert [result.summary for result in results.values()] == ["0", "1"]
    # The held connection was closed unused, so no request came on it.
    assert (len(server.seen), server.unused) == (3, 1)
