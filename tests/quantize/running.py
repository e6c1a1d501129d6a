"""What the suites share in which `quantize` runs a tiny model."""

from __future__ import annotations

import json
import random
import re
from pathlib import Path

import tiny
from models.checkpoints import stored_shapes, write_checkpoint
from models.variants import BY_NAME

from support.programs import Argument, ProgramTest, Result, run

CHUNK = 64
REPORT = re.compile(
    r"KL divergence (\S+) \+/- (\S+), top-1 agreement (\S+)%, perplexity (\S+)\n"
    r"scored against the input on (\d+) tokens of "
)


def digits(n_chunks: int, seed: int) -> str:
    """A text of one token a character."""
    return "".join(random.Random(seed).choices("0123456789", k=n_chunks * CHUNK))


class TextTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.source = self.checkpoint("llama-rope-freqs")
        self.out = self.scratch / "out.gguf"
        self.text = self.write("text.txt", digits(4, seed=1))

    def checkpoint(self, name: str, context: int = CHUNK) -> Path:
        key = "n_positions" if name == "gpt2" else "max_position_embeddings"
        shapes = stored_shapes(BY_NAME[name])
        for tensor in (tensor for tensor in shapes if "wpe" in tensor):
            shapes[tensor][0] = context
        return write_checkpoint(self.scratch / name, BY_NAME[name], {key: context}, shapes)

    def as_gguf(self, checkpoint: Path) -> Path:
        path = self.scratch / f"{checkpoint.name}.gguf"
        self.succeed("quantize", checkpoint, path, "F32", "-t", 1)
        return path

    def attempt(self, *flags: Argument) -> Result:
        return run("quantize", self.source, self.out, "Q4_0", "-t", 1, *flags)

    def figures(self, result: Result) -> tuple[str, ...]:
        self.assertEqual(result.status, 0, result.stderr)
        found = REPORT.search(result.stderr)
        assert found, result.stderr
        return found.groups()

    def perplexity(self, base: Path, text: Path, *flags: Argument) -> tuple[str, ...]:
        """The figures of `infer perplexity`, as the report would print them."""
        arguments: list[Argument] = ["-m", self.out, "--base", base, "-f", text, "-t", 1, "--json", *flags]
        s = json.loads(self.succeed("infer", "perplexity", *arguments).stdout)
        self.assertGreater(s["kld"], 0)
        return (
            f"{s['kld']:.6g}",
            f"{s['kld_stderr']:.3g}",
            f"{100 * s['top1']:.2f}",
            f"{s['ppl']:.6g}",
            str(s["tokens"]),
        )

    def editable(self) -> tiny.Model:
        return tiny.load(self.as_gguf(self.source))

    def divergence(self, *arguments: Argument) -> float:
        """Quantizes, and scores the result on a text that nothing else uses."""
        other = self.write("held-out.txt", digits(8, seed=9))
        result = run("quantize", self.source, self.out, *arguments, "--eval", other, "-t", 1)
        return float(self.figures(result)[0])

    def kinds(self) -> dict[str, str]:
        return {name: tensor.kind for name, tensor in tiny.load(self.out).tensors.items()}
