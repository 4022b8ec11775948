"""Runs with `batch_api=True`, against stand-ins that enforce the vendors' rules."""

import asyncio
import json
import re
import sqlite3
from contextlib import closing, suppress

import pytest

import agentflow
from agentflow import Budget, BudgetExceeded, ConfigError, ConversableAgent, ModelError, Store, a_initiate_chats
from agentflow.cache.in_memory_cache import InMemoryCache
from tests.support.lab import eventually
from tests.support.limits import set_limits
from tests.support.postgres import postgres, postgres_url, where  # noqa: F401
from tests.support.python import Python, run_python

from .vendors import Raw, Said
from .vendors.batches import BATCH_APIS, EXPIRED, BatchVendor

pytestmark = pytest.mark.anyio

HALF = (100 * 1 + 10 * 2) / 1000 / 2
"""Of one call, at the stand-in's price."""
QUICK_POLLS = {"FIRST_POLL_SECONDS": 0.005, "FILE_POLL_SECONDS": 0.005, "LONGEST_POLL_SECONDS": 0.02}
QUICK_POLLS["QUIET_SECONDS"] = 0.06
FAMILIES = ["openai", "anthropic", "google"]


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    set_limits(monkeypatch, **QUICK_POLLS)


def echo(seen):
    return "re " + re.findall(r"row \d+", seen.text)[0]


def vendor_of(name, *script):
    vendor = BatchVendor(name, *script)
    vendor.otherwise = echo
    return vendor


def agents(vendor, **config):
    bot = ConversableAgent("bot", llm_config=vendor.config(**config), human_input_mode="NEVER")
    return ConversableAgent("user", human_input_mode="NEVER"), bot


def queue_of(vendor, rows, **config):
    user, bot = agents(vendor, **config)
    chat = {"sender": user, "recipient": bot, "max_turns": 1, "silent": True, "prerequisites": []}
    return [chat | {"chat_id": row, "message": f"row {row}"} for row in range(rows)]


def assert_echoed(results, rows):
    assert {row: result.summary for row, result in results.items()} == {row: f"re row {row}" for row in range(rows)}


def ledger(path="runs.db"):
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT kind, count(*), sum(usd) FROM ledger WHERE kind <> 'replayed' GROUP BY kind")
        return {kind: (count, pytest.approx(usd)) for kind, count, usd in rows}


def is_creation(method, path):
    return method == "POST" and path.endswith(("/batches", ":batchGenerateContent"))


@pytest.mark.parametrize("name", BATCH_APIS)
async def test_chats_with_tools_go_in_waves_at_half_the_price(name):
    def double(number: int) -> int:
        """Double it."""
        return number * 2

    def answer(seen):
        row = int(re.findall(r"row (\d+)", seen.text)[0])
        return f"got {seen.results[0]}" if seen.results else Said(calls=[("double", {"number": row})])

    with vendor_of(name) as vendor:
        vendor.otherwise = answer
        queue = [chat | {"max_turns": 2} for chat in queue_of(vendor, 7, stream=True)]
        agentflow.register_function(double, caller=queue[0]["recipient"], executor=queue[0]["sender"])
        results = await a_initiate_chats(queue, batch_api=True, max_concurrency=2, store="runs.db")
    assert [re.findall(r"\d+", results[row].summary) for row in range(7)] == [[str(row * 2)] for row in range(7)]
    assert (vendor.sizes, vendor.stored) == ([7, 7], [])
    assert ledger() == {"paid": (14, 14 * HALF)}


def test_a_sync_flow_takes_a_wave_for_each_step():
    with vendor_of("openai") as vendor:
        _, bot = agents(vendor)

        @agentflow.flow
        def twice():
            return bot.ask(bot.ask("row 1").summary).summary

        assert twice.run(batch_api=True) == "re row 1"
    assert vendor.sizes == [1, 1]


async def test_a_listed_model_is_costed_at_its_listed_batch_rates():
    with vendor_of("anthropic") as vendor:
        results = await a_initiate_chats(queue_of(vendor, 1, price=None), batch_api=True)
    cost = results[0].cost["usage_including_cached_inference"]["total_cost"]
    assert cost == pytest.approx((70 * 1.5 + 30 * 0.15 + 10 * 7.5) / 1e6)


