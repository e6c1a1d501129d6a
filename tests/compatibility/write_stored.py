"""Writes a small file of each kind that users keep, and what it means: write_stored.py NEW_FOLDER.

A folder under stored/ stays as its release wrote it. One that adds a format adds a folder with those files.
"""

from __future__ import annotations

import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from adapters import cases
from compatibility.stored import CALIBRATION, JOURNAL_TYPE, REPO, last_logits, runs, succeed
from hub.mock_hub import MockHub
from models.checkpoints import stored_shapes, write_checkpoint
from models.variants import BY_NAME, Config

from support.programs import BUILD_DIR, Argument, run


def write_llama(
    folder: Path, n_layers: int = 1, width: int = 64, ffn_width: int = 192, **more: object
) -> Path:
    """The MLP's rows end in half a span of the rotation."""
    attention = {"q": [width, width], "k": [width // 2, width], "v": [width // 2, width], "o": [width, width]}
    mlp = {"gate": [ffn_width, width], "up": [ffn_width, width], "down": [width, ffn_width]}
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width]}
    layer |= {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    layer |= {f"mlp.{name}_proj": shape for name, shape in mlp.items()}
    shapes = {"embed_tokens": [288, width], "norm": [width]}
    shapes |= {f"layers.{i}.{name}": shape for i in range(n_layers) for name, shape in layer.items()}
    config = {"num_hidden_layers": n_layers, "hidden_size": width, "intermediate_size": ffn_width}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32}
    config |= {"tie_word_embeddings": True}
    named = {f"model.{name}.weight": shape for name, shape in shapes.items()}
    return write_checkpoint(folder, BY_NAME["llama"], {**config, **more}, named)


def write_layers(folder: Path, name: str, layers: list[int], config: Config, sizes: dict[int, int]) -> Path:
    """Some layers of a tiny model, with some of its sizes replaced."""
    shapes = {}
    for tensor, shape in stored_shapes(BY_NAME[name]).items():
        words = tensor.split(".")
        if words[0] == "lm_head" or (words[1] == "layers" and int(words[2]) not in layers):
            continue
        if words[1] == "layers":
            words[2] = str(layers.index(int(words[2])))
        shapes[".".join(words)] = [sizes.get(size, size) for size in shape]
    config = {**config, "num_hidden_layers": len(layers), "tie_word_embeddings": True}
    return write_checkpoint(folder, BY_NAME[name], config, shapes)


def typed(**types: str) -> list[str]:
    return [word for tensor, kind in types.items() for word in ("--tensor-type", f"{tensor}={kind}")]


