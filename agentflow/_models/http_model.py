"""A call to a model behind a provider's HTTP API: the request's body, its worst case, and its bill."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from .._values.calls import Attempt, Caller, ModelReply, ModelRequest
from .._values.errors import ModelError, ModelTimeout
from .._values.usage import Usage
from .built_in_tools import TOKENS_PER_USE, limit_uses, most_uses
from .config import Target
from .exchange import Exchange, has_own_timeout
from .failures import Failure
from .history import History
from .learned_quirks import StreamEnds, cut_prompt, mended, quirks_for
from .media_tokens import extra_tokens
from .prices import Price, price_of, warn_unpriced
from .providers import APIS, Answer, Api, Collector, messages
from .providers.common import SEARCHES, Json, Pause, Reader, tier_in
from .rate_limit import Permit
from .request import draft_for, warn_once
from .retry import Call, Paused
from .trimming import estimate

MAX_PAUSES = 20
FRAMING_TOKENS = 64
TOOL_PROMPT_TOKENS = 1024
"""Anthropic adds instructions of its own for tools and for structured output."""

_AMOUNTS = ("prompt_tokens", "completion_tokens", "cost", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
_usual_tiers: dict[tuple[int, str], str] = {}
"""By account and model, the tier of the latest call that left the choice to the account's own settings."""


