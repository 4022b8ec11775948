import os

import pytest

from agentflow import Store
from tests.store.runs import Meter, at_work, copy, failed, finished, run, saying, sql, tables

pytestmark = pytest.mark.anyio


@pytest.fixture
async def source():
    store = Store("source.db")
    await run(store, Meter().chat(chat_id=1), saying(*map(str, range(1100)), chat_id=2), run_id="a", session="s")
    await failed(store, "b", scope="acme")
    return store


async def test_a_store_goes_there_and_back_whole(source, where):
    assert [await copy(source, where), await copy(where, "back.db")] == [2, 2]
    for table in tables("source.db"):
        assert set(sql("back.db", f"SELECT * FROM {table}")) == set(sql("source.db", f"SELECT * FROM {table}"))
    assert await Store(where).load("a") == await source.load("a")
    await finished(Store(where), "c")


async def test_what_would_mix_or_double_runs_is_refused(source, store, where):
    assert "itself" in await copy(source, "./source.db")
    assert "no store" in await copy("missing.db", "new.db")
    async with at_work(source, "live"):
        assert "'live' is running" in await copy(source, "new.db")
    assert not os.path.exists("new.db")
    await finished(store, "own")
    assert "not empty" in await copy(source, where)


async def test_a_copy_that_fails_midway_copies_nothing(source, store, where):
    sql("source.db", "DROP TABLE code_folders")
    assert "code_folders" in await copy(source, where)
    assert await store.runs() == []
