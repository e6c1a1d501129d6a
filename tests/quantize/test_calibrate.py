"""`quantize --calib`: what it gains, and how it survives."""

from __future__ import annotations

import fcntl
import math
import os
import resource
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

import tiny
from running import TextTest, digits

from support.programs import Argument, Result, command, run


class Quality(TextTest):
    def setUp(self) -> None:
        super().setUp()
        self.text = self.write("text.txt", digits(16, seed=1))

    def weight_bytes(self) -> int:
        return sum(tensor.n_bytes for tensor in tiny.load(self.out).tensors.values())

    def test_it_beats_an_imatrix_of_the_same_tokens(self) -> None:
        imatrix = self.scratch / "imatrix.gguf"
        cases = [("llama", "Q3_K_M"), ("gpt2", "Q4_0"), ("mixtral", "Q2_K"), ("qwen35", "IQ4_NL")]
        for name, kind in [*cases, ("llama", "HIGGS3"), ("qwen3", "W4A4")]:
            with self.subTest(name=name, kind=kind):
                self.source = self.checkpoint(name)
                calibrated = self.divergence(kind, "--calib", self.text, "--save-imatrix", imatrix)
                size = self.weight_bytes()
                self.assertLess(calibrated, 0.75 * self.divergence(kind, "--imatrix", imatrix))
                self.assertLessEqual(size, self.weight_bytes())

    def test_the_output_matrix_avoids_q6_k_beside_a_huge_activation(self) -> None:
        self.source = self.checkpoint("llama")
        self.divergence("Q4_K_M", "--calib", self.text)
        self.assertEqual(self.kinds()["output.weight"], "Q6_K")

        model = self.editable()  # the same function, through a larger activation and smaller weights
        for name, factor in (("output_norm.weight", 256), ("output.weight", 1 / 256)):
            values = tiny.floats(model.tensors[name])
            scaled = [value * factor if i % 256 == 0 else value for i, value in enumerate(values)]
            model.tensors[name].data = tiny.pack_floats(scaled)
        self.source = model.save(self.scratch / "outlier.gguf")
        chosen = self.divergence("Q6_K", "--calib", self.text)
        self.assertEqual(self.kinds()["output.weight"], "Q5_1")
        self.assertLess(chosen, self.divergence("Q6_K", "--calib", self.text, "--output-tensor-type", "Q6_K"))
        self.assertEqual(self.kinds()["output.weight"], "Q6_K")

    def test_the_file_does_not_depend_on_the_threads(self) -> None:
        self.source = self.checkpoint("mixtral")
        files = set()
        for n_threads in (1, 3):
            flags: list[Argument] = ["--calib", self.text, "--calib-tokens", 256, "-t", n_threads]
            self.succeed("quantize", self.source, self.out, "Q4_K_M", *flags, env={"OMP_DYNAMIC": "false"})
            files.add(self.out.read_bytes())
        self.assertEqual(len(files), 1)

    def test_nor_on_those_of_the_openmp_build_of_openblas(self) -> None:
        folder = next(Path("/usr/lib").glob("*/openblas-openmp"), None)
        if not folder:
            self.skipTest("that build is not installed")
        self.source = self.checkpoint("llama")
        files = set()
        for n_threads in "13":
            env = {"LD_LIBRARY_PATH": str(folder), "OMP_NUM_THREADS": n_threads, "OMP_DYNAMIC": "false"}
            self.succeed("quantize", self.source, self.out, "Q8_0", "--calib", self.text, "-t", 1, env=env)
            files.add(self.out.read_bytes())
        self.assertEqual(len(files), 1)


class Messages(TextTest):
    def test_a_text_shorter_than_the_default(self) -> None:
        self.assertIn("has only 256 tokens", self.attempt("--calib", self.text).stderr)

    def test_nothing_to_calibrate(self) -> None:
        result = self.succeed("quantize", self.source, self.out, "F16", "--calib", self.text, "-t", 1)
        self.assertIn("calibration changes no weight", result.stderr)
        self.assertEqual(list(self.scratch.glob("out*")), [self.out])


class OddModels(TextTest):
    def test_experts_that_never_fire(self) -> None:
        self.source = self.checkpoint("qwen3moe")
        imatrix, monotone = self.scratch / "imatrix.gguf", self.write("monotone.txt", "1" * 64)
        calibrated = self.divergence("Q8_0", "--calib", monotone, "--save-imatrix", imatrix)
        self.assertIn(0, tiny.floats(tiny.load(imatrix).tensors["blk.0.ffn_down_exps.weight.counts"]))
        self.assertLess(calibrated, self.divergence("Q5_0"))

    def test_matrices_of_zeros(self) -> None:
        model = self.editable()
        for name in ("blk.0.attn_v.weight", "blk.1.ffn_up.weight"):  # so the next ones meet only zeros
            model.tensors[name].data = b""
        self.source = model.save(self.scratch / "zeros.gguf")
        self.assertLess(self.divergence("Q4_0", "--calib", self.text), self.divergence("Q4_0"))

    def test_scale_tensors(self) -> None:
        model = self.editable()
        for name in ("attn_q", "attn_output", "ffn_up", "ffn_down"):
            model.tensors[f"blk.0.{name}.scale"] = tiny.Tensor((1,), data=tiny.pack_floats([0.5]))
        self.source = model.save(self.scratch / "scaled.gguf")
        self.assertLess(self.divergence("Q4_0", "--calib", self.text), 0.75 * self.divergence("Q4_0"))

    def test_an_input_with_column_maps(self) -> None:
        self.source = self.checkpoint("llama")
        self.divergence("HIGGS4", "--calib", self.text)
        self.source = self.out.rename(self.scratch / "mapped.gguf")
        self.assertLess(self.divergence("Q3_K_S", "--calib", self.text), 0.75 * self.divergence("Q3_K_S"))

    def test_damage_and_overflow_are_named_and_leave_nothing(self) -> None:
        for name, value, cause in (("ffn_up", math.nan, "has a NaN"), ("ffn_norm", 1e30, "overflow")):
            model = self.editable()
            tensor = model.tensors[f"blk.1.{name}.weight"]
            tensor.data = tiny.pack_floats([value]) + tensor.data[4:]
            source = model.save(self.scratch / "damaged.gguf")
            self.assert_error(
                run("quantize", source, self.out, "Q8_0", "--calib", self.text, "--calib-tokens", 64), cause
            )
            self.assertEqual(list(self.scratch.glob("out*")), [])


