"""The tree keeps to the layout table in docs/architecture.md, and a file that did not would be caught."""

import unittest
from pathlib import Path

from includes import find_faults, read_table

ROOT = Path(__file__).resolve().parents[2]
ROWS = read_table((ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for folder in ("examples", "ggml-kernels", "models", "src", "tools")
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in (".c", ".h", ".cpp", ".cu", ".cuh")
}


class Includes(unittest.TestCase):
    maxDiff = None

    def test_the_tree(self) -> None:
        self.assertEqual(find_faults(ROWS, SOURCES, list(SOURCES)), [])

    def test_planted_faults_are_caught(self) -> None:
        for path, written, header in [
            ("src/graph/new.c", '"engine/model.h"', "src/engine/model.h"),
            ("src/kv/new.h", '"../graph/graph.h"', "src/graph/graph.h"),
            ("src/gguf/new.c", '"cpu/cpu.h"', "ggml-kernels/cpu/cpu.h"),
            ("src/engine/new.c", '"common/flags.h"', "tools/common/flags.h"),
            ("src/include/new.h", "<jansson.h>", "<jansson.h>"),
            ("examples/new.c", '"base/str.h"', "src/base/str.h"),
            ("tools/infer/new.c", '"engine/model.h"', "src/engine/model.h"),
            ("tools/infer/serve/new.c", "<gguf/gguf.h>", "src/gguf/gguf.h"),
            ("tools/infer/serve/new.c", '"common/import/adapter.h"', "src/gguf/writer.h"),
            ("ggml-kernels/cpu/new.c", "<infer.h>", "src/include/infer.h"),
            ("ggml-kernels/cuda/new.cu", "<jansson.h>", "<jansson.h>"),
            ("ggml-kernels/tests/new.c", '"base/error.h"', "src/base/error.h"),
        ]:
            with self.subTest(path=path, written=written):
                faults = find_faults(ROWS, SOURCES | {path: f"#if 1\n# include {written}\n#endif\n"}, [path])
                self.assertIn(f"{path} includes {header}", faults)

    def test_a_new_folder_needs_a_row(self) -> None:
        path = "src/new/new.c"
        self.assertEqual(find_faults(ROWS, SOURCES | {path: ""}, [path]), [f"{path} has no row"])


if __name__ == "__main__":
    unittest.main()
