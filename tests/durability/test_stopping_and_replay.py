"""What stops a run, and what a replay makes of errors and changes."""

import asyncio
import subprocess
import sys
import threading
import time
from functools import partial, wraps

import pytest
from pydantic import BaseModel, ValidationError

import agentflow
from agentflow import Budget, BudgetExceeded, ConfigError, RunChanged, Store, ToolInDoubt, a_initiate_chats
from tests.support.lab import entry, eventually, tool_calls
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio


@pytest.fixture
def stored(tmp_path):
    return partial(a_initiate_chats, store=tmp_path / "runs.db", run_id="r")


def replying(lab, reply):
    async def reply_function(*_, **__):
        return True, await reply()

    agent = lab.plain("worker")
    agent.register_reply(agentflow.Agent, reply_function)
    return agent


async def test_a_caught_validation_error_is_replayed_as_one(lab, stored):
    class Order(BaseModel):
        count: int

    seen, runs = [], []

    def parse():
        runs.append(1)
        return Order(count="many")

    async def reply():
        try:
            await agentflow.step("parse", parse)
        except ValidationError as error:
            seen.append((str(error), error.title, [(e["type"], e["loc"], e["msg"]) for e in error.errors()]))
        return "went on"

    queue = [entry(lab.plain("user"), replying(lab, reply))]
    await stored(queue)
    await stored(queue)
    assert (len(runs), len(seen), seen[0]) == (1, 2, seen[-1])


async def test_a_caught_error_of_a_class_that_a_function_made_is_replayed_as_one(lab, stored):
    caught = []

    def queue():
        class Refused(Exception):
            pass

        def refuse():
            raise Refused("no")

        async def reply():
            try:
                await agentflow.step("ask", refuse)
            except Refused as error:
                caught.append(error)  # which keeps the earlier class alive
            return "went on"

        return [entry(lab.plain("user"), replying(lab, reply))]

    for _ in range(3):
        await stored(queue())
    assert [f"{type(error).__name__}: {error}" for error in caught] == ["Refused: no"] * 3


@pytest.mark.parametrize("value", [object(), b"\xff"], ids=["object", "bytes"])
async def test_a_step_whose_value_cannot_be_stored_does_not_run_again(lab, stored, tmp_path, value):
    sent = []
    worker = replying(lab, lambda: agentflow.step("send", lambda: sent.append(1) or value))
    queue = [entry(lab.plain("user"), worker)]
    with pytest.raises(ConfigError, match="not JSON data"):
        await stored(queue)
    with pytest.raises(ToolInDoubt) as caught:
        await stored(queue)
    await Store(tmp_path / "runs.db").resolve_tool("r", caught.value.call_id, result="sent")
    assert ((await stored(queue))[0].summary, sent) == ("sent", [1])


class Absent:
    """A person who does not answer, and a message that is sent only once they have been asked."""

    def __init__(self):
        self.asked = asyncio.Event()

    async def ask(self, _):
        self.asked.set()
        await asyncio.Event().wait()

    async def message(self, *_):
        await self.asked.wait()
        return "hi"


async def leave(_):
    return "exit"


@pytest.mark.parametrize("way", ["human", "input", "override"])
async def test_the_budgets_error_does_not_wait_for_another_chats_answer(lab, stored, monkeypatch, way):
    set_limits(monkeypatch, LAST_ANSWER_SECONDS=0)
    absent, user, person = Absent(), lab.plain("user"), lab.plain("person", human_input_mode="ALWAYS")
    queue = [entry(user, person, chat_id=1), entry(user, lab.bot("bot"), absent.message, chat_id=2)]
    if way == "input":
        monkeypatch.setattr("builtins.input", absent.ask)
    if way == "override":
        person.a_get_human_input = absent.ask
    with pytest.raises(BudgetExceeded):
        await asyncio.wait_for(stored(queue, budget=Budget(calls=0), human=absent.ask if way == "human" else None), 30)
    if way == "override":
        person.a_get_human_input = leave
    results = await stored(queue, human=leave, budget=Budget(calls=9))
    assert [result.stop_reason for result in results.values()] == ["human_exit", "max_turns"]


