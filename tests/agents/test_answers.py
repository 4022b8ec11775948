"""The stop word and a model's thoughts, in summaries, at a chat's end, in code and in the choice of a speaker."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agentflow
from tests.store.runs import plain
from tests.support.lab import contents, entry


@pytest.mark.parametrize(
    ("text", "summary"),
    [
        ("Status: TERMINATED. Run PG_TERMINATE_BACKEND(42).", None),
        ("Either side may TERMINATE the lease.", None),
        ('{"action": "TERMINATE"}', None),
        ("Set AUTO_TERMINATE", None),
        ("Set AUTO-TERMINATE", None),
        ("done TERMINATE", "done "),
        ("We TERMINATE it. TERMINATE.\n", "We TERMINATE it. .\n"),
        ("one\r\nTERMINATE\r\ntwo", "one\r\n\r\ntwo"),
        ("完成TERMINATE", "完成"),
        ("<think>Hm. TERMINATE?</think>\n\n42", "42"),
        ("Hm.\n</think>\n\n42", "42"),
        ("Hm.</think>42", "42"),
        ("<think>Hm, and then", ""),
        ("So:\n<think>a ``` b</think>\n42\n<think>c</think>", "So:\n\n42\n"),
        ("Models write <think> and </think> around thoughts.", None),
        ("It ends with `</think>`, or </think> in short.", None),
        ('{"end": "the</think>tag"}', None),
        ("```xml\n<think>\nx\n</think>\n```", None),
    ],
)
def test_a_summary_loses_only_thoughts_and_the_closing_stop_word(lab, text, summary):
    user, bot = lab.plain("user"), lab.plain("bot", default_auto_reply=text)
    [result] = agentflow.initiate_chats([entry(user, bot)])
    assert (result.summary, contents(result)[-1]) == (text if summary is None else summary, text)


@given(st.lists(st.sampled_from(["<think>", "</think>", "TERMINATE", "D", "\n", " ", "```", '"', "."])).map("".join))
def test_text_is_only_ever_taken_out(text):
    [result] = agentflow.initiate_chats([entry(plain("user"), plain("bot", default_auto_reply=text))])
    letters = iter(text)
    assert all(letter in letters for letter in result.summary)
    assert "think>" in text or result.summary.count("TERMINATED") == text.count("TERMINATED")


def test_a_models_summary_has_no_thoughts(lab):
    bot = lab.bot("bot", "hello", "<think>Hm.</think>A greeting.")
    [result] = agentflow.initiate_chats([entry(lab.plain("user"), bot, summary_method="reflection_with_llm")])
    assert result.summary == "A greeting."


def test_a_stop_word_in_thoughts_ends_nothing(lab):
    user = lab.plain("user", default_auto_reply="on", is_termination_msg=lambda m: "TERMINATE" in m["content"])
    bot = lab.bot("bot", "<think>Not TERMINATE yet.</think>one", "TERMINATE")
    assert len(user.initiate_chat(bot, message="go", silent=True).chat_history) == 4


def test_the_stop_word_after_thoughts_ends_the_chat(lab):
    result = lab.plain("user").initiate_chat(lab.bot("bot", "<think>Done.</think>\nTERMINATE"), message="go")
    assert (result.stop_reason, lab.calls) == ("termination_message", 1)


@pytest.mark.parametrize("config", [{"use_docker": False, "work_dir": "."}, {"executor": "commandline-local"}])
@pytest.mark.parametrize("start", ["<think>\n", ""])
def test_code_in_thoughts_is_not_run(lab, config, start):
    text = f"{start}Perhaps\n```sh\ntouch draft\n```\nNo.\n</think>\n```sh\necho '</think>'\n```"
    reply = lab.plain("runner", code_execution_config=config).generate_reply([{"role": "user", "content": text}])
    assert reply.endswith("</think>\n") and not Path("draft").exists()


@pytest.mark.parametrize(
    ("names", "answer", "speaker"),
    [
        (["writer", "senior-writer"], "senior-writer", "senior-writer"),
        (["writer", "senior-writer"], "It is senior-writer's turn.", "senior-writer"),
        (["writer", "senior_writer"], "Senior Writer, please.", "senior_writer"),
        (["planner", "tester"], "**Tester**", "tester"),
        (["Tester", "tester"], "tester", "tester"),
        (["Writer", "Critic"], "Critic, since the writer has spoken.", "Critic"),
        (["planner", "tester"], "下一位是tester吧", "tester"),
        (["作家", "评论家"], "下一位是评论家发言", "评论家"),
        (["planner", "tester"], "<think>planner has spoken</think>tester", "tester"),
    ],
)
def test_a_speaker_is_found_at_the_first_try(lab, names, answer, speaker):
    team = [lab.plain("user"), *(lab.plain(name, default_auto_reply="here") for name in names)]
    group = agentflow.GroupChat(team, max_round=2)
    manager = agentflow.GroupChatManager(group, llm_config=lab.config("chair", lambda _: answer))
    team[0].initiate_chat(manager, message="go", silent=True)
    assert (group.messages[-1]["name"], lab.calls) == (speaker, 1)
