from pathlib import Path

import pytest

import agentflow
from agentflow.cache import Cache
from tests.support.lab import CALL_COST, entry, paid

pytestmark = pytest.mark.anyio


def ask(lab, message="hi", cache=None, scope=None, **config):
    bot = lab.bot("bot", llm_config={"config_list": [lab.config("bot")]} | config)
    return agentflow.initiate_chats([entry(lab.plain("user"), bot, message, cache=cache)], scope=scope)[0]


def test_nothing_is_cached_unless_asked_for(lab):
    assert [paid(ask(lab)) for _ in range(2)] == [CALL_COST] * 2
    assert not list(Path().iterdir())


def test_cache_seed_keeps_replies_on_disk_without_the_key(lab):
    first, again, other = (ask(lab, cache_seed=seed) for seed in (1, 1, 2))
    assert ([paid(chat) for chat in (first, again, other)], lab.calls) == ([CALL_COST, 0, CALL_COST], 2)
    assert again.chat_history == first.chat_history
    assert again.cost["usage_including_cached_inference"] == first.cost["usage_including_cached_inference"]
    assert [b"lab-secret-key" in file.read_bytes() for file in Path(".cache").rglob("*.json")] == [False, False]


def test_a_chats_cache_takes_the_place_of_the_seed(lab):
    cache = Cache.in_memory()
    assert [paid(ask(lab, cache=cache, cache_seed=1)) for _ in range(2)] == [CALL_COST, 0]
    assert not Path(".cache").exists()


@pytest.mark.parametrize("change", [{"message": "other"}, {"temperature": 1}, {"scope": "acme"}])
def test_another_request_or_tenant_pays(lab, change):
    cache = Cache.in_memory()
    assert [paid(ask(lab, cache=cache, **keys)) for keys in ({}, change, change)] == [CALL_COST, CALL_COST, 0]


async def test_parallel_chats_that_ask_the_same_pay_once(lab):
    user, bot, cache = lab.plain("user"), lab.bot("bot"), Cache.disk()
    chats = await agentflow.a_initiate_chats([entry(user, bot, chat_id=n, cache=cache) for n in range(30)])
    assert {chat.summary for chat in chats.values()} == {"bot(hi)"}
    assert (sum(map(paid, chats.values())), lab.calls) == (CALL_COST, 1)


def test_a_listed_model_needs_no_price_and_an_unknown_one_warns_once(lab):

    def unpriced(model):
        return ask(lab, config_list=[{key: value for key, value in lab.config(model).items() if key != "price"}])

    assert paid(unpriced("gpt-4o")) == 0.00035
    with pytest.warns(UserWarning, match="No price is known for the model 'mine-alone'"):
        unpriced("mine-alone")
    row = unpriced("mine-alone").cost["usage_including_cached_inference"]["mine-alone"]
    assert (row["cost"], row["total_tokens"]) == (0, 110)
