"""A program's own client gets all that a provider's model gets, and middleware wraps both."""

import asyncio
import json
import threading
import time
from types import SimpleNamespace

import pytest

import agentflow
from agentflow import Budget, Cache, ConversableAgent, ModelReply, Usage
from agentflow.testing import ScriptedModel
from tests.models.vendors import Vendor
from tests.support import clock
from tests.support.lab import USAGE

pytestmark = pytest.mark.anyio

HI = [{"role": "user", "content": "hi"}]


class Plain:
    def __init__(self, answer):
        self.complete = answer


def own(answer, **config):
    return agent({"model": "mine", "model_client": Plain(answer), **config})


def autogens(answer, **config):
    class Client:
        def __init__(self, config):
            self.create = answer

        def message_retrieval(self, response):
            return [response if isinstance(response, str) else response.text]

        def cost(self, response):
            return 0

        def get_usage(self, response):
            return {"prompt_tokens": 1, "completion_tokens": 1}

    bot = agent({"model": "mine", "model_client_cls": "Client", **config})
    bot.register_model_client(Client)
    return bot


def agent(*configs, name="bot"):
    return ConversableAgent(name, llm_config=bool(configs) and {"config_list": list(configs)}, human_input_mode="NEVER")


def chats(bot, number=1, user=None, turns=1):
    entry = {"sender": user or agent(name="user"), "recipient": bot, "message": "hi", "silent": True}
    return [entry | {"chat_id": n, "prerequisites": [], "max_turns": turns} for n in range(number)]


class Busy(Exception):
    status_code = 503
    response = SimpleNamespace(headers={"retry-after-ms": "1"})


either = pytest.mark.parametrize("make", [own, autogens])


@either
def test_a_passing_error_is_retried_and_the_last_one_passes_through(make):
    outcomes = [Busy(), Busy(), "fine", Busy(), Busy(), Busy(), KeyError("a bug"), "never"]

    def answer(request):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    bot = make(answer)
    assert bot.generate_reply(HI) == "fine"
    for error in (Busy, KeyError):
        with pytest.raises(error):
            bot.generate_reply(HI)
    assert outcomes == ["never"]


@either
def test_a_plain_client_that_hangs_times_out(make):
    released = threading.Event()
    with pytest.raises(agentflow.ModelTimeout):
        make(lambda request: released.wait(30), timeout=0.02, max_retries=0).generate_reply(HI)
    released.set()


@either
def test_a_plain_client_overlaps_in_a_parallel_sync_call_and_keeps_the_thread_otherwise(make):
    together = threading.Barrier(3, timeout=20)
    results = agentflow.initiate_chats(chats(make(lambda request: str(together.wait())), 3))
    assert sorted(result.summary for result in results) == ["0", "1", "2"]
    [alone] = agentflow.initiate_chats(chats(make(lambda request: threading.current_thread().name)))
    assert alone.summary == threading.current_thread().name


@either
async def test_stated_limits_hold(make):
    running, most = [], []

    async def answer(request):
        running.append(request)
        await asyncio.sleep(0.002)
        most.append(len(running))
        running.pop()
        return "ok"

    await agentflow.a_initiate_chats(chats(make(answer, max_in_flight=2), 6))
    assert (len(most), max(most)) == (6, 2)


@pytest.mark.parametrize(("make", "streams"), [(own, False), (own, True), (autogens, False)])
async def test_a_plain_client_that_timed_out_keeps_its_place_until_it_returns(make, streams, monkeypatch):
    entered, released, retries = [], threading.Event(), []

    def answer(request):
        entered.append(released.is_set())
        released.wait(30)
        return "ok"

    def stream(request):
        yield answer(request)

    async def release_after_a_retry_has_waited(event):
        if event.type == "retry":
            retries.append(event.error)
            if len(retries) == 1:
                asyncio.get_running_loop().call_later(0.05, released.set)

    monkeypatch.setattr("random.uniform", lambda low, high: 0)
    clock.skip_ahead(monkeypatch, 21, once=lambda: entered)
    bot = make(stream if streams else answer, max_in_flight=1, timeout=20)
    [result] = (await agentflow.a_initiate_chats(chats(bot), on_event=release_after_a_retry_has_waited)).values()
    assert (result.summary, entered, len(retries)) == ("ok", [False, True], 1)


