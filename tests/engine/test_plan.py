from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agentflow
from agentflow import ChatResult, ConfigError, initiate_chats
from agentflow._engine.entry import filled
from agentflow._engine.plan import make_plan
from tests.support.lab import entry


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"prerequisites": ["reserch"]}, ["'last'", "'reserch'", "Did you mean 'research'"]),
        ({"prerequisites": ["last"]}, ["cycle", "'last' -> 'last'"]),
        ({"prerequisites": "research"}, ["'last'", "list of chat ids"]),
        ({"chat_id": "research"}, ["Entries 0 and 1", "'research'"]),
        ({"chat_id": 1.5}, ["Entry 1", "int or a str"]),
        ({"chat_id": None, "prerequisites": []}, ["Entry 1", "no `chat_id`"]),
        ({"recipient": None}, ["'last'", "no `recipient`"]),
        ({"sender": "ann"}, ["'last'", "ConversableAgent"]),
        ({"summary_method": "reflection"}, ["'last'", "'reflection'", "reflection_with_llm"]),
        ({"summary_args": {"summary_prompt": 3}}, ["'last'", "summary_prompt"]),
        ({"timeout": 0}, ["'last'", "timeout"]),
        ({"when": True}, ["'last'", "callable"]),
        ({"max_turns": "2"}, ["'last'", "whole number"]),
        ({"carryover": 7}, ["'last'", "carryover"]),
        ({"output_type": object()}, ["'last'", "output_type"]),
        ({"message": "on {topc}"}, ["'last'", "Did you mean 'topic'"]),
    ],
)
def test_a_bad_entry_is_named_before_any_call(lab, keys, words):
    user, bot = lab.plain("user"), lab.bot("bot")
    queue = [entry(user, bot, chat_id="research"), entry(user, bot, chat_id="last", prerequisites=[]) | keys]
    with pytest.raises(ConfigError) as caught:
        initiate_chats(queue, inputs={"topic": "tides"})
    assert [word for word in words if word not in str(caught.value)] == []
    assert lab.calls == 0


def test_a_summary_that_no_model_could_write_is_refused_before_any_call(lab):
    last = entry(lab.plain("a"), lab.plain("b"), summary_method="reflection_with_llm")
    with pytest.raises(ConfigError, match=r"Chat 1: .*needs a model"):
        initiate_chats([entry(lab.plain("user"), lab.bot("bot")), last])
    assert lab.calls == 0


def test_a_nested_agent_without_a_model_name_is_refused_before_any_call(lab):
    user, front = lab.plain("user"), lab.plain("front")
    inner = lab.plain("inner", llm_config={"config_list": [{"base_url": lab.url, "api_key": "k"}]})
    front.register_nested_chats([{"recipient": inner}], trigger=user)
    with pytest.raises(ConfigError, match=r"Chat 1, agent 'inner'.*model"):
        initiate_chats([entry(user, lab.bot("bot")), entry(user, front)])
    assert lab.calls == 0


@pytest.mark.parametrize(
    "options",
    [
        {"max_concurrency": 0},
        {"on_error": "ignore"},
        {"run_id": ""},
        {"scope": "a\nb"},
        {"budget": 5},
        {"session": "s"},
    ],
)
def test_a_bad_option_is_named(lab, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        initiate_chats([entry(lab.plain("user"), lab.bot("bot"))], **options)


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match="max_concurency"):
        initiate_chats([], max_concurency=2)


def test_a_misspelt_key_warns(lab):
    with pytest.warns(UserWarning, match="Did you mean 'prerequisites'"):
        make_plan([entry(lab.plain("a"), lab.plain("b"), prerequisite=[1])], is_async=True)


def test_a_long_cycle_is_printed_in_short(lab):
    a, b = lab.plain("a"), lab.plain("b")
    queue = [entry(a, b, chat_id=n, prerequisites=[(n + 1) % 5000]) for n in range(5000)]
    with pytest.raises(ConfigError, match=r"0 -> 1 -> .*more.* -> 4999 -> 0") as caught:
        initiate_chats(queue)
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("is_async", "keys", "mode"),
    [
        (True, {}, "chain"),
        (True, {"chat_id": 1}, "graph"),
        (False, {"chat_id": 1}, "chain"),
        (False, {"prerequisites": []}, "graph"),
    ],
)
def test_chain_or_graph(is_async, keys, mode):
    a, b = agentflow.ConversableAgent("a"), agentflow.ConversableAgent("b")
    assert make_plan([entry(a, b, **keys)], is_async=is_async).graph.mode == mode


PIECES = {"{name}": None, "{{name}}": "{name}", '{"k": 1}': '{"k": 1}', "{ }": "{ }", "{0}": "{0}", "é": "é"}


@given(st.lists(st.sampled_from(sorted(PIECES))), st.text() | st.just("{name}"))
def test_inputs_fill_only_named_places_and_only_once(pieces, value):
    assert filled(" ".join(pieces), {"name": value}) == " ".join(PIECES[piece] or value for piece in pieces)


@pytest.mark.parametrize(
    ("is_async", "right", "wrong", "hint"),
    [
        (True, "research", "reserch", "Did you mean 'research'"),
        (True, "research", 0, ""),
        (False, 0, "research", "positions"),
    ],
)
def test_an_exclusion_that_names_no_chat_warns(lab, is_async, right, wrong, hint):
    def plan(excluded):
        user, bot = lab.plain("user"), lab.plain("bot")
        last = entry(user, bot, chat_id="last", finished_chat_indexes_to_exclude_from_carryover=[excluded])
        return make_plan([entry(user, bot, chat_id="research"), last], is_async=is_async)

    plan(right)  # warnings are errors here
    with pytest.warns(UserWarning, match=f"Chat 'last': {wrong!r} .* names no chat.*{hint}"):
        plan(wrong)


def test_a_queue_warns_of_one_unknown_exclusion_however_many_it_has(lab):
    user, bot = lab.plain("user"), lab.plain("bot")
    queue = [entry(user, bot, chat_id=name, finished_chat_indexes_to_exclude_from_carryover=range(9)) for name in "abc"]
    with pytest.warns(UserWarning, match="Chat 'a': 0 ") as warned:
        make_plan(queue, is_async=True)
    assert len(warned) == 1


def test_an_exclusion_may_be_any_number_that_equals_a_position(lab):
    user, bot = lab.plain("user"), lab.plain("bot")
    queue = [entry(user, bot), entry(user, bot, finished_chat_indexes_to_exclude_from_carryover=[Fraction(0)])]
    plan = make_plan(queue, is_async=False)  # warnings are errors here
    assert plan.carryover(1, {0: ChatResult(summary="left out")}) == []
