import asyncio
import random
import re

import pytest

import agentflow
from agentflow._store import search as searching
from agentflow._store.search import glance, runs_named, search
from tests.support.lab import entry, tool_calls

pytestmark = pytest.mark.anyio

WORDS = [
    *["the", "a", "note", "Refund", "ПРИвет", "Straße", "ΟΔΟΣ", "λόγος", "日本", "100%", "a_b", "wow!", "it's"],
    *['"so"', "C:\\new", "{x}", "{y},", "end.", "one,", "tab\t", "nul\0", "line\n", "İz"],
]


async def say(lab, store, run_id, text, **options):
    queue = [entry(lab.plain("user"), lab.plain("bot", default_auto_reply="ok"), lambda *_: text)]
    await agentflow.a_initiate_chats(queue, store=store, run_id=run_id, **options)


async def found(store, text, **options):
    hits, before = await search(store, text, **options)
    assert before is None
    return [(hit.run.run_id, hit.place, hit.key) for hit in hits]


async def test_each_place_is_searched_and_nothing_else(lab, where):
    @agentflow.flow
    async def triage(text: str) -> str:
        return "sorted"

    def look_up(city: str) -> str:
        return "Drizzle"

    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("look_up", '{"city": "Tromsø"}')), "Take a coat.")
    agentflow.register_function(look_up, caller=bot, executor=user, description="The weather.")
    async with agentflow.Store(where) as store:
        await agentflow.a_initiate_chats([entry(user, bot, max_turns=2)], store=store, run_id="Order-17", session="kim")
        async with agentflow.Runtime({"helpdesk": triage}, store) as runtime:
            run = await runtime.start("helpdesk", run_id="r2", inputs={"text": "x " * 300 + "Zebra"})
            await run.result()
        await agentflow.a_run_batch(triage, [{"text": "plum"}, {"text": "Quince"}], store=store, run_id="r3")

        assert await found(store, "order-1") == [("Order-17", "id", None)]
        assert await found(store, "KIM") == [("Order-17", "session", None)]
        assert await found(store, "helpdesk") == [("r2", "flow", None)]
        assert await found(store, "zebra") == [("r2", "input", None)]
        assert await found(store, "quince") == [("r3", "row", "1")]
        for phrase in ("TROMSØ", "drizzle", "a coat."):
            assert await found(store, phrase) == [("Order-17", "message", "0")]
        for phrase in ("content", "assistant", "%", "T_ke", "' OR 1=1 --", "\0", "\ud800", "?"):
            assert await found(store, phrase) == []
        [hit], _ = await search(store, "A COAT")
        assert hit.excerpt == ("Take ", "a coat", ".")
        with pytest.raises(agentflow.ConfigError, match="1 to 200 characters, not 201"):
            await search(store, "x" * 201)


async def test_a_flow_that_a_program_runs_is_found_by_its_name_and_no_runtime_takes_it(where):
    @agentflow.flow
    def prüfung(number: int) -> float:
        return 1 / number

    async with agentflow.Store(where) as store:
        await asyncio.to_thread(prüfung.run, {"number": 1}, store=where, run_id="plain")
        await agentflow.a_run_batch(prüfung, [{"number": 1}], store=store, run_id="rows")
        for _ in range(2):  # The second attempt writes the run's inputs and options again.
            with pytest.raises(ZeroDivisionError):
                await prüfung.a_run({"number": 0}, store=store, run_id="resumed")
        assert await found(store, "PRÜFUNG") == [(run_id, "flow", None) for run_id in ("resumed", "rows", "plain")]
        async with agentflow.Runtime({"prüfung": prüfung}, store) as runtime:
            with pytest.raises(agentflow.ConfigError, match="not of one of this Runtime's flows"):
                await (await runtime.get("resumed")).resume()


async def test_runs_that_only_begin_like_the_phrase_are_not_read(lab, where, monkeypatch):
    read, places = [], searching._places
    monkeypatch.setattr(searching, "_places", lambda *arguments: read.append(arguments) or places(*arguments))
    async with agentflow.Store(where) as store:
        for number in range(6):
            text = "pad " * (150 * (number % 2)) + f"Hello, thank you for your order, which is number {number}."
            await say(lab, store, f"r{number}", text)
        for number in (2, 3):
            phrase = f"hello, thank you for your order, which is number {number}"
            assert await found(store, phrase) == [(f"r{number}", "message", "0")]
        await say(lab, store, "sentences", ". ".join(f"Number {number} is your order" for number in range(300)))
        assert await found(store, "order zebra") == []
    assert len(read) == 2


