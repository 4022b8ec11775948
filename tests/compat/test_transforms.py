import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow.agentchat.contrib.capabilities.transform_messages import TransformMessages
from agentflow.agentchat.contrib.capabilities.transforms import (
    MessageHistoryLimiter,
    MessageTokenLimiter,
    TextMessageCompressor,
    TextMessageContentName,
)
from agentflow.cache.in_memory_cache import InMemoryCache


def user(content, **keys):
    return {"role": "user", "content": content} | keys


def exchange(call_id, results):
    call = {"role": "assistant", "content": "let me see", "tool_calls": [{"id": call_id}]}
    return [call] + [{"role": "tool", "tool_call_id": call_id, "content": "it is so"} for _ in range(results)]


TALK = [user("one two three"), user("a b", name="bo", role="assistant"), user("x y z w")]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (MessageHistoryLimiter(2), ["a b", "x y z w"]),
        (MessageHistoryLimiter(2, keep_first_message=True), ["one two three", "x y z w"]),
        (MessageHistoryLimiter(1, keep_first_message=True), ["one two three"]),
        (MessageTokenLimiter(2), ["one two", "a b", "x y"]),
        (MessageTokenLimiter(3, 4), ["a", "x y z"]),
        (MessageTokenLimiter(max_tokens=7), ["one", "a b", "x y z w"]),
        (MessageTokenLimiter(1, min_tokens=10), ["one two three", "a b", "x y z w"]),
        (MessageTokenLimiter(1, filter_dict={"role": ["assistant"]}), ["one", "a b", "x"]),
        (MessageTokenLimiter(1, filter_dict={"name": ["bo"]}, exclude_filter=False), ["one two three", "a", "x y z w"]),
        (TextMessageContentName(), ["one two three", "bo:\na b", "x y z w"]),
        (TextMessageContentName("end", " ({name})"), ["one two three", "a b (bo)", "x y z w"]),
    ],
)
def test_transforms(transform, expected):
    messages = copy.deepcopy(TALK)
    after = transform.apply_transform(messages)
    assert [message["content"] for message in after] == expected
    assert transform.get_logs(messages, after)[1] == (after != TALK)
    assert messages == TALK


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=6),
    st.builds(MessageHistoryLimiter, st.integers(1, 8), st.booleans())
    | st.builds(
        MessageTokenLimiter, st.none() | st.integers(0, 5), st.integers(0, 30), st.none(), st.just("m"), st.none()
    ),
)
def test_a_call_stays_with_all_its_results(turns, limiter):
    messages = [
        message for n, results in enumerate(turns) for message in (exchange(n, results) if results else [user("hi")])
    ]
    kept = limiter.apply_transform(messages)
    calls = [message["tool_calls"][0]["id"] for message in kept if "tool_calls" in message]
    assert kept
    assert [m["tool_call_id"] for m in kept if m["role"] == "tool"] == [n for n in calls for _ in range(turns[n])]


def test_the_results_that_the_model_sees_are_cut_too():
    results = [{"role": "tool", "content": "a b c d e f"}, {"role": "tool", "content": "z"}]
    [message] = MessageTokenLimiter(4).apply_transform([user("joined", role="tool", tool_responses=results)])
    assert [result["content"] for result in message["tool_responses"]] == ["a b c", "z"]


def test_images_are_kept():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    [message] = MessageTokenLimiter(1).apply_transform([user([{"type": "text", "text": "a b"}, image])])
    assert message["content"] == [{"type": "text", "text": "a"}, image]


def test_each_text_is_compressed_once():
    seen = []

    class Shortener:
        def compress_text(self, text, size):
            seen.append(text)
            return {"compressed_prompt": text[:size]}

    compressor = TextMessageCompressor(Shortener(), compression_params={"size": 3}, cache=InMemoryCache())
    assert compressor.apply_transform([user("abcdef"), user("abcdef")]) == [user("abc"), user("abc")]
    assert seen == ["abcdef"]


def test_bad_limits():
    for make in (
        lambda: MessageHistoryLimiter(0),
        lambda: MessageTokenLimiter(-1),
        lambda: MessageTokenLimiter(1, 1, 2),
    ):
        with pytest.raises(ValueError, match="max_"):
            make()


def test_an_agent_sends_less_and_remembers_all(lab, capsys):
    bot = lab.bot("bot", "first answer", "second answer")
    TransformMessages(transforms=[MessageHistoryLimiter(2), MessageTokenLimiter(1)]).add_to_agent(bot)
    asker = lab.plain("asker", default_auto_reply="go on")
    result = asker.initiate_chat(bot, message="hello there", max_turns=2, silent=True)
    assert [message["content"] for message in lab.requests["bot"][1]["messages"]] == ["You are bot.", "first", "go"]
    assert [message["content"] for message in bot.chat_messages[asker]] == [m["content"] for m in result.chat_history]
    assert result.chat_history[1]["content"] == "first answer"
    assert "Kept 2 of 3 messages." in capsys.readouterr().out
