"""The pure parsers of replies and files, fed thousands of cut and damaged inputs."""

import base64
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow._models.failures import Failure, from_status
from agentflow._models.media_tokens import extra_tokens
from agentflow._models.providers import APIS
from agentflow._models.providers.converse import FrameParser
from agentflow._models.quotas import Quota, Report, reports_in
from agentflow._models.response import EventParser, StreamReader, read_body
from tests.models.test_clouds import CALL, EVENTS, THOUGHT, USAGE, frame
from tests.models.vendors import Said, Vendor
from tests.models.vendors.common import Seen, as_events

VENDOR_OF = {"chat": "deepseek", "responses": "responses", "messages": "anthropic", "gemini": "google"}
SAID = Said("é\u2028🙂\r\n data: x", [("add", {"a": "ü"}), ("add", {})])
every_api = pytest.mark.parametrize("api", VENDOR_OF)  # Bedrock's streams are binary, and have their own tests.
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text", "code"]), inner),
    max_leaves=4,
)


@cache
def wire(api, stream):
    seen = Seen({"stream": stream, "stream_options": {"include_usage": True}}, "", [], [], None, "stream" * stream)
    body = Vendor(VENDOR_OF[api]).raw(seen, SAID).body
    return body if stream else json.dumps(body).encode()


def read(api, *chunks):
    reader = StreamReader(APIS[api])
    text = "".join(piece for chunk in chunks for piece in reader.feed(chunk))
    return text, reader.answer()


def gist(answer):
    calls = [call["function"] for call in answer.message.get("tool_calls", ())]
    calls = [(call["name"], json.loads(call["arguments"])) for call in calls]
    return answer.message["content"], calls, answer.usage, answer.native, answer.finish_reason, answer.model


