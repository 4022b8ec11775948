"""A sync call in an async flow stops the flow's other tasks, so it must never wait for them."""

import asyncio
import threading

import pytest

from agentflow import Budget, BudgetExceeded, ConfigError, RunChanged, Runtime, flow
from tests.support.limits import set_limits

STORED = {"store": "runs.db", "run_id": "r"}


def test_it_needs_no_place_that_a_stopped_chat_holds(lab):
    bot = lab.bot("bot")

    async def both(text):
        return bot.ask((await bot.a_ask(text)).summary).summary

    @flow
    async def work():
        return await asyncio.gather(*map(both, "abc"))

    assert work.run(max_concurrency=1) == ["bot(bot(a))", "bot(bot(b))", "bot(bot(c))"]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_it_does_not_wait_for_its_turn_in_a_replay(lab, is_recorded):
    bot, is_first = lab.bot("bot"), True

    @flow
    async def work():
        has_answer = asyncio.Event()

        async def sync():
            if is_first:
                await (has_answer if is_recorded else asyncio.Event()).wait()
            return bot.ask("sync").summary

        async def other():
            answer = await bot.a_ask("other")
            has_answer.set()
            if is_first and not is_recorded:
                raise RuntimeError
            return answer.summary

        answers = await asyncio.gather(sync(), other())
        if is_first:
            raise RuntimeError
        return answers

    with pytest.raises(RuntimeError):
        work.run(**STORED)
    is_first = False
    assert work.run(**STORED) == ["bot(sync)", "bot(other)"]
    assert lab.calls == 2


def test_a_changed_one_is_refused_before_it_is_paid_for(lab):
    bot, question = lab.bot("bot"), "old"

    async def ask():
        bot.ask(question)
        raise RuntimeError

    @flow
    async def work():
        await asyncio.gather(ask())

    with pytest.raises(RuntimeError):
        work.run(**STORED)
    question = "new"
    with pytest.raises(RunChanged, match="'old'"):
        work.run(**STORED)
    assert lab.calls == 1


def test_it_does_not_wait_for_budget_that_a_stopped_call_holds(lab, monkeypatch):
    set_limits(monkeypatch, BLOCKED_SECONDS=0.05)
    has_arrived, may_answer = threading.Event(), threading.Event()

    def answer(request):
        has_arrived.set()
        may_answer.wait(30)
        return "late"

    slow, bot = lab.bot("slow", answer), lab.bot("bot")

    async def main():
        task = asyncio.create_task(slow.a_ask("a"))
        await asyncio.to_thread(has_arrived.wait, 30)
        try:
            bot.ask("b")
        finally:
            may_answer.set()
            await task

    with pytest.raises(BudgetExceeded, match="Use the `a_` methods"):
        flow(lambda: asyncio.run(main())).run(budget=Budget(calls=1))
    assert lab.calls == 1


@pytest.mark.anyio
async def test_it_may_not_block_a_runtime_until_a_person_answers(lab):
    user, boss = lab.plain("user"), lab.plain("boss", human_input_mode="ALWAYS")

    @flow
    async def work():
        user.initiate_chat(boss, message="May I?", max_turns=1)

    async with Runtime({"work": work}, store="runs.db") as runtime:
        run = await runtime.start("work")
        with pytest.raises(ConfigError, match="Await the `a_` method"):
            await run.result()
        assert (await run.status(), await run.questions()) == ("failed", [])
