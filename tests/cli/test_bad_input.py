"""Bad files and failing streams end in status 1 and one line that names the cause."""

from __future__ import annotations

import os
import resource
import struct
import unittest
from pathlib import Path

from cli.tiny import LLAMA, InferTest, infer

from support.programs import IS_SANITIZED, Argument, run


class BadInputTest(InferTest):
    def commands(self) -> dict[str, list[Argument]]:
        """A working command line of each kind, but for its model."""
        text, request = self.write("text", "x" * 20), '{"messages": [{"role": "user", "content": "x"}]}'
        return {
            "generate": ["-p", "x", "-n", 20, "--temp", 0, "--ignore-eos"],
            "json": ["-p", "x", "-n", 2, "--json"],
            "logits": ["logits", "--ids", "1", "-o", self.scratch / "out"],
            "perplexity": ["perplexity", "-f", text, "-c", 8],
            "bench": ["bench", "-p", 2, "-n", 2, "-r", 1],
            "tokenize": ["tokenize", "-f", text],
            "template": ["template", "-f", self.write("request", request)],
            "inspect": ["inspect"],
        }

    def assert_refused(self, model: Path, *parts: str, needs_weights: bool = False) -> None:
        for name, arguments in self.commands().items():
            if not (needs_weights and name in ("tokenize", "template", "inspect")):
                with self.subTest(command=name):
                    self.assert_error(infer(*arguments, "-m", model), model.name, *parts)
        self.assertFalse((self.scratch / "out").exists())

    def test_files_that_are_not_models(self) -> None:
        self.assert_refused(self.scratch / "absent.gguf", "No such file")
        self.assert_refused(self.scratch, "directory", "quantize")
        self.assert_refused(self.write("empty.gguf", ""), "is empty")
        self.assert_refused(self.write("page.gguf", "<!DOCTYPE html>\n<html><body>404</body></html>"), "HTML")
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123\n"
        self.assert_refused(self.write("pointer.gguf", pointer), "LFS")

    def test_cut_and_corrupt_files(self) -> None:
        content = LLAMA.read_bytes()
        for length in (20, 1000, len(content) - 100):
            self.assert_refused(self.write("a.gguf", content[:length]), "cut short")
        self.assert_refused(self.write("b.gguf", content[:8] + b"\xff" * 8 + content[16:]), "corrupt")

    def test_an_adapter(self) -> None:
        result = infer("-m", LLAMA, "-p", "x", "--override-kv", "general.type=str:adapter")
        self.assert_error(result, "adapter")

    def test_an_unknown_architecture(self) -> None:
        model = self.patched(b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0lemur")
        self.assert_refused(model, "architecture", "lemur", needs_weights=True)

    def test_a_wrong_tensor(self) -> None:
        def entry(n_rows: int, type_id: int) -> bytes:
            return b"blk.1.ffn_up.weight" + struct.pack("<IQQI", 2, 256, n_rows, type_id)

        self.assert_refused(self.patched(entry(256, 1), entry(256, 250)), "blk.1.ffn_up.weight", "250")
        for changed, cause in [(entry(256, 25), "I16"), (entry(255, 1), "255")]:
            model = self.patched(entry(256, 1), changed)
            self.assert_refused(model, "blk.1.ffn_up.weight", cause, needs_weights=True)

    def test_weights_that_are_not_numbers(self) -> None:
        content = LLAMA.read_bytes()
        model = self.write("nan.gguf", content[:-20000] + b"\xff" * 20000)
        for name in ("generate", "json", "perplexity"):
            self.assert_error(infer(*self.commands()[name], "-m", model), "damaged")

    @unittest.skipIf(IS_SANITIZED, "sanitizers cannot start under a limit on address space")
    def test_too_little_memory(self) -> None:
        def limit() -> None:
            resource.setrlimit(resource.RLIMIT_AS, (1 << 28, 1 << 28))

        self.assert_error(infer("-m", LLAMA, "-f", "/dev/zero", preexec_fn=limit), "out of memory")
        flags = ("--parallel", 4096, "-b", 1 << 24, "-p", 4096, "-n", 0)
        self.assert_error(infer("bench", "-m", LLAMA, *flags, preexec_fn=limit), "memory")

    @unittest.skipIf(IS_SANITIZED, "sanitizers cannot start under a limit on address space")
    def test_repacking_leaves_room_for_the_engine(self) -> None:
        def limit() -> None:
            resource.setrlimit(resource.RLIMIT_AS, (1 << 27, 1 << 27))

        flags = ("-m", LLAMA, "-p", "hi", "-n", 4, "--temp", 0, "-t", 1)
        result = infer(*flags, preexec_fn=limit)
        self.assertIn("running from the file", result.stderr)
        self.assertEqual((result.status, result.stdout), (0, infer(*flags).stdout))

    @unittest.skipIf(IS_SANITIZED, "sanitizers cannot start under a limit on address space")
    def test_more_threads_than_the_system_allows(self) -> None:
        def limit() -> None:
            resource.setrlimit(resource.RLIMIT_AS, (1 << 28, 1 << 28))

        flags = ("-m", LLAMA, "-p", "hi", "-n", 4, "--temp", 0)
        result = run("infer", *flags, "-t", 1000, env={"OMP_DYNAMIC": "false"}, preexec_fn=limit)
        self.assertEqual((result.status, result.stdout), (0, infer(*flags, "-t", 1).stdout))

    def test_a_prompt_longer_than_the_context(self) -> None:
        for output in [(), ("--json",), ("-ngl", 99)]:
            self.assert_error(infer("-m", LLAMA, "--raw", "-p", "x" * 77, "-c", 64, *output), "77", "64")

    def test_text_files_that_cannot_be_read(self) -> None:
        for flag in ("-f", "-sysf", "--chat-template-file"):
            flags = ("-m", LLAMA, "-p", "x", flag)
            self.assert_error(infer(*flags, "absent\n.txt"), "absent", "No such file")
            self.assert_error(infer(*flags, self.scratch), "Is a directory")
            self.assert_error(infer(*flags, self.write("cut", b"\xff\xfea\0b")), "UTF-16 at byte 4")

    def test_a_full_stdout_is_an_error(self) -> None:
        commands = self.commands()
        commands["logits"][-1] = "/dev/stdout"
        with open("/dev/full", "wb") as full:
            for name, arguments in commands.items():
                with self.subTest(command=name):
                    self.assert_error(infer(*arguments, "-m", LLAMA, stdout=full), "No space left")

    def test_a_closed_pipe_ends_quietly(self) -> None:
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        commands = self.commands()
        commands["logits"][-1] = "/dev/stdout"
        for name, arguments in commands.items():
            with self.subTest(command=name):
                self.assertEqual(self.infer(*arguments, "-m", LLAMA, stdout=writer).stderr, "")


if __name__ == "__main__":
    unittest.main()
