"""The tiny models on the plug-in that $INFER_TEST_PLUGIN names: the emulated one, or the real one."""

from __future__ import annotations

import math
import os
import sys
import unittest
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

from cli.tiny import LLAMA, PLAIN, InferTest, infer, tiny_model
from models.logits import mean_kl
from models.test_architectures import oracle
from models.variants import BY_NAME, VARIANTS

from support.programs import Argument

PLUGIN = os.environ.get("INFER_TEST_PLUGIN", "")
IS_EMULATED = "emulated" in Path(PLUGIN).name
os.environ["INFER_CUDA_PLUGIN"] = PLUGIN

GPU = ("--device", "CUDA0", "-ngl", "all")
MAX_MEAN_KL = 1e-3
MAX_DISTANCE = 0.014  # between unit vectors, a cosine of 0.9999
TOKENS = BY_NAME["llama"].tokens[:20]

emulated_only = unittest.skipUnless(IS_EMULATED, "only the emulation can stage this")


def emulate(**settings: object) -> AbstractContextManager[object]:
    return mock.patch.dict(os.environ, {f"INFER_EMULATED_{k.upper()}": str(v) for k, v in settings.items()})


class GpuTest(InferTest):
    def assert_matches_oracle(self, name: str, *flags: Argument) -> None:
        variant = BY_NAME[name]
        rows = self.logits(variant.tokens, "-c", variant.context, *flags, model=tiny_model(name))
        self.assertLess(mean_kl(oracle(variant), [rows[at] for at in variant.positions]), MAX_MEAN_KL)

    def placement(self, model: Path, *flags: Argument) -> dict[str, str]:
        devices = self.json("inspect", model, "--json", *flags)["devices"]
        return {device["name"]: device["work"] for device in devices}


class Results(GpuTest):
    def test_every_architecture_matches_transformers(self) -> None:
        for variant in VARIANTS:
            with self.subTest(variant.name):
                self.assert_matches_oracle(variant.name, *GPU)

    def test_embeddings_and_scores_match_the_cpu(self) -> None:
        texts = "\n".join(["who sat\ta cat sat on the mat", "a\tb", "why\t" + "it rains " * 6]).encode()
        for name, pooling in [
            ("bert", "mean"),
            ("qwen3", "last"),
            ("bert-reranker", "rank"),
            ("qwen3-reranker", "rank"),
        ]:
            with self.subTest(name):
                command = (
                    "embed",
                    "-m",
                    tiny_model(name),
                    "--pooling",
                    pooling,
                    "--embd-output-format",
                    "array",
                )
                expected, found = (self.json(*command, *flags, stdin=texts) for flags in (("-ngl", 0), GPU))
                self.assertEqual(len(found), 3)
                for a, b in zip(expected, found):
                    self.assertLess(math.dist(a, b), MAX_DISTANCE)

    def test_small_steps_match_too(self) -> None:
        for name, step in [("qwen3", 1), ("gemma3", 7), ("qwen3moe", 3), ("qwen35", 11)]:
            with self.subTest(name):
                self.assert_matches_oracle(name, *GPU, "-b", step)

    def test_quantized_models_match_the_cpu(self) -> None:
        for type_name in ("Q4_0", "Q4_K_M"):
            model = self.quantized(type_name)
            expected = self.logits(TOKENS, "-ngl", 0, "--act", 16, model=model)
            for step in (512, 1):
                with self.subTest(type_name, step=step):
                    found = self.logits(TOKENS, *GPU, "-b", step, model=model)
                    self.assertLess(mean_kl(expected, found), MAX_MEAN_KL)

    def test_own_types_decode_with_unrounded_activations(self) -> None:
        for type_name in ("W4A4", "HIGGS3"):
            with self.subTest(type_name):
                model = self.quantized(type_name)
                expected = self.logits(TOKENS[:4], "-ngl", 0, "--act", 16, model=model)
                found = self.logits(TOKENS[:4], *GPU, "-b", 1, model=model)
                self.assertLess(mean_kl(expected, found), MAX_MEAN_KL)

    def test_w4a4_rounds_a_prompt_as_the_cpu_does(self) -> None:
        """Not to the same codes throughout: one that tips the other way changes every later layer."""
        model, tokens = self.quantized("W4A4"), TOKENS * 4
        exact, rounded = (self.logits(tokens, "-ngl", 0, "--act", bits, model=model) for bits in (16, 4))
        found = self.logits(tokens, *GPU, model=model)
        self.assertLess(mean_kl(rounded, found), mean_kl(rounded, exact) / 2)

    def test_lossy_caches_lose_what_they_lose_on_the_cpu(self) -> None:
        """Codes and choices may tip the other way, so the two losses need only be close."""
        text = self.write("text.txt", "".join(f"Line {i}: the cat sat on mat {i * i}.\n" for i in range(16)))
        for flags in [
            ("-ctk", "q4_0", "-ctv", "q8_0"),
            ("--kv-budget", "40%"),
            ("--kv-budget", 96, "--kv-policy", "compactor"),
            ("--attn-sparsity", 0.5),
        ]:
            with self.subTest(flags):
                command = ("perplexity", "-m", PLAIN, "--base", PLAIN, "-f", text, "-c", 288, "--json")
                on_cpu, on_gpu = (self.json(*command, *flags, *where)["kld"] for where in (("-ngl", 0), GPU))
                self.assertAlmostEqual(on_gpu, on_cpu, delta=on_cpu / 10)

    def test_a_stream_and_its_saved_cache_match_the_cpu(self) -> None:
        tokens, flags = TOKENS * 7, ("-c", 64, "--context-shift")
        expected = self.logits(tokens, "-ngl", 0, *flags, model=PLAIN)
        self.assertLess(mean_kl(expected, self.logits(tokens, *GPU, *flags, model=PLAIN)), MAX_MEAN_KL)
        command = ("-m", tiny_model("qwen35"), "-p", "0123456789" * 15, "-n", 4, "--temp", 0, "--json", *GPU)
        first, second = (self.json(*command, "--prompt-cache", self.scratch / "cache") for _ in range(2))
        self.assertEqual(second["tokens"], first["tokens"])
        self.assertGreater(second["timings"]["cache_n"], 128)

    def test_a_second_run_gives_the_same_bits(self) -> None:
        for name in ("qwen3moe", "qwen35"):
            first = self.logits(TOKENS, *GPU, "-b", 4, model=tiny_model(name))
            with emulate(seed=7):
                self.assertEqual(self.logits(TOKENS, *GPU, "-b", 4, model=tiny_model(name)), first)

    def test_the_highest_logits_give_the_tokens_that_all_would(self) -> None:
        """A penalty that could raise a logit needs whole rows, and this one is too small to change any."""
        for sampling in (("--temp", 0), ("--temp", 2, "--top-k", 30, "--repeat-penalty", 1.3, "--seed", 1)):
            command = ("-m", PLAIN, "-p", "the cat", "-n", 12, "--ignore-eos", "--json", *GPU, *sampling)
            tokens = self.json(*command)["tokens"]
            self.assertEqual(len(tokens), 12)
            self.assertEqual(self.json(*command, "--presence-penalty", -1e-30)["tokens"], tokens)