def write_models(out: Path, scratch: Path) -> None:
    llama, small = write_llama(scratch / "llama"), write_llama(scratch / "small", width=32, ffn_width=96)
    gemma3 = {"layer_types": ["sliding_attention", "full_attention"], "intermediate_size": 32}
    qwen35 = {"layer_types": ["linear_attention", "full_attention"], "intermediate_size": 32}
    qwen35 |= {"linear_num_value_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    qwen35_sizes = {6: 2, 96: 32, 128: 64, 192: 64, 256: 128, 320: 192, 512: 256}
    own_types = typed(attn_q="NF4", ffn_gate="HIGGS4", ffn_up="HIGGS3", attn_output="HIGGS2", ffn_down="W4A8")
    longrope = {"rope_type": "longrope", "original_max_position_embeddings": 16}
    longrope_factors = {
        "short_factor": [1 + i / 8 for i in range(8)],
        "long_factor": [1 + i for i in range(8)],
    }
    stretched = write_llama(scratch / "longrope", 1, 32, 32, rope_scaling={**longrope, **longrope_factors})
    recipes: dict[str, tuple[Argument, ...]] = {
        "plain": (llama, "Q8_0"),
        "own-types": (llama, "W4A8", *own_types),
        "w4a4": (llama, "W4A4", "--calib", out / "text.txt", *CALIBRATION),
        "q8_0-mask": (small, "Q8_0", "--prune", "2:4"),
        "f16-mask": (small, "F16", "--prune", 0.6),
        "bf16-mask": (small, "BF16", "--prune", 0.6),
        "q4_0-blocks": (small, "Q4_0", "--prune", 0.5),
        "q8_0-blocks": (small, "Q8_0", "--prune", 0.5, "--prune-format", "blocks"),
        "dropped": (write_llama(scratch / "deep", 2, ffn_width=32), "Q4_0", "--drop", "ffn.0,attn.1"),
        "longrope": (stretched, "Q4_0"),
        "gemma3": (write_layers(scratch / "gemma3", "gemma3", [0, 1], gemma3, {96: 32}), "Q4_0"),
        "qwen35": (write_layers(scratch / "qwen35", "qwen35", [2, 3], qwen35, qwen35_sizes), "Q4_0"),
        "deepseek2": (write_layers(scratch / "deepseek2", "deepseek2-lite", [0], {}, {}), "Q4_0"),
    }
    for name, (source, *flags) in recipes.items():
        succeed("quantize", source, out / f"{name}.gguf", *flags, "--token-embedding-type", "Q4_0")

    targets = {"self_attn.k_proj": 32, "self_attn.v_proj": 32, "mlp.up_proj": 192}
    shapes = {}
    for target, n_rows in targets.items():
        name = f"{cases.PREFIX}model.layers.0.{target}"
        shapes |= {f"{name}.lora_A.weight": [4, 64], f"{name}.lora_B.weight": [n_rows, 4]}
    adapter = cases.write_adapter(scratch / "adapter", cases.CASES[0], {"r": 4}, shapes)
    succeed("quantize", "--lora", adapter, out / "plain.gguf", out / "adapter.gguf")


def write_calibrations(out: Path, scratch: Path) -> None:
    """Run in the folder, so that the files record no other path."""
    calibration = ("--calib", "text.txt", *CALIBRATION)
    succeed("quantize", "plain.gguf", "--save-imatrix", "imatrix.gguf", *calibration, cwd=out)

    def fill_the_disk_before_the_end() -> None:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))

    arguments = ("plain.gguf", "journal.gguf", *JOURNAL_TYPE, *calibration)
    run("quantize", *arguments, cwd=out, preexec_fn=fill_the_disk_before_the_end)
    shutil.copytree(out / "journal.gguf.calibration", scratch / "journal.gguf.calibration")
    succeed("quantize", "plain.gguf", scratch / "journal.gguf", *JOURNAL_TYPE, *calibration, cwd=out)
    (out / "journal.logits").write_bytes(last_logits(scratch, "-m", scratch / "journal.gguf"))


def write_downloads(out: Path, scratch: Path) -> None:
    """The repository has a GGUF file for one tag, and a checkpoint to convert for the other."""
    folder = write_llama(scratch / "tiny", width=32, ffn_width=32)
    succeed("quantize", folder, folder / "tiny-Q4_0.gguf", "Q4_0")
    hub = MockHub()
    hub.repo, hub.files = REPO, {path.name: path.read_bytes() for path in folder.iterdir()}
    env = {"MODEL_ENDPOINT": hub.url, "LLAMA_CACHE": str(out / "downloads"), "no_proxy": "*"}
    for tag in ("Q4_0", "Q8_0"):
        logits = last_logits(scratch, "-hf", f"{REPO}:{tag}", "-hft", "none", env=env)
        (out / f"download-{tag}.logits").write_bytes(logits)
    hub.close()
    shutil.rmtree(out / "downloads" / ".locks")


def main(out: Path) -> None:
    out.mkdir(parents=True)
    (out / "text.txt").write_text("".join(random.Random(1).choices("0123456789", k=512)))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_models(out, scratch)
        write_calibrations(out, scratch)
        write_downloads(out, scratch)
        for name, flags in runs(out).items():
            (out / f"{name}.logits").write_bytes(last_logits(scratch, *flags, "--isa", "generic"))
    subprocess.run([BUILD_DIR / "tests" / "compatibility" / "test_saved_caches", out], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
