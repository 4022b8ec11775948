import json
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, create_model

from agentflow import ModelRefusal, Usage
from tests.models.calling import ADD, HI, Watcher, ask, ask_twice, error, new_model, reserved
from tests.models.vendors import ALL, NATIVE_APIS, Broken, Raw, Said, Vendor

pytestmark = pytest.mark.anyio
streamed = pytest.mark.parametrize("stream", [False, True])
TWO_CALLS = Said("Adding.", [("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 0})])
PIXEL = "iVBORw0KGgo="


class Point(BaseModel):
    x: Annotated[int, Field(ge=0)]
    label: str = "origin"


class Tree(BaseModel):
    children: list["Tree"]


@streamed
@pytest.mark.parametrize("name", ALL)
async def test_text_and_usage(name, stream):
    watcher, text = Watcher(), "naïve \u2028 line\n🙂"
    with Vendor(name, text) as vendor:
        reply = await ask(vendor.config(stream=stream), on_event=watcher)
    assert reply.message == {"role": "assistant", "content": text}
    assert reply.usage == Usage(vendor.model, 100, 10, 0.12, cache_read_tokens=30, reasoning_tokens=4)
    assert (reply.finish_reason, reply.response_id, len(watcher.costs), watcher.delays) == ("stop", "reply-1", 1, [])
    assert ("".join(watcher.tokens), len(watcher.tokens) > 1) == ((text, True) if stream else ("", False))


@streamed
@pytest.mark.parametrize("name", ALL)
async def test_a_tool_loop_returns_reasoning_to_its_maker(name, stream):
    def as_if_stored(call):
        made.update(vendor.signatures)
        call.messages = json.loads(json.dumps(call.messages))

    made = set()
    with Vendor(name, TWO_CALLS) as vendor:
        reply, _ = await ask_twice(vendor.config(stream=stream), tools=[ADD], before_next=as_if_stored)
    calls = [call["function"] for call in reply.message["tool_calls"]]
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == TWO_CALLS.calls
    assert (reply.message["content"], reply.finish_reason) == ("Adding.", "tool_calls")
    assert (vendor.seen[1].results, vendor.seen[1].tools) == (["3", "3"], ["add"])
    assert all(signature in vendor.seen[1].text for signature in made)


@pytest.mark.filterwarnings("ignore:.*is sent no `thinking`")
@pytest.mark.parametrize("first", ["responses", "anthropic", "google", "deepseek"])
@pytest.mark.parametrize("second", [*NATIVE_APIS, "google_openai", "mistral", "deepseek"])
async def test_failover_in_a_tool_loop_leaves_the_reasoning_behind(first, second):
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 5000}} if second == "anthropic" else {}
    with Vendor(first, TWO_CALLS, error(401)) as one, Vendor(second, "done") as other:
        other.model += "-b"
        configs = [one.config(), other.config(**thinking)]
        _, reply = await ask_twice(configs, tools=[ADD])
    assert (reply.message["content"], reply.config_index, other.seen[0].results) == ("done", 1, ["3", "3"])
    assert one.signatures and not any(signature in other.seen[0].text for signature in one.signatures)


async def test_anthropic_thinks_through_its_own_tool_loop():
    with Vendor("anthropic", TWO_CALLS) as vendor:
        config = vendor.config(thinking={"type": "enabled", "budget_tokens": 5000})
        await ask_twice(config, tools=[ADD])
    assert [(seen.body["max_tokens"], "thinking" in seen.body) for seen in vendor.seen] == [(64_000, True)] * 2


@streamed
@pytest.mark.parametrize("name", NATIVE_APIS)
async def test_truncation_and_refusal(name, stream):
    watcher = Watcher()
    with Vendor(name, Said("half", finish="length"), Said("I will not.", finish="refusal")) as vendor:
        config = vendor.config(stream=stream, max_tokens=20)
        assert (await ask(config)).finish_reason == "length"
        with pytest.raises(ModelRefusal, match="req-77"):
            await ask([config, config], on_event=watcher)
    assert (len(watcher.costs), watcher.delays, len(vendor.seen)) == (1, [], 2)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("way", ["type", "class", "dict"])
async def test_structured_output(name, way):
    schema = Point.model_json_schema()
    wire = {"type": "json_schema", "json_schema": {"name": "point", "schema": schema}}
    asked = {"type": {"output_type": Point}, "class": {"response_format": Point}, "dict": {"response_format": wire}}
    with Vendor(name, '{"x": 1}') as vendor:
        await ask(vendor.config(), **asked[way])
    [seen] = vendor.seen
    described = ("responses", "anthropic", "deepseek", "cohere", "ollama", "vllm", "llama.cpp")
    assert ("label" in seen.text) == (name in described)
    assert name == "deepseek" or list(seen.schema["properties"]) == ["x", "label"]


async def test_a_schema_that_cannot_be_enforced_goes_in_the_prompt():
    leaf = '{"children": []}'
    with Vendor("anthropic", leaf) as anthropic, Vendor("groq", leaf) as groq, Vendor("openai", leaf, "{}") as openai:
        await ask(anthropic.config(), output_type=Tree)
        await ask(groq.config(), output_type=Tree, tools=[ADD])
        await ask(openai.config(), output_type=Tree)
        await ask(openai.config(), output_type=dict[str, int])
    assert all(seen.schema is None and "children" in seen.text for seen in anthropic.seen + groq.seen)
    assert [seen.body["response_format"]["json_schema"]["strict"] for seen in openai.seen] == [True, False]
    assert openai.seen[0].schema["type"] == "object"


@pytest.mark.parametrize("name", NATIVE_APIS)
async def test_images(name):
    urls = [f"data:image/png;base64,{PIXEL}", "https://pictures.invalid/cat.png"]
    content = [{"type": "text", "text": "What?"}, *({"type": "image_url", "image_url": {"url": url}} for url in urls)]
    messages = [{"role": "user", "content": content}]
    with Vendor(name) as vendor:
        await ask(vendor.config(), messages)
    assert all(part in vendor.seen[0].text for part in (PIXEL, "image/png", urls[1], "What?"))
    assert await reserved(vendor.config(max_tokens=1), messages) > 1446


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("openai", {"max_tokens": 50, "stop": "END", "tool_choice": {"type": "function", "function": {"name": "add"}}}),
        ("groq", {"max_completion_tokens": 50}),
        ("anthropic", {"max_tokens": 50, "stop_sequences": ["END"], "tool_choice": {"type": "tool", "name": "add"}}),
        (
            "google",
            {
                "generationConfig": {"temperature": 0.5, "stopSequences": ["END"], "maxOutputTokens": 50},
                "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["add"]}},
            },
        ),
    ],
)
async def test_parameters_get_each_apis_names(name, expected):
    choice = {"type": "function", "function": {"name": "add"}}
    with Vendor(name) as vendor:
        await ask(vendor.config(max_tokens=50, stop="END", temperature=0.5, tool_choice=choice), tools=[ADD])
    assert {key: vendor.seen[0].body[key] for key in expected} == expected


