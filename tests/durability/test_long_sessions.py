"""A late turn does the work of an early one, and the user's code still gets a whole history of its own."""

import sys
from collections import Counter

import pytest

from agentflow import ConversableAgent, Runtime, Store, a_initiate_chats, flow
from tests.support.lab import contents, entry, tool_calls

pytestmark = pytest.mark.anyio


async def with_turns(store, session, count):
    """One chat of agents with no model leaves as many messages as so many turns would."""
    user, bot = (ConversableAgent(name, llm_config=False, default_auto_reply="words " * 9) for name in ("user", "bot"))
    for agent in (user, bot):
        agent.human_input_mode = "NEVER"
        agent.update_max_consecutive_auto_reply(count)
    await a_initiate_chats([entry(user, bot, max_turns=count)], store=store, session=session)


@pytest.mark.parametrize("trim", [True, "summarize"])
async def test_turn_1000_calls_no_more_functions_than_turn_30(lab, trim):
    config = lab.config("bot", lambda _: "noted") | {"trim": trim, "context_window": 1200}
    bot, calls = lab.plain("bot", llm_config=config), Counter()

    @flow
    async def turn() -> int:
        return len((await bot.a_ask("And now?")).chat_history)

    def count(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("agentflow."):
            calls[session] += 1

    async with Runtime({"turn": turn}, "runs.db") as runtime:
        for session, turns in (("early", 30), ("late", 1000)):
            await with_turns(runtime.store, session, turns)
            await (await runtime.start("turn", session=session)).result()
            sys.setprofile(count)
            try:
                length = await (await runtime.start("turn", session=session)).result()
            finally:
                sys.setprofile(None)
            assert length == 2 * turns + 4
    # One call for each of the history's messages would be 2,000 more.
    assert 500 < calls["late"] < calls["early"] + 600


@pytest.mark.parametrize("place", ["hook", "reply function", "override", "tool", "flow"])
async def test_an_edit_of_an_old_message_belongs_to_the_chat_that_made_it(lab, place):
    def edit(messages):
        next(message for message in messages if message["role"] != "system")["content"] = "edited"
        return messages

    async def tidy() -> str:
        """Tidy up."""
        held = editor.chat_messages[user]
        return str(len(edit(held)))

    class Overriding(ConversableAgent):
        def _generate_oai_reply_from_client(self, client, messages, cache):
            return edit(messages) and "done"

    user, bot = lab.plain("user"), lab.bot("bot", lambda _: "noted")
    user.register_for_execution()(tidy)
    replies = [tool_calls(("tidy", {}))] if "tool" in place else []
    kind = Overriding if place == "override" else ConversableAgent
    editor = kind("bot", llm_config=lab.config("editor", *replies, "done"), human_input_mode="NEVER")
    if place == "hook":
        editor.register_hook("process_all_messages_before_reply", edit)
    if place == "reply function":
        editor.register_reply(user, lambda _, messages, sender, config: (not edit(messages), None))
    options = {"max_turns": 1, "clear_history": False}

    @flow
    async def turn() -> list:
        await user.a_initiate_chat(editor, message="go", **options | {"max_turns": 1 + len(replies)})
        if place == "flow":
            edit(editor.chat_messages[user])
        await user.a_initiate_chat(bot, message="other", **options)
        return [agent.chat_messages[user][0]["content"] for agent in (editor, bot)]

    await a_initiate_chats([entry(user, bot, "first")], store="runs.db", session="s")
    assert await turn.a_run(store="runs.db", session="s") == ["edited", "first"]
    assert (await Store("runs.db").session_messages("s"))[0]["content"] == "first"


async def test_a_callback_that_drops_old_messages_stores_only_the_new_ones(lab):
    def forget(agent, messages):
        del messages[:2]

    user, bot = lab.plain("user"), lab.bot("bot", lambda _: "noted")
    for text in "abc":
        if text == "c":
            bot.register_hook("update_agent_state", forget)
        results = await a_initiate_chats([entry(user, bot, text, clear_history=False)], store="runs.db", session="s")
    said = [message["content"] for message in await Store("runs.db").session_messages("s")]
    assert said == contents(results[0]) == ["a", "noted", "b", "noted", "c", "noted"]
