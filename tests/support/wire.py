"""A loopback server and proxy that report on their connections. The path starts with how a request is answered."""

import gzip
import json
import select
import socket
import socketserver
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit


class WireServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tls = tls
        self.port = self.server_address[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.seen = []
        self.accepted = 0
        self.unused = 0
        """How many connections were closed with no request made on them."""
        self.open = set()
        self.together = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_request(self):
        connection, address = super().get_request()
        self.accepted += 1
        self.open.add(address)
        return connection, address

    def finish_request(self, connection, address):
        try:
            with (
                suppress(OSError),
                self.tls.wrap_socket(connection, server_side=True) if self.tls else connection as peer,
            ):
                super().finish_request(peer, address)
        finally:
            self.open.discard(address)


def tls_for(authority, host="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(host).configure_cert(context)
    return context


def completion(text):
    choice = {"message": {"content": text}, "finish_reason": "stop"}
    return json.dumps({"choices": [choice], "usage": {"prompt_tokens": len(text)}}).encode()


def token(text):
    return f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        finally:
            self.server.unused += not hasattr(self, "path")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = request["messages"][-1]["content"] if "messages" in request else ""
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append({"target": self.path, "headers": headers, "body": body})
        getattr(self, "answer_" + urlsplit(self.path).path.split("/")[1])(completion(body))

    def do_CONNECT(self):
        self.server.seen.append({"target": self.path, "headers": {n.lower(): v for n, v in self.headers.items()}})
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as onward:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: onward, onward: self.connection}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)

    def respond(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def answer_echo(self, body):
        self.respond(body)

    def answer_together(self, body):
        self.server.together.wait(30)
        self.respond(body)

    def answer_gzip(self, body):
        self.respond(gzip.compress(body), Content_Encoding="gzip")

    def answer_redirect(self, body):
        self.respond(json.dumps("moved").encode(), 307, Location="/echo/chat/completions")

    def answer_deny(self, body):
        self.respond(b"", 401)

    def answer_limited(self, body):
        if len(self.server.seen) == 1:
            return self.respond(b"{}", 429, Retry_After_Ms=300)
        return self.respond(body)

    def answer_hang(self, body):
        self.close_connection = True
        self.rfile.read(1)

    def answer_half(self, body):
        self.respond(token("half"), Content_Length=1000, Content_Type="text/event-stream")
        self.answer_hang(body)

    def answer_cut(self, body):
        self.close_connection = True
        self.respond(body, Content_Length=len(body) + 1)

    def answer_flood(self, body):
        self.respond(body, Content_Length=10**6)
        self.answer_hang(body)

    def answer_drop(self, body):
        self.close_connection = True
