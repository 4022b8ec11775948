"""Ctrl-C under `asyncio.run`, which cancels the main task in place of raising."""

import asyncio
import signal
import threading

import pytest

from agentflow import Store, initiate_chats
from tests.support.lab import entry


@pytest.fixture
def stock_handler():
    """`asyncio.run` takes over only from this one, and a shell's background job starts without it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.usefixtures("stock_handler")
def test_ctrl_c_ends_a_sync_call_inside_asyncio_run(lab, tmp_path):
    def interrupt(request):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return lab.hang(request)

    async def main():
        initiate_chats([entry(lab.plain("user"), lab.bot("bot", interrupt))], store=tmp_path / "runs.db", run_id="r")

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert asyncio.run(Store(tmp_path / "runs.db").load("r")).status == "cancelled"


def test_a_cancelled_task_may_chat_while_it_cleans_up(lab):
    said = []

    async def main():
        asyncio.current_task().cancel()
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            said.append(initiate_chats([entry(lab.plain("user"), lab.bot("bot", "bye"))])[0].summary)

    asyncio.run(main())
    assert said == ["bye"]
