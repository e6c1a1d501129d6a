"""The `quantize` program, driven as its users drive it."""

from __future__ import annotations

import json
import math
import os
import resource
import signal
import struct
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

import tiny
from models.checkpoints import write_checkpoint
from models.variants import BY_NAME

from support.programs import Argument, ProgramTest, Result, command, run

MATRIX = "blk.0.ffn_up.weight"
MIXES = json.loads(Path(__file__).with_name("mixes.json").read_text())


class QuantizeTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.model = tiny.decoder(n_layers=2).randomize()
        self.source = self.model.save(self.scratch / "in.gguf")
        self.out = self.scratch / "out.gguf"

    def quantize(self, *arguments: Argument) -> tiny.Model:
        self.succeed("quantize", self.source, self.out, *arguments)
        return tiny.load(self.out)

    def attempt(self, *arguments: Argument) -> Result:
        """Saves the model, which the test may have changed, and runs the program on it."""
        return run("quantize", self.model.save(self.source), self.out, *arguments)

    def assert_nothing_written(self) -> None:
        self.assertEqual(os.listdir(self.scratch), [self.source.name])

    def split(self) -> list[Path]:
        names = list(self.model.tensors)
        paths = []
        for index, share in enumerate([[], names[:5], names[5:]]):
            keys = {"split.no": index, "split.count": 3, "split.tensors.count": len(names)}
            part = tiny.Model(keys if index else self.model.keys | keys)
            part.tensors = {name: self.model.tensors[name] for name in share}
            paths.append(part.save(self.scratch / f"in-{index + 1:05}-of-00003.gguf"))
        return paths


class Types(QuantizeTest):
    def test_mixes_are_llama_quantizes(self) -> None:
        for name, mix, inputs in tiny.mix_cases(self.scratch):
            with self.subTest(model=name, mix=mix):
                self.succeed("quantize", *inputs, self.out, mix.lower())
                self.assertEqual(tiny.describe_mix(tiny.load(self.out)), MIXES[name][mix])

    def test_mixes_by_number(self) -> None:
        tiny.MIX_MODELS["tied"].save(self.source)
        for described in set(MIXES["tied"].values()):
            self.assertEqual(tiny.describe_mix(self.quantize(described.split()[0])), described)

    def test_mxfp4(self) -> None:
        self.assertIn("without experts at Q8_0; --pure", self.attempt("MXFP4").stderr)
        self.assertEqual(self.quantize("MXFP4", "--pure").tensors[MATRIX].kind, "MXFP4")
        self.model = tiny.MIX_MODELS["4 experts"]
        self.assertNotIn("warning", self.attempt("MXFP4").stderr)
        self.assertEqual(tiny.describe_mix(tiny.load(self.out)), MIXES["4 experts"]["MXFP4_MOE"])

    def test_pure(self) -> None:
        kinds = {(len(t.shape), t.kind) for t in self.quantize("15", "--pure").tensors.values()}
        self.assertEqual(kinds, {(1, "F32"), (2, "Q4_K")})

    def test_types_by_name(self) -> None:
        rules = [r"--tensor-type=blk\.(0|7)\.attn=q8_0", "--tensor-type", "attn_q=BF16"]
        ends = ["--token-embedding-type", "f16", "--output-tensor-type", "q5_1"]
        tensors = self.quantize("Q4_0", *rules, *ends).tensors
        expected = {"blk.0.attn_q": "Q8_0", "blk.1.attn_q": "BF16", "blk.1.attn_k": "Q4_0"}
        expected |= {"blk.0.attn_norm": "F32", "token_embd": "F16", "output": "Q5_1"}
        self.assertEqual({name: tensors[f"{name}.weight"].kind for name in expected}, expected)

    def test_warnings(self) -> None:
        self.assertIn(
            '"ffn_donw=F16" applies to no', self.attempt("Q4_0", "--tensor-type=ffn_donw=F16").stderr
        )
        self.assertIn("--imatrix", self.attempt("Q2_K_S").stderr)
        self.assertIn("ternary", self.attempt("TQ2_0").stderr)
        again = ("quantize", self.out, self.scratch / "again.gguf", "Q8_0")
        self.assertIn("already quantized", self.succeed(*again).stderr)
        self.assertNotIn("warning", self.succeed(*again, "--allow-requantize").stderr)

    def test_dry_run_lists_what_a_real_run_writes(self) -> None:
        result = self.succeed("quantize", "--dry-run", self.source, self.out, "Q4_K_M")
        self.assert_nothing_written()
        self.assertEqual(result, self.succeed("quantize", self.source, "Q4_K_M", "--dry-run"))
        listed = {words[0]: words[-3] for words in map(str.split, result.stdout.splitlines())}
        tensors = self.quantize("Q4_K_M").tensors
        self.assertEqual(listed, {name: tensor.kind for name, tensor in tensors.items()})
        bits = (
            8 * sum(t.n_bytes for t in tensors.values()) / sum(math.prod(t.shape) for t in tensors.values())
        )
        self.assertIn(f"{bits:.2f} bits", result.stderr)


