"""Installing the build outside the checkout, and meeting it as a user would."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

from cli.tiny import LLAMA, InferTest

from support.programs import BUILD_DIR, REPOSITORY, TIMEOUT_SECONDS, Argument

CC = os.environ.get("CC", "cc")
CMAKE = os.environ.get("CMAKE", "cmake")
LIBDIR = os.environ.get("INFER_LIBDIR", "lib")
VERSION = re.findall(r'#define INFER_VERSION +"(.*)"', (REPOSITORY / "src/include/infer.h").read_text())[0]
PROMPT = "hello"
PYTHON_EXAMPLE = (sys.executable, REPOSITORY / "examples/generate.py")


def attempt(*words: Argument, cwd: Path | None = None, **variables: Any) -> subprocess.CompletedProcess[str]:
    """Runs any program, or skips the test if the system lacks it. A variable that is None is removed."""
    if isinstance(words[0], str) and not shutil.which(words[0]):
        raise unittest.SkipTest(f"{words[0]} is not installed")
    environment = {**os.environ, "OMP_NUM_THREADS": 1, "LD_LIBRARY_PATH": None, **variables}
    return subprocess.run(
        list(map(str, words)),
        cwd=cwd,
        env={key: str(value) for key, value in environment.items() if value is not None},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=TIMEOUT_SECONDS,
        check=False,
    )


def output(*words: Argument, **options: Any) -> str:
    done = attempt(*words, **options)
    if done.returncode != 0:
        raise AssertionError(f"{words} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def needed_libraries(binary: Path) -> list[str]:
    return re.findall(r"\(NEEDED\).*\[(.*)\]", output("readelf", "--dynamic", binary))


class HostTest(InferTest):
    def reply(self, prefix: Path = BUILD_DIR) -> str:
        """What examples/generate.c prints, according to the `infer` under a prefix."""
        flags = ("-m", LLAMA, "-p", PROMPT, "-n", 256, "--seed", 0, "-t", 1)
        text = output(prefix / "bin/infer", *flags).rstrip("\n")
        self.assertNotEqual(text, "")
        return text

    def assert_generates(self, *words: Argument, **variables: Any) -> None:
        self.assertEqual(output(*words, LLAMA, PROMPT, **variables).rstrip("\n"), self.reply())

    def assert_consumer(self, binary: Path, is_shared: bool, **variables: Any) -> None:
        self.assertEqual("libinfer.so.1" in needed_libraries(binary), is_shared)
        self.assert_generates(binary, **variables)

    def copy_consumer(self) -> Path:
        folder = shutil.copytree(Path(__file__).with_name("consumer"), self.scratch / "my project")
        shutil.copy(REPOSITORY / "examples/generate.c", folder)
        return folder

    def build_consumer(self, source: Path, languages: list[str], *options: str) -> Path:
        """Builds it with CMake and runs each of its programs. Gives the build's folder."""
        build = source / "build"
        output(CMAKE, "-S", source, "-B", build, f"-DLANGUAGES={';'.join(languages)}", *options)
        output(CMAKE, "--build", build, "--parallel", 2)
        for language in languages:
            self.assert_consumer(build / f"{language}_shared", is_shared=True)
            self.assert_consumer(build / f"{language}_static", is_shared=False)
        return build


class InstalledTest(HostTest):
    """The class shares one tree, `prefix`, which was installed at `first_prefix` and then moved."""

    @classmethod
    def setUpClass(cls) -> None:
        folder = tempfile.TemporaryDirectory(prefix="infer-test-")
        cls.addClassCleanup(folder.cleanup)
        cls.first_prefix = Path(folder.name).resolve() / "first home"
        output(CMAKE, "--install", BUILD_DIR, "--prefix", cls.first_prefix, DESTDIR=None)
        cls.prefix = cls.first_prefix.rename(cls.first_prefix.with_name("second home"))
        cls.libraries = cls.prefix / LIBDIR
