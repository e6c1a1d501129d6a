"""Adapters on the command line: PEFT's logits, PEFT's folders, and what is refused."""

from __future__ import annotations

import itertools
import random
import re
import shutil
import unittest
from pathlib import Path

from adapters.cases import CASE_BY_NAME, CASES, PREFIX, SUM, stored, write_adapter
from adapters.running import AdapterTest, file_of, folder_of, oracle
from cli.tiny import LLAMA, infer, tiny_model
from models.checkpoints import Shapes
from models.logits import MAX_MEAN_KL, largest_error, mean_kl
from models.test_architectures import MAX_ERROR
from models.variants import Config

from support.programs import REPOSITORY, Argument, Result, run

PLAIN = CASE_BY_NAME["llama"]
TEXT = REPOSITORY / "LICENSE"


class Logits(AdapterTest):
    def test_they_match_peft(self) -> None:
        for case in CASES:
            with self.subTest(case.name):
                found = self.outputs(case, "--lora", file_of(case))
                self.assertLess(mean_kl(oracle(case), found), MAX_MEAN_KL)
                self.assertLess(largest_error(oracle(case), found), MAX_ERROR)
                self.assertGreater(largest_error(oracle(case), self.outputs(case)), 20 * MAX_ERROR)
                self.assertEqual(self.outputs(case, "--lora", folder_of(case)), found)

    def test_scaled_adapters_add_up_in_any_order(self) -> None:
        scaled = [f"{file_of(CASE_BY_NAME[name])}:{scale}" for name, scale in SUM.items()]
        found = self.outputs(PLAIN, "--lora-scaled", ",".join(scaled))
        self.assertLess(largest_error(oracle(PLAIN, "sum"), found), MAX_ERROR)
        self.assertEqual(self.outputs(PLAIN, "--lora-scaled", scaled[1], "--lora-scaled", scaled[0]), found)

    def test_a_scale_of_zero_gives_the_bits_of_the_base(self) -> None:
        self.assertEqual(self.outputs(PLAIN, "--lora-scaled", f"{file_of(PLAIN)}:0"), self.outputs(PLAIN))

    def test_over_a_quantized_base(self) -> None:
        """The adapter brings it as near to PEFT as the base is to its own floats."""
        for name in ("Q8_0", "Q4_K_M", "W4A8"):
            with self.subTest(name):
                model = self.quantized(name)
                base, adapted = (
                    self.outputs(PLAIN, *flags, model=model) for flags in ((), ("--lora", file_of(PLAIN)))
                )
                limit = 2 * mean_kl(self.outputs(PLAIN), base)
                self.assertLess(mean_kl(oracle(PLAIN), adapted), limit)
                self.assertGreater(mean_kl(oracle(PLAIN), base), limit)


class Commands(AdapterTest):
    def test_each_command_applies_them(self) -> None:
        commands: list[tuple[tuple[Argument, ...], str]] = [
            (("-p", "Hello", "-n", 12, "--temp", 0), "tokens"),
            (("perplexity", "-f", TEXT, "-c", 64, "--chunks", 2), "ppl"),
            (("needle", "-f", TEXT, "-c", 512), "logprob"),
        ]
        for words, key in commands:
            with self.subTest(words[0]):
                base, off, on = (
                    self.json(*words, "-m", LLAMA, "--json", *flags)[key]
                    for flags in ((), ("--lora-scaled", f"{file_of(PLAIN)}:0"), ("--lora", file_of(PLAIN)))
                )
                self.assertEqual(base, off)
                self.assertNotEqual(base, on)

    def test_a_prompt_cache_serves_only_its_adapters(self) -> None:
        words = ("-m", LLAMA, "-p", "Once upon a time", "-n", 8, "--temp", 0, "--json")
        cached = (*words, "--prompt-cache", self.scratch / "cache")
        for flags, is_known in (
            ((), False),
            (("--lora", file_of(PLAIN)), False),
            (("--lora", folder_of(PLAIN)), True),
        ):
            reply = self.json(*cached, *flags)
            self.assertEqual(reply["timings"]["cache_n"] > 0, is_known)
            self.assertEqual(reply["tokens"], self.json(*words, *flags)["tokens"])

    def test_bench_shares_them_out(self) -> None:
        many = ",".join([str(file_of(PLAIN))] * 9)  # too many for one sequence
        words = ("bench", "-m", LLAMA, "-p", 8, "-n", 2, "-r", 1, "--lora", many)
        self.assertIn("adapters: 9", self.infer(*words, "--parallel", 16).stdout)
        self.assert_error(infer(*words), "at most 8 adapters", status=2)

    def test_a_path_may_hold_commas_and_colons(self) -> None:
        path = self.write("a,b:c.gguf", file_of(PLAIN).read_bytes())
        self.assertEqual(
            self.outputs(PLAIN, "--lora", path), self.outputs(PLAIN, "--lora-scaled", f"{path}:1")
        )

    def test_wrong_usage(self) -> None:
        for value in ("a.gguf", "a.gguf:", "a.gguf:1x", "a.gguf:nan", ":1"):
            self.assert_error(
                infer("-m", LLAMA, "-p", "a", "--lora-scaled", value), "--lora-scaled", status=2
            )
        folder, out = folder_of(PLAIN), self.scratch / "out.gguf"
        for rest in ((LLAMA,), (LLAMA, out, "Q4_0"), (LLAMA, out, "--pure")):
            self.assert_error(run("quantize", "--lora", folder, *rest), "only IN and OUT", status=2)
        model = self.write("model.gguf", LLAMA.read_bytes())
        self.assert_error(run("quantize", "--lora", folder, model, model), "the same file")
        copy = shutil.copytree(folder, self.scratch / "adapter")
        weights = copy / "adapter_model.safetensors"
        self.assert_error(run("quantize", "--lora", copy, LLAMA, weights), "the same file")


