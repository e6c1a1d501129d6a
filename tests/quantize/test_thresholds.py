"""The thresholds that `quantize --calib` stores for `--mlp-sparsity`."""

from __future__ import annotations

import math
import unittest

import tiny
from running import TextTest, digits

from support.programs import Argument

KEY = "infer.mlp_thresholds"
N_STEPS = 19


class Thresholds(TextTest):
    def table(self, kind: str, *flags: Argument) -> list[list[float]]:
        self.succeed("quantize", self.source, self.out, kind, "-t", 1, *flags)
        values = tiny.load(self.out).keys.get(KEY, [])
        return [values[i : i + N_STEPS] for i in range(0, len(values), N_STEPS)]

    def test_those_of_a_lone_mlp_are_the_quantiles_of_its_neurons(self) -> None:
        self.source = self.checkpoint("qwen2")
        text = digits(2, seed=1)
        first, second = self.table("F32", "--calib", self.write("short.txt", text), "--drop", "attn.0,ffn.1")
        self.assertEqual(second, [0] * N_STEPS)

        model = tiny.load(self.out)  # whose first MLP meets the embedding itself
        embedding, gate = (
            tiny.rows(model.tensors[f"{name}.weight"]) for name in ("token_embd", "blk.0.ffn_gate")
        )
        gains = tiny.floats(model.tensors["blk.0.ffn_norm.weight"])
        epsilon = model.keys["qwen2.attention.layer_norm_rms_epsilon"]
        magnitudes = []
        for digit in set(text):
            x = embedding[model.keys["tokenizer.ggml.tokens"].index(digit)]
            rms = math.sqrt(sum(value**2 for value in x) / len(x) + epsilon)
            sums = (sum(w * g * value for w, g, value in zip(row, gains, x)) / rms for row in gate)
            magnitudes += [abs(z / (1 + math.exp(-z))) for z in sums] * text.count(digit)
        for step, threshold in enumerate(first, 1):
            share = sum(magnitude < threshold for magnitude in magnitudes) / len(magnitudes)
            self.assertAlmostEqual(share, step / 20, delta=0.02)

    def test_a_layer_that_matters_less_skips_more(self) -> None:
        model = self.editable()
        whole = model.tensors["blk.0.ffn_down.weight"], model.tensors["blk.1.ffn_down.weight"]
        for faint in (0, 1):
            for layer, tensor in enumerate(whole):
                values = [value / (16 if layer == faint else 1) for value in tiny.floats(tensor)]
                model.tensors[f"blk.{layer}.ffn_down.weight"] = tiny.Tensor(
                    tensor.shape, data=tiny.pack_floats(values)
                )
            self.source = model.save(self.scratch / "faint.gguf")
            table = self.table("Q8_0", "--calib", self.text)
            self.assertGreater(table[faint][4], 4 * table[1 - faint][4])

    def test_they_outlast_rounding_but_no_other_change(self) -> None:
        measured = self.table("F16", "--calib", self.text)
        self.assertEqual(len(measured), 2)
        self.source = self.out.rename(self.scratch / "measured.gguf")
        self.assertEqual(self.table("Q8_0"), measured)
        self.assertEqual(self.table("Q8_0", "--drop", "attn.0"), [])
        self.assertEqual(self.table("Q8_0", "--prune", 0.5), [])
        self.assertEqual(self.table("Q4_0", "--prune", 0.01), measured)  # which comes to no tile
        self.assertNotIn(self.table("F16", "--drop", "attn.0", "--calib", self.text), ([], measured))

    def logits(self, model: tiny.Model, *flags: Argument) -> bytes:
        path = model.save(self.scratch / "run.gguf")
        return self.succeed(
            "infer", "logits", "-m", path, "--ids", 50, "-o", "/dev/stdout", *flags
        ).raw_stdout

    def test_the_engine_takes_each_layers_own_for_the_share(self) -> None:
        model = self.editable()
        dense, by_share = self.logits(model), self.logits(model, "--mlp-sparsity", 0.97)
        without = self.editable()
        down = without.tensors["blk.1.ffn_down.weight"]
        down.data = bytes(down.n_bytes)

        def sparse(share: float, second_layer: dict[int, float]) -> bytes:
            model.keys[KEY] = [0.0] * N_STEPS + [second_layer.get(step, 0.0) for step in range(1, 20)]
            return self.logits(model, "--mlp-sparsity", share)

        self.assertEqual(sparse(0.25, {5: 1e9}), self.logits(without))
        self.assertEqual(sparse(0.25, {4: 1e9, 6: 1e9}), dense)
        between = sparse(0.3125, {6: 0.25, 7: 0.5})
        self.assertEqual(between, sparse(0.25, {5: 0.3125}))
        self.assertNotIn(between, (sparse(0.25, {5: 0.25}), sparse(0.25, {5: 0.4375})))
        self.assertEqual(sparse(0.97, {19: 1e9}), by_share)

    def test_experts_have_none(self) -> None:
        self.source = self.checkpoint("mixtral")
        self.assertEqual(self.table("F16", "--calib", self.text), [])


if __name__ == "__main__":
    unittest.main()
