"""Writes fixtures/: small vocabularies, and the tokens that llama.cpp, `tokenizers` and tiktoken give.

Usage: make_fixtures.py PATH/TO/llama-tokenize    (needs the gguf, tiktoken and tokenizers packages)
"""

from __future__ import annotations

import base64
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tiktoken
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

# What WordPiece drops, isolates, folds or cannot spell.
WORDS = (
    "Unaffable CAFÉ cafe\u0301 ΟΔΟΣ don't $5+x^2 €5 ¿a?—b a語b日本 ab\u200bc\x00a\x7fb\ufffdc\ue000 "
    "a\u00a0b\u2028c\tc\r\n ab🦙c ##a a[SEP]b [MASK]"
)
# llama.cpp differs from `tokenizers` on each of these.
DISPUTED_WORDS = f"İ 한글 कि a\x0bb a\x85b a▁b ▁ {'a' * 100} {'a' * 101} {'é' * 100}"
BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PIECES_TEXT = "the  cat     that\n\n\nate\n \n\n\n\n\n thethe hate 語語語 café 🦙"

DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-"
    "\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b"
    "\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59"
    "\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3"
    "\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d"
    "\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00"
    "-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-"
    "\U000118df\U0001e900-\U0001e943"
)

PRE_NAMES = """
a.x-4.0 bailingmoe bailingmoe2 chatglm-bpe codeshell command-r dbrx deepseek-coder deepseek-llm
deepseek-r1-qwen deepseek-v3 default domyn-edge exaone exaone4 f2llmv2 falcon falcon-h1 falcon3 gigachat glm4
glm5 gpt-2 gpt-4o granite-docling granite-embed-multi-97m grok-2 hunyuan hunyuan-dense hy_v4 inkling2 jais
jina-de jina-es jina-v1-en jina-v2-code jina-v2-de jina-v2-es jina-v5-nano joyai-llm kanana2 kimi-k2 kormo
lfm2 llada-moe llama-bpe llama-v3 llama3 llama4 megrez mellum mellum2 midm-2.0 minerva-7b minimax-m2
modern-bert mpt olmo phi-2 pixtral qwen2 qwen35 refact roberta-bpe smaug-bpe smollm solar-open stablelm2
starcoder talkie tekken tekken-num3 trillion youtu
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


def piece_vocabulary() -> tuple[list[str], list[list[str]]]:
    """Scores cannot imitate its merges: none joins "c" to "at", or makes three line feeds."""
    merges = [
        ["a", "t"],
        ["▁", "▁"],
        ["t", "h"],
        ["th", "e"],
        ["e", "▁"],
        ["c", "a"],
        ["ca", "t"],
        ["h", "at"],
    ]
    merges += [["\n", "\n"], ["\n", "▁"], ["語", "語"], ["▁▁", "▁▁"], ["▁", "the"], ["hat", "e▁"]]
    return [*"▁\nacefhté語", "\n\n\n", *("".join(pair) for pair in merges)], merges


def wordpiece_vocabulary() -> list[str]:
    """Nearly every character, in every normalized form, so that a wrong one shows."""
    forms = [
        normalizers.BertNormalizer(lowercase=a, strip_accents=b) for a in (False, True) for b in (False, True)
    ]
    text = "".join(form.normalize_str(WORDS + DISPUTED_WORDS) for form in forms)
    characters = sorted(set(text) - set(" 🦙本▁"))
    longer = ["un", "una", "##aff", "##ffa", "##ffable", "cafe", "café", "ab", "##aaaa"]
    return [*BERT_SPECIALS, *characters, *(f"##{c}" for c in characters), *longer]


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


def write_wordpiece_gguf(tokens: list[str]) -> None:
    """As llama.cpp's converter spells the tokens, with a flag that denies the last [SEP]."""
    words = tokens[len(BERT_SPECIALS) :]
    writer = gguf.GGUFWriter(FIXTURES / "wordpiece.gguf", "llama")
    writer.add_tokenizer_model("bert")
    writer.add_token_list(BERT_SPECIALS + [w[2:] if w.startswith("##") else f"▁{w}" for w in words])
    writer.add_token_types([CONTROL] * len(BERT_SPECIALS) + [NORMAL] * len(words))
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_sep_token_id(3)
    writer.add_add_eos_token(False)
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
    for file in ("bpe.gguf", "spm.gguf", "pieces.gguf"):
        add(file, INVALID, [""])
        add(file, SPECIAL_TEXT, ["", "general.name=str:My Phi-3 mini"])
        add(file, SPECIAL_TEXT, [""], parse_control=False)
    flags = ["tokenizer.ggml.add_space_prefix=bool:false", "tokenizer.ggml.add_bos_token=bool:false"]
    for text in (" the  cat     that", "aaaaaaa thethethe other hate cat 語語語 café 🦙\n▁a"):
        add("spm.gguf", text, ["", *flags])
    add("pieces.gguf", f"{PIECES_TEXT}▁a\n\n", ["", *flags])
    normalizer = "tokenizer.ggml.normalizer."
    add(
        "wordpiece.gguf",
        WORDS,
        ["", f"{normalizer}lowercase=bool:false", f"{normalizer}strip_accents=bool:false"],
    )
    add("wordpiece.gguf", WORDS, [""], parse_control=False)
    add("wordpiece.gguf", INVALID, [""])
    return cases


