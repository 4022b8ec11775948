import asyncio
import heapq
import itertools
from random import Random
from unittest.mock import patch

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow import BudgetExceeded, ChatResult, StoreError
from agentflow._concurrency.loop_resources import loop_resources
from agentflow._queue.graph import Graph, Progress
from agentflow._queue.scheduler import BLOCKED, SLOTS_PER_COMMIT, STARTS_PER_ROUND, Scheduler, Suspended, run_together
from agentflow._state import pacing
from agentflow._state.limiter import Limiter


@st.composite
def graphs(draw):
    """Prerequisites by position, in an order that is not topological."""
    size = draw(st.integers(1, 14))
    place = draw(st.permutations(range(size)))
    needs = [()] * size
    for rank in range(1, size):
        needs[place[rank]] = tuple(place[i] for i in draw(st.sets(st.integers(0, rank - 1), max_size=3)))
    return Graph("graph", range(size), needs)


def expected_outcome(graph, fates, chat):
    before = [expected_outcome(graph, fates, earlier) for earlier in graph.prerequisites[chat]]
    if "failed" in before or "blocked" in before:
        return "blocked"
    return "skipped" if before and "done" not in before else fates[chat]


@given(graphs(), st.integers(1, 9), st.integers(1, 4), st.data())
def test_every_chat_runs_once_after_its_prerequisites_and_within_the_limit(graph, limit, step, data):
    fates = [data.draw(st.sampled_from(["done", "done", "done", "failed", "skipped"])) for _ in graph.ids]
    lengths = [data.draw(st.integers(0, 6)) for _ in graph.ids]
    running, started = set(), []

    async def run_chat(chat, skip, results):
        assert all(earlier in results for earlier in graph.prerequisites[chat])
        started.append(chat)
        running.add(chat)
        assert len(running) <= limit
        for _ in range(lengths[chat]):
            await asyncio.sleep(0)
        running.remove(chat)
        if skip:
            return ChatResult(status="skipped", stop_reason=BLOCKED if skip == "blocked" else None)
        return ChatResult(status=fates[chat], error=ValueError() if fates[chat] == "failed" else None)

    scheduler = Scheduler(graph, run_chat, limit=limit, on_error="continue", commit=lambda: asyncio.sleep(0))
    with patch("agentflow._queue.scheduler.SLOTS_PER_COMMIT", step):
        asyncio.run(scheduler.run())
    assert sorted(started) == list(graph.ids)
    for chat, result in scheduler.results.items():
        outcome = "blocked" if result.stop_reason == BLOCKED else result.status
        assert outcome == expected_outcome(graph, fates, chat)


@given(graphs(), st.randoms(use_true_random=False))
def test_a_chat_starts_as_soon_as_its_own_prerequisites_end(graph, random):
    async def main():
        gates = {}

        async def run_chat(chat, skip, results):
            gates[chat] = asyncio.Event()
            await gates[chat].wait()
            return ChatResult()

        task = asyncio.create_task(Scheduler(graph, run_chat, limit=99, on_error="raise").run())
        ended = set()
        while len(ended) < len(graph.ids):
            for _ in range(6):
                await asyncio.sleep(0)
            assert set(gates) == {chat for chat in graph.ids if ended.issuperset(graph.prerequisites[chat])}
            chat = random.choice(sorted(gates.keys() - ended))
            gates[chat].set()
            ended.add(chat)
        await task

    asyncio.run(main())


@given(graphs(), st.data())
def test_a_chat_that_unwinds_to_wait_holds_up_only_its_dependants(graph, data):
    asks = data.draw(st.sets(st.sampled_from(graph.ids)))

    async def run_chat(chat, skip, results):
        if chat in asks:
            raise Suspended([f"q{chat}"])
        return ChatResult()

    async def main():
        scheduler = Scheduler(graph, run_chat, limit=1, on_error="raise")
        await scheduler.run()
        free = {chat for chat in graph.ids if asks.isdisjoint([chat, *graph.ancestors(chat)])}
        assert set(scheduler.results) == free
        assert scheduler.open_questions == {f"q{chat}" for chat in asks if asks.isdisjoint(graph.ancestors(chat))}

    asyncio.run(main())


@pytest.mark.anyio
async def test_a_wide_run_opens_its_slots_a_commit_at_a_time_until_it_has_them_all():
    size, started, seen, all_started = 3 * SLOTS_PER_COMMIT + 1, [], [], asyncio.Event()

    async def run_chat(chat, skip, results):
        started.append(chat)
        if len(started) == size:
            all_started.set()
        await all_started.wait()
        return ChatResult()

    async def commit():
        for _ in range(10):
            await asyncio.sleep(0)
        seen.append(len(started))
        raise StoreError("only the chats report this")

    graph = Graph("graph", range(size), [()] * size)
    await Scheduler(graph, run_chat, limit=size, on_error="raise", commit=commit).run()
    assert seen == [step * SLOTS_PER_COMMIT for step in (1, 2, 3)]


@pytest.mark.anyio
async def test_a_run_that_has_stopped_opens_no_more_slots():
    size, commits = 5 * SLOTS_PER_COMMIT, []

    async def run_chat(chat, skip, results):
        raise BudgetExceeded("spent")

    async def commit():
        commits.append(None)

    graph = Graph("graph", range(size), [()] * size)
    with pytest.raises(BudgetExceeded):
        await Scheduler(graph, run_chat, limit=10**4, on_error="raise", commit=commit).run()
    assert len(commits) == 1


