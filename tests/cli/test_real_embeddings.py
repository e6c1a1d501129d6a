"""A real embedder, a reranker and a decoder, against transformers.

Needs torch and transformers, and downloads the checkpoints.
"""

from __future__ import annotations

import importlib.util
import sys
import unittest
from pathlib import Path
from typing import Any

from cli.tiny import InferTest

from support.programs import REPOSITORY, Argument

MIN_COSINE = 0.9999
MIN_Q8_COSINE = 0.998  # twice llama.cpp's distance on these texts, since each kernel layer rounds its own way
LICENSE = " ".join((REPOSITORY / "LICENSE").read_text().split())
TEXTS = [
    "This is an example sentence",
    "Each sentence is converted",
    "a",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "New York City has about eight million residents.",
    "Crème brûlée, naïve café-goers and São Paulo's JALAPEÑOS!",
    "柏林是德国的首都。 Москва — столица России. 🙂",
    "def mean(values): return sum(values) / len(values)",
    "Plants turn sunlight, water and carbon dioxide into sugar and oxygen.",
    "Photosynthesis takes place in the chloroplasts.",
    LICENSE,
    " ".join([LICENSE] * 3),  # longer than BERT's context
]
QUERIES = [
    "How many people live in Berlin?",
    "how do plants make food",
    "may I sell this software",
    LICENSE * 2,
]


class RealEmbeddings(InferTest):
    def setUp(self) -> None:
        import torch

        super().setUp()
        torch.set_num_threads(1)  # more only wait for each other on models this small

    def download(self, repository: str) -> Path:
        from huggingface_hub import snapshot_download

        try:
            wanted = ["*.json", "model.safetensors"]
            return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=["o*/*"]))
        except OSError as error:
            self.skipTest(f"{repository} cannot be downloaded: {error}")

    def convert(self, checkpoint: Path, type_name: str) -> Path:
        model = self.scratch / f"{type_name}.gguf"
        self.succeed("quantize", checkpoint, model, type_name, "-t", 1)
        return model

    def states(self, checkpoint: Path, texts: list[str]) -> list[Any]:
        import torch
        from transformers import AutoModel, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        oracle = AutoModel.from_pretrained(checkpoint, dtype=torch.float32)
        inputs = [tokenizer(text, truncation=True, max_length=512, return_tensors="pt") for text in texts]
        with torch.no_grad():
            return [oracle(**one).last_hidden_state[0].double() for one in inputs]

    def least_cosine(self, model: Path, texts: list[str], expected: list[Any], *flags: Argument) -> float:
        import torch

        command = ("embed", "-m", model, "--truncate", "-c", 512, "--embd-output-format", "array", *flags)
        found = torch.tensor(self.json(*command, stdin="\n".join(texts).encode()), dtype=torch.double)
        cosine = torch.cosine_similarity(found, torch.stack(expected)).min().item()
        print(
            f"{self.id().split('.')[-1]}: {model.stem} {' '.join(map(str, flags))}: least cosine {cosine:.7f}"
        )
        return cosine

    def test_minilm(self) -> None:
        checkpoint = self.download("sentence-transformers/all-MiniLM-L6-v2")
        states = self.states(checkpoint, TEXTS)
        means = [rows.mean(0) for rows in states]
        model = self.convert(checkpoint, "F16")
        self.assertGreater(self.least_cosine(model, TEXTS, means), MIN_COSINE)
        firsts = [rows[0] for rows in states]
        self.assertGreater(self.least_cosine(model, TEXTS, firsts, "--pooling", "cls"), MIN_COSINE)
        self.assertGreater(self.least_cosine(self.convert(checkpoint, "Q8_0"), TEXTS, means), MIN_Q8_COSINE)

    def test_smollm2(self) -> None:
        checkpoint = self.download("HuggingFaceTB/SmolLM2-135M-Instruct")
        texts = TEXTS[:-1]
        states = self.states(checkpoint, texts)
        model = self.convert(checkpoint, "F16")
        self.assertGreater(self.least_cosine(model, texts, [rows[-1] for rows in states]), MIN_COSINE)
        means = [rows.mean(0) for rows in states]
        self.assertGreater(self.least_cosine(model, texts, means, "--pooling", "mean"), MIN_COSINE)

    def test_cross_encoder(self) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        checkpoint = self.download("cross-encoder/ms-marco-MiniLM-L6-v2")
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        oracle = AutoModelForSequenceClassification.from_pretrained(checkpoint, dtype=torch.float32)
        with torch.no_grad():
            expected = {
                query: [
                    oracle(**tokenizer(query, text, truncation=True, return_tensors="pt")).logits.item()
                    for text in TEXTS
                ]
                for query in QUERIES
            }
        for type_name, tolerance in [("F16", 0.01), ("Q8_0", 0.2)]:
            model = self.convert(checkpoint, type_name)
            largest, n_swapped = 0.0, 0
            for query, scores in expected.items():
                command = ("rerank", "-m", model, "-q", query, "--truncate", "--json")
                found = self.json(*command, stdin="\n".join(TEXTS).encode())
                largest = max(
                    largest, *(abs(item["relevance_score"] - scores[item["index"]]) for item in found)
                )
                ranked = [scores[item["index"]] for item in found]
                n_swapped += sum(a < b for i, a in enumerate(ranked) for b in ranked[i:])
                self.assertEqual(ranked[0], max(scores))
            print(f"test_cross_encoder: {type_name}: largest error {largest:.4f}, {n_swapped} pairs swapped")
            self.assertLess(largest, tolerance)
            if type_name == "F16":
                self.assertEqual(n_swapped, 0)


if __name__ == "__main__":
    missing = [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]
    if missing:
        print(f"skipped: {sys.executable} lacks {' and '.join(missing)}")
        sys.exit(77)
    result = unittest.main(exit=False).result
    sys.exit(1 if not result.wasSuccessful() else 77 if len(result.skipped) == result.testsRun else 0)
