"""Search, a session, a batch, a comparison and spending: their data and their pages, on both stores."""

import re
import time
from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

import agentflow
from tests.support.lab import entry, tool_calls
from tests.support.limits import set_limits
from tests.support.postgres import where  # noqa: F401
from tests.viewer.harness import PNG, button, tabs
from tests.viewer.test_app import client_of

pytestmark = pytest.mark.anyio

HTML = "<img src=x onerror=alert(1)>&amp;#?%"
TICKETS = [
    {"id": "a/1", "text": "My parcel is late."},
    {"id": "b", "text": f"I paid twice. {HTML}"},
    {"id": "c", "text": "crash"},
]
MIDNIGHT = time.time() // 86400 * 86400


def day(ago):
    return (datetime.fromtimestamp(MIDNIGHT, UTC) - timedelta(days=ago)).date().isoformat()


async def fill(lab, store):
    """The scope acme has two versions of a batch and a session of two runs. Another scope has a run `v1` too."""

    def look_up(order: int) -> str:
        return "In transit"

    for run_id, word, rows in (("v1", "soon", TICKETS), ("v2", "today", [*TICKETS, {"id": "d", "text": "Thanks."}])):
        writer = lab.bot("writer", lambda request, word=word: f"We will answer {word}, dear customer.")

        @agentflow.flow
        async def triage(text: str, writer=writer) -> dict:
            if text == "crash":
                raise ValueError("unreadable ticket")
            reply = (await writer.a_ask(text)).summary
            if "twice" in text:
                await writer.a_ask("Check the invoice.")
                return {"topic": "billing", "reply": "Refunded."}
            return {"topic": "delivery", "reply": reply}

        await agentflow.a_run_batch(triage, rows, key="id", store=store, run_id=run_id, scope="acme")
    user, bot = (
        lab.plain("kim"),
        lab.bot("support", "Which order?", tool_calls(("look_up", {"order": 7})), "It is near."),
    )
    agentflow.register_function(look_up, caller=bot, executor=user, description="Finds an order.")
    for turns, text in enumerate(("Where is my parcel?", "Order 7."), 1):
        queue = [entry(user, bot, text, clear_history=False, max_turns=turns)]
        await agentflow.a_initiate_chats(queue, store=store, run_id=f"turn-{turns}", scope="acme", session=HTML)
    queue = [entry(user, lab.bot("other"), "A parcel for globex")]
    await agentflow.a_initiate_chats(queue, store=store, run_id="v1", scope="globex", session=HTML)
    sql = "UPDATE charges SET time = ? WHERE run IN (SELECT run FROM runs WHERE scope = 'acme' AND run_id = ?)"
    for run_id, moment in (("v1", MIDNIGHT - 9 * 86400), ("v2", MIDNIGHT - 0.25)):
        await store._write(lambda tx, values=(moment, run_id): tx.execute(sql, *values))


