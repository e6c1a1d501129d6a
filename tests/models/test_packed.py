"""GPTQ and AWQ checkpoints must import as their twins do, which hold the same weights as floats."""

from __future__ import annotations

import json
import struct
import unittest
from array import array
from pathlib import Path

from models.checkpoints import ORACLE, write_json
from models.logits import MAX_MEAN_KL, LogitsTest, mean_kl
from models.packed import CASES, Case, Stored, Tensors
from models.variants import Config
from quantize.tiny import TYPES, Model, Tensor, load

from models import packed
from support.programs import run

UP = "model.layers.1.mlp.up_proj"


def decode(tensor: Tensor) -> tuple[list[float], list[float]]:
    """The weights, and for each of them its block's offset."""
    weights: list[float] = []
    offsets: list[float] = []
    size, has_offset = TYPES[tensor.kind][2], tensor.kind.endswith("_1")
    for block in (tensor.data[at : at + size] for at in range(0, len(tensor.data), size)):
        scale, offset = struct.unpack_from("<2e", block)
        offset = offset if has_offset else 0
        levels = [byte >> shift & 15 for shift in (0, 4) for byte in block[-16:]]
        if tensor.kind == "Q8_0":
            levels = list(array("b", block[2:]))
        elif tensor.kind.startswith("Q5"):
            high = int.from_bytes(block[-20:-16], "little")
            levels = [level | (high >> i & 1) << 4 for i, level in enumerate(levels)]
        zero = {"Q4_0": 8, "Q5_0": 16}.get(tensor.kind, 0)
        weights += [scale * (level - zero) + offset for level in levels]
        offsets += [offset] * 32
    return weights, offsets


class PackedTest(LogitsTest):
    def checkpoint(self, case: Case, changes: Config | None = None, tensors: Tensors | None = None) -> Path:
        """A tensor without a dtype is left out."""
        merged = {**packed.packed_tensors(case), **(tensors or {})}
        kept = {name: tensor for name, tensor in merged.items() if tensor.dtype}
        return packed.write(self.scratch / "in", case, kept, {**case.settings, **(changes or {})})

    def quantize(self, checkpoint: Path, kind: str, *flags: str, warning: str | None = None) -> Model:
        result = self.succeed("quantize", checkpoint, self.scratch / "out.gguf", kind, "-t", 2, *flags)
        warnings = [line for line in result.stderr.splitlines() if "GPTQ" in line or "already" in line]
        if warning:
            self.assertIn(warning, "\n".join(warnings))
        else:
            self.assertEqual(warnings, [])
        return load(self.scratch / "out.gguf")

    def twin(self, case: Case, kind: str = "F32") -> Model:
        return self.quantize(
            packed.write(self.scratch / "twin", case, packed.float_tensors(case), None), kind
        )

    def assert_same_tensors(self, found: Model, expected: Model) -> None:
        self.assertEqual(list(found.tensors), list(expected.tensors))
        self.assertEqual([name for name, t in found.tensors.items() if t != expected.tensors[name]], [])

    def packed_names(self, checkpoint: Path) -> list[str]:
        lines = self.succeed("quantize", checkpoint, "F32", "--dry-run").stdout.splitlines()
        return [line.split()[0] for line in lines if line.split("->")[0].split()[-1].startswith("Q")]

    def assert_keeps_codes(self, case: Case, kind: str, *flags: str) -> None:
        """Each weight is exact, but for the rounding of its block's offset to the nearest F16."""
        checkpoint, twin = self.checkpoint(case), self.twin(case)
        model, n_weights = self.quantize(checkpoint, kind, *flags), 0
        for name in self.packed_names(checkpoint):
            self.assertEqual(model.tensors[name].kind, kind, name)
            weights, offsets = decode(model.tensors[name])
            exact = array("f", twin.tensors[name].data)
            wanted = [offset + x - weight for x, weight, offset in zip(exact, weights, offsets)]
            if kind.endswith("_1"):
                self.assertTrue(
                    all(len(set(wanted[i : i + 32])) == 1 for i in range(0, len(wanted), 32)), name
                )
                wanted = list(struct.unpack(f"<{len(exact)}e", struct.pack(f"<{len(exact)}e", *wanted)))
            self.assertTrue(wanted == offsets, name)
            n_weights += len(weights)
        self.assertEqual(n_weights * 4, sum(len(t.data) for t in packed.float_tensors(case).values()))


