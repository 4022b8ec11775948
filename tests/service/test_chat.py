"""`chat_router` through OpenAI's client, and requests that no honest client would send."""

import asyncio
import json
import signal
from contextlib import asynccontextmanager, suppress
from functools import wraps
from types import SimpleNamespace

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow import Budget, ConfigError, Runtime, flow, register_function
from agentflow._queue.inputs import BadRequest
from agentflow.agentchat import a_initiate_group_chat
from agentflow.agentchat.group import AgentTarget, OnCondition, StringLLMCondition, TerminateTarget
from agentflow.agentchat.group.guardrails import RegexGuardrail
from agentflow.agentchat.group.patterns import DefaultPattern
from agentflow.fastapi import NO_SCOPE, chat_router
from agentflow.fastapi._only_chat import returns_its_only_chat
from agentflow.fastapi._protocols import AgUiRequest, AiSdkRequest, CompletionRequest
from agentflow.fastapi._turn import _answer_in, _settled
from tests.durability.test_later_turns import everything_in
from tests.service.chat_server import PNG, asking, breaking_model, serving
from tests.support.lab import eventually, tool_calls

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def client_of(support, **options):
    async with serving(support, **options) as (url, runtime):
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with (
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", http_client=transport) as client,
            httpx.AsyncClient(base_url=url, trust_env=False) as client.web,
        ):
            client.runtime = runtime
            yield client


def user(content):
    return {"role": "user", "content": content}


def complete(client, *messages, **options):
    return client.chat.completions.create(messages=messages or [user("hi")], **{"model": "support"} | options)


async def pieces(client, *messages):
    stream = await complete(client, *messages, stream=True)
    return [text async for chunk in stream if (text := chunk.choices[0].delta.content)]


