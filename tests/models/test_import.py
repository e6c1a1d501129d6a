"""What `quantize` makes of a checkpoint's variations, and what it says about those that it cannot convert."""

from __future__ import annotations

import json
import math
import struct
import unittest
from pathlib import Path

from models.checkpoints import (
    Shapes,
    stored_shapes,
    write_checkpoint,
    write_json,
    write_modules,
    write_tokenizer,
)
from models.logits import MAX_MEAN_KL, LogitsTest, mean_kl
from models.test_architectures import oracle
from models.variants import BY_NAME, LLAMA3_ROPE, LONGROPE, YARN, Config

from support.programs import run

BAD_CONFIGS: list[tuple[str, Config, str]] = [
    (
        "qwen3",
        {"model_type": "mamba"},
        "unsupported model_type 'mamba'; the supported ones are bert, bitnet,",
    ),
    ("qwen3", {"model_type": None}, "model_type is missing"),
    ("qwen3", {"quantization_config": {"quant_method": "hqq"}}, "already quantized"),
    (
        "deepseek2-glm-fp8",
        {"quantization_config": {"quant_method": "fp8"}},
        "one for each block of weight_block_size",
    ),
    ("qwen3", {"hidden_act": "relu"}, 'hidden_act is "relu", but must be silu'),
    ("qwen3", {"use_sliding_window": True}, "use_sliding_window is true"),
    ("qwen3", {"hidden_size": None}, "hidden_size|n_embd is missing"),
    ("qwen3", {"hidden_size": "64"}, 'hidden_size is "64", but must be a whole number'),
    ("qwen3", {"hidden_size": 1 << 40}, "hidden_size is 1099511627776"),
    ("qwen3", {"num_attention_heads": 0}, "head_count is 0"),
    ("qwen3", {"num_key_value_heads": 3}, "is not a multiple of"),
    ("qwen3", {"rope_theta": -1}, "rope.freq_base: expected a finite number above 0"),
    ("qwen3", {"rope_theta": math.nan}, 'rope_theta is "NaN", but must be a number'),
    ("qwen3", {"rope_scaling": math.nan}, "rope_scaling must be objects"),
    ("gemma2", {"attn_logit_softcapping": math.inf}, 'attn_logit_softcapping is "Infinity"'),
    ("qwen3", {"rope_scaling": {**YARN, "factor": math.inf}}, "factor must be a number"),
    ("qwen3", {"rope_scaling": {**YARN, "mscale": -math.inf}}, "mscale must be a number"),
    ("deepseek2-lite", {"rope_parameters": {**YARN, "mscale_all_dim": math.nan}}, "mscale_all_dim must be"),
    ("qwen3", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "unsupported rope_type 'dynamic'"),
    ("qwen3", {"rope_scaling": {"type": "linear"}}, "factor must be a number above 0"),
    ("qwen3", {"rope_scaling": LLAMA3_ROPE}, "needs rope_freqs, which a qwen3 file cannot hold"),
    (
        "qwen3",
        {"intermediate_size": 128},
        "mlp.gate_proj.weight: expected [128, 64] by config.json, found [96, 64]",
    ),
    ("qwen3", {"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight: this tensor is missing"),
    ("qwen3", {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight: a qwen3 model"),
    ("qwen2", {"tie_word_embeddings": False}, "lm_head.weight: this tensor is missing"),
    ("qwen3moe", {"num_experts_per_tok": 7}, "expert_used_count is 7, but must be 1 to 6"),
    ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers is [0]"),
    ("phi3", {"rope_scaling": LONGROPE}, "long_factor must be a list of 8 numbers"),
    ("gemma3", {"layer_types": ["full_attention"]}, "expected a value for each layer, found 1"),
    ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
    ("gpt2", {"activation_function": "relu"}, "'relu' is not supported"),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is true"),
    ("gptneox", {"rotary_pct": 0.125}, "rope.dimension_count is 5, but must be even"),
    ("qwen35", {"linear_num_key_heads": 4}, "is not a multiple of"),
    ("gemma4", {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention is "all"'),
    ("gemma4-shared", {"use_double_wide_mlp": False}, "layers.3.mlp.gate_proj.weight: expected [96, 64]"),
    ("gpt-oss", {"swiglu_limit": 5}, "swiglu_limit is 5"),
    ("gpt-oss-mxfp4", {"intermediate_size": 64}, "gate_up_proj_blocks: expected [6, 128, 2, 16]"),
    ("deepseek2-lite", {"scoring_func": "sigmoid"}, 'scoring_func is "sigmoid"'),
    (
        "deepseek2-v3",
        {"v_head_dim": 16},
        "kv_b_proj.weight: expected [192, 32] by config.json, found [224, 32]",
    ),
    ("smollm3", {"no_rope_layers": [1, "no"]}, "must be a whole number, or one for each layer"),
    ("bitnet-packed", {"quantization_config": None}, "unsupported dtype U8"),
    ("bitnet-packed", {"intermediate_size": 512}, "expected 512 rows of 256 weights"),
    ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    (
        "bert",
        {"architectures": ["BertForSequenceClassification"]},
        "classifier.weight: this tensor is missing",
    ),
]


def key_bytes(key: str, type_id: int, value: bytes) -> bytes:
    """A key and its value as they stand in a GGUF file."""
    return struct.pack("<Q", len(key)) + key.encode() + struct.pack("<I", type_id) + value


def name_bytes(name: str) -> bytes:
    return key_bytes("general.name", 8, struct.pack("<Q", len(name)) + name.encode())


class Import(LogitsTest):
    def checkpoint(self, name: str, changes: Config | None = None, extra: Shapes | None = None) -> Path:
        variant = BY_NAME[name]
        return write_checkpoint(
            self.scratch / name, variant, changes, {**stored_shapes(variant), **(extra or {})}
        )

    def assert_refused(self, checkpoint: Path, *parts: str) -> None:
        self.assert_error(run("quantize", checkpoint, self.scratch / "out.gguf", "F16"), *parts)
        self.assertFalse((self.scratch / "out.gguf").exists())

    def test_bad_configs(self) -> None:
        for name, changes, message in BAD_CONFIGS:
            with self.subTest(changes):
                self.assert_refused(self.checkpoint(name, changes), message)

    def test_missing_shard(self) -> None:
        checkpoint = self.checkpoint("qwen2")
        (checkpoint / "model-00002-of-00003.safetensors").unlink()
        self.assert_refused(checkpoint, "model-00002-of-00003.safetensors")

    def test_only_pickled_weights(self) -> None:
        checkpoint = self.checkpoint("qwen3")
        (checkpoint / "model.safetensors").rename(checkpoint / "pytorch_model.bin")
        self.assert_refused(checkpoint, ".bin", "safetensors")

    def test_integer_weights(self) -> None:
        weights = self.checkpoint("qwen3") / "model.safetensors"
        weights.write_bytes(weights.read_bytes().replace(b'"BF16"', b' "I16"', 1))
        self.assert_refused(weights.parent, "lm_head.weight: unsupported dtype I16")

    def test_fp8_weights_are_not_taken_without_their_scales(self) -> None:
        weights = self.checkpoint("qwen3") / "model.safetensors"
        data = weights.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        start, stop = header["lm_head.weight"]["data_offsets"]
        header["lm_head.weight"] |= {"dtype": "F8_E4M3", "data_offsets": [start, (start + stop) // 2]}
        text = json.dumps(header).encode()
        weights.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
        self.assert_refused(weights.parent, "lm_head.weight: unsupported dtype F8_E4M3")

    def test_missing_expert(self) -> None:
        variant, lost = BY_NAME["qwen3moe"], "model.layers.1.mlp.experts.4.up_proj.weight"
        shapes = {name: shape for name, shape in stored_shapes(variant).items() if name != lost}
        self.assert_refused(write_checkpoint(self.scratch / "in", variant, shapes=shapes), lost, "missing")

    def test_no_tensor_that_counts_is_dropped(self) -> None:
        for name, tensor in (
            ("qwen3", "model.layers.0.mlp.up_proj.bias"),
            ("qwen3", "model.layers.0.mlp.up_proj.weight_scale"),
            ("qwen3", "score.weight"),
            ("qwen35-vision", "lm_head.bias"),
            ("qwen35-vision", "score.weight"),
        ):
            with self.subTest(tensor):
                self.assert_refused(self.checkpoint(name, extra={tensor: [96]}), tensor, "no such tensor")

    def test_what_takes_no_part_changes_nothing(self) -> None:
        cases: list[tuple[str, Config, Shapes]] = [
            (
                "gpt2",
                {},
                {"transformer.h.0.attn.bias": [1, 1, 8, 8], "transformer.h.0.attn.masked_bias": [1]},
            ),
            ("gptneox", {}, {"gpt_neox.layers.0.attention.rotary_emb.inv_freq": [5]}),
            ("qwen35", {}, {"mtp.fc.weight": [64, 128]}),
            ("llama-linear", {"sliding_window": 8}, {}),
            ("qwen3", {"time_step_limit": [0, math.inf], "attention_dropout": math.nan}, {}),
            ("deepseek2-v3", {"num_nextn_predict_layers": 1}, {"model.layers.2.eh_proj.weight": [64, 128]}),
            ("gemma4-shared", {}, {"model.layers.4.self_attn.k_proj.weight": [64, 64]}),
            ("deepseek2-v3", {"model_type": "kimi_k2"}, {}),
            ("mistral-window", {"model_type": "ministral"}, {}),
            ("gemma4", {"model_type": "gemma4_unified_text"}, {}),
            ("bert", {"id2label": {"0": "a"}}, {"embeddings.position_ids": [1, 128]}),
            (
                "gemma4",
                {
                    "global_head_dim": 8,
                    "num_global_key_value_heads": None,
                    "per_layer_config": {"1": {"head_dim": 64, "num_key_value_heads": 1}},
                },
                {},
            ),
        ]
        for name, changes, extra in cases:
            with self.subTest(name):
                plain = self.convert(self.checkpoint(name)).read_bytes()
                self.assertTrue(self.convert(self.checkpoint(name, changes, extra)).read_bytes() == plain)

    def test_an_absent_key_has_transformers_default(self) -> None:
        """A multimodal checkpoint's text_config may list only what differs."""
        sizes = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
        defaults: dict[str, Config] = {
            "llama-linear": {**sizes, "intermediate_size": 11008, "rms_norm_eps": 1e-6},
            "mistral-window": {
                **sizes,
                "intermediate_size": 14336,
                "num_key_value_heads": 8,
                "max_position_embeddings": 131072,
                "rms_norm_eps": 1e-6,
            },
            "qwen2-yarn": {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6},
            "deepseek2-v3": {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
            "deepseek2-glm-fp8": {"routed_scaling_factor": 1.8},
        }

        def outcome(checkpoint: Path, config: Config) -> bytes | str:
            """A size does not fit the tiny tensors, and the error then tells what it was taken for."""
            write_json(checkpoint / "config.json", config)
            result = run("quantize", checkpoint, self.scratch / "out.gguf", "F16", "-t", 1)
            return result.stderr if result.status else (self.scratch / "out.gguf").read_bytes()

        for name, values in defaults.items():
            checkpoint = self.checkpoint(name)
            for key, value in values.items():
                with self.subTest(name, key=key):
                    others = {k: v for k, v in BY_NAME[name].config.items() if k != key}
                    self.assertTrue(outcome(checkpoint, others) == outcome(checkpoint, others | {key: value}))

    def test_a_config_without_rope_settings_has_transformers_yarn(self) -> None:
        """The settings are those that GptOssConfig and Ministral3Config fill in, but for the usual betas."""
        gpt_oss = {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
        ministral = {"factor": 16.0, "original_max_position_embeddings": 16384, "rope_theta": 1e6}
        ministral |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}

        def outcome(name: str, settings: Config | None) -> bytes:
            changes = {"rope_parameters": settings, "rope_theta": 500.0}
            return self.convert(self.checkpoint(name, changes)).read_bytes()

        for name, settings in (("gpt-oss", gpt_oss), ("mistral3", ministral)):
            with self.subTest(name):
                assumed = outcome(name, None)
                self.assertTrue(assumed == outcome(name, {"rope_type": "yarn", **settings}))
                self.assertFalse(b"rope.scaling.factor" in outcome(name, {"rope_type": "default"}))

    def test_sentence_transformers_may_lower_texts(self) -> None:
        checkpoint = self.checkpoint("bert")
        write_json(checkpoint / "tokenizer_config.json", {"do_lower_case": False})
        for lowers in (False, True):
            write_json(checkpoint / "sentence_bert_config.json", {"do_lower_case": lowers})
            tokenize = ("infer", "tokenize", "-m", self.convert(checkpoint), "--ids", "-p")
            plain, capital, accented = (self.succeed(*tokenize, text).stdout for text in ("a", "A", "\u00e1"))
            self.assertEqual((capital == plain, accented == plain), (lowers, False))
        other = self.checkpoint("qwen3")
        write_json(other / "sentence_bert_config.json", {"do_lower_case": True})
        self.assert_error(run("quantize", other, "F16", "--dry-run"), "do_lower_case")

    def test_either_key_makes_attention_bidirectional(self) -> None:
        for changes in ({"is_causal": False}, {"use_bidirectional_attention": True}):
            model = self.convert(self.checkpoint("qwen3", changes)).read_bytes()
            self.assertTrue(key_bytes("qwen3.attention.causal", 7, b"\0") in model, changes)

    def test_a_llama_may_be_ternary_too(self) -> None:
        for scheme in (None, BY_NAME["bitnet"].config["quantization_config"]):
            checkpoint = self.checkpoint("llama", {"quantization_config": scheme})
            result = self.succeed("quantize", checkpoint, "TQ2_0", "--dry-run")
            self.assertEqual("ruins" in result.stderr, scheme is None)

    def test_the_first_bitnets_are_known_by_their_class(self) -> None:
        plain = self.convert(self.checkpoint("bitnet")).read_bytes()
        checkpoint = self.checkpoint("bitnet")
        config = BY_NAME["bitnet"].config | {"model_type": "llama", "architectures": ["BitnetForCausalLM"]}
        del config["quantization_config"]
        write_json(checkpoint / "config.json", config)
        self.assertTrue(self.convert(checkpoint).read_bytes() == plain)

    def test_trained_codes_are_kept(self) -> None:
        """So that the logits are those of the exact weights, but for the order of sums."""
        floats = ("--tensor-type", "attn_|token_embd|^output=F16")
        for name, type_name, kept, flags in (
            ("gpt-oss-mxfp4", "MXFP4_MOE", "MXFP4", floats),
            ("gpt-oss-mxfp4", "Q4_K_M", "MXFP4", floats),
            ("bitnet-packed", "TQ2_0", "TQ2_0", ("--token-embedding-type", "F16")),
        ):
            with self.subTest(type_name):
                variant, model = BY_NAME[name], self.scratch / "out.gguf"
                result = self.succeed("quantize", self.checkpoint(name), model, type_name, *flags)
                self.assertRegex(result.stderr, rf"(?m)^{kept} +\d+ tensors")
                self.assertNotIn("ruins", result.stderr)
                rows = self.logits(model, variant.tokens, "--act", 16)
                self.assertLess(mean_kl(oracle(variant), [rows[at] for at in variant.positions]), MAX_MEAN_KL)

    def test_pooling_comes_from_the_modules(self) -> None:
        checkpoint = self.checkpoint("bert")
        for settings, number in (
            ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, 2),
            ({"pooling_mode": "lasttoken"}, 3),
        ):
            write_json(checkpoint / "1_Pooling" / "config.json", settings)
            self.assertTrue(
                key_bytes("bert.pooling_type", 4, struct.pack("<I", number))
                in self.convert(checkpoint).read_bytes()
            )
        write_json(
            checkpoint / "1_Pooling" / "config.json",
            {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True},
        )
        self.assert_refused(checkpoint, "1_Pooling/config.json", "just one of")
        write_json(checkpoint / "modules.json", [{"path": "../x", "type": "models.Pooling"}])
        self.assert_refused(checkpoint, "not the name of a folder")
        write_json(checkpoint / "modules.json", [{"path": "2_Dense", "type": "models.Dense"}])
        self.assert_refused(checkpoint, "'models.Dense' is not supported")

    def test_a_reranker_that_is_a_language_model_is_imported_as_one(self) -> None:
        checkpoint = self.checkpoint("qwen3")
        plain = self.convert(checkpoint).read_bytes()
        write_json(checkpoint / "modules.json", [{"path": "1_LogitScore", "type": "modules.LogitScore"}])
        self.assertTrue(self.convert(checkpoint).read_bytes() == plain)

    def test_a_reranker_must_be_able_to_part_its_texts(self) -> None:
        checkpoint = self.checkpoint("qwen3-reranker")
        write_tokenizer(checkpoint, has_template=False)
        rank = ("infer", "embed", "-m", self.convert(checkpoint), "-p", "12\t345")
        self.assert_error(run(*rank), "no separator token")
        self.succeed(*rank, "--override-kv", "tokenizer.chat_template.rerank=str:{query}:{document}")

    def test_suppressed_tokens_are_never_generated(self) -> None:
        checkpoint = self.checkpoint("qwen3")

        def generate() -> list[int]:
            flags = ("--raw", "-p", "Hello", "-n", 8, "--temp", 0, "--ignore-eos", "--json")
            return json.loads(self.succeed("infer", "-m", self.convert(checkpoint), *flags).stdout)["tokens"]

        usual = generate()
        write_json(checkpoint / "generation_config.json", {"suppress_tokens": [*usual, 100000]})
        others = generate()
        self.assertEqual((len(others), set(others) & set(usual)), (8, set()))

    def test_an_embedder_needs_no_output_matrix(self) -> None:
        variant = BY_NAME["qwen3"]
        shapes = {name: shape for name, shape in stored_shapes(variant).items() if name != "lm_head.weight"}
        checkpoint = write_checkpoint(self.scratch / "in", variant, shapes=shapes)
        self.assert_refused(checkpoint, "lm_head.weight: this tensor is missing")
        write_modules(checkpoint, "lasttoken")
        result = self.succeed("infer", "embed", "-m", self.convert(checkpoint), "-p", "Hello")
        self.assertEqual(len(json.loads(result.stdout)), variant.config["hidden_size"])

    def test_a_repeated_tied_output_is_written_once(self) -> None:
        weights = self.checkpoint("gemma3") / "model.safetensors"
        plain = self.convert(weights.parent).read_bytes()
        content = weights.read_bytes()
        start = 8 + struct.unpack_from("<Q", content)[0]
        header, data = json.loads(content[8:start]), content[start:]
        embedding = header["model.embed_tokens.weight"]
        copy = data[slice(*embedding["data_offsets"])]
        header["lm_head.weight"] = {**embedding, "data_offsets": [len(data), len(data) + len(copy)]}
        text = json.dumps(header).encode()
        weights.write_bytes(struct.pack("<Q", len(text)) + text + data + copy)
        self.assertTrue(self.convert(weights.parent).read_bytes() == plain)

    def test_name_comes_from_the_folder(self) -> None:
        for folder in ("tiny-qwen3-0.1B", "models--someone--tiny-qwen3-0.1B/snapshots/0123abcd"):
            model = self.convert(write_checkpoint(self.scratch / folder, BY_NAME["qwen3"]))
            self.assertTrue(name_bytes("tiny-qwen3-0.1B") in model.read_bytes(), folder)

    def test_phi3_tokens_swallow_whitespace_as_in_the_checkpoint(self) -> None:
        model = self.convert(write_checkpoint(self.scratch / "Phi-3-mini-4k-instruct", BY_NAME["phi3"]))
        result = self.succeed("infer", "tokenize", "-m", model, "-p", "<|im_start|>\n x", "--ids")
        self.assertEqual(json.loads(result.stdout), [281, ord("x")])

    def test_recommended_sampling(self) -> None:
        checkpoint = self.checkpoint("qwen3")
        write_json(checkpoint / "generation_config.json", {"top_k": 20, "temperature": 0.6, "top_p": None})
        model = self.convert(checkpoint).read_bytes()
        self.assertTrue(key_bytes("general.sampling.top_k", 5, struct.pack("<i", 20)) in model)
        self.assertTrue(key_bytes("general.sampling.temp", 6, struct.pack("<f", 0.6)) in model)
        self.assertFalse(b"general.sampling.top_p" in model)


if __name__ == "__main__":
    unittest.main()
