"""Flows that are generated from a seed. Their timing differs in every attempt, and their value must not."""

import asyncio
import hashlib
import json
import random
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import anyio

import agentflow
from tests.durability.crashes import die, kill_at
from tests.support.lab import PRICE, entry
from tests.support.python import run_python

LEAVES = ("ask", "twin", "bare_call", "step", "refused", "for_each", "on_a_thread")
BRANCHES = ("sequence", "loop", "branch", "gather", "task_group", "sub_flow", "work_queue", "race", "waiting")
LONGEST_PAUSE = 0.008
COMMIT_PAUSE = 0.1


def generated(seed):
    """A node is its kind and its children. One may be given in place of a seed."""
    if isinstance(seed, list):
        return seed
    dice = random.Random(seed)

    def node(depth):
        if depth == 0 or (depth == 1 and dice.random() < 0.5):
            return [dice.choice(LEAVES)]
        return [dice.choice(BRANCHES), *(node(depth - 1) for _ in range(dice.randint(2, 3)))]

    return ["sequence", node(2), node(2)]


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def model(request):
    """It answers from the request alone, after a random time."""
    time.sleep(random.uniform(0, LONGEST_PAUSE))
    if request["messages"][-1]["content"].startswith("refuse"):
        return 400
    return digest(request["messages"])


class Program:
    """Each kind of node is a method from a text to a text. `path` names one visit of a node."""

    def __init__(self, config, note, timing=None):
        self._bot = agentflow.ConversableAgent("bot", llm_config=config, human_input_mode="NEVER")
        self._user = agentflow.ConversableAgent("user", llm_config=False, human_input_mode="NEVER")
        self._note, self._timing = note, random.Random(timing)

    def flow(self, seed):
        @agentflow.flow
        async def whole() -> str:
            return await self.visit(generated(seed), "0", "start")

        return whole

    async def visit(self, node, path, text):
        await self._pause()
        kind, *children = node
        return digest(await getattr(self, kind)(children, path, text))

    async def _pause(self):
        await asyncio.sleep(self._timing.choice([0, self._timing.uniform(0, LONGEST_PAUSE)]))

    async def ask(self, children, path, text):
        return (await self._bot.a_ask(f"{path} {text}")).summary

    async def twin(self, children, path, text):
        return await asyncio.gather(*(self.ask([], "the same", "everywhere") for _ in range(2)))

    async def bare_call(self, children, path, text):
        return await self._bot.a_generate_reply([{"role": "user", "content": f"{path} {text}"}])

    async def step(self, children, path, text):
        return [text, await agentflow.step(path, lambda: self._note(path) or path)]

    async def refused(self, children, path, text):
        try:
            return await self.ask([], f"refuse {path}", text)
        except agentflow.ModelError:
            return await self.ask([], path, text)

    async def for_each(self, children, path, text):
        queue = [
            entry(self._user, self._bot, f"{path} {text}", chat_id="plan"),
            entry(
                self._user,
                self._bot,
                f"{path} {{item}}",
                chat_id="each",
                prerequisites=["plan"],
                for_each=lambda done: list(range(int(done["plan"].summary, 16) % 4)),
            ),
        ]
        return [item.summary for item in (await agentflow.a_initiate_chats(queue))["each"].items]

    async def on_a_thread(self, children, path, text):
        return (await asyncio.to_thread(self._bot.ask, f"{path} {text}")).summary

    async def sequence(self, children, path, text):
        for number, child in enumerate(children):
            text = await self.visit(child, f"{path}.{number}", text)
        return text

    async def loop(self, children, path, text):
        for number in range(3):
            text = await self.visit(children[0], f"{path}.{number}", text)
            if int(text, 16) % 3 == 0:
                break
        return text

    async def branch(self, children, path, text):
        choice = int(await self.ask([], path, text), 16) % len(children)
        return await self.visit(children[choice], f"{path}.{choice}", text)

    async def gather(self, children, path, text):
        return await asyncio.gather(*(self.visit(child, f"{path}.{n}", text) for n, child in enumerate(children)))

    async def task_group(self, children, path, text):
        answers = {}

        async def work(number):
            answers[number] = await self.visit(children[number], f"{path}.{number}", text)

        async with anyio.create_task_group() as group:
            for number in range(len(children)):
                group.start_soon(work, number)
        return answers

    async def sub_flow(self, children, path, text):
        @agentflow.flow
        async def part(text: str) -> str:
            return await self.sequence(children, path, text)

        return await part.a_run({"text": text})

    async def work_queue(self, children, path, text):
        """Timing decides which worker gets which child."""
        waiting, answers = list(enumerate(children * 2)), {}

        async def work():
            await self._pause()
            while waiting:
                number, child = waiting.pop()
                answers[number] = await self.visit(child, f"{path}.{number}", text)

        await asyncio.gather(work(), work())
        return answers

    async def race(self, children, path, text):
        """The order of the answers goes into the next request, so a replay has to give the same order."""
        order = []

        async def work(number):
            answer = await self.visit(children[number], f"{path}.{number}", text)
            answer = await self.ask([], f"{path} runner {number}", answer)
            order.append(number)
            return answer

        answers = await asyncio.gather(*map(work, range(len(children))))
        await self.ask([], path, f"{order}")
        return answers

    async def waiting(self, children, path, text):
        """Like a race, but `asyncio.wait` tells the order, and some answers take more rounds of the loop to arrive."""

        async def work(number):
            answer = await self.visit(children[number], f"{path}.{number}", text)
            asking = self.ask([], f"{path} runner {number}", answer)
            return (await asyncio.gather(asking))[0] if number % 2 else await asking

        tasks, order = [asyncio.create_task(work(number)) for number in range(len(children))], []
        pending = set(tasks)
        try:
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                order += [(tasks.index(task), task.result()) for task in done]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await self.ask([], path, f"{order}")
        return sorted(order)


