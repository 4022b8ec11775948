import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from agentflow import (
    Cache,
    ConfigError,
    GroupChat,
    GroupChatManager,
    ModelError,
    RunBusy,
    Runtime,
    Store,
    StoreError,
    a_initiate_chats,
    flow,
    scope_folder,
)
from agentflow.__main__ import main
from tests.store.runs import sql, tables
from tests.support.lab import contents, entry, tool_calls
from tests.support.limits import set_limits
from tests.support.postgres import postgres, postgres_url, where  # noqa: F401

pytestmark = pytest.mark.anyio


def all_files():
    return b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())


def all_rows(where):  # noqa: F811
    return repr([sql(where, f"SELECT * FROM {table}") for table in tables(where)])


async def said(store, scope=None):
    return [message["content"] for message in await store.session_messages("s", scope=scope)]


async def test_no_byte_of_a_scope_is_left_among_many_others(lab, where):  # noqa: F811
    chance, user, echo = random.Random(1), lab.plain("user"), lab.plain("echo", default_auto_reply="ok")
    async with Store(where) as store:
        for number in range(60):
            scope = chance.choice(["gone@example.com", "stays"])
            texts = [f"{scope} {number}.{chat} " * chance.choice([1, 5, 40, 600]) for chat in range(8)]
            queue = [entry(user, echo, text, summary_method=None) for text in texts]
            await a_initiate_chats(queue, store=store, scope=scope, session=chance.choice(["s", None]))
        before = await said(store, "stays")
        assert await store.delete_scope("gone@example.com") > 10
        assert "gone@" not in all_rows(where) and b"gone@" not in all_files()
        assert await said(store, "stays") == before
        assert await store.delete_scope("gone@example.com") == 0


async def test_caches_and_folders_lose_the_scope_and_nothing_else(lab, where):  # noqa: F811
    def save(text: str) -> str:
        """Save a note."""
        (scope_folder("notes") / "note.txt").write_text(text)
        return text

    memory = Cache.in_memory()
    for scope in ("gone", "stays"):
        for name, cache in (("a", Cache.disk()), ("b", memory)):
            config = lab.config(name, tool_calls(("save", {"text": f"secret of {scope}"})))
            bot = lab.plain(name, llm_config={"config_list": [config], "cache": cache}, functions=[save])
            await bot.a_ask("hi", store=where, scope=scope)
    await Store(where).delete_scope("gone")
    assert b"secret of gone" not in all_files() + b"".join(memory.cache._entries.values())
    assert len(memory.cache._entries) == len(list(Path(".cache").rglob("*.json"))) == 2
    assert [path.name for path in Path("notes/_scopes").iterdir()] == ["stays"]


async def test_a_scope_loses_its_part_of_a_work_dir_and_its_own_code_folder(lab):
    from agentflow.coding import LocalCommandLineCodeExecutor

    for executor in (LocalCommandLineCodeExecutor(work_dir="work"), LocalCommandLineCodeExecutor()):
        runner = lab.plain("runner", code_execution_config={"executor": executor})
        code = "```sh\necho secret > note.txt\n```"
        await a_initiate_chats([entry(lab.plain("user"), runner, code)], store="runs.db", scope="gone")
    assert list(Path("work").rglob("note.txt"))
    await Store("runs.db").delete_scope("gone")
    assert b"secret" not in all_files()


async def test_what_could_not_be_erased_is_named_and_a_second_call_finishes(lab, monkeypatch):
    set_limits(monkeypatch, ERASING_PATIENCE=0)
    async with Store("runs.db") as store:
        await lab.bot("bot").a_ask("secret", store=store, scope="gone")
        with closing(sqlite3.connect("runs.db")) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM runs").fetchall()
            with pytest.raises(StoreError, match="a reader"):
                await store.delete_scope("gone")
        await store.delete_scope("gone")
        assert b"secret" not in all_files()


async def test_nothing_is_deleted_while_a_run_is_at_work(lab, where):  # noqa: F811
    async def erase() -> str:
        """Erase."""
        for attempt in (store.delete_scope("u"), store.delete_session("s", scope="u")):
            with pytest.raises(RunBusy):
                await attempt
        return "refused"

    async with Store(where) as store:
        await lab.bot("other").a_ask("a", store=store, scope="u", session="s")
        bot = lab.bot("bot", tool_calls(("erase", {})), functions=[erase])
        assert (await bot.a_ask("b", store=store, scope="u", session="s")).summary == "bot(refused)"
        await bot.a_ask("c", store=store, scope="u", session="t")
        assert await store.delete_session("s", scope="u") == 2
        assert await said(store, "u") == [] and len(await store.runs()) == 1
        for bad in (None, "", 3):
            with pytest.raises(ConfigError):
                await store.delete_scope(bad)


