"""The flags that each command takes and the routes that the server has, as lines for a baseline."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from serve.server import Server

from support.programs import REPOSITORY, run

TOOLS = REPOSITORY / "tools"


def words_of(command: str) -> list[str]:
    """A baseline calls `infer serve` "serve", and so on."""
    return [command] if command in ("infer", "quantize") else ["infer", command]


def completions(command: str, typed: str) -> set[str]:
    program, *rest = words_of(command)
    return {line.split("\t")[0] for line in run(program, "--complete", *rest, typed).stdout.splitlines()}


def taken_flags(command: str, candidates: Iterable[str]) -> set[str]:
    """Those that the shells offer, and those of the candidates that it takes without offering them."""
    offered = completions(command, "-")
    refusals = {flag: run(*words_of(command), flag).stderr for flag in set(candidates) - offered}
    return offered | {
        flag for flag, refusal in refusals.items() if not re.search("unknown (flag|command)", refusal)
    }


def describe_flags() -> str:
    sources = "".join(path.read_text() for path in TOOLS.rglob("*.c"))
    hidden = " ".join(re.findall(r'\{"(-[^"]+)",\s*(?:NULL|"[^"]*"),\s*NULL,', sources)).split()
    takers = defaultdict(list)
    for command in ["infer", *sorted(completions("infer", "")), "quantize"]:
        for flag in taken_flags(command, hidden):
            takers[flag].append(command)
    return "".join(f"{flag} {' '.join(commands)}\n" for flag, commands in sorted(takers.items()))


def lost_flags(baseline: str) -> list[str]:
    promised = defaultdict(set)
    for flag, *commands in map(str.split, baseline.splitlines()):
        for command in commands:
            promised[command].add(flag)
    lost = {command: flags - taken_flags(command, flags) for command, flags in promised.items()}
    return sorted(f"{command} {flag}" for command, flags in lost.items() for flag in flags)


def describe_routes() -> str:
    rows = re.findall(
        r'^ +\{"(/[^"]*)", (\.get)?', (TOOLS / "infer/serve/routes.c").read_text(), re.MULTILINE
    )
    lines = [f"{'GET' if get else 'POST'} {prefix}{path}\n" for path, get in rows for prefix in ("", "/v1")]
    return "".join(sorted(["GET /\n", *lines]))


def lost_routes(baseline: str) -> list[str]:
    with Server() as server:
        routes = [line.split() for line in baseline.splitlines()]
        answers = [server.request(method, path, {} if method == "POST" else None) for method, path in routes]
    return [
        " ".join(route)
        for route, answer in zip(routes, answers)
        if answer.status == 405 or b"unknown_url" in answer.body
    ]
