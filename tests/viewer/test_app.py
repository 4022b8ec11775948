import argparse
import asyncio
import time
from dataclasses import replace

import httpx
import pytest

import agentflow
from agentflow._cli import show
from agentflow._viewer import app, command, reading
from agentflow._viewer.access import Access
from tests.runtime.test_behaviour import payment
from tests.support.lab import entry, eventually, tool_calls
from tests.viewer.harness import settled

pytestmark = pytest.mark.anyio

TOKEN = "a-long-enough-secret"
READS = ["runs", "inbox", "run?run=r&scope=acme", "chat?run=r&scope=acme&chat=0", "costs?run=r&scope=acme"]
READS += ["calls?run=r&scope=acme&chat=0"]
CHANGES = {"cancel": {}, "resume": {}, "settle": {"call_id": "x", "retry": True}}
ANSWERS = "/api/answers?run=r&scope=acme"


@pytest.fixture
async def store(lab):
    """Two scopes have a run `r` that waits for an answer."""
    queue = [entry(lab.plain("user", human_input_mode="ALWAYS"), lab.bot("bot"), "for {who}", max_turns=2)]
    async with agentflow.Store("runs.db") as store:
        async with agentflow.Runtime({"ask": queue}, store) as runtime:
            for scope in ("acme", "globex"):
                await settled(await runtime.start("ask", run_id="r", scope=scope, inputs={"who": scope}))
        yield store


def client_of(store, access=None, **options):
    transport = httpx.ASGITransport(app.make_app(store, access or Access(TOKEN), **options))
    return httpx.AsyncClient(
        transport=transport, base_url="http://127.0.0.1:8417", headers={"Authorization": f"Bearer {TOKEN}"}
    )


