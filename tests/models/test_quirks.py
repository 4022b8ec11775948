import json

import pytest
from pydantic import BaseModel

from tests.models.calling import ADD, HI, request_for

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.*so it is not sent")]


class Point(BaseModel):
    abscissa: int


async def body_for(api_type, model, messages=HI, **more):
    request = await request_for({"api_type": api_type, "model": model, "api_key": "key"} | more, messages)
    return json.loads(request.content)


@pytest.mark.parametrize(
    ("api_type", "model", "takes_temperature", "schema"),
    [
        ("openai", "gpt-4o-mini", True, "native"),
        ("openai", "gpt-4.1", True, "native"),
        ("openai", "gpt-4-turbo", True, "prompt"),
        ("openai", "gpt-oss-20b", True, "native"),
        ("openai", "gpt-5-chat-latest", True, "native"),
        ("openai", "gpt-5.2", True, "native"),
        ("openai", "gpt-5-mini", False, "native"),
        ("openai", "o4-mini", False, "native"),
        ("anthropic", "claude-3-5-sonnet-20241022", True, "prompt"),
        ("anthropic", "claude-opus-4-20250514", True, "prompt"),
        ("anthropic", "claude-haiku-4-5-20251001", True, "native"),
        ("anthropic", "claude-opus-4-7", False, "native"),
        ("anthropic", "claude-sonnet-5-5", False, "native"),
        ("google", "gemini-2.5-flash", True, "native"),
        ("google", "gemini-3.6-flash", False, "native"),
    ],
)
async def test_a_models_name_selects_its_row(api_type, model, takes_temperature, schema):
    body = await body_for(api_type, model, temperature=0.25, response_format=Point)
    prompt = str([body.pop(name, None) for name in ("messages", "system", "contents", "systemInstruction")])
    assert ("0.25" in str(body)) == takes_temperature
    assert ("abscissa" in str(body), "abscissa" in prompt) == (schema == "native", schema == "prompt")


@pytest.mark.parametrize(
    ("url", "row"),
    [
        ("https://api.mistral.ai/v1", "mistral"),
        ("https://generativelanguage.googleapis.com/v1beta/openai/", "google_openai"),
        ("http://127.0.0.1:11434/v1", "ollama"),
        ("http://127.0.0.1:8000/v1", "openai"),
    ],
)
async def test_a_base_url_selects_its_row(url, row):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "add", "arguments": "{}"}}]}
    history = [HI[0] | {"name": "ann"}, call, {"role": "tool", "tool_call_id": "a", "content": "3"}]
    options = {"messages": history, "tools": [ADD], "seed": 1, "response_format": Point, "stream": True}
    found = await body_for(None, "m", base_url=url, **options)
    assert found == await body_for(row, "m", **options)
    assert (found == await body_for("openai", "m", **options)) == (row == "openai")


async def test_a_config_replaces_fields_of_its_row():
    messages = [HI[0] | {"name": name} for name in ("ann", "bob")]
    quirks = {"refused": ["seed"], "names": "text"}
    body = await body_for("openai", "o3", messages, quirks=quirks, seed=1, temperature=0, max_tokens=9)
    assert body.keys() == {"model", "messages", "stream", "temperature", "max_completion_tokens"}
    assert "bob: hi" in str(body["messages"]) and "'name'" not in str(body["messages"])
