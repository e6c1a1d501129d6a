"""llama.cpp runs the files that we import, and gives our results. Needs its programs on the PATH."""

from __future__ import annotations

import json
import math
import shutil
import statistics
import struct
import subprocess
import sys
import unittest
from array import array
from pathlib import Path

from models.checkpoints import write_checkpoint
from models.logits import MAX_MEAN_KL, LogitsTest, Rows, largest_error, mean_kl
from models.variants import BY_NAME, DOCUMENT, QUERY, VARIANTS, YARN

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

    def divergence(self, model: Path, *flags: Argument) -> float:
        base, text = self.scratch / "base", REPOSITORY / "LICENSE"
        sizes = ("-c", N_TOKENS, "-b", N_TOKENS, "--chunks", 1)
        self.peer("llama-perplexity", model, "-f", text, *sizes, "--kl-divergence-base", base)
        tokens, expected = read_base(base)
        found = self.logits(model, tokens, "-c", N_TOKENS, *flags)[N_TOKENS // 2 :]
        by_position = [mean_kl([a], [b]) for a, b in zip(expected, found)]
        self.assertTrue(all(map(math.isfinite, by_position)))
        # Both round their caches, so a near tie between experts may fall differently at one position.
        return statistics.fmean(sorted(by_position)[:-1])

    def test_logits(self) -> None:
        for variant in VARIANTS:
            with self.subTest(variant.name):
                kl = self.divergence(BUILD_DIR / "tiny-models" / f"{variant.name}.gguf")
                print(f"{variant.name}: mean KL {kl:.1e}")
                self.assertEqual(kl < MAX_MEAN_KL, variant.name not in DIFFERING)

    def test_trained_codes(self) -> None:
        """With the settings that llama.cpp assumes. Its rounding of activations is the difference."""
        for name, changes, type_name in (
            ("gpt-oss-mxfp4", {"rope_parameters": YARN}, "MXFP4_MOE"),
            ("bitnet-packed", {"hidden_act": "silu"}, "TQ2_0"),
        ):
            with self.subTest(name):
                checkpoint, model = (
                    write_checkpoint(self.scratch / name, BY_NAME[name], changes),
                    self.scratch / "m.gguf",
                )
                self.succeed("quantize", checkpoint, model, type_name)
                kl = self.divergence(model, "--act", 16)
                print(f"{name} as {type_name}: mean KL {kl:.1e}")
                self.assertLess(kl, 0.01)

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