async def answer_for(client):
    return {"question_id": (await client.get("/api/inbox")).json()["questions"][0]["id"], "text": "go on"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000"}, 200),
        ({"Host": "[::1]:8417"}, 200),
        ({"Origin": "http://127.0.0.1:8417", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "elsewhere.example:8417", "Origin": "http://elsewhere.example:8417"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "localhost@elsewhere.example"}, 403),
        ({"Host": "192.0.2.7:8417"}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "http://127.0.0.1:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
async def test_host_and_origin_guard_every_route(store, headers, status):
    client = client_of(store)
    responses = [await client.get(f"/api/{path}", headers=headers) for path in READS]
    responses.append(await client.post(ANSWERS, json=await answer_for(client), headers=headers))
    assert {response.status_code for response in responses} == {status}
    assert (await store.load("r", scope="acme")).status == ("waiting" if status == 403 else "running")


async def test_a_token_guards_every_route_but_the_page(store):
    client = client_of(store, Access(TOKEN, frozenset({"runs.example"}), any_address=True))
    for given in (b"", b"Bearer ", b"Bearer \xff", f"Bearer {TOKEN}x".encode()):
        client.headers = {"Authorization": given}
        responses = [*[await client.get(f"/api/{path}") for path in READS], await client.post(ANSWERS, json={})]
        assert {response.status_code for response in responses} == {401}
    assert (await client.get("/")).status_code == 200
    client.headers = {"Authorization": f"Bearer {TOKEN}"}
    hosts = ["runs.example", "192.0.2.7:8417", "other.example"]
    assert [(await client.get("/api/runs", headers={"Host": host})).status_code for host in hosts] == [200, 200, 403]


async def test_the_page_comes_with_its_policy_and_no_other_file_does(store):
    client = client_of(store)
    assert "default-src 'none'" in (await client.get("/")).headers["Content-Security-Policy"]
    assert (await client.get("/", headers={"Host": "elsewhere.example"})).status_code == 403
    for path in ("/app.py", "/%2e%2e/app.py", "/runs.db"):
        assert (await client.get(path)).status_code == 404


async def test_a_scope_hides_the_others(store):
    answer = await answer_for(client_of(store))
    client = client_of(store, scope="globex")
    for path in READS:
        assert "acme" not in (await client.get(f"/api/{path}")).text
    assert [(await client.get(f"/api/{path}")).status_code for path in READS] == [200, 200, 404, 404, 404, 404]
    assert (await client.post(ANSWERS, json=answer)).status_code == 404
    for path in ("question", "replies", "request", "request_body", "file"):
        assert "--scope" in (await client.get(f"/api/{path}?run=r&scope=acme&chat=0&id=x")).text
    for path, body in CHANGES.items():
        assert "--scope" in (await client.post(f"/api/{path}?run=r&scope=acme", json=body)).text
    assert "for globex" in (await client.get("/api/chat?run=r&scope=globex&chat=0")).text


async def test_read_only_changes_nothing(store):
    client = client_of(store, read_only=True)
    assert (await client.post(ANSWERS, json=await answer_for(client))).status_code == 403
    for path, body in CHANGES.items():
        assert (await client.post(f"/api/{path}?run=r&scope=acme", json=body)).status_code == 403


async def test_bad_requests_name_their_cause(store):
    client = client_of(store)
    answer = await answer_for(client)
    for response, status, cause in [
        (await client.get("/api/runs?status=asleep"), 400, "`status`"),
        (await client.get("/api/runs?before=-1"), 400, "`before`"),
        (await client.get(f"/api/run?run=r&after={'9' * 30}"), 400, "`after`"),
        (await client.get("/api/run"), 400, "`run`"),
        (await client.get("/api/run?run=%00"), 404, "no run"),
        (await client.get("/api/chat?run=r&scope=acme&chat=%00"), 404, "no chat"),
        (await client.get("/api/calls?run=r&scope=acme&chat=[1]"), 404, "no chat"),
        (await client.get("/api/request?run=r&scope=acme&chat=0&id=x"), 404, "no request"),
        (await client.get("/api/file?run=r&scope=acme&seq=3"), 404, "no such file"),
        (await client.get("/api/question?run=r&scope=acme&id=%00"), 404, "no question"),
        (await client.post("/api/cancel?run=r&scope=acme"), 415, "application/json"),
        (await client.post("/api/resume?run=r&scope=acme", json={"budget": {"usd": -1}}), 400, "not negative"),
        (await client.post("/api/resume?run=r&scope=acme", json={"budget": {"euros": 1}}), 400, "euros"),
        (await client.post("/api/resume?run=r&scope=acme", json={}), 409, "is waiting"),
        (await client.post("/api/settle?run=r&scope=acme", json={"call_id": "x"}), 400, "either"),
        (await client.post(ANSWERS, data=answer), 415, "application/json"),
        (await client.post(ANSWERS, json=answer | {"text": 1}), 400, "`text`"),
        (await client.post(ANSWERS, json=answer | {"text": "x" * app.MAX_ANSWER_BYTES}), 413, "at most"),
        (await client.post(ANSWERS, json=answer | {"question_id": "?"}), 404, "no question"),
        (await client.post(ANSWERS, json=answer), 200, "{}"),
        (await client.post(ANSWERS, json=answer), 409, "already"),
    ]:
        assert response.status_code == status
        assert cause in response.text


@pytest.mark.parametrize(("path", "key"), [("run", "marks"), ("chat", "entries")])
async def test_pages_join_up_without_gaps_or_repeats(store, monkeypatch, path, key):
    async def read(after):
        query = {"run": "r", "scope": "acme", "chat": "0", "after": after} | ({"plan": 1} if after else {})
        return (await client_of(store).get(f"/api/{path}", params=query)).json()

    whole = await read(0)
    monkeypatch.setattr(reading, "MARKS_A_PAGE", 2)
    monkeypatch.setattr(reading, "ENTRIES_A_PAGE", 2)
    pages = [await read(0)]
    while pages[-1]["more"]:
        pages.append(await read(pages[-1]["after"]))
    assert len(pages) > 2
    assert [item for page in pages for item in page[key]] == whole[key]
    if key == "marks":  # A large run's plan is sent once.
        assert [page["plan"] for page in pages] == [None] * (len(pages) - 1) + [whole["plan"]]
    assert (await read(pages[-1]["after"]))[key] == []
    monkeypatch.setattr(reading, "ENTRIES_A_PAGE", len(whole[key]))  # The summary comes with a page that is just full.
    assert key == "marks" or await read(0) == whole


async def test_an_unclear_approval_is_a_422_and_stays_open(lab):
    async with agentflow.Runtime(payment(lab, paid := []), "runs.db") as runtime:
        await settled(run := await runtime.start("pay", run_id="r", scope="acme"))
        client = client_of(runtime.store)
        answer = await answer_for(client)
        for text, status in [("Yes, but only half", 422), ("Sure", 200)]:
            assert (await client.post(ANSWERS, json=answer | {"text": text})).status_code == status
        await run.result()
    assert paid == [5]


async def test_a_chat_that_fills_its_page_exactly_keeps_its_summary(lab, monkeypatch):
    chat = entry(lab.plain("user"), lab.bot("bot"), summary_method=lambda *_: "in short")
    await agentflow.a_initiate_chats([chat], store="runs.db", run_id="r")
    client = client_of(agentflow.Store("runs.db"))
    entries = (await client.get("/api/chat?run=r&chat=0")).json()["entries"]
    monkeypatch.setattr(reading, "ENTRIES_A_PAGE", len(entries))
    page = (await client.get("/api/chat?run=r&chat=0")).json()
    assert (page["entries"][-1]["summary"], page["more"]) == ("in short", False)


@pytest.mark.parametrize("ending", ["answered", "cancelled"])
async def test_downtime_is_not_work(lab, ending):
    flows = {"ask": [entry(lab.plain("user", human_input_mode="ALWAYS"), lab.bot("bot"), max_turns=2)]}
    async with agentflow.Runtime(flows, "runs.db") as runtime:
        await settled(await runtime.start("ask", run_id="r"))
    down = time.time()
    client = client_of(runtime.store)
    if ending == "answered":
        await client.post("/api/answers?run=r", json=await answer_for(client))
        assert (await client.get("/api/runs")).json()["runs"][0]["status"] == "queued"
        up = time.time()
        async with agentflow.Runtime(flows, "runs.db") as runtime:
            await (await runtime.get("r")).result()
    else:
        up = time.time()
        await client.post("/api/cancel?run=r", json={})
    chat = (await runtime.store.load("r")).chats[0]
    assert 0 < chat.seconds < chat.ended_at - chat.started_at - (up - down)
    assert show.row_of(replace(chat, ended_at=chat.ended_at + 3600))[3] == f"{chat.seconds:.1f}s"


async def test_a_run_at_work_is_cancelled_and_its_tool_runs_again(lab):
    begun = []

    async def wire() -> str:
        begun.append(True)
        if len(begun) == 1:
            await asyncio.Event().wait()
        return "wired"

    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("wire", {})), "ok")
    agentflow.register_function(wire, caller=bot, executor=user, description="Wires money.")
    async with agentflow.Runtime({"wire": [entry(user, bot, max_turns=2)]}, "runs.db") as runtime:
        run, client = await runtime.start("wire", run_id="r"), client_of(runtime.store)
        await eventually(lambda: begun)
        assert (await client.post("/api/cancel?run=r", json={})).json() == {"cancelled": True}
        await settled(run)
        page = (await client.get("/api/run?run=r")).json()
        [call] = page["in_doubt"]
        assert (page["summary"]["status"], call["tool"]) == ("cancelled", "wire")
        await client.post("/api/settle?run=r", json={"call_id": call["call_id"], "retry": True})
        await client.post("/api/resume?run=r", json={})
        assert ((await run.result())[0].chat_history[2]["content"], len(begun)) == ("wired", 2)


def test_a_viewer_for_other_machines_takes_any_address_and_never_shows_its_token():
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    access = command.access_from(parser.parse_args(["--host", "0.0.0.0", "--token", TOKEN]))
    assert access.any_address and TOKEN not in repr(access)
