"""The type `auto`."""

from __future__ import annotations

import math
import re
import unittest

import tiny
from running import TextTest, digits

from support.programs import Argument, Result, run


class Auto(TextTest):
    def auto(self, *flags: Argument) -> Result:
        return run("quantize", self.source, self.out, "auto", "-t", 1, *flags)

    def assert_fills(self, n_bytes: int) -> None:
        self.assertTrue(0.99 * n_bytes <= self.out.stat().st_size <= n_bytes, self.out.stat().st_size)

    def test_it_beats_a_preset_in_its_size(self) -> None:
        self.source = self.checkpoint("llama")
        text = self.write("long.txt", digits(8, seed=1))
        for preset, flags in (("Q3_K_S", []), ("Q4_0", []), ("Q4_0", ["--calib", text])):
            with self.subTest(preset=preset, flags=flags):
                usual = self.divergence(preset, *flags)
                size = self.out.stat().st_size
                self.assertLess(self.divergence("auto", "--size", size, *flags), usual)
                self.assert_fills(size)

    def test_bits_go_where_they_matter(self) -> None:
        self.source = self.checkpoint("llama")
        model = self.editable()
        muted = model.tensors["blk.0.ffn_down.weight"]  # and so that whole block hardly counts
        muted.data = tiny.pack_floats([value / 256 for value in tiny.floats(muted)])
        self.source = model.save(self.scratch / "muted.gguf")
        self.divergence("auto", "--bpw", 4.5)
        for part in ("gate", "up", "down"):
            self.assertEqual(self.kinds()[f"blk.0.ffn_{part}.weight"], "Q2_K")
            self.assertNotIn(self.kinds()[f"blk.1.ffn_{part}.weight"], ("Q2_K", "Q3_K"))

    def test_all_kinds_of_model(self) -> None:
        for name in ("gpt2", "qwen3moe", "qwen35", "gemma3"):
            with self.subTest(name):
                self.source = self.checkpoint(name)
                self.assertLess(self.divergence("auto", "--bpw", 8), self.divergence("Q4_0", "--pure"))

    def test_bits_per_weight_are_those_of_the_report(self) -> None:
        self.source = self.checkpoint("llama")
        self.assertRegex(self.auto("--bpw", 3.5).stderr, r"3\.(4[789]|50) bits each")
        tensors = tiny.load(self.out).tensors.values()
        bits = 8 * sum(t.n_bytes for t in tensors) / sum(math.prod(t.shape) for t in tensors)
        self.assertTrue(0.99 * 3.5 <= bits <= 3.5, bits)

    def test_own_types_need_their_flag(self) -> None:
        def has_own_types() -> bool:
            return any(tiny.TYPES[kind][0] >= 65536 for kind in self.kinds().values())

        self.source = self.checkpoint("llama")
        self.divergence("auto", "--size", "400kB", "--calib", self.text)
        self.assertFalse(has_own_types())
        self.divergence("auto", "--size", "400kB", "--calib", self.text, "--own-types")
        self.assertTrue(has_own_types())
        self.assert_fills(400_000)

    def test_flags_overrule_it_and_count_against_the_budget(self) -> None:
        self.source = self.checkpoint("llama")
        self.divergence("auto", "--size", "900kB", "--tensor-type", "attn_q=F16")
        self.assertEqual(self.kinds()["blk.1.attn_q.weight"], "F16")
        self.assert_fills(900_000)

    def test_a_dry_run_and_more_threads_choose_the_same(self) -> None:
        self.divergence("auto", "--bpw", 6)
        flags: list[Argument] = ["auto", "--bpw", 6, "--dry-run", "-t", 3]
        listed = self.succeed("quantize", self.source, *flags, env={"OMP_DYNAMIC": "false"}).stdout
        self.assertEqual(dict(re.findall(r"(?m)^(\S+) .* -> (\S+)", listed)), self.kinds())

    def test_a_quantized_input_keeps_what_fits(self) -> None:
        self.divergence("Q4_0", "--pure")
        kinds, self.source = self.kinds(), self.out.rename(self.scratch / "small.gguf")
        self.assertIn("of the budget is left", self.auto("--size", "1GB").stderr)
        self.assertEqual(self.kinds(), kinds)

    def test_an_impossible_budget_names_the_least(self) -> None:
        self.source = self.checkpoint("llama")
        refused = self.auto("--size", 1000)
        self.assert_error(refused, "no mix is that small")
        self.assertEqual(list(self.scratch.glob("out*")), [])
        size, bits = re.findall(r"takes (.+), or (\S+) bits", refused.stderr)[0]
        self.assert_error(self.auto("--bpw", float(bits) - 0.02), "no mix is that small")
        for flags in (["--size", size], ["--bpw", bits]):
            self.assertEqual(self.auto(*flags).status, 0)

    def test_wrong_usage(self) -> None:
        self.assert_error(self.auto(), "either --size or --bpw", status=2)
        self.assert_error(self.auto("--size", "1GB", "--bpw", 4), "either --size or --bpw", status=2)
        self.assert_error(self.auto("--size", "large"), "such as 4GB", status=2)
        self.assert_error(self.auto("--bpw", 4, "--pure"), "--pure", status=2)
        for flags in (["--size", "1GB"], ["--bpw", "4"], ["--own-types"]):
            self.assert_error(self.attempt(*flags), flags[0], "needs the type auto", status=2)


if __name__ == "__main__":
    unittest.main()
