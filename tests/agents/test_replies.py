"""Reply functions, triggers, hooks and nested chats."""

import asyncio

import pytest

import agentflow
from agentflow import Agent, AssistantAgent, ConversableAgent
from tests.support.lab import CALL_COST, contents, paid

pytestmark = pytest.mark.anyio

PING = [{"role": "user", "content": "ping"}]


def says(text):
    return lambda recipient, messages, sender, config: (True, text)


def test_each_kind_of_trigger(lab):
    ann, bob = lab.plain("ann"), AssistantAgent("bob")
    for trigger, senders, matched in [
        (Agent, [ann, bob, None], [ann, bob]),
        (AssistantAgent, [ann, bob, None], [bob]),
        ("ann", [ann, bob], [ann]),
        (bob, [ann, bob, None], [bob]),
        (lambda sender: sender is not ann, [ann, bob, None], [bob, None]),
        ([None, "bob"], [ann, bob, None], [bob, None]),
    ]:
        agent = lab.plain("agent")
        agent.register_reply(trigger, says("hit"))
        assert [sender for sender in senders if agent.generate_reply(PING, sender) == "hit"] == matched


@pytest.mark.parametrize(
    ("trigger", "function", "error", "words"),
    [
        (5, says(""), ValueError, "A trigger is"),
        ("ann", says(""), agentflow.SenderRequired, "sender"),
        (lambda sender: "yes", says(""), AssertionError, "True or False"),
        ([None], lambda *_, **__: "text", TypeError, r"must return \(final, reply\)"),
    ],
)
def test_a_bad_trigger_or_reply_is_named(lab, trigger, function, error, words):
    agent = lab.plain("agent")
    with pytest.raises(error, match=words):
        agent.register_reply(trigger, function)
        agent.generate_reply(PING)


def test_functions_can_be_excluded_replaced_and_removed(lab):
    bot = lab.bot("bot", default_auto_reply="default")
    assert bot.generate_reply(PING, exclude=[ConversableAgent.generate_oai_reply]) == "default"
    bot.replace_reply_func(ConversableAgent.generate_oai_reply, says("replaced"))
    assert bot.generate_reply(PING) == "replaced"
    bot.register_reply("nobody", says(""), remove_other_reply_funcs=True)
    assert bot.generate_reply(PING, bot) == "default"
    assert lab.bot("other").generate_reply(PING) == "other(ping)"


@pytest.mark.parametrize(("ignored", "when_sync"), [(False, "async"), (True, "bot(ping)")])
async def test_an_async_function_works_in_a_sync_chat_unless_told_not_to(lab, ignored, when_sync):
    async def reply(recipient, messages, sender, config):
        return True, "async"

    bot = lab.bot("bot")
    bot.register_reply([None], reply, ignore_async_in_sync_chat=ignored)
    assert (bot.generate_reply(PING), await bot.a_generate_reply(PING)) == (when_sync, "async")


def test_reset_restores_configs_and_forgets_history_and_usage(lab):
    def count(recipient, messages, sender, config):
        config["n"] += 1
        counts.append(config["n"])
        return False, None

    user, bot, counts = lab.plain("user", default_auto_reply="on"), lab.bot("bot"), []
    bot.register_reply(Agent, count, config={"n": 0})
    user.initiate_chat(bot, message="hi", max_turns=2)
    bot.reset()
    assert (bot.chat_messages, bot.get_total_usage(), bot.last_message()) == ({}, None, None)
    user.initiate_chat(bot, message="hi", max_turns=1)
    assert counts == [1, 2, 1]


