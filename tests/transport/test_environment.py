import base64
import os
import ssl

import pytest
import trustme

from agentflow import ConfigError, ModelUnavailable
from tests.support.exchanges import fetch
from tests.support.wire import WireServer, tls_for

pytestmark = pytest.mark.anyio


class TestCertificates:
    async def test_an_unknown_authority_is_refused(self, tls_server):
        with pytest.raises(ModelUnavailable, match=r"(?i)ConnectError.*certificate"):
            await fetch(f"{tls_server.url}/echo")
        assert not tls_server.seen

    async def test_a_certificate_for_another_host_is_refused(self, authority, trusted):
        with (
            WireServer(tls_for(authority, "other.test")) as server,
            pytest.raises(ModelUnavailable, match="ConnectError"),
        ):
            await fetch(f"{server.url}/echo")
        assert not server.seen

    async def test_ssl_cert_file_as_people_save_it(self, tls_server, authority, tmp_path, monkeypatch):
        text = "\ufeff# Société\n" + (trustme.CA().cert_pem.bytes() + authority.cert_pem.bytes()).decode()
        (tmp_path / "bundle.pem").write_text(text, encoding="utf-8", newline="\r\n")
        monkeypatch.setenv("SSL_CERT_FILE", "bundle.pem")
        assert await fetch(f"{tls_server.url}/echo") == "hello"

    async def test_ssl_cert_dir_also_beside_a_file(self, tls_server, authority, tmp_path, monkeypatch):
        (tmp_path / "certs" / "java").mkdir(parents=True)
        authority.cert_pem.write_to_path(tmp_path / "certs" / "ours.crt")
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "certs"))
        assert await fetch(f"{tls_server.url}/echo") == "hello"
        trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other.pem"))
        assert await fetch(f"{tls_server.url}/echo") == "hello"

    async def test_a_replaced_file_is_read_again(self, tls_server, trusted):
        assert await fetch(f"{tls_server.url}/echo") == "hello"
        trustme.CA().cert_pem.write_to_path("ca.pem")
        os.utime("ca.pem", (1, 1))
        with pytest.raises(ModelUnavailable, match="ConnectError"):
            await fetch(f"{tls_server.url}/echo")

    async def test_a_self_signed_certificate_works_only_once_trusted(self, tmp_path, monkeypatch):
        with WireServer(self_signed(tmp_path / "own.pem")) as server:
            with pytest.raises(ModelUnavailable, match="ConnectError"):
                await fetch(f"{server.url}/echo")
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "own.pem"))
            assert await fetch(f"{server.url}/echo") == "hello"

    @pytest.mark.parametrize(
        "content", [None, "no pem", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----"]
    )
    async def test_a_bad_file_is_named(self, tls_server, server, tmp_path, monkeypatch, content):
        if content:
            (tmp_path / "bad.pem").write_text(content)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "bad.pem"))
        with pytest.raises(ConfigError, match="SSL_CERT_FILE"):
            await fetch(f"{tls_server.url}/echo")
        assert await fetch(f"{server.url}/echo") == "hello"


def self_signed(path):
    """What `openssl req -x509` makes: one certificate that is both the authority and the server's."""
    import datetime
    import ipaddress

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=own")
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2090, 1, 1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + certificate.public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


class TestProxies:
    """Only the proxy sees the name model.test, so it is never looked up."""

    @pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
    async def test_plain_requests_go_to_the_proxy(self, proxy, monkeypatch, variable):
        monkeypatch.setenv(variable, f"127.0.0.1:{proxy.port}")
        assert await fetch("http://model.test/echo") == "hello"
        assert [seen["target"] for seen in proxy.seen] == ["http://model.test/echo/chat/completions"]

    async def test_tls_is_tunnelled_and_each_side_sees_only_its_secret(self, authority, trusted, proxy, monkeypatch):
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@127.0.0.1:{proxy.port}")
        with WireServer(tls_for(authority, "model.test")) as server:
            assert await fetch(f"https://model.test:{server.port}/echo") == "hello"
        [tunnel], [inside] = proxy.seen, server.seen
        assert tunnel["headers"]["proxy-authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
        assert "authorization" not in tunnel["headers"]
        assert "proxy-authorization" not in inside["headers"]

    async def test_the_proxy_itself_may_use_tls(self, tls_server, trusted, monkeypatch):
        monkeypatch.setenv("HTTP_PROXY", tls_server.url)
        assert await fetch("http://model.test/echo") == "hello"
        assert len(tls_server.seen) == 1

    @pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
    async def test_loopback_goes_through_no_proxy(self, server, proxy, monkeypatch, host):
        monkeypatch.setenv("ALL_PROXY", proxy.url)
        assert await fetch(f"http://{host}:{server.port}/echo") == "hello"
        assert (len(server.seen), proxy.seen) == (1, [])

    async def test_a_bad_proxy_is_named_without_its_password(self, monkeypatch):
        monkeypatch.setenv("HTTP_PROXY", "ftp://me:hunter2@127.0.0.1:1")
        with pytest.raises(ConfigError, match="HTTP_PROXY") as caught:
            await fetch("http://model.test/echo")
        assert "hunter2" not in str(caught.value)