async def test_the_data_equals_the_ledger_and_keeps_to_the_scope(lab, where, monkeypatch):  # noqa: F811
    async with agentflow.Store(where) as store, client_of(store) as client, client_of(store, scope="globex") as other:
        await fill(lab, store)

        async def get(path, client=client, status=200, **query):
            response = await client.get(f"/api/{path}", params=query)
            assert response.status_code == status, response.text
            return response.json()

        set_limits(monkeypatch, SERIES_DRAWN=1)
        set_limits(monkeypatch, GROUPS_LISTED=1)
        for by in ("model", "scope"):
            spent = await get("spending", by=by)
            dearest, *rest = sorted(await store.ledger(by=by), key=lambda line: -line.usd)
            [listed] = spent["groups"]
            assert (listed["name"], listed["usd"]) == (getattr(dearest, by), pytest.approx(dearest.usd))
            assert spent["unlisted"]["usd"] == pytest.approx(sum(line.usd for line in rest))
            assert spent["total"]["calls"] == lab.calls == 11
            assert [(one["day"], one["calls"]) for one in spent["days"] if one["calls"]] == [
                (day(9), 3),
                (day(1), 4),
                (day(0), 4),
            ]
            assert [sum(one["parts"]) for one in spent["days"]] == pytest.approx([one["usd"] for one in spent["days"]])
        assert (await get("spending", days=2))["total"]["calls"] == 8

        set_limits(monkeypatch, PAGE=1)
        rows = await get("batch", id="v2", scope="acme", sort="usd")
        assert ([row["key"] for row in rows["rows"]], rows["paging"]["total"]) == (["b"], 4)
        assert rows["rows"][0]["usd"] == pytest.approx(0.24)
        assert [row["key"] for row in (await get("batch", id="v2", scope="acme", start=3))["rows"]] == ["d"]
        for start, run_id in enumerate(("turn-2", "turn-1")):
            [turn] = (await get("session", session=HTML, scope="acme", start=start))["turns"]
            assert turn["run"]["run_id"] == run_id

        assert (await get("spending", other))["total"]["calls"] == 1
        dearest = (await get("spending", days=2))["dearest"]
        assert [(run["run"], run["calls"]) for run in dearest] == [("v2", 4), ("turn-2", 2), ("v1", 1), ("turn-1", 1)]
        [own] = (await get("spending", other))["dearest"]
        assert (own["scope"], own["caption"], own["usd"]) == ("globex", "A parcel for globex", pytest.approx(0.12))
        set_limits(monkeypatch, GLANCE_SECONDS=600)
        for among in ("all", "newest"):
            hits = (await get("search", other, q="parcel", among=among))["hits"]
            assert [hit["run"]["scope"] for hit in hits] == ["globex"]
        by_id = await get("search", other, q="v1", among="ids")
        assert [hit["run"]["scope"] for hit in by_id["hits"]] == ["globex"]
        assert "no such file" in (await get("file", status=404, run="turn-1", scope="acme", said=9))["error"]
        assert "only the scope" in (await get("file", other, 404, run="turn-1", scope="acme", said=0))["error"]
        assert "Where is" not in str(await get("session", other, session=HTML))
        every_key = {"id": "v1", "other": "v2", "q": "parcel", "session": HTML, "scope": "acme"}
        for path in ("search", "session", "batch", "comparison", "spending"):
            await get(path, **every_key)
            assert "another scope" in (await get(path, other, 404, **every_key))["error"]
            assert (
                await client.get(f"/api/{path}", params=every_key, headers={"Authorization": ""})
            ).status_code == 401
        assert "`days`" in (await get("spending", status=400, days=0))["error"]
        assert "not a batch" in (await get("batch", status=404, id="turn-1", scope="acme"))["error"]
        assert "no session" in (await get("session", status=404, session="\0"))["error"]


async def test_a_batchs_pages_follow_every_change_to_its_rows(lab, where):  # noqa: F811
    writer, editor = lab.bot("writer"), lab.bot("editor")

    @agentflow.flow
    async def triage(text: str) -> str:
        if text == "crash":
            raise ValueError("unreadable ticket")
        await (editor if text == "edited" else writer).a_ask(text)
        return text

    async with agentflow.Store(where) as store, client_of(store) as client:

        async def run(run_id, *texts, **options):
            await agentflow.a_run_batch(triage, [{"text": t} for t in texts], store=store, run_id=run_id, **options)

        async def seen():
            """Checks that a viewer which has seen the earlier rows shows the same as one that has not."""
            queries = ["batch?id=b", "batch?id=b&q=EDIT", "batch?id=b&sort=usd", "comparison?id=a&other=b"]
            pages = [(await client.get(f"/api/{query}")).json() for query in queries]
            async with client_of(store) as fresh:
                assert pages == [(await fresh.get(f"/api/{query}")).json() for query in queries]
            table, found, _, comparison = pages
            return [row["outputs"][0] for row in table["rows"]], found["paging"]["total"], comparison["same"]

        long = "A long ticket. " * 50
        await run("a", "one", long, "three")
        await run("b", "one", "crash")
        assert await seen() == (["one", ""], 0, 1)
        await run("b", "one", long, "three")
        assert await seen() == (["one", long, "three"], 0, 3)
        await run("b", "edited", long, "three", on_change="rerun")
        assert await seen() == (["edited", long, "three"], 1, 2)
        chats = (await client.get("/api/run?run=b")).json()["plan"]["chats"]
        assert [chat["recipient"] for chat in chats if chat["name"].startswith("0/")] == ["editor"]
        await store.delete("b")
        assert (await client.get("/api/batch?id=b")).status_code == 404
        await run("b", "other")
        assert await seen() == (["other"], 0, 0)


