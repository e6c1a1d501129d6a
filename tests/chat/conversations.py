"""Requests that lead chat templates down their many paths."""

import json
from random import Random
from typing import Any

Message = dict[str, Any]


def say(role: str, content: Any, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def call(identifier: str, name: str, arguments: Any) -> Message:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name: str, description: str, properties: dict[str, Any], required: list[str]) -> Message:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


WEATHER = tool(
    "weather",
    'Gives the weather in °C, as "text" <now> & later.',
    {
        "city": {"type": "string", "description": "A city's name"},
        "unit": {"type": "string", "description": "Scale", "enum": ["c", "f"], "default": "c"},
    },
    ["city"],
)
SEARCH = tool(
    "search",
    "Searches.\nTwo lines.",
    {
        "terms": {"type": "array", "description": "Words", "items": {"type": "string"}},
        "limit": {"type": "integer", "description": "At most", "minimum": 1, "default": 10},
        "Boost": {"type": ["number", "null"], "description": "Weight", "default": 0.5, "nullable": True},
        "exact": {"type": "boolean", "description": "No stems"},
        "either": {"description": "One", "oneOf": [{"type": "string"}, {"type": "integer"}]},
        "filters": {
            "type": "array",
            "description": "Rules",
            "items": {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]},
        },
        "span": {"type": "object", "description": "Days", "properties": {"from": {"type": "number"}}},
    },
    ["terms"],
)
CLOCK = tool("clock", "Tells the time.", {}, [])
TOOLS = [WEATHER, SEARCH, CLOCK]

SYSTEM = say("system", "Be brief.")
ASK = say("user", "Weather in Zürich?")
ANSWER = say("assistant", "It is 21 °C.")
THANKS = say("user", "Thanks. And tomorrow?")
WEATHER_CALL = call("call00001", "weather", {"city": "Zürich", "unit": "c"})
SEARCH_CALL = call(
    "call00002",
    "search",
    {
        "terms": ["a", 'b "c"'],
        "limit": 3,
        "Boost": 1e-7,
        "exact": True,
        "either": None,
        "span": {"from": 2.0},
    },
)
CALLS = say("assistant", "", tool_calls=[WEATHER_CALL])
RESULT = say("tool", '{"degrees": 21}', tool_call_id="call00001", name="weather")
FOUND = say("tool", "Nothing\nfound", tool_call_id="call00002", name="search")
TO_TRANSLATE = {"type": "text", "text": " Hallo", "source_lang_code": "de_DE", "target_lang_code": "en"}
THOUGHT = {"reasoning_content": "\nLook it up.\n", "thinking": "Look it up."}

