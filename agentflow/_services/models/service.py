"""The models of one `llm_config`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..._values.budget import Quote
from ..._values.calls import Attempt, CallWatcher, ModelReply, ModelRequest
from ..._values.errors import ConfigError, ModelError, ModelUnavailable
from ..._values.usage import Usage
from ..lifetimes import loop_resources
from .prices import price_of, warn_unpriced

_SENT = ("model", "tools", "functions", "tool_choice", "temperature", "max_tokens", "top_p", "seed", "stop")
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "function_call")


class Models:
    def __init__(self, llm_config: Mapping[str, Any]) -> None:
        self._shared = {key: value for key, value in llm_config.items() if key != "config_list"}
        self._entries = llm_config.get("config_list") or [{}]
        self.configs = [self._shared | dict(entry) for entry in self._entries]

    def check(self) -> None:
        if not all(config.get("model") for config in self.configs):
            raise ConfigError("The llm_config names no model.")

    def identity(self, request: ModelRequest) -> dict[str, Any]:
        config = self._shared | request.options | self._entries[0]
        parameters = {key: config[key] for key in _SENT[2:] if key in config}
        return {"model": config["model"], "tools": config.get("tools"), "parameters": parameters}

    def register_client(self, cls: type, **kwargs: Any) -> None:
        raise ValueError(f"No entry of the config_list names {cls.__name__} as its model_client_cls.")

    async def unpriced(self) -> list[str]:
        return [c["model"] for c in self.configs if await price_of(c["model"], None, c.get("price")) is None]

    async def complete(
        self, request: ModelRequest, watcher: CallWatcher | None = None, *, cache: Any = None, scope: str | None = None
    ) -> ModelReply:
        from ..caching import cache_for_seed, through_cache

        if cache is None and (seed := self.configs[0].get("cache_seed")) is not None:
            cache = cache_for_seed(seed)
        if cache is None:
            return await self._in_turn(request, watcher or CallWatcher())
        identity = [self.identity(request), request.messages]
        return await through_cache(cache, identity, scope, lambda: self._in_turn(request, watcher or CallWatcher()))

    async def _in_turn(self, request: ModelRequest, watcher: CallWatcher) -> ModelReply:
        for entry in self._entries[:-1]:
            try:
                return await _attempt(self._shared | request.options | entry, request, watcher)
            except ModelError as error:
                watcher.retrying(error, 0)
        return await _attempt(self._shared | request.options | self._entries[-1], request, watcher)


async def _attempt(config: dict[str, Any], request: ModelRequest, watcher: CallWatcher) -> ModelReply:
    model = config["model"]
    body = {key: config[key] for key in _SENT if config.get(key) not in (None, [])}
    body["messages"] = [{k: m[k] for k in _MESSAGE_KEYS if m.get(k) is not None} for m in request.messages]
    for message in body["messages"]:
        if not message.get("content") and not message.get("tool_calls"):
            message["content"] = "(empty)"
        if "name" in message:
            message["name"] = message["name"].replace(" ", "_")
    if request.output_schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "o", "schema": request.output_schema}}
    price = await price_of(model, None, config.get("price"))
    quote = Quote(len(json.dumps(body)) + 64, config.get("max_tokens"), price.ceiling if price else None)
    if limit := await watcher.starting(Attempt("openai", model, quote)):
        body["max_tokens"] = limit
    try:
        answer = await _post(config, body)
    except BaseException as error:
        watcher.failed(possibly_billed=not isinstance(error, ModelError))
        raise
    usage = Usage(answer["model"], answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"])
    if price:
        usage = replace(usage, cost=price.cost(usage))
    watcher.succeeded(usage)
    if not price:
        warn_unpriced(model)
    choice = answer["choices"][0]
    message = {"content": None} | {k: v for k, v in choice["message"].items() if v is not None}
    if watcher.wants_tokens and message["content"]:
        await watcher.token(message["content"])
    return ModelReply(message, usage, "openai", choice.get("finish_reason") or "stop", answer.get("id"))


async def _post(config: dict[str, Any], body: dict[str, Any]) -> Any:
    import httpx

    from .transport import open_response

    url = str(config.get("base_url") or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1")
    headers = {"authorization": f"Bearer {config.get('api_key') or os.environ.get('OPENAI_API_KEY', 'none')}"}
    request = httpx.Request("POST", url.rstrip("/") + "/chat/completions", headers=headers, json=body)
    async with loop_resources():
        try:
            response = await open_response(request, client=config.get("http_client"))
        except httpx.TransportError as error:
            raise ModelUnavailable(f"{body['model']} is unreachable: {error}") from None
        try:
            data = await response.aread()
        finally:
            await response.aclose()
    if response.status_code != 200:
        raise ModelError(f"{body['model']}: {response.status_code} {data!r}", status=response.status_code)
    return json.loads(data)
