import json

import pytest

from agentflow import ConfigError
from tests.models.calling import HI, create, request_for

pytestmark = pytest.mark.anyio

LOCAL = {"model": "m", "base_url": "http://127.0.0.1:1/v1"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        *(({name: "http://h.test"}, "'base_url'") for name in ("baseURL", "base-url", "base_ulr", "endpoint")),
        ({"base_url": None, "api_base": "http://h.test"}, "'base_url'"),
        ({"base_url": None, "my_gateway": "http://user:secret@h.test"}, "'base_url'"),
        ({"max_token": 5}, "'max_tokens'"),
        ({"temprature": 0}, "'temperature'"),
        ({"response_model": int}, "'response_format'"),
        ({"routing_method": "random"}, "round_robin"),
        ({"default_headers": "secret"}, "`default_headers` must be a dict, not str"),
        ({"timeout": True}, "`timeout` must be a number above 0, not True"),
    ],
)
async def test_a_near_miss_or_a_bad_value_is_named_without_any_secret(config, words):
    with pytest.raises(ConfigError, match=words) as caught:
        await create(LOCAL | config)
    assert "secret" not in str(caught.value)
    assert caught.value.__context__ is None


async def test_a_servers_own_parameter_is_sent_and_a_key_said_twice_is_not():
    own = {"models": ["a"], "min_p": 0.1, "top_a": 1, "min_tokens": 2, "mirostat_tau": 5}
    request = await request_for(LOCAL | own | {"baseURL": LOCAL["base_url"], "endpoint": None, "tag": "x"})
    assert json.loads(request.content) == {"model": "m", "messages": HI, "stream": False} | own


LONG_KEYS = """
    api_type api_key api_version base_url client_host organization project azure_endpoint azure_deployment
    azure_ad_token azure_ad_token_provider http_client default_headers default_query timeout request_timeout
    idle_timeout max_retries max_response_bytes max_in_flight requests_per_minute tokens_per_minute api_rate_limit
    cache_seed filter_func context allow_format_str_template quirks context_window check_every_ms routing_method
    native_tool_calls config_list model_client model_client_cls stream stream_options extra_headers extra_query
    functions hide_tools messages
"""


async def test_every_long_key_is_recognised_without_any_one_of_its_letters():
    for key in LONG_KEYS.split():
        for slip in {key[:at] + key[at + 1 :] for at in range(len(key))}:
            with pytest.raises(ConfigError, match=r"Did you mean|Use `api_key`"):
                await create(LOCAL | {slip: "x"})
