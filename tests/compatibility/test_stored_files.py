"""The files that release 1.0.0 wrote still open, and mean what they meant."""

from __future__ import annotations

import array
import json
import math
import re
import shutil
import unittest
from pathlib import Path

from compatibility.stored import CALIBRATION, JOURNAL_TYPE, REPO, last_logits, runs
from hub.mock_hub import HubTest
from quantize import tiny

from support.programs import Argument

STORED = Path(__file__).parent / "stored" / "1.0"
TOLERANCE = 0.003  # of the logits' RMS; other last bits move a few of the cache's F16 values by one step


class StoredFiles(HubTest):
    def distance(self, name: str, *flags: Argument, **options: object) -> float:
        expected = array.array("f", (STORED / f"{name}.logits").read_bytes())
        return math.dist(last_logits(self.scratch, *flags, **options), expected) / math.hypot(*expected)

    def test_models_and_adapters_give_their_logits(self) -> None:
        for name, flags in runs(STORED).items():
            for way in ((), ("--isa", "generic"), ("--no-repack",)):
                with self.subTest(name, way=way):
                    self.assertLess(self.distance(name, *flags, *way), TOLERANCE)

    def test_those_logits_need_the_adapter_and_the_thresholds(self) -> None:
        self.assertGreater(self.distance("adapter", "-m", STORED / "plain.gguf"), 10 * TOLERANCE)
        content = (
            (STORED / "w4a4.gguf").read_bytes().replace(b"infer.mlp_thresholds", b"other.mlp_thresholds")
        )
        without = self.write("without.gguf", content)
        self.assertGreater(self.distance("thresholds", "-m", without, "--mlp-sparsity", 0.33), 10 * TOLERANCE)

    def test_the_models_hold_each_of_our_types_and_keys(self) -> None:
        found = set()
        for name, (_, path, *_) in runs(STORED).items():
            with self.subTest(name):
                model = json.loads(self.succeed("infer", "inspect", path, "--json").stdout)
                found |= {re.sub(r"(?<=MASK|OCKS)\d+", "", tensor["type"]) for tensor in model["tensors"]}
                found |= {tensor["name"].split(".")[-1] for tensor in model["tensors"]} | set(
                    model["metadata"]
                )
        dense = {"W4A8", "W4A4", "NF4", "HIGGS4", "HIGGS3", "HIGGS2", "column_map"}
        sparse = {"Q8_0_MASK", "F16_MASK", "BF16_MASK", "Q4_0_BLOCKS", "Q8_0_BLOCKS"}
        keys = {"infer.mlp_thresholds", "infer.dropped_attention", "infer.dropped_mlps"}
        self.assertEqual((dense | sparse | keys) - found, set())

    def test_an_importance_matrix_lowers_the_error_that_it_weighs(self) -> None:
        imatrix, source = tiny.load(STORED / "imatrix.gguf").tensors, tiny.load(STORED / "plain.gguf").tensors
        out = self.scratch / "out.gguf"

        def weighted_errors(*flags: Argument) -> list[float]:
            self.succeed("quantize", STORED / "plain.gguf", out, "Q4_0", "--pure", "-t", 1, *flags)
            return [
                sum(
                    importance * (x - y) ** 2
                    for row, exact in zip(tiny.rows(tensor), tiny.rows(source[name]))
                    for importance, x, y in zip(tiny.floats(imatrix[f"{name}.in_sum2"]), row, exact)
                )
                for name, tensor in tiny.load(out).tensors.items()
                if f"{name}.in_sum2" in imatrix
            ]

        pairs = list(zip(weighted_errors("--imatrix", STORED / "imatrix.gguf"), weighted_errors()))
        self.assertEqual(len(pairs), 7)
        for guided, plain in pairs:
            self.assertLess(guided, plain)

    def test_a_calibration_resumes(self) -> None:
        out = self.scratch / "journal.gguf"
        shutil.copytree(STORED / "journal.gguf.calibration", f"{out}.calibration")
        calibration = ("--calib", STORED / "text.txt", *CALIBRATION)
        done = self.succeed("quantize", STORED / "plain.gguf", out, *JOURNAL_TYPE, *calibration)
        self.assertIn("resuming", done.stderr)
        self.assertLess(self.distance("journal", "-m", out), TOLERANCE)

    def test_downloads_and_conversions_are_found_as_they_lie(self) -> None:
        shutil.copytree(STORED / "downloads", self.cache, symlinks=True)
        before = set(self.cache.rglob("*.gguf"))
        env = {"LLAMA_CACHE": str(self.cache), "MODEL_ENDPOINT": self.hub.url}
        for tag in ("Q4_0", "Q8_0"):
            flags = ("-hf", f"{REPO}:{tag}", "--offline")
            self.assertLess(self.distance(f"download-{tag}", *flags, env=env), TOLERANCE)
        self.assertEqual(set(self.cache.rglob("*.gguf")), before)


if __name__ == "__main__":
    unittest.main()
