"""Rewrites oracle/ from transformers: in tests/, run `python -m models.make_oracle [NAME...]`.

NAME.tensors lists the tensors as transformers saves them. NAME.logits holds the variant's positions, as
little-endian float32, from a float32 run of the same checkpoint that the tests import.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from models.checkpoints import ORACLE, Shapes, write_checkpoint, write_json
from models.variants import BY_NAME, Variant
from safetensors.torch import load_file


def model_class(variant: Variant) -> Any:
    return getattr(transformers, variant.config["architectures"][0])


def saved_shapes(variant: Variant, folder: Path) -> Shapes:
    write_json(folder / "config.json", variant.config)
    model = model_class(variant)(transformers.AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder, save_original_format=not variant.stacked_experts)
    return {
        name: list(tensor.shape) for name, tensor in sorted(load_file(folder / "model.safetensors").items())
    }


def reference_logits(variant: Variant, checkpoint: Path) -> torch.Tensor:
    model, report = model_class(variant).from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        raise ValueError(f"{variant.name} did not load whole: {report}")
    with torch.no_grad():
        logits: torch.Tensor = model(torch.tensor([variant.tokens])).logits[0]
    return logits


def main(names: list[str]) -> None:
    for variant in (BY_NAME[name] for name in names or BY_NAME):
        with tempfile.TemporaryDirectory() as scratch:
            shapes = saved_shapes(variant, Path(scratch))
            lines = (" ".join([name, *map(str, shape)]) + "\n" for name, shape in shapes.items())
            (ORACLE / f"{variant.name}.tensors").write_text("".join(lines))
            logits = reference_logits(variant, write_checkpoint(Path(scratch) / "seeded", variant))
        (ORACLE / f"{variant.name}.logits").write_bytes(
            logits[variant.positions].numpy().astype("<f4").tobytes()
        )
        best = logits.softmax(-1).max(-1).values.mean()
        print(f"{variant.name}: the logits deviate by {logits.std():.2f}; the best token has {best:.0%}")


if __name__ == "__main__":
    main(sys.argv[1:])
