"""A reply is whole, or it is an error: whatever limit, window or gateway stood in its way."""

import json
import time

import pytest

import agentflow
from agentflow import Budget, BudgetExceeded, ContextOverflow, ModelError, ModelRefusal, ModelUnavailable
from tests.models.calling import ask, attempts, create, error
from tests.models.vendors import NATIVE_APIS, Raw, Said, Vendor
from tests.models.vendors.common import as_events
from tests.support.lab import entry
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio


def limit_of(seen):
    body = seen.body | seen.body.get("generationConfig", {})
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
    return next((body[name] for name in names if name in body), None)


def completion(text, finish="stop", prompt=10, written=5):
    choice = {"message": {"content": text}, "finish_reason": finish}
    return Raw({"choices": [choice], "usage": {"prompt_tokens": prompt, "completion_tokens": written}})


def thinker(needs, default=10**6, most=10**6):
    def answer(seen):
        limit = limit_of(seen) or default
        if limit > most and limit_of(seen):
            return error(400, f"max_tokens is too large: {limit}. This model supports at most {most} completion tokens")
        return completion("42", written=needs) if limit >= needs else completion("", "length", written=limit)

    return answer


async def summary(config, **options):
    user = agentflow.ConversableAgent("user", llm_config=False, human_input_mode="NEVER")
    bot = agentflow.ConversableAgent("bot", llm_config=config, human_input_mode="NEVER")
    [result] = (await agentflow.a_initiate_chats([entry(user, bot)], **options)).values()
    return result.summary


@pytest.mark.parametrize(
    ("model", "most"), [("claude-sonnet-4-5", 64_000), ("claude-opus-4-1-20250805", 32_000), ("claude-opus-5", 128_000)]
)
async def test_anthropic_is_sent_the_models_maximum(model, most):
    with Vendor("anthropic", model=model) as vendor:
        await ask(vendor.config())
    assert limit_of(vendor.seen[0]) == most


async def test_a_maximum_that_the_server_states_is_remembered():
    refusal = error(
        400, "max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens for m-20250101"
    )
    with Vendor("anthropic", refusal, model="m") as vendor:
        for _ in range(2):
            await ask(vendor.config(max_retries=0))
    assert list(map(limit_of, vendor.seen)) == [32_000, 8192, 8192]


