"""Details that programs count on. The expected values are those of AutoGen 0.2.40."""

import asyncio
import enum
import json
from collections import defaultdict
from types import SimpleNamespace
from typing import Annotated

import pytest
from pydantic import BaseModel

import agentflow
from agentflow import ConfigError, OpenAIWrapper
from tests.support.lab import contents, entry, tool_calls

pytestmark = pytest.mark.anyio

HI = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    ("mode", "limit", "answer", "steps"),
    [
        ("NEVER", 0, "", []),
        ("NEVER", 5, "", ["test"]),
        ("TERMINATE", 0, "more", ["test", "ask"]),
        ("TERMINATE", 5, "more", ["test"]),
        ("ALWAYS", 5, "", ["ask", "test"]),
        ("ALWAYS", 5, "more", ["ask"]),
        ("ALWAYS", 0, "exit", ["ask"]),
    ],
)
def test_when_the_termination_predicate_is_called(lab, mode, limit, answer, steps):
    seen = []
    options = {"human_input_mode": mode, "max_consecutive_auto_reply": limit}
    user = lab.plain("user", is_termination_msg=lambda message: seen.append("test"), **options)
    user.get_human_input = lambda prompt: seen.append("ask") or answer
    user.check_termination_and_human_reply(HI, lab.plain("peer"))
    assert seen == steps


class Colour(enum.Enum):
    RED = "red"


class Item(BaseModel):
    count: int
    colour: Colour = Colour.RED


@pytest.mark.parametrize(
    ("annotation", "given", "received"),
    [
        (Item, {"count": "2"}, Item(count=2)),
        (Annotated[Item, "An item"], {"count": 2}, Item(count=2)),
        (float, 1, 1),
        # AutoGen passes these on unmended.
        (int, "3", 3),
        (int, 3.0, 3),
        (str, 3, "3"),
        (bool, "false", False),
        (list[int], '["2"]', [2]),
        (int, 7.5, None),
        (list[Item], [{"count": "many"}], None),
    ],
)
def test_what_a_tool_receives(lab, annotation, given, received):
    def tool(value):
        return repr(value)

    tool.__annotations__["value"] = annotation
    (agent := lab.plain("runner")).register_for_execution()(tool)
    ok, result = agent.execute_function({"name": "tool", "arguments": json.dumps({"value": given})})
    assert (result["content"] if ok else None) == (None if received is None else repr(received))


def test_a_reply_that_calls_tools_has_every_field_and_the_history_does_not(lab):
    bot = lab.bot("bot", tool_calls(("f", {})), tool_calls(("f", {})))
    reply = bot.generate_reply(HI)
    assert [reply[key] for key in ("content", "function_call", "refusal", "audio", "annotations")] == [None] * 5
    result = lab.plain("user").initiate_chat(bot, message="hi", max_turns=1)
    assert result.chat_history[1].keys() == {"content", "role", "tool_calls"}


async def test_no_model_is_paid_to_answer_a_sender_who_has_said_nothing(lab):
    user, bot = lab.plain("user"), lab.bot("bot")
    for ask in (bot.generate_reply, bot.generate_oai_reply):
        with pytest.raises(ConfigError, match="'bot' has no messages from 'user'"):
            await asyncio.to_thread(ask, sender=user)
    assert lab.calls == 0
    assert bot.generate_oai_reply([], user) == (True, "bot(You are bot.)")
    user.send("hi", bot, request_reply=False)
    assert bot.generate_reply(sender=user) == "bot(hi)"


def test_a_responses_message_can_be_sent_back_whole_or_in_parts(lab):
    client = OpenAIWrapper(**lab.config("m", tool_calls(("f", {}))))
    message = client.create(messages=HI).choices[0].message
    result = {"role": "tool", "tool_call_id": "call_0", "content": "done"}
    for form in (message, message.to_dict(), {"role": "assistant", "content": None, "tool_calls": message.tool_calls}):
        assert client.create(messages=[*HI, form, result]).choices[0].message.content == "m(done)"
        assert lab.requests["m"][-1]["messages"][1]["tool_calls"] == tool_calls(("f", {}))["tool_calls"]


