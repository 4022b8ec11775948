import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

import anyio
import pytest
from pydantic import BaseModel

import agentflow
from agentflow import Budget, BudgetExceeded, ConfigError, RunChanged, Runtime, Store, flow, step
from tests.support.lab import entry, eventually, tool_calls
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio
STORED = {"store": "runs.db", "run_id": "r"}


class Plan(BaseModel):
    topics: list[str]


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    set_limits(monkeypatch, PATIENCE_SECONDS=0.3)


def echo(lab, name):
    return lab.bot(name, lambda request: f"{name}({request['messages'][-1]['content']})")


async def test_a_capped_flow_resumes_and_each_chat_is_a_chat_of_the_run(lab):
    planner, reader = lab.bot("planner", '{"topics": ["a", "b", "c"]}'), echo(lab, "reader")

    @flow
    async def read(topic: str) -> str:
        return (await reader.a_ask(topic, chat_id="read")).summary

    @flow
    async def research(topic: str) -> Plan:
        plan = (await planner.a_ask(topic, output_type=Plan, chat_id="plan")).output
        notes = await asyncio.gather(*map(read, plan.topics))
        return Plan(topics=[(await reader.a_ask(" ".join(notes), chat_id="sum")).summary])

    with pytest.raises(BudgetExceeded):
        await research.a_run({"topic": "sea"}, budget=Budget(calls=3), **STORED)
    for _ in range(2):
        value = await research.a_run({"topic": "sea"}, budget=Budget(calls=9), **STORED)
        assert value == Plan(topics=["reader(reader(a) reader(b) reader(c))"]) and lab.calls == 5
    run = await Store("runs.db").load("r")
    assert list(run.results) == ["plan", "read", "read#2", "read#3", "sum"] and run.chat_count == 5
    assert run.chats["read#2"].prerequisites == ("plan",) and len(run.chats["sum"].prerequisites) == 3
    assert run.value == value.model_dump()


@pytest.mark.parametrize("seed", range(3))
async def test_tasks_that_share_a_list_and_a_work_queue_replay_in_their_first_order(lab, seed):
    bot, chance, count = echo(lab, "bot"), random.Random(seed), iter(range(99))

    @flow
    async def pool():
        todo, notes = list("abcdef"), []

        async def work():
            while todo:
                topic = todo.pop()
                await anyio.sleep(chance.random() / 50)
                notes.append((await bot.a_ask(topic)).summary)
                notes.append(await step("count", lambda: next(count)))

        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(work)
        return (await bot.a_ask(str(notes))).summary

    assert await pool.a_run(**STORED) == await pool.a_run(**STORED)
    assert lab.calls == 7 and next(count) == 6


def test_a_plain_flow_records_queues_steps_and_bare_calls(lab):
    user, bot, stamps = lab.plain("user"), echo(lab, "bot"), []

    @flow
    def script(rounds: int = 2):
        said = [bot.generate_reply([{"role": "user", "content": "bare"}]), step("stamp", lambda: stamps.append(1))]
        for _ in range(rounds):
            results = agentflow.initiate_chats([entry(user, bot, chat_id=n, max_turns=1) for n in (1, 2)])
            said += [(result.chat_id, result.summary) for result in results]
        return said

    first = script.run({"rounds": "2"}, **STORED)
    assert script.run({"rounds": "2"}, **STORED) == first and lab.calls == 5 and stamps == [1]
    assert first[-1] == (2, "bot(hi\nContext: \nbot(hi))")
    assert list(asyncio.run(Store("runs.db").load("r")).results) == [1, 2, "1#2", "2#2"]


@pytest.mark.parametrize("in_a_task", [False, True])
async def test_another_path_is_refused_with_both_requests_before_it_is_paid_for(lab, in_a_task):
    bot, words = echo(lab, "bot"), ["tides"]

    @flow
    async def asking():
        await bot.a_ask("first")
        question = bot.a_ask(words[-1])
        return (await (asyncio.create_task(question) if in_a_task else question)).summary

    await asking.a_run(**STORED)
    words.append("moons")
    with pytest.raises(RunChanged, match=r"recorded: user to bot: 'tides'\n  now:      user to bot: 'moons'"):
        await asking.a_run(**STORED)
    assert await asking.a_run(on_change="keep", **STORED) == "bot(tides)" and lab.calls == 2
    assert await asking.a_run(on_change="rerun", **STORED) == "bot(moons)" and lab.calls == 3
    run = await Store("runs.db").load("r")
    assert [result.summary for result in run.results.values()] == ["bot(first)", "bot(moons)"]


async def test_a_caught_failure_is_replayed_and_an_uncaught_one_is_tried_again(lab):
    caught, flaky = lab.bot("caught", 400, "fine"), lab.bot("flaky", 400, "fine")

    @flow
    async def careful():
        [first] = await asyncio.gather(caught.a_ask("one"), return_exceptions=True)
        return (await flaky.a_ask(f"after {type(first).__name__}")).chat_history[0]["content"]

    with pytest.raises(agentflow.ModelError):
        await careful.a_run(**STORED)
    assert await careful.a_run(**STORED) == "after ModelError" and lab.calls == 3


