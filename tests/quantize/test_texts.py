"""What `quantize` does with a text: the closing report, and `--save-imatrix`."""

from __future__ import annotations

import math
import os
import pty
import re
import resource
import subprocess
import unittest
from contextlib import suppress
from pathlib import Path

import tiny
from models.checkpoints import stored_shapes, write_checkpoint
from models.variants import BY_NAME
from running import CHUNK, TextTest, digits

from support.programs import IS_SANITIZED, Argument, command, run

RECORDED = Path(__file__).with_name("imatrices")
SCORED = CHUNK // 2 - 1  # tokens of a chunk


class Report(TextTest):
    def test_the_report_is_that_of_infer_perplexity(self) -> None:
        for name in ("gpt2", "qwen35", "mixtral"):
            with self.subTest(name):
                self.source = self.checkpoint(name)
                found = self.figures(self.attempt("--eval", self.text, "--eval-tokens", 3 * CHUNK + 9))
                self.assertEqual(
                    found, self.perplexity(self.as_gguf(self.source), self.text, "-c", CHUNK, "--chunks", 3)
                )
                self.assertEqual(found[-1], str(3 * SCORED))

    def test_chunks_have_512_tokens_and_a_bos(self) -> None:
        self.source = self.checkpoint("qwen2", context=2048)
        settings = self.source / "tokenizer_config.json"
        settings.write_text(settings.read_text().replace('"add_bos_token": false', '"add_bos_token": true'))
        base = self.as_gguf(self.source)
        self.assertTrue(tiny.load(base).keys["tokenizer.ggml.add_bos_token"])
        text = self.write("long.txt", digits(17, seed=2))
        found = self.figures(self.attempt("--eval", text, "-t", 2))
        self.assertEqual(found, self.perplexity(base, text))
        self.assertEqual(found[-1], "510")

    def test_experts_that_are_read_in_several_pieces(self) -> None:
        variant, width = BY_NAME["mixtral"], 4224  # rows of 1 kB, and a piece has 4 MB
        changes = {
            "num_hidden_layers": 1,
            "num_local_experts": 2,
            "intermediate_size": width,
            "max_position_embeddings": CHUNK,
        }
        shapes = {
            name: [shape[0], width] if ".w2." in name else [width, shape[1]] if "experts" in name else shape
            for name, shape in stored_shapes(variant).items()
            if not re.search(r"layers\.[1-9]|experts\.[2-9]", name)
        }
        shapes["model.layers.0.block_sparse_moe.gate.weight"][0] = 2
        self.source = write_checkpoint(self.scratch / "wide", variant, changes, shapes)
        found = self.figures(self.attempt("--eval", self.text, "--eval-tokens", 1))
        self.assertEqual(
            found, self.perplexity(self.as_gguf(self.source), self.text, "-c", CHUNK, "--chunks", 1)
        )

    def test_the_unused_part_of_the_calibration_text_is_scored(self) -> None:
        rest = self.write("rest.txt", digits(2, seed=2))
        both = self.write("both.txt", self.text.read_text() + rest.read_text())
        result = self.attempt("--calib", both, "--calib-tokens", 4 * CHUNK)
        self.assertIn("both.txt that calibration did not use", result.stderr)
        self.assertEqual(self.figures(result), self.perplexity(self.as_gguf(self.source), rest, "-c", CHUNK))

    def test_scores_on_calibration_tokens_say_so(self) -> None:
        self.assertIn("flatters", self.attempt("--calib", self.text).stderr)
        self.assertIn("flatters", self.attempt("--calib", self.text, "--eval", self.text).stderr)
        result = self.attempt(
            "--calib", self.text, "--calib-tokens", 9999, "--eval", self.write("other.txt", digits(1, seed=3))
        )
        self.assertRegex(result.stderr, r"has only 256 tokens(?s:.*)other\.txt\n\Z")

    def test_scoring_can_be_skipped(self) -> None:
        self.assertRegex(
            self.attempt("--calib", self.text, "--eval-tokens", 0).stderr, r"wrote .*out\.gguf\n\Z"
        )

    def test_a_failure_while_scoring_keeps_the_output(self) -> None:
        model = self.editable()
        gain = model.tensors["output_norm.weight"]
        gain.data = tiny.pack_floats([3e38] * gain.shape[0])
        self.source = model.save(self.scratch / "overflows.gguf")
        result = self.attempt("--eval", self.text)
        self.assertEqual(result.status, 1)
        self.assertRegex(result.stderr, r"wrote .*\n.*is written, but could not be scored.*not finite.*\n\Z")
        self.assertEqual(tiny.load(self.out).tensors["output_norm.weight"].data, gain.data)

    def test_a_terminal_shows_each_phase(self) -> None:
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        arguments = command("quantize", self.source, self.out, "Q4_0", "--eval", self.text, "-t", 1)
        with subprocess.Popen(arguments, stderr=terminal, env={**os.environ, "TERM": "xterm"}):
            os.close(terminal)
            shown = b""
            with suppress(OSError):  # how Linux ends the output of a closed terminal
                while block := os.read(screen, 4096):
                    shown += block
        self.assertRegex(shown.decode(), r"(?s)\rwriting \[.*wrote.*\rscoring \[.*\r\x1b\[KKL divergence")


