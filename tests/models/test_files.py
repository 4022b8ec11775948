import base64
import io
import json
import random
import sqlite3
import wave
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image
from pydantic import BaseModel

import agentflow
from agentflow import Budget, ConfigError, ConversableAgent, File, Runtime, Store, a_initiate_chats
from tests.models.vendors import ALL, NATIVE_APIS, Said, Vendor
from tests.support.lab import entry, tool_calls

LARGEST_FILE = 20_000_000
pytestmark = pytest.mark.anyio
PICTURE = Image.frombytes("RGB", (128, 128), random.Random(0).randbytes(128 * 128 * 3))
PDF = b"%PDF-1.4\n1 0 obj << /Type /Page >> endobj"


def saved(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def silence(seconds):
    with wave.open(buffer := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(32_000 * seconds))
    return buffer.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


PNG, WAV = saved(PICTURE), silence(1)
DATA_URL = f"data:image/png;base64,{encoded(PNG)}"
IMAGE_PART = {"type": "image_url", "image_url": {"url": DATA_URL}}


class Shot(BaseModel):
    title: str
    picture: bytes


def agent_of(vendor, **options):
    return ConversableAgent("bot", llm_config=vendor.config(), human_input_mode="NEVER", **options)


def giving(value):
    def look():
        """Look."""
        return value

    return look


def test_a_path_bytes_and_a_data_url_give_the_same_part():
    Path("cat.dat").write_bytes(PNG)
    assert File("cat.dat") == File(Path("cat.dat")) == File(PNG) == File(DATA_URL) == IMAGE_PART
    assert (File(PNG).data, File(WAV).media_type, File(PDF, name="a.pdf").name) == (PNG, "audio/wav", "a.pdf")
    assert repr(File(PNG)) == "<File image/png>"


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("missing.png", "no file at 'missing.png'"),
        (".", "no file at"),
        (b"plain text", "none of these"),
        (b"", "empty"),
        ("data:image/png;base64,***", "valid base64"),
        ("data:image/svg+xml;base64,PHN2Zy8+", "is 'image/svg"),
        ("https://files.invalid/7", "media_type"),
        (7, "not from a int"),
    ],
)
def test_what_is_no_file_is_refused(source, fault):
    with pytest.raises(ConfigError, match=fault):
        File(source)


def test_a_file_past_the_limit_is_refused_before_it_is_read():
    with open("huge.png", "wb") as file:
        file.truncate(10**11)
    for source in ("huge.png", bytes(LARGEST_FILE + 1), "data:image/png;base64," + "*" * 2 * LARGEST_FILE):
        with pytest.raises(ConfigError, match="at most 20 MB"):
            File(source)


@pytest.mark.parametrize("name", ALL)
async def test_files_reach_each_api_and_are_stored_once(name):
    message = ["Compare.", File(PNG), File(PDF)]
    with Vendor(name, Said("", [("look", {})]), "Same.", "Yes.") as vendor:
        bot = agent_of(vendor, functions=[giving(File(PNG))])
        await bot.a_ask(message, store="runs.db", run_id="r", session="s")
        await bot.a_ask(message, store="runs.db", run_id="r", session="s")
        await bot.a_ask("Sure?", store="runs.db", run_id="next", session="s")
    assert [seen.text.count(encoded(PNG)) for seen in vendor.seen] == [1, 2, 2]
    assert all(encoded(PDF) in seen.text for seen in vendor.seen)
    assert '"[image 1]"' in vendor.seen[1].text
    assert [request.body for request in await Store("runs.db").requests("r")] == [s.body for s in vendor.seen[:2]]
    with closing(sqlite3.connect("runs.db")) as db:
        assert "".join(db.iterdump()).count(encoded(PNG)) == 1


@pytest.mark.parametrize(
    ("quirk", "file", "fault"),
    [
        ("messages", File(WAV), "takes no sound"),
        ("responses", File(WAV), "takes no sound"),
        ("responses", File("https://files.invalid/a.mp3"), "takes no sound"),
        ("chat", File("https://files.invalid/a.pdf"), "only as data"),
    ],
)
async def test_an_api_that_cannot_take_a_file_says_so(lab, quirk, file, fault):
    bot = lab.plain("bot", llm_config=lab.config("m") | {"quirks": {"api": quirk}})
    with pytest.raises(ConfigError, match=fault):
        await bot.a_ask(["What?", file])
    assert lab.calls == 0


@pytest.mark.parametrize("name", [name for name in NATIVE_APIS if name != "openai"])
async def test_a_url_is_left_to_the_provider(name):
    with Vendor(name) as vendor:
        await agent_of(vendor).a_ask(["What?", File("https://files.invalid/7", media_type="application/pdf")])
    assert '"https://files.invalid/7"' in vendor.seen[0].text


@pytest.mark.parametrize("name", ["openai", "google"])
async def test_sound_reaches_the_apis_that_take_it(name):
    with Vendor(name, Said("", [("look", {})])) as vendor:
        await agent_of(vendor, functions=[giving(File(WAV))]).a_ask(["Compare.", File(WAV)])
    assert [seen.text.count(encoded(WAV)) for seen in vendor.seen] == [1, 2]


