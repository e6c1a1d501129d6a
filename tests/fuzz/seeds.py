"""Writes each fuzz target's first inputs and its dictionary: `python3 -m fuzz.seeds BUILD [TARGET...]`.

They come from the other suites' fixtures and BUILD's tiny models. Each target's source tells their layout.
"""

import ast
import itertools
import json
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adapters import cases as adapters
from models.variants import BY_NAME, N_VOCAB
from quantize.tiny import Imatrix, Model, Tensor, load
from sample.schema_cases import CASES as SCHEMA_CASES

from models import packed

Files = dict[str, Any]  # by name: bytes, text or JSON

TESTS = Path(__file__).resolve().parent.parent
SEPARATOR = b"\n-8<-\n"  # as in harness.c


def stored(name: str) -> Any:
    return json.loads((TESTS / name).read_bytes())


def as_bytes(part: Any) -> bytes:
    if isinstance(part, bytes):
        return part
    return (
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, separators=(",", ":"))
    ).encode()


def joined(choices: list[int], *parts: Any) -> bytes:
    return bytes(choices) + SEPARATOR.join(map(as_bytes, parts))


# ---- Models ----

WIDTH_KEYS = re.compile(r"(?<!context)_length|dimension_count|lora_rank|state_size|inner_size")
WEIGHT_TYPES = """F32 BF16 F8_E4M3 Q4_0 Q5_1 Q8_0 Q2_K Q6_K IQ4_XS IQ2_XXS IQ1_M TQ1_0 MXFP4 NVFP4
    W4A4 NF4 HIGGS3 F16_MASK16 Q8_0_MASK8 Q4_0_BLOCKS16"""
TINY_VOCABULARY = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "a", "b", "<0xC3>"],
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 6],
}


def recipe(model: Model) -> str:
    """As recipe.h has it."""

    def key_line(key: str, value: Any) -> list[Any]:
        items = value if isinstance(value, list) else [value]
        kind = {str: "string", bool: "bool", float: "f32", int: "i32"}[type(items[0])]
        return [key, "[" * isinstance(value, list) + kind, *(int(v) if kind == "bool" else v for v in items)]

    def tensor_line(name: str, tensor: Tensor) -> list[Any]:
        values = [value for (value,) in struct.iter_unpack("<f", tensor.data)]
        return [name, tensor.kind, *tensor.shape, *(["=", *(f"{v:g}" for v in values)] if values else [])]

    lines = [key_line(*item) for item in model.keys.items()]
    lines += [tensor_line(*item) for item in model.tensors.items()]
    return "#recipe\n" + "".join("\t".join(map(str, line)) + "\n" for line in lines)


def floats(shape: tuple[int, ...], *values: float) -> Tensor:
    return Tensor(shape, "F32", struct.pack(f"<{len(values)}f", *values))


def shrunk(build: Path, name: str, n_vocab: int = 7, divisor: int = 4) -> Model:
    """A tiny model with narrower rows, and without its tokenizer."""
    model = load(build / "tiny-models" / f"{name}.gguf")

    def narrow(size: Any) -> Any:
        return [narrow(n) for n in size] if isinstance(size, list) else size // divisor

    def reshape(name: str, tensor: Tensor) -> Tensor:
        shape = [narrow(n) if n > 12 else n for n in tensor.shape]
        if re.search(r"token_embd\.|^output\.", name):
            shape[-1] = n_vocab
        if name == "position_embd.weight":
            shape[-1] = 16
        is_vector = len(shape) == 1
        return floats(shape, -1 if name.endswith("ssm_a") else 1) if is_vector else Tensor(shape, tensor.kind)

    keys = {
        key: narrow(value) if WIDTH_KEYS.search(key) else value
        for key, value in model.keys.items()
        if not re.search(r"^tokenizer|vocab_size|^general.(type|name|file_type|quant)", key)
    }
    keys |= {key: value + value % 2 for key, value in keys.items() if key.endswith("dimension_count")}
    if "position_embd.weight" in model.tensors:
        keys[f"{keys['general.architecture']}.context_length"] = 16
    return Model(keys, {name: reshape(name, tensor) for name, tensor in model.tensors.items()})


