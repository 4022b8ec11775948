import asyncio
import signal
import sqlite3
import subprocess
import threading
import time
from contextlib import closing
from contextvars import ContextVar
from inspect import iscoroutinefunction

import pytest

from agentflow import a_initiate_chats, initiate_chats
from agentflow.testing import ScriptedModel
from tests.store.runs import plain
from tests.support.lab import entry, eventually
from tests.support.limits import set_limits
from tests.support.python import Python


def calling(callback, values, **keys):
    """A chat that calls this, and keeps its value."""

    def message(*_):
        values.append(callback())
        return "hi"

    async def a_message(*_):
        values.append(await callback())
        return "hi"

    return entry(plain("a"), plain("b"), a_message if iscoroutinefunction(callback) else message, **keys)


def called_back(*callbacks):
    """Their values, from the parallel chats of one sync call."""
    values = []
    initiate_chats([calling(callback, values, prerequisites=[]) for callback in callbacks])
    return values


def nest(depth):
    return threading.get_ident() if depth == 0 else called_back(lambda: nest(depth - 1))[0]


def test_callbacks_run_on_the_blocked_thread_at_any_depth():
    assert nest(40) == threading.get_ident()


def test_callbacks_take_turns_on_the_blocked_thread_however_long_they_take():
    def slow():
        time.sleep(0.15)
        return threading.get_ident()

    assert called_back(slow, slow) == [threading.get_ident()] * 2


def test_only_errands_run_while_a_callback_waits_for_a_nested_call():
    """Reading a cache is an errand."""

    class Cache:
        def get(self, key):
            order.append(threading.get_ident())

        def set(self, key, value):
            pass

    async def nested():
        is_nested.set()
        await errand_ran.wait()

    def outer():
        called_back(nested)
        order.append("outer")

    async def once_nested(_):
        return await is_nested.wait()

    async def other():
        await is_nested.wait()
        await asyncio.sleep(0.01)
        await bot.client.a_create(prompt="hi", cache=Cache())
        errand_ran.set()

    order, is_nested, errand_ran = [], asyncio.Event(), asyncio.Event()
    bot = plain("bot", llm_config=ScriptedModel("ok").llm_config)
    behind = calling(lambda: order.append("behind"), [], when=once_nested)
    initiate_chats([chat | {"prerequisites": []} for chat in (calling(outer, []), behind, calling(other, []))])
    assert order == [threading.get_ident(), "outer", "behind"]


def test_a_thread_bound_object_works_in_a_callback():
    with closing(sqlite3.connect(":memory:")) as database:
        assert called_back(lambda: database.execute("SELECT 7").fetchone()) == [(7,)]


@pytest.mark.anyio
async def test_more_nested_callbacks_than_threads_do_not_deadlock(monkeypatch):
    set_limits(monkeypatch, MAX_THREADS=4)
    threads = []
    await a_initiate_chats([calling(lambda: nest(3), threads, chat_id=number) for number in range(40)])
    assert len(threads) == 40 and threading.get_ident() not in threads


def test_callbacks_that_spare_the_caller_run_at_once():
    barrier = threading.Barrier(2)
    bot = plain("bot", llm_config=ScriptedModel(default=lambda _: str(barrier.wait(20))).llm_config)
    results = initiate_chats([entry(plain("user"), bot, prerequisites=[]) for _ in range(2)])
    assert sorted(result.summary for result in results) == ["0", "1"]


def test_context_variables_cross_both_ways():
    variable = ContextVar("variable")
    variable.set("outer")

    def inner():
        variable.set(variable.get() + " inner")
        return called_back(variable.get)

    assert called_back(inner) == [["outer inner"]]


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt(), SystemExit(3)])
def test_an_error_comes_out_as_itself(error):
    def fail():
        raise error

    with pytest.raises(type(error)) as caught:
        called_back(lambda: called_back(fail))
    assert caught.value is error


INTERRUPTED = """
import asyncio, signal, sys, warnings, agentflow
warnings.simplefilter("error")
signal.signal(signal.SIGINT, signal.default_int_handler)
config = {"model": "bot", "base_url": sys.argv[1], "api_key": "k", "price": [1, 1]}
user, bot = agentflow.ConversableAgent("user"), agentflow.AssistantAgent("bot", llm_config=config)
chat = {"sender": user, "recipient": bot, "message": "hi", "silent": True}
try:
    agentflow.initiate_chats([chat], store="runs.db", run_id="r")
except KeyboardInterrupt:
    print(asyncio.run(agentflow.Store("runs.db").load("r")).status)
"""


@pytest.mark.anyio
async def test_ctrl_c_ends_a_sync_run_cleanly(lab):
    lab.config("bot", lab.hang)
    with Python("-c", INTERRUPTED, lab.url, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as program:
        await eventually(lambda: lab.calls, seconds=60)
        program.send_signal(signal.SIGINT)
        assert program.communicate(timeout=30) == ("cancelled\n", "")
