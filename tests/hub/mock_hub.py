"""A stand-in for huggingface.co on two loopback ports: the hub, and the storage that it redirects to."""

from __future__ import annotations

import hashlib
import json
import os
import re
import ssl
import subprocess
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from support.programs import BUILD_DIR, TIMEOUT_SECONDS, ProgramTest, Result

REPO = "user/Tiny-GGUF"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_large(path: str) -> bool:
    return path.endswith((".gguf", ".safetensors"))


def blob_name(path: str, content: bytes) -> str:
    """The hub names a large file by its SHA-256, and any other as Git does."""
    if is_large(path):
        return sha256(content)
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@dataclass(frozen=True)
class Request:
    server: str  # "hub" or "storage"
    method: str
    path: str
    query: str
    range: str | None
    authorization: str | None


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    cut_at: int | None = None  # hang up after this much of the body
    has_length: bool = True
    hold: threading.Event | None = None  # go silent after the headers until it is set


Fault = Callable[[Reply], Reply]


def as_json(value: Any, **headers: str) -> Reply:
    return Reply(200, json.dumps(value).encode(), {"Content-Type": "application/json", **headers})


def changed(**changes: Any) -> Fault:
    return lambda reply: replace(reply, **changes)


def refusal(status: int, headers: Mapping[str, str] | None = None) -> Fault:
    return lambda _: Reply(status, b"refused", headers or {})


class MockHub:
    """`style` is "hub"; "mirror", with no listing or redirects; or "static", with no hub headers either."""

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self.style = "hub"
        self.repo = REPO
        self.files: dict[str, bytes] = {}
        self.page_size = 1000
        self.extra_entries: list[Any] = []
        self.honours_range = True
        self.honours_head = True
        self.requests: list[Request] = []
        self.faults: dict[str, list[Fault]] = defaultdict(list)  # for the next downloads of a file, in turn
        self.intercept: Callable[[Request], Reply | None] = lambda _: None
        self._servers: list[ThreadingHTTPServer] = []
        self.url = self._serve("hub", tls)
        self.storage_url = self._serve("storage", tls)

    def close(self) -> None:
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    @property
    def commit(self) -> str:
        return sha256(repr(sorted((path, sha256(data)) for path, data in self.files.items())).encode())[:40]

    def downloads(self) -> list[Request]:
        """The requests that were answered with a file's bytes, or might have been."""
        from_storage = self.style == "hub"
        return [
            request
            for request in self.requests
            if request.method == "GET"
            and not request.path.startswith("/api/")
            and (request.server == "storage") == (from_storage and is_large(request.path))
        ]

    def _serve(self, name: str, tls: ssl.SSLContext | None) -> str:
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                url, header = urlsplit(self.path), self.headers.get
                request = Request(
                    name, self.command, unquote(url.path), url.query, header("Range"), header("Authorization")
                )
                hub.requests.append(request)
                reply = hub.intercept(request) or hub._answer(request)
                with suppress(OSError):  # the client may hang up
                    self.send_response(reply.status)
                    length = {"Content-Length": str(len(reply.body))} if reply.has_length else {}
                    for key, value in {**length, **reply.headers}.items():
                        self.send_header(key, value)
                    self.end_headers()
                    if reply.hold:
                        reply.hold.wait(TIMEOUT_SECONDS)
                    if self.command == "GET":
                        self.wfile.write(reply.body[: reply.cut_at])

            do_HEAD = do_GET

            def log_message(self, *_: Any) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        self._servers.append(server)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    def _answer(self, request: Request) -> Reply:
        if request.method == "HEAD" and not self.honours_head:
            return Reply(405)
        if request.server == "storage":
            path = request.path[1:]
            # The real one's ETag is as long as a SHA-256, and is not one.
            return self._content(request, path, {"ETag": f'"{sha256(path.encode())}"'})
        if request.path.startswith("/api/"):
            return self._api(request) if self.style == "hub" else Reply(403)
        revisions = f"main|{self.commit}" if self.style == "hub" else "main"
        named = re.fullmatch(f"/{re.escape(self.repo)}/resolve/(?:{revisions})/(.+)", request.path)
        if not named and self.style == "hub":
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if not named or named[1] not in self.files:
            return Reply(404)
        return self._resolve(request, named[1])

    def _api(self, request: Request) -> Reply:
        base = f"/api/models/{self.repo}"
        if request.path == f"{base}/refs":
            branches = [("other", "0" * 40), ("main", self.commit)]
            return as_json({"branches": [{"name": name, "targetCommit": at} for name, at in branches]})
        if request.path != f"{base}/tree/{self.commit}":
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        query = parse_qs(request.query)
        entries = [self._entry(path) for path in self.files if "recursive" in query or "/" not in path]
        entries += self.extra_entries
        start = int(query.get("cursor", ["0"])[0])
        end = start + self.page_size
        link = f'<{self.url}{request.path}?recursive=true&cursor={end}>; rel="next"'
        return as_json(entries[start:end], **({"Link": link} if end < len(entries) else {}))

    def _entry(self, path: str) -> dict[str, Any]:
        content = self.files[path]
        entry = {"type": "file", "path": path, "size": len(content), "oid": blob_name(path, content)}
        if is_large(path):
            entry.update(oid="1" * 40, lfs={"oid": sha256(content), "size": len(content), "pointerSize": 134})
        return entry

    def _resolve(self, request: Request, path: str) -> Reply:
        content = self.files[path]
        etag = f'"{blob_name(path, content)}"'
        if self.style == "static":
            return self._content(request, path, {"ETag": f'W/"{sha256(content)[:8]}-{len(content):x}"'})
        if self.style == "mirror" or not is_large(path):
            return self._content(request, path, {"ETag": etag, "X-Repo-Commit": self.commit})
        linked = {"X-Repo-Commit": self.commit, "X-Linked-Etag": etag, "X-Linked-Size": str(len(content))}
        return Reply(302, b"Found", {"Location": f"{self.storage_url}/{quote(path)}?signed=1", **linked})

    def _content(self, request: Request, path: str, headers: Mapping[str, str]) -> Reply:
        content = self.files[path]
        reply = Reply(200, content, headers)
        if request.range and self.honours_range:
            start = int(request.range.removeprefix("bytes=").removesuffix("-"))
            span = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
            reply = Reply(206, content[start:], {**headers, **span}) if start < len(content) else Reply(416)
        if request.method == "GET" and self.faults[path]:
            return self.faults[path].pop(0)(reply)
        return reply


