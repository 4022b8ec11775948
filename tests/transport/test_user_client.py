import asyncio
import inspect
import ssl
import threading

import httpx
import httpx2
import pytest

from agentflow import ConfigError, ModelError, ModelUnavailable
from tests.support.exchanges import check_cancelling, fetch, fetch_sync
from tests.support.lab import eventually
from tests.support.programs import free_port
from tests.support.wire import completion

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def library(request):
    return request.param


@pytest.fixture(params=["AsyncClient", "Client", "AsyncHTTPTransport", "HTTPTransport"])
async def client(request, library, authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    client = getattr(library, request.param)(verify=context)
    yield client
    closing = client.aclose() if hasattr(client, "aclose") else client.close()
    if inspect.isawaitable(closing):
        await closing


async def test_is_used_with_its_own_trust_and_stays_open(client, tls_server):
    for _ in range(2):
        assert await fetch(f"{tls_server.url}/gzip", client, body="héllo") == "héllo"
    assert tls_server.seen[0]["headers"]["authorization"] == "Bearer sk-secret"


async def test_serves_one_sync_call_after_another(client, server):
    for _ in range(3):
        assert fetch_sync(f"{server.url}/echo", client) == "hello"
        await eventually(lambda: not server.open)


async def test_does_not_stall_the_loop(client, server):
    server.together = threading.Barrier(10)
    assert await asyncio.gather(*(fetch(f"{server.url}/together", client) for _ in range(10))) == ["hello"] * 10


@pytest.mark.parametrize("how", ["anyio", "asyncio"])
@pytest.mark.parametrize("path", ["/hang", "/half"])
async def test_cancelling_leaves_nothing_behind(client, tls_server, path, how):
    await check_cancelling(tls_server, path, how, client)


async def test_failures_are_httpx_errors(client, server):
    with pytest.raises(ModelUnavailable, match="ConnectError"):
        await fetch(f"http://127.0.0.1:{free_port()}/echo", client)
    with pytest.raises(ModelUnavailable, match="RemoteProtocolError"):
        await fetch(f"{server.url}/cut", client)


async def test_a_clients_settings_apply_except_following_redirects(library, server):
    settings = {"headers": {"X-Team": "blue", "Authorization": "theirs"}, "params": {"team": "1"}}
    async with library.AsyncClient(follow_redirects=True, **settings) as client:
        with pytest.raises(ModelError, match="307"):
            await fetch(f"{server.url}/redirect?api-version=2", client)
    [seen] = server.seen
    assert seen["target"] == "/redirect/chat/completions?team=1&api-version=2"
    assert (seen["headers"]["x-team"], seen["headers"]["authorization"]) == ("blue", "Bearer sk-secret")


@pytest.mark.parametrize(("settings", "read"), [({}, None), ({"timeout": 7}, 7)])
async def test_a_clients_timeout_applies_only_if_it_was_chosen(library, settings, read):
    def tell(request):
        return library.Response(200, content=completion(str(request.extensions["timeout"].get("read"))))

    with library.Client(transport=library.MockTransport(tell), **settings) as client:
        assert await fetch("http://127.0.0.1:1/", client) == str(read)


async def test_a_closed_client_or_another_object_is_a_clear_error(library, server):
    with library.Client() as closed:
        pass
    with pytest.raises(ConfigError, match="has been closed"):
        await fetch(f"{server.url}/echo", closed)
    with pytest.raises(ConfigError, match=r"http_client.*not dict"):
        await fetch(f"{server.url}/echo", {})