async def test_a_flow_cannot_catch_its_way_past_the_cap_nor_leave_a_task_that_spends(lab):
    bot, left, go_on = echo(lab, "bot"), [], asyncio.Event()

    async def late():
        await go_on.wait()
        await bot.a_ask("late")

    @flow
    async def greedy():
        left.append(asyncio.create_task(late()))
        for n in range(5):
            await asyncio.gather(bot.a_ask(str(n)), return_exceptions=True)

    with pytest.raises(BudgetExceeded):
        await greedy.a_run(budget=Budget(calls=2))
    go_on.set()
    await asyncio.wait(left)
    assert left[0].cancelled() and lab.calls == 2


async def test_the_signature_checks_the_inputs_before_anything_is_stored(tmp_path):
    @flow
    def counting(words: int, schema: Plan | None = None):
        return words

    with pytest.raises(ConfigError, match=r"`words`: Field required.*no input 'word'"):
        await counting.a_run({"word": 1}, store=tmp_path / "new.db")
    assert not (tmp_path / "new.db").exists()
    assert await counting.a_run({"words": "7", "schema": {"topics": []}}) == 7


async def test_a_run_has_a_limit_on_its_chats(lab, monkeypatch):
    set_limits(monkeypatch, MOST_CHATS=3)
    bot = echo(lab, "bot")

    @flow
    async def endless():
        while True:
            await asyncio.gather(bot.a_ask("again"), return_exceptions=True)

    with pytest.raises(ConfigError, match="at most 3 chats"):
        await endless.a_run()
    assert lab.calls == 3


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_flow_waits_for_people_with_no_task_and_goes_on_after_a_restart(lab, is_async):
    user, boss, bot = lab.plain("user"), lab.plain("boss", human_input_mode="ALWAYS"), echo(lab, "bot")

    async def in_tasks() -> Plan:
        chats = (user.a_initiate_chat(boss, message=text, max_turns=1) for text in "ab")
        results = await asyncio.gather(*chats, bot.a_ask("c"), return_exceptions=True)
        return Plan(topics=[result.summary for result in results])

    def in_a_row() -> Plan:
        last = bot.ask("c")
        results = [user.initiate_chat(boss, message=text, max_turns=1) for text in "ab"]
        return Plan(topics=[result.summary for result in (*results, last)])

    flows = {"f": flow(in_tasks if is_async else in_a_row)}
    async with Runtime(flows, store="runs.db") as runtime:
        await runtime.start("f", run_id="r")
    for _ in range(2):
        async with Runtime(flows, store="runs.db") as runtime:
            run = await runtime.get("r")
            question = (await eventually(run.questions))[0]
            await eventually(lambda: not any(task.get_name() == "agentflow-run" for task in asyncio.all_tasks()))
            assert await run.status() == "waiting"
            await run.answer(question.id, question.messages[-1]["content"].upper())
    async with Runtime(flows, store="runs.db") as runtime:
        assert await (await runtime.get("r")).result() == Plan(topics=["A", "B", "bot(c)"]) and lab.calls == 1


async def test_ask_runs_own_and_registered_tools_with_their_approvals(lab):
    def look(word: str) -> str:
        """Look."""
        return f"found {word}"

    def send(text: str) -> str:
        """Send."""
        raise AssertionError

    both = tool_calls(("look", {"word": "a"}), ("send", {"text": "b"}), ("note", {}))
    bot = lab.bot("bot", both, '{"topics": ["a"]}', functions=[look], human_input_mode="ALWAYS")
    clerk, questions = lab.plain("clerk"), []
    agentflow.register_function(send, caller=bot, executor=clerk, needs_approval=True)

    @clerk.register_for_execution()
    @bot.register_for_llm()
    def note() -> str:
        """Note."""
        return "noted"

    result = await bot.a_ask("Plan {this}.", output_type=Plan, human=lambda asked: questions.append(asked) or "no")
    found, refused, noted = (part["content"] for part in result.chat_history[2]["tool_responses"])
    assert (found, noted, result.output) == ("found a", "noted", Plan(topics=["a"])) and "not approved" in refused
    assert [(question.agent, question.tool) for question in questions] == [("clerk", "send")]


def test_ask_fails_past_its_rounds_of_tools(lab):
    bot = lab.bot("bot", lambda _: tool_calls(("missing", {})))
    with pytest.raises(agentflow.AgentflowError, match="max_tool_rounds"):
        bot.ask("Go.", max_tool_rounds=2)
    assert lab.calls == 3


