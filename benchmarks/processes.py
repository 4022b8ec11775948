"""What several processes gain from one store, and what they share through it.

    python benchmarks/processes.py [--quick] [--only commits|tokens|limit|frozen] [--round-trip MS]

commits: writers of different runs, behind a proxy that makes each round trip take 1 ms more.
tokens: from a model call in one process to a reader in another, on each kind of store and from a Temporal worker.
limit: four Temporal workers on one stated rate limit, against a server that enforces it.
frozen: how long a run takes to fail once the server's processes are stopped.

It needs Linux.
"""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import os
import selectors
import signal
import socket
import sys
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import rate_limit
from cpu import cpu_seconds

from agentflow import ConversableAgent, Runtime, Store, StoreError, Usage, a_initiate_chats
from agentflow._store import claim_run
from agentflow._values.events import MessageSent
from agentflow._values.records import Charge, RunSpec
from agentflow.temporal import Temporal
from agentflow.temporal._worker import working

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import cluster_servers as servers

LEAST_GAIN = 4
LATEST_TOKEN = 0.1
LATEST_FAILURE = 30


@contextmanager
def child(work: Callable[..., Any], *args: Any) -> Iterator[Connection]:
    """Runs `work(parent, *args)` in a process, and gives the other end of `parent`."""
    ours, its = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_call, args=(work, its, *args), daemon=True)
    process.start()
    its.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _call(work: Callable[..., Any], *args: Any) -> None:
    if asyncio.iscoroutine(outcome := work(*args)):
        asyncio.run(outcome)


def together(work: Callable[..., Any], arguments: list[tuple]) -> list[Any]:
    """Each process says that it is ready, waits for the word, and sends its result."""
    with ExitStack() as stack:
        children = [stack.enter_context(child(work, *args)) for args in arguments]
        for each in children:
            each.recv()
        for each in children:
            each.send(None)
        return [each.recv() for each in children]


