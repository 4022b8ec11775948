import json
from contextlib import suppress
from typing import Literal

import pytest
from pydantic import create_model

from agentflow import ContextOverflow, InvalidOutput
from tests.models.calling import ADD, Watcher, ask, reserved, with_results
from tests.support.local_model import local_model  # noqa: F401

# The first test's time includes downloading and converting the model.
pytestmark = [pytest.mark.anyio, pytest.mark.real_model, pytest.mark.timeout(900)]
QUESTION = [{"role": "user", "name": "ann", "content": "What is the capital of France?"}]


@pytest.fixture(params=["openai", "responses", "anthropic"])
def config(request, local_model):  # noqa: F811
    entry = {"api_type": request.param, "model": "local", "base_url": local_model, "price": [0, 0]}
    return entry | {"temperature": 0, "max_tokens": 16}


async def test_a_reply_is_the_same_streamed_and_not(config):
    watcher = Watcher()
    plain, streamed = await ask(config, QUESTION), await ask(config, QUESTION, on_event=watcher)
    assert "Paris" in plain.message["content"] and "Paris" in streamed.message["content"]
    assert "".join(watcher.tokens) == streamed.message["content"] and len(watcher.tokens) > 1
    assert plain.usage.prompt_tokens == streamed.usage.prompt_tokens > 0
    assert streamed.usage.prompt_tokens <= await reserved(config, QUESTION) - 16
    assert streamed.usage.completion_tokens > 0


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_loop(config, stream):
    messages = [{"role": "user", "content": "Use the add tool to add 1 and 2."}]
    config |= {"stream": stream, "max_tokens": 60}
    reply = await ask(config, messages, tools=[ADD], tool_choice="required", parallel_tool_calls=False)
    function = reply.message["tool_calls"][0]["function"]
    assert (function["name"], json.loads(function["arguments"])) == ("add", {"a": 1, "b": 2})
    after = await ask(config | {"max_tokens": 16}, with_results(messages, reply), tools=[ADD], tool_choice="none")
    assert after.usage.completion_tokens > 0


async def test_structured_output(config):
    watcher, place = Watcher(), create_model("Place", city=(Literal["Paris", "Rome"], ...))
    asked = ask(config | {"max_tokens": 30, "stream": False}, QUESTION, output_type=place, on_event=watcher)
    if config["api_type"] == "openai":
        assert json.loads((await asked).message["content"]) == {"city": "Paris"}
    else:  # there this server enforces no schema, so the model must be told of it
        with suppress(InvalidOutput):
            await asked
        assert watcher.costs[0].prompt_tokens > (await ask(config, QUESTION)).usage.prompt_tokens + 30


async def test_a_history_that_ends_in_two_replies(config):
    history = [*QUESTION, {"role": "assistant", "content": "Paris."}, {"role": "assistant", "content": "I am sure."}]
    assert (await ask(config, history)).usage.completion_tokens > 0


async def test_a_prompt_beyond_the_window(config):
    with pytest.raises(ContextOverflow):
        await ask(config, [{"role": "user", "content": "word " * 40_000}])
