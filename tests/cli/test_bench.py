"""infer bench: what it counts and how it drives a peer. No test depends on how fast anything is."""

from __future__ import annotations

import json
import os
import statistics
import sys
import unittest
from pathlib import Path
from typing import Any

from cli.tiny import LLAMA, InferTest, infer, parse_json, tiny_model

from support.programs import Argument

# Logs its arguments, and reports 100 t/s on its first run, 400 on its second, 900 on its third.
PEER = """#!{python}
import json, pathlib, sys
if sys.argv[1] == "--help":
    print({help!r})
    sys.exit(0)
log = pathlib.Path(sys.argv[0]).with_name("calls")
with log.open("a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
speed = 100 * len(log.read_text().splitlines()) ** 2
{answer}
"""
ANSWER = (
    """print("[\\nlog text"); print("more log text", file=sys.stderr); print('{"avg_ts": %f}]' % speed)"""
)


class BenchTest(InferTest):
    def bench(self, *flags: Argument, model: Path = LLAMA) -> Any:
        return self.json("bench", "-m", model, "-o", "json", *flags)

    def assert_counts(self, row: Any, n_tokens: int) -> None:
        for nanoseconds, speed in zip(row["samples_ns"], row["samples_ts"]):
            self.assertAlmostEqual(nanoseconds * speed / 1e9, n_tokens, delta=0.05)

    def peer(self, answer: str = ANSWER, help_text: str = "-d, --n-depth <n>") -> Path:
        path = self.write(
            "a peer; $(named oddly)", PEER.format(python=sys.executable, help=help_text, answer=answer)
        )
        path.chmod(0o755)
        return path

    def calls(self) -> list[list[str]]:
        return [json.loads(line) for line in (self.scratch / "calls").read_text().splitlines()]

    def test_defaults(self) -> None:
        rows = self.bench()
        self.assertEqual(
            [(r["n_prompt"], r["n_gen"], r["n_depth"]) for r in rows], [(512, 0, 0), (0, 128, 0)]
        )
        for row in rows:
            self.assertEqual((len(row["samples_ts"]), row["n_threads"]), (5, 1))
            self.assertAlmostEqual(row["avg_ts"] / statistics.mean(row["samples_ts"]), 1, places=6)
            self.assertAlmostEqual(row["stddev_ts"] / statistics.stdev(row["samples_ts"]), 1, places=3)

    def test_exactly_the_named_tokens_are_timed(self) -> None:
        for name in ("llama", "gemma3", "qwen35"):
            rows = self.bench("-p", "1,40", "-n", 1, "-n", 9, "-d", "0,1,45", "-r", 2, model=tiny_model(name))
            tests = [(p, n, d) for d in (0, 1, 45) for p, n in [(1, 0), (40, 0), (0, 1), (0, 9)]]
            self.assertEqual([(r["n_prompt"], r["n_gen"], r["n_depth"]) for r in rows], tests)
            for row in rows:
                with self.subTest(model=name, row=row):
                    self.assert_counts(row, row["n_prompt"] + row["n_gen"])

    def test_the_tokens_of_all_sequences_count(self) -> None:
        for n_parallel, step_tokens, depth in [(3, 512, 50), (3, 3, 20), (5, 16, 50), (40, 512, 2)]:
            flags = ("--parallel", n_parallel, "-b", step_tokens, "-d", f"0,{depth}")
            rows = self.bench("-p", 10, "-n", 6, "-r", 2, *flags)
            self.assertEqual([row["n_parallel"] for row in rows], [n_parallel, n_parallel, 1, n_parallel])
            for row in rows:
                with self.subTest(flags=flags, row=row):
                    self.assert_counts(row, row["n_parallel"] * (row["n_prompt"] + row["n_gen"]))

    def test_the_other_formats(self) -> None:
        flags = ("bench", "-m", LLAMA, "-p", 0, "-n", "2,3", "-d", 8, "-r", 1, "--no-warmup")
        table = self.infer(*flags)
        self.assertRegex(table.stdout, r"\| tg2 @ d8 +\| +[\d.]+ ± +0\.00 \|\n\| tg3 @ d8 ")
        self.assertEqual(table.stderr, "")
        lines = self.infer(*flags, "-o", "jsonl").stdout.splitlines()
        self.assertEqual([parse_json(line)["n_gen"] for line in lines], [2, 3])

    def test_a_context_that_is_too_short(self) -> None:
        self.assert_error(infer("bench", "-m", LLAMA, "-p", 99, "-n", 0, "-c", 64), "100", "64")
        self.assert_error(infer("bench", "-m", LLAMA, "-p", 2**31 - 1, "-d", 2**31 - 1), "context")

    def test_threads_follow_the_processors_that_the_process_was_given(self) -> None:
        def threads(*flags: Argument, **options: Any) -> tuple[int, str]:
            result = self.succeed(
                "infer", "bench", "-m", LLAMA, "-p", 1, "-n", 0, "-o", "json", *flags, **options
            )
            return parse_json(result.stdout)[0]["n_threads"], result.stderr

        def keep_to_one() -> None:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

        self.assertEqual(threads(preexec_fn=keep_to_one), (1, ""))
        count, note = threads("-t", 3, preexec_fn=keep_to_one, env={"OMP_DYNAMIC": None})
        self.assertEqual(count, 1)
        self.assertIn("using -t 1", note)
        self.assertEqual(threads("-t", 3, preexec_fn=keep_to_one, env={"OMP_DYNAMIC": "false"}), (3, ""))
        # OpenMP then binds the main thread to one processor before the program starts.
        self.assertEqual(threads(env={"OMP_PROC_BIND": "true"}), threads())

    def test_a_peer(self) -> None:
        extra = ("--peer-arg", "-fa", "--peer-arg", "two words")
        prompt, gen = self.bench("-p", 8, "-n", 4, "-d", 16, "-r", 3, "--peer", self.peer(), *extra)
        start, end = ["-m", str(LLAMA), "-t", "1"], ["-r", "1", "-o", "json", "-d", "16", "-fa", "two words"]
        calls = [[*start, "-p", "8", "-n", "0", *end]] * 3 + [[*start, "-p", "0", "-n", "4", *end]] * 3
        self.assertEqual(self.calls(), calls)
        self.assertEqual((prompt["peer_samples_ts"], gen["peer_avg_ts"] // 1), ([100, 400, 900], 2566))
        for row in (prompt, gen):
            ratios = [ours / theirs for ours, theirs in zip(row["samples_ts"], row["peer_samples_ts"])]
            self.assertAlmostEqual(row["ratio"] / statistics.median(ratios), 1, places=6)

        self.assertIsNone(prompt["bandwidth_share"])
        self.assertGreater(gen["bandwidth_share"], 0)

    def test_several_peers_take_turns_with_their_own_arguments(self) -> None:
        peer = self.peer()
        flags = (
            "--peer-arg=a",
            "--peer",
            peer,
            "--peer-arg",
            "b",
            f"--peer={peer}",
            "--peer",
            peer,
            "--peer-arg",
            "c",
        )
        (row,) = self.bench("-p", 0, "-n", 4, "-r", 2, *flags)
        arguments = [["a", "b"], [], ["c"]]
        self.assertEqual([call[12:] for call in self.calls()], arguments * 2)
        self.assertEqual([p["command"] for p in row["peers"]], [[str(peer), *words] for words in arguments])
        self.assertEqual(
            [p["peer_samples_ts"] for p in row["peers"]], [[100, 1600], [400, 2500], [900, 3600]]
        )
        for each in row["peers"]:
            ratios = [ours / theirs for ours, theirs in zip(row["samples_ts"], each["peer_samples_ts"])]
            self.assertAlmostEqual(each["ratio"] / statistics.median(ratios), 1, places=6)
        self.assertEqual((row["ratio"], row["peer_avg_ts"]), (row["peers"][2]["ratio"], 2250))
        self.assert_error(infer("bench", "-m", LLAMA, *["--peer", peer] * 9), "at most 8", status=2)

    def test_a_peer_that_spells_depth_as_gp(self) -> None:
        peer = self.peer(help_text="-gp <pp,tg>")
        table = self.infer("bench", "-m", LLAMA, "-p", 8, "-n", 4, "-d", 16, "-r", 1, "--peer", peer).stdout
        self.assertEqual([" ".join(call[4:]) for call in self.calls()], ["-p 0 -n 0 -r 1 -o json -gp 16,4"])
        self.assertRegex(table, r"pp8 @ d16 .*\| +- \| +- \| +- \|\n\| tg4 @ d16 .* 100\.00 ± .*% \|\n")

    def test_peers_that_fail(self) -> None:
        flags = ("bench", "-m", LLAMA, "-p", 4, "-n", 0, "-r", 1, "-o", "json", "--peer")
        self.assert_error(infer(*flags, self.scratch / "absent"), "absent", "No such file")
        self.assert_error(infer(*flags, self.peer("sys.exit('first\\nno such model')")), "no such model")
        self.assert_error(infer(*flags, self.peer("print('hello')")), "no avg_ts")
        self.assert_error(infer(*flags, self.peer(f"{ANSWER}; {ANSWER}")), "several tests")


if __name__ == "__main__":
    unittest.main()
