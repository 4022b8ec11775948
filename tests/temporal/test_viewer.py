"""The viewer writes only to the store, and workers that it cannot call must act on that."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

import agentflow
from tests.support.lab import entry, eventually, tool_calls
from tests.support.limits import set_limits
from tests.viewer.harness import serving
from tests.viewer.test_app import client_of

pytestmark = pytest.mark.anyio


class Operator:
    """The page's requests, about the run `r` of the scope `acme`."""

    def __init__(self, client):
        self._client = client

    async def page(self):
        return (await self._client.get("/api/run?run=r&scope=acme")).json()

    async def sees(self, status):
        async def page_once_so():
            page = await self.page()
            return page["summary"]["status"] == status and page

        return await eventually(page_once_so, 60)

    async def send(self, change, **body):
        response = await self._client.post(f"/api/{change}?run=r&scope=acme", json=body)
        assert response.status_code == 200, response.text


@asynccontextmanager
async def viewer_in_its_own_process(store):
    with serving(store) as link:
        url, _, token = link.partition("#token=")
        headers = {"Authorization": f"Bearer {token}"}
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
            yield client


def wiring(lab, begun, **options):
    """The tool's first call never ends."""

    async def wire(amount: int) -> str:
        begun.append(amount)
        if len(begun) == 1:
            await asyncio.Event().wait()
        return "wired again"

    def answer(request):
        last = request["messages"][-1]
        return f"Bank: {last['content']}" if last["role"] == "tool" else tool_calls(("wire", {"amount": 70}))

    user, bot = lab.plain("user"), lab.bot("banker", answer)
    agentflow.register_function(wire, caller=bot, executor=user, description="Wires money.", **options)

    @agentflow.flow
    async def flow() -> None:
        await user.a_initiate_chat(bot, message="hi", max_turns=2, silent=True)

    return {"queue": [entry(user, bot, max_turns=2)], "flow": flow}


@pytest.mark.parametrize(
    ("flow", "decision", "said", "times"),
    [("queue", {"result": "reference 42"}, "Bank: reference 42", 1), ("flow", {"retry": True}, "Bank: wired again", 2)],
)
async def test_a_run_is_cancelled_settled_and_given_more(lab, store, make_runtime, flow, decision, said, times):
    async with make_runtime(wiring(lab, begun := [])) as runtime, viewer_in_its_own_process(store) as client:
        operator = Operator(client)
        await runtime.start(flow, run_id="r", scope="acme", budget=agentflow.Budget(calls=1))
        await eventually(lambda: begun)
        await operator.send("cancel")
        [call] = (await operator.sees("cancelled"))["in_doubt"]
        await operator.send("settle", call_id=call["call_id"], **decision)
        await operator.send("resume")
        assert (await operator.sees("over_budget"))["spent"]["calls"] == 1
        await operator.send("resume", budget={"calls": 2})
        await operator.sees("done")
        [chat] = (await runtime.store.load("r", scope="acme")).chats.values()
    assert (chat.messages[-1].message["content"], len(begun), lab.calls) == (said, times, 2)


async def test_what_is_asked_while_no_worker_is_up_waits_for_one(lab, store, make_runtime, monkeypatch):
    flows = wiring(lab, begun := [], needs_approval=True)
    async with agentflow.Store(store) as opened, client_of(opened) as client:
        operator = Operator(client)
        async with make_runtime(flows, drain_timeout=0) as runtime:
            await runtime.start("queue", run_id="r", scope="acme")
            await operator.sees("waiting")
            await operator.send("cancel")
            await operator.sees("cancelled")
            await operator.send("resume")
            [(question, _)] = (await operator.sees("waiting"))["open_questions"]
            await operator.send("answers", question_id=question, text="yes")
            await eventually(lambda: begun)
            set_limits(monkeypatch, UNATTENDED_SECONDS=0)
            assert (await operator.page())["summary"]["status"] == "running"
        await operator.sees("queued")
        await operator.send("cancel")
        [call] = (await operator.sees("cancelled"))["in_doubt"]
        await operator.send("settle", call_id=call["call_id"], result="reference 42")
        await operator.send("resume")
        await operator.sees("queued")
        async with make_runtime(flows):
            await operator.sees("done")
        assert ((await opened.load("r", scope="acme")).results[0].summary, begun) == ("Bank: reference 42", [70])
