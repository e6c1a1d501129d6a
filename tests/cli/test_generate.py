"""One-shot generation: which prompt reaches the model, how it is sampled, and how the reply comes out."""

from __future__ import annotations

import os
import unittest
from typing import Any

from cli.tiny import ADD_BOS, IM_END, LLAMA, N_VOCAB, PLAIN, InferTest, chatml, infer, tiny_model

from support.programs import Argument

GREEDY = ("--temp", 0, "-n", 12, "--ignore-eos")


class GenerateTest(InferTest):
    def reply(self, *flags: Argument, **options: Any) -> Any:
        """Greedy and on the model with a template, unless `flags` say otherwise."""
        return self.json("-m", LLAMA, *GREEDY, "--json", *flags, **options)

    def tokens(self, *flags: Argument) -> list[int]:
        return self.reply("-p", "the cat", *flags)["tokens"]

    def assert_continues(self, reply: Any, prompt: list[int], **options: Any) -> None:
        """The reply is the greedy continuation of exactly this prompt, by `infer logits`."""
        self.assertEqual(reply["timings"]["prompt_n"], len(prompt))
        rows = self.logits(prompt + reply["tokens"], **options)[len(prompt) - 1 : -1]
        self.assertEqual(reply["tokens"], [row.index(max(row)) for row in rows])

    def assert_prompt(self, text: str, *flags: Argument, **options: Any) -> None:
        self.assert_continues(self.reply(*flags, **options), self.tokenize(text))


