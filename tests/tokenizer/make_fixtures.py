"""Writes fixtures/: two small vocabularies, and the tokens that llama.cpp and `tokenizers` give for them.

Usage: make_fixtures.py PATH/TO/llama-tokenize    (needs the gguf and tokenizers packages)
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as steps

import gguf

FIXTURES = Path(__file__).parent / "fixtures"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# Each line meets rules in which the pre-tokenizers differ.
LINES = [
    "I'm he'd WE'RE it'S o'clock 'll",
    "1234567 a12 ٣٤٥٦ ½² 3.14",
    "x  y   \n\n  z\t\tw \r\n \n",
    "a.b (c)!\n/\n`d` $5 <=> .e #f",
    "parseHTTPServer café e\u0301a कि",
    "日本語のカナ한글abc。、！ €5 🦙🦙",
    "a\u00a0b\u0085 c\u180e d\u3000e\u2003 1   ",
]
SAMPLE = "\n".join(LINES)
# Non-ASCII capitals and wide spaces: llama.cpp splits these unlike some models' own tokenizers.
DISPUTED = "éÉa ДаНет 語\u3000語 ！\u3000！ 1\u20031"
INVALID = b"a\xffb \xe8\xaa c\xc3 \xc0\xaf\x80\xf0\x9f"

PRE_NAMES = """
a.x-4.0 bailingmoe bailingmoe2 chatglm-bpe codeshell command-r dbrx deepseek-coder deepseek-llm
deepseek-r1-qwen deepseek-v3 default domyn-edge exaone exaone4 f2llmv2 falcon falcon-h1 falcon3 gigachat
glm4 glm5 gpt-2 gpt-4o granite-docling granite-embed-multi-97m grok-2 hunyuan hunyuan-dense hy_v4 inkling2
jais jina-de jina-es jina-v1-en jina-v2-code jina-v2-de jina-v2-es jina-v5-nano joyai-llm kanana2 kormo lfm2
llada-moe llama-bpe llama-v3 llama3 llama4 megrez mellum mellum2 midm-2.0 minerva-7b minimax-m2 modern-bert
mpt olmo phi-2 pixtral qwen2 qwen35 refact roberta-bpe smaug-bpe smollm solar-open stablelm2 starcoder
talkie tekken trillion
"""

SPECIALS = {
    "<unk>": UNKNOWN,
    "<s>": CONTROL,
    "</s>": CONTROL,
    "<|endoftext|>": CONTROL,
    "<|user|>": CONTROL,
    "<|im_end|>": NORMAL,  # control by its spelling
    "<fim_prefix>": NORMAL,  # likewise
    "<|channel|>": CONTROL,  # user-defined by its spelling
    "<mask>": CONTROL,
    "<think>": USER_DEFINED,
    "@@": USER_DEFINED,
    "@@%": USER_DEFINED,
    "%&&&&": USER_DEFINED,
    "[PAD0]": UNUSED,
}
SPECIAL_TEXT = (
    "<s> a<|user|> \n b</s>\tc<|endoftext|> d<unk> <think> e<|im_end|><fim_prefix><|channel|>[PAD0]"
    "@@@ @@% @@%&&&& @@%&&& f <mask> <|user"
)


def train(pre_tokenizer: Any, lines: list[str], alphabet: list[str]) -> tuple[list[str], list[list[str]]]:
    """Tokens and merges that join each word of `lines` completely."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


def byte_level_vocabulary() -> tuple[list[str], list[list[str]]]:
    """Its merges cross every word boundary, so a wrong split changes the tokens. No merge makes "zzz"."""
    text = f"{SAMPLE}\n{DISPUTED}"
    lines = [text[i : i + 2] for i in range(len(text))] + LINES
    tokens, merges = train(steps.ByteLevel(False, use_regex=False), lines, steps.ByteLevel.alphabet())
    return [*tokens, "zzz"], merges


