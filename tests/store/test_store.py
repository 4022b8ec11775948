import asyncio
import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from agentflow import Cache, ConfigError, RunBusy, RunNotFound, Runtime, Store, StoreError, register_function
from tests.store.runs import (
    Gate,
    Meter,
    asking,
    at_work,
    costing,
    crashed,
    failed,
    finished,
    plain,
    refusal,
    run,
    saying,
    sql,
)
from tests.store.test_control import busy
from tests.support.lab import entry, eventually, tool_calls
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio


async def ids(store, **filters):
    return [found.run_id for found in await store.runs(**filters)]


async def test_runs_come_newest_first_in_pages_and_by_filter(store):
    async with Runtime({"g": [saying()]}, store) as runtime:
        await (await runtime.start("g", run_id="a")).result()
    await failed(store, "b", scope="acme")
    await crashed(store, "c")
    async with at_work(store, "d"):
        assert await ids(store) == ["d", "c", "b", "a"]
        assert [await ids(store, status=s) for s in ("running", "crashed", "failed")] == [["d"], ["c"], ["b"]]
    assert [await ids(store, scope=scope) for scope in ("acme", None, "", "\0")] == [["b"], ["d", "c", "a"], [], []]
    assert await ids(store, flow="g") == ["a"]
    page = await store.runs(limit=2)
    assert await ids(store, limit=1, before=page[-1].cursor) == ["b"]


@pytest.mark.parametrize("filters", [{"status": "finished"}, {"limit": -1}, {"limit": None}, {"before": 2**70}])
async def test_a_bad_filter_is_named(filters):
    with pytest.raises(ConfigError, match=next(iter(filters))):
        await Store("runs.db").runs(**filters)


async def test_a_run_exists_only_in_its_scope(store):
    await finished(store, scope="acme")
    await finished(store, "plain")
    for run_id, scope in (("r", None), ("r", "globex"), ("plain", ""), ("r\0", "acme"), (None, None)):
        with pytest.raises(RunNotFound):
            await store.load(run_id, scope=scope)
    assert (await store.load("r", scope="acme")).scope == "acme"


async def test_load_shows_every_planned_chat_as_it_stands(store):
    async def as_expected():
        stored = await store.load("r")
        return [chat.status for chat in stored.chats.values()] == expected and stored.chats["c"].messages[2:] and stored

    cache, expected = Cache.in_memory(), ["done", "failed", "running", "waiting", "running", "pending"]
    await run("other.db", Meter(costing(2)).chat("so far", cache=cache))
    queue = [Meter().chat(chat_id="a"), Meter(then=refusal()).chat(chat_id="b")]
    queue.append(Meter(then=Gate()).chat("so far", chat_id="c", cache=cache, max_turns=2))
    queue += [asking(chat_id="d"), Meter(refusal(), Gate()).chat(chat_id="e"), saying(chat_id="f", prerequisites=["d"])]
    async with Runtime({"f": queue}, store, on_error="continue", drain_timeout=0) as runtime:
        started = await runtime.start("f", run_id="r")
        expected[4] = "failed"
        first = await eventually(as_expected)
        await started.cancel()
        await started.resume()
        expected[4] = "running"
        stored = await eventually(as_expected)
    a, _, c, _, e, f = stored.chats.values()
    assert list(stored.results) == ["a", "b"] and a.started_at <= a.ended_at
    assert (e.started_at, e.ended_at, f.started_at, f.ended_at) == (first.chats["e"].started_at, None, None, None)
    assert [event.message["content"] for event in c.messages] == ["so far", "ok", ""]
    assert [usage["total_cost"] for usage in stored.cost.values()] == [3, 1]
    assert [usage["total_cost"] for usage in c.cost.values()] == [2, 0]
    assert (await store.load("r")).chats["c"].status == "interrupted"


