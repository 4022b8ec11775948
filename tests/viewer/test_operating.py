"""An operator's day in Chromium. A browser is dear, so each test is a tour of one store."""

import asyncio
import json
import re
import time
from pathlib import Path

import pytest
from playwright.async_api import expect

import agentflow
from tests.support.lab import USAGE, entry, eventually, tool_calls
from tests.support.postgres import where  # noqa: F401
from tests.viewer.harness import PNG, button, settled, tabs

pytestmark = [pytest.mark.anyio, pytest.mark.browser, pytest.mark.timeout(360)]

PDF = b"%PDF-1.4 a report"
LONG = "customer-feedback-from-the-northern-region-"
MARKDOWN = """\
## Findings

It is **safe**, says [the manual](http://127.0.0.1:9/manual). [Run](javascript:alert(1)) <b>raw</b>
![chart](http://127.0.0.1:9/chart.png)

```python title="a.py"
one = 1
```

- An item

  ```
  two = 2
  ```

````md
```
three
```
````

| Region | Sales |
|---|--:|
| North | 12 |

The end."""


def figure(page, name):
    return page.locator(".figures div", has_text=name).locator("dd")


def status(page):
    return page.locator(".run-header .pill")


def payments(lab, paid):
    def pay(payee: str) -> str:
        paid.append(payee)
        return "paid"

    def flow(inputs):
        user = lab.plain("user", human_input_mode="ALWAYS" if inputs.get("asks") else "NEVER")
        bot = lab.bot("bot", answer)
        agentflow.register_function(
            pay, caller=bot, executor=user, description="Pays.", needs_approval="asks" not in inputs
        )
        return [entry(user, bot, inputs["payee"], chat_id="pay", max_turns=2)]

    def answer(request):
        last = request["messages"][-1]
        return tool_calls(("pay", {"payee": last["content"]})) if len(request["messages"]) == 2 else "ok"

    asker, other = lab.plain("user", human_input_mode="ALWAYS"), lab.plain("other", default_auto_reply="fine")
    ask = [entry(asker, other, chat_id=name, max_turns=2, prerequisites=[]) for name in ("a", "b")]
    return {"pay": flow, "ask": ask}


async def test_answering(lab, where):  # noqa: F811
    flows = payments(lab, paid := [])
    async with tabs(where, "--scope", "acme", count=2) as (tab, other):
        await expect(tab.page.get_by_text("Only the scope acme")).to_be_visible()
        async with agentflow.Runtime(flows, where) as runtime:
            await no_card_moves(runtime, tab, other, paid)
            await an_empty_answer_runs_nothing(runtime, tab, paid)
            await drafts_are_kept(runtime, tab, other)
            await settled(await runtime.start("pay", run_id="late", scope="acme", inputs={"payee": "dan"}))
        await a_failed_send_says_so(tab)
        await expect(status(tab.page)).to_have_text("queued")
        await expect(tab.page.locator(".chat > header .pill")).to_have_text("queued")
        await expect(tab.page.locator(".run-header .banner")).to_contain_text("a Runtime with the flow pay")
        await expect(tab.page.locator(".runs a", has_text="late")).to_contain_text("queued")
        async with agentflow.Runtime(flows, where, question_timeout=3600) as runtime:
            await expect(status(tab.page)).to_have_text("done")
            await time_is_that_of_the_store(runtime.store, tab.page)
            page = await tab.open(inbox="")
            await runtime.start("pay", run_id="slow", scope="acme", inputs={"payee": "eve"})
            card = page.locator("article.card", has_text="slow / pay")
            await card.get_by_role("textbox").fill("who is")
            await runtime.store._write(let_open_questions_expire)
            await expect(card).to_contain_text("Nobody answered in time. Your text above was not sent.")
            await expect(card.get_by_role("textbox")).to_have_value("who is")
    assert paid == ["alice", "carol\u200b\xa0", "dan"]


def let_open_questions_expire(tx):
    """A short `question_timeout` could pass before the test has typed its draft."""
    tx.execute("UPDATE questions SET expires_at = ? WHERE state = 'open'", tx.now)


