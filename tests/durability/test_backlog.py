import asyncio
import sqlite3
from contextlib import closing

import pytest

from agentflow import a_initiate_chats
from tests.support.lab import entry, eventually
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio


async def test_chats_without_a_model_wait_for_a_store_that_is_behind(lab, monkeypatch):
    set_limits(monkeypatch, MOST_CHATS_AHEAD=10)
    begun, user, peer = [], lab.plain("user"), lab.plain("peer")

    async def note(_):
        if not begun:
            other.execute("BEGIN IMMEDIATE")
        begun.append(True)
        return True

    queue = [entry(user, peer, chat_id=number, when=note) for number in range(50)]
    await a_initiate_chats([entry(user, peer)], store="runs.db")
    with closing(sqlite3.connect("runs.db", isolation_level=None)) as other:
        running = asyncio.create_task(a_initiate_chats(queue, store="runs.db"))
        await eventually(lambda: len(begun) >= 10)
        await asyncio.sleep(0.1)
        while_locked = len(begun)
        other.rollback()
    assert (while_locked, len(await running)) == (10, 50)
