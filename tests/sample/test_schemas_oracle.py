"""Random walks through the grammars of schemas, judged by the jsonschema package."""

from __future__ import annotations

import importlib
import json
import random
import sys
import unittest
from typing import Any

from sample.probe import ask_all
from sample.schema_cases import CASES

try:
    import jsonschema

    for checker in ("fqdn", "isoduration", "rfc3339_validator", "rfc3986_validator"):
        importlib.import_module(checker)  # without it, jsonschema lets any string pass for its formats
except ImportError as absent:
    print(f"skipped: {sys.executable} lacks {absent.name}")
    sys.exit(77)

SCALARS = [None, True, 0, 1, 1.0, 2.5, -3, "", "a", "ab", "b"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def is_valid(schema: Any, value: Any) -> bool:
    kind = jsonschema.Draft202012Validator
    return kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(value)


def random_schema(rng: random.Random, depth: int) -> Any:
    """Keywords in any company, so that they meet in ways that nobody would write."""
    if rng.random() < 0.05:
        return rng.random() < 0.7

    def inner() -> Any:
        return random_schema(rng, depth - 1)

    def names() -> list[str]:
        return rng.sample("abc", rng.randint(0, 2))

    makers: dict[str, Any] = {
        "enum": lambda: rng.sample(SCALARS, 4),
        "const": lambda: rng.choice(SCALARS),
        "multipleOf": lambda: rng.randint(1, 4),
        "pattern": lambda: rng.choice(["^a", "b", "^[a-c]*$"]),
        "required": names,
    }
    for side in ("min", "max"):
        makers[f"{side}imum"] = makers[f"exclusive{side.title()}imum"] = lambda: rng.choice(
            [-3, 0, 0.1, 1, 2.5, 70]
        )
        for what in ("Length", "Items", "Properties"):
            makers[side + what] = lambda: rng.randrange(4)
    nested: dict[str, Any] = dict.fromkeys(("items", "additionalProperties", "propertyNames", "not"), inner)
    nested.update({key: lambda: [inner(), inner()] for key in ("allOf", "anyOf", "oneOf", "prefixItems")})
    nested["properties"] = lambda: {name: rng.choice([inner(), inner(), {"$ref": "#"}]) for name in names()}
    keys = rng.sample(list(makers), rng.randint(0, 2))
    keys += rng.sample([*nested, "properties", "properties", "oneOf"], rng.randint(0, 2) * (depth > 0))
    schema = {key: {**makers, **nested}[key]() for key in keys}
    return {**schema, "type": rng.sample(TYPES, rng.randint(1, 2))} if rng.random() < 0.5 else schema


def random_union(rng: random.Random) -> Any:
    """Branches that differ, or nearly do, in the ways that spare them a test against each other."""

    def listing() -> Any:
        values = [*SCALARS, [1], [1.0], {"a": 1}, -0.0, *range(2, 9)]
        return rng.choice([{"const": rng.choice(values)}, {"enum": rng.sample(values, 2)}])

    def record() -> Any:
        names = rng.sample("abcd", rng.randint(1, 2))
        schema = {
            "type": "object",
            "properties": {name: listing() if rng.random() < 0.7 else {} for name in names},
            "required": rng.sample([*names, "e"], rng.randint(1, 2)),
        }
        extras = [{}] * 6 + [{"additionalProperties": listing()}, {"anyOf": [{"required": ["a"]}, {}]}]
        return {key: value for key, value in schema.items() if rng.random() < 0.9} | rng.choice(extras)

    def branch() -> Any:
        return rng.choice([listing, listing, record, record, record, lambda: {"$ref": "#/$defs/shared"}])()

    context = rng.choice([{}, {}, {"type": "object"}, record(), listing()])
    shared = rng.choice([record(), {"anyOf": [record(), listing()]}, random_schema(rng, 0)])
    return {**context, "oneOf": [branch() for _ in range(rng.randint(2, 4))], "$defs": {"shared": shared}}


class OracleTest(unittest.TestCase):
    def count_valid_samples(self, schemas: list[Any], n_samples: int) -> list[int]:
        answers = ask_all([{"schema": schema, "n_samples": n_samples} for schema in schemas])
        for schema, answer in zip(schemas, answers):
            for text in answer.get("samples", []):
                self.assertTrue(is_valid(schema, json.loads(text)), (schema, text))
        return [len(answer.get("samples", [])) for answer in answers]

    def test_the_stored_verdicts_are_the_oracles(self) -> None:
        for schema, good, bad in CASES:
            verdicts = [is_valid(schema, value) for value in good + bad]
            self.assertEqual(verdicts, [True] * len(good) + [False] * len(bad), schema)

    def test_samples_of_the_stored_schemas_are_valid(self) -> None:
        self.assertGreater(min(self.count_valid_samples([schema for schema, _, _ in CASES], 200)), 50)

    def test_samples_of_random_schemas_are_valid(self) -> None:
        rng = random.Random(1)
        counts = self.count_valid_samples([random_schema(rng, 3) for _ in range(3000)], 10)
        self.assertGreater(sum(counts), 10_000)

    def test_samples_of_random_unions_match_one_branch(self) -> None:
        rng = random.Random(1)
        counts = self.count_valid_samples([random_union(rng) for _ in range(3000)], 10)
        self.assertGreater(sum(counts), 5000)


if __name__ == "__main__":
    unittest.main()
