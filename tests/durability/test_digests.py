"""Stored runs depend on digests, so the quick way to one must give the same as the plain way."""

from hypothesis import given, settings
from hypothesis import strategies as st

from agentflow._replay.journal import Lane, RunningDigest, digest

LEAVES = st.sampled_from(["a", "é\ud800", None, 1, True, 1.0, b"x", (), {1: "a", "b": 2}, {10: "a", 9: "b"}])
MESSAGES = st.dictionaries(st.sampled_from(["content", "role"]), LEAVES | st.lists(LEAVES, max_size=2))
EDITS = st.tuples(st.sampled_from(["add", "add", "edit", "grow", "drop", "none"]), st.integers(0, 9), MESSAGES, LEAVES)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(EDITS, max_size=12))
def test_a_running_digest_equals_the_digest_whatever_is_done_to_the_messages(edits):
    running, messages = RunningDigest(), []
    for action, position, message, leaf in edits:
        if action == "add" or not messages:
            messages.append(message)
        elif action == "drop":
            del messages[position % len(messages)]
        elif action == "edit":
            messages[position % len(messages)]["content"] = leaf
        elif action == "grow":
            messages[position % len(messages)].setdefault("parts", []).append(leaf)
        assert running.of(messages) == digest(messages)


def test_values_that_are_equal_but_differ_as_json_are_told_apart():
    running, message = RunningDigest(), {}
    for value in (1, True, 1.0):
        message["content"] = value
        assert running.of([message]) == digest([message])


def test_a_setting_that_is_edited_in_place_gets_its_own_digest():
    schema = {}
    request = {"tools": [{"function": {"name": "f", "parameters": schema}}]}
    for default in (1, True, 1.0, "1", b"1", None, {1}, range(1), 1, *range(300)):
        schema["default"] = default
        assert Lane().digests("model", request) == {"tools": digest(request["tools"])}
