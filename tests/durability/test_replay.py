"""A replay goes the way that the first attempt went, whatever callbacks and tools did on the side."""

import asyncio
import itertools

import anyio
import pytest

import agentflow
from agentflow import ModelError, RunChanged, Store, ToolContext, a_initiate_chats
from tests.support.lab import contents, entry, eventually, tool_calls
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio


def answering(agent, function):
    async def reply(recipient, messages, sender, config):
        return True, await function(messages)

    agent.register_reply([agentflow.Agent], reply)
    return agent


async def test_an_error_that_a_callback_caught_is_replayed(lab, stored):
    first, spare = lab.bot("first", 400), lab.bot("spare")

    async def with_fallback(messages):
        try:
            return await first.a_generate_reply(messages)
        except ModelError as error:
            return f"{error.status} {await spare.a_generate_reply(messages)}"

    queue = [entry(lab.bot("user", 400), answering(lab.plain("front"), with_fallback), max_turns=2)]
    with pytest.raises(ModelError):
        await stored(queue)
    results = await stored(queue)
    assert contents(results[0]) == ["hi", "400 spare(hi)", "user(400 spare(hi))", "first(user(400 spare(hi)))"]
    assert (await stored(queue), lab.calls) == (results, 5)


async def test_a_callbacks_own_timeout_strikes_again(lab, stored):
    slow = lab.bot("slow", lab.hang)

    async def impatient(messages):
        task = asyncio.create_task(slow.a_generate_reply(messages))
        await eventually(lambda: lab.calls)
        await asyncio.sleep(0.05)
        task.cancel()
        await asyncio.wait([task])
        return "gave up"

    queue = [entry(lab.plain("user"), answering(lab.plain("front"), impatient))]
    assert (await stored(queue), lab.calls) == (await stored(queue), 1)


async def test_an_error_that_was_logged_and_raised_is_tried_again(lab, stored):
    bot = lab.bot("bot", 400)

    async def logging(messages):
        try:
            return await bot.a_generate_reply(messages)
        except ModelError as error:
            await agentflow.step("log", lambda: None)
            raise RuntimeError("no answer") from error

    queue = [entry(lab.plain("user"), answering(lab.plain("front"), logging), max_turns=2)]
    with pytest.raises(RuntimeError):
        await stored(queue)
    assert contents((await stored(queue))[0]) == ["hi", "bot(hi)", "", "bot((no text))"]


async def test_a_steps_own_exception_class_is_replayed(lab, stored):
    tries = itertools.count()

    async def lookup(messages):
        try:
            return await agentflow.step("lookup", lambda: {}[f"key {next(tries)}"])
        except KeyError as error:
            return await lab.bot("bot").a_generate_reply([{"role": "user", "content": f"unknown: {error}"}])

    queue = [entry(lab.plain("user"), answering(lab.plain("front"), lookup))]
    assert (await stored(queue), next(tries)) == (await stored(queue), 1)


async def test_history_with_a_third_agent_is_replayed(lab, stored):
    front, helper = lab.plain("front"), lab.bot("helper")

    async def delegate(messages):
        await front.a_send(messages[-1]["content"], helper, request_reply=True)
        return front.last_message(helper)["content"]

    queue = [entry(lab.plain("user"), answering(front, delegate))]
    assert (await stored(queue), lab.calls) == (await stored(queue), 1)


async def test_what_a_recorded_tool_told_agents_is_restored(lab, stored):
    user, expert, last = lab.plain("user"), lab.bot("expert"), lab.bot("last")
    bot = lab.bot("bot", tool_calls(("ask", {"q": "one"})), 400, tool_calls(("ask", {"q": "two"})), "done")

    def ask(q: str) -> str:
        last.update_system_message(last.system_message + q)
        return user.initiate_chat(expert, message=q, max_turns=1, clear_history=False).summary

    agentflow.register_function(ask, caller=bot, executor=user, description="Ask")
    queue = [entry(user, bot, max_turns=3), entry(user, expert, clear_history=False), entry(user, last)]
    with pytest.raises(ModelError):
        await stored(queue, scope="acme")
    results = await stored(queue, scope="acme")
    assert contents(results[1])[:4] == ["one", "expert(one)", "two", "expert(two)"]
    assert lab.requests["last"][0]["messages"][0]["content"] == "You are last.onetwo"
    assert await stored(queue, scope="acme") == results


async def test_a_rerun_asks_again_about_another_tool_call(lab, stored):
    asked = []

    def queue(amount):
        boss = lab.plain("boss", human_input_mode="ALWAYS", function_map={"pay": lambda amount: "paid"})
        return [entry(lab.plain("user"), boss, tool_calls(("pay", {"amount": amount})))]

    for amount in (5, 5, 5000):
        await stored(queue(amount), on_change="rerun", human=lambda question: asked.append(question) or "")
    assert len(asked) == 2


