"""The router, in process."""

import asyncio
import json
import os
import threading
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
import pytest
from fastapi import Depends, FastAPI, Header, HTTPException
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from agentflow import Budget, ConfigError, ConversableAgent, Runtime
from agentflow.fastapi import NO_SCOPE, EventStream, router
from tests.runtime.test_behaviour import approval, chain, payment, single
from tests.service.sse import events_in
from tests.store.runs import saying, sql
from tests.support.lab import CALL_COST, entry, eventually, tool_calls

pytestmark = pytest.mark.anyio


async def tenant(x_tenant: Annotated[str | None, Header()] = None):
    if x_tenant is None:
        raise HTTPException(401)
    return x_tenant


@asynccontextmanager
async def serving(flows, *, routing=None, on_send=lambda message: None, **options):
    runtime, app = Runtime(flows, store="runs.db", **options), FastAPI()
    routes = router(runtime, **{"scope": tenant, **(routing or {})})

    @routes.post("/added/{flow}", include_in_schema=False)
    async def added(flow: str, inputs: dict):
        return EventStream(await runtime.start(flow, run_id="added", inputs=inputs))

    app.include_router(routes)

    @app.post("/own")
    async def own():
        return EventStream(await runtime.start("one"), headers={"X-Own": "yes"})

    async def overheard(scope, receive, send):
        await app(scope, receive, lambda message: on_send(message) or send(message))

    transport = httpx.ASGITransport(overheard)
    client = httpx.AsyncClient(transport=transport, base_url="http://app", headers={"X-Tenant": "acme"})
    async with app.router.lifespan_context(app), client:
        client.app, client.runtime = app, runtime
        yield client


async def start(client, flow, run_id="r", **inputs):
    response = await client.post("/runs", json={"flow": flow, "run_id": run_id, "inputs": inputs})
    assert response.status_code == 202, response.text
    return response.json()


async def ended(client, run_id="r"):
    return events_in((await client.get(f"/runs/{run_id}/events")).text)


async def question_of(client):
    async def questions():
        return (await client.get("/runs/r")).json()["questions"]

    return (await eventually(questions))[0]


async def test_a_run_is_started_answered_and_read(lab):
    async with serving(approval(lab)) as client:
        assert (await start(client, "report"))["run_id"] == "r"
        answer = {"question_id": (await question_of(client))["id"], "answer": "yes"}
        assert [(await client.post("/runs/r/answers", json=answer)).status_code for _ in range(2)] == [200, 409]
        assert (await ended(client))[-1]["status"] == "done"
        run = (await client.get("/runs/r")).json()
    assert (run["status"], run["questions"], run["usd"]) == ("done", [], pytest.approx(2 * CALL_COST))
    assert [chat["summary"] for chat in run["chats"]] == ["writer(write)", "yes", "printer(print\nContext: \nyes)"]


async def test_a_stream_has_ids_and_goes_on_from_a_cursor(lab):
    async with serving(single(lab)) as client:
        await start(client, "one")
        await ended(client)
        response = await client.get("/runs/r/events")
        events = events_in(response.text)
        assert response.headers["content-type"].startswith("text/event-stream")
        assert [line for line in response.text.splitlines() if line[:3] == "id:"] == [f"id: {e['seq']}" for e in events]
        assert events_in((await client.get("/runs/r/events?after=2")).text) == events[2:]
        assert (
            events_in((await client.get("/runs/r/events?after=1", headers={"Last-Event-ID": "3"})).text) == events[3:]
        )
        assert (await client.get("/runs/r/events", headers={"Last-Event-ID": str(len(events))})).status_code == 204
        for bad in ("abc", "-1", "1.5", "9" * 30, "99"):
            assert (await client.get("/runs/r/events", headers={"Last-Event-ID": bad})).status_code == 422
            assert (await client.get("/runs/r/events", params={"after": bad})).status_code == 422


async def test_your_own_route_streams_tokens(lab):
    async with serving(single(lab, "three small words")) as client:
        response = await client.post("/own")
    assert response.headers["X-Own"] == "yes"
    assert "".join(event.get("text", "") for event in events_in(response.text)) == "three small words"


