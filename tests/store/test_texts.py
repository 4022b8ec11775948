import random

import pytest

from agentflow import ConversableAgent, StoreError, a_initiate_chats
from agentflow.testing import ScriptedModel
from tests.store.runs import Meter, asking, finished, run, sql, tables, texts

pytestmark = pytest.mark.anyio


def prose(seed, size, line=70):
    words = random.Random(seed).randbytes(size // 2).hex(" ", 3)
    return "\n".join(words[start : start + line] for start in range(0, size, line))


def stored_size(where):
    columns = ["data FROM texts", "ids FROM holders", "data FROM events", "data FROM effects", "data FROM results"]
    columns += ["messages FROM sessions", "spec FROM specs"]
    return sum(len(data) for column in columns for (data,) in sql(where, f"SELECT {column}"))


def agent(name, llm_config=False):
    return ConversableAgent(name, llm_config=llm_config, human_input_mode="NEVER")


async def test_a_chain_grows_with_its_distinct_text(store, where):
    sizes = [0]
    for count in (20, 80):
        bot = agent("bot", ScriptedModel(*(prose(f"{count} {n}", 2000) for n in range(count))).llm_config)
        chat = {"sender": agent("user"), "recipient": bot, "max_turns": 1, "silent": True}
        queue = [chat | {"message": f"step {n}"} for n in range(count)]
        results = await a_initiate_chats(queue, store=store, run_id=str(count))
        sizes.append(stored_size(where) - sum(sizes))
    assert sizes[2] < 5 * sizes[1]
    stored = (await store.load("80")).results
    assert [r.chat_history for r in stored.values()] == [r.chat_history for r in results.values()]


async def test_a_text_is_stored_once_wherever_its_scope_repeats_it(store, where):
    text = f'"needle" {prose(1, 2000)}'
    for run_id in ("a", "b"):
        queue = [Meter(text).chat(lambda *_: text, chat_id=1), asking(lambda *_: text, chat_id=2)]
        await run(store, *queue, run_id=run_id, inputs={"text": text}, human=lambda question: "yes")
    assert str([sql(where, f"SELECT * FROM {table}") for table in tables(where)]).count("needle") == 1
    stored = await store.load("b")
    assert (stored.results[1].summary, stored.spec.inputs) == (text, {"text": text})
    assert await texts(store, "b") == [text, text, text, "yes"]
    await finished(store, "a", text, scope="acme")
    assert str(sql(where, "SELECT data FROM texts")).count("needle") == 2


async def test_deleting_runs_in_any_order_keeps_just_the_text_that_the_others_have(store, where):
    chance, kept = random.Random(5), {}
    parts = [prose(n, chance.choice([300, 3000, 9000])) for n in range(8)]
    for run_id in "abcdef":
        kept[run_id] = ["\n".join(chance.choices(parts, k=chance.randint(1, 5))) for _ in range(2)]
        await run(store, Meter(f"{run_id} replaced " * 99).chat(), run_id=run_id)
        await run(store, Meter(kept[run_id][1]).chat(kept[run_id][0]), run_id=run_id, on_change="rerun")
    for run_id in chance.sample(list(kept), len(kept)):
        await store.delete(run_id)
        del kept[run_id]
        assert {other: await texts(store, other) for other in kept} == kept
        assert f"{run_id} replaced" not in str(sql(where, "SELECT data FROM texts"))
    assert sql(where, "SELECT id FROM texts UNION ALL SELECT ids FROM holders") == []


async def test_a_text_that_looks_like_a_reference_stays_text(store, where):
    await finished(store, "theirs", "secret " * 100, scope="acme")
    [(text_id,)] = sql(where, "SELECT id FROM texts")
    await finished(store, "r", f"\1{text_id}", f"\1{text_id}" * 300)
    assert await texts(store) == [f"\1{text_id}", f"\1{text_id}" * 300]


async def test_a_missing_text_is_an_error(store, where):
    await finished(store, "r", "long " * 100)
    sql(where, "DELETE FROM texts")
    with pytest.raises(StoreError, match="damaged"):
        await store.load("r")


@pytest.mark.parametrize("session", [None, "s"])
async def test_runs_that_continue_a_history_grow_with_its_new_text(store, where, session):
    user, bot = agent("user"), agent("bot", ScriptedModel(*(prose(n, 2000) for n in range(24))).llm_config)
    chat = {"sender": user, "recipient": bot, "message": "Go on.", "max_turns": 1, "clear_history": False}
    for _ in range(24):
        [result] = (await a_initiate_chats([chat | {"silent": True}], store=store, session=session)).values()
    assert len(result.chat_history) == 48
    assert stored_size(where) < 6 * 24 * 2000  # One copy of the history for each run would take over twice this.
    assert (await store.load(result.run_id)).results[0].chat_history == result.chat_history
