"""Orders of events inside the pool of direct connections, which no server can bring about on purpose."""

import asyncio
from unittest.mock import Mock

import httpx
import pytest

from agentflow._http import connection, direct, open_response
from tests.support.exchanges import another_run, fetch

pytestmark = pytest.mark.anyio


async def test_the_server_waits_for_a_slow_reader():
    line, wire = connection.Connection(), Mock(**{"is_closing.return_value": False})
    line.connection_made(wire)
    request = asyncio.create_task(line.request(b""))
    await asyncio.sleep(0)
    for piece in (b"HTTP/1.1 200 OK\r\n\r\n", *[b"x" * 2**18] * 5):
        line.data_received(piece)
    await request
    assert (wire.pause_reading.called, wire.resume_reading.called) == (True, False)
    assert len(await line.read()) == 5 * 2**18
    assert wire.resume_reading.called


async def test_calls_that_wait_to_connect_take_the_connections_that_come_free(server, monkeypatch):
    async def post(text):
        request = httpx.Request("POST", f"{server.url}/echo", json={"messages": [{"content": text}]})
        return await open_response(request)

    async def echo(text):
        response = await post(text)
        await response.aread()
        return response.json()["choices"][0]["message"]["content"]

    async with another_run():
        first = await post("first")
        monkeypatch.setattr(direct, "OPENINGS_PER_ROUND", 0)
        given_up, unlucky, *others = [asyncio.create_task(echo(str(n))) for n in range(5)]
        await asyncio.sleep(0)
        given_up.cancel()
        await first.aread()
        unlucky.cancel()  # it has just been handed the connection, and must pass it on
        assert await asyncio.gather(*others) == ["2", "3", "4"]
    assert (server.accepted, len(server.seen)) == (1, 4)


async def test_calls_that_waited_for_one_lookup_do_not_all_connect_in_one_round(server, monkeypatch):
    async def slow_lookup(*arguments, original=direct.single_flight):
        addresses = await original(*arguments)
        await everyone.wait()
        return addresses

    def counted(*arguments, original=direct.start_connection, **options):
        this_round.append(None)
        sizes.append(len(this_round))
        asyncio.get_running_loop().call_soon(this_round.pop)
        return original(*arguments, **options)

    everyone, this_round, sizes = asyncio.Barrier(20), [], []
    monkeypatch.setattr(direct, "single_flight", slow_lookup)
    monkeypatch.setattr(direct, "start_connection", counted)
    monkeypatch.setattr(direct, "LOOKUP_SECONDS", 0)
    async with another_run():
        assert await asyncio.gather(*(fetch(f"{server.url}/echo", body="a") for _ in range(20))) == ["a"] * 20
    assert max(sizes) <= 2 * direct.OPENINGS_PER_ROUND
