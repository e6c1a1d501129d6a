"""The tiny adapters on the plug-in that $INFER_TEST_PLUGIN names: the emulated one, or the real one."""

from __future__ import annotations

import unittest

from adapters.cases import CASE_BY_NAME, SUM
from adapters.running import AdapterTest, file_of, oracle
from cli.test_gpu import GPU, MAX_MEAN_KL, exit_without_gpu
from models.logits import mean_kl


class Results(AdapterTest):
    def test_logits_match_peft(self) -> None:
        for case in map(CASE_BY_NAME.__getitem__, ("llama-tied", "phi3", "gpt2", "qwen35")):
            with self.subTest(case.name):
                found = self.outputs(case, "--lora", file_of(case), *GPU)
                self.assertLess(mean_kl(oracle(case), found), MAX_MEAN_KL)

    def test_a_sum_on_a_split_model_in_small_steps(self) -> None:
        case = CASE_BY_NAME["llama"]
        scaled = ",".join(f"{file_of(CASE_BY_NAME[name])}:{scale}" for name, scale in SUM.items())
        found = self.outputs(case, "--lora-scaled", scaled, "--device", "CUDA0", "-ngl", 2, "-b", 25)
        self.assertLess(mean_kl(oracle(case, "sum"), found), MAX_MEAN_KL)


if __name__ == "__main__":
    exit_without_gpu()
    unittest.main()
