"""`quantize --prune`, read back by the decoder in tiny.py."""

from __future__ import annotations

import math
import random
import re
import unittest
from collections.abc import Callable, Sequence
from pathlib import Path

import tiny
from models.logits import LogitsTest
from running import CHUNK, TextTest, digits

from support.programs import Argument, Result, run

UP, DOWN, QUERY = (f"blk.0.{name}.weight" for name in ("ffn_up", "ffn_down", "attn_q"))


def zeros_of(row: Sequence[float]) -> set[int]:
    return {col for col, value in enumerate(row) if value == 0}


def least(scores: Sequence[float], count: int) -> set[int]:
    return set(sorted(range(len(scores)), key=scores.__getitem__)[:count])


class PruneTest(TextTest, LogitsTest):
    def quantize(self, *arguments: Argument) -> Result:
        return self.succeed("quantize", self.source, self.out, "-t", 1, *arguments)

    def result(self, *arguments: Argument) -> dict[str, tiny.Tensor]:
        self.quantize(*arguments)
        return tiny.load(self.out).tensors

    def use_matrices(
        self, n_experts: int = 0, keep: Callable[[int, int], bool] = lambda *_: True
    ) -> tiny.Model:
        """Not a model that runs, but matrices of 32 rows whose weights every float type holds."""
        model, source = (
            tiny.decoder(width=128, ffn_width=320, n_rows=32, n_experts=n_experts),
            random.Random(1),
        )
        for tensor in model.tensors.values():
            places = (divmod(i, tensor.shape[0]) for i in range(math.prod(tensor.shape)))
            values = [
                source.choice((-1, 1)) * source.randint(20, 255) / 1024 * keep(*place) for place in places
            ]
            tensor.data = tiny.pack_floats(values)
        self.source = model.save(self.scratch / "matrices.gguf")
        return model