def test_the_longest_remaining_chain_goes_first():
    progress = Progress(Graph("graph", "abcde", [(), (), (1,), (2,), ()]))
    assert [progress.take() for _ in range(4)] == [1, 0, 4, None]


@pytest.mark.anyio
@pytest.mark.parametrize(("error", "others_finish"), [(ValueError("boom"), False), (BudgetExceeded("spent"), True)])
async def test_only_a_control_error_lets_the_other_jobs_finish(error, others_finish):
    finished = []

    async def fail():
        raise error

    async def slow():
        await asyncio.sleep(0.05)
        finished.append(True)

    with pytest.raises(type(error)) as caught:
        await run_together([slow, fail, fail])
    assert caught.value is error
    assert bool(finished) == others_finish


def simulate(progress, durations, limit):
    """The time at which each chat ends, in the order of ending."""
    running, now, ends = [], 0, {}
    while True:
        while len(running) < limit and (chat := progress.take()) is not None:
            heapq.heappush(running, (now + durations[chat], chat))
        if not running:
            return ends
        now, chat = heapq.heappop(running)
        ends[chat] = now
        progress.finish(chat, "done")


def test_begun_work_goes_first_and_a_long_chain_still_ends_in_time():
    rows = [needed for row in range(0, 300, 3) for needed in ((), (), (row, row + 1))]
    ends = simulate(Progress(Graph("graph", range(300), rows), 4), [1] * 300, 4)
    assert ends[2] == 2 and max(ends.values()) == 75
    with_a_chain = Graph("graph", range(400), [*rows, (), *((chat,) for chat in range(300, 399))])
    assert max(simulate(Progress(with_a_chain, 4), [1] * 400, 4).values()) == 100


def test_the_longest_chain_first_is_on_average_no_slower_than_queue_order():
    def seconds(graph, durations, limit, *, prefers_begun=False):
        return max(simulate(Progress(graph, limit if prefers_begun else None), durations, limit).values())

    strictly = ours = in_queue_order = 0
    for seed, limit in itertools.product(range(20), (4, 8, 16)):
        chance = Random(seed)
        needs = [tuple(chance.sample(range(chat), min(chat, chance.randint(0, 3)))) for chat in range(200)]
        graph, durations = Graph("graph", range(200), needs), [chance.randint(50, 350) for _ in needs]
        ours += seconds(graph, durations, limit, prefers_begun=True)
        strictly += seconds(graph, durations, limit)
        graph.height = [0] * 200
        in_queue_order += seconds(graph, durations, limit)
    assert ours < in_queue_order and ours < 1.005 * strictly


@pytest.mark.anyio
async def test_other_tasks_get_turns_while_many_chats_start():
    started, seen = [], []

    async def run_chat(chat, skip, results):
        started.append(chat)
        await everyone.wait()
        return ChatResult()

    everyone, graph = asyncio.Event(), Graph("graph", range(200), [()] * 200)
    running = asyncio.create_task(Scheduler(graph, run_chat, limit=200, on_error="raise").run())
    while len(started) < 200:
        seen.append(len(started))
        await asyncio.sleep(0)
    everyone.set()
    await running
    assert max(after - before for before, after in itertools.pairwise([*seen, 200])) == STARTS_PER_ROUND


@pytest.mark.anyio
async def test_a_chat_that_begins_a_second_wait_while_it_queues_leaves_the_place_to_its_nested_chat():
    limiter, ran = Limiter(1), []

    async def first_tool():
        async with limiter.waiting("parent"):
            await limiter.acquire("other")

    async def second_tool():
        async with limiter.waiting("parent"):
            await limiter.acquire("nested")
            ran.append("nested")
            limiter.forget("nested")

    await limiter.acquire("parent")
    with anyio.fail_after(5):
        async with anyio.create_task_group() as group:
            for tool in (first_tool, second_tool):
                group.start_soon(tool)
                await anyio.wait_all_tasks_blocked()
            limiter.forget("other")
    assert ran == ["nested"]


@pytest.mark.anyio
async def test_busy_runs_take_turns_and_leave_each_pass_of_the_loop_short(monkeypatch):
    steps = []
    monkeypatch.setattr(pacing, "perf_counter", lambda: len(steps) * pacing.SLICE_SECONDS / 10)

    async def run(number):
        for _ in range(50):
            await pacing.take_turn()
            steps.append(number)

    async with loop_resources():
        runs, seen = [asyncio.create_task(run(number)) for number in range(100)], [0]
        while not all(task.done() for task in runs):
            await asyncio.sleep(0)
            seen.append(len(steps))
            runs[50].cancel()
    assert max(later - earlier for earlier, later in itertools.pairwise(seen)) <= 10 + pacing.MOST_AT_ONCE
    assert len(steps) == 99 * 50
    assert len(set(steps[:1200])) == 99


@pytest.mark.anyio
async def test_a_run_that_starts_does_not_queue_behind_those_that_stream(monkeypatch):
    steps = []
    monkeypatch.setattr(pacing, "perf_counter", lambda: len(steps) * pacing.SLICE_SECONDS)

    async def run(name, turns):
        for _ in range(turns):
            await pacing.take_turn(is_starting=name == "new")
            steps.append(name)

    async with loop_resources():
        await asyncio.gather(*(run("old", 1) for _ in range(200)), run("new", 5))
    assert steps[:30].count("new") == 5
