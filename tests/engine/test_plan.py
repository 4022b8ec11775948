import asyncio
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agentflow
from agentflow import ConfigError, initiate_chats
from tests.store.runs import plain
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


NEAR_MISSES = [
    ({"prerequisite": [0]}, "prerequisites"),
    ({"depends_on": 0}, "prerequisites"),
    ({"response_model": int}, "output_type"),
    ({"maxTurns": 2}, "max_turns"),
    ({"clear_histroy": False}, "clear_history"),
    ({"wehn": bool}, "when"),
    ({"budget": agentflow.Budget(usd=1)}, "Pass it to initiate_chats"),
]


@pytest.mark.parametrize(("keys", "words"), NEAR_MISSES)
def test_a_near_miss_is_refused_before_any_call(lab, keys, words):
    user, bot = lab.plain("user"), lab.bot("bot")
    for start in (
        lambda: initiate_chats([entry(user, bot), entry(user, bot, **keys)]),
        lambda: initiate_chats([entry(user, bot), entry(user, bot, lambda *_: "hi", **keys)]),
        lambda: user.initiate_chat(bot, message="hi", max_turns=1, **keys),
        lambda: user.register_nested_chats([{"recipient": bot, **keys}], trigger=bot),
    ):
        with pytest.raises(ConfigError, match=words):
            start()
    assert lab.calls == 0


@pytest.mark.parametrize(
    "keys",
    [{"work_dir": "x", "summary_prompt": "Sum up."}, {"prerequisite": []}, {"clear_histroy": True}, {"max_turn": 1}],
)
def test_a_stray_key_whose_loss_changes_nothing_passes(lab, keys):
    assert initiate_chats([entry(lab.plain("user"), lab.bot("bot", "ok"), **keys)])[0].summary == "ok"


def test_context_may_look_like_a_key(lab):
    keys = {"prerequisite": "Algebra", "recipients": ["Ann"], "budget": 500, "scope": "all"}
    chat = entry(lab.plain("user"), lab.bot("bot"), lambda _, __, context: context["prerequisite"], **keys)
    assert initiate_chats([chat])[0].chat_history[0]["content"] == "Algebra"


def test_a_long_cycle_is_printed_in_short(lab):
    a, b = lab.plain("a"), lab.plain("b")
    queue = [entry(a, b, chat_id=n, prerequisites=[(n + 1) % 5000]) for n in range(5000)]
    with pytest.raises(ConfigError, match=r"0 -> 1 -> .*more.* -> 4999 -> 0") as caught:
        initiate_chats(queue)
    assert len(str(caught.value)) < 400


def start(is_async, queue, **options):
    return asyncio.run(agentflow.a_initiate_chats(queue, **options)) if is_async else initiate_chats(queue, **options)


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
    start(is_async, [entry(plain("a"), plain("b"), **keys)], store="runs.db", run_id="r")
    assert asyncio.run(agentflow.Store("runs.db").load("r")).spec.mode == mode


PIECES = {"{name}": None, "{{name}}": "{name}", '{"k": 1}': '{"k": 1}', "{ }": "{ }", "{0}": "{0}", "é": "é"}


@given(st.lists(st.sampled_from(sorted(PIECES))), st.text() | st.just("{name}"))
def test_inputs_fill_only_named_places_and_only_once(pieces, value):
    [result] = initiate_chats([entry(plain("a"), plain("b"), " ".join([*pieces, "."]))], inputs={"name": value})
    assert result.chat_history[0]["content"] == " ".join([*(PIECES[piece] or value for piece in pieces), "."])


@pytest.mark.parametrize(
    ("is_async", "right", "wrong", "hint"),
    [
        (True, "research", "reserch", "Did you mean 'research'"),
        (True, "research", 0, ""),
        (False, 0, "research", "positions"),
        (False, 0, 2, "positions"),
    ],
)
def test_an_exclusion_that_names_no_chat_is_refused(lab, is_async, right, wrong, hint):
    def plan(excluded):
        user, bot = lab.plain("user"), lab.plain("bot")
        last = entry(user, bot, chat_id="last", finished_chat_indexes_to_exclude_from_carryover=[excluded])
        return start(is_async, [entry(user, bot, chat_id="research"), last])

    plan(right)
    with pytest.raises(ConfigError, match=f"Chat 'last': {wrong!r} .* names no chat.*{hint}"):
        plan(wrong)


def test_an_id_that_a_chain_would_take_for_a_later_position_is_refused(lab):
    user, bot = lab.plain("user"), lab.plain("bot")
    last = entry(user, bot, chat_id=2, finished_chat_indexes_to_exclude_from_carryover=[1])
    with pytest.raises(ConfigError, match="That chat's is 0"):
        start(False, [entry(user, bot, chat_id=1), last])


def test_a_nested_exclusion_that_names_no_chat_is_refused_at_once(lab):
    nested = [{"recipient": lab.plain("a"), "finished_chat_indexes_to_exclude_from_carryover": ["hr"]}]
    with pytest.raises(ConfigError, match="names no chat"):
        lab.plain("front").register_nested_chats(nested, trigger="user")


def test_an_exclusion_may_be_any_number_that_equals_a_position(lab):
    user, bot = lab.plain("user"), lab.plain("bot", default_auto_reply="left out")
    queue = [entry(user, bot), entry(user, bot, finished_chat_indexes_to_exclude_from_carryover=[Fraction(0)])]
    assert initiate_chats(queue)[1].chat_history[0]["content"] == "hi"  # warnings are errors here
