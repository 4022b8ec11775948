"""Scripted models behind a loopback Chat Completions endpoint, agents that use them, and a keyboard."""

import asyncio
import inspect
import json
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import agentflow

PRICE = [1.0, 2.0]
CALL_COST = 0.12
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


def tool_calls(*pairs):
    """A reply that calls tools, from (name, arguments) pairs. Arguments that are a str go as they are."""
    made = []
    for number, (name, arguments) in enumerate(pairs):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        made.append({"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": text}})
    return {"content": None, "tool_calls": made}


def entry(sender, recipient, message="hi", **keys):
    return {"sender": sender, "recipient": recipient, "message": message, "max_turns": 1, "silent": True} | keys


def contents(result):
    return [message.get("content") for message in result.chat_history]


def paid(result):
    return round(result.cost["usage_excluding_cached_inference"]["total_cost"], 6)


async def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        outcome = condition()
        if inspect.isawaitable(outcome):
            outcome = await outcome
        if outcome:
            return outcome
        await asyncio.sleep(0.01)
    raise AssertionError(f"{condition} did not come true")


class Lab:
    """A scripted reply is text, a message dict, an HTTP status, or a function of the request that gives one.

    A function at the end of a script answers for ever. Past its script, model `m` answers `m(<last message>)`.
    """

    def __init__(self, monkeypatch=None):
        self.requests = defaultdict(list)
        self.closing = threading.Event()
        self._scripts = defaultdict(deque)
        self._lock = threading.Lock()
        self._monkeypatch = monkeypatch
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.lab = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def config(self, model, *replies):
        self._scripts[model] = deque(replies)
        return {"model": model, "base_url": self.url, "api_key": "lab-secret-key", "price": PRICE}

    def bot(self, name, *replies, **options):
        defaults = {"system_message": f"You are {name}.", "llm_config": {"config_list": [self.config(name, *replies)]}}
        return self.plain(name, **defaults | options)

    def plain(self, name, **options):
        return agentflow.ConversableAgent(name, **{"llm_config": False, "human_input_mode": "NEVER"} | options)

    def keyboard(self, *lines):
        waiting = deque(lines)
        self._monkeypatch.setattr("builtins.input", lambda prompt="": waiting.popleft())

    def hang(self, request):
        """A reply that comes only when the test is over."""
        self.closing.wait(60)
        return "too late"

    @property
    def calls(self):
        with self._lock:
            return sum(len(seen) for seen in self.requests.values())

    def reply_to(self, request):
        model = request["model"]
        with self._lock:
            self.requests[model].append(request)
            script = self._scripts[model]
            if not script:
                return f"{model}({request['messages'][-1].get('content')})"
            step = script[0] if callable(script[0]) and len(script) == 1 else script.popleft()
        return step(request) if callable(step) else step


class _Server(ThreadingHTTPServer):
    request_queue_size = 2048


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError, json.JSONDecodeError):  # the client was cancelled or killed
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.lab.reply_to(request)
        if isinstance(reply, int):
            return self.respond(json.dumps({"error": {"message": f"scripted {reply}"}}), status=reply)
        message = {"role": "assistant"} | ({"content": reply} if isinstance(reply, str) else reply)
        finish = message.pop("finish_reason", "stop")
        common = {"id": "lab", "model": request["model"]}
        if not request.get("stream"):
            choices = [{"index": 0, "message": message, "finish_reason": finish}]
            return self.respond(json.dumps(common | {"choices": choices, "usage": USAGE}))
        text = message.get("content") or ""
        deltas = [{"content": text[start : start + 4]} for start in range(0, len(text), 4)]
        deltas += [{"tool_calls": [call | {"index": n}]} for n, call in enumerate(message.get("tool_calls", ()))]
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": USAGE})
        body = "".join(f"data: {json.dumps(common | chunk)}\n\n" for chunk in chunks)
        return self.respond(body + "data: [DONE]\n\n", kind="text/event-stream")

    def respond(self, text, status=200, kind="application/json"):
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(body)
