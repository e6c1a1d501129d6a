"""Every text that a user brings means the same however it was saved, and wherever."""

from __future__ import annotations

import json
import shutil
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

from adapters.cases import CASE_BY_NAME, write_adapter
from cli.tiny import LLAMA, InferTest, infer, tiny_model
from hub.mock_hub import REPO, HubTest
from models.checkpoints import write_checkpoint
from models.variants import BY_NAME
from serve.server import Server

from support.programs import Argument

# Each turns a text with LF into a file's bytes.
EDITORS: dict[str, Callable[[str], bytes]] = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    **{
        name: lambda text, name=name: ("\ufeff" + text.replace("\n", "\r\n")).encode(name)
        for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")
    },
}
FOLDER = "Mes modèles (2) 日本"
LINES = "".join(f"Line {i}: naïve café, 日本語 🙂\n" for i in range(3))
REPLY = ("-m", LLAMA, "-n", 12, "--temp", 0)


def as_json(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False) + "\n"


class Flags(InferTest):
    def assert_read_alike(self, text: str, *line: Argument) -> None:
        """`line` ends in the flag that takes the file."""
        expected = self.infer(*line, self.write("plain", text)).raw_stdout
        (self.scratch / FOLDER).mkdir(exist_ok=True)
        for name, save in EDITORS.items():
            with self.subTest(line=line[-3:], editor=name):
                self.assertEqual(
                    self.infer(*line, self.write(f"{FOLDER}/é t", save(text))).raw_stdout, expected
                )
        self.assertEqual(self.infer(*line, "-", stdin=EDITORS["utf-16-le"](text)).raw_stdout, expected)
        self.assert_error(infer(*line, self.write("bare", text.encode("utf-16-le"))), "bare", "UTF-16")

    def test_prompts(self) -> None:
        self.assert_read_alike(LINES, *REPLY, "-f")
        self.assert_read_alike(LINES, *REPLY, "-p", "x", "-sysf")

    def test_constraints(self) -> None:
        self.assert_read_alike('# é\nroot ::= "é" x\nx ::= [a-c]\n', *REPLY, "-p", "x", "--grammar-file")
        self.assert_read_alike(as_json({"enum": ["ü"]}), *REPLY, "-p", "x", "-jf")

    def test_requests_and_templates(self) -> None:
        request = as_json({"messages": [{"role": "user", "content": LINES}]})
        self.assert_read_alike(request, "template", "-m", LLAMA, "-f")
        line = ("template", "-m", LLAMA, "-f", self.write("request", request), "--chat-template-file")
        self.assert_read_alike("{% for m in messages %}\né\n{{ m.content }}\n{% endfor %}\n", *line)

    def test_texts_to_score(self) -> None:
        self.assert_read_alike(LINES, "perplexity", "-m", LLAMA, "-c", 32, "--json", "-f")

    def test_lists(self) -> None:
        self.assert_read_alike(LINES, "embed", "-m", tiny_model("qwen3"), "-f")
        self.assert_read_alike(LINES, "rerank", "-m", tiny_model("bert-reranker"), "-q", "x", "-f")

    def test_a_stray_cr_does_not_end_a_line(self) -> None:
        line = ("embed", "-m", tiny_model("qwen3"))
        self.assertEqual(self.infer(*line, stdin=b"a\rb\nc\n"), self.infer(*line, "-p", "a\rb", "-p", "c"))

    def test_a_legacy_encoding_gets_a_warning(self) -> None:
        path = self.write("notes", "tea\ncafé au lait\n".encode("cp1252"))
        self.assertRegex(self.infer(*REPLY, "-f", path).stderr, r"line 2 of \S+notes is not valid UTF-8")
        self.assertEqual(self.infer(*REPLY, "--no-perf", stdin="café".encode()[:-1]).stderr, "")

    def test_json_in_another_encoding_is_refused_by_name(self) -> None:
        request = as_json({"messages": [{"role": "user", "content": "café"}]})
        self.assert_error(infer("template", "-m", LLAMA, stdin=request.encode("cp1252")), "line 5", "UTF-8")
        with Server() as server:  # HTTP's JSON is UTF-8 alone
            reply = server.request("POST", "/apply-template", request.encode("utf-16"))
            self.assertEqual(reply.status, 400)
            self.assertIn("UTF-8", reply.json["error"]["message"])

    def test_tokenize_takes_the_bytes(self) -> None:
        for name in ("cr", "utf-8"):
            content = EDITORS[name]("1\n2\n")
            self.assertEqual(self.json("tokenize", "-m", LLAMA, "--ids", stdin=content), list(content))

    def test_api_keys(self) -> None:
        for name in ("cr", "utf-16-le"):
            with Server("--api-key-file", self.write("keys", EDITORS[name]("first\nsecond\n"))) as server:
                for key, status in [("first", 200), ("second", 200), ("f", 401)]:
                    reply = server.request("GET", "/v1/models", headers={"Authorization": f"Bearer {key}"})
                    self.assertEqual(reply.status, status)
        bare = self.write("keys", "first\n".encode("utf-16-le"))  # as a C string, the key would be "f"
        self.assert_error(infer("serve", "-m", LLAMA, "--port", 0, "--api-key-file", bare), "UTF-16")


