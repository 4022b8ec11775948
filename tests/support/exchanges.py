"""Model calls to a `WireServer`, whose model repeats what it is told."""

import asyncio
import threading
from contextlib import asynccontextmanager

import anyio
import httpx

from agentflow import ConversableAgent, OpenAIWrapper
from tests.support.lab import eventually


def config_for(url, client=None, connect=20.0, **more):
    config = {"model": "m", "base_url": url, "api_key": "sk-secret", "price": [0, 0], "max_retries": 0}
    return config | {"http_client": client, "timeout": httpx.Timeout(600, connect=connect)} | more


async def fetch(url, client=None, body="hello", **more):
    response = await OpenAIWrapper(**config_for(url, client, **more)).a_create(prompt=body)
    return response.choices[0].text


def fetch_sync(url, client=None):
    return OpenAIWrapper(**config_for(url, client)).create(prompt="hello").choices[0].text


def stream(url, client, on_token, **more):
    async def on_event(event):
        if event.type == "token":
            await on_token(event.text)

    bot = ConversableAgent("bot", llm_config=config_for(url, client, **more), human_input_mode="NEVER")
    return bot.a_ask("hello", on_event=on_event)


@asynccontextmanager
async def another_run():
    """An event loop keeps its connections for as long as any run is at work on it."""

    class Waiting:
        async def complete(self, request):
            began.set()
            await may_end.wait()
            return "done"

    began, may_end = asyncio.Event(), asyncio.Event()
    run = asyncio.create_task(ConversableAgent("bot", llm_config={"model_client": Waiting()}).a_ask("Wait."))
    await began.wait()
    try:
        yield
    finally:
        may_end.set()
        await run


async def check_cancelling(server, path, how, client=None, url=None):
    """Cancel a request that hangs at `path`: the server sees it close, and no task or thread stays."""
    tasks, threads, tokens = asyncio.all_tasks(), set(threading.enumerate()), asyncio.Queue()
    scope = anyio.CancelScope()

    async def request():
        with scope:
            await stream((url or server.url) + path, client, tokens.put)

    async with another_run():
        task = asyncio.create_task(request())
        await eventually(lambda: tokens.qsize() if path == "/half" else server.seen)
        assert server.open
        (scope if how == "anyio" else task).cancel()
        await asyncio.wait([task])
        assert scope.cancelled_caught if how == "anyio" else task.cancelled()
        await eventually(lambda: not server.open)
    await eventually(lambda: asyncio.all_tasks() <= tasks and set(threading.enumerate()) <= threads)
