"""infer tokenize and infer template."""

from __future__ import annotations

import json
import unittest

from cli.tiny import ADD_BOS, END_OF_TEXT, IM_END, LLAMA, InferTest, chatml, infer

from support.programs import Argument, Result, testdata

HELLO = json.dumps({"messages": [{"role": "user", "content": "héllo"}]}, ensure_ascii=False, indent=1)


class TokenizeTest(InferTest):
    def test_a_file_is_taken_byte_for_byte(self) -> None:
        content = b"\xef\xbb\xbfx\\n\0\r\n"
        result = self.infer("tokenize", "-m", LLAMA, "-f", self.write("text", content), "--ids")
        self.assertEqual((result.stdout, result.stderr), (f"{list(content)}\n", ""))

    def test_nothing(self) -> None:
        self.assertEqual(
            self.infer("tokenize", "-m", LLAMA, "-f", self.write("e", ""), "--ids").stdout, "[]\n"
        )

    def test_special_tokens(self) -> None:
        self.assertEqual(self.tokenize("x<|im_end|>"), [ord("x"), IM_END])
        self.assertNotIn(IM_END, self.tokenize("x<|im_end|>", "--no-parse-special"))
        self.assertEqual(self.tokenize("x", *ADD_BOS), [END_OF_TEXT, ord("x")])
        self.assertEqual(self.tokenize("x", *ADD_BOS, "--no-bos"), [ord("x")])

    def test_pieces_are_escaped(self) -> None:
        lines = self.infer("tokenize", "-m", LLAMA, "-p", r"x\n\x1bé", "--show-count").stdout.splitlines()
        pieces = ["120 -> 'x'", r"10 -> '\n'", r"27 -> '\x1B'", r"195 -> '\xC3'", r"169 -> '\xA9'"]
        self.assertEqual([line.strip() for line in lines], [*pieces, "Total number of tokens: 5"])

    def test_a_file_with_only_a_vocabulary(self) -> None:
        vocabulary = testdata("vocab/ggml-vocab-llama-spm.gguf")
        self.assertEqual(self.tokenize("Hello world", model=vocabulary), [1, 15043, 3186])
        self.assertEqual(
            self.infer("template", "-m", vocabulary, stdin=HELLO.encode()).stdout, chatml("héllo")
        )
        self.assertIn("cannot run", self.infer("inspect", vocabulary).stdout)
        self.assert_error(infer("-m", vocabulary, "-p", "x"), vocabulary.name)


class TemplateTest(InferTest):
    def render(self, template: str, *flags: Argument, request: str = HELLO, epoch: str = "") -> Result:
        files = ("--chat-template-file", self.write("t.jinja", template), "-f", self.write("r.json", request))
        return infer("template", "-m", LLAMA, *files, *flags, env={"SOURCE_DATE_EPOCH": epoch, "TZ": "UTC"})

    def test_as_served(self) -> None:
        request = '{"messages": [{"role": "developer", "content": "a"}]}'
        self.assertEqual(self.render("{{ messages[0].role }}", request=request).stdout, "developer")
        self.assertEqual(
            self.render("{{ messages[0].role }}", "--as-served", request=request).stdout, "system"
        )

    def test_the_models_template(self) -> None:
        windows = "\ufeff" + HELLO.replace("\n", "\r\n")
        for content in [HELLO.encode(), windows.encode(), windows.encode("utf-16-le")]:
            result = self.infer("template", "-m", LLAMA, "-f", self.write("r.json", content))
            self.assertEqual((result.stdout, result.stderr), (chatml("héllo"), ""))

    def test_absent_keys_stay_undefined(self) -> None:
        template = "{{ tools is defined }} {{ add_generation_prompt }} {{ mood | default('none') }}"
        self.assertEqual(self.render(template).stdout, "False True none")
        request = json.dumps({**json.loads(HELLO), "tools": []})
        result = self.render(template, "--chat-template-kwargs", '{"mood": "calm"}', request=request)
        self.assertEqual(result.stdout, "True True calm")

    def test_variables_are_read_as_any_json_is(self) -> None:
        huge = self.render("{{ n > 1 }}", "--chat-template-kwargs", json.dumps({"n": 2**64}))
        self.assertEqual(huge.stdout, "True")
        deep = '{"n": ' + "[" * 200 + "]" * 200 + "}"
        self.assert_error(self.render("x", "--chat-template-kwargs", deep), "-kwargs", "nested", status=2)

    def test_reasoning_flags(self) -> None:
        both = ("--chat-template-kwargs", '{"enable_thinking": true, "mood": "calm"}')
        for flags, expected in [
            (("-rea", "auto"), " "),
            (("--reasoning", "on"), "True "),
            (("--reasoning-budget", 0), "False "),
            (("-rea", "off", *both), "False calm"),
        ]:
            self.assertEqual(self.render("{{ enable_thinking }} {{ mood }}", *flags).stdout, expected)

    def test_source_date_epoch(self) -> None:
        template = "{{ strftime_now('%Y-%m-%d %H:%M') }}"
        self.assertEqual(self.render(template, epoch="1000000000").stdout, "2001-09-09 01:46")
        self.assertEqual(self.render(template, epoch="0").stdout, "1970-01-01 00:00")
        self.assert_error(self.render(template, epoch="today"), "SOURCE_DATE_EPOCH", status=2)

    def test_faults(self) -> None:
        self.assert_error(self.render("{{ raise_exception('no system role') }}"), "no system role")
        self.assert_error(self.render("{% if %}"), "template")
        self.assert_error(self.render(""), "t.jinja is empty")
        for request in ["", "{", "[]", '{"messages": 3}']:
            self.assert_error(self.render("x", request=request), "r.json")


if __name__ == "__main__":
    unittest.main()
