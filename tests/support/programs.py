"""What the Python suites share: finding the built programs and test data, and running the programs."""

from __future__ import annotations

import os
import subprocess
import tempfile
import unittest
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union

REPOSITORY = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("INFER_BUILD_DIR", REPOSITORY / "build"))
CMAKE_CACHE = BUILD_DIR / "CMakeCache.txt"
IS_SANITIZED = CMAKE_CACHE.exists() and "INFER_SANITIZE:STRING=\n" not in CMAKE_CACHE.read_text()
TIMEOUT_SECONDS = 300  # only ends a hang: sanitized builds on a busy machine are slow

# Programs run on the CPU, whatever the machine has, unless a test names a plug-in.
os.environ["INFER_CUDA_PLUGIN"] = ""

Argument = Union[str, bytes, int, float, Path]


def program(name: str) -> Path:
    """A built program, such as "infer" or "quantize"."""
    path = BUILD_DIR / "bin" / name
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not built; build it, or set INFER_BUILD_DIR")
    return path


def testdata(relative: str) -> Path:
    """A file of the public test data. Skips the test if it is absent."""
    path = Path(os.environ.get("INFER_TESTDATA", REPOSITORY.parent / "shared" / "testdata")) / relative
    if not path.exists():
        raise unittest.SkipTest(f"{path} is absent")
    return path


def command(name: str, *arguments: Argument) -> list[str]:
    """The argument list that starts a built program, for tests that need their own subprocess."""
    words = [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in arguments]
    return [str(program(name)), *words]


@dataclass(frozen=True)
class Result:
    status: int  # negative: killed by that signal
    raw_stdout: bytes
    stderr: str

    @property
    def stdout(self) -> str:
        """Fails unless the output is valid UTF-8."""
        return self.raw_stdout.decode()


def run(
    name: str,
    *arguments: Argument,
    stdin: bytes | int = subprocess.DEVNULL,
    env: Mapping[str, str | None] | None = None,
    **options: Any,
) -> Result:
    """Runs a built program to its end.

    `stdin` is bytes to pipe in, or a file descriptor. `env` changes the environment, where None removes a
    variable. Other options go to subprocess.run.
    """
    environment = {key: value for key, value in {**os.environ, **(env or {})}.items() if value is not None}
    defaults: dict[str, Any] = {"stdout": subprocess.PIPE, "timeout": TIMEOUT_SECONDS}
    defaults["input" if isinstance(stdin, bytes) else "stdin"] = stdin
    done = subprocess.run(
        command(name, *arguments),
        env=environment,
        stderr=subprocess.PIPE,
        check=False,
        **{**defaults, **options},
    )
    return Result(done.returncode, done.stdout or b"", done.stderr.decode(errors="replace"))


class ProgramTest(unittest.TestCase):
    """Gives each test an empty `self.scratch` folder, and checks the programs' conventions."""

    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="infer-test-")
        self.addCleanup(folder.cleanup)
        self.scratch = Path(folder.name)

    def write(self, name: str, content: str | bytes) -> Path:
        path = self.scratch / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def succeed(self, name: str, *arguments: Argument, **options: Any) -> Result:
        result = run(name, *arguments, **options)
        self.assertEqual(result.status, 0, result.stderr)
        return result

    def assert_error(self, result: Result, *parts: str, status: int = 1) -> None:
        """The program failed with no output, and with one line on stderr that holds each of `parts`."""
        self.assertEqual(result.status, status, result.stderr)
        self.assertEqual(result.raw_stdout, b"")
        self.assertRegex(result.stderr, r"\A[^\n]+\n\Z")
        for part in parts:
            self.assertIn(part, result.stderr)
