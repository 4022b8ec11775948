"""The load on a web service: many chats that stream, and a probe of its health route."""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections.abc import Callable
from contextlib import closing

from script import CALLS, REPLY

PROBE_SECONDS = 0.01
_LAST_CHUNK = b"\r\n0\r\n\r\n"


async def visit(port: int, count: int, milliseconds: int, warmed_up: Callable[[], None]) -> dict[str, float]:
    """The health route's latency while `count` chats stream."""
    await _chat(port, 0, 0)
    warmed_up()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        chats = asyncio.gather(*(_chat(port, number, milliseconds) for number in range(count)))
        latencies: list[float] = []
        while not chats.done():
            began = time.perf_counter()
            writer.write(b"GET /health HTTP/1.1\r\nhost: service\r\n\r\n")
            await reader.readuntil(b'"ok"')
            latency = time.perf_counter() - began
            # The probes that were due meanwhile count too. Without them, a long stall would be one sample.
            latencies += [latency - late * PROBE_SECONDS for late in range(math.ceil(latency / PROBE_SECONDS))]
            await asyncio.sleep(-latency % PROBE_SECONDS)
        await chats
    latencies.sort()
    return {"p50": latencies[len(latencies) // 2], "p99": latencies[len(latencies) * 99 // 100]}


async def _chat(port: int, number: int, milliseconds: int) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(f"POST /chat/{number}/{milliseconds} HTTP/1.1\r\nhost: service\r\n\r\n".encode())
        body = bytearray()
        while not body.endswith(_LAST_CHUNK):
            if not (data := await reader.read(2**16)):
                raise RuntimeError("a stream was cut off")
            body += data
    if b"".join(re.findall(rb"data: (.*)\n\n", body)).decode() != REPLY * CALLS:
        raise RuntimeError("tokens were lost")
