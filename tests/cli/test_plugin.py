"""Where the CUDA plug-in is looked for. Stand-ins that have no GPU give their own names as the reason."""

from __future__ import annotations

import os
import shutil
import subprocess
import unittest
from pathlib import Path

from cli.tiny import PLAIN, InferTest, infer

from support.programs import BUILD_DIR, REPOSITORY, program

STAND_IN = """
#include "cuda/plugin.h"
static device_fault count(int32_t *out) { *out = 0; return "%s"; }
const cuda_plugin infer_cuda_plugin = {CUDA_PLUGIN_VERSION + %d, count};
"""
RUN = ("-m", PLAIN, "-p", "x", "-n", 1)


class PluginTest(InferTest):
    def compile(self, output: Path, source: str) -> Path:
        output.parent.mkdir(parents=True, exist_ok=True)
        compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-I", REPOSITORY / "ggml-kernels"]
        subprocess.run([*compiler, self.write("stand_in.c", source), "-o", output], check=True)
        return output

    def stand_in(self, folder: str, newer_by: int = 0) -> Path:
        return self.compile(self.scratch / folder / "libinfer-cuda.so", STAND_IN % (f"in {folder}", newer_by))

    def test_beside_the_program_then_in_lib_and_never_in_the_working_directory(self) -> None:
        here = self.stand_in("work").parent
        installed = self.scratch / "my prefix" / "bin" / "infer"
        installed.parent.mkdir(parents=True)
        shutil.copy(program("infer"), installed)
        (here / "infer").symlink_to(installed)
        environment = {key: value for key, value in os.environ.items() if key != "INFER_CUDA_PLUGIN"}

        def reason(**variables: str) -> str:
            words = ["./infer", *map(str, RUN), "--device", "CUDA0"]
            done = subprocess.run(
                words, cwd=here, env={**environment, **variables}, capture_output=True, text=True, check=False
            )
            self.assertEqual(done.returncode, 1)
            return done.stderr

        self.assertIn("libinfer-cuda.so is not installed", reason(LD_LIBRARY_PATH="."))
        self.stand_in("my prefix/lib")
        self.assertIn("cannot use CUDA0: in my prefix/lib", reason())
        self.stand_in("my prefix/bin")
        self.assertIn("in my prefix/bin", reason())
        self.assertIn("in work", reason(INFER_CUDA_PLUGIN=str(here / "libinfer-cuda.so")))
        self.assertIn("turns the plug-in off", reason(INFER_CUDA_PLUGIN=""))

    def test_a_broken_plug_in_is_a_warning_unless_a_gpu_is_named(self) -> None:
        for path, cause in [
            (self.stand_in("newer", newer_by=1), "install both from one build"),
            (self.compile(self.scratch / "other.so", "int other;"), "is not a plug-in"),
            (self.write("text.so", "no library"), "text.so"),
            (BUILD_DIR / "absent.so", "absent.so"),
        ]:
            with self.subTest(cause):
                variables = {"INFER_CUDA_PLUGIN": str(path)}
                self.assertIn(cause, self.infer(*RUN, env=variables).stderr)
                self.assertNotIn(cause, self.infer(*RUN, "-ngl", 0, env=variables).stderr)
                self.assert_error(infer(*RUN, "--device", "CUDA0", env=variables), "cannot use CUDA0", cause)

    def test_spellings_of_a_count_of_layers(self) -> None:
        for count, asks_for_a_gpu in [("auto", False), (-1, False), (0, False), ("all", True), (-2, True)]:
            self.assertEqual("-ngl had no effect" in self.infer(*RUN, "-ngl", count).stderr, asks_for_a_gpu)
        self.assert_error(infer(*RUN, "-ngl", "many"), "-ngl", '"many"', status=2)
        self.assert_error(infer(*RUN, "-ncmoe", -1), "-ncmoe", status=2)


if __name__ == "__main__":
    unittest.main()
