"""One target, tried until it answers or trying again is of no use."""

from __future__ import annotations

from dataclasses import replace

import anyio

from ..._values.budget import DEFAULT_OUTPUT_LIMIT
from ..._values.calls import CallWatcher, ModelReply, ModelRequest
from ..._values.errors import ConfigError, ContextOverflow
from ..lifetimes import loop_resources
from .attempts import Sending, is_rate_limit
from .drafts import draft_for
from .failures import Failure
from .gates import LONGEST_WAIT
from .lessons import mended, quirks_for
from .pace import backoff, pace_of
from .prices import Price, price_of
from .targets import Target, own_limit, price_in
from .trimming import estimate, trimmed

MAX_TRIMS = 8
MAX_EXCUSED_REFUSALS = 50


async def ask(target: Target, request: ModelRequest, watcher: CallWatcher, has_fallback: bool) -> ModelReply:
    """Raises a `ModelError` when it gives up."""
    price = await price_of(target.model, target.endpoint.provider.seller, price_in(target.config))
    call = _Call(target, request, price, watcher, has_fallback)
    async with loop_resources():
        while True:
            try:
                return await call.sending.attempt()
            except Failure as failure:
                delay = call.delay_after(failure)
                error = failure.as_error(target)
            # Raised out here, so that nothing unredacted hangs on it as its context.
            if delay is None:
                raise error
            watcher.retrying(error, delay)
            await anyio.sleep(delay)


class _Call:
    def __init__(
        self, target: Target, request: ModelRequest, price: Price | None, watcher: CallWatcher, has_fallback: bool
    ) -> None:
        self._has_fallback = has_fallback
        self._target, self._request, self._price, self._watcher = target, request, price, watcher
        self._quirks = quirks_for(target)
        self._retries = self._trims = self._excused = 0
        self._reconnected = False
        self._served = pace_of(target).served
        if target.config.get("trim") and (room := self._room()) is not None:
            self._request = replace(request, messages=trimmed(request.messages, room))
        self.sending = self._prepared()

    def _prepared(self) -> Sending:
        stream = self._target.config.get("stream")
        stream = self._watcher.wants_tokens if stream is None else stream
        draft = draft_for(self._target, self._quirks, self._request, stream=stream)
        return Sending(self._target, draft, self._price, self._watcher, self._has_fallback)

    def _room(self) -> int | None:
        listed = self._price.context_window if self._price else None
        window: int | None = self._target.config.get("context_window") or listed
        if not window:
            return None
        output = own_limit(self._target.parameters) or min(DEFAULT_OUTPUT_LIMIT, window // 4)
        if output >= window:
            raise ConfigError(
                f"The output limit of {self._target.model!r}, {output:,} tokens, leaves `trim` no room for the request "
                f"in a window of {window:,}. Lower `max_tokens`."
            )
        options = self._request.options
        fixed = estimate([options.get("tools"), options.get("functions"), self._request.output_schema])
        if output + fixed >= window:
            text = f"the tools, the schema and the reply alone fill its window of {window:,} tokens."
            raise Failure(text, ContextOverflow).as_error(self._target)
        return window - output - fixed

    def delay_after(self, failure: Failure) -> float | None:
        """The seconds until the next attempt, or None for no more."""
        if self._can_ask_otherwise(failure):
            self.sending = self._prepared()
            return 0.0
        if failure.connection_was_closed and not self._reconnected:
            self._reconnected = True
            return 0.0
        if not failure.retry:
            return None
        if failure.delay is not None and failure.delay > LONGEST_WAIT:
            failure.text += f" It asks for a wait of {failure.delay:,.0f} s, and the most is {LONGEST_WAIT:g}."
            return None
        delay = backoff(self._retries) if failure.delay is None else failure.delay
        if not self._is_excused(failure):
            self._retries += 1
        return delay if self._retries <= self._target.max_retries else None

    def _can_ask_otherwise(self, failure: Failure) -> bool:
        if failure.kind is ContextOverflow and self._target.config.get("trim") and self._trims < MAX_TRIMS:
            messages = self._request.messages
            self._request = replace(self._request, messages=trimmed(messages, estimate(messages) * 3 // 5))
            self._trims += 1
            return self._request.messages != messages
        if better := mended(self._target, self._quirks, failure, self.sending.body):
            self._quirks = better
        return better is not None

    def _is_excused(self, failure: Failure) -> bool:
        """A 429 uses up no retry while the server is serving our other calls: this one only lost its turn."""
        served, self._served = self._served, pace_of(self._target).served
        if is_rate_limit(failure) and self._served > served and self._target.max_retries:
            self._excused += 1
            return self._excused <= MAX_EXCUSED_REFUSALS
        return False