class Placement(GpuTest):
    def test_all_goes_on_the_gpu_by_default_and_in_silence(self) -> None:
        self.assertEqual(self.placement(PLAIN)["CPU"], "")
        result = self.infer("logits", "-m", PLAIN, "--ids", "1,2", "-o", self.scratch / "out")
        self.assertEqual(result.stderr, "")

    def test_some_layers(self) -> None:
        flags = ("--device", "CUDA0", "-ngl", 2)
        expected = {"CPU": "embedding, layers 0-1", "CUDA0": "layer 2, output"}
        self.assertEqual(self.placement(tiny_model("gemma3"), *flags), expected)
        self.assert_matches_oracle("gemma3", *flags, "--no-mmap")
        self.assert_matches_oracle("qwen3", "--device", "CUDA0", "-ngl", 1)

    def test_a_split_beside_dropped_sublayers(self) -> None:
        model = self.scratch / "short.gguf"
        self.succeed("quantize", tiny_model("gemma3"), model, "F16", "--drop", "attn.1,ffn.1,attn.2", "-t", 1)
        expected = self.logits(TOKENS, "-ngl", 0, model=model)
        for n_layers in (2, 3, 4):
            found = self.logits(TOKENS, "--device", "CUDA0", "-ngl", n_layers, model=model)
            self.assertLess(mean_kl(expected, found), MAX_MEAN_KL)

    def test_experts_on_the_cpu(self) -> None:
        for flags, work in [(("--cpu-moe",), "experts of layers 0-1"), (("-ncmoe", 1), "experts of layer 0")]:
            self.assertEqual(self.placement(tiny_model("qwen3moe"), *GPU, *flags)["CPU"], work)
            self.assert_matches_oracle("qwen3moe", *GPU, *flags, "-b", 16)

    def test_the_ways_to_stay_on_the_cpu(self) -> None:
        for flags in (("-ngl", 0), ("--device", "none"), ("-dev", "CUDA0", "--gpu-layers", 0)):
            self.assertEqual(list(self.placement(PLAIN, *flags)), ["CPU"])

    def test_reports_say_where_things_run(self) -> None:
        self.assertRegex(self.infer("inspect", LLAMA, *GPU).stdout, r"(?s)on the GPU: .*needed on CUDA0")
        command = ("bench", "-m", PLAIN, "-p", 0, "-n", 2, "-r", 1, *GPU)
        result = self.infer(*command, "-v")
        self.assertRegex(result.stdout, r"runs on CUDA0 \(.+\): embedding, layers 0-1, output")
        self.assertIn("running on CUDA0", result.stderr)
        with emulate(megabytes=64):  # or measuring the bandwidth takes long
            (row,) = self.json(*command, "--profile", "-o", "json")
        self.assertEqual((row["backends"], row["n_gpu_layers"]), ("CUDA", 3))
        devices = {entry["op"]: entry["device"] for entry in row["profile"]}
        self.assertEqual((devices["attention"], devices["sample"]), ("CUDA0", "CPU"))

    def test_what_does_not_fit_is_refused(self) -> None:
        result = infer("-m", PLAIN, "-p", "x", *GPU, "-c", 1 << 30)
        self.assert_error(result, "MB on CUDA0", "MB are free", "(-ngl 1)", "(-c)")
        self.assertEqual(self.placement(PLAIN, "--device", "CUDA0", "-c", 1 << 30)["CUDA0"], "output")

    def test_a_default_context_is_lowered_to_fit(self) -> None:
        longer = ("--override-kv", f"qwen3.context_length=int:{1 << 30}")
        plan = self.json("inspect", PLAIN, "--json", "--device", "CUDA0", *longer)
        self.assertEqual(plan["n_gpu_layers"], 3)
        self.assertIn(plan["memory"]["context_length"], range(8192, 1 << 30))

    def test_a_gpu_that_is_not_there(self) -> None:
        self.assert_error(infer("-m", PLAIN, "-p", "x", "--device", "CUDA99"), "cannot use CUDA99")

    @emulated_only
    def test_two_gpus_give_the_bits_of_one(self) -> None:
        model = tiny_model("qwen35")
        expected = self.logits(TOKENS, *GPU, "-b", 4, model=model)
        with emulate(devices=2):
            spread = {"CPU": "", "CUDA0": "embedding, layers 0-2", "CUDA1": "layer 3, output"}
            self.assertEqual(self.placement(model), spread)
            self.assertEqual(self.logits(TOKENS, "-b", 4, model=model), expected)


