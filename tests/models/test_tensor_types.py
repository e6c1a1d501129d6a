"""A tiny model of each quantized type gives the logits of its twin, which the gguf package decodes to F32.

Needs numpy and that package. A type that the installed version cannot decode is skipped.
"""

from __future__ import annotations

import sys
import unittest
from pathlib import Path
from typing import Any

from models.logits import MAX_MEAN_KL, LogitsTest, mean_kl
from models.variants import BY_NAME

from support.programs import BUILD_DIR

try:
    import numpy as np

    import gguf
except ImportError as absent:
    print(f"skipped: {sys.executable} lacks {absent.name}")
    sys.exit(77)

TYPES = """Q8_0 Q6_K Q5_1 Q5_K Q5_0 Q4_1 Q4_K Q4_0 Q3_K Q2_K Q2_0 Q1_0 IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S
    IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0 MXFP4 NVFP4 F8_E4M3"""
TOKENS = BY_NAME["llama"].tokens[:40]

# Activations of 8 bits are off by about 1% in each product, so logits of size 1 by a few percent.
MAX_ROUNDED_KL = 0.05**2 / 2


def tame_blocks(kind: gguf.GGMLQuantizationType, random: np.random.Generator) -> np.ndarray:
    """Blocks of random bytes whose weights happen to have a size near 2."""
    blocks = random.integers(0, 256, (1 << 14, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.mean(gguf.dequantize(blocks, kind) ** 2, axis=1))
    return np.asarray(blocks[(sizes > 1) & (sizes < 4)])


def save(path: Path, original: gguf.GGUFReader, tensors: dict[str, np.ndarray], kind: Any) -> Path:
    """Arrays of bytes are of type `kind`."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, field in original.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for name, data in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind if data.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class TensorTypes(LogitsTest):
    def write_twins(self, model: str, type_name: str) -> tuple[Path, Path]:
        """Each matrix but the embedding gets a NAME.scale, which the F32 twin has multiplied in."""
        random = np.random.default_rng(1)
        try:
            kind = gguf.GGMLQuantizationType[type_name]
            pool = tame_blocks(kind, random)
        except (KeyError, NotImplementedError):
            self.skipTest(f"this gguf package cannot decode {type_name}")
        original = gguf.GGUFReader(BUILD_DIR / "tiny-models" / f"{model}.gguf")
        quantized = {tensor.name: tensor.data for tensor in original.tensors}
        decoded = dict(quantized)
        for name in [name for name, data in quantized.items() if data.dtype == np.float16]:
            shape = decoded[name].shape
            blocks = random.choice(pool, decoded[name].size // gguf.GGML_QUANT_SIZES[kind][0])
            quantized[name] = blocks.reshape(*shape[:-1], -1)
            decoded[name] = gguf.dequantize(quantized[name], kind)
            if name != "token_embd.weight":
                scales = random.uniform(0.02, 0.04, (*shape[:-2], 1, 1)).astype(np.float32)
                quantized[name.replace(".weight", ".scale")] = scales.ravel()
                decoded[name] = decoded[name] * scales
        return (
            save(self.scratch / "quantized.gguf", original, quantized, kind),
            save(self.scratch / "decoded.gguf", original, decoded, None),
        )

    def check(self, model: str, type_name: str) -> None:
        quantized, decoded = self.write_twins(model, type_name)
        expected = self.logits(decoded, TOKENS, "-t", 1)
        self.assertLess(mean_kl(expected, self.logits(quantized, TOKENS, "-t", 1, "--act", 16)), MAX_MEAN_KL)

        converted = self.scratch / "converted.gguf"
        self.succeed("quantize", quantized, converted, "F32", "-t", 1)
        self.assertLess(mean_kl(expected, self.logits(converted, TOKENS, "-t", 1)), MAX_MEAN_KL)

        rounded = self.logits(quantized, TOKENS, "-t", 1)
        self.assertEqual(rounded, self.logits(quantized, TOKENS, "-t", 2, "-b", 1, "--no-repack"))
        if model == "llama":  # else a rounded activation may choose another expert
            self.assertLess(mean_kl(expected, rounded), MAX_ROUNDED_KL)

    def test_every_type(self) -> None:
        for type_name in TYPES.split():
            for model in ("llama", "mixtral"):
                with self.subTest(type_name, model=model):
                    self.check(model, type_name)


if __name__ == "__main__":
    unittest.main()
