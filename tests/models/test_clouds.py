"""Bedrock, Vertex AI and keys that are functions, on a loopback stand-in."""

import json
import os
import re
import socket
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import botocore.session
import pytest
import trustme
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.validate import validate_parameters
from pydantic import create_model

from agentflow import AgentflowError, ConfigError, ConversableAgent, File, ModelAccessDenied, ModelUnavailable
from tests.models.calling import ADD, HI, Watcher, ask, ask_twice, attempts, error, request_for
from tests.models.test_files import PDF, PNG, WAV, encoded
from tests.models.vendors import Vendor

pytestmark = pytest.mark.anyio

CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
AWS = {"aws_access_key": "AKIDEXAMPLE", "aws_secret_key": "the-secret-half", "aws_region": "eu-west-1"}
USAGE = {"inputTokens": 70, "cacheReadInputTokens": 30, "outputTokens": 10}
THOUGHT = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "signed"}}}
CALL = {"toolUse": {"toolUseId": "t1", "name": "add", "input": {"a": 1}}}
EVENTS = [
    ("messageStart", {"role": "assistant"}),
    ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"reasoningContent": {"text": "Hm."}}}),
    ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"reasoningContent": {"signature": "signed"}}}),
    ("contentBlockDelta", {"contentBlockIndex": 1, "delta": {"text": "Add"}}),
    ("contentBlockDelta", {"contentBlockIndex": 1, "delta": {"text": "ing."}}),
    ("contentBlockStart", {"contentBlockIndex": 2, "start": {"toolUse": {"toolUseId": "t1", "name": "add"}}}),
    ("contentBlockDelta", {"contentBlockIndex": 2, "delta": {"toolUse": {"input": '{"a"'}}}),
    ("contentBlockDelta", {"contentBlockIndex": 2, "delta": {"toolUse": {"input": ": 1}"}}}),
    ("messageStop", {"stopReason": "tool_use"}),
    ("metadata", {"usage": USAGE}),
]


def frame(name, payload, kind="event"):
    fields = {":message-type": kind, f":{kind}-type": name}
    headers = b"".join(
        struct.pack(f"!B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode()) for k, v in fields.items()
    )
    data = json.dumps(payload).encode()
    message = struct.pack("!II", 16 + len(headers) + len(data), len(headers))
    message += struct.pack("!I", zlib.crc32(message)) + headers + data
    return message + struct.pack("!I", zlib.crc32(message))


class Cloud(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["content-length"]))
        self.server.seen.append(self)
        kind, data = "application/json", json.dumps(self.answer()).encode()
        if self.path.endswith("converse-stream"):
            kind, data = "application/vnd.amazon.eventstream", self.server.frames
        self.send_response(200)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(data)

    def answer(self):
        if self.path == "/token":
            return {"access_token": "the-access-token", "expires_in": 3600}
        if self.path.endswith("rawPredict"):
            usage = {"input_tokens": 1, "output_tokens": 1}
            return {"content": [{"type": "text", "text": "ok"}], "stop_reason": "end_turn", "usage": usage}
        if self.path.endswith("generateContent"):
            candidate = {"content": {"parts": [{"text": "ok"}]}, "finishReason": "STOP"}
            return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 1, "candidatesTokenCount": 1}}
        message = {"content": [THOUGHT, {"text": "Adding."}, CALL]}
        return {"output": {"message": message}, "stopReason": "tool_use", "usage": USAGE}

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """The clouds' libraries get no credentials of this machine's, and can reach no other address."""
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "CLOUD_ML_")) or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    look_up = socket.getaddrinfo

    def checked(host, *args, **kwargs):
        assert host in ("127.0.0.1", b"127.0.0.1")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", checked)


@pytest.fixture
def cloud():
    with ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.seen, server.frames = [], b"".join(frame(*event) for event in EVENTS)
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.config = {"base_url": server.url, "price": [1, 2], "stream": False, "max_retries": 0}
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        yield server
        server.shutdown()


