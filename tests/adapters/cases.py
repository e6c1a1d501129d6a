"""The tiny adapters. Writes them as PEFT's folders, and converts them: cases.py QUANTIZE TINY_MODELS.

Their weights follow from the tensors' names and shapes, which oracle/ has beside each config.
"""

from __future__ import annotations

import hashlib
import json
import math
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.checkpoints import Shapes, quantiles, stored_shapes, tensor_bytes, write_json
from models.variants import BY_NAME, Config, Variant

ORACLE = Path(__file__).parent / "oracle"
PREFIX = "base_model.model."


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    settings: Config  # of PEFT's LoraConfig

    @property
    def variant(self) -> Variant:
        return BY_NAME[self.model]


def lora(targets: str | list[str] = "all-linear", **settings: Any) -> Config:
    return {"target_modules": targets, "r": 4, "lora_alpha": 2, **settings}


CASES = [
    Case("llama", "llama", lora()),
    Case(
        "llama-patterns",
        "llama",
        lora(
            ["q_proj", "v_proj", "down_proj", "embed_tokens", "lm_head"],
            lora_alpha=0.8,
            use_rslora=True,
            rank_pattern={"q_proj": 20, "layers.1.mlp.down_proj": 40, "embed_tokens": 17},
            alpha_pattern={r"^model\.layers\.0\..*\.[qv]_proj": 2, "q_proj": 1.5, "proj": 100},
        ),
    ),
    Case("llama-tied", "llama-tied-biases", lora(["embed_tokens", "lm_head", "k_proj"])),
    Case("qwen3", "qwen3", lora(r=16, lora_alpha=8)),
    Case("gemma3", "gemma3", lora(["embed_tokens", "k_proj", "up_proj"])),
    Case("gemma3-vision", "gemma3-vision", lora(["q_proj", "v_proj"])),
    Case("gemma4", "gemma4-shared", lora(lora_alpha=1)),
    Case("phi3", "phi3", lora()),
    Case("gpt2", "gpt2", lora(["c_attn", "c_proj", "c_fc", "wpe"], fan_in_fan_out=True)),
    Case("gptneox", "gptneox", lora()),
    Case("qwen35", "qwen35", lora()),
    Case("qwen2moe", "qwen2moe", lora(["q_proj", "o_proj", "shared_expert_gate"])),
    Case("deepseek2", "deepseek2-v3", lora(["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"])),
    Case("bert", "bert", lora(["query", "value", "dense", "word_embeddings"])),
]
CASE_BY_NAME = {case.name: case for case in CASES}

# The oracle also has the logits under these together.
SUM = {"llama": 0.5, "llama-patterns": -0.75}


def stored(case: Case) -> tuple[Config, Shapes]:
    content = json.loads((ORACLE / f"{case.name}.json").read_text())
    return content["config"], content["shapes"]


def weights(case: Case, name: str, shape: list[int]) -> tuple[str, bytes]:
    """The dtype and the data."""
    if ".base_layer." in name:
        base, names = name.removeprefix(PREFIX).replace(".base_layer", ""), stored_shapes(case.variant)
        tied = next(other for other in names if "embed" in other)
        return case.variant.dtype, tensor_bytes(case.variant, base if base in names else tied, shape)
    values = quantiles(0, 0.25 if name.endswith("embedding_A") else 1 / math.sqrt(shape[-1]), "F32")
    picks = hashlib.shake_128(f"{case.name} {name}".encode()).digest(math.prod(shape))
    return "F32", b"".join(values[pick] for pick in picks)


def write_adapter(
    folder: Path, case: Case, changes: Config | None = None, shapes: Shapes | None = None
) -> Path:
    """`changes` replace keys of the config, and `shapes` the list of tensors."""
    config, usual_shapes = stored(case)
    header: dict[str, Any] = {}
    data = bytearray()
    for name, shape in (shapes or usual_shapes).items():
        dtype, values = weights(case, name, shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    text = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    write_json(folder / "adapter_config.json", {**config, **(changes or {})})
    return folder


def main(quantize: str, models: Path) -> None:
    for case in CASES:
        folder = write_adapter(models / "adapters" / case.name, case)
        command = [quantize, "--lora", str(folder), str(models / f"{case.model}.gguf"), f"{folder}.gguf"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(done.stderr)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
