"""The few words that tell runs and chats apart are read from the beginning of a stored row."""

import random

import pytest

import agentflow
from tests.support.lab import entry
from tests.support.limits import set_limits
from tests.support.postgres import where  # noqa: F401
from tests.viewer.harness import PNG
from tests.viewer.test_app import client_of

pytestmark = pytest.mark.anyio

WORDS = ["the", "Straße", "日本", "😀", '"so"', "C:\\users", "{x},", "end.", "nul\0", "\1", "line\n", "\ud83d"]


async def test_a_caption_begins_its_text_wherever_the_row_is_cut(lab, where, monkeypatch):  # noqa: F811
    chance = random.Random(0)
    texts = [" ".join(chance.choices(WORDS, k=size)) for size in (1, 10, 100, 1000, 30_000)]
    user, bot = lab.plain("user"), lab.plain("bot", default_auto_reply="ok")
    queue = [entry(user, bot, lambda *_, text=text: text) for text in texts]
    queue.append(entry(user, bot, [texts[1], agentflow.File(PNG * 1000)], prerequisites=[]))
    lines = [" ".join(text.split()).replace("\ud83d", "\ufffd") for text in (*texts, texts[1])]

    @agentflow.flow
    async def keep(note: str, more: list[str]) -> None:
        pass

    async with agentflow.Store(where) as store, client_of(store) as client:
        await agentflow.a_initiate_chats(queue, store=store, run_id="queue", max_concurrency=1)
        await keep.a_run({"note": "A note.", "more": texts[3].replace("\ud83d", "").split()}, store=store)

        async def captions():
            of_runs = [run["caption"] for run in (await client.get("/api/runs")).json()["runs"]]
            of_chats = dict((await client.get("/api/run?run=queue")).json()["captions"])
            return [*of_runs, *(of_chats[str(number)] for number in range(len(queue)))]

        wholes = ["keep · A note.", lines[0], *lines]
        assert await captions() == [whole if len(whole) <= 120 else f"{whole[:120]}…" for whole in wholes]
        for size in range(1, 260, 3):
            set_limits(monkeypatch, CHARACTERS_READ=size)
            for caption, whole in zip((await captions())[1:], wholes[1:], strict=True):
                assert whole.startswith(caption.removesuffix("…")), size


async def test_an_input_that_is_nested_very_deeply_leaves_the_list_readable():
    @agentflow.flow
    async def keep(tree: list) -> None:
        pass

    tree = []
    for _ in range(220):
        tree = [tree]
    async with agentflow.Store("runs.db") as store, client_of(store) as client:
        await keep.a_run({"tree": tree}, store=store, run_id="deep")
        assert [run["run_id"] for run in (await client.get("/api/runs")).json()["runs"]] == ["deep"]
