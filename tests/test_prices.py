import asyncio
import math
import subprocess
import sys
import threading
import warnings

import httpx
import pytest
from genai_prices.data_snapshot import DataSnapshot

from agentflow import ConfigError
from tests.models.calling import ask, create, new_model, reserved
from tests.store.runs import Meter

pytestmark = pytest.mark.anyio


def config_for(model, api_type="openai", prompt=100, completion=10, **more):
    """A mock stands in for the vendor, so nothing is sent to its address."""
    usage = {"prompt_tokens": prompt, "completion_tokens": completion}
    body = {"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}], "usage": usage}
    vendor = httpx.MockTransport(lambda _: httpx.Response(200, json=body))
    return {"model": model, "api_type": api_type, "api_key": "k", "http_client": vendor} | more


async def test_a_configured_price_is_per_thousand_tokens_and_beats_the_list():
    config = config_for("gpt-4o", price=[1, 2.0], max_tokens=10)
    assert (await create(config)).cost == pytest.approx(0.12)
    assert await reserved(config, unit="usd") == pytest.approx((await reserved(config) + 10) / 1000)


@pytest.mark.parametrize("price", [[], [1], [1, 2, 3], "12", ["1", "2"], [-1, 1], [math.nan, 1], [1, math.inf], {}])
async def test_a_bad_price_names_the_model(price):
    with pytest.raises(ConfigError, match="`price` of 'mine'"):
        await create({"model": "mine", "model_client": Meter(), "price": price})


@pytest.mark.parametrize(
    ("model", "api_type", "url"),
    [
        ("gpt-4o-2024-08-06", "openai", None),
        ("GPT-4o", "openai", "http://127.0.0.1:1"),
        ("openai/gpt-4o", "openai", "http://127.0.0.1:1"),
        ("gpt-4o", "azure", "http://127.0.0.1:1"),
    ],
)
async def test_a_listed_model_is_found_by_its_usual_names(model, api_type, url):
    config = config_for(model, api_type, 1_000_000, 1_000_000, base_url=url)
    assert (await create(config)).cost == pytest.approx(12.5)
    with pytest.raises(ConfigError, match="window of 128,000"):
        await create(config, trim=True, max_tokens=10**6)


@pytest.mark.filterwarnings("ignore:No price is known")
@pytest.mark.parametrize(
    ("model", "api_type", "url"),
    [("my-own", "openai", "http://127.0.0.1:1"), ("my-own", "openai", None), ("mistral-large", "ollama", None)],
)
async def test_an_unknown_or_self_hosted_model_has_no_price(model, api_type, url):
    assert (await ask(config_for(model, api_type, base_url=url))).usage.unpriced


@pytest.mark.filterwarnings("ignore:No price is known")
async def test_a_model_is_looked_up_once_and_off_the_loop(monkeypatch):
    def noted(*arguments, find=DataSnapshot.find_provider_model, **options):
        threads.append(threading.current_thread())
        return find(*arguments, **options)

    threads, model = [], new_model("unknown")
    monkeypatch.setattr(DataSnapshot, "find_provider_model", noted)
    await create(config_for(new_model("unknown")))
    for_one_model = len(threads)
    for _ in range(2):
        await asyncio.gather(*(create(config_for(model)) for _ in range(20)))
    assert len(threads) == 2 * for_one_model > 0 and threading.current_thread() not in threads


def test_a_configured_price_never_loads_the_list():
    program = (
        "import sys, agentflow, agentflow.testing;"
        "config = agentflow.testing.ScriptedModel('ok', model='gpt-4o', price=[1, 2]).llm_config;"
        "agentflow.OpenAIWrapper(**config).create(prompt='hi'); print('genai_prices' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


async def test_each_unpriced_model_warns_once():
    one, two = new_model("one"), new_model("two")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for model in (one, two, one):
            await create(config_for(model))
    assert [str(warning.message).split("'")[1] for warning in seen] == [one, two]
