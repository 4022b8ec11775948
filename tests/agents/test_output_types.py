from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator

from agentflow import InvalidOutput
from tests.store.runs import plain


class Repeating:
    def __init__(self, text):
        self.text = text

    async def complete(self, request):
        return self.text


def parsed(wanted, text):
    return plain("bot", llm_config={"model_client": Repeating(text)}).ask("Well?", output_type=wanted).output


@pytest.mark.parametrize(
    ("wanted", "text", "value"),
    [
        (int, "3\nTERMINATE", 3),
        (Literal["yes", "no"], "yes", "yes"),
        (str, '{"value": "</think> TERMINATE"}', "</think> TERMINATE"),
        (dict[str, int], '<think>Maybe {"a": 0}?</think>{"a": 1}', {"a": 1}),
        (dict[str, int], 'As [1] says, it is {"a": 1}.', {"a": 1}),
        (dict[str, int], 'For {name}: {"a": 1}\nI left out {colour} and {}.', {"a": 1}),
        (dict[str, str], 'Not {"a": 1} but {"a": "}"}.', {"a": "}"}),
        (list[int], "The numbers: [1, 2]. Done.", [1, 2]),
        (list[dict[str, int]], 'Here.\n[{"a": 1}]', [{"a": 1}]),
        (list[Decimal], "[12345678901234567.89, 0.5]", [Decimal("12345678901234567.89"), Decimal("0.5")]),
        (list[Any], "[0.10000000000000000001]", [0.1]),
    ],
)
def test_a_clear_answer_is_read(wanted, text, value):
    assert parsed(wanted, text) == value


@pytest.mark.parametrize(
    ("wanted", "text"),
    [
        (list[int], "I cannot answer. See [1]."),
        (str, "I cannot answer."),
        (dict[str, int], '{"a": 1, "a": 2}'),
        (Literal["yes", "no"], "maybe"),
        (dict[str, int], '<think>Maybe {"a": 0}'),
    ],
)
def test_what_is_no_answer_is_refused(wanted, text):
    with pytest.raises(InvalidOutput, match="not JSON"):
        parsed(wanted, text)


def test_two_answers_are_not_guessed_between():
    with pytest.raises(InvalidOutput, match="several"):
        parsed(dict[str, int], 'Either {"a": 1} or {"a": 2}.')


@given(st.lists(st.sampled_from(["{", "}", "[", "]", '"a"', ":", "1e9999999999999999999", "1.5", "```\n", "</think>"])))
def test_any_text_gives_a_value_or_an_invalid_output(pieces):
    with suppress(InvalidOutput):
        assert isinstance(parsed(list[Decimal], "".join(pieces)), list)


def test_whatever_a_validator_raises_goes_back_to_the_model(lab):
    code = Annotated[str, AfterValidator(lambda city: {"Oslo": "OSL"}[city])]
    bot = lab.bot("bot", '{"value": "Atlantis"}', '{"value": "Oslo"}')
    result = lab.plain("user").initiate_chat(bot, message="Where?", max_turns=1, output_type=code)
    assert result.output == "OSL" and "KeyError: 'Atlantis'" in lab.requests["bot"][1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("wanted", "text"),
    [
        (int, "true"),
        (float, "NaN"),
        (float, '{"value": "inf"}'),
        (dict[str, float], '{"a": -Infinity}'),
        (dict[str, list[int | None]], '{"a": [1, false]}'),
        (list[Any], "[1e999]"),
    ],
)
def test_an_answer_never_becomes_a_value_that_the_model_did_not_send(wanted, text):
    with pytest.raises(InvalidOutput, match=r"finite|true or false"):
        parsed(wanted, text)
