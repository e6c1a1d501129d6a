"""A benchmark: how the CPU time and peak memory of each job grow with its size.

    growth.py [WORD...]

It runs the jobs whose names hold one of the words, or all, and prints the table of docs/limits.md.
"""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from limits.jobs import JOBS, Command, Job, Requests
from serve.server import Server, response_of

from support.programs import command


@dataclass(frozen=True)
class Cost:
    milliseconds: float
    megabytes: float


def cost_of_command(work: Command, folder: Path) -> Cost:
    """A child of ours would inherit this process's peak, so GNU time is put between."""
    report = folder / "peak"
    with subprocess.Popen(
        ["time", "-f", "%M", "-o", report, *command(*work.arguments, "-t", 1)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as process:
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, log
    return Cost(1000 * (usage.ru_utime + usage.ru_stime), int(report.read_text()) * 1024 / 1e6)


def cpu_seconds(pid: int) -> float:
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def cost_of_requests(work: Requests) -> Cost:
    """The time leaves out the server's start."""
    with Server(*work.flags, model=work.model) as server:
        pid = server.process.pid
        start = cpu_seconds(pid)
        for first in range(0, len(work.bodies), work.n_at_once):
            for connection in [server.send(work.path, **b) for b in work.bodies[first:][: work.n_at_once]]:
                with response_of(connection) as response:
                    body = response.read()
                    assert response.status == work.status, body[:500]
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return Cost(1000 * (cpu_seconds(pid) - start), int(peak[1]) * 1024 / 1e6)


def measure(job: Job, size: int) -> Cost:
    with tempfile.TemporaryDirectory(prefix="infer-growth-") as name:
        folder = Path(name)
        work = job.make(size, folder)
        return cost_of_command(work, folder) if isinstance(work, Command) else cost_of_requests(work)


def main(words: list[str]) -> None:
    print("| Job | *n* | ms at *n* | 10 *n* | 100 *n* | MB at *n* | 10 *n* | 100 *n* |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for job in JOBS:
        if words and not any(word in job.name for word in words):
            continue
        costs = [measure(job, job.usual_size * factor) for factor in job.factors]
        blanks = [""] * (3 - len(costs))
        times = [f"{cost.milliseconds:,.0f}" for cost in costs] + blanks
        peaks = [f"{cost.megabytes:,.0f}" for cost in costs] + blanks
        print("|", " | ".join([job.name, f"{job.usual_size:,}", *times, *peaks]), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
