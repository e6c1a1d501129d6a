"""huggingface_hub and infer each use what the other downloaded."""

from __future__ import annotations

import importlib.util
import sys
import unittest
from pathlib import Path

from mock_hub import REPO, HubTest

FILE = "Q8_0/Tiny-Q8_0.gguf"


class Interop(HubTest):
    def setUp(self) -> None:
        super().setUp()
        self.publish(FILE)

    def evaluate(self, expression: str, **env: str) -> str:
        script = f"import huggingface_hub as hub; print({expression}, end='')"
        result = self.execute(sys.executable, "-c", script, env={"HF_HUB_DISABLE_TELEMETRY": "1", **env})
        self.assertEqual(result.status, 0, result.stderr)
        return result.stdout

    def test_it_finds_our_download(self) -> None:
        ours = self.assert_gets(FILE, REPO)
        for offline in "10":
            theirs = self.evaluate(f"hub.hf_hub_download({REPO!r}, {FILE!r})", HF_HUB_OFFLINE=offline)
            self.assertEqual(Path(theirs), ours)
        self.assertEqual(len(self.hub.downloads()), 1)
        self.assertEqual(
            self.evaluate("(scan := hub.scan_cache_dir()).warnings, scan.size_on_disk"), "[] 50000"
        )

    def test_we_find_its_download(self) -> None:
        theirs = Path(self.evaluate(f"hub.hf_hub_download({REPO!r}, {FILE!r})"))
        self.assertEqual(self.assert_gets(FILE, REPO, "--offline"), theirs)
        self.hub.files["README.md"] = b"a new commit, with the same blob"
        self.assertTrue(self.assert_gets(FILE, REPO).samefile(theirs))
        self.assertEqual(len(self.hub.downloads()), 1)


if __name__ == "__main__":
    if not importlib.util.find_spec("huggingface_hub"):
        print("skipped: needs huggingface_hub")
        sys.exit(77)
    unittest.main()