@emulated_only
class Failures(GpuTest):
    def test_without_a_gpu_the_cpu_runs_in_silence(self) -> None:
        command = ("logits", "-m", PLAIN, "--ids", "1,2", "-o", self.scratch / "out")
        with emulate(devices=0):
            self.assertEqual(self.infer(*command).stderr, "")
            self.assertIn("no GPU is used", self.infer(*command, "-v").stderr)
            self.assert_error(infer(*command, *GPU), "cannot use CUDA0")

    def test_an_old_gpu_yields_to_the_cpu(self) -> None:
        with emulate(architecture=75):
            self.assertRegex(self.infer("-m", PLAIN, "-p", "x", "-n", 1).stderr, "CUDA0 is not used: .*8.0")
            self.assertIn("CUDA0 is not used", self.infer("inspect", PLAIN).stderr)

    def test_little_memory_takes_fewer_layers(self) -> None:
        flags = ("-b", 16, "-c", 20000)
        with emulate(megabytes=12):
            self.assertEqual(self.placement(PLAIN, *flags)["CUDA0"], "layer 1, output")
            self.assertEqual(len(self.logits(TOKENS, *flags, model=PLAIN)), len(TOKENS))

    def test_a_lasting_fault_ends_in_one_line(self) -> None:
        """Bisects for the last call that matters, and so meets faults in opening and in the last step."""
        out = self.scratch / "out"
        command = ("logits", "-m", PLAIN, "--ids", "1,2,3,4", "-b", 1, "-o", out, *GPU)
        messages, failing, passing = "", 0, 1 << 14
        while passing - failing > 1:
            call = (failing + passing) // 2 if failing else 2
            with emulate(fail=f"{call}+"):
                result = infer(*command)
            if result.status == 0:
                out.unlink()
                passing = call
                continue
            self.assertEqual(result.status, 1, result.stderr)
            self.assertIn("CUDA0", result.stderr.splitlines()[-1])
            self.assertFalse(out.exists())
            messages += result.stderr
            failing = call
        self.assertIn("cannot use CUDA0", messages)
        self.assertIn("CUDA0 failed", messages)


def exit_without_gpu() -> None:
    """Any other reason not to use the GPU is a failure."""
    log = infer("logits", "-m", PLAIN, "--ids", 1, "-o", os.devnull, "-v").stderr
    if not IS_EMULATED and "no GPU is used" in log and "plug-in" not in log and ".so" not in log:
        print(f"skipped: {log.splitlines()[0]}")
        sys.exit(77)


if __name__ == "__main__":
    exit_without_gpu()
    unittest.main()
