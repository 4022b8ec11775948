"""The batch APIs of OpenAI, Azure, Anthropic and Gemini, behind one interface."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import anyio
import httpx

from ..._concurrency import bridge
from ..._http import open_response
from ..._values.errors import ConfigError
from ..._values.secrets import scrub
from ..config import BaseTarget, Target
from ..exchange import NEVER_SENT, signed
from ..failures import Failure, from_status
from ..providers.common import Json

TRANSFER_SECONDS = 1800.0
"""For one upload or download, which may be hundreds of megabytes."""
FILE_POLL_SECONDS = 1.0
CLOCK_SLACK = 3600.0
"""How far the time that a provider gives a batch may be from the time that we noted for it."""

Result = dict[str, Any]
"""How one request ended: `body` holds its reply as JSON text, or `error` says why it has none, with any `status`."""
UNSENT: Result = {"unsent": True}
"""The provider did not come to the request, and does not bill it."""
_EXPIRED: Result = {"error": "its batch expired before the provider came to the request.", "status": 408}


@dataclass(slots=True)
class Ending:
    """What an ended batch gave."""

    results: dict[str, Result] = field(default_factory=dict)
    """By the requests' names."""
    rest: Result = field(default_factory=lambda: {"error": "its batch ended with no result for it.", "status": 504})
    """Stands for each request that has no result of its own."""
    leftovers: list[str] = field(default_factory=list)
    """The paths of what the provider still stores."""
    is_too_large: bool = False
    """The account's queue had no room for it."""


class BatchApi(ABC):
    """One model's batches at one account. Its methods raise a `Failure`."""

    most_requests = 100_000
    most_bytes: int
    has_tags = True
    """A batch can carry a tag of ours. Without one, only its results show whose it is."""

    def __init__(self, target: Target, api: str, url: str) -> None:
        """`url` is where a direct call would go."""
        self.target, self._api, self._url = target, api, url
        self._base, self._query = target.endpoint.base, dict(target.endpoint.query)
        self.route = (target.account, target.model, url)
        """Requests with the same route may share a batch."""

    @abstractmethod
    def line(self, name: str, body: bytes) -> bytes:
        """A request as a batch holds it."""

    @abstractmethod
    async def create(self, tag: str, lines: list[bytes]) -> str:
        """Submit a batch, and return its id."""

    @abstractmethod
    async def find(self, tag: str, count: int, sent_at: float) -> list[str]:
        """The ids of the batches that may be this one, whose submission was cut off."""

    @abstractmethod
    async def ending(self, batch_id: str) -> Ending | None:
        """None while the batch is at work."""

    @abstractmethod
    async def cancel(self, batch_id: str) -> None: ...

    async def uploads(self, tag: str) -> list[str]:
        """The paths of the files that were uploaded for a batch."""
        return []

    async def delete(self, path: str) -> None:
        try:
            await self._send("DELETE", path)
        except Failure as failure:
            if failure.status != 404:
                raise

    def refusal(self, failure: Failure) -> Result:
        """The result of each request of a batch that could not be submitted."""
        status = failure.status if failure.status and failure.status < 500 else 503
        return self._error(failure.text, status) | {"is_final": True}

    def _error(self, error: Any, status: Any = None) -> Result:
        """A provider may quote the key in an error, and results are stored."""
        return {"error": scrub(json.dumps(error), self.target.endpoint.secrets), "status": status}

    async def _json(self, method: str, path: str, **options: Any) -> Any:
        return await bridge.in_thread(partial(json.loads, await self._send(method, path, **options)))

    async def _lines(self, path: str, read: Callable[[Json], tuple[str, Result]]) -> dict[str, Result]:
        data = await self._send("GET", path)
        return await bridge.in_thread(lambda: dict(read(json.loads(line)) for line in data.splitlines() if line))

    async def _pages(self, path: str, after: str, **query: str) -> AsyncIterator[list[Json]]:
        """A list as OpenAI and Anthropic give it, newest first."""
        while True:
            page = await self._json("GET", path, query=query | {"limit": "100"})
            yield page["data"]
            if not (page.get("has_more") and page["data"]):
                return
            query[after] = page["data"][-1]["id"]

    async def _send(self, method: str, path: str, query: Mapping[str, str] | None = None, **content: Any) -> bytes:
        target = self.target
        headers = dict(target.endpoint.headers)
        if "files" in content:
            del headers["content-type"]
        params = self._query | dict(query or {})
        request = httpx.Request(method, self._base + path, params=params, headers=headers, **content)
        request.extensions["timeout"] = {"connect": target.connect_timeout}
        body = request.read()
        if target.endpoint.signer is not None:
            request.headers.update(await signed(target.endpoint.signer, str(request.url), body))
        try:
            with anyio.fail_after(TRANSFER_SECONDS):
                response = await open_response(request, client=target.config.get("http_client"))
                try:
                    data = await response.aread()
                finally:
                    with anyio.CancelScope(shield=True):
                        await response.aclose()
        except (httpx.RequestError, TimeoutError) as error:
            text = f"its batch API gave no answer ({type(error).__name__}: {error})."
            raise Failure(text, billed=not isinstance(error, NEVER_SENT)) from None
        if response.status_code >= 300:
            failure = from_status(response.status_code, response.headers, data)
            failure.status = response.status_code
            failure.text = f"its batch API refused {method} {path}: {failure.text}"
            raise failure
        return data