class Resuming(TextTest):
    def setUp(self) -> None:
        super().setUp()
        self.source = self.checkpoint("qwen35")
        self.folder = Path(f"{self.out}.calibration")
        self.flags: list[Argument] = []

    def calibrate(self, kind: str = "W4A8", file_limit: int | None = None) -> Result:
        def limit_files() -> None:
            if file_limit:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))

        flags: list[Argument] = ["--calib", self.text, "--calib-tokens", 64, "--eval-tokens", 0, "-t", 1]
        return run("quantize", self.source, self.out, kind, *flags, *self.flags, preexec_fn=limit_files)

    def whole_file(self) -> bytes:
        self.assertEqual(self.calibrate().status, 0)
        content = self.out.read_bytes()
        self.out.unlink()
        self.assertFalse(self.folder.exists())
        return content

    def interrupt(self, file_limit: int, kind: str = "W4A8") -> None:
        """As a full disk would."""
        result = self.calibrate(kind, file_limit)
        self.assertEqual(result.status, 1)
        self.assertIn("File too large", result.stderr)
        self.assertTrue((self.folder / "state").exists(), result.stderr)
        self.assertFalse(self.out.exists())

    def assert_finishes(self, expected: bytes, message: str) -> None:
        self.assertIn(message, self.calibrate().stderr)
        self.assertEqual(self.out.read_bytes(), expected)
        self.assertFalse(self.folder.exists())
        self.out.unlink()

    def test_it_resumes_to_the_same_bytes(self) -> None:
        expected = self.whole_file()
        for file_limit in (len(expected) // 2, len(expected) - 1):  # in the layers, and while writing
            self.interrupt(file_limit)
            self.assert_finishes(expected, "resuming")

    def test_pruning_and_dropping_resume_only_with_the_same_choices(self) -> None:
        self.flags = ["--prune", "2:4", "--drop", "attn.0"]
        self.assertEqual(self.calibrate("Q8_0").status, 0)
        expected = self.out.read_bytes()
        self.out.unlink()
        self.interrupt(len(expected) // 2, "Q8_0")
        self.assertIn("resuming", self.calibrate("Q8_0").stderr)
        self.assertEqual(self.out.read_bytes(), expected)
        self.out.unlink()
        self.interrupt(len(expected) // 2, "Q8_0")
        self.flags[1] = "0.5"  # which gives the same types
        self.assertIn("starting again", self.calibrate("Q8_0").stderr)

    def test_experts_resume_after_a_kill(self) -> None:
        source = self.checkpoint("mixtral")
        arguments: list[Argument] = [source, self.out, "Q4_K_M", "--calib", self.text, "-t", 1]
        self.succeed("quantize", *arguments)
        expected = self.out.read_bytes()
        with subprocess.Popen(command("quantize", *arguments), stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not (self.folder / "state").exists():
                time.sleep(0.001)
            process.kill()
        if not (self.folder / "state").exists():
            self.skipTest("it finished before it could be killed")
        self.assertIn("resuming", self.succeed("quantize", *arguments).stderr)
        self.assertEqual(self.out.read_bytes(), expected)

    @unittest.skipUnless(os.access("/dev/shm", os.W_OK), "there is no /dev/shm")
    def test_a_file_under_dev_is_no_device(self) -> None:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
            self.out, self.folder = Path(parent, "out.gguf"), Path(parent, "out.gguf.calibration")
            self.interrupt(len(self.whole_file()) // 2)

    def test_the_work_of_another_calibration_is_not_used(self) -> None:
        expected = self.whole_file()
        self.interrupt(len(expected) // 2, "Q4_0")
        self.assert_finishes(expected, "for another model, text or type")
        ours, self.text = self.text, self.write("other.txt", digits(1, seed=5))
        self.interrupt(len(expected) // 2)
        self.text = ours
        self.assert_finishes(expected, "for another model, text or type")

    def test_damaged_work_is_not_used(self) -> None:
        expected = self.whole_file()
        for name in ("state", "tensors"):
            self.interrupt(len(expected) // 2)
            content = bytearray((self.folder / name).read_bytes())
            content[5000] ^= 1
            (self.folder / name).write_bytes(content)
            self.assert_finishes(expected, "is damaged; starting again")

    def test_two_runs_cannot_share_an_output(self) -> None:
        self.folder.mkdir()
        held = os.open(self.folder, os.O_RDONLY)
        self.addCleanup(os.close, held)
        fcntl.flock(held, fcntl.LOCK_EX)
        imatrix = self.scratch / "imatrix.gguf"
        flags: list[Argument] = ["--calib", self.text, "--calib-tokens", 64, "--save-imatrix", imatrix]
        self.assert_error(run("quantize", self.source, self.out, "Q8_0", *flags), "another quantize")
        self.assertFalse(imatrix.exists(), "it should be refused before any long work")


if __name__ == "__main__":
    unittest.main()