async def no_card_moves(runtime, tab, other, paid):
    await tab.resize(390)
    runs = [await runtime.start("pay", run_id="first", scope="acme", inputs={"payee": "alice"})]
    await settled(runs[0])
    runs.append(await runtime.start("pay", run_id="second", scope="acme", inputs={"payee": "bob"}))
    page = await tab.open(inbox="")
    upper, lower = page.locator("article.card").nth(0), page.locator("article.card").nth(1)
    await expect(button(lower, "Approve")).to_be_enabled()
    widths = "age => ['just now', '59 min ago'].map(text => (age.textContent = text) && age.offsetWidth)"
    assert len(set(await upper.locator(".age").evaluate(widths))) == 1
    await button(upper, "Approve").hover()
    place, pointer = await lower.bounding_box(), await button(upper, "Approve").bounding_box()

    await button((await other.open(inbox="")).locator("article.card").first, "Approve").click()
    await expect(other.page.get_by_role("status")).to_have_text("Approved: pay(payee=alice).")
    await expect(upper).to_contain_text("Approved elsewhere: pay(payee=alice).")
    await page.mouse.click(pointer["x"] + 10, pointer["y"] + 10)
    assert await lower.bounding_box() == place
    await tab.photograph("inbox-390")
    await button(lower, "Reject").click()
    await expect(page.get_by_role("status")).to_have_text("Rejected: pay(payee=bob).")
    await asyncio.gather(*(run.result() for run in runs))
    assert paid == ["alice"]
    await tab.resize(1440)


async def an_empty_answer_runs_nothing(runtime, tab, paid):
    run = await runtime.start("pay", run_id="asks", scope="acme", inputs={"payee": "carol\u200b\xa0", "asks": True})
    page = await tab.open(run="asks", scope="acme")
    await expect(page.locator(".question dd")).to_have_text("carol\\u{200b}\\u{a0}")
    await expect(button(page, "Run the call")).to_be_enabled()
    await expect(button(page, "Send")).to_be_disabled()
    await page.get_by_label("Your answer").press("Enter")
    await tab.photograph("pending-call")
    assert len(await run.questions()) == 1
    await button(page, "Run the call").click()
    await run.result()
    assert len(paid) == 2


async def drafts_are_kept(runtime, tab, other):
    run = await runtime.start("ask", run_id="two", scope="acme")
    page = await tab.open(run="two", scope="acme", chat='"a"')
    box, log = page.get_by_label("Your answer"), page.get_by_role("log")
    await box.click()  # Typing alone would not wait for the box to be shown.
    await box.press_sequentially("half a", delay=40)
    await page.get_by_role("option", name="b, waiting").click()
    await expect(box).to_have_value("")
    await box.fill("for b")
    await page.go_back()
    await expect(box).to_have_value("half a")

    await (await other.open(run="two", scope="acme", chat='"a"')).get_by_label("Your answer").fill("the winner")
    await button(other.page, "Send").click()
    await expect(log).to_contain_text("Answered elsewhere: the winner Your text above was not sent.")
    await expect(box).to_have_value("half a")

    await page.go_forward()
    await expect(box).to_have_value("for b")
    await button(other.page, "Cancel run…").click()
    await button(other.page, "Cancel the run").click()
    await expect(log).to_contain_text("Its run was cancelled before anyone answered.")
    await expect(box).to_have_value("for b")
    await button(other.page, "Resume…").click()
    await button(other.page, "Resume the run").click()
    await expect(status(page)).to_have_text("waiting")
    await expect(page.locator(".chat > header .pill")).to_have_text("waiting")
    await button(page, "Send").click()
    assert [result.human_input for result in (await run.result()).values()] == [["the winner"], ["for b"]]


async def a_failed_send_says_so(tab):
    page = await tab.open(run="late", scope="acme")
    await page.route("**/api/answers*", lambda route: route.abort())
    await button(page, "Approve").click()
    await expect(page.locator(".question .problem")).to_contain_text("cannot be reached")
    held = []
    # The page would give up on this request ten seconds later, which a busy machine may need to get through the rest.
    await page.evaluate("void (AbortSignal.timeout = () => new AbortController().signal)")
    await page.route("**/api/answers*", lambda route: held.append(route))
    await button(page, "Approve").click()
    await expect(page.locator(".question .problem")).to_be_hidden()
    await expect(page.locator("#trouble")).to_contain_text("is not answering")
    await held[0].continue_()
    await expect(page.get_by_role("log")).to_contain_text("Approved: pay(payee=dan).")
    await expect(page.locator("#trouble")).to_be_hidden()
    await page.unroute_all()


