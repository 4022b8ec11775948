"""A model with no known price is never shown as free."""

import sys

import httpx
import pytest
from fastapi import FastAPI

from agentflow import ConversableAgent, Runtime, Store, a_initiate_chats
from agentflow.fastapi import router
from tests.support.lab import entry, paid
from tests.support.postgres import postgres, postgres_url, where  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:No price is known")]


@pytest.fixture
def queue(lab):
    user, bot = lab.plain("user"), ConversableAgent("bot", llm_config=lab.config("my-own") | {"price": None})
    return [entry(user, bot, chat_id="unknown"), entry(user, lab.bot("priced"), chat_id="known")]


async def test_results_events_and_the_store_count_unpriced_calls(queue, where):  # noqa: F811
    events = []
    for _ in range(2):  # The second time, it is replayed.
        results = await a_initiate_chats(queue, store=where, run_id="r", on_event=events.append)
        assert [(paid(result), result.unpriced_calls) for result in results.values()] == [(0, 1), (0.12, 0)]
    assert {e.chat_id: e.unpriced for e in events if e.type == "cost"} == {"unknown": True, "known": False}
    assert {e.chat_id: e.unpriced_calls for e in events if e.type == "chat_ended"} == {"unknown": 1, "known": 0}
    async with Store(where) as store:
        run, lines = await store.load("r"), await store.ledger(by=["model"])
    parts = [run, run.chats["unknown"], run.results["unknown"], *lines]
    assert [part.unpriced_calls for part in parts] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("command", ["cost r", "runs", "show r", "export r --format md"])
async def test_the_commands_say_unpriced(queue, cli, command):
    await a_initiate_chats(queue, store="runs.db", run_id="r")
    said = cli(*command.split(), "--store", "runs.db").out.replace("\\", "")
    assert "$0.1200 + unpriced" in said and "$0.0000" not in said


async def test_the_console_and_the_usage_summary_say_unpriced(queue, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    await a_initiate_chats([chat | {"silent": False} for chat in queue])
    queue[0]["recipient"].print_usage_summary()
    said = capsys.readouterr().out
    assert "$0.1200 + unpriced" in said and "my-own: unpriced" in said and "$0.0000" not in said


async def test_http_counts_unpriced_calls(queue):
    async with Runtime({"flow": queue}, store="runs.db") as runtime:
        await (await runtime.start("flow", run_id="r", scope="acme")).result()
        app = FastAPI()
        app.include_router(router(runtime, scope=lambda: "acme"))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
            run = (await client.get("/runs/r")).json()
    assert [part["unpriced_calls"] for part in (run, *run["chats"])] == [1, 1, 0]