class HttpCall(Call):
    target: Target
    is_direct = True
    """In a batch nothing streams, and a prompt that we marked would leave the cache before the next wave."""

    def __init__(self, target: Target, request: ModelRequest, caller: Caller) -> None:
        super().__init__(target, request, caller, target.own_limit)
        self._quirks = quirks_for(target)
        self._ends = StreamEnds(target)
        self._pause: Pause | None = None
        self._pieces: list[Usage] = []
        """The usage of each part of the reply that ended in a pause."""
        self._histories: dict[str, History] = {} if caller.histories is None else caller.histories
        # Anthropic drops a connection that is idle for long, and without a limit any reply may be long.
        is_anthropics = target.endpoint.provider.name == "anthropic" and target.endpoint.is_vendors_own
        self._may_take_long = is_anthropics and not target.own_limit

    def prepare(self) -> Attempt:
        target = self.target
        if len(self._pieces) > MAX_PAUSES:
            raise self.error_for(Failure(f"its reply had not ended after {MAX_PAUSES} pauses.", ModelError))
        stream = self._shows_tokens = target.config.get("stream")
        if stream is None:
            self._shows_tokens = self.caller.wants_tokens
            stream = self._shows_tokens or self._may_take_long
        stream = stream and self.is_direct and self._ends.can_be_judged
        self._draft = draft = draft_for(target, self._quirks, self.request, self._histories, stream=stream)
        self._api = APIS[draft.quirks.api]
        self._choices = draft.parameters.get("n") or draft.parameters.get("candidate_count") or 1
        self._body = self._build_body()
        self._tier = tier_in(self._body)
        content = draft.history.encode(self._body)

        uses = most_uses(draft.tools, self._body) if draft.tools else 0
        input_tokens = self._most_input_tokens(len(content)) + uses * TOKENS_PER_USE
        price = self._expected_price()
        ceiling = _with_searches(price, uses) if price else None
        quote = self.output_limit.quote(input_tokens, ceiling, choices=self._choices, least=draft.least_limit)
        settings = (target.parameters, draft.tools)
        return Attempt(target.endpoint.provider.name, target.model, quote, content, settings=settings)

    def _build_body(self) -> Json:
        draft = self._draft
        body = self._api.body(draft)
        self._limit = self.output_limit.limit(least=draft.least_limit, is_required=draft.is_anthropics)
        if self._limit:
            self._api.set_limit(body, draft, self._limit)
        if self.caller.is_capped and draft.tools:
            limit_uses(draft.quirks.api, draft.tools, body)
        extra = self.target.parameters.get("extra_body")
        if extra:
            body = _merged(body, extra)
        if draft.quirks.api == "messages" and draft.quirks.prompt_cache and self.is_direct:
            messages.mark_for_cache(body, draft)
        return self._pause.request(body) if self._pause else body

    def _most_input_tokens(self, size: int) -> int:
        """No tokenizer makes more than one token of a byte."""
        draft = self._draft
        tokens = size + FRAMING_TOKENS
        if draft.is_anthropics and (draft.tools or draft.output):
            tokens += TOOL_PROMPT_TOKENS
        if draft.history.media:
            tokens += extra_tokens(draft.history.media, draft.model, self.window)
        for piece in self._pieces:  # A server may count what it wrote before a pause, though we send only a token.
            tokens += piece.completion_tokens
        return tokens

    def _expected_price(self) -> Price | None:
        """The price at the tier that this call may be billed at."""
        price = self.target.price
        if price is None:
            return None
        if self._tier is None:
            return price.at(_usual_tiers.get((self.target.account, self.target.model)))
        if self._tier == "auto":
            return price.at("priority") or price
        return price.at(self._tier)

    async def send(self, attempt: Attempt, permit: Permit, limit: int | None) -> ModelReply:
        draft = self._draft
        if not draft.limit:
            self.output_limit.added = limit // self._choices if limit else self._limit
        if limit:
            body = dict(self._body)
            self._api.set_limit(body, draft, max(1, limit // self._choices))
            attempt.body = draft.history.encode(body)
        reader = _Resumed(self._api, self._pause) if self._pause else self._api
        answer = await self._exchange(reader, attempt.body, permit)
        self._ends.check(answer)
        if self.caller.is_capped and answer.usage and not answer.usage.prompt_tokens:
            answer.usage = None  # Some servers fill it with zeros.
        usage = await self._priced(answer, answer.usage or self._guessed_usage(answer, attempt, limit))
        native = {"origin": draft.origin, **answer.native} if answer.native else None
        attempt.reply = ModelReply(
            answer.message,
            usage,
            attempt.provider,
            answer.finish_reason,
            answer.response_id,
            native,
            answer.alternatives,
        )
        return self._accepted(answer, attempt.reply, len(attempt.body))

    def _exchange(self, reader: Reader, body: bytes, permit: Permit) -> Awaitable[Answer]:
        on_token = self.caller.token if self._shows_tokens else _ignore
        return Exchange(self.target, reader, permit, on_token if self._draft.stream else None).run(
            self._draft.url, body
        )

    def _accepted(self, answer: Answer, reply: ModelReply, size: int) -> ModelReply:
        """The whole reply. Raises if the answer, though paid for, is of no use or is only a part."""
        model = self.target.model
        if reply.usage.unpriced:
            warn_unpriced(model)
        if answer.usage is None:
            counted = "count against the budget as the most they could be" if self.caller.is_capped else "are estimated"
            warn_once(model, f"The model {model!r} reports no usage, so its tokens {counted}.")
        failure = answer.failure or cut_prompt(self.target, self._draft.messages, size, answer.usage)
        if failure is not None:
            raise failure
        self.output_limit.check(reply)
        if answer.pause:
            self._pause = answer.pause
            self._pieces.append(reply.usage)
            raise Paused
        return replace(reply, usage=_total([*self._pieces, reply.usage])) if self._pieces else reply

    async def _priced(self, answer: Answer, usage: Usage) -> Usage:
        target, price = self.target, self.target.price
        model = answer.model or target.model
        if target.config.get("price") is None:
            if usage.cost:
                return replace(usage, model=model)
            if model != target.model:  # a deployment's name may say nothing of its model, or the wrong thing
                price = await price_of(model, target.endpoint.provider.seller, None) or price
        counts = usage.cache_read_tokens, usage.cache_write_tokens, usage.reasoning_tokens
        if answer.tier and self._tier is None and self.is_direct:
            _usual_tiers[target.account, target.model] = answer.tier
        price = self._billed_price(price, answer.tier or self._tier)
        cost = price.cost(usage, answer.units) if price else 0.0
        return Usage(model, usage.prompt_tokens, usage.completion_tokens, cost, *counts, unpriced=price is None)

    def _billed_price(self, price: Price | None, tier: str | None) -> Price | None:
        return price and price.at(tier)

    def _guessed_usage(self, answer: Answer, attempt: Attempt, added_limit: int | None) -> Usage:
        limit = added_limit or attempt.quote.output_limit
        if self.caller.is_capped and limit:  # Hidden reasoning may have used it all, however short the reply.
            return Usage("", attempt.quote.input_tokens, limit)
        said = estimate([answer.message, answer.alternatives, answer.native or ()])
        return Usage("", self.input_estimate(), min(said, limit or said))

    def input_estimate(self) -> int:
        return estimate([self._draft.messages, self._draft.tools])

    def limited_tokens(self, usage: Usage) -> int:
        if self._draft.quirks.api == "messages":  # Anthropic leaves out what came from its cache.
            return usage.prompt_tokens - usage.cache_read_tokens
        return super().limited_tokens(usage)

    def adapt(self, failure: Failure) -> bool:
        if failure.kind is ModelTimeout and failure.possibly_billed and not has_own_timeout(self.target):
            self._may_take_long = True  # A stream has time for as long as it goes on.
        better = mended(self.target, self._quirks, failure, self._body)
        if better is not None:
            self._quirks = better
        return better is not None

    def error_for(self, failure: Failure) -> ModelError:
        return failure.as_error(self.target)


class _Resumed:
    """An API whose answers start with what came before a pause."""

    def __init__(self, api: Api, pause: Pause) -> None:
        self._api, self._pause = api, pause

    def collector(self) -> Collector:
        return self._api.collector()

    def answer(self, body: Json) -> Answer:
        return self._api.answer(self._pause.join(body))


def _with_searches(price: Price, searches: int) -> Callable[[int, int], float]:
    """The price's ceiling, with the fee for so many searches."""
    if not searches:
        return price.ceiling
    fee = price.cost(Usage(""), {SEARCHES: searches}) - price.cost(Usage(""))
    return lambda input_tokens, output_tokens: price.ceiling(input_tokens, output_tokens) + fee


async def _ignore(*texts: str) -> None:
    pass


def _total(pieces: list[Usage]) -> Usage:
    sums: Json = {name: sum(getattr(piece, name) for piece in pieces) for name in _AMOUNTS}
    return replace(pieces[-1], **sums)


def _merged(body: dict[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(body)
    for key, value in extra.items():
        is_nested = isinstance(value, Mapping) and isinstance(body.get(key), dict)
        merged[key] = _merged(body[key], value) if is_nested else value
    return merged
