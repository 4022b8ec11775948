"""A chat router on a real uvicorn, and a model whose stream breaks."""

import asyncio
import base64
import json
import socket
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
import uvicorn
from fastapi import FastAPI, Header

from agentflow import File, Runtime, flow
from agentflow.fastapi import chat_router
from tests.support.lab import USAGE, eventually

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(20)).decode()


def asking(bot):
    @flow
    async def support(message: str | list[str | File]) -> str:
        return (await bot.a_ask(message)).summary

    return support


def tenant(x_tenant: Annotated[str, Header()] = "kim"):
    return x_tenant


def staff(x_role: Annotated[str, Header()] = ""):
    return x_role == "staff"


@asynccontextmanager
async def on_loopback(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


@asynccontextmanager
async def serving(support, budget=None, middleware=(), **options):
    """Gives the URL and the runtime."""
    runtime = Runtime({"support": support}, "runs.db", budget=budget, middleware=middleware, drain_timeout=0)
    app = FastAPI()
    app.include_router(chat_router(runtime, "support", **{"scope": tenant, "approver": staff} | options))
    async with on_loopback(app) as url:
        yield url, runtime


def breaking_model(*attempts):
    """A config whose every reply but the last breaks off after its text."""
    left = list(attempts)

    def chunk(finish_reason=None, **delta):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return f"data: {json.dumps({'model': 'm', 'choices': [choice], 'usage': USAGE})}\n\n".encode()

    async def body():
        for character in left.pop(0):
            yield chunk(content=character)
            await asyncio.sleep(0)
        if left:
            raise httpx.ReadError("broken")
        yield chunk("stop") + b"data: [DONE]\n\n"

    def answer(request):
        return httpx.Response(200, content=body(), headers={"content-type": "text/event-stream"})

    entry = {"model": "m", "base_url": "http://127.0.0.1:9/v1", "api_key": "unused-key", "price": [0, 0]}
    return {"config_list": [entry | {"http_client": httpx.MockTransport(answer)}]}
