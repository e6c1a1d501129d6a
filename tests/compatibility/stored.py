"""What the writer and the reader of the stored files agree on."""

from __future__ import annotations

import array
from pathlib import Path
from typing import Any

from models.variants import N_VOCAB

from support.programs import Argument, Result, run

REPO = "user/tiny"
CALIBRATION: tuple[Argument, ...] = ("--calib-tokens", 32, "--eval-tokens", 0, "-t", 1)
JOURNAL_TYPE = ("W4A4", "--allow-requantize", "--token-embedding-type", "F32")


def runs(folder: Path) -> dict[str, tuple[Argument, ...]]:
    """The flags under which each stored row of logits was computed."""
    models = (
        "own-types",
        "w4a4",
        "dropped",
        "q8_0-mask",
        "f16-mask",
        "bf16-mask",
        "q4_0-blocks",
        "q8_0-blocks",
    )
    return {
        **{name: ("-m", folder / f"{name}.gguf") for name in models},
        "thresholds": ("-m", folder / "w4a4.gguf", "--mlp-sparsity", 0.33),
        "adapter": ("-m", folder / "plain.gguf", "--lora", folder / "adapter.gguf"),
    }


def succeed(name: str, *arguments: Argument, **options: Any) -> Result:
    result = run(name, *arguments, **options)
    assert result.status == 0, result.stderr
    return result


def last_logits(scratch: Path, *flags: Argument, **options: Any) -> array.array[float]:
    """No activation is rounded, so that the kernel layers agree closely."""
    tokens, path = ",".join(str(i * i * 7 % 277) for i in range(12)), scratch / "logits.f32"
    succeed("infer", "logits", *flags, "--ids", tokens, "--act", 16, "-t", 1, "-o", path, **options)
    return array.array("f", path.read_bytes())[-N_VOCAB:]