class Weights(PackedTest):
    def test_the_checkpoints_are_those_of_the_formats_own_libraries(self) -> None:
        found = {
            name: {
                "packed": packed.digest(packed.packed_tensors(case)),
                "floats": packed.digest(packed.float_tensors(case)),
            }
            for name, case in CASES.items()
        }
        self.assertEqual(found, json.loads((ORACLE / "packed.json").read_text()))

    def test_floats_are_exact(self) -> None:
        for case in CASES.values():
            with self.subTest(case.name):
                self.assert_same_tensors(self.quantize(self.checkpoint(case), "F32"), self.twin(case))

    def test_the_matching_type_keeps_the_codes(self) -> None:
        for case in CASES.values():
            if case.kind:
                with self.subTest(case.name):
                    self.assert_keeps_codes(case, case.kind)

    def test_wider_types_keep_them_too(self) -> None:
        for name, kind in [("symmetric", "Q4_1"), ("fused", "Q5_0"), ("fused", "Q5_1"), ("experts", "Q8_0")]:
            with self.subTest(kind):
                self.assert_keeps_codes(CASES[name], kind)

    def test_other_types_round_again_and_say_so(self) -> None:
        for name, kind, warning in [
            ("fused", "Q4_0", "rounded again, though Q4_1 would keep their codes: 8"),
            ("awq", "Q4_K_M", "Q4_1 would keep"),
            ("8 bits", "Q4_0", "Q8_0 would keep"),
            ("8 bits with zero points", "Q8_0", "no type holds their codes"),
            ("act-order", "Q4_1", "act-order"),
            ("groups of 16", "Q4_1", "no type holds their codes"),
            ("some experts", "Q4_1", "no type holds their codes"),
        ]:
            with self.subTest(name):
                model = self.quantize(self.checkpoint(CASES[name]), kind, warning=warning)
                self.assert_same_tensors(model, self.twin(CASES[name], kind))

    def test_a_pattern_overrules_the_codes(self) -> None:
        case, name = CASES["symmetric"], "blk.0.ffn_up.weight"
        model = self.quantize(self.checkpoint(case), "Q4_0", "--tensor-type", "ffn_up=F16")
        self.assertEqual(model.tensors[name], self.twin(case, "F16").tensors[name])

    def test_the_model_runs_as_its_twin(self) -> None:
        case, logits = CASES["short last group"], []
        self.quantize(self.checkpoint(case), "Q4_0", "--token-embedding-type", "F32")
        logits.append(self.logits(self.scratch / "out.gguf", range(20), "--act", 16))
        self.twin(case)
        logits.append(self.logits(self.scratch / "out.gguf", range(20)))
        self.assertLess(mean_kl(*logits), MAX_MEAN_KL)

    def test_scales_that_f16_cannot_hold(self) -> None:
        case = CASES["symmetric"]
        for scale, warning in [(0.25, None), (0.1, "scales are rounded to F16: 1")]:
            checkpoint = self.checkpoint(case, tensors={f"{UP}.scales": packed.floats([[scale] * 96] * 2)})
            data = self.quantize(checkpoint, "Q4_0", warning=warning).tensors["blk.1.ffn_up.weight"].data
            self.assertEqual(
                {data[at : at + 2] for at in range(0, len(data), 18)}, {struct.pack("<e", scale)}
            )

    def test_zero_points_that_autogptq_may_have_damaged(self) -> None:
        self.quantize(self.checkpoint(CASES["fused"], {"meta": None}), "F16", warning="zero points of 0")


