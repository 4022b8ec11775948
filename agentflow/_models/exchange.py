"""One HTTP exchange, within the limits on time and size. It gives an `Answer` or a `Failure`, never half a reply."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import anyio
import httpx

from .._concurrency import bridge
from .._http import CONNECTING, SENDING, open_response
from .._values.errors import AgentflowError, ConfigError, ModelAccessDenied, ModelError, ModelTimeout
from .._values.secrets import names_a_credential, remember, scrub
from .clouds import Signer
from .config import Target
from .failures import Failure, delay_in, from_status
from .providers.common import Answer, Reader
from .providers.converse import FrameParser
from .rate_limit import Permit
from .response import EventParser, Parser, StreamReader, read_body

MAX_ERROR_BYTES = 2**16
ERROR_BODY_SECONDS = 2.0
LINGER_SECONDS = 1.0
"""How long to wait for the body to close after a stream's last event. A connection is reused only if it does."""
CATCH_UP_SECONDS = 0.1
"""The most time that an exchange gets past its deadline, to read what came while the event loop was blocked."""
STALE_SECONDS = 1.0
"""A connection that drops sooner than this was closed before the request reached it."""

OnToken = Callable[..., Awaitable[None]]
_Headers = tuple[tuple[str, str], ...]

_REQUEST_IDS = ("x-request-id", "request-id", "apim-request-id", "mistral-correlation-id", "x-amzn-requestid", "cf-ray")
NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


class Exchange:
    def __init__(self, target: Target, api: Reader, permit: Permit, on_token: OnToken | None) -> None:
        self._target, self._api, self._permit, self._on_token = target, api, permit, on_token
        self._loop = asyncio.get_running_loop()
        self._now = self._loop.time
        self._began = self._now()
        self._deadline = self._stops_at = self._began + target.timeout
        self._timeout = asyncio.timeout(None)
        self._response: httpx.Response | None = None
        self._reader: StreamReader | None = None
        self._tokens: list[str] = []

    async def run(self, url: str, content: bytes) -> Answer:
        """Raises a `Failure`. Other errors, from `on_token`, the permit or the user's client, pass through."""
        target = self._target
        self._timer = self._loop.call_at(self._stops_at, self._expire)
        try:
            try:
                async with self._timeout:
                    request = _request(url, target.endpoint.headers, content, target.connect_timeout)
                    request.extensions["trace"] = partial(_confirm, self._permit)
                    if target.endpoint.signer is not None:
                        request.headers.update(await self._signed(target.endpoint.signer, url, content))
                    self._response = await open_response(request, client=target.config.get("http_client"))
                    answer = await self._read(self._response)
                    await self._response.aclose()
            except TimeoutError:
                if not self._timeout.expired():
                    raise
                answer = self._after_deadline()
            finally:
                self._timer.cancel()
        except httpx.RequestError as error:
            raise self._labelled(self._failure_of(error)) from None
        except Failure as failure:
            raise self._labelled(failure) from None
        finally:
            if self._response is not None and not self._response.is_closed:
                with anyio.move_on_after(LINGER_SECONDS, shield=True), suppress(httpx.RequestError):
                    await self._response.aclose()
        if answer.failure is not None:
            self._labelled(answer.failure)
        return answer

    async def _signed(self, signer: Signer, url: str, content: bytes) -> dict[str, str]:
        headers = await signed(signer, url, content)
        self._tokens = _tokens_in(headers)
        return headers

    def _after_deadline(self) -> Answer:
        if self._reader is not None and self._reader.ended:
            return self._reader.answer()
        if (response := self._response) is not None and response.status_code >= 300:
            raise from_status(response.status_code, response.headers, b"")
        if self._stops_at < self._deadline:
            raise Failure(f"its stream was silent for {self._target.idle_timeout:g} s (`idle_timeout`).", ModelTimeout)
        raise Failure(f"it gave no whole reply within {self._target.timeout:g} s (`timeout`).", ModelTimeout)

    async def _read(self, response: httpx.Response) -> Answer:
        headers = {name.lower(): value for name, value in response.headers.raw}
        self._permit.heard(response.status_code, headers)
        # httpx's own iterators are slow, and only a compressed body needs them.
        source: Any = response.aiter_bytes() if b"content-encoding" in headers else response.stream
        chunks = aiter(source)
        try:
            if response.status_code >= 300:
                raise from_status(response.status_code, response.headers, await _start_of(chunks))
            kind = headers.get(b"content-type", b"")
            if self._on_token is not None and b"event-stream" in kind:
                return await self._read_stream(chunks, self._on_token, EventParser())
            if self._on_token is not None and b"amazon.eventstream" in kind:
                return await self._read_stream(chunks, self._on_token, await bridge.in_thread(FrameParser))
            pieces, size = [], 0
            async for chunk in chunks:
                pieces.append(chunk)
                self._check_size(size := size + len(chunk))
        finally:
            await chunks.aclose()
        answer = read_body(self._api, b"".join(pieces))
        if self._on_token is not None and answer.message["content"] and answer.failure is None:
            await self._on_token(answer.message["content"])
        return answer

    async def _read_stream(self, chunks: AsyncGenerator[bytes], on_token: OnToken, parser: Parser) -> Answer:
        self._reader = reader = StreamReader(self._api, parser)
        size = 0
        renews = not has_own_timeout(self._target)  # our default is not to cut a reply that is still coming
        self._allow_silence()
        try:
            async for chunk in chunks:
                if reader.ended:
                    continue
                self._check_size(size := size + len(chunk))
                events, texts = reader.events, reader.feed(chunk)
                if renews and reader.events > events:
                    self._deadline = self._now() + self._target.timeout
                self._allow_silence()
                if texts:
                    await on_token(*texts)
                if reader.ended:
                    self._stop_at(self._now() + LINGER_SECONDS)
        except httpx.RequestError:
            if not reader.ended:
                raise
        for text in reader.end():
            await on_token(text)
        return reader.answer()

    def _allow_silence(self) -> None:
        idle = self._target.idle_timeout
        wanted = self._now() + idle
        # Moving a timer for every chunk would cost more than parsing it.
        if not wanted <= self._stops_at <= wanted + idle / 10:
            self._stop_at(min(self._deadline, wanted + idle / 10))

    def _stop_at(self, when: float) -> None:
        if when != self._stops_at and not self._timeout.expired():
            self._stops_at = when
            self._timeout.reschedule(None)
            self._timer.cancel()
            self._timer = self._loop.call_at(when, self._expire)

    def _expire(self) -> None:
        """Cancelling at once would throw away a paid reply that has come, but that the loop had no time to read."""
        now = self._now()
        self._timeout.reschedule(now + min(now - self._stops_at, CATCH_UP_SECONDS))

    def _check_size(self, size: int) -> None:
        if size > (limit := self._target.max_response_bytes):
            raise Failure(f"its answer is longer than {limit:,} bytes (`max_response_bytes`).", ModelError, retry=False)

    def _failure_of(self, error: httpx.RequestError) -> Failure:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, httpx.LocalProtocolError | httpx.UnsupportedProtocol):
            return Failure(text, ModelError, retry=False, billed=False)
        was_sent = not isinstance(error, NEVER_SENT)
        if isinstance(error, httpx.TimeoutException):
            return Failure(f"it timed out ({text}).", ModelTimeout, billed=was_sent)
        if not was_sent:
            return Failure(f"it cannot be reached ({text}).", billed=False)
        failure = Failure(f"the connection broke before the end of the reply ({text}).")
        if self._response is None and isinstance(error, _DROPPED):
            failure.connection_was_closed = True
            failure.possibly_billed = self._now() - self._began > STALE_SECONDS
        return failure

    def _labelled(self, failure: Failure) -> Failure:
        if self._tokens:
            failure.text = scrub(failure.text, self._tokens)
        if (response := self._response) is not None:
            failure.status = response.status_code
            if failure.delay is None:  # Azure sends one with status 200
                failure.delay = delay_in(response.headers)
            failure.request_id = next(filter(None, map(response.headers.get, _REQUEST_IDS)), None)
        return failure


