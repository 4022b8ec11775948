"""Runs that their process leaves behind, by stopping or by dying."""

import asyncio

import pytest

import agentflow
from tests.runtime.test_behaviour import pay_then_thank, single
from tests.support.lab import entry, eventually
from tests.support.limits import set_limits
from tests.support.python import run_python

pytestmark = pytest.mark.anyio

SERVICE = """
import asyncio, os, sys
import agentflow
from tests.support.limits import set_limits

set_limits(None, MOST_CRASHES=2)


async def message(sender, recipient, context):
    for number in range(int(sys.argv[1])):
        await agentflow.step(f"step {number}", int)
    return os._exit(9) if sys.argv[2] == "dies" else "hi"


async def main():
    a, b = (agentflow.ConversableAgent(name, llm_config=False, human_input_mode="NEVER") for name in "ab")
    queue = [{"sender": a, "recipient": b, "message": message, "max_turns": 1}]
    async with agentflow.Runtime({"f": queue}, store=sys.argv[3]) as runtime:
        run = await runtime.start("f", run_id="r")
        if sys.argv[2] == "mended":
            await run.resume()
        try:
            print((await run.result())[0].status)
        except agentflow.AgentflowError as error:
            print(await run.status(), error)


asyncio.run(main())
"""


def serve(where, steps, fate="dies"):
    service = run_python("-c", SERVICE, steps, fate, where)
    return service.stdout.strip() or service.returncode


def test_a_run_that_kills_its_process_fails_once_it_gets_no_further(where):
    assert [serve(where, steps) for steps in (1, 2, 2)] == [9, 9, 9]
    assert serve(where, 2).startswith("failed The process that had run 'r' died 2 times in a row")
    assert serve(where, 2, "mended") == "done"


async def test_restarts_are_no_crashes_and_resuming_a_run_that_was_taken_over_does_nothing(
    lab, make_runtime, monkeypatch
):
    set_limits(monkeypatch, MOST_CRASHES=1)
    flows = single(lab, lab.hang)
    for calls in (1, 2, 3):
        async with make_runtime(flows, drain_timeout=0) as runtime:
            run = await runtime.start("one", run_id="r")
            await eventually(lambda calls=calls: lab.calls == calls)
            if calls > 1:
                await run.resume()
            with pytest.raises(agentflow.RunBusy):
                await run.resume(on_change="keep")
            assert await run.status() == "running"


async def test_a_draining_runtime_leaves_a_tool_for_the_next(lab, make_runtime):
    user, bot, leaving, payments = lab.plain("user"), lab.bot("bot", pay_then_thank), asyncio.Event(), []
    begun = asyncio.Event()

    async def message(*_):
        begun.set()
        await leaving.wait()
        return "hi"

    async def pay() -> str:
        payments.append(1)
        return "paid"

    agentflow.register_function(pay, caller=bot, executor=user, description="Pay.")
    flows = {"f": [entry(user, bot, message, max_turns=2)]}
    async with make_runtime(flows, drain_timeout=1) as runtime:
        run = await runtime.start("f", run_id="r")
        await begun.wait()
        leaving.set()
    assert (payments, await run.status()) == ([], "crashed")
    async with make_runtime(flows) as runtime:
        assert (await (await runtime.get("r")).result())[0].status == "done"
    assert payments == [1]
