"""Whatever one process computes, several ranks compute to the same bits."""

from __future__ import annotations

import os
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from adapters.cases import CASE_BY_NAME, CASES, SUM
from adapters.running import file_of
from cli.tiny import LLAMA, parse_json, tiny_model
from cluster.ranks import RanksTest, job
from models.variants import BY_NAME, DIGITS, DOCUMENT, EMBEDDERS, QUERY, VARIANTS

from support.programs import Argument

TOKENS = BY_NAME["llama"].tokens
LONG = [(i * i * 5 + i * 13) % 279 for i in range(330)]
PROMPT = "".join(str(i * i % 97) for i in range(150))
# Full caches, windows, sinks, a borrowed cache, a latent one, and recurrent states.
KINDS = ("llama", "gpt-oss", "gemma4-shared", "deepseek2-v3", "qwen35")


class BitsTest(RanksTest):
    def assert_same_logits(
        self, model: Path, *flags: Argument, tokens: Sequence[int] = TOKENS, counts: Sequence[int] = (2, 3)
    ) -> None:
        expected = self.spread_logits(0, model, tokens, *flags)
        for n_ranks in counts:
            with self.subTest(model.stem, flags=flags, n_ranks=n_ranks):
                self.assertTrue(self.spread_logits(n_ranks, model, tokens, *flags) == expected)

    def assert_same_output(self, *arguments: Argument) -> None:
        expected = self.spread(0, *arguments).stdout
        for n_ranks in (2, 3):
            with self.subTest(arguments=arguments, n_ranks=n_ranks):
                self.assertEqual(self.spread(n_ranks, *arguments).stdout, expected)

    def reply(self, n_ranks: int, model: Path, *flags: Argument) -> tuple[Any, Any]:
        """Its tokens and its timings."""
        request = ("-m", model, "--raw", "-p", PROMPT, "-n", 24, "--seed", 3, "--ignore-eos", "--json")
        reply = parse_json(self.spread(n_ranks, *request, *flags).stdout)
        return reply["tokens"], reply["timings"]


class Models(BitsTest):
    def test_every_architecture(self) -> None:
        for variant in VARIANTS:
            flags = ("-c", variant.context, "-b", 49)
            self.assert_same_logits(tiny_model(variant.name), *flags, tokens=variant.tokens)

    def test_embeddings_and_scores(self) -> None:
        for name, text in (
            ("bert", f"{QUERY} {DOCUMENT}"),
            ("qwen3", PROMPT),
            ("bert-reranker", f"{QUERY}\t{DOCUMENT}"),
            ("qwen3-reranker", "\t".join(DIGITS)),
        ):
            self.assert_same_output("embed", "-m", tiny_model(name), "--embd-normalize", "-1", "-p", text)

    def test_one_rank_and_more_ranks_than_there_is_work_for(self) -> None:
        for name in ("qwen35moe", "deepseek2-v3"):
            self.assert_same_logits(tiny_model(name), counts=(1, 7))

    def test_ranks_may_differ_in_threads_and_in_repacking(self) -> None:
        model, path = self.quantized("Q4_0", tiny_model("qwen3moe")), self.scratch / "found"
        words = ("logits", "-m", model, "--ids", ",".join(map(str, TOKENS)), "-o", path, "--kv-budget", 64)
        with mock.patch.dict(os.environ, OMP_DYNAMIC="false"):
            self.run_job((*words, "-t", 2), (*words, "-t", 3, "--no-repack"), words)
        self.assertTrue(path.read_bytes() == self.spread_logits(0, model, TOKENS, "--kv-budget", 64))

    def test_a_type_of_each_layout(self) -> None:
        for type_name in ("BF16", "Q4_0", "Q4_K_M", "W4A4", "HIGGS3"):
            self.assert_same_logits(self.quantized(type_name, tiny_model("mixtral")), "-b", 97, counts=(3,))

    def test_tokens_are_looked_up_in_a_packed_output_matrix(self) -> None:
        self.assert_same_logits(self.quantized("Q4_0", tiny_model("gemma3")), "-b", 13)

    def test_sparse_types(self) -> None:
        model = self.scratch / "pruned.gguf"
        for form in ("blocks", "bitmask"):
            self.succeed("quantize", LLAMA, model, "Q8_0", "--prune", 0.5, "--prune-format", form, "-t", 1)
            self.assert_same_logits(model, "-b", 97, counts=(3,))

    def test_quiet_neurons(self) -> None:
        for step in (3, 512):
            self.assert_same_logits(self.quantized("Q4_0"), "--mlp-sparsity", 0.5, "--prefill", 9, "-b", step)