class Contents(QuantizeTest):
    def test_floats_survive_every_batch_and_float_type(self) -> None:
        self.model.tensors[MATRIX] = tiny.Tensor((96, 4000, 3))  # more than one batch, in uneven runs
        self.model.randomize().save(self.source)
        self.assertEqual(
            tiny.floats(self.quantize("F16", 1).tensors[MATRIX]), tiny.floats(self.model.tensors[MATRIX])
        )
        self.succeed("quantize", self.out, self.source, "BF16", "-t", 2)
        self.assertEqual(self.quantize("F32", 1).tensors, self.model.tensors)

    def test_quantized_weights_are_close(self) -> None:
        for kind in ("Q4_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_NL", "IQ4_XS"):
            bits = int(kind.partition("Q")[2][0])
            self.quantize(kind, "--pure")
            self.succeed("quantize", self.out, self.scratch / "back.gguf", "F32")
            for name, tensor in tiny.load(self.scratch / "back.gguf").tensors.items():
                original = tiny.floats(self.model.tensors[name])
                # Rounding to 2^bits steps over 3 standard deviations each way.
                bound = math.hypot(*original) * 6 / 2**bits / math.sqrt(12)
                self.assertLess(math.dist(tiny.floats(tensor), original), bound, (kind, name))

    def test_threads_do_not_change_the_file(self) -> None:
        self.model.tensors[MATRIX] = tiny.Tensor((256, 1100))
        self.model.randomize().save(self.source)
        self.assertTrue(self.quantize("Q4_K_M", 1) == self.quantize("Q4_K_M", "-t", 3))

    def test_keys_are_kept_and_parts_joined(self) -> None:
        expected = self.model.keys | {"general.file_type": 7, "general.quantization_version": 2}
        whole = self.quantize("Q8_0")
        self.assertEqual(whole.keys, expected)
        self.model.keys["general.alignment"] = 24
        self.source = self.split()[0]
        self.assertEqual(self.quantize("Q8_0"), whole)

    def test_blocks_of_the_right_type_and_unknown_tensors_are_copied(self) -> None:
        self.model.tensors[MATRIX] = tiny.Tensor((32, 2), "Q8_0", bytes(range(68)))
        self.model.tensors["extra"] = tiny.Tensor((82, 2), "I8", bytes(range(164)))
        self.assertIn("copied", self.attempt("Q8_0").stderr)
        for name in (MATRIX, "extra"):
            self.assertEqual(tiny.load(self.out).tensors[name], self.model.tensors[name])

    def test_scales_stay_beside_their_matrices(self) -> None:
        scales = {f"blk.0.ffn_up.{name}": struct.pack("<f", 0.01) for name in ("scale", "input_scale")}
        self.model.tensors |= {name: tiny.Tensor((1,), data=data) for name, data in scales.items()}
        self.model.tensors[MATRIX] = tiny.Tensor((2, 2), "F8_E4M3", bytes([0x01, 0x38, 0xC4, 0x7E]))
        self.assertNotIn("warning", self.attempt("F16").stderr)
        written = tiny.load(self.out).tensors
        self.assertEqual(tiny.floats(written[MATRIX]), (2**-9, 1, -3, 448))
        self.assertEqual({name: written[name].data for name in scales}, scales)
        self.model.tensors[MATRIX] = tiny.Tensor((256, 2), "F8_E4M3")
        self.assertIn("already quantized", self.attempt("Q8_0").stderr)

    def test_output_to_standard_output(self) -> None:
        self.quantize("Q4_0")
        self.assertEqual(
            self.succeed("quantize", self.source, "/dev/stdout", "Q4_0").raw_stdout, self.out.read_bytes()
        )
        with tempfile.TemporaryFile(dir=self.scratch) as nameless:
            self.succeed("quantize", self.source, "/dev/stdout", "Q4_0", stdout=nameless)
            self.assertEqual(nameless.read(), self.out.read_bytes())