class Folders(InferTest):
    def converted(self, folder: Path, *line: Argument) -> bytes:
        out = folder.with_name("sortie é.gguf")
        self.succeed(
            "quantize", *(out if word == "OUT" else folder if word == "IN" else word for word in line)
        )
        return out.read_bytes()

    def assert_read_alike(self, folder: Path, *line: Argument, editors: dict[str, Any] = EDITORS) -> None:
        line = line or ("IN", "OUT", "F16", "-t", 1)
        expected = self.converted(folder, *line)
        for name, save in editors.items():
            copy = shutil.copytree(folder, self.scratch / FOLDER / name / folder.name)
            for path in copy.rglob("*"):
                if path.suffix in (".json", ".txt", ".jinja"):
                    path.write_bytes(save(path.read_bytes().decode()))
            self.assertTrue(self.converted(copy, *line) == expected, name)

    def checkpoint(self, name: str) -> Path:
        return write_checkpoint(self.scratch / name, BY_NAME[name])

    def test_a_sharded_checkpoint_with_all_its_files(self) -> None:
        folder = self.checkpoint("qwen2")
        (folder / "additional_chat_templates").mkdir()
        for name, text in {
            "generation_config.json": as_json({"top_k": 20}),
            "special_tokens_map.json": as_json({"pad_token": "<unk>"}),
            "chat_template.json": as_json({"chat_template": [{"name": "other", "template": "é"}]}),
            "chat_template.jinja": LINES,
            "additional_chat_templates/tool_use.jinja": LINES,
        }.items():
            self.write(f"qwen2/{name}", text)
        self.assert_read_alike(folder)

    def test_an_embedder_with_vocab_txt(self) -> None:
        untidy = {
            "blank lines": lambda text: (text + "\n \n\n").encode(),
            "blanks": lambda text: text.replace("\n", " \t\n").encode(),
            "no last newline": lambda text: text.rstrip().encode(),
        }
        self.assert_read_alike(self.checkpoint("bert"), editors=EDITORS | untidy)

    def test_an_adapter(self) -> None:
        folder = write_adapter(self.scratch / "adapter", CASE_BY_NAME["llama"])
        self.assert_read_alike(folder, "--lora", "IN", LLAMA, "OUT")
        copy = self.scratch / FOLDER / "utf-16-le/adapter"
        self.assertEqual(self.logits([1, 2], "--lora", copy), self.logits([1, 2], "--lora", folder))


class Home(HubTest):
    def test_the_token_and_the_cache(self) -> None:
        self.publish("tiny-Q8_0.gguf")
        (self.scratch / FOLDER).mkdir()
        for save in EDITORS.values():
            self.write(f"{FOLDER}/token", save("madeUp\n"))
            self.hub.requests.clear()
            self.assert_gets(
                "tiny-Q8_0.gguf", REPO, env={"HF_HOME": self.scratch / FOLDER, "HF_HUB_CACHE": None}
            )
            self.assertEqual(self.hub.requests[0].authorization, "Bearer madeUp")


if __name__ == "__main__":
    unittest.main()
