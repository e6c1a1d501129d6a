"""Running infer as several ranks, which sockets.c joins in place of MPI."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cli.tiny import InferTest

from support.programs import TIMEOUT_SECONDS, Argument, Result, command


class Wires:
    """The sockets of a job. Close them once its processes have theirs."""

    def __init__(self, n_ranks: int) -> None:
        self.n_ranks = n_ranks
        self.streams: dict[tuple[int, int], socket.socket] = {}
        for a, b in itertools.combinations(range(n_ranks), 2):
            self.streams[a, b], self.streams[b, a] = socket.socketpair()
        self.alerts = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(n_ranks)]

    def __enter__(self) -> Wires:
        return self

    def __exit__(self, *_: Any) -> None:
        for end in itertools.chain(self.streams.values(), *self.alerts):
            end.close()

    def of(self, rank: int) -> dict[str, Any]:
        """The options of subprocess.Popen that hand a rank its ends."""
        numbers = []
        for peer, (read, written) in enumerate(self.alerts):
            own = peer == rank
            numbers += [-1, read.fileno()] if own else [self.streams[rank, peer].fileno(), written.fileno()]
        wiring = " ".join(map(str, [rank, self.n_ranks, *numbers]))
        return {"env": os.environ | {"INFER_TEST_WIRING": wiring}, "pass_fds": [n for n in numbers if n >= 0]}


@contextlib.contextmanager
def start(arguments: Sequence[Argument], wires: Wires, rank: int) -> Iterator[subprocess.Popen[bytes]]:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    threads = () if "-t" in arguments else ("-t", 1)
    with subprocess.Popen(
        command("infer", *arguments, "--mpi", *threads), **pipes, **wires.of(rank)
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def job(*by_rank: Sequence[Argument]) -> Iterator[list[subprocess.Popen[bytes]]]:
    with contextlib.ExitStack() as stack:
        with Wires(len(by_rank)) as wires:
            ranks = [stack.enter_context(start(words, wires, rank)) for rank, words in enumerate(by_rank)]
        yield ranks


def finish(process: subprocess.Popen[bytes]) -> Result:
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    return Result(process.returncode, stdout, stderr.decode())


class RanksTest(InferTest):
    def run_job(self, *by_rank: Sequence[Argument]) -> Result:
        """The result of rank 0. The others must end well, and in silence."""
        with job(*by_rank) as ranks:
            leader, *followers = map(finish, ranks)
        self.assertEqual(followers, [Result(0, b"", "")] * len(followers), leader.stderr)
        return leader

    def spread(self, n_ranks: int, *arguments: Argument) -> Result:
        """With 0 ranks, an ordinary run."""
        result = self.run_job(*[arguments] * n_ranks) if n_ranks else self.infer(*arguments)
        self.assertEqual(result.status, 0, result.stderr)
        return result

    def spread_logits(self, n_ranks: int, model: Path, tokens: Sequence[int], *flags: Argument) -> bytes:
        path = self.scratch / "logits.f32"
        path.unlink(missing_ok=True)
        self.spread(n_ranks, "logits", "-m", model, "--ids", ",".join(map(str, tokens)), "-o", path, *flags)
        return path.read_bytes()
