"""JSON Schema without the jsonschema package: stored verdicts, patterns against `re`, and bounds against
exact arithmetic."""

from __future__ import annotations

import base64
import itertools
import json
import random
import re
import unittest
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from sample.probe import ARGUMENT, UNSUPPORTED, ask, ask_all, spell
from sample.schema_cases import CASES, INTEGER, NULL, STRING, record


def random_pattern(rng: random.Random, depth: int) -> str:
    def atom() -> str:
        if depth > 0 and rng.random() < 0.3:
            return f"{rng.choice(['(', '(?:'])}{random_pattern(rng, depth - 1)})"
        return rng.choice(["a", "b", '"', ".", "[ab]", "[^a]", r"\w", r"\W", r"\x61", r"[\s\S]"])

    def piece() -> str:
        if rng.random() < 0.15:
            return rng.choice("^$")
        if depth == 2 and rng.random() < 0.15:
            return f"{rng.choice(['(?=', '(?!'])}{random_pattern(rng, 1)})"
        return atom() + rng.choice(["", "", "", "*", "+", "?", "+?", "{2}", "{1,2}", "{2,}"])

    return "|".join("".join(piece() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))


class SchemaTest(unittest.TestCase):
    def test_stored_verdicts_in_each_layout(self) -> None:
        for layout in ({}, {"separators": (",", ":")}, {"indent": 2}):
            jobs = [
                {"schema": s, "texts": [spell(v, **layout) for v in good + bad]} for s, good, bad in CASES
            ]
            for (schema, good, bad), answer in zip(CASES, ask_all(jobs)):
                self.assertEqual(
                    answer.get("accepted", answer), [True] * len(good) + [False] * len(bad), schema
                )

    def test_only_json_is_accepted_and_its_whitespace_is_bounded(self) -> None:
        good = [r'"\ud83d\ude00\u00E9\/"', "-0", "1E+10", "[\n" + " " * 40 + "]"]
        bad = [
            r'"\ud83d"',
            r'"\ude00"',
            r'"\x"',
            '"\n"',
            "01",
            "1.",
            ".5",
            "+1",
            "1e999",
            "[1,]",
            '{"a"}',
            "NaN",
        ]
        bad += [" 1", "1 ", "[\n\n]", "[  ]", "[\n" + " " * 41 + "]"]
        self.assertEqual(
            ask(schema={}, texts=good + bad)["accepted"], [True] * len(good) + [False] * len(bad)
        )

    def test_listed_properties_come_in_order_and_alone(self) -> None:
        texts = ['{"b":1,"a":1}', '{"a":1,"b":1}', '{"b":1,"b":1}', '{"c":1}']
        self.assertEqual(
            ask(schema=record(b=INTEGER, a=INTEGER), texts=texts)["accepted"], [True, False, False, False]
        )

    def test_an_escape_cannot_disguise_a_listed_name(self) -> None:
        schema = {**record(a=STRING), "additionalProperties": True}
        self.assertEqual(ask(schema=schema, texts=[r'{"\u0061":1}', '{"b":1}'])["accepted"], [False, True])

    def test_drafts_before_2020(self) -> None:
        schema = {"items": [{**INTEGER, "minimum": 1, "exclusiveMinimum": True}], "additionalItems": NULL}
        self.assertEqual(
            ask(schema=schema, texts=["[2,null]", "[1]", "[2,2]"])["accepted"], [True, False, False]
        )

    def test_a_discriminator_is_written_even_if_it_has_a_default(self) -> None:
        branches = [record(kind={"enum": kinds, "default": kinds[0]}) for kinds in (["a", "b"], ["c"])]
        schema = {"oneOf": branches, "discriminator": {"propertyName": "kind"}}
        answer = ask(schema=schema, texts=['{"kind":"b"}', '{"kind":"c"}', "{}"])
        self.assertEqual(answer.get("accepted", answer), [True, True, False])

    def test_base64_is_padded_unless_a_pattern_says_otherwise(self) -> None:
        data = [b"\xfb\xff\xfe"[:n] for n in range(4)]
        for name, encode in (("base64", base64.b64encode), ("base64url", base64.urlsafe_b64encode)):
            texts = [spell(encode(d).decode()) for d in data] + ['"AA"', '"+-AA"']
            answer = ask(schema={"format": name}, texts=texts)
            self.assertEqual(answer.get("accepted", answer), [True] * 4 + [False] * 2)
        answer = ask(schema={"format": "base64url", "pattern": r"^[\w-]*$"}, texts=['"AA"'])
        self.assertEqual(answer["accepted"], [True])

    def test_random_patterns_agree_with_re(self) -> None:
        rng = random.Random(1)
        values = ["".join(letters) for n in range(5) for letters in itertools.product('ab"', repeat=n)]
        patterns = [random_pattern(rng, 2) for _ in range(300)]
        texts = [spell(value) for value in values]
        answers = ask_all([{"schema": {"pattern": p, "maxLength": 4}, "texts": texts} for p in patterns])
        for pattern, answer in zip(patterns, answers):
            self.assertNotEqual(answer.get("status"), UNSUPPORTED, (pattern, answer))
            accepted = list(itertools.compress(values, answer.get("accepted", [])))
            self.assertEqual(accepted, [value for value in values if re.search(pattern, value)], pattern)

    def test_bounds_agree_with_exact_arithmetic(self) -> None:
        bounds = [-100, -10.5, -1, -0.05, 0, 0.05, 0.5, 1, 9, 10.25, 99, 100]
        wholes, tails = (
            (0, 1, 2, 9, 10, 11, 99, 100, 101, 1000),
            ("", ".0", ".04", ".05", ".050", ".051", ".25", ".5"),
        )
        texts = [f"{sign}{n}{tail}" for sign in ("", "-") for n in wholes for tail in tails]
        texts = [text for text in texts if not re.fullmatch(r"-[0.]+", text)]
        for kind, is_open in itertools.product(("integer", "number"), (False, True)):
            keys = ("exclusiveMinimum", "exclusiveMaximum") if is_open else ("minimum", "maximum")
            pairs = list(itertools.combinations_with_replacement(bounds, 2))
            jobs = [
                {"schema": {"type": kind, **dict(zip(keys, p))}, "texts": texts, "n_samples": 10}
                for p in pairs
            ]
            for pair, answer in zip(pairs, ask_all(jobs)):
                low, high = (Fraction(str(bound)) for bound in pair)
                inside = [
                    t for t in texts if low <= Fraction(t) <= high and (kind == "number" or "." not in t)
                ]
                inside = [t for t in inside if not is_open or Fraction(t) not in (low, high)]
                self.assertEqual(list(itertools.compress(texts, answer.get("accepted", []))), inside, pair)
                for value in map(json.loads, answer.get("samples", [])):
                    self.assertTrue(pair[0] < value < pair[1] if is_open else pair[0] <= value <= pair[1])

    def test_a_fraction_cannot_round_onto_an_exclusive_bound(self) -> None:
        self.assertEqual(json.loads("0.99999999999999999"), 1)
        answer = ask(schema={"exclusiveMaximum": 1}, texts=["0.99999999999999999", "0.9999999999999999"])
        self.assertEqual(answer["accepted"], [False, True])

    def check_failures(self, status: int, cases: list[tuple[Any, str]]) -> None:
        answers = ask_all([{"schema": record(p={"items": schema})} for schema, _ in cases])
        for (schema, keyword), answer in zip(cases, answers):
            self.assertEqual(answer.get("status"), status, (schema, answer))
            self.assertIn(f'"{keyword}" at #/properties/p/items', answer["error"])

    def test_what_cannot_be_enforced_is_refused_by_name_and_path(self) -> None:
        never = [
            "if",
            "contains",
            "patternProperties",
            "dependentRequired",
            "unevaluatedProperties",
            "max_length",
        ]
        patterns = [r"(a)\1", r"\bx", "(?<=a)b", "((?=a)b)", "(?i)a", r"\p{L}", "a[ab]{40}$"]
        cases: list[tuple[Any, str]] = [({keyword: {}}, keyword) for keyword in never]
        cases += [({"pattern": pattern}, "pattern") for pattern in patterns]
        cases += [
            ({"uniqueItems": True}, "uniqueItems"),
            ({"format": "regex"}, "format"),
            ({"multipleOf": 0.01}, "multipleOf"),
            ({"not": NULL}, "not"),
            ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
            ({"oneOf": [record(a=NULL), record(b=NULL)]}, "oneOf"),
            ({"const": "a@b", "not": {"format": "email"}}, "not"),
            ({"minProperties": 2}, "minProperties"),
            ({**record(a=NULL, b=NULL), "maxProperties": 1}, "maxProperties"),
            ({"enum": [[1]], "items": STRING}, "enum"),
            ({"$ref": "other.json"}, "$ref"),
        ]
        self.check_failures(UNSUPPORTED, cases)

    def test_faulty_schemas(self) -> None:
        faults = [
            ("type", "str"),
            ("minLength", -1),
            ("required", True),
            ("properties", {"a": 1}),
            ("enum", 1),
        ]
        faults += [
            ("$ref", "#/$defs/gone"),
            ("pattern", "("),
            ("pattern", "a{2,1}"),
            ("pattern", "[a"),
            ("items", 1),
        ]
        self.check_failures(ARGUMENT, [({keyword: value}, keyword) for keyword, value in faults])
        for schema in (
            False,
            1,
            {"enum": []},
            {**INTEGER, "minimum": 2, "maximum": 1},
            record("a", a={"$ref": "#"}),
        ):
            self.assertEqual(ask(schema=schema).get("status"), ARGUMENT, schema)

    def test_large_schemas_compile_and_exploding_ones_are_refused(self) -> None:
        names = [f"name{i}" for i in range(5000)]
        self.assertEqual(ask(schema={"enum": names}, texts=['"name4999"'])["accepted"], [True])
        wide = record(**{name: {"type": "number"} for name in names})
        self.assertEqual(ask(schema=wide, texts=['{"name7":1,"name4999":2}'])["accepted"], [True])
        chain = {
            name: {"items": {"$ref": f"#/$defs/{after}"}} for name, after in zip(names, names[1:] + names[:1])
        }
        self.assertEqual(
            ask(schema={"$defs": chain, "$ref": "#/$defs/name0"}, texts=["[[[]]]"])["accepted"], [True]
        )
        exploding = {"allOf": [{"anyOf": [{"minimum": i}] * 10} for i in range(15)]}
        self.assertEqual(ask(schema=exploding)["status"], UNSUPPORTED)

    def test_many_listed_names_beside_unlisted_ones(self) -> None:
        names = ["", "é", "è", "éa", "a", *(f"n{i}" for i in range(3000))]
        schema = {"properties": dict.fromkeys(names, NULL), "additionalProperties": INTEGER}
        keys = [*names[:20], "n2999", "ê", "éb", "aa", "n", "n3000", "n01"]
        texts = [spell({key: 1}) for key in keys]
        self.assertEqual(ask(schema=schema, texts=texts)["accepted"], [key not in names for key in keys])
        schema = {"propertyNames": {"enum": names * 2}}
        self.assertEqual(ask(schema=schema, texts=texts)["accepted"], [key in names for key in keys])

    def test_long_unions_whose_branches_are_marked(self) -> None:
        """Work that grew with the square of their number would pass the limit on steps."""
        n = 4000
        base = record("kind", kind={"enum": list(range(n))})
        kinds: list[tuple[Callable[[int], Any], Callable[[int], Any]]] = [
            (lambda i: {"const": f"v{i}", "title": "A value"}, lambda i: f"v{i}"),
            (lambda i: {"enum": [2**60 + i, [i]]}, lambda i: 2**60 + i),
            (lambda i: record(v={"const": 1}, kind={"const": i}), lambda i: {"v": 1, "kind": i}),
            (lambda i: record("id", f"p{i}", id=NULL), lambda i: {"id": None, f"p{i}": 0}),
            (lambda i: {"$ref": "#/$defs/base", **record(kind={"enum": [i]})}, lambda i: {"kind": i}),
            (
                lambda i: record(kind={"const": i}, next={"anyOf": [{"$ref": "#"}, NULL]}),
                lambda i: {"kind": 0, "next": {"kind": i}},
            ),
        ]
        for branch, value in kinds:
            schema = {"oneOf": [*map(branch, range(n)), NULL, {"enum": ["a"]}], "$defs": {"base": base}}
            answer = ask(schema=schema, texts=[spell(value(i)) for i in (0, n - 1, n)])
            self.assertEqual(answer.get("accepted", answer), [True, True, False], branch(0))
            for twin in (branch(7), {"anyOf": [branch(7)]}):
                twice = {**schema, "oneOf": [*schema["oneOf"][:200], twin]}
                self.assertIn("might match several", ask(schema=twice)["error"])

    def test_branches_without_marks_are_few(self) -> None:
        ranges = [{**INTEGER, "minimum": 2 * i, "maximum": 2 * i} for i in range(129)]
        names = [{"const": f"v{i}"} for i in range(500)]
        answer = ask(schema={"oneOf": ranges[:128] + names}, texts=["254", "253", '"v0"'])
        self.assertEqual(answer.get("accepted", answer), [True, False, True])
        self.assertIn("more than 128", ask(schema={"oneOf": ranges})["error"])
        longer = [{**branch, "maxLength": 4} for branch in names]
        by_length = [{**STRING, "minLength": 5 + i, "maxLength": 5 + i} for i in range(128)]
        answer = ask(schema={"oneOf": longer + by_length}, texts=['"v0"', '"abcde"', '"abc"'])
        self.assertEqual(answer.get("accepted", answer), [True, True, False])
        tagged = [record("kind", kind={"const": i}, n={"const": 0}) for i in range(200)]
        named = [record(f"p{i}", "n", n={"const": 1}) for i in range(200)]
        self.assertIn("more than 128", ask(schema={"oneOf": tagged + named})["error"])

    def test_two_long_enums_meet(self) -> None:
        schema = {"allOf": [{"enum": list(range(20_000))}, {"enum": list(map(float, range(19_999, 40_000)))}]}
        answer = ask(schema=schema, texts=["19999", "19998", "20000"])
        self.assertEqual(answer.get("accepted", answer), [True, False, False])

    def test_a_wide_listed_integer_is_exact_or_refused(self) -> None:
        nests: list[Callable[[Any], Any]] = [lambda x: x, lambda x: [{"a": 1}, x], lambda x: {"minimum": x}]
        for nest, wide in itertools.product(nests, (2**53 + 1, 2**63 - 1, -(2**63))):
            answer = ask(schema={"const": nest(wide)}, texts=[spell(nest(wide + i)) for i in (-1, 0, 1)])
            self.assertEqual(answer["accepted"], [False, True, False])
        for nest, wide in itertools.product(nests, (2**64 + 1, -(2**63) - 1, 2.0**53)):
            self.check_failures(
                UNSUPPORTED, [({"const": nest(wide)}, "const"), ({"enum": [nest(wide)]}, "enum")]
            )
        named = record(enum={**INTEGER, "maximum": 2**64 - 1})
        self.assertEqual(ask(schema=named, texts=['{"enum":1}'])["accepted"], [True])

    def test_a_bound_that_is_rounded_onto_a_listed_integer_is_refused(self) -> None:
        least = -(2**63)
        for bound in ({"exclusiveMinimum": least - 1}, {"minimum": least - 1, "exclusiveMinimum": True}):
            for schema in ({"const": least, "not": bound}, {"enum": [least, 0], **bound}):
                self.check_failures(UNSUPPORTED, [(schema, "exclusiveMinimum")])
        exact = {"const": least, "not": {"exclusiveMinimum": least}}
        for schema in (exact, {"const": least, "minimum": least - 1}):
            self.assertEqual(ask(schema=schema, texts=[str(least)])["accepted"], [True])

    def test_wide_bounds_that_move_inwards_prove_no_exclusion(self) -> None:
        point = {"minimum": 2**64 + 1, "maximum": 2**64 + 1}
        halves = [{"maximum": 2**64 + 1}, {"exclusiveMinimum": 2**64}]
        self.check_failures(
            UNSUPPORTED, [({**INTEGER, "not": point}, "not"), ({**INTEGER, "oneOf": halves}, "oneOf")]
        )

    def test_each_limit_is_named(self) -> None:
        for schema, words in [
            ({"allOf": [{"minimum": i} for i in range(64)]}, "more than 64 schemas"),
            ({"pattern": "(" * 129 + ")" * 129}, "deep nesting"),
            ({"pattern": "|".join(f"^{i}$" for i in range(700))}, "600 alternatives"),
            ({"propertyNames": {"enum": ["a" * i for i in range(700)]}}, "600 alternatives or levels"),
            ({"multipleOf": 1001}, "1 to 1000"),
            ({"$defs": {"a" * 512: {}}, "$ref": "#/$defs/" + "a" * 512}, "$ref"),
        ]:
            self.assertIn(words, ask(schema=schema)["error"])


if __name__ == "__main__":
    unittest.main()
