"""Downloads over a network that misbehaves, and who gets to see the token."""

from __future__ import annotations

import os
import pty
import resource
import shutil
import signal
import ssl
import subprocess
import threading
import unittest
from contextlib import suppress
from dataclasses import replace

from mock_hub import REPO, HubTest, Reply, changed, refusal, sha256

FILE = "Tiny-Q4_K_M.gguf"
TOKEN = "hf_madeUpForTheTests"


class OneFileTest(HubTest):
    def setUp(self) -> None:
        super().setUp()
        self.publish(FILE)
        self.content = self.hub.files[FILE]
        self.partial = self.folder / "blobs" / f"{sha256(self.content)}.downloadInProgress"

    def leave_partial(self, content: bytes) -> None:
        self.partial.parent.mkdir(parents=True, exist_ok=True)
        self.partial.write_bytes(content)

    def ranges(self) -> list[str | None]:
        return [request.range for request in self.hub.downloads()]


class Resuming(OneFileTest):
    def test_a_link_that_keeps_dropping(self) -> None:
        self.hub.faults[FILE] = [changed(cut_at=5000)] * 9
        self.assert_gets(FILE, REPO)
        self.assertEqual(self.ranges(), [None, *(f"bytes={5000 * i}-" for i in range(1, 10))])
        self.assertFalse(self.partial.exists())

    def test_an_early_close_without_a_length(self) -> None:
        self.hub.faults[FILE] = [changed(cut_at=7, has_length=False)]
        self.assert_gets(FILE, REPO)
        self.assertEqual(self.ranges(), [None, "bytes=7-"])

    def test_what_an_earlier_run_left(self) -> None:
        cases = {
            "a start": (self.content[:123], ["bytes=123-"]),
            "all": (self.content, []),
            "too much": (self.content + b"!", [None]),
            "wrong bytes": (b"wrong", ["bytes=5-", None]),
        }
        for name, (left, ranges) in cases.items():
            with self.subTest(name):
                shutil.rmtree(self.cache, ignore_errors=True)
                self.hub.requests.clear()
                self.leave_partial(left)
                self.assert_gets(FILE, REPO)
                self.assertEqual(self.ranges(), ranges)

    def test_a_server_that_ignores_range(self) -> None:
        self.hub.honours_range = False
        self.hub.faults[FILE] = [changed(cut_at=5000)]
        self.assert_gets(FILE, REPO)
        self.assertEqual(self.ranges(), [None, "bytes=5000-"])

    def test_a_server_that_gets_range_wrong(self) -> None:
        self.leave_partial(self.content[:100])
        self.hub.faults[FILE] = [changed(body=self.content, headers={"Content-Range": "bytes 0-49999/50000"})]
        self.assert_gets(FILE, REPO)
        self.assertEqual(self.ranges(), ["bytes=100-", None])

    def test_a_server_that_refuses_range(self) -> None:
        self.leave_partial(self.content[:100])
        self.hub.faults[FILE] = [refusal(416)]
        self.assert_gets(FILE, REPO)

    def test_retries_end_and_keep_the_bytes(self) -> None:
        self.hub.faults[FILE] = [changed(cut_at=5000), *[refusal(503, {"Retry-After": "1"})] * 4]
        self.assert_error(self.resolve(REPO), FILE, "HTTP 503")
        self.assertEqual(self.partial.read_bytes(), self.content[:5000])
        self.assert_gets(FILE, REPO)

    def test_a_stall(self) -> None:
        hold = threading.Event()
        self.addCleanup(hold.set)
        self.hub.faults[FILE] = [changed(hold=hold)]
        self.assert_gets(FILE, REPO, env={"HF_HUB_DOWNLOAD_TIMEOUT": "1"})
        self.assertGreater(len(self.ranges()), 1)


class Failures(OneFileTest):
    def assert_nothing_kept(self) -> None:
        self.assertEqual([path for path in self.folder.rglob("*") if not path.is_dir()], [])

    def test_wrong_bytes_are_discarded(self) -> None:
        for self.hub.style in ["hub", "mirror"]:
            self.hub.faults[FILE] = [lambda reply: replace(reply, body=reply.body[::-1])]
            self.assert_error(self.resolve(REPO), FILE, "SHA-256")
            self.assert_nothing_kept()

    def test_a_wrong_size(self) -> None:
        self.hub.faults[FILE] = [changed(body=b"short"), changed(body=self.content * 2, has_length=False)]
        self.assert_error(self.resolve(REPO), "5 bytes", "50000")
        self.assert_nothing_kept()
        self.assert_error(self.resolve(REPO), "more than the 50000 bytes")

    def test_refusals_name_the_way_out(self) -> None:
        cases = [
            (401, "GatedRepo", None, "gated; accept its terms on its page, then set HF_TOKEN"),
            (403, "GatedRepo", TOKEN, "gated and the token has no access"),
            (401, "RepoNotFound", None, "no such repository, or a private one"),
            (404, "RepoNotFound", TOKEN, "no such repository"),
            (401, "Other", TOKEN, "the token was refused"),
            (403, "Other", None, "access denied"),
        ]
        for status, code, token, advice in cases:
            with self.subTest(advice):
                reply = Reply(status, TOKEN.encode(), {"X-Error-Code": code, "X-Error-Message": TOKEN})
                self.hub.intercept = lambda _, reply=reply: reply
                result = self.resolve(REPO, env={"HF_TOKEN": token})
                self.assert_error(result, REPO, f"HTTP {status}", advice)
                self.assertNotIn(TOKEN, result.stderr)

    def test_a_listed_file_that_is_gone(self) -> None:
        self.hub.faults[FILE] = [refusal(404)]
        self.assert_error(self.resolve(REPO), FILE, "HTTP 404")

    def test_redirects_that_lead_nowhere(self) -> None:
        self.hub.faults[FILE] = [refusal(302, {"Location": self.write("local", self.content).as_uri()})]
        self.assert_error(self.resolve(REPO), "not HTTP")
        self.hub.intercept = lambda request: Reply(307, headers={"Location": request.path})
        self.assert_error(self.resolve(REPO), "too many redirects")

    def test_no_network(self) -> None:
        self.hub.close()
        self.assert_error(self.resolve(REPO), "cannot reach 127.0.0.1")

    def test_a_file_larger_than_the_disk(self) -> None:
        self.hub.extra_entries = [{"type": "file", "path": "t-Q8_0.gguf", "oid": "2" * 40, "size": 10**18}]
        self.assert_error(self.resolve(f"{REPO}:Q8_0"), "needs 1.0 EB", "HF_HUB_CACHE")
        self.assert_nothing_kept()

    def test_a_disk_that_fills_up(self) -> None:
        def limit_files() -> None:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

        self.assert_error(self.resolve(REPO, preexec_fn=limit_files), "cannot write", "make room")
        self.assert_gets(FILE, REPO)
        self.assertEqual(self.ranges(), [None, "bytes=20000-"])

    def test_a_cache_that_cannot_be_created(self) -> None:
        self.cache = self.write("a file", "") / "cache"
        self.assert_error(self.resolve(REPO), "cannot create", "HF_HUB_CACHE")