@either
async def test_a_plain_client_that_hangs_under_a_limit_times_out_and_is_not_entered_again(make):
    entered, released = threading.Semaphore(0), threading.Event()

    def answer(request):
        entered.release()
        released.wait(30)

    bot = make(answer, max_in_flight=1, timeout=0.05, max_retries=0)
    while not entered.acquire(blocking=False):  # On a busy machine, a call may time out before its thread starts.
        with pytest.raises(agentflow.ModelTimeout):
            await bot.a_generate_reply(HI)
    with pytest.raises(agentflow.ModelTimeout, match="has not returned from an earlier call"):
        await bot.a_generate_reply(HI)
    released.set()
    assert not entered.acquire(blocking=False)


def words(request):
    yield from ("a ", "b")


async def async_words(request):
    yield "a "
    yield "b"
    yield ModelReply({"role": "assistant", "content": "a b"}, Usage("mine", 7, 2))


def autogens_words(params):
    yield from ("a ", "b", SimpleNamespace(text="a b"))


@pytest.mark.parametrize(
    ("make", "answer", "tokens"),
    [
        (own, words, ["a ", "b"]),
        (own, async_words, ["a ", "b"]),
        (own, lambda request: "a b", ["a b"]),
        (autogens, autogens_words, ["a ", "b"]),
    ],
)
async def test_a_client_streams(make, answer, tokens):
    events = []
    results = await agentflow.a_initiate_chats(chats(make(answer)), on_event=events.append)
    assert ([event.text for event in events if event.type == "token"], results[0].summary) == (tokens, "a b")


async def test_a_model_is_cached_capped_and_priced():
    limits = []

    def answer(request):
        limits.append(request.options["max_tokens"])
        return ModelReply({"role": "assistant", "content": "ok"}, Usage("", 10, 10))

    bot, cache = own(answer, price=[1, 1]), Cache.in_memory()
    results = await agentflow.a_initiate_chats([c | {"cache": cache} for c in chats(bot, 2)], budget=Budget(usd=1))
    assert len(limits) == 1 and limits[0] < 1000
    assert sum(r.cost["usage_excluding_cached_inference"]["total_cost"] for r in results.values()) == 0.02
    with pytest.raises(agentflow.BudgetExceeded):
        await agentflow.a_initiate_chats(chats(bot), budget=Budget(usd=0.001))


def test_a_model_that_fails_gives_way_to_the_next_entry():
    def fail(request):
        raise Busy

    with Vendor("openai", "fallback") as vendor:
        bot = agent({"model": "mine", "model_client": Plain(fail), "max_retries": 0}, vendor.config())
        assert bot.generate_reply(HI) == "fallback"


def test_a_model_client_must_be_a_model():
    with pytest.raises(agentflow.ConfigError, match="complete"):
        agent({"model": "mine", "model_client": object()}).generate_reply(HI)


def doubling(user=None):
    def answer(request):
        last = request.messages[-1]
        if last["role"] == "tool":
            return last["content"]
        call = {"id": "1", "type": "function", "function": {"name": "double", "arguments": '{"n": 2}'}}
        return ModelReply({"role": "assistant", "content": None, "tool_calls": [call]})

    def double(n: int) -> int:
        """Doubles."""
        return 2 * n

    bot, user = own(answer), user or agent(name="user")
    agentflow.register_function(double, caller=bot, executor=user)
    return chats(bot, user=user, turns=2)


class Overriding(ConversableAgent):
    def execute_function(self, func_call, **keywords):
        return super().execute_function(func_call, **keywords)


@pytest.mark.parametrize("cls", [ConversableAgent, Overriding])
@pytest.mark.parametrize(
    ("action", "said"),
    [("pass", "4"), ("change", "10"), ("spoil", "Error: "), ("answer", "7"), ("refuse", "Error: not today")],
)
async def test_middleware_changes_answers_or_refuses_a_tool_call(cls, action, said):
    kinds = []

    async def guard(call, proceed):
        kinds.append(call.kind)
        if call.kind == "tool":
            call.arguments["n"] = {"change": 5, "spoil": "many"}.get(action, 2)
            if action == "answer":
                return 7
            if action == "refuse":
                raise PermissionError("not today")
        return await proceed(call)

    results = await agentflow.a_initiate_chats(doubling(cls("user", human_input_mode="NEVER")), middleware=[guard])
    assert results[0].summary.startswith(said) and kinds == ["model", "tool", "model"]


