"""The page in Chromium, on a store that this process writes and another serves."""

import asyncio
import re
import threading
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

import agentflow
from agentflow.agentchat.group import AgentTarget
from agentflow.agentchat.group.patterns import DefaultPattern
from tests.support.lab import entry, eventually, tool_calls
from tests.support.python import Python
from tests.viewer.harness import browsing, serving, settled
from tests.viewer.scene import EMAIL, due_diligence

pytestmark = [pytest.mark.anyio, pytest.mark.browser]

HTML = """<img src=x onerror="window.ran=1"><script>window.ran=1</script>&amp;'/../#?%"""


@asynccontextmanager
async def viewing(*options, store="runs.db"):
    async with agentflow.Store(store):
        with serving(store, *options) as url:
            async with browsing() as page:
                await page.goto(url)
                yield page


def node(page, name):
    return page.get_by_role("region", name="Graph").get_by_role("button", name=name)


def rows(page):
    return page.get_by_role("listbox", name="Chats").get_by_role("option")


def figure(page, name):
    return page.locator(".figures div", has_text=name).locator("dd")


def talkers(lab, name="bot", **options):
    """Agents that need no model."""
    return lab.plain("user", **options), lab.plain(name, default_auto_reply="fine")


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_a_run_is_followed_live_and_approved(lab, request, database):
    store = "runs.db" if database == "sqlite" else request.getfixturevalue("postgres_url")
    async with viewing(store=store) as page, agentflow.Runtime({"dd": due_diligence(lab, 0.2)}, store) as runtime:
        await expect(page.get_by_text("No runs yet")).to_be_visible()
        run = await runtime.start("dd", run_id="acme", inputs={"company": "Acme"})
        await node(page, "sign-off, waiting").click()
        await expect(page.locator(".question dd")).to_have_text([EMAIL["to"], EMAIL["subject"], "true"])
        await expect(node(page, "follow-up, pending")).to_be_visible()
        await page.get_by_role("button", name="Approve").click()
        assert (await run.result())["sign-off"].chat_history[2]["content"] == f"Sent to {EMAIL['to']}."
        await expect(page.locator(".run-header .pill")).to_have_text("done")
        await expect(page.get_by_role("log")).to_contain_text("The memo is sent.")
        await expect(page.get_by_role("button", name="Approve")).to_have_count(0)
        await expect(figure(page, "Model calls")).to_have_text("9")
        await expect(figure(page, "Cost")).to_have_text("$0.0405")

        await node(page, "legal").click()
        await expect(page.locator(".retry")).to_contain_text("scripted 503")
        await node(page, "financials").click()
        await page.locator("summary", has_text="fetch_filings").click()
        await expect(page.locator(".tool pre")).to_contain_text("2025: revenue")
        await node(page, "memo").click()
        await expect(page.locator('[data-depth="1"] .message strong')).to_have_text(
            ["writer", "critic", "writer", "editor"]
        )
        await page.get_by_role("tab", name="Cost").click()
        await expect(page.get_by_role("row", name="analyst").get_by_role("cell")).to_have_text(
            ["analyst", re.compile("scripted-2"), "2", "200", "20", "$0.0090"]
        )


async def test_the_critical_path_follows_the_prerequisite_that_ended_last(lab):
    gate = threading.Event()
    user, quick = talkers(lab)
    slow = lab.bot("slow", lambda _: gate.wait(60) and "late")
    queue = [
        entry(user, quick, chat_id="first"),
        entry(user, slow, chat_id=1, prerequisites=["first"]),
        entry(user, quick, chat_id="1", prerequisites=["first"]),
        entry(user, quick, chat_id="last", prerequisites=["first", 1, "1"]),
    ]
    async with viewing() as page:
        running = asyncio.ensure_future(agentflow.a_initiate_chats(queue, store="runs.db"))
        await expect(figure(page, "Chats done")).to_have_text("2 / 4")  # until then, both 1 and "1" are running
        await node(page, "1, running").click()
        await expect(page.locator(".message .text")).to_have_count(1)
        gate.set()
        await running
        await expect(page.locator(".message .text").last).to_have_text("late")
        await expect(figure(page, "Chats done")).to_have_text("4 / 4")
        marked = await rows(page).evaluate_all("rows => rows.map((row) => 'critical' in row.dataset)")
        assert marked == [True, True, False, True]
        await page.get_by_label("Critical path only").check()
        await expect(rows(page).locator(".clip")).to_have_text(["first", "1", "last"])


