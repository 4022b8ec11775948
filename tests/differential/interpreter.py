"""Runs a generated program on either library, and returns all that could be seen of it as JSON data."""

import asyncio
import contextlib
import importlib
import io
import json
import random
import re
import sys
from unittest import mock

from .cast import Cast

MODES = ("sync", "async", "async with async callbacks")
_WORDING = re.compile(r"Error: (?:Expecting|the arguments must be).*?(?:JSON format\.|\)\)\.)", re.DOTALL)


def observe(library, program, mode):
    with contextlib.redirect_stdout(io.StringIO()):
        seen = _Run(library, program, mode).observe()
    return json.loads(_WORDING.sub("Error: not JSON", json.dumps(seen)))


class _Run:
    def __init__(self, library, program, mode):
        self.library, self.program, self.is_async = library, program, mode != "sync"
        self.cast = Cast(library, program, async_callbacks=mode == MODES[2])
        self.lines, self.numbers = list(program["typed"]), list((program["group"] or {}).get("numbers", ()))
        self.typed = []

    def keyboard(self, prompt=""):
        if "speak" in prompt:
            return self.numbers.pop() if self.numbers else ""
        self.typed.append(self.lines.pop() if self.lines else "exit")
        return self.typed[-1]

    def observe(self):
        random.seed(0)
        steps = []
        with mock.patch("builtins.input", self.keyboard):
            for step in self.program["steps"]:
                try:
                    value = getattr(self, step["do"])(step)
                except Exception as error:
                    steps.append({"error": self.kind_of(error)})
                    break
                steps.append(json.loads(json.dumps({"value": value, **self.memories()})))
        usage = {name: agent.get_total_usage() for name, agent in self.cast.agents.items()}
        return {"log": self.cast.log, "requests": self.cast.requests, "steps": steps, "usage": usage}

    def kind_of(self, error):
        errors = importlib.import_module(f"{self.library.__name__}.exception_utils")
        return next(
            c.__name__ for c in type(error).__mro__ if c.__module__ == "builtins" or hasattr(errors, c.__name__)
        )

    def memories(self):
        histories = {
            name: {peer.name: messages for peer, messages in agent.chat_messages.items() if messages and peer}
            for name, agent in self.cast.agents.items()
        }
        return {"histories": histories, "group": self.cast.group and self.cast.group.messages}

    def call(self, owner, name, /, *args, **kwargs):
        # A call by hand to a_send or a_generate_reply passes by an override of the plain method.
        if self.is_async and (self.cast.async_callbacks or name not in ("send", "generate_reply")):
            return asyncio.run(getattr(owner, f"a_{name}")(*args, **kwargs))
        return getattr(owner, name)(*args, **kwargs)

    def results(self, run):
        """AutoGen's `cost` and `human_input` mean something else, so its side reports what ours should hold."""
        calls, typed = self.calls(), len(self.typed)
        results = run()
        results = [results[key] for key in sorted(results)] if isinstance(results, dict) else results
        cost, answers = self.calls() - calls, self.typed[typed:]
        if self.library.__name__ == "agentflow":
            cost = sum(result.cost["usage_including_cached_inference"]["total_cost"] for result in results)
            answers = [answer for result in results for answer in result.human_input]
        chats = [{"history": result.chat_history, "summary": result.summary} for result in results]
        return {"chats": chats, "cost": cost, "human_input": answers}

    def calls(self):
        return sum(map(len, self.cast.requests.values()))

    def chat(self, step):
        keys = self.cast.entry(step["keys"])
        return self.results(lambda: [self.call(keys.pop("sender"), "initiate_chat", **keys)])

    def queue(self, step):
        module = sys.modules[f"{self.library.__name__}.agentchat.chat"]
        return self.results(lambda: self.call(module, "initiate_chats", list(map(self.cast.entry, step["queue"]))))

    graph = queue

    def resume(self, step):
        manager = self.cast.agents["chat_manager"]
        saved = manager.messages_to_string(step["saved"]) if step.get("as_text") else step["saved"]
        agent, message = self.call(manager, "resume", saved, step.get("remove"))
        self.cast.note("resumed", agent, message, self.memories())
        return self.results(lambda: [self.call(agent, "initiate_chat", manager, message=message, clear_history=False)])

    def pair(self, step):
        return self.cast.agents[step["agent"]], self.cast.agents.get(step["peer"])

    def send(self, step):
        agent, peer = self.pair(step)
        self.call(agent, "send", "by hand", peer, request_reply=step["with"])

    def reply(self, step):
        agent, peer = self.pair(step)
        return self.call(agent, "generate_reply", messages=[{"role": "user", "content": "ping"}], sender=peer)

    def clear(self, step):
        agent, peer = self.pair(step)
        agent.clear_history(peer, step["with"])

    def reset(self, step):
        agent, peer = self.pair(step)
        (agent if peer else self.cast.agents.get("chat_manager", agent)).reset()

    def change(self, step):
        agent, peer = self.pair(step)
        agent.update_system_message("You have changed.")
        agent.update_max_consecutive_auto_reply(step["with"] or 0, peer)
        return [agent.max_consecutive_auto_reply(), agent.max_consecutive_auto_reply(peer)]
