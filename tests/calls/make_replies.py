"""Writes replies.json: how real templates, run by transformers, spell an assistant's messages.

Usage: make_replies.py FOLDER...    (with the templates that MODELS names; needs transformers and jinja2)

A reply is what a template writes for the last message of a conversation. A prompt is what it writes for a
conversation in the form that its makers document, and is stored beside the form that an OpenAI client sends.
"""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "chat"))

from conversations import Message, call, say, tool
from make_answers import fingerprint
from oracle import NOW, TRANSFORMERS


@dataclass
class Model:
    format: str  # the template in templates/ that stands in for it
    turn: str  # what a reply follows
    end: str = "</s>"
    is_parallel: bool = True
    has_preamble: bool = False  # content before calls
    has_ids: bool = False
    takes_strings: bool = False  # for arguments
    no_content: str | None = ""
    reasoning_key: str = "reasoning_content"


CHATML = {"turn": "<|im_start|>assistant\n", "end": "<|im_end|>", "has_preamble": True}
LLAMA = {"turn": "<|end_header_id|>\n\n", "end": "<|eot_id|>", "is_parallel": False}
DEEPSEEK = {"turn": "<｜Assistant｜>", "end": "<｜end▁of▁sentence｜>"}
MODELS = {
    "Qwen-Qwen2.5-7B-Instruct": Model("qwen", **CHATML),
    "Qwen-Qwen3-0.6B": Model("qwen", **CHATML),
    "Qwen3-Coder": Model("qwen-tags", **CHATML),
    "Qwen3.5-4B": Model("qwen-tags", **CHATML),
    "meta-llama-Llama-3.1-8B-Instruct": Model("llama", **LLAMA),
    "meta-llama-Llama-3.2-3B-Instruct": Model("llama", **LLAMA),
    "google-gemma-4-31B-it": Model("gemma", "<|turn>model\n", "<turn|>"),
    "openai-gpt-oss-120b": Model(
        "gpt-oss", "<|end|><|start|>assistant", "<|return|>", False, reasoning_key="thinking"
    ),
    "mistralai-Mistral-Nemo-Instruct-2407": Model("mistral-nemo", "[/INST]", has_ids=True),
    "Mistral-Small-3.2-24B-Instruct-2506": Model("mistral", "[/INST]", has_ids=True),
    "mistralai-Ministral-3-14B-Reasoning-2512": Model(
        "mistral", "[/INST]", has_preamble=True, reasoning_key=""
    ),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": Model("deepseek-r1", **DEEPSEEK, no_content=None),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": Model(
        "deepseek-r1", **DEEPSEEK, is_parallel=False, no_content=None, takes_strings=True
    ),
    "deepseek-ai-DeepSeek-V3.1": Model("deepseek-v3.1", **DEEPSEEK, has_preamble=True),
}


def described(**schemas: Message) -> Message:
    return {name: {**schema, "description": name} for name, schema in schemas.items()}


STRING = {"type": "string"}
SPAN = {"type": "object", "properties": {"to": {"type": "number"}, "from": {"type": "number"}}}
WRITE = described(path=STRING, Text=STRING, mode={**STRING, "enum": ["644", "true"]})
SEARCH = described(
    terms={"type": "array", "items": STRING},
    limit={"type": "integer"},
    exact={"type": "boolean"},
    note={"anyOf": [STRING, {"type": "null"}]},
    span=SPAN,
)
TOOLS = [
    tool("write", "Writes.", WRITE, ["path"]),
    tool("search", "Finds.", SEARCH, []),
    tool("now", "Tells.", {}, []),
]

CODE = '  if (a < b) {\n\tputs("é\\n😀");\n} // </parameter> ``` [1]\n'
WRITING = call("call00001", "write", {"path": "12", "Text": CODE, "mode": "true"})
FINDING = call(
    "call00002",
    "search",
    {"terms": ['a "b"', "}]"], "limit": -3, "exact": True, "note": None, "span": {"to": 2.5, "from": 0}},
)
NOTING = call("call00003", "search", {"terms": [], "note": "nullable"})
TELLING = call("call00004", "now", {})
THOUGHT = "Is 1 < 2?\n\nYes."
MESSAGES: list[Message] = [
    {"content": "It is <b>21 °C</b> [sic].\n\n{Warm}"},
    {"content": "Warm.", "reasoning_content": THOUGHT},
    {"tool_calls": [WRITING]},
    {"tool_calls": [FINDING], "reasoning_content": THOUGHT},
    {"tool_calls": [TELLING], "content": "One moment."},
    {"tool_calls": [NOTING, TELLING, NOTING]},
]
ASK = say("user", "Go.")


