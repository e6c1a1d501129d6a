"""Schemas, each with values that must be accepted and values that must not. The default suite holds the
grammars to these verdicts, and the slow one holds the verdicts to the jsonschema package."""

from __future__ import annotations

from typing import Any

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}


def record(*required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


def formatted(name: str, **more: Any) -> dict[str, Any]:
    return {"type": "string", "format": name, **more}


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
PETS = {
    "$defs": {
        "Cat": record("name", kind={"const": "cat", "default": "cat"}, name=STRING),
        "Dog": record("name", kind={"const": "dog", "default": "dog"}, name=STRING),
    },
    "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
    "discriminator": {"propertyName": "kind"},
}

CASES: list[tuple[Any, list[Any], list[Any]]] = [
    ({}, [None, True, -1.5e-7, "é\n\0", [1, [{}]], {"a": {"": []}}], []),
    (True, [0], []),
    ({"type": "object", "title": "T", "x-order": 1}, [{}, {"a": 1, "b": [2]}], [[], 1]),
    ({"type": ["integer", "null"]}, [0, -12, 2**64, None], [1.5, "1", False]),
    ({"type": "boolean"}, [True, False], [0]),
    (
        {"enum": [1, 0.25, 'a"\n', None, [1, {"b": []}], {}]},
        [1, 0.25, 'a"\n', None, [1, {"b": []}], {}],
        [2, "a", []],
    ),
    ({"type": "string", "enum": ["a", "bcd", 1], "minLength": 2}, ["bcd"], ["a", 1]),
    ({"allOf": [{"enum": [1, 2, 3, 4]}, {"enum": [2.0, 3, 4]}], "maximum": 3}, [2, 3], [1, 4]),
    ({"const": "日本"}, ["日本"], ["日"]),
    ({**STRING, "minLength": 2, "maxLength": 3}, ["ab", "😀😀😀", '\n"\\'], ["😀", "abcd"]),
    ({**STRING, "maxLength": 10**12}, ["", "abc"], [1]),
    (
        {**STRING, "pattern": "^[a-z]+$", "minLength": 2, "maxLength": 255},
        ["ab", "a" * 255],
        ["a", "a" * 256, "aB"],
    ),
    ({**STRING, "pattern": r'^.?"\d\\'}, ['a"1\\b'], ['"1']),
    ({**STRING, "pattern": PYDANTIC_DECIMAL}, ["-1.5", ".5", "007"], ["", "+", "1e3"]),
    ({**STRING, "pattern": r"^(?=.*\d)(?=.*[A-Z]).{4,8}$"}, ["a1Bc"], ["a1bc", "A1", "A1aaaaaaa"]),
    (formatted("email", pattern=ZOD_EMAIL, maxLength=254), ["a.b+c@example.org"], ["a..b@example.org", "a"]),
    (
        formatted("date"),
        ["2024-02-29", "2000-02-29", "1999-12-31"],
        ["2023-02-29", "1900-02-29", "2024-04-31"],
    ),
    (formatted("time"), ["23:59:59Z", "01:02:03.456+05:30"], ["24:00:00Z", "12:00"]),
    (formatted("date-time"), ["2024-02-29T12:00:00Z"], ["2024-02-29", "2024-13-01T12:00:00Z"]),
    (formatted("duration"), ["P1Y2M3DT4H5M6S", "PT30M", "P2W"], ["P", "1D"]),
    (formatted("hostname"), ["example.org", "a-b.c1"], ["-a.org", "a..b"]),
    (formatted("idn-hostname"), ["a--b.org", "abc--d.org"], ["ab--c.org", "a.xn--a"]),
    (formatted("ipv4"), ["0.0.0.0", "192.0.2.255"], ["1.2.3.256", "01.2.3.4"]),
    (
        formatted("ipv6"),
        ["::", "::1", "2001:db8::8:1", "1:2:3:4:5:6:7:8", "1::"],
        ["1::2::3", "1:2:3:4:5:6:7"],
    ),
    (formatted("uuid"), ["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    (formatted("uri"), ["https://example.org:80/a%20b?c=d#e", "urn:isbn:1", "file:///a"], ["a b", "/a"]),
    (formatted("uri", minLength=1, maxLength=2083), ["a:" + "b" * 2081], ["a:" + "b" * 2082]),
    ({"pattern": "^(a|b+-ccc)+$", "maxLength": 6}, ["ab-ccc", "bb-ccc", "a" * 6], ["abb-ccc", "a" * 7]),
    (formatted("file-path"), ["a b/c"], [1]),
    (formatted("uri-reference"), ["../a?b", "#c", "https://example.org"], ["a b"]),
    ({**INTEGER, "format": "int32", "minimum": -5, "exclusiveMaximum": 120}, [-5, 0, 119], [-6, 120]),
    ({**INTEGER, "multipleOf": 15, "allOf": [{"multipleOf": 6}]}, [0, 30, -990], [15, 6]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [0.001, 1, 1.0], [0, 0.0, -0.5, 1.01]),
    ({"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.1000001}, [0.10000005], [0.1]),
    ({**INTEGER, "minimum": 1e30}, [2 * 10**30], [10**30]),
    (
        {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
        [[1, 2], [1, 2, 3]],
        [[1], [1] * 4, [1, ""]],
    ),
    ({"type": "array", "maxItems": 0, "uniqueItems": True}, [[]], [[1]]),
    (
        {"prefixItems": [INTEGER, STRING], "items": NULL, "minItems": 1},
        [[1], [1, ""], [1, "", None]],
        [[], [1, "", 2]],
    ),
    ({"prefixItems": [INTEGER, STRING], "items": False}, [[], [1, ""]], [[1, "", 2], [""]]),
    (
        record("b", a=INTEGER, b=STRING, c=NULL),
        [{"b": ""}, {"a": 1, "b": ""}, {"b": "", "c": None}, {"a": 1, "b": "", "c": None}],
        [{}, {"a": 1}, {"b": 1}],
    ),
    ({**record(a=NULL, b=NULL, c=False), "minProperties": 1}, [{"a": None}, {"b": None}], [{}, {"c": 1}]),
    (record("unlisted", a=NULL), [{"unlisted": [1]}], [{"a": None}]),
    (
        {**record(ab=STRING), "additionalProperties": INTEGER},
        [{"ab": "", "a": 1, "abc": 2}, {"b": 1}],
        [{"ab": 1}, {"a": ""}],
    ),
    (
        {"type": "object", "propertyNames": {"enum": ["x", "y"]}, "maxProperties": 1},
        [{}, {"y": 1}],
        [{"z": 1}, {"x": 1, "y": 1}],
    ),
    ({"anyOf": [STRING, NULL, {"not": {}}], "maxLength": 1}, ["a", None], ["ab", 1]),
    (
        {**record(a=NULL, b=NULL), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": None}, {"b": None}],
        [{}],
    ),
    (
        {"allOf": [record("a", a={"minimum": 1}), record("b", a={**INTEGER, "maximum": 2}, b=STRING)]},
        [{"a": 2, "b": ""}],
        [{"a": 3, "b": ""}, {"a": 0, "b": ""}, {"a": 1}],
    ),
    (
        {"allOf": [{**record(a=NULL), "additionalProperties": False}, record(b=NULL)]},
        [{"a": None}],
        [{"b": None}],
    ),
    (
        PETS,
        [{"kind": "cat", "name": ""}, {"kind": "dog", "name": ""}],
        [{"name": ""}, {"kind": "cow", "name": ""}],
    ),
    (
        {"oneOf": [record("a", a=NULL), record("b", b=NULL), STRING]},
        [{"a": None}, ""],
        [{"a": None, "b": None}],
    ),
    ({**INTEGER, "oneOf": [{"maximum": 0}, {"exclusiveMinimum": 5}]}, [0, 6], [5]),
    (
        record("v", v=INTEGER, next={"anyOf": [{"$ref": "#"}, NULL]}),
        [{"v": 1, "next": {"v": 2, "next": None}}],
        [{"v": 1, "next": {}}],
    ),
    ({"definitions": {"a/b c": STRING}, "$ref": "#/definitions/a~1b%20c", "maxLength": 1}, ["a"], ["ab", 1]),
]
