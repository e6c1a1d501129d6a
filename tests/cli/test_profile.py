"""infer bench --profile: the work that it counts, against counts made here from the models' tensors."""

from __future__ import annotations

import math
import resource
import unittest
from pathlib import Path
from typing import Any

from cli.tiny import LLAMA, InferTest, infer, tiny_model

from support.programs import Argument

PRODUCTS = ("linear", "gated linear")


def total(row: Any, field: str, *ops: str) -> float:
    return sum(entry[field] for entry in row["profile"] if not ops or entry["op"] in ops)


class ProfileTest(InferTest):
    def profile(self, model: Path, *flags: Argument) -> Any:
        return self.json("bench", "-m", model, "--profile", "-o", "json", "-r", 2, *flags)

    def matrices(self, model: Path, *parts: str) -> tuple[int, int]:
        """The weights and bytes of the matrices whose names hold one of `parts`."""
        tensors = self.json("inspect", model, "--json")["tensors"]
        chosen = [t for t in tensors if len(t["shape"]) > 1 and any(part in t["name"] for part in parts)]
        return sum(math.prod(t["shape"]) for t in chosen), sum(t["bytes"] for t in chosen)

    def test_quiet_neurons_are_not_counted(self) -> None:
        model = self.quantized("Q4_0")
        (gen,) = self.profile(model, "-p", 0, "-n", 2, "--mlp-sparsity", 0.5)
        n_bytes, n_halved = (
            self.matrices(model, "blk.", "output.")[1],
            self.matrices(model, "ffn_up", "ffn_down")[1],
        )
        self.assertEqual((gen["mlp_sparsity"], total(gen, "bytes", *PRODUCTS)), (0.5, n_bytes - n_halved / 2))

    def test_products_and_their_limits(self) -> None:
        model = self.quantized("Q8_0")
        prompt, gen = self.profile(model, "-p", 40, "-n", 3, "-d", 5, "--parallel", 2)
        n_weights, n_bytes = self.matrices(model, "blk.", "output.")
        self.assertEqual(
            (total(gen, "macs", *PRODUCTS), total(gen, "bytes", *PRODUCTS)), (2 * n_weights, n_bytes)
        )

        # After its last attention, a prompt goes on with one row.
        last = self.json("inspect", model, "--json")["metadata"]["llama.block_count"] - 1
        n_late, _ = self.matrices(model, f"blk.{last}.ffn", f"blk.{last}.attn_output")
        n_early = self.matrices(model, "blk.")[0] - n_late
        self.assertEqual(total(prompt, "macs", *PRODUCTS), 40 * n_early + (n_weights - n_early))
        gated = {(e["rows"], e["calls"]) for e in prompt["profile"] if e["op"] == "gated linear"}
        self.assertEqual(gated, {(40, last), (1, 1)})

        for row, n_steps in [(prompt, 1), (gen, 3)]:
            self.assertAlmostEqual(total(row, "share"), 1)
            self.assertLessEqual(total(row, "ms") * n_steps, (row["avg_ns"] + 1) / 1e6)
            times = [entry["ms"] for entry in row["profile"]]
            self.assertEqual(times, sorted(times, reverse=True))
            self.assertEqual([total(row, "calls", op) for op in ("schedule", "launch", "sample")], [1, 1, 1])
            for entry in row["profile"]:
                peak = row["integer_gmacs" if entry["op"] in PRODUCTS else "float_gmacs"]
                shares = {"compute": entry["gmacs"] / peak, "memory": entry["gbs"] / row["bandwidth_gbs"]}
                if entry["limit"]:
                    self.assertAlmostEqual(entry["limit_share"] / max(shares.values()), 1, places=5)
                    self.assertEqual(shares[entry["limit"]], max(shares.values()))
                else:
                    self.assertEqual((entry["macs"], entry["bytes"], entry["limit_share"]), (0, 0, None))
        rate = 3 * total(gen, "bytes") / gen["avg_ns"]
        self.assertAlmostEqual(gen["bandwidth_share"] * gen["bandwidth_gbs"] / rate, 1, places=3)

    def test_attention_sees_its_window(self) -> None:
        """Two layers have a window of 24 and one has none. 4 heads of 32 share 2 of keys and values."""
        for row in self.profile(tiny_model("gemma3"), "-p", "9,70", "-n", 6, "-d", "0,20,100"):
            start = row["n_depth"] if row["n_prompt"] else max(row["n_depth"], 1)
            positions = range(start, start + row["n_prompt"] + row["n_gen"])
            steps = [positions] if row["n_prompt"] else [[position] for position in positions]
            n_pairs = n_slots = 0
            for step in steps:
                for window in (24, 24, 1000):
                    seen = [(q, k) for q in step for k in range(q + 1) if q - k < window]
                    n_pairs += len(seen)
                    n_slots += len({k for _, k in seen})
            with self.subTest(positions=positions):
                self.assertAlmostEqual(
                    total(row, "macs", "attention") * len(steps), n_pairs * 4 * 64, delta=0.5
                )
                self.assertAlmostEqual(
                    total(row, "bytes", "attention") * len(steps), n_slots * 2 * 128, delta=0.5
                )

    def test_only_the_experts_in_use_count(self) -> None:
        model = tiny_model("qwen3moe")
        (gen,) = self.profile(model, "-p", 0, "-n", 2)
        n_weights, n_bytes = self.matrices(model, "_exps")
        self.assertEqual(
            (total(gen, "macs", "experts"), total(gen, "bytes", "experts")), (n_weights / 2, n_bytes / 2)
        )
        self.assertIn("3 of 6: F16 32+32 x 64, F16 64 x 32", [entry["shape"] for entry in gen["profile"]])

    def test_recurrent_layers_read_their_state(self) -> None:
        """Three layers have 6 heads of 32 x 32, and 4 taps on 320 channels."""
        (gen,) = self.profile(tiny_model("qwen35"), "-p", 0, "-n", 2, "--parallel", 5)
        self.assertEqual(total(gen, "bytes", "delta scan"), 3 * 5 * 6 * 32 * 32 * 4)
        self.assertEqual(total(gen, "macs", "convolve"), 3 * 5 * 4 * 320)

    def test_the_table(self) -> None:
        table = self.infer("bench", "-m", LLAMA, "--profile", "-p", 8, "-n", 2, "-r", 1).stdout
        self.assertRegex(
            table, r"limits: [\d.]+ GB/s from memory, \d+ GMAC/s in integers, \d+ GMAC/s in floats"
        )
        self.assertRegex(table, r"(?s)\| pp8 .*\| total .* 100\.0% .*\| tg2 .*\| total .* 100\.0% ")
        self.assertRegex(
            table, r"\| gated linear +\| CPU +\| \w+ +\| F16 256\+256 x 256 +\| +8 \|.*% (compute|memory ) \|"
        )

    def test_timings_survive_a_lack_of_memory_for_the_limits(self) -> None:
        def limit() -> None:
            resource.setrlimit(resource.RLIMIT_AS, (250 << 20, 250 << 20))

        command = ("bench", "-m", LLAMA, "-p", 0, "-n", 2, "-r", 1)
        if infer(*command, preexec_fn=limit).status != 0:
            self.skipTest("this build needs more address space, as sanitizers do")
        (row,) = self.json(*command, "--profile", "-o", "json", preexec_fn=limit)
        self.assertGreater(row["avg_ts"], 0)
        self.assertIsNone(row["bandwidth_gbs"])
        result = self.infer(*command, "--profile", preexec_fn=limit)
        self.assertIn("the limits are left out", result.stderr)
        self.assertNotIn("nan", result.stdout)


if __name__ == "__main__":
    unittest.main()
