"""Real checkpoints, converted to F16, give transformers' logits.

Needs torch and transformers. The checkpoints are downloaded, unless $INFER_CHECKPOINTS is a folder that holds
them under their names.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import unittest
from pathlib import Path

from models.logits import MAX_MEAN_KL, LogitsTest, largest_error, mean_kl

from support.programs import REPOSITORY

N_TOKENS = 200


class RealWeights(LogitsTest):
    def find_checkpoint(self, repository: str) -> Path:
        if "INFER_CHECKPOINTS" in os.environ:
            return Path(os.environ["INFER_CHECKPOINTS"]) / repository.split("/")[1]
        from huggingface_hub import hf_hub_download

        try:
            for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
                path = hf_hub_download(repository, name)
        except OSError as error:
            self.skipTest(f"{repository} cannot be downloaded: {error}")
        return Path(path).parent

    def check(self, repository: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        checkpoint = self.find_checkpoint(repository)
        tokens = AutoTokenizer.from_pretrained(checkpoint).encode((REPOSITORY / "LICENSE").read_text())[
            :N_TOKENS
        ]
        with torch.no_grad():
            oracle = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
            expected = oracle(torch.tensor([tokens])).logits[0].tolist()
        found = self.logits(self.convert(checkpoint), tokens)
        kl = mean_kl(expected, found)
        print(f"{repository}: mean KL {kl:.1e}, largest error {largest_error(expected, found):.3f}")
        self.assertLess(kl, MAX_MEAN_KL)

    def test_smollm2(self) -> None:
        self.check("HuggingFaceTB/SmolLM2-135M-Instruct")

    def test_gpt2(self) -> None:
        self.check("openai-community/gpt2")


if __name__ == "__main__":
    missing = [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]
    if missing:
        print(f"skipped: {sys.executable} lacks {' and '.join(missing)}")
        sys.exit(77)
    result = unittest.main(exit=False).result
    sys.exit(1 if not result.wasSuccessful() else 77 if len(result.skipped) == result.testsRun else 0)
