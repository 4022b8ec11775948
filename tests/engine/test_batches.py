import asyncio
import threading

import pytest
from pydantic import BaseModel

import agentflow
from agentflow import Budget, BudgetExceeded, ConfigError, ModelError, RunChanged, Store, a_run_batch, flow, run_batch
from tests.models.vendors.batches import BatchVendor
from tests.support.lab import CALL_COST, contents, entry, paid, tool_calls
from tests.support.limits import set_limits
from tests.support.postgres import postgres, postgres_url  # noqa: F401

pytestmark = pytest.mark.anyio
ROWS = [{"id": f"r{n}", "text": f"t{n}"} for n in range(6)]
STORED = {"key": "id", "store": "runs.db", "run_id": "v1"}


class Label(BaseModel):
    label: str


def last(request):
    return request["messages"][-1]["content"]


def graph(lab, *replies, question="judge"):
    user, reader = lab.plain("user"), lab.bot("reader", *replies)
    return [
        entry(user, reader, "a {text}", chat_id="a"),
        entry(user, reader, "b {text}", chat_id="b"),
        entry(user, lab.bot("judge"), question, chat_id="c", prerequisites=["a", "b"]),
    ]


def two_steps(lab, *replies, question="check"):
    bot = lab.bot("bot", *replies)

    @flow
    async def label(text: str) -> Label:
        first = await bot.a_ask(text)
        return Label(label=(await bot.a_ask(f"{question} {first.summary}")).summary)

    return label


def statuses(rows):
    return [row.status for row in rows.values()]


async def test_a_failure_skips_only_its_dependants_and_alone_is_tried_again(lab, capsys):
    queue = [keys | {"silent": False} for keys in graph(lab, lambda request: 400 if last(request) == "b t2" else "ok")]
    rows = await a_run_batch(queue, ROWS, **STORED)
    assert list(rows) == [row["id"] for row in ROWS] and rows["r2"].inputs == ROWS[2]
    assert [chat.status for chat in rows["r2"].value.values()] == ["done", "failed", "skipped"]
    assert statuses(rows).count("done") == 5 and isinstance(rows["r2"].error, ModelError)
    assert (await Store("runs.db").load("v1")).status == "failed"
    before = lab.calls
    rows = await a_run_batch(graph(lab, lambda _: "ok"), ROWS, **STORED)
    assert statuses(rows) == ["done"] * 6 and lab.calls == before + 2
    assert contents(rows["r4"].value["a"]) == ["a t4", "ok"] and paid(rows["r4"]) == round(3 * CALL_COST, 6)
    stored = await Store("runs.db").load("v1")
    assert (
        stored.status == "done" and stored.chat_count == 18 and stored.chats["r2/c"].prerequisites == ("r2/a", "r2/b")
    )
    assert capsys.readouterr().out == "" and not any(request.get("stream") for request in lab.requests["reader"])


async def test_a_flows_rows_replay_in_any_order_and_a_mended_row_runs_again(lab):
    label = two_steps(lab, lambda request: 400 if last(request) == "t1" else f"<{last(request)}>")
    assert (await a_run_batch(label, ROWS, **STORED))["r1"].status == "failed"
    before, mended = lab.calls, [ROWS[0], {"id": "r1", "text": "mended"}, *ROWS[2:]]
    rows = await a_run_batch(label, mended[::-1], **STORED)
    assert rows["r1"].value == Label(label="<check <mended>>") and rows["r0"].value == Label(label="<check <t0>>")
    assert lab.calls == before + 2


@pytest.mark.parametrize("work", [graph, two_steps])
async def test_a_changed_prompt_or_row_is_not_answered_from_the_record(lab, work):
    await a_run_batch(work(lab), ROWS, **STORED)
    before = lab.calls
    with pytest.raises(RunChanged):
        await a_run_batch(work(lab, question="other"), ROWS, **STORED)
    edited = [ROWS[0] | {"text": "new"}, *ROWS[1:]]
    with pytest.raises(RunChanged):
        await a_run_batch(work(lab), edited, **STORED)
    assert lab.calls == before
    assert statuses(await a_run_batch(work(lab), edited, **STORED, on_change="rerun")) == ["done"] * 6
    assert lab.calls == before + before // 6


@pytest.mark.parametrize(("work", "calls"), [(graph, 3), (two_steps, 2)])
async def test_a_budget_buys_whole_rows_with_the_default_concurrency(lab, work, calls):
    rows = [{"id": n, "text": f"t{n}"} for n in range(100)]
    with pytest.raises(BudgetExceeded) as stopped:
        await a_run_batch(work(lab), rows, **STORED, budget=Budget(calls=60 * calls))
    done = statuses(stopped.value.results).count("done")
    assert done >= 58 and statuses(stopped.value.results).count("pending") == 100 - done
    with pytest.raises(BudgetExceeded) as again:
        await a_run_batch(work(lab), rows, **STORED)
    assert statuses(again.value.results).count("done") >= done


