"""Erasing what runs on workers have left."""

import json
import os

import psycopg
import pytest

from agentflow import RunNotFound, flow
from tests.durability.test_copied_turns import asking_an_expert
from tests.runtime.test_behaviour import parked
from tests.support.lab import entry, eventually
from tests.temporal.servers import Gate
from tests.temporal.test_workflow import histories

pytestmark = pytest.mark.anyio


def every_row(store):
    with psycopg.connect(store, options="-c search_path=agentflow") as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'agentflow'").fetchall()
        return str([connection.execute(f"SELECT * FROM {table}").fetchall() for (table,) in tables])


@pytest.mark.parametrize("what", ["scope", "session"])
async def test_nothing_is_left_in_the_store_or_in_temporal(lab, make_runtime, store, monkeypatch, what):
    monkeypatch.setenv("AGENTFLOW_CODE_DIR", os.path.abspath("code"))
    user, boss = lab.plain("user"), lab.plain("boss", human_input_mode="ALWAYS")
    runner = lab.plain("runner", code_execution_config={"use_docker": False})
    flows = {
        "talk": [entry(user, lab.bot("bot"), "{text}"), entry(user, runner, "```sh\necho kept > note\n```")],
        "ask": [entry(user, boss, "{text}")],
    }
    names = {"scope": "SECRET@example.com" if what == "scope" else "shop", "session": "SECRET talk"}
    async with make_runtime(flows) as runtime:
        await (await runtime.start("talk", inputs={"text": "hello"}, scope="other", session="s")).result()
        await (await runtime.start("talk", inputs={"text": "SECRET " * 99}, **names)).result()
        waiting = await runtime.start("ask", inputs={"text": "SECRET?"}, **names)
        await parked(waiting)
        assert "SECRET" in every_row(store) and len(os.listdir("code")) == 2
        if what == "scope":
            assert await runtime.store.delete_scope(names["scope"]) == 2
        else:
            assert await runtime.store.delete_session(**names) == 2
        with pytest.raises(RunNotFound):
            await waiting.status()
        kept = await histories(runtime)
        assert "hello" in json.dumps(await runtime.store.session_messages("s", scope="other"))
    assert "SECRET" not in every_row(store) and len(os.listdir("code")) == 1
    assert b"SECRET" not in b"".join(event.SerializeToString() for history in kept for event in history.events)


async def test_a_turn_on_a_worker_loses_its_copies_of_a_turn_that_is_deleted_meanwhile(lab, make_runtime, store):
    gate = Gate("noted")
    bot = asking_an_expert(lab, lambda request: "noted" if len(request["messages"]) < 4 else gate(request))

    @flow
    async def turn(text: str) -> list:
        return (await bot.a_ask(text)).chat_history

    async with make_runtime({"turn": turn}) as runtime:
        await (await runtime.start("turn", inputs={"text": "SECRET"}, session="s", run_id="gone")).result()
        run = await runtime.start("turn", inputs={"text": "next"}, session="s")
        await eventually(lambda: len(lab.requests["expert"]) == 2)
        await runtime.store.delete("gone")
        gate.set()
        await run.result()
        assert "SECRET" not in every_row(store) and "next" in json.dumps((await runtime.store.load(run.id)).value)
