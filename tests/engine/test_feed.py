import asyncio

import pytest

from agentflow import Agent, a_initiate_chats
from tests.store.runs import plain
from tests.support.lab import entry, eventually
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio


async def test_no_event_from_another_thread_is_left_unread():
    """Stored events come from the store's thread. Here each is the last until it has been heard."""

    async def one_by_one(recipient, messages, sender, config):
        await heard.get()
        for number in range(300):
            await recipient.a_send(str(number), sender, request_reply=False, silent=True)
            assert await asyncio.wait_for(heard.get(), 20) == str(number)
        return True, "all heard"

    async def on_event(event):
        if event.type == "message":
            heard.put_nowait(event.message["content"])

    heard, bot = asyncio.Queue(), plain("bot")
    bot.register_reply(Agent, one_by_one)
    results = await a_initiate_chats([entry(plain("user"), bot)], store="runs.db", on_event=on_event)
    assert results[0].summary == "all heard"


async def test_chats_wait_for_a_slow_callback_and_then_go_on(monkeypatch):
    class Talkative:
        async def complete(self, request):
            for number in range(100):
                said.append(number)
                yield f"{number} "

    async def on_event(event):
        await may_read.wait()
        if event.type == "token":
            heard[event.chat_id] += event.text

    set_limits(monkeypatch, BACKLOG=50)
    said, heard, may_read = [], ["", "", ""], asyncio.Event()
    bot = plain("bot", llm_config={"model_client": Talkative()})
    queue = [entry(plain("user"), bot, chat_id=number) for number in range(3)]
    queue[0]["timeout"] = 0.02  # It gives up while it waits.
    run = asyncio.create_task(a_initiate_chats(queue, on_event=on_event, on_error="continue"))
    await eventually(lambda: len(said) > 30)
    await asyncio.sleep(0.05)
    assert len(said) < 60
    may_read.set()
    results = await run
    assert [result.status for result in results.values()] == ["failed", "done", "done"]
    assert heard[1:] == ["".join(f"{number} " for number in range(100))] * 2
