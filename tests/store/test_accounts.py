import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from agentflow import Budget, BudgetExceeded, Cache, ConfigError, ModelError
from tests.store.runs import (
    TOKENS_PER_DOLLAR,
    Meter,
    costing,
    cut_off,
    line_from,
    output_of,
    paid,
    plain,
    refusal,
    run,
    sql,
)
from tests.support.lab import entry

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("cap", [{"usd": 3}, {"tokens": 35_000}, {"calls": 3}, {"scope_usd_per_day": 3}])
async def test_a_cap_holds_when_many_calls_ask_at_once(store, cap):
    async def together(request):
        await three.wait()
        return "ok"

    three, meter = asyncio.Barrier(3), Meter(together, together, together)
    with pytest.raises(BudgetExceeded, match=next(iter(cap))):
        await run(store, *(meter.chat(chat_id=n) for n in range(20)), budget=Budget(**cap))
    stored = await store.load("r")
    assert (len(meter.requests), stored.calls, stored.possibly_billed) == (3, 3, [])


async def test_settling_for_less_makes_room_and_cached_or_replayed_calls_are_free(store):
    meter = Meter("for the cache", costing(0.5), refusal())
    cached = meter.chat("known", chat_id="cached", cache=Cache.in_memory())
    await run(store, cached, run_id="earlier")
    queue = [cached, meter.chat(chat_id="own", prerequisites=[], max_turns=2)]
    with pytest.raises(ModelError):
        await run(store, *queue, budget=Budget(usd=1.5))
    await run(store, *queue, budget=Budget(usd=1.5))
    [line] = await store.ledger(run_id="r")
    assert (line.usd, line.cached_calls, line.replayed_calls > 0) == (1.5, 1, True)


async def test_earlier_attempts_count_with_their_failed_and_cut_off_calls(store):
    chat = Meter("paid", refusal(), cut_off()).chat(max_turns=2)
    for _ in range(2):
        with pytest.raises(ModelError):
            await run(store, chat)
    for budget, words in ((Budget(calls=3), "3 is spent"), (Budget(calls=4, usd=2.5), "2 is spent")):
        with pytest.raises(BudgetExceeded, match=words):
            await run(store, chat, budget=budget)
    await run(store, chat, budget=Budget(usd=3))
    stored = await store.load("r")
    assert (stored.usd, stored.tokens, stored.calls, len(stored.possibly_billed)) == (2, 20_020, 2, 1)


async def test_a_reservation_holds_the_granted_amounts(store):
    meter = Meter(cut_off())
    with pytest.raises(ModelError):
        await run(store, entry(plain("user"), meter.agent(max_tokens=None)), budget=Budget(tokens=400))
    [call], limit = (await store.load("r")).possibly_billed, meter.requests[0].options["max_tokens"]
    assert limit < call.tokens == 400 and call.usd == pytest.approx(limit / TOKENS_PER_DOLLAR)


@pytest.mark.parametrize("delay", [0, 0.05])
async def test_a_cancelled_reservation_takes_no_room(store, delay):
    async def give_up_once(call, proceed):
        first = asyncio.create_task(proceed(call))
        await asyncio.sleep(0)
        time.sleep(delay)
        first.cancel()
        await asyncio.wait([first])
        return await proceed(call)

    await paid(store, "earlier")  # A process's first call waits for imports before it reserves.
    await paid(store, middleware=[give_up_once], budget=Budget(usd=1))
    stored = await store.load("r")
    assert (stored.usd, stored.possibly_billed) == (1, [])


async def test_the_day_cap_counts_its_scopes_runs_of_today_even_deleted_ones(store, where):
    await paid(store, "old", 50, scope="acme")
    sql(where, "UPDATE days SET day = '2020-01-01'")
    await paid(store, "other", 50, scope="globex")
    await paid(store, "gone", 2, scope="acme")
    await store.delete("gone", scope="acme")
    with pytest.raises(BudgetExceeded, match="2 is spent"):
        await paid(store, scope="acme", budget=Budget(scope_usd_per_day=2.5))
    await paid(store, scope="acme", budget=Budget(scope_usd_per_day=3))


async def test_the_day_cap_holds_across_processes(store, where, program):
    body = """
    async def begin(request):
        print("ready")
        await asyncio.to_thread(input)
        return "ok"

    meter = Meter(begin)
    options = dict(run_id=str(os.getpid()), scope="acme", budget=Budget(scope_usd_per_day=60))
    with suppress(BudgetExceeded):
        await run(store, meter.chat(max_turns=1000), **options)
    print(len(meter.requests))
    """
    children = [program(where, body) for _ in range(3)]
    for child in children:
        assert await line_from(child) == "ready"
    for child in children:
        print(file=child.stdin, flush=True)
    assert sum(map(int, await asyncio.gather(*map(output_of, children)))) == 60


async def test_a_dead_runs_call_in_flight_does_not_hold_up_its_scope_for_ever(store, where, program):
    await output_of(program(where, 'await run(store, Meter(lambda _: os._exit(0)).chat(), run_id="dead")'))
    with pytest.raises(BudgetExceeded):
        await paid(store, budget=Budget(scope_usd_per_day=1.5))
    assert (await store.load("dead")).status == "crashed"


async def test_the_ledger_keeps_paid_apart(store, where):
    meter = Meter(costing(4), costing(8), refusal(), cut_off(), costing(2))
    cache = Cache.in_memory()
    first, second = (meter.chat(chat_id=1, cache=cache, max_turns=turns) for turns in (1, 3))
    await run("other.db", first)
    for _ in range(2):
        with pytest.raises(ModelError):
            await run(store, second)
    await run(store, second)
    critic = Meter(costing(100)).agent("critic", model="big")
    await run(store, entry(plain("user"), critic, chat_id="1"), scope="acme")
    own, acme = await store.ledger()
    assert (own.scope, own.run_id, own.chat_id, own.agent, own.model) == (None, "r", None, None, None)
    assert (own.calls, own.prompt_tokens, own.completion_tokens, own.usd) == (2, 20, 100_000, 10)
    assert (own.cached_calls, own.cached_usd, own.replayed_calls, own.replayed_usd) == (1, 4, 4, 24)
    assert (own.failed_calls, own.failed_usd, own.possibly_billed_calls, own.possibly_billed_usd) == (1, 0, 1, 1)
    assert (acme.scope, acme.usd) == ("acme", 100)
    lines = await store.ledger(by=["chat", "agent", "model"])
    assert [(line.chat_id, line.agent, line.model, line.usd) for line in lines] == [
        ("1", "critic", "big", 100),
        (1, "bot", "m", 10),
    ]
    assert [line.usd for line in await store.ledger(by=[])] == [110]
    assert [line.usd for line in await store.ledger(by="scope", scope=None, run_id="r")] == [10]
    assert await store.ledger(since=datetime.now(UTC) + timedelta(hours=1)) == []
    rows = sql(where, "SELECT scope, run_id, sum(usd) FROM ledger WHERE kind = 'paid' GROUP BY 1, 2 ORDER BY 3")
    assert rows == [(None, "r", 10), ("acme", "r", 100)]
    with pytest.raises(ConfigError, match="'tenant'"):
        await store.ledger(by="tenant")
