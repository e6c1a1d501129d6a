"""Ranks that do not fit together, and ranks that are lost."""

from __future__ import annotations

import signal
import unittest
from pathlib import Path

from cli.tiny import LLAMA, infer, tiny_model
from cluster.ranks import RanksTest, Wires, finish, job, start

from support.programs import Argument

ENDLESS = ("-m", LLAMA, "--raw", "-p", "a", "-c", 1_000_000, "--ignore-eos")
GREETING_BYTES = 64


def briefly(*flags: Argument, model: Path = LLAMA) -> tuple[Argument, ...]:
    return ("-m", model, "-p", "a", "-n", 2, *flags)


class Mismatches(RanksTest):
    def test_one_bit_of_a_file_differs(self) -> None:
        content = bytearray(LLAMA.read_bytes())
        content[len(content) // 2] ^= 1
        other = self.write("other.gguf", bytes(content))
        result = self.run_job(briefly(), briefly(), briefly(model=other))
        self.assert_error(result, "rank 2 has a different file than rank 0")

    def test_another_model_or_other_overrides(self) -> None:
        override = ("--override-kv", "llama.rope.freq_base=float:600")
        for other in (briefly(model=tiny_model("qwen35")), briefly(*override)):
            self.assert_error(self.run_job(briefly(), other), "rank 1 has a different file")

    def test_a_copy_under_another_name_is_the_same_file(self) -> None:
        copy = self.write("copy.gguf", LLAMA.read_bytes())
        found = self.run_job(briefly("--temp", 0), ("-m", copy))
        self.assertEqual((found.status, found.raw_stdout), (0, self.infer(*briefly("--temp", 0)).raw_stdout))

    def test_a_file_is_missing_on_one_rank(self) -> None:
        absent = self.scratch / "absent.gguf"
        self.assert_error(self.run_job(briefly(), briefly(model=absent)), f"rank 1: {absent}: cannot open")
        self.assert_error(self.run_job(briefly(model=absent), briefly()), f"infer: {absent}: cannot open")

    def test_kernel_layers_differ(self) -> None:
        if "(generic)" in self.infer(*briefly("-v")).stderr:
            self.skipTest("there is only one layer")
        result = self.run_job(briefly(), briefly("--isa", "generic"))
        self.assert_error(result, "rank 1 runs the kernel layer generic", "--isa")

    def test_versions_differ(self) -> None:
        with Wires(2) as wires, start(briefly(), wires, 0) as leader:
            wires.streams[1, 0].sendall(b"9.9.9".ljust(GREETING_BYTES, b"\0"))
            self.assert_error(finish(leader), "rank 1 runs infer 9.9.9, and rank 0")


class Refusals(RanksTest):
    def test_what_cannot_be_spread(self) -> None:
        for flags, reason in [
            (("--no-mmap",), "must be mapped"),
            (("-ngl", 99), "CPUs alone"),
            (("--device", "CUDA0"), "CPUs alone"),
        ]:
            self.assert_error(self.run_job(briefly(*flags), briefly(*flags)), reason)
            self.assert_error(self.run_job(briefly(), briefly(*flags)), "rank 1: ", reason)

    def test_rank_0_ends_before_it_loads(self) -> None:
        self.assert_error(self.run_job(*[("-m", LLAMA)] * 3), "no prompt", status=2)

    def test_inspect_would_plan_for_one_process(self) -> None:
        self.assert_error(self.run_job(*[("inspect", LLAMA)] * 2), "drop --mpi", status=2)

    def test_without_the_plug_in(self) -> None:
        self.assert_error(infer(*briefly("--mpi"), env={"INFER_MPI_PLUGIN": ""}), "turns the plug-in off")

    def test_a_timeout_without_ranks(self) -> None:
        self.assert_error(infer(*briefly("--mpi-timeout", 5)), "--mpi-timeout needs --mpi", status=2)


class Losses(RanksTest):
    def lose(self, lost: int, how: signal.Signals, *words: str, flags: tuple[Argument, ...] = ()) -> None:
        """The other ranks must end by themselves, and each say why."""
        with job(*[(*ENDLESS, *flags)] * 3) as ranks:
            self.assertTrue(ranks[0].stdout.read(1))
            ranks.pop(lost).send_signal(how)
            for result in map(finish, ranks):
                self.assertEqual(result.status, 1, result.stderr)
                self.assertRegex(result.stderr, rf"\Ainfer: ({'|'.join(words)}).*\n\Z")

    def test_a_rank_dies(self) -> None:
        for lost in range(3):
            self.lose(lost, signal.SIGKILL, rf"rank \d has lost contact with rank {lost}")

    def test_a_rank_freezes(self) -> None:
        """A rank that waits for one that waits for the frozen one may give up first."""
        self.lose(
            2, signal.SIGSTOP, r"rank \d has not answered rank \d for 3 seconds", flags=("--mpi-timeout", 3)
        )

    def test_a_rank_never_speaks(self) -> None:
        with Wires(2) as wires, start(briefly("--mpi-timeout", 0.2), wires, 0) as leader:
            self.assert_error(finish(leader), "rank 1 has not answered rank 0 for 0.2 seconds")


if __name__ == "__main__":
    unittest.main()
