"""`chat_router` on each store. Another engine's tests import these."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import FastAPI

from agentflow import register_function
from agentflow.fastapi import chat_router
from tests.service.chat_server import asking, on_loopback, staff, tenant
from tests.support.lab import USAGE, eventually, tool_calls

pytestmark = pytest.mark.anyio


@pytest.fixture
def service(make_runtime):
    @asynccontextmanager
    async def service(bot):
        async with make_runtime({"support": asking(bot)}) as runtime:
            app = FastAPI()
            app.include_router(chat_router(runtime, "support", scope=tenant, approver=staff))
            async with on_loopback(app) as url, httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as web:
                yield web, runtime

    return service


def saying(text):
    return {"id": "t", "messages": [{"id": text, "role": "user", "parts": [{"type": "text", "text": text}]}]}


def frames_of(response):
    assert response.status_code == 200
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def text_in(frames):
    return "".join(frame["delta"] for frame in frames if frame["type"] in ("text-delta", "TEXT_MESSAGE_CONTENT"))


def said(request):
    return [message["content"] for message in request["messages"][1:]]


async def test_a_chats_words_come_while_its_model_still_writes(lab, service):
    is_seen = threading.Event()

    def chunk(finish_reason=None, **delta):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return f"data: {json.dumps({'choices': [choice], 'usage': USAGE})}\n\n".encode()

    async def body():
        yield chunk(content="First")
        await eventually(is_seen.is_set)
        yield chunk(content=" last.") + chunk("stop") + b"data: [DONE]\n\n"

    model = httpx.MockTransport(
        lambda _: httpx.Response(200, content=body(), headers={"content-type": "text/event-stream"})
    )
    pieces = []
    async with (
        service(lab.plain("bot", llm_config=lab.config("bot") | {"http_client": model})) as (web, _),
        web.stream("POST", "/ai-sdk", json=saying("hi")) as response,
    ):
        async for line in response.aiter_lines():
            if '"text-delta"' in line:
                pieces.append(json.loads(line[6:])["delta"])
                is_seen.set()
    assert pieces == ["First", " last."]


async def test_a_chat_shows_its_tools_and_not_their_inner_chats(lab, service):
    expert = lab.bot("expert", "Internal advice.")

    async def consult() -> str:
        """Ask the expert."""
        return str(len((await expert.a_ask("Well?")).summary))

    bot = lab.bot("bot", tool_calls(("consult", {})), "Yes.", functions=[consult])
    body = {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "hi"}]}
    async with service(bot) as (web, _):
        frames = frames_of(await web.post("/ag-ui", json=body))
    results = [frame["content"] for frame in frames if frame["type"] == "TOOL_CALL_RESULT"]
    assert (text_in(frames), results, frames[-1]["type"]) == ("Yes.", ["16"], "RUN_FINISHED")


async def test_a_chat_waits_for_staff_through_a_restart_and_is_erased(lab, service):
    bot, paid = lab.bot("bot", tool_calls(("refund", {})), "Done.", "Bye."), []
    register_function(
        lambda: paid.append(1) or "Paid.", caller=bot, executor=bot, name="refund", description="x", needs_approval=True
    )
    async with service(bot) as (web, runtime):
        asked = frames_of(await web.post("/ai-sdk", json=saying("Refund it.")))[-2]["approvalId"]
        await eventually(lambda: runtime.store.runs(status="waiting"))
    part = {"state": "approval-responded", "approval": {"id": asked, "approved": True}}
    answer = {"id": "t", "messages": [{"role": "assistant", "parts": [part]}]}
    async with service(bot) as (web, runtime):
        later = asyncio.create_task(web.post("/ai-sdk", json=saying("Thanks.")))
        await eventually(lambda: runtime.store.runs(status="running"))
        assert (await web.post("/ai-sdk", json=answer)).status_code == 403 and paid == []
        assert text_in(frames_of(await web.post("/ai-sdk", json=answer, headers={"X-Role": "staff"}))) == "Done."
        assert text_in(frames_of(await later)) == "Bye."
        assert text_in(frames_of(await web.post("/ai-sdk", json=saying("Thanks.")))) == "Bye."
        assert said(lab.requests["bot"][-1]) == ["Refund it.", None, "Paid.", "Done.", "Thanks."]
        assert (paid, lab.calls) == ([1], 3)
        assert await runtime.store.delete_scope("kim") == 2
        assert await runtime.store.session_messages("t", scope="kim") == []


async def test_chat_completions_take_their_history_and_tell_of_errors(lab, service):
    history = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    async with service(lab.bot("bot", "Hello.", 400)) as (web, _):
        answer, failure = [
            await web.post("/v1/chat/completions", json={"model": "support", "messages": history}) for _ in range(2)
        ]
    assert answer.json()["choices"][0]["message"]["content"] == "Hello." and said(lab.requests["bot"][0]) == [*"abc"]
    assert failure.status_code == 500 and failure.json()["error"]["message"].startswith("ModelError")
