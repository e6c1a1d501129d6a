"""Help, and command lines that are wrong."""

from __future__ import annotations

import re
import unittest

from cli.tiny import LLAMA, InferTest

from support.programs import REPOSITORY, Argument, run

COMMANDS = [
    "serve",
    "embed",
    "rerank",
    "tokenize",
    "template",
    "logits",
    "perplexity",
    "needle",
    "bench",
    "inspect",
]


class UsageTest(InferTest):
    def assert_usage(self, arguments: list[Argument], *parts: str) -> None:
        with self.subTest(arguments=arguments):
            self.assert_error(run("infer", *arguments), *parts, status=2)

    def test_help_lists_every_command(self) -> None:
        result = self.succeed("infer", "--help")
        self.assertEqual(result.stderr, "")
        self.assertEqual(re.findall(r"^  infer (\w+)", result.stdout, re.MULTILINE), COMMANDS)

    def test_the_manual_names_every_flag_in_the_help(self) -> None:
        manual = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", (REPOSITORY / "docs" / "cli.md").read_text()))
        for command in [[], *([name] for name in COMMANDS)]:
            text = self.succeed("infer", *command, "--help").stdout
            self.assertTrue(text.startswith(" ".join(["Usage: infer", *command])))
            for spellings in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", text, re.MULTILINE):
                self.assertTrue(manual & set(spellings.split(", ")), f"{command} {spellings}")

    def test_version(self) -> None:
        self.assertRegex(self.succeed("infer", "--version").stdout, r"\Ainfer \d+\.\d+\.\d+\n\Z")

    def test_a_model_is_needed(self) -> None:
        for command in [[], *([name] for name in COMMANDS)]:
            self.assert_usage([*command], "no model", "-m FILE")
        self.assert_usage(["-m", LLAMA, "-hf", "user/repo", "-p", "x"], "more than one model")
        self.assert_usage(["-m", LLAMA, "-hff", "a.gguf", "-p", "x"], "-hff needs -hf")

    def test_mistypes_get_a_suggestion(self) -> None:
        self.assert_usage(["-m", LLAMA, "--tmep", "0"], "--tmep", "--temp?")
        self.assert_usage(["bench", "-m", LLAMA, "--paralel", "2"], "--parallel?", "infer bench --help")
        self.assert_usage(["tokenise", "-m", LLAMA], "'tokenize'?")
        self.assert_usage([LLAMA], "a model follows -m")
        self.assert_usage(["-m", LLAMA, "-p", "two", "words"], "words")

    def test_bad_values(self) -> None:
        for flag, value in [
            ("-n", "many"),
            ("-n", "-3"),
            ("-n", "99999999999"),
            ("-c", "-1"),
            ("-b", "0"),
            ("--temp", "nan"),
            ("--temp", "-1"),
            ("--top-p", "1.5"),
            ("--act", "12"),
            ("--stop", ""),
            ("--chat-template-kwargs", "{enable_thinking: false}"),
            ("--chat-template-kwargs", "[]"),
        ]:
            self.assert_usage(["-m", LLAMA, "-p", "x", flag, value], flag)
        self.assert_usage(["-m", LLAMA, "-p"], "-p needs a value")
        self.assert_usage(["-m", LLAMA, "-p", "x", "--isa", "z80"], "z80", "generic")
        self.assert_usage(["-m", LLAMA, "-p", "x", "--override-kv", "nonsense"], "KEY=TYPE:VALUE")
        self.assert_usage(["-m", LLAMA, "-p", "x", "--raw", "--chat-template-file", "t"], "--raw")

    def test_pasted_flags_that_change_nothing_pass(self) -> None:
        for command in [["-n", "1", "--simple-io"], ["tokenize"]]:
            pasted = ("--log-disable", "--no-warmup", "--no-mmproj", "--jinja")
            self.succeed("infer", *command, "-m", LLAMA, "-p", "x", "-t", 1, *pasted)

    def test_what_infer_cannot_do_is_refused(self) -> None:
        for flag, value in [("-ctk", "q2_K"), ("--device", "Vulkan0"), ("--mirostat", "2")]:
            self.assert_usage(["-m", LLAMA, "-p", "x", flag, value], flag)

    def test_a_flag_of_llama_cpp_that_is_lacking_shows_the_way_out(self) -> None:
        for flags, advice in [
            ("--chat-template llama3", "the model's own runs, or that of --chat-template-file"),
            ("--keep 4", "--kv-policy"),
            ("-sm row", "--device"),
            ("--tensor_split=1,1", "--device"),
            ("-ot exps=CPU", "--cpu-moe"),
            ("--numa distribute", "numactl"),
            ("--lora-scaled a.gguf 0.5", "takes one value, FILE:SCALE"),
        ]:
            self.assert_usage(["-m", LLAMA, *flags.split()], advice)

    def test_commands_check_their_own_flags(self) -> None:
        cases: list[tuple[list[Argument], str]] = [
            (["logits", "--ids", "1"], "-o FILE"),
            (["logits", "-o", self.scratch / "out"], "--ids"),
            (["logits", "--ids", "1,x", "-o", self.scratch / "out"], "'x'"),
            (["logits", "--ids", "1,-2", "-o", self.scratch / "out"], "'-2'"),
            (["logits", "--ids", "", "-o", self.scratch / "out"], "at least one"),
            (["logits", "--ids", "1,2", "--prefill", "3", "-o", self.scratch / "out"], "the 2 tokens"),
            (["tokenize", "-p", "x", "-f", "y"], "only one"),
            (["perplexity", "-c", "3"], "at least 4"),
            (["perplexity", "--chunks", "0"], "--chunks"),
            (["bench", "-p", "0", "-n", "0"], "nothing to measure"),
            (["bench", "-d", "1,two"], "'two'"),
            (["bench", "-r", "0"], "-r"),
            (["bench", "-o", "xml"], "md|json|jsonl"),
            (["bench", "--parallel", "8", "-b", "4"], "--parallel 8"),
            (["bench", "--parallel", "2", "--peer", "true"], "one sequence"),
            (["bench", "--peer-arg", "-fa"], "needs --peer"),
        ]
        for arguments, part in cases:
            self.assert_usage([*arguments, "-m", LLAMA], part)
        self.assertEqual(list(self.scratch.iterdir()), [])


if __name__ == "__main__":
    unittest.main()
