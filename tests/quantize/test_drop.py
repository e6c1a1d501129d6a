"""Dropping sublayers. The oracle is the whole model with those sublayers' output matrices zeroed."""

from __future__ import annotations

import json
import math
import re
import unittest
from pathlib import Path

import tiny
from models.logits import LogitsTest, largest_error
from running import CHUNK, TextTest, digits

from support.programs import Argument, Result, run

TOKENS = list(range(3, 43))
OUTPUTS = {"attn": "attn_output|ssm_out", "ffn": "ffn_down(_exps|_shexp)?|proj"}


class DropTest(TextTest, LogitsTest):
    def attempt(self, *flags: Argument) -> Result:
        return run("quantize", self.source, self.out, "F16", "-t", 1, *flags)

    def drop(self, *flags: Argument) -> str:
        return self.succeed("quantize", self.source, self.out, "F32", "-t", 1, *flags).stderr

    def zeroed(self, model: tiny.Model, names: str) -> Path:
        tensors = dict(model.tensors)
        for kind, layer in (name.split(".") for name in names.split(",")):
            found = [name for name in tensors if re.match(rf"blk\.{layer}\.({OUTPUTS[kind]})\.", name)]
            self.assertTrue(found)
            tensors |= {name: tiny.Tensor(tensors[name].shape) for name in found}
            if kind == "ffn" and (scale := f"blk.{layer}.layer_output_scale.weight") in tensors:
                tensors[scale] = tiny.Tensor((1,), data=tiny.pack_floats([1.0]))
        return tiny.Model(model.keys, tensors).save(self.scratch / "zeroed.gguf")

    def run_model(self, path: Path, *flags: Argument) -> list[list[float]]:
        return [list(row) for row in self.logits(path, TOKENS, "-t", 1, *flags)]