@unittest.skipIf(IS_SANITIZED, "sanitizers hold on to freed memory")
class Memory(TextTest):
    def large_model(self, n_layers: int, width: int) -> Path:
        """Zeros, in a sparse file."""
        keys = tiny.load(self.as_gguf(self.source)).keys
        model = tiny.decoder(
            n_layers=n_layers, width=width, ffn_width=width, n_rows=width, n_kv_heads=4, tied=True
        )
        model.keys |= {
            key: value for key, value in keys.items() if re.search("ggml.(model|pre|tokens|merges)", key)
        }
        model.keys["llama.context_length"] = 8
        model.tensors["token_embd.weight"] = tiny.Tensor((width, len(keys["tokenizer.ggml.tokens"])))
        for layer in range(n_layers):
            model.tensors[f"blk.{layer}.ffn_norm.weight"] = tiny.Tensor((width,))
            model.tensors[f"blk.{layer}.ffn_gate.weight"] = tiny.Tensor((width, width))
        return model.save(self.scratch / "large.gguf")

    def peak_bytes(self, source: Path, *flags: Argument) -> int:
        arguments = command("quantize", source, self.out, *flags, "-t", 1, "--eval-tokens", 8)
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            peak_kb = 0
            while process.poll() is None:  # ru_maxrss would include this process's own
                with suppress(OSError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak_kb = max([peak_kb, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.005)
            self.assertIn("KL divergence", process.stderr.read())
        self.assertGreater(peak_kb, 0)
        return peak_kb * 1000

    def test_it_is_that_of_an_op(self) -> None:
        source = self.large_model(n_layers=10, width=1024)  # 290 MB
        self.assertLess(self.peak_bytes(source, "F16", "--eval", self.text), source.stat().st_size / 5)

    def test_measuring_and_calibrating_do_not_take_more_with_more_layers(self) -> None:
        flags: list[Argument] = ["auto", "--bpw", 16, "--calib", self.text, "--calib-tokens", 8]
        flags += ["--tensor-type", "ffn_down=Q8_0", "--tensor-type", "ffn|attn_[qkv]=F16"]
        shallow, deep = (self.peak_bytes(self.large_model(n, 512), *flags) for n in (2, 10))
        self.assertLess(deep - shallow, 4e6)  # of 59 MB more weights

    def test_too_many_tokens_for_it_get_a_warning(self) -> None:
        def limit_memory() -> None:
            resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

        text = self.write("long.txt", digits(4096, seed=1))
        flags: list[Argument] = ["--calib", text, "--calib-tokens", 1 << 18, "-t", 1]
        source = self.large_model(n_layers=1, width=1024)
        result = run("quantize", source, self.out, "Q4_0", *flags, preexec_fn=limit_memory)
        self.assertRegex(result.stderr, r"\A.*needs about [\d.]+ GB of memory.*try --calib-tokens \d{4,5}\n")
        self.assertRegex(result.stderr, r"out of memory.*\n\Z")


class Texts(TextTest):
    def test_however_a_text_was_saved(self) -> None:
        text = "".join(f"Line {i}: naïve café, 日本語\n" for i in range(9))
        expected = self.figures(self.attempt("--eval", self.write("plain.txt", text)))
        windows = "\ufeff" + text.replace("\n", "\r\n")
        for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
            saved = self.write("saved.txt", windows.encode(encoding))
            self.assertEqual(self.figures(self.attempt("--eval", saved)), expected, encoding)
        piped = run("quantize", self.source, self.out, "Q4_0", "--eval", "-", "-t", 1, stdin=text.encode())
        self.assertEqual(self.figures(piped), expected)

    def test_unusable_texts_are_refused_before_any_work(self) -> None:
        self.out.write_text("old")
        cases = {
            self.write("empty", ""): "has 0 tokens",
            self.write("short", "1234567"): "has 7 tokens, and a chunk takes 64",
            self.write("unmarked", digits(2, seed=1).encode("utf-16-le")): "save the text as UTF-8",
            self.as_gguf(self.source): "not plain text",
            self.scratch / "absent": "No such file",
            self.source: "directory",
        }
        for flag in ("--calib", "--eval"):
            for path, cause in cases.items():
                self.assert_error(self.attempt(flag, path), path.name, cause)
        self.assertEqual([path.read_text() for path in self.scratch.glob("out*")], ["old"])

    def test_a_text_is_never_overwritten(self) -> None:
        before = self.text.read_bytes()
        for flag in ("--calib", "--eval"):
            self.assert_error(run("quantize", self.source, self.text, "Q4_0", flag, self.text), "same file")
        for victim in (self.text, self.source / "config.json", f"{self.scratch}/./out.gguf"):
            self.assert_error(self.attempt("--calib", self.text, "--save-imatrix", victim), "same file")
        self.assertEqual(self.text.read_bytes(), before)
        self.assertEqual(list(self.scratch.glob("out*")), [])

    def test_outputs_are_checked_first(self) -> None:
        saved, nowhere = self.scratch / "saved.gguf", self.scratch / "absent" / "file"
        self.assert_error(self.attempt("--calib", self.text, "--save-imatrix", nowhere), "No such file")
        self.out = nowhere
        self.assert_error(self.attempt("--calib", self.text, "--save-imatrix", saved), "No such file")
        self.assertFalse(saved.exists())
        self.out = Path("/dev/stdout")
        self.assert_error(self.attempt("--eval", self.text), "cannot be read back")

    def test_wrong_usage(self) -> None:
        self.assert_error(self.attempt("--calib-tokens", 64), "needs --calib", status=2)
        self.assert_error(self.attempt("--eval-tokens", 64), "needs --eval", status=2)
        self.assert_error(self.attempt("--save-imatrix", self.out), "needs --calib", status=2)
        self.assert_error(self.attempt("--calib", "-", "--eval", "-"), "stdin", status=2)
        self.assert_error(
            self.attempt("--calib", self.text, "--save-imatrix", self.out, "--dry-run"), "--dry-run", status=2
        )

    def test_calibration_counts_as_an_imatrix_in_a_mix(self) -> None:
        self.assertIn(
            "without an importance", self.succeed("quantize", self.source, "Q2_K_S", "--dry-run").stderr
        )
        listed = self.succeed("quantize", self.source, "Q2_K_S", "--dry-run", "--calib", self.text)
        self.assertNotIn("without an importance", listed.stderr)


class SavedImatrix(TextTest):
    def save(self, text: Path, *flags: Argument) -> tiny.Model:
        self.succeed("quantize", self.source, "--calib", text, "--save-imatrix", self.out, "-t", 1, *flags)
        return tiny.load(self.out)

    def test_it_is_what_llama_imatrix_writes(self) -> None:
        text = self.write("pangram.txt", tiny.PANGRAMS)
        for name in ("mixtral", "gpt2", "qwen35"):
            self.source = self.checkpoint(name)
            found, expected = (
                self.save(text, "--calib-tokens", 2 * CHUNK),
                tiny.load(RECORDED / f"{name}.gguf"),
            )
            self.assertEqual(found.keys, expected.keys | {"imatrix.datasets": ["pangram.txt"]})
            self.assertEqual(set(found.tensors), set(expected.tensors))
            for entry, tensor in expected.tensors.items():
                ours = found.tensors[entry]
                self.assertEqual((*ours.shape, 1)[:2], (*tensor.shape, 1)[:2], entry)
                # llama.cpp's attention and GELU round to F16, which has 11 bits.
                tolerance = 0 if entry.endswith(".counts") else 2**-8
                for a, b in zip(tiny.floats(ours), tiny.floats(tensor)):
                    self.assertTrue(math.isclose(a, b, rel_tol=tolerance), (name, entry, a, b))

    def test_experts_that_never_fire(self) -> None:
        self.source = self.checkpoint("mixtral")
        saved = self.save(self.write("monotone.txt", "1" * CHUNK))
        self.assertIn(0, tiny.floats(saved.tensors["blk.0.ffn_down_exps.weight.counts"]))
        result = self.succeed(
            "quantize", self.source, self.scratch / "model.gguf", "Q4_0", "--imatrix", self.out
        )
        self.assertNotIn("warning", result.stderr)

    def test_it_depends_neither_on_threads_nor_on_a_model_being_written(self) -> None:
        self.save(self.text)
        other = self.scratch / "other.gguf"
        flags: list[Argument] = ["--calib", self.text, "--save-imatrix", other, "-t", 3]
        self.succeed(
            "quantize", self.source, self.scratch / "model.gguf", "Q8_0", *flags, env={"OMP_DYNAMIC": "false"}
        )
        self.assertEqual(other.read_bytes(), self.out.read_bytes())

    def test_damaged_weights_are_refused(self) -> None:
        model = self.editable()
        model.tensors["blk.1.ffn_up.weight"].data = tiny.pack_floats([math.nan])
        source = model.save(self.scratch / "damaged.gguf")
        result = run(
            "quantize", source, "--calib", self.text, "--calib-tokens", 64, "--save-imatrix", self.out
        )
        self.assert_error(result, "blk.1.ffn_up.weight has a NaN in row 0")
        self.assertFalse(self.out.exists())


if __name__ == "__main__":
    unittest.main()
