"""The programs and the script of the GPU bundle, as far as they run without a GPU."""

from __future__ import annotations

import array
import math
import os
import shutil
import subprocess
import unittest
from pathlib import Path

from support.programs import BUILD_DIR, ProgramTest, run

ROOT = Path(__file__).resolve().parents[2]
EMULATION = BUILD_DIR / "lib" / "libinfer-cuda-emulated.so"


class Bundle(ProgramTest):
    def model(self, name: str = "tiny.gguf", type_name: str = "Q4_K_M", shape: str = "tiny") -> Path:
        self.succeed("make_model", self.scratch / name, shape, type_name)
        return self.scratch / name

    def test_random_models_repeat_and_keep_their_logits_in_range(self) -> None:
        for shape, type_name in (("tiny", "Q4_K_M"), ("tiny", "W4A4"), ("tiny-qwen3.5", "Q4_K_M")):
            name = f"{shape}-{type_name}"
            model, out = self.model(f"{name}.gguf", type_name, shape), self.scratch / f"{name}.logits"
            self.assertEqual(
                model.read_bytes(), self.model(f"{name}-again.gguf", type_name, shape).read_bytes()
            )
            self.succeed("infer", "logits", "-m", model, "--ids", "1,2,3,4", "-t", 1, "-o", out)
            logits = array.array("f", out.read_bytes())
            self.assertAlmostEqual(math.sqrt(sum(x * x for x in logits) / len(logits)), 3, delta=0.3)

    def test_a_file_is_never_replaced(self) -> None:
        path = self.write("mine.gguf", b"mine")
        self.assertEqual(run("make_model", path, "tiny", "Q4_0").status, 1)
        self.assertEqual(path.read_bytes(), b"mine")

    def test_the_divergence_decides(self) -> None:
        def compare(other: list[float], limit: float) -> int:
            base = self.write("base", array.array("f", [0, 0, 1, 2]).tobytes())
            path = self.write("other", array.array("f", other).tobytes())
            return run("compare_logits", base, path, 2, limit).status

        # (1/2, 1/2) against (1/4, 3/4), and a position at which only the level differs.
        logits, mean = [0, math.log(3), 6, 7], math.log(4 / 3) / 4
        self.assertEqual(compare(logits, mean * 1.001), 0)
        self.assertEqual(compare(logits, mean * 0.999), 1)
        self.assertEqual(compare([0, 0, 1, math.nan], 1), 1)
        self.assertEqual(compare([0, 0], 1), 1)

    def script(self, plugin: Path, **environment: str) -> subprocess.CompletedProcess[str]:
        shutil.copy(ROOT / "tests/gpu/run.sh", self.scratch)
        self.write("LICENSE", b"Permission is")
        (self.scratch / "bin").symlink_to(BUILD_DIR / "bin")
        command = [self.scratch / "run.sh", "-m", self.model(), "-o", self.scratch / "logs", "logits"]
        environment = {**os.environ, "INFER_CUDA_PLUGIN": str(plugin), **environment}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    @unittest.skipUnless(EMULATION.exists(), "the emulated plug-in is not built")
    def test_the_script_compares_logits(self) -> None:
        result = self.script(EMULATION)
        self.assertEqual(result.returncode, 0, result.stdout)
        self.assertEqual(result.stdout.count("mean KL"), 3)

    @unittest.skipUnless(EMULATION.exists(), "the emulated plug-in is not built")
    def test_the_script_fails_if_a_family_yields(self) -> None:
        result = self.script(EMULATION, INFER_EMULATED_BROKEN="gemv")
        self.assertEqual(result.returncode, 1)
        self.assertIn("logits: FAILED", result.stdout)

    def test_the_script_does_not_pass_on_the_cpu_alone(self) -> None:
        result = self.script(EMULATION, INFER_EMULATED_DEVICES="0")
        self.assertEqual(result.returncode, 1)
        self.assertIn("CUDA0", result.stderr)


if __name__ == "__main__":
    unittest.main()
