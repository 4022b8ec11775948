"""One entry of a `config_list`: its keys, checked and sorted into what we act on and what the provider is sent."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, InstanceOf, ValidationError
from pydantic.alias_generators import to_camel

from .._values.errors import ConfigError
from .._values.secrets import names_a_credential, scrub
from .._values.spelling import Keys
from .clouds import AWS_KEYS, GOOGLE_KEYS, cloud_of
from .endpoints import Endpoint, endpoint_of
from .prices import Price
from .quirks import CONVERSE, KNOWN, Quirks, check_honoured, overridden, quirks_of


def _having(attribute: str) -> AfterValidator:
    """For the classes of libraries that we do not import."""

    def check(value: Any) -> Any:
        if not hasattr(value, attribute):
            raise ValueError(attribute)
        return value

    return AfterValidator(check)


_Positive = Annotated[float, Field(gt=0)]
_NotNegative = Annotated[float, Field(ge=0)]
_Whole = Annotated[int, Field(gt=0)]
_Dict = InstanceOf[Mapping[Any, Any]]
_Secret = str | Annotated[Any, _having("get_secret_value")]

# A description finishes the sentence "`key` must be ...".
Number = Annotated[_Positive | None, Field(description="a number above 0")]
Amount = Annotated[_NotNegative | None, Field(description="a number, 0 or more")]
Count = Annotated[_Whole | None, Field(description="a whole number above 0")]
Limit = Annotated[_Whole | Literal[-1] | None, Field(description="a whole number above 0")]
Flag = Annotated[bool | None, Field(description="True or False")]
Text = Annotated[str | None, Field(description="a str")]
Secret = Annotated[_Secret | None, Field(description="a str")]
Dict = Annotated[_Dict | None, Field(description="a dict")]
List = Annotated[InstanceOf[list[Any]] | InstanceOf[tuple[Any, ...]] | None, Field(description="a list")]


class Config(BaseModel):
    """Any other key is a parameter of the request."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True, protected_namespaces=())

    model: str = Field(min_length=1, description='given in each entry, as in {"config_list": [{"model": "NAME"}]}')
    model_client_cls: Any = None
    model_client: Any = None
    config_list: Any = None
    tags: Any = None
    agent: Any = None

    api_type: Any = None
    base_url: Any = None
    client_host: Any = None
    api_key: _Secret | Callable[..., Any] | None = Field(None, description="a str or a function")
    api_version: Any = None
    organization: Secret = None
    project: Secret = None
    azure_endpoint: Any = None
    azure_deployment: Any = None
    azure_ad_token: Secret = None
    azure_ad_token_provider: Callable[..., Any] | Literal["DEFAULT"] | None = Field(
        None, description='a function or "DEFAULT"'
    )

    http_client: Any = None
    default_headers: Dict = None
    extra_headers: Dict = None
    default_query: Dict = None
    extra_query: Dict = None
    timeout: _Positive | Annotated[Any, _having("connect")] | None = Field(None, description="a number above 0")
    request_timeout: Number = None
    idle_timeout: Number = None
    max_retries: int | None = Field(None, ge=0, description="a whole number, 0 or more")
    max_response_bytes: Count = None
    max_in_flight: Count = None
    requests_per_minute: Number = None
    tokens_per_minute: Number = None
    api_rate_limit: Number = None
    check_every_ms: Any = None

    price: _NotNegative | Annotated[tuple[_NotNegative, _NotNegative], Field(strict=False)] | None = Field(
        None, description="[input, output] in dollars per 1,000 tokens"
    )
    cache: Any = None
    cache_seed: Any = None
    filter_func: Callable[..., Any] | None = Field(None, description="a function")
    routing_method: Literal["fixed_order", "round_robin"] | None = Field(
        None, description="'fixed_order' or 'round_robin'"
    )
    context: Any = None
    allow_format_str_template: Any = None
    quirks: Dict = None
    trim: bool | Literal["summarize"] | None = Field(None, description="True, False or 'summarize'")
    context_window: Count = None

    messages: Any = None
    stream: Flag = None
    stream_options: Dict = None
    tools: List = None
    functions: List = None
    native_tool_calls: Any = None
    hide_tools: Literal["never", "if_any_run", "if_all_run"] | None = Field(
        None, description="'never', 'if_any_run' or 'if_all_run'"
    )
    response_format: _Dict | Annotated[Any, _having("model_json_schema")] | None = Field(
        None, description="a dict or a pydantic model class"
    )
    extra_body: Dict = None
    n: Count = None
    temperature: Amount = None
    top_p: Amount = None
    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    max_output_tokens: Limit = None
    num_predict: Limit = None


class CloudConfig(Config):
    """An entry for Bedrock or Vertex AI, with AutoGen's keys."""

    aws_region: Text = None
    aws_access_key: Secret = None
    aws_secret_key: Secret = None
    aws_session_token: Secret = None
    aws_profile_name: Text = None
    project_id: Text = None
    location: Text = None
    credentials: Annotated[Any, _having("refresh")] | None = Field(None, description="credentials of google-auth")
    google_application_credentials: str | Path | None = Field(None, description="the path of a key file")
    gcp_project_id: Text = None
    gcp_region: Text = None
    gcp_auth_token: Secret = None


