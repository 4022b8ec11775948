"""Which proxy and which authorities a call would use. A real call could show neither without leaving loopback."""

import ssl
import sys

import httpx
import pytest
import trustme
import truststore
from hypothesis import given
from hypothesis import strategies as st

from agentflow import ModelUnavailable
from agentflow._http import environment
from agentflow._http.environment import _is_exempt, proxy_for
from tests.support.exchanges import fetch
from tests.support.wire import WireServer, tls_for

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("kind", [ssl.SSLContext, truststore.SSLContext], ids=["openssl", "system verifier"])
async def test_the_authorities_of_the_system_are_trusted(kind, tls_server, trusted, monkeypatch):
    """On Linux both kinds find the system's file through SSL_CERT_FILE, which stands in for it here."""
    systems = [sys.platform] if kind is truststore.SSLContext else []
    monkeypatch.setattr(environment, "_SYSTEMS_WITH_A_VERIFIER", systems)
    context = environment._system_context.__wrapped__()
    assert type(context) is kind
    monkeypatch.setattr("agentflow._http.ssl_context", lambda: context)
    assert await fetch(f"{tls_server.url}/echo") == "hello"
    with WireServer(tls_for(trustme.CA())) as stranger, pytest.raises(ModelUnavailable, match="ConnectError"):
        await fetch(f"{stranger.url}/echo")


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_direct"),
    [
        *((f"http://{host}", "", True) for host in ("127.8.0.1", "[::1]", "0.0.0.0", "LOCALHOST.", "a.localhost")),
        *((f"http://{host}", "", False) for host in ("127.0.0.1.test", "localhost.test", "10.1.2.3")),
        *(("http://10.1.2.3:81", rule, True) for rule in ("*", "10.1.2.3", "a.test, 10.0.0.0/8", "10.1.2.3:81")),
        ("https://model.test", "", True),
    ],
)
def test_which_urls_take_the_http_proxy(url, no_proxy, is_direct, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(httpx.URL(url)) is None) is is_direct


@pytest.mark.parametrize(
    ("url", "rules", "exempt"),
    [
        ("https://api.corp.test", "corp.test", True),
        ("https://api.corp.test", ".corp.test", True),
        ("https://api.corp.test", "*.CORP.test", True),
        ("https://api.corp.test", "corp.test:443", True),
        ("https://api.corp.test", "corp.test:80", False),
        ("https://notcorp.test", "corp.test,*.corp.test", False),
        ("http://[::1]:8000", "localhost,::1", True),
        ("http://[::1]:8000", "[::1]", True),
        ("http://10.1.2.3", "10.0.0.0/16", False),
    ],
)
def test_no_proxy_rules(url, rules, exempt):
    assert _is_exempt(httpx.URL(url), rules) is exempt


@given(st.text(), st.text())
def test_a_rule_holds_whatever_is_listed_around_it(before, after):
    assert _is_exempt(httpx.URL("https://api.corp.test"), f"{before},corp.test,{after}")
