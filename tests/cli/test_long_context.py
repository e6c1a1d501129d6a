"""--prompt-cache, the lossy flags, and the two commands that price them."""

from __future__ import annotations

import unittest
from pathlib import Path
from typing import Any

from cli.tiny import LLAMA, PLAIN, InferTest, infer, parse_json, tiny_model

from support.programs import Argument, Result

TEXT = "".join(f"Line {i}: the cat sat on mat {i * i}.\n" for i in range(90))
PROMPT = "".join(str(i * i % 97) for i in range(300))[:300]  # a token a digit


def generate(*flags: Argument, prompt: str = PROMPT, model: Path = PLAIN) -> Result:
    return infer("-m", model, "-p", prompt, "-n", 8, "--temp", 0, "--ignore-eos", "--json", *flags)


class PromptCache(InferTest):
    def setUp(self) -> None:
        super().setUp()
        self.path = self.scratch / "prompt.cache"

    def cached(self, *flags: Argument, note: str = "", **options: Any) -> int:
        """Also checks the reply against a run without the file."""
        result = generate("--prompt-cache", self.path, *flags, **options)
        self.assertEqual(result.status, 0, result.stderr)
        self.assertRegex(result.stderr, rf"\Ainfer: \S*prompt.cache: .*{note}.*\n\Z" if note else r"\A\Z")
        reply = parse_json(result.stdout)
        self.assertEqual(reply["tokens"], parse_json(generate(*flags, **options).stdout)["tokens"])
        return reply["timings"]["cache_n"]

    def test_the_next_run_starts_from_it(self) -> None:
        self.assertEqual(self.cached(), 0)
        written = self.path.stat().st_ino
        self.assertEqual(self.cached("-b", 5), 299)
        self.assertEqual(self.path.stat().st_ino, written)
        self.assertEqual(self.cached(prompt=PROMPT[:200] + "#" * 99), 200)
        self.assertEqual(self.cached(prompt=PROMPT[:200] + "#" * 99), 298)

    def test_windows_and_states_learn_where_prompts_part(self) -> None:
        for name in ("gemma3", "qwen35"):
            self.path.unlink(missing_ok=True)
            counts = [self.cached(prompt=PROMPT + end * 150, model=tiny_model(name)) for end in "##$%&"]
            self.assertEqual(counts, [0, 449, 0, 300, 300], name)

    def test_an_evicted_cache_is_saved_as_it_is(self) -> None:
        self.cached()
        whole = self.path.stat().st_size
        self.assertEqual(self.cached("--kv-budget", "30%", note="other cache options.*replaced"), 0)
        self.assertEqual(self.cached("--kv-budget", "30%"), 299)
        self.assertLess(self.path.stat().st_size, whole * 0.4)

    def test_a_stale_or_damaged_file_is_named_and_replaced(self) -> None:
        self.cached(model=tiny_model("qwen2"))
        self.assertEqual(self.cached(note="another model.*replaced"), 0)
        sound = self.path.read_bytes()
        for damaged in (b"", sound[:-1], sound[:9000] + bytes([sound[9000] ^ 4]) + sound[9001:]):
            self.path.write_bytes(damaged)
            self.assertEqual(self.cached(note="damaged.*replaced"), 0)
            self.assertEqual(self.path.read_bytes(), sound)

    def test_a_file_that_exceeds_the_context_is_left_alone(self) -> None:
        self.cached()
        sound = self.path.read_bytes()
        done = self.infer("-m", PLAIN, "-p", "Hi", "-n", 1, "-c", 16, "--prompt-cache", self.path)
        self.assertRegex(done.stderr, "the context holds 16.*left as it is")
        self.assertEqual(self.path.read_bytes(), sound)

    def test_other_files_are_left_alone(self) -> None:
        self.path.write_text("My only copy of these notes")
        self.assertEqual(self.cached(note="not a cache that infer saved.*left as it is"), 0)
        self.assertEqual(self.path.read_text(), "My only copy of these notes")
        self.path.unlink()
        self.assertEqual(self.cached("--prompt-cache-ro", note="cannot open"), 0)
        self.assertFalse(self.path.exists())

    def test_a_file_that_cannot_be_made_is_an_error(self) -> None:
        self.assert_error(generate("--prompt-cache", self.scratch / "absent" / "x.cache"), "absent/x.cache")

    def test_it_outlasts_a_reply_that_evicts_or_moves_a_state(self) -> None:
        for name, flags, least in [("qwen3", ("--kv-budget", 128), 288), ("qwen35", (), 299)]:
            self.path.unlink(missing_ok=True)
            counts = [self.cached(*flags, "-n", 60, model=tiny_model(name)) for _ in range(2)]
            self.assertEqual(counts, [0, least], name)

    def test_quantized_keys_serve_any_context(self) -> None:
        def reply(context: int, *flags: Argument) -> Any:
            return parse_json(
                generate("-ctk", "q4_0", "-c", context, "-n", 100, *flags, prompt=PROMPT[:40]).stdout
            )

        reply(48, "--prompt-cache", self.path)
        warm = reply(256, "--prompt-cache", self.path)
        self.assertEqual((warm["timings"]["cache_n"], warm["tokens"]), (39, reply(256)["tokens"]))

    def test_the_reply_is_saved_on_request(self) -> None:
        self.cached("-n", 50)
        without = self.path.stat().st_size
        self.cached("-n", 50, "--prompt-cache-all")
        self.assertGreater(self.path.stat().st_size, without * 1.15)


