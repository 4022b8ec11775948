"""Deleting a run takes its text out of the records of its session's later runs."""

import base64
import json
import os
import re
import threading
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest

from agentflow import (
    File,
    GroupChat,
    GroupChatManager,
    RunNotFound,
    Runtime,
    Store,
    a_initiate_chats,
    current_chat,
    flow,
    register_function,
    step,
)
from agentflow.agentchat import a_initiate_group_chat
from agentflow.agentchat.contrib.society_of_mind_agent import SocietyOfMindAgent
from agentflow.agentchat.group import ContextVariables
from agentflow.agentchat.group.patterns import DefaultPattern
from tests.durability.test_later_turns import everything_in
from tests.support.lab import entry, eventually, tool_calls
from tests.support.postgres import postgres, postgres_url, where  # noqa: F401
from tests.support.python import run_python

pytestmark = pytest.mark.anyio

SECRETS = ["SECRET", 'My "SECRET" is 12 Élm Street. ' * 200]


def asking_an_expert(lab, expert_reply=lambda _: "noted"):
    """A bot whose tool goes on with a nested chat that the session remembers."""
    clerk, expert = lab.plain("clerk"), lab.bot("expert", expert_reply)

    def reply(request):
        last = request["messages"][-1]
        return "done" if last["role"] == "tool" else tool_calls(("consult", {"question": last["content"]}))

    async def consult(question: str) -> str:
        return (await clerk.a_initiate_chat(expert, message=question, max_turns=1, clear_history=False)).summary

    bot = lab.bot("bot", reply)
    register_function(consult, caller=bot, executor=bot, description="Ask.")
    return bot


def in_a_tool(lab):
    bot = asking_an_expert(lab)

    async def turn(text: str) -> str:
        return (await bot.a_ask(text)).summary

    return turn


def in_a_dump(lab):
    expert = lab.bot("expert", lambda _: "noted")

    async def consult() -> str:
        """Ask."""
        [history] = bot.chat_messages.values()
        return (await expert.a_ask(f"Advise on {history} or {json.dumps(history)}")).summary

    def reply(request):
        return "done" if request["messages"][-1]["role"] == "tool" else tool_calls(("consult", {}))

    bot = lab.bot("bot", reply, functions=[consult])

    async def turn(text: str) -> str:
        return (await bot.a_ask(text)).summary

    return turn


def in_a_swarms_variables(lab):
    def note(text: str, context_variables: ContextVariables) -> str:
        """Note it."""
        context_variables[str(len(text))] = text
        return "noted"

    def reply(request):
        last = request["messages"][-1]
        return "done" if last["role"] == "tool" else tool_calls(("note", {"text": last["content"]}))

    bot = lab.bot("bot", reply, functions=[note])

    async def turn(text: str) -> str:
        return (await a_initiate_group_chat(DefaultPattern(bot, [bot]), text))[0].summary

    return turn


def in_the_value(lab):
    bot = lab.bot("bot", lambda _: "noted")

    async def turn(text: str) -> list:
        history = (await bot.a_ask(text)).chat_history
        return [history, " / ".join(message["content"] for message in history if len(message["content"]) > 99)]

    return turn


def in_a_retelling(lab):
    bot = lab.bot("bot", lambda _: "noted")

    async def turn(text: str) -> list:
        history = (await bot.a_ask(text)).chat_history
        plain = [{"role": message["role"], "content": message["content"]} for message in history]
        lines = "\n".join(f"{message['name']}: {message['content']}" for message in history)
        kept = await step("archive", lambda: [history, lines])
        return [kept, plain, [message["content"] for message in history], json.dumps(plain, indent=2), repr(lines)]

    return turn


def in_messages_passed_on(lab):
    clerk, expert = lab.plain("clerk"), lab.plain("expert")

    async def brief(recipient, messages, sender, config):
        for message in messages:
            await clerk.a_initiate_chat(expert, message=message["content"], max_turns=1)
        return False, None

    bot = lab.bot("bot", lambda _: "noted")
    bot.register_reply(lambda _: True, brief)

    async def turn(text: str) -> str:
        return (await bot.a_ask(text)).summary

    return turn


def in_an_inner_group(lab):
    group = GroupChat([lab.bot("a", "x"), lab.bot("b", "y")], max_round=2, speaker_selection_method="round_robin")
    society = SocietyOfMindAgent("society", GroupChatManager(group, llm_config=False), llm_config=False)

    async def turn(text: str) -> str:
        return (await society.a_ask(text)).summary

    return turn


def in_an_edited_history(lab):
    user, bot = lab.plain("user"), lab.bot("bot", lambda _: "noted")

    def stamp(recipient, messages, sender, config):
        for agent, peer in ((bot, user), (user, bot)):
            agent.chat_messages[peer][:] = [message | {"context": {"at": len(messages)}} for message in messages]
        return False, None

    bot.register_reply(user, stamp)

    async def turn(text: str) -> str:
        return (await user.a_initiate_chat(bot, message=text, max_turns=1, clear_history=False)).summary

    return turn


