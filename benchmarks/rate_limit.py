"""Many chats against a server that limits its rate: do all finish, how near the limit, and how many are refused?

    python benchmarks/rate_limit.py [--quick]

It runs twice: with the limit stated in the config, and with the limit left for the 429s to reveal.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import re
import sys
import time
from contextlib import suppress
from typing import Any

import agentflow

CALLS_PER_CHAT = 4
LATENCY = 0.2
LEAST_OF_RATE = 0.9
MOST_REFUSED = 0.05

REPLY = {
    "model": "limited",
    "choices": [{"message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 1},
}


class LimitedServer:
    """A token bucket that holds one second's requests."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self.accepted: list[float] = []
        self.refused = 0
        self._tokens, self._filled = float(rate), time.monotonic()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
                if self._admit():
                    await asyncio.sleep(LATENCY)
                    writer.write(_response("200 OK", REPLY))
                else:
                    self.refused += 1
                    writer.write(_response("429 Too Many Requests\r\nRetry-After: 1", {"error": "Slow down."}))
        writer.close()

    def _admit(self) -> bool:
        now = time.monotonic()
        self._tokens, self._filled = min(self.rate, self._tokens + (now - self._filled) * self.rate), now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        self.accepted.append(now)
        return True


def _response(status: str, payload: dict[str, Any]) -> bytes:
    body = json.dumps(payload)
    return f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


async def measure(chats: int, rate: int, *, stated: bool, judges_rate: bool) -> bool:
    server = LimitedServer(rate)
    async with await asyncio.start_server(server.serve, "127.0.0.1", 0, backlog=4096) as listener:
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
        config = {"model": "limited", "base_url": url, "api_key": "none", "price": [0, 0]}
        config |= {"requests_per_minute": rate * 60} if stated else {}
        bot = agentflow.ConversableAgent("bot", llm_config=config, human_input_mode="NEVER")
        user = agentflow.ConversableAgent("user", llm_config=False, human_input_mode="NEVER", default_auto_reply="more")
        entry = {"sender": user, "recipient": bot, "message": "hi", "max_turns": CALLS_PER_CHAT, "silent": True}
        queue = [entry | {"chat_id": number} for number in range(chats)]
        results = await agentflow.a_initiate_chats(queue, max_concurrency=chats, on_error="continue")
    done = sum(result.status == "done" for result in results.values())
    # Without a stated limit, the bucket's opening contents go at once and would flatter the rate.
    steady = server.accepted[0 if stated else rate :]
    of_rate = (len(steady) - 1) / (steady[-1] - server.accepted[0]) / rate
    refused = server.refused / (server.refused + len(server.accepted))
    label = "stated" if stated else "learned"
    print(f"limit {label:7}  {done}/{chats} chats done  {of_rate:.1%} of {rate}/s  {refused:.1%} of requests refused")
    return done == chats and (not (stated and judges_rate) or (of_rate >= LEAST_OF_RATE and refused < MOST_REFUSED))


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="100 chats, checking only that they finish")
    quick = parser.parse_args().quick
    passed = [
        await measure(100 if quick else 500, 100, stated=stated, judges_rate=not quick) for stated in (True, False)
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