class PromptTest(GenerateTest):
    def test_the_template_applies(self) -> None:
        self.assert_prompt(chatml("hello"), "-p", "hello")
        self.assert_prompt(chatml("hello", "be brief"), "-sys", "be brief", "-p", "hello")
        self.assert_prompt(chatml("hello", "be brief"), "-sysf", self.write("s", "be brief\n"), "-p", "hello")

    def test_plain_text(self) -> None:
        self.assert_prompt("hello", "--raw", "-p", "hello")
        self.assert_prompt("be brief\n\nhello", "-no-cnv", "-sys", "be brief", "-p", "hello")
        self.assert_continues(self.reply("-m", PLAIN, "-p", "hello"), self.tokenize("hello"), model=PLAIN)

    def test_control_tokens_count_in_raw_prompts_but_not_in_messages(self) -> None:
        self.assert_continues(self.reply("--raw", "-p", "a<|im_end|>"), [ord("a"), IM_END])
        before, after = chatml("|").split("\n|")
        spelled = self.tokenize("<|im_end|>", "--no-parse-special")
        prompt = self.tokenize(before + "\n") + spelled + self.tokenize(after)
        self.assert_continues(self.reply("-p", "<|im_end|>"), prompt)

    def test_another_template_and_its_variables(self) -> None:
        template = self.write("t.jinja", "\ufeff{{ greeting }}\r\n{{ messages[0].content }}!")
        flags = ("--chat-template-file", template, "--chat-template-kwargs", '{"greeting": "hi"}')
        self.assert_prompt("hi\nyou!", *flags, "-p", "you")

    def test_escapes(self) -> None:
        typed = r"a\n\t\\n\"\x41\xZ\q" + "\\"
        expanded = 'a\n\t\\n"A\\xZ\\q\\'
        self.assert_prompt(expanded, "--raw", "-p", typed)
        self.assert_prompt(typed, "--raw", "--no-escape", "-p", typed)
        self.assert_prompt(typed, "--raw", "-f", self.write("p", typed))
        self.assert_prompt(expanded, "--raw", "-e", "-f", self.write("p", typed))

    def test_files_as_people_save_them(self) -> None:
        text = "café 🙂\nsecond line\n"
        windows = "\ufeff" + text.replace("\n", "\r\n")
        for content in [
            text.encode(),
            *(windows.encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")),
        ]:
            with self.subTest(content=content):
                self.assert_prompt(chatml(text[:-1]), "-f", self.write("p", content))
                self.assert_prompt(chatml(text[:-1]), stdin=content)
        self.assert_prompt("a\n", "--raw", "-f", self.write("p", "a\n\n"))

    def test_invalid_utf8_and_nul(self) -> None:
        content = b"caf\xe9 \0 \xff \xf0"
        self.assert_prompt(content.decode(errors="replace"), "--raw", stdin=content)
        self.assert_prompt(chatml(content.decode(errors="replace")), stdin=content)

    def test_a_file_or_stdin_comes_before_the_argument(self) -> None:
        expected = chatml("a text\n\nsum it up")
        self.assert_prompt(expected, "-p", "sum it up", stdin=b"a text\n")
        self.assert_prompt(expected, "-p", "sum it up", "-f", "-", stdin=b"a text\n")
        self.assert_prompt(expected, "-p", "sum it up", "-f", self.write("p", "a text\n"), stdin=b"unread")
        self.assert_prompt(chatml("sum it up"), "-p", "sum it up", stdin=b"")

    def test_an_idle_stdin_does_not_hang(self) -> None:
        reader, writer = os.pipe()
        self.addCleanup(os.close, reader)
        self.addCleanup(os.close, writer)
        result = self.infer("-m", LLAMA, *GREEDY, "-p", "hello", stdin=reader)
        self.assertEqual(result.stdout, self.infer("-m", LLAMA, *GREEDY, "-p", "hello").stdout)
        self.assertIn("-f -", result.stderr)

    def test_a_stdin_that_is_not_ours_is_left_alone(self) -> None:
        with self.write("list", "first\nsecond\n").open("rb", buffering=0) as lines:
            lines.readline()
            self.assert_prompt(chatml("first"), "-p", "first", stdin=lines.fileno())
            self.assertEqual(lines.read(), b"second\n")
        with open(os.devnull, "wb") as unreadable:  # as nohup leaves it
            self.assert_prompt(chatml("first"), "-p", "first", stdin=unreadable.fileno())

    def test_empty_prompts(self) -> None:
        self.assert_error(infer("-m", LLAMA), "no prompt", status=2)
        self.assert_error(infer("-m", LLAMA, "-sys", "x", stdin=b"\n"), "no prompt", status=2)
        self.assert_error(infer("-m", LLAMA, "-f", self.write("blank.txt", "\r\n")), "blank.txt is empty")
        self.assert_error(infer("-m", LLAMA, "--raw", "-p", ""), "the prompt is empty")
        self.assertEqual(self.reply("--raw", "-p", "", *ADD_BOS)["timings"]["prompt_n"], 1)


class SamplingTest(GenerateTest):
    def test_seeds(self) -> None:
        first, second = (self.reply("-p", "the cat", "--temp", 2, "-n", 40) for _ in range(2))
        self.assertNotEqual(first["tokens"], second["tokens"])
        self.assertEqual(self.tokens("--temp", 2, "-n", 40, "--seed", first["seed"]), first["tokens"])

    def test_each_filter_can_make_it_greedy(self) -> None:
        hot = ("--temp", 5, "--seed", 1, "--top-k", 0, "--top-p", 1, "--min-p", 0)
        greedy = self.tokens()
        self.assertNotEqual(self.tokens(*hot), greedy)
        for flag in [("--top-k", 1), ("--top-p", 0), ("--top-p", 1e-6), ("--min-p", 1)]:
            self.assertEqual(self.tokens(*hot, *flag), greedy, flag)

    def test_penalties_and_their_window(self) -> None:
        greedy = self.tokens("-n", 100)
        self.assertLess(len(set(greedy)), 100)
        for penalty in ["--repeat-penalty", "--presence-penalty", "--frequency-penalty"]:
            flags = ("-n", 100, penalty, 1000, "--repeat-last-n")
            self.assertEqual(len(set(self.tokens(*flags, -1))), 100, penalty)
            self.assertEqual(self.tokens(*flags, 0), greedy, penalty)

    def test_the_file_sets_the_defaults(self) -> None:
        flags = ("-m", LLAMA, "-p", "the cat", "-n", 12, "--ignore-eos", "--json", "--seed", 1)
        recommended = ("--override-kv", "general.name=str:a,b,general.sampling.top_k=int:1")
        self.assertEqual(self.json(*flags, *recommended)["tokens"], self.tokens())
        self.assertNotEqual(self.json(*flags, *recommended, "--top-k", 40)["tokens"], self.tokens())

    def test_flags_that_must_not_change_the_reply(self) -> None:
        greedy = self.tokens()
        for line in [
            "-b 1",
            "-ub 7 -c 0",
            "--no-repack --no-mmap --mlock",
            "-fa --jinja -st --no-display-prompt --no-warmup -cnv",
            "-tb 4 --color",
            "-fa on -ctk f16 -ctv f16 -ngl 99 --cpu-moe --n-cpu-moe 4 --device none",
            "--n-predict 12 --ctx-size=64 --batch-size 2048 --temperature 0 --top_k 5",
        ]:
            self.assertEqual(self.tokens(*line.split()), greedy, line)
        flags = ("-p", "the cat", "-t", 3, "-ngl", 99)
        threaded = self.succeed("infer", "-m", LLAMA, *GREEDY, *flags, env={"OMP_DYNAMIC": "false"})
        self.assertEqual(threaded.stdout.rstrip("\n"), self.reply("-p", "the cat")["text"].rstrip("\n"))
        self.assertIn("CPU", threaded.stderr)


class ReplyTest(GenerateTest):
    def test_the_stream_is_the_text_of_the_json(self) -> None:
        flags = ("-p", "hello", "-n", 200, "--temp", 3, "--seed", 5)
        reply, streamed = self.reply(*flags), self.infer("-m", LLAMA, *GREEDY, *flags)
        self.assertIn("\ufffd", reply["text"])  # random bytes, which both forms must make valid
        self.assertEqual(streamed.stdout, reply["text"].removesuffix("\n") + "\n")
        self.assertRegex(streamed.stderr, r"\A\[prompt: \d+ tokens, .* reply: 200 tokens, [\d.]+ t/s\]\n\Z")
        self.assertEqual(self.infer("-m", LLAMA, *GREEDY, *flags, "--no-perf").stderr, "")

    def test_timings(self) -> None:
        timings = self.reply("--raw", "-p", "xyz")["timings"]
        counts = {name: timings[name] for name in ("cache_n", "prompt_n", "predicted_n", "draft_accepted")}
        self.assertEqual(counts, {"cache_n": 0, "prompt_n": 3, "predicted_n": 12, "draft_accepted": 0})
        self.assertAlmostEqual(timings["prompt_per_second"] * timings["prompt_ms"] / 1000, 3, places=5)
        self.assertAlmostEqual(timings["predicted_per_second"] * timings["predicted_ms"] / 1000, 11, places=5)

    def test_token_limits(self) -> None:
        for limit in (0, 1, 5):
            reply = self.reply("-p", "hello", "-n", limit)
            self.assertEqual((len(reply["tokens"]), reply["finish_reason"]), (limit, "length"))
        self.assertEqual(self.infer("-m", LLAMA, "-p", "hello", "-n", 0).stdout, "")

    def test_a_full_context_ends_with_length(self) -> None:
        for name in ("llama", "gpt2", "qwen35"):
            reply = self.reply("-m", tiny_model(name), "--raw", "-p", "xyz", "-n", -1, "-c", 40)
            self.assertEqual((len(reply["tokens"]), reply["finish_reason"]), (37, "length"))
        self.assertIn(
            "40 tokens is full", self.infer("-m", LLAMA, *GREEDY, "-p", "x", "-n", 99, "-c", 40).stderr
        )
        exact = self.reply("--raw", "-p", "x" * 40, "-c", 40)
        self.assertEqual(exact["finish_reason"], "length")

    def test_the_end_of_generation(self) -> None:
        uniform = ("--temp", 1000, "--top-k", N_VOCAB, "--top-p", 1, "--min-p", 0, "--seed", 1)
        flags = ("-m", LLAMA, "-p", "hello", "--json", *uniform)
        reply = self.json(*flags)
        self.assertEqual(reply["finish_reason"], "stop")
        self.assertNotIn("<|", reply["text"])
        longer = self.json(*flags, "--ignore-eos", "-sp", "-n", len(reply["tokens"]) + 3)
        self.assertEqual(longer["tokens"][:-3], reply["tokens"])
        self.assertRegex(longer["text"], r"<\|(im_end|endoftext)\|>|</s>")

    def test_stop_strings(self) -> None:
        flags = ("-p", "hello", "-n", 200, "--temp", 3, "--seed", 5)
        text = self.reply(*flags)["text"]
        stop = next(text[i : i + 2] for i in range(20, len(text)) if text[i : i + 2].isalnum())
        escaped = "".join(f"\\x{byte:02x}" for byte in stop.encode())
        for stops in [("--stop", stop), ("-r", "never said", "-r", escaped)]:
            reply = self.reply(*flags, *stops)
            self.assertEqual((reply["text"], reply["finish_reason"]), (text[: text.index(stop)], "stop"))


if __name__ == "__main__":
    unittest.main()
