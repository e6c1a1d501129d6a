"""The tiny models as GPTQ and AWQ checkpoints.

Codes, zero points and scales follow from the tensors' names. oracle/packed.json pins what this file makes of
them, packed and as floats, to what the formats' own libraries make.
"""

from __future__ import annotations

import hashlib
import json
import struct
from array import array
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from models.checkpoints import stored_shapes, tensor_bytes, write_json, write_tokenizer
from models.variants import BY_NAME, Config


class Stored(NamedTuple):
    dtype: str
    shape: list[int]
    data: bytes


Tensors = dict[str, Stored]

WRITERS: dict[str, Config] = {
    "autogptq": {"quant_method": "gptq"},
    "gptqmodel": {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "meta": {"quantizer": ["gptqmodel:2"]},
    },
    "gptqmodel-v2": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "autoawq": {"quant_method": "awq", "version": "GEMM", "zero_point": True},
}
MODULES = ("_proj", "_proj_qkv", "_proj_z", "c_attn", "c_fc", "query_key_value", "dense", "_4h", "_to_h")


@dataclass(frozen=True)
class Case:
    name: str
    variant: str
    writer: str
    group_size: int
    kind: str | None  # the smallest type that holds the codes
    symmetric: bool = False
    bits: int = 4
    act_order: bool = False
    modules: tuple[str, ...] = MODULES  # how the names of the packed ones end
    extra_settings: Config = field(default_factory=dict, compare=False)

    @property
    def settings(self) -> Config:
        gptq = {} if self.writer == "autoawq" else {"sym": self.symmetric, "desc_act": self.act_order}
        sizes = {"bits": self.bits, "group_size": self.group_size}
        return {**WRITERS[self.writer], **sizes, **gptq, **self.extra_settings}


CASES = {
    case.name: case
    for case in [
        Case("symmetric", "qwen2", "autogptq", 32, "Q4_0", symmetric=True),
        Case(
            "short last group",
            "llama-rope-freqs",
            "autogptq",
            64,
            "Q4_0",
            True,
            modules=(*MODULES, "lm_head"),
        ),
        Case("transposed", "gpt2", "autogptq", 96, "Q4_1"),
        Case("fused", "phi3", "gptqmodel", 32, "Q4_1"),
        Case("whole rows", "gptneox", "gptqmodel-v2", -1, "Q4_1", act_order=True),
        Case("symmetric v2", "mistral", "gptqmodel-v2", 32, "Q4_0", symmetric=True),
        Case("awq", "llama", "autoawq", 128, "Q4_1", modules=("q_proj", "k_proj")),
        Case("experts", "qwen3moe", "autoawq", 32, "Q4_1"),
        Case("tiled heads", "qwen35", "autoawq", 64, "Q4_1", modules=("out_proj", "_proj_qkv", "_proj_z")),
        Case("8 bits", "qwen3", "autogptq", 32, "Q8_0", symmetric=True, bits=8),
        Case("8 bits with zero points", "qwen3", "gptqmodel", 32, None, bits=8),
        Case("act-order", "qwen3", "gptqmodel", 32, None, act_order=True),
        Case("groups of 16", "qwen3", "autoawq", 16, None),
        Case("some experts", "qwen3moe", "autoawq", 32, None, modules=("experts.1.up_proj",)),
    ]
}


@dataclass
class Matrix:
    codes: list[bytes]  # [row][col]
    zeros: list[bytes]  # [group][row]
    scales: list[list[float]]  # [group][row], exact in F16
    groups: list[int]  # [col]

    def weights(self) -> list[list[float]]:
        return [
            [self.scales[g][row] * (code - self.zeros[g][row]) for code, g in zip(codes, self.groups)]
            for row, codes in enumerate(self.codes)
        ]


def noise(seed: str, n_lines: int, length: int, lowest: int, end: int) -> list[bytes]:
    table = bytes(lowest + byte % (end - lowest) for byte in range(256))
    data = hashlib.shake_128(seed.encode()).digest(n_lines * length).translate(table)
    return [data[i * length : (i + 1) * length] for i in range(n_lines)]


