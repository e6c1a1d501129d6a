"""libinfer as a host program meets it: the header, the exported symbols and the examples."""

from __future__ import annotations

import math
import os
import re
import shutil
import subprocess
import unittest

from cli.tiny import LLAMA, InferTest

from support.programs import BUILD_DIR, REPOSITORY, Argument, run

HEADER = REPOSITORY / "src" / "include" / "infer.h"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


class LibraryTest(InferTest):
    def tool(self, name: str, *arguments: Argument) -> str:
        if not shutil.which(name):
            self.skipTest(f"{name} is not installed")
        done = subprocess.run([name, *map(str, arguments)], capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def compile_header(self, compiler: str, name: str, standard: str) -> list[str]:
        """Compiles a call with no other header of ours in reach, and gives the symbols that it needs."""
        shutil.copy(HEADER, self.scratch)
        source = self.write(name, '#include "infer.h"\nint main(void) { return !infer_version(); }\n')
        flags = (f"-std={standard}", "-Wall", "-Wextra", "-Wpedantic", "-Werror")
        self.tool(compiler, *flags, "-c", source, "-o", self.scratch / "host.o")
        return self.symbols("--undefined-only", self.scratch / "host.o")

    def symbols(self, *arguments: Argument) -> list[str]:
        lines = self.tool(os.environ.get("NM", "nm"), "--format=posix", *arguments).splitlines()
        return sorted(line.split()[0] for line in lines if not line.endswith(":"))

    def test_the_header_compiles_alone_as_c(self) -> None:
        self.assertIn("infer_version", self.compile_header(os.environ.get("CC", "cc"), "host.c", "c99"))

    def test_the_header_compiles_alone_as_cpp(self) -> None:
        self.assertIn("infer_version", self.compile_header("c++", "host.cpp", "c++11"))

    def test_the_shared_library_exports_exactly_the_header(self) -> None:
        declared = re.findall(r"^INFER_API [^(]*?(\w+)\(", HEADER.read_text(), re.MULTILINE)
        self.assertIn("infer_generate", declared)
        exported = self.symbols("--dynamic", "--defined-only", BUILD_DIR / "lib" / "libinfer.so")
        self.assertEqual(exported, sorted(declared))

    def test_the_shared_library_is_never_unloaded_from_under_its_workers(self) -> None:
        self.assertIn("NODELETE", self.tool("readelf", "--dynamic", BUILD_DIR / "lib" / "libinfer.so"))

    def test_the_static_library_keeps_to_its_prefix(self) -> None:
        names = self.symbols("--extern-only", "--defined-only", BUILD_DIR / "lib" / "libinfer.a")
        self.assertIn("infer_generate", names)
        self.assertEqual([name for name in names if not name.startswith(("infer_", "__", "."))], [])

    def test_the_generate_example(self) -> None:
        text = self.json("-m", LLAMA, "-p", "hello", "-n", 256, "--seed", 0, "--json")["text"]
        self.assertNotEqual(text, "")
        self.assertEqual(self.succeed("example_generate", LLAMA, "hello", env=ONE_THREAD).stdout, text + "\n")

    def test_the_batch_example(self) -> None:
        prompts = [f"{word} the cat" for word in ("feed", "where is", "I saw", "drop")]
        output = self.succeed("example_batch", LLAMA, *prompts, env=ONE_THREAD).stdout
        self.assertRegex(output, r"\[cancelled, 4 tokens, log-probability -[\d.]+\] drop the cat")
        self.assertEqual(output.count("drop the cat"), 1)
        for prompt in prompts[:-1]:
            alone = self.json("-m", LLAMA, "--raw", "-p", prompt, "-n", 24, "--temp", 0, "--json")
            reply = alone["tokens"]
            rows = self.logits(self.tokenize(prompt) + reply)[-len(reply) - 1 :]
            logprob = sum(row[token] - math.log(sum(map(math.exp, row))) for row, token in zip(rows, reply))
            head = rf"\[{alone['finish_reason']}, {len(reply)} tokens, log-probability (\S+)\] "
            printed = re.findall(head + re.escape(prompt + alone["text"]) + "\n", output)
            self.assertAlmostEqual(float(printed[0]), logprob, delta=1e-3)

    def test_the_embed_example(self) -> None:
        a, b = (self.json("embed", "-m", LLAMA, "-p", text) for text in ("cat", "dog"))
        lines = self.succeed("example_embed", LLAMA, "cat", "dog", "cat", env=ONE_THREAD).stdout.splitlines()
        self.assertAlmostEqual(float(lines[0].split()[0]), sum(x * y for x, y in zip(a, b)), delta=1e-4)
        self.assertEqual(lines[1:], ["1.0000 cat"])

    def test_the_examples_report_errors(self) -> None:
        self.assert_error(run("example_embed", "absent.gguf", "a", "b"), "absent.gguf")
        for example in ("example_generate", "example_batch"):
            self.assert_error(run(example, "absent.gguf", "hello"), "absent.gguf")
            self.assert_error(run(example), "usage", status=2)


if __name__ == "__main__":
    unittest.main()
