"""Batches under a Runtime. They also run on Temporal."""

import pytest

import agentflow
from tests.runtime.test_behaviour import reaches
from tests.support.lab import entry, eventually

pytestmark = pytest.mark.anyio

ROWS = [{"id": f"r/{n}", "text": f"text {n}"} for n in range(12)]


async def test_a_failed_row_stops_no_other_and_a_resume_pays_only_for_it(lab, make_runtime):
    refusals = [401]
    user = lab.plain("user")
    bot = lab.bot("bot", lambda r: refusals.pop() if refusals and "text 3" in str(r) else r["messages"][-1]["content"])
    async with make_runtime({"f": [entry(user, bot, "Read {text}", chat_id="read")]}) as runtime:
        run = await runtime.start("f", rows=ROWS, key="id")
        rows = await run.result()
        assert list(rows) == [row["id"] for row in ROWS]
        assert [key for key, row in rows.items() if row.status != "done"] == ["r/3"]
        assert (await run.status(), rows["r/3"].error.split(":")[0]) == ("failed", "ModelAccessDenied")
        await run.resume()
        rows = await run.result()
    assert [row.value for row in rows.values()] == [{"read": f"Read text {n}"} for n in range(12)]
    assert lab.calls == 13


@pytest.mark.parametrize("kind", ["queue", "flow"])
async def test_rows_wait_for_people(lab, make_runtime, kind):
    user, boss, bot = lab.plain("user"), lab.plain("boss", human_input_mode="ALWAYS"), lab.bot("bot")

    @agentflow.flow
    async def review(text: str) -> dict:
        await bot.a_ask(text)
        return {"ask": (await user.a_initiate_chat(boss, message=text, max_turns=1)).summary}

    queue = [entry(user, bot, "{text}", chat_id="read"), entry(user, boss, chat_id="ask", prerequisites=["read"])]
    async with make_runtime({"f": queue if kind == "queue" else review}) as runtime:
        run = await runtime.start("f", rows=ROWS[:2], key="id")

        async def has_open(count):
            return len(await run.questions()) == count

        for left in (2, 1):
            await eventually(lambda left=left: has_open(left))
            await reaches(run, "waiting")
            question = (await run.questions())[0]
            await run.answer(question.id, question.chat_id.split("/")[0])
        rows = await run.result()
    assert ([row.value["ask"] for row in rows.values()], lab.calls) == (["r%2F0", "r%2F1"], 2)


@pytest.mark.parametrize("kind", ["queue", "flow"])
async def test_a_resumed_row_costs_what_a_clean_one_does(lab, make_runtime, kind):
    user, bot = lab.plain("user"), lab.bot("bot", lambda request: "ok")

    @agentflow.flow
    async def twice(text: str) -> None:
        await bot.a_ask(text)
        await bot.a_ask("And then?")

    queue = [entry(user, bot, "{text}", chat_id=1), entry(user, bot, chat_id=2, prerequisites=[1])]
    flows = {"f": queue if kind == "queue" else twice}
    async with make_runtime(flows, budget=agentflow.Budget(calls=1)) as runtime:
        run = await runtime.start("f", rows=ROWS[:1])
        await reaches(run, "over_budget")
        await run.resume(budget=agentflow.Budget(calls=2))
        [row] = (await run.result()).values()
    [clean] = (await agentflow.a_run_batch(flows["f"], ROWS[:1])).values()
    assert (row.cost, row.unpriced_calls) == (clean.cost, clean.unpriced_calls)
    assert lab.calls == 4


async def test_a_budget_stops_a_batch_with_the_rows_so_far_and_bad_rows_are_refused(lab, make_runtime):
    async with make_runtime({"f": [entry(lab.plain("user"), lab.bot("bot"), "{text}")]}) as runtime:
        for options, words in [
            ({"rows": [{"title": "x"}]}, "no column 'text'"),
            ({"rows": ROWS, "inputs": {"a": 1}}, "no `inputs`"),
            ({"key": "id"}, "`rows`"),
        ]:
            with pytest.raises(agentflow.ConfigError, match=words):
                await runtime.start("f", **options)
        run = await runtime.start("f", rows=ROWS, budget=agentflow.Budget(calls=4), max_concurrency=1)
        with pytest.raises(agentflow.BudgetExceeded) as caught:
            await run.result()
        assert await (await runtime.start("f", rows=[])).result() == {}
    assert sum(row.status == "done" for row in caught.value.results.values()) == lab.calls == 4
