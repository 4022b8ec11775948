"""A stored flow's value and inputs belong together, and a caller gets no other value."""

from dataclasses import dataclass

import pytest

from agentflow import RunChanged, Store, flow
from tests.support.postgres import postgres, postgres_url, where  # noqa: F401

pytestmark = pytest.mark.anyio


@dataclass
class Price:
    amount: int


async def test_edited_code_gives_the_stored_value_or_is_refused(lab, where):  # noqa: F811
    bot, factor, stored = lab.bot("bot"), 2, {"store": where, "run_id": "r"}

    @flow
    async def work(count: int) -> Price:
        await bot.a_ask("What?")
        return Price(count * factor)

    assert await work.a_run({"count": 1}, **stored) == Price(2)
    assert await work.a_run({"count": 5}, on_change="keep", **stored) == Price(2)
    factor = 3
    with pytest.raises(RunChanged, match="its function now gives") as raised:
        await work.a_run({"count": 1}, **stored)
    assert raised.value.field == "value"
    assert await work.a_run({"count": 1}, on_change="keep", **stored) == Price(2)
    assert await work.a_run({"count": 1}, on_change="rerun", **stored) == Price(3)
    assert await work.a_run({"count": 1}, **stored) == Price(3)
    assert lab.calls == 1


@pytest.mark.parametrize("kind", ["result", "set", "odd"])
async def test_the_same_value_is_no_change(lab, kind):
    bot, numbers = lab.bot("bot"), [0, 8]

    @flow
    async def work():
        result = await bot.a_ask("What?")
        return {"result": result, "set": set(numbers), "odd": {1: (float("nan"), 1e30, b"x")}}[kind]

    first = await work.a_run(store="runs.db", run_id="r")
    numbers.reverse()  # The set is then equal, but in another order.
    assert type(await work.a_run(store="runs.db", run_id="r")) is type(first)


async def test_a_resumed_flow_stores_the_inputs_that_gave_its_value(lab, where):  # noqa: F811
    bot, stored = lab.bot("bot"), {"store": where, "run_id": "r"}

    @flow
    async def work(count: int, question: str = "What?") -> int:
        await bot.a_ask(question)
        return 6 // count

    async with Store(where) as store:
        with pytest.raises(ZeroDivisionError):
            await work.a_run({"count": 0}, **stored)
        with pytest.raises(RunChanged):
            await work.a_run({"count": 3, "question": "Who?"}, **stored)
        assert (await store.load("r")).spec.inputs == {"count": 0}
        assert await work.a_run({"count": 2}, **stored) == 3
        run = await store.load("r")
        assert (run.status, run.spec.inputs) == ("done", {"count": 2})


async def test_each_run_continues_the_conversation_that_it_began(lab):
    user, bot = lab.plain("user"), lab.bot("bot")

    @flow
    async def talk(name: str) -> list[str]:
        await user.a_initiate_chat(bot, message=name, max_turns=1)
        result = await user.a_initiate_chat(bot, message="more", max_turns=1, clear_history=False)
        return [message["content"] for message in result.chat_history]

    for name in ("ann", "bob"):
        said = await talk.a_run({"name": name}, store="runs.db", run_id=name)
        assert said == [name, f"bot({name})", "more", "bot(more)"]


async def test_a_flow_changes_only_its_own_copy_of_plain_inputs():
    @flow
    async def work(notes: dict) -> dict:
        notes["seen"].append("it")
        return notes

    inputs = {"notes": {"seen": []}}
    assert [await work.a_run(inputs) for _ in range(2)] == [{"seen": ["it"]}] * 2