async def time_is_that_of_the_store(store, page):
    chat = (await store.load("late", scope="acme")).chats["pay"]
    number, unit = (await page.locator(".chat > header > .muted").inner_text()).split()[:2]
    assert float(number) / {"ms": 1000, "s": 1}[unit] == pytest.approx(chat.seconds, abs=0.051)
    assert chat.seconds < chat.ended_at - chat.started_at - 5


async def test_reading(lab, where):  # noqa: F811
    await store_a_mixed_run(lab, where)
    async with tabs(where) as (tab,):
        store = agentflow.Store(where)
        await figures_are_the_ledgers(store, tab, "mixed")
        await chats_sort_and_filter(tab)
        await markdown_and_files(tab)
        await each_call_is_shown(lab, tab)
        await narrow_screens(tab)


async def test_following_and_mending(lab, where):  # noqa: F811
    async with tabs(where) as (tab,):
        store = agentflow.Store(where)
        await a_flow_and_its_items(lab, store, tab)
        await tokens_come_live(lab, store, tab)
        await a_call_that_did_not_run_is_run_again(lab, store, tab)
        await a_budget_is_raised_and_a_doubt_settled(lab, store, tab)


async def test_three_clicks_tell_why_an_answer_was_slow_dear_or_wrong(lab):
    is_last = asyncio.Event()
    scout, writer = lab.bot("scout"), lab.plain("writer", llm_config=lab.config("writer") | {"price": [10, 20]})

    async def wait_for_the_others(agent, messages, sender, config):
        if messages[-1]["content"] == "About tariffs":
            await is_last.wait()
            await asyncio.sleep(time.monotonic() - began)  # It outlasts them on a machine of any speed.
        return False, None

    @agentflow.flow
    async def research(topic: str) -> str:
        slow = asyncio.ensure_future(scout.a_ask("About tariffs"))
        await scout.a_ask("About supply")
        report = await writer.a_ask([f"Write on {topic}.", agentflow.File(PNG * 100)])
        is_last.set()
        await slow
        return report.summary

    scout.register_reply([agentflow.Agent, None], wait_for_the_others)
    began = time.monotonic()
    await research.a_run({"topic": "batteries"}, store="runs.db")
    await lab.bot("support").a_ask("Where is my parcel?", store="runs.db")
    async with tabs("runs.db") as (tab,):
        page, log = tab.page, tab.page.get_by_role("log")
        await expect(page.locator(".runs .caption")).to_have_text(["Where is my parcel?", "research · batteries"])
        await tab.resize(390)
        await expect(log.get_by_text("Where is my parcel?", exact=True)).to_be_in_viewport()
        await tab.resize(1024)
        await page.get_by_role("link", name="research · batteries").click()
        await page.get_by_role("link", name="Slowest").click()
        await expect(log).to_contain_text("About tariffs")
        await page.go_back()
        await page.get_by_role("link", name="Dearest, $1.2000: writer").click()
        await button(page, "Request").click()
        request = page.locator(".model-call")
        await expect(request).to_contain_text("messages[0].rolesystemmessages[0].contentYou are")
        await expect(request.get_by_role("heading", name="Reply")).to_be_attached()
        await expect(request.locator("dd").filter(has_text="base64")).to_have_text(re.compile(r"^.{40}…Show all"))

        await page.get_by_role("link", name="The whole run").click()
        await page.get_by_label("Find a chat").fill("supply")
        await expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(1)
        await page.get_by_role("tab", name="Chats").click()
        for caption in ("About tariffs", "About supply", "Write on batteries."):
            await expect(page.locator(".chats small", has_text=caption)).to_be_visible()
        await tab.open(report="spending")
        dearest = page.get_by_role("table", name="Dearest runs")
        await expect(dearest.locator("tbody tr")).to_contain_text(["batteries3330$1.4400", "parcel?1110$0.1200"])
        await tab.resize(390)
        await expect(dearest.get_by_role("columnheader", name="Calls")).to_have_css("white-space", "nowrap")
        await dearest.get_by_role("link").first.click()
        await page.get_by_role("link", name="The flow's value").click()
        await expect(page.locator(".flow .prose")).to_be_in_viewport()


