import asyncio
import gc
import json
import subprocess
import sys
import weakref
from types import SimpleNamespace

import anyio
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import agentflow
from agentflow import otel
from tests.models.calling import error
from tests.models.vendors import Vendor
from tests.support.lab import CALL_COST, entry, eventually, tool_calls

pytestmark = pytest.mark.anyio


class Spans(SpanProcessor):
    def __init__(self):
        self.exporter, self.open = InMemorySpanExporter(), 0
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("user")

    def on_start(self, span, parent_context=None):
        self.open += 1

    def on_end(self, span):
        self.open -= 1

    def named(self, start=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(start)]

    def one(self, start):
        (span,) = self.named(start)
        return span

    def statuses(self, start):
        return [span.attributes["agentflow.status"] for span in self.named(start)]

    def tree(self, parent=None):
        children = [span for span in self.named() if (span.parent and span.parent.span_id) == parent]
        return sorted((span.name, self.tree(span.context.span_id)) for span in children)


@pytest.fixture
def spans(caplog):
    spans = Spans()
    otel.instrument(spans.provider)
    yield spans
    left_open = spans.open
    otel.uninstrument()
    assert left_open == 0
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


def with_tool(lab, function, arguments=None, **options):
    user = lab.plain("user")
    bot = lab.bot("bot", tool_calls(("look", arguments or {})), "the reply")
    agentflow.register_function(function, caller=bot, executor=user, name="look", description="Looks.", **options)
    return entry(user, bot, "the prompt", max_turns=2)


async def test_spans_nest_under_the_callers_and_users_spans_under_ours(lab, spans):
    def look() -> str:
        with spans.tracer.start_as_current_span("query"):
            inner = lab.plain("inner").initiate_chat(lab.bot("expert"), message="?", max_turns=1, silent=True)
        return inner.summary

    queue = [with_tool(lab, look) | {"chat_id": "a"}, entry(lab.plain("other"), lab.bot("poet"), chat_id="b")]
    with spans.tracer.start_as_current_span("request") as request:
        await agentflow.a_initiate_chats(queue)
        assert trace.get_current_span() is request
    tool = ("execute_tool look", [("query", [("chat expert", [])])])
    chats = [
        ("invoke_agent bot", [("chat bot", []), ("chat bot", []), tool]),
        ("invoke_agent poet", [("chat poet", [])]),
    ]
    assert spans.tree() == [("request", [("invoke_workflow", chats)])]


def test_a_sync_call_is_a_child_of_the_callers_span(lab, spans):
    with spans.tracer.start_as_current_span("request"):
        agentflow.initiate_chats([entry(lab.plain("user"), lab.bot("bot"))])
        lab.bot("lone").generate_reply([{"role": "user", "content": "hi"}])
    run = ("invoke_workflow", [("invoke_agent bot", [("chat bot", [])])])
    assert spans.tree() == [("request", [("chat lone", []), run])]


async def test_concurrent_runs_keep_to_their_own_traces(lab, spans):
    queue = [entry(lab.plain("user"), lab.bot("bot"))]

    async def serve(number):
        with spans.tracer.start_as_current_span("request", attributes={"agentflow.run_id": f"r{number}"}):
            await agentflow.a_initiate_chats(queue, run_id=f"r{number}", store="runs.db")

    await asyncio.gather(*map(serve, range(10)))
    assert len(spans.named()) == 40
    assert len({(span.context.trace_id, span.attributes["agentflow.run_id"]) for span in spans.named()}) == 10


