"""`quantize --imatrix`, with files from llama-imatrix and with ones made to order."""

from __future__ import annotations

import json
import math
import struct
import unittest
from pathlib import Path

import tiny
from models.checkpoints import write_checkpoint
from models.variants import BY_NAME

from support.programs import Argument, ProgramTest, Result, run

RECORDED = Path(__file__).with_name("imatrices")
EXPERTS, QUERIES = "blk.0.ffn_up_exps.weight", "blk.0.attn_q.weight"
WIDTH, N_ROWS, N_EXPERTS = 256, 100, 3  # the first run of rows ends inside the last expert


class ImatrixTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.model = tiny.decoder(n_experts=N_EXPERTS)
        self.model.tensors[EXPERTS] = tiny.Tensor((WIDTH, N_ROWS, N_EXPERTS))
        self.source = self.model.randomize().save(self.scratch / "in.gguf")
        self.out = self.scratch / "out.gguf"
        self.imatrix = tiny.Imatrix.uniform(self.model)

    def save(self, form: str = "gguf") -> Path:
        """Under a name that does not tell the format."""
        if form == "dat":
            return self.write("importance", self.imatrix.as_dat())
        return self.imatrix.as_gguf().save(self.scratch / "importance")

    def attempt(self, file: Path) -> Result:
        return run("quantize", self.source, self.out, "Q4_0", "--imatrix", file)

    def quantize(self, *arguments: Argument) -> tiny.Model:
        self.succeed("quantize", self.source, self.out, *arguments)
        return tiny.load(self.out)

    def decoded(self, *arguments: Argument) -> dict[str, tuple[float, ...]]:
        self.quantize(*arguments)
        back = self.scratch / "back.gguf"
        self.succeed("quantize", self.out, back, "F32")
        return {name: tiny.floats(tensor) for name, tensor in tiny.load(back).tensors.items()}

    def expert_errors(self, *arguments: Argument) -> list[list[float]]:
        """[expert][k]: the squared error in columns k, k + 16 and so on."""
        pairs = zip(self.decoded(*arguments)[EXPERTS], tiny.floats(self.model.tensors[EXPERTS]))
        squares = [(a - b) ** 2 for a, b in pairs]
        size = WIDTH * N_ROWS
        return [
            [sum(squares[e * size + k : (e + 1) * size : 16]) for k in range(16)] for e in range(N_EXPERTS)
        ]

    def favour_a_column_per_expert(self, scale: float = 1) -> None:
        self.imatrix.entries[EXPERTS] = [
            [scale * (128 if i % 16 == expert else 1) for i in range(WIDTH)] for expert in range(N_EXPERTS)
        ]