@pytest.mark.parametrize("in_a_flow", [False, True])
def test_ask_continues_a_conversation_only_in_a_session(lab, in_a_flow):
    bot = lab.bot("bot", lambda request: str(len(request["messages"])))

    def ask(**options):
        return flow(lambda: bot.ask("hi").summary).run(**options) if in_a_flow else bot.ask("hi", **options).summary

    assert [ask(store="runs.db", session=session) for session in "aaba"] == ["2", "4", "2", "6"]
    assert [ask(), ask()] == ["2", "2"]


async def test_calls_outside_any_chat_count_towards_max_concurrency(lab):
    at_work, counts = [], []

    async def count(call, proceed):
        at_work.append(call)
        counts.append(len(at_work))
        try:
            return await proceed(call)
        finally:
            at_work.pop()

    bot, outer = echo(lab, "bot"), lab.plain("outer")
    outer.register_nested_chats([{"recipient": bot, "max_turns": 1, "silent": True}], trigger=lambda _: True)

    @flow
    async def work():
        messages = [{"role": "user", "content": "hi"}]
        await asyncio.gather(bot.a_ask("hi"), *(agent.a_generate_reply(messages) for agent in (bot, bot, outer)))

    await work.a_run(max_concurrency=1, middleware=[count])
    assert counts == [1] * 4


def test_a_flows_own_pool_needs_its_context(lab):
    bot = echo(lab, "bot")

    @flow
    def work(hands_over: bool):
        with ThreadPoolExecutor(1) as pool:
            ask = partial(copy_context().run, bot.ask) if hands_over else bot.ask
            return pool.submit(ask, "hi").result().summary

    with pytest.raises(ConfigError, match="copy_context"):
        work.run({"hands_over": False})
    assert [work.run({"hands_over": True}, **STORED) for _ in range(2)] == ["bot(hi)"] * 2 and lab.calls == 1


async def test_a_job_on_an_older_pool_cannot_leave_the_flows_run(lab):
    bot, loop = echo(lab, "bot"), asyncio.get_running_loop()

    @flow
    async def work():
        await loop.run_in_executor(pool, bot.ask, "inside")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with pytest.raises(ConfigError, match="to_thread"):
            await work.a_run()
        assert lab.calls == 0
        assert (await loop.run_in_executor(pool, bot.ask, "outside")).summary == "bot(outside)"


@pytest.mark.parametrize("stops_after", [1, 2, 3])
async def test_in_a_session_a_question_follows_all_those_that_ran_side_by_side(lab, stops_after):
    bot = echo(lab, "bot")

    @flow
    async def work():
        await asyncio.gather(bot.a_ask("a"), bot.a_ask("b"))
        await bot.a_ask("c")
        await bot.a_ask("d")

    await bot.a_ask("first", store="runs.db", session="s")
    with pytest.raises(BudgetExceeded):
        await work.a_run(session="s", budget=Budget(calls=stops_after), **STORED)
    await work.a_run(session="s", budget=Budget(calls=4), **STORED)
    await bot.a_ask("last", store="runs.db", session="s")
    for request, more in zip(lab.requests["bot"][-2:], ([], ["last"]), strict=True):
        asked = [message["content"] for message in request["messages"] if message["role"] == "user"]
        assert sorted(asked) == ["a", "b", "c", "d", "first", *more]


async def test_a_method_is_a_flow_of_its_object():
    class Counter:
        start = 2

        @flow
        async def add(self, more: int):
            return self.start + more

    assert await Counter().add.a_run({"more": "3"}) == await Counter().add(3) == 5
    with pytest.raises(TypeError, match="go in a dict"):
        await Counter().add.a_run(more=3)


async def test_a_rerun_that_moves_a_chat_leaves_a_sound_graph(lab):
    bot = echo(lab, "bot")

    @flow
    async def work(texts: dict):
        for chat_id, text in texts.items():
            await bot.a_ask(text, chat_id=chat_id)

    await work.a_run({"texts": {"a": "1", "b": "2"}}, **STORED)
    await work.a_run({"texts": {"b": "2", "a": "3"}}, on_change="rerun", **STORED)
    run = await Store("runs.db").load("r")
    assert {key: chat.prerequisites for key, chat in run.chats.items()} == {"b": (), "a": ("b",)}
    assert (run.chat_count, run.results["a"].summary) == (2, "bot(3)")


async def test_a_queues_chats_start_side_by_side_and_a_replay_counts_like_a_cache(lab):
    async def run():
        user, bot = lab.plain("user"), echo(lab, "bot")
        queue = [entry(user, bot, chat_id=name) for name in "ab"]
        await flow(lambda: asyncio.run(agentflow.a_initiate_chats(queue)) and None).a_run(**STORED)
        return bot.get_total_usage(), bot.get_actual_usage()

    total, paid = await run()
    assert total == paid and await run() == (total, None)
    assert [chat.prerequisites for chat in (await Store("runs.db").load("r")).chats.values()] == [(), ()]
