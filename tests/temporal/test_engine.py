"""Reaching the server, and workers whose code is not the service's."""

import asyncio
import socket
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import hpack
import pytest
import trustme
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import TLSConfig

from agentflow import Budget, BudgetExceeded, ConfigError, RunChanged, Runtime, StoreError
from agentflow.temporal import Temporal
from agentflow.temporal._worker import working
from tests.runtime.test_behaviour import approval, chain, parked, single
from tests.support.lab import entry, eventually

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("address", "options", "words"),
    [
        ("127.0.0.1", {}, "a host and a port"),
        ("127.0.0.1:99999", {}, "a host and a port"),
        ("https://hunter2@127.0.0.1:1", {}, "a host and a port"),
        ("127.0.0.1:1", {"api_key": "hunter2\n"}, "`api_key`"),
        ("127.0.0.1:1", {"namespace": ""}, "`namespace`"),
        ("127.0.0.1:1", {"task_queue": None}, "`task_queue`"),
        ("127.0.0.1:1", {"tls": "yes"}, "`tls`"),
        ("127.0.0.1:1", {"heartbeat_timeout": 0}, "`heartbeat_timeout`"),
    ],
)
def test_a_bad_argument_is_named_and_no_key_is_quoted(address, options, words):
    with pytest.raises(ConfigError, match=words) as caught:
        Temporal(address, **options)
    assert "hunter2" not in str(caught.value)


def test_without_the_extra_the_error_names_it():
    code = "import sys; sys.modules['temporalio'] = None; import agentflow.temporal"
    assert (
        "agentflow-chats[temporal]"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("listens", [False, True])
async def test_an_unreachable_server_is_named(listens, monkeypatch):
    monkeypatch.setattr("agentflow.temporal._engine.PATIENCE_SECONDS", 0.5)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(StoreError, match=f"Temporal at {address} cannot be reached"):
            async with Runtime({}, store="runs.db", engine=Temporal(address, api_key="hunter2", tls=False)):
                pass


async def test_an_unknown_namespace_is_named(temporal):
    with pytest.raises(ConfigError, match="no namespace 'none'"):
        async with Runtime({}, store="runs.db", engine=Temporal(temporal.address, namespace="none")):
            pass


@asynccontextmanager
async def tls_front(port, authority):
    """Gives its address, and what clients send through it."""
    context, sent, links = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), bytearray(), []
    authority.issue_cert("127.0.0.1").configure_cert(context)
    context.set_alpn_protocols(["h2"])

    async def pump(reader, writer, copy):
        with suppress(OSError):
            while data := await reader.read(65536):
                copy += data
                writer.write(data)

    async def relay(reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", port)
        links.extend((writer, upstream[1]))
        await asyncio.gather(pump(reader, upstream[1], sent), pump(upstream[0], writer, bytearray()))

    async with await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context) as server:
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", sent
        finally:
            for link in links:
                link.transport.abort()


async def test_tls_an_api_key_and_a_namespace_are_used(lab, temporal, task_queue):
    authority = trustme.CA()
    async with tls_front(temporal.port, authority) as (address, sent):
        with pytest.raises(StoreError, match=r"(?i)certificate") as caught:
            async with Runtime({}, store="runs.db", engine=Temporal(address, api_key="hunter2")):
                pass
        tls = TLSConfig(server_root_ca_cert=authority.cert_pem.bytes())
        engine = Temporal(address, namespace="other", task_queue=task_queue, tls=tls, api_key="hunter2")
        async with Runtime(single(lab), store="runs.db", engine=engine) as runtime, working(runtime):
            assert (await (await runtime.start("one")).result())["c"].summary == "bot(hi)"
    assert "hunter2" not in f"{caught.value} {engine!r}"
    assert (b"authorization", b"Bearer hunter2") in first_headers(sent)
    assert (b"temporal-namespace", b"other") in first_headers(sent)