class Weighting(ImatrixTest):
    def test_each_expert_gets_its_own_importance(self) -> None:
        self.favour_a_column_per_expert()
        for kind in ("Q4_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_NL", "IQ4_XS"):
            for expert, errors in enumerate(self.expert_errors(kind, "--imatrix", self.save())):
                favoured = errors.pop(expert)
                self.assertLess(favoured, 0.75 * min(errors), (kind, expert))

    def test_format_scale_and_threads_do_not_change_the_weights(self) -> None:
        self.favour_a_column_per_expert()
        expected = self.quantize("Q3_K_M", "--imatrix", self.save(), "-t", 1).tensors
        for form, scale, n_threads in [
            ("gguf", 1, 3),
            ("dat", 1, 2),
            ("gguf", 2.0**120, 1),
            ("dat", 2.0**-140, 1),
        ]:
            self.favour_a_column_per_expert(scale)
            found = self.quantize("Q3_K_M", "--imatrix", self.save(form), "-t", n_threads).tensors
            self.assertTrue(found == expected, (form, scale, n_threads))

    def test_the_statistics_that_newer_files_have_are_ignored(self) -> None:
        self.favour_a_column_per_expert()
        expected = self.quantize("Q4_0", "--imatrix", self.save()).tensors
        file = self.imatrix.as_gguf()
        file.tensors[f"{EXPERTS}.in_sum"] = tiny.Tensor(
            (WIDTH, N_EXPERTS), data=tiny.pack_floats([-1.0] * WIDTH * N_EXPERTS)
        )
        file.tensors[f"{EXPERTS}.stats"] = tiny.Tensor((12,), data=tiny.pack_floats([-1.0] * 12))
        self.assertNotIn("warning", self.attempt(file.save(self.scratch / "newer")).stderr)
        self.assertTrue(tiny.load(self.out).tensors == expected)

    def test_experts_that_never_fired_count_all_columns_alike(self) -> None:
        expected = self.quantize("Q4_K_S", "--imatrix", self.save()).tensors
        self.imatrix.entries[EXPERTS][1] = [0] * WIDTH
        for form in ("gguf", "dat"):
            self.assertTrue(self.quantize("Q4_K_S", "--imatrix", self.save(form)).tensors == expected, form)

    def test_columns_of_no_importance_stay_near_their_weights(self) -> None:
        self.imatrix.entries[EXPERTS] = [[float(i == 5) for i in range(WIDTH)]] * N_EXPERTS
        for kind in ("Q4_0", "Q4_1", "Q2_K", "Q4_K", "IQ4_XS"):
            plain, weighted = self.expert_errors(kind), self.expert_errors(kind, "--imatrix", self.save())
            self.assertLess(sum(map(sum, weighted)), 2 * sum(map(sum, plain)), kind)

    def test_a_matrix_without_an_entry_is_quantized_as_usual(self) -> None:
        self.favour_a_column_per_expert()
        self.assertNotIn("warning", self.attempt(self.save()).stderr)
        self.imatrix.entries["blk.9.attn_q.weight"] = self.imatrix.entries.pop(QUERIES)
        self.imatrix.entries["token_embd.weight"] = [[1, 2, 3]]
        stderr = self.attempt(self.save()).stderr
        self.assertIn(f"lacks, such as {QUERIES}: 1", stderr)
        self.assertIn("fit no tensor of this model: 2", stderr)
        weighted, plain = tiny.load(self.out).tensors, self.quantize("Q4_0").tensors
        for name in (QUERIES, "token_embd.weight", "output.weight"):
            self.assertEqual(weighted[name], plain[name])

    def test_keys_of_an_earlier_imatrix_are_dropped(self) -> None:
        self.quantize("F16", "--imatrix", self.save())
        self.out.replace(self.source)
        oldest = self.write("old.dat", self.imatrix.as_dat(has_trailer=False))
        self.assertEqual(
            tiny.imatrix_keys(self.quantize("Q8_0", "--imatrix", oldest)),
            {"quantize.imatrix.file": "old.dat", "quantize.imatrix.entries_count": len(self.imatrix.entries)},
        )


