"""llama.cpp takes the adapters that quantize writes, and gives our logits. Needs it on the PATH."""

from __future__ import annotations

import shutil
import subprocess
import sys
import unittest

from adapters.cases import CASE_BY_NAME
from adapters.running import AdapterTest, file_of
from cli.tiny import tiny_model
from models.logits import MAX_MEAN_KL, mean_kl
from models.test_llama_cpp import N_TOKENS, read_base

from support.programs import REPOSITORY

PROGRAM = "llama-perplexity"

# It cannot adapt a tied embedding or output matrix, or a table of positions.
NAMES = ("llama", "llama-patterns", "qwen3", "gemma3-vision", "phi3", "gptneox", "qwen35", "qwen2moe")


class LlamaCpp(AdapterTest):
    def test_logits(self) -> None:
        base = self.scratch / "base"
        for case in map(CASE_BY_NAME.__getitem__, NAMES):
            with self.subTest(case.name):
                model, scaled = tiny_model(case.model), ("--lora-scaled", f"{file_of(case)}:0.75")
                text = ("-f", REPOSITORY / "LICENSE", "-c", N_TOKENS, "-b", N_TOKENS, "--chunks", 1)
                command = (
                    PROGRAM,
                    "-m",
                    model,
                    "-t",
                    1,
                    "-fa",
                    "off",
                    *text,
                    *scaled,
                    "--kl-divergence-base",
                    base,
                )
                subprocess.run(list(map(str, command)), capture_output=True, check=True)
                tokens, expected = read_base(base)
                found = self.logits(tokens, "-c", N_TOKENS, *scaled, model=model)[N_TOKENS // 2 :]
                self.assertLess(mean_kl(expected, found), MAX_MEAN_KL)


if __name__ == "__main__":
    if not shutil.which(PROGRAM):
        print(f"skipped: {PROGRAM} is not on the PATH")
        sys.exit(77)
    unittest.main()