def test_a_response_has_the_openai_packages_fields(lab):
    response = OpenAIWrapper(**lab.config("m")).create(messages=HI)
    [choice] = response.choices
    assert (choice.message.refusal, choice.logprobs, response.system_fingerprint) == (None, None, None)
    assert choice.message.to_dict() == {"content": "m(hi)", "role": "assistant"}
    assert json.loads(response.to_json())["model"] == "m"
    assert response.message_retrieval_function(response) == ["m(hi)"]
    assert response.usage.prompt_tokens_details.cached_tokens == 0


def test_a_custom_client_gets_its_own_entry_and_need_not_report_usage(lab):
    given = []

    class Own:
        def __init__(self, config):
            given.append(config)

        create = staticmethod(lambda params: SimpleNamespace())
        message_retrieval = staticmethod(lambda response: ["mine"])
        cost = staticmethod(lambda response: 0)
        get_usage = staticmethod(lambda response: {})

    own = {"model": "m", "model_client_cls": "Own"}
    bot = lab.plain("bot", llm_config={"config_list": [own], "temperature": 0})
    with pytest.raises(RuntimeError, match="not registered"):
        bot.generate_reply(HI)
    bot.register_model_client(Own)
    result = lab.plain("user").initiate_chat(bot, message="hi", max_turns=1)
    assert (given, result.summary, bot.get_total_usage()) == ([own], "mine", None)
    assert result.cost["usage_including_cached_inference"] == {"total_cost": 0}


def test_a_given_id_may_be_another_entrys_position(lab):
    user, bot = lab.plain("user"), lab.bot("bot")
    results = agentflow.initiate_chats([entry(user, bot, chat_id=chat_id) for chat_id in (1, None, None, 4)])
    assert [(result.chat_id, result.status) for result in results] == [(n, "done") for n in (1, 5, 2, 4)]


async def test_a_queue_may_be_a_generator(lab):
    user, bot = lab.plain("user"), lab.bot("bot")
    for start in (agentflow.initiate_chats, user.initiate_chats):
        assert [result.summary for result in start(entry(user, bot) for _ in range(1))] == ["bot(hi)"]
    assert list(await agentflow.a_initiate_chats({n: entry(user, bot) for n in "ab"}.values())) == [0, 1]


@pytest.mark.parametrize("key", ["when", "output_type"])
def test_a_callable_message_may_use_our_keys_for_its_own_data(lab, key):
    user, bot = lab.plain("user"), lab.bot("bot")
    result = user.initiate_chat(bot, message=lambda a, b, context: context[key], max_turns=1, **{key: "text"})
    assert result.summary == "bot(text)"
    with pytest.raises(ConfigError, match=key):
        user.initiate_chat(bot, message="hi", max_turns=1, **{key: "text"})


def test_private_state_can_be_assigned(lab):
    user, bot = lab.plain("user", default_auto_reply="on", max_consecutive_auto_reply=3), lab.bot("bot")
    assert user._max_consecutive_auto_reply_dict[bot] == 3
    user._max_consecutive_auto_reply_dict[bot] = 1
    user._human_input, user.reply_at_receive = [], defaultdict(bool)
    bot.hook_lists = {"process_message_before_send": [lambda sender, message, recipient, silent: message.upper()]}
    assert contents(user.initiate_chat(bot, message="hi")) == ["hi", "BOT(HI)", "on", "BOT(ON)"]
    user._consecutive_auto_reply_counter = {bot: 1}
    assert user.generate_reply(sender=bot) is None
    bot.client.total_usage_summary, bot.client.actual_usage_summary = None, {"total_cost": 2}
    assert (bot.get_total_usage(), bot.get_actual_usage()) == (None, {"total_cost": 2})


def test_code_execution_can_be_switched_off_and_on(lab):
    user = lab.plain("user", code_execution_config={"use_docker": False}, default_auto_reply="not run")
    user.run_code = lambda code, **options: (0, "ran", None)
    code = [{"role": "user", "content": "```python\npass\n```"}]
    config, user._code_execution_config = user._code_execution_config, False
    assert user.generate_reply(code) == "not run"
    user._code_execution_config = config
    assert user.generate_reply(code) == "exitcode: 0 (execution succeeded)\nCode output: \nran"