async def test_another_tenants_run_is_like_one_that_does_not_exist(lab):
    async with serving(approval(lab)) as client:
        calls = [("GET", ""), ("GET", "/events"), ("POST", "/answers"), ("POST", "/cancel"), ("POST", "/resume")]

        async def attempts(body):
            other = {"X-Tenant": "globex"}
            found = [await client.request(verb, f"/runs/r{end}", json=body, headers=other) for verb, end in calls]
            return [(each.status_code, each.text) for each in (*found, await client.get("/runs", headers=other))]

        before = await attempts({})
        await start(client, "report")
        assert await attempts({"question_id": (await question_of(client))["id"], "answer": "yes"}) == before
        assert [status for status, _ in before] == [404] * 5 + [200]
        del client.headers["X-Tenant"]
        assert {(await client.request(verb, f"/runs/r{end}")).status_code for verb, end in calls} == {401}
        assert (await client.get("/runs", headers={"X-Tenant": ""})).status_code == 401


async def test_runs_are_listed_in_pages(lab):
    async with serving(single(lab)) as client:

        async def listed(**query):
            return [run["run_id"] for run in (await client.get("/runs", params=query)).json()]

        for run_id in "abc":
            await start(client, "one", run_id)
            await ended(client, run_id)
        assert (await listed(limit=2), await listed(before="b"), await listed(status="failed")) == (
            ["c", "b"],
            ["a"],
            [],
        )
        for query in ({"before": "z"}, {"limit": 0}, {"status": "odd"}):
            response = await client.get("/runs", params=query)
            assert (response.status_code, next(iter(query)) in response.text) == (422, True)


class Order(BaseModel):
    count: int


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ('{"flow": "none"}', 404, "no flow 'none'"),
        ('{"flow": "one"}', 422, "topic"),
        ('{"flow": "function"}', 422, "'count' is missing"),
        ('{"flow": "function", "inputs": {"count": "x"}}', 422, "refused its inputs"),
        ('{"flow": "typed", "inputs": {"count": "x"}}', 422, "count: Input should be a valid integer"),
        ('{"flow": "one", "inputs": {"topic": NaN}}', 422, "must be JSON"),
        ('{"flow": "one", "inputs": {"topic": ' + "[" * 70 + "]" * 70 + "}}", 422, "nested"),
        ('{"flow": "one", "inputs": []}', 422, "body.inputs"),
        ('{"flow": "one", "run_id": "a/b"}', 422, "run_id"),
        ('{"flow": "one", "run_id": "a\\u0000"}', 422, "run_id"),
        ('{"flow": "\\ud800"}', 422, "body.flow"),
        ('{"flow": "one", "budget": {"usd": 99}}', 422, "body.budget"),
        ('{"flow": "one", "scope": "globex"}', 422, "body.scope"),
        ('{"flow": ', 422, "JSON"),
        ("", 422, "body"),
        (b"\xff\xff\xff", 400, "body"),
        pytest.param(json.dumps({"flow": "one", "inputs": {"topic": "x" * 2000}}), 413, "1000 bytes", id="large"),
    ],
)
async def test_a_bad_start_gets_a_4xx_with_its_cause(lab, body, status, words):
    flows = single(lab, message="{topic}")
    flows |= {"function": lambda inputs: [] * int(inputs["count"]), "typed": lambda inputs: [] * Order(**inputs).count}
    async with serving(flows, routing={"max_body_bytes": 1000}) as client:
        response = await client.post("/runs", content=body, headers={"Content-Type": "application/json"})
        assert response.status_code == status
        assert words in response.json()["detail"]
        assert (await client.get("/runs")).json() == []


def refusing(inputs):
    raise ValueError("company must not be empty \ud800")


@pytest.mark.parametrize(
    ("message", "status", "words"),
    [
        (refusing, 422, "company must not be empty"),
        (lambda inputs: "{topic}".format(**inputs), 422, "'topic' is missing"),
        (lambda inputs: inputs["firm"]["name"], 422, "'name' is missing"),
        (lambda inputs: (lambda topic, **_: topic)(**inputs), 422, "argument: 'topic'"),
        (lambda inputs: "on " + inputs["count"], 422, 'not "int"'),
        (lambda inputs: inputs["count"].strip(), 422, "'int' object has no attribute 'strip'"),
        (lambda inputs: inputs["people"][0], 422, "index out of range"),
        (lambda inputs: inputs["count"], 422, "`message` must be a str"),
        (lambda inputs: json.loads("secret"), 422, "inputs: JSONDecodeError."),
        (lambda inputs: os.environ["NO_SUCH_SETTING"], 500, "log has the cause"),
        (lambda inputs: os.no_such_function(), 500, "log has the cause"),
    ],
)
async def test_a_flow_function_that_trips_on_its_inputs_tells_the_client_why(lab, message, status, words):
    async with serving({"f": lambda inputs: [entry(lab.plain("a"), lab.plain("b"), message(inputs))]}) as client:
        response = await client.post("/runs", json={"flow": "f", "inputs": {"firm": {}, "count": 5, "people": []}})
    assert (response.status_code, words in response.json()["detail"]) == (status, True), response.text


