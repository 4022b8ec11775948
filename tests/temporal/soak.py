"""Runs on two workers, under random kills and restarts of both servers: python -m tests.temporal.soak --kills 200

Each run must give the local engine's results, pay for no recorded call again, and run no unsafe tool twice.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import agentflow
from agentflow import Budget, ConversableAgent, Runtime, StoreError, current_chat
from agentflow.temporal import Temporal
from tests.store.runs import events as events_in
from tests.support.lab import PRICE, Lab, contents, entry, eventually
from tests.support.postgres import Postgres
from tests.temporal.servers import Server, agentflow_command

BLOWS = {"kill": 77, "terminate": 7, "freeze": 3, "postgres": 8, "temporal": 5}
"""Each with its weight."""
RUNS_AT_ONCE = 3
MAX_CONCURRENCY = 12
HEARTBEAT_TIMEOUT = 1.5
PATIENCE = 120


def flows(url, payments):
    def report(inputs):
        tag = inputs["tag"]
        model = {"model": "bot", "base_url": url, "api_key": "lab-secret-key", "price": PRICE, "max_tokens": 50}
        user = ConversableAgent("user", llm_config=False, human_input_mode="NEVER", default_auto_reply="more")
        boss = ConversableAgent("boss", llm_config=False, human_input_mode="ALWAYS")
        bot = ConversableAgent("bot", llm_config={"config_list": [model]}, human_input_mode="NEVER")

        def pay() -> str:
            with open(payments, "a") as file:
                file.write(f"{tag}\n")
            time.sleep(0.5)  # Some kills are to leave it in doubt.
            return "paid"

        def begin(*_):
            current_chat().state["plan"] = "kept"
            bot.update_system_message("You are retrained.")
            return f"{tag} begin"

        def end(*_):
            return f"{tag} {current_chat().state['plan']} {bot.system_message}"

        def chat(chat_id, *after, message=None, recipient=bot, **keys):
            return entry(user, recipient, message or f"{tag} {chat_id}", chat_id=chat_id, prerequisites=after, **keys)

        agentflow.register_function(pay, caller=bot, executor=user, description="Pay.")
        return [
            chat("plan", message=begin),
            *(chat(f"draft{n}", "plan", max_turns=2) for n in range(14)),
            *(chat(f"edit{n}", f"draft{n}") for n in range(14)),
            chat("each", "edit0", message=tag + " {item}", for_each=list("abcde")),
            chat("ask", "edit1", "edit2", recipient=boss),
            chat("pay", "ask", max_turns=2),
            chat("never", "edit3", when=lambda _: False),
            chat("end", "each", "pay", "never", *(f"edit{n}" for n in range(14)), message=end),
        ]

    return {"report": report}


def reply(request):
    """It depends on all that the model is sent, apart from the run's tag."""
    time.sleep(0.03)
    said = [message.get("content") or "" for message in request["messages"]]
    if len(said) == 2 and said[1].split()[1] == "pay":
        return {"tool_calls": [{"id": "c", "type": "function", "function": {"name": "pay", "arguments": "{}"}}]}
    return f"{len(said)} messages, {sum(map(len, said))} characters"


def gist(results, tag):
    chats = [chat for result in results.values() for chat in (result, *(result.items or ()))]
    return json.dumps([(chat.chat_id, chat.status, contents(chat)) for chat in chats]).replace(tag, "TAG")


async def despite_outages(work):
    async def attempt():
        with suppress(StoreError):
            return [await work()]

    return (await eventually(attempt, PATIENCE))[0]


