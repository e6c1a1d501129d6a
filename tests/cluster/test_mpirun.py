"""The real plug-in, under the Open MPI whose launcher $MPIRUN names."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import unittest
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from adapters.cases import CASE_BY_NAME
from adapters.running import file_of
from cli.tiny import LLAMA, InferTest, tiny_model
from cluster.ranks import finish
from models.variants import BY_NAME
from serve.server import CHAT, COMPLETIONS, HELLO, Server, outcome, wait_until

from support.programs import BUILD_DIR, TIMEOUT_SECONDS, Argument, Result, command, program

MPIRUN = os.environ.get("MPIRUN", "mpirun")
IDS = ",".join(map(str, BY_NAME["llama"].tokens))
ENDLESS = ("-m", LLAMA, "--raw", "-p", "a", "-c", 1_000_000, "--ignore-eos")

os.environ.pop("INFER_MPI_PLUGIN", None)
os.environ |= {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",  # looking for faster networks takes longer than these tests
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # a container may forbid it
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}


def ranks(n_ranks: int, *arguments: Argument) -> list[str]:
    return ["-n", str(n_ranks), *command("infer", *arguments, "--mpi")]


@contextlib.contextmanager
def started(*words: Argument) -> Iterator[subprocess.Popen[bytes]]:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, words)), **pipes) as process:
        watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.terminate()  # mpirun then ends its ranks


def run_to_end(*words: Argument) -> Result:
    with started(*words) as process:
        return finish(process)


def find_rank(launcher: int, rank: int) -> int:
    """Its process id, if it is the launcher's child."""
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{launcher}\n" in status.read_text():
                variables = status.with_name("environ").read_bytes().split(b"\0")
                if b"OMPI_COMM_WORLD_RANK=%d" % rank in variables:
                    return int(status.parent.name)
    raise AssertionError(f"there is no rank {rank}")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class MpiTest(InferTest):
    def assert_same_logits(self, launcher: Sequence[Argument], n_ranks: int, *flags: Argument) -> Result:
        alone, spread = self.scratch / "alone", self.scratch / "spread"
        self.infer("logits", "--ids", IDS, *flags, "-o", alone)
        result = run_to_end(*launcher, *ranks(n_ranks, "logits", "--ids", IDS, *flags, "-o", spread))
        self.assertEqual(result.status, 0, result.stderr)
        self.assertTrue(spread.read_bytes() == alone.read_bytes())
        return result


