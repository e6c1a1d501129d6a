"""The jobs that growth.py measures. Each makes its work from a size, and may write files in a folder."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from adapters.cases import CASE_BY_NAME, PREFIX, stored, write_adapter
from cli.tiny import LLAMA, tiny_model
from models.checkpoints import stored_shapes, write_checkpoint, write_json, write_safetensors
from models.variants import BY_NAME
from quantize.tiny import Tensor, load
from serve.server import CHAT, COMPLETIONS, HELLO

from support.programs import Argument, run, testdata

STRING = {"type": "string"}
SHORT_MEMORY = ("-c", 64, "--context-shift")  # attention then costs each token the same


@dataclass(frozen=True)
class Command:
    arguments: list[Argument]


@dataclass(frozen=True)
class Requests:
    path: str
    bodies: list[dict[str, Any]]
    flags: tuple[Argument, ...] = ()
    model: Path = LLAMA
    n_at_once: int = 1
    status: int = 200


@dataclass(frozen=True)
class Job:
    name: str
    usual_size: int
    make: Callable[[int, Path], Command | Requests]
    factors: tuple[int, ...] = (1, 10, 100)


def written(path: Path, text: str) -> Path:
    path.write_text(text)
    return path


def repeated(text: str, length: int) -> str:
    return (text * (length // len(text) + 1))[:length]


def prose(length: int) -> str:
    return repeated(testdata("text/wikitext-2-test.txt").read_text(), length)


def names(n: int) -> list[str]:
    return [f"name_{i}" for i in range(n)]


# ---- Files ----


def copy_gguf(kind: str, n: int, folder: Path) -> Command:
    model = load(LLAMA)
    if kind == "keys":
        model.keys |= {f"general.{name}": 1 for name in names(n)}
    else:
        model.tensors |= {name: Tensor((8,)) for name in names(n)}
    return Command(["quantize", model.save(folder / "in.gguf"), folder / "out.gguf", "F16"])


def run_layers(n: int, folder: Path) -> Command:
    model = load(tiny_model("qwen3"))
    layer = {name[6:]: tensor for name, tensor in model.tensors.items() if name.startswith("blk.0.")}
    model.tensors |= {f"blk.{i}.{name}": tensor for i in range(n) for name, tensor in layer.items()}
    model.keys["qwen3.block_count"] = n
    return Command(["infer", "-m", model.save(folder / "in.gguf"), "-p", "a", "-n", 1])


def run_adapter(n: int, folder: Path) -> Command:
    """Each matrix has its own item in `alpha_pattern`."""
    case, shapes = CASE_BY_NAME["qwen3"], {}
    for name, shape in stored(case)[1].items():
        if ".layers.0.self_attn." in name:
            shapes |= {name.replace(".0.", f".{layer}."): shape for layer in range(n // 4)}
    alphas = {name.removeprefix(PREFIX).split(".lora_")[0]: 4 for name in shapes}
    adapter = write_adapter(folder / "in", case, {"alpha_pattern": alphas}, shapes)
    return Command([*run_layers(n // 4, folder).arguments, "--lora", adapter])


def import_experts(n: int, folder: Path) -> Command:
    """As in large mixtures, a layer has hundreds of tensors and a shard the next 1,000 by name."""
    variant = dataclasses.replace(BY_NAME["qwen3moe"], n_shards=1)
    n_layers, shapes = n // 300, {}
    for name, shape in stored_shapes(variant).items():
        shape = [100, 64] if name.endswith("mlp.gate.weight") else shape
        shape = [2 if size == 32 else size for size in shape] if ".experts." in name else shape
        name = name.replace("layers.0.", "layers.{0}.").replace("experts.0.", "experts.{1}.")
        if name.count("{") == ("layers" in name) + ("experts" in name):
            places = itertools.product(range(n_layers), range(100 if "experts" in name else 1))
            shapes |= {name.format(*place): shape for place in places}
    sizes = {"num_hidden_layers": n_layers, "num_experts": 100, "moe_intermediate_size": 2}
    checkpoint = write_checkpoint(folder / "in", variant, sizes)
    (checkpoint / "model.safetensors").unlink()
    shard_of = {name: f"{i // 1000}.safetensors" for i, name in enumerate(sorted(shapes))}
    for shard, held in itertools.groupby(shard_of, shard_of.get):
        write_safetensors(checkpoint / shard, variant, {name: shapes[name] for name in held})
    write_json(checkpoint / "model.safetensors.index.json", {"weight_map": shard_of})
    return Command(["quantize", checkpoint, folder / "out.gguf", "F16"])


def import_vocabulary(are_special: bool, n: int, folder: Path) -> Command:
    variant = BY_NAME["qwen3"]
    shapes = {k: [n + 288, 64] if v[0] == 288 else v for k, v in stored_shapes(variant).items()}
    checkpoint = write_checkpoint(folder / "in", variant, {"vocab_size": n + 288}, shapes)
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    first = len(tokenizer["model"]["vocab"]) + len(tokenizer["added_tokens"])
    for token in range(first, first + n):
        if are_special:
            tokenizer["added_tokens"].append({"id": token, "content": f"<|r{token}|>", "special": True})
        else:
            word = str(token - first + 10)
            tokenizer["model"]["vocab"][word] = token
            tokenizer["model"]["merges"].append(f"{word[:-1]} {word[-1]}")
    write_json(checkpoint / "tokenizer.json", tokenizer)
    return Command(["quantize", checkpoint, folder / "out.gguf", "F16"])


def load_cache(n: int, folder: Path) -> Command:
    text, cache = written(folder / "text", repeated("0123456789", n)), folder / "cache"
    arguments = [
        "infer",
        "-m",
        tiny_model("qwen3"),
        "-c",
        n + 1,
        "-f",
        text,
        "-n",
        1,
        "--prompt-cache",
        cache,
    ]
    assert run(*arguments).status == 0
    return Command(arguments)


# ---- Texts and chats ----


def tokenize(vocabulary: str, unit: str | None, n: int, folder: Path) -> Command:
    text = written(folder / "text", repeated(unit, n) if unit else prose(n))
    return Command(
        ["infer", "tokenize", "-m", testdata(f"vocab/ggml-vocab-{vocabulary}.gguf"), "-f", text, "--ids"]
    )


def template_flags(name: str) -> tuple[Argument, ...]:
    return "--chat-template-file", testdata(f"chat-templates/{name}.jinja")


def tool(name: str, n_properties: int = 3) -> dict[str, Any]:
    properties = {key: STRING | {"description": "What it is for."} for key in names(n_properties)}
    parameters = {"type": "object", "properties": properties, "required": ["name_0"]}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": parameters},
    }


def agent_turns(n: int) -> list[dict[str, Any]]:
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": '{"name_0": "a"}'}}
    turn = [
        {"role": "user", "content": prose(200)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "123456789", "content": prose(200)},
        {"role": "assistant", "content": prose(200)},
    ]
    return turn * (n // len(turn)) + HELLO


def render(template: str, **request: Any) -> Requests:
    return Requests("/apply-template", [{"messages": HELLO} | request], template_flags(template))


def render_messages(template: str, n: int, _: Path) -> Requests:
    return render(template, messages=agent_turns(n), tools=[tool("f")])


def offer_tools(template: str, n: int, folder: Path) -> Requests:
    """The template is made to print one letter for these tools, so that the prompt costs nothing."""
    source = testdata(f"chat-templates/{template}.jinja").read_text()
    source = f"{{% if tools and tools[0].function.name == 'name_0' %}}a{{% else %}}{source}{{% endif %}}"
    body = {"messages": HELLO, "tools": list(map(tool, names(n))), "max_tokens": 50, "seed": 1}
    flags = ("--chat-template-file", written(folder / "template", source))
    return Requests(CHAT, [body | {"tool_choice": choice} for choice in ("auto", "required")], flags)


# ---- Replies ----


def complete(**fields: Any) -> Requests:
    body = {"prompt": "a", "max_tokens": 100, "seed": 1} | fields
    return Requests(COMPLETIONS, [body], SHORT_MEMORY)


def endless(n: int, **fields: Any) -> Requests:
    return complete(max_tokens=n, ignore_eos=True, **fields)


def properties(n: int, **keywords: Any) -> dict[str, Any]:
    return {"type": "object", "properties": dict.fromkeys(names(n), STRING), **keywords}


def tagged(n: int) -> list[Any]:
    return [
        {
            "type": "object",
            "properties": {"kind": {"const": name}, "next": {"$ref": "#"}},
            "required": ["kind"],
        }
        for name in names(n)
    ]


def ranges(n: int) -> list[Any]:
    return [{"minimum": i, "maximum": i} for i in range(n)]


def rules(n: int) -> str:
    return "root ::= r0\n" + "".join(f'r{i} ::= "{i}" r{i + 1}?\n' for i in range(n)) + f'r{n} ::= "a"'


def parse_call(n: int, _: Path) -> Requests:
    """Its one argument has n characters."""
    offered = tool("f", 1)
    offered["function"]["parameters"]["properties"]["name_0"] |= {"minLength": n, "maxLength": n}
    body = {"messages": HELLO, "tools": [offered], "tool_choice": "required", "parallel_tool_calls": False}
    return Requests(CHAT, [body | {"seed": 1}], (*SHORT_MEMORY, *template_flags("Qwen-Qwen2.5-7B-Instruct")))


def crowd(n: int, n_at_once: int) -> Requests:
    bodies = [{"prompt": f"{i:040}"[::-1], "max_tokens": 2} for i in range(n)]
    return Requests(COMPLETIONS, bodies, ("--max-queue", n), tiny_model("qwen3"), n_at_once)


TEN = (1, 10)

JOBS = [
    Job("Copy a GGUF: keys", 500, partial(copy_gguf, "keys")),
    Job("Copy a GGUF: tensors", 1000, partial(copy_gguf, "tensors")),
    Job("Load and run: layers", 10, run_layers),
    Job("Load and run: a PEFT folder's matrices, each with an alpha", 40, run_adapter),
    Job("Import: tensors of experts", 1500, import_experts),
    Job("Import: tokens and merges", 100_000, partial(import_vocabulary, False), TEN),
    Job("Import: special tokens", 1000, partial(import_vocabulary, True)),
    Job("Load a saved cache: tokens", 1000, load_cache, TEN),
    Job("Tokenize: bytes of prose, BPE", 50_000, partial(tokenize, "gpt-2", None)),
    Job("Tokenize: prose, SentencePiece", 50_000, partial(tokenize, "llama-spm", None)),
    Job("Tokenize: prose, WordPiece", 50_000, partial(tokenize, "bert-bge", None)),
    Job("Tokenize: one word, BPE", 50_000, partial(tokenize, "gpt-2", "there")),
    Job("Tokenize: spaces, SentencePiece", 50_000, partial(tokenize, "llama-spm", " ")),
    Job("Tokenize: special tokens", 50_000, partial(tokenize, "llama-spm", "<s>")),
    Job("Render: messages, Qwen3", 100, partial(render_messages, "Qwen-Qwen3-0.6B")),
    Job("Render: messages, gpt-oss", 100, partial(render_messages, "openai-gpt-oss-120b")),
    Job("Render: messages, Gemma 4", 100, partial(render_messages, "google-gemma-4-31B-it")),
    Job("Render: tools", 20, lambda n, _: render("Qwen3-Coder", tools=list(map(tool, names(n))))),
    Job(
        "Render: a tool's properties", 100, lambda n, _: render("google-gemma-4-31B-it", tools=[tool("f", n)])
    ),
    Job("Grammar: tools in tags", 20, partial(offer_tools, "Qwen-Qwen2.5-7B-Instruct")),
    Job("Grammar: tools in bare JSON", 20, partial(offer_tools, "meta-llama-Llama-3.2-3B-Instruct")),
    Job("Grammar: rules", 500, lambda n, _: complete(grammar=rules(n))),
    Job("Grammar: values of an `enum`", 500, lambda n, _: complete(json_schema={"enum": names(n)})),
    Job("Grammar: optional properties", 100, lambda n, _: complete(json_schema=properties(n))),
    Job(
        "Grammar: properties beside unlisted ones",
        100,
        lambda n, _: complete(json_schema=properties(n, additionalProperties=True)),
    ),
    Job(
        "Grammar: constants under `oneOf`",
        20,
        lambda n, _: complete(json_schema={"oneOf": [{"const": name} for name in names(n)]}),
    ),
    Job(
        "Grammar: tagged, recursive objects under `oneOf`",
        20,
        lambda n, _: complete(json_schema={"oneOf": tagged(n)}),
    ),
    Job(
        "Grammar: ranges under `oneOf`",
        12,
        lambda n, _: complete(json_schema={"type": "integer", "oneOf": ranges(n)}),
        TEN,
    ),
    Job("Reply: tokens, streamed", 200, lambda n, _: endless(n, stream=True)),
    Job(
        "Reply: with log-probabilities and a penalty",
        200,
        lambda n, _: endless(n, logprobs=5, frequency_penalty=1),
    ),
    Job(
        "Reply: nested brackets",
        100,
        lambda n, _: endless(n, grammar='root ::= "(" root ")" | "a"', logit_bias={"97": -100}),
    ),
    Job("Reply: a call's argument, under its grammar and parser", 200, parse_call),
    Job("Reply: stop strings", 2, lambda n, _: endless(1000, stop=[f"{i:01000}" for i in range(n)])),
    Job("Reply: logit biases", 2, lambda n, _: endless(1000, logit_bias={str(i): 1 for i in range(n)})),
    Job("Serve: requests at once", 20, lambda n, _: crowd(n, n)),
    Job("Serve: requests in turn, each leaving a prefix", 20, lambda n, _: crowd(n, 1)),
    Job("Serve: prompts in one request", 20, lambda n, _: complete(prompt=names(n), max_tokens=2)),
    Job(
        "Serve: refuse a prompt of so many bytes",
        100_000,
        lambda n, _: Requests(COMPLETIONS, [{"prompt": repeated("there", n)}], status=400),
    ),
]
