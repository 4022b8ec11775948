import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agentflow
from agentflow._console.batch_progress import BatchProgress
from agentflow._console.text import cut, dollars, duration, one_line, shown, table, width_of

BIDI = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
TEXT = st.text(st.characters() | st.characters(categories=["Cc", "Cs", "Zl", "Zp"]) | st.sampled_from(BIDI))


def obeyed(text):
    return {char for char in text if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in BIDI}


@given(TEXT)
def test_no_control_character_survives(text):
    assert obeyed(shown(text)) <= {"\n", "\t"}
    assert obeyed(one_line(text)) == set()
    assert shown(shown(text)) == shown(text)


def test_controls_are_spelt_out_and_all_else_stays():
    assert shown("a\x1b[2J\rb\x9b\u202e\r\n\tc") == "a\\x1b[2J\\rb\\x9b\\u202e\n\tc"
    assert shown("é 日本 👩\u200d💻 שלום") == "é 日本 👩\u200d💻 שלום"


@given(TEXT, st.integers(0, 30))
def test_a_cut_line_fits(text, width):
    assert width_of(cut(one_line(text), width)) <= width


def test_columns_line_up_with_wide_characters():
    assert table(["chat", "tokens"], [["日本語", 5], ["a\nb", None]], colour=False).split("\n") == [
        "chat    tokens",
        "日本語       5",
        "a\\nb",
    ]


@pytest.mark.parametrize(("seconds", "text"), [(0.04, "0.0s"), (59.99, "1m00s"), (125, "2m05s"), (3720, "1h02m")])
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_a_small_cost_does_not_look_free():
    assert [dollars(usd) for usd in (0, 0.000021, 1234.5)] == ["$0.0000", "$0.000021", "$1,234.5000"]


def test_the_bar_shows_what_is_done_and_what_is_to_come():
    bar, cost = BatchProgress(4), {"usage_excluding_cached_inference": {"total_cost": 0.5}}
    for status in ("done", "failed"):
        bar.add(agentflow.RowResult({}, status, cost=cost), was_replayed=False)
    assert bar.line().startswith("[######------] 1/4 rows | 1 failed | $1.0000 | ")
    assert bar.line().endswith("s, $1.0000 to go")
