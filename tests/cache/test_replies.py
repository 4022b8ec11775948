import asyncio
import itertools
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import anyio
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import BaseModel

from agentflow import ConfigError, ModelReply, Store, Usage, a_initiate_chats
from agentflow.cache import Cache
from tests.models.calling import ask, replies
from tests.store.runs import Gate
from tests.support.lab import entry
from tests.support.limits import limit
from tests.support.python import run_python

pytestmark = pytest.mark.anyio

FIXTURES = Path(__file__).parents[1] / "fixtures"


def reply():
    call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    message = {"role": "assistant", "content": "voilà", "tool_calls": [call]}
    return ModelReply(message, Usage("m", 100, 10, 0.12, 30, 20, 5), "custom", "tool_calls", "id_1", {"blocks": ["x"]})


def hit():
    return replace(reply(), usage=replace(reply().usage, cached=True))


class Model:
    calls = 0

    async def complete(self, request):
        self.calls += 1
        await asyncio.sleep(0.01)
        return reply()


class Answering:
    def __init__(self, answer):
        self.complete = answer


def cached(cache, model, **options):
    return ask({"model": "m", "model_client": model} | options.pop("config", {}), cache=cache, **options)


class Own:
    def __init__(self):
        self.entries, self.threads = {}, set()

    def get(self, key, default=None):
        self.threads.add(threading.current_thread())
        return self.entries.get(key, default)

    def set(self, key, value):
        self.threads.add(threading.current_thread())
        self.entries[key] = value


class OwnAsync(Own):
    async def get(self, key, default=None):
        return super().get(key, default)

    async def set(self, key, value):
        super().set(key, value)


@pytest.fixture
def model():
    return Model()


@pytest.fixture(params=["disk", "in_memory", "redis", "own", "own async"])
def cache(request):
    if request.param == "redis":
        with Cache.redis(redis_url=request.getfixturevalue("redis_url")) as cache:
            yield cache
    else:
        yield {"disk": Cache.disk, "in_memory": Cache.in_memory, "own": Own, "own async": OwnAsync}[request.param]()


async def test_parallel_and_later_requests_pay_once_and_each_gets_its_own_copy(cache, model):
    made = await asyncio.gather(*(cached(cache, model) for _ in range(20)))
    assert made == [reply()] + [hit()] * 19
    assert len({id(each.message) for each in made}) == 20
    made[0].message["content"] = "edited"
    assert await cached(cache, model) == hit()
    assert model.calls == 1


async def test_scopes_share_nothing(cache, model):
    scopes = [None, "None", "acme", "Acme"]
    for expected in (reply(), hit()):
        assert await asyncio.gather(*(cached(cache, model, scope=s) for s in scopes)) == [expected] * 4


async def test_cache_seed_is_the_disk_cache_with_that_seed(model):
    await asyncio.gather(cached(None, model, config={"cache_seed": 41}), cached(Cache.disk(41), model))
    assert model.calls == 1


async def test_a_users_cache_gets_only_text_and_only_off_the_loop(model):
    await cached(own := Own(), model)
    [(key, value)] = own.entries.items()
    assert (type(key), type(value)) == (str, str)
    assert threading.current_thread() not in own.threads


async def test_the_first_disk_format_is_still_read(lab):
    """The first release wrote the fixture, so this pins the key of a request as well as the entry."""
    shutil.copytree(FIXTURES / "cache-v1", "cache/cache-v1")
    chat = entry(lab.plain("user"), lab.bot("bot"), "héllo", cache=Cache.disk("cache-v1", "cache"))
    [result] = (await a_initiate_chats([chat], scope="acme")).values()
    assert (result.summary, lab.calls) == ("voilà", 0)
    assert result.cost["usage_including_cached_inference"]["total_cost"] == pytest.approx(0.12)


async def test_a_failed_call_is_not_kept(cache, model):
    async def fail(request):
        raise RuntimeError("down")

    with pytest.raises(RuntimeError, match="down"):
        await cached(cache, Answering(fail))
    assert await cached(cache, model) == reply()


async def test_a_reply_that_is_not_to_be_kept_reaches_nobody_else(cache):
    async def answer(request):
        said = answers.pop(0) if len(request.messages) == 1 else "3"
        return await asyncio.sleep(0.01, said)

    answers = ["no number", "2"]
    config = {"model": "m", "model_client": Answering(answer)}
    parallel = await asyncio.gather(*(replies(config, cache=cache, output_type=int) for _ in range(2)))
    assert [made[0].message["content"] for made in parallel] == ["no number", "2"]
    later = await ask(config, cache=cache, output_type=int)
    assert (later.message["content"], later.usage.cached) == ("2", True)


async def test_a_paid_reply_is_kept_though_its_chat_is_cancelled(model):
    async def answer_and_cancel(request):
        scope.cancel()
        return reply()

    with anyio.CancelScope() as scope:
        await cached(Cache.disk(), Answering(answer_and_cancel))
    assert await cached(Cache.disk(), model) == hit()


