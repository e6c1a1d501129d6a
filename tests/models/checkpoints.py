"""Writes the tiny models as checkpoints, and converts them: checkpoints.py QUANTIZE FOLDER.

The weights follow from the tensors' names and shapes, so only those are stored. Every weight is exact in BF16
and in F16.
"""

from __future__ import annotations

import hashlib
import json
import math
import string
import struct
import subprocess
import sys
from functools import cache
from pathlib import Path
from statistics import NormalDist
from typing import Any

from models.variants import BY_NAME, FIRST_WORD, N_VOCAB, RANKERS, RERANK_TEMPLATE, Config, Variant

Shapes = dict[str, list[int]]

ORACLE = Path(__file__).parent / "oracle"

# llama.cpp wants the last three in any model named phi3.
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>", "<s>", "</s>"]
MERGES = "Ġ t,h e,Ġ a,i n,r e,o n,Ġt he,e r,Ġ s,a t,Ġ w,Ġ o,e n,Ġ c,i t,i s,a n,o r,e s,Ġ b,e d,Ġ f,in g,l l"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def distribution(name: str, shape: list[int], model_type: str) -> tuple[float, float]:
    """Mean and deviation, such that attention, routing and the logits are all far from uniform."""
    if name.endswith("A_log"):
        return -2.0, 1.0
    if name.endswith("bias"):
        return 0.0, 0.3
    if name.endswith("scale_inv"):
        return 0.08, 0.02
    if name.endswith("sinks"):
        return 2.0, 2.0
    if name.endswith("weight_scale"):
        return 0.1, 0.01
    if model_type == "gemma4_text" and name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.5, 0.1  # nothing else scales its scores
    if model_type == "gpt_oss" and ".experts." in name:  # stored transposed, and wide enough to be clamped
        return 0.0, (4.0 if "gate_up" in name else 0.1) / math.sqrt(shape[1])
    if len(shape) == 1:
        adds_one = model_type.startswith(("gemma2", "gemma3", "qwen3_5")) and "linear_attn" not in name
        return (0.0 if adds_one else 1.0), 0.25
    n_inputs = shape[0] if ".c_" in name else shape[-1]  # GPT-2 stores its matrices transposed
    if any(part in name for part in ("embed", "wte", "wpe", "lm_head", ".gate.", ".router.")):
        return 0.0, 2.0 / math.sqrt(n_inputs)
    is_sharpened = any(part in name for part in ("q_proj", "k_proj", "qkv_proj", "c_attn", "query_key_value"))
    return 0.0, (1.4 if is_sharpened else 1.0) / math.sqrt(n_inputs)


@cache
def quantiles(mean: float, deviation: float, dtype: str) -> list[bytes]:
    """256 evenly likely values of a normal distribution, as the dtype stores them."""
    values = (NormalDist(mean, deviation).inv_cdf((i + 0.5) / 256) for i in range(256))
    bf16 = [struct.pack("<f", value)[2:] for value in values]
    if dtype == "BF16":
        return bf16
    f32 = [b"\0\0" + value for value in bf16]
    return f32 if dtype == "F32" else [struct.pack("<e", *struct.unpack("<f", value)) for value in f32]


def tensor_bytes(variant: Variant, name: str, shape: list[int]) -> bytes:
    """Each byte of the name's SHAKE-128 stream picks one of the quantiles."""
    values = quantiles(*distribution(name, shape, variant.config["model_type"]), variant.dtype)
    picks = hashlib.shake_128(name.encode()).digest(math.prod(shape))
    size = len(values[0])
    data = bytearray(len(picks) * size)
    for lane in range(size):
        data[lane::size] = picks.translate(bytes(value[lane] for value in values))
    return bytes(data)


