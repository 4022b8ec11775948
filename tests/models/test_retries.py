import asyncio
import gzip
import itertools
import json
import socket
import traceback
from email.utils import formatdate

import pytest

from agentflow import (
    Budget,
    ContextOverflow,
    ModelAccessDenied,
    ModelError,
    ModelRefusal,
    ModelTimeout,
    ModelUnavailable,
)
from tests.models.calling import ADD, AT_ONCE, HI, Watcher, ask, ask_twice, attempts, error, new_model, reserved
from tests.models.vendors import NATIVE_APIS, Raw, Said, Vendor
from tests.support.clock import skip_ahead
from tests.support.lab import eventually
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio
SMALLEST_LIMIT = 16
"""What a budget with no room would add to a request that has no output limit."""
EVENTS = "text/event-stream"
ONE_WORD = b'data: {"choices": [{"delta": {"content": "half"}}]}\n\n'


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    set_limits(monkeypatch, backoff=lambda failures: 0.001 * 2**failures)


@pytest.mark.parametrize(
    ("raw", "kind", "count"),
    [
        *((error(status), ModelUnavailable, 3) for status in (408, 409, 429, 498, 500, 503, 529)),
        *((error(status), ModelError, 1) for status in (400, 404, 422)),
        *((error(status, headers={}), ModelAccessDenied, 1) for status in (401, 402, 403)),
        (error(402), ModelAccessDenied, 3),
        (error(429, code="insufficient_quota"), ModelAccessDenied, 1),
        (error(429, details={"error_code": "enforced_spend_limit_reached"}), ModelAccessDenied, 1),
        (error(429, details=[{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}]), ModelAccessDenied, 1),
        (error(400, details=[{"reason": "API_KEY_INVALID"}]), ModelAccessDenied, 1),
        (error(429, headers={"Retry-After": "3600"}), ModelUnavailable, 1),
        (error(503, headers={"Retry-After": formatdate(2**33, usegmt=True)}), ModelUnavailable, 1),
        (error(500, headers={"X-Should-Retry": "false"}), ModelUnavailable, 1),
        (error(400, headers={"X-Should-Retry": "true"}), ModelError, 3),
        (error(400, code="tool_use_failed"), ModelError, 3),
        (error(400, code="context_length_exceeded"), ContextOverflow, 1),
        (error(400, "Prompt is too long: 9 tokens"), ContextOverflow, 1),
        (error(500, "Context size has been exceeded."), ContextOverflow, 1),
        (error(413), ContextOverflow, 1),
        (error(400, code="content_filter"), ModelRefusal, 1),
        (error(400, "Your prompt was flagged as violating our policy", code="invalid_prompt"), ModelRefusal, 1),
        (error(403, "This model requires moderation. Your input was flagged", headers={}), ModelRefusal, 1),
        (error(400, "Invalid schema for function 'flagged_by_content_filter'"), ModelError, 1),
        (
            error(400, code="tool_use_failed", failed_generation='"prompt was flagged" insufficient_quota'),
            ModelError,
            3,
        ),
        (error(200, code=502), ModelUnavailable, 3),
        (error(200, code=402), ModelAccessDenied, 1),
        (error(200, type="invalid_request_error"), ModelError, 1),
        (Raw([{"error": {"message": "no"}}], 400), ModelError, 1),
        (Raw("<html><h1>Bad gateway</h1></html>", 502, kind="text/html"), ModelUnavailable, 3),
        (Raw("<html>Sign in</html>", kind="text/html"), ModelUnavailable, 3),
        (Raw({"choices": []}), ModelUnavailable, 3),
        (Raw("", 307, {"Location": "/elsewhere"}), ModelError, 1),
        (Raw(itertools.repeat(b"x" * 4096), 400), ModelError, 1),
    ],
)
async def test_each_failure_has_its_error_and_its_number_of_attempts(raw, kind, count):
    with Vendor("openai") as vendor, pytest.raises(ModelError) as caught:
        vendor.otherwise = raw
        await ask(vendor.config())
    failure = caught.value
    assert (type(failure), len(vendor.seen)) == (kind, count)
    facts = (failure.provider, failure.model, failure.status, failure.request_id)
    assert facts == ("openai", "gpt-4o", raw.status, "req-77")
    assert all(str(fact) in str(failure) for fact in facts) and len(str(failure)) < 1000