@pytest.mark.parametrize("name", ALL)
async def test_the_old_functions_key_works_everywhere(name):
    call = {"role": "assistant", "content": None, "function_call": {"name": "add", "arguments": "{}"}}
    with Vendor(name) as vendor:
        history = [*HI, call, {"role": "function", "name": "add", "content": "3"}]
        await ask(vendor.config(), history, functions=[ADD["function"]])
    [seen] = vendor.seen
    if name in ("openai", "azure"):
        assert (seen.body["functions"], seen.body["messages"]) == ([ADD["function"]], history)
    else:
        assert (seen.tools, seen.results) == (["add"], ["3"])


async def test_a_reasoning_model_warns_once_of_a_dropped_parameter():
    with Vendor("openai", model=new_model("o3")) as vendor:
        with pytest.warns(UserWarning, match="`temperature`"):
            await ask(vendor.config(temperature=0, max_tokens=9))
        await ask(vendor.config(temperature=0, max_tokens=9))
    assert vendor.seen[1].body == {"model": vendor.model, "messages": HI, "stream": False, "max_completion_tokens": 9}


@pytest.mark.parametrize(
    ("model", "options", "api"),
    [
        ("gpt-6-astra", {"tools": [ADD]}, "responses"),
        ("gpt-6-astra", {}, "openai"),
        ("gpt-5.6", {"tools": [ADD], "reasoning_effort": "none"}, "openai"),
        ("gpt-5.4", {"tools": [ADD]}, "openai"),
        ("gpt-5.4", {"tools": [ADD], "reasoning_effort": "high"}, "responses"),
        ("o3-pro", {}, "responses"),
        ("gpt-6-astra", {"tools": [ADD], "quirks": {"tools_api": "same"}}, "openai"),
    ],
)
async def test_responses_is_chosen_where_a_model_needs_it(model, options, api):
    with Vendor(api, model=model) as vendor:
        assert (await ask(vendor.config(api_type="openai"), **options)).message["content"] == "fine"