async def store_a_mixed_run(lab, store):
    user = lab.plain("user")
    cheap = lab.plain("cheap", llm_config=lab.config("cheap") | {"price": [0.00015, 0.0006]})
    files = ["Read these.", agentflow.File(PNG), agentflow.File(PDF, name="report.pdf")]
    queue = [
        entry(user, lab.bot("writer", 503, MARKDOWN), files, chat_id="report", prerequisites=[]),
        entry(user, cheap, chat_id=f"{LONG}1"),
        entry(lab.plain("keen", default_auto_reply="more"), lab.bot("dear"), chat_id=f"{LONG}2", max_turns=3),
        entry(user, lab.bot("rude", {"content": None, "refusal": "I will not."}), chat_id="broken"),
        entry(user, cheap, chat_id="next", prerequisites=["broken"]),
        entry(user, cheap, chat_id="last", prerequisites=["next"]),
        entry(user, cheap, chat_id="unwanted", when=lambda _: False),
    ]
    await agentflow.a_initiate_chats(queue, store=store, run_id="mixed", on_error="continue")


def amount(text):
    return float(text.replace(",", "").lstrip("$"))


async def cells(page):
    return [await row.locator("td").all_inner_texts() for row in await page.locator(".panel:visible tbody tr").all()]


async def figures_are_the_ledgers(store, tab, run_id):
    page = await tab.open(run=run_id, tab="Chats")
    [total] = await store.ledger(run_id=run_id)
    await expect(page.locator("h1")).to_have_text(run_id)
    await expect(page.get_by_role("tab", name="Chats", selected=True)).to_be_visible()
    await expect(figure(page, "Model calls")).to_have_text(str(total.calls))
    assert amount(await figure(page, "Cost").inner_text()) == pytest.approx(total.usd, abs=1e-9)
    assert amount(await figure(page, "Tokens").inner_text()) == total.prompt_tokens + total.completion_tokens

    shown = {row[0].split("\n")[0]: [amount(cell) for cell in row[3:]] for row in await cells(page) if row[3] != "0"}
    assert shown == {
        str(line.chat_id): [line.calls, line.prompt_tokens + line.completion_tokens, pytest.approx(line.usd, abs=1e-9)]
        for line in await store.ledger(by="chat", run_id=run_id)
    }
    await page.get_by_role("tab", name="Cost").click()
    lines = await store.ledger(by="agent", run_id=run_id)
    await expect(page.locator(".panel:visible tbody tr")).to_have_count(len(lines))
    assert {row[0]: [amount(cell) for cell in row[2:]] for row in await cells(page)} == {
        line.agent: [line.calls, line.prompt_tokens, line.completion_tokens, pytest.approx(line.usd, abs=1e-9)]
        for line in lines
    }


async def chats_sort_and_filter(tab):
    page = await tab.open(run="mixed")
    title, names = page.locator(".chat > header h2"), page.locator(".chats .name")
    await expect(page.locator(".tally")).to_have_text("1 failed · 2 skipped by a failure · 1 skipped")
    await expect(title).to_have_text("broken")
    await expect(page.locator(".chat > header")).to_contain_text("1 model call · $0.1200")
    opening = "tab => (tab.click(), tab.closest('.card').getBoundingClientRect().bottom)"
    assert await page.get_by_role("tab", name="Chats").evaluate(opening) <= 800  # It is in view at once.
    await button(page, "Cost").click()
    await expect(names.first).to_have_text(f"{LONG}2")
    await expect(page.locator(".chats tbody tr").nth(5)).to_be_in_viewport()
    await tab.photograph("chats-1440")
    await names.first.click()
    await page.get_by_label("Filter runs by status").select_option("failed")
    await page.get_by_label("Filter chats by status").select_option("skipped by a failure")
    await page.reload()
    await expect(page.get_by_label("Filter runs by status")).to_have_value("failed")
    await expect(names).to_have_text(["next", "last"])
    await names.last.click()
    await expect(page.get_by_role("log")).to_contain_text("Skipped because broken failed.")
    await page.go_back()
    await expect(title).to_have_text(f"{LONG}2")
    await tab.open(run="mixed", chat='"nobody"')
    await expect(page.get_by_text("Chat not found")).to_be_visible()