@pytest.mark.parametrize("store", [None, "runs.db"])
async def test_a_budget_holds_at_the_batch_rates(store):
    with vendor_of("openai") as vendor, pytest.raises(BudgetExceeded):
        await a_initiate_chats(queue_of(vendor, 30, max_tokens=20), batch_api=True, budget=Budget(usd=1), store=store)
    assert 1 / (2 * HALF) < len(vendor.seen) <= 1 / HALF


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_failed_request_fails_its_chat_alone_and_a_passing_fault_is_sent_again(name):
    with vendor_of(name) as vendor:
        vendor.script += [Raw({"error": {"message": f"Bad {vendor.key}"}}, 400), Raw({"error": {"message": "."}}, 500)]
        options = {"batch_api": True, "on_error": "continue", "store": "runs.db", "run_id": "r"}
        results = await a_initiate_chats(queue_of(vendor, 3), **options)
        assert [results[row].status for row in range(3)] == ["failed", "done", "done"]
        assert "Bad" in str(results[0].error)
        assert vendor.key not in str(results[0].error)
        assert_echoed(await a_initiate_chats(queue_of(vendor, 3), **options), 3)
    assert vendor.sizes == [3, 1, 1]
    assert ledger() == {"paid": (3, 3 * HALF), "failed": (2, 0)}


@pytest.mark.parametrize(("name", "again"), [("openai", 1), ("anthropic", 1), ("google", 3)])
async def test_expired_requests_go_with_the_next_wave(name, again):
    with vendor_of(name, EXPIRED) as vendor:
        assert_echoed(await a_initiate_chats(queue_of(vendor, 3), batch_api=True), 3)
    assert (vendor.sizes, vendor.stored) == ([3, again], [])


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_wave_is_split_at_the_limits_of_a_batch(name, monkeypatch):
    with vendor_of(name) as vendor:
        vendor.most_requests, vendor.most_bytes = 4, 6000
        for kind in ("OpenAI", "Anthropic", "Gemini"):
            set_limits(monkeypatch, **{f"{kind}.most_requests": 4, f"{kind}.most_bytes": 6000})
        queue = queue_of(vendor, 9)
        for row, size in ((5, 3500), (6, 3500), (8, 7000)):
            queue[row]["message"] += " " + "x" * size
        results = await a_initiate_chats(queue, batch_api=True, on_error="continue")
    assert "larger than a batch may be" in str(results.pop(8).error)
    assert_echoed(results, 8)
    assert sorted(vendor.sizes) == [2, 2, 4]


async def test_a_full_queue_gets_smaller_batches_in_turn():
    with vendor_of("openai") as vendor:
        vendor.queue_limit = 3
        assert_echoed(await a_initiate_chats(queue_of(vendor, 10), batch_api=True), 10)
        assert (len(vendor.seen), vendor.stored) == (10, [])
        vendor.queue_limit = 0
        with pytest.raises(ModelError, match="Enqueued token limit"):
            await a_initiate_chats(queue_of(vendor, 4), batch_api=True)


@pytest.mark.parametrize("name", FAMILIES)
async def test_lost_answers_and_outages_submit_nothing_twice(name):
    seen = set()

    def fail_once(method, path):
        if (method, path) not in seen and (method != "POST" or is_creation(method, path)):
            seen.add((method, path))
            return Raw("Bad gateway", 502)
        return None

    with vendor_of(name) as vendor:
        vendor.on_request = fail_once
        assert_echoed(await a_initiate_chats(queue_of(vendor, 3), batch_api=True), 3)
    assert (vendor.sizes, vendor.stored) == ([3], [])


@pytest.mark.parametrize(("name", "again"), [("openai", 2), ("anthropic", 2), ("google", 3)])
async def test_cancelling_stops_the_batch_and_keeps_what_it_had_done(name, again):
    with vendor_of(name) as vendor:
        vendor.is_held = True
        task = asyncio.create_task(a_initiate_chats(queue_of(vendor, 3), batch_api=True, store="runs.db", run_id="r"))
        await eventually(lambda: any(batch.polls for batch in vendor.batches.values()))
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        assert vendor.stored == []
        vendor.is_held = False
        assert_echoed(await a_initiate_chats(queue_of(vendor, 3), store="runs.db", run_id="r"), 3)
    assert vendor.sizes == [3, again]
    assert ledger() == {"paid": (3, 3 * HALF)}


async def test_identical_requests_that_share_a_cache_do_not_hold_up_the_wave():
    with vendor_of("openai") as vendor:
        cache = InMemoryCache()
        queue = [chat | {"message": "row 0", "cache": cache} for chat in queue_of(vendor, 3)]
        results = await asyncio.wait_for(a_initiate_chats(queue, batch_api=True), 20)
    assert [result.summary for result in results.values()] == ["re row 0"] * 3