def sentencepiece_vocabulary() -> tuple[list[str], list[float]]:
    """Scores fall in pairs, so ties occur. "e▁c" spans two words."""
    lines = ["the cat that ate the other hat", "aaaa thethe 語語 café"]
    tokens, _ = train(steps.Metaspace(), lines, [])
    tokens += ["▁▁", "▁▁▁▁", "e▁", "e▁c", "\0"]
    return tokens, [float(2 - i // 2) for i in range(len(tokens))]


def save(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def write_gguf(name: str, model: str, tokens: list[str], types: list[int], **arrays: list[Any]) -> None:
    writer = gguf.GGUFWriter(FIXTURES / name, "llama")
    writer.add_tokenizer_model(model)
    writer.add_token_list([*SPECIALS, *tokens])
    writer.add_token_types([*SPECIALS.values(), *types])
    for key, items in arrays.items():
        writer.add_array(f"tokenizer.ggml.{key}", items)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    save(writer)


def copy_with_override(source: Path, target: Path, override: str) -> None:
    """llama-tokenize accepts --override-kv but ignores it."""
    writer = gguf.GGUFWriter(target, "llama")
    for name, field in gguf.GGUFReader(source).fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types)
    key, _, setting = override.partition("=")
    if setting.startswith("str:"):
        writer.add_string(key, setting.removeprefix("str:"))
    elif setting:
        writer.add_bool(key, setting == "bool:true")
    save(writer)


def ask_llama(program: str, file: str, text: bytes, override: str, parse_control: bool) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        copy_with_override(FIXTURES / file, Path(folder) / file, override)
        command = [program, "-m", f"{folder}/{file}", "--stdin", "--ids", "--no-escape"]
        command += [] if parse_control else ["--no-parse-special"]
        output = subprocess.run(command, input=text, capture_output=True, check=True).stdout
    return list(json.loads(output))


def llama_cases(program: str) -> list[dict[str, Any]]:
    """A case holds for each of its overrides, taken alone."""
    cases: list[dict[str, Any]] = []

    def add(file: str, text: str | bytes, overrides: list[str], parse_control: bool = True) -> None:
        data = text.encode() if isinstance(text, str) else text
        by_answer: dict[tuple[int, ...], list[str]] = {}
        for override in overrides:
            answer = ask_llama(program, file, data, override, parse_control)
            by_answer.setdefault(tuple(answer), []).append(override)
        spelled = {"text": text} if isinstance(text, str) else {"hex": text.hex()}
        for ids, group in by_answer.items():
            cases.append({"file": file, "overrides": group, "parse": parse_control, **spelled, "ids": ids})

    pre = "tokenizer.ggml.pre=str:"
    add("bpe.gguf", f"zzz\n{DISPUTED}\n{SAMPLE}", ["", *(pre + name for name in PRE_NAMES.split())])
    add("bpe.gguf", SPECIAL_TEXT, [pre + "jina-v2-code"])
    for file in ("bpe.gguf", "spm.gguf"):
        add(file, INVALID, [""])
        add(file, SPECIAL_TEXT, ["", "general.name=str:My Phi-3 mini"])
        add(file, SPECIAL_TEXT, [""], parse_control=False)
    flags = ["tokenizer.ggml.add_space_prefix=bool:false", "tokenizer.ggml.add_bos_token=bool:false"]
    for text in (" the  cat     that", "aaaaaaa thethethe other hate cat 語語語 café 🦙\n▁a"):
        add("spm.gguf", text, ["", *flags])
    return cases


def split(*patterns: str, behavior: str = "isolated", invert: bool = False) -> Any:
    passes = [steps.Split(Regex(pattern), behavior, invert) for pattern in patterns]
    return steps.Sequence([*passes, steps.ByteLevel(False, use_regex=False)])


def published_splittings() -> list[tuple[str, Any]]:
    """Each GGUF name, with the steps that checkpoints of its family have."""
    contraction, lead = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    spaces, digit, digits = r"\s*[\r\n]+|\s+(?!\S)|\s+", r"\p{N}", r"\p{N}{1,3}"

    def gpt4(number: str) -> str:
        return rf"{contraction}|{lead}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{spaces}"

    def gpt4o(end: str, number: str) -> str:
        words = f"{lead}{upper}*{lower}+{end}|{lead}{upper}+{lower}*{end}"
        return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{spaces}"

    qwen35 = contraction + "|" + lead + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + spaces
    deepseek = (
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|" + spaces
    ).replace(r"\r\n", "\r\n")
    scripts = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
    falcon = [steps.Punctuation("contiguous"), steps.ByteLevel(False), steps.Digits(False)]
    return [
        ("gpt-2", steps.ByteLevel(False)),
        ("smollm", steps.Sequence([steps.Digits(True), steps.ByteLevel(False)])),
        ("falcon", steps.Sequence([*falcon, steps.Split(Regex("[0-9][0-9][0-9]"), "isolated")])),
        ("llama-bpe", split(gpt4(digits))),
        ("dbrx", split(gpt4(digits), behavior="removed", invert=True)),
        ("qwen2", split(gpt4(digit))),
        ("qwen35", split(qwen35)),
        ("gpt-4o", split(gpt4o(contraction + "?", digits))),
        ("tekken", split(gpt4o("", digit))),
        ("deepseek-v3", split(digits, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", deepseek)),
        ("deepseek-coder", split("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", scripts, digit)),
    ]


def import_case(base: str, pre: str, tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    """The tokenizer.json of a case is its `tokenizer`, with the vocabulary and merges of the base."""
    tokenizer.add_tokens([AddedToken("<s>", special=True), AddedToken("<think>", normalized=False)])
    if pre in ("default", "llama-bpe"):
        frame = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), frame])
    saved = json.loads(tokenizer.to_str())
    del saved["model"]["vocab"], saved["model"]["merges"]
    return {"base": base, "pre": pre, "tokenizer": saved, "text": text, "ids": tokenizer.encode(text).ids}


def byte_level_import_cases(base: dict[str, Any]) -> list[dict[str, Any]]:
    cases = []
    for pre, pre_tokenizer in published_splittings():
        merges = [tuple(merge) for merge in base["merges"]]
        tokenizer = Tokenizer(models.BPE(base["vocab"], merges, ignore_merges=pre in ("llama-bpe", "tekken")))
        tokenizer.pre_tokenizer = pre_tokenizer
        # Falcon looks for digits after the bytes are respelled, which no GGUF name imitates outside ASCII.
        lines = LINES[2:4] if pre == "falcon" else LINES[:-1]
        cases.append(import_case("bpe", pre, tokenizer, "zzz<think>1234567<s>" + "\n".join(lines)))
    return cases


def sentencepiece_import_cases(base: dict[str, Any]) -> list[dict[str, Any]]:
    mark = normalizers.Replace(" ", "▁")
    text = "the  cat     that ate aaaaaaa 語語語 café\0🦙\n"
    styles = [
        (normalizers.Sequence([normalizers.Prepend("▁"), mark]), None, f"{text}<think>a<s> hat"),  # Llama 2
        (None, steps.Metaspace(prepend_scheme="first", split=False), text),  # Mistral
        (mark, steps.Split(" ", "merged_with_previous"), f"{text}<think>a<s> hat"),  # Gemma
    ]
    cases = []
    for normalizer, pre_tokenizer, sample in styles:
        merges = [tuple(merge) for merge in base["merges"]]
        tokenizer = Tokenizer(models.BPE(base["vocab"], merges, byte_fallback=True, unk_token="<unk>"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
        tokenizer.add_tokens([AddedToken("▁▁", normalized=False)])
        cases.append(import_case("spm", "default", tokenizer, sample))
    return cases


def write_lines(name: str, items: list[Any]) -> None:
    lines = ",\n".join(json.dumps(item, separators=(",", ":")) for item in items)
    (FIXTURES / name).write_text(f'{{"cases":[\n{lines}\n]}}\n')


def write_base(name: str, tokens: list[str], merges: list[list[str]]) -> dict[str, Any]:
    base = {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    (FIXTURES / name).write_text(json.dumps(base, ensure_ascii=False, separators=(",", ":")) + "\n", "utf-8")
    return base


def main() -> None:
    tokens, merges = byte_level_vocabulary()
    write_gguf("bpe.gguf", "gpt2", tokens, [NORMAL] * len(tokens), merges=[" ".join(pair) for pair in merges])
    cases = byte_level_import_cases(write_base("bpe.json", tokens, merges))

    pieces, scores = sentencepiece_vocabulary()
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    types = [BYTE] * 256 + [NORMAL] * len(pieces)
    write_gguf(
        "spm.gguf", "llama", byte_tokens + pieces, types, scores=[0.0] * (len(SPECIALS) + 256) + scores
    )
    # As transformers lists them for a SentencePiece model: every way to make each piece, best piece first.
    merges = [[p[:i], p[i:]] for p in pieces for i in range(1, len(p)) if p[:i] in pieces and p[i:] in pieces]
    cases += sentencepiece_import_cases(write_base("spm.json", ["<unk>", *byte_tokens, *pieces], merges))

    write_lines("import_cases.json", cases)
    write_lines("llama_cases.json", llama_cases(sys.argv[1]))


if __name__ == "__main__":
    main()
