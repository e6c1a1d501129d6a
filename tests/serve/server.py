"""A real `infer serve` on a free port of 127.0.0.1, and plain ways to talk to it."""

from __future__ import annotations

import contextlib
import http.client
import json
import math
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cli.tiny import LLAMA, InferTest, parse_json

from support.programs import TIMEOUT_SECONDS, Argument, command

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LONG_CONTEXT = ("-c", 1_000_000)
ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}  # under LONG_CONTEXT, it outlasts any test


def wait_until(condition: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out waiting until {what}")
        time.sleep(0.01)
    return result


def log_softmax(row: list[float]) -> list[float]:
    total = math.log(math.fsum(map(math.exp, row)))
    return [logit - total for logit in row]


def literal(text: str) -> str:
    """A grammar under which the tiny models say just this, in tokens of a byte or a few."""
    return "root ::= " + json.dumps(text, ensure_ascii=False)


def parse_events(body: bytes) -> list[Any]:
    """The objects of a whole stream."""
    *events, done, rest = (event for event in body.decode().split("\n\n") if event != ":")
    assert (done, rest) == ("data: [DONE]", ""), body[-500:]
    assert all(event.startswith("data: {") and len(event.splitlines()) == 1 for event in events)
    return [parse_json(event.removeprefix("data: ")) for event in events]


@dataclass(frozen=True)
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        return parse_json(self.body.decode())


class Server:
    """Leaving its `with` checks that it exits cleanly, which under sanitizers means without a leak."""

    def __init__(
        self,
        *flags: Argument,
        model: Path = LLAMA,
        env: dict[str, str] | None = None,
        port: int = 0,
        launcher: Sequence[Argument] = (),
        **options: Any,
    ) -> None:
        """With a `port`, this does not wait for the model. The options go to subprocess.Popen."""
        self.log_file = tempfile.TemporaryFile()  # noqa: SIM115
        environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
        self.process = subprocess.Popen(
            [*map(str, launcher), *command("infer", "serve", "-m", model, "-t", 1, "--port", port, *flags)],
            stdin=subprocess.DEVNULL,
            stderr=self.log_file,
            env=environment | (env or {}),
            **options,
        )
        self.port = port or wait_until(self.announced_port, "the server listens")
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return os.pread(self.log_file.fileno(), 1 << 20, 0).decode(errors="replace")

    def announced_port(self) -> int | None:
        assert self.process.poll() is None, self.log
        found = re.search(r"listening on http://127\.0\.0\.1:(\d+)\n", self.log)
        return int(found[1]) if found else None

    def __enter__(self) -> Server:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind:
            self.process.kill()
        self.stop(checks=not kind)

    def stop(self, checks: bool = True) -> None:
        with self.log_file:
            if self.process.poll() is not None and self.process.returncode == 0:
                return
            self.process.send_signal(signal.SIGTERM)
            try:
                status = self.process.wait(TIMEOUT_SECONDS)
            finally:
                self.process.kill()
            assert status == 0 or not checks, f"status {status}: {self.log}"

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)

    def request(
        self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> Response:
        """A dict is sent as JSON, and any other body as it is."""
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json"} | (headers or {})
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    def post(self, path: str, **fields: Any) -> Any:
        """The reply, or the list of its chunks, which must be a success."""
        response = self.request("POST", path, fields)
        assert response.status == 200, response.body
        return parse_events(response.body) if fields.get("stream") else response.json

    def send(self, path: str, **fields: Any) -> socket.socket:
        """A connection that has sent a request, and has read nothing."""
        body = json.dumps(fields).encode()
        return self.send_bytes(f"POST {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)

    def send_bytes(self, content: bytes) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)
        connection.sendall(content)
        return connection

    def metrics(self) -> dict[str, float]:
        lines = self.request("GET", "/metrics").body.decode().splitlines()
        pairs = (line.removeprefix("infer_").split() for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}

    def wait_for(self, **wanted: float) -> None:
        wait_until(lambda: wanted.items() <= self.metrics().items(), str(wanted))

    def wait_for_rest(self) -> None:
        self.wait_for(
            requests_in_flight=0, body_bytes=0, sequences_running=0, sequences_waiting=0, cache_used_bytes=0
        )


@contextlib.contextmanager
def response_of(connection: socket.socket) -> Iterator[http.client.HTTPResponse]:
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        yield response


def outcome(reply: Any) -> list[tuple[str, list[Any], str]]:
    """Each choice's text, log-probabilities and reason, from a chat or completion that is streamed or not."""
    choices: dict[int, list[Any]] = {}
    for chunk in reply if isinstance(reply, list) else [reply]:
        for choice in chunk["choices"]:
            known = choices.setdefault(choice["index"], ["", [], None])
            assert known[2] is None, "a chunk follows the choice's last"
            message = choice.get("message", choice.get("delta"))
            known[0] += choice["text"] if message is None else message.get("content") or ""
            logprobs = choice["logprobs"] or {}
            known[1] += logprobs["content"] if "content" in logprobs else zip(*logprobs.values())
            known[2] = choice["finish_reason"]
    return [tuple(choices[index]) for index in range(len(choices))]


class ServerTest(InferTest):
    """Its cases share `self.server`, which has these flags."""

    flags: ClassVar[tuple[Argument, ...]] = ("-c", 512)
    model: ClassVar[Path] = LLAMA
    server: ClassVar[Server]

    @classmethod
    def setUpClass(cls) -> None:
        cls.server = Server(*cls.flags, model=cls.model)

    @classmethod
    def tearDownClass(cls) -> None:
        cls.server.stop()


def assert_refused(response: Response, status: int, param: str | None = None, words: str = "") -> None:
    """It is an error in OpenAI's shape."""
    assert response.status == status, (response.status, response.body[:500])
    assert response.headers["Content-Type"].startswith("application/json")
    error = response.json["error"]
    assert set(error) == {"message", "type", "param", "code"}, error
    assert error["param"] == param and (param or "") in error["message"] and words in error["message"], error