async def test_html_stays_text_wherever_it_is(lab):
    def look(text: str) -> str:
        return text

    def fail(*_):
        raise ValueError(HTML)

    user = lab.plain(HTML.replace(" ", "/"))
    image = {"type": "image_url", "image_url": {"url": f"{lab.url}/picture.png"}}
    bot = lab.bot("<b>bot</b>", tool_calls(("look", {"text": HTML})), f"{HTML}\n```html\n{HTML}\n```\n\ud83d")
    agentflow.register_function(look, caller=bot, executor=user, description="Looks.", needs_approval=True)
    message = {"content": [{"type": "text", "text": HTML}, image]}
    queue = [entry(user, bot, message, chat_id=HTML, max_turns=2, summary_method=fail)]
    async with viewing() as page, agentflow.Runtime({HTML: lambda _: queue}, "runs.db") as runtime:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        await runtime.start(HTML, run_id=HTML, scope=HTML, inputs={HTML: HTML})
        await expect(page.locator("h1")).to_have_text(HTML)
        await page.get_by_role("link", name="Inbox").click()
        await expect(page.locator(".question dd")).to_have_text(HTML)
        await expect(page.locator(".questions .tag")).to_have_text(HTML)
        await page.locator(".questions header a").click()
        await page.get_by_role("button", name="Approve").click()
        await expect(page.locator(".run-header .banner")).to_have_text(f"ValueError: {HTML}")
        await expect(page.locator(".prose pre")).to_have_text(HTML)
        await expect(page.locator(".message .text").first).to_have_text(HTML.replace("&amp;", "&"))
        await expect(page.locator(".file")).to_contain_text("picture.png")
        await expect(page.locator(".message strong").first).to_have_text(user.name)
        for place in (".runs strong", ".node strong", ".row .shortened", ".chat > header h2", ".tool pre"):
            await expect(page.locator(place)).to_have_text(HTML)
        await page.get_by_role("tab", name="Cost").click()
        await expect(page.get_by_role("cell").first).to_have_text("<b>bot</b>")
        await page.get_by_role("tab", name="Inputs").click()
        await expect(page.locator(".inputs dt").first).to_have_text(HTML)
        await expect(page.locator("body :is(script, b, img:not(.brand img))")).to_have_count(0)
        assert await page.evaluate("window.ran") is None
        asked = {url.partition("?")[0].removeprefix(page.url.partition("#")[0]) for url in requested}
        assert {path for path in asked if not path.startswith("api/")} <= {"icon.svg"}


async def test_the_inbox_answers_and_rejects_and_keeps_what_is_typed(lab):
    paid = []

    def pay(account: int, payee: str) -> str:
        paid.append(account)
        return "paid"

    user = lab.plain("user")
    bot = lab.bot("bot", tool_calls(("pay", {"account": 12345678901234567891, "payee": "bob\u202e"})), "ok")
    agentflow.register_function(pay, caller=bot, executor=user, description="Pays.", needs_approval=True)
    asker, other = talkers(lab, human_input_mode="ALWAYS")
    flows = {"pay": [entry(user, bot, max_turns=2)], "ask": [entry(asker, other, max_turns=2)]}
    async with viewing() as page, agentflow.Runtime(flows, "runs.db") as runtime:
        await page.get_by_role("link", name="Inbox").click()
        await expect(page.get_by_text("Nothing to answer")).to_be_visible()
        asking = await runtime.start("ask")
        await page.get_by_label("Your answer").fill("make it ")
        paying = await runtime.start("pay")
        await expect(page.locator(".question dd")).to_have_text(["12345678901234567891", "bob\\u{202e}"])
        await expect(page.locator("#inbox-count")).to_have_text("2")
        await page.keyboard.type("shorter")
        await page.keyboard.press("Enter")
        assert (await asking.result())[0].human_input == ["make it shorter"]
        await page.get_by_label("Reason, if you reject it").fill("yes")
        await page.get_by_role("button", name="Reject").click()
        assert ((await paying.result())[0].human_input, paid) == (["no: yes"], [])
        await page.get_by_role("button", name="Clear settled").click()
        await expect(page.get_by_text("Nothing to answer")).to_be_visible()


async def test_an_answer_that_comes_second_is_told_so(lab):
    async with viewing() as page:
        flows = {"ask": [entry(*talkers(lab, human_input_mode="ALWAYS"), max_turns=2)]}
        async with agentflow.Runtime(flows, "runs.db") as runtime:
            run = await runtime.start("ask")

            async def answer_first(route):
                await run.answer((await run.questions())[0].id, "first")
                await route.continue_()

            await page.route("**/api/answers*", answer_first)
            await page.get_by_label("Your answer").fill("second")
            await page.get_by_role("button", name="Send").click()
            await expect(page.get_by_role("status")).to_contain_text("already has its answer")
            await expect(page.get_by_role("log")).to_contain_text("Answered elsewhere: first")
            await expect(page.get_by_label("Your answer")).to_have_value("second")


