"""Records in mixes.json which types llama-quantize chooses. Usage: make_mixes.py PATH/TO/llama-quantize"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tiny


def main() -> None:
    mixes: dict[str, dict[str, str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.gguf")
        for name, mix, inputs in tiny.mix_cases(Path(folder)):
            subprocess.run([sys.argv[1], *inputs, out, mix, "1"], check=True, capture_output=True)
            mixes.setdefault(name, {})[mix] = tiny.describe_mix(tiny.load(out))
    Path(__file__).with_name("mixes.json").write_text(json.dumps(mixes, indent=1) + "\n")


if __name__ == "__main__":
    main()