async def markdown_and_files(tab):
    requested = []
    tab.page.on("request", lambda request: requested.append(request.url))
    page = await tab.open(run="mixed", chat='"report"')
    reply = page.locator(".message").last
    await expect(reply.locator("pre")).to_have_text(["one = 1", "two = 2", "```\nthree\n```"])
    await expect(reply.locator(".prose > p").last).to_have_text("The end.")
    await expect(reply.locator(".prose :is(h5, strong, td)")).to_have_text(["Findings", "safe", "North", "12"])
    await expect(reply.get_by_role("link")).to_have_text(["the manual", "[image: chart]"])
    await expect(reply).to_contain_text("<b>raw</b>")
    await expect(page.locator(".file img")).to_have_js_property("naturalWidth", 1)
    await tab.photograph("markdown-1440")
    async with page.expect_download() as saving:
        await button(page.locator(".file", has_text="report.pdf"), "Download").click()
    assert Path(await (await saving.value).path()).read_bytes() == PDF
    assert [url for url in requested if "127.0.0.1:9/" in url] == []
    await button(page, "Plain text").click()
    await expect(reply.locator(".text")).to_have_text(MARKDOWN)


async def each_call_is_shown(lab, tab):
    page = tab.page
    await button(page, "Request").click()
    calls = page.locator(".model-call")
    await expect(calls.locator("summary")).to_contain_text(["failed", "100 in, 10 out · $0.1200"])
    await expect(calls.last).to_contain_text("messages[0].contentYou are writer.")
    await expect(calls.last.locator(".text")).to_have_text(MARKDOWN)
    await tab.photograph("calls-1440")
    async with page.expect_download() as saving:
        await button(page, "Download JSON").click()
    assert json.loads(Path(await (await saving.value).path()).read_bytes()) == lab.requests["writer"][-1]


async def narrow_screens(tab):
    for width in (390, 1024):
        await tab.resize(width)
        page = await tab.open(run="mixed", chat='"report"', tab="Cost")
        await expect(page.get_by_role("log").get_by_text("Read these.")).to_be_in_viewport()
        await tab.photograph(f"chat-{width}")
        await page.get_by_role("link", name="The whole run").click()
        await tab.photograph(f"run-{width}")
        row = page.get_by_role("row", name="cheap")
        await row.scroll_into_view_if_needed()
        await expect(row.get_by_role("cell").last).to_be_in_viewport(ratio=0.99)
        assert (await row.bounding_box())["height"] < 70
        await tab.photograph(f"cost-{width}")
        await page.get_by_role("tab", name="Chats").click()
        await tab.photograph(f"chats-{width}")
    await tab.resize(1440)


async def a_flow_and_its_items(lab, store, tab):
    bot = lab.bot("scout")

    @agentflow.flow
    async def survey():
        for name in ("zebra", "apple", "mango"):
            await agentflow.step(name, lambda name=name: len(name))
        await bot.a_generate_reply([{"role": "user", "content": "a bare call"}])
        return (await bot.a_ask("Where?")).summary

    fan = [entry(lab.plain("user"), bot, "Visit {item}.", chat_id="visits", for_each=["Oslo", "Rome"])]
    async with agentflow.Runtime({"survey": survey, "fan": fan}, store) as runtime:
        page = await tab.open(run="survey")
        await (await runtime.start("survey", run_id="survey")).result()
        await (await runtime.start("fan", run_id="fan")).result()
    await expect(page.locator(".flow dt")).to_have_text(["zebra", "apple", "mango"])
    await expect(page.locator(".flow .prose")).to_have_text("scout(Where?)")
    await figures_are_the_ledgers(store, tab, "survey")
    agent = page.locator(".node .shortened .clip").first
    await expect(agent).to_have_text("scout")
    assert await agent.evaluate("name => name.scrollWidth <= name.clientWidth")
    await tab.photograph("flow-1440")
    await tab.open(run="fan", chat='"visits"')
    await expect(page.locator(".related h3")).to_have_text("2 items · $0.2400")
    await tab.photograph("items-1440")
    await page.locator(".related a").last.click()
    await expect(page.get_by_role("log")).to_contain_text("An item of visits.")
    await expect(page.get_by_role("log")).to_contain_text("Visit Rome.")
    await figures_are_the_ledgers(store, tab, "fan")


