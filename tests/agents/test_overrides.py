"""Subclasses and patches are honoured, and callbacks may call the sync API."""

import asyncio
import threading
from unittest import mock

import pytest

import agentflow
from agentflow import Agent, ConversableAgent
from tests.support.lab import contents, entry
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio

METHODS = [
    "send",
    "receive",
    "generate_reply",
    "process_last_received_message",
    "process_all_messages_before_reply",
]
PLAIN_ONLY = ["_process_received_message", "_print_received_message", "_generate_oai_reply_from_client"]


def spying(name, calls):
    def plain(self, *args, **kwargs):
        calls.append(name)
        return getattr(ConversableAgent, name)(self, *args, **kwargs)

    async def awaited(self, *args, **kwargs):
        return await plain(self, *args, **kwargs)

    return awaited if name.startswith("a_") else plain


def bot_with(lab, methods, *, patched=False):
    cls = ConversableAgent if patched else type("Own", (ConversableAgent,), methods)
    bot = cls("bot", llm_config=lab.config("bot"), human_input_mode="NEVER")
    if patched:
        vars(bot).update({name: method.__get__(bot) for name, method in methods.items()})
    return bot


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("name", METHODS + PLAIN_ONLY)
async def test_a_plain_override_runs_once_a_turn_in_sync_and_async_chats(lab, name, patched):
    calls = []
    bot = bot_with(lab, {name: spying(name, calls)}, patched=patched)
    user = lab.plain("user", default_auto_reply="on", max_consecutive_auto_reply=1)
    expected = ["hi", "bot(hi)", "on", "bot(on)"]
    assert contents(user.initiate_chat(bot, message="hi")) == expected
    assert contents(await user.a_initiate_chat(bot, message="hi")) == expected
    assert calls == [name] * 4


@pytest.mark.parametrize("name", METHODS)
async def test_each_kind_of_chat_prefers_its_own_twin(lab, name):
    calls, user = [], lab.plain("user")
    bot = bot_with(lab, {twin: spying(twin, calls) for twin in (name, f"a_{name}")})
    user.initiate_chat(bot, message="hi", max_turns=1)
    await user.a_initiate_chat(bot, message="hi", max_turns=1)
    assert calls == [name, f"a_{name}"]


STOCK_REPLIES = ["check_termination_and_human_reply", "generate_tool_calls_reply", "generate_oai_reply"]


@pytest.mark.parametrize("patched", [False, True])
async def test_unregistered_reply_functions_are_called_in_neither_kind_of_chat(lab, patched):
    calls, user = [], lab.plain("user")
    names = [*STOCK_REPLIES, *(f"a_{name}" for name in STOCK_REPLIES)]
    bot = bot_with(lab, {name: spying(name, calls) for name in names}, patched=patched)
    assert (user.initiate_chat(bot, message="hi", max_turns=1).summary, calls) == ("bot(hi)", [])
    with pytest.warns(UserWarning, match="`generate_oai_reply` of 'bot' is not called"):
        result = await user.a_initiate_chat(bot, message="hi", max_turns=1)
    assert (result.summary, calls, lab.calls) == ("bot(hi)", [], 2)


@pytest.mark.parametrize(("outcome", "summary"), [((True, "own"), "own"), ((False, None), "bot(hi)")])
async def test_a_registered_generate_oai_reply_is_called_once_in_both_kinds_of_chat(lab, outcome, summary):
    calls, user = [], lab.plain("user")

    def generate_oai_reply(self, messages, sender, config):
        calls.append(messages[-1]["content"])
        return outcome

    bot = bot_with(lab, {"generate_oai_reply": generate_oai_reply})
    bot.register_reply(user, generate_oai_reply)
    assert user.initiate_chat(bot, message="hi", max_turns=1).summary == summary
    assert (await user.a_initiate_chat(bot, message="hi", max_turns=1)).summary == summary
    assert calls == ["hi", "hi"]
    assert await bot.a_generate_oai_reply([{"role": "user", "content": "hi"}]) == outcome


def test_a_long_chat_through_overrides_does_not_recurse(lab):
    cls = type("Own", (ConversableAgent,), {name: spying(name, []) for name in ("send", "receive")})
    a, b = (cls(name, human_input_mode="NEVER", max_consecutive_auto_reply=300) for name in "ab")
    assert len(a.initiate_chat(b, message="hi", silent=True).chat_history) == 601