async def test_a_provider_with_no_batch_api_is_refused_before_any_call():
    with vendor_of("openai") as vendor:
        queue = queue_of(vendor, 1) + queue_of(vendor, 2, api_type="groq")[1:]
        with pytest.raises(ConfigError, match=r"\(groq\) has none"):
            await a_initiate_chats(queue, batch_api=True)
    assert not vendor.files


PROGRAM = """
import json, os
from agentflow import ConversableAgent
from tests.support.limits import set_limits

set_limits(None, FIRST_POLL_SECONDS=0.005, FILE_POLL_SECONDS=0.005, QUIET_SECONDS=0.06)
bot = ConversableAgent("bot", llm_config=json.loads(os.environ["CONFIG"]), human_input_mode="NEVER")
user = ConversableAgent("user", human_input_mode="NEVER")
chat = {"sender": user, "recipient": bot, "max_turns": 1, "prerequisites": []}
queue = [chat | {"chat_id": row, "message": f"row {row}"} for row in range(3)]
"""
MOMENTS = {
    "upload": lambda method, path: (method, path) == ("POST", "/v1/files"),
    "submission": is_creation,
    "poll": lambda method, path: method == "GET",
    "deletion": lambda method, path: method == "DELETE",
}


def kill_at(vendor, moment, tmp_path, monkeypatch, *flags):
    """The provider has done its part of that request, and the process never hears of it."""

    def kill(method, path):
        if moment(method, path):
            process.kill()
            return "drop"
        return None

    (tmp_path / "job.py").write_text(PROGRAM)
    monkeypatch.setenv("CONFIG", json.dumps(vendor.config()))
    vendor.on_request = kill
    command = ["run", tmp_path / "job.py:queue", "--batch-api", "--store", "runs.db", "--run-id", "r", "-q", *flags]
    with Python("-m", "agentflow", *command) as process:
        assert process.wait(60) == -9
    vendor.on_request = lambda method, path: None


@pytest.mark.parametrize(
    ("name", "moment"), [*(("openai", m) for m in MOMENTS), ("anthropic", "submission"), ("google", "submission")]
)
def test_a_killed_run_is_collected_and_not_paid_for_again(name, moment, tmp_path, monkeypatch):
    with vendor_of(name) as vendor:
        kill_at(vendor, MOMENTS[moment], tmp_path, monkeypatch, "--budget-calls", "3")
        done = run_python("-m", "agentflow", "resume", "r", "--store", "runs.db", "-q")
    assert done.returncode == 0, done.stderr
    assert re.findall(r"re row \d", done.stdout) == ["re row 0", "re row 1", "re row 2"]
    assert (vendor.sizes, vendor.stored) == ([3], [])
    assert ledger() == {"paid": (3, 3 * HALF)}
    assert not any(vendor.key.encode() in path.read_bytes() for path in tmp_path.glob("runs.db*"))


async def test_another_batch_of_the_same_size_is_not_taken_for_ours(tmp_path, monkeypatch):
    with vendor_of("anthropic") as vendor:
        kill_at(vendor, is_creation, tmp_path, monkeypatch)
        [theirs] = vendor.batches.values()
        theirs.requests = {f"theirs-{number}": body for number, body in enumerate(theirs.requests.values())}
        assert_echoed(await a_initiate_chats(queue_of(vendor, 3), store="runs.db", run_id="r"), 3)
    assert (vendor.sizes, vendor.stored) == ([3, 3], [theirs.id])


async def test_a_resume_that_cannot_reach_the_batch_loses_nothing(tmp_path, monkeypatch):
    options = {"store": "runs.db", "run_id": "r"}
    with vendor_of("openai") as vendor:
        kill_at(vendor, MOMENTS["poll"], tmp_path, monkeypatch)
        with pytest.raises(ConfigError, match="resume it with batch_api=True"):
            await a_initiate_chats(queue_of(vendor, 3), batch_api=False, **options)
        with pytest.raises(ConfigError, match="not collected yet") as caught:
            await a_initiate_chats(queue_of(vendor, 3, api_key="sk-another-key"), **options)
        assert "sk-another-key" not in str(caught.value)
        assert_echoed(await a_initiate_chats(queue_of(vendor, 3), **options), 3)
    assert vendor.sizes == [3]
    assert ledger() == {"paid": (3, 3 * HALF)}
    async with Store("runs.db") as store:
        assert (await store.load("r")).status == "done"