async def tokens_come_live(lab, store, tab):
    is_seen = asyncio.Event()

    async def stream(reader, writer):
        def send(delta, **more):
            chunk = {"id": "1", "model": "poet", "choices": [{"index": 0, "delta": delta, **more}], "usage": USAGE}
            writer.write(f"data: {json.dumps(chunk)}\n\n".encode())

        await reader.readuntil(b"]")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        send({"content": "Once upon"})
        while not is_seen.is_set():
            await asyncio.sleep(0.2)
            send({"content": " a time"})
        send({"content": ". The end."}, finish_reason="stop")
        writer.write(b"data: [DONE]\n\n")
        writer.close()

    async with await asyncio.start_server(stream, "127.0.0.1", 0) as server:
        config = lab.config("poet") | {"base_url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"}
        flows = {"tale": [entry(lab.plain("user"), lab.plain("poet", llm_config=config))]}
        async with agentflow.Runtime(flows, store) as runtime:
            await runtime.start("tale", run_id="tale")
            page = await tab.open(run="tale")
            try:
                await expect(page.locator(".live")).to_contain_text("poet is writingOnce upon a time")
                await tab.photograph("live-1440")
            finally:
                is_seen.set()
            await expect(page.locator(".message").last).to_contain_text("The end.")
            await expect(page.locator(".live")).to_have_count(0)


async def a_call_that_did_not_run_is_run_again(lab, store, tab):
    begun = []

    async def mail(to: str) -> str:
        begun.append(to)
        if len(begun) == 1:
            await asyncio.Event().wait()
        return "Sent."

    user, bot = lab.plain("user"), lab.bot("postman", tool_calls(("mail", {"to": "kim"})), "It is on its way.")
    agentflow.register_function(mail, caller=bot, executor=user, description="Sends mail.")
    async with agentflow.Runtime({"mail": [entry(user, bot, max_turns=2)]}, store) as runtime:
        await runtime.start("mail", run_id="mail")
        await eventually(lambda: begun)
        page = await tab.open(run="mail")
        await button(page, "Cancel run…").click()
        await button(page, "Cancel the run").click()
        await button(page, "It did not run…").click()
        await page.get_by_role("dialog").locator(".primary").click()
        await button(page, "Resume…").click()
        await button(page, "Resume the run").click()
        await expect(status(page)).to_have_text("done")
    assert begun == ["kim", "kim"]


async def a_budget_is_raised_and_a_doubt_settled(lab, store, tab):
    begun = []

    async def wire(amount: int) -> str:
        begun.append(amount)
        await asyncio.Event().wait()

    user, bot = lab.plain("user"), lab.bot("banker", tool_calls(("wire", {"amount": 70})), "Wired.")
    agentflow.register_function(wire, caller=bot, executor=user, description="Wires money.")
    flows = {"wire": [entry(user, bot, max_turns=2)]}
    async with agentflow.Runtime(flows, store, drain_timeout=0) as runtime:
        await runtime.start("wire", run_id="wire", budget=agentflow.Budget(calls=1))
        await eventually(lambda: begun)
    async with agentflow.Runtime(flows, store) as runtime:
        page = await tab.open(run="wire")
        await expect(status(page)).to_have_text("failed")
        await expect(page.locator(".doubts dd")).to_have_text("70")
        await expect(button(page, "Resume…")).to_be_disabled()
        await tab.photograph("doubt-1440")
        await button(page, "It ran…").click()
        await page.get_by_label("Its result").fill("reference 42")
        await button(page, "Store the result").click()
        await button(page, "Resume…").click()
        await button(page, "Resume the run").click()
        await expect(status(page)).to_have_text("over budget")
        await tab.resize(390)
        await button(page, "Resume…").click()
        await page.get_by_role("dialog").get_by_label("Model calls").fill("2")
        await tab.photograph("resume-390")
        await button(page, "Resume the run").click()
        await expect(status(page)).to_have_text("done")
        history = (await (await runtime.get("wire")).result())[0].chat_history
    assert ([message["content"] for message in history[2:]], begun) == (["reference 42", "Wired."], [70])