class HubTest(ProgramTest):
    """A mock hub, an empty cache, and an environment that can reach nothing else."""

    def setUp(self) -> None:
        super().setUp()
        self.hub = self.start_hub()
        self.cache = self.scratch / "cache"
        self.folder = self.cache / "models--user--Tiny-GGUF"

    def start_hub(self, tls: ssl.SSLContext | None = None) -> MockHub:
        hub = MockHub(tls)
        self.addCleanup(hub.close)
        return hub

    def publish(self, *paths: str) -> None:
        """Gives the repository these files, each with bytes of its own."""
        self.hub.files = {path: hashlib.shake_128(path.encode()).digest(50_000) for path in paths}

    def environment(self, **changes: str | Path | None) -> dict[str, str]:
        """Built from nothing, so that no token, proxy or cache of the user's takes part."""
        kept = {key: value for key, value in os.environ.items() if re.fullmatch("PATH|.*SAN_OPTIONS", key)}
        ours = {"HOME": self.scratch, "HF_ENDPOINT": self.hub.url, "HF_HUB_CACHE": self.cache}
        return {key: str(value) for key, value in {**kept, **ours, **changes}.items() if value is not None}

    def execute(
        self, *words: str | Path, env: Mapping[str, str | Path | None] | None = None, **options: Any
    ) -> Result:
        done = subprocess.run(
            words,
            env=self.environment(**(env or {})),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
            **{"cwd": self.scratch, **options},
        )
        return Result(done.returncode, done.stdout, done.stderr.decode(errors="replace"))

    def resolver(self) -> Path:
        return BUILD_DIR / "tests" / "hub" / "resolve_model"

    def resolve(self, *words: str, **options: Any) -> Result:
        return self.execute(self.resolver(), *words, **options)

    def resolved(self, *words: str, **options: Any) -> Path:
        result = self.resolve(*words, **options)
        self.assertEqual((result.status, result.stderr), (0, ""))
        return Path(result.stdout)

    def assert_gets(self, path: str, *words: str, **options: Any) -> Path:
        """Resolving gives the repository's file `path`, with the right bytes."""
        local = self.resolved(*words, **options)
        self.assertTrue(str(local).endswith(f"/{path}"), local)
        self.assertEqual(sha256(local.read_bytes()), sha256(self.hub.files[path]))
        return local