async def test_samples_nest_and_are_not_paid_for_twice(lab):
    few = await a_run_batch(graph(lab), ROWS, **STORED, sample=2)
    more = await a_run_batch(graph(lab), ROWS[::-1], **STORED, sample=4)
    assert (len(few), len(more), lab.calls) == (2, 4, 12) and few.keys() < more.keys()
    assert len(await a_run_batch(graph(lab), ROWS, **STORED)) == 6 and lab.calls == 18


async def test_on_error_raise_stops_at_the_first_failed_row(lab):
    with pytest.raises(ModelError) as stopped:
        queue = graph(lab, lambda request: 400 if last(request) == "a t1" else "ok")
        await a_run_batch(queue, ROWS, on_error="raise", max_concurrency=1)
    assert statuses(stopped.value.results) == ["done", "failed", *["pending"] * 4]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([*ROWS, ROWS[3]], {"key": "id"}, "row 6.*'r3'.*row 3"),
        ([{"id": 1, "text": ""}, {"id": "1", "text": ""}], {"key": "id"}, "also that of row 0"),
        ([{"id": " ", "text": ""}], {"key": "id"}, "key is empty"),
        ([ROWS[0], {"txt": "x"}], {}, "row 1.*no column 'text'"),
        ([{"Text": "a", "TEXT": "b"}], {}, "both"),
        (["text"], {}, "must be a dict"),
        ("rows.csv", {}, "list of dicts"),
        (ROWS, {"sample": 0}, "sample"),
        (ROWS, {"session": "s"}, "session"),
        (ROWS, {"reuse": "v0"}, "store"),
    ],
)
@pytest.mark.parametrize("work", [graph, two_steps])
async def test_bad_input_is_refused_before_any_call(lab, work, rows, options, cause):
    with pytest.raises(ConfigError, match=cause):
        await a_run_batch(work(lab), rows, **options)
    assert lab.calls == 0


def test_a_plain_flows_rows_run_side_by_side(lab):
    bot, all_there = lab.bot("bot"), threading.Barrier(6, timeout=20)

    @flow
    def label(text: str) -> str:
        all_there.wait()
        return bot.ask(text).summary

    assert [row.value for row in run_batch(label, ROWS).values()] == [f"bot(t{n})" for n in range(6)]


async def test_a_rows_tools_get_its_inputs_and_no_other_row_sees_its_changes(lab):
    def look(context: agentflow.ToolContext) -> str:
        """Read the row."""
        state = agentflow.current_chat().state
        state["seen"] = state.get("seen", "") + context.inputs["text"]
        return state["seen"]

    bot = lab.bot("bot", lambda r: tool_calls(("look", {})) if last(r) == "go" else last(r), functions=[look])

    @flow
    async def read(text: str) -> str:
        return (await bot.a_ask("go")).summary

    rows = await a_run_batch(read, ROWS, **STORED, max_concurrency=1)
    assert [row.value for row in rows.values()] == [row["text"] for row in ROWS]


@pytest.mark.parametrize("options", [{}, STORED])
async def test_each_row_has_a_code_folder_of_its_own(lab, options):
    runner = lab.plain("runner", code_execution_config={"use_docker": False})
    queue = [entry(lab.plain("user"), runner, "```sh\necho {text} >> seen; cat seen\n```")]
    rows = await a_run_batch(queue, ROWS[:2], max_concurrency=1, **options)
    assert [row.value[0].summary.split()[-2:] for row in rows.values()] == [["output:", "t0"], ["output:", "t1"]]


async def test_a_function_builds_each_rows_queue_and_items_come_back_from_the_spool(lab, monkeypatch):
    set_limits(monkeypatch, MOST_BYTES_IN_MEMORY=1)
    user, bot = lab.plain("user"), lab.bot("bot", lambda request: f'{{"label": "{last(request)[0]}"}}')
    rows = [{"id": "a/b", "text": "xy"}, {"id": "a", "text": "z"}]

    def queue(row):
        return [entry(user, bot, "{item}", chat_id="b/c", for_each=list(row["text"]), output_type=Label)]

    results = await a_run_batch(queue, rows, **STORED)
    assert [item.output for item in results["a/b"].value["b/c"].items] == [Label(label="x"), Label(label="y")]
    assert [row.value for row in await Store("runs.db").rows("v1")][1] == {"b/c": [{"label": "z"}]}