def one_mlp(kind: str) -> Model:
    """Wide enough for any type, in its one matrix of that type."""
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 16, "feed_forward_length": 256}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 0.5}
    shapes = {"token_embd": (16, 7), "output_norm": (16,)}
    inner = {f"attn_{part}": (16, 16) for part in ("q", "k", "v", "output")}
    inner |= {"attn_norm": (16,), "ffn_norm": (16,), "ffn_gate": (16, 256), "ffn_up": (16, 256)}
    shapes |= {f"blk.0.{name}": shape for name, shape in inner.items()}
    tensors = {f"{name}.weight": Tensor(shape, "F16") for name, shape in shapes.items()}
    keys = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in sizes.items()}
    return Model(keys, tensors | {"blk.0.ffn_down.weight": Tensor((256, 16), kind)})


def adapter_for(model: Model) -> Model:
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 2.0}
    adapter = Model(keys | {"general.architecture": model.keys["general.architecture"]})
    for name, tensor in model.tensors.items():
        if len(tensor.shape) == 2 and re.search(r"0\.(attn_q|attn_qkv|ffn_down)\.weight|^token_embd\.", name):
            n_in, n_out = tensor.shape
            shapes = [(2, n_out), (2, n_in)] if name.startswith("token") else [(n_in, 2), (2, n_out)]
            adapter.tensors |= {f"{name}.lora_{end}": Tensor(s, "F16") for end, s in zip("ab", shapes)}
    return adapter


def gguf_seeds(build: Path) -> Iterator[bytes]:
    override, adapter, importance, second_part = range(4)
    compares, rewrites, converts = 1, 2, 4  # in the second byte

    def seed(model: Any, flags: tuple[int, int] = (0, 0), role: int = override, companion: Any = "") -> bytes:
        model, companion = (recipe(m) if isinstance(m, Model) else m for m in (model, companion))
        return joined([*flags, role, 0], companion, model)

    for i, name in enumerate(BY_NAME):
        model = shrunk(build, name)
        yield seed(model, (i * 37 % 256 & ~0x10, 0))
        if i % 4 == 0:
            yield seed(model, role=adapter, companion=adapter_for(model))
            yield seed(model, (0, converts))
    for kind in WEIGHT_TYPES.split():
        yield seed(one_mlp(kind), (0, compares))

    plain = one_mlp("Q4_0")
    for keys, tensors in [
        (TINY_VOCABULARY | {"tokenizer.ggml.suppress_tokens": [4], "general.sampling.top_k": 3}, {}),
        ({"infer.mlp_thresholds": [0.5] * 19, "general.alignment": 8}, {}),
        ({"infer.dropped_mlps": [False], "infer.dropped_attention": [False]}, {}),
        ({}, {"blk.0.attn_q.column_map": floats((16, 2), *range(16)[::-1], *[2] * 16)}),
        ({}, {"blk.0.ffn_up.scale": floats((1,), 2)}),
    ]:
        for flags in (0x10, compares), (4, rewrites | converts):
            yield seed(Model(plain.keys | keys, plain.tensors | tensors), flags)
    for text in "llama.context_length=int:8", "llama.rope.freq_base=float:1e4", "a=bool:true", "a=str:b":
        yield seed(plain, (4, 0), companion=text)

    sums = Imatrix({"blk.0.attn_q.weight": [[1.0] * 16]})
    yield seed(plain, role=importance, companion=sums.as_gguf())
    yield seed(plain, role=importance, companion=sums.as_dat())
    tensors = list(plain.tensors.items())
    split = [{"split.no": no, "split.count": 2, "split.tensors.count": len(tensors)} for no in range(2)]
    first, second = Model(plain.keys | split[0], dict(tensors[:4])), Model(split[1], dict(tensors[4:]))
    yield seed(first, role=second_part, companion=second)
    with tempfile.TemporaryDirectory() as scratch:
        ternary = Model(plain.keys, {"token_embd.weight": Tensor((256, 1), "I2_S")})
        yield seed(ternary.save(Path(scratch, "model.gguf")).read_bytes(), (0, converts))
    for name in "sample", "big-endian":
        yield seed((TESTS / f"gguf/{name}.gguf").read_bytes(), (0, rewrites))


