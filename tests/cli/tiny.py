"""Running infer on the tiny models, in whose vocabulary token b is byte b."""

from __future__ import annotations

import array
import json
from pathlib import Path
from typing import Any, NoReturn

from support.programs import BUILD_DIR, Argument, ProgramTest, Result, run

N_VOCAB = 288
END_OF_TEXT, IM_START, IM_END = 280, 281, 282
ADD_BOS = ("--override-kv", "tokenizer.ggml.add_bos_token=bool:true")


def tiny_model(name: str) -> Path:
    return BUILD_DIR / "tiny-models" / f"{name}.gguf"


LLAMA = tiny_model("llama")  # has a ChatML template
PLAIN = tiny_model("qwen3")  # has none


def chatml(user: str, system: str | None = None) -> str:
    turns = [("system", system)] if system is not None else []
    closed = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in [*turns, ("user", user)])
    return closed + "<|im_start|>assistant\n"


def parse_json(text: str) -> Any:
    """Unlike json.loads alone, this refuses NaN and Infinity."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def infer(*arguments: Argument, **options: Any) -> Result:
    """On one thread, which is the fastest for models this small."""
    return run("infer", *arguments, "-t", 1, **options)


class InferTest(ProgramTest):
    def infer(self, *arguments: Argument, **options: Any) -> Result:
        return self.succeed("infer", *arguments, "-t", 1, **options)

    def json(self, *arguments: Argument, **options: Any) -> Any:
        return parse_json(self.infer(*arguments, **options).stdout)

    def tokenize(self, text: str, *flags: Argument, model: Path = LLAMA) -> list[int]:
        return self.json("tokenize", "-m", model, "--ids", *flags, stdin=text.encode())

    def logits(self, tokens: list[int], *flags: Argument, model: Path = LLAMA) -> list[list[float]]:
        path = self.scratch / "logits.f32"
        self.infer("logits", "-m", model, "--ids", ",".join(map(str, tokens)), "-o", path, *flags)
        values = array.array("f", path.read_bytes()).tolist()
        self.assertEqual(len(values), len(tokens) * N_VOCAB)
        return [values[start : start + N_VOCAB] for start in range(0, len(values), N_VOCAB)]

    def quantized(self, type_name: str, model: Path = LLAMA) -> Path:
        path = self.scratch / f"{type_name}.gguf"
        self.succeed("quantize", model, path, type_name, "-t", 1)
        return path

    def patched(self, old: bytes, new: bytes, model: Path = LLAMA) -> Path:
        """A copy of a model with the first `old` replaced by as many other bytes."""
        content = model.read_bytes()
        self.assertIn(old, content)
        self.assertEqual(len(old), len(new))
        return self.write("patched.gguf", content.replace(old, new, 1))
