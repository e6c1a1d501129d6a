"""Writes the fixtures of test_formats.c. Usage: make_fixtures.py PATH/TO/libggml-base.so

Needs numpy and the gguf package. Numbers are little-endian.

types.txt    "name id block_size block_bytes" for every type that the gguf package knows
decoded.bin  for each supported type: its id as u32, random bytes for 512 weights, and gguf's 512 floats
encoded.bin  8192 heavy-tailed weights as F16; then for each quantized type its id as u32 and, as f32, the
             RMS error that ggml's encoder leaves without an importance matrix
"""

import ctypes
import struct
import sys
from pathlib import Path

import numpy as np

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

HERE = Path(__file__).parent
FLOAT_TYPES = [GGMLQuantizationType[name] for name in ("F32", "F16", "BF16")]
QUANTIZED_TYPES = [
    GGMLQuantizationType[name] for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
]
READ_ONLY_TYPES = [GGMLQuantizationType[name] for name in ("Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS")]


def row_bytes(kind: GGMLQuantizationType, n_weights: int) -> int:
    block_size, block_bytes = GGML_QUANT_SIZES[kind]
    return int(n_weights // block_size * block_bytes)


def decoded_record(kind: GGMLQuantizationType, random: np.random.Generator) -> bytes:
    while True:
        data = random.integers(0, 256, row_bytes(kind, 512), dtype=np.uint8)
        if kind == GGMLQuantizationType.F16:
            data[1::2] &= 0xFB  # else one of so many is sure to be a NaN
        with np.errstate(all="ignore"):
            values = dequantize(data, kind)
        if np.isfinite(values).all():
            return struct.pack("<I", kind) + data.tobytes() + bytes(values.astype("<f4").tobytes())


def encoded_record(kind: GGMLQuantizationType, weights: np.ndarray, ggml: ctypes.CDLL) -> bytes:
    data = np.zeros(row_bytes(kind, weights.size), dtype=np.uint8)
    start, n_rows, n_cols = (ctypes.c_int64(n) for n in (0, 1, weights.size))
    ggml.ggml_quantize_chunk(int(kind), weights.ctypes, data.ctypes, start, n_rows, n_cols, None)
    return struct.pack("<If", kind, np.sqrt(np.mean((dequantize(data, kind) - weights) ** 2)))


def main() -> None:
    ggml = ctypes.CDLL(sys.argv[1])
    ggml.ggml_type_size.restype = ctypes.c_size_t
    # The sizes are ggml's own: the package's Q8_1 is out of date.
    lines = [
        f"{t.name} {t.value} {ggml.ggml_blck_size(t)} {ggml.ggml_type_size(t)}\n" for t in GGML_QUANT_SIZES
    ]
    (HERE / "types.txt").write_text("".join(lines))

    random = np.random.default_rng(1)
    decoded = [decoded_record(kind, random) for kind in FLOAT_TYPES + QUANTIZED_TYPES]
    decoded += [decoded_record(kind, np.random.default_rng(kind.value)) for kind in READ_ONLY_TYPES]
    (HERE / "decoded.bin").write_bytes(b"".join(decoded))

    weights = (0.02 * random.standard_t(6, 8192)).astype("<f2")
    encoded = [encoded_record(kind, weights.astype(np.float32), ggml) for kind in QUANTIZED_TYPES]
    (HERE / "encoded.bin").write_bytes(weights.tobytes() + b"".join(encoded))


if __name__ == "__main__":
    main()