def is_signed(cloud, seen, secret):
    names = seen.headers["authorization"].partition("SignedHeaders=")[2].partition(",")[0].split(";")
    request = AWSRequest("POST", cloud.url + seen.path, {name: seen.headers[name] for name in names}, seen.body)
    request.context["timestamp"] = seen.headers["x-amz-date"]
    auth = SigV4Auth(Credentials("", secret), "bedrock", "eu-west-1")
    signature = auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)
    return seen.headers["authorization"].endswith(f"Signature={signature}")


@pytest.mark.parametrize(("api_type", "stream"), [("bedrock", False), ("bedrock", True), ("anthropic", False)])
async def test_a_signed_tool_loop_on_bedrock(cloud, api_type, stream):
    config = cloud.config | AWS | {"api_type": api_type, "model": CLAUDE, "stream": stream, "topP": 0.5, "tools": [ADD]}
    messages, watcher = [{"role": "system", "content": "Be brief."}, *HI], Watcher()
    reply, _ = await ask_twice(config, messages, on_event=watcher, response_format=create_model("Nothing"))
    assert (reply.message["content"], reply.usage.prompt_tokens, reply.usage.cache_read_tokens) == ("Adding.", 100, 30)
    assert watcher.tokens == (["Add", "ing."] * 2 if stream else [])
    shape = botocore.session.Session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape
    for seen in cloud.seen:
        body = json.loads(seen.body)
        validate_parameters(body | {"modelId": CLAUDE}, shape)
        assert unquote(seen.path).startswith(f"/model/{CLAUDE}/converse") and is_signed(cloud, seen, "the-secret-half")
    assert body["messages"][1]["content"] == [THOUGHT, {"text": "Adding."}, CALL]
    assert body["messages"][2]["content"][0]["toolResult"]["toolUseId"] == "t1"
    assert body["inferenceConfig"] == {"topP": 0.5, "maxTokens": 64_000}


@pytest.mark.parametrize("end", [b"", frame("modelStreamErrorException", {"message": "no"}, "exception"), b"x" * 40])
async def test_a_stream_that_breaks_off_is_an_error(cloud, end):
    cloud.frames = b"".join(frame(*event) for event in EVENTS[:4]) + end
    with pytest.raises(ModelUnavailable):
        await ask(cloud.config | AWS | {"api_type": "bedrock", "model": CLAUDE, "stream": True})


async def test_the_environments_credentials_go_only_to_the_address_in_its_own_variable(cloud, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "from-the-environment")
    config = cloud.config | {"api_type": "bedrock", "model": CLAUDE, "aws_region": "eu-west-1"}
    await ask(config)
    await ask(cloud.config | {"api_type": "google_vertex", "model": "gemini-2.5-pro", "project_id": "p"})
    assert [seen.headers["authorization"] for seen in cloud.seen] == [None, None]
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", cloud.url)
    await ask(config)
    assert is_signed(cloud, cloud.seen[-1], "from-the-environment")


def key_file(cloud):
    key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    account = {"type": "service_account", "project_id": "mine", "client_email": "a@b.test", "private_key": key}
    Path("key.json").write_text(json.dumps(account | {"token_uri": f"{cloud.url}/token"}))
    return os.path.abspath("key.json")


async def test_a_service_account_serves_gemini_and_claude_with_one_token(cloud):
    config = cloud.config | {"google_application_credentials": key_file(cloud), "location": "europe-west4"}
    for api_type, model in (("google", "gemini-2.5-pro"), ("anthropic", "claude-sonnet-4-5@20250929")):
        assert (await ask(config | {"api_type": api_type, "model": model})).message["content"] == "ok"
    _, gemini, claude = cloud.seen
    place = "/v1/projects/mine/locations/europe-west4/publishers"
    assert gemini.path == f"{place}/google/models/gemini-2.5-pro:generateContent"
    assert claude.path == f"{place}/anthropic/models/claude-sonnet-4-5@20250929:rawPredict"
    assert {gemini.headers["authorization"], claude.headers["authorization"]} == {"Bearer the-access-token"}
    assert json.loads(claude.body).keys() == {"anthropic_version", "stream", "messages", "max_tokens"}


