"""The models of one `llm_config`: which entry answers, and whether a cache does so first."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from .._concurrency import bridge
from .._concurrency.single_flight import single_flight
from .._values.calls import Caller, ModelReply, ModelRequest
from .._values.errors import ConfigError, ModelError, ModelRefusal
from .._values.messages import Message, copied
from .config import BaseTarget, CustomTarget, Target, custom_target_of, parameters_of, price_in, target_of
from .prices import Price, price_of

_OFFERS = ("tools", "functions")
_ABOUT_THE_CALL = frozenset({*_OFFERS, "context"})
_SECRET_ENDINGS = ("_key", "_secret", "_token", "password", "credentials")
"""A custom client's config may hold secrets under names of its own."""
_NOBODY = Caller()

_call_classes: dict[type, Any] = {}
"""For each kind of target, the class that calls it."""

PROSE = "_prose"
"""An option for a call of our own that wants plain text, whatever the config says of tools and formats."""
_NOT_FOR_PROSE = {PROSE, "tools", "functions", "tool_choice", "function_call", "parallel_tool_calls", "response_format"}
_NOT_FOR_PROSE |= {"stop", "n", "filter_func"}
CHANGES = "_changes"
"""An option that holds what middleware has changed. It outranks every entry, and None takes a key away."""


class ClientNotRegistered(RuntimeError, ConfigError):
    """AutoGen's programs catch this as a `RuntimeError`."""


