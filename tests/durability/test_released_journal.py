"""A run that a release stored resumes in every later one, so the digests of its requests must never change.

Write the fixture of a new format with: python -m tests.durability.test_released_journal FILE
"""

import asyncio
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

import agentflow
from agentflow._store import schema
from tests.durability.crashes import build_queue, model
from tests.store.runs import copy
from tests.support.lab import Lab
from tests.support.postgres import postgres, postgres_url  # noqa: F401

FIXTURES = Path(__file__).parents[1] / "fixtures"


def attempt(lab, folder, store, answer):
    lab.config("released", answer)
    queue, _ = build_queue(lab.url, "released", folder)
    return agentflow.initiate_chats(queue, store=store, run_id="r", on_error="continue", human=lambda _: "yes")


@pytest.mark.parametrize("version", [1, 2])
def test_it_resumes_and_pays_only_for_what_was_left(lab, tmp_path, version):
    assert_it_resumes(lab, tmp_path, shutil.copy(FIXTURES / f"journal-v{version}.db", tmp_path))


def test_it_resumes_in_a_copy(lab, tmp_path, postgres_url):  # noqa: F811
    asyncio.run(copy(shutil.copy(FIXTURES / "journal-v1.db", tmp_path), postgres_url))
    assert_it_resumes(lab, tmp_path, postgres_url)


def test_it_resumes_in_a_postgres_store_of_the_first_format(lab, tmp_path, postgres_url, monkeypatch):  # noqa: F811
    async def create():
        async with agentflow.Store(postgres_url):
            pass

    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        asyncio.run(create())
    source = sqlite3.connect(shutil.copy(FIXTURES / "journal-v1.db", tmp_path))
    with closing(source), psycopg.connect(postgres_url, autocommit=True) as target:
        target.execute("DROP SEQUENCE agentflow.run_numbers; DROP TABLE agentflow.channel")  # Format 1 had neither.
        for (table,) in source.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name <> 'migrations'"):
            for row in source.execute(f"SELECT * FROM {table}"):
                target.execute(f"INSERT INTO agentflow.{table} VALUES ({','.join(['%s'] * len(row))})", row)
        target.execute("CREATE VIEW public.mine AS SELECT usd FROM agentflow.ledger WHERE kind = 'paid'")
        [(paid,)] = target.execute("SELECT count(*) FROM mine")
        assert_it_resumes(lab, tmp_path, postgres_url)
        assert target.execute("SELECT count(*) FROM mine").fetchall() == [(paid + 1,)]


def assert_it_resumes(lab, folder, store):
    results = attempt(lab, folder, store, model)
    assert [result.status for result in results] == ["done"] * 5
    assert (lab.calls, Path("done.log").exists()) == (1, False)


if __name__ == "__main__":
    with Lab() as lab, tempfile.TemporaryDirectory() as folder:
        # All but the last chat's summary, which alone has no system message.
        attempt(
            lab, folder, sys.argv[1], lambda request: model(request) if "You" in str(request["messages"][0]) else 400
        )