@every_api
@given(st.data(), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_a_stream_equals_the_plain_reply_however_it_is_split(api, data, line_end):
    stream = b"\xef\xbb\xbf: hello\n\n" + wire(api, True).replace(b"\r\n", b"\n")
    stream = stream.replace(b"\n", line_end)
    cuts = data.draw(st.lists(st.integers(0, len(stream)), max_size=60) | st.just(range(len(stream))))
    text, answer = read(api, *(stream[a:b] for a, b in pairwise([0, *sorted(cuts), len(stream)])))
    assert gist(answer) == gist(read_body(APIS[api], wire(api, False)))
    assert (text, gist(answer)[1]) == (SAID.text, SAID.calls)


@every_api
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_cut_anywhere_is_whole_or_a_failure(api, stream):
    data, failures = wire(api, stream), 0
    for end in range(0, len(data), 7):
        try:
            answer = read(api, data[:end])[1] if stream else read_body(APIS[api], data[:end])
        except Failure as failure:
            failures += failure.retry
        else:
            assert gist(answer)[:2] == (SAID.text, SAID.calls)
    assert failures > len(data) / 7 * 0.8


def events_of(api):
    return [json.loads(line[6:]) for line in wire(api, True).split(b"\n") if line.startswith(b"data: {")]


def without(value, *keys):
    if isinstance(value, dict):
        return {key: without(item, *keys) for key, item in value.items() if key not in keys}
    return [without(item, *keys) for item in value] if isinstance(value, list) else value


USAGES = ("usage", "usageMetadata")
ENDINGS = {
    "responses": {"type": "response.completed", "response": {"output": []}},
    "messages": {"type": "message_stop"},
    "gemini": {},
}


@every_api
@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_reply_without_usage_is_kept(api, stream):
    whole = without(events_of(api) if stream else json.loads(wire(api, False)), *USAGES)
    answer = read_body(APIS[api], as_events(whole, done=api == "chat") if stream else json.dumps(whole).encode())
    assert (*gist(answer)[:3], answer.failure) == (SAID.text, SAID.calls, None, None)


def test_done_alone_ends_a_chat_stream():
    events = without(events_of("chat"), "finish_reason", *USAGES)
    assert read("chat", as_events(events, done=True))[0] == SAID.text
    with pytest.raises(Failure, match="cut off"):
        read("chat", as_events(events, done=False))


@pytest.mark.parametrize("api", ["responses", "messages", "gemini"])
def test_a_stream_that_a_gateway_closes_in_good_order_in_the_middle_of_its_text_is_not_whole(api):
    events, cuts = without(events_of(api), *USAGES), 0
    for end in range(len(events)):
        if "" < "".join(StreamReader(APIS[api]).feed(as_events(events[:end]))) != SAID.text:
            cuts += 1
            with pytest.raises(Failure, match="cut off") as caught:
                read(api, as_events([*events[:end], ENDINGS[api]], done=True))
            assert caught.value.retry
    assert cuts


@pytest.mark.parametrize("api", ["responses", "messages", "gemini"])
def test_a_plain_reply_that_does_not_say_it_has_finished_is_not_whole(api):
    body = without(json.loads(wire(api, False)), "status", "stop_reason", "finishReason", *USAGES)
    with pytest.raises(Failure, match="cut off"):
        read_body(APIS[api], json.dumps(body).encode())


def test_the_first_of_a_list_of_pieces_is_not_the_reply():
    pieces = [json.loads(wire("gemini", False))] * 2
    with pytest.raises(Failure, match="not in the API's format"):
        read_body(APIS["gemini"], json.dumps(pieces).encode())
    with pytest.raises(Failure, match="busy"):
        read_body(APIS["gemini"], json.dumps([*pieces, {"error": {"code": 503, "message": "busy"}}]).encode())


@pytest.mark.parametrize("place", ["event", "item"])
def test_a_response_that_is_incomplete_anywhere_is_truncated(place):
    item = {"type": "message", "content": [{"type": "output_text", "text": "Half"}]}
    item |= {"status": "incomplete"} if place == "item" else {}
    last = {"type": "response.completed" if place == "item" else "response.incomplete", "response": {"output": [item]}}
    assert read("responses", as_events([last]))[1].finish_reason == "length"


@pytest.mark.parametrize("reason", ["error", "cancelled", "timeout", "network_error"])
def test_a_finish_reason_may_say_that_the_reply_broke_off(reason):
    body = {"choices": [{"message": {"content": "Half"}, "finish_reason": reason}]}
    assert read_body(APIS["chat"], json.dumps(body).encode()).failure.retry


def damaged(value, data):
    """With one part, at any depth, replaced."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 5)) == 5:
        return data.draw(anything)
    value = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = damaged(value[key], data)
    return value


@every_api
@given(st.data())
def test_a_misshapen_reply_is_an_answer_or_a_failure(api, data):
    events = events_of(api)
    place = data.draw(st.integers(0, len(events) - 1))
    events[place] = damaged(events[place], data)
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    for body in (stream, json.dumps(damaged(json.loads(wire(api, False)), data)).encode()):
        with suppress(Failure):
            assert isinstance(read_body(APIS[api], body).message["content"], str | None)


@given(
    st.integers(300, 599), st.binary(max_size=20) | anything.map(lambda v: json.dumps({"error": v}).encode()), st.text()
)
def test_any_error_response_is_classified(status, body, retry_after):
    failure = from_status(status, {"retry-after": retry_after}, body)
    assert isinstance(failure.text, str) and (failure.delay is None or failure.delay >= 0)


def test_the_fields_of_an_event():
    parser = EventParser()
    assert parser.feed(b"id: 1\nevent: x\ndata:a\ndata:  b\n\n: note\n\ndata: c") == [b"a\n b"]
    assert (parser.end(), parser.stray) == ([b"c"], [])


def deltas(*sent, **last):
    last = last or {"usage": {"prompt_tokens": 1}}
    return as_events([*({"choices": [{"delta": delta}]} for delta in sent), {"choices": None, **last}], done=True)


@pytest.mark.parametrize("more", [{}, {"index": 0, "id": "b"}, {"index": 1}])
def test_calls_without_an_index_or_an_id_stay_apart(more):
    first = {key: {"index": 0, "id": "a"}[key] for key in more}
    pieces = [
        {"function": {"name": "add", "arguments": f'{{"a": {n}}}'}} | keys for n, keys in enumerate([first, more])
    ]
    answer = read("chat", deltas(*({"tool_calls": [piece]} for piece in pieces)))[1]
    assert gist(answer)[1] == [("add", {"a": 0}), ("add", {"a": 1})]
    assert len({call["id"] for call in answer.message["tool_calls"]}) == 2


def test_oddities_of_compatible_servers():
    listed = {"content": [{"type": "thinking", "thinking": []}, {"type": "text", "text": "a"}]}
    stream = deltas(listed, None, {"content": "HIGH"}, {"content": "LOW"}, x_groq={"usage": {"prompt_tokens": 5}})
    answer = read("chat", stream.replace(b"HIGH", rb"\ud83d").replace(b"LOW", rb"\ude42"))[1]
    assert (answer.message["content"], answer.usage.prompt_tokens) == ("a🙂", 5)


def test_a_bare_error_in_the_middle_of_a_stream():
    first = wire("gemini", True).partition(b"\r\n\r\n")[0]
    with pytest.raises(Failure, match="busy"):
        read("gemini", first, b'\n\n{\n  "error": {\n "code": 503, "message": "busy"}\n}\n')


@pytest.mark.parametrize(
    "report",
    [
        b'{"error": {"code": 500, "message": "boom"}}',
        b'error: {"code": 500, "message": "boom"}',
        b"error: boom",
        b'event: error\ndata: {"message": "boom"}',
        b"data: boom\nevent:error",
        b'data: {"type": "error", "message": "boom"}',
        b"Internal Server Error: boom",
    ],
)
def test_an_error_is_not_undone_by_an_orderly_end(report):
    with pytest.raises(Failure, match="boom") as caught:
        read("chat", deltas({"content": "The answer is"}).replace(b"data: [DONE]", report + b"\n\ndata: [DONE]"))
    assert caught.value.retry


@given(st.integers(1, 300))
def test_frames_may_be_split_anywhere(size):
    data, parser = b"".join(frame(*event) for event in EVENTS), FrameParser()
    events = [event for start in range(0, len(data), size) for event in parser.feed(data[start : start + size])]
    assert list(map(json.loads, events)) == [dict([event]) for event in EVENTS]


@given(st.data())
def test_a_misshapen_bedrock_reply_is_an_answer_or_a_failure(data):
    events = [list(event) for event in EVENTS]
    chosen = data.draw(st.sampled_from(events))
    chosen[1] = damaged(chosen[1], data)
    with suppress(Failure):
        reader = StreamReader(APIS["converse"])
        list(reader.feed(b"".join(frame(*event) for event in events)))
        assert isinstance(reader.answer().message["content"], str | None)
    whole = {"output": {"message": {"content": [THOUGHT, CALL]}}, "stopReason": "tool_use", "usage": USAGE}
    with suppress(Failure):
        answer = read_body(APIS["converse"], json.dumps(damaged(whole, data)).encode())
        assert isinstance(answer.message["content"], str | None)


@given(
    st.sampled_from([b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"GIF89a", b"%PDF /ObjStm stream\n"]), st.binary(), st.text()
)
def test_any_bytes_reserve_something_within_the_window(start, rest, tail):
    data = base64.b64encode(start + rest).decode() + tail
    for kind in ("image/png", "application/pdf"):
        part = {"type": "image_url", "image_url": f"data:{kind};base64,{data}"}
        assert 0 < len(data) + extra_tokens([part], "gpt-4o", 9000) <= 9000


def openai(**values):
    return {f"x-ratelimit-{name}-requests".encode(): value.encode() for name, value in values.items()}


@pytest.mark.parametrize(
    ("reset", "seconds"), [("6m0s", 360), ("1h2m3.5s", 3723.5), ("12ms", 0.012), ("7", 7), ("", None), ("soon", None)]
)
def test_a_duration(reset, seconds):
    assert list(reports_in(openai(limit="9", remaining="8", reset=reset))) == [("requests", Report(9, 8, seconds))]


def test_anthropics_headers():
    values = {"limit": "9", "remaining": "8", "reset": f"{datetime.now(UTC) + timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}"}
    headers = {f"anthropic-ratelimit-input-tokens-{name}".encode(): value.encode() for name, value in values.items()}
    [(unit, report)] = reports_in(headers)
    assert (unit, report.limit, report.remaining, round(report.reset / 3600, 1)) == ("tokens", 9, 8, 1)


VALUES = st.sampled_from(["0", "-1", "1", "500", "9" * 400, "1e3", "nan", "", "0s", "99h", "0001-01-01"]) | st.text()


@given(VALUES, VALUES, VALUES, st.sampled_from([1, 1e9]))
def test_no_headers_hold_a_call_for_more_than_a_minute(limit, remaining, reset, cost):
    for _, report in reports_in(openai(limit=limit, remaining=remaining, reset=reset)):
        quota = Quota()
        quota.learn(report, 1, 0, 0, 0)
        quota.expect_reset(report, 0, 0, 0, 0)
        assert quota.seconds_until(cost, 0) < 61 and quota.seconds_until(cost, 61) == 0