class Named(DropTest):
    def test_every_architecture_equals_its_zeroed_twin(self) -> None:
        cases = {
            "llama-tied-biases": "attn.0,ffn.1",
            "mixtral": "ffn.0,attn.1",
            "qwen2": "attn.0,ffn.0",
            "qwen3": "attn.1,ffn.1",
            "qwen3moe": "ffn.0,ffn.1",
            "qwen35": "attn.0,attn.3,ffn.2",
            "gemma3": "attn.1,ffn.0",
            "phi3": "attn.0,ffn.1",
            "gpt2": "attn.0,ffn.1",
            "gptneox": "attn.0,ffn.1",
            "gptneox-sequential": "ffn.0,attn.1",
            "qwen2moe": "ffn.0,attn.1",
            "gemma4-shared": "attn.0,ffn.1,attn.4,ffn.5",
            "gemma4-experts": "ffn.0,attn.1",
            "gpt-oss": "attn.0,ffn.1",
            "deepseek2-v3": "attn.0,ffn.1",
            "bitnet": "attn.1,ffn.0",
        }
        for name, dropped in cases.items():
            with self.subTest(name):
                self.source = self.checkpoint(name)
                whole = self.editable()
                self.assertIn("llama.cpp cannot run", self.drop("--drop", dropped))
                expected = self.run_model(self.zeroed(whole, dropped))
                self.assertLess(largest_error(expected, self.run_model(self.out, "-b", 7)), 1e-5)

    def test_the_file_lacks_the_tensors_and_the_cache_their_pages(self) -> None:
        def cache_bytes(path: Path) -> int:
            facts = json.loads(self.succeed("infer", "inspect", path, "--json").stdout)
            return int(facts["memory"]["cache_bytes"])

        self.source = self.as_gguf(self.checkpoint("llama-tied-biases"))
        self.drop("--drop", "attn.1,ffn.0")
        model = tiny.load(self.out)
        kept = [
            name for name in tiny.load(self.source).tensors if not re.match(r"blk\.(1\.attn|0\.ffn)", name)
        ]
        self.assertEqual(list(model.tensors), kept)
        self.assertEqual(model.keys["infer.dropped_attention"], [False, True])
        self.assertEqual(model.keys["infer.dropped_mlps"], [True, False])
        self.assertEqual(2 * cache_bytes(self.out), cache_bytes(self.source))

        flags: list[Argument] = ["-f", self.text, "-t", 1, "--json", "-ctk", "q8_0", "--kv-budget", "50%"]
        held = [
            json.loads(self.succeed("infer", "perplexity", "-m", path, "-c", CHUNK, *flags).stdout)[
                "kv_bytes"
            ]
            for path in (self.out, self.source)
        ]
        self.assertEqual(2 * held[0], held[1])

    def test_such_a_file_can_be_quantized_and_lose_more(self) -> None:
        self.source = self.as_gguf(self.checkpoint("qwen35"))
        self.drop("--drop", "attn.0-2,ffn.1")
        at_once = tiny.load(self.out)
        self.drop("--drop", "attn.1,ffn.1")
        self.source = self.out.rename(self.scratch / "first.gguf")
        self.drop("--drop", "attn.0-1", "--drop", "attn.2,ffn.1")
        self.assertEqual(tiny.load(self.out), at_once)
        self.assertLess(self.divergence("Q8_0", "--calib", self.text), 0.01)

    def test_the_keys_and_the_tensors_must_agree(self) -> None:
        whole = self.as_gguf(self.source)
        self.drop("--drop", "attn.1")
        for path, change, message in [
            (self.out, "dropped_attention=bool:false", "blk.1.attn_norm.weight: this tensor is missing"),
            (self.out, "dropped_attention=bool:true", "dropped_attention is true for every layer"),
            (whole, "dropped_mlps=bool:true", "blk.0.ffn_norm.weight: a llama model with these keys"),
        ]:
            self.assert_error(
                run("infer", "-m", path, "-p", "1", "--override-kv", f"infer.{change}"), message
            )

    def test_the_report_and_a_budget_count_what_is_written(self) -> None:
        self.source = self.as_gguf(self.checkpoint("llama"))
        result = self.attempt("--drop", "ffn.1", "--eval", self.text)
        self.assertEqual(self.figures(result), self.perplexity(self.source, self.text, "-c", CHUNK))
        dry = self.attempt("--drop", "ffn.1", "--dry-run")
        self.assertEqual(len(re.findall(r"blk\.1\.ffn.* dropped", dry.stdout)), 4)
        self.assertIn(dry.stderr.removesuffix("nothing written\n"), result.stderr)

        size = self.out.stat().st_size
        self.succeed("quantize", self.source, self.out, "auto", "--size", size, "--drop", "ffn.1", "-t", 1)
        self.assertTrue(0.97 * size < self.out.stat().st_size <= size)

    def test_calibration_makes_up_for_some_of_the_loss(self) -> None:
        self.text = self.write("text.txt", digits(16, seed=1))
        for name, dropped in (("llama", "attn.0"), ("mixtral", "ffn.0")):
            self.source = self.checkpoint(name)
            plain = self.divergence("Q8_0", "--drop", dropped)
            self.assertLess(self.divergence("Q8_0", "--drop", dropped, "--calib", self.text), 0.75 * plain)

    def test_wrong_requests_are_refused(self) -> None:
        for names in ("", "attn", "attn.", "mlp.1", "attn.1,", "attn.1-0", "attn.-1", "ffn.1x"):
            self.assert_error(self.attempt("--drop", names), "such as attn.3,ffn.7-9", status=2)
        self.assert_error(self.attempt("--drop", "ffn.0-99999999999999999999"), "layers are 0 to 1")
        self.assert_error(self.attempt("--drop", "attn.0-1"), "must stay")
        self.assert_error(self.attempt("--drop-attention", 2), "has 2 attention sublayers")
        self.assert_error(self.attempt("--drop-kl", 0.1), "needs --calib", status=2)
        self.assert_error(self.attempt("--drop-kl", -1, "--calib", self.text), "--drop-kl", status=2)
        self.assertFalse(self.out.exists())


