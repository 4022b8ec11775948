import asyncio
import threading

import pytest

from agentflow import ConfigError, RunBusy, Store, ToolContext, flow, register_function
from tests.support.lab import eventually, tool_calls

pytestmark = pytest.mark.anyio


def support(bot):
    @flow
    async def support(message: str) -> str:
        return (await bot.a_ask(message)).summary

    return {"support": support}


def say(runtime, text, **options):
    return runtime.start("support", inputs={"message": text}, **{"scope": "u1", "session": "s"} | options)


def asking_bot(lab):
    def refund() -> str:
        return "refunded"

    bot = lab.bot("bot", tool_calls(("refund", {})), "Done.")
    register_function(refund, caller=bot, executor=bot, description="Refund.", needs_approval=True)
    return bot


async def heard(store):
    return [message["content"] for message in await store.session_messages("s", scope="u1")]


async def test_turns_keep_their_order_between_two_runtimes(lab, make_runtime):
    flows = support(lab.bot("bot"))
    async with make_runtime(flows) as first, make_runtime(flows) as second:
        runs = [await say(runtime, text) for runtime, text in zip([first, second] * 2, "abcd", strict=True)]
        await asyncio.gather(*(run.result() for run in runs))
    whole = [said for text in "abcd" for said in (text, f"bot({text})")]
    assert [message["content"] for message in lab.requests["bot"][-1]["messages"][1:]] == whole[:-1]
    assert await heard(first.store) == whole


async def test_messages_wait_behind_an_approval_even_through_a_restart(lab, make_runtime):
    bot = asking_bot(lab)
    async with make_runtime(support(bot)) as runtime:
        await eventually((await say(runtime, "refund", run_id="first")).questions)
        await say(runtime, "hello?")
        assert await (await say(runtime, "x", session="other")).result()
    async with make_runtime(support(bot)) as runtime:
        direct = asyncio.create_task(bot.a_ask("direct", store=runtime.store, scope="u1", session="s", run_id="direct"))
        await eventually(lambda: has_run(runtime, "direct"))
        assert lab.calls == 2
        await (await runtime.get("first", scope="u1")).approve()
        await direct
    said = await heard(runtime.store)
    assert said[0] == "refund" and said[2] == "refunded"
    assert said[4:] == ["hello?", "bot(hello?)", "direct", "bot(direct)"]


async def has_run(runtime, run_id):
    return run_id in [run.run_id for run in await runtime.store.runs()]


async def test_cancelling_a_turn_lets_the_next_begin(lab, make_runtime):
    async with make_runtime(support(asking_bot(lab))) as runtime:
        first, second, third = [await say(runtime, text) for text in "abc"]
        await eventually(first.questions)
        await second.cancel()
        await first.cancel()
        assert await third.result() == "Done."


async def test_turns_that_wait_count_as_queued(lab, make_runtime):
    async with make_runtime(support(asking_bot(lab)), max_queued_runs=2, max_active_runs=1) as runtime:
        await eventually((await say(runtime, "a")).questions)
        with pytest.raises(RunBusy):
            for text in "bcdefg":
                await say(runtime, text)


async def test_tools_get_their_scopes_deps(lab, make_runtime):
    def look(context: ToolContext) -> str:
        """Look."""
        return context.deps

    bot = lab.bot("bot", tool_calls(("look", {})), functions=[look])
    async with make_runtime(support(bot), deps=str.upper) as runtime:
        assert await (await say(runtime, "a")).result() == "bot(U1)"


async def test_direct_calls_take_turns(lab, where):
    go_on = threading.Event()
    bot = lab.bot("bot", lambda _: go_on.wait(20) and "first")
    options = {"store": where, "scope": "u1", "session": "s"}
    async with Store(where) as store:
        turns = []
        for text in "abc":
            turns.append(asyncio.create_task(bot.a_ask(text, **options)))
            while len(await store.runs()) < len(turns):
                await asyncio.sleep(0.005)
        turns[1].cancel()
        go_on.set()
        assert [message["content"] for message in (await turns[2]).chat_history] == ["a", "first", "c", "first"]


async def test_a_tool_may_start_a_turn_of_its_own_session(lab, where):
    options = {"store": where, "scope": "u1", "session": "s"}

    async def consult() -> str:
        """Ask the expert."""
        return (await lab.bot("expert").a_ask("q", **options)).summary

    bot = lab.bot("bot", tool_calls(("consult", {})), functions=[consult])
    assert (await bot.a_ask("a", **options)).summary == "bot(expert(q))"


async def test_a_turn_cannot_wait_for_the_next_turn_of_its_session(lab, make_runtime):
    @flow
    async def turn(is_first: bool) -> str:
        if is_first:
            later = await runtime.start("turn", inputs={"is_first": False}, session="s", run_id="later")
            with pytest.raises(ConfigError, match="begins only after"):
                await later.result()
        return "done"

    async with make_runtime({"turn": turn}) as runtime:
        assert await (await runtime.start("turn", inputs={"is_first": True}, session="s")).result() == "done"
        assert await (await runtime.get("later")).result() == "done"