class FilesOfLlamaImatrix(ImatrixTest):
    def setUp(self) -> None:
        super().setUp()
        self.source = write_checkpoint(self.scratch / "checkpoint", BY_NAME["mixtral"])

    def test_keys_are_llama_quantizes(self) -> None:
        for name, keys in json.loads((RECORDED / "keys.json").read_text()).items():
            self.assertNotIn("warning", self.attempt(RECORDED / name).stderr)
            self.assertEqual(tiny.imatrix_keys(tiny.load(self.out)), keys)

    def test_both_formats_lower_the_weighted_error(self) -> None:
        sums = tiny.load(RECORDED / "mixtral.gguf").tensors
        exact = self.decoded("F32")

        def weighted_error(*flags: Argument) -> float:
            total = 0.0
            for name, found in self.decoded("Q4_0", *flags).items():
                if tensor := sums.get(f"{name}.in_sum2"):
                    importance, n_cols = tiny.floats(tensor), tensor.shape[0]
                    size = len(found) * n_cols // len(importance)  # of one expert
                    for i, (a, b) in enumerate(zip(found, exact[name])):
                        total += importance[i // size * n_cols + i % n_cols] * (a - b) ** 2
            return total

        plain = weighted_error()
        for name in ("mixtral.gguf", "mixtral.dat"):
            self.assertLess(weighted_error("--imatrix", RECORDED / name), plain, name)

    def test_a_checkpoint_gives_what_its_gguf_gives(self) -> None:
        flags: list[Argument] = ["IQ4_NL", "--imatrix", RECORDED / "mixtral.gguf"]
        direct = self.quantize(*flags)
        self.quantize("F32")
        self.source = self.out.replace(self.scratch / "in.gguf")
        self.assertTrue(self.quantize(*flags) == direct)


class BadFiles(ImatrixTest):
    def assert_refused(self, file: Path, *parts: str) -> None:
        self.assert_error(self.attempt(file), str(file), "importance matrix", *parts)
        self.assertEqual(list(self.scratch.glob("out*")), [])

    def test_impossible_numbers(self) -> None:
        for value, part in [(math.nan, "a NaN"), (math.inf, "an infinity"), (-1e-9, "a negative number")]:
            self.imatrix.entries[EXPERTS][1][4] = value
            for form in ("gguf", "dat"):
                self.assert_refused(self.save(form), f"{EXPERTS} has {part} as value 260")

    def test_files_for_other_models(self) -> None:
        for name, sums, part in [
            (QUERIES, [[1.0] * 128], f"128 x 1 values for {QUERIES}, which needs 256 x 1"),
            (EXPERTS, [[1.0] * WIDTH], "which needs 256 x 3"),
            ("encoder.weight", [[1.0]], "none of its entries, such as encoder.weight"),
        ]:
            self.imatrix.entries = {name: sums}
            for form in ("gguf", "dat"):
                self.assert_refused(self.save(form), "another model", part)
        self.imatrix.entries = {EXPERTS: [[1.0] * 128] * 6}
        self.assert_refused(self.save(), "128 x 6 values")

    def test_damaged_gguf(self) -> None:
        for suffix, tensor, part in [
            ("counts", None, "counts is missing"),
            ("in_sum2", None, "in_sum2 is missing"),
            ("in_sum2", tiny.Tensor((WIDTH, 1), "F16"), "is F16, not F32"),
            ("counts", tiny.Tensor((1, 1), data=struct.pack("<f", -1)), "a negative number as count 0"),
        ]:
            file = self.imatrix.as_gguf()
            del file.tensors[f"{QUERIES}.{suffix}"]
            file.tensors |= {f"{QUERIES}.{suffix}": tensor} if tensor else {}
            self.assert_refused(file.save(self.scratch / "damaged"), QUERIES, part)
        self.assert_refused(self.write("damaged", self.save().read_bytes()[:-100]), "cut short")

    def test_damaged_dat(self) -> None:
        whole = self.imatrix.as_dat()
        for n_bytes in (4, 6, 12, 40, 100, len(whole) // 2, len(whole) - 1):
            self.assert_refused(self.write("damaged", whole[:n_bytes]), "cut short")
        self.assert_refused(self.write("damaged", whole + b"more"), "4 bytes follow")
        self.assert_refused(self.write("damaged", struct.pack("<ii", 1, -5)), "a count of -5")
        self.assert_refused(self.write("damaged", struct.pack("<i", 2**16) + whole[4:]), "damaged: ")
        self.assert_refused(self.write("damaged", struct.pack("<i", 2**16 + 1) + whole[4:]), "65536 entries")

    def test_other_kinds_of_file(self) -> None:
        self.assert_refused(self.source, "is not an importance matrix")
        self.assert_refused(self.scratch / "typo", "No such file")
        for text, part in [
            ("", "empty"),
            ("version https://git-lfs", "Git LFS"),
            ("Some text", "not a GGUF"),
            ("PK\3\4\x14\0\0\0" + "." * 100, "zip"),  # which starts like a count and a short name
        ]:
            self.assert_refused(self.write("other", text), part)

    def test_output_is_the_imatrix(self) -> None:
        self.out = self.save()
        before = self.out.read_bytes()
        self.assert_error(self.attempt(self.out), "same file")
        self.assertEqual(self.out.read_bytes(), before)


if __name__ == "__main__":
    unittest.main()
