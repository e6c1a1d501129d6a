"""Writes language.json and templates.json: what jinja2 renders, in transformers' chat environment.

Usage: make_answers.py FOLDER_OF_TEMPLATES    (needs transformers and jinja2)
"""

from __future__ import annotations

import copy
import json
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import language_cases
from conversations import CONVERSATIONS
from jinja2 import Template
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

NOW = datetime.fromtimestamp(1709622489, timezone.utc).replace(tzinfo=None)  # as in render.h


def render(source: str, request: dict[str, Any], mutable: bool = False) -> str | None:
    """None if the template fails."""
    variables = copy.deepcopy({**request, **request.get("chat_template_kwargs", {})})
    variables.update(add_generation_prompt=True, bos_token="<s>", eos_token="</s>", strftime_now=NOW.strftime)
    try:
        template: Template = (SandboxedEnvironment().from_string if mutable else _compile_jinja_template)(
            source
        )
        return template.render(variables)
    except Exception:
        return None


def rewrite(request: dict[str, Any], arguments_too: bool) -> dict[str, Any]:
    """The rewrites that docs/chat-templates.md describes."""
    request = copy.deepcopy(request)
    for message in request["messages"]:
        content = message.get("content")
        if message["role"] == "developer":
            message["role"] = "system"
        if content is None and message["role"] == "assistant":
            message["content"] = ""
        if isinstance(content, list) and all(part["type"] == "text" for part in content):
            message["content"] = "\n".join(part["text"] for part in content)
        for call in message.get("tool_calls", []) if arguments_too else []:
            if isinstance(call["function"]["arguments"], str):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return request


def render_chat(source: str, request: dict[str, Any]) -> str | None:
    attempts = (render(source, form) for form in [request, rewrite(request, True), rewrite(request, False)])
    return next((prompt for prompt in attempts if prompt is not None), None)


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
    outputs |= {source: render(source, variables, mutable=True) for source in language_cases.MUTATIONS}
    write("language.json", {"variables": variables, "outputs": outputs})

    fingerprints = {
        path.name: [fingerprint(render_chat(path.read_text("utf-8"), r)) for r in CONVERSATIONS.values()]
        for path in sorted(Path(sys.argv[1]).glob("*.jinja"))
    }
    write("templates.json", {"requests": CONVERSATIONS, "fingerprints": fingerprints})


if __name__ == "__main__":
    main()