async def test_a_cancelled_batch_resumes(lab):
    gate = asyncio.Event()

    @flow
    async def label(text: str) -> str:
        answer = (await bot.a_ask(text)).summary
        if text == "t3" and not gate.is_set():
            gate.set()
            await asyncio.Event().wait()
        return answer

    bot = lab.bot("bot")
    task = asyncio.create_task(a_run_batch(label, ROWS, **STORED, max_concurrency=1))
    await gate.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [row.status for row in await Store("runs.db").rows("v1")] == ["done", "done", "done", "pending"]
    assert statuses(await a_run_batch(label, ROWS, **STORED)) == ["done"] * 6 and lab.calls == 6


async def check_reuse_and_comparison(lab, address):
    store, options = Store(address), STORED | {"store": address}
    await a_run_batch(graph(lab), ROWS, **options)
    old = await store.load("v1")
    options |= {"run_id": "v2", "reuse": "v1"}
    rows = await a_run_batch(graph(lab, question="strictly"), ROWS[1:], **options)
    assert lab.calls == 18 + 5 and paid(rows["r1"]) == CALL_COST and await store.load("v1") == old
    found = await store.compare("v1", "v2")
    assert (found.unit, found.same, found.only_before, found.only_after) == ("row", 0, ["r0"], [])
    assert [change.field for change in found.changed[0].changes] == ["value.c"] and len(found.changed) == 5
    assert (found.after.calls, found.after.reused_calls) == (5, 10) and found.after.seconds > 0
    assert found.after.reused_usd == pytest.approx(10 * CALL_COST)
    await store.delete("v1")
    assert statuses(await a_run_batch(graph(lab, question="strictly"), ROWS[1:], **options)) == ["done"] * 5
    assert lab.calls == 23


async def test_a_new_version_pays_for_what_changed_and_outlives_the_old(lab):
    await check_reuse_and_comparison(lab, "runs.db")


async def test_batches_on_postgres(lab, postgres_url):  # noqa: F811
    await check_reuse_and_comparison(lab, postgres_url)


async def test_a_plain_queue_reuses_answers_that_moved_but_each_only_once(lab):
    user, bot = lab.plain("user"), lab.bot("bot", "one", "two", "three")
    await agentflow.a_initiate_chats([entry(user, bot, chat_id="a")], store="runs.db", run_id="v1")
    queue = [entry(user, bot, chat_id="b"), entry(user, bot, chat_id="c")]
    results = await agentflow.a_initiate_chats(queue, store="runs.db", run_id="v2", reuse="v1")
    assert sorted(result.summary for result in results.values()) == ["one", "two"]
    found = await Store("runs.db").compare("v1", "v2")
    assert (found.unit, found.only_before, found.only_after) == ("chat", ["a"], ["b", "c"])


async def test_a_tool_is_reused_and_a_step_runs_again(lab):
    done = []

    def send() -> str:
        """Send it."""
        done.append("tool")
        return "sent"

    bot = lab.bot("bot", tool_calls(("send", {})), "ok", functions=[send])

    @flow
    async def work() -> str:
        await agentflow.step("note", lambda: done.append("step"))
        return (await bot.a_ask("go")).summary

    await work.a_run(store="runs.db", run_id="v1")
    assert await work.a_run(store="runs.db", run_id="v2", reuse="v1") == "ok"
    assert done == ["step", "tool", "step"] and lab.calls == 2


async def test_reuse_stays_within_its_scope(lab):
    await a_run_batch(graph(lab), ROWS[:1], **STORED, scope="ann")
    with pytest.raises(agentflow.RunNotFound):
        await a_run_batch(graph(lab), ROWS[:1], **STORED | {"run_id": "v2"}, scope="bob", reuse="v1")
    with pytest.raises(ConfigError, match="itself"):
        await a_run_batch(graph(lab), ROWS[:1], **STORED, scope="ann", reuse="v1")
    assert len(await Store("runs.db").runs()) == 1


@pytest.mark.parametrize("is_async", [True, False])
async def test_all_rows_wait_for_the_same_wave_of_a_batch_api(is_async, monkeypatch):
    set_limits(monkeypatch, MAX_THREADS=2)
    set_limits(monkeypatch, FIRST_POLL_SECONDS=0.005)
    with BatchVendor("openai") as vendor:
        vendor.otherwise = lambda seen: "ok"
        bot = agentflow.ConversableAgent("bot", llm_config=vendor.config())

        def plain(text: str) -> str:
            return bot.ask(bot.ask(text).summary).summary

        async def awaited(text: str) -> str:
            return (await bot.a_ask((await bot.a_ask(text)).summary)).summary

        work = flow(awaited if is_async else plain)
        rows = await a_run_batch(work, ROWS, **STORED, batch_api=True, max_concurrency=2)
    assert [row.value for row in rows.values()] == ["ok"] * 6 and vendor.sizes == [6, 6]