@pytest.mark.parametrize("secret", SECRETS, ids=["short", "long"])
@pytest.mark.parametrize(
    "shape",
    [
        in_a_tool,
        in_a_dump,
        in_a_swarms_variables,
        in_the_value,
        in_a_retelling,
        in_messages_passed_on,
        in_an_inner_group,
        in_an_edited_history,
    ],
)
async def test_no_later_run_keeps_a_copy(lab, where, shape, secret):  # noqa: F811
    turn = flow(shape(lab))
    async with Runtime({"turn": turn}, where) as runtime:
        for run_id, text in (("first", "hello"), ("gone", secret), ("third", "and then"), ("fourth", "the end")):
            await (await runtime.start("turn", inputs={"text": text}, session="s", run_id=run_id)).result()
        await runtime.store.delete("gone")
        assert not re.findall(".{,200}SECRET.{,30}", everything_in(where))
        said = json.dumps(await runtime.store.session_messages("s"))
        assert all(text in said for text in ("hello", "and then", "the end"))
        assert [(await runtime.store.load(run_id)).status for run_id in ("third", "fourth")] == ["done"] * 2
        await (await runtime.start("turn", inputs={"text": "more"}, session="s")).result()
        assert await runtime.store.prune(older_than=timedelta()) == 4
    assert everything_in(where) == str([[]] * 8)


async def test_an_error_loses_what_it_quoted(lab, where):  # noqa: F811
    bot = lab.bot("bot", lambda _: "noted")

    @flow
    async def turn(text: str) -> None:
        history = (await bot.a_ask(text)).chat_history
        if text == "fail":
            raise ValueError(f"Cannot read {history[0]['content']!r}")

    async with Runtime({"turn": turn}, where) as runtime:
        await (await runtime.start("turn", inputs={"text": SECRETS[1][:62]}, session="s", run_id="gone")).result()
        run = await runtime.start("turn", inputs={"text": "fail"}, session="s")
        with pytest.raises(ValueError, match="SECRET"):
            await run.result()
        await runtime.store.delete("gone")
        assert (await runtime.store.load(run.id)).error == "ValueError: Cannot read '[deleted]'"
    assert "SECRET" not in everything_in(where)


async def test_words_that_another_turn_said_too_stay(lab, where):  # noqa: F811
    async with Runtime({"turn": flow(in_the_value(lab))}, where) as runtime:
        for run_id, text in (("gone", "yes"), ("also gone", "model"), ("kept", "yes")):
            await (await runtime.start("turn", inputs={"text": text}, session="s", run_id=run_id)).result()
        for run_id in ("gone", "also gone"):
            await runtime.store.delete(run_id)
        [chat] = (await runtime.store.load("kept")).chats.values()
        assert [event.message["content"] for event in chat.messages] == ["yes", "noted"]
        assert [message["content"] for message in await runtime.store.session_messages("s")] == ["yes", "noted"]


@pytest.mark.parametrize("word", ["yes", "Where is my order?"])
async def test_a_later_runs_own_values_stay_though_they_are_the_same_words(lab, where, word):  # noqa: F811
    bot = lab.bot("bot", "no", lambda _: "noted")

    @flow
    async def turn(text: str) -> list:
        await bot.a_ask(text)
        shaped = {"role": "user", "content": word}
        return [word, {"text": word, "content": word}, shaped, json.dumps(shaped), f"Say {word} or no", ["yes", "no"]]

    async with Runtime({"turn": turn}, where) as runtime:
        await (await runtime.start("turn", inputs={"text": word}, session="s", run_id="gone")).result()
        value = await (await runtime.start("turn", inputs={"text": "next"}, session="s", run_id="kept")).result()
        await runtime.store.delete("gone")
        assert (await runtime.store.load("kept")).value == value
        assert [message["content"] for message in await runtime.store.session_messages("s")] == ["next", "noted"]


@pytest.mark.parametrize("source", ["step", "input", "nested chat", "state"])
@pytest.mark.parametrize("word", ["yes", "A rather long sentence. " * 4])
async def test_what_a_later_run_got_for_itself_is_there_when_it_resumes(lab, where, source, word):  # noqa: F811
    clerk, expert = lab.plain("clerk"), lab.plain("user", default_auto_reply=word)

    async def look() -> str:
        """Look."""
        if source == "state":
            current_chat().state["text"] = word
        if source == "nested chat" and word == "yes":
            await clerk.a_initiate_chat(expert, message="Well?", max_turns=1, clear_history=False)
        return "seen"

    bot = lab.bot("bot", "noted", tool_calls(("look", {})), "done", functions=[look])

    @flow
    async def turn(text: str, note: str = "") -> list:
        await bot.a_ask(text)
        found = await step("read", lambda: {"content": word}) if source == "step" and text == "next" else None
        return [found, note, dict(current_chat().state), [m["content"] for m in clerk.chat_messages.get(expert, ())]]

    inputs = {"text": "next", "note": word if source == "input" else ""}
    await turn.a_run({"text": word}, store=where, session="s", run_id="gone")
    value = await turn.a_run(inputs, store=where, session="s", run_id="kept")
    async with Store(where) as store:
        await store.delete("gone")
        assert (await store.load("kept")).value == value
    assert await turn.a_run(inputs, store=where, session="s", run_id="kept") == value
    assert "[deleted]" not in everything_in(where)