def attempt(url, name, folder, store, seed, boundary=None, seconds=None, pause=None):
    """The body of a process. It dies at that journal boundary, or after so many seconds."""

    def note(line):
        with open(Path(folder, "done.log"), "a") as log:
            log.write(line + "\n")

    flow = Program({"model": name, "base_url": url, "api_key": "k", "price": PRICE}, note).flow(seed)
    boundaries = kill_at(boundary, random.choice([0, COMMIT_PAUSE]) if pause is None else pause)
    if seconds is not None:
        timer = threading.Timer(seconds, die)
        timer.daemon = True
        timer.start()
    began = time.monotonic()
    try:
        value = asyncio.run(flow.a_run(store=store, run_id=name))
    except agentflow.ToolInDoubt:
        raise SystemExit(3) from None
    outcome = {"value": value, "boundaries": next(boundaries), "seconds": time.monotonic() - began}
    Path(folder, "outcome.json").write_text(json.dumps(outcome))


def assert_same_run(run, requests, clean_run, clean_requests):
    """Each needed call is recorded as paid just once, and every request beyond those is owned up to."""
    assert (run.status, run.calls) == ("done", clean_run.calls)
    found, clean = ({key: chat.status for key, chat in one.chats.items()} for one in (run, clean_run))
    assert Counter(found.values()) == Counter(clean.values()), f"{found} differs from {clean}"
    repeated = _answered(requests) - _answered(clean_requests)
    assert repeated <= len(run.possibly_billed)
    return repeated


def _answered(requests):
    return sum(not request["messages"][-1]["content"].startswith("refuse") for request in requests)


class FlowTrial:
    """One run of a generated flow, through any number of kills."""

    def __init__(self, lab, name, folder, store=None, *, seed):
        self.lab, self.name, self.folder, self.seed = lab, name, Path(folder, name), seed
        self.folder.mkdir()
        self.store = store or str(self.folder / "runs.db")
        self.in_doubt = self.repeated_calls = 0
        lab.config(name, model)

    def attempt(self, **kill):
        """Returns whether it was killed."""
        arguments = (self.lab.url, self.name, str(self.folder), self.store, self.seed)
        preload = (__name__, "psycopg") if "://" in self.store else (__name__,)
        ran = run_python("-c", f"from {__name__} import attempt; attempt(*{arguments}, **{kill})", preload=preload)
        assert ran.returncode in (0, 3, -signal.SIGKILL), f"{generated(self.seed)}\n{ran.stderr}"
        if ran.returncode == 3:
            asyncio.run(self._settle_doubts())
            return self.attempt(**kill)
        return ran.returncode != 0

    async def _settle_doubts(self):
        store = agentflow.Store(self.store)
        for call in (await store.load(self.name)).in_doubt:
            self.in_doubt += 1
            choice = {"result": call.tool} if self.done()[call.tool] else {"retry": True}
            await store.resolve_tool(self.name, call.call_id, **choice)

    def done(self):
        log = self.folder / "done.log"
        return Counter(log.read_text().split() if log.exists() else ())

    def outcome(self):
        return json.loads((self.folder / "outcome.json").read_text())

    def record(self):
        return asyncio.run(agentflow.Store(self.store).load(self.name)), self.lab.requests[self.name]

    def finish_and_audit(self, clean):
        assert not self.attempt()
        assert (self.outcome()["value"], self.done()) == (clean.outcome()["value"], clean.done())
        self.repeated_calls = assert_same_run(*self.record(), *clean.record())
