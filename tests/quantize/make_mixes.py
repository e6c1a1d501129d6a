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
        source, out = Path(folder, "in.gguf"), Path(folder, "out.gguf")
        for name, model in tiny.MIX_MODELS.items():
            model.save(source)
            for mix in tiny.MIX_NAMES:
                subprocess.run([sys.argv[1], source, out, mix, "1"], check=True, capture_output=True)
                mixes.setdefault(name, {})[mix] = tiny.describe_mix(tiny.load(out))
    Path(__file__).with_name("mixes.json").write_text(json.dumps(mixes, indent=1) + "\n")


if __name__ == "__main__":
    main()