async def test_a_model_call_has_the_conventions_attributes_and_covers_its_retries(lab, spans):
    await agentflow.a_initiate_chats([entry(lab.plain("u"), lab.bot("bot", 503, "ok"))], run_id="r", store="runs.db")
    call, chat = spans.one("chat"), spans.one("invoke_agent")
    assert call.kind is trace.SpanKind.CLIENT
    assert dict(call.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.conversation.id": "r/0",
        "gen_ai.agent.name": "bot",
        "gen_ai.request.model": "bot",
        "gen_ai.response.model": "bot",
        "gen_ai.response.id": "lab",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 10,
        "agentflow.run_id": "r",
        "agentflow.chat_id": "0",
        "agentflow.cost_usd": pytest.approx(CALL_COST),
        "agentflow.status": "done",
    }
    (retry,) = call.events
    assert chat.start_time < call.start_time < retry.timestamp < call.end_time < chat.end_time


@pytest.mark.parametrize("content", [False, True])
async def test_content_is_there_only_when_asked_for(lab, spans, content):
    def look(word: str) -> str:
        return "the result"

    def broken() -> str:
        raise ValueError("the tool's error")

    otel.instrument(spans.provider, content=content)
    await agentflow.a_initiate_chats([with_tool(lab, look, {"word": "the argument"})])
    await agentflow.a_initiate_chats([with_tool(lab, broken)])
    await agentflow.a_initiate_chats([entry(lab.plain("u"), lab.bot("bad", 503, 400))], on_error="continue")
    exported = "".join(span.to_json() for span in spans.named())
    texts = [
        "the prompt",
        "the reply",
        "the argument",
        "the result",
        "the tool's error",
        "scripted 503",
        "scripted 400",
    ]
    assert [text in exported for text in texts] == [content] * len(texts)
    assert "lab-secret-key" not in exported


async def test_content_is_what_was_sent_after_trimming(lab, spans):
    otel.instrument(spans.provider, content=True)
    config = lab.config("bot", "ok") | {"trim": True, "context_window": 1000}
    await lab.plain("bot", llm_config={"config_list": [config]}).a_ask("word " * 2000)
    shown = json.loads(spans.named("chat")[-1].attributes["gen_ai.input.messages"])[-1]["parts"][0]["content"]
    assert shown == lab.requests["bot"][0]["messages"][-1]["content"] and len(shown) < 3000


