"""Matrices of type I2_S, as Microsoft's BitNet files have them: ternary codes, and then one float for all."""

from __future__ import annotations

import random
import struct
import unittest
from pathlib import Path

import tiny
from models.logits import LogitsTest, largest_error
from running import TextTest

from support.programs import run

TOKENS = list(range(1, 21))


def as_i2_s(shape: tuple[int, ...], levels: list[int], scale: float) -> tiny.Tensor:
    """Of each 128 weights, a byte holds four that are 32 apart, the first in its highest bits."""
    codes = bytes(
        sum(levels[first + 32 * run + i] + 1 << 6 - 2 * run for run in range(4))
        for first in range(0, len(levels), 128)
        for i in range(32)
    )
    return tiny.Tensor(shape, "I2_S", codes + struct.pack("<f", scale))


class BitNetFiles(TextTest, LogitsTest):
    def setUp(self) -> None:
        super().setUp()
        self.source = self.checkpoint("llama")
        self.model, self.twin = self.editable(), self.editable()
        self.levels, self.scales = {}, {}
        source = random.Random(1)
        for stem in ("blk.0.attn_k", "blk.0.ffn_down", "blk.1.ffn_gate"):
            n_cols, n_rows = shape = self.model.tensors[f"{stem}.weight"].shape
            levels = self.levels[stem] = source.choices((-1, 0, 1), k=n_cols * n_rows)
            scale = self.scales[stem] = source.randrange(1 << 23, 1 << 24) / (1 << 27)  # which no F16 holds
            self.model.tensors[f"{stem}.weight"] = as_i2_s(shape, levels, scale)
            self.twin.tensors[f"{stem}.weight"].data = tiny.pack_floats([level * scale for level in levels])

    def save(self) -> Path:
        return self.model.save(self.scratch / "i2_s.gguf")

    def test_they_run_as_their_floats_do(self) -> None:
        expected = self.logits(self.twin.save(self.scratch / "floats.gguf"), TOKENS)
        for flags in ([], ["--no-repack"], ["--no-mmap"]):
            self.assertLess(
                largest_error(expected, self.logits(self.save(), TOKENS, "--act", 16, *flags)), 5e-3
            )

    def test_converting_loses_nothing(self) -> None:
        self.succeed("quantize", self.save(), self.out, "F32")
        written = tiny.load(self.out).tensors
        for stem, levels in self.levels.items():
            self.assertEqual(list(tiny.floats(written[f"{stem}.weight"])), levels)
            self.assertEqual(tiny.floats(written[f"{stem}.scale"]), (self.scales[stem],))

        rules = [flag for stem in self.levels for flag in ("--tensor-type", f"{stem}=TQ2_0")]
        self.succeed("quantize", self.save(), self.out, "F32", *rules)
        self.assertEqual(self.logits(self.out, TOKENS), self.logits(self.save(), TOKENS))

    def test_a_scale_is_never_left_out(self) -> None:
        shape = self.model.tensors["token_embd.weight"].shape
        self.model.tensors["token_embd.weight"] = tiny.Tensor(shape, "I2_S")
        self.assert_error(run("infer", "-m", self.save(), "-p", "1"), "token_embd.scale")

        self.model.tensors["spare.weight"] = tiny.Tensor((256, 2), "I2_S")
        result = run("quantize", self.save(), self.out, "Q8_0")
        self.assertIn("spare.weight: the type I2_S can be read, but not written", result.stderr)
        self.assertFalse(result.status == 0 or self.out.exists())

        path = self.save()
        path.write_bytes(path.read_bytes()[:-29])
        self.assert_error(run("infer", "inspect", path), "cut short")

        self.model.tensors["spare"] = tiny.Tensor((256, 2), "I2_S")
        self.assert_error(run("infer", "inspect", self.save()), "spare: only a matrix of weights")


if __name__ == "__main__":
    unittest.main()