def cache_seeds(build: Path) -> Iterator[bytes]:
    recipes = build / "fuzz/recipes"
    recipes.mkdir(exist_ok=True)
    for name in "qwen3", "gemma3", "qwen35", "deepseek2-v3", "gemma4-shared":
        (recipes / name).write_text(recipe(shrunk(build, name, N_VOCAB, divisor=8)))
    for setting in range(14):
        yield bytes([setting, 4])
        yield bytes([setting, 33]) + struct.pack("<BBHi", 1, 5, 4, 1)
        yield bytes([setting, 4]) + struct.pack("<BBHi", 2, 70, 0, -1)


# ---- Checkpoints ----


def folder_seed(choices: list[int], files: Files) -> bytes:
    return joined(choices, *(f"{name}\n".encode() + as_bytes(text) for name, text in files.items()))


def header_of(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return {name: {k: v for k, v in t.items() if k != "data_offsets"} for name, t in header.items()}


def files_of(folder: Path) -> Files:
    """With headers in place of weights, and a short vocabulary."""
    files = {}
    for path in sorted(folder.rglob("*.*")):
        name = str(path.relative_to(folder))
        if path.suffix == ".safetensors":
            files[name] = header_of(path)
        elif path.suffix == ".json":
            files[name] = json.loads(path.read_bytes())
    files.pop("tokenizer_config.json", None)
    files.pop("tokenizer.json", None)
    shutil.rmtree(folder)
    return files | {"vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\na\n##a\n"}


def short_vocabulary(name: str) -> dict[str, Any]:
    model = stored(f"tokenizer/fixtures/{name}.json")
    merges = model.get("merges", [])[:6]
    kept = {*list(model["vocab"])[:6], *(piece for pair in merges for piece in (*pair, "".join(pair)))}
    pieces = [piece for piece in model["vocab"] if piece in kept]
    return model | {"vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": merges}


def vocabulary_folders() -> Iterator[Files]:
    settings = {
        "tokenizer_config.json": {
            "bos_token": {"content": "<s>"},
            "add_bos_token": True,
            "chat_template": "a",
        },
        "special_tokens_map.json": {"eos_token": "<s>"},
        "generation_config.json": {"eos_token_id": [1, 2]},
        "chat_template.json": {"chat_template": [{"name": "default", "template": "a"}]},
        "added_tokens.json": {"<a>": 40},
    }
    for i, case in enumerate(stored("tokenizer/fixtures/import_cases.json")["cases"]):
        saved = case["tokenizer"]
        saved["model"] |= short_vocabulary(case["base"])
        for place, token in enumerate(saved["added_tokens"]):
            token["id"] = saved["model"]["vocab"].get(token["content"], len(saved["model"]["vocab"]) + place)
        yield {"tokenizer.json": saved} | (settings if i % 4 == 0 else {})
    kimi = TESTS / "tokenizer/fixtures/kimi"
    yield {name: (kimi / name).read_bytes() for name in ("tokenizer_config.json", "tiktoken.model")}
    yield {"vocab.txt": "[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\na\r\n##a"} | settings


def safetensors_seeds(build: Path) -> Iterator[bytes]:
    checkpoint, vocabulary, adapter, listing = range(4)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "folder")
        sampling = {"generation_config.json": {"top_k": 3, "top_p": 0.5, "suppress_tokens": [1]}}
        for variant in BY_NAME.values():
            source = shutil.copytree(build / "tiny-models" / variant.name, folder)
            yield folder_seed([checkpoint, 0], files_of(source) | sampling)
        for name in "symmetric", "transposed", "fused", "experts", "8 bits", "act-order":
            case = packed.CASES[name]
            source = packed.write(folder, case, packed.packed_tensors(case), case.settings)
            files = files_of(source)
            for tensor in (t for key, t in files["model.safetensors"].items() if key.endswith("qzeros")):
                tensor["data"] = "\x77" if case.bits == 4 else "\x7f"
            yield folder_seed([checkpoint, 0], files)
        bases = ["qwen3", "gpt2", "phi3", "qwen35", "gemma3-vision", "deepseek2-v3", "gemma3"]
        patterns = {"rank_pattern": {"q_proj": 16}, "alpha_pattern": {r"^model\.layers\.0\..*\.[qv]_proj": 2}}
        for case in (case for case in adapters.CASES if case.model in bases):
            source = adapters.write_adapter(folder, case, patterns if case.model == "qwen3" else None)
            yield folder_seed([adapter, bases.index(case.model)], files_of(source))
    header = b'{"a":{"dtype":"F16","shape":[2],"data_offsets":[0,4]}}'
    weights = struct.pack("<Q", len(header)) + header + bytes(4)
    yield folder_seed([checkpoint, 0], {"config.json": BY_NAME["qwen3"].config, "model.safetensors": weights})
    names = "m-Q4_K_M.gguf", "BF16/m-BF16-00001-of-00002.gguf", "mmproj-F16.gguf"
    page = [{"type": "file", "path": name, "size": 3, "oid": "a" * 40} for name in names]
    page[0]["lfs"] = {"size": 9, "oid": "b" * 64}
    branches = {"branches": [{"name": "main", "targetCommit": "c" * 40}]}
    yield joined([listing, 0], "F16", branches, "", page, '</tree?cursor=1>; rel="next"', page[:1])
    for files in vocabulary_folders():
        yield folder_seed([vocabulary, 150 if "tiktoken.model" in files else 10], files)