async def test_a_call_in_doubt_gets_a_result_or_a_retry_once(store):
    async def order(item: str) -> str:
        """Order it."""
        ordered.append(item)
        if len(ordered) <= 2:
            await asyncio.Event().wait()
        return "ordered"

    async def note(event):
        if event.type == "tool_started":
            call_ids.append(event.call_id)

    ordered, call_ids, queue = [], [], []
    for item in ("ink", "pen"):
        user, bot = plain("user"), Meter(tool_calls(("order", {"item": item}))).agent()
        register_function(order, caller=bot, executor=user, description="Order it.")
        queue.append(entry(user, bot, chat_id=item, max_turns=2))
    first = asyncio.create_task(run(store, *queue, on_event=note))
    await eventually(lambda: len(ordered) == len(call_ids) == 2)
    with pytest.raises(RunBusy):
        await store.resolve_tool("r", call_ids[0], retry=True)
    first.cancel()
    await asyncio.wait([first])
    ink, pen = sorted((await store.load("r")).in_doubt, key=lambda call: call.chat_id)
    assert (ink.chat_id, ink.tool, json.loads(ink.arguments)) == ("ink", "order", {"item": "ink"})
    for wrong in ({}, {"result": "x", "retry": True}, {"result": 5}):
        with pytest.raises(ConfigError, match="result"):
            await store.resolve_tool("r", ink.call_id, **wrong)
    await store.resolve_tool("r", ink.call_id, result="")
    await store.resolve_tool("r", pen.call_id, retry=True)
    with pytest.raises(RunNotFound, match="in doubt"):
        await store.resolve_tool("r", ink.call_id, retry=True)
    results = await run(store, *queue)
    assert ([result.chat_history[2]["content"] for result in results.values()], ordered[2:]) == (
        ["", "ordered"],
        ["pen"],
    )


async def test_delete_leaves_nothing_of_a_run_and_refuses_a_running_one(store, where):
    gate = Gate()
    async with Runtime({"f": [Meter(gate).chat("private", chat_id=1), asking(chat_id=2)]}, store) as runtime:
        started = await runtime.start("f", run_id="r", session="s")
        [question] = await eventually(started.questions)
        with pytest.raises(RunBusy):
            await store.delete("r")
        gate.open.set()
        await started.answer(question.id, "yes")
        await started.result()
    await finished(store, "next", session="s")
    await store.delete("r")
    assert [message["content"] for message in await store.session_messages("s")] == ["hi"]
    await store.delete("next")
    for table in ("runs", "specs", "progress", "events", "effects", "results", "questions", "charges", "sessions"):
        assert sql(where, f"SELECT * FROM {table}") == []
    with pytest.raises(RunNotFound):
        await store.delete("r")


async def test_prune_takes_old_done_runs_unless_told_otherwise(store, where, monkeypatch):
    set_limits(monkeypatch, _PRUNED_AT_ONCE=2)
    for run_id in "abc":
        await finished(store, run_id)
    await failed(store, "failed")
    await finished(store, "tenant", scope="acme")
    async with busy(store) as runtime:
        await runtime.start("f", run_id="queued")
    hour = timedelta(hours=1)
    async with at_work(store, "live"):
        sql(where, "UPDATE progress SET updated_at = updated_at - 7200")
        await finished(store, "fresh")
        assert await store.prune(older_than=hour, scope=None) == 3
        assert await store.prune(older_than=hour, status=["failed", "crashed"]) == 2
    assert await ids(store) == ["fresh", "live", "queued", "tenant"]
    for wrong in ({"older_than": 5}, {"older_than": hour, "status": "running"}):
        with pytest.raises(ConfigError):
            await store.prune(**wrong)


async def test_reading_creates_no_store(where, tmp_path):
    with pytest.raises(StoreError, match="no store"):
        await Store(where).runs()
    with pytest.raises(StoreError, match="no store"):
        await Store(where, create=False).__aenter__()
    assert list(tmp_path.iterdir()) == []
    await finished(Store(where))
    assert await ids(Store(where, create=False)) == ["r"]


async def test_a_newer_format_is_refused(store, where):
    await store.__aexit__()
    sql(where, "INSERT INTO migrations VALUES (99, 'from_the_future')")
    with pytest.raises(StoreError, match="newer agentflow") as caught:
        await store.runs()
    assert str(store) in str(caught.value)
    sql(where, "DELETE FROM migrations WHERE version = 99")
    await store.__aenter__()


@pytest.mark.parametrize("wrong", ["", ":memory:", "mysql://u:secret@h/d", "host=h password=secret", 5, b"x", "a\0"])
def test_what_names_no_store_is_refused(wrong):
    with pytest.raises(ConfigError) as caught:
        Store(wrong)
    assert "secret" not in str(caught.value)


def test_the_drivers_are_imported_only_when_a_store_opens():
    code = "import sys, agentflow; agentflow.Store('x'); print({'aiosqlite', 'psycopg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(__file__).parents[2]) == "set()\n"