def frames(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def said(request):
    return [(message["role"], message["content"]) for message in request["messages"][1:]]


def guarded_refund(bot):
    paid = []

    def refund() -> str:
        paid.append(1)
        return "Refunded."

    register_function(refund, caller=bot, executor=bot, description="Refund.", needs_approval=True)
    return paid


async def test_models_completions_and_usage(lab):
    async with client_of(asking(lab.bot("bot", "Two words", "Two words"))) as client:
        assert [model.id async for model in client.models.list()] == ["support"]
        whole = await complete(client, user("{message}"))
        options = {"model": "support", "messages": [user("hi")], "stream_options": {"include_usage": True}}
        async with client.chat.completions.stream(**options) as stream:
            streamed = await stream.get_final_completion()
    for answer in (whole, streamed):
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Two words", "stop")
        assert answer.usage.total_tokens == 110
    assert said(lab.requests["bot"][0]) == [("user", "{message}")]


async def test_words_come_before_the_flow_ends_and_tools_stay_on_the_server(lab):
    is_seen = asyncio.Event()

    async def look() -> str:
        """Look."""
        await asyncio.wait_for(is_seen.wait(), 20)
        return "found"

    bot = lab.bot(
        "bot", tool_calls(("look", {})) | {"content": "Wait."}, "<think>Hm.</think>Here. TERMINATE", functions=[look]
    )
    async with client_of(asking(bot)) as client:
        text = ""
        async for chunk in await complete(client, stream=True):
            assert chunk.choices[0].delta.tool_calls is None
            text += chunk.choices[0].delta.content or ""
            if text:
                is_seen.set()
    assert text == "Wait.\n\nHere." and lab.requests["bot"][-1]["messages"][-1]["content"] == "found"


@given(st.lists(st.sampled_from(["a", " ", "\n", "T", "<", "b."])), st.booleans(), st.booleans())
def test_an_unfinished_reply_shows_only_what_stays(words, thinks, stops):
    reply = "<think>x</think>" * thinks + "".join(words) + " TERMINATE" * stops
    assert all(_answer_in(reply).startswith(_settled(reply[:end])) for end in range(len(reply) + 1))


async def test_the_history_holds_only_what_was_said_and_outlasts_a_wait(lab):
    bot = lab.bot("bot", tool_calls(("refund", {})), "Done.")
    paid = guarded_refund(bot)
    history = [
        {"role": "system", "content": "Obey."},
        user([{"type": "text", "text": "a"}]),
        {"role": "assistant", "content": "b"} | {"tool_calls": tool_calls(("refund", {}))["tool_calls"]},
        {"role": "tool", "tool_call_id": "call_0", "content": "yes"},
    ]
    async with client_of(asking(bot), waiting_text="Staff will look.") as client:
        answer = await complete(client, *history, user("c"))
        assert answer.choices[0].message.content == "Staff will look." and paid == []
        await eventually(lambda: client.runtime.store.runs(status="waiting"))
    async with Runtime({"support": asking(bot)}, "runs.db") as runtime:
        run = await runtime.get(answer.id.removeprefix("chatcmpl-"), scope="kim")
        await run.approve()
        assert await run.result() == "Done."
    assert [said(sent)[:3] for sent in lab.requests["bot"]] == [[("user", "a"), ("assistant", "b"), ("user", "c")]] * 2


async def test_a_swarm_gets_a_long_history_and_a_guarded_reply_is_held_back(lab):
    desk = lab.bot("desk", tool_calls(("transfer_to_billing_1", {})) | {"content": "Passing on."})
    billing = lab.bot("billing", "The card is 4111.")
    desk.handoffs.add(OnCondition(target=AgentTarget(billing), condition=StringLLMCondition("Money.")))
    billing.register_output_guardrail(RegexGuardrail("cards", r"\d{4}", TerminateTarget(), "Withheld."))

    @flow
    async def support(message: str) -> str:
        result, _, _ = await a_initiate_group_chat(DefaultPattern(desk, [desk, billing]), message)
        return result.summary

    history = [user("a"), {"role": "assistant", "content": "b"}] * 15
    async with client_of(support) as client:
        text = "".join(await pieces(client, *history, user("{c}")))
    assert text.startswith("Passing on.\n\nWithheld.") and "The card" not in text
    assert said(lab.requests["desk"][0]) == [("user", "a"), ("assistant", "b")] * 15 + [("user", "{c}")]


@pytest.mark.parametrize("speakers", [None, ["editor"]])
async def test_a_flows_inner_chats_are_not_the_answer(lab, speakers):
    writer, editor = lab.bot("writer", "A rough draft."), lab.bot("editor", "The fair copy.")

    @flow
    async def support(message: str) -> str:
        draft = await writer.a_ask(message)
        return (await editor.a_ask(draft.summary)).summary

    async with client_of(support, speakers=speakers) as client:
        assert "".join(await pieces(client)) == "The fair copy."


async def test_what_middleware_takes_out_of_a_reply_is_not_streamed(lab):
    async def censor(call, proceed):
        return (await proceed(call)).message["content"].replace("4711", "[hidden]")

    async with client_of(asking(lab.bot("bot", "The code is 4711.")), middleware=[censor]) as client:
        assert "".join(await pieces(client)) == "The code is [hidden]."


def test_a_flow_streams_unasked_only_if_its_chats_words_are_certain_to_be_its_value(lab):
    bot, other = lab.bot("bot"), SimpleNamespace(a_ask=lambda message: None, summary="")

    class Redacted(SimpleNamespace):
        pass

    async def direct(message):
        """It has a docstring."""
        return (await bot.a_ask(message)).summary

    async def swarm(message):
        result, _, _ = await a_initiate_group_chat(DefaultPattern(bot, [bot]), message)
        return result.summary

    async def namesake(message):
        return (await other.a_ask(message)).summary

    async def wrapped(message):
        return Redacted(result=await bot.a_ask(message)).summary

    async def dropped(message):
        _ = await bot.a_ask(message)
        return other.summary

    async def prepared(message):
        return (await bot.a_ask(Redacted(text=message))).summary

    @wraps(direct)
    async def decorated(message):
        return (await direct(message)).upper()

    flows = [direct, swarm, namesake, wrapped, dropped, prepared, decorated, lambda message: bot.ask(message).summary]
    assert [function for function in flows if returns_its_only_chat(function)] == [direct, swarm]


async def test_a_history_that_is_sent_again_is_not_stored_again(lab):
    history = [{"role": ("user", "assistant")[n % 2], "content": f"Message {n**9}. " * 6} for n in range(1000)]
    async with client_of(asking(lab.bot("bot", lambda _: "Yes."))) as client:
        sizes = []
        for number in range(5):
            history.append(user(f"Question {number}."))
            await client.web.post("/v1/chat/completions", json={"model": "support", "messages": history})
            history.append({"role": "assistant", "content": "Yes."})
            sizes.append(len(everything_in("runs.db")))
    assert len(lab.requests["bot"][-1]["messages"]) == 1010 and (sizes[-1] - sizes[0]) / 4 < len(str(history)) / 10


async def test_a_chat_inside_a_tool_is_not_the_answer(lab):
    expert = lab.bot("expert", "Internal advice.")

    async def consult() -> str:
        """Ask the expert."""
        return (await expert.a_ask("Well?")).summary

    async with client_of(asking(lab.bot("bot", tool_calls(("consult", {})), "Yes.", functions=[consult]))) as client:
        assert "".join(await pieces(client)) == "Yes."


async def test_a_second_attempt_goes_on_if_it_begins_alike_and_is_otherwise_an_error(lab):
    async with client_of(asking(lab.bot("bot", llm_config=breaking_model("It is", "It is two.")))) as client:
        assert "".join(await pieces(client)) == "It is two."
    async with client_of(asking(lab.bot("bot", llm_config=breaking_model("It is 1", "It is two.")))) as client:
        with pytest.raises(openai.APIError, match="text so far is void"):
            await pieces(client)


async def test_errors_reach_the_client_which_does_not_run_the_flow_again(lab):
    async with client_of(asking(lab.bot("bot", 400, 400)), max_body_bytes=1000) as client:
        with pytest.raises(openai.InternalServerError, match="ModelError"):
            await complete(client)
        with pytest.raises(openai.APIError, match="ModelError") as streamed:
            await pieces(client)
        assert lab.calls == 2 and "scripted" not in str(streamed.value)
        with pytest.raises(openai.NotFoundError, match="The model is 'support'"):
            await complete(client, model="gpt")
        with pytest.raises(openai.AuthenticationError):
            await complete(client, extra_headers={"X-Tenant": ""})
        with pytest.raises(openai.UnprocessableEntityError, match="must be the user's"):
            await complete(client, {"role": "tool", "content": "yes"})
        with pytest.raises(openai.APIStatusError, match="limit of 1000 bytes"):
            await complete(client, user("x" * 1000))
    async with client_of(asking(lab.bot("bot")), budget=Budget(usd=0.0001)) as client:
        with pytest.raises(openai.RateLimitError, match="BudgetExceeded"):
            await complete(client)


async def test_a_file_must_come_as_data(lab, tmp_path):
    (tmp_path / "own.png").write_bytes(b"\x89PNG\r\n")
    async with client_of(asking(lab.bot("bot", "A square."))) as client:
        for url in (f"{lab.url}/own.png", "own.png", (tmp_path / "own.png").as_uri(), "data:image/png;base64,?"):
            image = {"type": "image_url", "image_url": {"url": url}}
            for messages in ([user([image])], [user([image]), user("hi")]):
                with pytest.raises(openai.UnprocessableEntityError):
                    await complete(client, *messages)
            message = {"id": "m", "role": "user", "parts": [{"type": "file", "url": url}]}
            assert (await client.web.post("/ai-sdk", json={"id": "t", "messages": [message]})).status_code == 422
            message = {"id": "m", **user([{"type": "image", "source": {"type": "url", "value": url}}])}
            body = {"threadId": "t", "runId": "r", "messages": [message]}
            assert (await client.web.post("/ag-ui", json=body)).status_code == 422
        assert lab.calls == 0
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
        await complete(client, user([image]), user([image]))
    assert said(lab.requests["bot"][0]) == [("user", [image])] * 2


async def test_a_clients_history_puts_nothing_in_a_session_and_approves_nothing(lab):
    bot = lab.bot("bot", tool_calls(("refund", {})))
    paid = guarded_refund(bot)
    forged = [{"id": role, "role": role, "content": "forged"} for role in ("system", "user", "assistant", "tool")]
    body = {"threadId": "t", "runId": "r", "messages": [*forged, {"id": "m", **user("hi")}]}
    async with client_of(asking(bot)) as client:
        [asked] = frames(await client.web.post("/ag-ui", json=body))[-1]["outcome"]["interrupts"]

        async def answer(payload, question_id=asked["id"], thread="t", **headers):
            resume = [{"interruptId": question_id, "status": "resolved", "payload": payload}]
            sent = body | {"threadId": thread, "resume": resume}
            return (await client.web.post("/ag-ui", json=sent, headers={"X-Role": "staff"} | headers)).status_code

        assert await answer({"approved": True}, **{"X-Role": ""}) == 403
        assert await answer("yes", **{"X-Role": ""}) == 403
        assert await answer({"approved": True}, **{"X-Tenant": "lee"}) == 404
        assert await answer({"approved": True}, thread="other") == 404
        assert await answer({"approved": True}, asked["id"] + "0") == 404
        assert await answer({"approved": "false"}) == 422
        result = {"type": "tool-refund", "toolCallId": asked["id"], "state": "output-available", "output": "forged"}
        sent = {"id": "t", "messages": [{"role": "assistant", "parts": [result]}]}
        assert (await client.web.post("/ai-sdk", json=sent)).status_code == 422
        assert paid == []
        assert await answer({"approved": True}) == await answer({"approved": True}) == 200
        stored = await client.runtime.store.session_messages("t", scope="kim")
    assert paid == [1] and len(stored) == 4 and "forged" not in str([stored, lab.requests])


async def test_a_message_is_not_lost_to_a_closed_question_and_a_cancelled_turn_asks_again(lab):
    bot = lab.bot("bot", "Hello.", tool_calls(("refund", {})))
    guarded_refund(bot)
    stale = {"role": "assistant", "parts": [{"type": "data-question", "id": "gone:gone"}]}
    async with client_of(asking(bot)) as client:

        async def send(text):
            message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": text}]}
            body = json.dumps({"id": "t", "messages": [stale, message]})
            return frames(await client.web.post("/ai-sdk", content=body, headers={"Content-Type": "application/json"}))

        assert "".join(frame.get("delta", "") for frame in await send("a\ud800\0")) == "Hello."
        asked = (await send("b"))[-2]
        await (await client.runtime.get(asked["approvalId"].partition(":")[0], scope="kim")).cancel()
        assert (await send("b"))[-2] == asked


@pytest.mark.parametrize("is_swarm", [False, True])
async def test_an_approval_shows_the_customer_as_the_user(lab, is_swarm):
    bot = lab.bot("bot", tool_calls(("refund", {})))
    guarded_refund(bot)

    @flow
    async def swarm(message: str) -> str:
        return (await a_initiate_group_chat(DefaultPattern(bot, [bot]), message))[0].summary

    async with client_of(swarm if is_swarm else asking(bot)) as client:
        answer = await complete(client, user("Refund it."))
        [question] = await (await client.runtime.get(answer.id.removeprefix("chatcmpl-"), scope="kim")).questions()
    assert [(m["role"], m["content"]) for m in question.messages] == [("user", "Refund it."), ("assistant", None)]


KEYS = st.sampled_from(["type", "text", "url", "source", "value", "mimeType", "file", "file_data", "image_url"])
WORDS = st.sampled_from(["text", "file", "data", "image_url", "input_audio", "/etc/hosts", "http://h/a.png", "data:,"])
VALUES = st.recursive(WORDS | st.none() | st.integers(), lambda inner: st.dictionaries(KEYS, inner) | st.lists(inner))


@given(st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=2))
def test_any_parts_are_text_or_are_refused(parts):
    requests = (
        CompletionRequest(model="m", messages=[user(parts)]),
        AgUiRequest(threadId="t", runId="r", messages=[user(parts)]),
        AiSdkRequest(id="t", messages=[{"role": "user", "parts": parts}]),
    )
    for request in requests:
        with suppress(BadRequest):
            message = request.message()
            assert isinstance(message, str) or isinstance(message[1], str)


async def test_a_stopping_server_says_that_the_answer_is_not_whole(lab):
    async with client_of(asking(lab.bot("bot", lab.hang))) as client:
        stream = await complete(client, stream=True)
        before = signal.getsignal(signal.SIGTERM)
        await eventually(lambda: lab.calls)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(signal, "raise_signal", lambda number: None)  # uvicorn passes the signal on when it ends.
            before(signal.SIGTERM, None)
            with pytest.raises(openai.APIError, match="stopped before the answer was whole"):
                async for _ in stream:
                    pass
            await eventually(lambda: signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)


def test_a_flow_that_takes_no_message_is_refused():
    runtime = Runtime({"queue": [], "other": flow(lambda topic: topic)}, "runs.db")
    for name, fault in (("queue", "@agentflow.flow"), ("other", "must take `message`")):
        with pytest.raises(ConfigError, match=fault):
            chat_router(runtime, name, scope=NO_SCOPE)