def make_matrix(case: Case, module: str, n_rows: int, n_cols: int) -> Matrix:
    size = case.group_size if case.group_size > 0 else n_cols
    n_groups, n_codes = -(-n_cols // size), 1 << case.bits
    groups = [col // size for col in range(n_cols)]
    if case.act_order:
        groups = [groups[col * 7 % n_cols] for col in range(n_cols)]
    # AutoGPTQ cannot store a zero point of 0.
    zero_range = (
        (n_codes // 2, n_codes // 2 + 1) if case.symmetric else (int(case.writer == "autogptq"), n_codes)
    )
    steps = noise(f"{module} scales", n_groups, n_rows, 0, 256)
    return Matrix(
        noise(module, n_rows, n_cols, 0, n_codes),
        noise(f"{module} zeros", n_groups, n_rows, *zero_range),
        [[(1024 + 3 * step) / 4096 / n_codes for step in line] for line in steps],
        groups,
    )


def is_transposed(module: str) -> bool:
    return ".c_" in module  # GPT-2's


@cache
def matrices(case: Case) -> dict[str, Matrix]:
    found = {}
    for name, shape in stored_shapes(BY_NAME[case.variant]).items():
        module = name.removesuffix(".weight")
        if module.endswith(case.modules):
            found[module] = make_matrix(case, module, *(shape[::-1] if is_transposed(module) else shape))
    return found


def words(values: bytes, case: Case) -> list[int]:
    if case.bits == 4:
        order = (0, 2, 4, 6, 1, 3, 5, 7) if case.writer == "autoawq" else range(8)
        values = bytes(values[start + i] for start in range(0, len(values), 8) for i in order)
        values = bytes(low | high << 4 for low, high in zip(values[::2], values[1::2]))
    return list(array("I", values))


def integers(lines: list[list[int]]) -> Stored:
    data = array("I", (word % 2**32 for line in lines for word in line)).tobytes()
    return Stored("I32", [len(lines), len(lines[0])], data)


def floats(lines: list[list[float]], dtype: str = "F32") -> Stored:
    values = [value for line in lines for value in line]
    data = struct.pack(f"<{len(values)}{'f' if dtype == 'F32' else 'e'}", *values)
    return Stored(dtype, [len(lines), len(lines[0])], data)


def pack(case: Case, matrix: Matrix) -> Tensors:
    ones = words(b"\1" * 8, case)[0] if case.writer in ("autogptq", "gptqmodel") else 0
    tensors = {
        "qzeros": integers([[word - ones for word in words(line, case)] for line in matrix.zeros]),
        "scales": floats(matrix.scales, "F16"),
    }
    if case.writer == "autoawq":
        return {**tensors, "qweight": integers([words(bytes(col), case) for col in zip(*matrix.codes)])}
    by_row = [words(row, case) for row in matrix.codes]
    return {
        **tensors,
        "qweight": integers([list(line) for line in zip(*by_row)]),
        "g_idx": Stored("I32", [len(matrix.groups)], array("i", matrix.groups).tobytes()),
    }


def unpacked_tensors(case: Case) -> Tensors:
    variant = BY_NAME[case.variant]
    return {
        name: Stored(variant.dtype, shape, tensor_bytes(variant, name, shape))
        for name, shape in stored_shapes(variant).items()
        if name.removesuffix(".weight") not in matrices(case)
    }


@cache
def packed_tensors(case: Case) -> Tensors:
    return {
        f"{module}.{part}": tensor
        for module, matrix in matrices(case).items()
        for part, tensor in pack(case, matrix).items()
    }


@cache
def float_tensors(case: Case) -> Tensors:
    """The same matrices as the original checkpoint would hold them."""
    found = {}
    for module, matrix in matrices(case).items():
        rows = matrix.weights()
        found[f"{module}.weight"] = floats(
            [list(col) for col in zip(*rows)] if is_transposed(module) else rows
        )
    return found


def digest(tensors: Tensors) -> str:
    return hashlib.sha256(repr(sorted(tensors.items())).encode()).hexdigest()


def write(folder: Path, case: Case, tensors: Tensors, settings: Config | None) -> Path:
    """`tensors` join those that the case does not pack."""
    folder.mkdir(parents=True, exist_ok=True)
    config = BY_NAME[case.variant].config
    write_json(folder / "config.json", {**config, "quantization_config": settings} if settings else config)
    write_tokenizer(folder, has_template=False)
    header, data = {}, bytearray()
    for name, (dtype, shape, content) in {**unpacked_tensors(case), **tensors}.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)  # so that no tensor is aligned
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder
