import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from agentflow.agentchat.contrib.capabilities.transforms import MessageTokenLimiter
from agentflow.formatting_utils import colored
from agentflow.graph_utils import check_graph_validity, has_self_loops, invert_disallowed_to_allowed
from agentflow.token_count_utils import count_token, get_max_token_limit, num_tokens_from_functions, token_left


@given(st.text(), st.integers(0, 20))
def test_a_cut_text_is_a_start_that_fits(text, limit):
    start = first_tokens(text, limit, "any")
    assert text.startswith(start)
    assert count_token(start, "any") == min(limit, count_token(text, "any"))


def test_tiktoken_is_asked_only_for_a_vocabulary_on_disk(monkeypatch, tmp_path, caplog):
    ranks = {bytes([byte]): byte for byte in range(256)}
    by_byte = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: by_byte)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    assert count_token("hello world", "gpt-4") == 2
    assert "estimates" in caplog.text
    (tmp_path / "9b5ad71b2ce5302211f9c61530b329a4922fc6a4").touch()
    assert count_token("hello world", "unknown-model") == 11
    assert first_tokens("aé", 2, "unknown-model") == "a"


def test_counts_of_messages_and_functions():
    assert count_token({"role": "user", "content": "one two three"}) == 10
    assert token_left("a b") == 4094
    parameters = {"properties": {"x": {"type": "string", "description": "the x", "enum": ["a", "b"]}}}
    assert num_tokens_from_functions([{"name": "f", "description": "does a thing", "parameters": parameters}]) == 38


def test_context_windows():
    assert [get_max_token_limit(name) for name in ("gpt4", "gpt-35-turbo", "gpt-4o-mini")] == [8192, 16385, 128_000]
    assert get_max_token_limit("gpt-4.1") >= 1_000_000
    with pytest.raises(KeyError, match="nonsense"):
        get_max_token_limit("nonsense")


def test_graphs(caplog):
    assert invert_disallowed_to_allowed({"a": ["b"]}, ["a", "b"]) == {"a": ["a"], "b": ["a", "b"]}
    assert has_self_loops({"a": ["a"]}) and not has_self_loops({"a": ["b"]})
    check_graph_validity({"a": ["b"]}, ["a", "b", "lonely"])
    assert "agents: lonely." in caplog.text
    with pytest.raises(ValueError, match="stranger"):
        check_graph_validity({"a": ["stranger"]}, ["a"])


def test_colour_is_for_terminals(monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert colored("x", "red") == "x"
    assert colored("x", "red", "on_white", ["bold"], force_color=True) == "\033[1m\033[107m\033[31mx\033[0m"


def first_tokens(text, limit, model):
    [message] = MessageTokenLimiter(max_tokens_per_message=limit, model=model).apply_transform([{"content": text}])
    return message["content"]
