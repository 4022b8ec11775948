import copy
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import agentflow
from agentflow import Agent, ConversableAgent, GroupChat, GroupChatManager
from tests.support.lab import contents, tool_calls

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def test_everyone_hears_each_message_and_the_given_list_is_filled(lab):
    user, a, b, messages = lab.plain("user"), lab.bot("a"), lab.bot("b"), []
    manager = GroupChatManager(GroupChat([user, a, b], messages, 3, speaker_selection_method="round_robin"))
    result = user.initiate_chat(manager, message="go")
    assert contents(result) == [m["content"] for m in messages] == ["go", "a(go)", "b(a(go))"]
    assert [m["role"] for m in a.chat_messages[manager]] == ["user", "assistant", "user"]
    assert (result.stop_reason, manager.last_speaker) == ("max_round", b)


def test_the_reason_for_ending_is_reported(lab, team):
    by_manager = team(9, manager={"is_termination_msg": lambda m: m["name"] == "a"})
    assert (by_manager.chat(max_turns=5).stop_reason, by_manager.speakers) == ("termination_message", ["user", "a"])
    by_member = team(9)
    by_member.b.update_max_consecutive_auto_reply(1)
    assert (by_member.chat().stop_reason, len(by_member.speakers)) == ("max_consecutive_auto_reply", 5)


def test_each_turn_gets_its_own_rounds(team):
    t = team(2)
    t.chat(max_turns=2)
    assert t.speakers == ["user", "a", "user", "a"]


def test_the_summary_is_of_the_group_whoever_started_it(lab, team):
    t, outsider = team(), lab.plain("outsider")
    result = outsider.initiate_chat(t.manager, message="go")
    assert (contents(result), result.summary) == (["go"], "a(ok)")
    outsider.initiate_chat(t.manager, message="go", summary_method="reflection_with_llm")
    assert [m["content"] for m in lab.requests["a"][-1]["messages"]][:3] == ["go", "ok", "a(ok)"]


def test_introductions_reach_members_but_not_the_groups_messages(lab, team):
    t = team(2, send_introductions=True)
    t.chat()
    assert "b: You are b." in lab.requests["a"][0]["messages"][1]["content"]
    assert t.speakers == ["user", "a"]


def test_images_reach_the_members(lab, team):
    content = [{"type": "text", "text": "look"}, IMAGE]
    team(2).chat({"content": content})
    assert lab.requests["a"][0]["messages"][-1]["content"] == content


def test_silent_covers_the_group_and_each_message_is_printed_once(team, capsys):
    team(chair=["a", "b"], select_speaker_auto_verbose=True).chat(silent=True)
    assert capsys.readouterr().out == ""
    team().chat()
    assert capsys.readouterr().out.count("b(a(go))") == 1
    team(manager={"silent": True}).chat()
    assert "a(go)" not in capsys.readouterr().out


def test_each_message_is_one_event(team):
    events = []
    agentflow.initiate_chats([team(send_introductions=True).entry()], on_event=events.append)
    assert [event.sender for event in events if event.type == "message"] == ["user", "a", "b"]


def test_the_admin_takes_over_after_an_interrupt(team):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    t = team(2, admin_name="b")
    t.a.register_reply(Agent, interrupt)
    t.chat()
    assert t.speakers == ["user", "b"]


def test_a_typed_output_comes_from_the_last_answer_or_else_from_a_model(lab, team):
    class Verdict(BaseModel):
        score: int

    t = team()
    lab.config("b", '{"score": 3}')
    assert (t.chat(output_type=Verdict).output, lab.calls) == (Verdict(score=3), 2)
    lab.config("a", "prose", '{"score": 4}')
    assert t.chat(output_type=Verdict).output == Verdict(score=4)


def test_a_group_answers_as_a_nested_chat(lab, team):
    t, visitor, front = team(), lab.plain("visitor"), lab.plain("front")
    front.register_nested_chats([{"sender": t.user, "recipient": t.manager}], trigger=visitor)
    assert visitor.initiate_chat(front, message="go", max_turns=1).summary == "b(a(go))"


def test_a_manager_may_override_run_chat_but_has_no_tools(lab, team):
    class Announcing(GroupChatManager):
        def run_chat(self, messages=None, sender=None, config=None):
            return super().run_chat([{"role": "user", "content": "changed"}], sender, config)

    t = team()
    manager = Announcing(t.group)
    assert t.user.initiate_chat(manager, message="go").summary == "b(a(go))"
    manager.replace_reply_func(GroupChatManager.run_chat, Announcing.run_chat)
    assert t.user.initiate_chat(manager, message="go").summary == "b(a(changed))"
    with pytest.raises(ValueError, match="no tools"):
        GroupChatManager(t.group, llm_config=lab.config("chair") | {"functions": [{"name": "f"}]})