async def test_a_finished_chats_change_does_not_wait_for_another_chats_answer(lab, stored, monkeypatch):
    set_limits(monkeypatch, LAST_ANSWER_SECONDS=0)
    absent, user, other = Absent(), lab.plain("user"), lab.plain("other")
    await stored([entry(user, other, "hello", chat_id=1)])
    asking = entry(user, lab.plain("person", human_input_mode="ALWAYS"), chat_id=2)
    with pytest.raises(RunChanged):
        await asyncio.wait_for(stored([entry(user, other, absent.message, chat_id=1), asking], human=absent.ask), 30)


async def test_a_tool_that_asks_is_not_cut_off_by_the_budget(lab, stored, monkeypatch):
    set_limits(monkeypatch, LAST_ANSWER_SECONDS=0)
    absent, over = Absent(), asyncio.Event()
    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("confirm", {})), "done")

    async def confirm() -> str:
        """Ask first."""
        return await user.a_get_human_input("Sure?")

    async def slow(_):
        absent.asked.set()
        await over.wait()
        await asyncio.sleep(0.05)
        return "yes"

    async def on_event(event):
        if event.type == "chat_ended":
            over.set()

    agentflow.register_function(confirm, caller=bot, executor=user)
    queue = [entry(user, bot, chat_id=1, max_turns=2), entry(user, lab.bot("other"), absent.message, chat_id=2)]
    with pytest.raises(BudgetExceeded):
        await stored(queue, budget=Budget(calls=1), human=slow, on_event=on_event)
    assert (await stored(queue, budget=Budget(calls=9)))[1].chat_history[2]["content"] == "yes"


@pytest.mark.parametrize("way", ["human", "input"])
def test_the_answer_that_a_sync_caller_must_wait_for_is_kept(lab, tmp_path, monkeypatch, way):
    set_limits(monkeypatch, LAST_ANSWER_SECONDS=0)
    asked, over = threading.Event(), threading.Event()

    def slow(_):
        asked.set()
        over.wait(30)
        time.sleep(0.05)
        return "typed"

    async def message(*_):
        await eventually(asked.is_set)
        return "hi"

    async def on_event(event):
        if event.type == "chat_ended":
            over.set()

    user, person = lab.plain("user"), lab.plain("person", human_input_mode="ALWAYS")
    queue = [entry(user, person, prerequisites=[]), entry(user, lab.bot("bot"), message)]
    run = partial(agentflow.initiate_chats, queue, store=tmp_path / "runs.db", run_id="r")
    monkeypatch.setattr("builtins.input", slow)
    with pytest.raises(BudgetExceeded):
        run(budget=Budget(calls=0), human=slow if way == "human" else None, on_event=on_event)
    assert run(human=leave, budget=Budget(calls=9))[0].summary == "typed"


@pytest.mark.parametrize(
    ("system", "message", "hint"),
    [("new", "hi", "system message of 'bot'"), ("old", "hello", "a message that is not in the record")],
)
async def test_a_change_of_messages_says_where_to_look(lab, stored, system, message, hint):
    await stored([entry(lab.plain("user"), lab.bot("bot", system_message="old"))])
    with pytest.raises(RunChanged, match=hint) as caught:
        await stored([entry(lab.plain("user"), lab.bot("bot", system_message=system), message)])
    assert caught.value.field == "messages"


@pytest.mark.parametrize("key", ["message", "summary_method", "when"])
@pytest.mark.parametrize("function", [lambda a, b: "", partial(lambda a, b, c: "", 1), lambda a, b, c, *, d: ""])
async def test_a_callable_with_the_wrong_arguments_is_refused_before_any_call(lab, key, function):
    user, bot = lab.plain("user"), lab.bot("bot")
    with pytest.raises(ConfigError, match=f"Chat 1: its `{key}` must take"):
        await a_initiate_chats([entry(user, bot), entry(user, bot) | {key: function}])
    assert lab.calls == 0


async def test_a_decorator_may_change_a_callables_arguments(lab):
    @wraps(lambda only: None)
    def summary(*arguments):
        return str(len(arguments))

    assert (await a_initiate_chats([entry(lab.plain("a"), lab.plain("b"), summary_method=summary)]))[0].summary == "3"


def test_answers_may_come_from_a_file_with_windows_line_ends():
    program = "import agentflow; print(ascii(agentflow.ConversableAgent('a', llm_config=False).get_human_input('')))"
    done = subprocess.run([sys.executable, "-c", program], input=b"exit\r\n", capture_output=True, check=True)
    assert done.stdout.split() == [b"'exit'"]
