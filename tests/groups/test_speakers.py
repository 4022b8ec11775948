import dataclasses
import random
from itertools import pairwise

import pytest

import agentflow
from agentflow import GroupChat, GroupChatManager
from tests.support.lab import CALL_COST, paid, tool_calls


def test_a_model_is_asked_again_until_it_names_one_speaker(lab, team):
    t = team(
        2,
        chair=["hmm", "a or b", "Next: **b**."],
        select_speaker_prompt_template="Pick from {agentlist}",
        select_speaker_auto_none_template="none",
        select_speaker_auto_multiple_template="several",
    )
    result = t.chat()
    assert t.speakers == ["user", "b"]
    system, *asked = [message["content"] for message in lab.requests["chair"][-1]["messages"]]
    assert "a: You are a.\nb: You are b." in system
    assert asked == ["go", "Pick from ['user', 'a', 'b']", "hmm", "none", "a or b", "several"]
    assert paid(result) == round(4 * CALL_COST, 6)


def test_after_the_last_retry_the_next_in_turn_speaks(lab, team):
    t = team(2, chair=[lambda _: "nobody"], max_retries_for_selecting_speaker=1)
    t.chat()
    assert (t.speakers, len(lab.requests["chair"])) == (["user", "a"], 2)


def test_the_group_may_have_a_model_of_its_own_for_picking(lab, team):
    t = team(2, chair=["a"], select_speaker_auto_llm_config={"config_list": [lab.config("picker", "b")]})
    assert paid(t.chat()) == round(2 * CALL_COST, 6)
    assert (t.speakers, lab.requests["chair"]) == (["user", "b"], [])


def test_a_person_picks_by_number_or_name(lab, team):
    lab.keyboard("3", "7", "a", "", "?", "?")
    t = team(5, speaker_selection_method="manual")
    assert t.chat().human_input == []
    assert t.speakers == ["user", "b", "a", "b", "user"]


def test_a_random_speaker_does_not_repeat_when_told_not_to(team):
    random.seed(1)
    t = team(20, speaker_selection_method="random", allow_repeat_speaker=False)
    t.chat()
    assert all(one != other for one, other in pairwise(t.speakers))
    assert t.speakers != (["user", "a", "b"] * 7)[:20]


def test_transitions_bind_the_model_and_a_dead_end_ends_the_chat(lab):
    user, a, b, c = lab.plain("user"), lab.bot("a"), lab.bot("b"), lab.bot("c")
    graph = {"allowed_or_disallowed_speaker_transitions": {user: [a], a: [b, c]}, "speaker_transitions_type": "allowed"}
    group = GroupChat([user, a, b, c], [], **graph)
    result = user.initiate_chat(GroupChatManager(group, llm_config=lab.config("chair", "user", "c")), message="go")
    assert (result.summary, result.stop_reason) == ("c(a(go))", "no_eligible_speaker")
    assert "['b', 'c']" in lab.requests["chair"][0]["messages"][-1]["content"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_returns_an_agent_a_method_or_none(team, is_async):
    def choose(last, group):
        return {"user": group.agent_by_name("b"), "b": "auto"}.get(last.name)

    async def a_choose(last, group):
        return choose(last, group)

    t = team(9, chair=["a"], speaker_selection_method=a_choose if is_async else choose)
    t.chat()
    assert t.speakers == ["user", "b", "a"]


@pytest.mark.parametrize(("choice", "words"), [(5, "no agent of the group"), ("a", "round_robin or a function")])
def test_a_bad_choice_is_named(team, choice, words):
    with pytest.raises(ValueError, match=words):
        team(speaker_selection_method=lambda *_: choice).chat()


def test_a_call_goes_to_the_agent_that_can_run_it_and_fails_if_none_can(lab, team):
    t = team(3)
    lab.config("a", tool_calls(("ping", {})), tool_calls(("ping", {})))
    with pytest.raises(ValueError, match="can run ping"):
        t.chat()
    t.user.register_function({"ping": lambda: "pong"})
    assert t.chat().summary == "pong"
    assert t.speakers == ["user", "a", "user"]


@pytest.mark.anyio
async def test_a_subclass_decides_in_sync_and_async_chats(team):
    @dataclasses.dataclass
    class Backwards(GroupChat):
        step: int = -1

        def select_speaker(self, last_speaker, selector):
            in_turn = super().select_speaker(last_speaker, selector)
            return self.agents[(self.agents.index(in_turn) - 1 + self.step) % 3]

    class Fixed(Backwards):
        async def a_select_speaker(self, last_speaker, selector):
            return self.agents[1]

    for cls, when_async in [(Backwards, ["user", "b", "a"]), (Fixed, ["user", "a", "a"])]:
        t = team(cls=cls)
        t.chat()
        assert t.speakers == ["user", "b", "a"]
        await agentflow.a_initiate_chats([t.entry()])
        assert t.speakers == when_async


@pytest.mark.parametrize(
    "options",
    [
        {"max_round": "3"},
        {"allow_repeat_speaker": "yes"},
        {"max_retries_for_selecting_speaker": -1},
        {"speaker_transitions_type": "both"},
        {"select_speaker_message_template": ""},
        {"select_speaker_transform_messages": print},
        {"messages": "hello"},
    ],
)
def test_a_bad_option_is_named(lab, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GroupChat([lab.plain("a"), lab.plain("b")], **options)


def test_transitions_need_their_type_and_exclude_allow_repeat_speaker(lab):
    a, b = lab.plain("a"), lab.plain("b")
    with pytest.raises(ValueError, match="speaker_transitions_type"):
        GroupChat([a, b], allowed_or_disallowed_speaker_transitions={a: [b]})
    with pytest.raises(ValueError, match="not both"):
        GroupChat([a, b], allowed_or_disallowed_speaker_transitions={a: [b]}, allow_repeat_speaker=True)


def test_the_helpers_know_nested_groups(lab, team):
    inner, twin = team(), lab.plain("a")
    group = GroupChat([twin, inner.manager])
    assert (group.agent_by_name("b"), group.agent_by_name("b", recursive=True)) == (None, inner.b)
    with pytest.raises(agentflow.AgentNameConflict):
        group.agent_by_name("a", recursive=True, raise_on_name_conflict=True)
    with pytest.raises(agentflow.UndefinedNextAgent):
        group.next_agent(twin, [inner.b])
