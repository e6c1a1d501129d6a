"""The header, the commands and the server still have all that the baseline promises."""

from __future__ import annotations

import re
import shutil
import unittest

from compatibility import abi, commands
from compatibility.renew_baseline import BASELINE, HEADER, VERSION

# Each is a pattern and its replacement.
COMPATIBLE = {
    "a new function and struct": (
        r"(?=INFER_API void infer_model_free)",
        "typedef struct infer_x { size_t size; } infer_x;\nINFER_API void infer_use_x(infer_x *x);\n",
    ),
    "appended options": (r"(?=\} infer_engine_options;)", "float a, b; const char *c;"),
    "appended results": (r"(?=\} infer_event;)", "const infer_logprob *more;"),
    "a reserved field in use": (r"uint32_t reserved;", "float strength;"),
    "a new constant": (r"(?=INFER_FINISH_NONE = )", "INFER_FINISH_LATER = 99,"),
    "a new macro": (r"(?=#define INFER_ALL_LAYERS)", "#define INFER_MAX_LATER 3\n"),
    "a macro of text": (r"(?=#define INFER_ALL_LAYERS)", '#define INFER_NAME "x"\n'),
    "a renamed parameter": (r"infer_model_free\(infer_model \*model", "infer_model_free(infer_model *m"),
    "a later version": (r"(?<=INFER_VERSION_NUMBER )\d+", "1999000"),
}
BREAKING = {
    "a removed function": (r"INFER_API void infer_engine_stop_profile[^;]*;", ""),
    "a further parameter": (r"(?<=infer_engine_free\()", "int32_t how, "),
    "a retyped parameter": (r"(?<=infer_engine_cancel\(infer_engine \*engine, )infer_request_id", "int32_t"),
    "another handle": (r"infer_grammar_free\(infer_grammar", "infer_grammar_free(infer_prompt"),
    "a lost const": (r"(?<=infer_model_get_info\()const ", ""),
    "a lost const of bytes": (r"const void \*bytes", "void *bytes"),
    "no padding at all": (r"(?=typedef struct infer_error)", "#pragma pack(1)\n"),
    "a retyped result": (r"void(?= infer_engine_cancel)", "infer_status"),
    "a changed callback": (r"float fraction", "double fraction"),
    "swapped fields": (r"key_type, value_type", "value_type, key_type"),
    "an inserted field": (r"(?=uint64_t seed;)", "uint64_t stream;"),
    "a removed last field": (r"size_t counted_from;", ""),
    "a renamed field": (r"float min_p;", "float minimum_p;"),
    "a retyped field": (r"float top_p;", "int32_t top_p;"),
    "a retyped field beside an appended one": (r"size_t counted_from;", "double counted_from; size_t more;"),
    "a retyped array": (r"const infer_token \*tokens;", "const int64_t *tokens;"),
    "a changed typedef": (r"int32_t(?= infer_token;)", "uint32_t"),
    "a wider reserved field": (r"(?<=float mlp_sparsity;)\s*uint32_t reserved;", "uint32_t wide[3];"),
    "a longer struct in arrays": (r"(?=\} infer_message;)", "const char *name;"),
    "a longer error": (r"message\[508\]", "message[1020]"),
    "hidden padding": (r"(?=\} infer_sampling;)", "float more;"),
    "a changed constant": (r"INFER_FINISH_LENGTH = 2", "INFER_FINISH_LENGTH = 9"),
    "a changed flag": (r"INFER_MODEL_MLOCK = 1 << 3", "INFER_MODEL_MLOCK = 1 << 20"),
    "a removed flag": (r"INFER_MODEL_NO_MMAP = 1 << 2,", ""),
    "a changed macro": (r"(?<=INFER_MAX_TOP_LOGPROBS )32", "16"),
    "a removed macro": (r"#define INFER_ALL_LAYERS .*", ""),
}


@unittest.skipUnless(shutil.which("abidiff"), "abigail-tools is not installed")
class Header(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.today = abi.describe(HEADER)

    def breaks(self, pattern: str, replacement: str) -> str:
        header, count = re.subn(pattern, replacement, HEADER)
        self.assertGreater(count, 0)
        return abi.breaks(self.today, header)

    def test_it_keeps_the_baseline(self) -> None:
        for compiler in filter(shutil.which, {abi.CC, "gcc", "clang", "clang-14"}):
            with self.subTest(compiler):
                found = abi.breaks((BASELINE / "infer.abi").read_text(), HEADER, compiler)
                self.assertFalse(found, found)

    def test_additions_pass(self) -> None:
        for name, change in COMPATIBLE.items():
            with self.subTest(name):
                self.assertEqual(self.breaks(*change), "")

    def test_breaking_changes_fail(self) -> None:
        for name, change in BREAKING.items():
            with self.subTest(name):
                cause = "padd" if "padding" in name else r"\A(abidiff gives (4|12)|no longer true):"
                self.assertRegex(self.breaks(*change), cause)


class Release(unittest.TestCase):
    def test_the_baseline_has_what_it_added(self) -> None:
        self.assertEqual((BASELINE / "version.txt").read_text(), f"{VERSION}\n", "build renew_baseline")


class Programs(unittest.TestCase):
    """Each baseline gets lines that cannot hold, which must be all that is missed."""

    def test_no_flag_is_lost(self) -> None:
        baseline = (BASELINE / "flags.txt").read_text() + "--never serve quantize\n--help nothing\n"
        self.assertEqual(
            commands.lost_flags(baseline), ["nothing --help", "quantize --never", "serve --never"]
        )

    def test_no_route_is_lost(self) -> None:
        baseline = (BASELINE / "routes.txt").read_text() + "GET /never\nPOST /health\n"
        self.assertEqual(commands.lost_routes(baseline), ["GET /never", "POST /health"])


if __name__ == "__main__":
    unittest.main()