def split(*patterns: str, behavior: str = "isolated", invert: bool = False) -> Any:
    passes = [steps.Split(Regex(pattern), behavior, invert) for pattern in patterns]
    return steps.Sequence([*passes, steps.ByteLevel(False, use_regex=False)])


CONTRACTION, LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def cased_words(end: str, but: str = "") -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + but + "]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + but + "]"
    return f"{LEAD}{upper}*{lower}+{end}|{LEAD}{upper}+{lower}*{end}"


def published_splittings() -> list[tuple[str, Any]]:
    """Each GGUF name, with the steps that checkpoints of its family have."""
    digit, digits = r"\p{N}", r"\p{N}{1,3}"

    def gpt4(number: str) -> str:
        return rf"{CONTRACTION}|{LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"

    def gpt4o(end: str, number: str) -> str:
        return rf"{cased_words(end)}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"

    qwen35 = CONTRACTION + "|" + LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES
    deepseek = (
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES
    ).replace(r"\r\n", "\r\n")
    scripts = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
    signs = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
    falcon = [steps.Punctuation("contiguous"), steps.ByteLevel(False), steps.Digits(False)]
    return [
        ("gpt-2", steps.ByteLevel(False)),
        ("smollm", steps.Sequence([steps.Digits(True), steps.ByteLevel(False)])),
        ("falcon", steps.Sequence([*falcon, steps.Split(Regex("[0-9][0-9][0-9]"), "isolated")])),
        ("llama-bpe", split(gpt4(digits))),
        ("dbrx", split(gpt4(digits), behavior="removed", invert=True)),
        ("qwen2", split(gpt4(digit))),
        ("qwen35", split(qwen35)),
        ("gpt-4o", split(gpt4o(CONTRACTION + "?", digits))),
        ("tekken", split(gpt4o("", digit))),
        ("tekken-num3", split(gpt4o("", digits + r"(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"))),
        ("deepseek-v3", split(digits, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", deepseek)),
        ("deepseek-coder", split("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", scripts, digit)),
        ("deepseek-llm", split("[\r\n]", rf"\s?[{DEEPSEEK_LETTERS}]+", signs, r"\s+$", scripts, digit)),
    ]


def saved_case(base: str, pre: str, tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    """The tokenizer.json of a case is its `tokenizer`, with the vocabulary and merges of the base."""
    saved = json.loads(tokenizer.to_str())
    saved["model"] = {key: value for key, value in saved["model"].items() if key not in ("vocab", "merges")}
    return {"base": base, "pre": pre, "tokenizer": saved, "text": text, "ids": tokenizer.encode(text).ids}


def import_case(base: str, pre: str, tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    tokenizer.add_tokens([AddedToken("<s>", special=True), AddedToken("<think>", normalized=False)])
    if pre in ("default", "llama-bpe"):
        frame = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), frame])
    elif pre == "qwen2":  # as Qwen3-Embedding has it
        frame = processors.TemplateProcessing(
            "$A <s>", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), frame])
    return saved_case(base, pre, tokenizer, text)


def byte_level_import_cases(base: dict[str, Any]) -> list[dict[str, Any]]:
    cases = []
    for pre, pre_tokenizer in published_splittings():
        merges = [tuple(merge) for merge in base["merges"]]
        whole_words = pre in ("llama-bpe", "tekken", "tekken-num3")
        tokenizer = Tokenizer(models.BPE(base["vocab"], merges, ignore_merges=whole_words))
        tokenizer.pre_tokenizer = pre_tokenizer
        # Falcon looks for digits after the bytes are respelled, which no GGUF name imitates outside ASCII.
        lines = LINES[2:4] if pre == "falcon" else LINES[:-1]
        # DeepSeek V2 has no tokens of several digits, so llama.cpp does not split their runs.
        text = "zzz<think>1234567<s>" + "\n".join(lines)
        text = "".join(c for c in text if not c.isnumeric()) if pre == "deepseek-llm" else text
        cases.append(import_case("bpe", pre, tokenizer, text))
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