CRASHING = """
import asyncio, os, sys
from agentflow import ConversableAgent, Store, flow, step

bot = ConversableAgent("bot", llm_config=False, default_auto_reply="noted", human_input_mode="NEVER")


@flow
async def turn(text: str) -> None:
    history = (await bot.a_ask(text)).chat_history
    if sys.argv[2] == "crash" and text == "next":
        await Store(sys.argv[1]).delete("gone")
    await step("archive", lambda: history)
    if sys.argv[2] == "crash" and text == "next":
        os._exit(9)


if sys.argv[2] == "crash":
    turn.run({"text": "SECRET"}, store=sys.argv[1], session="s", run_id="gone")
turn.run({"text": "next"}, store=sys.argv[1], session="s", run_id="next")
"""


@pytest.mark.parametrize("way", ["delete", "prune", "resume"])
async def test_a_deletion_is_finished_after_a_turn_that_was_at_work_has_crashed(where, way):  # noqa: F811
    assert run_python("-c", CRASHING, where, "crash").returncode == 9
    assert "SECRET" in everything_in(where)
    async with Store(where) as store:
        if way == "delete":
            with pytest.raises(RunNotFound):
                await store.delete("gone")
        elif way == "prune":
            assert await store.prune(older_than=timedelta(days=1)) == 0
        else:
            assert run_python("-c", CRASHING, where, "resume").returncode == 0
        assert "SECRET" not in everything_in(where) and "next" in everything_in(where)


@pytest.mark.parametrize("method", ["delete", "delete_session", "delete_scope"])
async def test_a_code_folder_goes_when_a_deletion_that_was_cut_off_is_called_again(lab, monkeypatch, method):
    runner = lab.plain("runner", code_execution_config={"use_docker": False})
    code = "```sh\necho SECRET > note\n```"
    options = {"store": "runs.db", "scope": "x", "session": "x", "run_id": "x"}
    await a_initiate_chats([entry(lab.plain("user"), runner, code)], **options)
    assert os.listdir("runs.db-code")
    async with Store("runs.db") as store:
        delete = partial(getattr(store, method), "x", **{} if method == "delete_scope" else {"scope": "x"})
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("shutil.rmtree", lambda *_, **__: 1 / 0)
            await delete()
        with suppress(RunNotFound):
            await delete()
    assert not os.listdir("runs.db-code")


async def test_a_turn_that_waits_goes_on_without_the_text(lab, where):  # noqa: F811
    bot, boss = asking_an_expert(lab), lab.plain("boss", human_input_mode="ALWAYS")

    @flow
    async def turn(text: str, waits: bool = False) -> None:
        await bot.a_ask(text)
        if waits:
            await bot.a_initiate_chat(boss, message="Right?", max_turns=1)
            await bot.a_ask("again")

    async with Runtime({"turn": turn}, where) as runtime:
        await (await runtime.start("turn", inputs={"text": "SECRET"}, session="s", run_id="gone")).result()
        run = await runtime.start("turn", inputs={"text": "next", "waits": True}, session="s")
        [question] = await eventually(run.questions)
        await run.status()
        await runtime.store.delete("gone")
        await run.answer(question.id, "yes")
        await run.result()
    asked = json.dumps(lab.requests["expert"][-1])
    assert "again" in asked and "next" in asked and "SECRET" not in asked + everything_in(where)


async def test_a_turn_that_is_at_work_erases_its_copies_when_it_stops(lab, where):  # noqa: F811
    gate = threading.Event()
    bot = asking_an_expert(lab, lambda request: (len(request["messages"]) < 4 or gate.wait(30)) and "noted")

    @flow
    async def turn(text: str) -> str:
        return (await bot.a_ask(text)).summary

    async with Runtime({"turn": turn}, where) as runtime:
        await (await runtime.start("turn", inputs={"text": SECRETS[1]}, session="s", run_id="gone")).result()
        run = await runtime.start("turn", inputs={"text": "next"}, session="s")
        await eventually(lambda: len(lab.requests["expert"]) == 2)
        await runtime.store.delete("gone")
        gate.set()
        assert await run.result() == "done"
        assert "SECRET" not in everything_in(where)
        assert (await runtime.store.load(run.id)).value == "done"


async def test_a_long_session_keeps_a_file_once_and_loses_it_with_its_turn(lab, where):  # noqa: F811
    image = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 30
    data, bot = base64.b64encode(image).decode(), lab.bot("bot", lambda _: "noted")
    await bot.a_ask(["Look.", File(image)], store=where, session="s", run_id="gone")
    async with Store(where) as store:
        for number in range(22):
            await bot.a_ask(f"turn {number}", store=store, session="s")
        assert data in json.dumps(lab.requests["bot"][-1]) and everything_in(where).count(data) == 1
        await store.delete("gone")
        assert data not in everything_in(where)
