"""A stand-in for the server on 127.0.0.1, whose replies a test writes byte by byte."""

from __future__ import annotations

import json
import queue
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from serve.browser import PATIENCE_SECONDS
from serve.server import Server

PREFIX = "/behind/a/proxy"
MODELS = ["base", "<b>an  adapter</b>"]


def event(**fields: Any) -> bytes:
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def delta(**fields: str) -> bytes:
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": None}])


class Exchange(BaseHTTPRequestHandler):
    """A POST is handed to the test, and stays open until the test ends it."""

    server: Puppet
    timeout = PATIENCE_SECONDS
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self.path == PREFIX + "/v1/models":
            self.answer(200, json.dumps({"data": [{"id": name} for name in MODELS]}).encode())
        elif self.path.startswith(PREFIX):
            real = self.server.real.request("GET", self.path.removeprefix(PREFIX))
            self.answer(real.status, real.body, real.headers.items())
        else:
            self.answer(404)

    def do_POST(self) -> None:
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.is_over = threading.Event()
        self.server.exchanges.put(self)
        self.is_over.wait()

    def log_message(self, *_: Any) -> None:
        pass

    def answer(self, status: int, body: bytes = b"", headers: Any = ()) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def accept(self, *events: bytes) -> Exchange:
        self.answer(200, b"".join(events), [("Content-Type", "text/event-stream")])
        return self

    def write(self, content: bytes) -> None:
        self.wfile.write(content)

    def conclude(self, reason: str = "stop", **fields: Any) -> None:
        self.write(event(choices=[{"delta": {}, "finish_reason": reason}], **fields) + b"data: [DONE]\n\n")
        self.hang_up()

    def refuse(self, status: int, body: bytes) -> None:
        self.answer(status, body)
        self.hang_up()

    def hang_up(self) -> None:
        self.is_over.set()

    def client_leaves(self) -> bool:
        try:
            return self.connection.recv(1, socket.MSG_PEEK) == b""
        except ConnectionResetError:
            return True


class Puppet(ThreadingHTTPServer):
    """The page's files and their headers come from a real server."""

    def __init__(self, real: Server) -> None:
        super().__init__(("127.0.0.1", 0), Exchange)
        self.real = real
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}/"
        self.exchanges: queue.Queue[Exchange] = queue.Queue()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def next_exchange(self) -> Exchange:
        return self.exchanges.get(timeout=PATIENCE_SECONDS)

    def close(self) -> None:
        self.shutdown()
        self.server_close()