class Results(MpiTest):
    def test_the_bits_of_one_process(self) -> None:
        self.assert_same_logits([MPIRUN], 2, "-m", LLAMA, "-b", 99, "--lora", file_of(CASE_BY_NAME["llama"]))
        self.assert_same_logits([MPIRUN], 3, "-m", tiny_model("qwen35moe"), "--kv-budget", 64, "-ctk", "q8_0")

    def test_only_rank_0_prints(self) -> None:
        request = ("-m", LLAMA, "-p", "Hello", "-n", 16, "--seed", 5)
        result = run_to_end(MPIRUN, *ranks(3, *request))
        self.assertEqual(result.status, 0, result.stderr)
        self.assertEqual(result.raw_stdout, self.infer(*request).raw_stdout)
        self.assertRegex(result.stderr, r"\A\[prompt: [^\n]*\]\n\Z")

    def test_ranks_that_share_processors_divide_them(self) -> None:
        alone = self.succeed("infer", "bench", "-m", LLAMA, "-p", 0, "-n", 1, "-r", 1, "-o", "json").stdout
        n_threads = int(re.findall(r'"n_threads": ?(\d+)', alone)[0])
        log = self.assert_same_logits([MPIRUN], 2, "-m", LLAMA, "-v").stderr
        self.assertEqual(re.findall(r"of 2, with -t (\d+)", log), [str(max(n_threads // 2, 1))] * 2)

    def test_a_rank_for_each_numa_node(self) -> None:
        binding = ("--map-by", "numa", "--bind-to", "numa:overload-allowed")
        if run_to_end(MPIRUN, *binding, "-n", 2, "true").status != 0:
            self.skipTest("mpirun cannot bind to NUMA nodes here")
        self.assert_same_logits([MPIRUN, *binding], 2, "-m", LLAMA)

    def test_a_host_that_uses_mpi_itself(self) -> None:
        result = run_to_end(MPIRUN, "-n", 3, os.environ["INFER_TEST_HOST"], LLAMA)
        expected = self.json("-m", LLAMA, "--raw", "-p", "a", "-n", 8, "--temp", 0, "--json")["tokens"]
        self.assertEqual(result.status, 0, result.stderr)
        self.assertEqual(list(map(int, result.stdout.split())), expected * 2)
        self.assertRegex(
            result.stderr, r"\A(0: cannot join the other ranks: the communicator is null.*\n){2}\Z"
        )

    def test_a_host_that_joins_twice_and_finalizes_early(self) -> None:
        result = run_to_end(MPIRUN, "-n", 2, os.environ["INFER_TEST_HOST"])
        self.assertEqual((result.status, result.stdout.count("to join twice")), (0, 2), result.stderr)

    def test_only_the_plug_in_needs_mpi(self) -> None:
        files = (program("infer"), BUILD_DIR / "lib/libinfer.so", BUILD_DIR / "lib/libinfer-mpi.so")
        self.assertEqual(["libmpi" in run_to_end("ldd", path).stdout for path in files], [False, False, True])


class Serving(MpiTest):
    def answers(self, server: Server) -> list[Any]:
        """To requests that run together and share a prefix, and to one that goes on from a kept cache."""
        common = "".join(str(i * i % 97) for i in range(40))

        def complete(i: int) -> Any:
            fields = {"max_tokens": 6, "seed": i, "logprobs": 2, "ignore_eos": True, "stream": i % 2 == 1}
            return outcome(server.post(COMPLETIONS, prompt=common + "#" * i, n=1 + i % 2, **fields))

        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(complete, range(4)))
        chats = [server.post(CHAT, messages=HELLO, max_tokens=6, seed=1, logprobs=True) for _ in range(2)]
        self.assertGreater(chats[1]["usage"]["prompt_tokens_details"]["cached_tokens"], 0)
        return [*found, *map(outcome, chats)]

    def test_it_answers_as_one_process_does_and_rests_in_between(self) -> None:
        with Server("-c", 512) as alone:
            expected = self.answers(alone)
        with Server("-c", 512, "--mpi", launcher=(MPIRUN, "-n", 3)) as spread:
            self.assertEqual(self.answers(spread), expected)
            follower = find_rank(spread.process.pid, 1)
            before = cpu_seconds(follower)
            time.sleep(1)
            self.assertLess(cpu_seconds(follower) - before, 0.1)
            os.kill(find_rank(spread.process.pid, 0), signal.SIGTERM)
            self.assertEqual(spread.process.wait(TIMEOUT_SECONDS), 0, spread.log)

    def test_it_ends_when_a_rank_has_frozen(self) -> None:
        server = Server("-c", 512, "--mpi", "--mpi-timeout", 3, launcher=(MPIRUN, "-n", 2))
        self.addCleanup(server.stop, checks=False)
        os.kill(find_rank(server.process.pid, 1), signal.SIGSTOP)
        response = server.request("POST", COMPLETIONS, {"prompt": "a"})
        self.assertGreaterEqual(response.status, 500)
        self.assertIn("rank 1 has not answered rank 0", response.json["error"]["message"])
        self.assertNotEqual(server.process.wait(TIMEOUT_SECONDS), 0)
        self.assertIn("rank 1 has not answered rank 0", server.log)


class Failures(MpiTest):
    def test_different_files(self) -> None:
        result = run_to_end(
            MPIRUN, *ranks(1, "-m", LLAMA, "-p", "a"), ":", *ranks(1, "-m", tiny_model("qwen3"))
        )
        self.assertEqual((result.status, result.stdout), (1, ""))
        self.assertEqual(result.stderr.count("infer: rank 1 has a different file than rank 0"), 1)

    def test_a_rank_dies(self) -> None:
        with started(MPIRUN, *ranks(2, *ENDLESS)) as launcher:
            self.assertTrue(launcher.stdout.read(1))
            os.kill(find_rank(launcher.pid, 1), signal.SIGKILL)
            result = finish(launcher)
        self.assertNotEqual(result.status, 0)
        self.assertRegex(result.stderr, r"rank 1 .* signal 9|lost contact with rank 1")


class TwoNamespaces(MpiTest):
    """Two hosts in all but their files: each rank has a network namespace, and a veth pair joins them. mpirun
    reaches the second through nsenter, in place of ssh."""

    def namespace(self) -> list[Argument]:
        """The words that run a command in a new one, which ends with the test."""
        holder = self.enter(started("unshare", "--net", "--uts", "sh", "-c", "echo; exec sleep 3600"))
        if not holder.stdout.read(1):
            self.skipTest("making a network namespace is not permitted")
        return ["nsenter", "--net", "--uts", "--target", holder.pid]

    def call(self, *words: Argument) -> str:
        result = run_to_end(*words)
        self.assertEqual(result.status, 0, result.stderr)
        return result.stdout

    def setUp(self) -> None:
        super().setUp()
        if not all(map(shutil.which, ("unshare", "nsenter", "ip", "ss"))):
            self.skipTest("needs unshare, nsenter, ip and ss")
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        self.enter = stack.enter_context
        self.first, self.second = self.namespace(), self.namespace()
        pair = ("wire", "type", "veth", "peer", "name", "wire", "netns", self.second[-1])
        if run_to_end(*self.first, "ip", "link", "add", *pair).status != 0:
            self.skipTest("making a veth pair is not permitted")
        for i, inside in enumerate((self.first, self.second), 1):
            links = f"ip address add 192.0.2.{i}/24 dev wire && ip link set wire up && ip link set lo up"
            self.call(*inside, "sh", "-c", f"hostname host{i} && {links}")
        # As after ssh, mpirun then knows of its daemon only over the wire.
        detached = f'{" ".join(map(str, self.second))} sh -c "$*" </dev/null >/dev/null 2>&1 &'
        agent = self.write("agent", f"#!/bin/sh\nshift\n{detached}\n")
        agent.chmod(0o755)
        settings = {"plm_rsh_agent": agent, "btl": "self,tcp", "btl_tcp_if_include": "wire"}
        settings |= {"oob_tcp_if_include": "wire", "orte_leave_session_attached": "1"}
        self.mpirun = [*self.first, MPIRUN, "--host", "192.0.2.1,192.0.2.2"]
        self.mpirun += [word for key, value in settings.items() for word in ("--mca", key, value)]

    def count_received_bytes(self) -> int:
        return int(re.findall(r"wire: *(\d+)", self.call(*self.second, "cat", "/proc/net/dev"))[0])

    def test_the_bits_of_one_process_cross_the_wire(self) -> None:
        log = self.assert_same_logits(self.mpirun, 2, "-m", LLAMA, "-b", 99, "-v").stderr
        n_counted = int(re.findall(r"rank 0 has sent (\d+) bytes", log)[0])
        self.assertTrue(100_000 < n_counted < self.count_received_bytes() < 1.5 * n_counted, n_counted)

    def test_the_wire_is_cut(self) -> None:
        with started(*self.mpirun, *ranks(2, *ENDLESS, "--mpi-timeout", 3)) as launcher:
            self.assertTrue(launcher.stdout.read(1))
            self.call(*self.second, "ip", "link", "set", "wire", "down")
            complaint = next(line for line in launcher.stderr if line.startswith(b"infer: "))
            self.call(*self.second, "ip", "link", "set", "wire", "up")  # mpirun waits for its daemon
            self.assertNotEqual(finish(launcher).status, 0)
        self.assertIn(b"rank 1 has not answered rank 0 for 3 seconds", complaint)

    def test_keepalives_end_even_an_idle_job_on_both_sides_of_a_cut(self) -> None:
        def unacknowledged(host: list[Argument]) -> list[int]:
            """The bytes of each open connection."""
            return list(map(int, re.findall(r"ESTAB +\d+ +(\d+)", self.call(*host, "ss", "--tcp", "--all"))))

        keepalives = {
            f"OMPI_MCA_oob_tcp_keepalive_{name}": n
            for name, n in (("time", "1"), ("intvl", "1"), ("probes", "2"))
        }
        server = Server("-c", 512, "--mpi", launcher=(*self.mpirun, "-n", 2), env=keepalives)
        self.addCleanup(server.stop, checks=False)
        self.assertTrue(unacknowledged(self.second))
        # TCP sends no keepalives while it waits for an acknowledgement, and those of the start come late.
        wait_until(lambda: not any(unacknowledged(self.first) + unacknowledged(self.second)), "all is sent")
        self.call(*self.second, "ip", "link", "set", "wire", "down")
        self.assertNotEqual(server.process.wait(TIMEOUT_SECONDS), 0)
        self.assertIn("lost communication with a remote daemon", server.log)
        wait_until(lambda: not unacknowledged(self.second), "rank 1 has ended")


if __name__ == "__main__":
    if not shutil.which(MPIRUN) or not re.search("Open ?(MPI|RTE)", run_to_end(MPIRUN, "--version").stdout):
        print("skipped: these need Open MPI's launcher")
        sys.exit(77)
    unittest.main()