async def test_a_group_shows_each_speaker_and_a_long_reply_opens(lab):
    members = [lab.bot("poet", "la " * 2000 + "the end"), lab.bot("critic", "too long")]
    user = lab.plain("user")
    group = agentflow.GroupChat([user, *members], [], max_round=3, speaker_selection_method="round_robin")
    await agentflow.a_initiate_chats(
        [entry(user, agentflow.GroupChatManager(group, llm_config=False))], store="runs.db"
    )
    async with viewing() as page:
        await expect(page.locator(".message strong")).to_have_text(["user", "poet", "critic"])
        await expect(page.get_by_role("log")).not_to_contain_text("the end")
        await page.get_by_role("button", name="Show all 6,007 characters").click()
        await expect(page.get_by_role("log")).to_contain_text("the end")


async def test_a_swarm_shows_its_handoffs_and_variables(lab):
    desk, clerk = lab.bot("desk"), lab.bot("clerk")
    desk.handoffs.set_after_work(AgentTarget(clerk))
    swarm = {"pattern": DefaultPattern(desk, [desk, clerk]), "message": "hi", "context_variables": {"note": HTML}}
    await agentflow.a_initiate_chats([swarm], store="runs.db")
    async with viewing() as page:
        await expect(page.locator(".variables dd")).to_have_text([HTML])
        await expect(page.get_by_role("log")).to_contain_text("desk hands off to clerk · after work")
        await expect(page.get_by_role("log")).to_contain_text("clerk ends the swarm")
        await expect(page.locator(".handed-on dd")).to_have_text([HTML])


@pytest.mark.parametrize("shape", ["fan", "chain"])
async def test_a_thousand_chats_can_be_reached_by_keyboard_and_search(lab, shape):
    user, bot = talkers(lab)
    needs = {"fan": lambda n: [] if n < 999 else list(range(999)), "chain": lambda n: [n - 1] if n else []}[shape]
    queue = [entry(user, bot, f"task {n}", chat_id=n, prerequisites=needs(n)) for n in range(1000)]
    await agentflow.a_initiate_chats(queue, store="runs.db")
    async with viewing() as page:
        await expect(figure(page, "Chats done")).to_have_text("1,000 / 1,000")
        await expect(page.locator(".node")).to_have_count(1000)
        assert 0 < await rows(page).count() < 50
        await page.get_by_role("listbox").press("Home")
        await expect(page.get_by_role("log")).to_contain_text("task 0")
        await page.keyboard.press("End")
        await expect(page.get_by_role("option", name="999, done", selected=True)).to_be_in_viewport()
        await expect(page.locator(".node[aria-current]")).to_be_in_viewport()
        await page.get_by_label("Find a chat").fill("567")
        await expect(rows(page)).to_have_count(1)
        await rows(page).click()
        await page.reload()
        await expect(page.get_by_role("log")).to_contain_text("task 567")


async def test_the_keyboard_reaches_the_graph_and_the_tabs(lab):
    await agentflow.a_initiate_chats([entry(*talkers(lab), f"task {n}") for n in range(3)], store="runs.db")
    async with viewing() as page:
        await expect(page.get_by_role("log")).to_contain_text("task 2")
        for key in ("Tab", "Enter", "Tab", "Tab", "Tab", "ArrowLeft"):
            await page.keyboard.press(key)
        await expect(node(page, "1, done")).to_be_focused()
        await expect(page.get_by_role("log")).to_contain_text("task 1")
        for key in ("Tab", "ArrowRight", "ArrowRight"):
            await page.keyboard.press(key)
        await expect(page.get_by_text("No model has been called.")).to_be_visible()


async def test_a_summary_and_an_output_are_shown(lab):
    chat = entry(lab.plain("user"), lab.bot("bot", '{"score": 7}'), summary_method=lambda *_: "in short")
    await agentflow.a_initiate_chats([chat | {"output_type": dict[str, int]}], store="runs.db")
    async with viewing() as page:
        await expect(page.locator(".handed-on :is(p, pre)")).to_have_text(["in short", '{"score": 7}'])


async def test_what_a_rerun_replaced_is_marked(lab):
    for text in ("old", "new"):
        await agentflow.a_initiate_chats([entry(*talkers(lab), text)], store="runs.db", run_id="r", on_change="rerun")
    async with viewing() as page:
        await expect(page.locator(".message:not(.replaced) .body")).to_contain_text(["new", "fine"])
        await expect(page.locator(".message.replaced .body")).to_contain_text([re.compile("replaced.*old"), "fine"])


async def test_runs_are_paged_and_filtered(lab):
    async with viewing() as page:
        for number in range(32):
            queue = [entry(*talkers(lab), summary_method=lambda *_, n=number: str(1 / n))]
            await agentflow.a_initiate_chats(queue, store="runs.db", run_id=f"r{number}", on_error="continue")
        names = page.locator(".runs strong")
        await expect(names).to_have_text([f"r{number}" for number in range(31, 1, -1)])
        await page.get_by_role("button", name="Older").click()
        await expect(names).to_have_text(["r1", "r0"])
        await page.get_by_label("Filter runs by status").select_option("failed")
        await expect(names).to_have_text(["r0"])
        await names.click()
        await expect(page.get_by_role("log")).to_contain_text("ZeroDivisionError")
        await page.get_by_label("Filter runs by status").select_option("crashed")
        await expect(page.get_by_text("No run is crashed.")).to_be_visible()


