"""Getting a model's logits from `infer logits`, and measuring them against an oracle's."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from pathlib import Path

from support.programs import Argument, ProgramTest

Rows = Sequence[Sequence[float]]

MAX_MEAN_KL = 1e-4


def read_rows(path: Path, n_rows: int) -> Rows:
    values = array("f", path.read_bytes())
    width = len(values) // n_rows
    return [values[i * width : (i + 1) * width] for i in range(n_rows)]


def log_softmax(row: Sequence[float]) -> list[float]:
    best = max(row)
    total = best + math.log(math.fsum(math.exp(value - best) for value in row))
    return [value - total for value in row]


def mean_kl(expected: Rows, found: Rows) -> float:
    terms = (
        math.exp(p) * (p - q) for a, b in zip(expected, found) for p, q in zip(log_softmax(a), log_softmax(b))
    )
    return math.fsum(terms) / len(expected)


def largest_error(expected: Rows, found: Rows) -> float:
    return max(abs(x - y) for a, b in zip(expected, found) for x, y in zip(a, b))


class LogitsTest(ProgramTest):
    def convert(self, checkpoint: Path) -> Path:
        model = self.scratch / f"{checkpoint.name}.gguf"
        self.succeed("quantize", checkpoint, model, "F16", "-t", 1)
        return model

    def logits(self, model: Path, tokens: Sequence[int], *flags: Argument) -> Rows:
        path = self.scratch / "logits"
        self.succeed("infer", "logits", "-m", model, "--ids", ",".join(map(str, tokens)), "-o", path, *flags)
        return read_rows(path, len(tokens))