def render(source: str, messages: list[Message], add_generation_prompt: bool, **variables: Any) -> str:
    variables.update(bos_token="<s>", eos_token="</s>", strftime_now=NOW.strftime, tools=TOOLS)
    template = TRANSFORMERS.from_string(source)
    return template.render(variables, messages=messages, add_generation_prompt=add_generation_prompt)


def with_strings(calls: list[Message]) -> list[Message]:
    return [call(c["id"], c["function"]["name"], json.dumps(c["function"]["arguments"])) for c in calls]


def as_documented(message: Message, model: Model) -> Message:
    result = say("assistant", message.get("content", model.no_content))
    if calls := message.get("tool_calls"):
        result["tool_calls"] = with_strings(calls) if model.takes_strings else calls
    if (thought := message.get("reasoning_content")) and model.reasoning_key:
        result[model.reasoning_key] = thought
    elif thought:
        result["content"] = [
            {"type": "thinking", "thinking": thought},
            {"type": "text", "text": result["content"]},
        ]
    return result


def reply_case(source: str, model: Model, message: Message) -> Message:
    """The reply begins where the prompt ends, or at the turn's start if past turns are spelled apart."""
    thinks = "reasoning_content" in message
    prompt = render(source, [ASK], True, enable_thinking=thinks)
    whole = render(source, [ASK, as_documented(message, model)], False, enable_thinking=thinks)
    opening = prompt[prompt.rindex(model.turn) + len(model.turn) :]
    reply = whole[len(prompt) - len(opening) :]
    begins = "closed" if "</think>" in opening or "<channel|>" in opening else "open" if opening else ""
    if reply.startswith(opening):
        reply = reply.removeprefix(opening)
    elif begins == "open":  # R1 drops past reasoning, but a reply must close what its prompt opened
        reply = f"{THOUGHT}\n</think>\n\n{reply}"
    for end in (model.end, "<|call|>", "<|tool_response>"):
        reply = reply.split(end)[0]
    calls = [
        {**c["function"], **({"id": c["id"]} if model.has_ids else {})} for c in message.get("tool_calls", [])
    ]
    parsed = {"reasoning": THOUGHT if THOUGHT in reply else "", "content": message.get("content", "")}
    variables = {"enable_thinking": thinks, "begins": begins}
    return {"variables": variables, "reply": reply, "message": {**parsed, "calls": calls}}


def suits(message: Message, model: Model) -> bool:
    n_calls = len(message.get("tool_calls", []))
    return (n_calls < 2 or model.is_parallel) and (
        not n_calls or "content" not in message or model.has_preamble
    )


ANSWERED, CALLED = MESSAGES[1], MESSAGES[3]
RESULT = say("tool", "Nothing.", tool_call_id="call00002")
AS_SENT = [
    say("developer", [{"type": "text", "text": "Be brief."}]),
    ASK,
    say("assistant", **ANSWERED, tool_calls=[], refusal=None),
    say("user", [{"type": "text", "text": "Again."}]),
    say(
        "assistant",
        None,
        reasoning_content=THOUGHT,
        tool_calls=[
            {**c, "function": dict(sorted(c["function"].items()))} for c in with_strings(CALLED["tool_calls"])
        ],
    ),
    RESULT,
]


def prompt_fingerprint(source: str, model: Model) -> str | None:
    answered, called = as_documented(ANSWERED, model), as_documented(CALLED, model)
    messages = [say("system", "Be brief."), ASK, answered, say("user", "Again."), called, RESULT]
    return fingerprint(render(source, messages, True))


def main() -> None:
    rows = []
    for name, model in MODELS.items():
        path = next(p for folder in sys.argv[1:] if (p := Path(folder, name + ".jinja")).exists())
        source = path.read_text("utf-8")
        cases = [reply_case(source, model, message) for message in MESSAGES if suits(message, model)]
        lines = ",\n".join("  " + json.dumps(case, ensure_ascii=False) for case in cases)
        about = {"template": name, "format": model.format, "prompt": prompt_fingerprint(source, model)}
        rows.append(f'{json.dumps(about)[:-1]}, "replies": [\n{lines}]}}')
    models = ",\n".join(rows)
    text = f'{{"tools": {json.dumps(TOOLS)},\n"as_sent": {json.dumps(AS_SENT)},\n"models": [\n{models}]}}\n'
    Path(__file__).with_name("replies.json").write_text(text, "utf-8")


if __name__ == "__main__":
    main()