async def test_a_run_whose_process_is_killed_shows_as_crashed(lab):
    program = (
        "import agentflow as a, sys; config = {'model': 'slow', 'base_url': sys.argv[1], 'api_key': 'k'};"
        "bot = a.AssistantAgent('bot', llm_config={'config_list': [config]});"
        "a.initiate_chats([{'sender': bot, 'recipient': a.AssistantAgent('b', llm_config=config), 'message': 'hi',"
        "'silent': True}], store='runs.db')"
    )
    lab.config("slow", lab.hang)
    async with viewing() as page:
        with Python("-c", program, lab.url) as process:
            try:
                await eventually(lambda: lab.calls)
                await expect(node(page, "0, running")).to_be_visible()
            finally:
                process.kill()
        await expect(page.locator(".run-header .pill")).to_have_text("crashed")
        await expect(node(page, "0, interrupted")).to_be_visible()


async def test_it_recovers_from_a_lost_server_and_a_deleted_run(lab):
    await agentflow.a_initiate_chats([entry(*talkers(lab), "before")], store="runs.db", run_id="r")
    async with viewing() as page:
        await expect(page.get_by_role("log")).to_contain_text("before")
        await page.context.set_offline(True)
        await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        await page.context.set_offline(False)
        await expect(page.get_by_role("alert")).to_be_hidden()
        await agentflow.Store("runs.db").delete("r")
        await expect(page.get_by_text("Run not found")).to_be_visible()
        await agentflow.a_initiate_chats([entry(*talkers(lab), "after")], store="runs.db", run_id="r")
        await expect(page.locator(".message .text")).to_have_text(["after", "fine"])


async def test_the_page_asks_for_its_token_and_can_be_read_only(lab):
    flows = {"ask": [entry(*talkers(lab, human_input_mode="ALWAYS"), max_turns=2)]}
    async with agentflow.Runtime(flows, "runs.db") as runtime:
        await settled(await runtime.start("ask", run_id="private"))
    async with viewing("--token", "a-long-enough-secret", "--read-only") as page:
        await page.get_by_label("Token", exact=True).fill("wrong")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("That token is wrong.")).to_be_visible()
        await expect(page.get_by_text("private")).to_have_count(0)
        await page.get_by_label("Token", exact=True).fill("a-long-enough-secret")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("log")).to_contain_text("This viewer is read-only.")
        await expect(page.get_by_role("dialog")).to_be_hidden()


async def test_the_theme_follows_the_system_until_it_is_switched():
    dark, light = re.compile(r"rgb\(\d\d?, "), re.compile(r"rgb\(2\d\d, ")
    async with viewing() as page:
        await expect(page.locator("body")).to_have_css("background-color", light)
        await page.emulate_media(color_scheme="dark")
        await expect(page.locator("body")).to_have_css("background-color", dark)
        await page.get_by_label("Switch between light and dark").click()
        await page.reload()
        await expect(page.locator("body")).to_have_css("background-color", light)


async def test_a_long_wait_is_folded_and_the_ticks_skip_it():
    async with viewing() as page:
        places, ticks = await page.evaluate("""async () => {
            const { timeScale } = await import("./time-scale.js");
            const scale = timeScale({ start: 0, end: 86410, pauses: [{ start: 5.5, end: 86405.5 }] });
            return [[0, 5.5, 86405.5, 86410].map(scale.at), scale.ticks(6)];
        }""")
    assert places == pytest.approx([0, 5.5 / 11.2, 6.7 / 11.2, 1])
    assert [tick["seconds"] for tick in ticks] == [0, 2, 4, 6, 8]
    assert ticks[3]["place"] == pytest.approx(7.2 / 11.2)


@pytest.mark.filterwarnings("ignore:No price is known")
async def test_a_model_with_no_price_is_not_shown_as_free(lab):
    bot = agentflow.ConversableAgent("bot", llm_config=lab.config("my-own") | {"price": None})
    await agentflow.a_initiate_chats([entry(lab.plain("user"), bot, chat_id="only")], store="runs.db", run_id="r")
    async with viewing() as page:
        await expect(figure(page, "Cost")).to_have_text("unpriced")
        await expect(node(page, "only")).to_contain_text("unpriced")
        await page.get_by_role("tab", name="Cost").click()
        await expect(page.get_by_role("row", name="bot")).to_contain_text("unpriced")
        await expect(page.locator("body")).not_to_contain_text("$0")
