import asyncio
import os
import traceback
from contextlib import ExitStack

import pytest

from agentflow import ConfigError, Store, StoreError, a_initiate_chats
from tests.store.runs import Meter, finished, output_of, run, sql, texts
from tests.support.lab import contents, entry
from tests.support.limits import set_limits
from tests.support.postgres import PASSWORD
from tests.support.programs import free_port

pytestmark = pytest.mark.anyio


@pytest.fixture
def where(postgres_url):
    return postgres_url


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_a_run_goes_on_through_a_restart_of_the_server(store, postgres, mode):
    async def count(request):
        if not restarts:
            await store.runs()
            restarts.append(asyncio.create_task(asyncio.to_thread(postgres.restart, mode)))
        return "TERMINATE" if restarts[0].done() else await asyncio.sleep(0.01, str(len(meter.requests)))

    restarts, meter = [], Meter(then=count)
    [result] = (await run(store, meter.chat(max_turns=10_000))).values()
    await restarts[0]
    assert (await texts(store), (await store.load("r")).calls) == (contents(result), len(meter.requests))


async def test_a_write_that_is_larger_than_the_sockets_buffers_is_whole(store):
    long = os.urandom(2**22).hex()
    await run(store, Meter(long).chat())
    assert await texts(store) == ["hi", long]


async def test_a_long_outage_fails_the_run_which_then_resumes(store, postgres, monkeypatch):
    async def stop(request):
        postgres.stop()
        return "lost"

    set_limits(monkeypatch, OUTAGE_PATIENCE=0.2)
    chat = Meter(stop, "again").chat()
    with pytest.raises(StoreError, match=f"127.0.0.1:{postgres.port}"):
        await run(store, chat)
    postgres.start()
    await run(store, chat)
    assert await texts(store) == ["hi", "again"]


@pytest.fixture
def short_silence(monkeypatch):
    set_limits(monkeypatch, SILENCE_SECONDS=1.0)


async def test_a_frozen_server_stops_the_run_which_then_resumes(lab, where, postgres, short_silence, monkeypatch):
    set_limits(monkeypatch, OUTAGE_PATIENCE=0)

    def freeze(request):
        stack.enter_context(postgres.frozen())
        return "lost"

    queue = [entry(lab.plain("user"), lab.bot("bot", "one", freeze, "two"), max_turns=2)]
    with ExitStack() as stack, pytest.raises(StoreError, match=f"127.0.0.1:{postgres.port}.*(no sign of life|timeout)"):
        await a_initiate_chats(queue, store=f"{where}?connect_timeout=2", run_id="r")
    set_limits(monkeypatch, SILENCE_SECONDS=60)
    [result] = (await a_initiate_chats(queue, store=where, run_id="r")).values()
    assert (contents(result), lab.calls) == (["hi", "one", "", "two"], 3)


async def test_a_read_from_a_frozen_server_says_why_it_fails(store, postgres, short_silence, monkeypatch):
    await store.runs()
    set_limits(monkeypatch, OUTAGE_PATIENCE=0)
    with postgres.frozen(), pytest.raises(StoreError, match="no sign of life for 1 s"):
        await store.runs()
    assert await store.runs() == []


async def test_a_frozen_server_is_not_waited_for_like_one_that_restarts(store, postgres, short_silence, monkeypatch):
    async def freeze(request):
        stack.enter_context(postgres.frozen())
        return "lost"

    set_limits(monkeypatch, UNANSWERED_SECONDS=1, OUTAGE_PATIENCE=600, REST_SECONDS=600)
    with ExitStack() as stack:
        with pytest.raises(StoreError, match=r"does not answer.*no sign of life"):
            await run(store, Meter(freeze).chat())
        with pytest.raises(StoreError, match="does not answer"):
            await store.runs()


async def test_a_frozen_session_of_a_living_server_is_replaced(store, postgres, short_silence):
    await finished(store)
    await store.runs()
    with postgres.frozen(sessions_only=True):
        assert (await store.load("r")).status == "done"


@pytest.mark.parametrize("is_full", [False, True])
async def test_a_long_statement_is_waited_for_even_if_the_server_takes_no_more_connections(
    store, where, postgres, short_silence, is_full
):
    await finished(store)
    slow = "BEGIN PERFORM nextval('agentflow.tries'), pg_sleep(1.5); RETURN OLD; END"
    sql(where, f"CREATE SEQUENCE tries; CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ {slow} $$")
    sql(where, "CREATE TRIGGER slow BEFORE DELETE ON runs FOR EACH ROW EXECUTE FUNCTION slow()")
    await store.runs()
    database = where.rpartition("/")[2]
    sql(postgres.url(), f"ALTER DATABASE {database} ALLOW_CONNECTIONS {not is_full}")
    await store.delete("r")
    sql(postgres.url(), f"ALTER DATABASE {database} ALLOW_CONNECTIONS true")
    assert sql(where, "SELECT last_value, is_called FROM tries") == [(1, True)]


async def test_other_tables_are_left_alone_and_a_foreign_schema_is_refused(postgres, where):
    sql(where, "CREATE TABLE public.runs (mine INTEGER)")
    await finished(Store(where))
    assert (sql(where, "SELECT * FROM public.runs"), sql(where, "SELECT * FROM receipts")) == ([], [])
    other = postgres.new_database()
    sql(other, "CREATE SCHEMA agentflow; CREATE TABLE notes (x INTEGER)")
    with pytest.raises(StoreError, match="another program's"):
        await finished(Store(other))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:wrong-secret@127.0.0.1:{port}/postgres",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=wrong-secret",
        "postgresql://tester:{password}@127.0.0.1:{port}/missing",
        "postgresql://tester:{password}@127.0.0.1:{closed}/postgres",
        "postgresql://tester:{password}@127.0.0.1:{port}/postgres?nonsense=1",
        "postgresql://tester:wrong%zzsecret@127.0.0.1:{port}/postgres",
    ],
)
async def test_no_error_shows_the_password(postgres, where, url):
    store = Store(url.format(port=postgres.port, closed=free_port(), password=PASSWORD))
    with pytest.raises((StoreError, ConfigError), match=r"127\.0\.0\.1") as caught:
        await store.__aenter__()
    shown = "".join(traceback.format_exception(caught.value)) + repr(store)
    assert "secret" not in shown and PASSWORD not in shown


async def test_a_missing_extra_is_named(program):
    body = """
    sys.modules["psycopg"] = None
    try:
        await store.runs()
    except ConfigError as error:
        print(error)
    """
    assert "[postgres]" in await output_of(program(f"postgresql://127.0.0.1:{free_port()}/d", body))


async def test_a_role_with_few_rights_needs_only_its_own_schema(where):
    sql(where, f"CREATE ROLE humble LOGIN PASSWORD '{PASSWORD}'")
    store = Store(where.replace("tester:", "humble:"))
    with pytest.raises(StoreError, match="permission denied"):
        await finished(store)
    sql(where, "CREATE SCHEMA agentflow AUTHORIZATION humble")
    await finished(store)
    assert (await store.load("r")).status == "done"
