import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow import ConfigError, ContextOverflow, OpenAIWrapper
from tests.models.calling import ADD, ask, error
from tests.models.vendors import Vendor

pytestmark = pytest.mark.anyio
SYSTEM = {"role": "system", "content": "Be brief."}


def user(text):
    return {"role": "user", "content": text}


class Reader:
    async def complete(self, request):
        self.messages = request.messages
        return "ok"


def trimmed(messages, room):
    """What a model is sent whose window leaves so many tokens for the messages."""
    reader = Reader()
    client = OpenAIWrapper(model="m", model_client=reader, trim=True, context_window=room + 103, max_tokens=100)
    client.create(messages=messages)
    return reader.messages


def estimate(messages):
    """A token for three bytes, and five for each message."""
    return sum(len(message["content"].encode()) // 3 + 5 for message in messages)


LONG = [SYSTEM, user("TASK"), *(user(f"<{number}> " + "word " * 100) for number in range(30))]


async def test_the_oldest_turns_go_and_the_task_stays():
    with Vendor("openai") as vendor:
        await ask(vendor.config(trim=True, context_window=1000, max_tokens=200), LONG)
        await ask(vendor.config(context_window=1000), LONG)
    assert [seen.body["messages"] for seen in vendor.seen] == [LONG[:2] + LONG[-4:], LONG]


async def test_an_unknown_window_is_found_by_the_servers_refusals():
    with Vendor("anthropic") as vendor:
        vendor.otherwise = lambda seen: error(400, "prompt is too long") if len(seen.text) > 3000 else "fits"
        assert (await ask(vendor.config(trim=True), LONG)).message["content"] == "fits"
        assert "TASK" in vendor.seen[-1].text and "<29>" in vendor.seen[-1].text
        with pytest.raises(ContextOverflow):
            await ask(vendor.config(trim=True), [SYSTEM | {"content": "rule " * 1000}, user("hi")])


def test_the_oldest_carryover_goes_before_any_of_the_task():
    task = "Write it. " * 50
    _, cut = trimmed([SYSTEM, user(f"{task}\nContext: \nOLD {'x' * 9000} NEW")], 500)
    assert cut["content"].startswith(task) and cut["content"].endswith("NEW") and "OLD" not in cut["content"]


def test_a_call_and_its_results_go_together():
    call, result = {"role": "assistant", "tool_calls": [{"id": "a" * 900}]}, {"role": "tool", "content": "3"}
    assert trimmed([SYSTEM, user("TASK"), call, result, user("last")], 100) == [SYSTEM, user("TASK"), user("last")]


def test_a_long_answer_is_shortened_rather_than_lost():
    history = [
        user("hi"),
        {"role": "assistant", "content": f"FIRST {'word ' * 2000} LAST"},
        user("ok"),
        user("Sum up."),
    ]
    kept = trimmed(history, 500)
    assert [message["content"][-4:] for message in kept] == ["hi", "LAST", "ok", " up."] and 450 < estimate(kept) <= 500


def test_a_late_system_message_stays():
    rule = {"role": "system", "content": "Never tell."}
    assert trimmed([*LONG[:3], rule, *LONG[3:]], 220) == [*LONG[:2], rule, LONG[-1]]


async def test_a_window_with_no_room_for_the_request_is_an_error():
    with Vendor("openai") as vendor:
        with pytest.raises(ConfigError, match="max_tokens"):
            await ask(vendor.config(trim=True, context_window=1000, max_tokens=1000), LONG)
        with pytest.raises(ContextOverflow, match="tools"):
            await ask(vendor.config(trim=True, context_window=1000), LONG, tools=[ADD] * 50)
    assert not vendor.seen


texts = st.builds(str.__mul__, st.sampled_from(["a", "é", "🙂", "\nContext: \n"]), st.integers(0, 3000))


@given(st.lists(texts.map(user), min_size=1, max_size=6), st.integers(250, 4000))
def test_any_history_comes_to_fit(messages, room):
    kept = trimmed([SYSTEM, *messages], room)
    assert estimate(kept) <= room and kept[0] == SYSTEM
    assert kept[-1]["content"][-5:] == messages[-1]["content"][-5:]
