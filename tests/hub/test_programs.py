"""From a checkpoint on the hub to text: conversion, the programs' flags, and the quickstart."""

from __future__ import annotations

import json
import os
import subprocess
import unittest
from pathlib import Path

from mock_hub import HubTest

from models import packed
from support.programs import BUILD_DIR, REPOSITORY, Result, program

TINY_MODELS = BUILD_DIR / "tiny-models"
REPO = "user/tiny"
GENERATE = ("-p", "hello", "-n", "4", "--temp", "0", "-t", "1", "--json")


class CheckpointTest(HubTest):
    def serve(self, model: str, repo: str = REPO, **config: str) -> None:
        self.hub.repo = repo
        folder = TINY_MODELS / model
        self.hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
        settings = json.loads(self.hub.files["config.json"])
        self.hub.files["config.json"] = json.dumps({**settings, **config}).encode()

    def output_of(self, name: str, *words: str | Path) -> str:
        result = self.execute(program(name), *words)
        self.assertEqual(result.status, 0, result.stderr)
        return result.stdout


class Conversion(CheckpointTest):
    def test_the_type_is_the_tag_or_the_checkpoints_own(self) -> None:
        cases = [
            ("BF16", "", {"torch_dtype": "bfloat16"}),
            ("BF16", "", {"dtype": "bfloat16"}),
            ("F16", "", {"dtype": "float32"}),
            ("Q8_0", ":q8_0", {"dtype": "bfloat16"}),
        ]
        for expected, tag, config in cases:
            with self.subTest(tag=tag, config=config):
                self.serve("llama", **config)
                converted = self.resolved(REPO + tag)
                folder = self.cache / "models--user--tiny/infer" / self.hub.commit
                self.assertEqual(converted, folder / f"tiny-{expected}.gguf")
                self.output_of("quantize", REPO, "direct.gguf", expected, "-t", "1")
                self.assertEqual(converted.read_bytes(), (self.scratch / "direct.gguf").read_bytes())

    def test_a_gptq_or_awq_checkpoint_keeps_its_codes(self) -> None:
        for name, expected in [("symmetric", "Q4_0"), ("experts", "Q4_1"), ("act-order", "Q8_0")]:
            with self.subTest(name):
                case = packed.CASES[name]
                folder = packed.write(self.scratch / name, case, packed.packed_tensors(case), None)
                (folder / "quantize_config.json").write_text(json.dumps(case.settings))
                self.hub.repo = REPO
                self.hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
                result = self.resolve(REPO)
                self.assertIn(f"tiny-{expected}.gguf", result.stdout)
                self.assertEqual("rounded again" in result.stderr, case.kind is None)

    def assert_converts_as_a_folder_does(self, *styles: str) -> None:
        for path, content in self.hub.files.items():
            (self.scratch / "tiny" / path).parent.mkdir(parents=True, exist_ok=True)
            (self.scratch / "tiny" / path).write_bytes(content)
        self.output_of("quantize", "./tiny", "direct.gguf", "F16", "-t", "1")
        for self.hub.style in styles:
            with self.subTest(self.hub.style):
                self.cache = self.scratch / self.hub.style
                for words in [[], ["--offline"]]:
                    converted = self.resolved(f"{REPO}:F16", *words)
                    self.assertTrue(converted.read_bytes() == (self.scratch / "direct.gguf").read_bytes())
                    converted.unlink()

    def add_templates(self, *names: str) -> None:
        self.hub.files |= {f"additional_chat_templates/{name}.jinja": name.encode() for name in names}

    def test_a_listing_gives_every_named_template(self) -> None:
        self.serve("llama")
        self.add_templates("tool_use", "any other", ".hidden", "old/tool_use")
        self.assert_converts_as_a_folder_does("hub")
        self.assertEqual(sum(".jinja" in request.path for request in self.hub.downloads()), 2)

    def test_a_mirror_is_asked_for_the_templates_that_infer_uses(self) -> None:
        self.serve("llama")
        self.add_templates("tool_use", "rerank")
        self.assert_converts_as_a_folder_does("mirror", "static")

    def test_the_pooling_is_where_the_modules_say(self) -> None:
        self.serve("bert")
        files = self.hub.files
        files["modules.json"] = files["modules.json"].replace(b"1_Pooling", b"2_Pooling")
        files["2_Pooling/config.json"] = files.pop("1_Pooling/config.json")
        self.assert_converts_as_a_folder_does("hub", "mirror", "static")

    def test_sentence_transformers_settings_come_along(self) -> None:
        self.serve("bert")
        self.hub.files["tokenizer_config.json"] = b'{"do_lower_case": false}'
        self.hub.files["sentence_bert_config.json"] = b'{"do_lower_case": true}'
        self.assert_converts_as_a_folder_does("hub", "mirror", "static")

    def test_a_listing_gives_autogptqs_weights_if_there_is_no_choice(self) -> None:
        self.serve("llama")
        self.hub.files["gptq_model-4bit-128g.safetensors"] = self.hub.files.pop("model.safetensors")
        self.assert_converts_as_a_folder_does("hub")
        self.hub.files["gptq_model-8bit-128g.safetensors"] = b"another"
        self.cache = self.scratch / "empty"
        self.assert_error(self.resolve(REPO), "neither a GGUF model nor a safetensors checkpoint")

    def test_a_second_run_neither_downloads_nor_converts(self) -> None:
        self.serve("qwen2")  # in three shards
        for self.hub.style in ["hub", "mirror", "static"]:
            with self.subTest(self.hub.style):
                self.cache = self.scratch / self.hub.style
                converted = self.resolved(REPO)
                os.utime(converted, (1, 1))
                self.hub.requests.clear()
                for words in [[REPO], [f"{REPO}:F16"], [REPO, "--offline"]]:
                    self.assertEqual(self.resolved(*words), converted)
                self.assertEqual(converted.stat().st_mtime, 1)
                self.assertNotEqual(self.resolved(f"{REPO}:Q8_0", "--offline"), converted)
                self.assertEqual(self.hub.downloads(), [])

    def test_a_failed_conversion_is_not_cached(self) -> None:
        self.serve("llama")
        weights = next(path for path in self.hub.files if path.endswith(".safetensors"))
        self.hub.files[weights] = self.hub.files[weights][:-100]
        self.assert_error(self.resolve(REPO), REPO, weights)
        self.assertEqual(list(self.cache.glob("*/infer/*/*")), [])

    def test_processes_that_start_together_all_succeed(self) -> None:
        self.serve("llama")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes = [
            subprocess.Popen([self.resolver(), REPO], env=self.environment(), **pipes) for _ in "abc"
        ]
        outputs = [process.communicate() for process in processes]
        self.assertEqual([process.returncode for process in processes], [0, 0, 0], outputs)
        self.assertEqual({path for path, _ in outputs}, set(map(bytes, self.cache.glob("*/infer/*/*"))))
        downloaded = [request.path for request in self.hub.downloads()]
        self.assertEqual(len(downloaded), len(self.hub.files), downloaded)


