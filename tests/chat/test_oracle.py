"""Runs jinja2 beside infer, on far more cases than are stored."""

import sys
import unittest

from support.programs import testdata

try:
    import compare
except ImportError as absent:
    print(f"skipped: {sys.executable} lacks {absent.name}")
    sys.exit(77)


class AgainstJinja2(unittest.TestCase):
    def test_real_templates_on_random_conversations(self) -> None:
        self.assertTrue(compare.compare_folders([testdata("chat-templates")], seed=0, n_conversations=100))

    def test_generated_templates(self) -> None:
        self.assertTrue(compare.compare_random(20000, seed=0, lists_refusals=False))


if __name__ == "__main__":
    unittest.main()
