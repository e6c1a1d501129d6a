"""Each walk of quantize over the graphs that differ most from that of Llama, and over one without logits."""

from __future__ import annotations

import json
import math
import unittest
from pathlib import Path

import tiny
from models.checkpoints import write_checkpoint
from models.variants import BY_NAME
from running import CHUNK, TextTest, digits

from support.programs import Argument, run

# Gated shared experts, borrowed caches and inputs for each layer, experts beside an MLP, experts with biases,
# and products by head.
FAMILIES = ("qwen2moe", "gemma4-shared", "gemma4-experts", "gpt-oss-mxfp4", "deepseek2-v3")


class Decoders(TextTest):
    def test_calibration_helps_and_reports_the_engines_figures(self) -> None:
        # Enough text that the gain is several standard errors, since each kernel layer rounds in its own way.
        other, imatrix = self.write("other.txt", digits(16, seed=2)), self.scratch / "imatrix.gguf"
        for name in FAMILIES:
            with self.subTest(name):
                self.source = self.as_gguf(self.checkpoint(name))
                arguments: list[Argument] = [self.source, self.out, "W4A4", "--eval", other, "-t", 1]
                plain = self.figures(run("quantize", *arguments))
                found = self.figures(
                    run("quantize", *arguments, "--calib", self.text, "--save-imatrix", imatrix)
                )
                self.assertEqual(found, self.perplexity(self.source, other, "-c", CHUNK))
                self.assertLess(float(found[0]), float(plain[0]))
                self.assertNotIn(
                    "lacks",
                    self.succeed("quantize", self.source, self.out, "Q4_0", "--imatrix", imatrix).stderr,
                )

    def test_auto_beats_a_smaller_plain_type(self) -> None:
        for name in FAMILIES:
            with self.subTest(name):
                self.source = self.checkpoint(name)
                self.assertLess(self.divergence("auto", "--bpw", 8), self.divergence("Q4_0", "--pure"))

    def test_auto_finds_the_types_that_ternary_weights_fit(self) -> None:
        self.source = self.checkpoint("bitnet-packed")
        self.assertLess(self.divergence("auto", "--bpw", 6), 2 * self.divergence("Q4_0"))

    def test_calibration_makes_up_for_pruning_heads_and_biased_experts(self) -> None:
        for name, stack in (("deepseek2-lite", "attn_k_b"), ("gpt-oss", "ffn_up_exps")):
            with self.subTest(name):
                self.source = self.checkpoint(name)
                plain = self.divergence("Q8_0", "--prune", "2:4")
                self.assertLess(self.divergence("Q8_0", "--prune", "2:4", "--calib", self.text), plain)
                self.assertEqual(self.kinds()[f"blk.0.{stack}.weight"], "Q8_0_MASK16")

    def test_shared_experts_and_mlps_beside_experts_get_thresholds(self) -> None:
        for name in ("qwen2moe", "gemma4-experts"):
            with self.subTest(name):
                self.source = self.as_gguf(self.checkpoint(name))
                self.succeed("quantize", self.source, self.out, "F32", "--calib", self.text, "-t", 1)
                self.assertGreater(min(tiny.load(self.out).keys["infer.mlp_thresholds"]), 0)
                few, most = (
                    float(self.perplexity(self.source, self.text, "-c", CHUNK, "--mlp-sparsity", share)[0])
                    for share in (0.2, 0.8)
                )
                self.assertLess(few, most)


class Embedders(TextTest):
    def setUp(self) -> None:
        super().setUp()
        self.source = write_checkpoint(self.scratch / "bert", BY_NAME["bert"])

    def embed(self, model: Path) -> list[float]:
        return list(json.loads(self.succeed("infer", "embed", "-m", model, "-p", "w60 w100 w200").stdout))

    def test_rounding_needs_no_logits(self) -> None:
        self.source = self.as_gguf(self.source)
        exact = self.embed(self.source)
        for arguments, least_cosine in (
            (["Q8_0"], 0.999),
            (["HIGGS4"], 0.9),
            (["Q8_0", "--prune", "0.1"], 0.9),
        ):
            self.succeed("quantize", self.source, self.out, *arguments)
            found = self.embed(self.out)
            cosine = sum(a * b for a, b in zip(exact, found)) / math.hypot(*exact) / math.hypot(*found)
            self.assertTrue(least_cosine < cosine < 1, cosine)

    def test_what_needs_logits_is_refused(self) -> None:
        requests: list[list[Argument]] = [
            ["Q8_0", "--calib", self.text],
            ["Q8_0", "--eval", self.text],
            ["Q8_0", "--drop", "ffn.0"],
            ["auto", "--bpw", 8],
        ]
        for arguments in requests:
            self.assert_error(run("quantize", self.source, self.out, *arguments), "predicts no tokens")
        self.assertFalse(self.out.exists())


if __name__ == "__main__":
    unittest.main()