class OpenAI(BatchApi):
    most_requests = 50_000
    most_bytes = 200_000_000

    @property
    def _endpoint(self) -> str:
        return "/v1/responses" if self._api == "responses" else "/v1/chat/completions"

    def line(self, name: str, body: bytes) -> bytes:
        return _with({"custom_id": name, "method": "POST", "url": self._endpoint}, "body", body)

    async def create(self, tag: str, lines: list[bytes]) -> str:
        upload = {"file": (f"{tag}.jsonl", b"\n".join([*lines, b""]), "application/jsonl")}
        file = await self._json("POST", "/files", data={"purpose": "batch"}, files=upload)
        while file.get("status") in ("pending", "running"):  # Azure takes no batch until it has read the file.
            await anyio.sleep(FILE_POLL_SECONDS)
            file = await self._json("GET", f"/files/{_part(file['id'])}")
        batch = {"input_file_id": file["id"], "endpoint": self._endpoint, "completion_window": "24h"}
        return str((await self._json("POST", "/batches", json=batch | {"metadata": {"agentflow": tag}}))["id"])

    async def find(self, tag: str, count: int, sent_at: float) -> list[str]:
        async for page in self._pages("/batches", "after"):
            found = [batch["id"] for batch in page if (batch.get("metadata") or {}).get("agentflow") == tag]
            if found or all(batch["created_at"] < sent_at - CLOCK_SLACK for batch in page):
                return found
        return []

    async def uploads(self, tag: str) -> list[str]:
        files = [file async for page in self._pages("/files", "after", purpose="batch") for file in page]
        return [f"/files/{_part(file['id'])}" for file in files if file["filename"] == f"{tag}.jsonl"]

    async def ending(self, batch_id: str) -> Ending | None:
        batch = await self._json("GET", f"/batches/{_part(batch_id)}")
        if batch["status"] not in ("completed", "failed", "expired", "cancelled"):
            return None
        ending = Ending(leftovers=[f"/files/{_part(batch['input_file_id'])}"])
        for file_id in filter(None, (batch.get("output_file_id"), batch.get("error_file_id"))):
            ending.leftovers.append(f"/files/{_part(file_id)}")
            ending.results |= await self._lines(f"/files/{_part(file_id)}/content", self._read)
        if batch["status"] == "failed":
            errors = (batch.get("errors") or {}).get("data") or [{"message": "The batch failed."}]
            ending.rest = self._error(errors[0], 400)
            ending.is_too_large = errors[0].get("code") in ("token_limit_exceeded", "request_limit_exceeded")
        elif batch["status"] != "completed":
            ending.rest = _EXPIRED if batch["status"] == "expired" else UNSENT
        return ending

    def _read(self, line: Json) -> tuple[str, Result]:
        name, response, error = line["custom_id"], line.get("response") or {}, line.get("error") or {}
        if response.get("status_code") == 200:
            return name, {"body": json.dumps(response["body"])}
        if error.get("code") == "batch_expired":
            return name, _EXPIRED
        if error.get("code") == "batch_cancelled":
            return name, UNSENT
        return name, self._error(response.get("body") or error, response.get("status_code"))

    async def cancel(self, batch_id: str) -> None:
        await self._send("POST", f"/batches/{_part(batch_id)}/cancel")


class Azure(OpenAI):
    most_requests = 100_000

    def __init__(self, target: Target, api: str, url: str) -> None:
        super().__init__(target, api, url)
        self._deployment = unquote(urlsplit(url).path.partition("/deployments/")[2].partition("/")[0])
        if api == "responses" and not self._base.endswith("/v1"):
            self._base += "/v1"
            self._query.pop("api-version", None)

    @property
    def _endpoint(self) -> str:
        return "/chat/completions" if self._deployment else super()._endpoint

    def line(self, name: str, body: bytes) -> bytes:
        if self._deployment:  # A direct call names it in the path, which a line does not have.
            body = json.dumps(json.loads(body) | {"model": self._deployment}).encode()
        return super().line(name, body)