async def test_a_page_of_a_batch_is_in_order_however_its_rows_are_stored(where, monkeypatch):  # noqa: F811
    @agentflow.flow
    async def echo(number: int, text: str) -> dict:
        if number % 4 == 1:
            raise ValueError("odd")
        return {"output": {"key": 0, "position": 99, "words": text.split()}}

    keys = [f'{30 - number}/"%\\,"position":0,' for number in range(12)]
    texts = ["short", "long " * 100, " ".join(map(str, range(3000)))]
    rows = [{"id": key, "number": number, "text": texts[number % 3]} for number, key in enumerate(keys)]
    set_limits(monkeypatch, PAGE=5)
    async with agentflow.Store(where) as store, client_of(store) as client:
        await agentflow.a_run_batch(echo, rows, key="id", store=store, run_id="b")

        async def page(**query):
            found = (await client.get("/api/batch", params={"id": "b", **query})).json()
            return [row["key"] for row in found["rows"]], found["paging"]["total"]

        for start in (0, 5, 10, 15):
            assert await page(start=start) == (keys[start : start + 5], 12)
        assert await page(show="failed") == (keys[1::4], 3)
        assert await page(key=keys[8]) == ([keys[8]], 1)
        assert await page(key="%") == await page(key="\0") == await page(show="pending") == ([], 0)


@pytest.mark.browser
@pytest.mark.timeout(360)
async def test_the_pages(lab, where):  # noqa: F811
    async with tabs(where, count=2) as (tab, phone), agentflow.Store(where) as store:
        await fill(lab, store)
        await phone.resize(390)
        for visit in (search, session, batch, comparison, spending):
            await tab.page.bring_to_front()
            await visit(tab.page)
            await its_link_opens_on_a_phone(tab, phone, visit.__name__)
        await an_open_session_grows_and_is_erased(lab, store, tab, phone)
        await long_lists_are_paged_on_a_phone(lab, store, phone)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


async def type_and_enter(box, text):
    await box.clear()
    await box.press_sequentially(text, delay=40)
    await box.press("Enter")


async def its_link_opens_on_a_phone(tab, phone, name):
    page, text = phone.page, await tab.page.locator(".report").text_content()
    await page.bring_to_front()
    await page.goto(tab.page.url)
    await page.reload()
    await expect(page.locator(".report")).to_have_text(text)
    assert (await page.locator(".report h1").bounding_box())["y"] < 150
    edges = await page.locator(".report *").evaluate_all("all => all.map(one => one.getBoundingClientRect().right)")
    assert max(edges) <= 390, name
    await expect(page.locator(".report img")).to_have_count(0)
    await phone.photograph(f"{name}-390")


async def an_open_session_grows_and_is_erased(lab, store, tab, phone):
    guide, options = lab.bot("guide"), {"store": store, "scope": "ana", "session": "photos"}
    await guide.a_ask("Hello.", **options)
    page = await phone.open(report="session", session="photos", scope="ana")
    await expect(page.locator(".utterance")).to_have_count(2)
    await guide.a_ask(["What is this?", agentflow.File(PNG)], **options)
    await expect(page.locator(".file img")).to_have_js_property("naturalWidth", 1)

    await page.locator("main").get_by_text("Hello.", exact=True).select_text()
    for _ in range(2):
        await page.wait_for_event("requestfinished", lambda request: "/api/session" in request.url)
    assert (await page.evaluate("getSelection().toString()")).strip() == "Hello."

    await tab.open(report="search", q="what is this")
    await expect(tab.page.locator(".hits a")).to_have_count(1)
    await store.delete_scope("ana")
    await button(tab.page, "Search").click()
    await expect(tab.page.locator(".report .none")).to_contain_text("No run holds")
    await expect(page.get_by_role("alert")).to_contain_text("There is no session 'photos'")
    await expect(page.locator(".utterance")).to_have_count(0)


async def long_lists_are_paged_on_a_phone(lab, store, phone):
    @agentflow.flow
    async def invert(number: int) -> float:
        return 1 / number

    await agentflow.a_run_batch(invert, [{"number": number} for number in range(60)], store=store, run_id="sums")
    user, bot = lab.plain("user"), lab.plain("bot", default_auto_reply="ok")
    for number in range(32):
        await agentflow.a_initiate_chats([entry(user, bot, "See sums.")], store=store, run_id=f"note-{number}")

    page = await phone.open(inbox="")
    await expect(page.locator(".runs")).to_be_hidden()
    await button(page, "Runs").click()
    await button(page, "Older").click()
    await page.locator(".runs strong", has_text="sums").click()
    await expect(page.locator(".runs")).to_be_hidden()
    await expect(page.locator(".tally")).to_have_text("1 failed row")
    await link(page, "Show the failed rows").click()
    keys = page.locator("td[data-column=Row]")
    await expect(keys).to_have_text(["0"])
    await link(page, "All").click()
    await link(page, "Next").click()
    await expect(keys).to_have_text([str(number) for number in range(50, 60)])
    await expect(keys.first).to_be_in_viewport()

    await link(page, "Search").click()
    await type_and_enter(page.get_by_role("searchbox", name="Search for"), "sums")
    names = page.locator(".hits strong")
    await expect(names).to_have_text(["sums", *(f"note-{number}" for number in range(31, 1, -1))])
    await link(page, "Search older runs").click()
    await expect(names).to_have_text(["note-1", "note-0"])


