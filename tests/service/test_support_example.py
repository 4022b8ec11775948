"""examples/support_service.py, as a customer and the staff would use it."""

import json
import runpy
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest

from tests.service.chat_server import on_loopback
from tests.support.lab import eventually, tool_calls

pytestmark = pytest.mark.anyio

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_service.py"


@asynccontextmanager
async def started():
    """Each start has new agents, so only the store can remember."""
    example = runpy.run_path(str(EXAMPLE))
    async with (
        on_loopback(example["app"]) as url,
        httpx.AsyncClient(base_url=url, headers={"X-Customer": "kim"}, trust_env=False, timeout=60) as web,
    ):
        yield web, example["PAID"]["kim"]


async def say(web, text):
    message = {"id": text, "role": "user", "parts": [{"type": "text", "text": text}]}
    response = await web.post("/ai-sdk", json={"id": "help", "messages": [message]})
    chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    return "".join(chunk.get("delta", "") for chunk in chunks), [chunk["type"] for chunk in chunks]


async def test_handoffs_approval_memory_and_erasure(lab, monkeypatch):
    small, large = (tool_calls(("refund", {"order": order})) for order in ("A17", "B52"))
    lab.config("gpt-4o-mini", tool_calls(("transfer_to_billing_1", {})), small, large)
    monkeypatch.setenv("OPENAI_BASE_URL", lab.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")

    async with started() as (web, paid):
        assert (await say(web, "I live in Elm Street. Refund A17."))[0] == "Refunded 20 euros." and paid == {"B52": 400}
        assert "tool-approval-request" in (await say(web, "And B52."))[1] and paid == {"B52": 400}

        async def waiting():
            return (await web.get("/runs", params={"status": "waiting"})).json()

        [run] = await eventually(waiting)

    async with started() as (web, paid):
        [question] = (await web.get(f"/runs/{run['run_id']}")).json()["questions"]
        answers, yes = f"/runs/{run['run_id']}/answers", {"question_id": question["id"], "answer": "yes"}
        assert (await web.post(answers, json=yes)).status_code == 403
        assert (await web.post(answers, json=yes, headers={"X-Role": "staff"})).status_code == 200
        assert (await say(web, "And B52."))[0] == "Refunded 400 euros." and "B52" not in paid

        await say(web, "Where do I live?")
        system, first, *_ = lab.requests["gpt-4o-mini"][-1]["messages"]
        assert "You refund" in system["content"] and "Elm Street" in first["content"]

        assert (await web.delete("/me")).status_code == 204
        assert b"Elm Street" not in b"".join(path.read_bytes() for path in Path().glob("support.db*"))
