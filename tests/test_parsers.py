"""Pure parsers that get too many generated inputs for each to go through a chat, a server or a command."""

import json
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow._group.auto_speaker import mentions
from agentflow._queue.output_type import output_type_for


def containers(inner):
    return st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3)


@given(containers(st.recursive(st.integers(0, 99), containers, max_leaves=5)), st.sampled_from(["", "Here: "]))
def test_no_fragment_of_unfinished_json_passes_for_the_answer(value, prose):
    wanted, text = output_type_for(Any), prose + json.dumps(value)
    assert wanted.parse(text) == value
    for end in range(len(text)):
        with pytest.raises(ValueError, match="not JSON"):
            wanted.parse(text[:end])


@given(st.lists(st.from_regex(r"[a-z][a-z0-9_.+-]{0,6}[a-z]", fullmatch=True), min_size=1), st.text())
def test_a_name_is_found_as_a_word_and_never_inside_one(names, noise):
    assert names[0] in mentions(f"{noise} {names[0]}, {noise}", names)
    assert names[0] not in mentions(f"X{names[0]}X", names[:1])


def test_models_spell_underscores_in_three_ways():
    assert mentions(r"code_critic, code critic, code\_critic", ["code_critic", "critic_2"]) == {"code_critic": 3}
