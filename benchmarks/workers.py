"""What Temporal adds to each chat, and what a second worker gains: python benchmarks/workers.py

The local engine uses the same PostgreSQL. This starts both servers and a model that answers at once, all on loopback.
CPU times need Linux.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import httpx
from cpu import cpu_seconds

from agentflow import ConversableAgent, Runtime
from agentflow.temporal import Temporal

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "examples"))

import cluster_servers as servers  # noqa: E402

TOOL_SECONDS = 0.05


class Sizes(NamedTuple):
    at_once: int
    in_line: int
    with_tools: int


class Figures(NamedTuple):
    cpu: float
    """Milliseconds a chat, over all the processes that the engine uses."""
    tools_wall: float
    tools_cpu: list[float]
    """Seconds, of each worker."""


def crunch() -> str:
    """It holds the interpreter's lock, so a process runs one at a time."""
    until = time.thread_time() + TOOL_SECONDS
    while time.thread_time() < until:
        sum(range(10_000))
    return "[wait 0] Crunched."


def chats(inputs: dict) -> list[dict]:
    """One model call each: all at once, or each after the one before. With `tools`, a tool's result is its prompt."""
    model = {"model": "bench", "base_url": os.environ["BENCH_MODEL"] + "/v1", "api_key": "none", "price": [0, 0]}
    user = ConversableAgent("user", llm_config=False, human_input_mode="NEVER")
    bot = ConversableAgent("bot", llm_config={"config_list": [model]}, human_input_mode="NEVER")
    chat = {"sender": user, "recipient": bot, "message": "[wait 0] Go.", "max_turns": 1}
    if inputs["tools"]:
        call = {"id": "1", "type": "function", "function": {"name": "crunch", "arguments": "{}"}}
        user.register_function({"crunch": crunch})
        chat |= {"sender": bot, "recipient": user, "message": {"tool_calls": [call]}, "max_turns": 2}
    return [
        chat | {"chat_id": n, "prerequisites": [n - 1] if inputs["in_line"] and n else []}
        for n in range(inputs["count"])
    ]


def make_runtime(on_temporal: bool) -> Runtime:
    return Runtime({"chats": chats}, engine=Temporal(os.environ["TEMPORAL_ADDRESS"]) if on_temporal else None)


async def timed(runtime: Runtime, count: int, *, in_line: bool = False, tools: bool = False) -> float:
    began = time.perf_counter()
    results = await (await runtime.start("chats", inputs={"count": count, "in_line": in_line, "tools": tools})).result()
    seconds = time.perf_counter() - began
    done = sum(result.status == "done" for result in results.values())
    calls = httpx.get(os.environ["BENCH_MODEL"] + "/calls", trust_env=False).json()
    if (done, calls) != (count, count):
        sys.exit(f"error: of {count} chats, {done} are done, with {calls} model calls")
    return seconds


async def measure(label: str, sizes: Sizes, servers: list[int], workers: list[int]) -> Figures:
    """`servers` are the process ids of Temporal and PostgreSQL. With no workers, the engine is the local one."""

    def spent(since: list[float]) -> list[float]:
        return [cpu_seconds(pid) - before for pid, before in zip(pids, since, strict=True)]

    pids = [*servers, os.getpid(), *workers]
    async with make_runtime(on_temporal=bool(workers)) as runtime:
        await timed(runtime, 20)
        before = list(map(cpu_seconds, pids))
        seconds = await timed(runtime, sizes.at_once)
        temporal, postgres, *ours = (cpu / sizes.at_once * 1000 for cpu in spent(before))
        step = await timed(runtime, sizes.in_line, in_line=True) / sizes.in_line
        before = list(map(cpu_seconds, pids))
        tools_wall = await timed(runtime, sizes.with_tools, tools=True)
        tools_cpu = spent(before)[3:]
    cpu = [sum(ours), temporal if workers else 0.0, postgres]
    figures = [seconds, *cpu, sum(cpu), step * 1000, tools_wall]
    print("|", " | ".join([label, *(f"{figure:.1f}" for figure in figures)]), "|", flush=True)
    return Figures(sum(cpu), tools_wall, tools_cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="100 chats instead of 2,000")
    sizes = Sizes(100, 10, 16) if parser.parse_args().quick else Sizes(2000, 100, 200)
    servers.require_programs()
    with ExitStack() as stack:
        command, pipe = [sys.executable, HERE / "compare" / "model.py"], subprocess.PIPE
        model = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
        os.environ.update(BENCH_MODEL=f"http://127.0.0.1:{model.stdout.readline().strip()}", no_proxy="127.0.0.1")
        os.environ["AGENTFLOW_STORE"], postgres = stack.enter_context(servers.postgres())
        os.environ["TEMPORAL_ADDRESS"], temporal = stack.enter_context(servers.temporal())
        print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Figures with no unit are ms a chat.")
        print(
            f"| Engine | {sizes.at_once:,} at once, s | CPU of agentflow | CPU of Temporal | CPU of PostgreSQL | "
            f"CPU in all | Wall, {sizes.in_line} in line | {sizes.with_tools} tools of {TOOL_SECONDS * 1000:g} ms, s |"
        )
        print(f"{'|---' * 8}|")
        rows, workers = [], []
        for label in ("Local", "One worker", "Two workers"):
            if rows:
                workers.append(stack.enter_context(servers.worker("workers:runtime", HERE)).pid)
            rows.append(asyncio.run(measure(label, sizes, [temporal.pid, postgres.pid], workers)))
    local, one, two = rows
    print(
        f"CPU for each chat, against the local engine: {one.cpu / local.cpu:.2f} times on one worker, "
        f"{two.cpu / local.cpu:.2f} on two (target 1.5)."
    )
    print(f"Tools bound by CPU: {one.tools_wall / two.tools_wall:.2f} times as fast on two workers (target 1.7).")
    print(f"With a core for each, their CPU times allow {one.tools_cpu[0] / max(two.tools_cpu):.2f} times.")


if __name__ == "__main__":
    try:
        main()
    except servers.ClusterError as error:
        sys.exit(f"error: {error}")
else:
    runtime = make_runtime(on_temporal=True)
