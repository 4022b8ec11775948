"""A replay gives the same value at any pace, and gives up its order only where that cannot be kept."""

import asyncio
import itertools
import threading

import anyio
import pytest

from agentflow import Budget, BudgetExceeded, RunChanged, flow, step
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio
STORED = {"store": "runs.db", "run_id": "r"}


@pytest.fixture
def patience(monkeypatch):
    """By default it never runs out, so a replay that counts on it hangs."""

    def set_to(seconds):
        set_limits(monkeypatch, PATIENCE_SECONDS=seconds)

    set_to(10**6)
    return set_to


@pytest.mark.parametrize("sleeper", ["the task", "its parent"])
async def test_the_order_is_kept_however_long_a_task_sleeps(lab, patience, sleeper):
    bot, delay = lab.bot("bot"), 0
    patience(0.04)

    @flow
    async def work():
        order = []

        async def ask(text, seconds):
            await anyio.sleep(seconds)
            order.append((await bot.a_ask(text)).summary)

        async def late_start():
            await asyncio.sleep(delay if sleeper == "its parent" else 0)
            await asyncio.gather(ask("a", delay if sleeper == "the task" else 0))
            has_ended.set()

        async def second():
            if not delay:
                await has_ended.wait()
            await ask("b", 0)

        has_ended = asyncio.Event()
        await asyncio.gather(late_start(), second())
        return order

    assert await work.a_run(**STORED) == ["bot(a)", "bot(b)"]
    delay = 1
    assert await work.a_run(**STORED) == ["bot(a)", "bot(b)"] and lab.calls == 2


@pytest.mark.parametrize("on_change", ["raise", "keep", "rerun"])
async def test_a_change_in_a_task_is_found_with_no_wait(lab, patience, on_change):
    bot = lab.bot("bot")

    @flow
    async def work(topics: list[str]):
        return [result.summary for result in await asyncio.gather(*map(bot.a_ask, topics))]

    await work.a_run({"topics": ["a", "b", "c"]}, **STORED)
    changed = work.a_run({"topics": ["a", "x", "c"]}, on_change=on_change, **STORED)
    if on_change == "raise":
        with pytest.raises(RunChanged, match=r"recorded: user to bot: 'b'\n  now:      user to bot: 'x'"):
            await changed
    else:
        assert await changed == ["bot(a)", "bot(x)" if on_change == "rerun" else "bot(b)", "bot(c)"]
    assert lab.calls == 3 + (on_change == "rerun")


@pytest.mark.parametrize("kind", ["ask", "thread", "step"])
async def test_workers_that_split_a_queue_in_another_way_need_no_wait(lab, patience, kind):
    bot, pauses, fetched = lab.bot("bot"), [0, 0.02], []

    def fetch(item):
        fetched.append(item)
        return f"bot({item['id']})"

    async def answer(item):
        if kind == "step":
            return await step("fetch", lambda: fetch(item))
        return (await (bot.a_ask(item["id"]) if kind == "ask" else asyncio.to_thread(bot.ask, item["id"]))).summary

    @flow
    async def work():
        todo, found = asyncio.Queue(), {}

        async def worker(pause):
            while True:
                await asyncio.sleep(pause)
                item = await todo.get()
                found[item["id"]] = await answer(item)
                todo.task_done()

        for name in "abcd":
            todo.put_nowait({"id": name})
        workers = [asyncio.create_task(worker(pause)) for pause in pauses]
        await todo.join()
        for task in workers:
            task.cancel()
        return found

    for _ in range(2):
        assert await work.a_run(**STORED) == {name: f"bot({name})" for name in "abcd"}
        pauses.reverse()
    assert lab.calls + len(fetched) == 4


async def test_tasks_that_come_to_a_lock_in_another_order_go_on_and_that_order_is_recorded(lab, patience):
    bot, arrival = lab.bot("bot"), "abc"

    @flow
    async def work():
        lock, order = asyncio.Lock(), []

        async def ask(text):
            await asyncio.sleep(arrival.index(text) / 100)
            async with lock if needs_lock else asyncio.Lock():
                order.append((await bot.a_ask(text)).summary)

        await asyncio.gather(*map(ask, "abc"))
        return (await bot.a_ask(" ".join(order))).summary if goes_on else 1 / 0

    needs_lock, goes_on = True, False
    with pytest.raises(ZeroDivisionError):
        await work.a_run(**STORED)
    arrival, goes_on = "cba", True
    assert await work.a_run(**STORED) == "bot(bot(c) bot(b) bot(a))"
    arrival, needs_lock = "abc", False
    assert await work.a_run(**STORED) == "bot(bot(c) bot(b) bot(a))" and lab.calls == 4


