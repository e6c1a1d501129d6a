"""llama.cpp runs the files that we import, and gives our results. Needs its programs on the PATH."""

from __future__ import annotations

import json
import shutil
import statistics
import struct
import subprocess
import sys
import unittest
from array import array
from pathlib import Path

from models.logits import MAX_MEAN_KL, LogitsTest, Rows, largest_error, mean_kl
from models.variants import DOCUMENT, QUERY, VARIANTS

from support.programs import BUILD_DIR, REPOSITORY, Argument

PROGRAMS = ("llama-perplexity", "llama-embedding")
N_TOKENS = 128

# These depend on a key that llama.cpp ignores; see docs/models.md.
DIFFERING = {
    "mistral-window",
    "phi3-window",
    "qwen3-tuned-yarn",
    "qwen3moe-stacked-unnormalized",
    "gemma3-query-scale",
    "gpt-oss-mxfp4",
    "deepseek2-groups",
    "bitnet-packed",
}


def read_base(path: Path) -> tuple[list[int], Rows]:
    """The first chunk's tokens, and its log-probabilities from the middle on."""
    data = path.read_bytes()
    n_tokens, n_vocab, n_chunks = struct.unpack_from("<3i", data, 8)
    tokens = list(struct.unpack_from(f"<{n_tokens}i", data, 20))
    start, row_bytes = 20 + 4 * n_tokens * n_chunks, 8 + 2 * (n_vocab + n_vocab % 2)
    rows = []
    for at in range(start, start + (n_tokens // 2 - 1) * row_bytes, row_bytes):
        step, floor = struct.unpack_from("<2f", data, at)
        rows.append([floor + step * code for code in array("H", data[at + 8 : at + 8 + 2 * n_vocab])])
    return tokens, rows


class LlamaCpp(LogitsTest):
    def peer(self, program: str, model: Path, *flags: Argument) -> str:
        command = [program, "-m", model, "-t", 1, "-fa", "off", *flags]
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, errors="replace", check=False
        )
        self.assertEqual(done.returncode, 0, done.stderr[-1000:])
        return done.stdout

    def test_logits(self) -> None:
        base = self.scratch / "base"
        for variant in VARIANTS:
            with self.subTest(variant.name):
                model, text = BUILD_DIR / "tiny-models" / f"{variant.name}.gguf", REPOSITORY / "LICENSE"
                flags = (
                    "-f",
                    text,
                    "-c",
                    N_TOKENS,
                    "-b",
                    N_TOKENS,
                    "--chunks",
                    1,
                    "--kl-divergence-base",
                    base,
                )
                self.peer("llama-perplexity", model, *flags)
                tokens, expected = read_base(base)
                found = self.logits(model, tokens, "-c", N_TOKENS)[N_TOKENS // 2 :]
                # Both round their caches, so a near tie between experts may fall differently at one position.
                kl = statistics.fmean(sorted(mean_kl([a], [b]) for a, b in zip(expected, found))[:-1])
                print(f"{variant.name}: mean KL {kl:.1e}")
                self.assertEqual(kl < MAX_MEAN_KL, variant.name not in DIFFERING)

    def test_embeddings(self) -> None:
        model, text = BUILD_DIR / "tiny-models" / "bert.gguf", f"{QUERY} {DOCUMENT}"
        expected = json.loads(
            self.peer("llama-embedding", model, "-p", text, "--embd-output-format", "array")
        )
        found = json.loads(self.succeed("infer", "embed", "-m", model, "-p", text).stdout)
        self.assertLess(largest_error(expected, [found]), 1e-3)


if __name__ == "__main__":
    if not all(map(shutil.which, PROGRAMS)):
        print(f"skipped: {' and '.join(PROGRAMS)} are not on the PATH")
        sys.exit(77)
    unittest.main()