async def test_content_has_the_conventions_shape(lab, spans):
    def look() -> str:
        return "half \ud83d"

    otel.instrument(spans.provider, content=True)
    await agentflow.a_initiate_chats([with_tool(lab, look)])
    last = spans.named("chat")[-1].attributes
    assert json.loads(last["gen_ai.input.messages"].encode()) == [
        {"role": "system", "parts": [{"type": "text", "content": "You are bot."}]},
        {"role": "user", "parts": [{"type": "text", "content": "the prompt"}]},
        {"role": "assistant", "parts": [{"type": "tool_call", "id": "call_0", "name": "look", "arguments": "{}"}]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "call_0", "response": "half \ud83d"}]},
    ]
    assert json.loads(last["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "the reply"}], "finish_reason": "stop"}
    ]


async def test_a_failure_marks_the_call_its_chat_and_its_run(lab, spans):
    with pytest.raises(agentflow.ModelAccessDenied):
        await agentflow.a_initiate_chats([entry(lab.plain("user"), lab.bot("bot", 401))])
    assert [(span.status.status_code, span.attributes["error.type"]) for span in spans.named()] == [
        (trace.StatusCode.ERROR, "ModelAccessDenied")
    ] * 3


async def test_replayed_work_has_no_span(lab, spans):
    def look() -> str:
        return "found"

    queue = [entry(lab.plain("first"), lab.bot("early")), with_tool(lab, look)]
    stored = {"store": "runs.db", "run_id": "r"}
    with pytest.raises(agentflow.BudgetExceeded):
        await agentflow.a_initiate_chats(queue, budget=agentflow.Budget(calls=2), **stored)
    await agentflow.a_initiate_chats(queue, budget=agentflow.Budget(calls=9), **stored)
    await agentflow.a_initiate_chats(queue, **stored)
    assert len(spans.named("chat")) == lab.calls == 3
    assert len(spans.named("execute_tool")) == len(spans.named("invoke_agent early")) == 1
    assert spans.statuses("invoke_workflow") == ["over_budget", "done"]
    assert [span.attributes["agentflow.resumed"] for span in spans.named("invoke_workflow")] == [False, True]


async def test_a_cached_reply_has_no_span(lab, spans):
    queue = [entry(lab.plain("user"), lab.bot("bot"), cache=agentflow.Cache.disk())]
    for _ in range(2):
        await agentflow.a_initiate_chats(queue)
    assert (len(spans.named("invoke_agent")), len(spans.named("chat"))) == (2, 1)


@pytest.mark.parametrize("store", [None, "runs.db"])
async def test_cancelling_ends_every_span_and_keeps_no_run(lab, spans, store):
    class Deps:
        """It lives for as long as its run is kept."""

    looking, runs = asyncio.Event(), weakref.WeakSet()

    def start():
        runs.add(deps := Deps())
        return agentflow.a_initiate_chats(queue, store=store, deps=deps)

    async def look() -> str:
        looking.set()
        await asyncio.Event().wait()

    queue = [with_tool(lab, look) | {"chat_id": 1}, entry(lab.plain("u"), lab.bot("slow", lab.hang), chat_id=2)]
    async with anyio.create_task_group() as group:
        group.start_soon(start)
        await eventually(lambda: looking.is_set() and lab.requests["slow"] and len(runs) == 1)
        group.cancel_scope.cancel()
    assert spans.open == 0
    assert spans.statuses("") == ["done", *["cancelled"] * 5]
    assert all(span.status.is_unset for span in spans.named())
    await eventually(lambda: gc.collect() is not None and not runs)


async def test_a_tool_that_is_cut_off_gives_the_caller_its_span_back(lab, spans):
    async def look() -> str:
        scope.cancel()
        await asyncio.Event().wait()

    user = with_tool(lab, look)["sender"]
    with spans.tracer.start_as_current_span("request") as request:
        with anyio.CancelScope() as scope:
            await user.a_execute_function({"name": "look", "arguments": "{}"})
        assert trace.get_current_span() is request
    assert spans.statuses("execute_tool") == ["cancelled"]


async def test_a_waiting_run_holds_no_span(lab, spans):
    def look() -> str:
        return "found"

    async with agentflow.Runtime({"report": [with_tool(lab, look, needs_approval=True)]}, store="runs.db") as runtime:
        with spans.tracer.start_as_current_span("request") as request:
            run = await runtime.start("report", scope="acme")
        waiting = (await eventually(lambda: spans.named("invoke_workflow report")))[0]
        assert spans.open == 0
        assert waiting.parent.span_id == request.get_span_context().span_id
        assert waiting.attributes["agentflow.scope"] == "acme"
        await run.answer((await run.questions())[0].id, "yes")
        await run.result()
    assert spans.statuses("invoke_workflow") == ["waiting", "done"]
    assert spans.statuses("invoke_agent") == ["paused", "done"]
    assert len(spans.named("chat")) == lab.calls == 2


async def test_uninstrument_ends_open_spans_and_makes_no_more(lab, spans):
    def look() -> str:
        otel.uninstrument()
        return "found"

    otel.instrument(spans.provider)
    (result,) = (await agentflow.a_initiate_chats([with_tool(lab, look)])).values()
    assert result.summary == "the reply"
    assert spans.statuses("") == ["done", *["untraced"] * 3]
    await agentflow.a_initiate_chats([with_tool(lab, look)])
    assert (spans.open, len(spans.statuses(""))) == (0, 4)


async def test_a_broken_sampler_does_not_break_the_run(lab, spans, caplog):
    otel.instrument(TracerProvider(SimpleNamespace(should_sample=lambda *_: 1 / 0), shutdown_on_exit=False))
    (result,) = (await agentflow.a_initiate_chats([entry(lab.plain("user"), lab.bot("bot", "fine"))])).values()
    assert result.summary == "fine"
    assert "could not be traced" in caplog.text
    caplog.clear()


def test_content_must_be_a_bool():
    with pytest.raises(TypeError, match="True or False"):
        otel.instrument(content="false")


def test_the_missing_extra_is_named():
    program = "import sys; sys.modules['opentelemetry'] = None; import agentflow.otel"
    assert (
        "agentflow-chats[otel]"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


@pytest.mark.filterwarnings("ignore:No price is known")
async def test_a_call_with_no_price_has_no_cost_on_its_span(lab, spans):
    bot = agentflow.ConversableAgent("bot", llm_config=lab.config("my-own") | {"price": None})
    await agentflow.a_initiate_chats([entry(lab.plain("user"), bot)])
    attributes = spans.one("chat my-own").attributes
    assert attributes["agentflow.unpriced"] is True and "agentflow.cost_usd" not in attributes


async def test_no_span_holds_a_key_from_an_error(lab, spans):
    def fail(*_) -> str:
        raise OSError(2, "No answer", "https://weather.test/?api_key=wk-0123456789abcdef")

    otel.instrument(spans.provider, content=True)
    await agentflow.a_initiate_chats([with_tool(lab, fail) | {"summary_method": fail}], on_error="continue")
    for name in ("execute_tool", "invoke_agent"):
        assert "api_key=[hidden]" in spans.one(name).to_json()
    assert not any("wk-0123" in span.to_json() for span in spans.named())


async def test_a_call_to_gemini_is_named_for_its_operation(lab, spans):
    config = lab.config("gemini-flash") | {"api_type": "google", "base_url": f"{lab.url}beta/openai"}
    await agentflow.a_initiate_chats([entry(lab.plain("user"), lab.plain("bot", llm_config=config))])
    assert spans.one("generate_content gemini-flash").attributes["gen_ai.operation.name"] == "generate_content"


async def test_chats_that_are_made_at_run_time_have_spans(lab, spans):
    user, planner, reader = lab.plain("user"), lab.bot("planner"), lab.bot("reader")

    @agentflow.flow
    async def research():
        await planner.a_ask("plan", chat_id="plan")
        await agentflow.a_initiate_chats([entry(user, reader, "{item}", chat_id="read", for_each=["a", "b"])])

    await research.a_run()
    [(_, chats)] = spans.tree()
    item = ("invoke_agent reader", [("chat reader", [])])
    assert chats == [("invoke_agent planner", [("chat planner", [])]), ("invoke_agent reader", []), item, item]
    assert spans.statuses("invoke_agent") == ["done"] * 4


@pytest.mark.parametrize("trim", [True, "summarize", "after a refusal"])
async def test_each_span_of_a_trimmed_history_has_what_was_sent(lab, spans, trim):
    otel.instrument(spans.provider, content=True)
    events, words = [], "word " * 50
    with Vendor("openai") as vendor:
        vendor.otherwise = lambda seen: error(400, "prompt is too long") if len(seen.text) > 4000 else "fits"
        window = {"trim": True} if trim == "after a refusal" else {"trim": trim, "context_window": 1000}
        bot = lab.plain("bot", llm_config=vendor.config(**window))
        for number in range(16):
            await bot.a_ask(f"{number} {words}", store="runs.db", session="s", on_event=events.append)
    shown = [json.loads(span.attributes["gen_ai.input.messages"]) for span in spans.named("chat")]
    sent = [seen.body["messages"] for seen in vendor.seen if len(seen.text) <= 4000]
    texts = [[message["parts"][0]["content"] for message in messages] for messages in shown]
    assert texts == [[message["content"] for message in messages] for messages in sent]
    last = [event for event in events if event.type == "trimmed"][-1]
    assert len(sent[-1]) == 32 - last.dropped - last.summarized + (trim == "summarize") < 32