async def test_the_clouds_own_addresses_get_the_default_credentials(cloud, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "from-the-environment")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key_file(cloud))
    for config, host in [
        ({"api_type": "bedrock", "aws_region": "eu-west-1"}, "bedrock-runtime.eu-west-1.amazonaws.com"),
        ({"api_type": "google_vertex", "project_id": "mine"}, "aiplatform.googleapis.com"),
        ({"api_type": "google", "project_id": "mine", "location": "us-west1"}, "us-west1-aiplatform.googleapis.com"),
        ({"api_type": "anthropic", "gcp_project_id": "mine", "gcp_region": "eu"}, "aiplatform.eu.rep.googleapis.com"),
    ]:
        request = await request_for({"model": "m"} | config)
        assert request.url.host == host
        assert re.search("Credential=AKIDEXAMPLE|Bearer the-access-token", request.headers["authorization"])
        assert not re.search(b"mine|west|region", request.content)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"api_type": "bedrock"}, "`aws_region`"),
        ({"api_type": "bedrock", "aws_region": "other.test/"}, "not a valid"),
        ({"api_type": "bedrock", "aws_access_key_id": "a"}, "'aws_access_key'"),
        ({"api_type": "bedrock", "aws_region": "eu-west-1", "aws_access_key": "a"}, "go together"),
        ({"api_type": "google_vertex"}, "`project_id`"),
    ],
)
async def test_what_a_cloud_lacks_is_named(config, words):
    with pytest.raises(ConfigError, match=words):
        await request_for({"model": "m"} | config)


@pytest.mark.parametrize("name", ["openai", "anthropic", "google", "azure"])
async def test_a_key_may_be_a_function_and_is_hidden_like_any_other(name):
    with Vendor(name, "ok", lambda _: error(401, f"{vendor.key} has expired")) as vendor:
        config = vendor.config(api_key=lambda: vendor.key)
        assert (await ask(config)).message["content"] == "ok"
        vendor.key = "a-newer-key"
        with pytest.raises(ModelAccessDenied, match=r"\[hidden\] has expired"):
            await ask(config)


async def test_a_key_function_that_fails_costs_nothing_and_moves_on():
    async def locked():
        raise PermissionError("The vault is locked.")

    with Vendor("openai") as vendor:
        reply = await ask([vendor.config(api_key=locked), vendor.config()], store="runs.db")
    assert (reply.config_index, await attempts()) == (1, ["failed", "paid"])


async def test_files_in_messages_and_results_are_blocks_on_bedrock(cloud):
    files = [File(PNG), File(PDF), File(WAV)]

    def add(a: int) -> list:
        """Add."""
        return files

    config = cloud.config | AWS | {"api_type": "bedrock", "model": CLAUDE}
    with pytest.raises(AgentflowError, match="no answer in 1 rounds"):
        await ConversableAgent("bot", llm_config=config, functions=[add]).a_ask(["Look.", *files], max_tool_rounds=1)
    body = json.loads(cloud.seen[-1].body)
    shape = botocore.session.Session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape
    validate_parameters(body | {"modelId": CLAUDE}, shape)
    blocks = [part for message in body["messages"] for block in message["content"] for part in block.items()]
    sent = [(kind, block["format"], block["source"]["bytes"]) for kind, block in blocks if "source" in block]
    wanted = [("image", "png", encoded(PNG)), ("document", "pdf", encoded(PDF)), ("audio", "wav", encoded(WAV))]
    assert sent == wanted * 2
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "user"]