class BadInput(QuantizeTest):
    def test_usage(self) -> None:
        for arguments, part in [
            ([], "IN OUT TYPE"),
            (["IQ3_M"], "Q2_K_S TQ2_0"),
            (["Q4_0", "many"], "threads"),
            (["Q4_0", 1, 2], "unexpected"),
            (["Q4_0", "--puer"], "--pure"),
            (["Q4_0", "--tensor-type", "ffn"], "PATTERN=TYPE"),
            (["Q4_0", "--tensor-type", "ffn=IQ2_S"], "IQ2_S"),
            (["Q4_0", "--tensor-type", "ffn=F8_E4M3"], "F8_E4M3"),
            (["Q4_0", "--tensor-type", "(=F16"], "regular expression"),
        ]:
            self.assert_error(self.attempt(*arguments), part, status=2)
        self.assert_nothing_written()

    def test_help_names_every_type(self) -> None:
        words = self.succeed("quantize", "--help").stdout.replace(",", " ").split()
        self.assertLessEqual(set(tiny.MIX_NAMES.split()), set(words))

    def test_weights_that_cannot_be_stored(self) -> None:
        for value, kind, part in [
            (math.nan, "F32", "NaN"),
            (-math.inf, "Q4_K", "infinity"),
            (65520, "F16", "overflows F16"),
            (-1e9, "Q8_0", "overflows Q8_0"),
            (3.4e38, "BF16", "overflows BF16"),
        ]:
            self.model.tensors[MATRIX].data = bytes(4 * 300) + struct.pack("<f", value)
            self.assert_error(self.attempt(kind), MATRIX, "row 1", part)
            self.assert_nothing_written()
        self.assertEqual(self.attempt("F16", "--tensor-type", f"{MATRIX}=F32").status, 0)

    def test_files_that_are_no_convertible_model(self) -> None:
        keys, tensors = self.model.keys, self.model.tensors
        for self.model, part in [
            (tiny.Model(keys | {"general.architecture": "mamba9"}, tensors), "mamba9"),
            (tiny.Model(keys | {"general.type": "adapter"}, tensors), "adapter"),
            (tiny.Model({}, tensors), "general.architecture"),
            (tiny.Model(keys), "no weight matrices"),
            (tiny.Model(keys, tensors | {MATRIX: tiny.Tensor((256, 2), "I8")}), "I8"),
        ]:
            self.assert_error(self.attempt("Q4_0"), str(self.source), part)
            self.assert_nothing_written()
        os.truncate(self.source, self.source.stat().st_size - 100)
        self.assert_error(run("quantize", self.source, self.out, "Q4_0"), "cut short")

    def test_only_a_repository_name_is_looked_up(self) -> None:
        options = {
            "cwd": self.scratch,
            "env": {"HF_HUB_OFFLINE": "1", "LLAMA_CACHE": str(self.scratch / "hub")},
        }
        (self.scratch / "models").mkdir()
        for name in ("typo", "some/typo.gguf", "./typo", "models/typo", "a/b/c"):
            self.assert_error(run("quantize", name, self.out, "Q4_0", **options), name, "No such file")
        self.assert_error(run("quantize", "user/repo", self.out, "Q4_0", **options), "user/repo", "cache")


class NothingIsLost(QuantizeTest):
    def assert_refused_by_any_name(self, source: Path, victim: Path) -> None:
        before = victim.read_bytes()
        soft, hard = self.scratch / "soft", self.scratch / "hard"
        soft.symlink_to(victim)
        os.link(victim, hard)
        for out in (victim, f"{victim.parent}/./{victim.name}", soft, hard):
            self.assert_error(run("quantize", source, out, "Q4_0"), "same file")
            self.assertEqual(victim.read_bytes(), before)

    def test_output_is_the_input(self) -> None:
        self.assert_refused_by_any_name(self.source, self.source)

    def test_output_is_a_later_part(self) -> None:
        parts = self.split()
        self.assert_refused_by_any_name(parts[0], parts[2])

    def test_output_is_a_file_of_the_checkpoint(self) -> None:
        folder = write_checkpoint(self.scratch / "checkpoint", BY_NAME["llama"])
        blob = (folder / "config.json").rename(self.scratch / "blob")
        (folder / "config.json").symlink_to(blob)  # as in the hub's cache
        self.assert_refused_by_any_name(folder, blob)

    def test_output_beside_the_checkpoint_can_be_written_again(self) -> None:
        folder = self.scratch / "checkpoint"
        write_checkpoint(folder, BY_NAME["llama"])
        for kind in ("F16", "Q8_0"):
            self.succeed("quantize", folder, folder / "model.gguf", kind)
            self.assertEqual(tiny.load(folder / "model.gguf").tensors[MATRIX].kind, kind)

    def test_failed_writes_keep_the_old_output(self) -> None:
        self.out.write_text("old")

        def limit() -> None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

        self.assert_error(run("quantize", self.source, self.out, "F16", preexec_fn=limit), "File too large")
        self.assertEqual(self.out.read_text(), "old")
        self.out.unlink()
        self.assert_nothing_written()
        self.assert_error(run("quantize", self.source, self.out / "x", "F16"), "No such file")
        self.assert_error(run("quantize", self.source, self.scratch, "F16"), "directory")

    def test_termination_leaves_nothing(self) -> None:
        self.model.tensors[MATRIX] = tiny.Tensor((4096, 1 << 17))  # sparse, and seconds of work
        self.model.save(self.source)
        for number in (signal.SIGTERM, signal.SIGPIPE):
            with subprocess.Popen(command("quantize", self.source, self.out, "Q4_K", 1)) as process:
                while process.poll() is None and not any(p.stat().st_size for p in self.scratch.glob("out*")):
                    time.sleep(0.005)
                process.send_signal(number)
                self.assertEqual(process.wait(), -number)
            self.assert_nothing_written()

    def test_threads_that_cannot_start_leave_nothing(self) -> None:
        self.model.tensors[MATRIX] = tiny.Tensor((4096, 64))
        impossible = {"OMP_STACKSIZE": "1000000G"}
        result = run("quantize", self.model.save(self.source), self.out, "Q8_0", 2, env=impossible)
        if "libgomp" not in result.stderr:
            self.skipTest("this OpenMP runtime does not exit")
        self.assert_nothing_written()


if __name__ == "__main__":
    unittest.main()