@pytest.mark.parametrize(
    ("status", "text", "room"),
    [
        (400, "input length and `max_tokens` exceed context limit: 190000 + 64000 > 200000", 10_000),
        (400, "maximum context length is 8192 tokens. You requested 64100 (100 in the messages, 64000 more)", 8092),
        (429, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 64100.", 29_900),
    ],
)
async def test_a_limit_that_does_not_fit_beside_the_prompt_is_lowered_for_that_call(status, text, room):
    with Vendor("anthropic", error(status, text)) as vendor:
        for _ in range(2):
            await ask(vendor.config(max_retries=0))
    assert list(map(limit_of, vendor.seen)) == [64_000, room, 64_000]


async def test_the_users_own_limit_is_never_lowered():
    with Vendor("openai", thinker(10, most=4096)) as vendor, pytest.raises(ModelError, match="too large"):
        await ask(vendor.config(max_tokens=9000))


@pytest.mark.parametrize("name", NATIVE_APIS)
async def test_a_large_budget_gives_a_known_model_room_at_the_first_try(name):
    with Vendor(name) as vendor:
        await summary(vendor.config(price=[0.002, 0.01]), budget=Budget(usd=1000))
    assert limit_of(vendor.seen[0]) >= 16_384


async def test_an_unknown_model_gets_more_room_and_later_calls_start_with_it():
    with Vendor("openai", model="m") as vendor:
        vendor.otherwise = thinker(6000, most=8000)
        config = vendor.config(price=[0.002, 0.01], max_retries=0)
        assert [await summary(config, budget=Budget(usd=1000)) for _ in range(2)] == ["42", "42"]
    assert list(map(limit_of, vendor.seen)) == [4096, 32_768, 8000, 8000]


async def test_a_servers_default_limit_is_raised():
    with Vendor("deepseek") as vendor:
        vendor.otherwise = thinker(6000, default=4096)
        assert await summary(vendor.config()) == "42"
    assert list(map(limit_of, vendor.seen)) == [None, 32_768]


async def test_a_reply_beyond_the_models_maximum_fails_and_the_next_entry_is_asked():
    with Vendor("openai", model="m") as small, Vendor("openai", "whole") as large:
        small.otherwise = thinker(9000, default=4096, most=4096)
        with pytest.raises(ModelError, match="cut off after 4,096 tokens"):
            await ask(small.config())
        assert (await ask([small.config(), large.config()])).message["content"] == "whole"


async def test_a_server_that_ignores_a_higher_limit_is_not_asked_again():
    with Vendor("openai", model="m") as vendor, pytest.raises(ModelError, match="cut off after 512 tokens"):
        vendor.otherwise = completion("half", "length", written=512)
        await ask(vendor.config())
    assert len(vendor.seen) == 2


@pytest.mark.parametrize(("tokens", "fits"), [(9000, True), (5000, False)])
async def test_a_reply_gets_all_that_the_budget_has_and_no_more(tokens, fits):
    events = []
    with Vendor("openai", model="m") as vendor:
        vendor.otherwise = thinker(6000)
        try:
            said = await summary(vendor.config(stream=False), budget=Budget(tokens=tokens), on_event=events.append)
        except BudgetExceeded:
            said = None
    used = [event.prompt_tokens + event.completion_tokens for event in events if event.type == "cost"]
    assert (said == "42", len(used)) == (fits, 2)
    assert sum(used) <= tokens


async def test_a_budget_leaves_room_beyond_anthropics_thinking():
    with Vendor("anthropic") as vendor:
        await summary(vendor.config(thinking={"type": "enabled", "budget_tokens": 5000}), budget=Budget(tokens=9000))
    assert 5000 < limit_of(vendor.seen[0]) < 9000


@pytest.mark.parametrize(
    ("reason", "kind"), [("model_length", ContextOverflow), ("content_filter", ModelRefusal), ("SAFETY", ModelRefusal)]
)
async def test_other_endings_are_errors_even_with_a_limit(reason, kind):
    with Vendor("openai", completion("half", reason)) as vendor, pytest.raises(kind):
        await ask(vendor.config(max_tokens=100))


async def test_a_reply_that_fills_anthropics_window_is_an_overflow():
    body = {"content": [{"type": "text", "text": "half"}], "stop_reason": "model_context_window_exceeded"}
    body["usage"] = {"input_tokens": 10, "output_tokens": 5}
    with Vendor("anthropic", Raw(body)) as vendor, pytest.raises(ContextOverflow):
        await ask(vendor.config())


def stream(text, usage=None):
    events = [{"choices": [{"delta": {"content": text}, "finish_reason": None}]}]
    events += [{"choices": [], "usage": usage}] if usage else []
    return Raw(as_events(events, done=True), kind="text/event-stream")


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 5}])
async def test_a_stream_without_the_finish_reason_that_its_server_gives_is_broken(usage):
    with Vendor("openai", "whole", stream("ha", usage)) as vendor:
        await ask(vendor.config(stream=True))
        with pytest.raises(ModelUnavailable, match="cut off"):
            await ask(vendor.config(stream=True, max_retries=0))


async def test_a_first_stream_that_breaks_off_is_not_believed():
    with Vendor("openai", stream("ha"), "half and more") as vendor:
        assert (await ask(vendor.config(stream=True), store="runs.db")).message["content"] == "half and more"
        await ask(vendor.config(stream=True))
    assert [seen.body["stream"] for seen in vendor.seen] == [True, False, True]
    assert await attempts() == ["possibly_billed", "paid"]


async def test_a_server_that_never_gives_a_finish_reason_still_works():
    with Vendor("openai") as vendor:
        vendor.otherwise = lambda seen: stream("fine") if seen.body["stream"] else completion("fine", None)
        for _ in range(4):
            assert (await ask(vendor.config(stream=True, max_retries=0))).message["content"] == "fine"
    assert [seen.body["stream"] for seen in vendor.seen] == [True, False, True, False, False, False]


async def test_closing_usage_ends_the_streams_of_such_a_server():
    with Vendor("openai", stream("fine", {"prompt_tokens": 5})) as vendor:
        await ask(vendor.config(stream=True))
    assert len(vendor.seen) == 1


