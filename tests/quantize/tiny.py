"""Tiny GGUF models for the tests of `quantize`, written and read without the code under test."""

from __future__ import annotations

import io
import math
import random
import string
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Union

# name: (id, weights in a block, bytes of a block)
TYPES = {
    "F32": (0, 1, 4),
    "F16": (1, 1, 2),
    "BF16": (30, 1, 2),
    "Q4_0": (2, 32, 18),
    "Q4_1": (3, 32, 20),
    "Q5_0": (6, 32, 22),
    "Q5_1": (7, 32, 24),
    "Q8_0": (8, 32, 34),
    "Q2_K": (10, 256, 84),
    "Q3_K": (11, 256, 110),
    "Q4_K": (12, 256, 144),
    "Q5_K": (13, 256, 176),
    "Q6_K": (14, 256, 210),
    "IQ4_NL": (20, 32, 18),
    "IQ4_XS": (23, 256, 136),
    "TQ2_0": (35, 256, 66),
    "I2_S": (36, 128, 32),
    "MXFP4": (39, 32, 17),
    "I8": (24, 1, 1),
    "F8_E4M3": (43, 1, 1),
    "W4A8": (65536, 64, 33),
    "W4A4": (65537, 64, 33),
    "NF4": (65538, 64, 34),
    "HIGGS4": (65539, 64, 35),
    "HIGGS3": (65540, 64, 27),
    "HIGGS2": (65541, 64, 19),
}
# name: (twin, weights in a unit, bytes of a unit, capacity), as docs/formats.md has them
SPARSE_TYPES = {}
for stem, first_id, unit in [
    ("Q8_0_MASK", 0x20800, ("Q8_0", 1, 1)),
    ("F16_MASK", 0x20100, ("F16", 1, 2)),
    ("BF16_MASK", 0x21E00, ("BF16", 1, 2)),
    ("Q4_0_BLOCKS", 0x30200, ("Q4_0", 32, 18)),
    ("Q8_0_BLOCKS", 0x30800, ("Q8_0", 32, 34)),
]:
    SPARSE_TYPES |= {f"{stem}{capacity}": (*unit, capacity) for capacity in range(1, 33)}
    TYPES |= {f"{stem}{capacity}": (first_id + capacity, 0, 0) for capacity in range(1, 33)}
ROW_HEADER_BYTES = {"W4A8": 4, "W4A4": 4, "HIGGS4": 4, "HIGGS3": 4, "HIGGS2": 4}
TYPE_NAMES = {number: name for name, (number, _, _) in TYPES.items()}
DIGITS = string.digits + string.ascii_letters
STRING, ARRAY = 8, 9
PANGRAMS = "The quick brown fox jumps over the lazy dog. " * 8  # the text of the recorded importance matrices
FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}

Value = Union[str, int, float, list[Any]]


@dataclass
class Tensor:
    shape: tuple[int, ...]  # row length first
    kind: str = "F32"
    data: bytes = b""  # zeros follow

    @property
    def n_bytes(self) -> int:
        if self.kind in SPARSE_TYPES:
            return math.prod(self.shape[1:]) * sum(sparse_layout(self))
        _, block_size, block_bytes = TYPES[self.kind]
        header_bytes = math.prod(self.shape[1:]) * ROW_HEADER_BYTES.get(self.kind, 0)
        trailer_bytes = 32 * (self.kind == "I2_S")
        return header_bytes + math.prod(self.shape) // block_size * block_bytes + trailer_bytes


def sparse_layout(tensor: Tensor) -> tuple[int, int, int]:
    """The bytes of a row's mask, scales and room."""
    _, unit_size, unit_bytes, capacity = SPARSE_TYPES[tensor.kind]
    n_units = tensor.shape[0] // unit_size
    scale_bytes = n_units // 16 if tensor.kind.startswith("Q8_0_MASK") else 0
    return padded(n_units, 32) // 8, scale_bytes, math.ceil(n_units * capacity / 32) * unit_bytes


