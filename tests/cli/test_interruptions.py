"""Each writer is killed, terminated and starved of disk at each stage of its work, by saboteur.c."""

from __future__ import annotations

import itertools
import os
import resource
import shutil
import signal
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cli.tiny import LLAMA, tiny_model
from hub.mock_hub import REPO, HubTest

from support.programs import Argument, Result, command

FULL_DISK = None
N_SPREAD, N_LAST = 5, 4


def contents(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def trials(calls: list[str]) -> list[tuple[int, signal.Signals | None]]:
    """Moments and fates. A run of like calls counts as its first, middle and last."""
    runs = [list(run) for _, run in itertools.groupby(range(len(calls)), calls.__getitem__)]
    moments = sorted({run[at] for run in runs for at in (0, len(run) // 2, -1)})
    if not os.environ.get("INFER_TEST_EVERY_MOMENT"):
        moments = sorted({*moments[:: 1 + len(moments) // N_SPREAD], *moments[-N_LAST:]})
    ended = itertools.product(moments, (signal.SIGKILL, FULL_DISK))
    return [*ended, *((moment, signal.SIGTERM) for moment in moments[1::3])]


class InterruptionTest(HubTest):
    def setUp(self) -> None:
        super().setUp()
        self.work = self.scratch / "work"
        self.cache = self.work / "cache"
        self.out = self.work / "out"
        self.saboteur = self.scratch / "saboteur.so"  # LD_PRELOAD would split the build's path at a space
        self.saboteur.symlink_to(os.environ["INFER_TEST_SABOTEUR"])
        self.restore({})

    def restore(self, files: dict[str, bytes]) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()
        for name, content in files.items():
            (self.work / name).write_bytes(content)

    def attempt(self, line: list[Argument], sabotage: dict[str, Any] | None = None, **options: Any) -> Result:
        env = {f"SABOTAGE_{key}": value for key, value in (sabotage or {}).items()}
        env |= {"LD_PRELOAD": self.saboteur, "INFER_CUDA_PLUGIN": ""}
        return self.execute(*command(*line, "-t", 1), env=env, **options)

    def interruptions(self, line: list[Argument]) -> Iterator[dict[str, bytes]]:
        """After each spoiled run, yields the files of a sound one. The next run must leave just those."""
        before, log = contents(self.work), self.scratch / "calls"
        sound = self.attempt(line, {"LOG": log})
        self.assertEqual(sound.status, 0, sound.stderr)
        expected, calls = contents(self.work), log.read_text().split()
        self.assertIn("rename", calls)
        for moment, fate in trials(calls):
            where = f"{fate!r} at call {moment}, {calls[moment]}"
            self.restore(before)
            result = self.attempt(line, {"AT": moment, "SIGNAL": fate and int(fate)})
            if fate is not FULL_DISK:
                self.assertEqual(result.status, -fate, where)
            elif result.status != 0:  # else the failure cost nothing, which the files must bear out
                self.assertEqual(result.status, 1, where)
                self.assertRegex(result.stderr, rf"{self.work}/.*No space left on device.*\n\Z", where)
            else:
                self.assertEqual(result.raw_stdout, sound.raw_stdout, where)
                self.assertTrue(contents(self.work).items() <= expected.items(), where)
            if fate != signal.SIGKILL:
                self.assertEqual(list(self.work.rglob("*.partial")), [], where)
            yield expected
            self.assertEqual(self.attempt(line).raw_stdout, sound.raw_stdout, where)
            self.assertEqual(contents(self.work).keys(), expected.keys(), where)
            self.assertTrue(contents(self.work) == expected, where)

    def assert_replaces_at_once(self, *line: Argument) -> None:
        """Whenever the run ends, each file is the old one or the new one."""
        old = contents(self.work)
        n_spared = 0
        for new in self.interruptions(list(line)):
            found = contents(self.work)
            n_spared += old.items() <= found.items()
            for name in old:
                self.assertTrue(old[name] != new[name] and found[name] in (old[name], new[name]), name)
        self.assertGreater(n_spared, 0)


class Outputs(InterruptionTest):
    def setUp(self) -> None:
        super().setUp()
        self.restore({"out": b"old"})

    def test_quantizing(self) -> None:
        self.assert_replaces_at_once("quantize", LLAMA, self.out, "F32")

    def test_calibrating_and_its_importance_matrix(self) -> None:
        self.restore({"out": b"old", "imatrix": b"old"})
        source = self.scratch / "short.gguf"
        key = b"qwen2.context_length\4\0\0\0"
        head, tail = tiny_model("qwen2").read_bytes().split(key)
        source.write_bytes(head + key + b"\x08\0\0\0" + tail[4:])
        flags: list[Argument] = ["--calib", self.write("text", "31415926"), "--eval-tokens", 0]
        flags += ["--save-imatrix", self.work / "imatrix"]
        self.assert_replaces_at_once("quantize", source, self.out, "Q8_0", *flags)

    def test_logits(self) -> None:
        self.assert_replaces_at_once("infer", "logits", "-m", LLAMA, "--ids", "7," * 99, "-o", self.out)

    def test_a_prompt_cache(self) -> None:
        self.out.unlink()
        line: list[Argument] = [
            "infer",
            "-m",
            LLAMA,
            "--prompt-cache",
            self.out,
            "--temp",
            0,
            "-n",
            4,
            "--raw",
        ]
        self.assertEqual(self.attempt([*line, "-p", "1" * 40]).status, 0)
        self.assert_replaces_at_once(*line, "-p", "2" * 99)

    def test_repeated_kills_leave_one_temporary_which_is_no_model(self) -> None:
        line: list[Argument] = ["quantize", LLAMA, self.out, "F32"]
        self.attempt(line, {"LOG": self.scratch / "calls"})
        last_write = (self.scratch / "calls").read_text().split().index("fsync") - 1
        for _ in range(3):
            self.attempt(line, {"AT": last_write, "SIGNAL": int(signal.SIGKILL)})
        [left] = self.work.glob("*.partial")
        self.assert_error(self.attempt(["infer", "inspect", left]), "cut short")


class Downloads(InterruptionTest):
    def assert_all_or_nothing(self, *line: Argument) -> None:
        """Offline, what is left either counts as absent or gives the right answer."""
        answer = self.attempt(list(line)).raw_stdout
        self.restore({})
        statuses = set()
        for _ in self.interruptions(list(line)):
            offline = self.attempt([*line, "--offline"])
            statuses.add(offline.status)
            if offline.status == 0:
                self.assertEqual(offline.raw_stdout, answer)
            else:
                self.assert_error(offline, "offline, and not in the cache")
        self.assertEqual(statuses, {0, 1})

    def publish_checkpoint(self, name: str) -> None:
        self.hub.files = contents(tiny_model(name).with_suffix(""))

    def test_a_gguf_file(self) -> None:
        self.hub.files = {"tiny-Q8_0.gguf": LLAMA.read_bytes()}
        self.assert_all_or_nothing("infer", "-hf", REPO, "-p", "x", "-n", 4, "--temp", 0)

    def test_shards_and_their_conversion(self) -> None:
        self.publish_checkpoint("qwen2")
        self.assert_all_or_nothing("infer", "-hf", REPO, "-p", "x", "-n", 4, "--temp", 0)

    def test_an_embedder_with_its_vocabulary_and_pooling(self) -> None:
        self.publish_checkpoint("bert")
        self.assertLessEqual({"vocab.txt", "modules.json", "1_Pooling/config.json"}, self.hub.files.keys())
        local = self.attempt(["infer", "embed", "-m", tiny_model("bert"), "-p", "a cat"])
        for self.hub.style in ["static", "mirror", "hub"]:
            self.restore({})
            self.assertEqual(self.attempt(["infer", "embed", "-hf", REPO, "-p", "a cat"]), local)
        self.assert_all_or_nothing("infer", "embed", "-hf", REPO, "-p", "a cat")

    def test_a_limit_on_file_sizes(self) -> None:
        self.publish_checkpoint("llama")

        def limit() -> None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

        for line in (["quantize", REPO, self.out, "F16"], ["infer", "inspect", "-hf", REPO]):
            self.assert_error(self.attempt(line, preexec_fn=limit), "File too large", "make room")


class Streams(InterruptionTest):
    def test_warnings_do_not_end_up_in_a_file(self) -> None:
        source = self.scratch / "quantized.gguf"
        self.attempt(["quantize", LLAMA, source, "Q8_0"])
        line: list[Argument] = ["quantize", source, self.out, "Q4_0"]
        self.assertIn("warning", self.attempt(line).stderr)
        expected = contents(self.work)
        for first in range(3):
            self.restore({})
            result = self.attempt(line, preexec_fn=lambda first=first: os.closerange(first, 3))
            self.assertEqual(result.status, 0)
            self.assertTrue(contents(self.work) == expected)

    def test_a_closed_or_full_stdout_is_an_error(self) -> None:
        def fill() -> None:
            os.dup2(os.open("/dev/full", os.O_WRONLY), 1)

        lines: list[list[Argument]] = [
            ["infer", "-m", LLAMA, "-p", "x", "-n", 2],
            ["infer", "embed", "-m", tiny_model("bert"), "-p", "x"],
            ["infer", "--help"],
            ["quantize", "--version"],
            ["quantize", "--dry-run", LLAMA, "F16"],
        ]
        for line in lines:
            self.assert_error(self.attempt(line, preexec_fn=fill), "stdout", "No space left")
            self.assert_error(self.attempt(line, preexec_fn=lambda: os.close(1)), "stdout", "Bad file")


if __name__ == "__main__":
    unittest.main()