class Flags(CheckpointTest):
    def tokens(self, *words: str | Path) -> list[int]:
        return json.loads(self.output_of("infer", *words, *GENERATE))["tokens"]

    def test_a_checkpoint_runs_as_its_local_conversion_does(self) -> None:
        self.serve("llama")
        self.assertEqual(self.tokens("-hf", f"{REPO}:F16"), self.tokens("-m", TINY_MODELS / "llama.gguf"))

    def test_file_token_and_offline(self) -> None:
        self.hub.repo = REPO
        self.hub.files = {"a.gguf": b"not this one", "b.gguf": (TINY_MODELS / "llama.gguf").read_bytes()}
        online = self.tokens("-hf", REPO, "-hff", "b.gguf", "-hft", "madeUp")
        self.assertEqual(self.hub.requests[0].authorization, "Bearer madeUp")
        self.hub.requests.clear()
        self.assertEqual(self.tokens("-hf", REPO, "--offline"), online)
        self.assertEqual(self.hub.requests, [])

    def test_a_failure_is_one_line(self) -> None:
        self.assert_error(
            self.execute(program("infer"), "-hf", "user/absent", *GENERATE), "no such repository"
        )


class Quickstart(CheckpointTest):
    CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
    FALLBACK_MODEL = "openai-community/gpt2"

    def quickstart(self, *words: str, has_gpu: bool = False) -> Result:
        """Uses the programs under test: the package manager and the build, which lacks nvcc, are stubs."""
        stubs = {
            "cmake": 'case "$*" in *infer-cuda) exit 1; esac',
            "nvidia-smi": "" if has_gpu else "exit 9",
            "apt-get": "exit 1",
            "sudo": "exit 1",
            "dpkg-query": "echo install ok installed",
        }
        for name, script in {**stubs, "pkg-config": "", "cc": "", "make": ""}.items():
            self.write(name, f"#!/bin/sh\n{script}\n").chmod(0o755)
        env = {"PATH": f"{self.scratch}:{os.environ['PATH']}", "INFER_BUILD_DIR": BUILD_DIR}
        self.hub.style = "mirror"
        return self.execute(REPOSITORY / "examples/quickstart.sh", *words, env=env)

    def test_the_chat_model_answers(self) -> None:
        self.serve("llama", self.CHAT_MODEL)
        prompt = "-n 'a' $HOME *"
        result = self.quickstart(prompt)
        self.assertEqual(result.status, 0, result.stderr)
        self.assertIn(f"> {prompt}\n", result.stderr)
        self.assertNotIn(self.FALLBACK_MODEL, result.stderr)
        self.assertTrue(result.raw_stdout.strip())

    def test_the_plug_in_is_built_only_for_a_gpu_and_may_be_lacking(self) -> None:
        self.serve("llama", self.CHAT_MODEL)
        for has_gpu in (False, True):
            result = self.quickstart(has_gpu=has_gpu)
            self.assertEqual(result.status, 0, result.stderr)
            self.assertEqual("nvcc" in result.stderr, has_gpu)

    def test_the_fallback_is_announced(self) -> None:
        self.serve("gpt2", self.FALLBACK_MODEL)
        result = self.quickstart()
        self.assertEqual(result.status, 0, result.stderr)
        self.assertIn(f"{self.CHAT_MODEL} cannot be had here. Using {self.FALLBACK_MODEL}", result.stderr)
        self.assertTrue(result.raw_stdout.strip())

    def test_it_fails_without_either(self) -> None:
        result = self.quickstart()
        self.assertEqual((result.status, result.raw_stdout), (1, b""))


if __name__ == "__main__":
    unittest.main()
