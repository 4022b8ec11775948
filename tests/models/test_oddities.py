"""What particular providers send, or demand, beyond their API's plain form."""

import asyncio
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from agentflow import ContextOverflow, ModelRefusal
from tests.models.calling import ADD, HI, Watcher, ask, ask_twice, attempts, create, error
from tests.models.vendors import Raw, Said, Vendor
from tests.models.vendors.common import as_events, pieces

pytestmark = pytest.mark.anyio


def failed(error, *more, headers=None):
    event = {"type": "response.failed", "response": {"status": "failed", "error": error, "output": []}}
    return Raw(as_events([event, *more]), headers=headers or {}, kind="text/event-stream")


async def test_azure_reports_a_rate_limit_after_the_failed_response():
    reason = {"type": "error", "error": {"type": "too_many_requests", "message": "Slow down."}}
    watcher = Watcher()
    with Vendor("responses", failed(None, reason, headers={"Retry-After-Ms": "7"})) as vendor:
        await ask(vendor.config(), on_event=watcher, store="runs.db")
    assert (await attempts(), watcher.delays) == (["failed", "paid"], [0.007])


@pytest.mark.parametrize("code", ["bio_policy", "misalignment_policy_violation", "image_content_policy_violation"])
async def test_a_policy_block_inside_a_stream_is_a_refusal(code):
    with Vendor("responses", failed({"code": code, "message": "No."})) as vendor, pytest.raises(ModelRefusal):
        await ask([vendor.config(stream=True)] * 2)


async def test_a_request_above_the_whole_rate_limit_is_not_sent_again():
    text = "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 36278."
    with Vendor("openai", error(429, text)) as vendor, pytest.raises(ContextOverflow):
        await ask(vendor.config())


@pytest.mark.parametrize(("named", "kind"), [({"filename": "report.pdf"}, "application/pdf"), ({}, None)])
async def test_gemini_is_not_told_that_an_uploaded_file_is_an_image(named, kind):
    part = {"type": "file", "file": {"file_data": "https://example.invalid/v1beta/files/abc", **named}}
    with Vendor("google") as vendor:
        await ask(vendor.config(), [{"role": "user", "content": [part]}])
    assert vendor.seen[0].body["contents"][0]["parts"][0]["fileData"].get("mimeType") == kind


class Address(BaseModel):
    street: str


class Shipment(BaseModel):
    items: list[Address]
    at: tuple[float, str] | None


class Tree(BaseModel):
    children: list["Tree"]


async def offered(model, kind):
    with Vendor("groq", model=model) as vendor:
        function = {"name": "ship", "parameters": kind.model_json_schema()}
        await ask(vendor.config(), tools=[{"type": "function", "function": function}])
    return vendor.seen[0].body["tools"][0]["function"]["parameters"]


async def test_tool_schemas_take_the_shape_that_the_model_can_read():
    schema = await offered("openai/gpt-oss-120b", Shipment)
    assert schema["properties"]["items"]["items"] == Address.model_json_schema() and "$defs" not in schema
    assert schema["properties"]["at"]["anyOf"][0]["items"] == {"anyOf": [{"type": "number"}, {"type": "string"}]}
    assert "$defs" in await offered("gpt-4o", Shipment)
    assert await offered("openai/gpt-oss-120b", Tree) == Tree.model_json_schema()


@pytest.mark.parametrize("broken", ['{"text": "a "b" c"}', "[1]", '{"a": NaN}'])
async def test_broken_arguments_go_back_as_an_object(broken):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": broken}}
    with Vendor("vllm") as vendor:
        await ask(vendor.config(), [*HI, {"role": "assistant", "tool_calls": [call]}], tools=[ADD])
    sent = vendor.seen[0].body["messages"][1]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(sent) == {"unparsed_arguments": broken}


def calls_in(sent):
    events = [{"choices": [{"delta": {"tool_calls": [piece]}}]} for piece in sent]
    events += [{"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 1}}]
    server = httpx.MockTransport(lambda _: httpx.Response(200, content=as_events(events)))
    config = {"model": "m", "base_url": "http://127.0.0.1:1", "price": [0, 0], "http_client": server}
    calls = asyncio.run(create(config, stream=True)).choices[0].message.tool_calls
    assert len({call.id for call in calls}) == len(calls)
    return [(call.function.name, call.function.arguments) for call in calls]


ARGUMENTS = st.dictionaries(st.sampled_from("ab"), st.text('}{"x', max_size=3) | st.just({})).map(json.dumps)


@given(
    st.lists(st.tuples(st.sampled_from(["add", "sub"]), ARGUMENTS), min_size=1, max_size=3),
    st.sampled_from([{}, {"index": 0}, {"index": 0, "id": ""}]),
    st.sampled_from(["first", "alone", "always"]),
    st.integers(1, 40),
)
def test_streamed_calls_stay_apart_with_no_id_and_no_index_of_their_own(calls, keys, naming, size):
    sent = []
    for name, arguments in calls:
        functions = [{"arguments": piece} for piece in pieces(arguments, size)]
        if naming == "alone":
            functions.insert(0, {})
        for function in functions if naming == "always" and keys else functions[:1]:
            function["name"] = name
        sent += [keys | {"function": function} for function in functions]
    assert calls_in(sent) == calls


@pytest.mark.parametrize("first", ["{}", '{"a": 1}'])
def test_a_call_that_comes_again_under_its_id_is_one_call(first):
    sent = [{"index": 0, "id": "c", "function": {"name": "add", "arguments": text}} for text in (first, '{"a": 1}')]
    assert calls_in(sent) == [("add", '{"a": 1}')]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["groq", "cerebras", "together", "mistral", "vllm", "ollama"])
async def test_reasoning_goes_back_where_it_came(name, stream):
    with Vendor(name, Said(calls=[("add", {"a": 1})])) as vendor:
        config = vendor.config(stream=stream, tools=[ADD])
        thoughts = []
        reply, _ = await ask_twice(config, before_next=lambda _: thoughts.extend(vendor.signatures))
    [thought] = thoughts
    turn = vendor.seen[1].body["messages"][1]
    assert thought == (turn["content"][0]["thinking"][0]["text"] if name == "mistral" else turn["reasoning"])
    assert not reply.message["content"]


async def test_reasoning_that_a_server_refuses_is_left_out():
    refusal = error(400, "'messages.1' : for 'role:assistant' property 'reasoning' is unsupported")
    with Vendor("groq", Said(calls=[("add", {"a": 1})]), refusal) as vendor:
        config = vendor.config(tools=[ADD])
        await ask_twice(config)
    assert ["reasoning" in seen.text for seen in vendor.seen] == [False, True, False]