class Anthropic(BatchApi):
    most_bytes = 256_000_000
    has_tags = False

    def line(self, name: str, body: bytes) -> bytes:
        return _with({"custom_id": name}, "params", body)

    async def create(self, tag: str, lines: list[bytes]) -> str:
        content = b'{"requests":[%s]}' % b",".join(lines)
        return str((await self._json("POST", "/messages/batches", content=content))["id"])

    async def find(self, tag: str, count: int, sent_at: float) -> list[str]:
        distances: dict[str, float] = {}
        async for page in self._pages("/messages/batches", "after_id"):
            lags = [datetime.fromisoformat(batch["created_at"]).timestamp() - sent_at for batch in page]
            for batch, lag in zip(page, lags, strict=True):
                is_alike = sum(batch["request_counts"].values()) == count and not batch.get("archived_at")
                if is_alike and abs(lag) < CLOCK_SLACK:
                    distances[batch["id"]] = abs(lag)
            if all(lag < -CLOCK_SLACK for lag in lags):
                break
        return sorted(distances, key=distances.__getitem__)

    async def ending(self, batch_id: str) -> Ending | None:
        path = f"/messages/batches/{_part(batch_id)}"
        if (await self._json("GET", path))["processing_status"] != "ended":
            return None
        # Not its `results_url`, because the key goes only to the config's address.
        return Ending(await self._lines(f"{path}/results", self._read), leftovers=[path])

    def _read(self, line: Json) -> tuple[str, Result]:
        name, result = line["custom_id"], line["result"]
        if result["type"] == "succeeded":
            return name, {"body": json.dumps(result["message"])}
        if result["type"] == "errored":
            return name, self._error(result["error"].get("error") or result["error"])
        return name, _EXPIRED if result["type"] == "expired" else UNSENT

    async def cancel(self, batch_id: str) -> None:
        await self._send("POST", f"/messages/batches/{_part(batch_id)}/cancel")


class Gemini(BatchApi):
    """Requests go inline, so nothing is uploaded."""

    most_bytes = 20_000_000
    _STATUSES = {3: 400, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 16: 401}  # noqa: RUF012
    """For the codes of google.rpc.Status. The others are the server's faults."""

    def line(self, name: str, body: bytes) -> bytes:
        return _with({"metadata": {"key": name}}, "request", body)

    async def create(self, tag: str, lines: list[bytes]) -> str:
        model = self._url.removeprefix(self._base).partition(":generateContent")[0]
        requests = b'{"requests":{"requests":[%s]}}' % b",".join(lines)
        content = b'{"batch":%s}' % _with({"displayName": tag}, "inputConfig", requests)
        created = await self._json("POST", f"{model}:batchGenerateContent", content=content)
        return str(created["name"].removeprefix("batches/"))

    async def find(self, tag: str, count: int, sent_at: float) -> list[str]:
        query = {"pageSize": "100"}
        while True:
            page = await self._json("GET", "/batches", query=query)
            found = [batch for batch in page.get("operations", ()) if batch["metadata"].get("displayName") == tag]
            if found or not page.get("nextPageToken"):
                return [batch["name"].removeprefix("batches/") for batch in found]
            query["pageToken"] = page["nextPageToken"]

    async def ending(self, batch_id: str) -> Ending | None:
        path = f"/batches/{_part(batch_id)}"
        batch = await self._json("GET", path)
        state = batch["metadata"].get("state", "").rpartition("_")[2]
        if state not in ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED"):
            return None
        output = batch["metadata"].get("output") or batch.get("response") or {}
        ending = Ending(dict(self._read(output)), leftovers=[path])
        if state == "FAILED":
            ending.rest = self._failed(batch.get("error") or {"message": "The batch failed."})
        elif state != "SUCCEEDED":
            ending.rest = _EXPIRED if state == "EXPIRED" else UNSENT
        return ending

    def _read(self, output: Json) -> Iterator[tuple[str, Result]]:
        for item in output.get("inlinedResponses", {}).get("inlinedResponses", ()):
            if "response" in item:
                yield item["metadata"]["key"], {"body": json.dumps(item["response"])}
            else:
                yield item["metadata"]["key"], self._failed(item["error"])

    def _failed(self, error: Json) -> Result:
        code = error.get("code", 2)
        return UNSENT if code == 1 else self._error(error, self._STATUSES.get(code, 500))

    async def cancel(self, batch_id: str) -> None:
        await self._send("POST", f"/batches/{_part(batch_id)}:cancel", json={})


_APIS: dict[str, type[BatchApi]] = {
    "openai": OpenAI,
    "responses": OpenAI,
    "azure": Azure,
    "anthropic": Anthropic,
    "google": Gemini,
}


def api_class_of(target: BaseTarget) -> type[BatchApi]:
    """Raises a `ConfigError` for a model that has no batch API."""
    provider = target.endpoint.api_type if isinstance(target, Target) else "a model client of the program's own"
    if provider not in _APIS:
        raise ConfigError(
            f"With batch_api=True, every model needs the batch API of OpenAI, Azure, Anthropic or Gemini, "
            f"and {target.model!r} ({provider}) has none of those."
        )
    return _APIS[provider]


def _with(head: Json, key: str, encoded: bytes) -> bytes:
    """`head` as JSON, with one more key whose value is JSON already."""
    return b'%s,"%s":%s}' % (json.dumps(head).encode()[:-1], key.encode(), encoded)


def _part(name: str) -> str:
    return quote(name, safe="")
