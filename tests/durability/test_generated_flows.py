import asyncio
import random

import pytest

import agentflow
from tests.durability.generated_flows import Program, assert_same_run, model
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio


# In the last three, workers may swap items, and then wait for tasks of their own or ask the very same things.
@pytest.mark.parametrize("seed", [*range(6), 6, 8, 219])
async def test_a_flow_that_is_stopped_anywhere_and_resumed_at_another_pace_gives_the_clean_value(
    lab, seed, monkeypatch
):
    set_limits(monkeypatch, PATIENCE_SECONDS=10**6)  # No replay may count on it.
    dice, store = random.Random(seed), agentflow.Store("runs.db")
    steps = {"clean": [], "stopped": []}

    def run(name, calls=1000):
        flow = Program(lab.config(name, model), steps[name].append, timing=dice.random()).flow(seed)
        return flow.a_run(store=store, run_id=name, budget=agentflow.Budget(calls=calls))

    value, clean = await run("clean"), await store.load("clean")
    for calls in sorted(dice.sample(range(clean.calls), min(clean.calls, 2))):
        with pytest.raises(agentflow.BudgetExceeded):
            await run("stopped", calls)
    assert await run("stopped") == value
    assert assert_same_run(await store.load("stopped"), lab.requests["stopped"], clean, lab.requests["clean"]) == 0
    paid = lab.calls
    assert (await run("stopped"), lab.calls) == (value, paid)
    assert sorted(steps["stopped"]) == sorted(steps["clean"])


@pytest.mark.parametrize("on_threads", [False, True])
async def test_tasks_that_ask_the_same_thing_get_their_own_answers_back(lab, on_threads):
    bot = lab.bot("bot", "first", "second")

    async def run(order):
        turns = {number: asyncio.Event() for number in order}
        turns[order[0]].set()

        async def draft(number):
            await turns[number].wait()
            asking = asyncio.to_thread(bot.ask, "Write.") if on_threads else bot.a_ask("Write.")
            if order == [1, 0]:  # A replay holds back the answer until the other task has had its own.
                asyncio.get_running_loop().call_later(0.02, turns[0].set)
            answer = await asking
            turns[order[1]].set()
            return answer.summary

        @agentflow.flow
        async def drafts() -> list[str]:
            return await asyncio.gather(draft(0), draft(1))

        return await drafts.a_run(store="runs.db", run_id="r")

    assert await run([0, 1]) == await run([1, 0]) == ["first", "second"]
    assert asyncio.get_running_loop().get_task_factory() is None


async def test_a_task_that_is_far_slower_in_the_replay_is_no_change(lab, monkeypatch):
    set_limits(monkeypatch, PATIENCE_SECONDS=0)
    bot = lab.bot("bot")

    async def run(leader, calls):
        has_led = asyncio.Event()

        async def ask(text):
            if text != leader:
                await has_led.wait()
            answer = await bot.a_ask(text)
            has_led.set()
            if calls == 1:
                raise agentflow.RunCancelled("Stopped.")
            return answer.summary

        @agentflow.flow
        async def both() -> list[str]:
            tasks = [asyncio.create_task(ask(text)) for text in ("ab" if calls == 2 else "a")]
            return await asyncio.gather(*tasks)

        return await both.a_run(store="runs.db", run_id="r")

    with pytest.raises(agentflow.RunCancelled):
        await run("a", calls=1)
    assert (await run("b", calls=2), lab.calls) == (["bot(a)", "bot(b)"], 2)
