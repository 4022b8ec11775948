import asyncio
import enum
import json
from functools import partial
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from agentflow import ConversableAgent, ToolContext, register_function
from agentflow.function_utils import get_function_schema, load_basemodels_if_needed
from tests.support.lab import contents, tool_calls

pytestmark = pytest.mark.anyio

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Item(BaseModel):
    name: str
    size: Size = Size.SMALL


def order(item: Item, count: Annotated[int, Field(gt=0)] = 1, notes: list[str] | None = None) -> str:
    """Place an order."""
    return f"{count} {item.name} {item.size.value} {notes}"


def run(arguments, function=order):
    agent = ConversableAgent("runner")
    agent.register_for_execution(name="tool")(partial(function))  # a plain function would keep that name
    ok, result = agent.execute_function({"name": "tool", "arguments": arguments})
    return ok, result["content"]


@given(st.dictionaries(st.text(), JSON, max_size=4))
def test_any_object_is_parsed_as_it_is_and_when_encoded_twice(arguments):
    got, text = [], json.dumps(arguments)
    agent = ConversableAgent("runner", function_map={"tool": lambda **given: got.append(given)})
    for form in (text, json.dumps(text), arguments):
        agent.execute_function({"name": "tool", "arguments": form})
    assert got == [arguments] * 3


@given(st.text() | JSON.map(json.dumps) | st.dictionaries(st.sampled_from(["item", "count", "notes"]), JSON))
def test_any_arguments_give_a_result_or_an_error_for_the_model(arguments):
    ok, text = run(arguments)
    assert ok != text.startswith("Error: the arguments")


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ('{"item": {"name": "tea", "size": "l"}, "count": "2"}', "2 tea l None"),
        ('{"item": "{\\"name\\": \\"tea\\"}", "notes": "[\\"hot\\"]"}', "1 tea s ['hot']"),
        ('{"item": {"name": "a\nb"}, "count": null}', "1 a\nb s None"),
    ],
)
def test_arguments_whose_meaning_is_plain_work(arguments, result):
    assert run(arguments) == (True, result)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "item is missing"),
        ("{oops", "not valid JSON"),
        ("[1]", "not list"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ('{"item": {"name": "tea", "size": "xl"}}', "item.size: Input should be 's' or 'l'"),
        ('{"item": {"name": "tea"}, "count": 0}', "count: Input should be greater than 0"),
        ('{"item": {"name": "tea"}, "cuont": 1}', "no parameter 'cuont' (the parameters are: item, count, notes)"),
    ],
)
def test_bad_arguments_say_what_to_mend(arguments, words):
    ok, text = run(arguments)
    assert not ok and words in text


@pytest.mark.parametrize("arguments", ["", " ", "null", "{}", None])
def test_a_tool_with_no_parameters_takes_any_kind_of_nothing(arguments):
    assert run(arguments, lambda: [Item(name="é")]) == (True, '[{"name": "é", "size": "s"}]')


def test_the_schema_comes_from_type_hints_and_its_references_resolve():
    def tool(item: Item, unit: Annotated[Literal["kg", "lb"], "The unit"] = "kg", *, context: ToolContext) -> str: ...

    schema = get_function_schema(tool, description="Weigh")["function"]["parameters"]
    assert schema["required"] == ["item"]
    assert list(schema["properties"]) == ["item", "unit"]
    assert schema["properties"]["unit"] == {"enum": ["kg", "lb"], "type": "string", "default": "kg"} | {
        "description": "The unit"
    }
    assert schema["properties"]["item"]["properties"]["size"]["$ref"] == "#/$defs/Size"
    assert schema["$defs"]["Size"]["enum"] == ["s", "l"]
    with pytest.raises(TypeError, match=r"type hint.*: bare"):
        get_function_schema(lambda bare: 1, description="")


async def test_one_messages_calls_run_together_and_keep_their_order(lab):
    second_ended = asyncio.Event()

    async def first() -> str:
        await second_ended.wait()
        return "one"

    async def second() -> str:
        second_ended.set()
        raise KeyError

    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("first", {}), ("second", {}), ("third", {})), "TERMINATE")
    for tool in (first, second):
        register_function(tool, caller=bot, executor=user, description="A tool")
    await user.a_initiate_chat(bot, message="go")
    assert [(m["tool_call_id"], m["content"]) for m in lab.requests["bot"][1]["messages"][3:]] == [
        ("call_0", "one"),
        ("call_1", "Error: KeyError"),
        ("call_2", "Error: Function third not found."),
    ]


@pytest.mark.parametrize(("answer", "ran"), [("Yes.", True), ("no, too dear", False)])
def test_a_tool_that_needs_approval_runs_only_after_a_yes(lab, answer, ran):
    lab.keyboard(answer)
    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("order", {"item": {"name": "tea"}})), "TERMINATE")
    register_function(order, caller=bot, executor=user, needs_approval=True)
    result = contents(user.initiate_chat(bot, message="go"))[2]
    assert result == "1 tea s None" if ran else result.startswith("Error") and answer in result


def test_a_person_may_speak_over_a_call(lab):
    lab.keyboard("never mind", "exit")
    user = lab.plain("user", human_input_mode="ALWAYS", function_map={"boom": pytest.fail})
    user.initiate_chat(lab.bot("bot", tool_calls(("boom", {}))), message="go")
    assert [m["content"] for m in lab.requests["bot"][1]["messages"][3:]] == ["USER INTERRUPTED", "never mind"]


def test_legacy_functions(lab):
    bot = lab.bot("bot", {"content": None, "function_call": {"name": "echo", "arguments": '{"x": "1"}'}}, "TERMINATE")
    bot.update_function_signature({"name": "echo", "parameters": {"type": "object"}}, is_remove=False)
    result = lab.plain("user", function_map={"echo": lambda x: {"x": x}}).initiate_chat(bot, message="go")
    assert result.chat_history[2] == {"name": "echo", "role": "function", "content": "{'x': '1'}"}
    assert lab.requests["bot"][0]["functions"][0]["name"] == "echo"


def test_tools_are_replaced_and_removed(lab):
    bot = lab.bot("bot")
    bot.register_for_llm()(order)
    with pytest.warns(UserWarning, match="replaces"):
        bot.update_tool_signature({"type": "function", "function": {"name": "order"}}, is_remove=False)
    bot.register_for_llm(silent_override=True)(order)
    for _ in range(2):
        bot.generate_reply([{"role": "user", "content": "hi"}])
        if "tools" in bot.llm_config:
            bot.update_tool_signature("order", is_remove=True)
    offered = [[tool["function"]["description"] for tool in r.get("tools", ())] for r in lab.requests["bot"]]
    assert offered == [["Place an order."], []]


def test_a_tool_that_cannot_be_offered_is_refused(lab):
    with pytest.raises(AssertionError, match="no `llm_config`"):
        lab.plain("user").register_for_llm()(order)
    with pytest.raises(ValueError, match="letters, digits"):
        lab.plain("user").register_function({"two words": order})
    with pytest.raises(ValueError, match="no `name`"):
        lab.bot("bot").update_tool_signature({"type": "function"}, is_remove=False)


async def test_models_are_loaded_from_dicts():
    async def name_of(item: Item) -> str:
        return item.name

    assert load_basemodels_if_needed(order)(item={"name": "tea"}) == "1 tea s None"
    assert await load_basemodels_if_needed(name_of)(item={"name": "tea"}) == "tea"
