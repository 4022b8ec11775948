"""Nothing that a vendor's SDK lists is lost, and one `reasoning_effort` serves every provider."""

import json
from contextlib import suppress

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from google.genai.types import GenerateContentConfig
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from agentflow import ConfigError
from tests.models.calling import ADD, request_for

pytestmark = pytest.mark.anyio

LISTED = {
    ("openai", "gpt-4o"): CompletionCreateParamsBase.__annotations__,
    ("responses", "gpt-4o"): ResponseCreateParamsBase.__annotations__,
    ("anthropic", "claude-sonnet-4-5"): MessageCreateParamsBase.__annotations__,
    ("google_vertex", "gemini-2.5-pro"): GenerateContentConfig.model_fields,
}
DICTS = ("reasoning", "text", "thinking", "output_config", "thinking_config", "tool_config", "tool_choice")
TESTED_ELSEWHERE = {
    *("model", "messages", "input", "stream", "stream_options", "tools", "functions", "function_call"),
    *("response_format", "n", "temperature", "top_p", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("reasoning_effort", "should_return_http_response"),
}


async def sent(api_type, model, **config):
    address = {"base_url": "http://127.0.0.1:1", "api_key": "k"}
    return await request_for({"api_type": api_type, "model": model} | address | config)


@pytest.mark.parametrize(("api_type", "model"), LISTED)
async def test_each_parameter_in_the_sdk_is_sent_or_refused(api_type, model):
    names, arrived = LISTED[api_type, model].keys() - TESTED_ELSEWHERE, []
    for name in names:
        value = {"type": "marked"} if name in DICTS else "marked"
        with suppress(ConfigError):
            request = await sent(api_type, model, tools=[ADD], **{name: value})
            assert "marked" in f"{request.content}{request.headers.raw}", name
            arrived.append(name)
    assert len(arrived) > len(names) * 2 / 3


@pytest.mark.parametrize(
    ("api_type", "option"),
    [("responses", "background"), ("anthropic", "moderation"), ("google", "inference_geo"), ("ollama", "num_ctx")],
)
async def test_an_option_that_would_be_lost_is_an_error(api_type, option):
    with pytest.raises(ConfigError, match=f"agentflow .*`{option}`"):
        await sent(api_type, "m", **{option: True})


@pytest.mark.parametrize(
    ("api_type", "model", "name"),
    [("anthropic", "claude-a", "seed"), ("anthropic", "claude-b", "owner"), ("google", "gemini-a", "presence_penalty")],
)
async def test_tuning_that_the_api_lacks_and_a_stray_key_only_warn(api_type, model, name):
    with pytest.warns(UserWarning, match=f"`{name}`"):
        assert b"7.25" not in (await sent(api_type, model, **{name: 7.25})).content


def budget(tokens):
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


def gemini(**thinking):
    return {"generationConfig": {"thinkingConfig": thinking}}


@pytest.mark.parametrize(
    ("api_type", "model", "effort", "expected"),
    [
        ("openai", "o3", "max", {"reasoning_effort": "high"}),
        ("openai", "gpt-6.2-sol", "none", {"reasoning_effort": "low"}),
        ("responses", "gpt-5.2", "medium", {"reasoning": {"effort": "medium"}}),
        ("anthropic", "claude-sonnet-4-5", "medium", budget(8192) | {"output_config": None}),
        ("anthropic", "claude-haiku-4-5", "none", {"thinking": None, "output_config": None}),
        (
            "anthropic",
            "claude-opus-4-7",
            "minimal",
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
        ),
        ("anthropic", "claude-opus-5", "none", {"thinking": {"type": "disabled"}, "output_config": None}),
        ("anthropic", "claude-opus-5-6", "none", {"output_config": {"effort": "low"}}),
        ("google", "gemini-2.5-flash", "none", gemini(thinkingBudget=0)),
        ("google", "gemini-3-pro-preview", "medium", gemini(thinkingLevel="HIGH")),
        ("google_vertex", "gemini-3.5-flash", "none", gemini(thinkingLevel="MINIMAL")),
        (
            "bedrock",
            "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
            "low",
            {"additionalModelRequestFields": budget(2048)},
        ),
        ("bedrock", "global.anthropic.claude-opus-5", "max", {"outputConfig": {"effort": "max"}}),
        ("deepseek", "deepseek-v4-pro", "none", {"thinking": {"type": "disabled"}, "reasoning_effort": None}),
        ("mistral", "mistral-small-latest", "low", {"reasoning_effort": "high"}),
        ("groq", "qwen3", "default", {"reasoning_effort": "default"}),
    ],
)
async def test_one_effort_in_each_models_terms(api_type, model, effort, expected):
    body = json.loads((await sent(api_type, model, reasoning_effort=effort)).content)
    assert {key: body.get(key) for key in expected} == expected


async def test_a_budget_of_thinking_leaves_room_for_the_answer():
    request = await sent("anthropic", "claude-sonnet-4-5", reasoning_effort="high", max_tokens=4000)
    assert json.loads(request.content)["thinking"]["budget_tokens"] == 2000


@pytest.mark.parametrize(
    ("api_type", "model", "config"),
    [
        ("responses", "gpt-4o", {"stop": ["END"]}),
        ("anthropic", "claude-sonnet-4-5", {"n": 3}),
        ("ollama", "llama3", {"native_tool_calls": False, "tools": [ADD]}),
        ("ollama", "llama3", {"tool_choice": "required", "tools": [ADD]}),
    ],
)
async def test_losing_an_option_that_shapes_the_reply_is_an_error(api_type, model, config):
    with pytest.raises(ConfigError, match=f"`{next(iter(config))}"):
        await sent(api_type, model, **config)
