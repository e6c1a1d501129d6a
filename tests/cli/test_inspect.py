"""infer inspect."""

from __future__ import annotations

import math
import struct
import unittest

from cli.tiny import LLAMA, N_VOCAB, InferTest


def gguf_string(text: bytes) -> bytes:
    return struct.pack("<Q", len(text)) + text


def foreign_file() -> bytes:
    """An unknown architecture with awkward text and numbers, and one block of Q8_K."""
    entries = [
        (b"general.architecture", 8, gguf_string(b"future\x1b[2J")),
        (b"general.name", 8, gguf_string(b"two\nlines \xff \xc2\x9b" + "é".encode() * 100)),
        (b"key\x07\xfe", 6, struct.pack("<f", math.nan)),
        (b"flag", 7, b"\1"),
        (b"negative", 11, struct.pack("<q", -(2**63))),
        (b"huge", 10, struct.pack("<Q", 2**64 - 1)),
        (b"none", 9, struct.pack("<IQ", 5, 0)),
        (b"many", 9, struct.pack("<IQ2000H", 2, 2000, *range(2000))),
    ]
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, len(entries))
    header += b"".join(gguf_string(key) + struct.pack("<I", kind) + value for key, kind, value in entries)
    header += gguf_string(b"w\x1b]0;title\x07") + struct.pack("<IQQIQ", 2, 256, 1, 15, 0)
    return header + bytes(-len(header) % 32 + 320)


class InspectTest(InferTest):
    def test_a_model(self) -> None:
        model = self.quantized("Q8_0")
        report = self.json("inspect", model, "--json")
        self.assertEqual(report, self.json("inspect", "--json", "-m", model))
        self.assertEqual((report["architecture"], report["cannot_run"]), ("llama", None))
        self.assertEqual(report["file_bytes"], model.stat().st_size)
        self.assertEqual(report["metadata"]["llama.block_count"], 2)
        self.assertEqual(len(report["metadata"]["tokenizer.ggml.tokens"]), N_VOCAB)

        tensors = report["tensors"]
        embedding = {
            "name": "token_embd.weight",
            "type": "Q8_0",
            "shape": [256, N_VOCAB],
            "bytes": 8 * 34 * N_VOCAB,
        }
        self.assertIn(embedding, tensors)
        self.assertEqual(report["n_parameters"], sum(math.prod(tensor["shape"]) for tensor in tensors))
        self.assertEqual(report["weight_bytes"], sum(tensor["bytes"] for tensor in tensors))
        self.assertAlmostEqual(
            report["bits_per_weight"], 8 * report["weight_bytes"] / report["n_parameters"], 6
        )
        self.assertEqual({t["type"]: t["bits_per_weight"] for t in report["types"]}, {"Q8_0": 8.5, "F32": 32})

        text = self.infer("inspect", model).stdout
        for pattern in [
            r"llama.block_count +2\n",
            r"token_embd.weight +Q8_0 +256 x 288",
            r"total +[\d.]+ .B\n",
        ]:
            self.assertRegex(text, pattern)

    def test_the_longest_type_name_stands_apart(self) -> None:
        model = self.scratch / "pruned.gguf"
        self.succeed("quantize", LLAMA, model, "Q4_0", "--prune", 0.5, "-t", 1)
        self.assertRegex(self.infer("inspect", model).stdout, r"ffn_up.weight +Q4_0_BLOCKS\d\d \d+ x \d+")

    def test_the_share_of_four_bit_activations(self) -> None:
        for name, flags, share in [("Q4_0", (), 0), ("Q4_0", ("--act", 4), 1), ("Q8_0", ("--act", 4), 0)]:
            report = self.json("inspect", self.quantized(name), "--json", *flags)
            self.assertEqual(report["four_bit_share"], share)

        # A quarter of a row keeps 8 bits, in whole groups of 128.
        model = self.quantized("W4A4")
        report = self.json("inspect", model, "--json")
        layers = [t for t in report["tensors"] if t["name"].startswith("blk.") and len(t["shape"]) == 2]
        narrow = [t["shape"] for t in layers if t["type"] == "W4A4"]
        n_weights = sum(math.prod(t["shape"]) for t in layers)
        share = sum((n - n // 512 * 128) * rows for n, rows in narrow) / n_weights
        self.assertAlmostEqual(report["four_bit_share"], share, 6)
        self.assertIn(f"4 bits in {100 * share:.1f}%", self.infer("inspect", model).stdout)
        self.assertNotIn("4 bits in", self.infer("inspect", model, "--act", 8).stdout)

    def test_the_flags_shape_the_plan(self) -> None:
        short, long = (self.json("inspect", LLAMA, "--json", "-c", n)["memory"] for n in (256, 1024))
        self.assertEqual(long["cache_bytes"] - short["cache_bytes"], 768 * long["cache_bytes_per_token"])
        self.assertGreater(long["packed_bytes"], 0)
        unpacked = self.json("inspect", LLAMA, "--json", "--no-repack", "--isa", "generic")
        self.assertLess(unpacked["memory"]["packed_bytes"], long["packed_bytes"])
        self.assertEqual(unpacked["kernel_layer"], "generic")
        for entry in unpacked["types"]:
            self.assertIn("generic", entry["kernel"])

    def test_a_window_wider_than_the_context_is_no_window(self) -> None:
        wide = ("--override-kv", "llama.attention.sliding_window=int:262144")  # as Phi-3.5's files have
        plain, windowed = (self.json("inspect", LLAMA, "--json", *flags)["memory"] for flags in ((), wide))
        self.assertEqual(windowed, plain)

    def test_a_file_that_cannot_run(self) -> None:
        path = self.write("foreign.gguf", foreign_file())
        report = self.json("inspect", path, "--json")
        self.assertIn("future", report["cannot_run"])
        self.assertIsNone(report["memory"])
        self.assertEqual(
            [(t["type"], t["bytes"], t["kernel"]) for t in report["types"]], [("Q8_K", 292, None)]
        )
        metadata = report["metadata"]
        self.assertTrue(metadata["general.name"].startswith("two\nlines \ufffd \x9bé"))
        self.assertEqual(
            [metadata[key] for key in ("key\x07\ufffd", "negative", "none")], [None, -(2**63), []]
        )
        self.assertIs(metadata["flag"], True)
        self.assertAlmostEqual(metadata["huge"] / 2**64, 1)
        self.assertEqual(metadata["many"], {"n_items": 2000, "first_items": list(range(8))})

    def test_text_from_the_file_is_escaped(self) -> None:
        text = self.infer("inspect", self.write("foreign.gguf", foreign_file())).stdout
        self.assertTrue(text.replace("\n", "").isprintable())
        for part in [r"future\x1B[2J", r"two\nlines \xFF \xC2\x9B", r"key\x07\xFE", 'é"... (214 bytes)']:
            self.assertIn(part, text)


if __name__ == "__main__":
    unittest.main()