def pair(module: str, n_in: int, n_out: int, rank: int = 2) -> Shapes:
    return {f"{PREFIX}{module}.lora_A.weight": [rank, n_in], f"{PREFIX}{module}.lora_B.weight": [n_out, rank]}


class Patterns(AdapterTest):
    @staticmethod
    def random_pattern(module: str, chance: random.Random) -> str:
        """Some ending of the name, spelled in any way, and at times with one change."""
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", module)), chance.randrange(len(module))]
        letters = module[chance.choice(starts) :]
        parts = chance.choices(["", "^"], [3, 1])
        parts += [chance.choices([re.escape(letter), letter, "."], [4, 4, 1])[0] for letter in letters]
        if chance.random() < 0.5:
            parts[chance.randrange(len(parts))] = chance.choice(
                ["", ".", "..", r"\.", "$", "^", ".*", "[01]"]
            )
        return "".join(parts) + chance.choice(["", "$"])

    def converted(self, patterns: dict[str, int], shapes: Shapes) -> bytes:
        folder = write_adapter(self.scratch / "a", PLAIN, {"alpha_pattern": patterns}, shapes)
        self.succeed("quantize", "--lora", folder, LLAMA, self.scratch / "a.gguf")
        return (self.scratch / "a.gguf").read_bytes()

    def test_the_first_that_pythons_re_matches_counts(self) -> None:
        modules = [f"model.layers.{layer}.self_attn.{name}_proj" for layer in "01" for name in "qo"]
        shapes = {name: shape for module in modules for name, shape in pair(module, 256, 256, 1).items()}
        for chance in map(random.Random, range(40)):
            patterns = {self.random_pattern(chance.choice(modules), chance): 100 + i for i in range(8)}
            alphas: dict[str, int] = {}
            for module, (pattern, alpha) in itertools.product(modules, patterns.items()):
                if re.match(rf"(.*\.)?({pattern})$", module):
                    alphas.setdefault(f"({module})", alpha)
            self.assertTrue(self.converted(patterns, shapes) == self.converted(alphas, shapes), patterns)

    def test_names_may_be_many(self) -> None:
        names = {f"^model.layers.{layer}.self_attn.q_proj": layer + 1 for layer in reversed(range(4096))}
        shapes = pair("model.layers.1.self_attn.q_proj", 256, 256)
        self.assertEqual(self.converted(names, shapes), self.converted({".*": 2}, shapes))


