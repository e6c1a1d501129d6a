"""Records what llama-imatrix writes for tiny models, and the keys that llama-quantize derives from it.

Usage: PYTHONPATH=tests make_imatrices.py PATH/TO/quantize PATH/TO/llama-imatrix PATH/TO/llama-quantize
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tiny
from models.checkpoints import write_checkpoint
from models.variants import BY_NAME


def main() -> None:
    quantize, llama_imatrix, llama_quantize = (Path(path).resolve() for path in sys.argv[1:])
    recorded = Path(__file__).resolve().with_name("imatrices")
    recorded.mkdir(exist_ok=True)
    keys = {}
    with tempfile.TemporaryDirectory() as folder:

        def run(*command: Path | str) -> None:
            subprocess.run(command, check=True, capture_output=True, cwd=folder)

        Path(folder, "pangram.txt").write_text(tiny.PANGRAMS)
        for name, form in [("mixtral", "gguf"), ("mixtral", "dat"), ("gpt2", "gguf"), ("qwen35", "gguf")]:
            run(quantize, write_checkpoint(Path(folder, name), BY_NAME[name]), "in.gguf", "F32")
            file = recorded / f"{name}.{form}"
            flags = ["-c", "64", "--chunks", "2", "-t", "1", "--output-format", form]
            run(llama_imatrix, "-m", "in.gguf", "-f", "./pangram.txt", "-o", file, *flags)
            if name == "mixtral":
                run(llama_quantize, "--imatrix", file, "in.gguf", "out.gguf", "Q4_0", "1")
                keys[file.name] = tiny.imatrix_keys(tiny.load(Path(folder, "out.gguf")))
    (recorded / "keys.json").write_text(json.dumps(keys, indent=1) + "\n")


if __name__ == "__main__":
    main()
