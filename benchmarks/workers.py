"""What Temporal adds to each chat, against the local engine on the same PostgreSQL: python benchmarks/workers.py

It starts both servers and a model that answers at once, all on loopback. CPU times need Linux.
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

import httpx

from agentflow import ConversableAgent, Runtime
from agentflow.temporal import Temporal

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "examples"))

import cluster_servers as servers  # noqa: E402


def chats(inputs: dict) -> list[dict]:
    """One model call each: all at once, or each after the one before."""
    model = {"model": "bench", "base_url": os.environ["BENCH_MODEL"] + "/v1", "api_key": "none", "price": [0, 0]}
    user = ConversableAgent("user", llm_config=False, human_input_mode="NEVER")
    bot = ConversableAgent("bot", llm_config={"config_list": [model]}, human_input_mode="NEVER")
    chat = {"sender": user, "recipient": bot, "message": "[wait 0] Go.", "max_turns": 1}
    return [
        chat | {"chat_id": n, "prerequisites": [n - 1] if inputs["in_line"] and n else []}
        for n in range(inputs["count"])
    ]


def make_runtime(on_temporal: bool) -> Runtime:
    return Runtime({"chats": chats}, engine=Temporal(os.environ["TEMPORAL_ADDRESS"]) if on_temporal else None)


def cpu_seconds(pid: int) -> float:
    """Of a process and its children, living or not."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    children = Path(f"/proc/{pid}/task/{pid}/children")
    living = children.read_text().split() if children.exists() and pid != os.getpid() else []
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, map(int, living)))


async def timed(runtime: Runtime, count: int, *, in_line: bool = False) -> float:
    began = time.perf_counter()
    results = await (await runtime.start("chats", inputs={"count": count, "in_line": in_line})).result()
    seconds = time.perf_counter() - began
    done = sum(result.status == "done" for result in results.values())
    calls = httpx.get(os.environ["BENCH_MODEL"] + "/calls", trust_env=False).json()
    if (done, calls) != (count, count):
        sys.exit(f"error: of {count} chats, {done} are done, with {calls} model calls")
    return seconds


async def measure(label: str, wide: int, long: int, processes: dict[str, list[int]], on_temporal: bool) -> float:
    async with make_runtime(on_temporal) as runtime:
        await timed(runtime, 20)
        before = {name: sum(map(cpu_seconds, pids)) for name, pids in processes.items()}
        seconds = await timed(runtime, wide)
        cpu = [(sum(map(cpu_seconds, pids)) - before[name]) / wide * 1000 for name, pids in processes.items()]
        step = await timed(runtime, long, in_line=True) / long
    figures = [f"{seconds:.1f}", *(f"{ms:.1f}" for ms in (seconds / wide * 1000, *cpu, step * 1000))]
    print("|", " | ".join([label, *figures]), "|", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="100 chats instead of 2,000")
    wide, long = (100, 10) if parser.parse_args().quick else (2000, 100)
    servers.require_programs()
    with ExitStack() as stack:
        command, pipe = [sys.executable, HERE / "compare" / "model.py"], subprocess.PIPE
        model = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
        os.environ.update(BENCH_MODEL=f"http://127.0.0.1:{model.stdout.readline().strip()}", no_proxy="127.0.0.1")
        os.environ["AGENTFLOW_STORE"], postgres = stack.enter_context(servers.postgres())
        os.environ["TEMPORAL_ADDRESS"], temporal = stack.enter_context(servers.temporal())
        processes = {"agentflow": [os.getpid()], "Temporal": [temporal.pid], "PostgreSQL": [postgres.pid]}
        print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. All but the first figure are ms a chat.")
        cpu = " | ".join(f"CPU of {name}" for name in processes)
        print(f"| Engine | {wide:,} at once, s | Wall | {cpu} | Wall, {long} in line |\n{'|---' * 7}|")
        local = asyncio.run(measure("Local", wide, long, processes, on_temporal=False))
        overheads = []
        for label in ("One worker", "Two workers"):
            processes["agentflow"].append(stack.enter_context(servers.worker("workers:runtime", HERE)).pid)
            seconds = asyncio.run(measure(label, wide, long, processes, on_temporal=True))
            overheads.append(f"{label}: {(seconds - local) / wide * 1000:.1f} ms more a chat, {seconds / local:.1f}x.")
        print(*overheads, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except servers.ClusterError as error:
        sys.exit(f"error: {error}")
else:
    runtime = make_runtime(on_temporal=True)
