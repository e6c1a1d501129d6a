"""Mixed requests from many clients, some of which leave at random: no wrong reply, no lost page, flat memory.

A right reply is the one that the same request got from a server of its own, alone. $INFER_SOAK_REQUESTS sets
their number.
"""

from __future__ import annotations

import collections
import json
import os
import random
import socket
import struct
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cli.tiny import InferTest, parse_json
from serve.server import CHAT, COMPLETIONS, HELLO, Server, assert_refused, outcome, parse_events, response_of

from support.programs import IS_SANITIZED

N_REQUESTS = int(os.environ.get("INFER_SOAK_REQUESTS", "400"))
N_KINDS = min(N_REQUESTS // 8, 500)
N_CLIENTS, N_ROUNDS = 16, 10
WORDS = ["the", "cat", "sat", "on", "a", "mat", "é", "😀", "<|im_end|>", "\n"]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "é"]}}, "required": ["a"]}


def make_request(source: random.Random) -> tuple[str, dict[str, Any]]:
    opening = f"You are helpful server number {source.randrange(4)}. " * source.randrange(3)
    text = opening + " ".join(source.choices(WORDS, k=source.randrange(1, 25)))
    fields = {
        "seed": source.randrange(1000),
        "max_tokens": source.randrange(1, 24),
        "n": source.choice([1, 1, 3]),
    }
    fields |= source.choice(
        [
            {"temperature": 0},
            {"stop": ["e", "(("]},
            {"presence_penalty": 1, "logit_bias": {"97": 3}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
            {"top_p": 7},
            {},
        ]
    )
    chat = {"messages": [{"role": "user", "content": text}], "logprobs": source.random() < 0.5}
    completion = {"prompt": text, "echo": source.random() < 0.3, "logprobs": source.choice([None, 2])}
    return source.choice(
        [(CHAT, fields | chat), (COMPLETIONS, fields | completion)] * 4 + [("/tokenize", completion)]
    )


def ask(server: Server, path: str, fields: dict[str, Any], streams: bool) -> Any:
    with response_of(server.send(path, stream=streams, **fields)) as response:
        body = response.read()
    if response.status != 200 or path == "/tokenize":
        return response.status, parse_json(body.decode())
    return outcome(parse_events(body) if streams else parse_json(body.decode()))


def leave(server: Server, path: str, fields: dict[str, Any], source: random.Random) -> None:
    body = json.dumps(
        fields | {"stream": source.random() < 0.5, "max_tokens": 200, "ignore_eos": True}
    ).encode()
    whole = f"POST {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    is_cut = source.random() < 0.2
    with server.send_bytes(whole[: source.randrange(len(whole))] if is_cut else whole) as connection:
        if source.random() < 0.5:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # a reset
        if not is_cut and b'"stream": true' in body and source.random() < 0.7:
            connection.recv(source.randrange(1, 2000))
        time.sleep(source.choice([0, 0.001, 0.02]))


def resident_mib(server: Server) -> float:
    return (
        int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1])
        * os.sysconf("SC_PAGESIZE")
        / 2**20
    )


class Soak(InferTest):
    def test_soak(self) -> None:
        source = random.Random(1)
        kinds = [make_request(source) for _ in range(N_KINDS)]
        with Server("-c", 512, "-np", 1) as server:
            right = [ask(server, path, fields | {"cache_prompt": False}, False) for path, fields in kinds]

        def visit(number: int) -> str:
            own = random.Random(number)
            kind = own.randrange(N_KINDS)
            if own.random() < 0.25:
                leave(server, *kinds[kind], own)
                return "left"
            self.assertEqual(ask(server, *kinds[kind], own.random() < 0.5), right[kind], kinds[kind])
            return "right"

        counts: collections.Counter[str] = collections.Counter()
        sizes = []
        with Server("-c", 512, "-np", 8, "-b", 64, "--cache-ram", 1, "--max-cache", 2) as server:
            for first in range(N_ROUNDS):
                with ThreadPoolExecutor(N_CLIENTS) as pool:
                    counts.update(pool.map(visit, range(first, N_REQUESTS, N_ROUNDS)))
                server.wait_for_rest()
                sizes.append(resident_mib(server))
            metrics = server.metrics()
        n_cancelled = int(metrics["abandoned_requests_total"])
        print(
            dict(counts), n_cancelled, "cancelled; MiB:", *(f"{size:.1f}" for size in sizes), file=sys.stderr
        )
        self.assertGreater(n_cancelled, 0)
        self.assertLessEqual(metrics["cache_kept_bytes"], 2 << 20)
        if not IS_SANITIZED:  # sanitizers hold memory back, and find leaks themselves at the exit
            self.assertLess(sizes[-1] - sizes[N_ROUNDS // 2 - 1], 2)

    @unittest.skipIf(N_REQUESTS < 10_000, "too slow for the short form")
    def test_a_reply_that_is_not_streamed_stops_growing(self) -> None:
        fields = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 32, "ignore_eos": True}
        with Server("-c", 2048, "-np", 128) as server:
            assert_refused(server.request("POST", CHAT, fields), 400, "stream", "256 MiB")
            server.wait_for_rest()


if __name__ == "__main__":
    unittest.main()
