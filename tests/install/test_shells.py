"""The installed completions, in the shells themselves."""

from __future__ import annotations

import os
import re
import unittest
from collections.abc import Callable

from cli.test_usage import COMMANDS
from install.installed import InstalledTest, output

# A line so far, and what Tab makes of its last word. The working directory holds only my.gguf.
CASES = [
    ("infer ser", "serve"),
    ("infer --ctx-size-d", "--ctx-size-draft"),
    ("infer serve --max-q", "--max-queue"),
    ("infer serve -m my.gguf --pooling me", "mean"),
    ("infer -ngl au", "auto"),
    ("infer -m ", "my.gguf"),
    ("infer inspect m", "my.gguf"),
    ("quantize --dry", "--dry-run"),
    ("quantize --prune 2", "2:4"),
    ("quantize m", "my.gguf"),
]

# Types $2 and Tab into the interactive shell $1, which has run $3, and then has it print the line's words.
TERMINAL = r"""
zmodload zsh/zpty
zpty shell $1
zpty -w shell $3'; echo rea""dy'
zpty -r shell seen '*ready*'
zpty -w shell $2$'\t\C-aprintf "<%s>" \C-e; echo fini""shed'
zpty -r shell seen '*finished*'
print -r -- $seen
"""


class ShellsTest(InstalledTest):
    def shell(self, *words: str) -> str:
        folder = self.scratch / "work"
        folder.mkdir(exist_ok=True)
        (folder / "my.gguf").touch()
        path = f"{self.prefix}/bin:{os.environ['PATH']}"
        home = {"HOME": self.scratch, "XDG_CONFIG_HOME": None, "XDG_DATA_HOME": None}
        return output(*words, cwd=folder, PATH=path, SHARE=self.prefix / "share", TERM="dumb", **home)

    def press_tab(self, shell: str, setup: str, line: str) -> str:
        return re.findall(
            r"<([^<>]*)>finished", self.shell("zsh", "-fc", TERMINAL, "zsh", shell, line, setup)
        )[0]

    def check(self, complete: Callable[[str], str]) -> None:
        self.assertEqual([(line, complete(line)) for line, _ in CASES], CASES)

    def test_bash(self) -> None:
        setup = 'source "$SHARE/bash-completion/completions/infer"'
        self.check(lambda line: self.press_tab("bash --norc -i", setup, line))

    def test_zsh(self) -> None:
        setup = 'bindkey -e; fpath=("$SHARE/zsh/site-functions" $fpath); autoload compinit; compinit -u'
        self.check(lambda line: self.press_tab("zsh -fi", setup, line))

    def test_fish(self) -> None:
        script = 'set fish_complete_path "$SHARE/fish/vendor_completions.d"; complete --do-complete $argv[1]'
        self.check(lambda line: re.sub(r"\t.*", "", self.shell("fish", "-N", "-c", script, line)).strip())

    def offers(self, program: str, *words: str) -> list[str]:
        return [
            line.split("\t")[0] for line in self.succeed(program, "--complete", *words).stdout.splitlines()
        ]

    def test_the_flags_offered_are_those_of_the_help(self) -> None:
        self.assertEqual(self.offers("infer", ""), COMMANDS)
        for command in [["infer"], ["quantize"], *(["infer", name] for name in COMMANDS)]:
            spellings = re.findall(
                r"^  (-[\w-]+(?:, -[\w-]+)*)", self.succeed(*command, "--help").stdout, re.M
            )
            self.assertEqual(self.offers(*command, "-"), ", ".join(spellings).split(", "))

    def test_a_value_is_not_taken_for_a_flag_nor_a_placeholder_for_a_value(self) -> None:
        self.assertEqual(self.offers("infer", "-p", "-"), [])
        self.assertEqual(self.offers("infer", "-ngl", ""), ["all", "auto"])
        self.assertEqual(self.offers("infer", "absent", "-"), [])


if __name__ == "__main__":
    unittest.main()