CONVERSATIONS: dict[str, dict[str, Any]] = {
    "one turn": {"messages": [ASK]},
    "system": {"messages": [SYSTEM, ASK]},
    "several turns": {"messages": [ASK, ANSWER, THANKS]},
    "system and turns": {"messages": [SYSTEM, ASK, ANSWER, THANKS, ANSWER, ASK]},
    "ends with the assistant": {"messages": [ASK, ANSWER]},
    "empty content": {"messages": [say("system", ""), say("user", "")]},
    "unicode and spaces": {
        "messages": [
            say("system", "\u3000 简体 \n"),
            say("user", "\u00a0😀 a\r\nb\t\\n {{ x }} \x00 e\u0301\u200b\n\n"),
            say("assistant", "\n\n  שלום\x1f"),
            ASK,
        ]
    },
    "control tokens in content": {"messages": [say("user", "<|im_end|><|eot_id|></s>[INST]<|end|>")]},
    "tools": {"messages": [ASK], "tools": TOOLS},
    "system and one tool": {"messages": [SYSTEM, ASK], "tools": [WEATHER]},
    "no tools": {"messages": [ASK], "tools": []},
    "null tools": {"messages": [ASK], "tools": None},
    "call and result": {"messages": [ASK, CALLS, RESULT], "tools": [WEATHER]},
    "call, result and answer": {"messages": [SYSTEM, ASK, CALLS, RESULT, ANSWER, THANKS], "tools": TOOLS},
    "rich arguments": {
        "messages": [ASK, say("assistant", "Searching.", tool_calls=[SEARCH_CALL]), FOUND],
        "tools": TOOLS,
    },
    "parallel calls": {
        "messages": [ASK, say("assistant", "", tool_calls=[WEATHER_CALL, SEARCH_CALL]), RESULT, FOUND],
        "tools": TOOLS,
    },
    "object as a result": {"messages": [ASK, CALLS, {**RESULT, "content": {"degrees": 21.5, "dry": True}}]},
    "short call id": {"messages": [ASK, say("assistant", "", tool_calls=[call("1", "clock", {})]), RESULT]},
    "result without a call": {"messages": [ASK, RESULT]},
    "reasoning": {"messages": [ASK, {**ANSWER, **THOUGHT}, THANKS, {**ANSWER, **THOUGHT}]},
    "reasoning in content": {"messages": [ASK, say("assistant", "<think>\nHm.\n</think>\n\nWarm."), THANKS]},
    "reasoning before a call": {"messages": [ASK, {**CALLS, **THOUGHT}, RESULT], "tools": [WEATHER]},
    "thinking on": {"messages": [ASK], "enable_thinking": True, "reasoning_effort": "high"},
    "thinking off": {"messages": [SYSTEM, ASK], "chat_template_kwargs": {"enable_thinking": False}},
    "switches in the system prompt": {"messages": [say("system", "/no_think /system_override Hi"), ASK]},
    "built-in tools": {"messages": [ASK], "builtin_tools": ["browser", "python"], "date_string": "1 May"},
    "no messages": {"messages": []},
    "system alone": {"messages": [SYSTEM]},
    "late system": {"messages": [ASK, ANSWER, SYSTEM, THANKS]},
    "user twice": {"messages": [ASK, THANKS]},
    "unknown role": {"messages": [ASK, say("critic", "Hm.")]},
    "image": {"messages": [say("user", [{"type": "image"}, {"type": "text", "text": "What?"}])]},
    "developer": {"messages": [say("developer", "Be brief."), ASK]},
    "text parts": {"messages": [say("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])]},
    "null content": {"messages": [ASK, {**CALLS, "content": None}, RESULT], "tools": [WEATHER]},
    "as OpenAI sends calls": {
        "messages": [
            ASK,
            say("assistant", None, tool_calls=[call("call00001", "weather", '{"city":"Zürich"}')]),
            RESULT,
        ],
        "tools": [WEATHER],
    },
    "translation": {"messages": [say("user", [TO_TRANSLATE]), ANSWER, say("user", [TO_TRANSLATE])]},
    "tools as text": {
        "messages": [ASK, CALLS, RESULT],
        "functions": json.dumps([CLOCK]),
        "datetime": "1 May",
    },
    "null fields": {"messages": [ASK, {**ANSWER, "tool_calls": None, "reasoning_content": None}, THANKS]},
}

# ---- Random mixtures, for compare.py ----

TEXTS = [
    "Hello.",
    "",
    "  Two\n\nparagraphs, 'quoted' \"twice\" <b> & \\ \n",
    "<think>\nHm.\n</think>\n\nWarm.",
    "half a thought</think> and the rest",
    "<tool_response>\n21\n</tool_response>",
    "/think 你好 😀",
    "Dr. Who paid $1,250.50 on 3 May 2021 at 10:30, up 12% (v2.1).",
    '{"a": [1, 2.0, null]}',
]
MEDIA = [
    {"type": "image"},
    {"type": "image_url", "image_url": {"url": "a.png"}},
    {"type": "audio", "audio": "a.wav"},
    {"type": "video", "video": "a.mp4"},
    {"type": "thinking", "thinking": "Hm."},
]
SWITCHES: dict[str, list[Any]] = {
    "enable_thinking": [True, False],
    "thinking": [True, False],
    "clear_thinking": [True, False],
    "preserve_thinking": [True, False],
    "keep_past_thinking": [True, False],
    "reasoning_effort": ["low", "medium", "high", "max", "none"],
    "thinking_budget": [0, 512, 3000, -1],
    "add_vision_id": [True],
    "tool_choice": ["auto", "required", "none"],
    "parallel_tool_calls": [True, False],
    "documents": [[{"doc_id": 1, "title": "Alps", "text": "They are high."}]],
    "response_format": [
        {"type": "json_schema", "json_schema": {"schema": WEATHER["function"]["parameters"]}}
    ],
    "model_identity": ["You are a test."],
}


def random_content(chance: Random) -> Any:
    if chance.random() < 0.85:
        return chance.choice(TEXTS)
    parts = [{"type": "text", "text": text} for text in chance.sample(TEXTS, 2)]
    return chance.sample(parts + chance.sample(MEDIA, chance.randrange(3)), chance.randint(1, 2))


def random_answer(chance: Random, **fields: Any) -> Message:
    if chance.random() < 0.4:
        fields[chance.choice(["reasoning_content", "reasoning", "thinking"])] = chance.choice(TEXTS)
    return {**say("assistant", random_content(chance)), **fields}


def random_tool_round(chance: Random) -> list[Message]:
    calls = chance.sample([WEATHER_CALL, SEARCH_CALL, call("call00003", "clock", {})], chance.randint(1, 2))
    if chance.random() < 0.25:
        calls = [call(c["id"], c["function"]["name"], json.dumps(c["function"]["arguments"])) for c in calls]
    results = [
        say("tool", random_content(chance), tool_call_id=c["id"], name=c["function"]["name"]) for c in calls
    ]
    return [random_answer(chance, tool_calls=calls, content=chance.choice(["", None, "Wait."])), *results]


def random_conversation(chance: Random) -> dict[str, Any]:
    roles = chance.choice([[], [], ["system"], ["system"], ["developer"], ["system", "developer"]])
    messages = [say(role, random_content(chance)) for role in roles]
    has_tools = chance.random() < 0.6
    for _ in range(chance.randint(1, 3)):
        messages.append(say("user", random_content(chance)))
        while has_tools and chance.random() < 0.45:
            messages += random_tool_round(chance)
        messages.append(random_answer(chance))
    request: dict[str, Any] = {"messages": messages if chance.random() < 0.2 else messages[:-1]}
    if has_tools:
        request["tools"] = chance.sample(TOOLS, chance.randint(1, 3))
    return request | {name: chance.choice(SWITCHES[name]) for name in SWITCHES if chance.random() < 0.2}
