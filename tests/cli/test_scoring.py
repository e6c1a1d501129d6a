"""infer logits, and infer perplexity worked out again from its rows."""

from __future__ import annotations

import math
import statistics
import unittest
from pathlib import Path
from typing import Any

from cli.tiny import ADD_BOS, END_OF_TEXT, LLAMA, N_VOCAB, InferTest, infer, tiny_model

from support.programs import Argument

TEXT = "".join(f"Line {i}: the cat sat on mat {i * i}, <|im_end|> and \\n stay text.\n" for i in range(6))


def log_softmax(row: list[float]) -> list[float]:
    log_sum = math.log(math.fsum(map(math.exp, row)))
    return [value - log_sum for value in row]


def standard_error(values: list[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


class LogitsTest(InferTest):
    def test_a_row_depends_only_on_the_tokens_so_far(self) -> None:
        tokens = list(range(40, 110))
        rows = self.logits(tokens)
        self.assertEqual(self.logits(tokens[:9]), rows[:9])
        self.assertEqual(self.logits(tokens, "-b", 7), rows)
        self.assertNotEqual(rows[0], rows[1])

    def test_sparsity_acts_after_the_prefill(self) -> None:
        tokens = list(range(40, 50))
        dense = self.logits(tokens)
        for flags, n_dense in [((), 9), (("--prefill", 4), 4), (("--prefill", 10), 10)]:
            rows = self.logits(tokens, "--mlp-sparsity", 0.5, *flags)
            self.assertEqual([a == b for a, b in zip(rows, dense)], [i < n_dense for i in range(10)])

    def test_it_takes_what_tokenize_prints_and_writes_to_a_pipe(self) -> None:
        result = self.infer("logits", "-m", LLAMA, "--ids", "[1, 2, 3]\n", "-o", "/dev/stdout")
        self.logits([1, 2, 3])
        self.assertEqual(result.raw_stdout, (self.scratch / "logits.f32").read_bytes())

    def test_activation_bits_reach_the_kernels(self) -> None:
        model = self.quantized("Q8_0")
        default, bits8, bits16 = (
            self.logits([1, 2, 3], *flags, model=model) for flags in [(), ("--act", 8), ("--act", 16)]
        )
        self.assertEqual(default, bits8)
        self.assertNotEqual(bits8, bits16)

    def test_four_bits_apply_to_q4_0_and_mean_eight_for_other_types(self) -> None:
        for name, applies in [("Q4_0", True), ("Q4_1", False)]:
            model = self.quantized(name)
            bits4, bits8 = (self.logits([1, 2, 3], "--act", bits, model=model) for bits in (4, 8))
            self.assertEqual(bits4 != bits8, applies, name)

    def test_a_failure_loses_nothing(self) -> None:
        out = self.write("out", "kept")
        self.assert_error(infer("logits", "-m", LLAMA, "--ids", f"1,{N_VOCAB}", "-o", out), str(N_VOCAB))
        self.assert_error(infer("logits", "-m", LLAMA, "--ids", "1,2,3", "-c", 2, "-o", out), "3", "2")
        self.assertEqual([path.read_text() for path in self.scratch.iterdir()], ["kept"])
        self.assert_error(infer("logits", "-m", LLAMA, "--ids", "1", "-o", self.scratch / "a" / "b"), "a/b")

        model = self.write("model.gguf", LLAMA.read_bytes())
        self.assert_error(infer("logits", "-m", model, "--ids", "1", "-o", model), "the model itself")
        self.assertEqual(model.read_bytes(), LLAMA.read_bytes())


class PerplexityTest(InferTest):
    def perplexity(self, *flags: Argument, model: Path = LLAMA, text: str = TEXT) -> Any:
        return self.json("perplexity", "-m", model, "-f", self.write("text", text), "--json", *flags)

    def chunks(self, length: int) -> list[list[int]]:
        tokens = self.tokenize(TEXT[:-1], "--no-parse-special")
        return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]

    def predictions(
        self, chunks: list[list[int]], *flags: Argument, model: Path = LLAMA
    ) -> list[list[float]]:
        """The log-probabilities at the scored positions of all chunks."""
        scored = (self.logits(chunk, *flags, model=model)[len(chunk) // 2 : -1] for chunk in chunks)
        return [log_softmax(row) for rows in scored for row in rows]

    def assert_close(self, actual: float, expected: float) -> None:
        """The program takes its exponentials in single precision."""
        self.assertAlmostEqual(actual / expected, 1, delta=1e-5)

    def assert_scores(self, result: Any, chunks: list[list[int]], model: Path = LLAMA) -> None:
        targets = [token for chunk in chunks for token in chunk[len(chunk) // 2 + 1 :]]
        losses = [-row[target] for row, target in zip(self.predictions(chunks, model=model), targets)]
        ppl = math.exp(statistics.mean(losses))
        self.assertEqual((result["tokens"], result["chunks"]), (len(losses), len(chunks)))
        self.assert_close(result["ppl"], ppl)
        self.assert_close(result["ppl_stderr"], ppl * standard_error(losses))

    def test_the_arithmetic(self) -> None:
        for name, length in [("llama", 64), ("llama", 75), ("gemma3", 100), ("qwen35", 70), ("gpt2", 128)]:
            with self.subTest(model=name, length=length):
                model = tiny_model(name)
                self.assert_scores(self.perplexity("-c", length, model=model), self.chunks(length), model)
        self.assert_scores(self.perplexity("-c", 4, "--chunks", 2), self.chunks(4)[:2])

    def test_bos_replaces_the_first_token_of_each_chunk(self) -> None:
        tokens = [END_OF_TEXT, *self.tokenize(TEXT, "--no-parse-special")]
        chunks = [[END_OF_TEXT, *tokens[start + 1 : start + 16]] for start in (0, 16, 32)]
        self.assert_scores(self.perplexity("-c", 16, "--chunks", 3, *ADD_BOS), chunks)

    def test_against_a_base(self) -> None:
        model, base = self.quantized("Q4_0"), self.quantized("Q8_0")
        result = self.perplexity("-c", 64, "-b", 7, "--base", base, model=model)
        chunks = self.chunks(64)
        self.assert_scores(result, chunks, model)
        pairs = list(
            zip(self.predictions(chunks, "--act", 16, model=base), self.predictions(chunks, model=model))
        )
        divergences = [math.fsum(math.exp(a) * (a - b) for a, b in zip(p, q)) for p, q in pairs]
        self.assert_close(result["kld"], statistics.mean(divergences))
        self.assert_close(result["kld_stderr"], standard_error(divergences))
        self.assert_close(
            result["top1"], statistics.mean(p.index(max(p)) == q.index(max(q)) for p, q in pairs)
        )

    def test_a_model_does_not_diverge_from_itself(self) -> None:
        result = self.perplexity("-c", 64, "--base", LLAMA)
        self.assertEqual((result["kld"], result["kld_stderr"], result["top1"]), (0, 0, 1))
        self.assertNotIn("kld", self.perplexity("-c", 64))

    def test_kv_bytes_are_those_of_the_first_half(self) -> None:
        metadata = self.json("inspect", LLAMA, "--json")["metadata"]
        head_size = metadata["llama.embedding_length"] // metadata["llama.attention.head_count"]
        token_bytes = (
            metadata["llama.block_count"] * metadata["llama.attention.head_count_kv"] * head_size * 4
        )
        for length in (64, 128):
            overhead = self.perplexity("-c", length)["kv_bytes"] / (length // 2 * token_bytes)
            self.assertTrue(1 <= overhead < 1.25, overhead)  # a page also stores its positions

    def test_the_table_and_saved_forms_give_the_same_figures(self) -> None:
        expected = self.perplexity("-c", 64)
        self.assertEqual(self.perplexity("-c", 64, text="\ufeff" + TEXT.replace("\n", "\r\n")), expected)
        table = self.infer("perplexity", "-m", LLAMA, "-c", 64, stdin=TEXT.encode())
        figures = dict(line.split() for line in table.stdout.splitlines())
        self.assertEqual((list(figures), table.stderr), (list(expected), ""))
        for name, value in expected.items():
            self.assert_close(float(figures[name]), value)

    def test_faults(self) -> None:
        flags = ("perplexity", "-m", LLAMA, "-f", self.write("text", "x" * 100))
        self.assert_error(infer(*flags), "100 tokens", "512")
        self.assert_error(infer(*flags, "-c", 8, "--base", "absent.gguf"), "absent.gguf")
        other = self.patched(b"\1\0\0\0\0\0\0\0x\1\0\0\0\0\0\0\0y", b"\1\0\0\0\0\0\0\0y\1\0\0\0\0\0\0\0x")
        self.assert_error(infer(*flags, "-c", 8, "--base", other), "another vocabulary")


if __name__ == "__main__":
    unittest.main()