class ByWeight(PruneTest):
    def test_a_bitmask_loses_the_least_weights_of_each_row(self) -> None:
        model = self.use_matrices()
        for kind, share, n_lost, capacity in (
            ("F16", 0.5, 64, 16),
            ("BF16", "30%", 38, 23),
            ("Q8_0", 0.9, 115, 4),
        ):
            tensors = self.result(kind, "--prune", share)
            self.assertEqual(tensors[QUERY].kind, f"{kind}_MASK{capacity}")
            self.assertEqual({tensors[f"{name}.weight"].kind for name in ("token_embd", "output")}, {kind})
            for row, found in zip(tiny.rows(model.tensors[QUERY]), tiny.rows(tensors[QUERY])):
                self.assertEqual(zeros_of(found), least([abs(value) for value in row], n_lost))
                errors = [abs(a - b) for a, b in zip(row, found) if b]
                self.assertLessEqual(max(errors), 0.25 / 127 if kind == "Q8_0" else 0)

    def test_two_of_each_four_go(self) -> None:
        before = tiny.floats(self.use_matrices().tensors[DOWN])
        tensor = self.result("F16", "--prune", "2:4")[DOWN]
        self.assertEqual(tensor.kind, "F16_MASK16")
        after = tiny.floats(tensor)
        for i in range(0, len(before), 4):
            self.assertEqual(
                zeros_of(after[i : i + 4]), least([abs(value) for value in before[i : i + 4]], 2)
            )

    def test_each_experts_tiles_go_by_their_weights_and_importance(self) -> None:
        model, source = self.use_matrices(n_experts=2), random.Random(2)
        name, imatrix = "blk.0.ffn_down_exps.weight", tiny.Imatrix.uniform(model)
        imatrix.entries[name] = [[source.expovariate(1) for _ in range(320)] for _ in range(2)]
        path = imatrix.as_gguf().save(self.scratch / "imatrix.gguf")
        for kind, flags in (("Q4_0", []), ("Q8_0", ["--prune-format", "blocks"])):
            tensors = self.result(kind, "--prune", 0.7, "--imatrix", path, *flags)
            self.assertEqual((tensors[name].kind, tensors[QUERY].kind), (f"{kind}_BLOCKS7", kind))
            before, after = tiny.rows(model.tensors[name]), tiny.rows(tensors[name])
            for first in range(0, 64, 16):
                importance, tile = imatrix.entries[name][first // 32], range(first, first + 16)
                blocks = [[(row, col) for row in tile for col in range(b, b + 32)] for b in range(0, 320, 32)]
                scores = [
                    sum(before[row][col] ** 2 * importance[col] for row, col in block) for block in blocks
                ]
                held = [sum(abs(after[row][col]) for row, col in block) for block in blocks]
                self.assertEqual(zeros_of(held), least(scores, 7))

    def test_the_ends_of_the_range_and_pinned_matrices(self) -> None:
        self.use_matrices()
        self.assertEqual(self.result("Q4_K_M", "--prune", 0), self.result("Q4_K_M"))
        self.assertEqual(self.result("Q4_0", "--prune", 0.01), self.result("Q4_0"))
        self.assertIn("lose all their weights", self.quantize("Q4_0", "--prune", 0.9).stderr)
        self.assertFalse(any(tiny.floats(self.result("Q8_0", "--prune", 1)[UP])))
        self.assertIn("larger than dense", self.quantize("Q8_0", "--prune", 0.05).stderr)
        tensors = self.result("Q4_0", "--prune", 0.5, "--tensor-type", "ffn_up=Q4_0")
        self.assertEqual((tensors[UP].kind, tensors[DOWN].kind), ("Q4_0", "Q4_0_BLOCKS13"))
        self.assertIn(
            "no matrix is pruned", self.quantize("Q4_0", "--prune", 0.5, "--tensor-type", "ffn=Q4_0").stderr
        )

    def test_wrong_requests_are_refused(self) -> None:
        for share in ("1.5", "-0.1", "nan", "101%", "half", "", "1:4", "0.5x"):
            self.assert_error(self.attempt("--prune", share), "from 0 to 1", status=2)
        self.assert_error(self.attempt("--prune-format", "blocks"), "needs --prune", status=2)
        for flags in [
            "Q4_K_M --prune 0.5",
            "F32 --prune keep",
            "Q4_0 --prune 2:4",
            "Q4_0 --prune 0.5 --prune-format bitmask",
            "F16 --prune 0.5 --prune-format blocks",
            "auto --bpw 4 --prune 0.5",
        ]:
            self.assert_error(
                run("quantize", self.source, self.out, *flags.split()), "cannot be pruned", status=2
            )


class AlreadyPruned(PruneTest):
    def test_the_values_are_those_of_the_dense_twin_in_the_least_room(self) -> None:
        patterns: dict[str, Callable[[int, int], bool]] = {
            "MASK16": lambda row, col: (row + col) % 4 < 2,
            "MASK11": lambda row, col: col % 32 < 8 or (row == 31 and col < 17),
            "BLOCKS17": lambda row, col: col // 32 in ((1,), (0, 2, 3))[row // 16],
            "BLOCKS1": lambda row, col: col // 32 == row // 16,
        }
        for kind, form in [
            ("F16", "MASK16"),
            ("BF16", "MASK11"),
            ("Q8_0", "MASK16"),
            ("Q8_0", "BLOCKS1"),
            ("Q4_0", "BLOCKS1"),
            ("Q4_0", "BLOCKS17"),
        ]:
            with self.subTest(kind=kind, form=form):
                model = self.use_matrices(keep=patterns[form])
                self.assertIn("--prune keep", self.quantize(kind).stderr)
                dense, sparse = tiny.load(self.out).tensors, self.result(kind, "--prune", "keep")
                self.assertEqual(sparse[UP].kind, f"{kind}_{form}")
                for name, tensor in sparse.items():
                    if tensor.kind in tiny.SPARSE_TYPES:
                        self.assertEqual(tiny.floats(tensor), tiny.floats(dense[name]))
                if "F16" in kind:
                    self.assertEqual(tiny.floats(sparse[UP]), tiny.floats(model.tensors[UP]))

                self.source = self.out.rename(self.scratch / "sparse.gguf")
                self.assertEqual(self.result(kind, "--prune", "keep")[UP], sparse[UP])
                self.assertEqual(self.result(kind)[UP], tiny.spread(sparse[UP]))

    def test_a_gate_and_its_up_get_one_type(self) -> None:
        gate = UP.replace("up", "gate")
        fuller = self.use_matrices(keep=lambda _, col: col % 2 == 0).tensors[UP]
        model = self.use_matrices(keep=lambda _, col: col % 4 == 0)
        model.tensors[gate] = fuller
        model.save(self.source)
        self.quantize("F16", "--prune", "keep")
        self.assertEqual(
            [self.kinds()[name] for name in (gate, UP, DOWN)], ["F16_MASK16", "F16_MASK16", "F16_MASK8"]
        )

        self.source = self.out.rename(self.scratch / "sparse.gguf")
        lines = self.quantize("Q8_0", "--dry-run").stdout.splitlines()
        self.assertEqual(len({line.index("->") for line in lines}), 1)

    def test_too_few_zeros_stay_dense(self) -> None:
        self.use_matrices(keep=lambda row, col: row == 20 or col % 2 == 0)
        self.assertIn("all stay dense", self.quantize("F16", "--prune", "keep").stderr)
        self.assertEqual(self.kinds()[UP], "F16")
        self.use_matrices()
        self.assertNotIn("prune", self.quantize("F16").stderr.replace(str(self.out), ""))

    def test_an_undeclared_sparse_tensor_is_copied(self) -> None:
        model, odd = self.use_matrices(), tiny.Tensor((64, 3), "Q4_0_BLOCKS32")
        odd.data = b"\x03" * odd.n_bytes
        model.tensors["blk.0.odd.weight"] = odd
        model.save(self.source)
        self.assertEqual(self.result("Q4_0", "--prune", 0.5)["blk.0.odd.weight"], odd)

    def test_calibration_leaves_the_zeros_where_they_are(self) -> None:
        self.quantize("F16", "--prune", "2:4")
        self.source = self.out.rename(self.scratch / "pruned.gguf")
        plain = self.result("Q8_0", "--prune", "keep")[DOWN]
        self.assertLess(self.divergence("Q8_0", "--prune", "keep", "--calib", self.text), 0.01)
        before, after = (tiny.load(path).tensors[DOWN] for path in (self.source, self.out))
        self.assertEqual(after.kind, "Q8_0_MASK16")
        self.assertNotEqual(after, plain)
        self.assertLessEqual(zeros_of(tiny.floats(before)), zeros_of(tiny.floats(after)))


class WholeModels(PruneTest):
    def dense_twin(self) -> Path:
        model = tiny.load(self.out)
        sparse = {name: tensor for name, tensor in model.tensors.items() if tensor.kind in tiny.SPARSE_TYPES}
        self.assertTrue(sparse)
        model.tensors |= {name: tiny.spread(tensor) for name, tensor in sparse.items()}
        return model.save(self.scratch / "twin.gguf")

    def test_fused_matrices_and_experts_run_as_their_twins(self) -> None:
        for name in ("phi3", "mixtral", "qwen35", "gpt2"):
            self.source = self.checkpoint(name)
            for kind in ("Q8_0", "Q4_0"):
                with self.subTest(name=name, kind=kind):
                    self.quantize(kind, "--prune", 0.5, "--calib", self.text, "--eval-tokens", 0)
                    logits = [
                        self.logits(path, range(20), "-t", 1, "--act", 16)
                        for path in (self.out, self.dense_twin())
                    ]
                    self.assertEqual(*logits)

    def test_no_way_of_loading_changes_a_bit(self) -> None:
        self.source = self.checkpoint("phi3")
        for kind, share in (("Q8_0", "2:4"), ("BF16", 0.5), ("Q4_0", 0.5)):
            self.quantize(kind, "--prune", share)
            wanted = self.logits(self.dense_twin(), range(20), "-t", 1)
            for flags in ([], ["--no-mmap"], ["--no-repack"]):
                with self.subTest(kind=kind, flags=flags):
                    self.assertEqual(self.logits(self.out, range(20), "-t", 2, *flags), wanted)

    def test_a_tile_whose_rows_disagree_is_refused(self) -> None:
        self.source = self.checkpoint("phi3")
        self.quantize("Q4_0", "--prune", 0.5)
        model = tiny.load(self.out)
        data = model.tensors[DOWN].data
        model.tensors[DOWN].data = bytes([data[0] ^ 1]) + data[1:]
        damaged = model.save(self.scratch / "damaged.gguf")
        for flags in ([], ["--no-repack"]):
            result = run(
                "infer", "logits", "-m", damaged, "--ids", "1", "-o", self.scratch / "logits", *flags
            )
            self.assert_error(result, DOWN, "rows 0 and 1", "keep different blocks")

    def test_calibration_beats_an_imatrix_of_the_same_tokens(self) -> None:
        self.source, imatrix = self.checkpoint("llama"), self.scratch / "imatrix.gguf"
        self.text = self.write("text.txt", digits(16, seed=1))
        for kind, share in (("Q8_0", "0.5"), ("Q4_0", "0.25"), ("BF16", "2:4")):
            with self.subTest(kind):
                calibrated = self.divergence(
                    kind, "--prune", share, "--calib", self.text, "--save-imatrix", imatrix
                )
                kinds, values = self.kinds(), tiny.floats(tiny.load(self.out).tensors[DOWN])
                self.assertLess(
                    calibrated, 0.5 * self.divergence(kind, "--prune", share, "--imatrix", imatrix)
                )
                self.assertEqual(kinds[DOWN], self.kinds()[DOWN])
                if share == "2:4":
                    self.assertEqual(
                        {len(zeros_of(values[i : i + 4])) for i in range(0, len(values), 4)}, {2}
                    )

    def test_the_file_does_not_depend_on_the_threads(self) -> None:
        self.source = self.checkpoint("llama")
        for flags in ([], ["--calib", self.text, "--eval-tokens", 0]):
            one, three = (
                self.result("Q8_0", "--prune", 0.6, *flags, "-t", n_threads) for n_threads in (1, 3)
            )
            self.assertEqual(one, three)

    def test_the_report_and_a_dry_run_tell_the_truth(self) -> None:
        self.source = self.as_gguf(self.source)
        flags: list[Argument] = ["Q8_0", "--prune", 0.5, "--drop", "attn.1"]
        result = self.quantize(*flags, "--eval", self.text)
        self.assertIn("llama.cpp cannot run", result.stderr)
        self.assertEqual(self.figures(result), self.perplexity(self.source, self.text, "-c", CHUNK))
        dry = self.quantize(*flags, "--dry-run")
        listed = dict(re.findall(r"^(\S+) .* -> (?!dropped)(\S+)", dry.stdout, re.MULTILINE))
        self.assertEqual(listed, self.kinds())
        self.assertIn(dry.stderr.removesuffix("nothing written\n"), result.stderr)


if __name__ == "__main__":
    unittest.main()