async def test_a_folder_that_cannot_be_made_costs_no_reply(model):
    Path("file").touch()
    with pytest.warns(RuntimeWarning, match="could not be cached.*file"):
        assert await cached(Cache.disk(1, "file"), model) == reply()


async def test_erasing_a_scope_reaches_redis_once_it_has_the_password(redis_url, lab):
    async def ask(scope):
        config = {"config_list": [lab.config("bot")], "cache": Cache.redis(redis_url=redis_url)}
        await lab.plain("bot", llm_config=config).a_ask("hi", store="runs.db", scope=scope)

    await ask("gone")
    await ask("stays")
    assert "redis cache" in run_python("-m", "agentflow", "erase", "--store", "runs.db", "--scope", "gone").stderr
    assert b"hunter2" not in Path("runs.db").read_bytes()
    with Cache.redis(redis_url=redis_url) as cache:
        await Store("runs.db").delete_scope("gone")
        assert cache.cache._redis.dbsize() == 1


async def test_a_redis_server_that_dies_costs_no_reply(redis_server, model):
    server, url = redis_server
    with Cache.redis(redis_url=url) as cache:
        await cached(cache, model)
        server.kill()
        server.wait()
        with pytest.warns(RuntimeWarning) as seen:
            assert await cached(cache, model) == reply()
    assert ["could not be read" in str(each.message) for each in seen] == [True, False]
    assert not any("hunter2" in str(each.message) for each in seen)


async def test_a_request_with_no_stable_form_is_not_cached(model):
    with pytest.warns(RuntimeWarning, match="cannot be cached"):
        assert (
            await cached(own := Own(), model, messages=[{"role": "user", "content": "hi", "odd": object()}]) == reply()
        )
    assert not own.entries


async def test_something_that_is_no_cache_is_refused_before_paying(model):
    with pytest.raises(ConfigError, match="got bool"):
        await cached(None, model, config={"cache": True})
    assert model.calls == 0


async def test_a_key_ignores_order_and_follows_a_schema(model):
    def schema(kind):
        return type("Answer", (BaseModel,), {"__annotations__": {"value": kind}})

    own = Own()
    await cached(own, model, config={"seed": 1, "response_format": schema(int)})
    await cached(own, model, config={"response_format": schema(int), "seed": 1})
    assert model.calls == 1
    await cached(own, model, config={"seed": 1, "response_format": schema(str)})
    assert model.calls == 2


@given(st.text(st.characters()))
@example("\ud83d" + "\ude42")
async def test_any_text_survives_an_entry(text):
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # to JSON, two halves are the whole
    own, model = OwnAsync(), Answering(lambda _: ModelReply({"content": text}))
    await cached(own, model)
    again = await cached(own, model)
    assert (again.message["content"], again.usage.cached) == (text, True)


@given(st.none() | st.binary() | st.text() | st.lists(st.integers()).map(json.dumps))
async def test_a_foreign_entry_is_a_miss(text):
    assert not await is_hit(text)


async def test_a_cut_or_later_entry_is_a_miss(model):
    await cached(own := Own(), model)
    [text] = own.entries.values()
    assert await is_hit(text)
    assert not await is_hit(text.replace('"format": 1', '"format": 2'))
    assert not any([await is_hit(text[:length]) for length in range(len(text) - 1, 0, -7)])


async def is_hit(text):
    class Holding(OwnAsync):
        async def get(self, key, default=None):
            return text

    async def answer(request):
        return "fresh"

    return (await cached(Holding(), Answering(answer))).usage.cached


async def test_a_cancelled_request_hands_over_to_one_that_waited_for_it(model):
    own, gate = OwnAsync(), Gate()
    leader = asyncio.create_task(cached(own, Answering(gate)))
    await gate.reached.wait()
    follower = asyncio.create_task(cached(own, model))
    await asyncio.sleep(0.01)
    assert not model.calls
    leader.cancel()
    assert await follower == reply()


async def test_each_request_gets_its_own_error_and_they_do_not_fail_one_by_one():
    async def fail(request):
        number = next(numbers)
        await (asyncio.sleep(0.01) if number < watched else the_rest.wait())
        raise ValueError(number)

    watched, numbers, own = limit("FAILURES_TO_WATCH"), itertools.count(), OwnAsync()
    the_rest = asyncio.Barrier(10 - watched)
    errors = await asyncio.gather(*(cached(own, Answering(fail)) for _ in range(10)), return_exceptions=True)
    assert sorted(error.args[0] for error in errors) == list(range(10))


async def test_a_shared_reply_is_kept_nowhere_but_in_the_cache(model):
    own = OwnAsync()
    await asyncio.gather(cached(own, model), cached(own, model))
    own.entries.clear()
    assert (await cached(own, model), model.calls) == (reply(), 2)