async def test_the_wait_is_the_servers_or_else_it_doubles():
    gemini = error(429, headers={}, details=[{"retryDelay": "0.02s"}])
    script = [error(500, headers={}), error(500, headers={}), error(503, headers={"Retry-After": "0.01"}), gemini]
    watcher = Watcher()
    with Vendor("openai", *script) as vendor:
        await ask(vendor.config(max_retries=4), on_event=watcher, store="runs.db")
    assert watcher.delays == [0.001, 0.002, 0.01, 0.02]
    assert await attempts() == ["failed"] * 4 + ["paid"]


@pytest.mark.parametrize("name", NATIVE_APIS)
@pytest.mark.parametrize("ending", [b"", b'data: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'])
async def test_a_stream_that_breaks_off_is_asked_again(name, ending):
    def half(seen):
        events = vendor.raw(seen, "a first reply that is lost " * 3).body.replace(b"\r", b"").split(b"\n\n")
        return Raw(b"\n\n".join([*events[: len(events) * 3 // 4], ending]), kind=EVENTS)

    watcher = Watcher()
    with Vendor(name, half, "second") as vendor:
        reply = await ask(vendor.config(), on_event=watcher, store="runs.db")
    assert (reply.message["content"], "".join(watcher.tokens)) == ("second", "second")
    assert await attempts() == ["possibly_billed", "paid"]


def dripping(vendor, first, then=b""):
    yield first
    while not vendor.closing.wait(0.01):
        yield then


@pytest.mark.parametrize(
    ("limits", "then", "kind", "words"),
    [
        ({"idle_timeout": 0.1}, b"", ModelTimeout, "idle_timeout"),
        ({"timeout": 0.5, "idle_timeout": 60}, b": keep-alive\n\n", ModelTimeout, "`timeout`"),
        ({"timeout": 0.5, "stream": False}, b"\n", ModelTimeout, "`timeout`"),
        ({"max_response_bytes": 5000}, ONE_WORD * 50, ModelError, "5,000 bytes"),
        ({"max_response_bytes": 5000, "stream": False}, b"x" * 3000, ModelError, "5,000 bytes"),
    ],
)
async def test_a_reply_that_stalls_or_never_ends(limits, then, kind, words):
    watcher = Watcher()
    with Vendor("openai") as vendor, pytest.raises(kind, match=words):
        vendor.otherwise = Raw(dripping(vendor, ONE_WORD, then), kind=EVENTS)
        await ask(vendor.config(max_retries=0, **limits), on_event=watcher, store="runs.db")
    assert await attempts() == ["possibly_billed"]


@pytest.mark.parametrize(("timeout", "for_the_body"), [(600, 30), (30, 600)])
async def test_an_errors_status_stands_though_its_body_stalls(monkeypatch, timeout, for_the_body):
    def stalling():
        yield b'{"error":'
        sent.append(True)
        vendor.closing.wait()

    sent = []
    set_limits(monkeypatch, ERROR_BODY_SECONDS=for_the_body)
    skip_ahead(monkeypatch, 30, once=lambda: sent)
    with Vendor("openai") as vendor, pytest.raises(ModelAccessDenied):
        vendor.otherwise = Raw(stalling(), 401)
        await ask(vendor.config(timeout=timeout))
    assert len(vendor.seen) == 1


async def test_a_finished_stream_that_stays_open_is_whole(monkeypatch):
    set_limits(monkeypatch, LINGER_SECONDS=0.02)
    with Vendor("openai", lambda seen: Raw(dripping(vendor, vendor.raw(seen, "all").body), kind=EVENTS)) as vendor:
        assert (await ask(vendor.config(stream=True))).message["content"] == "all"


async def test_a_compressed_reply():
    def compressed(seen):
        return Raw(
            gzip.compress(json.dumps(vendor.raw(seen, "small").body).encode()), 200, {"Content-Encoding": "gzip"}
        )

    with Vendor("openai", compressed, "plain") as vendor:
        replies = [await ask(vendor.config(stream=stream)) for stream in (False, True)]
    assert [reply.message["content"] for reply in replies] == ["small", "plain"]


PLAIN = {"choices": [{"message": {"content": "plain"}}]}


async def test_missing_usage_is_estimated():
    watcher, image = Watcher(), {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with (
        Vendor("openai", Raw(PLAIN), model=new_model("m")) as vendor,
        pytest.warns(UserWarning, match="no usage.*estimated"),
    ):
        usage = (
            await ask(vendor.config(max_tokens=900), [{"role": "user", "content": [image]}], on_event=watcher)
        ).usage
    assert watcher.tokens == ["plain"] and 1500 <= usage.prompt_tokens < 1520 and 0 < usage.completion_tokens < 20


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
@pytest.mark.parametrize("own", [900, None])
async def test_under_a_budget_missing_usage_counts_as_all_that_was_reserved(usage, own):
    vendor = Vendor("openai", Raw(PLAIN | {"usage": usage}), model=new_model("m"))
    with vendor, pytest.warns(UserWarning, match="no usage.*budget"):
        reply = await ask(vendor.config(max_tokens=own), budget=Budget(tokens=8000))
    assert reply.usage.completion_tokens == vendor.seen[0].body["max_tokens"] >= 900
    assert reply.usage.prompt_tokens == await reserved(vendor.config(max_tokens=own)) - (own or SMALLEST_LIMIT)


async def test_a_connection_found_closed_gets_one_retry_for_free(monkeypatch):
    set_limits(monkeypatch, STALE_SECONDS=60)
    with Vendor("openai", None, "back", None, None) as vendor:
        assert (await ask(vendor.config(max_retries=0))).message["content"] == "back"
        with pytest.raises(ModelUnavailable, match="connection broke"):
            await ask(vendor.config(max_retries=0))
    assert len(vendor.seen) == 4


async def test_failover_goes_in_order_and_the_error_tells_of_every_entry():
    watcher = Watcher()
    with socket.socket() as closed, Vendor("anthropic", error(404, "gone")) as vendor:
        closed.bind(("127.0.0.1", 0))
        down = {"model": "down", "base_url": f"http://127.0.0.1:{closed.getsockname()[1]}", "price": [0, 0]}
        with pytest.raises(ModelError, match="gone") as caught:
            await ask([down | {"max_retries": 0}, vendor.config()], on_event=watcher, store="runs.db")
    assert "'down'" in caught.value.__notes__[0] and "cannot be reached" in caught.value.__notes__[0]
    assert (await attempts(), watcher.delays) == (["failed", "failed"], [0])


@pytest.mark.parametrize("status", [200, 401])
async def test_no_key_reaches_an_error(status):
    with Vendor("openai", lambda seen: error(status, f"\x1b[2J{seen.headers}", type="invalid")) as vendor:
        config = vendor.config(default_headers={"X-Tenant-Token": "other-secret"})
        with pytest.raises(ModelError) as caught:
            await ask(config)
    text = "".join(traceback.format_exception(caught.value))
    assert "[hidden]" in text and not any(secret in text for secret in (vendor.key, "other-secret", "\x1b"))
    assert caught.value.__context__ is None


async def test_cancelling_settles_the_attempt_and_frees_its_place():
    watcher = Watcher()
    with Vendor("openai", lambda seen: Raw(dripping(vendor, ONE_WORD), kind=EVENTS)) as vendor:
        call = asyncio.create_task(ask(vendor.config(max_in_flight=1), on_event=watcher, store="runs.db"))
        await eventually(lambda: watcher.tokens)
        call.cancel()
        await asyncio.wait([call])
        assert (await ask(vendor.config(max_in_flight=1))).message["content"] == "fine"
    assert call.cancelled() and await attempts() == ["possibly_billed"]


@pytest.mark.filterwarnings("ignore:.*does not take `temperature`")
async def test_what_a_deployment_refuses_is_learned_once():
    def reasoner(seen):
        if "max_tokens" in seen.body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "stream_options" in seen.body:
            return error(400, "Unrecognized request argument supplied: stream_options")
        if "temperature" in seen.body:
            return error(400, "Unsupported value: 'temperature' does not support 0.")
        return Raw({"choices": [{"message": {"content": "ok"}}], "usage": {"prompt_tokens": 1}})

    with Vendor("azure") as vendor:
        vendor.otherwise = reasoner
        for _ in range(2):
            await ask(vendor.config(max_tokens=9, temperature=0, stream=True, max_retries=0))
    assert len(vendor.seen) == 5
    assert vendor.seen[-1].body == {"model": vendor.model, "messages": HI, "stream": True, "max_completion_tokens": 9}


async def test_a_refusal_that_teaches_nothing_new_ends_the_call():
    with Vendor("openai") as vendor, pytest.raises(ModelError, match="alternate"):
        vendor.otherwise = error(400, "Roles must alternate")
        await ask(vendor.config(), HI * 2)
    assert [len(seen.body["messages"]) for seen in vendor.seen] == [2, 1]


@pytest.mark.parametrize(
    ("complaint", "expected"),
    [
        ("Invalid 'messages[0].name': string does not match pattern.", {"name": "Dr__Who"}),
        ("'Dr. Who' does not match '^[a-zA-Z0-9_-]{1,64}$' - 'messages.0.name'", {"name": "Dr__Who"}),
        ("Unknown parameter: 'messages[0].name'.", {}),
    ],
)
async def test_a_rule_for_names_is_learned(complaint, expected):
    with Vendor("openai", error(400, complaint)) as vendor:
        await ask(vendor.config(), [HI[0] | {"name": "Dr. Who"}])
    assert vendor.seen[1].body["messages"] == [HI[0] | expected]


async def test_a_template_that_wants_its_system_message_first():
    with Vendor("openai", error(500, "System message must be at the beginning.")) as vendor:
        await ask(vendor.config(max_retries=0), [*HI, {"role": "system", "content": "Pick."}])
    assert vendor.seen[1].body["messages"] == [{"role": "user", "content": "hi\n\nPick."}]


async def test_reasoning_that_is_refused_is_left_out():
    script = [Said(calls=[("add", {})]), error(400, "Invalid `signature` in `thinking` block")]
    with Vendor("anthropic", *script) as vendor:
        await ask_twice(vendor.config(), tools=[ADD])
    assert ["signature" in seen.text for seen in vendor.seen] == [False, True, False]


async def test_azure_tries_a_dotted_name_without_its_dots_and_then_with_them():
    with Vendor("azure", error(404, code="DeploymentNotFound", headers=AT_ONCE), model="gpt-4.1") as vendor:
        await ask(vendor.config())
    assert [seen.path.split("/")[3] for seen in vendor.seen] == ["gpt-41", "gpt-4.1"]


@pytest.mark.parametrize("name", NATIVE_APIS)
async def test_a_quote_bounds_the_request_and_a_budgets_limit_is_sent(name):
    messages = [{"role": "user", "content": "é" * 500}]
    with Vendor(name) as vendor:
        prompt = await reserved(vendor.config(), messages) - SMALLEST_LIMIT
        await ask(vendor.config(), messages, budget=Budget(tokens=prompt + 123))
    assert 1000 < prompt < 1300 and 'okens": 123' in json.dumps(vendor.seen[0].body)
    assert await reserved(vendor.config(), messages, "usd") == pytest.approx((prompt + 2 * SMALLEST_LIMIT) / 1000)


async def test_a_quote_covers_every_choice():
    with Vendor("openai") as vendor:
        prompt = await reserved(vendor.config(n=3)) - 3 * SMALLEST_LIMIT
        await ask(vendor.config(n=3), budget=Budget(tokens=prompt + 90))
    one, three = [await reserved(vendor.config(n=n, max_tokens=10)) for n in (1, 3)]
    assert (three - one, vendor.seen[0].body["max_tokens"]) == (20, 30)