def spread(tensor: Tensor) -> Tensor:
    """The dense twin of a sparse tensor."""
    twin, unit_size, unit_bytes, _ = SPARSE_TYPES[tensor.kind]
    file, out = io.BytesIO(tensor.data), bytearray()
    for _ in range(math.prod(tensor.shape[1:])):
        mask, scales, room = (io.BytesIO(file.read(size)) for size in sparse_layout(tensor))
        bits = int.from_bytes(mask.read(), "little")
        for unit in range(tensor.shape[0] // unit_size):
            out += scales.read(2) if unit % 32 == 0 else b""
            out += room.read(unit_bytes) if bits >> unit & 1 else bytes(unit_bytes)
    return Tensor(tensor.shape, twin, bytes(out))


@dataclass
class Model:
    keys: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def randomize(self) -> Model:
        """Fills the F32 tensors with multiples of 1/1024 that every float type holds exactly."""
        source = random.Random(1)
        pool = struct.pack("<4099f", *(round(source.gauss(0, 20)) / 1024 for _ in range(4099)))
        for tensor in self.tensors.values():
            tensor.data = (pool * (tensor.n_bytes // len(pool) + 1))[: tensor.n_bytes]
        return self

    def save(self, path: Path) -> Path:
        alignment = self.keys.get("general.alignment", 32)
        header = b"GGUF" + struct.pack("<IQQ", 3, len(self.tensors), len(self.keys))
        header += b"".join(pack_string(key) + pack_value(value) for key, value in self.keys.items())
        offsets = [0]
        for name, tensor in self.tensors.items():
            n_dims = len(tensor.shape)
            fields = struct.pack(f"<I{n_dims}QIQ", n_dims, *tensor.shape, TYPES[tensor.kind][0], offsets[-1])
            header += pack_string(name) + fields
            offsets.append(padded(offsets[-1] + tensor.n_bytes, alignment))
        start = padded(len(header), alignment)
        with path.open("wb") as file:
            file.write(header)
            for tensor, offset in zip(self.tensors.values(), offsets):
                file.seek(start + offset)
                file.write(tensor.data)
            file.truncate(start + offsets[-1])
        return path


def padded(n_bytes: int, alignment: int) -> int:
    return n_bytes + -n_bytes % alignment


def pack_string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def pack_value(value: Value) -> bytes:
    if isinstance(value, list) and value and not isinstance(value[0], str):
        kind = {bool: 7, int: 5, float: 6}[type(value[0])]
        return struct.pack(f"<IIQ{len(value)}{FORMATS[kind]}", ARRAY, kind, len(value), *value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(pack_string, value))
    if isinstance(value, str):
        return struct.pack("<I", STRING) + pack_string(value)
    return struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<II", 4, value)


def load(path: Path) -> Model:
    """Reads a file as strictly as ggml does: aligned to 32, with no gaps."""
    file = io.BytesIO(path.read_bytes())

    def take(form: str) -> tuple[Any, ...]:
        return struct.unpack("<" + form, file.read(struct.calcsize("<" + form)))

    def value(kind: int) -> Any:
        if kind == ARRAY:
            item_kind, n_items = take("IQ")
            return [value(item_kind) for _ in range(n_items)]
        return file.read(*take("Q")).decode() if kind == STRING else take(FORMATS[kind])[0]

    magic, version, n_tensors, n_keys = take("4sIQQ")
    assert (magic, version) == (b"GGUF", 3)
    model = Model({value(STRING): value(*take("I")) for _ in range(n_keys)})
    end = 0
    for _ in range(n_tensors):
        name = value(STRING)
        *shape, kind, offset = take(f"{take('I')[0]}QIQ")
        assert offset == end
        model.tensors[name] = Tensor(tuple(shape), TYPE_NAMES[kind])
        end = padded(end + model.tensors[name].n_bytes, 32)
    for tensor in model.tensors.values():
        file.seek(padded(file.tell(), 32))
        tensor.data = file.read(tensor.n_bytes)
    assert padded(file.tell(), 32) == len(file.getvalue())
    return model


def decoder(
    architecture: str = "llama",
    n_layers: int = 1,
    width: int = 256,
    ffn_width: int = 256,
    n_experts: int = 0,
    tied: bool = False,
    n_rows: int = 2,
    n_kv_heads: int = 2,
) -> Model:
    """The names and row lengths of a model, which decide its types. Matrices have only `n_rows` rows."""
    sizes = {"block_count": n_layers, "context_length": 64, "embedding_length": width}
    sizes |= {
        "feed_forward_length": ffn_width,
        "attention.head_count": 4,
        "attention.head_count_kv": n_kv_heads,
    }
    epsilons = {"attention.layer_norm_rms_epsilon": 0.5, "attention.layer_norm_epsilon": 0.5}
    outer = {"token_embd": (width, n_rows), "output_norm": (width,)}
    inner = {"attn_norm": (width,), "attn_output": (width, n_rows)}
    if not tied:
        outer["output"] = (width, n_rows)
    if architecture == "gpt2":
        outer["position_embd"] = (width, 64)
        inner["attn_qkv"] = (width, n_rows)
    else:
        inner |= {f"attn_{part}": (width, n_rows) for part in "qkv"}
    if n_experts:
        sizes |= {"expert_count": n_experts, "expert_used_count": 2}
        inner["ffn_gate_inp"] = (width, n_experts)
        inner |= {"ffn_up_exps": (width, n_rows, n_experts), "ffn_down_exps": (ffn_width, n_rows, n_experts)}
    else:
        inner |= {"ffn_up": (width, n_rows), "ffn_down": (ffn_width, n_rows)}
    shapes = outer | {f"blk.{i}.{name}": shape for i in range(n_layers) for name, shape in inner.items()}
    keys = {f"{architecture}.{key}": value for key, value in {**sizes, **epsilons}.items()}
    return Model(
        {"general.architecture": architecture, **keys},
        {f"{name}.weight": Tensor(shape) for name, shape in shapes.items()},
    )


@dataclass
class Imatrix:
    """An importance matrix. Each entry has a list of sums for each expert; one of zeros never fired."""

    entries: dict[str, list[list[float]]]
    dataset: str = "texts/calibration.txt"
    n_chunks: int = 3

    @staticmethod
    def uniform(model: Model) -> Imatrix:
        shapes = {name: t.shape for name, t in model.tensors.items() if name.startswith("blk.")}
        return Imatrix(
            {name: [[1.0] * s[0] for _ in range(math.prod(s[2:]))] for name, s in shapes.items() if s[1:]}
        )

    def as_gguf(self) -> Model:
        keys = {"datasets": [self.dataset], "chunk_count": self.n_chunks, "chunk_size": 64}
        file = Model({"general.type": "imatrix"} | {f"imatrix.{key}": value for key, value in keys.items()})
        for name, sums in self.entries.items():
            counts = [64.0 * any(expert) for expert in sums]
            file.tensors[f"{name}.in_sum2"] = Tensor((len(sums[0]), len(sums)), data=pack_floats(*sums))
            file.tensors[f"{name}.counts"] = Tensor((1, len(sums)), data=pack_floats(counts))
        return file

    def as_dat(self, has_trailer: bool = True) -> bytes:
        def text(string: str) -> bytes:
            return struct.pack("<i", len(string)) + string.encode()

        data = struct.pack("<i", len(self.entries))
        for name, sums in self.entries.items():
            data += text(name) + struct.pack("<ii", self.n_chunks, sum(map(len, sums))) + pack_floats(*sums)
        return data + (struct.pack("<i", self.n_chunks) + text(self.dataset)) * has_trailer


def pack_floats(*rows: list[float]) -> bytes:
    return b"".join(struct.pack(f"<{len(row)}f", *row) for row in rows)


# The models on which the mixes are compared with llama-quantize's.
MIX_MODELS = {
    "plain": decoder(n_layers=22),
    "tied": decoder(n_layers=3, tied=True),
    "odd rows": decoder(n_layers=9, width=288, ffn_width=40),
    "rows too odd for blocks": decoder(n_layers=2, width=40),
    "8 experts": decoder(n_layers=9, n_experts=8),
    "4 experts": decoder("qwen3moe", n_layers=9, n_experts=4),
    "70B": decoder(n_layers=80),
    "fused": decoder("gpt2", n_layers=12, tied=True),
    "4 queries per key": decoder(n_layers=8, n_kv_heads=1),
    "imatrix": decoder(n_layers=9),
}
MIX_NAMES = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q4_K_S Q4_K_M Q5_K Q5_K_S Q5_K_M Q6_K
    Q2_K Q2_K_S Q3_K Q3_K_S Q3_K_M Q3_K_L IQ4_NL IQ4_XS MXFP4_MOE TQ2_0"""


def mix_cases(folder: Path) -> Iterator[tuple[str, str, list[Path | str]]]:
    """Each model's name and each mix, with the flags and the input file for either program."""
    for name, model in MIX_MODELS.items():
        source = model.save(folder / "in.gguf")
        imatrix = Imatrix.uniform(model).as_gguf().save(folder / "imatrix.gguf")
        for mix in MIX_NAMES.split():
            has_imatrix = name == "imatrix" or mix == "Q2_K_S"  # which llama-quantize refuses without
            yield name, mix, ["--imatrix", imatrix, source] if has_imatrix else [source]


def describe_mix(model: Model) -> str:
    """The file type, then each tensor's type id as one digit of base 62, in the order of their names."""
    kinds = "".join(DIGITS[TYPES[tensor.kind][0]] for _, tensor in sorted(model.tensors.items()))
    return f"{model.keys['general.file_type']} {kinds}"


def imatrix_keys(model: Model) -> dict[str, Any]:
    return {key: value for key, value in model.keys.items() if key.startswith("quantize.imatrix.")}


def floats(tensor: Tensor) -> tuple[float, ...]:
    if tensor.kind in SPARSE_TYPES:
        return floats(spread(tensor))
    if tensor.kind == "BF16":
        words = b"".join(b"\0\0" + half for (half,) in struct.iter_unpack("2s", tensor.data))
        return floats(Tensor(tensor.shape, data=words))
    if tensor.kind == "Q8_0":
        return tuple(
            scale * level for scale, *levels in struct.iter_unpack("<e32b", tensor.data) for level in levels
        )
    if tensor.kind == "Q4_0":
        blocks = struct.iter_unpack("<e16s", tensor.data)
        return tuple(
            scale * ((pair >> shift & 15) - 8)
            for scale, pairs in blocks
            for shift in (0, 4)
            for pair in pairs
        )
    form = {"F32": "f", "F16": "e"}[tensor.kind]
    return struct.unpack(f"<{math.prod(tensor.shape)}{form}", tensor.data)


def rows(tensor: Tensor) -> list[tuple[float, ...]]:
    values, width = floats(tensor), tensor.shape[0]
    return [values[i : i + width] for i in range(0, len(values), width)]