@pytest.mark.parametrize("seed", range(3))
async def test_answers_that_come_at_once_reach_the_flow_in_an_order_that_replays(lab, seed):
    bot, numbers = lab.bot("bot"), itertools.count()

    async def nested(text, depth):
        return (await asyncio.gather(nested(text, depth - 1)))[0] if depth else (await bot.a_ask(text)).summary

    async def counted():
        return next(numbers)

    @flow
    async def work():
        pending = {asyncio.create_task(nested(str(n), (n + seed) % 3)) for n in range(6)}
        pending |= {asyncio.create_task(step("count", counted)) for _ in range(4)}
        rounds = []
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            rounds.append([task.result() for task in done])
        return rounds

    assert await work.a_run(**STORED) == await work.a_run(**STORED)


async def test_a_timeout_around_several_calls_strikes_again_in_a_replay(lab, patience):
    quick, slow = lab.bot("quick"), lab.bot("slow", lab.hang, "late")
    patience(0.04)

    @flow
    async def work():
        with anyio.move_on_after(1):
            await step("wait", lambda: anyio.sleep(0.7))
            return (await slow.a_ask("Well?")).summary
        return (await quick.a_ask("No time.")).summary + (await quick.a_ask("Bye.")).summary

    with pytest.raises(BudgetExceeded):
        await work.a_run(budget=Budget(calls=2), **STORED)
    assert await work.a_run(budget=Budget(calls=9), **STORED) == "quick(No time.)quick(Bye.)"
    assert len(lab.requests["slow"]) == 1


async def test_the_function_does_not_take_a_late_tasks_answer_to_the_same_question(lab, patience):
    bot, is_resumed = lab.bot("bot", "first", "second"), False

    @flow
    async def work():
        async def draft():
            await asyncio.sleep(0.1 * is_resumed)
            return (await bot.a_ask("Write.")).summary

        task = asyncio.create_task(draft())
        if not is_resumed:
            raise LookupError(await task)
        own = (await bot.a_ask("Write.")).summary
        return [await task, own]

    with pytest.raises(LookupError):
        await work.a_run(**STORED)
    is_resumed = True
    assert await work.a_run(**STORED) == ["first", "second"]


async def test_tasks_that_ask_the_same_thing_behind_a_lock_keep_their_own_answers(lab, patience):
    numbers, arrival = itertools.count(), "abcd"
    bot, judge = lab.bot("bot", lambda _: str(next(numbers))), lab.bot("judge")

    @flow
    async def work():
        lock = asyncio.Semaphore(1)

        async def draft(name):
            await asyncio.sleep(arrival.index(name) / 100)
            async with lock:
                return (await judge.a_ask(name + (await bot.a_ask("An idea.")).summary)).summary

        return await asyncio.gather(*map(draft, "abcd"))

    with pytest.raises(BudgetExceeded):
        await work.a_run(budget=Budget(calls=4), **STORED)
    arrival = "dcba"
    assert (await work.a_run(budget=Budget(calls=9), **STORED))[:2] == ["judge(a0)", "judge(b1)"] and lab.calls == 8


def test_threads_that_come_to_a_lock_in_another_order_go_on(lab, patience):
    bot, arrival, lock = lab.bot("bot"), "ab", threading.Lock()
    patience(0.1)

    def ask(text, has_lock):
        if text != arrival[0]:
            has_lock.wait()
        with lock:
            has_lock.set()
            return bot.ask(text).summary

    @flow
    async def work():
        has_lock = threading.Event()
        return await asyncio.gather(*(asyncio.to_thread(ask, text, has_lock) for text in "ab"))

    assert work.run(**STORED) == ["bot(a)", "bot(b)"]
    arrival = "ba"
    assert work.run(**STORED) == ["bot(a)", "bot(b)"] and lab.calls == 2