def test_reset_empties_the_group_and_a_deep_copy_stands_alone(team):
    t = team()
    t.chat()
    twin = copy.deepcopy(t.group)
    t.manager.reset()
    assert (t.group.messages, len(twin.messages)) == ([], 3)


@pytest.mark.parametrize(
    ("typed", "group", "a_hears"),
    [
        ("clear history then go", ["then go"], ["then go"]),
        ("go CLEAR HISTORY 1.", ["b(a(go))", "go"], ["b(a(go))", "go"]),
        ("clear history a on", ["go", "a(go)", "b(a(go))", "on"], ["on"]),
    ],
)
def test_a_person_clears_the_history(lab, team, typed, group, a_hears):
    lab.keyboard(typed)
    t = team(4, enable_clear_history=True)
    t.user.human_input_mode = "ALWAYS"
    t.chat()
    assert [m["content"] for m in t.group.messages] == group
    assert [m["content"] for m in t.a.chat_messages[t.manager]] == a_hears


def test_neither_a_model_nor_a_tool_clears_the_history(lab, team):
    t = team(4, enable_clear_history=True)
    lab.config("a", "clear history")
    lab.config("b", tool_calls(("read", {})) | {"content": "clear history"})
    t.user.register_function({"read": lambda: "clear history"})
    t.chat()
    assert t.speakers == ["user", "a", "b", "user"]


@given(st.lists(st.sampled_from(["clear", "history", "HISTORY.", "a", "a,", "2", "²", "9" * 30]) | st.text()))
def test_clearing_never_fails_and_never_invents_words(words):
    group = GroupChat([ConversableAgent("a")])
    text = " ".join(words)
    left = GroupChatManager(group).clear_agents_history({"content": text}, group)
    assert set(left.split()) <= set(text.split())


@pytest.mark.anyio
async def test_saved_messages_are_resumed_by_new_agents(lab, team):
    first, second = team(), team(2)
    lab.config("b", "so far TERMINATE")
    first.chat()
    saved = first.manager.messages_to_string(first.group.messages)
    agent, message = await second.manager.a_resume(saved, remove_termination_string=" TERMINATE")
    result = await agent.a_initiate_chat(second.manager, message=message, clear_history=False)
    assert agent is second.b
    assert contents(result) == ["go", "a(go)", "so far", "ok"]
    assert second.speakers == ["user", "a", "b", "user"]


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ("[{", "not JSON"),
        ([], "at least one"),
        (json.dumps(["hi"]), "message dict"),
        ([{"name": "a"}], "no `content`"),
        ([{"name": "stranger", "content": "hi"}], "'stranger'"),
    ],
)
def test_bad_saved_messages_are_refused_and_nothing_is_lost(team, saved, words):
    t = team()
    t.chat()
    with pytest.raises(ValueError, match=words):
        t.manager.resume(saved)
    assert t.speakers == ["user", "a", "b"]


@pytest.mark.parametrize("method", ["last_msg", "last_answer", "reflection_with_llm"])
def test_a_managers_talk_with_one_agent_is_summed_up_without_the_earlier_group(team, lab, method):
    (t := team()).chat()
    keys = {"clear_history": False, "max_turns": 1, "summary_method": method, "summary_args": {"summary_prompt": "?"}}
    result = t.manager.initiate_chat(lab.bot("editor"), message="edit", **keys)
    assert result.summary == ("editor(?)" if method == "reflection_with_llm" else "editor(edit)")
    assert "a(go)" not in str(lab.requests["editor"])


def test_a_copy_of_a_group_shares_its_messages_until_it_is_given_others(team):
    (t := team()).chat()
    twin = copy.copy(t.group)
    assert twin.messages is t.group.messages
    twin.messages = []
    assert (len(t.group.messages), twin.messages) == (3, [])


def test_a_run_chat_of_ones_own_can_set_the_last_speaker(team):
    t = team()
    t.manager._last_speaker = t.b
    assert t.manager.last_speaker is t.b


@pytest.mark.parametrize(
    ("manager", "keys", "names"), [({}, {}, ["a", "b"]), ({"silent": True}, {}, []), ({}, {"silent": True}, [])]
)
def test_the_next_speaker_is_announced(team, capsys, manager, keys, names):
    team(manager=manager).chat(**keys)
    assert re.findall(r"\n\nNext speaker: (.*)\n\n", capsys.readouterr().out) == names