async def test_a_run_with_only_a_question_left_is_never_running(lab):
    async with serving(approval(lab)) as client:
        for run_id in "abcde":
            await start(client, "report", run_id)
            while not (run := (await client.get(f"/runs/{run_id}")).json())["questions"]:
                assert run["status"] == "running"
            assert run["status"] == (await start(client, "report", run_id))["status"] == "waiting"


async def test_a_body_of_no_stated_length_is_cut_off_at_the_limit(lab):
    async def endless():
        while True:
            yield b" " * 1000

    async with serving(single(lab)) as client:
        assert (await client.post("/runs", content=endless())).status_code == 413


async def test_a_route_added_to_the_router_gives_its_statuses(lab):
    [chat] = single(lab)["one"]
    async with serving({"one": [chat | {"message": "On {topic}"}]}) as client:
        asked = [("other", {}), ("one", {}), ("one", {"topic": "a"}), ("one", {"topic": "b"})]
        responses = [await client.post(f"/added/{flow}", json=inputs) for flow, inputs in asked]
    assert [response.status_code for response in responses] == [404, 422, 200, 409]


async def test_a_callable_message_names_the_input_that_it_lacks(lab):
    [chat] = single(lab)["one"]
    async with serving({"one": [chat | {"message": lambda _, __, context: context["inputs"]["topic"]}]}) as client:
        await start(client, "one")
        assert (await ended(client))[-1]["error"] == "MissingInput: The input 'topic' is missing."


async def test_conflicts_and_a_full_queue(lab):
    gate = threading.Event()
    async with serving(single(lab, lambda _: str(gate.wait(30))), max_active_runs=1, max_queued_runs=1) as client:
        for run_id in ("r", "queued", "r"):
            await start(client, "one", run_id)
        full = await client.post("/runs", json={"flow": "one"})
        assert (full.status_code, full.headers["Retry-After"]) == (429, "5")
        assert (await client.post("/runs", json={"flow": "one", "run_id": "r", "inputs": {"a": 1}})).status_code == 409
        await eventually(lambda: lab.calls)
        assert (await client.post("/runs/r/resume")).status_code == 409
        assert (await client.post("/runs/r/cancel")).json()["status"] == "cancelled"
        gate.set()
        assert (await client.post("/runs/r/resume")).status_code == 200
        assert [(await ended(client, run_id))[-1]["status"] for run_id in ("r", "queued")] == ["done", "done"]


async def test_a_client_cannot_raise_its_budget(lab):
    async with serving(chain(lab, 3), budget=Budget(calls=1)) as client:
        await start(client, "chain")
        assert "Budget(calls=1)" in (await ended(client))[-1]["error"]
        assert (await client.post("/runs/r/resume", json={"budget": {"calls": 9}})).status_code == 422
        await client.post("/runs/r/resume?budget=9")
        assert ((await ended(client))[-1]["status"], lab.calls) == ("over_budget", 1)


async def test_clients_get_the_kind_of_an_error_and_the_log_its_text(lab, caplog):
    def leak(*_):
        raise OSError("/srv/secret")

    flows = {
        "callback": single(lab, message=leak)["one"],
        "model": single(lab, 500, 401)["one"],
        "function": leak,
        "setup": [entry(lab.plain("user"), ConversableAgent("x", llm_config=False), prerequisites=["secret"])],
    }
    async with serving(flows) as client:
        sent = [await client.post("/runs", json={"flow": flow, "run_id": flow}) for flow in flows]
        assert [response.status_code for response in sent] == [202, 202, 500, 500]
        sent += [await client.get(f"/runs/{flow}{end}") for flow in ("callback", "model") for end in ("/events", "")]
        sent.append(await client.get("/runs"))
        assert [run["error"].split(":")[0] for run in sent[-1].json()] == ["ModelAccessDenied", "OSError"]
        sql("runs.db", "ALTER TABLE progress RENAME TO elsewhere")
        sent.append(await client.get("/runs/model"))
        assert sent[-1].status_code == 503
    everything = "".join(response.text for response in sent)
    assert '"retry"' in everything
    assert [
        word for word in ("secret", "scripted", "127.0.0.1", "runs.db", "no such table") if word in everything
    ] == []
    assert all(word in caplog.text for word in ("/srv/secret", "scripted 401", "no such table"))