class Memory(RanksTest):
    def test_a_rank_locks_only_its_rows_of_each_expert(self) -> None:
        model = tiny_model("mixtral")
        endless = ("-m", model, "--raw", "-p", "a", "-c", 1_000_000, "--ignore-eos", "--mlock", "--no-repack")
        with job(endless, endless) as ranks:
            self.assertTrue(ranks[0].stdout.read(1))
            status = Path(f"/proc/{ranks[1].pid}/status").read_text()
        n_locked = 1024 * int(status.partition("VmLck:")[2].split()[0])
        if n_locked < 0.4 * model.stat().st_size:
            self.skipTest("so much memory cannot be locked here")
        self.assertLess(n_locked, 0.6 * model.stat().st_size)


class Caches(BitsTest):
    def test_quantized_caches(self) -> None:
        for name in KINDS:
            self.assert_same_logits(tiny_model(name), "-ctk", "q4_0", "-ctv", "q4_0")

    def test_every_eviction_policy(self) -> None:
        for policy in ("window", "sepllm", "fastgen", "compactor", "kvcompose"):
            flags = ("--kv-policy", policy, "--kv-budget", "40%", "--prefill", 300)
            self.assert_same_logits(LLAMA, *flags, tokens=LONG)

    def test_a_cap_on_every_kind_of_cache(self) -> None:
        for name in KINDS:
            self.assert_same_logits(tiny_model(name), "--kv-budget", 96, "-ctk", "q8_0", tokens=LONG)

    def test_an_endless_stream(self) -> None:
        self.assert_same_logits(tiny_model("gemma3"), "--context-shift", "-c", 128, tokens=LONG)

    def test_sparse_attention(self) -> None:
        for name in ("llama", "gemma4-shared"):
            self.assert_same_logits(tiny_model(name), "--attn-sparsity", 0.5, "--prefill", 310, tokens=LONG)

    def test_a_saved_cache_serves_any_number_of_ranks(self) -> None:
        for name in KINDS:
            with self.subTest(name):
                model, alone, spread = (
                    tiny_model(name),
                    self.scratch / f"{name}.1",
                    self.scratch / f"{name}.3",
                )
                expected, _ = self.reply(0, model, "--prompt-cache", alone)
                self.reply(3, model, "--prompt-cache", spread)
                self.assertTrue(spread.read_bytes() == alone.read_bytes())
                tokens, timings = self.reply(2, model, "--prompt-cache", spread)
                self.assertEqual((tokens, timings["prompt_n"]), (expected, 1))

    def test_drafts(self) -> None:
        for name in ("qwen3", "qwen35"):
            model = tiny_model(name)
            with self.subTest(name):
                tokens, timings = self.reply(
                    3, model, "-md", self.quantized("Q4_0", model), "--draft-cost", 0.01
                )
                self.assertEqual(tokens, self.reply(0, model)[0])
                self.assertTrue(0 < timings["draft_accepted"] < timings["draft_n"], timings)


class Adapters(BitsTest):
    def test_every_adapter(self) -> None:
        for case in CASES:
            model, flags = tiny_model(case.model), ("--lora", file_of(case))
            if case.variant in EMBEDDERS:
                self.assert_same_output("embed", "-m", model, "-p", QUERY, *flags)
            else:
                self.assert_same_logits(model, *flags, counts=(3,))

    def test_a_sum(self) -> None:
        scaled = ",".join(f"{file_of(CASE_BY_NAME[name])}:{scale}" for name, scale in SUM.items())
        self.assert_same_logits(LLAMA, "--lora-scaled", scaled, "-b", 25)


if __name__ == "__main__":
    unittest.main()
