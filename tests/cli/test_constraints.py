"""infer with a schema, a grammar or logit biases."""

from __future__ import annotations

import json
import unittest

from cli.tiny import LLAMA, InferTest, infer, parse_json

from support.programs import Argument

ASK = ("-m", LLAMA, "-p", "Hello", "-n", 200)
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 12},
    },
    "required": ["name", "age"],
}


class ConstraintTest(InferTest):
    def reply(self, *flags: Argument) -> str:
        answer = self.json(*ASK, "--json", *flags)
        self.assertEqual(answer["finish_reason"], "stop")
        return answer["text"]

    def test_a_schema(self) -> None:
        path = self.write("schema.json", json.dumps(SCHEMA, indent=1).replace("\n", "\r\n").encode("utf-16"))
        for seed in range(3):
            text = self.reply("--json-schema", json.dumps(SCHEMA), "-s", seed)
            value = parse_json(text)
            self.assertEqual(list(value), ["name", "age"])
            self.assertTrue(len(value["name"]) <= 5 and value["age"] in range(3, 13), text)
            self.assertEqual(self.reply("-jf", path, "-s", seed), text)

    def test_a_grammar(self) -> None:
        source = 'root ::= "é\\n" [ぁ-ゟ]{3} <|im_start|> ("yes" | "no")'
        for flags in (
            ("--grammar", source),
            ("--grammar-file", self.write("g.gbnf", "\ufeff" + source + "\r\n")),
        ):
            self.assertRegex(self.reply(*flags), r"\Aé\n[ぁ-ゟ]{3}(yes|no)\Z")

    def test_the_template_is_told_not_to_think_unless_the_user_asks(self) -> None:
        template = self.write("t.jinja", "{{ raise_exception('thinking: ' ~ enable_thinking) }}")
        flags = (*ASK, "-j", "{}", "--chat-template-file", template)
        self.assert_error(infer(*flags), "thinking: False")
        self.assert_error(infer(*flags, "--chat-template-kwargs", '{"mood": "calm"}'), "thinking: False")
        self.assert_error(infer(*flags, "--reasoning", "on"), "thinking: True")
        self.assert_error(
            infer(*flags, "--chat-template-kwargs", '{"enable_thinking": true}'), "thinking: True"
        )

    def test_biases(self) -> None:
        self.assertEqual(self.json(*ASK, "--json", "-n", 3, "-l", "65+100")["text"], "AAA")
        self.assertEqual(
            self.reply("--grammar", "root ::= [A-C]{4}", "-l", "65-inf", "--logit-bias", "67-99.5"), "BBBB"
        )

    def test_errors(self) -> None:
        self.assert_error(infer(*ASK, "-j", '{"items": {"contains": {}}}'), '"contains" at #/items')
        self.assert_error(infer(*ASK, "-j", ""), "--json-schema: line 1", status=2)
        self.assert_error(infer(*ASK, "--grammar", ""), 'no rule "root"', status=2)
        path = self.write("bad.gbnf", "\nroot ::= x")
        self.assert_error(infer(*ASK, "--grammar-file", path), "bad.gbnf: line 2, column 10")
        self.assert_error(infer(*ASK, "-jf", self.scratch / "gone.json"), "gone.json")
        self.assert_error(infer(*ASK, "-j", "{}", "--grammar-file", path), "only one of", status=2)
        for bias in ("65", "65+", "65+inf", "65+nan", "-1+1", "a+1", "65+1x", "99999+1"):
            self.assert_error(infer(*ASK, "-l", bias), "bias", status=2)


if __name__ == "__main__":
    unittest.main()
