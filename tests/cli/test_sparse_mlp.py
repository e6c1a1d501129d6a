"""--mlp-sparsity, from the command line."""

from __future__ import annotations

import math
import unittest

from cli.tiny import LLAMA, InferTest, infer, tiny_model

TOKENS = [40 + i * i % 83 for i in range(24)]
TEXT = "".join(f"Line {i}: the cat sat on mat {i * i}.\n" for i in range(4))
HALF = ("--mlp-sparsity", 0.5)


class SparseMlp(InferTest):
    def test_no_share_and_the_context_give_the_dense_bits(self) -> None:
        for type_name in ("Q4_0", "Q4_K_S", "IQ4_XS", "Q8_0"):
            model = self.quantized(type_name)
            dense = self.logits(TOKENS, model=model)
            self.assertEqual(self.logits(TOKENS, "--mlp-sparsity", 0, "--prefill", 1, model=model), dense)
            for step in (1, 3, 512):
                sparse = self.logits(TOKENS, *HALF, "-b", step, model=model)
                self.assertEqual(sparse[:-1], dense[:-1], type_name)
                self.assertNotEqual(sparse[-1], dense[-1], type_name)

    def test_the_whole_share_leaves_nothing_of_any_mlp(self) -> None:
        without = self.scratch / "without.gguf"
        for name in ("llama", "qwen3", "qwen35", "gemma3", "phi3"):
            source = tiny_model(name)
            metadata = self.json("inspect", source, "--json")["metadata"]
            mlps = ",".join(f"ffn.{layer}" for layer in range(metadata[f"{name}.block_count"]))
            self.succeed("quantize", source, without, "F32", "--drop", mlps, "-t", 1)
            (found,) = self.logits([50], "--mlp-sparsity", 1, model=source)
            (expected,) = self.logits([50], model=without)
            self.assertLess(max(abs(a - b) for a, b in zip(found, expected)), 1e-4, name)

    def test_mlps_without_a_gate_are_masked_too(self) -> None:
        for name in ("gpt2", "gptneox"):
            model = self.quantized("Q4_0", tiny_model(name))
            rows = self.logits(TOKENS, *HALF, "--prefill", 1, model=model)
            self.assertEqual(self.logits(TOKENS, *HALF, "--prefill", 1, "-b", 1, model=model), rows)
            self.assertNotEqual(rows[1], self.logits(TOKENS, model=model)[1])

    def test_perplexity_scores_what_decoding_computes(self) -> None:
        model, tokens = self.quantized("Q4_0"), self.tokenize(TEXT)[:64]
        rows = self.logits(tokens, *HALF, "--prefill", 32, "-b", 1, model=model)
        losses = [math.log(sum(map(math.exp, rows[i]))) - rows[i][tokens[i + 1]] for i in range(32, 63)]
        flags = ("-m", model, "-f", self.write("text.txt", TEXT), "-c", 64, "--chunks", 1, "--json")
        scored = self.json("perplexity", *flags, *HALF)["ppl"]
        self.assertAlmostEqual(math.log(scored), sum(losses) / len(losses), places=4)
        self.assertNotEqual(scored, self.json("perplexity", *flags)["ppl"])

    def test_sparse_rows_never_stand_in_for_a_prompt(self) -> None:
        cache = ("--prompt-cache", self.scratch / "prompt.cache")
        flags = ("-m", tiny_model("qwen3"), "-n", 8, "--temp", 0, "--ignore-eos", "--json")
        first = self.json(*flags, *HALF, *cache, "-p", TEXT)
        longer = self.json(*flags, *HALF, *cache, "-p", TEXT + "More.")
        self.assertEqual(longer["timings"]["cache_n"], first["timings"]["prompt_n"] - 1)
        self.assertEqual(longer["tokens"], self.json(*flags, *HALF, "-p", TEXT + "More.")["tokens"])
        self.assertIn("other cache options", infer(*flags, *cache, "-p", TEXT).stderr)

    def test_what_cannot_be_is_refused(self) -> None:
        for share in ("-0.1", "1.5", "nan", "half"):
            result = infer("-m", LLAMA, "-p", "a", "--mlp-sparsity", share)
            self.assertEqual(result.status, 2)
            self.assertRegex(result.stderr, "--mlp-sparsity.*( 0 to 1|needs a number)")
        faulty = ("--override-kv", "infer.mlp_thresholds=float:0.1")
        for flags, cause in [
            (("-m", tiny_model("mixtral")), "dense MLPs, and this model has none"),
            (("-m", LLAMA, *faulty), "infer.mlp_thresholds: expected 19 finite floats for each layer"),
        ]:
            result = infer(*flags, "-p", "a", *HALF)
            self.assertEqual(result.status, 1)
            self.assertIn(cause, result.stderr)


if __name__ == "__main__":
    unittest.main()