def gate_norm(model: tiny.Model, layer: int) -> float:
    """By the definition: the sum over query heads of Wq' Wk, entry by entry."""

    def rows(name: str) -> list[tuple[float, ...]]:
        return tiny.rows(model.tensors[f"blk.{layer}.{name}.weight"])

    if f"blk.{layer}.attn_qkv.weight" in model.tensors:
        fused = rows("attn_qkv")
        queries, keys = fused[: len(fused) // 3], fused[len(fused) // 3 : 2 * len(fused) // 3]
    else:
        queries, keys = rows("attn_q"), rows("attn_k")
    size = len(queries) // model.keys[f"{model.keys['general.architecture']}.attention.head_count"]
    group = len(queries) // len(keys)
    partners = [keys[row // size // group * size + row % size] for row in range(len(queries))]
    q_columns, k_columns = list(zip(*queries)), list(zip(*partners))
    return math.hypot(*(sum(map(float.__mul__, q, k)) for q in q_columns for k in k_columns))


class Ranked(DropTest):
    def test_gate_norm_drops_the_lowest_score(self) -> None:
        for name, queries, weakened in (
            ("qwen2", "attn_q", 0),
            ("qwen2", "attn_q", 1),
            ("gpt2", "attn_qkv", 0),
        ):
            with self.subTest(name=name, weakened=weakened):
                self.source = self.checkpoint(name)
                model = self.editable()
                tensor = model.tensors[f"blk.{weakened}.{queries}.weight"]
                tensor.data = tiny.pack_floats([value / 2 for value in tiny.floats(tensor)])
                self.source = model.save(self.scratch / "weakened.gguf")
                [(layer, score)] = re.findall(
                    r"attn\.(\d), whose Gate-Norm is (\S+)", self.drop("--drop-attention", 1)
                )
                self.assertEqual(int(layer), weakened)
                self.assertAlmostEqual(float(score) / gate_norm(model, weakened), 1, places=4)
                self.assertNotIn(f"blk.{weakened}.attn_norm.weight", self.kinds())

    def test_gate_norm_refuses_normalized_queries(self) -> None:
        for name in ("qwen3", "qwen35", "gemma4", "deepseek2-lite"):
            self.source = self.checkpoint(name)
            self.assert_error(self.attempt("--drop-attention", 1), "normalizes queries and keys", "--drop-kl")

    def test_the_search_finds_the_faint_sublayers_and_stops_at_its_limit(self) -> None:
        for name in ("qwen35", "gptneox"):
            with self.subTest(name):
                self.source = self.checkpoint(name)
                model = self.editable()
                for stem, factor in (("blk.1.ffn_down", 0.001), (r"blk.0.(attn_output|ssm_out)", 0.003)):
                    for tensor in (tensor for key, tensor in model.tensors.items() if re.match(stem, key)):
                        tensor.data = tiny.pack_floats([value * factor for value in tiny.floats(tensor)])
                self.source = model.save(self.scratch / "faint.gguf")
                log = self.drop("--drop-kl", 0.02, "--calib", self.text)
                steps = re.findall(r"dropping (\S+), which brings the KL divergence to (\S+)", log)
                self.assertEqual([step[0] for step in steps], ["ffn.1", "attn.0"], log)
                [beyond] = re.findall(r"the KL divergence would be (\S+)", log)
                self.assertGreater(float(beyond), 0.02)

                self.out = self.zeroed(model, "ffn.1,attn.0")
                measured = float(self.perplexity(self.source, self.text, "-c", CHUNK)[0])
                self.assertAlmostEqual(float(steps[-1][1]) / measured, 1, places=2)

    def test_layers_that_lend_their_cache_stay(self) -> None:
        self.source = self.as_gguf(self.checkpoint("gemma4-shared"))
        self.assert_error(
            self.attempt("--drop", "attn.0-1"), "attn.1 must stay, as later layers read its cache"
        )

        log = self.drop("--drop", "ffn.3", "--drop-kl", 100, "--calib", self.text)
        keys = tiny.load(self.out).keys
        self.assertEqual(keys["infer.dropped_attention"], [True, False, False, True, True, True])
        self.assertEqual(keys["infer.dropped_mlps"], [True] * 6)
        measured = float(self.perplexity(self.source, self.text, "-c", CHUNK)[0])
        self.assertAlmostEqual(float(re.findall(r"KL divergence to (\S+)", log)[-1]) / measured, 1, places=2)

    def test_the_limit_counts_what_other_flags_drop_and_leaves_some_attention(self) -> None:
        self.assertNotIn("dropping", self.drop("--drop", "ffn.0", "--drop-kl", 1e-3, "--calib", self.text))
        self.drop("--drop-kl", 100, "--calib", self.text)
        self.assertEqual(sum("_norm" in name for name in self.kinds()), 2)
        self.assertTrue(all(map(math.isfinite, self.run_model(self.out)[-1])))


if __name__ == "__main__":
    unittest.main()
