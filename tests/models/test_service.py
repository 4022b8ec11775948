import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, SecretStr

from agentflow import Budget, BudgetExceeded, ConfigError, a_initiate_chats
from agentflow.cache.in_memory_cache import InMemoryCache
from agentflow.testing import ScriptedModel
from tests.models.calling import ADD, HI, Watcher, ask, ask_twice, create, error, pair, reasoning_of, request_for
from tests.models.vendors import Said, Vendor
from tests.support.lab import entry as chat

pytestmark = pytest.mark.anyio
LOCAL = {"model": "m", "base_url": "http://127.0.0.1:1/v1"}


class Answer(BaseModel):
    value: int


async def test_the_entry_outranks_the_llm_config_which_outranks_the_call():
    with Vendor("openai") as vendor:
        entry = vendor.config(temperature=0.1, tags=["a"], timeout=5, stop=None, extra_body={"user": "u"})
        config = {"config_list": [entry], "temperature": 0.2, "top_p": 0.2, "tools": [ADD], "tool_choice": "auto"}
        before = copy.deepcopy(config)
        await create(config, temperature=0.3, top_p=0.3, seed=3, tools=None)
    expected = {"temperature": 0.1, "top_p": 0.2, "seed": 3, "user": "u"}
    assert vendor.seen[0].body == {"model": "gpt-4o", "messages": HI, "stream": False} | expected
    assert config == before


@pytest.mark.parametrize(("said", "wanted", "streams"), [(None, True, True), (False, True, False), (True, False, True)])
async def test_when_a_call_streams(said, wanted, streams, capsys):
    watcher = Watcher()
    with Vendor("openai") as vendor:
        await (ask(vendor.config(stream=said), on_event=watcher) if wanted else create(vendor.config(stream=said)))
    assert vendor.seen[0].body["stream"] == bool(watcher.tokens or capsys.readouterr().out) == streams


async def test_context_fills_functions_always_and_format_strings_if_allowed():
    messages = [{"role": "user", "content": "a {x}"}, {"role": "user", "content": lambda context: f"b {context['x']}"}]
    with Vendor("openai") as vendor:
        for allowed in (False, True):
            await create(vendor.config(allow_format_str_template=allowed), messages, context={"x": 1})
    assert [[m["content"] for m in seen.body["messages"]] for seen in vendor.seen] == [["a {x}", "b 1"], ["a 1", "b 1"]]


def cache_hits():
    """A function that makes a call, and says whether an earlier one had the same identity."""
    cache, [scripted] = InMemoryCache(), ScriptedModel(default='{"value": 1}').llm_config["config_list"]

    async def is_hit(options=None, **config):
        messages = [{"role": "user", "content": "{x}"}]
        return (await ask(scripted | LOCAL | config, messages, cache=cache, **options or {})).usage.cached

    return is_hit


async def test_identity_holds_what_decides_the_reply_and_nothing_else():
    is_hit = cache_hits()
    private = {"api_key": "k", "base_url": "http://127.0.0.1:2", "timeout": 1, "stream": True, "price": [1, 1]}
    assert not await is_hit()
    assert await is_hit(**private, extra_headers={"a": "b"}, hf_token="t", max_in_flight=1, cache_seed=1)
    for x in (1, 2):
        assert not await is_hit({"context": {"x": x}}, allow_format_str_template=True)
    for change in ({"model": "n"}, {"temperature": 0}, {"response_format": Answer}, {"tools": [ADD]}):
        assert not await is_hit(**change)
    assert not await is_hit({"functions": [ADD["function"]]})


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model": None}, "`model`"),
        ({"base_url": None}, "OPENAI_API_KEY"),
        ({"base_url": None, "api_type": "anthropic"}, "ANTHROPIC_API_KEY"),
        ({"base_url": "https://api.groq.com/openai/v1"}, "GROQ_API_KEY"),
        ({"base_url": None, "api_type": "azure"}, "AZURE_OPENAI_ENDPOINT"),
        ({"api_type": "watsonx"}, "'watsonx' is not supported"),
        ({"base_url": "localhost:80/v1"}, "`base_url`"),
        ({"base_url": "http://user:secret@host:port"}, "`base_url`"),
        ({"api_key": "secret\nmore"}, "line break"),
        ({"api_key": 5}, "`api_key` must be a str"),
        ({"openai_api_key": "secret"}, "looks like a credential"),
        ({"timeout": -1}, "`timeout`"),
        ({"max_retries": 1.5}, "`max_retries`"),
        ({"max_tokens": "9"}, "`max_tokens`"),
        ({"requests_per_minute": float("nan")}, "`requests_per_minute`"),
        ({"price": [1]}, "`price`"),
        ({"tools": ADD}, "`tools`"),
        ({"response_format": "json"}, "`response_format`"),
        ({"quirks": {"nmaes": "text"}}, "'nmaes' is not a quirk"),
        ({"quirks": {"names": "none"}}, "one of"),
        ({"model_client_cls": "Mine"}, "register_model_client"),
        ({"config_list": ["gpt-4o"]}, "list of dicts"),
    ],
)
async def test_a_bad_config_is_named(config, words):
    with pytest.raises(ConfigError, match=words) as caught:
        await ask(LOCAL | config, budget=Budget(calls=0))
    assert "secret" not in str(caught.value)


