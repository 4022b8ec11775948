"""`store-v1.db` was written by the first format's code, and is never made again: every later version must read it."""

import hashlib
import shutil
from pathlib import Path

import pytest

from agentflow import Budget, BudgetExceeded, Store, StoreError
from agentflow._store import control, copy_store, schema
from agentflow._values.records import Answer
from tests.store.runs import sql, tables
from tests.store.samples import ONE_DOLLAR, charge, effect, finished, question, running

pytestmark = pytest.mark.anyio

FIXTURE = Path(__file__).parents[1] / "fixtures" / "store-v1.db"
HISTORY = [
    {"content": "Who am I?", "role": "assistant"},
    {"content": "You are Ana, as you said a moment ago \U0001f600", "role": "user"},
]


@pytest.fixture
async def old_store(where):
    await copy_store(shutil.copy(FIXTURE, "v1.db"), where)
    async with Store(where) as store:
        yield store


async def test_a_store_of_the_first_format_reads_back(old_store):
    assert [(run.run_id, run.scope, run.status) for run in await old_store.runs()] == [
        ("crashed", None, "crashed"),
        ("waiting", None, "waiting"),
        ("second", "acme", "done"),
        ("first", "acme", "done"),
    ]
    run = await old_store.load("second", scope="acme")
    assert run.results["ask"].chat_history == [{"content": "I am Ana", "role": "assistant"}, *HISTORY]
    assert (run.results["ask"].summary, run.usd, run.spec.inputs) == ("Ana", 0.25, {"topic": "tides"})
    events = await control.events(old_store, "second", "acme")
    assert [event.type for event in events] == [
        *("run_started", "chat_started", "message", "retry", "cost", "tool_started", "tool_ended", "message"),
        *("chat_ended", "run_ended"),
    ]


async def test_a_store_of_the_first_format_resumes(old_store):
    await control.answer(old_store, "waiting", None, "q", "yes")
    async with running(old_store, "waiting") as log:
        assert await log.ask(question()) == Answer("yes")
    async with running(old_store, "crashed") as log:
        assert (await log.recorded(1)).effects == [effect("a", value="ordered"), effect("b", "started")]
        with pytest.raises(BudgetExceeded, match="2 is spent"):
            await log.reserve(charge("x"), Budget(usd=2.5), ONE_DOLLAR)
    async with running(old_store, "third", "acme", session="ana") as log:
        assert (await log.session())["user", "bot"][1:] == HISTORY


def test_released_migrations_never_change():
    released = [("first_format", "ed8237e73c55"), ("shared_texts", "f939a6671d27")]
    digests = [(name, hashlib.sha256(script.encode()).hexdigest()[:12]) for name, script in schema.MIGRATIONS]
    assert digests[: len(released)] == released


async def test_a_new_migration_is_applied_once_and_a_failing_one_not_at_all(where, monkeypatch):
    await finished(Store(where))
    released = schema.MIGRATIONS
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, ("notes", "CREATE TABLE notes (run {key}); nonsense")])
    with pytest.raises(StoreError):
        await Store(where).runs()
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, ("notes", "CREATE TABLE notes (run {key})")])
    assert [len(await Store(where).runs()) for _ in range(2)] == [1, 1]
    assert sql(where, "SELECT name FROM migrations ORDER BY version")[len(released) :] == [("notes",)]


async def test_a_store_is_not_migrated_under_an_older_version_that_is_at_work(where, monkeypatch):
    await finished(Store(where))
    sql(where, "INSERT INTO owners VALUES ('old', 'another host', 1, '', 1e12)")
    sql(where, "INSERT INTO claims VALUES ('claim', 1, '', 'old')")
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("notes", "CREATE TABLE notes (run {key})")])
    with pytest.raises(StoreError, match="older agentflow is at work"):
        await Store(where).runs()
    sql(where, "UPDATE owners SET expires_at = 0")
    assert len(await Store(where).runs()) == 1


async def test_every_table_of_users_data_is_listed_for_copying_and_erasing():
    await finished(Store("runs.db"))
    of_processes = {"owners", "claims", "claimed_chats", "migrations", "rate_limits"}
    assert set(tables("runs.db")) - of_processes == {*schema.RUN_TABLES, *schema.SCOPE_TABLES}