async def test_odd_text_comes_back_as_it_went(lab):
    text = "a\u2028b\n\ndata: x \ud800"
    async with serving({"one": [entry(lab.plain("a"), lab.plain("b", default_auto_reply=text), "{t}")]}) as client:
        body = json.dumps({"flow": "one", "run_id": "r", "inputs": {"t": text}})
        await client.post("/runs", content=body, headers={"Content-Type": "application/json"})
        assert [event["message"]["content"] for event in await ended(client) if "message" in event] == [text, text]
        assert (await client.get("/runs/r")).json()["chats"][0]["summary"] == text


async def test_every_route_is_typed_in_openapi(lab):
    async with serving(single(lab)) as client:
        paths = (await client.get("/openapi.json")).json()["paths"]
    operations = [operation for path, verbs in paths.items() if path != "/own" for operation in verbs.values()]
    assert len(operations) == 7
    for operation in operations:
        [success] = [response for code, response in operation["responses"].items() if code.startswith("2")]
        assert all("#/components/schemas/" in json.dumps(content) for content in success["content"].values())
    events = paths["/runs/{run_id}/events"]["get"]["responses"]["200"]["content"]["text/event-stream"]["schema"]
    assert ("Token" in json.dumps(events), events.get("type")) == (True, None)


@settings(max_examples=3)
@given(st.lists(st.text(), min_size=30))
async def test_any_text_makes_one_data_line(texts):
    texts = ["a\r\n\n\u2028\x85data: b", *texts]
    async with serving({"f": [saying(*({"content": text} for text in texts))]}) as client:
        run = (await client.post("/runs", json={"flow": "f"})).json()
        stream = (await client.get(f"/runs/{run['run_id']}/events")).text
    lines = [line for line in stream.splitlines() if line and not line.startswith(("id: ", ":", "retry: "))]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert [event["message"]["content"] for event in events if event["type"] == "message"] == texts


@settings(max_examples=3)
@given(st.lists(st.text(min_size=1) | st.integers().map(str), min_size=30))
async def test_any_cursor_is_a_count_or_refused(cursors):
    async with serving({"f": [saying()]}) as client:
        await start(client, "f")
        for cursor in cursors:
            response = await client.get("/runs/r/events", headers={"Last-Event-ID": cursor.encode()})
            assert response.status_code == 422 or (response.is_success and cursor.isascii() and cursor.isdigit())


async def test_a_quiet_stream_gets_keep_alives(lab):
    def keep(message):
        sent.append(message.get("body", b"").decode())

    sent = []
    async with serving(approval(lab), routing={"keep_alive": 0.02}, on_send=keep) as client:
        await start(client, "report")
        reading = asyncio.create_task(client.get("/runs/r/events"))
        await eventually(lambda: "".join(sent).partition("run_waiting")[2].count("keep-alive") >= 2)
        await client.post("/runs/r/cancel")
        assert ": keep-alive" in (await reading).text.splitlines()


def test_a_router_needs_a_scope():
    with pytest.raises(TypeError, match="scope"):
        router(Runtime({}))
    with pytest.raises(ConfigError, match="NO_SCOPE"):
        router(Runtime({}), scope=None)


@pytest.mark.parametrize(
    ("scope", "status"),
    [
        (lambda: None, 401),
        (lambda: "", 401),
        (lambda: " ", 401),
        (lambda: False, 401),
        (lambda: 0, 404),
        (lambda: NO_SCOPE, 200),
        (NO_SCOPE, 200),
    ],
)
async def test_only_an_explicit_value_serves_the_runs_that_have_no_scope(lab, scope, status):
    async with serving(single(lab), routing={"scope": scope}) as client:
        await client.runtime.start("one", run_id="payroll")
        assert (await client.get("/runs/payroll")).status_code == status


