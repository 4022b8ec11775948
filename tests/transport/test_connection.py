"""A direct call's reading of responses, however they are framed and split."""

import asyncio
import itertools
import re
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow import ConfigError, ConversableAgent, ModelError, ModelUnavailable
from tests.support.exchanges import another_run, config_for, fetch
from tests.support.lab import eventually
from tests.support.limits import set_limits
from tests.support.wire import completion, tls_for

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\n"
BODY = completion("hello")
HELLO = OK + b"content-length: %d\r\n\r\n%b" % (len(BODY), BODY)


class Answering:
    """A server on the test's own loop, which lets the client read each piece before it sends the next."""

    def __init__(self, *pieces, closes=False, tls=None):
        self.pieces, self.closes, self.tls = pieces, closes, tls
        self.heads, self.connections = [], []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self.tls)
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await asyncio.gather(*self.connections)

    async def _serve(self, reader, writer):
        self.connections.append(asyncio.current_task())
        with suppress(ConnectionError, asyncio.IncompleteReadError), closing(writer):
            await self._answer(reader, writer)
            while not self.closes:
                await self._answer(reader, writer)
        with suppress(OSError):
            await writer.wait_closed()

    async def _answer(self, reader, writer):
        self.heads.append(await reader.readuntil(b"\r\n\r\n"))
        if length := re.search(rb"(?i)content-length: (\d+)", self.heads[-1]):
            await reader.readexactly(int(length[1]))
        for piece in self.pieces:
            writer.write(piece)
            await writer.drain()
            await passes()


async def passes():
    for _ in range(3):
        await asyncio.sleep(0)


async def connections_for_two_calls(*pieces, closes=False, text="hello"):
    async with Answering(*pieces, closes=closes) as server, another_run():
        for _ in range(2):
            assert await fetch(server.url) == text
            await passes()
            await passes()
    assert len(server.heads) == 2
    return len(server.connections)


def split(data, cuts):
    return [piece for start, end in itertools.pairwise([0, *sorted(cuts), None]) if (piece := data[start:end])]


def framed(framing, chunks):
    if framing == "length":
        return b"Content-Length: %d\r\n\r\n%b" % (sum(map(len, chunks)), b"".join(chunks))
    if framing == "close":
        return b"\r\n" + b"".join(chunks)
    body = b"".join(b"%x;note=1\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
    return b"Transfer-Encoding: chunked\r\n\r\n" + body + b"0\r\nx-request-id: trailer\r\n\r\n"


CUTS = st.sets(st.integers(0, 400))


@given(st.sampled_from(["length", "chunked", "close"]), st.text(min_size=1), CUTS, st.booleans(), CUTS)
def test_a_response_is_read_whole_wherever_it_is_split(framing, text, chunk_ends, has_hints, cuts):
    hints = b"HTTP/1.1 103 Early Hints\r\nContent-Encoding: gzip\r\n\r\n" * has_hints
    pieces = split(hints + OK + framed(framing, split(completion(text), chunk_ends)), cuts)
    count = asyncio.run(connections_for_two_calls(*pieces, closes=framing == "close", text=text))
    assert count == 1 + (framing == "close")


async def test_a_header_is_read_without_its_padding_and_a_trailer_is_no_header():
    data = b"HTTP/1.1 400 No\r\nRequest-Id: r1 \r\n" + framed("chunked", [b"no"])
    async with Answering(*split(data, range(len(data)))) as server:
        with pytest.raises(ModelError) as caught:
            await fetch(server.url)
    assert (caught.value.status, caught.value.request_id) == (400, "r1")


@given(st.sampled_from(["length", "chunked"]), CUTS, st.data())
def test_a_response_that_is_cut_off_is_an_error(framing, chunk_ends, data):
    whole = OK + framed(framing, split(BODY + b" " * 20, chunk_ends))

    async def check():
        async with Answering(whole[: data.draw(st.integers(0, len(whole) - 1))], closes=True) as server:
            with pytest.raises(ModelUnavailable, match="RemoteProtocolError"):
                await fetch(server.url)

    asyncio.run(check())


@pytest.mark.parametrize(
    "pieces",
    [
        [b"SSH-2.0-OpenSSH\r\n"],
        [b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: other\r\n\r\n"],
        [OK + b"content-length: 1\r\ncontent-length: 2\r\n\r\nab"],
        [OK + b"x: ", *[b"y" * 2**16] * 9],
    ],
    ids=["no http", "upgrade", "two lengths", "endless header"],
)
async def test_what_is_no_usable_response_is_an_error(pieces):
    async with Answering(*pieces) as server:
        with pytest.raises(ModelUnavailable, match="not valid HTTP"):
            await fetch(server.url)


async def test_bare_line_feeds_are_forgiven():
    assert await connections_for_two_calls(HELLO.replace(b"\r", b"")) == 1


@pytest.mark.parametrize("pieces", [[HELLO + HELLO], [HELLO, HELLO], [HELLO + b"junk"]])
async def test_more_than_was_asked_for_never_reaches_another_call(pieces):
    assert await connections_for_two_calls(*pieces) == 2


async def test_a_connection_that_the_server_will_close_is_not_reused():
    assert await connections_for_two_calls(HELLO.replace(OK, OK + b"connection: close\r\n")) == 2


async def test_large_bodies_cross_tls_both_ways(tls_server, trusted):
    body = "0123456789" * 500_000
    async with another_run():
        for _ in range(2):
            assert await fetch(f"{tls_server.url}/echo", body=body) == body
    assert tls_server.accepted == 1


async def test_a_body_over_tls_may_end_with_its_connection(authority, trusted):
    async with Answering(OK + b"\r\n" + BODY, closes=True, tls=tls_for(authority)) as server:
        assert await fetch(server.url) == "hello"


async def test_an_idle_connection_that_the_server_closed_is_replaced():
    async with Answering(HELLO, closes=True) as server, another_run():
        assert await fetch(server.url) == "hello"
        await asyncio.wait(server.connections)
        await passes()
        events = []
        await ConversableAgent("bot", llm_config=config_for(server.url)).a_ask("hi", on_event=events.append)
    assert "retry" not in [event.type for event in events]


async def test_a_connection_that_was_idle_too_long_is_closed(server, monkeypatch):
    set_limits(monkeypatch, IDLE_SECONDS=0)
    async with another_run():
        for _ in range(2):
            await fetch(f"{server.url}/echo")
        await eventually(lambda: (server.accepted, len(server.open)) == (2, 1))


async def test_a_proxy_that_refuses_the_tunnel_gets_no_key(trusted, monkeypatch):
    async with Answering(b"HTTP/1.1 407 Who\r\ncontent-length: 0\r\n\r\n", closes=True) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        with pytest.raises(ModelUnavailable, match=r"ProxyError.*407"):
            await fetch("https://model.test/echo")
    assert b"sk-secret" not in proxy.heads[0]


@pytest.mark.parametrize("header", [{"a b": "c"}, {"a": "b\r\nc: d"}, {"a": "b\0"}])
async def test_a_header_cannot_add_lines(server, header):
    with pytest.raises((ConfigError, ModelError), match="header"):
        await fetch(f"{server.url}/echo", default_headers=header)
    assert not server.accepted


def test_works_on_uvloop(tls_server, trusted):
    uvloop = pytest.importorskip("uvloop")
    assert uvloop.run(fetch(f"{tls_server.url}/echo")) == "hello"
