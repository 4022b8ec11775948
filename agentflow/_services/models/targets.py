"""One entry of a `config_list`, checked and sorted into what we act on and what the provider is sent."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..._values.errors import ConfigError
from .endpoints import Endpoint, endpoint_of
from .quirks import Quirks, overridden, quirks_of

TIMEOUT = 600.0
CONNECT_TIMEOUT = 10.0
IDLE_TIMEOUT = 300.0
MAX_RETRIES = 2
MAX_RESPONSE_BYTES = 64 * 2**20

LIMIT_NAMES = ("max_completion_tokens", "max_tokens", "max_output_tokens", "num_predict")

CLIENT_KEYS = frozenset(
    {
        *("api_type", "api_key", "api_version", "api_base", "base_url", "client_host", "organization", "project"),
        *("azure_endpoint", "azure_deployment", "azure_ad_token", "azure_ad_token_provider", "http_client"),
        *("default_headers", "default_query", "timeout", "request_timeout", "idle_timeout", "max_retries"),
        *("max_response_bytes", "max_in_flight", "requests_per_minute", "tokens_per_minute", "api_rate_limit"),
        *("price", "tags", "cache", "cache_seed", "filter_func", "context", "allow_format_str_template", "agent"),
        *("quirks", "trim", "context_window", "check_every_ms", "routing_method", "native_tool_calls", "config_list"),
    }
)
"""These never reach a request's body, nor a custom client's `create`."""

NOT_PARAMETERS = CLIENT_KEYS | {
    *("model", "model_client_cls", "stream", "stream_options", "extra_headers", "extra_query"),
    *("tools", "functions", "hide_tools", "messages"),
}


_CREDENTIAL = re.compile(
    r"(?i)(api.?key|access_key|secret_key|secret|password|credentials|(auth|access|session)_token)$"
)
_NAMES_A_KEY = re.compile(r"(?i)(authorization|key|token|secret)$")


@dataclass(frozen=True, slots=True)
class Limits:
    in_flight: int | None
    requests_per_minute: float | None
    tokens_per_minute: float | None


@dataclass(slots=True)
class Target:
    model: str
    config: Mapping[str, Any] = field(repr=False)
    endpoint: Endpoint
    quirks: Quirks
    parameters: dict[str, Any] = field(repr=False)
    timeout: float
    connect_timeout: float
    idle_timeout: float
    max_retries: int
    max_response_bytes: int
    limits: Limits | None
    account: int
    """Equal for targets with the same address and key."""


def target_of(config: Mapping[str, Any]) -> Target:
    model = config.get("model")
    if not model or not isinstance(model, str):
        raise ConfigError('An llm_config needs a `model` in each entry, as in {"config_list": [{"model": "NAME"}]}.')
    check_values(config)
    endpoint = endpoint_of(config)
    quirks = quirks_of(endpoint.api_type, model)
    if quirks.api in ("responses", "messages") and quirks.schema == "native" and not endpoint.is_vendors_own:
        quirks = replace(quirks, schema="described")  # llama.cpp takes a schema on these APIs, and ignores it
    if config.get("quirks") is not None:
        quirks = overridden(quirks, config["quirks"])
    timeout, connect_timeout = _timeouts(config)
    max_retries = _number(config, "max_retries", whole=True, may_be_zero=True)
    return Target(
        model,
        config,
        endpoint,
        quirks,
        parameters_of(config),
        timeout or TIMEOUT,
        connect_timeout or CONNECT_TIMEOUT,
        _number(config, "idle_timeout") or timeout or IDLE_TIMEOUT,
        MAX_RETRIES if max_retries is None else max_retries,
        _number(config, "max_response_bytes", whole=True) or MAX_RESPONSE_BYTES,
        _limits(config),
        _account(endpoint),
    )


def _account(endpoint: Endpoint) -> int:
    keys = (pair for pair in (*endpoint.headers, *endpoint.query) if _NAMES_A_KEY.search(pair[0]))
    return hash((endpoint.base, frozenset(keys)))


def parameters_of(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in NOT_PARAMETERS and value is not None}


def own_limit(parameters: Mapping[str, Any]) -> int | None:
    """The config's limit on output tokens. Local servers take -1 for none."""
    for source in filter(None, (parameters.get("extra_body"), parameters)):
        for name in LIMIT_NAMES:
            if isinstance(limit := source.get(name), int) and limit > 0:
                return limit
    return None


def check_values(config: Mapping[str, Any]) -> None:
    for name in filter(_CREDENTIAL.search, parameters_of(config)):
        raise ConfigError(f"`{name}` is not read, and is not sent since it looks like a credential. Use `api_key`.")
    for name in ("n", "context_window"):
        _number(config, name, whole=True)
    for name in ("temperature", "top_p"):
        _number(config, name, may_be_zero=True)
    for name in LIMIT_NAMES:
        if config.get(name) not in (None, -1):
            _number(config, name, whole=True)
    for name, kinds, what in _KINDS:
        if (value := config.get(name)) is not None and not isinstance(value, kinds):
            raise ConfigError(f"`{name}` must be {what}, not {type(value).__name__}.")
    if (price := config.get("price")) is not None and not is_price(price):
        raise ConfigError(f"`price` must be [input, output] in dollars per 1,000 tokens, not {price!r}.")
    wanted = config.get("response_format")
    if not (wanted is None or isinstance(wanted, Mapping) or hasattr(wanted, "model_json_schema")):
        raise ConfigError(f"`response_format` must be a dict or a pydantic model class, not {wanted!r}.")


_KINDS: list[tuple[str, Any, str]] = [
    ("tools", (list, tuple), "a list"),
    ("functions", (list, tuple), "a list"),
    ("extra_body", Mapping, "a dict"),
    ("stream", bool, "True or False"),
    ("trim", bool, "True or False"),
]


def is_price(price: Any) -> bool:
    parts = price if isinstance(price, list | tuple) else [price]
    is_shaped = len(parts) == 2 or parts is not price
    return is_shaped and all(isinstance(part, int | float) and 0 <= part < math.inf for part in parts)


def price_in(config: Mapping[str, Any]) -> Any:
    """One number stands for both prices, as in AutoGen."""
    price = config.get("price")
    return (price, price) if isinstance(price, int | float) else price


def _timeouts(config: Mapping[str, Any]) -> tuple[float | None, float | None]:
    given = config.get("timeout")
    if given is not None and hasattr(given, "connect"):  # an httpx.Timeout
        return given.read, given.connect
    return _number(config, "timeout") or _number(config, "request_timeout"), None


def _limits(config: Mapping[str, Any]) -> Limits | None:
    per_second = _number(config, "api_rate_limit")
    in_flight, tokens = _number(config, "max_in_flight", whole=True), _number(config, "tokens_per_minute")
    requests = _number(config, "requests_per_minute") or (per_second and per_second * 60)
    return Limits(in_flight, requests, tokens) if in_flight or requests or tokens else None


def _number(config: Mapping[str, Any], name: str, *, whole: bool = False, may_be_zero: bool = False) -> Any:
    value = config.get(name)
    if value is None:
        return None
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and (value > 0 or (may_be_zero and value == 0))):
        kind, bound = "a whole number" if whole else "a number", "0 or more" if may_be_zero else "above 0"
        raise ConfigError(f"`{name}` must be {kind}, {bound}, not {value!r}.")
    return value
