"""What a session's later turns and its readers get of earlier turns."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

from agentflow import Runtime, Store, flow, register_function
from agentflow.agentchat import a_initiate_group_chat
from agentflow.agentchat.group.patterns import DefaultPattern
from tests.durability.test_summarizing import bot_of, is_for_a_summary, long
from tests.support.lab import eventually, tool_calls
from tests.support.postgres import postgres, postgres_url, where  # noqa: F401

pytestmark = pytest.mark.anyio


def everything_in(where):  # noqa: F811
    if os.path.exists(where):
        connection = sqlite3.connect(where)
    else:
        import psycopg

        connection = psycopg.connect(where, options="-c search_path=agentflow")
    tables = ("effects", "results", "events", "sessions", "snapshots", "texts", "charges", "specs")
    with closing(connection):
        return str([connection.execute(f"SELECT * FROM {table}").fetchall() for table in tables])


@pytest.mark.parametrize("padding", [0, 70])
async def test_a_deleted_turn_leaves_the_summaries_of_later_runs(lab, where, padding):  # noqa: F811
    def reply(request):
        if not is_for_a_summary(request):
            return "noted " * 50
        return "pad " * padding + ("SECRET" if "SECRET" in request["messages"][1]["content"] else "nothing")

    bot, boss = bot_of(lab, reply, context_window=2000), lab.plain("boss", human_input_mode="ALWAYS")

    @flow
    async def turn(text: str, waits: bool = False) -> int:
        answer = (await bot.a_ask(text)).summary
        if waits:
            await bot.a_initiate_chat(boss, message="Right?", max_turns=1)
        return len(answer)

    def calls_for_summaries():
        return sum(map(is_for_a_summary, lab.requests["bot"]))

    async with Runtime({"turn": turn}, where) as runtime:
        await turn.a_run({"text": "SECRET"}, store=where, session="s", run_id="gone")
        direct = []
        while not calls_for_summaries():
            direct.append(({"text": long(len(direct))}, f"direct{len(direct)}"))
            await turn.a_run(direct[-1][0], store=where, session="s", run_id=direct[-1][1])
        for number in range(3):
            await (await runtime.start("turn", inputs={"text": long(number) * 3}, session="s")).result()
        before = calls_for_summaries()
        last = await runtime.start("turn", inputs={"text": long(0) * 12, "waits": True}, session="s", run_id="last")
        await eventually(last.questions)
        assert calls_for_summaries() > before > 1
    async with Runtime({"turn": turn}, where) as runtime:
        await runtime.store.delete("gone")
        assert "SECRET" not in everything_in(where)
        calls = lab.calls
        for inputs, run_id in direct:
            assert await turn.a_run(inputs, store=where, session="s", run_id=run_id) > 0
        assert lab.calls == calls
        last = await runtime.get("last")
        await last.answer((await last.questions())[0].id, "yes")
        assert await last.result() > 0
        assert "SECRET" not in everything_in(where) + json.dumps(lab.requests["bot"][calls:])
        for run in await runtime.store.runs():
            assert (await runtime.store.load(run.run_id)).status == "done"
        await runtime.store.delete_session("s")
    assert everything_in(where) == str([[]] * 8)


@pytest.mark.parametrize("has_customer", [False, True])
async def test_a_swarms_answers_are_the_assistants(lab, where, has_customer):  # noqa: F811
    bot = lab.bot("bot", lambda request: "hello")
    customer = lab.plain("customer") if has_customer else None

    @flow
    async def turn(text: str) -> None:
        await a_initiate_group_chat(DefaultPattern(bot, [bot], user_agent=customer), text)

    for text in "ab":
        await turn.a_run({"text": text}, store=where, session="s")
    async with Store(where) as store:
        said = [(message["role"], message["content"]) for message in await store.session_messages("s")]
    assert said == [("user", "a"), ("assistant", "hello"), ("user", "b"), ("assistant", "hello")]


def shop(lab, refund):
    def look() -> str:
        return "found"

    bot = lab.bot("bot", tool_calls(("look", {}), ("refund", {}), ("look", {})), "Done.")
    register_function(look, caller=bot, executor=bot, description="Look.")
    register_function(refund, caller=bot, executor=bot, name="refund", description="Refund.", needs_approval=True)

    @flow
    async def turn() -> str:
        return (await bot.a_ask("Refund it.")).summary

    return {"turn": turn}


@pytest.mark.parametrize("is_restarted", [False, True])
async def test_a_call_that_was_never_approved_did_not_run(lab, where, is_restarted):  # noqa: F811
    def refund() -> str:
        return "refunded"

    flows = shop(lab, refund)
    async with Runtime(flows, where) as runtime:
        run = await runtime.start("turn", session="s", run_id="r")
        await eventually(run.questions)
        if not is_restarted:
            await run.cancel()
    async with Runtime(flows, where) as runtime:
        if is_restarted:
            await (await runtime.get("r")).cancel()
        await (await runtime.start("turn", session="s")).result()
    told = [message["content"] for message in lab.requests["bot"][-1]["messages"] if message["role"] == "tool"]
    async with Store(where) as store:
        assert "did not run" in json.dumps(await store.session_messages("s"))
    assert told[0] == "found" and ["did not run" in text for text in told] == [False, True, True]


async def test_an_approved_call_is_in_doubt_while_it_runs(lab, where):  # noqa: F811
    left_by_a_crash = []

    async def refund() -> str:
        left_by_a_crash.extend(await runtime.store.session_messages("s"))
        return "refunded"

    flows = shop(lab, refund)
    async with Runtime(flows, where) as runtime:
        await eventually((await runtime.start("turn", session="s", run_id="r")).questions)
    async with Runtime(flows, where) as runtime:
        waiting = json.dumps(await runtime.store.session_messages("s"))
        assert "has not run yet" in waiting and "did not run" not in waiting
        run = await runtime.get("r")
        await run.approve()
        await run.result()
        assert (await runtime.store.session_messages("s"))[2]["content"] == "found\n\nrefunded\n\nfound"
    assert "not run" not in json.dumps(left_by_a_crash) and "may or may not" in json.dumps(left_by_a_crash)