async def role(x_role: Annotated[str, Header()]):
    return x_role


async def staff(run_id: str, role: Annotated[str, Depends(role)]):
    if role != f"staff of {run_id}":
        raise HTTPException(403)


@pytest.mark.parametrize("approver", [None, lambda: False, staff])
async def test_a_caller_who_is_no_approver_settles_no_approval(lab, approver):
    async with serving(payment(lab, paid := []), routing={"approver": approver}) as client:
        await start(client, "pay")
        question = await question_of(client)
        for text in ("yes", "no"):
            answer = {"question_id": question["id"], "answer": text}
            assert (await client.post("/runs/r/answers", json=answer, headers={"X-Role": "guest"})).status_code == 403
        assert (await question_of(client), paid) == (question, [])


@pytest.mark.parametrize("is_overridden", [False, True])
async def test_an_approver_approves_with_a_clear_answer(lab, is_overridden):
    async with serving(payment(lab, paid := []), routing={"approver": staff}) as client:
        if is_overridden:
            client.app.dependency_overrides[role] = lambda: "staff of r"
        else:
            client.headers["X-Role"] = "staff of r"
        await start(client, "pay")
        question = await question_of(client)
        for text, status in [("Yes, but only half", 422), ("yes please", 200)]:
            answer = {"question_id": question["id"], "answer": text}
            assert (await client.post("/runs/r/answers", json=answer)).status_code == status
        await ended(client)
    assert paid == [5]


async def test_other_questions_need_no_approver(lab):
    async with serving(approval(lab), routing={"approver": staff}) as client:
        await start(client, "report")
        answer = {"question_id": (await question_of(client))["id"], "answer": "maybe"}
        assert (await client.post("/runs/r/answers", json=answer)).status_code == 200


async def test_an_approval_that_an_override_rewords_needs_an_approver(lab):
    class Polite(ConversableAgent):
        async def a_get_human_input(self, prompt):
            return await super().a_get_human_input("Darf ich zahlen?")

    async with serving(payment(lab, [], Polite("user", llm_config=False, human_input_mode="NEVER"))) as client:
        await start(client, "pay")
        answer = {"question_id": (await question_of(client))["id"], "answer": "yes"}
        assert (await client.post("/runs/r/answers", json=answer)).status_code == 403


@pytest.mark.parametrize("kind", [ValueError, KeyError, ConfigError, OSError])
async def test_neither_a_refusal_nor_its_log_holds_a_key(caplog, kind):
    secret = "wk-0123456789abcdef"

    def flow(inputs):
        raise kind(f"No answer from https://weather.test/?api_key={secret}")

    async with serving({"f": flow}) as client:
        response = await client.post("/runs", json={"flow": "f"})
    assert response.status_code in (422, 500)
    assert "api_key=[hidden]" in response.text + caplog.text
    assert secret not in response.text + caplog.text


async def test_a_tools_error_is_for_the_model_alone(lab):
    def look(shelf: int) -> str:
        """Look."""
        if shelf:
            raise OSError("/srv/secret")
        return "found"

    calls = tool_calls(("look", {"shelf": 0}), ("look", {"shelf": 1}))
    boss, user = lab.plain("boss", human_input_mode="ALWAYS"), lab.plain("user")
    clerk = lab.plain("clerk")
    for agent in (user, clerk):
        agent.register_for_execution()(look)
    bot = lab.bot("bot", calls, calls, is_termination_msg=lambda _: len(lab.requests["bot"]) == 2)
    queue = [entry(user, bot, max_turns=3), entry(boss, clerk, calls, max_turns=2)]
    async with serving({"shop": [keys | {"chat_id": number} for number, keys in enumerate(queue)]}) as client:
        await start(client, "shop")
        question = await question_of(client)
        await client.post("/runs/r/answers", json={"question_id": question["id"], "answer": "exit"})
        events, detail = await ended(client), (await client.get("/runs/r")).json()
    assert "secret" not in json.dumps([question, events, detail]) and "/srv/secret" in json.dumps(lab.requests["bot"])
    assert [event["result"] for event in events if event["type"] == "tool_ended"] == ["found", "The tool failed."] * 3
    assert question["messages"][-1]["content"] == detail["chats"][0]["summary"] == "found\n\nThe tool failed."