def coded_bytes(variant: Variant, name: str, shapes: Shapes) -> bytes | None:
    """Those of MXFP4's codes or exponents, of BitNet's packed levels, or of FP8 values below 4."""
    if name.endswith("_blocks"):
        choices = list(range(256))
    elif name.endswith("_scales"):
        choices = [124, 125] if "gate_up" in name else [118, 119]
    elif f"{name}_scale_inv" in shapes:
        choices = [sign | magnitude for sign in (0, 0x80) for magnitude in range(0x28, 0x48)]
    elif variant.config["model_type"] == "bitnet" and f"{name}_scale" in shapes:
        choices = [byte for byte in range(256) if not byte & byte >> 1 & 0b01010101]
    else:
        return None
    picks = hashlib.shake_128(name.encode()).digest(math.prod(shapes[name]))
    return picks.translate(bytes(choices[i % len(choices)] for i in range(256)))


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_safetensors(path: Path, variant: Variant, shapes: Shapes) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, shape in shapes.items():
        start = len(data)
        coded = coded_bytes(variant, name, shapes)
        data += coded or tensor_bytes(variant, name, shape)
        header[name] = {
            "dtype": ("F8_E4M3" if f"{name}_scale_inv" in shapes else "U8") if coded else variant.dtype,
            "shape": shape,
            "data_offsets": [start, len(data)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_weights(folder: Path, variant: Variant, shapes: Shapes) -> None:
    count = variant.n_shards
    if count == 1:
        write_safetensors(folder / "model.safetensors", variant, shapes)
        return
    shard_of = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(shapes)}
    for shard in set(shard_of.values()):
        write_safetensors(folder / shard, variant, {k: v for k, v in shapes.items() if shard_of[k] == shard})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": shard_of})


def write_tokenizer(folder: Path, has_template: bool, reranks: bool = False) -> None:
    """Byte-level BPE: token b is byte b, then come the merges, then the control tokens."""
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    pieces = [chr(256 + unprintable.index(byte) if byte in unprintable else byte) for byte in range(256)]
    merges = MERGES.split(",")
    pieces += [merge.replace(" ", "") for merge in merges]
    matching = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": len(pieces) + i, "content": token, "special": True, **matching}
            for i, token in enumerate(CONTROL_TOKENS)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": merges},
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>" if has_template else "<|endoftext|>",
        "add_bos_token": False,
        **({"chat_template": CHAT_TEMPLATE} if has_template else {}),
        **({"chat_template": [{"name": "rerank", "template": RERANK_TEMPLATE}]} if reranks else {}),
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", settings)


def write_wordpiece(folder: Path) -> None:
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    (folder / "vocab.txt").write_text(
        "\n".join([*pieces, *(f"w{i}" for i in range(FIRST_WORD, N_VOCAB)), ""])
    )


def write_modules(folder: Path, pooling: str) -> None:
    """As sentence-transformers saves them."""
    parts = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{name}"} for name, path in parts.items()]
    write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    write_json(folder / "1_Pooling" / "config.json", {"pooling_mode": pooling})


def stored_shapes(variant: Variant) -> Shapes:
    lines = (ORACLE / f"{variant.name}.tensors").read_text().splitlines()
    return {name: [int(size) for size in sizes] for name, *sizes in map(str.split, lines)}


def write_checkpoint(
    folder: Path, variant: Variant, changes: Config | None = None, shapes: Shapes | None = None
) -> Path:
    """`changes` replace keys of the variant's config, and `shapes` its list of tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", {**variant.config, **(changes or {})})
    write_weights(folder, variant, shapes or stored_shapes(variant))
    if variant.config["model_type"] == "bert":
        write_wordpiece(folder)
    else:
        write_tokenizer(folder, has_template=variant.name == "llama", reranks=variant in RANKERS)
    if variant.pooling:
        write_modules(folder, variant.pooling)
    return folder


def main(quantize: str, folder: Path) -> None:
    for variant in BY_NAME.values():
        checkpoint = write_checkpoint(folder / variant.name, variant)
        command = [quantize, str(checkpoint), f"{checkpoint}.gguf", "F16", "-t", "1"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(done.stderr)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