async def _confirm(permit: Permit, event: str, info: object) -> None:
    """A request's `trace`. As a method it would tie the exchange to its response in a cycle."""
    if event in (CONNECTING, SENDING):
        await permit.confirm(is_connected=event == SENDING)


async def signed(signer: Signer, url: str, content: bytes) -> dict[str, str]:
    """The headers that carry a request's credentials."""
    try:
        headers = await signer(url, content)
    except AgentflowError:
        raise
    except Exception as error:
        text = f"it got no credentials ({type(error).__name__}: {error})."
        may_pass = isinstance(error, ConnectionError | TimeoutError) or getattr(error, "retryable", False)
        raise Failure(text, ModelAccessDenied, retry=bool(may_pass), billed=False) from None
    remember(*(token for token in _tokens_in(headers) if " " not in token))  # A signature is of no use a second time.
    return headers


def _tokens_in(headers: dict[str, str]) -> list[str]:
    return [value.removeprefix("Bearer ") for name, value in headers.items() if names_a_credential(name)]


def has_own_timeout(target: Target) -> bool:
    return bool(target.config.get("timeout") or target.config.get("request_timeout"))


async def _start_of(chunks: AsyncGenerator[bytes]) -> bytes:
    """As much of an error's body as is worth reading. Its status stands even if the rest never comes."""
    body = b""
    with anyio.move_on_after(ERROR_BODY_SECONDS), suppress(httpx.RequestError):
        async for chunk in chunks:
            body += chunk
            if len(body) > MAX_ERROR_BYTES:
                break
    return body[:MAX_ERROR_BYTES]


def _request(url: str, headers: _Headers, content: bytes, connect_timeout: float) -> httpx.Request:
    address, fixed = _parsed(url, headers)
    # Given `content`, httpx would work out the same headers for every call.
    request = httpx.Request("POST", address, headers=fixed, stream=httpx.ByteStream(content))
    request.headers["content-length"] = str(len(content))
    request.extensions["timeout"] = {"connect": connect_timeout}
    request.read()
    return request


@lru_cache(maxsize=256)
def _parsed(url: str, headers: _Headers) -> tuple[httpx.URL, httpx.Headers]:
    try:
        address = httpx.URL(url)
        return address, httpx.Headers({"host": address.netloc.decode()} | dict(headers))
    except (httpx.InvalidURL, UnicodeError):
        raise ConfigError("The config's `base_url`, or the name of one of its headers, is not valid.") from None