async def test_a_parameter_that_is_not_json_is_named_before_any_attempt():
    with pytest.raises(ConfigError, match="`metadata`"):
        await ask(LOCAL | {"price": [0, 0], "metadata": object()}, budget=Budget(calls=0))


CHAT = "/chat/completions"


@pytest.mark.parametrize(
    ("config", "environment", "url", "header"),
    [
        ({}, {"OPENAI_API_KEY": "k\n"}, f"https://api.openai.com/v1{CHAT}", ("authorization", "Bearer k")),
        ({}, {"OPENAI_BASE_URL": "http://h.invalid/x/"}, f"http://h.invalid/x{CHAT}", ("authorization", None)),
        ({"organization": "o"}, {}, f"https://api.openai.com/v1{CHAT}", ("openai-organization", "o")),
        ({"api_key": SecretStr("k")}, {}, f"https://api.openai.com/v1{CHAT}", ("authorization", "Bearer k")),
        (
            {"base_url": "http://u:p@h.invalid/v1?a=1", "default_query": {"b": 2}},
            {},
            f"http://h.invalid/v1{CHAT}?a=1&b=2",
            ("authorization", "Basic dTpw"),
        ),
        (
            {"api_type": "azure", "azure_deployment": "d"},
            {"AZURE_OPENAI_ENDPOINT": "https://h.invalid/", "OPENAI_API_VERSION": "1", "AZURE_OPENAI_API_KEY": "k"},
            f"https://h.invalid/openai/deployments/d{CHAT}?api-version=1",
            ("api-key", "k"),
        ),
        (
            {"api_type": "azure", "base_url": "https://h.invalid", "azure_ad_token_provider": lambda: "t"},
            {},
            f"https://h.invalid/openai/v1{CHAT}",
            ("authorization", "Bearer t"),
        ),
        (
            {"api_type": "azure", "base_url": "https://h.invalid", "api_version": "1", "model": "o3-pro"},
            {"OPENAI_API_KEY": "k"},
            "https://h.invalid/openai/v1/responses",
            ("api-key", None),
        ),
        (
            {"api_type": "anthropic", "base_url": "https://h.invalid/v1"},
            {"ANTHROPIC_AUTH_TOKEN": "t", "ANTHROPIC_BASE_URL": "https://h.invalid"},
            "https://h.invalid/v1/messages",
            ("authorization", "Bearer t"),
        ),
        (
            {"api_type": "google"},
            {"GOOGLE_GEMINI_API_KEY": "k"},
            "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent",
            ("x-goog-api-key", "k"),
        ),
        ({"api_type": "ollama"}, {"OLLAMA_HOST": "h.invalid"}, f"http://h.invalid:11434/v1{CHAT}", ("api-key", None)),
        (
            {"api_type": "groq"},
            {"OPENAI_API_KEY": "k"},
            f"https://api.groq.com/openai/v1{CHAT}",
            ("authorization", None),
        ),
    ],
)
async def test_addresses_and_keys(config, environment, url, header, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    request = await request_for({"model": "m"} | config)
    assert (str(request.url), request.headers.get(header[0])) == (url, header[1])


async def test_a_cache_hit_makes_no_attempt_even_after_failover():
    cache = InMemoryCache()
    with Vendor("openai", error(404)) as down, Vendor("anthropic") as up:
        configs = [down.config(), up.config()]
        paid = await ask(configs, cache=cache)
        again = await ask(configs, cache=cache, budget=Budget(calls=0))
        await ask(configs, cache=cache, scope="another tenant")
    assert (paid.usage.cached, again.usage.cached, again.native) == (False, True, paid.native)
    assert (len(down.seen), len(up.seen)) == (2, 1)


async def test_azures_deployments_differ_though_their_model_is_the_same():
    is_hit, named = cache_hits(), [{}, {"azure_deployment": "m"}, {"azure_deployment": "tuned"}]
    named.append({"base_url": "http://127.0.0.1:1/openai/deployments/tuned"})
    assert [await is_hit(api_type="azure", **more) for more in named] == [False, True, False, True]


async def test_a_reply_that_a_budget_cut_off_is_not_cached():
    with Vendor("openai", Said("ha", finish="length"), "whole", model="m") as vendor:
        made = [await ask(vendor.config(cache_seed=1), budget=Budget(tokens=9000)) for _ in range(2)]
    assert [(reply.message["content"], reply.usage.cached) for reply in made] == [("whole", False), ("whole", True)]


async def test_filter_func_moves_on_to_the_next_entry():
    def is_good(context, response):
        return response.choices[0].message.content == context["wanted"]

    with Vendor("openai", "bad", "good", "bad", error(404), "worse") as vendor:
        configs = [vendor.config(model=name) for name in "abc"]
        made = [await ask(configs, filter_func=is_good, context={"wanted": "good"}) for _ in range(2)]
    assert [(reply.message["content"], reply.config_index) for reply in made] == [("good", 1), ("worse", 2)]


async def test_round_robin_wraps_around():
    with Vendor("openai", "a", error(404), "a") as vendor:
        await ask_twice({"config_list": [vendor.config(model=name) for name in "ab"], "routing_method": "round_robin"})
    assert [seen.body["model"] for seen in vendor.seen] == ["a", "b", "a"]


async def test_a_cap_in_dollars_names_the_models_without_a_ceiling():
    entries = [LOCAL, LOCAL | {"model": "gpt-4o"}, LOCAL | {"model": "paid", "price": 0}]
    with pytest.raises(ConfigError, match="'m'"):
        await ask(entries[::-1], budget=Budget(usd=0))
    with pytest.raises(BudgetExceeded):
        await ask(entries[1:], budget=Budget(usd=0))


class Mine:
    def __init__(self, config, seen):
        self.seen = seen
        seen.append(config)

    def create(self, params):
        self.seen.append(copy.deepcopy(params))
        params["messages"][0]["content"] = "edited"
        call = SimpleNamespace(id="1", type="function", function=SimpleNamespace(name="add", arguments="{}"))
        return SimpleNamespace(said=[SimpleNamespace(content=None, function_call=None, tool_calls=[call]), "other"])

    def message_retrieval(self, response):
        return response.said

    def cost(self, response):
        return 0.5

    @staticmethod
    def get_usage(response):
        return {"prompt_tokens": 1, "completion_tokens": 2, "cost": response.cost, "model": "mine-1"}


class MineAsync(Mine):
    async def create(self, params):
        return super().create(params)


@pytest.mark.parametrize(("cls", "price", "cost"), [(Mine, None, 0.5), (MineAsync, [1000, 1000], 3)])
async def test_a_custom_client(cls, price, cost):
    async def keep(call, proceed):
        call.messages = messages
        made.append(await proceed(call))
        return made[-1]

    entry = {"model": "mine", "model_client_cls": cls.__name__, "device": "cpu"}
    user, bot = pair([entry | {"api_key": "k", "price": price}])
    seen, made, messages = [], [], [HI[0] | await reasoning_of("anthropic")]
    with pytest.raises(RuntimeError, match="not registered"):
        await bot.client.a_create(messages=messages)
    with pytest.raises(ValueError, match="Answer"):
        bot.register_model_client(Answer)
    bot.register_model_client(cls, seen=seen)
    await a_initiate_chats([chat(user, bot)], middleware=[keep], budget=Budget(tokens=10**6, calls=1))
    [reply] = made
    assert (seen[0]["api_key"], seen[1]) == ("k", entry | {"messages": HI, "max_tokens": 4096})
    assert reply.message["tool_calls"][0]["function"] == {"name": "add", "arguments": "{}"}
    assert (reply.usage.model, reply.usage.cost, reply.raw.cost) == ("mine-1", cost, cost)
    assert (reply.alternatives[0]["content"], messages[0]["content"]) == ("other", "hi")


PROGRAM = f"""
import sys, agentflow
bot = agentflow.ConversableAgent("bot", llm_config={LOCAL}, human_input_mode="NEVER")
bot.register_reply([agentflow.Agent], lambda *_, **__: (True, "The config is checked, and no model is called."))
agentflow.initiate_chats([dict(sender=agentflow.ConversableAgent("user"), recipient=bot, message="hi", max_turns=1)])
sys.exit(" ".join({{"httpx", "genai_prices", "httptools"}} & set(sys.modules)) or None)
"""


def test_building_and_checking_import_nothing_heavy():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
