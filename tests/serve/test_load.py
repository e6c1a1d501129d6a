"""Clients that leave, dawdle or crowd, and signals. Nothing here is timed: it counts steps and tokens."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import resource
import signal
import subprocess
import sys
import time
import unittest
from pathlib import Path

from cli.tiny import InferTest
from serve.server import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    HELLO,
    LONG_CONTEXT,
    Server,
    assert_refused,
    outcome,
    parse_events,
    response_of,
    wait_until,
)

from support.programs import REPOSITORY, TIMEOUT_SECONDS

# Many bytes for little work.
FLOOD = ENDLESS | {"messages": HELLO, "stream": True, "n": 16, "logprobs": True, "top_logprobs": 32}


def count_wakeups(server: Server) -> int:
    statuses = [path.read_text() for path in Path(f"/proc/{server.process.pid}/task").glob("*/status")]
    return sum(
        int(line.split()[1]) for text in statuses for line in text.splitlines() if "ctxt_switches" in line
    )


class Clients(InferTest):
    def test_one_that_leaves_frees_its_pages(self) -> None:
        with Server(*LONG_CONTEXT, "-np", 2) as server:
            for i, streams in enumerate([False, True]):
                with server.send(COMPLETIONS, stream=streams, n=2, **ENDLESS):
                    server.wait_for(sequences_running=2)
                    with server.send(COMPLETIONS, stream=streams, **ENDLESS):
                        server.wait_for(sequences_waiting=1)
                    server.wait_for(sequences_waiting=0, sequences_running=2)
                    self.assertGreater(server.metrics()["cache_used_bytes"], 0)
                server.wait_for_rest()
                self.assertEqual(server.metrics()["abandoned_requests_total"], 2 * (i + 1))

    def test_one_that_leaves_during_its_prompt_stops_it(self) -> None:
        with Server(*LONG_CONTEXT, "-b", 32) as server:
            with server.send(COMPLETIONS, prompt=[1] * 500_000):
                server.wait_for(sequences_running=1)
            server.wait_for_rest()
            self.assertEqual(server.metrics()["generated_tokens_total"], 0)

    def test_a_long_prompt_holds_up_neither_a_stream_nor_a_newcomer(self) -> None:
        with Server(*LONG_CONTEXT, "-b", 32) as server, server.send(COMPLETIONS, prompt=[1] * 500_000):
            server.wait_for(sequences_running=1)
            chunks = server.post(COMPLETIONS, prompt=[2] * 100, max_tokens=20, ignore_eos=True, stream=True)
            self.assertEqual(chunks[-1]["timings"]["predicted_n"], 20)
            self.assertEqual(server.metrics()["prompt_tokens_total"], 100)  # the long one is not yet read

    def test_a_large_request_lets_others_in(self) -> None:
        with Server(*LONG_CONTEXT, "-np", 2) as server:
            with server.send(COMPLETIONS, prompt=["a"] * 2048, max_tokens=300, ignore_eos=True):
                server.wait_for(sequences_running=2)
                server.post(COMPLETIONS, prompt="b", max_tokens=1)
                self.assertLess(server.metrics()["generated_tokens_total"], 1024 * 300)
            server.wait_for_rest()

    def test_a_slow_reader_stalls_nobody_and_is_dropped_in_the_end(self) -> None:
        with Server(*LONG_CONTEXT, "--timeout", 1000) as server:
            expected = outcome(server.post(COMPLETIONS, prompt="b", seed=1))
            with response_of(server.send(CHAT, **FLOOD)) as response:
                while server.metrics()["slow_readers_total"] == 0:
                    self.assertEqual(outcome(server.post(COMPLETIONS, prompt="b", seed=1)), expected)
                server.wait_for_rest()
                self.assertRaises((http.client.IncompleteRead, ConnectionError), response.read)

    def test_a_reader_that_catches_up_misses_nothing(self) -> None:
        fields = FLOOD | {"max_tokens": 250, "seed": 1}  # about 10 MB, which no socket's buffers hold
        with Server(*LONG_CONTEXT, "--timeout", 1000) as server:
            with response_of(server.send(CHAT, **fields)) as response:
                server.wait_for(generated_tokens_total=16 * 250)
                late = outcome(parse_events(response.read()))
            self.assertEqual(late, outcome(server.post(CHAT, **fields | {"stream": False})))

    def test_silent_connections_time_out_but_waiting_ones_do_not(self) -> None:
        with Server(*LONG_CONTEXT, "-np", 1, "--timeout", 3) as server:
            with server.send(COMPLETIONS, **ENDLESS):
                server.wait_for(sequences_running=1)
                waiting = server.send(COMPLETIONS, prompt="b")
                server.wait_for(sequences_waiting=1)
                with server.send_bytes(b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{") as silent:
                    self.assertEqual(silent.recv(1), b"")
            with response_of(waiting) as response:
                self.assertEqual(response.status, 200)

    def test_256_requests_can_wait_and_the_next_is_refused(self) -> None:
        with Server(*LONG_CONTEXT, "-np", 1) as server:
            with server.send(COMPLETIONS, **ENDLESS):
                server.wait_for(sequences_running=1)
                waiting = [server.send(COMPLETIONS, prompt="b", max_tokens=1) for _ in range(256)]
                server.wait_for(sequences_waiting=256)
                refusal = server.request("POST", COMPLETIONS, {"prompt": "c"})
                assert_refused(refusal, 429)
                self.assertEqual(refusal.headers["Retry-After"], "1")
                self.assertEqual(server.request("GET", "/health").status, 200)
            for connection in waiting:
                with response_of(connection) as response:
                    self.assertEqual(response.status, 200)

    def test_unfinished_bodies_are_limited_together(self) -> None:
        unfinished = b"POST /tokenize HTTP/1.1\r\nContent-Length: 16777216\r\n\r\n" + b" " * (2**24 - 1)
        with Server("--timeout", 1000) as server:
            with contextlib.ExitStack() as uploads:
                for _ in range(16):
                    uploads.enter_context(server.send_bytes(unfinished))
                server.wait_for(body_bytes=16 * (2**24 - 1))
                assert_refused(server.request("POST", "/tokenize", {"content": "a" * 100}), 429)
            server.wait_for_rest()

    def test_listening_resumes_when_all_connections_close_together(self) -> None:
        health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
        with Server(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))) as server:
            with contextlib.ExitStack() as accepted:
                for _ in range(32):  # the limit, with so few files
                    last = accepted.enter_context(server.send_bytes(health))
                    last.recv(1000)
                waiting = server.send_bytes(health)
                last.sendall(health)
                last.recv(1000)  # so the server has seen that it is full
                server.process.send_signal(signal.SIGSTOP)
                os.waitpid(server.process.pid, os.WUNTRACED)
            server.process.send_signal(signal.SIGCONT)
            with response_of(waiting) as response:
                self.assertEqual(response.status, 200)

    def test_a_stream_that_waits_gets_comments(self) -> None:
        with Server(*LONG_CONTEXT, "-np", 1, "--sse-ping-interval", 1) as server:
            expected = outcome(server.post(COMPLETIONS, prompt="b", seed=1))
            with server.send(COMPLETIONS, **ENDLESS) as first:
                server.wait_for(sequences_running=1)
                with response_of(server.send(COMPLETIONS, prompt="b", seed=1, stream=True)) as response:
                    self.assertEqual(response.read(3), b":\n\n")
                    first.close()
                    self.assertEqual(outcome(parse_events(response.read())), expected)

    def test_waiting_requests_queue_one_choice_each(self) -> None:
        with Server(*LONG_CONTEXT, "-np", 4) as server, contextlib.ExitStack() as clients:
            for _ in range(10):
                clients.enter_context(response_of(server.send(COMPLETIONS, n=4, stream=True, **ENDLESS)))
            server.wait_for(sequences_running=4)
            self.assertLessEqual(server.metrics()["sequences_waiting"], 4 + 8)

    def test_an_idle_server_sleeps(self) -> None:
        def sleeps() -> bool:
            before = count_wakeups(server)
            time.sleep(1.1)
            return count_wakeups(server) == before

        with Server() as server:
            server.post(COMPLETIONS, prompt="a", stream=True)
            self.assertTrue(any(sleeps() for _ in range(10)))

    def test_the_load_test_counts_what_the_server_does(self) -> None:
        with Server("-c", 2048) as server:
            script = [sys.executable, REPOSITORY / "examples" / "load_test.py", f"{server.url}/v1", "--json"]
            flags = ["--concurrency", "3", "--requests", "7", "--max-tokens", "5", "--prompt-words", "20"]
            output = subprocess.run(
                script + flags, check=True, stdout=subprocess.PIPE, timeout=TIMEOUT_SECONDS
            )
            report = json.loads(output.stdout)
            self.assertEqual((report["requests"], report["generated_tokens"]), (7, 35))
            self.assertLessEqual(report["first_token_p50_seconds"], report["first_token_p99_seconds"])
            self.assertEqual(server.metrics()['time_to_first_token_seconds_bucket{le="+Inf"}'], 7 + 1)


class Signals(InferTest):
    def test_sigterm_finishes_what_was_accepted(self) -> None:
        with Server(*LONG_CONTEXT, "-np", 1) as server, contextlib.closing(server.connect()) as kept:
            expected = outcome(server.post(COMPLETIONS, prompt="b", seed=1))
            kept.connect()
            with server.send(COMPLETIONS, **ENDLESS):
                server.wait_for(sequences_running=1)
                whole, streamed = (
                    server.send(COMPLETIONS, prompt="b", seed=1, stream=s) for s in (False, True)
                )
                server.wait_for(sequences_waiting=2)
                server.process.send_signal(signal.SIGTERM)
                wait_until(lambda: "finishing 3 requests" in server.log, "it drains")
                kept.request("POST", COMPLETIONS, '{"prompt": "c"}')
                self.assertEqual(kept.getresponse().status, 503)
            with response_of(whole) as first, response_of(streamed) as second:
                self.assertEqual(outcome(json.loads(first.read())), expected)
                self.assertEqual(outcome(parse_events(second.read())), expected)
            self.assertEqual(server.process.wait(TIMEOUT_SECONDS), 0)

    def test_a_second_signal_exits_at_once(self) -> None:
        server = Server(*LONG_CONTEXT)
        self.addCleanup(server.stop, checks=False)
        with server.send(COMPLETIONS, **ENDLESS):
            server.wait_for(sequences_running=1)
            server.process.send_signal(signal.SIGINT)
            wait_until(lambda: "finishing 1 request;" in server.log, "it drains")
            server.process.send_signal(signal.SIGTERM)
            self.assertEqual(server.process.wait(TIMEOUT_SECONDS), 128 + signal.SIGTERM)


if __name__ == "__main__":
    unittest.main()
