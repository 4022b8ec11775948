"""Users' own task groups and cancellations, in flows, tools and callbacks."""

import asyncio
import contextvars
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import agentflow
from agentflow import AgentflowError, Budget, BudgetExceeded, Runtime, Store, flow, step
from tests.support.lab import entry, eventually, tool_calls
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio
STORED = {"store": "runs.db", "run_id": "r"}


async def status():
    return (await Store("runs.db").load("r")).status


async def survive_a_failed_task_group():
    async def fail():
        await asyncio.sleep(0.01)
        raise ValueError

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
    except* ValueError:
        pass


async def await_a_cancelled_task(*_):
    task = asyncio.create_task(asyncio.Event().wait())
    task.cancel()
    await task


async def raise_a_scopes_cancellation_outside_it(*_):
    with anyio.CancelScope() as scope:
        scope.cancel()
        try:
            await anyio.sleep_forever()
        except asyncio.CancelledError as error:
            caught = error
    raise caught


strays = pytest.mark.parametrize("stray", [await_a_cancelled_task, raise_a_scopes_cancellation_outside_it])


async def test_a_cap_does_not_make_a_task_group_cut_off_the_calls_beside_it(lab):
    bot, sent, refused = lab.bot("bot", "ok"), [], []

    async def send():
        sent.append("mail")
        await eventually(lambda: refused)
        await asyncio.sleep(0.3)
        return "sent"

    async def talk():
        await eventually(lambda: sent)
        await bot.a_ask("first")
        refused.append("second")
        await bot.a_ask("second")

    @flow
    async def notify() -> str:
        async with asyncio.TaskGroup() as group:
            sending = group.create_task(step("send", send))
            group.create_task(talk())
        return sending.result()

    with pytest.raises(BudgetExceeded):
        await notify.a_run(budget=Budget(calls=1), **STORED)
    assert await notify.a_run(budget=Budget(calls=9), **STORED) == "sent"
    assert sent == ["mail"]


async def test_a_cap_stops_a_flow_whose_step_waits_for_the_refused_tasks_lock(lab, monkeypatch):
    set_limits(monkeypatch, FINISHING_SECONDS=0.1)
    bot, lock = lab.bot("bot", "ok"), asyncio.Lock()

    async def write():
        async with lock:
            return "written"

    @flow
    async def locked() -> str:
        async with lock:
            writing = asyncio.create_task(step("write", write))
            await bot.a_ask("first")
            await bot.a_ask("second")
        return await writing

    with pytest.raises(BudgetExceeded):
        await locked.a_run(budget=Budget(calls=1), **STORED)
    assert await locked.a_run(budget=Budget(calls=9), **STORED) == "written"


async def test_a_cap_stops_a_flow_that_waits_for_the_workers_that_it_has_ended(lab, monkeypatch):
    set_limits(monkeypatch, UNWINDING_SECONDS=0.05)
    bot = lab.bot("bot", lambda request: "ok")

    @flow
    async def pool() -> int:
        queue, answers = asyncio.Queue(), []

        async def work():
            while not queue.empty():
                answers.append(await bot.a_ask(queue.get_nowait()))
                queue.task_done()

        for number in range(6):
            queue.put_nowait(f"item {number}")
        workers = asyncio.gather(work(), work(), return_exceptions=True)
        await queue.join()
        await workers
        return len(answers)

    with anyio.fail_after(20), pytest.raises(BudgetExceeded):
        await pool.a_run(budget=Budget(calls=2), **STORED)
    assert await status() == "over_budget"
    assert await pool.a_run(budget=Budget(calls=9), **STORED) == 6
    assert lab.calls == 6


@pytest.mark.parametrize("in_own_task", [False, True])
async def test_a_flow_that_was_cancelled_resumes_past_the_step_in_its_finally_block(lab, in_own_task):
    bot, saved, stop = lab.bot("bot", "one", "two"), [], anyio.CancelScope()

    async def collect():
        answers = []
        try:
            answers.append((await bot.a_ask("first")).summary)
            if not stop.cancel_called:
                stop.cancel()
                await anyio.sleep_forever()
            answers.append((await bot.a_ask("second")).summary)
        finally:
            await step("save", lambda: saved.append(len(answers)))
        return answers

    @flow
    async def careful() -> list[str]:
        return await (asyncio.create_task(collect()) if in_own_task else collect())

    with stop:
        await careful.a_run(**STORED)
    assert [await careful.a_run(**STORED) for _ in range(2)] == [["one", "two"]] * 2
    assert saved.count(2) == 1


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_finally_block_runs_again_only_the_steps_that_have_more_to_do(lab, error):
    bot, done, errors = lab.bot("bot", "one", "two"), [], [error, error]

    def note(text):
        done.append(text)

    @flow
    def careful() -> None:
        answers = [[] for _ in range(300)]
        try:
            answers.append(bot.ask("first").summary)
            if errors:
                raise errors.pop()
            answers.append(bot.ask("second").summary)
        finally:
            step("save", lambda: note(answers[-1]))
            step("unlock", lambda: note("unlock"))

    for _ in range(2):
        with pytest.raises(error):
            careful.run(**STORED)
    careful.run(**STORED)
    careful.run(**STORED)
    assert done == ["one", "unlock", "two"]


