"""The x86 programs, with all their layers built in, on an emulated processor that has no AVX."""

from __future__ import annotations

import array
import json
import shutil
import subprocess
import sys
import unittest

from cli.tiny import LLAMA, InferTest

from support.programs import TIMEOUT_SECONDS, Argument, command


class WithoutAvx(InferTest):
    def emulate(self, name: str, *arguments: Argument) -> str:
        words = ["qemu-x86_64", "-cpu", "Nehalem", *command(name, *arguments, "-t", 2)]
        done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def test_a_cap_above_the_processor_is_no_request(self) -> None:
        for flags in ((), ("--isa", "amx")):
            report = json.loads(self.emulate("infer", "inspect", LLAMA, "--json", *flags))
            self.assertEqual(report["kernel_layer"], "generic")

    def test_a_model_is_quantized_and_run(self) -> None:
        model, output = self.scratch / "model.gguf", self.scratch / "emulated.f32"
        self.emulate("quantize", LLAMA, model, "Q4_K_M")
        self.assertEqual(model.read_bytes(), self.quantized("Q4_K_M").read_bytes())
        self.emulate("infer", "logits", "-m", model, "--act", 16, "--ids", "1,2,3,4,5", "-o", output)
        rows = self.logits([1, 2, 3, 4, 5], "--act", 16, "--isa", "generic", model=model)
        expected = [logit for row in rows for logit in row]
        found = array.array("f", output.read_bytes())
        self.assertEqual(len(found), len(expected))
        # The C library picks its sines and exponentials by processor too, so the last bits may differ.
        self.assertLess(max(abs(a - b) for a, b in zip(found, expected)), 1e-3)


if __name__ == "__main__":
    if not shutil.which("qemu-x86_64"):
        sys.exit(77)
    unittest.main()
