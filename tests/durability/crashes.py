"""A run with tools, a nested chat, a group and a person, in a process that gets killed, and the audit after it."""

import asyncio
import itertools
import json
import os
import signal
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import agentflow
from agentflow._replay.journal import digest
from agentflow._state.run import Run
from tests.support.lab import PRICE, entry, tool_calls
from tests.support.python import run_python


def model(request):
    """It answers from the request alone, so every attempt gets the same."""
    last = request["messages"][-1]
    if request.get("tools") and last["role"] != "tool":
        return tool_calls(("order", {"item": "ink"}), ("order", {"item": "paper"}))
    if any("chair" in str(message["content"]) for message in request["messages"][:1]):
        return "left"
    return f"answer {digest(request['messages'])}"


def build_queue(url, name, folder):
    def note(line):
        with open(Path(folder, "done.log"), "a") as log:
            log.write(line + "\n")

    def agent(role, **options):
        config = {"model": name, "base_url": url, "api_key": "k", "price": PRICE}
        return agentflow.ConversableAgent(role, f"You are {role}.", **{"llm_config": config} | options)

    def order(item: str) -> str:
        note(item)
        return f"ordered {item}"

    def stamp(sender, message, recipient, silent):
        return f"{message} {agentflow.step('stamp', lambda: note('stamp') or 'ordered stamp')}"

    never = {"human_input_mode": "NEVER"}
    lead, editor = agent("lead", llm_config=False, **never), agent("editor", llm_config=False, **never)
    buyer = agent("buyer", **never)
    agentflow.register_function(order, caller=buyer, executor=lead, description="Order")
    editor.register_hook("process_message_before_send", stamp)
    editor.register_nested_chats([{"recipient": agent("checker", **never), "max_turns": 1}], trigger=lead)
    team = [agent("left", **never), agent("right", **never)]
    group = agentflow.GroupChat(team, [], max_round=3, select_speaker_message_template="You chair {agentlist}.")
    return [
        entry(lead, buyer, "buy", chat_id="buy", max_turns=2),
        entry(lead, editor, "draft", chat_id="edit"),
        entry(lead, agentflow.GroupChatManager(group, llm_config=buyer.llm_config | {"tools": None}), chat_id="group"),
        entry(
            lead, agent("boss", llm_config=False, human_input_mode="ALWAYS"), chat_id="approve", prerequisites=["edit"]
        ),
        entry(
            lead,
            agent("writer", **never),
            chat_id="report",
            prerequisites=["buy", "group", "approve"],
            summary_method="reflection_with_llm",
        ),
    ], note


def attempt(url, name, folder, store, boundary=None, seconds=None):
    """The body of a process. It dies at that journal boundary, or after so many seconds."""
    queue, note = build_queue(url, name, folder)
    boundaries = kill_at(boundary)
    if seconds is not None:
        timer = threading.Timer(seconds, die)
        timer.daemon = True
        timer.start()

    async def human(question):
        note("asked")
        return "yes"

    began = time.monotonic()
    try:
        results = asyncio.run(agentflow.a_initiate_chats(queue, store=store, run_id=name, human=human))
    except agentflow.ToolInDoubt:
        raise SystemExit(3) from None
    shown = {key: [r.chat_history, r.summary, r.cost, r.human_input, r.stop_reason] for key, r in results.items()}
    outcome = {"results": shown, "boundaries": next(boundaries), "seconds": time.monotonic() - began}
    Path(folder, "outcome.json").write_text(json.dumps(outcome).replace(f'"{name}"', '"model"'))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_at(boundary, pause=0):
    """A boundary is the moment before any record is handed over, and the moment after any wait for a commit.

    In a `pause`, the store commits what it has been handed. That parts records which belong in one commit.
    """
    count, post, flush = itertools.count(), Run.post, Run.flush

    def cross():
        if next(count) == boundary:
            time.sleep(pause)
            die()

    def posting(self, *records):
        cross()
        post(self, *records)

    async def flushing(self):
        await flush(self)
        cross()

    Run.post, Run.flush = posting, flushing
    return count


class Trial:
    """One run, through any number of kills. Each attempt is audited against what the store had recorded."""

    def __init__(self, lab, name, folder, store=None):
        self.lab, self.name, self.folder = lab, name, Path(folder, name)
        self.folder.mkdir()
        self.store = store or str(self.folder / "runs.db")
        self.in_doubt = self.repeated_calls = 0
        self._attempts = 0
        lab.config(name, model)

    def attempt(self, **kill):
        """Returns whether it was killed."""
        self._attempts += 1
        arguments = (self.lab.url, self.name, str(self.folder), self.store)
        preload = (__name__, "agentflow._store.postgres") if "://" in self.store else (__name__,)
        ran = run_python("-c", f"from {__name__} import attempt; attempt(*{arguments}, **{kill})", preload=preload)
        code = ran.returncode
        assert code in (0, 3, -signal.SIGKILL), ran.stderr
        if code == 3:
            asyncio.run(self._settle_doubts())
            return self.attempt(**kill)
        return code != 0

    async def _settle_doubts(self):
        """As an operator would: look whether the work was done."""
        store = agentflow.Store(self.store)
        for call in (await store.load(self.name)).in_doubt:
            self.in_doubt += 1
            item = "stamp" if call.tool == "stamp" else json.loads(call.arguments)["item"]
            # The two stamps come one after the other, so only the count tells whether this one was made.
            was_done = self.done()[item] > (self._recorded("step") if item == "stamp" else 0)
            choice = {"result": f"ordered {item}"} if was_done else {"retry": True}
            await store.resolve_tool(self.name, call.call_id, **choice)

    def _recorded(self, kind):
        from agentflow._store import control

        async def count():
            async with agentflow.Store(self.store) as store:
                await store._write(lambda _: None)  # a server may still be making a dead process's last commit
                run = await store.load(self.name)
                chats = [await control.recorded(store, self.name, None, chat_id) for chat_id in run.chats]
            return sum(e.kind == kind and e.state == "done" for chat in chats for e in chat.effects)

        return agentflow._concurrency.bridge.block(count)

    def done(self):
        log = self.folder / "done.log"
        return Counter(log.read_text().split() if log.exists() else ())

    def outcome(self):
        return json.loads((self.folder / "outcome.json").read_text())

    def finish_and_audit(self, clean):
        try:
            answered, asked = self._recorded("human"), self.done()["asked"]
        except (agentflow.RunNotFound, agentflow.StoreError):  # killed before the run was stored
            answered, asked = 0, 0
        assert not self.attempt()
        assert self.outcome()["results"] == clean.outcome()["results"]
        assert self.done() == Counter(ink=1, paper=1, stamp=2, asked=asked + (not answered))
        run = asyncio.run(agentflow.Store(self.store).load(self.name))
        needed = len(self.lab.requests[clean.name])
        self.repeated_calls = len(self.lab.requests[self.name]) - needed
        # Each needed call is recorded as paid just once, and every request beyond those is owned up to.
        assert (run.status, run.calls) == ("done", needed)
        assert self.repeated_calls <= len(run.possibly_billed)
        clean_run = asyncio.run(agentflow.Store(clean.store).load(clean.name))
        assert [len(c.messages) for c in run.chats.values()] == [len(c.messages) for c in clean_run.chats.values()]
        if "://" not in self.store:
            with closing(sqlite3.connect(self.store)) as database:
                assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def clean_trial(lab, folder):
    trial = Trial(lab, "clean", folder)
    assert not trial.attempt()
    return trial