# ---- Text ----

TOKENS = "<unk> <s> </s> <think> <0xC3> <0xA9> [PAD] ▁ Ġ ĉ a b ab ▁ab é"
FORMATS = "qwen qwen-tags llama gemma gpt-oss mistral-nemo mistral deepseek-r1 deepseek-v3.1"  # as replies.c


def tokenizer_seeds(_: Path) -> Iterator[bytes]:
    names = ["bpe.gguf", "spm.gguf", "pieces.gguf", "wordpiece.gguf"]
    for i, case in enumerate(stored("tokenizer/fixtures/llama_cases.json")["cases"]):
        for override in ["", *case.get("overrides", [])[-1:]]:
            yield joined(
                [1 + 2 * (i % 2), names.index(case["file"])],
                case.get("text", "a")[i % 8 * 30 :][:80],
                override,
            )
    for text in "\ufeffa\r\né😀\r".encode(), "\ufeffa\r\n😀".encode("utf-16-be"), "ab\n".encode("utf-16-le"):
        yield joined([0x20, 0], text)

    text = "<s> ab éa<think>\t</s>b"
    keys = {
        "tokens": TOKENS.split(),
        "token_type": [2, 3, 3, 4, 6, 6, 5, *[1] * 8],
        "scores": [-float(i) for i in range(15)],
        "merges": ["a b", "▁ ab"],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "seperator_token_id": 2,
        "unknown_token_id": 0,
        "add_eos_token": True,
    }
    others = {"general.name": "Phi-3", "tokenizer.chat_template.rerank": "<s>{query}a{document}</s>"}
    for kind in "llama", "gpt2", "gemma4", "bert":
        vocabulary = {f"tokenizer.ggml.{key}": value for key, value in {"model": kind, **keys}.items()}
        for flags in 0x12, 4, 8:
            yield joined([flags, 0], text, "", recipe(Model(vocabulary | (others if flags == 4 else {}))))
    yield joined([2, 0], text, "", (TESTS / "tokenizer/fixtures/wordpiece.gguf").read_bytes())


SERVER_BODIES = {
    "/v1/chat/completions": {
        "model": "model",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "logprobs": True,
        "top_logprobs": 2,
    },
    "/completions": {"prompt": ["a", [7, 8]], "n": 2, "stop": ["b"], "logit_bias": {"7": -1}, "seed": 1},
    "/v1/completions": {
        "prompt": "a",
        "logit_bias": [[7, False]],
        "json_schema": {},
        "lora": [],
        "top_p": 0.5,
    },
    "/embeddings": {"input": ["a", "b"], "encoding_format": "base64"},
    "/rerank": {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1},
    "/tokenize": {"content": "é<think>", "with_pieces": True},
    "/detokenize": {"tokens": [200, 7]},
    "/apply-template": {"messages": [{"role": "user", "content": "a"}]},
}


def jinja_seeds(_: Path) -> Iterator[bytes]:
    language = stored("chat/language.json")
    for source in language["outputs"]:
        variables = {name: value for name, value in language["variables"].items() if name in source}
        yield joined([4], source, "", variables or "")
    templates = sorted((TESTS / "calls/templates").glob("*.jinja"))
    for i, request in enumerate(stored("chat/templates.json")["requests"].values()):
        for flags in 0, 2:
            yield joined([flags], templates[(i + flags) % len(templates)].read_bytes(), request)
    for path, body in SERVER_BODIES.items():
        yield joined([0], path, body)


