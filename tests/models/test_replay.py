"""What goes back to a provider of its own earlier replies."""

import json

import pytest

from tests.models.calling import ADD, HI, Watcher, ask, ask_twice, error, new_model, with_results
from tests.models.vendors import Raw, Said, Vendor
from tests.models.vendors.common import as_events

pytestmark = pytest.mark.anyio
ONE_CALL = Said(calls=[("add", {"a": 1})])
PLAIN = {"choices": [{"message": {"content": "ok"}}], "usage": {"prompt_tokens": 1}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["google_openai", "openrouter"])
async def test_a_server_known_only_by_its_url_gets_its_signatures_back(name, stream):
    with Vendor(name, ONE_CALL) as vendor:
        config = vendor.config(api_type=None, stream=stream)
        made = []
        await ask_twice(config, tools=[ADD], before_next=lambda _: made.extend(vendor.signatures))
    [signature] = made
    assert signature in vendor.seen[1].text


async def test_two_providers_behind_one_host_do_not_share_reasoning():
    with Vendor("openrouter", ONE_CALL) as vendor:
        config = vendor.config()
        del config["api_type"]
        await ask_twice(
            config, tools=[ADD], api_type="openrouter", before_next=lambda call: call.options.update(api_type="openai")
        )
    assert not any(signature in vendor.seen[1].text for signature in vendor.signatures)


async def test_thinking_that_cannot_start_warns():
    with Vendor("anthropic", ONE_CALL, model=new_model("claude-sonnet-4-5")) as vendor:
        reply = await ask(vendor.config(), tools=[ADD])
        with pytest.warns(UserWarning, match="no `thinking`"):
            await ask(
                vendor.config(thinking={"type": "enabled", "budget_tokens": 2000}), with_results(HI, reply), tools=[ADD]
            )
    assert "thinking" not in vendor.seen[1].body


@pytest.mark.parametrize(
    ("edit", "expected"), [({}, ["A", "One, cited.", "B", "Two."]), ({"content": "New."}, ["A", "B", "New."])]
)
async def test_text_between_thoughts_goes_back_in_its_places(edit, expected):
    with Vendor("anthropic") as vendor:
        first, second = ({"type": "thinking", "thinking": text, "signature": vendor.sign()} for text in "AB")
        one, cited, two = ({"type": "text", "text": text} for text in ("One, ", "cited.", "Two."))
        vendor.script.append(Raw({"content": [first, one, cited, second, two], "usage": {"input_tokens": 1}}))
        await ask_twice(vendor.config(), before_next=lambda call: call.messages[1].update(edit))
    blocks = vendor.seen[1].body["messages"][1]["content"]
    assert [block.get("text") or block["thinking"] for block in blocks] == expected


async def test_each_message_of_a_response_keeps_its_phase():
    said = {"commentary": "Let me think.", "final_answer": "42"}
    items = [
        {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}
        for phase, text in said.items()
    ]
    with Vendor("responses", Raw({"output": items, "usage": {"input_tokens": 1}})) as vendor:
        reply, _ = await ask_twice(vendor.config())
    assert {item["phase"]: item["content"] for item in vendor.seen[1].body["input"][1:3]} == said
    events = []
    for item, text in zip(items, said.values(), strict=True):
        events += [
            {"type": "response.output_text.delta", "delta": text},
            {"type": "response.output_item.done", "item": item},
        ]
    events.append({"type": "response.completed", "response": {"output": items, "usage": {"input_tokens": 1}}})
    watcher = Watcher()
    with Vendor("responses", Raw(as_events(events), kind="text/event-stream")) as vendor:
        await ask(vendor.config(), on_event=watcher)
    assert "".join(watcher.tokens) == reply.message["content"] == "Let me think.\n\n42"


async def test_a_call_without_a_signature_gets_the_stand_in_once_the_server_asks():
    sent = []

    def gemini(path, headers, body):
        sent.append("skip_thought_signature_validator" in json.dumps(body))
        return Raw(PLAIN) if sent[-1] else error(400, "Function call is missing a thought_signature")

    with Vendor("openai", ONE_CALL) as vendor:
        history = with_results(HI, await ask(vendor.config(), tools=[ADD]))
        vendor.respond = gemini
        await ask(vendor.config(), history, tools=[ADD])
    assert sent == [False, True]


async def test_a_server_that_refuses_its_own_reasoning_is_asked_without():
    thought = {"choices": [{"message": {"role": "assistant", "content": "a", "reasoning_content": "hm"}}]}
    sent = []

    def refuse(path, headers, body):
        sent.append("reasoning_content" in json.dumps(body))
        return (
            error(400, "Extra inputs: reasoning_content")
            if sent[-1]
            else Raw(thought | {"usage": {"prompt_tokens": 1}})
        )

    with Vendor("openai") as vendor:
        vendor.respond = refuse
        await ask_twice(vendor.config())
    assert sent == [False, True, False]
