"""What `cmake --install` leaves, after the tree has moved."""

from __future__ import annotations

import re
import shutil
import unittest

from cli.test_plugin import RUN, STAND_IN
from cli.test_usage import COMMANDS
from cli.tiny import LLAMA
from install.installed import CC, PROMPT, PYTHON_EXAMPLE, VERSION, InstalledTest, attempt, output

from support.programs import BUILD_DIR, REPOSITORY

PLUGIN = "libinfer-cuda.so"


class TreeTest(InstalledTest):
    def test_the_programs_run_a_model(self) -> None:
        self.assertEqual(self.reply(self.prefix), self.reply())
        output(self.prefix / "bin/quantize", LLAMA, self.scratch / "out.gguf", "Q8_0", "-t", 1)
        self.assertEqual((self.scratch / "out.gguf").read_bytes(), self.quantized("Q8_0").read_bytes())

    def test_it_holds_what_users_need_and_nothing_of_the_tests(self) -> None:
        libraries = {"libinfer.a", "libinfer.so", "libinfer.so.1", f"libinfer.so.{VERSION}"}
        libraries |= {name for name in (PLUGIN, "libinfer-mpi.so") if (BUILD_DIR / "lib" / name).exists()}
        for folder, names in [
            (self.prefix / "bin", {"infer", "quantize"}),
            (self.prefix / "include", {"infer.h"}),
            (self.libraries, {*libraries, "cmake", "pkgconfig"}),
        ]:
            self.assertEqual({path.name for path in folder.iterdir() if path.exists()}, names)

    def test_the_shared_library_is_versioned_and_keeps_to_its_prefix(self) -> None:
        library = self.libraries / "libinfer.so"
        self.assertRegex(output("readelf", "--dynamic", library), r"\(SONAME\).*\[libinfer\.so\.1\]")
        names = output("nm", "--dynamic", "--defined-only", "--format=posix", library).splitlines()
        self.assertEqual({name.split("_")[0] for name in names}, {"infer"})

    def test_nothing_points_to_where_it_came_from(self) -> None:
        for path in filter(lambda path: path.is_file(), self.prefix.rglob("*")):
            if path.suffix == ".a":
                continue
            is_binary = path.read_bytes().startswith(b"\x7fELF")
            text = output("readelf", "--dynamic", path) if is_binary else path.read_text()
            # The plug-in looks for cuBLAS in its toolkit, which CI may keep in the checkout.
            places = [self.first_prefix, BUILD_DIR] + ([] if path.name == PLUGIN else [REPOSITORY])
            for place in places:
                self.assertNotIn(f"{place}/", text, path)

    def test_the_plug_in_is_found(self) -> None:
        """A stand-in, in a copy of the tree, gives its name as the reason that it has no GPU."""
        prefix = shutil.copytree(self.prefix, self.scratch / "third home", symlinks=True)
        source = self.write("stand_in.c", STAND_IN % ("the installed one", 0))
        plugin = prefix / self.libraries.relative_to(self.prefix) / PLUGIN
        output(CC, "-shared", "-fPIC", "-I", REPOSITORY / "ggml-kernels", source, "-o", plugin)
        done = attempt(prefix / "bin/infer", *RUN, "--device", "CUDA0", INFER_CUDA_PLUGIN=None)
        self.assertIn("cannot use CUDA0: the installed one", done.stderr)

    def test_each_man_page_says_what_the_help_does(self) -> None:
        commands = [["infer"], ["quantize"], *(["infer", name] for name in COMMANDS)]
        pages = [self.prefix / "share/man/man1" / f"{'-'.join(command)}.1" for command in commands]
        self.assertCountEqual(pages[0].parent.iterdir(), pages)
        for (program, *words), page in zip(commands, pages):
            done = attempt("groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=500n", page)
            self.assertEqual((done.returncode, done.stderr), (0, ""))
            rendered = " ".join(done.stdout.split())
            summary = re.findall(f"NAME {page.stem} - (.+) SYNOPSIS ", rendered)[0]
            self.assertIn(f"DESCRIPTION {summary}. ", rendered)
            for line in output(self.prefix / "bin" / program, *words, "--help").splitlines():
                self.assertIn(" ".join(re.sub("^Usage:|:$", "", line).split()), rendered)

    def test_the_python_example(self) -> None:
        self.assert_generates(*PYTHON_EXAMPLE, LD_LIBRARY_PATH=self.libraries)
        done = attempt(*PYTHON_EXAMPLE, "absent.gguf", PROMPT, LD_LIBRARY_PATH=self.libraries)
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, r"\A[^\n]*absent\.gguf[^\n]*\n\Z")


if __name__ == "__main__":
    unittest.main()