def gemma4_import_case(base: dict[str, Any]) -> dict[str, Any]:
    merges = [tuple(merge) for merge in base["merges"]]
    tokenizer = Tokenizer(models.BPE(base["vocab"], merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = steps.Split(" ", "merged_with_previous")
    tokenizer.add_special_tokens(["<|turn>", "<|channel>"])
    text = " the  cat     that\n\nate<|turn>thethe hate 語語語<|channel> café 🦙\n"
    return import_case("pieces", "default", tokenizer, text)


def wordpiece_import_cases(base: dict[str, Any]) -> list[dict[str, Any]]:
    cls, sep = (("[CLS]", 2), ("[SEP]", 3))
    cases = []
    for lowercase, strip_accents in [(True, None), (False, None), (True, False), (False, True)]:
        tokenizer = Tokenizer(models.WordPiece(base["vocab"], unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
        tokenizer.pre_tokenizer = steps.BertPreTokenizer()
        template = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=[cls, sep])
        tokenizer.post_processor = template if lowercase else processors.BertProcessing(sep, cls)
        tokenizer.add_special_tokens(BERT_SPECIALS)
        tokenizer.add_tokens(["face", "<e1>"])
        cases.append(
            saved_case("wordpiece", "default", tokenizer, f"{WORDS} {DISPUTED_WORDS} FACE face<e1>a")
        )
    return cases


def write_tiktoken_checkpoint(tokens: list[str]) -> None:
    """Kimi's files for the byte-level vocabulary, and tiktoken's answer."""
    printing = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    byte_of = {chr(byte): byte for byte in printing}
    byte_of |= {chr(0x100 + i): byte for i, byte in enumerate(b for b in range(256) if b not in printing)}
    ranks = {bytes(byte_of[letter] for letter in token): rank for rank, token in enumerate(tokens)}
    words = cased_words(CONTRACTION + "?", r"&&[^\p{Han}]")
    pattern = r"[\p{Han}]+|" + words + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
    encoding = tiktoken.Encoding(
        "kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"[EOS]": len(ranks)}
    )
    text = "[EOS]".join([*LINES[:4], LINES[5]])
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {len(ranks): {"content": "[EOS]", "special": True}},
    }
    answer = {"text": text, "ids": encoding.encode(text, allowed_special="all")}
    folder = FIXTURES / "kimi"
    folder.mkdir(exist_ok=True)
    (folder / "tiktoken.model").write_bytes(
        b"".join(b"%b %d\n" % (base64.b64encode(t), r) for t, r in ranks.items())
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(config) + "\n")
    (folder / "answer.json").write_text(json.dumps(answer, separators=(",", ":")) + "\n")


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
    write_tiktoken_checkpoint(tokens)

    pieces, scores = sentencepiece_vocabulary()
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    types = [BYTE] * 256 + [NORMAL] * len(pieces)
    write_gguf(
        "spm.gguf", "llama", byte_tokens + pieces, types, scores=[0.0] * (len(SPECIALS) + 256) + scores
    )
    # As transformers lists them for a SentencePiece model: every way to make each piece, best piece first.
    merges = [[p[:i], p[i:]] for p in pieces for i in range(1, len(p)) if p[:i] in pieces and p[i:] in pieces]
    cases += sentencepiece_import_cases(write_base("spm.json", ["<unk>", *byte_tokens, *pieces], merges))

    pieces, merges = piece_vocabulary()
    types = [BYTE] * 256 + [NORMAL] * len(pieces)
    write_gguf(
        "pieces.gguf", "gemma4", byte_tokens + pieces, types, merges=[" ".join(pair) for pair in merges]
    )
    cases.append(gemma4_import_case(write_base("pieces.json", byte_tokens + pieces, merges)))

    tokens = wordpiece_vocabulary()
    write_wordpiece_gguf(tokens)
    cases += wordpiece_import_cases(write_base("wordpiece.json", tokens, []))

    write_lines("import_cases.json", cases)
    write_lines("llama_cases.json", llama_cases(sys.argv[1]))


if __name__ == "__main__":
    main()