def grammar_seeds(_: Path) -> Iterator[bytes]:
    gbnf, schema = range(2)
    for node in ast.walk(ast.parse((TESTS / "sample/test_gbnf.py").read_text())):
        if isinstance(node, ast.Constant) and "root ::=" in str(node.value):
            yield joined([gbnf, 3], node.value, "ababc")
    yield joined([gbnf, 4], 'root ::= <think> !</think>* </think> <[97,260-262]> "a"', "zzzz")
    for pattern in r"^(?:a|\x62){1,3}[^\d-f]*?$", r"(?=.*\u00e9)(?<n>\s\cA\0)\u{1F600}.", r"a\b(?<=b)\1\p{L}":
        yield joined([schema, 3], {"pattern": pattern, "maxLength": 9}, '"ab"')
    for i, (source, good, _bad) in enumerate(SCHEMA_CASES):
        yield joined(
            [schema, i % 3],
            json.dumps(source, separators=(",", ":")),
            json.dumps(good[-1], ensure_ascii=False)[:80],
        )
        if "properties" in str(source):
            yield joined([schema + 1 + i % 2, 3], source, "{a:null}")


def reply_seeds(_: Path) -> Iterator[bytes]:
    replies = stored("calls/replies.json")
    named = {"type": "function", "function": {"name": "search"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    kinds = [
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": named},
        {"tool_choice": allowed},
        {"tool_choice": "none", "enable_thinking": False},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}},
    ]
    requests = itertools.cycle(kinds)
    for model in replies["models"]:
        for i, row in enumerate(model["replies"]):
            choices = [FORMATS.split().index(model["format"]), i % 3]
            yield joined(choices, row["reply"], "" if i % 4 else "é\\")
            if "search" in row["reply"]:
                yield joined(choices, row["reply"], "", {"tools": replies["tools"][1:2], **next(requests)})


# ---- Dictionaries ----

# For each target: its seeds, the sources whose short strings go into its dictionary, and further words.
TARGETS = {
    "gguf": (
        gguf_seeds,
        ["models/*.c", "src/gguf/*.c", "ggml-kernels/formats/types.c"],
        "nan inf 1e38 1e-45",
    ),
    "safetensors": (
        safetensors_seeds,
        ["tools/common/import/*.c", "tools/common/hub/choice.c", "models/*.c"],
        "NaN Infinity null 1e308",
    ),
    "tokenizers": (tokenizer_seeds, ["src/text/tokenizer/*.c", "src/text/tokenizer.c"], "é 語 한 ٣ 🦙 İ 'll"),
    "jinja": (
        jinja_seeds,
        ["src/text/jinja/*.c", "src/text/chat*.c", "tools/infer/serve/*.c"],
        "{{ }} {% %} {%- -%} {# #} [::-1] 1e308 é İ ß",
    ),
    "grammars": (grammar_seeds, ["src/sample/grammar/*.c"], r"::= {2,3} (?= (?! [^ \\d \\u{ 1e308 5e-324 é"),
    "replies": (reply_seeds, ["src/text/calls/*.c"], "$ref anyOf enum const é"),
    "caches": (cache_seeds, [], ""),
}


def dictionary(patterns: list[str], more_words: str) -> str:
    words = {SEPARATOR, *more_words.encode().split()}
    for path in (path for pattern in patterns for path in TESTS.parent.glob(pattern)):
        source = re.sub(rb"#include.*|'\\?.'", b"", path.read_bytes())
        for literal in re.findall(rb'"((?:[^"\\\n]|\\.)*)"', source):
            if 1 < len(literal) < 60 and literal.count(b" ") < 2:
                words.add(literal.replace(b"\\n", b"\n").replace(b'\\"', b'"'))
    return "".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in sorted(words))


def main(build: str, *names: str) -> None:
    for name in names or TARGETS:
        make_seeds, patterns, more_words = TARGETS[name]
        seeds = Path(build, "fuzz", name, "seeds")
        shutil.rmtree(seeds, ignore_errors=True)
        seeds.mkdir(parents=True)
        for i, seed in enumerate(make_seeds(Path(build))):
            (seeds / f"{i:04}").write_bytes(seed)
        Path(build, "fuzz", name, "dictionary").write_text(dictionary(patterns, more_words))


if __name__ == "__main__":
    main(*sys.argv[1:])