async def search(page):
    await link(page, "Search").click()
    box = page.get_by_role("searchbox", name="Search for")
    for phrase, runs in (
        (HTML, ["turn-2", "turn-1", "v2", "v1"]),
        ("zebra", []),
        ("MY PARCEL", ["turn-1", "v2", "v1"]),
    ):
        await type_and_enter(box, phrase)
        await expect(page.locator(".hits strong")).to_have_text(["v1"] * (phrase == HTML) + runs)
        await expect(page.locator(".report .none")).to_have_text([] if runs else ["No run holds “zebra”."])
    await page.locator(".hits a").first.click()
    await expect(page.get_by_role("log")).to_contain_text("Which order?")
    await page.go_back()
    await expect(box).to_have_value("MY PARCEL")
    await expect(page.locator(".report-body")).to_have_attribute("aria-busy", "false")
    await expect(page.locator(".hits mark")).to_have_text(["my parcel", "My parcel", "My parcel"])


async def session(page):
    await page.locator(".hits a").first.click()
    await link(page, "Whole session").click()
    await expect(page.locator(".report h1")).to_have_text(f"Session {HTML}")
    said = ["kimWhere is my", "supportWhich order?", "kimOrder 7.", "look_up", "Tool resultIn transit", "It is near."]
    await expect(page.locator(".utterance")).to_contain_text(said)
    await expect(page.locator(".utterance")).to_have_count(6)
    await expect(page.locator(".report .figures dd")).to_have_text(["2", re.compile(r"\$0\.360*$"), "330"])


async def batch(page):
    await page.locator("#sidebar").get_by_role("link", name="v2").click()
    await link(page, "Rows as a table").click()
    keys = page.locator("td[data-column=Row]")
    await expect(keys).to_have_text(["a/1", "b", "c", "d"])
    await expect(page.locator("td[data-column=text]").nth(1)).to_have_text(TICKETS[1]["text"])
    await expect(page.locator("td[data-column='→ topic']")).to_have_text(["delivery", "billing", "", "delivery"])
    await link(page, "a/1").click()
    await expect(page.get_by_role("log")).to_contain_text("My parcel is late.")
    await page.go_back()
    await link(page, "Failed").click()
    await expect(page.locator("td[data-column=Status]")).to_have_text([re.compile("failed.*unreadable ticket")])
    await page.go_back()
    await link(page, "Dearest first").click()
    await expect(keys).to_have_text(["b", "a/1", "d", "c"])


async def comparison(page):
    await page.locator(".report").get_by_role("link", name="Compare").click()
    for before, outcome in (("v0", "There is no run 'v0'"), ("v1", "1 row changed, and 2 stayed the same.")):
        await page.get_by_label("Before").fill(before)
        await page.get_by_label("After").fill("v2")
        await page.get_by_role("button", name="Compare").click()
        await expect(page.locator(".report-body")).to_contain_text(outcome)
    await page.locator(".difference").get_by_role("link", name="v2").click()
    await expect(page.locator("td[data-column=Row]")).to_have_text(["a/1"])
    await page.go_back()
    await expect(page.locator(".difference :is(del, ins)")).to_have_text(["soon", "today"])
    await expect(page.locator(".difference p").last).to_have_text("We will answer today, dear customer.")
    await expect(page.locator(".report-body")).to_contain_text("1 row only in v2: d")


async def spending(page):
    def dollars(*amounts):
        return [re.compile(rf"^\${amount}0*$") for amount in amounts]

    await link(page, "Spending").click()
    totals, days = (page.get_by_role("table", name=name).locator("td[data-column=Cost]") for name in ("Totals", "Days"))
    await expect(totals).to_have_text(dollars(0.84, 0.36, 0.12))
    await expect(days).to_have_text(dollars(0.48, 0.48, 0.36))
    heights = await page.locator(".day span").evaluate_all("all => all.map(one => one.getBoundingClientRect().height)")
    assert [height / heights[0] for height in heights] == pytest.approx([1, 4 / 3, 1, 1 / 3], rel=0.01)
    await link(page, "By scope").click()
    await expect(totals).to_have_text(dollars(1.2, 0.12))
    await page.locator(".report").get_by_role("link", name="acme").click()
    await expect(totals).to_have_text(dollars(0.84, 0.36))
    await link(page, "7 days").click()
    await expect(days).to_have_text(dollars(0.36, 0.48))
    await page.go_back()
    await expect(days).to_have_count(3)