class Models:
    """Holds no connection, so any thread or loop may use it. The environment is read at first use."""

    def __init__(self, llm_config: Mapping[str, Any]) -> None:
        self._shared = {key: value for key, value in llm_config.items() if key != "config_list"}
        self._entries = _entries_of(llm_config.get("config_list"))
        self.configs = [self._shared | entry for entry in self._entries]
        self.summarizes = any(config.get("trim") == "summarize" for config in self.configs)
        self.has_users_clients = any("model_client" in config or _client_name(config) for config in self.configs)
        self._clients: dict[int, Any] = {}
        self._checked: list[BaseTarget] | None = None
        self._parameters: dict[int, dict[str, Any]] = {}
        self._calls = itertools.count()

    def __deepcopy__(self, memo: dict[int, Any]) -> Models:
        twin = Models(self._shared | {"config_list": self._entries})
        twin._clients = dict(self._clients)
        return twin

    def check(self) -> None:
        """Raise a `ConfigError` now for whatever would stop a call later."""
        self._targets({})

    def check_batch_api(self, options: Mapping[str, Any] | None = None) -> None:
        """Raise a `ConfigError` if any entry has no batch API."""
        from .batch.apis import api_class_of

        for target in self._targets(options or {}):
            api_class_of(target)

    def identity(self, request: ModelRequest, index: int = 0) -> dict[str, Any]:
        """What tells one request from another besides its messages, for resuming and caching.

        No key, address, limit, price or fallback is a part of it.
        """
        config = self._config(index, request.options)
        if not request.options.keys() <= _ABOUT_THE_CALL:
            parameters = _parameters_in(config)
        else:
            if index not in self._parameters:
                self._parameters[index] = _parameters_in(config)
            parameters = dict(self._parameters[index])
        if config.get("functions"):
            parameters["functions"] = config["functions"]
        if request.output_schema:
            parameters["output_schema"] = request.output_schema
        messages = _with_context(request.messages, config)
        if messages is not request.messages and messages != request.messages:
            parameters["context"] = _as_json([message.get("content") for message in messages])
        return {"model": _model_name(config), "tools": config.get("tools") or None, "parameters": parameters}

    def shown_options(self, request: ModelRequest) -> dict[str, Any]:
        """A copy of the first entry's model, tools and parameters, for middleware. No key or address is among them."""
        config = self._config(0, request.options)
        names = ["model", *_OFFERS, *_parameters_in(config)]
        return {name: copied(config[name]) for name in names if config.get(name) is not None}

    def register_client(self, cls: type, **kwargs: Any) -> None:
        places = [index for index, config in enumerate(self.configs) if _client_name(config) == cls.__name__]
        if not places:
            raise ConfigError(f"No entry of the config_list has {cls.__name__!r} as its `model_client_cls`.")
        # Entries that share a class may each be registered with arguments of their own, as in AutoGen.
        if (index := next((index for index in places if index not in self._clients), None)) is not None:
            self._clients[index] = cls(dict(self._entries[index] or self._shared), **kwargs)
            self._checked = None

    async def room_to_summarize_for(self, request: ModelRequest) -> int | None:
        """The tokens that the messages may take in the smallest window of the entries that summarise."""
        if not _call_classes:
            await single_flight("import the model calls", partial(bridge.in_thread, _import_calls))
        rooms = []
        for index, target in enumerate(self._targets(request.options)):
            config = self._config(index, request.options)
            if config.get("trim") == "summarize":
                target.price = target.price or await _price_of(target)
                own = ModelRequest(request.messages[-1:], config, request.output_schema)
                rooms.append(_call_classes[type(target)](target, own, _NOBODY).room_for_messages())
        return min(rooms, default=None)

    async def unpriced(self) -> list[str]:
        """The models whose cost has no known ceiling."""
        return [target.model for target in self._targets({}) if await _price_of(target) is None]

    def complete(
        self, request: ModelRequest, caller: Caller | None = None, *, cache: Any = None, scope: str | None = None
    ) -> Awaitable[ModelReply]:
        """The cache wraps failover, which wraps each model's retries, rate limits and budget, in that order."""
        targets, caller = self._targets(request.options), caller or _NOBODY
        if caller.batch_key:
            self.check_batch_api(request.options)
        order: Sequence[int] = range(len(targets))
        if targets[0].config.get("routing_method") == "round_robin":
            # A resumed call must come to the entry that has its batch.
            turn = zlib.crc32(caller.batch_key.encode()) if caller.batch_key else next(self._calls)
            start = turn % len(order)
            order = [*order[start:], *order[:start]]
        for target in targets:
            if target.config.get("filter_func"):
                return self._first_accepted(targets, order, request, caller, cache, scope)
        ask = partial(self._in_turn, targets, request, caller, order)
        return self._cached(targets[0].config, cache, scope, sorted(order), request, ask)

    def _config(self, index: int, options: Mapping[str, Any]) -> dict[str, Any]:
        """As in AutoGen, the entry outranks the llm_config, which outranks the call. Only the call's tools differ."""
        if not options:
            return self.configs[index]
        offers = {name: options[name] for name in _OFFERS if name in options}
        config = {**options, **self._shared, **offers, **self._entries[index]}
        if PROSE in options:
            config = {name: value for name, value in config.items() if name not in _NOT_FOR_PROSE}
        if CHANGES in options:
            changes = config.pop(CHANGES)
            if "model" in changes:  # The entry's own figures are those of another model.
                changes = {"price": None, "context_window": None} | changes
            config = {name: value for name, value in (config | changes).items() if value is not None}
        return config

    def _targets(self, options: Mapping[str, Any]) -> list[BaseTarget]:
        if not options.keys() <= _ABOUT_THE_CALL:
            return [self._target(index, self._config(index, options)) for index in range(len(self.configs))]
        if self._checked is None:
            self._checked = [self._target(index, config) for index, config in enumerate(self.configs)]
        return self._checked

    def _target(self, index: int, config: dict[str, Any]) -> BaseTarget:
        if "model_client" in config:
            if isinstance(config["model_client"], type) or not hasattr(config["model_client"], "complete"):
                raise ConfigError("`model_client` must be an object with a `complete(request)` method.")
            return custom_target_of(config, config["model_client"])
        name = _client_name(config)
        if name is None:
            return target_of(config)
        if index not in self._clients:
            raise ClientNotRegistered(
                f"The model client {name!r} is not registered: call register_model_client({name})."
            )
        return custom_target_of(config, self._clients[index])

    def _cached(
        self,
        config: Mapping[str, Any],
        cache: Any,
        scope: str | None,
        indexes: Sequence[int],
        request: ModelRequest,
        ask: Callable[[], Awaitable[ModelReply]],
    ) -> Awaitable[ModelReply]:
        if cache is None:
            cache = config.get("cache")
        if cache is None and config.get("cache_seed") is None:
            return ask()
        from .._cache import cache_for_seed, through_cache

        if cache is None:
            cache = cache_for_seed(config["cache_seed"])
        identities = [self.identity(request, index) for index in indexes]
        messages = _with_context(request.messages, self._config(indexes[0], request.options))
        return through_cache(cache, [identities, messages], scope, ask, keep=request.is_usable or (lambda _: True))

    async def _in_turn(
        self,
        targets: list[BaseTarget],
        request: ModelRequest,
        caller: Caller,
        order: Sequence[int],
        more_follow: bool = False,
    ) -> ModelReply:
        if not _call_classes:
            await single_flight("import the model calls", partial(bridge.in_thread, _import_calls))
        earlier: list[ModelError] = []
        while True:
            index, is_last = order[len(earlier)], len(earlier) + 1 == len(order)
            target, config = targets[index], self._config(index, request.options)
            target.price = target.price or await _price_of(target)
            messages = _with_context(request.messages, config)
            own = ModelRequest(messages, config, request.output_schema, request.is_in_group)
            try:
                kind = _batch_call() if caller.batch_key else _call_classes[type(target)]
                call = kind(target, own, caller)
                reply: ModelReply = await call.run(has_fallback=more_follow or not is_last)
            except ModelError as error:
                if isinstance(error, ModelRefusal) or is_last:
                    for other in earlier:
                        error.add_note(f"Before that: {other}")
                    raise
                earlier.append(error)
                caller.retrying(error, 0)
            else:
                reply.config_index = index
                return reply

    async def _first_accepted(
        self,
        targets: list[BaseTarget],
        order: Sequence[int],
        request: ModelRequest,
        caller: Caller,
        cache: Any,
        scope: str | None,
    ) -> ModelReply:
        """The first reply that `filter_func` accepts, or else the last. Each entry's reply is cached apart."""

        async def reply_of(index: int) -> ModelReply:
            ask = partial(self._in_turn, targets, request, caller, [index], index != order[-1])
            return await self._cached(targets[index].config, cache, scope, [index], request, ask)

        for index in order[:-1]:
            config = self._config(index, request.options)
            try:
                reply = await reply_of(index)
            except ModelRefusal:
                raise
            except ModelError as error:
                caller.retrying(error, 0)
                continue
            accepts = config.get("filter_func")
            if not accepts or await bridge.call_errand(
                accepts, context=config.get("context"), response=as_completion(reply)
            ):
                return reply
            model = targets[index].model
            caller.retrying(ModelError(f"`filter_func` rejected the reply of {model!r}.", model=model), 0)
        return await reply_of(order[-1])


