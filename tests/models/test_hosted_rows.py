"""What Together, Cerebras and Cohere refuse, in the words that their documents and their users report."""

import pytest

import agentflow
from tests.models.calling import error, new_model
from tests.models.test_contract import Verdict, agent, run, with_add
from tests.models.vendors import Vendor
from tests.support.lab import entry

pytestmark = pytest.mark.anyio

OVERFLOWS = [
    ("together", "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8192. Given: 9000"),
    ("together", "The input (9000 tokens) is longer than the model's context length (8192 tokens)."),
    ("openrouter", "Input length 9000 exceeds the maximum allowed input length of 8192 tokens."),
    ("cohere", "too many tokens: total number of tokens in the prompt cannot exceed 4081 - received 4292."),
    ("openai", "This model's maximum prompt length is 8192 but the request contains 9000 tokens."),
]


@pytest.mark.parametrize(("name", "words"), OVERFLOWS)
async def test_an_overflow_is_known_by_its_words(name, words):
    with Vendor(name, error(400, words)) as vendor, pytest.raises(agentflow.ContextOverflow):
        await run(entry(agent("user"), agent("bot", vendor.config())))


@pytest.mark.parametrize("name", ["cerebras", "cohere"])
async def test_beside_tools_a_schema_goes_in_the_prompt(name):
    with Vendor(name, '{"score": 7}') as vendor:
        result = await run(entry(*with_add(agent("bot", vendor.config()), agent("user")), output_type=Verdict))
    [seen] = vendor.seen
    assert result.output == Verdict(score=7) and "reasons" in seen.text


async def test_cohere_is_not_sent_what_it_lacks():
    with (
        Vendor("cohere", model=new_model("command-a")) as vendor,
        pytest.warns(UserWarning, match="`parallel_tool_calls`"),
    ):
        config = vendor.config(parallel_tool_calls=False, n=1, seed=3)
        await run(entry(*with_add(agent("bot", config), agent("user"))))
    assert {"parallel_tool_calls", "n", "seed"}.intersection(vendor.seen[0].body) == {"seed"}


async def test_a_parameter_that_is_refused_by_its_path_is_left_out():
    refusal = error(400, "body.presence_penalty: property 'body.presence_penalty' is unsupported")
    with (
        Vendor("cerebras", refusal, model=new_model("gpt-oss")) as vendor,
        pytest.warns(UserWarning, match="`presence_penalty`"),
    ):
        await run(entry(agent("user"), agent("bot", vendor.config(presence_penalty=0.5, temperature=0))))
    assert [sorted({"presence_penalty", "temperature"} & seen.body.keys()) for seen in vendor.seen] == [
        ["presence_penalty", "temperature"],
        ["temperature"],
    ]
