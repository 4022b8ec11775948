"""What a call reserves and what it is billed: service tiers, counts with rates of their own, images and files."""

import base64
import json
import struct
import uuid
import zlib

import httpx
import pytest
from genai_prices import Usage, calc_price

from agentflow import Budget, BudgetExceeded, ConfigError, ConversableAgent, a_initiate_chats
from tests.models.calling import HI, request_for, reserved
from tests.support.lab import entry

pytestmark = pytest.mark.anyio

MODEL, CLAUDE = "gpt-5", "claude-opus-4-8"


def listed(model=MODEL, context=None, **counts):
    counts = {"input_tokens": 100, "output_tokens": 1000} | counts
    return pytest.approx(float(calc_price(Usage(**counts), model, price_context=context).total_price))


def completion(details=None, **more):
    said = {"role": "assistant", "content": "ok"}
    choice = {"index": 0, "message": said, "delta": said, "finish_reason": "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 1000, "prompt_tokens_details": details}
    return {"choices": [choice], "usage": usage, **more}


def message(**usage):
    usage = {"input_tokens": 100, "output_tokens": 1000} | usage
    return {"content": [{"type": "text", "text": "ok"}], "stop_reason": "end_turn", "usage": usage}


class Provider:
    def __init__(self, reply, **config):
        self.calls, self._reply = 0, reply
        client = httpx.AsyncClient(transport=httpx.MockTransport(self._answer))
        key = uuid.uuid4().hex  # The usual tier is remembered for each key.
        base = {"model": MODEL, "base_url": "http://127.0.0.1:1/v1", "api_key": key, "max_tokens": 1000}
        self._bot = ConversableAgent("bot", llm_config=base | config | {"http_client": client})

    def _answer(self, request):
        self.calls += 1
        if not json.loads(request.content).get("stream"):
            return httpx.Response(200, json=self._reply)
        events = f"data: {json.dumps(self._reply)}\n\ndata: [DONE]\n\n"
        return httpx.Response(200, text=events, headers={"content-type": "text/event-stream"})

    async def chats(self, count=1, content="hi", **options):
        user = ConversableAgent("user", human_input_mode="NEVER")
        queue = [entry(user, self._bot, {"content": content}, chat_id=n) for n in range(count)]
        return (await a_initiate_chats(queue, **options))[0]

    async def bill(self):
        return (await self.chats()).cost["usage_excluding_cached_inference"]["total_cost"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("asked", "served", "billed"),
    [("priority", None, "priority"), ("priority", "default", None), (None, "priority", "priority"), ("flex",) * 3],
)
async def test_the_bill_is_at_the_tier_that_served_the_call(asked, served, billed, stream):
    provider = Provider(completion(service_tier=served), service_tier=asked, stream=stream)
    assert await provider.bill() == listed(context=billed and {"service_tier": billed})
    assert billed is None or await provider.bill() != listed()


async def test_anthropics_fast_mode_and_hour_long_cache_have_their_own_rates():
    fast = Provider(message(speed="fast"), model=CLAUDE, api_type="anthropic", extra_body={"speed": "fast"})
    assert listed(CLAUDE) != await fast.bill() == listed(CLAUDE, {"speed": "fast"})
    written = message(cache_creation_input_tokens=500, cache_creation={"ephemeral_1h_input_tokens": 400})
    counts = {"input_tokens": 600, "cache_write_tokens": 500, "cache_write_1h_tokens": 400}
    assert await Provider(written, model=CLAUDE, api_type="anthropic").bill() == listed(CLAUDE, **counts)


async def test_sound_has_its_own_rate():
    provider = Provider(completion({"audio_tokens": 80}), model="gpt-audio")
    assert listed("gpt-audio") != await provider.bill() == listed("gpt-audio", input_audio_tokens=80)


@pytest.mark.parametrize(
    ("config", "served"),
    [
        ({"service_tier": "priority"}, "priority"),
        ({"extra_body": {"service_tier": "priority"}}, "priority"),
        ({"service_tier": "auto"}, "priority"),
        ({"service_tier": "flex"}, "default"),
        ({}, "priority"),
    ],
)
async def test_a_cap_holds_at_any_tier(config, served):
    provider = Provider(completion(service_tier=served), **config)
    each = await provider.bill()
    with pytest.raises(BudgetExceeded):
        await provider.chats(20, budget=Budget(usd=each * 4.5))
    assert provider.calls == 1 + 4


async def test_a_dearer_tier_that_the_list_lacks_has_no_price():
    provider = Provider(completion(), model="gpt-3.5-turbo", service_tier="priority")
    with pytest.raises(ConfigError, match="price"):
        await provider.chats(budget=Budget(usd=1))
    assert provider.calls == 0


def image(width, height, **more):
    png = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII5B", 13, b"IHDR", width, height, 8, 2, 0, 0, 0) + bytes(9000)
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}", **more},
    }


def pdf(body):
    data = base64.b64encode(b"%PDF-1.7 /Type /Pages " + body).decode()
    return {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{data}"}}


async def beyond_its_bytes(part, model, window):
    """The tokens that a call reserves for a part, besides one for each byte of the request."""

    async def spare(messages):
        return await reserved(config, messages) - len((await request_for(config, messages)).content)

    config = {"model": model, "base_url": "http://127.0.0.1:1", "price": [0, 0], "max_tokens": 16}
    config["context_window"] = window
    return await spare([{"role": "user", "content": [part]}]) - await spare(HI)


LINKED = {"type": "image_url", "image_url": {"url": "https://pictures.invalid/cat.png?size=1.pdf"}}
PACKED = b"<</Type/ObjStm/Filter/FlateDecode>>stream\n" + zlib.compress(b"<</Type/Page>>" * 3) + b"\nendstream"


@pytest.mark.parametrize(
    ("model", "part", "billed", "most"),
    [
        ("gpt-4o", image(1024, 1024), 765, 765),
        ("gpt-4o", image(4096, 8192, detail="low"), 85, 85),
        ("gpt-4o", LINKED, 1445, 1445),
        ("gpt-4o-mini", LINKED, 48_169, 48_169),
        ("gpt-4.1-mini", image(1024, 1024), 1659, 2600),
        (CLAUDE, image(1000, 1000), 1334, 1400),
        (CLAUDE, LINKED, 4784, 4800),
        ("gemini-3-pro", image(64, 64), 1120, 2500),
        ("my-own", image(64, 64), 2880, 4200),
        (CLAUDE, pdf(b"/Type /Page " * 2), 6300, 20_000),
        (CLAUDE, pdf(PACKED), 20_000, 30_000),
        (CLAUDE, pdf(b"/Type /Page " * 90), 300_000, 300_000),
        (CLAUDE, {"type": "file", "file": {"file_id": "file-1"}}, 300_000, 300_000),
    ],
)
async def test_a_part_reserves_what_it_can_cost(model, part, billed, most):
    data = json.dumps(part).partition("base64,")[2].partition('"')[0]
    assert billed <= len(data) + await beyond_its_bytes(part, model, 300_000) <= most


async def test_a_small_budget_has_room_for_an_image():
    content = [{"type": "text", "text": "What?"}, image(1024, 1024)]
    result = await Provider(completion(), model="gpt-4o").chats(content=content, budget=Budget(tokens=2500))
    assert result.summary == "ok"