@pytest.mark.parametrize("what", ["run", "session", "scope"])
async def test_a_run_can_be_erased_as_soon_as_it_has_asked_its_question(lab, where, what):  # noqa: F811
    person = lab.plain("person", human_input_mode="ALWAYS")

    @flow
    async def sign() -> None:
        await lab.plain("user").a_initiate_chat(person, message="Sign?", max_turns=1, silent=True)

    async with Runtime({"sign": sign}, where) as runtime:
        run = await runtime.start("sign", scope="u", session="s")
        async for event in run.events():
            if event.type == "question":
                break
        if what == "run":
            await runtime.store.delete(run.id, scope="u")
        elif what == "session":
            await runtime.store.delete_session("s", scope="u")
        else:
            await runtime.store.delete_scope("u")
        assert await runtime.store.runs() == []


@pytest.mark.parametrize("in_a_flow", [False, True])
async def test_a_deleted_run_leaves_its_session_and_the_others_load_and_resume(lab, where, in_a_flow):  # noqa: F811
    ran, secret = [], "the secret " * 60

    def look() -> str:
        """Look."""
        ran.append(1)
        return "seen"

    bot = lab.bot("bot", "A", "B", "C", tool_calls(("look", {})), 400, "D", "E", functions=[look])

    @flow
    async def turn(text: str):
        return (await bot.a_ask(text)).summary

    async def ask(run_id, text):
        options = {"store": store, "session": "s", "run_id": run_id}
        return await turn.a_run({"text": text}, **options) if in_a_flow else (await bot.a_ask(text, **options)).summary

    async def history(run_id):
        return contents(next(r for r in (await store.load(run_id)).results.values() if r.chat_history))

    async with Store(where) as store:
        for run_id, text in (("a", "a"), ("b", secret), ("c", "c")):
            await ask(run_id, text)
        with pytest.raises(ModelError):
            await ask("d", "d")
        await store.delete("b")
        assert secret not in json.dumps(await said(store))
        assert await history("c") == ["a", "A", "c", "C"]
        assert [await ask("c", "c"), await ask("d", "d"), await ask("e", "e")] == ["C", "D", "E"]
        assert ran == [1] and "secret" not in json.dumps(lab.requests["bot"][-2:])
        await store.delete("a")
        assert await history("e") == await said(store) == ["c", "C", "d", None, "seen", "D", "e", "E"]


@pytest.mark.parametrize("seed", range(3))
async def test_snapshots_never_change_what_a_turn_sees(lab, where, monkeypatch, seed):  # noqa: F811
    set_limits(monkeypatch, MOST_ROWS_READ=3)
    chance, turns = random.Random(seed), {}
    user, echo = lab.plain("user"), lab.plain("echo", default_auto_reply="ok")
    async with Store(where) as store:

        async def say(run_id, text):
            turns[run_id] = text
            chat = entry(user, echo, text, clear_history=False)
            results = await a_initiate_chats([chat], store=store, session="s", run_id=run_id, on_change="rerun")
            return contents(results[0])[::2]

        for number in range(30):
            if len(turns) > 2 and chance.random() < 0.3:
                run_id = chance.choice(list(turns))
                if chance.random() < 0.5:
                    await say(run_id, f"edit {number}")
                else:
                    await store.delete(run_id)
                    del turns[run_id]
            assert await say(f"r{number}", f"text {number}") == list(turns.values())


async def test_a_groups_messages_are_listed_once(lab):
    user, group = lab.plain("user"), [lab.bot("a"), lab.bot("b")]
    manager = GroupChatManager(GroupChat([user, *group], [], max_round=3, speaker_selection_method="round_robin"))
    await a_initiate_chats([entry(user, manager)], store="runs.db", session="s")
    assert await said(Store("runs.db")) == ["hi", "a(hi)", "b(a(hi))"]


def test_the_command_line_shows_and_erases(lab, capsys):
    for session in "st":
        lab.bot("bot", "\x1b[2Jhello").ask("hi", store="runs.db", scope="u", session=session)
    place = ["--store", "runs.db", "--scope", "u"]
    assert main(["session", "s", *place]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("user:\n  hi\nbot:\n") and "\x1b" not in shown
    assert main(["erase", "--store", "runs.db"]) != 0
    for words in (["--session", "s"], []):
        assert main(["erase", *words, *place, "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == {"deleted": 1}
    assert main(["session", "t", *place]) != 0