def adding(text):
    async def add(call, proceed):
        call.messages[-1]["content"] += text
        return await proceed(call)

    return add


async def test_middleware_changes_a_copy_of_the_messages_and_the_first_is_outermost():
    bot = own(lambda request: request.messages[-1]["content"])
    results = await agentflow.a_initiate_chats(chats(bot), middleware=[adding(" 1"), adding(" 2")])
    assert [message["content"] for message in results[0].chat_history] == ["hi", "hi 1 2"]


async def test_middleware_answers_for_a_model_and_sees_no_replay(tmp_path):
    seen = []

    async def answer(call, proceed):
        seen.append((call.agent, call.chat_id))
        return "canned"

    for _ in range(2):
        queue = chats(own(lambda request: "real"))
        results = await agentflow.a_initiate_chats(queue, middleware=[answer], store=tmp_path / "r.db", run_id="r")
        assert (results[0].summary, seen) == ("canned", [("bot", 0)])


async def test_a_run_does_not_resume_without_its_middleware_unless_told_to(tmp_path):
    queue = chats(own(lambda request: request.messages[-1]["content"]))
    where = {"store": tmp_path / "r.db", "run_id": "r"}

    async def fail(call, proceed):
        raise OSError("down")

    with pytest.raises(OSError, match="down"):
        await agentflow.a_initiate_chats(queue, middleware=[fail], **where)
    with pytest.raises(agentflow.RunChanged, match="began with `middleware`"):
        await agentflow.a_initiate_chats(queue, **where)
    assert (await agentflow.a_initiate_chats(queue, on_change="keep", **where))[0].summary == "hi"


async def test_a_runtime_takes_middleware(tmp_path):
    kinds = []

    async def watch(call, proceed):
        kinds.append(call.kind)
        return await proceed(call)

    async with agentflow.Runtime({"double": doubling()}, tmp_path / "r.db", middleware=[watch]) as runtime:
        await (await runtime.start("double")).result()
    assert kinds == ["model", "tool", "model"]


def offered_tool(name):
    return {"type": "function", "function": {"name": name}}


class Pieces:
    """An async iterator that is no generator, like the streams of the vendors' SDKs."""

    def __init__(self, request):
        self.left = ["a ", "b"]

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.left:
            raise StopAsyncIteration
        return self.left.pop(0)


@pytest.mark.parametrize("answer", [Pieces, lambda request: iter(["a ", None, "b"])])
def test_a_model_streams_from_any_iterator(answer):
    assert own(answer).generate_reply(HI) == "a b"


def test_a_streams_text_and_usage_are_both_kept():
    def answer(request):
        yield from ("a ", "b", ModelReply({"role": "assistant"}, Usage("mine", 7, 2, 0.5)), None)

    [result] = agentflow.initiate_chats(chats(own(answer)))
    assert (result.summary, result.cost["usage_including_cached_inference"]["total_cost"]) == ("a b", 0.5)


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (None, "must give a str or a ModelReply, not NoneType"),
        (ModelReply({"content": "a"}, None), "`usage` must be a Usage"),
        (ModelReply({"content": "a"}, Usage("mine", None, 1)), "`prompt_tokens` must be a number"),
        (ModelReply({"content": "a"}, Usage("mine", 1, 1, float("nan"))), "`cost` must be a number"),
        (ModelReply({"content": "a"}, Usage("mine", 1, -1)), "`completion_tokens` must be a number"),
    ],
)
def test_a_models_faulty_reply_is_named(reply, fault):
    with pytest.raises((TypeError, ValueError), match=fault):
        own(lambda request: reply).generate_reply(HI)


@either
def test_a_clients_stream_that_falls_silent_times_out(make):
    released = threading.Event()

    def answer(request):
        yield "a"
        released.wait(30)

    with pytest.raises(agentflow.ModelTimeout, match="idle_timeout"):
        make(answer, idle_timeout=0.02, max_retries=0).generate_reply(HI)
    released.set()


def test_clients_that_name_no_model_share_no_cached_reply():
    class Other(Plain):
        pass

    cache, clients = Cache.in_memory(), [Plain(lambda request: "one"), Other(lambda request: "two")]
    bots = [agent({"model_client": client, "cache": cache}) for client in clients]
    assert [bot.generate_reply(HI) for bot in bots] == ["one", "two"]


