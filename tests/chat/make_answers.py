"""Writes language.json and templates.json: what jinja2 renders, in transformers' chat environment.

Usage: make_answers.py FOLDER_OF_TEMPLATES    (needs transformers and jinja2)
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import language_cases
from conversations import CONVERSATIONS
from oracle import render, render_chat


def fingerprint(prompt: str | None) -> str | None:
    """32-bit FNV-1a."""
    if prompt is None:
        return None
    state = 0x811C9DC5
    for byte in prompt.encode():
        state = (state ^ byte) * 0x01000193 % 2**32
    return f"{state:08x}"


def write(name: str, tables: dict[str, dict[str, Any]]) -> None:
    """One row of each table to a line."""
    parts = []
    for title, table in tables.items():
        rows = ",\n".join(f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in table.items())
        parts.append(f'"{title}": {{\n{rows}\n}}')
    Path(__file__).with_name(name).write_text("{" + ",\n".join(parts) + "}\n")


def main() -> None:
    variables = language_cases.VARIABLES
    outputs = {source: render(source, variables) for source in language_cases.TEMPLATES}
    write("language.json", {"variables": variables, "outputs": outputs})

    fingerprints = {
        path.name: [fingerprint(render_chat(path.read_text("utf-8"), r)) for r in CONVERSATIONS.values()]
        for path in sorted(Path(sys.argv[1]).glob("*.jinja"))
    }
    write("templates.json", {"requests": CONVERSATIONS, "fingerprints": fingerprints})


if __name__ == "__main__":
    main()
