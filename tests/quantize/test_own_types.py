"""infer's own types through `quantize`, against a decoder that follows docs/formats.md."""

from __future__ import annotations

import json
import math
import random
import struct
import unittest

import tiny

from support.programs import Argument, ProgramTest, run

KINDS = ["W4A8", "W4A4", "NF4", "HIGGS4", "HIGGS3", "HIGGS2"]
LEVELS = {
    "NF4": [-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127],
    "HIGGS4": [-31, -23, -18, -14, -11, -8, -5, -2, 1, 3, 6, 9, 12, 16, 20, 26],
    "HIGGS3": [-30, -17, -10, -4, 1, 7, 13, 22],
    "HIGGS2": [-27, -9, 3, 16],
}
SIGNS = 0x03707344_13198A2E_85A308D3_243F6A88
EXPERTS = "blk.0.ffn_up_exps.weight"
WIDTH = 192  # a long span and a short one


def field(data: bytes, i: int) -> int:
    """Weight i's share of a field, whose length tells its width."""
    bits = len(data) // 8
    return data[i % len(data)] >> i // len(data) * bits & (1 << bits) - 1


def decode_weight(kind: str, block: bytes, i: int) -> float:
    if kind == "W4A8":
        return (block[0] % 16 + 1) * (field(block[1:], i) - 8) + block[0] // 16
    if kind == "W4A4":
        return (block[0] % 32 - 15) * (field(block[1:], i) - 8)
    if kind == "NF4":
        return float(struct.unpack("<e", block[:2])[0] * LEVELS[kind][field(block[2:], i)])
    code = field(block[3:19], i) + 4 * field(block[19:], i) if kind == "HIGGS3" else field(block[3:], i)
    is_negated = int.from_bytes(block[1:3], "little") >> i // 4 & 1
    return block[0] % 128 * LEVELS[kind][code] * (-1 if is_negated else 1)


def unrotate(span: list[float]) -> list[float]:
    def entry(c: int, k: int) -> int:
        return -1 if (bin(c & k).count("1") + (SIGNS >> c)) % 2 else 1

    return [sum(entry(c, k) * v for k, v in enumerate(span)) / math.sqrt(len(span)) for c in range(len(span))]


def decode_row(kind: str, row: bytes) -> list[float]:
    first, block_bytes = 0 if kind == "NF4" else 4, tiny.TYPES[kind][2]
    blocks = [row[at : at + block_bytes] for at in range(first, len(row), block_bytes)]
    stored = [decode_weight(kind, block, i) for block in blocks for i in range(64)]
    if kind == "NF4":
        return stored
    (scale,) = struct.unpack("<f", row[:4])
    return [scale * w for at in range(0, len(stored), 128) for w in unrotate(stored[at : at + 128])]


def decode(tensor: tiny.Tensor) -> list[float]:
    row_bytes = tensor.n_bytes // math.prod(tensor.shape[1:])
    rows = (tensor.data[at : at + row_bytes] for at in range(0, tensor.n_bytes, row_bytes))
    return [weight for row in rows for weight in decode_row(tensor.kind, row)]


def relative_error(found: list[float], expected: list[float]) -> float:
    assert len(found) == len(expected)
    return sum((a - b) ** 2 for a, b in zip(found, expected)) / sum(b * b for b in expected)


class OwnTypes(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.model = tiny.decoder(width=WIDTH, n_experts=2).randomize()
        self.source, self.out = self.scratch / "in.gguf", self.scratch / "out.gguf"

    def quantize(self, *arguments: Argument) -> tiny.Model:
        self.notes = self.succeed("quantize", self.model.save(self.source), self.out, *arguments).stderr
        return tiny.load(self.out)

    def store_random_experts(self, kind: str, scale: float = -0.001) -> tiny.Tensor:
        source, tensor = random.Random(1), tiny.Tensor((WIDTH, 2, 2), kind)
        for index in range(4):
            row = bytearray(source.getrandbits(8) for _ in range(tensor.n_bytes // 4))
            if kind == "NF4":
                row[1::34] = b"\x11\x92\x13"  # finite scales
            else:
                row[:4] = struct.pack("<f", scale * (index + 1))
            tensor.data += row
        self.model.tensors[EXPERTS] = tensor
        return tensor

    def test_any_bytes_are_read_as_documented(self) -> None:
        for kind in KINDS:
            with self.subTest(kind):
                stored = self.store_random_experts(kind)
                found = tiny.floats(self.quantize("F32").tensors[EXPERTS])
                self.assertLess(relative_error(list(found), decode(stored)), 1e-13)
                self.assertEqual(self.quantize(kind).tensors[EXPERTS].data, stored.data)

    def test_weights_are_written_as_documented(self) -> None:
        weights = list(tiny.floats(self.model.tensors[EXPERTS]))
        # Those of the best scalar quantizers, for Gaussian weights under one scale.
        bounds = {"W4A8": 0.0115, "W4A4": 0.0115, "HIGGS3": 0.0345, "HIGGS2": 0.1175}
        for number, kind in enumerate(KINDS, 65536):
            with self.subTest(kind):
                written = self.quantize(kind.lower(), "-t", "1")
                self.assertIn("llama.cpp cannot run this file", self.notes)
                self.assertEqual(written.keys["general.file_type"], number)
                self.assertEqual(written.tensors[EXPERTS].kind, kind)
                error = relative_error(decode(written.tensors[EXPERTS]), weights)
                self.assertLess(error, bounds.get(kind, 0.0095))
                self.assertEqual(self.quantize(str(number), "-t", "3"), written)

    def test_odd_rows_fall_back_to_types_that_llama_cpp_runs(self) -> None:
        self.model = tiny.decoder(width=96, ffn_width=40)
        for kind in KINDS:
            tensors = self.quantize(kind).tensors
            self.assertEqual(
                tensors["blk.0.ffn_up.weight"].kind, "IQ4_NL" if kind in ("NF4", "HIGGS4") else "Q4_0"
            )
            self.assertEqual(tensors["blk.0.ffn_down.weight"].kind, "F16")
            self.assertNotIn("llama.cpp", self.notes)

    def test_one_own_tensor_is_enough_for_the_note(self) -> None:
        self.quantize("Q8_0", "--tensor-type", "attn_k=NF4")
        self.assertIn("llama.cpp cannot run this file", self.notes)

    def test_a_damaged_row_scale_is_an_error(self) -> None:
        for scale in (math.nan, math.inf, 1e37):
            self.store_random_experts("HIGGS4", scale)
            for kind in ("HIGGS4", "W4A8"):
                result = run("quantize", self.model.save(self.source), self.out, kind)
                self.assertEqual(result.status, 1)
                self.assertIn("the weights are damaged", result.stderr)
                self.assertFalse(self.out.exists())

    def test_row_scales_are_not_counted_as_weights(self) -> None:
        self.model = tiny.decoder(width=64, ffn_width=64, n_rows=100)
        tensors = self.quantize("HIGGS2").tensors.values()
        facts = json.loads(self.succeed("infer", "inspect", self.out, "--json").stdout)
        self.assertEqual(facts["n_parameters"], sum(math.prod(tensor.shape) for tensor in tensors))


if __name__ == "__main__":
    unittest.main()