def test_a_pools_jobs_that_ask_the_same_each_get_their_own_answer_back(lab):
    numbers, pauses = itertools.count(), [0.0, 0.05, 0.1]
    bot = lab.bot("bot", lambda request: f"answer {next(numbers)}")

    def job(number):
        time.sleep(pauses[number])
        return bot.ask(f"Job {number} has {bot.ask('An idea?').summary}").summary

    @flow
    def pooled() -> list[str]:
        with ThreadPoolExecutor(3) as pool:
            jobs = [pool.submit(contextvars.copy_context().run, job, number) for number in range(3)]
        return [each.result() for each in jobs]

    first = pooled.run(**STORED)
    pauses.reverse()
    assert pooled.run(**STORED) == first
    assert lab.calls == 6


async def test_a_flow_goes_on_and_resumes_after_its_task_group_has_failed(lab):
    bot = lab.bot("bot", "one", "two")

    @flow
    async def sturdy() -> str:
        await bot.a_ask("first")
        await survive_a_failed_task_group()
        return (await bot.a_ask("second")).summary

    with pytest.raises(BudgetExceeded):
        await sturdy.a_run(budget=Budget(calls=1), **STORED)
    assert [await sturdy.a_run(budget=Budget(calls=9), **STORED) for _ in range(2)] == ["two", "two"]
    assert lab.calls == 2


async def test_a_flow_waits_for_a_person_after_its_task_group_has_failed(lab):
    def pay() -> str:
        """Pay."""
        return "paid"

    def reply(request):
        return "done" if request["messages"][-1]["role"] == "tool" else tool_calls(("pay", {}))

    bot = lab.bot("bot", reply)
    agentflow.register_function(pay, caller=bot, executor=bot, description="Pay.", needs_approval=True)

    @flow
    async def sturdy() -> str:
        await survive_a_failed_task_group()
        return (await bot.a_ask("pay")).summary

    async def is_waiting():
        return await status() == "waiting"

    async with Runtime({"sturdy": sturdy}, store="runs.db") as runtime:
        handle = await runtime.start("sturdy", run_id="r")
        await eventually(is_waiting)
        await handle.approve()
        assert await handle.result() == "done"


def payer(lab, paid):
    def pay(bill: str) -> str:
        paid.append(bill)
        return bill

    def reply(request):
        last = request["messages"][-1]
        return last["content"] if last["role"] == "tool" else tool_calls(("pay", {"bill": last["content"]}))

    bot = lab.bot("bot", reply)
    agentflow.register_function(pay, caller=bot, executor=bot, description="Pay.", needs_approval=True)
    return bot


async def test_a_chat_on_a_flows_own_thread_hears_of_its_approval(lab):
    bot = payer(lab, paid := [])

    @flow
    async def threaded() -> list[str]:
        return [(await asyncio.to_thread(bot.ask, bill)).summary for bill in ("rent", "water")]

    async with Runtime({"threaded": threaded}, store="runs.db") as runtime:
        handle = await runtime.start("threaded", run_id="r")
        with anyio.fail_after(30):
            async for event in handle.events():
                if event.type == "run_waiting":
                    await handle.approve()
            assert await handle.result() == paid == ["rent", "water"]


async def test_the_question_of_a_chat_that_its_flow_has_cancelled_is_withdrawn(lab):
    bot = payer(lab, paid := [])

    @flow
    async def either() -> None:
        tasks = [asyncio.create_task(bot.a_ask(bill)) for bill in ("by card", "in cash")]
        _, [other] = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        other.cancel()
        await bot.a_ask("tip")

    async with Runtime({"either": either}, store="runs.db") as runtime:
        handle, shown = await runtime.start("either", run_id="r"), []
        async for event in handle.events():
            if event.type == "run_waiting":
                questions = sorted(await handle.questions(), key=lambda question: question.arguments)
                shown.append([json.loads(question.arguments)["bill"] for question in questions])
                await handle.approve(question_id=questions[0].id)
    assert shown == [["by card", "in cash"], ["tip"]]
    assert paid == ["by card", "tip"]


async def test_a_chat_times_out_after_a_callbacks_task_group_has_failed(lab):
    bot = lab.bot("bot", "ok")

    async def survive(*_, **__):
        await survive_a_failed_task_group()
        return False, None

    async def hang(*_, **__):
        await anyio.sleep_forever()

    bot.register_reply([agentflow.Agent, None], hang)
    bot.register_reply([agentflow.Agent, None], survive)
    with pytest.raises(agentflow.ChatTimeout):
        await agentflow.a_initiate_chats([entry(lab.plain("user"), bot, chat_id=1, timeout=0.5)], **STORED)
    assert await status() == "failed"


@strays
async def test_a_stray_cancellation_fails_a_flow(stray):
    @flow
    async def careless() -> None:
        await stray()

    with pytest.raises(AgentflowError, match="nothing cancelled its run"):
        await careless.a_run(**STORED)
    assert await status() == "failed"


@strays
async def test_a_stray_cancellation_fails_only_its_row_of_a_flow(stray):
    @flow
    async def careless(number: int) -> int:
        if number == 1:
            await stray()
        return number

    rows = await agentflow.a_run_batch(careless, [{"number": number} for number in range(3)], **STORED)
    assert [row.status for row in rows.values()] == ["done", "failed", "done"]


@strays
@pytest.mark.parametrize("is_batch", [False, True])
async def test_a_queue_that_a_stray_cancellation_cut_off_is_not_done(lab, stray, is_batch):
    queue = [entry(lab.plain("user"), lab.bot("bot", "ok"), chat_id=1, message=stray)]
    run = agentflow.a_run_batch(queue, [{}, {}], **STORED) if is_batch else agentflow.a_initiate_chats(queue, **STORED)
    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(run)
    assert await status() == "cancelled"
