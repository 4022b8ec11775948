"""No framework and no HTTP library: the floor. It handles no errors and stores nothing."""

import asyncio
import json
import os
import ssl
from contextlib import closing
from urllib.parse import urlsplit

from script import CALLS, INSTRUCTIONS, MODEL

from . import Base

_HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nhost: model\r\ncontent-length: %d\r\n\r\n"


class Contestant(Base):
    def __init__(self, **setup):
        super().__init__(**setup)
        self._url = urlsplit(os.environ["OPENAI_BASE_URL"])
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None

    async def chat(self, opening, calls=CALLS):
        return [reply async for reply in self._converse(opening, calls, stream=False)][-1]

    def stream(self, opening):
        return self._converse(opening, CALLS, stream=True)

    async def _converse(self, opening, calls, *, stream):
        reader, writer = await asyncio.open_connection(self._url.hostname, self._url.port, ssl=self._tls)
        said = [opening]
        with closing(writer):
            for call in range(calls):
                messages = [{"role": "system", "content": list(INSTRUCTIONS.values())[call % 2]}]
                messages += [
                    {"role": ("user", "assistant")[(call - at) % 2], "content": t} for at, t in enumerate(said)
                ]
                body = json.dumps({"model": MODEL, "messages": messages, "stream": stream}).encode()
                writer.write(_HEAD % len(body) + body)
                pieces = []
                async for piece in (_tokens if stream else _reply)(reader):
                    pieces.append(piece)
                    yield piece
                said.append("".join(pieces))

    async def graph(self, nodes, limit):
        async def run(node):
            for earlier in node.prerequisites:
                await tasks[earlier]
            await self.chat(node.opening, 1)

        tasks = [asyncio.create_task(run(node)) for node in nodes]
        await asyncio.gather(*tasks)


async def _reply(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(int(head.rpartition(b":")[2]))
    yield json.loads(body)["choices"][0]["message"]["content"]


async def _tokens(reader):
    rest = b""
    while rest != b"\r\n0\r\n\r\n":
        *events, rest = (rest + await reader.read(2**16)).split(b"\n\n")
        for event in events:
            data = event.partition(b"data: ")[2]
            for choice in json.loads(data)["choices"] if data != b"[DONE]" else ():
                if token := choice["delta"].get("content"):
                    yield token
