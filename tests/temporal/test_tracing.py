"""Spans of tenants that use the same run id, on the local engine and on a worker."""

import pytest

import agentflow
from tests.support.lab import entry
from tests.test_otel import spans, with_tool  # noqa: F401

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("engine", ["local", "temporal"])
async def test_every_span_names_its_tenant_session_and_flow(lab, spans, make_runtime, engine):  # noqa: F811
    def look() -> str:
        return "found"

    flows = {"report": [with_tool(lab, look)], "note": [entry(lab.plain("user"), lab.bot("other"))]}
    async with make_runtime(flows) if engine == "temporal" else agentflow.Runtime(flows, "runs.db") as runtime:
        for flow, scope in (("report", "acme"), ("note", "globex")):
            await (await runtime.start(flow, run_id="r", scope=scope, session="s")).result()

    def labels(start):
        names = ("agentflow.scope", "agentflow.session", "agentflow.flow")
        return {tuple(span.attributes.get(name) for name in names) for span in spans.named(start)}

    assert labels("") == {("acme", "s", "report"), ("globex", "s", "note")}
    assert labels("chat bot") == labels("execute_tool") == {("acme", "s", "report")}
    assert {span.attributes["gen_ai.conversation.id"] for span in spans.named("chat")} == {"acme/r/0", "globex/r/0"}
