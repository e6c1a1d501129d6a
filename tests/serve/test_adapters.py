"""Choosing adapters by `model` and by `lora`. Their arithmetic is checked in tests/adapters."""

from __future__ import annotations

import shutil
import unittest
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cli.tiny import LLAMA, InferTest, tiny_model
from serve.server import COMPLETIONS, Server, assert_refused, log_softmax, outcome

from support.programs import Argument

FIRST, SECOND = tiny_model("adapters/llama"), tiny_model("adapters/llama-patterns").with_suffix("")
PROMPT = list(b"Once upon a time there were two adapters")


def predict(server: Server, **fields: Any) -> tuple[str, float]:
    """The reply's model, and the log-probability of an "A" after the prompt."""
    reply = server.post(
        COMPLETIONS, prompt=PROMPT, max_tokens=1, logprobs=0, logit_bias={"65": 100}, **fields
    )
    return reply["model"], outcome(reply)[0][1][0][1]


class Adapters(InferTest):
    def expected(self, name: str, *flags: Argument) -> tuple[str, float]:
        return name, log_softmax(self.logits(PROMPT, *flags)[-1])[65]

    def assert_predicts(self, found: tuple[str, float], expected: tuple[str, float]) -> None:
        self.assertEqual(found[0], expected[0])
        self.assertAlmostEqual(found[1], expected[1], delta=1e-5)

    def test_requests_for_several_run_together(self) -> None:
        base = self.expected("base")
        cases: list[tuple[dict[str, Any], tuple[str, float]]] = [
            ({}, base),
            ({"model": "base"}, base),
            ({"model": "llama", "lora": []}, base),
            ({"model": "llama"}, self.expected("llama", "--lora", FIRST)),
            ({"model": "llama-patterns"}, self.expected("llama-patterns", "--lora-scaled", f"{SECOND}:0.5")),
            (
                {"lora": [{"id": 1, "scale": -0.75}, {"id": 0}]},
                self.expected("base", "--lora", FIRST, "--lora-scaled", f"{SECOND}:-0.75"),
            ),
        ]
        self.assertEqual(len({round(logprob, 3) for _, (_, logprob) in cases}), 4)
        with Server("-a", "base", "--lora", FIRST, "--lora-scaled", f"{SECOND}/:0.5") as server:
            self.assertIn("none of the 2 adapters applies unless", server.log)
            with ThreadPoolExecutor(12) as pool:
                found = list(pool.map(lambda case: predict(server, **case[0]), cases * 4))
            for prediction, (_, expected) in zip(found, cases * 4):
                self.assert_predicts(prediction, expected)

            models = server.request("GET", "/v1/models").json["data"]
            self.assertEqual(
                [(model["id"], model["parent"]) for model in models],
                [("base", None), ("llama", "base"), ("llama-patterns", "base")],
            )
            listed = server.request("GET", "/lora-adapters").json
            self.assertEqual(
                [(item["id"], item["path"]) for item in listed], [(0, str(FIRST)), (1, f"{SECOND}/")]
            )
            assert_refused(
                server.request("POST", COMPLETIONS, {"prompt": "a", "model": "lama"}), 404, "model"
            )
            for bad in [[{"id": 2}], [{}], [0], [{"id": 0, "scale": "1"}], [{"id": 0}] * 9]:
                assert_refused(server.request("POST", COMPLETIONS, {"prompt": "a", "lora": bad}), 400, "lora")

    def test_a_lone_adapter_applies_unless_the_base_is_named(self) -> None:
        base, adapted = self.expected("llama.gguf"), self.expected("llama", "--lora", FIRST)
        for flags, unasked in [((), adapted), (("--lora-init-without-apply",), base)]:
            with Server("--lora", FIRST, *flags) as server:
                for name, expected in [
                    (None, unasked),
                    ("gpt-4o", unasked),
                    ("llama", adapted),
                    ("llama.gguf", base),
                ]:
                    self.assert_predicts(predict(server, model=name), expected)

    def test_files_of_one_name_go_by_their_paths(self) -> None:
        twin = shutil.copy(FIRST, self.scratch)
        with Server("--lora", FIRST, "--lora", twin) as server:
            names = [model["id"] for model in server.request("GET", "/v1/models").json["data"]]
        self.assertEqual(names, ["llama.gguf", str(FIRST), twin])

    def test_embeddings(self) -> None:
        with Server("--embeddings", "--lora", FIRST) as server:
            for name, flags in [("llama", ("--lora", FIRST)), ("llama.gguf", ())]:
                found = server.post("/v1/embeddings", input="a cat", model=name)["data"][0]["embedding"]
                self.assertEqual(found, self.json("embed", "-m", LLAMA, "-p", "a cat", *flags))


if __name__ == "__main__":
    unittest.main()