class Refusals(AdapterTest):
    def try_adapter(self, path: Path, model: str = "llama") -> Result:
        return infer("-m", tiny_model(model), "-p", "a", "-n", 1, "--lora", path)

    def test_settings(self) -> None:
        endings = itertools.product(*((re.escape(letter), ".") for letter in "_attn.q_proj"))
        settings: list[tuple[Config, str]] = [
            ({"peft_type": "IA3"}, "IA3"),
            ({"use_dora": True}, "DoRA"),
            ({"alora_invocation_tokens": [1, 2]}, "aLoRA"),
            ({"target_parameters": ["mlp.experts.down_proj"]}, "routed experts"),
            ({"layer_replication": [[0, 1], [0, 2]]}, "layer_replication"),
            ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
            ({"lora_alpha": "16"}, "lora_alpha"),
            ({"lora_alpha": 1e300}, "lora_alpha"),
            ({"alpha_pattern": {"(": 1}}, "regular expression"),
            ({"alpha_pattern": {"(.*.*)*x*.*[0-9]y*": 1}}, "steps"),
            ({"alpha_pattern": ["q_proj"]}, "alpha_pattern"),
            ({"alpha_pattern": {"a" * 1025: 1}}, "1024 bytes"),
            ({"alpha_pattern": dict.fromkeys(map(str, range(4097)), 1)}, "4096 patterns"),
            ({"alpha_pattern": {f"{i}+": 1 for i in range(257)}}, "256 patterns that are more than names"),
            ({"alpha_pattern": {"model.layers.0.self" + "".join(end): 1 for end in endings}}, "10000 steps"),
        ]
        for changes, words in settings:
            with self.subTest(words):
                self.assert_error(self.try_adapter(write_adapter(self.scratch / "a", PLAIN, changes)), words)

    def test_settings_that_replace_tensors_count_only_if_some_were_saved(self) -> None:
        """PEFT saves none for the biases of a model that has none, or for a module that it lacks."""
        expected, usual = self.outputs(PLAIN, "--lora", file_of(PLAIN)), stored(PLAIN)[1]
        settings: list[tuple[str, str | list[str], str, list[int]]] = [
            ("bias", "lora_only", "model.layers.0.self_attn.q_proj.base_layer.bias", [256]),
            ("bias", "all", "model.norm.bias", [256]),
            ("modules_to_save", ["lm_head"], "lm_head.weight", [288, 256]),
            ("modules_to_save", ["lm_head"], "lm_head.base_layer.weight", [288, 256]),
        ]
        for key, value, name, shape in settings:
            with self.subTest(name):
                folder = write_adapter(self.scratch / "a", PLAIN, {key: value})
                self.assertEqual(self.outputs(PLAIN, "--lora", folder), expected)
                write_adapter(folder, PLAIN, {key: value}, {**usual, PREFIX + name: shape})
                self.assert_error(self.try_adapter(folder), name, f'"{key}"')

    def test_tensors(self) -> None:
        q, usual = "model.layers.0.self_attn.q_proj", stored(PLAIN)[1]
        tensors: list[tuple[str, Shapes, str]] = [
            ("llama", {**usual, f"{PREFIX}{q}.lora_magnitude_vector": [64]}, "lora_magnitude_vector"),
            ("llama", {**usual, f"{PREFIX}model.norm.weight": [64]}, "model.norm.weight"),
            ("llama", {f"{PREFIX}{q}.lora_B.weight": [64, 2]}, "lora_A.weight: this tensor is missing"),
            ("llama", pair(q, 128, 256), "expected [2, 256], found [2, 128]"),
            ("llama", {**usual, "a" * 257: [1]}, "over 256 bytes"),
            ("llama", pair(q, 64, 64, 513), "from 1 to 512"),
            ("llama", {**pair(q, 256, 256), **pair(f"other.{q}", 256, 256)}, "adapt the same matrix"),
            ("llama", pair("model.layers.2.self_attn.q_proj", 64, 64), "no such module"),
            ("llama", pair("model.layers.0.input_layernorm", 64, 1), "only a matrix"),
            ("llama", pair("model.embed_tokens", 64, 288), "is an embedding"),
            ("llama", pair(f"vision_tower.{q}", 64, 64), "adapts nothing"),
            ("mixtral", pair("model.layers.0.block_sparse_moe.experts.1.w1", 64, 96), "routed experts"),
            ("deepseek2-v3", pair("model.layers.0.self_attn.kv_b_proj", 32, 64), "kv_b_proj"),
        ]
        for model, shapes, words in tensors:
            with self.subTest(words):
                folder = write_adapter(self.scratch / "a", PLAIN, shapes=shapes)
                self.assert_error(self.try_adapter(folder, model), str(folder), words)

    def test_another_model(self) -> None:
        self.assert_error(self.try_adapter(file_of(PLAIN), "qwen3"), '"llama"', "qwen3")
        self.assert_error(self.try_adapter(folder_of(PLAIN), "qwen3"), "another model")
        self.assert_error(self.try_adapter(LLAMA), "not an adapter")

    def test_incomplete_folders(self) -> None:
        self.assert_error(self.try_adapter(self.scratch), "adapter_config.json")
        weights = write_adapter(self.scratch / "a", PLAIN) / "adapter_model.safetensors"
        self.assert_error(self.try_adapter(weights), "name its folder")
        weights.write_bytes(weights.read_bytes()[:-1])
        out = self.scratch / "out.gguf"
        self.assert_error(run("quantize", "--lora", weights.parent, LLAMA, out), weights.name)
        self.assertFalse(out.exists())
        weights.rename(weights.with_suffix(".bin"))
        self.assert_error(self.try_adapter(weights.parent), "adapter_model.bin", "as safetensors")


if __name__ == "__main__":
    unittest.main()
