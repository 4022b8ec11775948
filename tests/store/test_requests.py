import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import agentflow
from agentflow import Budget, Store, a_initiate_chats
from agentflow.__main__ import main
from tests.support.lab import entry, tool_calls

pytestmark = pytest.mark.anyio


def stored_bytes():
    return b"".join(path.read_bytes() for path in Path().glob("runs.db*"))


def prose(seed, words=150):
    rng = random.Random(seed)
    return " ".join(f"w{rng.getrandbits(24):x}" for _ in range(words))


async def test_each_request_is_kept_as_sent_with_its_reply(lab):
    def now() -> str:
        """The time."""
        return 'n\u00f6\u00f6n "sharp" \\'

    bot = lab.bot("bot", tool_calls(("now", {})), "ok", functions=[now])
    await bot.a_ask("Time?", store="runs.db", run_id="r", scope="acme", chat_id="c", budget=Budget(usd=100))
    first, second = await Store("runs.db").requests("r", scope="acme")
    assert [second.body, first.body] == lab.requests["bot"][::-1]
    assert first.reply["tool_calls"][0]["function"]["name"] == "now"
    assert (second.chat_id, second.agent, second.status, second.reply["content"]) == ("c", "bot", "paid", "ok")
    assert second.usd > 0
    assert second.prompt_tokens > 0
    assert first.started_at < second.started_at
    with pytest.raises(agentflow.RunNotFound):
        await Store("runs.db").requests("r")


async def test_a_failed_attempt_is_listed_and_a_replay_is_not(lab):
    config = {"config_list": [lab.config("down", 400), lab.config("up", "fine")]}
    for _ in range(2):
        await lab.plain("bot", llm_config=config).a_ask("Hi", store="runs.db", run_id="r")
    failed, paid = await Store("runs.db").requests("r")
    assert (failed.status, failed.reply, failed.body) == ("failed", None, lab.requests["down"][0])
    assert (paid.call_id, paid.body) == (failed.call_id, lab.requests["up"][0])


async def test_one_chat_can_be_read_though_it_builds_on_another(lab, store):
    user, bot = lab.plain("user"), lab.bot("bot", system_message=prose(0))
    queue = [entry(user, bot, f"task {n}", chat_id=n, max_turns=2) for n in range(3)]
    await a_initiate_chats(queue, store=store, run_id="r")
    for n in range(3):
        sent = [body for body in lab.requests["bot"] if body["messages"][1]["content"] == f"task {n}"]
        assert [request.body for request in await store.requests("r", chat_id=n)] == sent


async def test_storage_is_linear_in_the_length_of_a_chat(lab):
    async def size(turns):
        bot = lab.bot("bot", lambda request: prose(len(request["messages"]), 20), system_message=prose(0, 400))
        await a_initiate_chats([entry(lab.plain("user"), bot, max_turns=turns)], store=f"{turns}.db", run_id="r")
        assert (await Store(f"{turns}.db").requests("r"))[-1].body == lab.requests["bot"][-1]
        with closing(sqlite3.connect(f"{turns}.db")) as db:
            return db.execute("SELECT sum(length(request)) FROM charges").fetchone()[0]

    assert await size(40) < 5 * await size(10) < 5 * 10 * 600


async def test_no_key_is_stored_from_any_part_of_a_config(lab):
    extra = {"api_key": "gateway-1234", "sources": [{"headers": {"X-Who": "header-5678"}}], "route": "cheapest"}
    bot = lab.plain("bot", llm_config=lab.config("m") | {"extra_body": extra})
    await bot.a_ask("Hi", store="runs.db", run_id="r")
    [request] = await Store("runs.db").requests("r")
    assert lab.requests["m"][0]["api_key"] == "gateway-1234"
    assert (request.body["api_key"], request.body["route"]) == ("[hidden]", "cheapest")
    assert not [key for key in (b"lab-secret-key", b"gateway-1234", b"header-5678") if key in stored_bytes()]


async def test_a_model_of_the_programs_own_has_its_requests_kept(lab):
    class Echo:
        def complete(self, request):
            return "ok"

    config = {"model": "own", "model_client": Echo(), "api_key": "own-key-1234", "hf_token": "own-token-1234"}
    await lab.plain("bot", llm_config=config).a_ask("Hi", store="runs.db", run_id="r")
    [request] = await Store("runs.db").requests("r")
    assert request.body["messages"][-1]["content"] == "Hi"
    assert b"own-key" not in stored_bytes()
    assert b"own-token" not in stored_bytes()


async def test_deleting_a_turn_erases_the_later_requests_that_repeat_it(lab):
    bot, store = lab.bot("bot", lambda request: "ok"), Store("runs.db")
    for n in range(3):
        await bot.a_ask(prose(n), store=store, run_id=f"r{n}", session="s")
    assert (await store.requests("r2"))[0].body == lab.requests["bot"][2]
    await store.delete("r1")
    assert await store.requests("r2") == []
    assert (await store.requests("r0"))[0].body == lab.requests["bot"][0]
    await store.delete("r2")
    await store.delete("r0")
    with closing(sqlite3.connect("runs.db")) as db:
        assert db.execute("SELECT count(*) FROM texts").fetchone() == (0,)


def test_show_prints_the_requests(lab, capsys):
    lab.bot("bot", "fine").ask("Hi \x9b2J", store="runs.db", run_id="r")
    assert main(["show", "r", "--store", "runs.db", "--requests", "--json"]) == 0
    assert [request["body"] for request in json.loads(capsys.readouterr().out)["requests"]] == lab.requests["bot"]
    assert main(["show", "r", "--store", "runs.db", "--requests"]) == 0
    text = capsys.readouterr().out
    assert "You are bot." in text
    assert "Reply:\nfine" in text
    assert "\x9b" not in text
