"""The limits of docs/limits.md that the suites of their own areas do not meet."""

from __future__ import annotations

import json
import struct
import unittest

from cli.tiny import LLAMA, InferTest, infer, tiny_model
from models.checkpoints import write_checkpoint
from models.variants import BY_NAME
from quantize.tiny import ARRAY, STRING, Model, Tensor, pack_string

from support.programs import run


def header(n_tensors: int, n_keys: int) -> bytes:
    return b"GGUF" + struct.pack("<IQQ", 3, n_tensors, n_keys)


class LimitTest(InferTest):
    def test_counts_in_a_gguf_file(self) -> None:
        key = header(0, 1) + pack_string("key")
        for content, limit in [
            (header(2**20 + 1, 0), 2**20),
            (header(0, 2**16 + 1), 2**16),
            (key + struct.pack("<IIQ", ARRAY, 0, 2**24 + 1), 2**24),
            (key + struct.pack("<IQ", STRING, 2**26 + 1), 2**26),
        ]:
            self.assert_error(infer("inspect", self.write("a.gguf", content)), f"the limit is {limit}")
        for model, words in [
            (Model({}, {"a" * 64: Tensor((1,))}), "63 bytes"),
            (Model({"split.count": 2**16}), "65535"),
        ]:
            self.assert_error(infer("inspect", model.save(self.scratch / "a.gguf")), words)

    def test_all_special_tokens(self) -> None:
        tokens = [f"{i:x} ".ljust(1024, "a") for i in range(2**14 + 100)]
        keys = {"model": "llama", "tokens": tokens, "token_type": [3] * len(tokens)}
        model = Model({"general.architecture": "llama"} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()})
        result = infer("tokenize", "-m", model.save(self.scratch / "a.gguf"), "-p", "a")
        self.assert_error(result, "special token", f"{2**24} in all")

    def test_shapes_of_a_model(self) -> None:
        for name, key, limit in [
            ("llama", "block_count", 1024),
            ("llama", "embedding_length", 2**24),
            ("llama", "feed_forward_length", 2**23),
            ("llama", "attention.key_length", 4096),
            ("qwen3moe", "expert_count", 4096),
            ("qwen35", "ssm.conv_kernel", 64),
        ]:
            override = f"{name}.{key}=int:{limit + 1}"
            result = infer("-m", tiny_model(name), "-p", "a", "--override-kv", override)
            self.assert_error(result, key, f"1 to {limit}")

    def test_options(self) -> None:
        for arguments, limit in [
            (("-p", "a", "-c", 2**30 + 1), 2**30),
            (("-p", "a", "-t", 1025), 1024),
            (("-p", "a", "--device", ",".join(f"CUDA{i}" for i in range(17))), 16),
            (("serve", "--port", 0, "-np", 4097), 4096),
            (("serve", "--port", 0, "--max-queue", 2**20 + 1), 2**20),
        ]:
            self.assert_error(run("infer", *arguments, "-m", LLAMA), str(limit), status=2)

    def test_the_name_of_a_tool(self) -> None:
        def render(length: int) -> tuple[int, bool]:
            request = {"messages": [], "tools": [{"function": {"name": "f" * length}}]}
            result = infer("template", "-m", LLAMA, "--as-served", stdin=json.dumps(request).encode())
            return result.status, "256 bytes" in result.stderr

        self.assertEqual([render(256), render(257)], [(0, False), (1, True)])

    def test_the_fields_of_a_chat(self) -> None:
        request = {"messages": [], **dict.fromkeys(map(str, range(1024)), 1)}
        self.assert_error(infer("template", "-m", LLAMA, stdin=json.dumps(request).encode()), "1024 template")

    def test_parentheses_in_a_grammar(self) -> None:
        def generate(depth: int) -> str:
            grammar = self.write("grammar", f'root ::= {"(" * depth}"a"{")" * depth}')
            result = infer("-m", LLAMA, "-p", "a", "--grammar-file", grammar)
            return result.stdout or result.stderr

        self.assertEqual(generate(128).strip(), "a")
        self.assertIn("more than 128 deep", generate(129))

    def test_a_checkpoint(self) -> None:
        def check(name: str, content: bytes, words: str) -> None:
            folder = write_checkpoint(self.scratch / "in", BY_NAME["qwen3"])
            (folder / name).write_bytes(content)
            self.assert_error(run("quantize", folder, self.scratch / "out", "F16"), name, words)

        def weights(text: str) -> bytes:
            return struct.pack("<Q", len(text)) + text.encode()

        deep = '{"a":' + "[" * 128 + "]" * 128 + "}"
        wide = {"a": {"dtype": "F32", "shape": [0] * 9, "data_offsets": [0, 0]}}
        check("config.json", deep.encode(), "128 deep")
        check("model.safetensors", weights("[" * 129), "more than 128 deep")
        check("model.safetensors", weights(json.dumps(wide)), "shape")
        check("model.safetensors", struct.pack("<Q", 100_000_001), "not a safetensors file")

    def test_a_text_file(self) -> None:
        path = self.scratch / "sparse"
        with path.open("wb") as file:
            file.truncate(2**30)
        self.assert_error(infer("tokenize", "-m", LLAMA, "-f", path), "1 GiB")


if __name__ == "__main__":
    unittest.main()