_ADDRESS_KEYS = ("base_url", "azure_endpoint", "client_host")

_OTHER_NAMES = {
    "base_url": "api_base openai_api_base endpoint endpoint_url api_endpoint url api_url host api_host server",
    "api_key": "key token api_token",
    "api_type": "model_provider api_provider",
    "api_version": "openai_api_version",
    "azure_deployment": "deployment deployment_name deployment_id engine",
    "default_headers": "headers",
    "max_retries": "retries num_retries",
    "max_in_flight": "max_concurrency max_parallel_requests",
    "requests_per_minute": "rpm max_rpm",
    "tokens_per_minute": "tpm",
    "max_tokens": "max_new_tokens max_tokens_to_sample",
    "temperature": "temp",
    "response_format": "response_model output_type output_schema",
    "config_list": "llm_config configs",
    "extra_body": "model_kwargs",
}
_AWS_NAMES = {
    "aws_region": "aws_region_name region_name region",
    "aws_profile_name": "aws_profile profile_name profile",
    "aws_access_key": "aws_access_key_id",
    "aws_secret_key": "aws_secret_access_key",
}
_GOOGLE_NAMES = {"project_id": "vertex_project", "location": "vertex_location region"}
_KEYS = Keys({*Config.model_fields, *KNOWN}, _OTHER_NAMES)
_BEDROCK_KEYS = Keys({*_KEYS.known, *AWS_KEYS}, _OTHER_NAMES | _AWS_NAMES)
_VERTEX_KEYS = Keys({*_KEYS.known, *GOOGLE_KEYS}, _OTHER_NAMES | _GOOGLE_NAMES)
_AS_BEDROCK_SPELLS_THEM = {to_camel(name): name for name in (*CONVERSE, "top_p", "max_tokens", "stop_sequences")}
_CREDENTIAL = re.compile(
    r"(?i)(api.?key|access_key|secret_key|secret|password|credentials|(auth|access|session)_token)$"
)
_URL = re.compile(r"\s*https?://\S+\s*")


def respelled(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Bedrock's parameters may be in camel case, as its SDK and AutoGen have them."""
    if cloud_of(config) != "bedrock":
        return config
    return {_AS_BEDROCK_SPELLS_THEM.get(key, key): value for key, value in config.items()}


def checked(config: Mapping[str, Any]) -> Config:
    keys = _keys_for(config)
    for key in config.keys() - keys.known:
        _check_unknown(key, keys.meant_by(key), config)
    kind = Config if keys is _KEYS else CloudConfig
    try:
        return kind.model_validate({"model": None, **config})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
    # This is raised out here, because pydantic's error quotes the value, which may be a key.
    value = config.get(name)
    is_private = names_a_credential(name) or name.endswith(("headers", "query", "provider", "credentials"))
    shown = type(value).__name__ if is_private else scrub(repr(value))[:80]
    raise ConfigError(f"`{name}` must be {kind.model_fields[name].description}, not {shown}.")


def is_near_miss(key: str, config: Mapping[str, Any]) -> bool:
    """If a checked config has such a key, it says nothing that the right key does not, and it is not sent."""
    return _keys_for(config).meant_by(key) is not None


def _keys_for(config: Mapping[str, Any]) -> Keys:
    cloud = cloud_of(config)
    if cloud is None:
        return _KEYS
    return _BEDROCK_KEYS if cloud == "bedrock" else _VERTEX_KEYS


def _check_unknown(key: str, meant: str | None, config: Mapping[str, Any]) -> None:
    value = config[key]
    if value is None:
        return
    if _CREDENTIAL.search(str(key)) and meant not in AWS_KEYS:
        raise ConfigError(f"`{key}` is not read, and is not sent since it looks like a credential. Use `api_key`.")
    has_address = any(map(config.get, _ADDRESS_KEYS))
    if meant is None and isinstance(value, str) and _URL.fullmatch(value) and not has_address:
        meant = "base_url"
    if meant is None or meant == "tags" or config.get(meant) == value or (key == "api_base" and has_address):
        return
    raise ConfigError(
        f"`{key}` is not a key of a config. Did you mean {meant!r}? If the server takes it, put it in `extra_body`."
    )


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
        "model_client",
    }
)
"""These never reach a request's body, nor a custom client's `create`."""

NOT_PARAMETERS = CLIENT_KEYS | {
    *("model", "model_client_cls", "stream", "stream_options", "extra_headers", "extra_query"),
    *("tools", "functions", "hide_tools", "messages"),
}

_FOR_ANY_CLIENT = (
    *("timeout", "request_timeout", "idle_timeout", "max_retries", "trim", "context_window"),
    *("max_in_flight", "requests_per_minute", "tokens_per_minute", "api_rate_limit"),
)
_NAMES_A_KEY = re.compile(r"(?i)(authorization|key|token|secret)$")


