"""GBNF: its notation, its errors, and random grammars against the languages that they define."""

from __future__ import annotations

import itertools
import random
import unittest
from typing import Any

from sample.probe import ARGUMENT, UNSUPPORTED, ask, ask_all

MAX_LENGTH = 5
RULES = ("root", "x", "y")
TEXTS = ["".join(letters) for n in range(MAX_LENGTH + 1) for letters in itertools.product("ab", repeat=n)]


def random_expression(rng: random.Random, depth: int) -> Any:
    kind = rng.choice(["text", "rule"] + ["sequence", "choice", "choice", "repeat"] * (depth > 0))
    if kind in ("text", "rule"):
        return kind, rng.choice(["", "a", "b", "a", "b", "ab"] if kind == "text" else RULES)
    if kind == "repeat":
        low = rng.randrange(3)
        return kind, random_expression(rng, depth - 1), low, rng.choice([low, low + 1, low + 2, None])
    return kind, [random_expression(rng, depth - 1) for _ in range(rng.randint(2, 3))]


def write(expression: Any) -> str:
    kind, content, *counts = expression
    if kind in ("text", "rule"):
        return f'"{content}"' if kind == "text" else content
    if kind == "repeat":
        return f"{write(content)}{{{counts[0]},{'' if counts[1] is None else counts[1]}}}"
    return "(" + (" " if kind == "sequence" else " | ").join(map(write, content)) + ")"


def joined(left: set[str], right: set[str]) -> set[str]:
    return {a + b for a in left for b in right if len(a + b) <= MAX_LENGTH}


def evaluate(expression: Any, rules: dict[str, set[str]]) -> set[str]:
    kind, content, *counts = expression
    if kind in ("text", "rule"):
        return {content} if kind == "text" else rules[content]
    if kind == "choice":
        return set().union(*(evaluate(part, rules) for part in content))
    texts = {""}
    if kind == "sequence":
        for part in content:
            texts = joined(texts, evaluate(part, rules))
        return texts
    body, found = evaluate(content, rules), set()
    for n in range((MAX_LENGTH if counts[1] is None else counts[1]) + 1):
        found |= texts if n >= counts[0] else set()
        texts = joined(texts, body)
    return found


def language(grammar: dict[str, Any]) -> set[str]:
    """Its short texts, as the least fixed point of its rules."""
    rules: dict[str, set[str]] = {name: set() for name in grammar}
    while (grown := {name: evaluate(body, rules) for name, body in grammar.items()}) != rules:
        rules = grown
    return rules["root"]


class GbnfTest(unittest.TestCase):
    def check(self, gbnf: str, good: list[str], bad: list[str]) -> None:
        answer = ask(gbnf=gbnf, texts=good + bad)
        self.assertEqual(answer.get("accepted", answer), [True] * len(good) + [False] * len(bad), gbnf)

    def test_random_grammars_accept_exactly_their_languages(self) -> None:
        rng = random.Random(1)
        grammars = [{name: random_expression(rng, 3) for name in RULES} for _ in range(400)]
        sources = ["".join(f"{name} ::= {write(body)}\n" for name, body in g.items()) for g in grammars]
        answers = ask_all([{"gbnf": source, "texts": TEXTS} for source in sources])
        for grammar, source, answer in zip(grammars, sources, answers):
            self.assertEqual(
                set(itertools.compress(TEXTS, answer.get("accepted", []))), language(grammar), source
            )

    def test_characters(self) -> None:
        self.check(r'root ::= "\x41\u00e9\U0001F600\t\n\r\\\"\[\]"', ['Aé😀\t\n\r\\"[]'], ["A"])
        self.check(r"root ::= [a-cぁ-ゟ\]-]+", ["abc", "ぁゟ", "]-"], ["", "d", "ァ"])
        self.check(r"root ::= [^\n] .", ["a\n", "😀\0", "é日"], ["\na", "a", "abc"])
        self.check(r"root ::= [\xe9]", ["é"], ["e"])

    def test_a_range_ends_where_it_says_at_each_length_of_utf8(self) -> None:
        edges = [0x7F, 0x7FF, 0xFFF, 0x1040, 0xD7FE, 0xE001, 0xFFFF, 0x3FFFF, 0x41041, 0x10FFFE]
        points = [edge + step for edge in edges for step in (-1, 0, 1)]
        for first, last in itertools.combinations(edges, 2):
            answer = ask(
                gbnf=f"root ::= [\\U{first:08x}-\\U{last:08x}]", texts=[*map(chr, points)], n_samples=20
            )
            self.assertEqual(answer["accepted"], [first <= point <= last for point in points])
            self.assertTrue(all(first <= ord(sample) <= last for sample in answer["samples"]))

    def test_counts(self) -> None:
        self.check(
            'root ::= "ab"{2} "c"{ 1 , } "d"{0,2} "e"? "f"*', ["ababc", "ababccddeff"], ["abc", "ababcddd"]
        )
        self.check("root ::= [a]{3000,2000000000}", ["a" * 3000, "a" * 5000], ["a" * 2999])

    def test_layout(self) -> None:
        source = "\ufeff# first\r\nroot ::=\r\n  my-rule | # why\n"
        source += '  (\n "b" # inside\n "c"\n )+\n  | "d"\n\nmy-rule ::= "#"'
        self.check(source, ["#", "bcbc", "d"], ["", "b"])
        self.check('root ::= ( | "a") x\nx ::= "b" | ', ["", "a", "ab"], ["ba"])

    def test_recursion_and_ambiguity_stay_cheap_on_long_texts(self) -> None:
        for gbnf in (
            'root ::= root "a" | "a"',
            'root ::= "a" root | ',
            'root ::= ([a-z]+ " "?)*',
            'root ::= (("a"*)*)* | root',
            'root ::= x\nx ::= y "a" | "a"\ny ::= x',
        ):
            self.check(gbnf, ["a" * 100_000], ["a" * 100_000 + "!"])
        self.check('root ::= root root | "a"', ["a" * 100], [""])
        self.check('root ::= "(" root ")" | ', ["(" * 30_000 + ")" * 30_000], ["(" * 30_000 + ")" * 29_999])

    def test_errors_name_their_place(self) -> None:
        for gbnf, message in {
            'root ::= "a"\nx ::= "é" y': 'line 2, column 11: the rule "y" is not defined',
            'root = "a"': "line 1, column 6: expected ::=",
            'root ::= ("a"': "line 1, column 14: expected )",
            'root ::= "a")': "line 1, column 13: expected the name of a rule",
            'root ::= "a': "line 1, column 12: expected a closing quote",
            r'root ::= "\q"': "line 1, column 11: expected an escape",
            r'root ::= "\U00110000"': "line 1, column 11: expected an escape",
            "root ::= [z-a]": "expected a range from low to high",
            "root ::= *": "line 1, column 10: expected a name",
            'root ::= "a"{3,2}': "expected counts from low to high",
            'root ::= "a"{99999999999}': "expected a number",
            "root ::= <nope>": "line 1, column 10: the vocabulary has no token <nope>",
            "root ::= <[9999]>": "token 9999 is outside the vocabulary",
            'x ::= "a"': 'no rule "root"',
            "": 'no rule "root"',
            'root ::= "a" root': "no reply can satisfy",
        }.items():
            answer = ask(gbnf=gbnf)
            self.assertEqual(answer.get("status"), ARGUMENT, gbnf)
            self.assertIn(message, answer["error"])
        self.assertEqual(ask(gbnf="root ::= " + "(" * 100_000)["status"], UNSUPPORTED)


if __name__ == "__main__":
    unittest.main()