def _import_calls() -> None:
    """httpx takes a tenth of a second to import, so that waits for the first call and is kept off the loop."""
    from .custom import CustomCall
    from .http_model import HttpCall

    _call_classes.update({Target: HttpCall, CustomTarget: CustomCall})


def _batch_call() -> Any:
    from .batch.call import BatchCall

    return BatchCall


async def _price_of(target: BaseTarget) -> Price | None:
    """A program's own client has only the price that its config gives."""
    configured = price_in(target.config)
    if isinstance(target, Target):
        return await price_of(target.model, target.endpoint.provider.seller, configured)
    return None if configured is None else await price_of(target.model, None, configured)


def _parameters_in(config: Mapping[str, Any]) -> dict[str, Any]:
    parameters = {k: _as_json(v) for k, v in parameters_of(config).items() if not k.endswith(_SECRET_ENDINGS)}
    deployment = _deployment(config)
    if deployment and deployment != config.get("model"):
        parameters["azure_deployment"] = deployment
    return parameters


def _entries_of(config_list: Any) -> list[dict[str, Any]]:
    entries = [config_list] if isinstance(config_list, Mapping) else config_list or [{}]
    if not isinstance(entries, list | tuple) or not all(hasattr(entry, "keys") for entry in entries):
        raise ConfigError('`config_list` must be a list of dicts, as in [{"model": "NAME"}].')
    return [dict(entry) for entry in entries]


def _model_name(config: Mapping[str, Any]) -> Any:
    """Two clients of the program's own that name no model must not share their cached replies."""
    if "model_client" in config:
        return config.get("model") or type(config["model_client"]).__name__
    return config.get("model")


def _client_name(config: Mapping[str, Any]) -> str | None:
    given = config.get("model_client_cls")
    return None if given is None else str(getattr(given, "__name__", given))


def _deployment(config: Mapping[str, Any]) -> Any:
    """Azure answers by this, whatever `model` says."""
    in_path = str(config.get("base_url")).partition("/openai/deployments/")[2]
    return in_path.partition("/")[0].partition("?")[0] or config.get("azure_deployment")


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_as_json, value), key=repr)
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    # An object's repr may hold its address, which differs in each process.
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def _with_context(messages: list[Message], config: Mapping[str, Any]) -> list[Message]:
    """AutoGen's `context` fills in content that is a function of it, or a format string."""
    context, format_strings = config.get("context"), bool(config.get("allow_format_str_template"))
    if not context:
        return messages
    return [
        message | {"content": _filled(message["content"], context, format_strings)} if "content" in message else message
        for message in messages
    ]


def _filled(content: Any, context: Mapping[str, Any], format_strings: bool) -> Any:
    if callable(content):
        return content(context)
    return content.format(**context) if format_strings and isinstance(content, str) else content


_OPTIONAL = {"tool_calls": None, "function_call": None, "refusal": None}


def as_completion(reply: ModelReply) -> Any:
    """In the shape of the `openai` package's ChatCompletion, for callbacks that were written against it."""
    if reply.raw is not None:
        return reply.raw
    prompt, completion = reply.usage.prompt_tokens, reply.usage.completion_tokens
    choices = [
        {"index": index, "message": _OPTIONAL | message, "finish_reason": reply.finish_reason}
        for index, message in enumerate([reply.message, *reply.alternatives])
    ]
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    head = {"id": reply.response_id, "model": reply.usage.model, "cost": reply.usage.cost}
    return _with_attributes(head | {"choices": choices, "usage": usage, "config_id": reply.config_index})


def _with_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return SimpleNamespace(**{key: _with_attributes(item) for key, item in value.items()})
    return list(map(_with_attributes, value)) if isinstance(value, list) else value