class Folders(PackedTest):
    def test_settings_in_a_file_of_their_own(self) -> None:
        for name, file, settings in [
            ("symmetric", "quantize_config.json", {"bits": 4, "group_size": 32}),
            ("fused", "quantize_config.json", CASES["fused"].settings),
            ("experts", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ]:
            with self.subTest(name):
                case = CASES[name]
                checkpoint = packed.write(self.scratch / name, case, packed.packed_tensors(case), None)
                self.assert_error(run("quantize", checkpoint, "F32", "--dry-run"), "nothing says how")
                write_json(checkpoint / file, settings)
                (checkpoint / "model.safetensors").rename(checkpoint / "gptq_model-4bit-32g.safetensors")
                self.assert_same_tensors(self.quantize(checkpoint, "F32"), self.twin(case))

    def test_settings_in_both_places(self) -> None:
        case = CASES["whole rows"]
        checkpoint = self.checkpoint(case, {"checkpoint_format": None})
        write_json(checkpoint / "quantize_config.json", case.settings)
        self.assert_same_tensors(self.quantize(checkpoint, "F32"), self.twin(case))
        self.checkpoint(case, {"checkpoint_format": "gptq"})
        self.assert_error(run("quantize", checkpoint, "F32", "--dry-run"), "checkpoint_format is given twice")

    def test_matrices_with_settings_of_their_own(self) -> None:
        case = CASES["8 bits"]
        changes = {"bits": 4, "group_size": 128, "dynamic": {".*": {"bits": 8, "group_size": 32}}}
        self.assert_same_tensors(self.quantize(self.checkpoint(case, changes), "F32"), self.twin(case))

    def test_groups_need_no_index(self) -> None:
        case = CASES["symmetric"]
        checkpoint = self.checkpoint(case, tensors={f"{UP}.g_idx": ABSENT})
        self.assert_same_tensors(self.quantize(checkpoint, "F32"), self.twin(case))

    def test_only_a_bias_of_zeros_is_dropped(self) -> None:
        case = CASES["symmetric"]
        checkpoint = self.checkpoint(case, tensors={f"{UP}.bias": Stored("F16", [96], bytes(192))})
        self.assert_same_tensors(self.quantize(checkpoint, "F32"), self.twin(case))
        self.checkpoint(case, tensors={f"{UP}.bias": Stored("F16", [96], bytes(191) + b"\1")})
        self.assert_error(run("quantize", checkpoint, "F32", "--dry-run"), f"{UP}.bias", "no such tensor")


ABSENT = Stored("", [], b"")

BAD_SETTINGS: list[tuple[str, Config, str]] = [
    ("symmetric", {"quant_method": "compressed-tensors"}, "already quantized with compressed-tensors"),
    ("symmetric", {"quant_method": None}, "already quantized with an unnamed method"),
    ("symmetric", {"bits": 3}, "bits is 3"),
    ("symmetric", {"bits": "4"}, "bits must be a whole number"),
    ("symmetric", {"bits": 8}, "qweight: expected [16, 64]"),
    ("symmetric", {"group_size": 0}, "group_size must be"),
    ("symmetric", {"group_size": 64}, "qzeros: expected [1, 8]"),
    ("symmetric", {"checkpoint_format": "marlin"}, "packing 'marlin' is not read"),
    ("symmetric", {"is_marlin_format": True}, "packing 'marlin' is not read"),
    ("symmetric", {"rotation": "hadamard"}, "rotation"),
    ("symmetric", {"checkpoint_format": "gptq_v2"}, "zero point 7, but sym is true"),
    ("symmetric v2", {"checkpoint_format": "gptq"}, "zero point 9, but sym is true"),
    ("symmetric", {"quant_method": "awq"}, "qweight: expected [64, 8]"),
    ("experts", {"version": "gemv"}, "packing 'gemv' is not read"),
    ("experts", {"backend": "llm-awq"}, "packing 'llm-awq' is not read"),
    ("experts", {"bits": 8}, "bits is 8"),
]

BAD_TENSORS: list[tuple[str, Stored, str]] = [
    ("qzeros", ABSENT, "this tensor is missing"),
    ("scales", ABSENT, "this tensor is missing"),
    ("g_idx", ABSENT, "this tensor is missing"),
    ("qweight", Stored("I32", [8, 96], bytes(3068)), "3068 bytes"),
    ("qzeros", Stored("I32", [2, 12], bytes(95)), "95 bytes"),
    ("g_idx", Stored("I32", [64], bytes(4)), "4 bytes"),
    ("scales", Stored("F16", [2, 96], bytes(100)), "100 bytes"),
    ("qweight", Stored("I16", [16, 96], bytes(3072)), "dtype I16"),
    ("scales", Stored("I16", [2, 96], bytes(384)), "dtype I16"),
    ("qweight", Stored("I32", [96, 8], bytes(3072)), "expected [8, 96]"),
    ("scales", Stored("F16", [96, 2], bytes(384)), "expected [2, 96]"),
    ("g_idx", Stored("I32", [32], bytes(128)), "expected [64]"),
    ("g_idx", Stored("I32", [64], bytes(252) + struct.pack("<i", 2)), "column 63 in group 2"),
    ("g_idx", Stored("I32", [64], struct.pack("<i", -1) * 64), "in group -1"),
    ("scales", packed.floats([[1.0] * 96, [1.0] * 95 + [float("nan")]], "F16"), "nan for row 95"),
    ("scales", packed.floats([[5000.0] * 96] * 2, "F16"), "the scale 5000"),
]


class Refusals(PackedTest):
    def assert_refused(self, checkpoint: Path, *parts: str) -> None:
        self.assert_error(run("quantize", checkpoint, self.scratch / "out.gguf", "Q4_1"), *parts)
        self.assertFalse((self.scratch / "out.gguf").exists())

    def test_settings(self) -> None:
        for name, changes, message in BAD_SETTINGS:
            with self.subTest(changes):
                self.assert_refused(self.checkpoint(CASES[name], changes), message)

    def test_tensors(self) -> None:
        for part, tensor, message in BAD_TENSORS:
            with self.subTest(part=part, message=message):
                checkpoint = self.checkpoint(CASES["act-order"], tensors={f"{UP}.{part}": tensor})
                self.assert_refused(checkpoint, f"{UP}.{part}", message)

    def test_a_cut_file(self) -> None:
        weights = self.checkpoint(CASES["experts"]) / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-1])
        self.assert_refused(weights.parent, "cut short")


if __name__ == "__main__":
    unittest.main()
