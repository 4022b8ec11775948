"""What counts as a yes, and what happens to an answer that is unclear."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agentflow
from agentflow.testing import ScriptedModel, tool_call
from tests.runtime.test_behaviour import payment
from tests.store.runs import plain, sql
from tests.support.lab import contents, entry

YES = ["y", " YES! ", "Yes, go ahead", "yes please", "okay", "Sure", "OK, thanks.", "I approve", "Looks good - do it"]
NO = ["n", "No.", "no: yes, but later", "No, too dear", "no thanks", "Denied", "don\u2019t", "of course not", "exit"]
UNCLEAR = ["", "please", "Yes, but only half", "yes?", "yes no", "ok 50", "not sure", "no problem", "I don't know"]


def outcome(answer):
    """What the model is told of its call, or None if the person is asked again."""

    async def pay() -> str:
        return "paid"

    answers = ["no", answer]
    user, bot = plain("user"), plain("bot", llm_config=ScriptedModel(tool_call("pay"), "ok").llm_config)
    agentflow.register_function(pay, caller=bot, executor=user, description="Pay.", needs_approval=True)
    [result] = agentflow.initiate_chats([entry(user, bot, max_turns=2)], human=lambda _: answers.pop())
    return contents(result)[2] if answers else None


@pytest.mark.parametrize("text", [*YES, *NO, *UNCLEAR, "yesterday", "now", "n/a"])
def test_an_answer_is_a_yes_a_refusal_or_unclear(text):
    told = outcome(text)
    assert (told is not None, told == "paid") == (text in YES + NO, text in YES)


@given(st.sampled_from(YES), st.sampled_from(["but", "if", "not", "half", "5"]), st.text())
def test_a_yes_with_more_to_it_never_approves(yes, word, rest):
    assert outcome(f"{yes} {word} {rest}") is None


@given(st.text())
def test_any_reason_can_follow_a_no(reason):
    assert reason.strip() in outcome(f"no: {reason}") != "paid"


@pytest.mark.parametrize("way", ["keyboard", "human", "override"])
@pytest.mark.parametrize(("last", "paid"), [("Sure", [5]), ("no, too dear", [])])
def test_an_unclear_answer_is_asked_again(lab, way, last, paid):
    answers, user, options = ["Yes, but only half", last], lab.plain("user"), {}
    if way == "keyboard":
        lab.keyboard(*answers)
    elif way == "human":
        options["human"] = lambda question: answers["neither" in question.prompt]
    else:
        user.get_human_input = lambda prompt: answers["neither" in prompt]
    [result] = agentflow.initiate_chats(payment(lab, transfers := [], user)["pay"], **options)
    assert transfers == paid
    assert contents(result)[2].endswith("paid" if paid else last)


def test_a_callback_that_is_never_clear_refuses_in_the_end(lab):
    asked = []
    queue = payment(lab, transfers := [])["pay"]
    [result] = agentflow.initiate_chats(queue, human=lambda question: asked.append(question) or "too dear")
    assert (transfers, len(asked)) == ([], 5)
    assert contents(result)[2].endswith("too dear")


@pytest.mark.parametrize("answer", ["Sure", "Yes, but only half"])
def test_a_refusal_that_the_first_release_recorded_stays_one(lab, answer):
    queue = payment(lab, transfers := [])["pay"]
    agentflow.initiate_chats(queue, store="runs.db", run_id="r", human=lambda _: "no: ANSWER")
    # That release recorded every answer as it came.
    assert sql("runs.db", f"UPDATE effects SET data = replace(data, 'no: ANSWER', '{answer}') RETURNING 1")
    queue = payment(lab, transfers)["pay"]
    [result] = agentflow.initiate_chats(queue, store="runs.db", run_id="r", on_change="rerun", human=pytest.fail)
    assert transfers == []
    assert contents(result)[2].endswith(answer)