class Connections(OneFileTest):
    def tokens_seen(self, server: str) -> set[str | None]:
        return {request.authorization for request in self.hub.requests if request.server == server}

    def test_the_token_stays_with_the_hub(self) -> None:
        self.hub.faults[FILE] = [changed(cut_at=10)]
        self.assert_gets(FILE, REPO, env={"HF_TOKEN": TOKEN})
        self.assertEqual(self.tokens_seen("hub"), {f"Bearer {TOKEN}"})
        self.assertEqual(self.tokens_seen("storage"), {None})

    def test_the_token_follows_a_renamed_repository(self) -> None:
        self.hub.intercept = lambda request: (
            Reply(307, headers={"Location": f"{request.path.replace('old/name', REPO)}?{request.query}"})
            if "old/name" in request.path
            else None
        )
        self.assert_gets(FILE, "old/name", "--token", TOKEN)
        self.assertEqual(self.tokens_seen("hub"), {f"Bearer {TOKEN}"})

    def test_where_the_token_comes_from(self) -> None:
        (self.scratch / ".cache/huggingface").mkdir(parents=True)
        self.write(".cache/huggingface/token", "\ufeffdefault\r\n")
        self.write("token", "home\n")
        cases = [
            ("Bearer flag", ["--token", "flag"], {"HF_TOKEN": "variable"}),
            ("Bearer variable", [], {"HF_TOKEN": " variable\n"}),
            ("Bearer default", [], {"HF_TOKEN": ""}),
            ("Bearer home", [], {"HF_HOME": self.scratch}),
            ("Bearer named", [], {"HF_TOKEN_PATH": self.write("named", "named")}),
            (None, [], {"HF_TOKEN_PATH": self.write("empty", "")}),
            (None, [], {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}),
        ]
        for expected, words, env in cases:
            with self.subTest(env):
                self.hub.requests.clear()
                self.resolved(REPO, *words, env=env)
                self.assertEqual(self.tokens_seen("hub"), {expected})

    def test_a_token_of_two_lines_is_not_sent(self) -> None:
        result = self.resolve(REPO, "--token", f"{TOKEN}\r\nmore")
        self.assert_error(result, "token")
        self.assertNotIn(TOKEN, result.stderr)
        self.assertEqual(self.hub.requests, [])

    def test_endpoints(self) -> None:
        other = self.start_hub()
        self.assert_gets(FILE, REPO, env={"MODEL_ENDPOINT": f"{self.hub.url}/", "HF_ENDPOINT": other.url})
        self.assertEqual(other.requests, [])
        bare = {"HF_ENDPOINT": self.hub.url.removeprefix("http://")}
        self.assert_error(self.resolve("user/other", env=bare), "HF_ENDPOINT", "https://")
        for name, start in [("HF_ENDPOINT", other.url), ("HF_HUB_CACHE", self.cache)]:
            self.assert_error(self.resolve(REPO, env={name: f"{start}/".ljust(2048, "a")}), name)
        self.assertEqual(other.requests, [])

    @unittest.skipUnless(shutil.which("openssl"), "needs openssl to make a certificate")
    def test_certificates(self) -> None:
        making = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock"
            " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
        )
        self.assertEqual(self.execute(*making.split()).status, 0)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.scratch / "cert.pem", self.scratch / "key.pem")
        self.hub = self.start_hub(tls)
        self.publish(FILE)
        self.assert_error(self.resolve(REPO), "cannot trust 127.0.0.1", "SSL_CERT_FILE")
        for variable in ["SSL_CERT_FILE", "CURL_CA_BUNDLE"]:
            self.assert_gets(FILE, REPO, env={variable: self.scratch / "cert.pem"})

    def test_a_terminal_shows_a_bar_and_erases_it(self) -> None:
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        subprocess.run(
            [self.resolver(), REPO],
            env=self.environment(),
            stdout=subprocess.DEVNULL,
            stderr=terminal,
            check=True,
        )
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux ends the output of a closed terminal
            while block := os.read(screen, 4096):
                shown += block
        self.assertRegex(shown.decode(), rf"\A\r{FILE} \[[#-]+\] +\d+% .* of 50\.0 kB.*\r\x1b\[K\Z")


if __name__ == "__main__":
    unittest.main()