async def test_hide_tools():
    with Vendor("ollama", TWO_CALLS) as vendor:
        config = vendor.config(hide_tools="if_any_run")
        await ask_twice(config, tools=[ADD])
    assert [seen.tools for seen in vendor.seen] == [["add"], []]


@pytest.mark.parametrize("name", ["openai", "anthropic"])
async def test_cost_follows_the_price_list_for_cached_and_written_tokens(name):
    from genai_prices import Usage as Counted
    from genai_prices import calc_price

    written = 20 if name == "anthropic" else 0

    def answer(seen):
        raw = vendor.raw(seen, "fine")
        if written:
            raw.body["usage"] |= {"input_tokens": 50, "cache_creation_input_tokens": written}
        return raw

    with Vendor(name, answer) as vendor:
        reply = await ask(vendor.config(price=None))
    counted = Counted(input_tokens=100, output_tokens=10, cache_read_tokens=30, cache_write_tokens=written)
    assert reply.usage.cost == pytest.approx(float(calc_price(counted, vendor.model).total_price))


async def test_a_deployment_is_priced_by_the_model_that_answers_and_an_unknown_one_warns_once():
    with Vendor("azure", model="gpt-4o") as known, Vendor("azure", model=new_model("unknown")) as unknown:
        assert (await ask(known.config(model="prod", price=None))).usage.cost > 0
        with pytest.warns(UserWarning, match="No price"):
            await ask(unknown.config(price=None))
        usage = (await ask(unknown.config(price=None))).usage
    assert (usage.cost, usage.prompt_tokens) == (0, 100)


async def test_a_gateways_own_cost_and_further_choices():
    choices = [{"message": {"content": text}} for text in ("one", "two")]
    body = {"choices": choices, "usage": {"prompt_tokens": 1, "completion_tokens": 2, "cost": 0.25}}
    with Vendor("openrouter", Raw(body)) as vendor:
        reply = await ask(vendor.config(price=None, n=2))
    assert (reply.usage.cost, reply.alternatives) == (0.25, [{"role": "assistant", "content": "two"}])


@pytest.mark.parametrize("name", NATIVE_APIS)
def test_the_stand_ins_refuse_what_the_sdks_do_not_declare(name):
    vendor = Vendor(name)
    path, good, bad = {
        "openai": ("/v1/chat/completions", {"stream": False}, {"messages": [HI[0] | {"context": 1}]}),
        "responses": ("/v1/responses", {}, {"input": [{"type": "message", "name": "x", **HI[0]}]}),
        "anthropic": ("/v1/messages", {"max_tokens": 1}, {"messages": [HI[0] | {"name": "x"}]}),
        "google": (f"/v1beta/models/{vendor.model}:generateContent", {}, {"contents": [{"parts": [{"txt": "x"}]}]}),
    }[name]
    headers = {"authorization": f"Bearer {vendor.key}", "x-api-key": vendor.key, "x-goog-api-key": vendor.key}
    with pytest.raises(Broken, match="SDK"):
        vendor.api.read(vendor, path, headers | {"anthropic-version": "2023-06-01"}, bad | good | {"model": "m"})


@pytest.mark.parametrize(("fields", "is_enforced"), [(16, True), (17, False)])
async def test_a_schema_with_more_unions_than_anthropic_takes_goes_in_the_prompt(fields, is_enforced):
    form = create_model("Form", **{f"f{n}": (str | None, None) for n in range(fields)})
    with Vendor("anthropic", "{}") as vendor:
        await ask(vendor.config(), output_type=form)
    assert (vendor.seen[0].schema is not None, "f15" in vendor.seen[0].text) == (is_enforced, True)


async def test_the_price_is_that_of_the_model_that_answered():
    with Vendor("azure", model="gpt-4o-mini") as vendor:
        costs = [(await ask(vendor.config(model=name, price=None))).usage.cost for name in ("gpt-4", "gpt-4o-mini")]
    assert costs[0] == costs[1] > 0
