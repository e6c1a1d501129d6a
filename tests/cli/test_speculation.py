"""--draft ngram and -md."""

from __future__ import annotations

import unittest
from pathlib import Path
from typing import Any

from cli.tiny import N_VOCAB, PLAIN, InferTest, infer, tiny_model
from models.checkpoints import stored_shapes, write_checkpoint
from models.variants import BY_NAME

from support.programs import Argument

REQUEST = ("-p", "Once upon a time", "-n", 100, "--seed", 3, "--ignore-eos")
REPETITIVE = ("--temp", 0, "--presence-penalty", -9, "--repeat-last-n", 5)


class Speculation(InferTest):
    def counts(self, *draft: Argument, flags: Any = (), model: Path = PLAIN) -> tuple[int, int]:
        """The accepted and the drafted tokens, of a reply that is as without drafts."""
        plain = self.json("-m", model, *REQUEST, *flags, "--json")
        reply = self.json("-m", model, *REQUEST, *flags, "--json", *draft)
        timings = reply.pop("timings")
        self.assertEqual(plain.pop("timings")["draft_n"], 0)
        self.assertEqual(reply, plain)
        return timings["draft_accepted"], timings["draft_n"]

    def test_ngrams(self) -> None:
        accepted, drafted = self.counts("--draft", "ngram", flags=REPETITIVE)
        self.assertGreater(accepted, 20)
        result = self.infer("-m", PLAIN, *REQUEST, *REPETITIVE, "--draft", "ngram")
        self.assertEqual(result.stdout, self.infer("-m", PLAIN, *REQUEST, *REPETITIVE).stdout)
        self.assertIn(f"| draft: {accepted} of {drafted} accepted]", result.stderr)

    def test_a_draft_model(self) -> None:
        accepted, drafted = self.counts("--model-draft", self.quantized("Q4_0", PLAIN), "--draft-cost", 0.05)
        self.assertTrue(0 < accepted < drafted)

    def test_layers_without_a_cache(self) -> None:
        short, whole = self.scratch / "short.gguf", tiny_model("qwen35")
        self.succeed("quantize", whole, short, "F16", "--drop", "attn.1,attn.3,ffn.2", "-t", 1)
        for model, draft in [(short, short), (whole, short), (short, whole)]:
            self.assertGreater(self.counts("-md", draft, "--draft-cost", 0.01, model=model)[1], 0)

    def test_the_spellings_of_llama_cpp(self) -> None:
        for flag in ("--draft", "--draft-max", "--draft-n"):
            self.assertEqual(self.counts("-md", PLAIN, flag, 1), (49, 49))
        self.assertEqual(self.counts("-md", PLAIN, "--draft", "ngram", "--draft", 0), (0, 0))
        others = ("--draft-min", 4, "--draft-p-min", 0.9, "-ngld", 99, "-devd", "none", "-cd", 512)
        self.assertEqual(self.counts("-md", PLAIN, *others), self.counts("-md", PLAIN))

    def test_the_end_of_the_vocabulary_may_differ(self) -> None:
        """The wider model often picks tokens that the other lacks."""
        variant = BY_NAME["qwen3"]
        shapes = {k: [400 if n == N_VOCAB else n for n in v] for k, v in stored_shapes(variant).items()}
        wider = self.quantized(
            "F16", write_checkpoint(self.scratch / "wider", variant, {"vocab_size": 400}, shapes)
        )
        longer = self.patched(b"[PAD300]", b"<image1>", wider)
        for model, draft in [(PLAIN, wider), (wider, PLAIN), (longer, PLAIN)]:
            self.assertGreater(self.counts("-md", draft, "--draft-cost", 0.01, model=model)[1], 0)

    def test_another_vocabulary_is_refused(self) -> None:
        result = infer("-m", PLAIN, *REQUEST, "-md", self.patched(b"<unk>", b"<odd>", PLAIN))
        self.assert_error(result, "another vocabulary", "283", '"<odd>"', '"<unk>"')

    def test_sparse_attention_says_that_it_drafts_nothing(self) -> None:
        result = self.infer("-m", PLAIN, *REQUEST, "-md", PLAIN, "--attn-sparsity", 0.5)
        self.assertIn("nothing is drafted with --attn-sparsity", result.stderr)

    def test_errors(self) -> None:
        self.assert_error(infer("-m", PLAIN, *REQUEST, "-md", self.scratch / "absent.gguf"), "absent.gguf")
        cases: list[tuple[list[Argument], str]] = [
            (["--draft", "small.gguf"], "follows -md"),
            (["--draft", -1], "--draft needs"),
            (["--draft", 8], "add --draft ngram or -md"),
            (["--draft", "ngram", "--draft-cost", 2], "--draft-cost"),
            (["--draft", "ngram", "--draft-cost", 0], "--draft-cost"),
            (["--draft-cost", 0.2], "add --draft ngram or -md"),
            (["-md", PLAIN, "-hfd", "user/repo"], "more than one draft model"),
            (["-md", PLAIN, "-ngld", "some"], "-ngld"),
            (["-md", PLAIN, "-devd", "Vulkan0"], "--device-draft"),
        ]
        for flags, part in cases:
            self.assert_error(infer("-m", PLAIN, *REQUEST, *flags), part, status=2)


if __name__ == "__main__":
    unittest.main()