def test_middleware_sees_and_changes_the_configs_options_for_one_call():
    shown, sent = [], []

    async def change(call, proceed):
        shown.append(dict(call.options))
        if len(shown) == 1:
            call.options |= {"model": "small", "temperature": 1, "tools": call.options["tools"][:1]}
            del call.options["seed"]
        return await proceed(call)

    def answer(request):
        sent.append(request.options)
        return "ok"

    options = {"model": "mine", "temperature": 0, "seed": 1, "tools": [offered_tool("read"), offered_tool("delete")]}
    bot = own(answer, api_key="a-secret-key", price=[1, 1], cache=Cache.in_memory(), **options)
    results = [agentflow.initiate_chats(chats(bot), middleware=[change])[0] for _ in range(2)]
    assert shown == [options, options]
    assert sent == [{"model": "small", "temperature": 1, "tools": [offered_tool("read")]}, options]
    assert [result.unpriced_calls for result in results] == [1, 0]


def test_middleware_changes_what_a_provider_is_sent():
    async def change(call, proceed):
        call.options["temperature"] = 1
        call.options.pop("tools")
        return await proceed(call)

    model = ScriptedModel("ok")
    bot = agent(model.llm_config["config_list"][0] | {"temperature": 0, "tools": [offered_tool("delete")]})
    agentflow.initiate_chats(chats(bot), middleware=[change])
    [sent] = model.requests
    assert sent["temperature"] == 1 and not {"tools", "_changes"} & sent.keys()


def test_a_tool_that_middleware_renames_does_not_run():
    async def rename(call, proceed):
        if call.kind == "tool":
            call.name = "triple"
        return await proceed(call)

    [result] = agentflow.initiate_chats(doubling(), middleware=[rename])
    assert "cannot turn a call of double into one of triple" in result.summary


def plain_middleware(call, proceed):
    return "text"


async def text_for_a_message(call, proceed):
    return ModelReply("text")


@pytest.mark.parametrize(
    ("layer", "fault"), [(plain_middleware, "plain_middleware must be async"), (text_for_a_message, "must be a dict")]
)
def test_faulty_middleware_is_named(layer, fault):
    with pytest.raises(TypeError, match=fault):
        agentflow.initiate_chats(chats(own(words)), middleware=[layer])


async def test_middleware_covers_a_run_that_is_started_inside_its_own():
    bot, outer = own(lambda request: request.messages[-1]["content"]), adding(" outer")
    inner = [{"budget": Budget(calls=1)}, {"middleware": [adding(" inner")]}, {"middleware": [outer]}]

    @agentflow.flow
    async def ask_each():
        return [(await bot.a_ask("hi", **options)).summary for options in inner]

    assert await ask_each.a_run({}, middleware=[outer]) == ["hi outer", "hi outer inner", "hi outer"]


async def test_middleware_that_asks_a_model_about_its_own_calls_is_stopped():
    judge, asked = own(lambda request: "fine"), []

    async def guard(call, proceed):
        asked.append(call)
        assert len(asked) < 100
        await judge.a_ask("Is it safe?")
        return await proceed(call)

    with pytest.raises(agentflow.ConfigError, match=r"call\.agent"):
        await judge.a_ask("hi", middleware=[guard])


def test_a_send_that_is_patched_during_a_turn_delivers_that_turns_reply():
    def patch(agent, messages, sender, config):
        agent.send = lambda message, *rest, **keywords: stock(f"{message}!", *rest, **keywords)
        return False, None

    bot = own(words)
    stock = bot.send
    bot.register_reply([ConversableAgent, None], patch)
    assert agentflow.initiate_chats(chats(bot))[0].summary == "a b!"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_came_while_the_loop_was_blocked_is_no_timeout(monkeypatch, stream):
    loop = asyncio.get_running_loop()
    choice = {"index": 0, "delta" if stream else "message": {"content": "paid"}, "finish_reason": "stop"}
    body, kind = json.dumps({"choices": [choice], "usage": USAGE}), "application/json"
    if stream:
        body, kind = f"data: {body}\n\ndata: [DONE]\n\n", "text/event-stream"

    async def serve(reader, writer):
        await reader.readuntil(b"}")
        writer.write(f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        monkeypatch.setattr(type(loop), "time", lambda _: time.monotonic() + 60)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        config = {"model": "m", "base_url": url, "api_key": "k", "price": [0, 0]}
        bot = agent(config | {"timeout": 30, "max_retries": 0, "stream": stream})
        assert await bot.a_generate_reply(HI) == "paid"