class LossyFlags(InferTest):
    def score(self, *flags: Argument, command: str = "perplexity") -> Any:
        return self.json(command, "-m", LLAMA, "-f", self.write("text.txt", TEXT), "--json", *flags)

    def test_each_costs_accuracy_and_most_save_memory(self) -> None:
        def score(*flags: Argument) -> tuple[float, int]:
            figures = self.score("--chunks", 1, "--base", LLAMA, *flags)
            return figures["kld"], figures["kv_bytes"]

        exact, whole = score()
        wide, narrow = (score("-ctk", name, "-ctv", name) for name in ("q8_0", "q4_0"))
        self.assertTrue(exact == 0 < wide[0] < narrow[0] / 30)
        self.assertTrue(narrow[1] <= 0.32 * whole and wide[1] <= 0.55 * whole)
        for flags, share in [(("--kv-budget", "25%"), 1 / 4), (("--kv-budget", 128), 3 / 8)]:
            loss, held = score(*flags)
            self.assertTrue(loss > 0 and held == share * whole, flags)
        self.assertGreater(score("--attn-sparsity", 0.5)[0], 0)
        self.assertEqual(score("--kv-budget", "100%", "--attn-sparsity", 0), (0, whole))

    def test_inspect_counts_them(self) -> None:
        def cache_bytes(*flags: Argument) -> int:
            return self.json("inspect", LLAMA, "--json", "-c", 1024, *flags)["memory"]["cache_bytes"]

        self.assertEqual(cache_bytes("--kv-budget", 256), cache_bytes() / 4)
        self.assertLess(cache_bytes("-ctk", "q4_0"), cache_bytes() * 0.7)

    def test_a_stream_outgrows_the_context_in_fixed_memory(self) -> None:
        self.assert_error(generate("-c", 128), "300", "128")
        reply = parse_json(generate("-c", 128, "--context-shift", "-n", 400).stdout)
        self.assertEqual(len(reply["tokens"]), 400)
        figures = self.score("-c", 128, "--context-shift")
        self.assertEqual(figures["tokens"], figures["chunks"] * 128 - 65)
        self.assertEqual({part["kv_bytes"] for part in figures["stretches"]}, {figures["kv_bytes"]})

    def test_needle_reports_each_depth(self) -> None:
        """Random weights find nothing, and five digits are then far less likely than 1 in 100,000."""
        whole = self.score("-c", 640, "--chunks", 2, command="needle")
        self.assertEqual((whole["trials"], whole["recall"], whole["by_depth"]), (10, 0, [0] * 5))
        self.assertLess(whole["logprob"], -11.5)
        evicted = self.score("-c", 640, "--chunks", 2, "--kv-budget", "50%", command="needle")
        self.assertLessEqual(evicted["kv_bytes"], whole["kv_bytes"] * 0.53)
        self.assertNotEqual(evicted["logprob"], whole["logprob"])
        self.assert_error(infer("needle", "-m", LLAMA, "-c", 99, stdin=TEXT.encode()), "too little", status=2)
        self.assert_error(infer("needle", "-m", LLAMA, stdin=b"12345"), "5 tokens")

    def test_wrong_usage(self) -> None:
        for budget in ("0", "0%", "101%", "-5", "nan%", "0.3", "%", "", "1e3", "30 %"):
            self.assert_error(generate("--kv-budget", budget), "--kv-budget needs", status=2)
        self.assert_error(generate("--kv-budget", 10), "at least 64", status=2)
        self.assert_error(generate("--kv-policy", "window"), "needs a budget", status=2)
        self.assert_error(generate("--kv-policy", "lru", "--kv-budget", 99), "lru", "sepllm", status=2)
        self.assert_error(generate("--attn-sparsity", 75), "--attn-sparsity", status=2)
        self.assert_error(generate("-ctk", "q5_1"), "q8_0", status=2)
        self.assert_error(generate("--context-shift", model=tiny_model("gpt2")), "learned positions")


if __name__ == "__main__":
    unittest.main()
