"""Streams concurrent chats from any OpenAI-style server, and reports its throughput and latency.

    python3 examples/load_test.py http://127.0.0.1:8080/v1 --concurrency 16

Each client sends its next chat when its last one ends. The prompts differ from their first word on, so a
cache saves only the template; to run again on the same server, change --seed.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import math
import random
import sys
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

SENTENCE = "the river runs past old houses and green fields while people walk to market under a bright sky"


@dataclass(frozen=True)
class Chat:
    first_token_seconds: float
    longest_pause_seconds: float
    prompt_tokens: int
    generated_tokens: int


def make_request(options: argparse.Namespace, number: int) -> dict[str, Any]:
    source = random.Random(f"{options.seed} {number}")
    words = " ".join(source.choices(SENTENCE.split(), k=options.prompt_words))
    request = {
        "messages": [
            {"role": "user", "content": f"{source.randrange(1000)} {words}\nWrite a story from this."}
        ],
        "max_tokens": options.max_tokens,
        "ignore_eos": True,  # so that every server does the same work
        "temperature": 0.8,
        "seed": number,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return request | ({"model": options.model[number % len(options.model)]} if options.model else {})


def run_chat(options: argparse.Namespace, request: dict[str, Any]) -> Chat:
    url = urllib.parse.urlsplit(options.url)
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    headers = {"Content-Type": "application/json"}
    if options.api_key:
        headers["Authorization"] = f"Bearer {options.api_key}"
    start = time.monotonic()
    arrivals: list[float] = []
    usage = None
    with contextlib.closing(kind(url.netloc)) as connection:
        connection.request("POST", url.path.rstrip("/") + "/chat/completions", json.dumps(request), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"status {response.status}: {response.read().decode(errors='replace')}")
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise OSError(f"the stream failed: {chunk['error']}")
            usage = chunk.get("usage") or usage
            # Some servers send the role before they have a token.
            for choice in chunk.get("choices", []):
                if choice.get("finish_reason") or any(v for k, v in choice["delta"].items() if k != "role"):
                    arrivals.append(time.monotonic())
    if not usage or not arrivals:
        raise OSError("a stream ended without its usage")
    pause = max((later - earlier for earlier, later in zip(arrivals, arrivals[1:])), default=0.0)
    return Chat(arrivals[0] - start, pause, usage["prompt_tokens"], usage["completion_tokens"])


def percentile(values: list[float], percent: int) -> float:
    """By nearest rank, so the 99th of fewer than 100 values is the largest."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def measure(options: argparse.Namespace) -> dict[str, float]:
    requests = [make_request(options, number) for number in range(options.requests or options.concurrency)]
    run_chat(options, requests[0] | {"messages": [{"role": "user", "content": "Warm up."}], "max_tokens": 2})
    start = time.monotonic()
    with ThreadPoolExecutor(options.concurrency) as pool:
        chats = list(pool.map(lambda request: run_chat(options, request), requests))
    seconds = time.monotonic() - start
    generated = sum(chat.generated_tokens for chat in chats)
    waits = [chat.first_token_seconds for chat in chats]
    return {
        "requests": len(chats),
        "seconds": seconds,
        "prompt_tokens": sum(chat.prompt_tokens for chat in chats),
        "generated_tokens": generated,
        "generated_tokens_per_second": generated / seconds,
        **{f"first_token_p{percent}_seconds": percentile(waits, percent) for percent in (50, 90, 99)},
        "longest_pause_seconds": max(chat.longest_pause_seconds for chat in chats),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="the API's base, which ends in /v1")
    parser.add_argument("--concurrency", type=int, default=16, help="chats at a time (default: 16)")
    parser.add_argument("--requests", type=int, help="chats in all (default: one for each client)")
    parser.add_argument("--prompt-words", type=int, default=100, help="default: 100")
    parser.add_argument("--max-tokens", type=int, default=128, help="of each reply (default: 128)")
    parser.add_argument("--model", action="append", help="if repeated, the chats take turns among them")
    parser.add_argument("--api-key")
    parser.add_argument("--seed", type=int, default=0, help="of the prompts")
    parser.add_argument("--json", action="store_true", help="print one object")
    options = parser.parse_args()
    try:
        report = measure(options)
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"{options.url}: {error}")
    lines = (f"{name.replace('_', ' '):30}{round(value, 3)}" for name, value in report.items())
    print(json.dumps(report) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
