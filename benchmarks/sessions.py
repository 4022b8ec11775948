"""What a turn costs late in a session, and what idle sessions hold. Exits 1 if either grows as it should not.

Every turn sends the whole history. To tell the session's cost from that of the text, each turn is compared with a turn
of no session whose flow is given the same history. With `"trim": "summarize"` the text is bounded, and a late turn is
compared with an early one.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from unittest.mock import patch

from service_memory import AT_ONCE, MOST_MEMORY_RATIO, MOST_OBJECTS_PER_RUN, model, sample

from agentflow import ConversableAgent, Runtime, flow
from agentflow._store.sqlite import _Transaction

EARLY, SAMPLE = 10, 16
"""The turns are measured in a row, as many as lie between two snapshots."""
MOST_RATIO = 1.5


@asynccontextmanager
async def service(**more):
    server = await asyncio.start_server(model, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    config = {"model": "any", "base_url": url, "api_key": "none", "price": [0, 0], "stream": True} | more
    bot = ConversableAgent("bot", llm_config={"config_list": [config]}, human_input_mode="NEVER")
    history = []

    @flow
    async def turn(text: str) -> str:
        return (await bot.a_ask(text)).summary

    @flow
    async def text_alone(text: str) -> str:
        return await bot.a_generate_reply([*history, {"role": "user", "content": text}])

    with tempfile.TemporaryDirectory() as folder:
        async with server, Runtime({"turn": turn, "text_alone": text_alone}, Path(folder, "runs.db")) as runtime:
            yield runtime, history


async def say(runtime, name, number, **options):
    run = await runtime.start(name, inputs={"text": f"This is message {number}, about an order."}, **options)
    await run.result()


@contextmanager
def counting_reads(counts):
    """Those of the session's own tables."""
    read = _Transaction.rows

    def rows(self, sql, *values):
        found = read(self, sql, *values)
        if "FROM sessions" in sql or "FROM snapshots" in sql:
            counts.update(queries=1, rows=len(found))
        return found

    with patch.object(_Transaction, "rows", rows):
        yield


async def cost_from(runtime, history, first):
    """The milliseconds of CPU for a turn and for its text alone, and the rows that a turn reads."""
    turns, alone, counts = [], [], Counter()
    history[:] = await runtime.store.session_messages("s")
    for number in range(first, first + SAMPLE):
        began = time.process_time()
        with counting_reads(counts):
            await say(runtime, "turn", number, session="s")
        between = time.process_time()
        await say(runtime, "text_alone", number)
        turns.append(between - began)
        alone.append(time.process_time() - between)
    turn, text, rows = 1000 * statistics.mean(turns), 1000 * statistics.mean(alone), counts["rows"] / SAMPLE
    print(
        f"From turn {first:,}: {turn:.1f} ms of CPU, against {text:.1f} ms for the text alone (x{turn / text:.2f}); "
        f"{counts['queries'] / SAMPLE:.1f} queries and {rows:.0f} rows of the session"
    )
    return turn / text, rows


async def long_session(late, *, judges_cpu):
    async with service() as (runtime, history):
        for number in range(EARLY):
            await say(runtime, "turn", number, session="s")
        early_ratio, early_rows = await cost_from(runtime, history, EARLY)
        for number in range(EARLY + SAMPLE, late):
            await say(runtime, "turn", number, session="s")
        ratio, rows = await cost_from(runtime, history, late)
    return rows <= MOST_RATIO * early_rows and (ratio <= MOST_RATIO * early_ratio or not judges_cpu)


async def summarized_session(late):
    """The two sessions take turns, so that the machine's load counts against both. The window is full in both."""
    async with service(trim="summarize", context_window=600, max_tokens=100) as (runtime, _):
        seconds = {EARLY: 0.0, late: 0.0}
        for turns in seconds:
            for number in range(turns):
                await say(runtime, "turn", number, session=str(turns))
        for number in range(4 * SAMPLE):
            for turns in seconds:
                began = time.process_time()
                await say(runtime, "turn", number, session=str(turns))
                seconds[turns] += time.process_time() - began
    early, later = (1000 * spent / (4 * SAMPLE) for spent in seconds.values())
    print(f"Summarised: {early:.1f} ms from turn {EARLY}, {later:.1f} ms from turn {late:,} (x{later / early:.2f})")


async def idle_sessions(count, *, judges_memory):
    async def make(numbers):
        async def client():
            for number in numbers:
                await say(runtime, "turn", number, scope=f"user {number}", session="s")

        await asyncio.gather(*(client() for _ in range(AT_ONCE)))
        return await sample()

    async with service() as (runtime, _):
        warm = count // 5
        mb_before, objects_before, _ = await make(iter(range(warm)))
        mb, objects, _ = await make(iter(range(warm, count)))
        is_kept = len(await runtime.store.session_messages("s", scope="user 0")) == 2
    each = (objects - objects_before) / (count - warm)
    print(f"{count:,} idle sessions: {mb_before:.1f} MB after {warm:,}, {mb:.1f} MB after all; {each:.3f} objects each")
    return is_kept and (not judges_memory or (mb / mb_before <= MOST_MEMORY_RATIO and each <= MOST_OBJECTS_PER_RUN))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="60 turns and 300 sessions; judge neither CPU nor memory")
    parser.add_argument("--turns", type=int, help="the late turn (default: 1,000)")
    parser.add_argument("--sessions", type=int, help="how many idle sessions (default: 10,000)")
    arguments = parser.parse_args()
    turns, sessions = (60, 300) if arguments.quick else (1000, 10_000)
    # Memory comes first, so that it cannot grow into what the long session has freed.
    is_flat = asyncio.run(idle_sessions(arguments.sessions or sessions, judges_memory=not arguments.quick))
    is_even = asyncio.run(long_session(arguments.turns or turns, judges_cpu=not arguments.quick))
    asyncio.run(summarized_session(arguments.turns or turns))
    return not (is_flat and is_even)


if __name__ == "__main__":
    os.environ["no_proxy"] = "127.0.0.1"
    sys.exit(int(main()))
