"""A Runtime's memory as runs finish, and as runs pile up that wait for a person. Exits 1 if it grows with them.

Each run streams one reply from a model on loopback, and has a reader of its events. The baseline is taken after a
fifth of the runs, when caches and SQLite's page cache are full.
"""

import argparse
import asyncio
import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from agentflow import ConversableAgent, Runtime

AT_ONCE = 50
MOST_OBJECTS_PER_RUN = 0.5
MOST_MEMORY_RATIO = 1.15

CHUNKS = [{"choices": [{"index": 0, "delta": {"content": "word "}}]}] * 10 + [
    {
        "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 10, "completion_tokens": 10},
    }
]
BODY = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in CHUNKS) + "data: [DONE]\n\n"
RESPONSE = f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: {len(BODY)}\r\n\r\n{BODY}".encode()


async def model(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            writer.write(RESPONSE)
    writer.close()


def flows(port):
    config = {"model": "any", "base_url": f"http://127.0.0.1:{port}/v1", "api_key": "none", "price": [0, 0]}
    lead = ConversableAgent("lead", llm_config=False, human_input_mode="NEVER")
    writer = ConversableAgent("writer", llm_config={"config_list": [config]}, human_input_mode="NEVER")
    boss = ConversableAgent("boss", llm_config=False, human_input_mode="ALWAYS")
    draft = {"sender": lead, "recipient": writer, "message": "Write on {topic}.", "max_turns": 1}
    review = {"sender": lead, "recipient": boss, "message": "Approve?", "max_turns": 1}
    return {"done": [draft], "waiting": [draft, review]}


def resident_mb():
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


async def sample():
    await asyncio.sleep(0.3)
    # asyncio keeps up to 100 cancelled timers, with all that their contexts hold. More than that makes it drop them.
    for _ in range(1000):
        asyncio.get_running_loop().call_later(3600, print).cancel()
    await asyncio.sleep(0.01)
    gc.collect()
    return resident_mb(), len(gc.get_objects()), threading.active_count()


async def make_runs(runtime, flow, numbers):
    async def client():
        for number in numbers:
            run = await runtime.start(flow, inputs={"topic": f"topic {number} " * 100}, scope=f"tenant {number}")
            async for event in run.events():
                if event.type == "run_waiting":
                    break

    await asyncio.gather(*(client() for _ in range(AT_ONCE)))


async def measure(status, count, *, judges_memory):
    server = await asyncio.start_server(model, "127.0.0.1", 0)
    with tempfile.TemporaryDirectory() as folder:
        async with server, Runtime(flows(server.sockets[0].getsockname()[1]), Path(folder, "runs.db")) as runtime:
            warm, began = count // 5, time.perf_counter()
            await make_runs(runtime, status, iter(range(warm)))
            mb_before, objects_before, threads_before = await sample()
            await make_runs(runtime, status, iter(range(warm, count)))
            mb, objects, threads = await sample()
            seconds = time.perf_counter() - began
            stored = len(await runtime.store.runs(status=status, limit=count + 1))
    per_run = (objects - objects_before) / (count - warm)
    print(
        f"{stored:,} runs {status}: {mb_before:.1f} MB after {warm:,}, {mb:.1f} MB after all (x{mb / mb_before:.2f}); "
        f"{per_run:.3f} objects kept per run; {threads} threads; {count / seconds:.0f} runs/s"
    )
    is_flat = mb / mb_before <= MOST_MEMORY_RATIO and per_run <= MOST_OBJECTS_PER_RUN and threads <= threads_before
    return stored == count and (is_flat or not judges_memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="500 runs of each kind, checking only that they are stored"
    )
    parser.add_argument("--only", choices=["done", "waiting"])
    arguments = parser.parse_args()
    if arguments.only:
        # A quick run ends before the connection pool has reached its size.
        count = 500 if arguments.quick else 10_000
        return not asyncio.run(measure(arguments.only, count, judges_memory=not arguments.quick))
    # A process each, so that the second cannot grow into what the first has freed.
    codes = [subprocess.call([sys.executable, *sys.argv, "--only", status]) for status in ("done", "waiting")]
    return any(codes)


if __name__ == "__main__":
    os.environ["no_proxy"] = "127.0.0.1"
    sys.exit(int(main()))
