"""The column maps that `quantize` writes for rotated types, and what it does with those of its input."""

from __future__ import annotations

import math
import unittest
from pathlib import Path

import tiny

from support.programs import Argument, ProgramTest, run

WIDTH, N_ROWS, N_EXPERTS = 256, 100, 3
EXPERTS, QUERIES = "blk.0.ffn_up_exps.weight", "blk.0.attn_q.weight"
LOUD = range(5, WIDTH, 16)


def map_of(matrix: str) -> str:
    return matrix.replace(".weight", ".column_map")


def maps_in(model: tiny.Model) -> set[str]:
    return {name for name in model.tensors if name.endswith(".column_map")}


class ColumnMapTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.model = tiny.decoder(n_experts=N_EXPERTS)
        self.model.tensors[EXPERTS] = tiny.Tensor((WIDTH, N_ROWS, N_EXPERTS))
        self.source = self.model.randomize().save(self.scratch / "in.gguf")
        self.imatrix = tiny.Imatrix.uniform(self.model)
        for experts in self.imatrix.entries.values():
            experts[:] = [[256.0 if i in LOUD else 1.0 for i in range(WIDTH)] for _ in experts]

    def importance(self) -> list[Argument]:
        return ["--imatrix", self.imatrix.as_gguf().save(self.scratch / "imatrix.gguf")]

    def quantize(self, source: Path, name: str, *arguments: Argument) -> Path:
        self.succeed("quantize", source, self.scratch / name, *arguments)
        return self.scratch / name

    def mapped(self, kind: str = "W4A4") -> Path:
        return self.quantize(self.source, "mapped.gguf", kind, *self.importance())

    def errors(self, file: Path) -> tuple[float, float]:
        """The experts' mean squared errors, over their mean square: in the loud columns, and in all."""
        found = tiny.floats(tiny.load(self.quantize(file, "back.gguf", "F32")).tensors[EXPERTS])
        weights = tiny.floats(self.model.tensors[EXPERTS])
        size = sum(w * w for w in weights)
        squares = [(a - b) ** 2 / size for a, b in zip(found, weights)]
        return 16 * sum(squares[LOUD.start :: LOUD.step]), sum(squares)


class Writing(ColumnMapTest):
    def test_loud_columns_come_first_and_are_damped(self) -> None:
        self.imatrix.entries[EXPERTS][1] = [0] * WIDTH  # it never fired
        self.imatrix.entries["token_embd.weight"] = self.imatrix.entries[QUERIES]
        written = tiny.load(self.mapped())
        matrices = [name for name, tensor in written.tensors.items() if tensor.kind == "W4A4"]
        self.assertEqual(len(matrices), 6)
        self.assertEqual(maps_in(written), set(map(map_of, matrices)))
        sources = [*LOUD, *(i for i in range(WIDTH) if i not in LOUD)]
        factors = [0.25] * len(LOUD) + [1.0] * (WIDTH - len(LOUD))
        for name in maps_in(written):
            self.assertEqual(written.tensors[name].shape, (WIDTH, 2))
            self.assertEqual(list(tiny.floats(written.tensors[name])), sources + factors)

    def test_loud_columns_are_rounded_more_finely(self) -> None:
        for kind in ("W4A4", "W4A8"):
            plain, _ = self.errors(self.quantize(self.source, "plain.gguf", kind))
            loud, whole = self.errors(self.mapped(kind))
            self.assertLess(loud, plain / 3, kind)  # in theory, 23/128 of it
            self.assertLess(whole, 3 * plain, kind)

    def test_threads_do_not_change_the_file(self) -> None:
        files = [self.quantize(self.source, f"{n}.gguf", "W4A4", *self.importance(), "-t", n) for n in (1, 3)]
        self.assertTrue(files[0].read_bytes() == files[1].read_bytes())

    def test_w4a4_warns_of_matrices_without_a_map(self) -> None:
        out = self.scratch / "out.gguf"
        self.assertNotIn("outliers", run("quantize", self.source, out, "W4A4", *self.importance()).stderr)
        del self.imatrix.entries[QUERIES]
        self.assertIn("they lose: 1;", run("quantize", self.source, out, "W4A4", *self.importance()).stderr)
        self.assertNotIn(map_of(QUERIES), maps_in(tiny.load(out)))
        self.assertIn("they lose: 6;", run("quantize", self.source, out, "W4A4").stderr)
        self.assertEqual(maps_in(tiny.load(out)), set())


class Reading(ColumnMapTest):
    def with_map(self, sources: list[float], factors: list[float]) -> Path:
        self.model.tensors[map_of(EXPERTS)] = tiny.Tensor((WIDTH, 2), data=tiny.pack_floats(sources, factors))
        return self.model.save(self.scratch / "made.gguf")

    def test_a_map_is_undone_even_if_the_type_stays(self) -> None:
        factors = [(-2.0) ** (c % 3) for c in range(WIDTH)]
        source = self.with_map([(c + 1) % WIDTH for c in range(WIDTH)], factors)
        written = tiny.load(self.quantize(source, "out.gguf", "F32"))
        self.assertEqual(maps_in(written), set())
        stored, found = tiny.floats(self.model.tensors[EXPERTS]), tiny.floats(written.tensors[EXPERTS])
        for start in range(0, len(stored), WIDTH):
            row = [weight * factor for weight, factor in zip(stored[start : start + WIDTH], factors)]
            self.assertEqual(list(found[start : start + WIDTH]), row[-1:] + row[:-1])

    def test_another_type_is_made_from_the_true_weights(self) -> None:
        mapped = self.mapped()
        decoded = self.quantize(mapped, "decoded.gguf", "F32")
        for flags in (["Q4_K_M"], ["Q4_0", *self.importance()], ["NF4"], ["W4A8", *self.importance()]):
            flags += ["--token-embedding-type", "F32", "--output-tensor-type", "F32"]
            found, expected = (
                tiny.load(self.quantize(file, "out.gguf", *flags)) for file in (mapped, decoded)
            )
            self.assertTrue(found.tensors == expected.tensors, flags)
            self.assertEqual(bool(maps_in(found)), flags[0] == "W4A8")

    def test_a_matrix_that_keeps_its_type_keeps_its_bytes_and_its_map(self) -> None:
        for source in (self.quantize(self.source, "plain.gguf", "W4A4"), self.mapped()):
            self.imatrix.entries[QUERIES][0][0] += 1000
            for flags in ([], self.importance()):
                again = self.quantize(source, "again.gguf", "W4A4", *flags)
                self.assertTrue(tiny.load(again).tensors == tiny.load(source).tensors)

    def test_a_bad_map_is_refused(self) -> None:
        out = self.scratch / "out.gguf"
        for last_source, last_factor, message in [
            (WIDTH, 1, "the source of column 255"),
            (0, 1, "two columns have the source 0"),
            (WIDTH - 1, math.nan, "the factor of column 255"),
        ]:
            source = self.with_map([*range(WIDTH - 1), last_source], [1] * (WIDTH - 1) + [last_factor])
            result = run("quantize", source, out, "Q8_0")
            self.assertEqual(result.status, 1)
            self.assertIn(f"made.gguf: {map_of(EXPERTS)}: {message}", result.stderr)
            self.assertFalse(out.exists())


if __name__ == "__main__":
    unittest.main()
