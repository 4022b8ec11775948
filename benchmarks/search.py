"""How long the viewer's search takes in a large store: python benchmarks/search.py [--store postgresql://...]

One real run is copied row by row, each time with other texts. A store that you name must be empty.
"""

from __future__ import annotations

import argparse
import asyncio
import random
import tempfile
import time
from functools import partial

import agentflow
from agentflow._store import texts
from agentflow._store.search import glance, runs_named, search
from agentflow._store.transaction import Row, Transaction
from agentflow.testing import ScriptedModel

RUNS_A_COMMIT = 500
WORDS = "the a of to and we your order refund parcel account invoice today sorry please check sent late".split()  # noqa: SIM905


async def first_run(store: agentflow.Store) -> dict[str, list[Row]]:
    user = agentflow.ConversableAgent("user", llm_config=False, human_input_mode="NEVER")
    bot = agentflow.ConversableAgent("bot", llm_config=ScriptedModel(default="@REPLY").llm_config)
    queue = [{"sender": user, "recipient": bot, "message": "{question}", "max_turns": 1, "silent": True}]
    await agentflow.a_initiate_chats(queue, inputs={"question": "@QUESTION"}, store=store, run_id="@ID")
    tables = ("runs", "specs", "progress", "events", "results")
    return await store._read(lambda tx: {table: tx.rows(f"SELECT * FROM {table}") for table in tables})


def copy(template: dict[str, list[Row]], numbers: range, tx: Transaction) -> None:
    """Each run has a question of about 100 characters, and a reply of about 600. One in fifty is ten times as long."""
    chance = random.Random(numbers.start)
    prose = " ".join(chance.choices(WORDS, k=5000))
    made: dict[str, list[Row]] = {table: [] for table in template}
    packers = []
    for number in numbers:
        start = chance.randrange(len(prose) - 700)
        reply = prose[start + 80 : start + 660]
        if number % 50 == 3:
            reply = ". ".join(" ".join(chance.choices(WORDS, k=15)) for _ in range(65))
        own = {
            "@ID": f"run-{number}-id",
            "@QUESTION": f"Hello, {prose[start : start + 80]} ticket T{number}X",
            "@REPLY": f"{reply}. We are glad to say that the case C{number}X is closed",
        }
        packers.append(texts.Packer(texts.of_run("", number), set()))
        for table, rows in template.items():
            made[table] += [(number, *(filled(value, own, packers[-1]) for value in row[1:])) for row in rows]
    texts.save(tx, packers)
    for table, rows in made.items():
        tx.insert(table, rows)


def filled(value: object, own: dict[str, str], packer: texts.Packer) -> object:
    if not isinstance(value, str) or "@" not in value:
        return value
    for mark, text in own.items():
        value = value.replace(mark, text)
    return packer.pack(value)


def read_everything(tx: Transaction) -> None:
    """The yardstick: what it takes to fetch each message, before any is searched."""
    for page in tx.pages("SELECT data FROM events WHERE type = 'message'"):
        for (data,) in texts.unpacked(tx, page):
            data.lower()


async def measure(where: str, runs: int) -> None:
    async with agentflow.Store(where) as store:
        if await store.runs(limit=1):
            raise SystemExit(f"The store {store} is not empty.")
        template = await first_run(store)
        for start in range(2, runs + 1, RUNS_A_COMMIT):
            await store._write(partial(copy, template, range(start, min(start + RUNS_A_COMMIT, runs + 1))))
        await store._write(lambda tx: tx.execute("ANALYZE") if "://" in where else None)
        began = time.perf_counter()
        await store._read(read_everything)
        yardstick = time.perf_counter() - began
        print(f"{runs:,} runs. Fetching every message takes {yardstick:.2f} s.")
        began = time.perf_counter()
        [_] = await runs_named(store, "run-2-id")
        print(f"{'A whole id':42}{time.perf_counter() - began:6.2f} s")
        began = time.perf_counter()
        [_] = await glance(store, f"the case C{runs - 20}X is")
        print(f"{'A phrase in one of the newest runs':42}{time.perf_counter() - began:6.2f} s")
        for label, phrase, expected in (
            ("A common word", "refund", 30),
            ("A part of the oldest run's id", "n-2-id", 1),
            ("A word in the oldest input", "T2X", 1),
            ("A word in the oldest long reply", "C2X", 1),
            ("A phrase that begins with a common word", "the case C2X is", 1),
            ("A sentence that begins as all replies do", "glad to say that the case C2X", 1),
            ("A common word, a comma and a rare word", "Hello, zebra", 0),
            ("A word that no run has", "zebra", 0),
        ):
            began, cpu = time.perf_counter(), time.process_time()
            hits, _ = await search(store, phrase, seconds=600)
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
            if len(hits) != expected:
                raise SystemExit(f"{phrase!r} was found in {len(hits)} runs, not in {expected}.")
            print(f"{label:42}{seconds:6.2f} s, {seconds / yardstick:.2f} of that ({cpu:.2f} s of this process's CPU)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--store")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(arguments.store or f"{folder}/runs.db", arguments.runs))