def test_a_receive_that_does_not_call_super_ends_the_chat(lab):
    bot = lab.bot("bot")
    bot.receive = mock.Mock()
    assert contents(lab.plain("user").initiate_chat(bot, message="hi")) == ["hi"]
    assert (bot.receive.call_count, lab.calls) == (1, 0)


def test_patches_on_the_classes_are_honoured(lab):
    user, bot = lab.plain("user"), lab.bot("bot")
    with mock.patch.object(ConversableAgent, "generate_oai_reply", return_value=(True, "patched")):
        assert user.initiate_chat(bot, message="hi", max_turns=1).summary == "bot(hi)"
        assert user.initiate_chat(lab.bot("newer"), message="hi", max_turns=1).summary == "patched"
    with mock.patch.object(agentflow.OpenAIWrapper, "create", side_effect=LookupError), pytest.raises(LookupError):
        user.initiate_chat(bot, message="hi", max_turns=1)


async def test_an_async_chat_falls_back_to_an_overridden_get_human_input(lab):
    user = lab.plain("user", human_input_mode="ALWAYS")
    user.get_human_input = mock.Mock(side_effect=["first", "more", "exit"])
    assert contents(await user.a_initiate_chat(lab.bot("bot"))) == ["first", "bot(first)", "more", "bot(more)"]


def test_a_queue_calls_an_overridden_initiate_chat_and_summary(lab):
    class Own(ConversableAgent):
        def initiate_chat(self, recipient, message=None, **keys):
            return super().initiate_chat(recipient, message=message.upper(), **keys)

        def _reflection_with_llm(self, prompt, messages, **keys):
            return super()._reflection_with_llm(f"{len(messages)} messages", messages, **keys)

    queue = [entry(Own("user"), lab.bot("bot"), summary_method="reflection_with_llm")]
    [result] = agentflow.initiate_chats(queue)
    assert (contents(result), result.summary) == (["HI", "bot(HI)"], "bot(2 messages)")


def test_a_subclass_may_use_everyday_private_names(lab):
    bot = lab.bot("bot")
    for name in ("_code", "_shared", "_client", "_config", "_state", "_memory", "_tools", "tools", "_settings"):
        setattr(bot, name, "mine")
        assert getattr(bot, name) == "mine"
    assert lab.plain("user").initiate_chat(bot, message="hi", max_turns=1).summary == "bot(hi)"


def tower(lab, depth, threads):
    """Each agent answers by a sync chat with the one below."""
    if not depth:
        return lab.plain("base", default_auto_reply="base")
    agent, below = lab.plain(f"level{depth}"), tower(lab, depth - 1, threads)

    def ask_below(recipient, messages, sender, config):
        threads.add(threading.current_thread())
        return True, recipient.initiate_chat(below, message="down", max_turns=1).summary + messages[-1]["content"][0]

    agent.register_reply(lambda sender: sender is not below, ask_below)
    return agent


def test_sync_calls_nest_deeply_on_the_callers_thread(lab):
    threads = set()
    result = lab.plain("user").initiate_chat(tower(lab, 30, threads), message="!", max_turns=1, silent=True)
    assert (result.summary, threads) == ("base" + "d" * 29 + "!", {threading.current_thread()})


async def test_more_nested_chats_than_threads_do_not_deadlock(lab, monkeypatch):
    set_limits(monkeypatch, MAX_THREADS=2)
    user, top = lab.plain("user"), tower(lab, 4, set())
    results = await asyncio.gather(*(user.a_initiate_chat(top, message=c, max_turns=1, silent=True) for c in "vwxyz"))
    assert [result.summary for result in results] == [f"baseddd{c}" for c in "vwxyz"]


async def test_an_async_callback_may_call_the_sync_api(lab):
    async def reply(recipient, messages, sender, config):
        return True, lab.bot("expert").generate_reply(messages)

    front = lab.plain("front")
    front.register_reply(Agent, reply)
    assert (await lab.plain("user").a_initiate_chat(front, message="hi", max_turns=1)).summary == "expert(hi)"
