"""infer embed and infer rerank, and what the other commands do with a model that has no logits."""

from __future__ import annotations

import math
import unittest
from pathlib import Path
from typing import Any

from cli.tiny import LLAMA, PLAIN, InferTest, infer, parse_json, tiny_model

from support.programs import Argument

BERT = tiny_model("bert")
RERANKER = tiny_model("bert-reranker")
DECODER_RERANKER = tiny_model("qwen3-reranker")
TEXTS = ["a cat sat on the mat", "dogs bark", "it is raining in the north of the town"]
UNSCALED = ("--embd-normalize", -1)


def prompts(texts: list[str]) -> list[str]:
    return [word for text in texts for word in ("-p", text)]


class EmbedTest(InferTest):
    def lines(self, *flags: Argument, model: Path = BERT, **options: Any) -> list[Any]:
        output = self.infer("embed", "-m", model, *flags, **options).stdout
        return [parse_json(line) for line in output.splitlines()]

    def assert_close(self, found: list[float], expected: list[float]) -> None:
        self.assertEqual(len(found), len(expected))
        self.assertLess(max(abs(a - b) for a, b in zip(found, expected)), 1e-6)


class Embed(EmbedTest):
    def test_one_text_is_one_array_of_unit_length(self) -> None:
        for model in (BERT, LLAMA):
            result = self.infer("embed", "-m", model, "-p", r"two\nlines")
            self.assertEqual(result.stderr, "")
            embedding = parse_json(result.stdout)
            metadata = self.json("inspect", model, "--json")["metadata"]
            self.assertEqual(len(embedding), metadata[f"{model.stem}.embedding_length"])
            self.assertAlmostEqual(math.hypot(*embedding), 1, delta=1e-6)

    def test_many_texts_keep_their_order_and_their_bits(self) -> None:
        texts = [TEXTS[2] * 2, *TEXTS]  # in small steps, a decoder finishes the first one last
        for model, step in [(BERT, 100), (PLAIN, 4)]:
            alone = [self.lines("-p", text, model=model)[0] for text in texts]
            self.assertEqual(len({tuple(row) for row in alone}), len(texts))
            self.assertEqual(self.lines(*prompts(texts), "-b", step, model=model), alone)
            self.assertEqual(
                self.lines("-np", 3, stdin="\n".join(texts * 3).encode(), model=model), alone * 3
            )

    def test_a_blank_line_keeps_its_place(self) -> None:
        self.assertEqual(self.lines(stdin=b"a\n\nb\n"), self.lines(*prompts(["a", "", "b"])))
        self.assert_error(infer("embed", "-m", PLAIN, stdin=b"a\n\nb\n"), "text 2: it is empty")

    def test_separators(self) -> None:
        expected = self.lines(*prompts(["a\nb", "c"]), model=PLAIN)
        self.assertEqual(self.lines("--embd-separator", r"\n\n", stdin=b"a\nb\n\nc\n", model=PLAIN), expected)
        self.assertEqual(self.lines("--embd-separator", "<#>", "-p", r"a\nb<#>c", model=PLAIN), expected)
        self.assertEqual(self.lines("--embd-separator", "", stdin=b"a\nb\n", model=PLAIN), expected[:1])

    def test_poolings(self) -> None:
        (rows,) = self.lines("-p", TEXTS[0], "--pooling", "none", *UNSCALED)
        self.assertEqual(len(rows), len(self.tokenize(TEXTS[0], model=BERT)))
        mean = [sum(column) / len(rows) for column in zip(*rows)]
        for name, expected in [("mean", mean), ("cls", rows[0]), ("last", rows[-1])]:
            self.assert_close(self.lines("-p", TEXTS[0], "--pooling", name, *UNSCALED)[0], expected)

    def test_norms_and_dimensions(self) -> None:
        (raw,) = self.lines("-p", TEXTS[0], *UNSCALED)
        for p in (1, 2, 3):
            length = sum(abs(value) ** p for value in raw[:10]) ** (1 / p)
            (found,) = self.lines("-p", TEXTS[0], "--embd-normalize", p, "--dimensions", 10)
            self.assert_close(found, [value / length for value in raw[:10]])
        peak = max(map(abs, raw))
        self.assertEqual(
            self.lines("-p", TEXTS[0], "--embd-normalize", 0), [[round(x / peak * 32760) for x in raw]]
        )

    def test_formats(self) -> None:
        expected = self.lines(*prompts(TEXTS))
        command = ("embed", "-m", BERT, *prompts(TEXTS), "--embd-output-format")
        self.assertEqual(self.json(*command, "array"), expected)
        raw = self.infer(*command, "raw").stdout
        self.assertEqual([list(map(float, line.split())) for line in raw.splitlines()], expected)
        n_tokens = sum(len(self.tokenize(text, model=BERT)) for text in TEXTS)
        data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(expected)]
        usage = {"prompt_tokens": n_tokens, "total_tokens": n_tokens}
        self.assertEqual(self.json(*command, "json"), {"object": "list", "data": data, "usage": usage})

    def test_a_long_text_fails_unless_it_may_be_cut(self) -> None:
        texts = prompts(["a", "a b c d e f g h"])
        self.assert_error(infer("embed", "-m", BERT, "-c", 5, *texts), "text 2", "10 tokens", "--truncate")
        self.assertEqual(self.lines("-c", 5, "--truncate", *texts), self.lines(*prompts(["a", "a b c"])))
        self.assert_error(infer("embed", "-m", BERT, "-b", 5, *texts), "text 2", "one step", "(-b)")

    def test_damaged_weights_are_an_error_and_not_nan(self) -> None:
        content = BERT.read_bytes()
        path = self.write("damaged.gguf", content[: len(content) // 2].ljust(len(content), b"\xff"))
        self.assert_error(infer("embed", "-m", path, "-p", "a"), "text 1", "not finite")

    def test_bad_input(self) -> None:
        self.assert_error(infer("embed", "-m", BERT, stdin=b"\n\n"), "stdin holds no text")
        self.assert_error(infer("embed", "-m", BERT, "-f", self.scratch / "absent"), "absent")
        self.assert_error(infer("embed", "-m", BERT, "-p", "a", "--pooling", "rank"), "no classifier")
        self.assert_error(infer("embed", "-m", BERT, "-p", "a", "-ctk", "q8_0"), "keeps no cache")
        cases: list[tuple[list[Argument], str]] = [
            (["-f", "texts"], "only one of -p and -f"),
            (["--pooling", "max"], "mean|cls|last"),
            (["--embd-normalize", -2], "--embd-normalize"),
            (["--dimensions", 100000], "dimensions is 100000"),
        ]
        for flags, part in cases:
            self.assert_error(infer("embed", "-m", BERT, "-p", "a", *flags), part, status=2)


class Rerank(EmbedTest):
    def test_documents_come_best_first_with_the_classifiers_scores(self) -> None:
        for model in (RERANKER, DECODER_RERANKER):
            outputs = self.lines(*prompts([f"who sat\t{text}" for text in TEXTS]), model=model)
            scores = [row[0] if len(row) == 1 else 1 / (1 + math.exp(row[1] - row[0])) for row in outputs]
            found = self.json(
                "rerank", "-m", model, "-q", "who sat", "--json", stdin="\n".join(TEXTS).encode()
            )
            order = sorted(range(len(TEXTS)), key=lambda i: -scores[i])
            self.assertEqual(
                [(item["index"], item["document"]) for item in found], [(i, TEXTS[i]) for i in order]
            )
            self.assert_close([item["relevance_score"] for item in found], [scores[i] for i in order])

    def test_the_table_has_a_line_for_each_and_ties_keep_their_order(self) -> None:
        command = ("rerank", "-m", RERANKER, "-q", "a", *prompts(["b\tc\nd"] * 3))
        (best,) = self.json(*command, "--json", "--top-n", 1)
        expected = [f"{best['relevance_score']:.6g}\t{i}\tb\\tc\\nd" for i in range(2)]
        self.assertEqual(self.infer(*command, "--top-n", 2).stdout.splitlines(), expected)

    def test_the_classifier_follows_its_keys(self) -> None:
        def score(key: str) -> float:
            flags = ("-q", "a", "-p", "b", "--json", "--override-kv", f"bert.classifier.{key}")
            return self.json("rerank", "-m", RERANKER, *flags)[0]["relevance_score"]

        usual = score("pooling_type=int:2")
        tanh, gelu, silu = (score(f"activation=str:{name}") for name in ("tanh", "gelu", "silu"))
        self.assertEqual((tanh, len({tanh, gelu, silu})), (usual, 3))

    def test_a_reranker_embeds_if_asked(self) -> None:
        (embedding,) = self.lines("-p", "a", "--pooling", "cls", model=RERANKER)
        self.assertGreater(len(embedding), 1)

    def test_bad_input(self) -> None:
        self.assert_error(infer("rerank", "-m", RERANKER, "-p", "a"), "no query", status=2)
        self.assert_error(infer("rerank", "-m", RERANKER, "-q", "a"), "holds no document")
        self.assert_error(
            infer("rerank", "-m", RERANKER, "-q", "a", "-p", "b c d", "-c", 5), "document 1", "--truncate"
        )
        for model in (BERT, LLAMA):
            self.assert_error(infer("rerank", "-m", model, "-q", "a", "-p", "b"), "no classifier")


class OtherCommands(EmbedTest):
    def test_those_that_need_logits_refuse(self) -> None:
        text = self.write("text", "a b c " * 100)
        commands: list[list[Argument]] = [
            ["-m", BERT, "-p", "a"],
            ["-m", LLAMA, "-md", BERT, "-p", "a"],
            ["logits", "-m", BERT, "--ids", 1, "-o", self.scratch / "out"],
            ["perplexity", "-m", BERT, "-f", text, "-c", 32],
            ["perplexity", "-m", LLAMA, "--base", BERT, "-f", text, "-c", 32],
            ["bench", "-m", BERT, "-p", 8, "-n", 8],
            ["bench", "-m", BERT, "-p", 0, "-n", 8],
        ]
        for command in commands:
            with self.subTest(command):
                self.assert_error(infer(*command), BERT.name, "cannot predict tokens")

    def test_inspect_says_what_a_model_gives(self) -> None:
        width = len(self.lines("-p", "a")[0])
        for model, output in [
            (BERT, ("embeddings", width)),
            (RERANKER, ("scores", 1)),
            (LLAMA, ("logits", 288)),
        ]:
            report = self.json("inspect", model, "--json")
            self.assertEqual((report["output"], report["output_width"]), output)
        self.assertIn(f"embeddings, of {width} values", self.infer("inspect", BERT).stdout)

    def test_bench_times_prompts_up_to_the_whole_context(self) -> None:
        context = self.json("inspect", BERT, "--json")["metadata"]["bert.context_length"]
        for model, flags in [(BERT, ("-n", 0, "--parallel", 2)), (RERANKER, ())]:
            rows = self.json("bench", "-m", model, "-p", context, "-r", 1, "-o", "json", *flags)
            self.assertEqual([(row["n_prompt"], row["n_gen"]) for row in rows], [(context, 0)])
            self.assertGreater(rows[0]["avg_ts"], 0)


if __name__ == "__main__":
    unittest.main()