async def test_a_wave_waits_for_a_flows_steps():
    with vendor_of("openai") as vendor:
        _, bot = agents(vendor)

        async def row(number):
            async def fetch():
                await asyncio.sleep(number * 4 * QUICK_POLLS["QUIET_SECONDS"])
                return f"row {number}"

            return (await bot.a_ask(await agentflow.step(f"fetch {number}", fetch))).summary

        async def asked_in_a_step():
            return (await bot.a_ask("row 2")).summary

        @agentflow.flow
        async def rows():
            return await asyncio.gather(row(0), row(1), agentflow.step("ask", asked_in_a_step))

        assert await asyncio.wait_for(rows.a_run(batch_api=True), 20) == ["re row 0", "re row 1", "re row 2"]
    assert vendor.sizes == [3]


async def test_a_step_with_an_event_loop_of_its_own_joins_the_run():
    with vendor_of("openai") as vendor:
        _, bot = agents(vendor)

        @agentflow.flow
        async def work():
            return await agentflow.step("ask", lambda: asyncio.run(bot.a_ask("row 4")).summary)

        assert await work.a_run(batch_api=True) == "re row 4"
    assert vendor.sizes == [1]


async def test_a_resume_does_not_pay_again_for_a_try_that_was_cut_off():
    options = {"batch_api": True, "store": "runs.db", "run_id": "r", "budget": Budget(usd=1000)}

    def cut_off(seen):
        vendor.is_held = True
        return Said("re", finish="length")

    with vendor_of("openai", cut_off) as vendor:
        task = asyncio.create_task(a_initiate_chats(queue_of(vendor, 1), **options))
        await eventually(lambda: len(vendor.sizes) == 2)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        results = await a_initiate_chats(queue_of(vendor, 1), **options)
    assert_echoed(results, 1)
    assert vendor.sizes == [1, 1]
    assert ledger() == {"paid": (2, 2 * HALF)}
    assert results[0].cost["usage_including_cached_inference"]["total_cost"] == pytest.approx(2 * HALF)


async def test_a_resume_takes_back_what_was_written_off(where):  # noqa: F811
    options = {"batch_api": True, "store": where, "run_id": "r", "scope": "s"}
    options["budget"] = Budget(calls=3, scope_usd_per_day=3)
    with vendor_of("openai") as vendor:
        vendor.on_request = lambda method, path: Raw({"error": {"message": "No."}}, 403) if method == "GET" else None
        with pytest.raises(ConfigError, match="not collected yet"):
            await a_initiate_chats(queue_of(vendor, 3, max_tokens=20), **options)
        vendor.on_request = lambda method, path: None
        assert_echoed(await a_initiate_chats(queue_of(vendor, 3, max_tokens=20), **options), 3)
        # This fits in the day's cap only if the worst cases of the first three no longer count.
        options |= {"run_id": "next", "budget": Budget(scope_usd_per_day=0.6)}
        assert_echoed(await a_initiate_chats(queue_of(vendor, 1, max_tokens=20), **options), 1)
    assert vendor.sizes == [3, 1]


def test_the_batch_command_takes_a_wave_for_each_step_and_survives_a_kill(tmp_path, monkeypatch):
    flow = """
import agentflow

@agentflow.flow
async def twice(text: str) -> str:
    return (await bot.a_ask((await bot.a_ask(text)).summary)).summary
"""
    (tmp_path / "job.py").write_text(PROGRAM + flow)
    (tmp_path / "rows.csv").write_text("text\n" + "".join(f"row {row}\n" for row in range(6)))
    command = ["-m", "agentflow", "batch", tmp_path / "job.py:twice", tmp_path / "rows.csv", "--store", "runs.db"]
    command += ["--output", tmp_path / "out.csv", "--batch-api", "--max-concurrency", "2"]

    def kill(method, path):
        if len(vendor.sizes) == 2:
            process.kill()
            return "drop"
        return None

    with vendor_of("anthropic") as vendor:
        monkeypatch.setenv("CONFIG", json.dumps(vendor.config()))
        vendor.on_request = kill
        with Python(*command) as process:
            assert process.wait(60) == -9
        vendor.on_request = lambda method, path: None
        done = run_python(*command)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"re row \d", (tmp_path / "out.csv").read_text()) == [f"re row {row}" for row in range(6)]
    assert (vendor.sizes, vendor.stored) == ([6, 6], [])
    assert ledger() == {"paid": (12, 12 * HALF)}


async def test_middleware_may_ask_twice_at_once():
    async def best_of_two(call, proceed):
        return (await asyncio.gather(proceed(call), proceed(call)))[0]

    with vendor_of("openai") as vendor:
        options = {"batch_api": True, "store": "runs.db", "middleware": [best_of_two]}
        assert_echoed(await a_initiate_chats(queue_of(vendor, 1), **options), 1)
    assert vendor.sizes == [2]
    assert ledger() == {"paid": (2, 2 * HALF)}