async def test_a_tool_that_reads_the_inputs_notices_that_they_changed(lab, stored):
    def balance(context: ToolContext) -> str:
        return context.inputs["who"]

    user, bank = lab.plain("user"), lab.plain("bank")
    bank.register_for_execution()(balance)
    queue = [entry(user, bank, tool_calls(("balance", {})))]
    await stored(queue, inputs={"who": "ana"})
    with pytest.raises(RunChanged, match="inputs"):
        await stored(queue, inputs={"who": "ben"})
    assert (await stored(queue, inputs={"who": "ben"}, on_change="rerun"))[0].summary == "ben"


async def test_another_chats_failure_lets_a_tool_finish(lab, stored, where, monkeypatch):
    set_limits(monkeypatch, GRACE_SECONDS=60)
    started, bot = asyncio.Event(), lab.bot("bot", tool_calls(("ship", {})))

    async def ship():
        started.set()
        await asyncio.sleep(0.2)
        return await lab.bot("clerk").a_generate_reply([{"role": "user", "content": "label"}])

    async def fail(*_):
        await started.wait()
        raise ValueError("no")

    user = lab.plain("user", function_map={"ship": ship})
    with pytest.raises(ValueError, match="no"):
        await stored([entry(user, bot, chat_id=1, max_turns=2), entry(user, bot, fail, chat_id=2)])
    assert ((await Store(where).load("r")).in_doubt, len(lab.requests["bot"])) == ([], 1)


async def test_an_older_run_adds_to_its_session_and_erases_nothing(lab, stored):
    def say(text, *replies):
        queue = [entry(lab.plain("user"), lab.bot("bot", *replies), text, clear_history=False)]
        return stored(queue, run_id=text, session="ana")

    with pytest.raises(ModelError):
        await say("one", 400)
    for text in ("two", "one"):
        await say(text)
    assert contents((await say("three"))[0])[::2] == ["two", "one", "three"]


async def test_reading_an_old_run_back_does_not_rewind_the_agents(lab, stored):
    user, bot = lab.plain("user"), lab.bot("bot")
    for text in ("one", "two", "one"):
        await stored([entry(user, bot, text)], run_id=text)
    assert user.last_message(bot)["content"] == "bot(two)"


async def test_a_done_run_can_be_read_back_by_many_at_once(lab, stored):
    queue = [entry(lab.plain("user"), lab.bot("bot"))]
    first = await stored(queue)
    assert await asyncio.gather(*(stored(queue) for _ in range(4))) == [first] * 4


async def test_another_recipient_is_a_change(lab, stored):
    await stored([entry(lab.plain("user"), lab.plain("ann"))])
    with pytest.raises(RunChanged, match="recipient"):
        await stored([entry(lab.plain("user"), lab.plain("bob"))])


async def test_on_event_is_as_private_as_its_run(lab):
    user, bot, logger = lab.plain("user"), lab.bot("bot"), lab.plain("logger")

    async def on_event(event):
        if event.type == "message":
            await user.a_send(event.message["content"], logger, silent=True)

    await a_initiate_chats([entry(user, bot, "secret")], scope="acme", on_event=on_event)
    assert dict(logger.chat_messages) == {}


async def test_a_shielded_clean_up_can_take_a_step_after_another_chat_failed(lab, stored):
    started, unlocked = asyncio.Event(), []

    async def hold(messages):
        try:
            started.set()
            await asyncio.sleep(60)
        finally:
            with anyio.CancelScope(shield=True):
                await agentflow.step("unlock", lambda: unlocked.append(True))

    async def fail(messages):
        await started.wait()
        raise ValueError("no")

    queue = [entry(lab.plain("user"), answering(lab.plain("bot"), f), chat_id=f.__name__) for f in (hold, fail)]
    with pytest.raises(ValueError, match="no"):
        await stored(queue)
    assert unlocked


async def test_parallel_tools_that_write_to_one_transcript_are_both_restored(lab, stored):
    user, diary, fast_is_done = lab.plain("user"), lab.bot("diary"), asyncio.Event()

    async def note(text):
        if text == "slow":
            await fast_is_done.wait()
        await user.a_send(text, diary, request_reply=False)
        fast_is_done.set()

    user.register_function({"note": note})
    calls = tool_calls(("note", {"text": "slow"}), ("note", {"text": "fast"}))
    queue = [entry(user, lab.bot("bot", calls), max_turns=2), entry(user, diary, clear_history=False)]
    first = await stored(queue, scope="acme")
    assert contents(first[1])[:2] == ["fast", "slow"]
    assert await stored(queue, scope="acme") == first


async def test_a_run_that_was_saved_in_part_repeats_no_turn_of_its_session(lab, stored):
    def say(run_id, texts, *replies):
        user, bot = lab.plain("user"), lab.bot("bot", *replies)
        queue = [entry(user, bot, text, clear_history=False, summary_method=None) for text in texts]
        return stored(queue, run_id=run_id, session="ana", on_error="continue")

    await say("first", "ab", "ok", 400)
    await say("second", "c")
    await say("first", "ab")
    assert [text[0] for text in contents((await say("third", "d"))[0])[::2]] == ["a", "c", "b", "d"]
