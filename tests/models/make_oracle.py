"""Rewrites oracle/ from transformers: in tests/, run `python -m models.make_oracle [NAME...]`.

NAME.tensors lists the tensors as transformers saves them. NAME.logits holds the variant's positions, as
little-endian float32, from a float32 run of the same checkpoint that the tests import. An embedder's has its
last states there, and a ranker's the scores of the whole text.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from models.checkpoints import ORACLE, Shapes, write_checkpoint, write_json
from models.variants import BY_NAME, EMBEDDERS, FP8_BLOCK, RANKERS, SEP, Config, Variant
from safetensors.torch import load_file, save_file
from transformers.integrations.bitnet import WeightQuant, unpack_weights
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def model_class(variant: Variant) -> Any:
    return getattr(transformers, variant.config["architectures"][0])


def float_config(variant: Variant) -> Config:
    return {key: value for key, value in variant.config.items() if key != "quantization_config"}


def quantized_shapes(name: str, shape: list[int], scheme: Config) -> Shapes:
    """What stands in a checkpoint for one of the float model's tensors."""
    method = scheme.get("quant_method")
    if method == "mxfp4" and name.endswith("_proj"):
        blocks = [shape[0], shape[2], shape[1] // 32]
        return {f"{name}_blocks": [*blocks, 16], f"{name}_scales": blocks}
    if method == "fp8" and "_proj" in name:
        return {
            name: shape,
            f"{name}_scale_inv": [-(-size // block) for size, block in zip(shape, FP8_BLOCK)],
        }
    if method == "bitnet" and name.endswith("_proj.weight") and scheme.get("quantization_mode") != "online":
        return {name: [shape[0] // 4, shape[1]], f"{name}_scale": [1]}
    return {name: shape}


def saved_shapes(variant: Variant, folder: Path) -> Shapes:
    write_json(folder / "config.json", float_config(variant))
    model = model_class(variant)(transformers.AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder, save_original_format=not variant.stacked_experts)
    shapes: Shapes = {}
    for name, tensor in sorted(load_file(folder / "model.safetensors").items()):
        shapes |= quantized_shapes(name, list(tensor.shape), variant.config.get("quantization_config", {}))
    return shapes


def dequantize(variant: Variant, checkpoint: Path) -> None:
    """By torch's and transformers' own functions. The quantized modules would also round the activations."""
    stored, floats = load_file(checkpoint / "model.safetensors"), {}
    is_latent = variant.config["quantization_config"].get("quantization_mode") == "online"
    for name, tensor in stored.items():
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            floats[stem] = convert_moe_packed_tensors(tensor, stored[f"{stem}_scales"], dtype=torch.float32)
        elif f"{name}_scale_inv" in stored:
            scales = torch.kron(stored[f"{name}_scale_inv"].float(), torch.ones(FP8_BLOCK))
            floats[name] = tensor.float() * scales[: tensor.shape[0], : tensor.shape[1]]
        elif f"{name}_scale" in stored:
            floats[name] = unpack_weights(tensor, torch.float32) * stored[f"{name}_scale"].float()
        elif is_latent and name.endswith("_proj.weight"):
            floats[name] = WeightQuant.apply(tensor.float())
        elif not name.endswith(("_scales", "weight_scale", "scale_inv")):
            floats[name] = tensor
    save_file(
        {name: tensor.float().clone().contiguous() for name, tensor in floats.items()}, checkpoint / "floats"
    )
    (checkpoint / "floats").replace(checkpoint / "model.safetensors")
    write_json(checkpoint / "config.json", float_config(variant))


def reference_output(variant: Variant, checkpoint: Path) -> torch.Tensor:
    if "quantization_config" in variant.config:
        dequantize(variant, checkpoint)
    model, report = model_class(variant).from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        raise ValueError(f"{variant.name} did not load whole: {report}")
    inputs = {"input_ids": torch.tensor([variant.tokens])}
    if variant in RANKERS and variant.config["model_type"] == "bert":
        inputs["token_type_ids"] = (torch.arange(len(variant.tokens)) > variant.tokens.index(SEP)).long()[
            None
        ]
    with torch.no_grad():
        result = model(**inputs)
    if variant in RANKERS:
        return result.logits
    return (result.last_hidden_state if variant in EMBEDDERS else result.logits)[0, variant.positions]


def main(names: list[str]) -> None:
    for variant in (BY_NAME[name] for name in names or BY_NAME):
        with tempfile.TemporaryDirectory() as scratch:
            shapes = saved_shapes(variant, Path(scratch))
            lines = (" ".join([name, *map(str, shape)]) + "\n" for name, shape in shapes.items())
            (ORACLE / f"{variant.name}.tensors").write_text("".join(lines))
            output = reference_output(variant, write_checkpoint(Path(scratch) / "seeded", variant))
        (ORACLE / f"{variant.name}.logits").write_bytes(output.numpy().astype("<f4").tobytes())
        best = output.softmax(-1).max(-1).values.mean()
        print(
            f"{variant.name}: the values deviate by {output.std(correction=0):.2f}; the best has {best:.0%}"
        )


if __name__ == "__main__":
    with torch.compiler.set_stance("force_eager"):
        main(sys.argv[1:])