LONG = [{"role": "user", "content": "filler " * 9000}]


def reading(vendor, tokens):
    def answer(seen):
        text = json.dumps(vendor.raw(seen, "fine").body)
        return Raw(text.replace(": 100,", f": {tokens},").replace(": 70,", f": {tokens},"))

    return answer


@pytest.mark.parametrize("name", [*NATIVE_APIS, "ollama"])
async def test_a_prompt_that_the_server_cut_is_an_overflow(name):
    with Vendor(name) as vendor:
        vendor.script += [reading(vendor, 9000), reading(vendor, 4096)]
        await ask(vendor.config(), LONG)
        with pytest.raises(ContextOverflow, match="cut the prompt"):
            await ask(vendor.config(), LONG)


@pytest.mark.parametrize(
    ("text", "read"), [("filler " * 9000, 30), ("長い文章です" * 5000, 2050), ("lengthy " * 4000, 4096)]
)
async def test_ollama_may_drop_a_message_or_cut_a_little(text, read):
    with Vendor("ollama", completion("fine", prompt=read)) as vendor, pytest.raises(ContextOverflow, match="OLLAMA_"):
        await ask(vendor.config(), [{"role": "user", "content": text}])


@pytest.mark.parametrize("text", [" " * 90_000, "=" * 90_000, "a " * 4000, "long_identifier_name" * 500])
async def test_text_of_few_tokens_is_no_false_alarm(text):
    with Vendor("ollama", completion("fine", prompt=2000)) as vendor:
        assert (await ask(vendor.config(), [{"role": "user", "content": text}])).message["content"] == "fine"


async def test_trim_mends_a_prompt_that_the_server_cut():
    with Vendor("ollama") as vendor:
        vendor.otherwise = lambda seen: completion("fine", prompt=min(4096, len(seen.text.split())))
        await ask(vendor.config(trim=True), LONG)
    assert len(vendor.seen[-1].text.split()) < 4096


@pytest.mark.parametrize("depth", [100, 800, 5000])
async def test_a_deeply_nested_reply_moves_on_to_the_next_entry(depth):
    deep = json.dumps(completion("ok").body).replace(
        '"ok"', f'"ok", "role": "", "reasoning_details": {"[" * depth}{"]" * depth}'
    )
    with Vendor("openai", Raw(deep), "whole") as vendor:
        assert await summary({"config_list": [vendor.config(max_retries=0)] * 2}, store="runs.db") == "whole"


def slowly(events):
    for event in events:
        time.sleep(0.02)
        yield event


async def test_the_default_timeout_spares_a_stream_that_goes_on(monkeypatch):
    set_limits(monkeypatch, TIMEOUT=0.4)
    words = [as_events([{"choices": [{"delta": {"content": "a"}}]}])] * 25
    end = as_events([{"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 1}}], done=True)
    streams = [Raw(slowly([*events, end]), kind="text/event-stream") for events in (words, [b": wait\n\n"] * 99)]
    with Vendor("openai", *streams) as vendor:
        config = vendor.config(stream=True, max_retries=0)
        assert (await ask(config)).message["content"] == "a" * 25
        with pytest.raises(agentflow.ModelTimeout):
            await ask(config)


async def test_a_reply_that_outlasts_the_default_timeout_is_asked_for_as_a_stream(monkeypatch, capsys):
    set_limits(monkeypatch, TIMEOUT=0.3, backoff=lambda retries: 0)
    with Vendor("openai") as vendor:
        vendor.otherwise = lambda seen: Said("fine") if seen.body["stream"] else vendor.closing.wait(30) and None
        assert (await create(vendor.config())).choices[0].text == "fine"
    assert capsys.readouterr().out == ""


async def test_a_limit_in_geminis_own_words_is_the_users():
    with Vendor("google", Said("half", finish="length")) as vendor:
        reply = await ask(vendor.config(extra_body={"generationConfig": {"maxOutputTokens": 5}}))
    assert (reply.finish_reason, limit_of(vendor.seen[0])) == ("length", 5)


async def test_an_unknown_model_has_room_beyond_its_thinking():
    with Vendor("anthropic", model="m") as vendor:
        await ask(vendor.config(thinking={"type": "enabled", "budget_tokens": 40_000}))
    assert limit_of(vendor.seen[0]) > 40_000