class Soak:
    def __init__(self, lab, postgres, temporal, folder, seed):
        self.lab, self.postgres, self.temporal, self.random = lab, postgres, temporal, random.Random(seed)
        self.store, self.payments = postgres.new_database(), Path(folder, "payments")
        self.flows = flows(lab.url, self.payments)
        self.log = Path(folder, "workers.log")
        self.workers, self.counts = [], Counter()
        self.tags = (f"run{number:04}" for number in itertools.count())
        self.is_over = False
        self.starting_temporal = asyncio.Lock()
        lab.config("bot", reply)

    async def run(self, blows):
        async with Runtime(self.flows, store=self.log.with_name("local.db")) as local:
            self.clean = gist(await self.finish(local, tag := next(self.tags)), tag)
            self.clean_calls = self.lab.calls
        engine = Temporal(self.temporal.address, task_queue="soak", heartbeat_timeout=HEARTBEAT_TIMEOUT)
        try:
            self.workers = [await self.start_worker() for _ in range(2)]
            async with Runtime(self.flows, store=self.store, engine=engine) as service, asyncio.TaskGroup() as group:
                for _ in range(RUNS_AT_ONCE):
                    group.create_task(self.keep_running(service))
                for blow in blows:
                    await self.strike(blow)
                self.is_over = True
        finally:
            for worker in self.workers:
                worker.kill()
                worker.wait()
        return self.counts

    async def start_worker(self):
        environment = {"LAB_URL": self.lab.url, "TEMPORAL_ADDRESS": self.temporal.address}
        environment |= {"AGENTFLOW_STORE": self.store, "PAYMENTS": self.payments}
        with self.log.open("a") as log:
            streams = {"stdout": subprocess.PIPE, "stderr": log.fileno()}
            worker = agentflow_command("worker", "tests.temporal.soak:runtime", environment=environment, **streams)
        with worker.stdout:
            assert await asyncio.to_thread(worker.stdout.readline), self.log.read_text()[-2000:]
        return worker

    async def strike(self, blow):
        calls = self.lab.calls + self.random.randint(1, 12)
        await eventually(lambda: self.lab.calls >= calls, PATIENCE)
        await asyncio.sleep(self.random.random() * 0.05)
        self.counts[blow] += 1
        which = self.random.randrange(2)
        worker = self.workers[which]
        if blow == "postgres":
            await asyncio.to_thread(self.postgres.restart)
        elif blow == "temporal":
            self.temporal.kill()
            await self.keep_temporal_up()
        elif blow == "freeze":
            worker.send_signal(signal.SIGSTOP)
            await asyncio.sleep(8)
            worker.send_signal(signal.SIGCONT)
        else:
            getattr(worker, blow)()
            await asyncio.to_thread(worker.wait, PATIENCE)
            self.workers[which] = await self.start_worker()

    async def keep_temporal_up(self):
        """On a busy machine, the development server may give up just after its start."""
        async with self.starting_temporal:
            if self.temporal.has_ended:
                await asyncio.to_thread(self.temporal.start)

    async def keep_running(self, service):
        while not self.is_over:
            tag = next(self.tags)
            results = await self.finish(service, tag)
            assert gist(results, tag) == self.clean, tag
            await despite_outages(lambda tag=tag: self.check_record(service.store, tag))
            self.counts["runs"] += 1

    async def finish(self, runtime, tag):
        """It answers the run's question, and does what the docs ask of an operator."""
        options = {"inputs": {"tag": tag}, "max_concurrency": MAX_CONCURRENCY, "budget": Budget(calls=10_000)}
        run = await despite_outages(lambda: runtime.start("report", run_id=tag, **options))

        async def results():
            if await run.status() in ("running", "waiting"):
                for question in await run.questions():
                    await run.answer(question.id, "yes")
                return None
            try:
                return await run.result()
            except agentflow.ToolInDoubt:
                for call in (await runtime.store.load(tag)).in_doubt:
                    outcome = {"result": "paid"} if self.paid(tag) else {"retry": True}
                    await runtime.store.resolve_tool(tag, call.call_id, **outcome)
                    self.counts["tools in doubt"] += 1
            except agentflow.AgentflowError as error:
                if "was cut off" not in str(error):
                    raise
                self.counts["runs cut off too often"] += 1
            await run.resume()
            return None

        deadline = time.monotonic() + 5 * PATIENCE
        while not (found := await despite_outages(results)):
            assert time.monotonic() < deadline, f"{tag} does not end"
            await self.keep_temporal_up()
            await asyncio.sleep(0.2)
        return found

    def paid(self, tag):
        return self.payments.read_text().split().count(tag)

    async def check_record(self, store, tag):
        stored, events = await store.load(tag), await events_in(store, tag)
        sent = sum(request["messages"][1]["content"].startswith(tag) for request in self.lab.requests["bot"].copy())
        assert sum(event.type == "cost" for event in events) == self.clean_calls, tag
        assert self.clean_calls <= sent <= self.clean_calls + len(stored.possibly_billed), tag
        assert self.paid(tag) == 1, tag
        assert [event.seq for event in events] == list(range(1, len(events) + 1)), tag
        endings = Counter(event.chat_id for event in events if event.type == "chat_ended" and event.status == "done")
        assert set(endings.values()) == {1}, tag
        self.counts.update({"calls": self.clean_calls, "calls repeated from in flight": sent - self.clean_calls})


def random_blows(seed, count, seconds):
    draw, deadline = random.Random(seed), time.monotonic() + seconds
    for blow in draw.choices(list(BLOWS), list(BLOWS.values()), k=count):
        if time.monotonic() < deadline:
            yield blow


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="strike no more after so long")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    print("Seed", arguments.seed, flush=True)
    with tempfile.TemporaryDirectory() as folder, Lab() as lab, Postgres() as postgres, Server(Path(folder)) as server:
        soak = Soak(lab, postgres, server, folder, arguments.seed)
        try:
            asyncio.run(soak.run(random_blows(arguments.seed, arguments.kills, arguments.seconds)))
        except BaseException:
            print(soak.log.read_text()[-5000:])
            raise
        finally:
            print(dict(soak.counts))


if __name__ == "__main__":
    main()
elif "PAYMENTS" in os.environ:
    workers = Temporal(os.environ["TEMPORAL_ADDRESS"], task_queue="soak", heartbeat_timeout=HEARTBEAT_TIMEOUT)
    runtime = Runtime(flows(os.environ["LAB_URL"], os.environ["PAYMENTS"]), engine=workers, drain_timeout=0.2)