def delay(parent: Connection, port: int, seconds: float) -> None:
    """A proxy on loopback that holds what its clients send for so long."""
    listener, selector = socket.create_server(("127.0.0.1", 0)), selectors.SelectSelector()  # epoll rounds up to 1 ms
    selector.register(listener, selectors.EVENT_READ)
    parent.send((listener.getsockname()[1], os.getpid()))
    held: deque[tuple[float, socket.socket, bytes]] = deque()

    def pass_on(target: socket.socket, data: bytes) -> None:
        with suppress(OSError):
            target.sendall(data) if data else target.shutdown(socket.SHUT_WR)

    while True:
        for key, _ in selector.select(held[0][0] - time.monotonic() if held else None):
            if key.fileobj is listener:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for source, target in ((client, server), (server, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(source, selectors.EVENT_READ, (target, source is client))
                continue
            data, (target, is_held) = b"", key.data
            with suppress(OSError):
                data = key.fileobj.recv(65536)
            if not data:
                selector.unregister(key.fileobj)
            if is_held:
                held.append((time.monotonic() + seconds, target, data))
            else:
                pass_on(target, data)
        while held and held[0][0] <= time.monotonic():
            pass_on(*held.popleft()[1:])


async def write(parent: Connection, url: str, run_id: str, seconds: float) -> None:
    """Each commit has a message and a charge, and all runs are in one scope."""
    log, commits = await claim_run(Store(url), RunSpec(run_id, "acme", "graph", [])), 0
    parent.send(None)
    parent.recv()
    began, cpu = time.monotonic(), time.process_time()
    while time.monotonic() - began < seconds:
        said = MessageSent(chat_id=1, sender="user", recipient="bot", message={"content": "Hello."})
        log.post(said, Charge(str(commits), 1, "bot", "paid", Usage("model", 10, 5, 0.01)))
        await log.flush()
        commits += 1
    figures = (commits, time.monotonic() - began, time.process_time() - cpu)
    await log.release("done")
    parent.send(figures)


def commits(url: str, options: argparse.Namespace) -> bool:
    port, rates = urlsplit(url).port, []
    with child(delay, port, options.round_trip / 1000) as proxy:
        proxy_port, proxy_pid = proxy.recv()
        far, seconds = url.replace(f":{port}/", f":{proxy_port}/"), 1 if options.quick else 10
        for count in (1, 8):
            before = [cpu_seconds(options.server_pid), cpu_seconds(proxy_pid)]
            writers = together(write, [(far, f"{n} of {count}", seconds) for n in range(count)])
            each = 1000 / sum(done for done, _, _ in writers)
            ours = sum(cpu for _, _, cpu in writers) * each
            server = (cpu_seconds(options.server_pid) - before[0]) * each
            network = (cpu_seconds(proxy_pid) - before[1]) * each
            rates.append(sum(done / wall for done, wall, _ in writers))
            print(
                f"commits  {count} writing: {rates[-1]:.0f}/s. CPU for each: {ours:.2f} ms in the writer, "
                f"{server:.2f} in PostgreSQL, {network:.2f} in the proxy"
            )
    one, eight = rates
    busy = eight * (ours + server + network) / 1000
    print(f"commits  {eight / one:.1f} times (target {LEAST_GAIN}), with {busy:.1f} of {os.cpu_count()} cores at work")
    return options.quick or eight / one >= LEAST_GAIN


class Clock:
    """A model whose tokens say when they were made."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens

    async def complete(self, request: object) -> AsyncIterator[str]:
        for _ in range(self._tokens):
            await asyncio.sleep(0.02)
            yield f"{time.monotonic()} "


def queue_of(config: dict[str, Any], chats: int, turns: int) -> list[dict]:
    bot = ConversableAgent("bot", llm_config=config | {"price": [0, 0]}, human_input_mode="NEVER")
    user = ConversableAgent("user", llm_config=False, human_input_mode="NEVER", default_auto_reply="more")
    entry = {"sender": user, "recipient": bot, "message": "hi", "max_turns": turns, "silent": True}
    return [entry | {"chat_id": number} for number in range(chats)]


@asynccontextmanager
async def at_work(flows: dict, url: str, temporal: str | None) -> AsyncIterator[Runtime]:
    """A runtime that runs chats: as a worker if it is given Temporal's address, and else on the local engine."""
    runtime = Runtime(flows, store=url, engine=Temporal(temporal) if temporal else None)
    async with runtime, working(runtime) if temporal else nullcontext():
        yield runtime


async def speak(parent: Connection, url: str, temporal: str | None, run_id: str, sizes: tuple[int, int, int]) -> None:
    chats, turns, tokens = sizes
    flow = queue_of({"model": "clock", "model_client": Clock(tokens)}, chats, turns)
    async with at_work({"talk": flow}, url, temporal) as runtime:
        run = await runtime.start("talk", run_id=run_id)
        parent.send(None)
        await run.result()


async def read(parent: Connection, url: str, run_id: str) -> None:
    async with Runtime({}, store=url) as runtime:
        parent.send(None)
        await asyncio.to_thread(parent.recv)
        joined_at, delays, count = time.monotonic(), [], 0
        async for event in (await runtime.get(run_id)).events():
            for made_at in map(float, event.text.split() if event.type == "token" else ()):
                count += 1
                if made_at > joined_at:
                    delays.append(time.monotonic() - made_at)
    parent.send((count, sorted(delays)))


def tokens(url: str, options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder, servers.temporal() as (temporal, _):
        cases = {"SQLite": (f"{folder}/runs.db", None), "PostgreSQL": (url, None), "Temporal": (url, temporal)}
        passed = [follow(label, *case, options) for label, case in cases.items()]
    return all(passed)


def follow(label: str, url: str, temporal: str | None, options: argparse.Namespace) -> bool:
    chats, turns, each = sizes = (2, 2, 50) if options.quick else (10, 5, 100)
    with child(read, url, label) as reader:
        reader.recv()
        with child(speak, url, temporal, label, sizes) as speaker:
            reader.send(speaker.recv())
            count, delays = reader.recv()
    median, late = delays[len(delays) // 2], delays[int(len(delays) * 0.99)]
    print(
        f"tokens   {label}: {count} of {chats * turns * each} came, in {median * 1000:.0f} ms at the median and "
        f"{late * 1000:.0f} ms at the 99th percentile: {late / LATEST_TOKEN:.2f} of the target"
    )
    return options.quick or (count == chats * turns * each and late <= LATEST_TOKEN)


async def call(parent: Connection, url: str, temporal: str, port: int, chats: int) -> None:
    """Sends how many of the calls this worker made."""
    config = {"model": "limited", "base_url": f"http://127.0.0.1:{port}/v1", "api_key": "none"}
    queue = queue_of(config | {"requests_per_minute": rate_limit.RATE * 60}, chats, rate_limit.CALLS_PER_CHAT)
    calls = []
    queue[0]["recipient"].register_hook("process_message_before_send", lambda message, **_: calls.append(1) or message)
    async with at_work({"limited": queue}, url, temporal) as runtime:
        parent.send(None)
        await asyncio.to_thread(parent.recv)
        await (await runtime.start("limited", run_id="limited")).result()
        parent.send(len(calls))


def limit(url: str, options: argparse.Namespace) -> bool:
    # Without headers, only the store can tell a process what the others have used.
    style = argparse.Namespace(style="bucket", round_trip=0, no_retry_after=False, no_headers=True)
    with servers.temporal() as (temporal, _), child(lambda parent: rate_limit.serve(style, parent)) as server:
        calls = together(call, [(url, temporal, server.recv(), 100 if options.quick else 500)] * 4)
        server.send(None)
        accepted, refusals = server.recv()
    of_rate = (len(accepted) - 1) / (accepted[-1] - accepted[0]) / rate_limit.RATE
    refused = refusals / (refusals + len(accepted))
    print(f"limit    workers with {calls} calls reach {of_rate:.1%} of {rate_limit.RATE}/s; {refused:.1%} are refused")
    return options.quick or (of_rate >= rate_limit.LEAST_OF_RATE and refused < rate_limit.MOST_REFUSED)


def frozen(url: str, options: argparse.Namespace) -> bool:
    stopped: list[int] = []
    times: list[float] = []

    class Freezing:
        def complete(self, request: object) -> str:
            server = options.server_pid
            stopped.extend([server, *map(int, Path(f"/proc/{server}/task/{server}/children").read_text().split())])
            send(signal.SIGSTOP)
            times.append(time.monotonic())
            return "Nobody stores this."

    def send(number: int) -> None:
        for pid in stopped:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    try:
        asyncio.run(a_initiate_chats(queue_of({"model": "freezing", "model_client": Freezing()}, 1, 1), store=url))
    except StoreError:
        times.append(time.monotonic())
    finally:
        send(signal.SIGCONT)
    froze_at, failed_at = times
    seconds = failed_at - froze_at
    print(f"frozen   the run fails after {seconds:.1f} s: {seconds / LATEST_FAILURE:.2f} of the target")
    return options.quick or seconds < LATEST_FAILURE


def main() -> int:
    parts = {part.__name__: part for part in (commits, tokens, limit, frozen)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="small sizes, with no check of the targets")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--round-trip", type=float, default=1, metavar="MS", help="for commits")
    options = parser.parse_args()
    servers.require_programs()
    with servers.postgres() as (url, server):
        options.server_pid = server.pid
        passed = [part(url, options) for name, part in parts.items() if options.only in (None, name)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except servers.ClusterError as error:
        sys.exit(f"error: {error}")