@dataclass(frozen=True, slots=True)
class Limits:
    in_flight: int | None
    requests_per_minute: float | None
    tokens_per_minute: float | None


@dataclass(slots=True)
class BaseTarget:
    """A model to call, with what retries and rate limits need to know of it."""

    model: str
    config: Mapping[str, Any] = field(repr=False)
    max_retries: int
    limits: Limits | None
    account: int
    """Equal for targets with the same address and key."""
    timeout: float | None
    price: Price | None = field(default=None, init=False)
    """Looked up at the first call."""


@dataclass(slots=True)
class CustomTarget(BaseTarget):
    """A `Model`, or a client in AutoGen's protocol."""

    client: Any
    idle_timeout: float | None


@dataclass(slots=True)
class Target(BaseTarget):
    """A model behind an HTTP API."""

    endpoint: Endpoint
    quirks: Quirks
    parameters: dict[str, Any] = field(repr=False)
    timeout: float
    connect_timeout: float
    idle_timeout: float
    max_response_bytes: int
    own_limit: int | None
    prepared: dict[Any, Any] = field(default_factory=dict, repr=False)
    """The parts of its requests that stay the same from call to call."""


def custom_target_of(config: Mapping[str, Any], client: Any) -> CustomTarget:
    """Only the keys that we act on are checked. The others are the client's own."""
    model = str(config.get("model") or type(client).__name__)
    given = checked({key: config[key] for key in _FOR_ANY_CLIENT if key in config} | {"model": model})
    account = _digest(str(type(client)), str(config.get("base_url")), str(config.get("api_key")))
    timeout, _ = _timeouts(given)
    return CustomTarget(model, config, _retries(given), _limits(given), account, timeout, client, given.idle_timeout)


def target_of(config: Mapping[str, Any]) -> Target:
    config = respelled(config)
    given = checked(config)
    endpoint = endpoint_of(config)
    quirks = quirks_of(endpoint.api_type, given.model)
    if quirks.api in ("responses", "messages") and quirks.schema == "native" and not endpoint.is_vendors_own:
        quirks = replace(quirks, schema="described")  # llama.cpp takes a schema on these APIs, and ignores it
    if given.quirks is not None:
        quirks = overridden(quirks, given.quirks)
    parameters = {key: value for key, value in parameters_of(config).items() if not is_near_miss(key, config)}
    check_honoured(parameters, quirks.api, endpoint.provider.name)
    timeout, connect_timeout = _timeouts(given)
    return Target(
        model=given.model,
        config=config,
        max_retries=_retries(given),
        limits=_limits(given),
        account=_account(endpoint),
        endpoint=endpoint,
        quirks=quirks,
        parameters=parameters,
        timeout=timeout or TIMEOUT,
        connect_timeout=connect_timeout or CONNECT_TIMEOUT,
        idle_timeout=given.idle_timeout or timeout or IDLE_TIMEOUT,
        max_response_bytes=given.max_response_bytes or MAX_RESPONSE_BYTES,
        own_limit=own_limit(parameters),
    )


def _retries(config: Config) -> int:
    return MAX_RETRIES if config.max_retries is None else config.max_retries


def _account(endpoint: Endpoint) -> int:
    keys = (pair for pair in (*endpoint.headers, *endpoint.query) if _NAMES_A_KEY.search(pair[0]))
    return _digest(endpoint.base, sorted(set(keys)))


def _digest(*parts: object) -> int:
    """It is the same in every process, and far too short to give a key away."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())


def parameters_of(config: Mapping[str, Any]) -> dict[str, Any]:
    ours = NOT_PARAMETERS
    if config.get("model_client_cls") is None and cloud_of(config):
        ours = ours | {*AWS_KEYS, *GOOGLE_KEYS}
    return {key: value for key, value in config.items() if key not in ours and value is not None}


def own_limit(parameters: Mapping[str, Any]) -> int | None:
    """The config's limit on output tokens. Local servers take -1 for none."""
    extra = parameters.get("extra_body") or {}
    for source in (extra.get("generationConfig") or {}, extra, parameters):
        for name in (*LIMIT_NAMES, "maxOutputTokens"):
            if isinstance(limit := source.get(name), int) and limit > 0:
                return limit
    return None


def price_in(config: Mapping[str, Any]) -> Any:
    """One number stands for both prices, as in AutoGen."""
    price = config.get("price")
    return (price, price) if isinstance(price, int | float) else price


def _timeouts(config: Config) -> tuple[float | None, float | None]:
    given = config.timeout or config.request_timeout
    if given is None or isinstance(given, float):
        return given, None
    return given.read, given.connect  # It is an httpx.Timeout.


def _limits(config: Config) -> Limits | None:
    requests = config.requests_per_minute
    if requests is None and config.api_rate_limit:
        requests = config.api_rate_limit * 60
    if config.max_in_flight or requests or config.tokens_per_minute:
        return Limits(config.max_in_flight, requests, config.tokens_per_minute)
    return None