async def test_a_model_is_told_of_a_tools_file_that_it_cannot_take():
    with Vendor("anthropic", Said("", [("look", {})])) as vendor:
        await agent_of(vendor, functions=[giving(WAV)]).a_ask("Listen.")
    assert vendor.seen[1].results == ["[sound 1]\n(This model cannot be shown the files.)"]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (PNG, "[image 1]"),
        (PICTURE, "[image 1]"),
        (io.BytesIO(PNG), "[image 1]"),
        (DATA_URL, "[image 1]"),
        (encoded(PNG), "[image 1]"),
        (f"See ![it]({DATA_URL}).", "See ![it]([image 1])."),
        (["Here.", File(PNG)], '["Here.", "[image 1]"]'),
        ({"shots": [Shot(title="a", picture=PNG)]}, '{"shots": [{"title": "a", "picture": "[image 1]"}]}'),
    ],
    ids=range(8),
)
async def test_a_tools_image_is_shown_as_an_image(lab, value, text):
    result = await lab.bot("bot", tool_calls(("look", {})), "ok", functions=[giving(value)]).a_ask("Look.")
    *_, answer, shown = lab.requests["bot"][1]["messages"]
    assert (answer["content"], shown["content"][1:]) == (text, [IMAGE_PART])
    assert json.dumps(result.chat_history).count(IMAGE_PART["image_url"]["url"]) == 1


async def test_the_older_function_calls_give_files_too(lab):
    bot = lab.bot("bot", {"function_call": {"name": "look", "arguments": "{}"}}, "ok", functions=[giving(PNG)])
    await bot.a_ask("Look.")
    assert lab.requests["bot"][1]["messages"][-1]["content"][1:] == [IMAGE_PART]


@pytest.mark.parametrize("value", [b"BM" + bytes(50_000), PNG + bytes(LARGEST_FILE)], ids=["unknown", "too large"])
async def test_binary_data_that_no_model_takes_is_only_named(lab, value):
    await lab.bot("bot", tool_calls(("look", {})), "ok", functions=[giving(value)]).a_ask("Look.")
    text = lab.requests["bot"][1]["messages"][-1]["content"]
    assert text.startswith("[file not shown: A File ")
    assert len(text) < 200


async def test_a_path_from_a_model_or_a_client_is_not_opened(lab):
    Path("secret.png").write_bytes(PNG)

    def size(file: File) -> int:
        """Its size."""
        return len(file.data)

    calls = tool_calls(("size", {"file": "secret.png"}), ("size", {"file": DATA_URL}))
    await lab.bot("bot", calls, "ok", functions=[size]).a_ask("Size?")
    refused, answered = (message["content"] for message in lab.requests["bot"][1]["messages"][-2:])
    assert "A path is not opened" in refused
    assert answered == str(len(PNG))

    @agentflow.flow
    async def describe(photo: File) -> str:
        return (await lab.bot("eye", "a cat").a_ask(["What?", photo])).summary

    async with Runtime({"describe": describe}, store="runs.db") as runtime:
        for photo in ("secret.png", {"type": "image_url", "image_url": {"url": "file:///secret.png"}}):
            with pytest.raises(ConfigError, match="A path is not opened"):
                await runtime.start("describe", inputs={"photo": photo})
        for photo in (File("secret.png"), DATA_URL):
            await (await runtime.start("describe", inputs={"photo": photo})).result()
    assert [body["messages"][-1]["content"][1:] for body in lab.requests["eye"]] == [[IMAGE_PART]] * 2


async def test_a_queue_takes_files_in_lists_inputs_and_items(lab):
    user, bot = lab.plain("user"), lab.bot("bot", lambda request: "ok")
    queue = [
        entry(user, bot, ["A", File(PNG)], chat_id="list", max_turns=1),
        entry(user, bot, "A{photo}", chat_id="input", max_turns=1),
        entry(user, bot, "A{item}", chat_id="item", max_turns=1, for_each=[File(PNG)]),
        entry(user, bot, lambda *_: ["A", File(PNG)], chat_id="function", max_turns=1),
    ]
    for _ in range(2):
        await a_initiate_chats(queue, inputs={"photo": File(PNG)}, store="runs.db", run_id="r")
    contents = [body["messages"][-1]["content"] for body in lab.requests["bot"]]
    assert contents == [[{"type": "text", "text": "A"}, IMAGE_PART]] * 4


async def test_a_budget_reserves_for_what_a_file_can_cost_and_not_for_its_bytes(lab):
    class Own:
        def complete(self, request):
            return "ok"

    for config in (lab.config("gpt-4o", lambda request: "ok"), {"model": "gpt-4o", "model_client": Own()}):
        bot = lab.plain("bot", llm_config=config | {"max_tokens": 10})
        message = ["What?", File(PNG), File(silence(5))]
        assert (await bot.a_ask(message, budget=Budget(tokens=8000))).summary == "ok"
        with pytest.raises(agentflow.BudgetExceeded):
            await bot.a_ask(message, budget=Budget(tokens=5000))