async def test_hooks_run_in_order_and_those_under_an_async_name_only_in_async_chats(lab):
    async def wrap(content):
        return f"[{content}]"

    user, bot = lab.plain("user"), lab.bot("bot")
    user.register_hook("process_message_before_send", lambda sender, message, recipient, silent: f"{message}!")
    bot.register_hook("process_last_received_message", str.upper)
    bot.register_hook("a_process_last_received_message", wrap)
    bot.register_hook("process_all_messages_before_reply", lambda messages: [*PING, *messages])
    assert contents(user.initiate_chat(bot, message="hi", max_turns=1)) == ["hi!", "bot(HI!)"]
    assert contents(await user.a_initiate_chat(bot, message="hi", max_turns=1)) == ["hi!", "bot([HI!])"]
    assert lab.requests["bot"][0]["messages"][1:2] == PING
    assert len(bot.chat_messages[user]) == 2


def test_an_unknown_or_repeated_hook_is_refused(lab):
    bot = lab.plain("bot")
    bot.register_hook("process_last_received_message", str.upper)
    for point, words in [("process_last_received_message", "already"), ("before_reply", "no hook")]:
        with pytest.raises(AssertionError, match=words):
            bot.register_hook(point, str.upper)


def test_state_is_updated_before_each_reply(lab):
    bot = lab.bot(
        "bot", update_agent_state_before_reply=lambda agent, m: agent.update_system_message(f"{len(m)} so far")
    )
    lab.plain("user").initiate_chat(bot, message="hi", max_turns=2)
    assert [request["messages"][0]["content"] for request in lab.requests["bot"]] == ["1 so far", "3 so far"]


def test_nested_chats_carry_summaries_count_for_the_outer_chat_and_keep_silent(lab, capsys):
    user, editor = lab.plain("user"), lab.plain("editor")
    queue = [
        {"recipient": lab.bot("facts"), "max_turns": 1},
        {"recipient": lab.bot("unused"), "message": lambda *_: None},
        {"recipient": lab.bot("style"), "max_turns": 1, "message": lambda _, m, sender, config: f"for {sender.name}"},
    ]
    editor.register_nested_chats(queue, trigger=user)
    result = user.initiate_chat(editor, message="draft", max_turns=1, silent=True)
    assert result.summary == "style(for user\nContext: \nfacts(draft))"
    assert (paid(result), capsys.readouterr().out) == (round(2 * CALL_COST, 6), "")
    assert queue[0].keys() == {"recipient", "max_turns"}


async def test_async_nested_chats_run_at_the_same_time(lab):
    async def meet(recipient, messages, sender, config):
        await both.wait()
        return True, recipient.name

    both, user, front = asyncio.Barrier(2), lab.plain("user"), lab.plain("front")
    left, right = lab.plain("left"), lab.plain("right")
    for agent in (left, right):
        agent.register_reply(Agent, meet)
    queue = [
        {"chat_id": n, "recipient": agent, "message": "go", "max_turns": 1, "prerequisites": needed}
        for n, (agent, needed) in enumerate([(left, []), (right, []), (lab.bot("join"), [0, 1])])
    ]
    front.register_nested_chats(queue, trigger=user, use_async=True)
    assert (await user.a_initiate_chat(front, message="hi", max_turns=1)).summary == "join(go\nContext: \nleft\nright)"


def test_a_function_of_ones_own_may_run_the_nested_chats(lab):
    def own(chat_queue, recipient, messages, sender, config):
        chats = recipient._get_chats_to_run(chat_queue, recipient, messages, sender, config)
        return True, config + agentflow.initiate_chats(chats)[0].summary

    user, front = lab.plain("user"), lab.plain("front")
    front.register_nested_chats([{"recipient": lab.bot("inner"), "max_turns": 1}], user, own, config="via ")
    result = user.initiate_chat(front, message="hi", max_turns=1)
    assert (result.summary, paid(result)) == ("via inner(hi)", CALL_COST)


def test_a_failure_in_a_nested_chat_is_the_outer_chats(lab):
    user, front = lab.plain("user"), lab.plain("front")
    front.register_nested_chats([{"recipient": lab.bot("inner", 401), "max_turns": 1}], trigger=user)
    with pytest.raises(agentflow.ModelAccessDenied):
        user.initiate_chat(front, message="hi", max_turns=1)