def first_headers(sent):
    """Of the first two requests of an HTTP/2 connection."""
    decoder, headers, at = hpack.Decoder(), [], len(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    while sum(name == b":path" for name, _ in headers) < 2:
        end = at + 9 + int.from_bytes(sent[at : at + 3])
        if sent[at + 3] == 1:
            headers += decoder.decode(bytes(sent[at + 9 : end]), raw=True)
        at = end
    return headers


@pytest.mark.parametrize(
    ("flaw", "kind", "words"),
    [
        ("no flow", ConfigError, "A worker has no flow 'one'; it has: other"),
        ("chats", RunChanged, "another version of flow 'one'.*its chats differ"),
        ("prompts", RunChanged, "another version of flow 'one'.*its prompts differ"),
    ],
)
async def test_a_worker_with_other_code_fails_the_run_and_it_resumes(
    lab, make_service, make_runtime, flaw, kind, words
):
    flows = single(lab)
    wrong = {
        "no flow": {"other": []},
        "chats": {"one": [flows["one"][0] | {"chat_id": "renamed"}]},
        "prompts": single(lab, message="reworded"),
    }
    async with make_service(flows) as service:
        async with make_runtime(wrong[flaw]):
            run = await service.start("one")
            with pytest.raises(kind, match=words):
                await run.result()
        async with make_runtime(flows):
            await run.resume()
            assert ((await run.result())["c"].summary, lab.calls) == ("bot(hi)", 1)


async def test_a_worker_with_other_code_that_joins_midway_pays_for_nothing(lab, make_service, make_runtime):
    user, bot = lab.plain("user"), lab.bot("bot", "first", lab.hang, "second")
    flows, wrong = ({"f": [entry(user, bot), entry(user, bot, message)]} for message in ("right", "wrong"))
    async with make_service(flows) as service:
        async with make_runtime(flows, drain_timeout=0):
            run = await service.start("f")
            await eventually(lambda: lab.calls == 2)
        async with make_runtime(wrong):
            with pytest.raises(RunChanged, match="another version") as caught:
                await run.result()
        assert (list(caught.value.results), lab.calls) == ([0], 2)
        async with make_runtime(flows):
            await run.resume()
            assert ((await run.result())[1].summary, lab.calls) == ("second", 3)


@pytest.mark.parametrize("changed", [0, 2])
async def test_a_waiting_run_goes_on_in_new_code_and_its_ended_chats_stand(lab, make_runtime, changed):
    async with make_runtime(approval(lab)) as runtime:
        await parked(await runtime.start("report", run_id="r"))
    flows = approval(lab)
    flows["report"][changed]["message"] = "reworded"
    async with make_runtime(flows) as runtime:
        run = await runtime.get("r")
        await run.answer((await run.questions())[0].id, "yes")
        assert (await run.result())["draft"].summary == "writer(write)"
        assert (await run.result())["print"].summary == f"printer({flows['report'][2]['message']}\nContext: \nyes)"
    assert lab.calls == 2


@pytest.mark.parametrize("engine", ["local", "temporal"])
@pytest.mark.parametrize("dropped", ["draft", "print"])
async def test_both_engines_let_a_deploy_drop_only_a_chat_that_has_not_run(lab, store, make_runtime, engine, dropped):
    def opened(flows):
        return make_runtime(flows) if engine == "temporal" else Runtime(flows, store)

    async with opened(approval(lab)) as runtime:
        await parked(await runtime.start("report", run_id="r"))
    queue = [chat for chat in approval(lab)["report"] if chat["chat_id"] != dropped]
    queue[0].pop("prerequisites", None)
    async with opened({"report": queue}) as runtime:
        run = await runtime.get("r")
        await run.answer((await run.questions())[0].id, "yes")
        if dropped == "draft":
            with pytest.raises(RunChanged, match="'draft', which is not in this queue"):
                await run.result()
        else:
            assert list(await run.result()) == ["draft", "review"]


async def test_a_runs_own_budget_outlasts_a_worker_with_other_defaults(lab, make_service, make_runtime):
    flows = chain(lab, 3)
    async with make_service(flows) as service, make_runtime(flows, max_concurrency=7):
        run = await service.start("chain", budget=Budget(calls=1))
        for _ in range(2):
            with pytest.raises(BudgetExceeded):
                await run.result()
            assert lab.calls == 1
            await run.resume()


async def test_workers_take_on_the_runs_that_the_local_engine_left(lab, store, make_runtime):
    flows = approval(lab) | single(lab, lab.hang, "done")
    async with Runtime(flows, store=store, drain_timeout=0) as local:
        await parked(await local.start("report", run_id="waiting"))
        await local.start("one", run_id="cut off")
        await eventually(lambda: lab.calls == 2)
    async with make_runtime(flows) as runtime:
        waiting, cut_off = await runtime.get("waiting"), await runtime.get("cut off")
        [question] = await waiting.questions()
        await waiting.answer(question.id, "yes")
        assert (await waiting.result())["review"].summary == "yes"
        assert [result.summary for result in (await cut_off.result()).values()] == ["done"]
    assert len(lab.requests["writer"]) == 1


@pytest.mark.parametrize(("of_service", "of_worker"), [(1, 3), (3, 1)])
async def test_the_stricter_of_service_and_worker_wins(lab, make_service, make_runtime, of_service, of_worker):
    flows = chain(lab, 3)
    async with (
        make_service(flows, budget=Budget(calls=of_service)) as service,
        make_runtime(flows, budget=Budget(calls=of_worker)),
    ):
        run = await service.start("chain")
        with pytest.raises(BudgetExceeded, match="calls=1"):
            await run.result()
        await run.resume(budget=Budget(calls=3))
        assert len(await run.result()) == 3


async def test_a_run_goes_on_whose_workflow_is_of_the_first_release(
    lab, temporal, task_queue, make_service, make_runtime
):
    flows, client = single(lab, "done"), await Client.connect(temporal.address)

    async def workflows():
        return [found async for found in client.list_workflows(f"TaskQueue = '{task_queue}'")]

    async with make_service(flows) as service:
        await service.start("one", run_id="r")
    [current] = await eventually(workflows)
    await client.get_workflow_handle(current.id).terminate()
    earlier = await client.start_workflow("agentflow.run.v1", id=current.id, task_queue=task_queue)

    async with make_runtime(flows) as runtime:
        assert (await (await runtime.get("r")).result())["c"].summary == "done"
    first = client.get_workflow_handle(current.id, run_id=earlier.first_execution_run_id)
    assert (await first.describe()).status == WorkflowExecutionStatus.TERMINATED
    assert lab.calls == 1
