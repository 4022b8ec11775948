import base64
import itertools
import json
import os
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import chat, gemini, messages, responses
from .common import Broken, Raw, Said

# The API, a model and the base URL's path.
_VENDORS = {
    "openai": (chat, "gpt-4o", "/v1"),
    "responses": (responses, "gpt-5.2", "/v1"),
    "azure": (chat, "my-deployment", ""),
    "anthropic": (messages, "claude-sonnet-4-5", ""),
    "google": (gemini, "gemini-3-pro-preview", ""),
    "google_openai": (chat, "gemini-3-pro-preview", "/v1beta/openai"),
    "openrouter": (chat, "some/model", "/api/v1"),
    "deepseek": (chat, "deepseek-reasoner", ""),
    "groq": (chat, "llama-3.3-70b-versatile", "/openai/v1"),
    "mistral": (chat, "mistral-large-latest", "/v1"),
    "together": (chat, "meta-llama/Llama-3.3-70B-Instruct-Turbo", "/v1"),
    "cerebras": (chat, "gpt-oss-120b", "/v1"),
    "cohere": (chat, "command-a-03-2025", "/compatibility/v1"),
    "ollama": (chat, "llama3.2", "/v1"),
    "vllm": (chat, "qwen3", "/v1"),
    "llama.cpp": (chat, "smollm2", "/v1"),
}
ALL = list(_VENDORS)
NATIVE_APIS = ["openai", "responses", "anthropic", "google"]


class Vendor:
    """Gives its `script` in order, then what `otherwise` gives.

    A step is text, a `Said`, a `Raw`, None to hang up, or a function from the `Seen` request to one of those.
    """

    def __init__(self, name, *script, model=None):
        self.name, (self.api, usual_model, self.root) = name, _VENDORS[name]
        self.model = model or usual_model
        self.key = f"sk-secret-{os.urandom(4).hex()}"  # also keeps its limits apart from an earlier user of the port
        self.script, self.otherwise = deque(script), "fine"
        self.seen, self.broken, self.signatures = [], [], set()
        self.closing, self.lock = threading.Event(), threading.Lock()
        self._numbers = itertools.count()
        self._server = None

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.vendor = self
        threading.Thread(target=self._server.serve_forever, args=(0.002,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
        assert not self.broken

    def config(self, **more):
        url = f"http://127.0.0.1:{self._server.server_port if self._server else 1}{self.root}"
        entry = {"api_type": self.name, "model": self.model, "base_url": url, "api_key": self.key, "price": [1, 2]}
        return entry | ({"api_version": "2024-10-21"} if self.name == "azure" else {}) | more

    def new_id(self):
        return f"{self.name[:3]}{next(self._numbers):06}"

    def sign(self):
        signature = base64.b64encode(f"signed by {self.name} {self.new_id()}".encode()).decode()
        self.signatures.add(signature)
        return signature

    def serve(self, method, path, headers, content):
        return self.respond(path, headers, json.loads(content))

    def respond(self, path, headers, body):
        try:
            seen = self.api.read(self, path, headers, body)
        except Broken as rule:
            self.broken.append((rule, body))
            return Raw({"error": {"message": str(rule)}}, 400)
        seen.path, seen.headers = path, headers
        self.seen.append(seen)
        step = self.script.popleft() if self.script else self.otherwise
        step = step(seen) if callable(step) else step
        return self.raw(seen, step) if isinstance(step, str | Said) else step

    def raw(self, seen, said):
        body = self.api.write(self, seen, Said(said) if isinstance(said, str) else said)
        return Raw(body, kind="text/event-stream" if isinstance(body, bytes) else "application/json")


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(content := self.rfile.read(length)) < length:
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        raw = self.server.vendor.serve(self.command, self.path, headers, content)
        if raw is None:
            self.close_connection = True
            return
        body = json.dumps(raw.body) if isinstance(raw.body, dict | list) else raw.body
        body = body.encode() if isinstance(body, str) else body
        framing = {"Content-Length": len(body)} if isinstance(body, bytes) else {"Connection": "close"}
        self.send_response(raw.status)
        for name, value in ({"Content-Type": raw.kind, "X-Request-Id": "req-77"} | framing | raw.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        for chunk in [body] if isinstance(body, bytes) else body:
            self.wfile.write(chunk)

    do_GET = do_DELETE = do_POST
