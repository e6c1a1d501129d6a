"""Every tiny model, imported and run, gives transformers' logits."""

from __future__ import annotations

import json
import unittest
from pathlib import Path
from typing import Any

from models.checkpoints import ORACLE, write_checkpoint
from models.logits import MAX_MEAN_KL, LogitsTest, Rows, largest_error, mean_kl, read_rows
from models.variants import BY_NAME, DIGITS, DOCUMENT, N_VOCAB, QUERY, VARIANTS, Variant

from support.programs import BUILD_DIR

# The weights are exact, so only the F16 cache rounds. The logits have a deviation of 2.
MAX_ERROR = 0.02
MAX_STATE_ERROR = 0.005  # their deviation is 1


def oracle(variant: Variant) -> Rows:
    return read_rows(ORACLE / f"{variant.name}.logits", len(variant.positions))


class Architectures(LogitsTest):
    def run_variant(self, variant: Variant, model: Path, *flags: str) -> Rows:
        rows = self.logits(model, variant.tokens, "-t", 1, "-c", variant.context, *flags)
        self.assertEqual(len(rows[0]), N_VOCAB)
        return [rows[position] for position in variant.positions]

    def test_logits_match(self) -> None:
        for variant in VARIANTS:
            for flags in ((), ("--isa", "generic", "-b", "7")):
                with self.subTest(variant.name, flags=flags):
                    found = self.run_variant(
                        variant, BUILD_DIR / "tiny-models" / f"{variant.name}.gguf", *flags
                    )
                    self.assertLess(mean_kl(oracle(variant), found), MAX_MEAN_KL)
                    self.assertLess(largest_error(oracle(variant), found), MAX_ERROR)

    def test_each_feature_matters(self) -> None:
        for variant in VARIANTS:
            for changes in variant.without:
                with self.subTest(variant.name, changes=changes):
                    model = self.convert(write_checkpoint(self.scratch / variant.name, variant, changes))
                    found = self.run_variant(variant, model)
                    self.assertGreater(largest_error(oracle(variant), found), 5 * MAX_ERROR)


class WithoutLogits(LogitsTest):
    def embed(self, name: str, *flags: str) -> Any:
        model = BUILD_DIR / "tiny-models" / f"{name}.gguf"
        return json.loads(
            self.succeed("infer", "embed", "-m", model, "--embd-normalize", "-1", *flags).stdout
        )

    def test_states_match(self) -> None:
        variant = BY_NAME["bert"]
        states = self.embed(variant.name, "--pooling", "none", "-p", f"{QUERY} {DOCUMENT}")
        self.assertEqual(len(states), len(variant.tokens))
        self.assertLess(
            largest_error(oracle(variant), [states[at] for at in variant.positions]), MAX_STATE_ERROR
        )

    def test_scores_match(self) -> None:
        for name, pair in (("bert-reranker", f"{QUERY}\t{DOCUMENT}"), ("qwen3-reranker", "\t".join(DIGITS))):
            with self.subTest(name):
                expected, found = read_rows(ORACLE / f"{name}.logits", 1), self.embed(name, "-p", pair)
                self.assertEqual(len(found), len(expected[0]))
                self.assertLess(largest_error(expected, [found]), MAX_STATE_ERROR)


if __name__ == "__main__":
    unittest.main()
