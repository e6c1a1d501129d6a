"""What jinja2 renders in transformers' chat environment. Needs transformers and jinja2."""

from __future__ import annotations

import copy
import functools
import json
from datetime import datetime, timezone
from typing import Any

from jinja2 import Environment, Template
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import (
    _alias_reasoning_fields,
    _compile_jinja_template,
    _normalize_chat_messages,
)

NOW = datetime.fromtimestamp(1709622489, timezone.utc).replace(tzinfo=None)  # as in render.h

TRANSFORMERS: Environment = _compile_jinja_template("").environment

# The same, with what docs/chat-templates.md allows for templates of other runtimes.
EXTENDED = TRANSFORMERS.overlay(extensions=["jinja2.ext.do"])
EXTENDED.is_safe_attribute = SandboxedEnvironment().is_safe_attribute
EXTENDED.filters = TRANSFORMERS.filters | {"from_json": json.loads, "fromjson": json.loads}


@functools.lru_cache(maxsize=2)
def compiled(environment: Environment, source: str) -> Template | None:
    try:
        return environment.from_string(source)
    except Exception:
        return None


def render_in(environment: Environment, source: str, request: dict[str, Any]) -> str | None:
    """None if the template fails."""
    template = compiled(environment, source)
    variables = copy.deepcopy({**request, **request.get("chat_template_kwargs", {})})
    variables.update(add_generation_prompt=True, bos_token="<s>", eos_token="</s>", strftime_now=NOW.strftime)
    try:
        return template.render(variables) if template else None
    except Exception:
        return None


def render(source: str, request: dict[str, Any]) -> str | None:
    prompt = render_in(TRANSFORMERS, source, request)
    return prompt if prompt is not None else render_in(EXTENDED, source, request)


def normalize(request: dict[str, Any]) -> dict[str, Any]:
    """What transformers does to messages before a template sees them."""
    return {**request, "messages": _alias_reasoning_fields(_normalize_chat_messages(request["messages"]))}


def rewrite(request: dict[str, Any], arguments_too: bool) -> dict[str, Any]:
    """The rewrites that docs/chat-templates.md describes."""
    request = copy.deepcopy(normalize(request))
    for message in request["messages"]:
        content = message.get("content")
        if message["role"] == "developer":
            message["role"] = "system"
        if content is None and message["role"] == "assistant":
            message["content"] = ""
        if isinstance(content, list) and all(part.get("type") == "text" for part in content):
            message["content"] = "\n".join(part["text"] for part in content)
        for call in message.get("tool_calls", []) if arguments_too else []:
            function = call.get("function", {})
            if isinstance(function.get("arguments"), str):
                function["arguments"] = json.loads(function["arguments"] or "{}")
    return request


def render_chat(source: str, request: dict[str, Any]) -> str | None:
    """Tries the request as transformers does, then as it is, and then rewritten."""
    forms = [normalize(request), request, rewrite(request, True), rewrite(request, False)]
    prompts = (render(source, form) for i, form in enumerate(forms) if form not in forms[:i])
    return next((prompt for prompt in prompts if prompt is not None), None)
