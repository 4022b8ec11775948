"""Many chats in one activity: who waits for whom, and what crosses from one worker to another."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from agentflow import current_chat
from agentflow._queue.graph import Graph, Progress
from agentflow._store import control
from agentflow.temporal import _payloads as payloads
from tests.store.samples import begin_on
from tests.support.lab import entry, eventually
from tests.temporal.servers import Gate
from tests.temporal.test_workflow import histories

pytestmark = pytest.mark.anyio


@pytest.fixture
def one_share(monkeypatch):
    """All the chats that are ready go to one activity."""
    monkeypatch.setattr("agentflow.temporal._workflow.SHARES", 1)


@pytest.mark.parametrize("seed", range(20))
def test_chains_give_each_chat_once_and_after_its_prerequisites(seed):
    draw = random.Random(seed)
    needs = [tuple(draw.sample(range(chat), min(chat, draw.choice([0, 1, 1, 2])))) for chat in range(40)]
    progress, chains, ended = Progress(Graph("graph", range(40), needs), 8), [], []
    while progress.ready or chains:
        if progress.ready and (not chains or draw.random() < 0.5):
            chains.append([first := progress.take(), *progress.followers(first)])
            continue
        chain = chains.pop(draw.randrange(len(chains)))
        assert set(needs[chain[0]]) <= set(ended)
        ended.append(chain.pop(0))
        progress.finish(ended[-1], "done", taken=chain[0] if chain else None)
        chains += [chain] if chain else []
    assert sorted(ended) == list(range(40))


async def test_chats_and_their_chains_take_few_activities(lab, make_runtime):
    user, bot = lab.plain("user"), lab.plain("bot", default_auto_reply="ok")
    queue = [entry(user, bot, chat_id=n, prerequisites=[n - 40] if n >= 40 else []) for n in range(120)]
    async with make_runtime({"f": queue}) as runtime:
        assert len(await (await runtime.start("f")).result()) == 120
        events = [event for history in await histories(runtime) for event in history.events]
    assert 8 <= sum(event.HasField("activity_task_scheduled_event_attributes") for event in events) <= 16


@pytest.mark.parametrize("limits", [{}, {"max_concurrency": 2}, {"max_chats": 2}])
async def test_a_slow_chat_holds_back_nothing_in_its_share(lab, make_runtime, one_share, limits):
    user, bot, slow = lab.plain("user"), lab.bot("bot"), Gate("ok")
    boss = lab.plain("boss", human_input_mode="ALWAYS")
    queue = [
        entry(user, lab.bot("slow", slow), chat_id="slow"),
        *(entry(user, bot, chat_id=n) for n in range(3)),
        entry(user, boss, chat_id="ask"),
        entry(user, bot, chat_id="after ask", prerequisites=["ask"]),
        entry(user, bot, "{item}", chat_id="each", for_each=["a", "b"]),
        entry(user, lab.bot("join"), chat_id="join", prerequisites=[0, 1, 2, "after ask", "each"]),
    ]
    async with make_runtime({"f": queue}, **limits) as runtime:
        run = await runtime.start("f")
        await run.answer((await eventually(run.questions))[0].id, "yes")
        await eventually(lambda: lab.requests["join"], seconds=60)
        slow.set()
        assert {result.status for result in (await run.result()).values()} == {"done"}
    assert lab.calls == 8


async def test_items_spread_and_get_the_state_and_the_middleware_of_their_worker(lab, make_service, make_runtime):
    user, gate, seen = lab.plain("user"), Gate("ok"), []
    bot = lab.bot("bot", "planned", gate)

    def plan(*_):
        current_chat().state["topic"] = "tides"
        bot.update_system_message("You are retrained.")
        return "plan"

    def on(worker):
        async def middleware(request, send):
            seen.append((worker, current_chat().state["topic"], bot.system_message))
            return await send(request)

        return {"middleware": [middleware], "max_chats": 2}

    queue = [
        entry(user, bot, plan, chat_id="plan"),
        entry(user, bot, "{item}", chat_id="each", prerequisites=["plan"], for_each=list("abcd")),
    ]
    flows = {"f": queue}
    async with make_service(flows) as service, make_runtime(flows, **on("one")), make_runtime(flows, **on("two")):
        run = await service.start("f")
        await eventually(lambda: lab.calls == 5)
        gate.set()
        await run.result()
    assert sorted(seen[1:]) == [(worker, "tides", "You are retrained.") for worker in ("one", "one", "two", "two")]


async def test_items_go_on_through_a_new_history(lab, make_runtime, monkeypatch):
    monkeypatch.setattr("agentflow.temporal._workflow.MOST_CHAINS", 1)
    user, bot = lab.plain("user"), lab.bot("bot")
    queue = [entry(user, bot, "{item}", chat_id=name, for_each=list(range(40))) for name in "ab"]
    async with make_runtime({"f": queue}, max_concurrency=10) as runtime:
        results = await (await runtime.start("f")).result()
        assert len(await histories(runtime)) >= 2
    assert [item.summary for item in results["a"].items] == [f"bot({n})" for n in range(40)]
    assert (len(results["b"].items), lab.calls) == (40, 80)


async def test_nested_chats_stay_within_max_concurrency(lab, make_runtime):
    async def count(request):
        at_work.append(None)
        most.append(len(at_work))
        await asyncio.sleep(0.01)
        at_work.pop()
        return "counted"

    at_work, most = [], []
    config = {"model": "own", "model_client": SimpleNamespace(complete=count), "price": [0, 0]}
    user, lead, helper = lab.plain("user"), lab.plain("lead"), lab.plain("helper", llm_config=config)
    nested = [{"chat_id": n, "recipient": helper, "message": "help", "max_turns": 1} for n in range(4)]
    lead.register_nested_chats(nested, trigger=user, use_async=True)
    queue = [entry(user, lead, chat_id=n) for n in range(6)]
    async with make_runtime({"f": queue}, max_concurrency=3) as runtime:
        results = await (await runtime.start("f")).result()
    assert [result.summary for result in results.values()] == ["counted"] * 6
    assert len(most) == 24 and max(most) <= 3


async def test_a_workflow_of_the_first_release_gives_way_to_a_new_one(lab, make_service, make_runtime, monkeypatch):
    monkeypatch.setattr("agentflow.temporal._worker.IDLE_SECONDS", 0.5)
    flows = {"f": [entry(lab.plain("user"), lab.bot("bot"))]}
    async with make_service(flows) as service:
        with monkeypatch.context() as earlier:
            earlier.setattr(payloads, "WORKFLOW", payloads.EARLIER_WORKFLOW)
            run = await service.start("f", run_id="r")
        await begin_on(service.store, service._engine._mark, await control.spec(service.store, "r", None))
        async with make_runtime(flows):
            assert (await run.result())[0].summary == "bot(hi)"