async def test_a_glance_gives_the_newest_hits_without_a_scan(lab, where, monkeypatch):
    async with agentflow.Store(where) as store:
        for number, word in enumerate(("zebra", "zebra", "horse", "zebra")):
            await say(lab, store, f"r{number}", "pad " * 150 + word)
        hits, _ = await search(store, "zebra")
        monkeypatch.delattr(searching, "_holders")
        monkeypatch.setattr(searching, "_RUNS_READ_AT_ONCE", 3)
        monkeypatch.setattr(searching, "GLANCE_SECONDS", 600)
        assert (await glance(store, "zebra"), len(hits)) == (hits[:2], 3)
        monkeypatch.setattr(searching, "GLANCE_SECONDS", -1)
        assert await glance(store, "zebra") == []


async def test_a_phrase_is_found_across_each_cut_of_a_very_long_row(lab, where):
    @agentflow.flow
    async def keep(notes: list[str]) -> None:
        pass

    notes = [f"a{number}, b c d e f, g{number}" for number in range(300)]
    async with agentflow.Store(where) as store:
        await keep.a_run({"notes": notes}, store=store, run_id="notes", scope="acme")
        for note in notes[:40]:
            assert await found(store, note) == [("notes", "input", None)], note
        assert [hit.run.scope for hit in await runs_named(store, "notes")] == ["acme"]
        assert await runs_named(store, "note") == await runs_named(store, "notes", scope="globex") == []


@pytest.mark.parametrize("many_texts", [5000, 0])
async def test_any_stretch_of_a_text_is_found_wherever_the_text_was_cut(lab, where, monkeypatch, many_texts):
    monkeypatch.setattr(searching, "MANY_TEXTS", many_texts)
    chance = random.Random(many_texts)

    def text_of(size, joints):
        return "".join(chance.choice([*WORDS, str(chance.randrange(999))]) + chance.choice(joints) for _ in range(size))

    texts = [text_of(10, " "), text_of(90, " "), text_of(900, " "), text_of(900, " " * 60 + "\n")]
    texts.append(" ".join(str(chance.randrange(10**4)) for _ in range(1200)))
    texts.append(texts[2] + texts[3])
    async with agentflow.Store(where) as store:
        for number, text in enumerate(texts):
            await say(lab, store, f"r{'abcdef'[number]}", text)
        for _ in range(100 if many_texts else 10):
            text = chance.choice(texts)
            start = chance.randrange(len(text))
            phrase = text[start : start + chance.randint(6, 60)]
            if phrase.swapcase().swapcase() == phrase and "ß" not in phrase:
                phrase = phrase.swapcase()
            pattern = re.compile(re.escape(phrase), re.IGNORECASE)
            expected = {f"r{'abcdef'[number]}" for number, text in enumerate(texts) if pattern.search(text)}
            assert {run_id for run_id, *_ in await found(store, phrase)} == expected, phrase


async def test_it_keeps_to_a_scope_goes_on_by_pages_and_forgets_what_is_erased(lab, where, monkeypatch):
    monkeypatch.setattr(searching, "RUNS_AT_ONCE", 2)
    async with agentflow.Store(where) as store:
        for number in range(8):
            text = "pad " * (100 * (number % 4 // 2)) + "secret"
            await say(lab, store, f"r{number}", text, scope=["acme", "globex"][number % 2], session="s")
        assert [run_id for run_id, *_ in await found(store, "secret", scope="acme")] == ["r6", "r4", "r2", "r0"]
        assert await found(store, "secret", scope=None) == []
        for options in ({"limit": 3}, {"seconds": 0}):
            pages = [await search(store, "secret", **options)]
            while pages[-1][1] is not None:
                pages.append(await search(store, "secret", before=pages[-1][1], **options))
            assert len(pages) > 2
            assert [hit.run.run_id for hits, _ in pages for hit in hits] == [f"r{7 - number}" for number in range(8)]
        await store.delete_scope("acme")
        await store.delete("r3", scope="globex")
        assert [run_id for run_id, *_ in await found(store, "secret")] == ["r7", "r5", "r1"]
